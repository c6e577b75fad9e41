//! `--vision`, on the tiny models of `tests/data` with its tiny tower.

mod answers;
mod requests;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde_json::{Value, json};
use tempfile::TempPath;

use crate::common::{Client, Device, Server, Token, models};
use crate::reference::Reference;

const MODELS: [&str; 2] = ["qwen35moe-reshaped", "qwen4exp-reshaped"];
const TOWER: &str = "pictures/mmproj-F32.gguf";

/// A question about pictures, and transformers' answer.
#[derive(Deserialize)]
struct Question {
    /// Texts, and the names of pictures.
    parts: Vec<String>,
    #[serde(flatten)]
    reference: Reference,
}

impl Question {
    /// About one picture, and about three.
    fn all(model: &str) -> [Self; 2] {
        serde_json::from_slice(&read(&format!("{model}.json"))).unwrap()
    }
}

fn read(name: &str) -> Vec<u8> {
    std::fs::read(models::data("pictures").join(name)).unwrap()
}

fn data_url(bytes: &[u8]) -> String {
    format!("data:image/png;base64,{}", BASE64_STANDARD.encode(bytes))
}

fn picture_part(url: &str) -> Value {
    json!({"type": "image_url", "image_url": {"url": url}})
}

/// A greedy chat of one message. A part that ends in `.png` names a picture.
fn chat(parts: &[impl AsRef<str>], max_tokens: usize) -> Value {
    let part = |part: &str| match part.ends_with(".png") {
        true => picture_part(&data_url(&read(part))),
        false => json!({"type": "text", "text": part}),
    };
    let messages =
        json!([{"role": "user", "content": Vec::from_iter(parts.iter().map(AsRef::as_ref).map(part))}]);
    json!({"messages": messages, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": true, "logprobs": true, "top_logprobs": 8})
}

/// The model's file lives as long as the server.
struct Seeing {
    server: Server,
    _model: TempPath,
}

impl std::ops::Deref for Seeing {
    type Target = Server;

    fn deref(&self) -> &Server {
        &self.server
    }
}

/// A `--mmproj` among the flags replaces the usual tower.
fn start(name: &str, device: Device, flags: &str) -> Seeing {
    let (model, tower) = (models::seeing(name), models::data(TOWER));
    let tower =
        if flags.contains("--mmproj") { String::new() } else { format!("--mmproj {}", tower.display()) };
    Seeing {
        server: Server::start(&model, device, &format!("{tower} --image-max-tokens 100 {flags}")),
        _model: model,
    }
}

/// The answer's tokens, and the prompt's cached ones.
#[track_caller]
fn ask(client: &Client, request: &Value) -> (Vec<Token>, u64) {
    let (code, body) = client.post("/v1/chat/completions", request);
    assert_eq!(code, 200, "{body}");
    let pair =
        |entry: &Value| (entry["id"].as_u64().unwrap() as u32, entry["logprob"].as_f64().unwrap() as f32);
    let token = |entry: &Value| {
        let (id, logprob) = pair(entry);
        Token { id, logprob, top: entry["top_logprobs"].as_array().unwrap().iter().map(pair).collect() }
    };
    let tokens = body["choices"][0]["logprobs"]["content"].as_array().unwrap().iter().map(token).collect();
    (tokens, body["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap())
}

fn encoded(client: &Client) -> u64 {
    client.status().requests.encoded_images
}
