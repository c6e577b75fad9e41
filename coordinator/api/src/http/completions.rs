//! `POST /v1/completions`.

use axum::response::sse::Event;
use serde_json::{Map, Value, json};

use super::body::Fields;
use super::openai::{self, Envelope, logprob, token_name};
use super::reply::Dialect;
use crate::Error;
use crate::v1::generate_request::Input;
use crate::v1::{self, GenerateRequest, GenerateResponse};

const OBJECT: &str = "text_completion";
const DEFAULT_MAX_TOKENS: u32 = 16;

pub struct Completions {
    envelope: Envelope,
    with_logprobs: bool,
    /// An echoed prompt is sent in one piece, since its parts may end inside a character.
    prompt: Vec<v1::Token>,
    offset_characters: usize,
}

impl Dialect for Completions {
    fn read(body: &mut Fields, model: &str) -> Result<(GenerateRequest, Self), Error> {
        body.refuse(&[("max_completion_tokens", "null"), ("tools", "[]")])?;
        let request = GenerateRequest {
            input: Some(prompt(body)?),
            max_tokens: body.take("max_tokens")?.or(Some(DEFAULT_MAX_TOKENS)),
            logprobs: body.take("logprobs")?,
            echo: body.take_or_default("echo")?,
            ..openai::request(body)?
        };
        let envelope = Envelope::new("cmpl-", body, model)?;
        let with_logprobs = request.logprobs.is_some();
        Ok((request, Self { envelope, with_logprobs, prompt: Vec::new(), offset_characters: 0 }))
    }

    fn whole(mut self, answer: GenerateResponse) -> Value {
        let choice = self.choice(&answer.prompt_tokens, &answer);
        self.envelope.whole(OBJECT, choice, answer.finish.as_ref())
    }

    fn events(&mut self, mut part: GenerateResponse) -> Vec<Event> {
        self.prompt.append(&mut part.prompt_tokens);
        let has_logprobs = self.with_logprobs && !part.tokens.is_empty();
        if part.text.is_empty() && !has_logprobs && part.finish.is_none() {
            return Vec::new();
        }
        let prompt = std::mem::take(&mut self.prompt);
        let choice = self.choice(&prompt, &part);
        self.envelope.chunks(OBJECT, choice, part.finish.as_ref())
    }
}

impl Completions {
    fn choice(&mut self, prompt: &[v1::Token], part: &GenerateResponse) -> Value {
        let echo: Vec<u8> = prompt.iter().flat_map(|token| &token.bytes).copied().collect();
        let mut choice = json!({"text": String::from_utf8_lossy(&echo) + part.text.as_str()});
        choice["logprobs"] = self.with_logprobs.then(|| self.logprobs(prompt, &part.tokens)).into();
        choice
    }

    fn logprobs(&mut self, prompt: &[v1::Token], answer: &[v1::Token]) -> Value {
        let mut offsets = Vec::new();
        for (index, token) in prompt.iter().chain(answer).enumerate() {
            offsets.push(self.offset_characters);
            if index < prompt.len() || !token.special {
                // UTF-8 continuation bytes start with the bits 10.
                self.offset_characters += token.bytes.iter().filter(|&&byte| byte >> 6 != 0b10).count();
            }
        }
        let column = |cell: fn(&v1::Token) -> Value| prompt.iter().chain(answer).map(cell).collect::<Value>();
        let columns = [
            ("tokens", column(|token| token_name(token).into())),
            ("token_logprobs", column(logprob)),
            ("top_logprobs", column(|token| token.logprob.map(|_| top_by_name(token)).into())),
            ("text_offset", offsets.into()),
            ("token_ids", column(|token| token.id.into())),
            ("top_token_logprobs", column(|token| token.logprob.map(|_| top_by_id(token)).into())),
        ];
        columns.into_iter().collect()
    }
}

/// The chosen token is always among them.
fn top_by_name(token: &v1::Token) -> Value {
    let mut top = Map::new();
    for token in token.top.iter().chain([token]) {
        top.entry(token_name(token)).or_insert(logprob(token));
    }
    top.into()
}

fn top_by_id(token: &v1::Token) -> Value {
    token.top.iter().map(|token| json!([token.id, logprob(token)])).collect()
}

/// Text or token ids, or a batch of one of these.
fn prompt(body: &mut Fields) -> Result<Input, Error> {
    let tokens = |ids| Input::Tokens(v1::Tokens { ids });
    Ok(match body.peek("prompt") {
        Value::Array(batch) => match batch.as_slice() {
            [Value::String(_)] => Input::Prompt(body.require::<(_,)>("prompt")?.0),
            [Value::Array(_)] => tokens(body.require::<(_,)>("prompt")?.0),
            [Value::String(_) | Value::Array(_), ..] => {
                return Err(body.invalid("prompt", "holds several prompts: send a request for each"));
            }
            _ => tokens(body.require("prompt")?),
        },
        _ => Input::Prompt(body.require("prompt")?),
    })
}
