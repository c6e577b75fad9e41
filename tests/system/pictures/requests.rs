//! The ways in which a picture and a tower reach the service, and what it says to bad ones.

use terrace_api::v1::generate_request::Input;
use terrace_api::v1::inference_client::InferenceClient;
use terrace_api::v1::part::Kind;
use terrace_api::v1::{self, Role};

use super::*;
use crate::common::Process;

/// Of `square.png`, with its two markers.
const SQUARE_TOKENS: u64 = 72 + 2;

/// The routes that answer and that count, and a conversation for them that ends with a tool's result.
fn dialects(result: impl Fn(Value) -> Value) -> [(&'static str, &'static str, Value); 3] {
    let (question, url) = (json!({"role": "user", "content": "Look."}), data_url(&read("square.png")));
    let call = json!({"id": "c", "function": {"name": "shot", "arguments": "{}"}});
    let openai = json!([question, {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": result(picture_part(&url))}]);
    let source = json!({"type": "base64", "media_type": "image/png", "data": url.split_once(',').unwrap().1});
    let anthropic = json!([question,
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "shot", "input": {}}]},
        {"role": "user", "content": [
            {"type": "tool_result", "tool_use_id": "c", "content": result(json!({"type": "image", "source": source}))}]}]);
    let responses = json!([question, {"type": "function_call", "call_id": "c", "name": "shot", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": result(json!({"type": "input_image", "image_url": url}))}]);
    [
        ("/v1/chat/completions", "/tokenize", json!({"messages": openai, "max_tokens": 2})),
        ("/v1/messages", "/v1/messages/count_tokens", json!({"messages": anthropic, "max_tokens": 2})),
        ("/v1/responses", "/v1/responses/input_tokens", json!({"input": responses, "max_output_tokens": 2})),
    ]
}

fn prompt_tokens(client: &Client, route: &str, request: &Value) -> u64 {
    let (code, body) = client.post(route, request);
    let places = ["/count", "/input_tokens", "/usage/prompt_tokens", "/usage/input_tokens"];
    let tokens = places.iter().find_map(|at| body.pointer(at)?.as_u64());
    let counted_apart = body["usage"]["cache_read_input_tokens"].as_u64().unwrap_or(0);
    tokens.unwrap_or_else(|| panic!("{route}: {code} {body}")) + counted_apart
}

#[test]
fn every_dialect_takes_and_counts_a_picture_in_a_tools_result() {
    let server =
        start(MODELS[0], Device::Host, "--chat-template coordinator/text/tests/data/templates/qwen3.6.jinja");
    assert!(server.get("/props").1.contains(r#""vision":true"#));
    for ((answer, count, with), (.., without)) in
        dialects(|part| json!([part])).into_iter().zip(dialects(|_| json!([])))
    {
        let tokens = prompt_tokens(&server, count, &with);
        // The picture also parts two line breaks, which may have been one token.
        assert!(
            (0..=1).contains(&(tokens - prompt_tokens(&server, count, &without) - SQUARE_TOKENS)),
            "{count}"
        );
        assert_eq!(prompt_tokens(&server, answer, &with), tokens, "{answer}");
    }
    assert_eq!(encoded(&server), 1);
    let spelled = chat(&["<|vision_start|><|image_pad|><|vision_end|>", "square.png"], 1);
    assert_eq!(ask(&server, &spelled).0.len(), 1);
}

#[test]
fn grpc_and_the_command_line_give_transformers_answer() {
    let (server, [Question { parts, reference }, _]) =
        (start(MODELS[0], Device::Host, "--kv f32"), Question::all(MODELS[0]));
    // Bytes after a PNG file's end do not count, and take the message past the limit of a service without a tower.
    let padded = [read(&parts[0]), b"{[,:".repeat(3 << 20)].concat();
    let kinds = [Kind::Image(padded), Kind::Text(parts[1].clone())];
    let message = v1::Message {
        parts: kinds.map(|kind| v1::Part { kind: Some(kind) }).into(),
        ..v1::Message::new(Role::User, "")
    };
    let request = v1::GenerateRequest {
        input: Some(Input::Chat(v1::Chat { messages: vec![message], ..Default::default() })),
        max_tokens: Some(reference.tokens.len() as u32),
        sampling: Some(v1::Sampling { temperature: Some(0.0), ..Default::default() }),
        ..Default::default()
    };
    let text = tokio::runtime::Runtime::new().unwrap().block_on(async {
        let mut client = InferenceClient::connect(format!("http://{}", server.grpc)).await.unwrap();
        let (mut pieces, mut text) = (client.generate(request).await.unwrap().into_inner(), String::new());
        while let Some(piece) = pieces.message().await.unwrap() {
            text += &piece.text;
        }
        text
    });
    assert_eq!(text.trim(), reference.text.trim());

    let folder = tempfile::tempdir().unwrap();
    std::fs::copy(models::seeing(MODELS[0]), folder.path().join("m.gguf")).unwrap();
    std::fs::copy(models::data(TOWER), folder.path().join("mmproj-F32.gguf")).unwrap();
    let flags = format!("run --device host --kv f32 --temperature 0 --max-tokens {}", reference.tokens.len());
    let mut process = Process::start(&flags, &folder.path().join("m.gguf"), |command| {
        command.arg("--image").arg(models::data("pictures").join(&parts[0])).arg(&parts[1]);
    });
    assert!(process.wait().success());
    assert_eq!(process.stdout().trim(), reference.text.trim());
}

#[test]
fn a_bad_picture_is_refused_with_its_cause_but_ends_no_conversation() {
    let server = start(MODELS[0], Device::Host, "");
    let (whole, route) = (read("square.png"), "/v1/chat/completions");
    let asking =
        |parts: Vec<Value>| json!({"messages": [{"role": "user", "content": parts}], "max_tokens": 1});
    for (url, cause) in [
        (server.url("/health"), "fetches no URL and reads no file"),
        (
            format!("file://{}", models::data("pictures/square.png").display()),
            "fetches no URL and reads no file",
        ),
        ("data:image/png;base64,???".into(), "is not valid base64"),
        (data_url(b"%PDF-1.7"), "is not a PNG, JPEG, WebP or GIF file"),
        (data_url(&whole[..whole.len() / 2]), "is damaged"),
        (data_url(&[&whole[..], &vec![0; 32 << 20]].concat()), "larger than the limit of 33554432 bytes"),
    ] {
        let mut request = asking(vec![picture_part(&url)]);
        let (code, body) = server.post(route, &request);
        assert!(code == 400 && body.to_string().contains(cause), "{code} {body}");
        request["messages"].as_array_mut().unwrap().push(json!({"role": "user", "content": "Go on."}));
        assert!(server.post("/apply-template", &request).1["prompt"].as_str().unwrap().contains(cause));
    }
    for (count, cause) in [(257, "too many pictures"), (60, "prompt is too long")] {
        let (code, body) = server.post(route, &asking(vec![picture_part(&data_url(&whole)); count]));
        assert!(code == 400 && body.to_string().contains(cause), "{code} {body}");
    }
    assert_eq!(encoded(&server), 0);
}

#[test]
fn a_tower_that_does_not_suit_the_model_stops_the_start() {
    let (seeing, tower) = (models::seeing(MODELS[0]), models::data(TOWER));
    let (data, named) =
        (|name: &str| models::data(&format!("{name}.gguf")), format!("--mmproj {}", tower.display()));
    for (model, flags, cause) in [
        (data(MODELS[0]), "--vision", "has no vision projector"),
        (data(MODELS[0]), &named, "pictures need the special tokens"),
        (data("qwen35moe"), &named, "must be the model's hidden size, 96"),
        (data("qwen3moe"), &named, "cannot read pictures"),
        (seeing.to_path_buf(), &format!("--mmproj {}", seeing.display()), "is no vision projector"),
    ] {
        let mut process = Process::start(&format!("run Hello --device host {flags}"), &model, |_| ());
        assert!(!process.wait().success() && process.log().contains(cause), "{cause}: {}", process.log());
    }
}
