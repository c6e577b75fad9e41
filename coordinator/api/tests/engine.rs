//! An engine that says what a test tells it to.

use std::pin::Pin;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use terrace_interface::{
    Engine, Error, ExpertMap, Finish, Health, KvUse, Limits, Logprobs, Output, Outputs, PrefillProgress,
    Request, Status, TokenSet, WorkerStatus,
};
use tokio::sync::{mpsc, watch};

pub const CONTEXT_TOKENS: usize = 4000;
pub const CACHED_TOKENS: usize = 1;

#[derive(Clone, Default)]
pub enum Script {
    /// These tokens, over and over, until the request's limits end the answer.
    Say(Vec<u32>),
    /// These outputs, and then silence until the test takes over.
    Begin(Vec<Output>),
    Refuse(Error),
    #[default]
    Unset,
}

pub struct ScriptedEngine {
    vocab: usize,
    pub context_tokens: AtomicUsize,
    pub health: watch::Sender<Health>,
    pub script: Mutex<Script>,
    pub last_request: Mutex<Option<Request>>,
    /// The sending end of each request that was begun.
    pub begun: watch::Sender<Vec<mpsc::UnboundedSender<Output>>>,
    restarts: Mutex<u32>,
}

/// Needs all the bits of an f32.
pub fn logprob(id: u32) -> f32 {
    -(id as f32 + 2.0).ln()
}

fn logprobs(id: u32, count: usize) -> Logprobs {
    Logprobs { chosen: logprob(id), top: (id..).take(count).map(|id| (id, logprob(id))).collect() }
}

impl ScriptedEngine {
    pub fn new(vocab: usize) -> Self {
        Self {
            vocab,
            context_tokens: CONTEXT_TOKENS.into(),
            health: watch::Sender::new(Health::Ready),
            script: Mutex::default(),
            last_request: Mutex::default(),
            begun: watch::Sender::default(),
            restarts: Mutex::default(),
        }
    }

    fn answer(&self, request: &mut Request, tokens: &[u32]) -> Result<Vec<Output>, Error> {
        let mut outputs = vec![Output::Cached { tokens: CACHED_TOKENS }];
        let count = request.logprobs;
        let scored = request.prompt.iter().skip(1).filter(|_| request.prompt_logprobs);
        outputs.extend(scored.map(|&id| Output::PromptLogprobs(logprobs(id, count.unwrap()))));
        let mut reason = Finish::Length;
        for &id in tokens.iter().cycle().take(request.max_tokens) {
            if let Some(constraint) = &mut request.constraint {
                let mut allowed = TokenSet::all(self.vocab);
                constraint.mask(&mut allowed)?;
                if !allowed.contains(id) {
                    return Err(Error::Invalid("the grammar forbids the script".into()));
                }
                constraint.accept(id)?;
            }
            outputs.push(Output::Token { id, logprobs: count.map(|count| logprobs(id, count)) });
            if request.stop_tokens.contains(&id) {
                reason = Finish::Stop;
                break;
            }
        }
        outputs.push(Output::Finished { reason });
        Ok(outputs)
    }
}

impl Engine for ScriptedEngine {
    fn submit(&self, mut request: Request) -> Result<Outputs, Error> {
        let (sender, receiver) = mpsc::unbounded_channel();
        let outputs = match self.script.lock().unwrap().clone() {
            Script::Say(tokens) => self.answer(&mut request, &tokens)?,
            Script::Begin(outputs) => {
                self.begun.send_modify(|begun| begun.push(sender.clone()));
                outputs
            }
            Script::Refuse(error) => return Err(error),
            Script::Unset => return Err(Error::Faulted("this request was not to reach the engine".into())),
        };
        outputs.into_iter().for_each(|output| sender.send(output).unwrap());
        *self.last_request.lock().unwrap() = Some(request);
        Ok(receiver)
    }

    fn limits(&self) -> Limits {
        Limits { vocab: self.vocab, context_tokens: self.context_tokens.load(Ordering::Relaxed) }
    }

    fn status(&self) -> Pin<Box<dyn Future<Output = Status> + Send + '_>> {
        let restarts = *self.restarts.lock().unwrap();
        let worker = WorkerStatus {
            name: "primary".into(),
            state: "ready".into(),
            pid: 7,
            restarts,
            ..Default::default()
        };
        let mut status = Status { state: *self.health.borrow(), workers: vec![worker], ..Default::default() };
        (status.experts.hits, status.timing.stage_ns) = (u64::MAX, 1_500_000_000);
        status.kv = KvUse { capacity_tokens: 4096, used_tokens: 1024, cached_tokens: 64 };
        status.prefills = vec![PrefillProgress { done_tokens: 250, total_tokens: 1000 }];
        Box::pin(async { status })
    }

    fn expert_map(&self) -> Pin<Box<dyn Future<Output = ExpertMap> + Send + '_>> {
        Box::pin(async { ExpertMap { layers: vec!["sprf".into()] } })
    }

    fn health(&self) -> watch::Receiver<Health> {
        self.health.subscribe()
    }

    fn restart_worker(&self, name: &str) -> Pin<Box<dyn Future<Output = Result<(), Error>> + Send + '_>> {
        let unknown =
            (name != "primary").then(|| Error::NoSuchWorker { name: name.into(), known: "primary".into() });
        *self.restarts.lock().unwrap() += u32::from(unknown.is_none());
        Box::pin(async { unknown.map_or(Ok(()), Err) })
    }
}
