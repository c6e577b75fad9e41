//! Drafts, windows queued ahead, shared windows and the prefix cache change no bit of an answer.

use std::path::Path;

use serde_json::json;
use tempfile::TempPath;
use terrace_interface::WindowCounts;

use crate::common::models::{Architecture, DraftHead, Synthetic};
use crate::common::{Answer, Completion, Device, Server, assert_same_bits, models};

/// Experts move after every window, for any gain at all.
pub const CHURN: &str = "--expert-cache 25% --adapt-every 1 --adapt-min-gain 0";
const SOURCE_FILE: &str = include_str!("../data/inventory.py");

pub const HYBRIDS: [Architecture; 2] = [Architecture::Qwen35Moe, Architecture::Qwen4Exp];

/// A recurrent model with a draft layer.
pub fn hybrid(architecture: Architecture, draft: DraftHead) -> TempPath {
    models::synthetic(Synthetic { draft, ..Synthetic::new(architecture) })
}

/// Requests, with the answers that one stage gives them one by one and a token at a time.
pub struct Workload<'a> {
    model: &'a Path,
    device: Device,
    pub requests: Vec<Completion>,
    pub answers: Vec<Answer>,
}

impl<'a> Workload<'a> {
    pub fn new(model: &'a Path, device: Device, requests: Vec<Completion>) -> Self {
        let server = Server::start(model, device, "--spec 1 --adapt off");
        let answers = requests.iter().map(|request| server.complete(request)).collect();
        let WindowCounts { drafted, pipelined, .. } = server.status().windows;
        assert_eq!((drafted, pipelined), (0, 0));
        Self { model, device, requests, answers }
    }

    /// Random weights seldom repeat themselves, so a bias confines two of the answers to a few tokens. Then
    /// lookup always finds a match, and is often right. The third is plain greedy, and crosses a KV page.
    pub fn synthetic(model: &'a Path, device: Device) -> Self {
        let confined = |seed| {
            Completion::new(models::prompt(12, seed), 48)
                .with("logit_bias", json!({"65": 100, "66": 100, "67": 100}))
        };
        let requests =
            vec![confined(1), confined(2).sampled(0.8, 2), Completion::new(models::prompt(116, 3), 24)];
        Self::new(model, device, requests)
    }

    /// An edit of a file, which mostly copies, greedy and sampled.
    pub fn editing(model: &'a Path, device: Device, max_tokens: usize) -> Self {
        let prompt = format!("{SOURCE_FILE}\n# The same file, with `count` renamed to `quantity`:\n\n\"\"\"");
        let greedy = Completion::new(prompt, max_tokens);
        Self::new(model, device, vec![greedy.clone(), greedy.sampled(0.9, 1)])
    }

    pub fn server(&self, flags: &str) -> Server {
        Server::start(self.model, self.device, &format!("{CHURN} {flags}"))
    }

    /// Runs the requests on a new server one by one, and then all at once. Returns the counts of the first pass.
    #[track_caller]
    pub fn check(&self, flags: &str) -> WindowCounts {
        let server = self.server(flags);
        for (request, answer) in self.requests.iter().zip(&self.answers) {
            assert_same_bits(&server.complete(request).tokens, &answer.tokens, flags);
        }
        let status = server.status();
        assert!(status.experts.swaps > 0, "{flags}: {status:?}");
        self.check_together(&server, flags);
        status.windows
    }

    #[track_caller]
    pub fn check_together(&self, server: &Server, label: &str) {
        let streams: Vec<_> = self.requests.iter().map(|request| server.stream(request)).collect();
        for (stream, answer) in streams.into_iter().zip(&self.answers) {
            assert_same_bits(
                &stream.collect::<Answer>().tokens,
                &answer.tokens,
                format!("{label}, together"),
            );
        }
        assert!(server.status().workers.iter().all(|worker| worker.restarts == 0), "{label}");
    }

    /// Windows of each size, whatever they cost, with drafts both accepted and rejected.
    fn check_sizes(&self, sizes: &[usize]) {
        for size in sizes {
            let windows = self.check(&format!("--spec {size} --spec-min-p 0"));
            assert!(0 < windows.accepted && windows.accepted < windows.drafted, "--spec {size}: {windows:?}");
        }
        self.check("");
    }
}

