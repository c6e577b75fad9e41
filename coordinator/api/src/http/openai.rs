//! What OpenAI's two completion endpoints share.

use std::time::{SystemTime, UNIX_EPOCH};

use axum::response::sse::Event;
use serde_json::{Value, json};

use super::body::Fields;
use crate::v1::{self, FinishReason};
use crate::{Error, random_id};

/// Parameters of OpenAI, vLLM and llama.cpp that would change the answer, each with the value that
/// turns it off. Other unknown fields are bookkeeping, and are passed over.
const UNSUPPORTED: &[(&str, &str)] = &[
    ("n", "1"),
    ("best_of", "1"),
    ("suffix", "\"\""),
    ("functions", "[]"),
    ("function_call", "\"none\""),
    ("modalities", "[\"text\"]"),
    ("audio", "null"),
    ("web_search_options", "null"),
    ("min_tokens", "0"),
    ("n_predict", "-1"),
    ("stop_token_ids", "[]"),
    ("include_stop_str_in_output", "false"),
    ("skip_special_tokens", "true"),
    ("truncate_prompt_tokens", "null"),
    ("allowed_token_ids", "null"),
    ("bad_words", "[]"),
    ("use_beam_search", "false"),
    ("length_penalty", "1"),
    ("typical_p", "1"),
    ("top_a", "0"),
    ("tfs_z", "1"),
    ("top_n_sigma", "-1"),
    ("mirostat", "0"),
    ("dynatemp_range", "0"),
    ("dry_multiplier", "0"),
    ("xtc_probability", "0"),
    ("grammar", "\"\""),
    ("json_schema", "null"),
    ("guided_json", "null"),
    ("guided_regex", "null"),
    ("guided_choice", "null"),
    ("guided_grammar", "null"),
    ("structured_outputs", "null"),
    ("chat_template", "null"),
    ("lora", "[]"),
];

/// All but the input, its length and the logprobs.
pub fn request(body: &mut Fields) -> Result<v1::GenerateRequest, Error> {
    body.refuse(UNSUPPORTED)?;
    Ok(v1::GenerateRequest {
        sampling: Some(sampling(body)?),
        stop: if body.peek("stop").is_string() {
            vec![body.require("stop")?]
        } else {
            body.take_or_default("stop")?
        },
        ignore_eos: body.take_or_default("ignore_eos")?,
        json_schema: json_schema(body.object("response_format")?)?,
        ..Default::default()
    })
}

/// In other servers, -1 turns `top_k` off and asks for a random seed.
pub fn sampling(body: &mut Fields) -> Result<v1::Sampling, Error> {
    Ok(v1::Sampling {
        temperature: body.take("temperature")?,
        top_k: if *body.peek("top_k") == -1 { None } else { body.take("top_k")? },
        top_p: body.take("top_p")?,
        min_p: body.take("min_p")?,
        repetition_penalty: body.take("repetition_penalty")?.or(body.take("repeat_penalty")?),
        presence_penalty: body.take("presence_penalty")?,
        frequency_penalty: body.take("frequency_penalty")?,
        logit_bias: body.take_or_default("logit_bias")?,
        seed: match body.peek("seed").as_i64() {
            Some(-1) => None,
            Some(signed) => Some(signed.cast_unsigned()),
            None => body.take("seed")?,
        },
    })
}

fn json_schema(mut format: Fields) -> Result<String, Error> {
    let schema: Value = match format.take::<String>("type")?.as_deref() {
        None | Some("text") => return Ok(String::new()),
        Some("json_object") => format.take("schema")?.unwrap_or(json!({"type": "object"})),
        Some("json_schema") => format.object("json_schema")?.require("schema")?,
        Some(_) => return Err(format.invalid("type", "must be text, json_object or json_schema")),
    };
    Ok(schema.to_string())
}

/// The object around an answer's one choice.
pub struct Envelope {
    id: String,
    created: u64,
    model: String,
    usage_in_own_chunk: bool,
}

impl Envelope {
    pub fn new(id_prefix: &str, body: &mut Fields, model: &str) -> Result<Self, Error> {
        Ok(Self {
            id: random_id(id_prefix),
            created: SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs(),
            model: model.into(),
            usage_in_own_chunk: body.object("stream_options")?.take_or_default("include_usage")?,
        })
    }

    pub fn whole(&self, object: &str, mut choice: Value, finish: Option<&v1::Finish>) -> Value {
        choice["index"] = 0.into();
        choice["finish_reason"] = finish.map(finish_reason).into();
        let mut json = json!({"id": self.id, "object": object, "created": self.created, "model": self.model});
        json["choices"] = vec![choice].into();
        if let Some(finish) = finish {
            json["usage"] = usage(finish);
        }
        json
    }

    pub fn chunks(&self, object: &str, choice: Value, finish: Option<&v1::Finish>) -> Vec<Event> {
        let event = |json: &Value| Event::default().data(json.to_string());
        let mut json = self.whole(object, choice, finish);
        let mut events = Vec::new();
        if finish.is_some() && self.usage_in_own_chunk {
            let usage = json["usage"].take();
            events.push(event(&json));
            (json["choices"], json["usage"]) = (json!([]), usage);
        }
        events.push(event(&json));
        events.extend(finish.map(|_| Event::default().data("[DONE]")));
        events
    }
}

fn finish_reason(finish: &v1::Finish) -> &'static str {
    match finish.reason() {
        FinishReason::Length => "length",
        FinishReason::ToolCalls => "tool_calls",
        FinishReason::Stop | FinishReason::StopString | FinishReason::Unspecified => "stop",
    }
}

fn usage(finish: &v1::Finish) -> Value {
    json!({
        "prompt_tokens": finish.prompt_tokens,
        "completion_tokens": finish.completion_tokens,
        "total_tokens": finish.prompt_tokens + finish.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": finish.cached_tokens},
    })
}

/// A part of a character is spelled `bytes:\xf0\x9f`, so that different tokens have different names.
pub fn token_name(token: &v1::Token) -> String {
    match str::from_utf8(&token.bytes) {
        Ok(text) => text.into(),
        Err(_) => token.bytes.iter().fold("bytes:".into(), |name, byte| format!("{name}\\x{byte:02x}")),
    }
}

/// The f32's exact value. JSON has no infinity, so minus infinity is the lowest f32.
pub fn logprob(token: &v1::Token) -> Value {
    token.logprob.map(|logprob| f64::from(logprob.max(f32::MIN))).into()
}
