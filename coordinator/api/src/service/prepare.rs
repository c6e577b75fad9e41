//! A `GenerateRequest` is checked and tokenized, and becomes the engine's request.

use std::sync::Arc;
use std::time::SystemTime;

use terrace_interface::{Picture, Request, Sampling};
use terrace_text::{CancellationToken, Prompt, Specials, Structure};

use super::model::Model;
use super::pictures::{self, Album};
use super::store::PendingTurn;
use super::tools::Toolbox;
use super::{chat, json};
use crate::error::Error;
use crate::ids::{random, unix_seconds};
use crate::limits;
use crate::v1::{self, generate_request::Input};

/// The lowest bias.
const BAN: f32 = -100.0;

/// A request that has passed every check. Several answers may start from it.
#[derive(Default)]
pub struct Prepared {
    pub prompt: Vec<u32>,
    pub structure: Structure,
    pub toolbox: Arc<Toolbox>,
    pub stop: Vec<String>,
    pub echo: bool,
    pub logprobs: Option<usize>,
    /// Where the answer is stored, if it is.
    pub turn: Option<PendingTurn>,
    pictures: Vec<Picture>,
    turn_boundaries: Vec<usize>,
    max_tokens: usize,
    sampling: Sampling,
    stop_tokens: Vec<u32>,
}

impl Prepared {
    pub fn new(
        model: &Model,
        request: v1::GenerateRequest,
        album: &Album,
        cancel: &CancellationToken,
    ) -> Result<Self, Error> {
        limits::check("stop strings", request.stop.len(), limits::STOP_STRINGS)?;
        for stop in &request.stop {
            limits::check("bytes in a stop string", stop.len(), limits::STOP_STRING_BYTES)?;
        }
        let (tokenizer, bounds) = (model.text.tokenizer(), model.engine.limits());
        let mut given_sampling = request.sampling.unwrap_or_default();
        let mut prepared = Self {
            stop: request.stop,
            echo: request.echo,
            logprobs: request.logprobs.map(|count| count as usize),
            max_tokens: request.max_tokens.map_or(bounds.context_tokens, |tokens| tokens as usize),
            stop_tokens: if request.ignore_eos { Vec::new() } else { tokenizer.end_tokens().into() },
            ..Self::default()
        };
        match request
            .input
            .ok_or_else(|| Error::Invalid("the request has no prompt, tokens or chat".into()))?
        {
            Input::Chat(chat) => {
                given_sampling = given_sampling.or(&model.chat_sampling);
                prepared.read_chat(model, chat, album, request.store_as, cancel)?;
            }
            _ if !request.store_as.is_empty() => {
                return Err(Error::Invalid("only a chat can be stored".into()));
            }
            Input::Tokens(tokens) => prepared.prompt = tokens.ids,
            Input::Prompt(prompt) => {
                model.check_text_bytes(prompt.len())?;
                let tokens = tokenizer.encode(&prompt, Specials::Tokens, bounds.context_tokens, cancel)?;
                prepared.prompt = tokenizer.start_token().into_iter().chain(tokens).collect();
            }
        }
        prepared.structure.schema = json::schema("the answer's schema", &request.json_schema)?;
        if request.ignore_eos && prepared.structure.needs_grammar() {
            return Err(Error::Invalid(
                "ignore_eos cannot go with a schema, an enforced tool call or a thinking budget".into(),
            ));
        }
        given_sampling.logit_bias.extend(prepared.structure.banned_tokens().iter().map(|&id| (id, BAN)));
        prepared.sampling = sampling(given_sampling)?;
        prepared.unconstrained_request().check(bounds)?;
        Ok(prepared)
    }

    fn read_chat(
        &mut self,
        model: &Model,
        mut chat: v1::Chat,
        album: &Album,
        store_as: String,
        cancel: &CancellationToken,
    ) -> Result<(), Error> {
        // A budget costs a grammar, so one that the answer cannot reach is dropped.
        chat.thinking_budget.take_if(|&mut budget| budget as usize >= self.max_tokens);
        self.toolbox = Arc::new(Toolbox::new(&chat.tools));
        if model.vision.is_none() {
            // They would only fill the store.
            chat.messages
                .iter_mut()
                .for_each(|message| pictures::replace_by_placeholders(&mut message.parts));
        }
        let messages = (!store_as.is_empty()).then(|| chat.messages.clone());
        let prompt = render(model, chat, album, cancel)?;
        self.turn = messages.map(|messages| PendingTurn {
            id: store_as,
            created_at: unix_seconds(),
            earlier: album.earlier.clone(),
            messages,
            pictures: album.own(),
        });
        let mut encoded =
            prompt.encode(model.text.tokenizer(), model.engine.limits().context_tokens, cancel)?;
        self.pictures = album.expand(model, &mut encoded)?;
        (self.prompt, self.turn_boundaries) = (encoded.tokens, encoded.turn_boundaries);
        self.structure = prompt.structure;
        Ok(())
    }

    pub fn scores_prompt(&self) -> bool {
        self.echo && self.logprobs.is_some()
    }

    /// The engine's request for the answer with this number. Each answer has its own seed and its own grammar.
    pub fn request(
        &self,
        model: &Model,
        answer: usize,
        cancel: &CancellationToken,
    ) -> Result<Request, Error> {
        let mut request = self.unconstrained_request();
        request.sampling.seed = request.sampling.seed.wrapping_add(answer as u64);
        request.constraint = model.text.constraint(&self.structure, cancel)?;
        Ok(request)
    }

    fn unconstrained_request(&self) -> Request {
        Request {
            prompt: self.prompt.clone(),
            pictures: self.pictures.clone(),
            turn_boundaries: self.turn_boundaries.clone(),
            max_tokens: self.max_tokens,
            sampling: self.sampling.clone(),
            stop_tokens: self.stop_tokens.clone(),
            logprobs: self.logprobs,
            prompt_logprobs: self.scores_prompt(),
            constraint: None,
        }
    }
}

pub fn render(
    model: &Model,
    chat: v1::Chat,
    album: &Album,
    cancel: &CancellationToken,
) -> Result<Prompt, Error> {
    let chat = chat::conversation(chat, album)?;
    Ok(model.text.chat()?.render(&chat, SystemTime::now(), cancel)?)
}

/// Absent fields are neutral: they leave the model's distribution as it is.
fn sampling(given: v1::Sampling) -> Result<Sampling, Error> {
    limits::check("tokens in logit_bias", given.logit_bias.len(), limits::BIASED_TOKENS)?;
    let off = Sampling::default();
    Ok(Sampling {
        temperature: given.temperature.unwrap_or(1.0),
        top_k: given.top_k.map_or(off.top_k, |count| count as usize),
        top_p: given.top_p.unwrap_or(off.top_p),
        min_p: given.min_p.unwrap_or(off.min_p),
        repetition_penalty: given.repetition_penalty.unwrap_or(off.repetition_penalty),
        presence_penalty: given.presence_penalty.unwrap_or(off.presence_penalty),
        frequency_penalty: given.frequency_penalty.unwrap_or(off.frequency_penalty),
        seed: given.seed.unwrap_or_else(random),
        logit_bias: given.logit_bias.into_iter().collect(),
    })
}