fn every_window_size(device: Device) {
    Workload::synthetic(&models::tiny(), device).check_sizes(&[2, 3, 4, 5, 6, 7, 8, 16]);
}

/// Lookup's drafts, which are long, on a model whose answers hang on its state.
fn recurrent_state_under_drafts(device: Device) {
    for architecture in HYBRIDS {
        Workload::synthetic(&hybrid(architecture, DraftHead::Random), device).check_sizes(&[8]);
    }
}

/// The prompts leave lookup nothing to find, so what is accepted is the draft layer's work.
fn the_draft_layer_saves_windows(device: Device) {
    for architecture in HYBRIDS {
        let (model, draft) =
            models::apart(Synthetic { draft: DraftHead::Accurate, ..Synthetic::new(architecture) });
        let requests = (1..=12).map(|seed| Completion::new(models::prompt(4, seed), 10)).collect();
        let workload = Workload::new(&model, device, requests);
        let [without, with] = ["off", draft.to_str().unwrap()]
            .map(|mtp| workload.check(&format!("--spec 2 --spec-min-p 0 --mtp {mtp}")));
        println!("{architecture:?}: {without:?} without, {with:?} with");
        assert!(with.drafted / 2 < with.accepted && with.accepted < with.drafted, "{with:?}");
        assert!(4 * with.total < 3 * without.total, "{with:?} {without:?}");
        let deeper = workload.check(&format!("--spec 4 --spec-min-p 0 --mtp {}", draft.display()));
        assert!(deeper.accepted > with.accepted && deeper.total < with.total, "{deeper:?} {with:?}");
    }
}

#[test]
fn a_draft_layer_beside_the_model_is_found_if_it_fits() {
    let folder = tempfile::tempdir().unwrap();
    let [(model, own), (_, foreign)] =
        HYBRIDS.map(|kind| models::apart(Synthetic { draft: DraftHead::Accurate, ..Synthetic::new(kind) }));
    let path = folder.path().join("big-Q4.gguf");
    std::fs::copy(model, &path).unwrap();
    let log = |flags| Server::start(&path, Device::Host, flags).stop().log();
    std::fs::copy(foreign, folder.path().join("mtp-big-Q4.gguf")).unwrap();
    let without = log("");
    assert!(without.contains("mtp-big-Q4.gguf") && !without.contains("with MTP"), "{without}");
    std::fs::copy(own, folder.path().join("MTP-Big-Q8.gguf")).unwrap();
    assert_eq!(
        ["", "--mtp off", "--spec 1"].map(|flags| log(flags).contains("with MTP")),
        [true, false, false]
    );
}

/// A conversation's next turn starts at the snapshot in its last prompt. Three that share it
/// outgrow the KV pool, and the last is replayed. The first of the plain answers is from a cold cache.
fn recurrent_snapshots(device: Device) {
    for architecture in HYBRIDS {
        let model = hybrid(architecture, DraftHead::Random);
        let prompt = models::prompt(150, 1);
        let turn =
            |seed| Completion::new([&prompt[..], &models::prompt(96, seed)].concat(), 24).sampled(0.8, seed);
        let workload = Workload::new(&model, device, (2..=4).map(turn).collect());
        let server = workload.server("--max-context 384 --parallel 3");
        server.complete(&Completion::new(&prompt, 4));
        workload.check_together(&server, "from a snapshot");
        assert_eq!(server.status().requests.cached_tokens, 3 * 128);
    }
}

/// The coordinator samples in a window that scores a prompt, and without the card's maxima.
fn check_draws(model: &Path, device: Device) {
    let server = Server::start(model, device, "--spec 4 --spec-min-p 0");
    for (seed, top_k, top_p) in [(1, 0, 1.0), (2, 0, 0.8), (3, 3, 0.95)] {
        let request = |prompt: &[u32], tokens| {
            Completion::new(prompt, tokens).sampled(0.8, seed).with("top_k", top_k).with("top_p", top_p)
        };
        let mut prompt = models::prompt(5, seed).repeat(2);
        for token in server.complete(&request(&prompt, 20)).ids() {
            assert_eq!(server.complete(&request(&prompt, 1).echoed()).ids().last(), Some(&token));
            prompt.push(token);
        }
    }
}

