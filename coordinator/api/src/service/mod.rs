//! The Inference calls, apart from any protocol: text on one side, the engine's tokens on the other.

mod cancel;
mod chat;
mod choices;
mod generation;
mod items;
mod json;
mod latency;
mod model;
mod pictures;
mod prepare;
mod store;
mod tools;
mod vision;

use std::sync::Arc;

use terrace_interface::{Engine, Error as EngineError, Health};
use terrace_text::{ChatFormat, SamplingDefaults, Specials, Text};

use self::cancel::cancellable;
pub(crate) use self::choices::{Batch, ChoicePart, Choices};
pub use self::generation::Generation;
pub(crate) use self::latency::Latencies;
use self::model::Model;
use self::pictures::Album;
use self::prepare::{Prepared, render};
use self::store::Store;
use self::vision::Vision;
use crate::error::Error;
use crate::limits;
use crate::request_log::RequestLog;
use crate::v1::{self, tokenize_request};

/// What an operator sets on `terrace serve`.
pub struct ServiceOptions {
    /// The model's name for clients, in place of its own.
    pub alias: Option<String>,
    /// For the sampling fields that a chat leaves out.
    pub sampling: v1::Sampling,
    /// Whether the model file's recommendations fill in what `sampling` leaves out.
    pub model_sampling: bool,
    /// The most requests that the engine runs at once.
    pub parallel: usize,
}

#[derive(Clone)]
pub struct Service(Arc<Model>);

impl Service {
    /// The engine may still be loading. `name` is the model's, as clients see it.
    pub fn new(engine: Arc<dyn Engine>, text: Text, name: String) -> Self {
        Self(Arc::new(Model {
            engine,
            text: Arc::new(text),
            vision: None,
            name,
            chat_sampling: v1::Sampling::default(),
            parallel: 1,
            store: Arc::new(Store::new(limits::STORE_BYTES)),
            latencies: Latencies::default(),
        }))
    }

    /// For an engine with a vision tower. `token` is `Text::picture_token`.
    pub fn with_vision(&self, sizing: crate::PictureSizing, token: u32) -> Self {
        Self(Arc::new(Model {
            vision: Some(Arc::new(Vision::new(sizing, token))),
            store: Arc::new(Store::new(limits::STORE_BYTES_WITH_PICTURES)),
            ..Model::clone(&self.0)
        }))
    }

    pub fn with_options(&self, options: ServiceOptions) -> Self {
        let recommended = options.model_sampling.then(|| self.0.text.sampling().clone());
        let SamplingDefaults { temperature, top_k, top_p, min_p, repetition_penalty } =
            recommended.unwrap_or_default();
        let top_k = top_k.map(|count| count as u32);
        let recommended =
            v1::Sampling { temperature, top_k, top_p, min_p, repetition_penalty, ..Default::default() };
        Self(Arc::new(Model {
            name: options.alias.unwrap_or_else(|| self.0.name.clone()),
            chat_sampling: options.sampling.or(&recommended),
            parallel: options.parallel,
            ..Model::clone(&self.0)
        }))
    }

    /// Starts an answer. All that is wrong with the request shows here, before any of the answer.
    pub async fn generate(&self, request: v1::GenerateRequest) -> Result<Generation, Error> {
        self.generate_logged(request, None).await
    }

    pub(crate) async fn generate_logged(
        &self,
        mut request: v1::GenerateRequest,
        log: Option<RequestLog>,
    ) -> Result<Generation, Error> {
        self.check_serving()?;
        let album = match &mut request.input {
            Some(input) => Album::of_input(&self.0, input).await?,
            None => Album::default(),
        };
        let prepared =
            cancellable(&self.0, move |model, cancel| Prepared::new(model, request, &album, cancel)).await?;
        choices::start(&self.0, &Arc::new(prepared), 0, log).await
    }

    pub(crate) async fn generate_choices(
        &self,
        batch: Batch,
        is_streamed: bool,
        log: RequestLog,
    ) -> Result<Choices, Error> {
        self.check_serving()?;
        Choices::start(self.0.clone(), batch, is_streamed, log).await
    }

