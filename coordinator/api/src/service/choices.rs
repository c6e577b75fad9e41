//! Several answers to one HTTP request: OpenAI's choices, which are `n` answers to each of its prompts.

use std::sync::Arc;

use futures_util::stream::{self, BoxStream, SelectAll, StreamExt};
use terrace_interface::Error as EngineError;

use super::cancel::cancellable;
use super::generation::Generation;
use super::model::Model;
use super::pictures::Album;
use super::prepare::Prepared;
use crate::error::Error;
use crate::limits;
use crate::request_log::RequestLog;
use crate::v1::generate_request::Input;
use crate::v1::{GenerateRequest, GenerateResponse};

pub struct Batch {
    /// What the prompts have in common: all but `input`.
    pub request: GenerateRequest,
    pub inputs: Vec<Input>,
    pub answers_each: usize,
}

impl Batch {
    pub fn single(input: Input, request: GenerateRequest) -> Self {
        Self { request, inputs: vec![input], answers_each: 1 }
    }

    pub fn choices(&self) -> usize {
        self.inputs.len().saturating_mul(self.answers_each)
    }
}

/// A response, and the number of the choice that it belongs to.
pub type ChoicePart = Result<(usize, GenerateResponse), Error>;

/// Only as many choices as can run at once are in the engine, so a large batch leaves the queue to other clients.
pub struct Choices {
    model: Arc<Model>,
    log: RequestLog,
    prompts: Vec<Arc<Prepared>>,
    answers_each: usize,
    is_streamed: bool,
    started: usize,
    unfinished: usize,
    running: SelectAll<BoxStream<'static, ChoicePart>>,
}

impl Choices {
    /// Checks every prompt, and starts the first choices.
    pub(super) async fn start(
        model: Arc<Model>,
        batch: Batch,
        is_streamed: bool,
        log: RequestLog,
    ) -> Result<Self, Error> {
        let (count, Batch { request, mut inputs, answers_each }) = (batch.choices(), batch);
        limits::check("choices (prompts times n)", count, limits::CHOICES)?;
        let mut albums = Vec::new();
        for input in &mut inputs {
            albums.push(Album::of_input(&model, input).await?);
        }
        let prompts: Vec<_> = cancellable(&model, move |model, cancel| {
            let with_input = |input| GenerateRequest { input: Some(input), ..request.clone() };
            let prepare =
                |(input, album)| Prepared::new(model, with_input(input), &album, cancel).map(Arc::new);
            inputs.into_iter().zip(albums).map(prepare).collect()
        })
        .await?;
        if count > 1 {
            let echoed = prompts.iter().filter(|prompt| prompt.echo);
            let entries: usize = echoed.map(|one| one.prompt.len() * (1 + one.logprobs.unwrap_or(0))).sum();
            limits::check("echoed tokens and logprobs", entries * answers_each, limits::ECHOED_IN_A_BATCH)?;
        }
        let running = SelectAll::new();
        let mut choices =
            Self { model, log, prompts, answers_each, is_streamed, started: 0, unfinished: 0, running };
        choices.start_more().await?;
        Ok(choices)
    }

    /// Of the first prompt.
    pub fn prompt_tokens(&self) -> u32 {
        self.prompts.first().map_or(0, |first| first.prompt.len() as u32)
    }

    /// The responses of all choices as they come. An error is the last.
    pub fn into_stream(self) -> BoxStream<'static, ChoicePart> {
        let step = async |choices: Option<Self>| {
            let mut choices = choices?;
            let part = choices.next().await.transpose()?;
            let goes_on = part.is_ok();
            Some((part, goes_on.then_some(choices)))
        };
        stream::unfold(Some(self), step).boxed()
    }

    /// Each choice as one response.
    pub async fn collect(mut self) -> Result<Vec<GenerateResponse>, Error> {
        let mut answers = vec![GenerateResponse::default(); self.count()];
        while let Some((choice, part)) = self.next().await? {
            answers[choice].append(part);
        }
        Ok(answers)
    }

    fn count(&self) -> usize {
        self.prompts.len() * self.answers_each
    }

    async fn next(&mut self) -> Result<Option<(usize, GenerateResponse)>, Error> {
        let Some((choice, part)) = self.running.next().await.transpose()? else { return Ok(None) };
        if part.finish.is_some() {
            self.unfinished -= 1;
            self.start_more().await.inspect_err(|error| self.log.fail(error))?;
        }
        Ok(Some((choice, part)))
    }

    async fn start_more(&mut self) -> Result<(), Error> {
        while self.started < self.count() && self.unfinished < self.model.parallel {
            let choice = self.started;
            let (prompt, answer) = (&self.prompts[choice / self.answers_each], choice % self.answers_each);
            let mut generation = match start(&self.model, prompt, answer, Some(self.log.clone())).await {
                // It is tried again when one of this request's own choices has ended.
                Err(Error::Engine(EngineError::QueueFull { .. })) if self.unfinished > 0 => break,
                generation => generation?,
            };
            if !self.is_streamed {
                generation.keep();
            }
            let parts = stream::unfold(generation, move |mut generation| async move {
                Some((generation.next().await?.map(|part| (choice, part)), generation))
            });
            self.running.push(parts.boxed());
            self.started += 1;
            self.unfinished += 1;
        }
        Ok(())
    }
}

/// Hands the engine the answer with this number to a prepared request.
pub async fn start(
    model: &Arc<Model>,
    prepared: &Arc<Prepared>,
    answer: usize,
    log: Option<RequestLog>,
) -> Result<Generation, Error> {
    if prepared.echo && !prepared.scores_prompt() {
        crate::budget::hold_echo(prepared.prompt.len())?;
    }
    let shared = prepared.clone();
    let request = cancellable(model, move |model, cancel| shared.request(model, answer, cancel)).await?;
    Ok(Generation::new(model, prepared, model.engine.submit(request)?, log))
}