fn the_stage_draws_as_the_coordinator_does(device: Device) {
    check_draws(&models::tiny(), device);
}

/// The weights are random, so nearly every pick that a stage makes without its mask is refuted.
fn schemas_and_penalties_under_drafts(device: Device) {
    let schema = json!({"type": "array", "items": {"enum": ["red", 17]}, "minItems": 12, "maxItems": 12});
    let bound = |seed| {
        Completion::new(models::prompt(110, seed), 80)
            .with("ignore_eos", false)
            .with("response_format", json!({"type": "json_schema", "json_schema": {"schema": schema}}))
    };
    let penalized = |request: Completion| request.sampled(0.9, 1).with("repetition_penalty", 1.3);
    let requests = vec![bound(1), penalized(bound(2)), penalized(Completion::new(models::prompt(40, 3), 40))];
    for model in [models::tiny(), hybrid(Architecture::Qwen35Moe, DraftHead::Accurate)] {
        Workload::new(&model, device, requests.clone()).check_sizes(&[4]);
    }
}

/// Without logprobs, or the bias that `ignore_eos` is, no logits leave the device.
fn greedy_answers_without_logits(device: Device) {
    let model = models::tiny();
    let requests = (1..=3)
        .map(|seed| Completion::new(models::prompt(100, seed), 40).with("ignore_eos", false))
        .collect();
    let workload = Workload::new(&model, device, requests);
    let server = workload.server("--spec 1");
    let blind = |request: &Completion| server.stream(&request.clone().with("logprobs", ()));
    let streams: Vec<_> = workload.requests.iter().map(blind).collect();
    for (stream, answer) in streams.into_iter().zip(&workload.answers) {
        assert_eq!(stream.collect::<Answer>().text, answer.text);
    }
}

fn a_warm_prefix_cache(device: Device) {
    let model = models::tiny();
    let server = Server::start(&model, device, CHURN);
    let prompt = models::prompt(250, 1);
    let first = server.complete(&Completion::new(&prompt, 10).sampled(0.8, 1));
    // The second page of this turn was written partly by prefill and partly by decode.
    let second = Completion::new([prompt, first.ids(), models::prompt(9, 2)].concat(), 10).sampled(0.8, 2);
    let (_, body) = server.post("/v1/completions", &second.0);
    assert_eq!(body["usage"]["prompt_tokens_details"]["cached_tokens"], 259);
    let cold = Workload::new(&model, device, vec![second]);
    assert_same_bits(&Answer::parse(&body).tokens, &cold.answers[0].tokens, "a warm cache");
}

/// Each request grows to two pages, so four of them do not fit in a pool of six.
fn requests_that_outgrow_the_kv_pool(device: Device) {
    let model = models::tiny();
    let requests =
        (1..=4).map(|seed| Completion::new(models::prompt(100, seed), 60).sampled(0.8, seed)).collect();
    let workload = Workload::new(&model, device, requests);
    workload.check_together(&workload.server("--max-context 256 --parallel 4"), "a small pool");
}

crate::on_each_device!(
    every_window_size,
    recurrent_state_under_drafts,
    the_draft_layer_saves_windows,
    recurrent_snapshots,
    the_stage_draws_as_the_coordinator_does,
    schemas_and_penalties_under_drafts,
    greedy_answers_without_logits,
    a_warm_prefix_cache,
    requests_that_outgrow_the_kv_pool,
);

#[test]
#[ignore = "takes minutes"]
fn real_model_on_host() {
    Workload::editing(&models::real(), Device::Host, 96).check_sizes(&[3, 8]);
}

#[test]
#[ignore = "needs an NVIDIA card"]
fn real_model_on_gpu() {
    let model = models::real();
    Workload::editing(&model, Device::Gpu, 160).check_sizes(&[2, 5, 8, 16]);
    check_draws(&model, Device::Gpu);
}