    pub async fn tokenize(&self, request: v1::TokenizeRequest) -> Result<v1::TokenizeResponse, Error> {
        let mut input =
            request.input.ok_or_else(|| Error::Invalid("the request has no prompt or chat".into()))?;
        let limit = limits::TOKENIZED_TOKENS;
        let album = match &mut input {
            tokenize_request::Input::Chat(chat) => Album::gather(&self.0, chat, limit).await?,
            tokenize_request::Input::Prompt(prompt) => {
                self.0.check_text_bytes(prompt.len()).map(|()| Album::default())?
            }
        };
        let ids = cancellable(&self.0, move |model, cancel| {
            let tokenizer = model.text.tokenizer();
            Ok(match input {
                tokenize_request::Input::Chat(chat) => {
                    let mut encoded =
                        render(model, chat, &album, cancel)?.encode(tokenizer, limit, cancel)?;
                    album.expand(model, &mut encoded)?;
                    encoded.tokens
                }
                tokenize_request::Input::Prompt(prompt) => {
                    let specials = if request.specials_as_text { Specials::Text } else { Specials::Tokens };
                    let start = tokenizer.start_token().filter(|_| !request.omit_start_token);
                    start.into_iter().chain(tokenizer.encode(&prompt, specials, limit, cancel)?).collect()
                }
            })
        });
        Ok(v1::TokenizeResponse { ids: ids.await? })
    }

    pub async fn detokenize(&self, ids: Vec<u32>) -> Result<String, Error> {
        limits::check("tokens", ids.len(), limits::TOKENIZED_TOKENS)?;
        let vocab = self.0.text.tokenizer().vocab();
        if let Some(&id) = ids.iter().find(|&&id| id as usize >= vocab) {
            return Err(EngineError::TokenOutOfRange { id, vocab }.into());
        }
        cancellable(&self.0, move |model, _| {
            let pieces: Vec<_> = ids.iter().map(|&id| model.text.tokenizer().bytes(id)).collect();
            limits::check("bytes of text", pieces.iter().map(|piece| piece.len()).sum(), limits::BODY_BYTES)?;
            Ok(String::from_utf8_lossy(&pieces.concat()).into())
        })
        .await
    }

    pub async fn apply_template(&self, mut chat: v1::Chat) -> Result<String, Error> {
        let album = Album::gather(&self.0, &mut chat, limits::TOKENIZED_TOKENS).await?;
        cancellable(&self.0, move |model, cancel| Ok(render(model, chat, &album, cancel)?.text())).await
    }

    pub fn stored_response(&self, id: &str) -> Result<v1::StoredResponse, Error> {
        Ok(self.0.store.get(id)?.last_response().cloned().unwrap_or_default())
    }

    pub(crate) fn stored_item(&self, id: &str, index: usize) -> Option<v1::item::Content> {
        self.0.store.get(id).ok()?.last_response()?.items.get(index)?.content.clone()
    }

    pub fn delete_stored_response(&self, id: &str) -> Result<(), Error> {
        self.0.store.delete(id)
    }

    pub fn model(&self) -> v1::ModelResponse {
        let Model { engine, text, name, chat_sampling, parallel, .. } = &*self.0;
        let (limits, tokenizer) = (engine.limits(), text.tokenizer());
        let spelling = |id| String::from_utf8_lossy(tokenizer.bytes(id)).into();
        v1::ModelResponse {
            name: name.clone(),
            context_tokens: limits.context_tokens as u32,
            vocab_tokens: limits.vocab as u32,
            end_token_ids: tokenizer.end_tokens().into(),
            supports_chat: self.has_chat_template(),
            supports_tools: text.chat().is_ok_and(ChatFormat::supports_tools),
            supports_images: self.0.vision.is_some(),
            chat_template: text.chat().map(ChatFormat::source).unwrap_or_default().into(),
            bos_token: tokenizer.bos().map(spelling),
            eos_token: tokenizer.eos().map(spelling),
            chat_sampling: Some(chat_sampling.clone()),
            parallel: *parallel as u32,
        }
    }

    pub fn has_chat_template(&self) -> bool {
        self.0.text.chat().is_ok()
    }

    /// The model's, as clients see it.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// `id` must be in the vocabulary.
    pub(crate) fn token_bytes(&self, id: u32) -> &[u8] {
        self.0.text.tokenizer().bytes(id)
    }

    pub(crate) fn latencies(&self) -> &Latencies {
        &self.0.latencies
    }

    pub(crate) fn engine(&self) -> &dyn Engine {
        &*self.0.engine
    }

    /// An engine that ended without reporting it has failed.
    pub(crate) fn health(&self) -> Health {
        let watch = self.0.engine.health();
        let health = *watch.borrow();
        if health.is_serving() && watch.has_changed().is_err() { Health::Failed } else { health }
    }

    fn check_serving(&self) -> Result<(), Error> {
        let health = self.health();
        if health.is_serving() { Ok(()) } else { Err(not_serving(health)) }
    }
}

pub(crate) fn not_serving(health: Health) -> Error {
    Error::unavailable(match health {
        Health::Loading => "the model is still loading",
        Health::Draining => "the service is shutting down",
        _ => "the service has failed: see its log",
    })
}
