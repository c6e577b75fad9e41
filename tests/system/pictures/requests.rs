//! The ways in which a picture and a tower reach the service, and what it says to bad ones.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;

use terrace_api::v1::generate_request::Input;
use terrace_api::v1::inference_client::InferenceClient;
use terrace_api::v1::part::Kind;
use terrace_api::v1::{self, Role};

use super::*;
use crate::common::Process;

/// Of `square.png`, with its two markers.
const SQUARE_TOKENS: u64 = 72 + 2;

const CHAT: &str = "/v1/chat/completions";
const QWEN_TEMPLATE: &str = "--chat-template coordinator/text/tests/data/templates/qwen3.6.jinja";

fn said(role: &str, content: impl Into<Value>) -> Value {
    json!({"role": role, "content": content.into()})
}

fn square() -> Value {
    picture_part(&data_url(&read("square.png")))
}

/// Its header is sound, so only decoding finds the damage.
fn cut_square() -> Value {
    let whole = read("square.png");
    picture_part(&data_url(&whole[..whole.len() / 2]))
}

#[track_caller]
fn prompt(client: &Client, messages: impl Into<Value>) -> String {
    let (code, body) = client.post("/apply-template", &json!({"messages": messages.into()}));
    body["prompt"].as_str().unwrap_or_else(|| panic!("{code} {body}")).into()
}

#[track_caller]
fn assert_refuses(client: &Client, route: &str, request: Value, status: u16, cause: &str) {
    let (code, body) = client.post(route, &request);
    assert!(code == status && body.to_string().contains(cause), "{cause}: {code} {:.300}", body.to_string());
}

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
    let server = start(MODELS[0], Device::Host, QWEN_TEMPLATE);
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
    let whole = read("square.png");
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
        assert_refuses(&server, CHAT, request.clone(), 400, cause);
        request["messages"]
            .as_array_mut()
            .unwrap()
            .extend([said("assistant", "Yes."), said("user", "Go on.")]);
        assert!(server.post("/apply-template", &request).1["prompt"].as_str().unwrap().contains(cause));
    }
    // The length is told from the headers, before the damage could be found.
    for (count, cause) in [(257, "too many pictures"), (60, "prompt is too long")] {
        assert_refuses(&server, CHAT, asking(vec![cut_square(); count]), 400, cause);
    }
    assert_eq!(encoded(&server), 0);
}

#[test]
fn a_bad_picture_is_named_and_refused_until_the_user_speaks_again() {
    let server = start(MODELS[0], Device::Host, QWEN_TEMPLATE);
    let calls = ["a", "b"].map(|id| json!({"type": "tool_use", "id": id, "name": "shot", "input": {}}));
    let results = |first: Value, second: Value| {
        let result = |id, part| json!({"type": "tool_result", "tool_use_id": id, "content": [part]});
        let content = json!([result("a", first), result("b", second)]);
        json!([said("user", [cut_square()]), said("assistant", calls.clone()), said("user", content)])
    };
    let third = said("user", [square(), square(), cut_square(), square()]);
    for (messages, cause) in [
        (
            results(cut_square(), square()),
            "picture 1 of 2 in the latest turn, in the result of the call a, is damaged",
        ),
        (
            results(square(), cut_square()),
            "picture 2 of 2 in the latest turn, in the result of the call b, is damaged",
        ),
        (json!([third, said("assistant", "It shows")]), "picture 3 of 4 in the latest turn is damaged"),
        (json!([third, said("system", "Be brief.")]), "picture 3 of 4 in the latest turn is damaged"),
    ] {
        assert_refuses(&server, "/v1/messages", json!({"messages": messages, "max_tokens": 1}), 400, cause);
    }
    let omitted =
        |messages: Value| prompt(&server, messages).matches("[image omitted: it is damaged").count();
    assert_eq!(omitted(results(square(), square())), 1);
    // After a refusal, an agent sends the same again with the user's next words.
    for (mut messages, damaged) in [(results(cut_square(), square()), 2), (json!([third]), 1)] {
        messages.as_array_mut().unwrap().push(said("user", "Go on."));
        assert_eq!(omitted(messages), damaged);
    }
}

#[test]
fn the_oldest_of_too_many_pictures_are_left_out_in_blocks() {
    let server = start(MODELS[0], Device::Host, "");
    for (count, shown) in [(256, 256), (257, 193), (320, 256), (321, 193)] {
        let prompt = prompt(
            &server,
            [said("user", vec![square(); count]), said("assistant", "Yes."), said("user", "Go on.")],
        );
        let (_, newest) = prompt.rsplit_once("among the oldest").unwrap_or(("", &prompt));
        assert_eq!(
            [&prompt, newest].map(|text| text.matches("<|image_pad|>").count()),
            [shown; 2],
            "{count}"
        );
    }
}

#[test]
fn a_stored_conversation_holds_a_photo_from_each_of_many_turns() {
    let server = start(MODELS[0], Device::Host, "--max-context 4096");
    let (url, mut previous) = (data_url(&[read("square.png"), vec![0; 4 << 20]].concat()), Value::Null);
    for turn in 1..=20 {
        let input = [said("user", [json!({"type": "input_image", "image_url": url})])];
        let request = json!({"input": input, "previous_response_id": previous, "max_output_tokens": 1});
        let (code, mut body) = server.post("/v1/responses", &request);
        assert!(
            code == 200 && body["usage"]["input_tokens"].as_u64() > Some(turn * SQUARE_TOKENS),
            "{turn}: {body}"
        );
        previous = body["id"].take();
    }
}

#[test]
fn text_does_not_wait_for_pictures_that_are_slow_to_decode() {
    let server = start(MODELS[0], Device::Host, "");
    // One dot on a screen of 7,000 by 7,000. The padding makes each file another, and the request a large one.
    let gif = b"GIF89a\x58\x1b\x58\x1b\x80\0\0\0\0\0\xff\xff\xff,\0\0\0\0\x01\0\x01\0\0\x02\x02\x44\x01\0;";
    let slow = (0..=255).map(|index| picture_part(&data_url(&[&gif[..], &[index; 40_000]].concat())));
    let body = json!({"messages": [said("user", Vec::from_iter(slow))]}).to_string();
    let mut socket = TcpStream::connect(server.url("").trim_start_matches("http://")).unwrap();
    let head =
        format!("POST /tokenize HTTP/1.1\r\nHost: localhost\r\nContent-Length: {}\r\n\r\n", body.len());
    socket.write_all((head + &body).as_bytes()).unwrap();
    for _ in 0..8 {
        prompt(&server, [said("user", "word ".repeat(600_000))]);
    }
    socket.set_nonblocking(true).unwrap();
    assert_eq!(socket.read(&mut [0]).map_err(|error| error.kind()), Err(ErrorKind::WouldBlock));
}

#[test]
fn only_pictures_may_fill_the_larger_body() {
    let server = start(MODELS[0], Device::Host, QWEN_TEMPLATE);
    let with_tool = |mib: usize| {
        let tool =
            json!({"type": "function", "function": {"name": "f", "description": "a".repeat(mib << 20)}});
        json!({"messages": [said("user", "Hi")], "tools": [tool]})
    };
    let text = "a".repeat(9 << 20);
    assert_refuses(&server, "/apply-template", with_tool(9), 400, "too many bytes of text");
    assert_refuses(&server, "/tokenize", json!({"content": text}), 400, "too many bytes of text");
    assert_refuses(&server, "/v1/completions", json!({"prompt": text}), 400, "too many bytes of text");
    assert_refuses(&server, CHAT, with_tool(47), 413, "reading it could take");
    assert_refuses(&server, CHAT, with_tool(48), 413, "the pictures of earlier messages count too");
}

#[test]
fn a_picture_is_seen_however_its_part_is_spelled() {
    let server = start(MODELS[0], Device::Host, QWEN_TEMPLATE);
    let (url, base64) = (data_url(&read("square.png")), BASE64_STANDARD.encode(read("square.png")));
    let blocks = json!([{"type": "image", "source": {"data": base64}}, {"type": "text", "text": "Look."}]);
    let expected = prompt(&server, [said("user", blocks.clone())]);
    assert!(expected.contains("<|vision_end|>Look."));
    let asking = |part: Value| said("user", json!([part, "Look."]));
    for message in [
        said("user", [json!({"type": "document", "source": {"type": "content", "content": blocks}})]),
        json!({"role": "user", "content": "Look.", "images": [base64]}),
        asking(json!({"image_url": {"url": url}})),
        asking(picture_part(&base64)),
        asking(json!({"type": "input_file", "file_data": base64})),
    ] {
        assert_eq!(prompt(&server, [message]), expected);
    }
    let count =
        |input: Value| prompt_tokens(&server, "/v1/responses/input_tokens", &json!({"input": [input]}));
    let part = json!({"type": "input_image", "image_url": url});
    assert_eq!(count(part.clone()), count(said("user", [part])));

    let svg = json!({"type": "input_file", "file_data": "data:image/svg+xml;base64,PHN2Zy8+"});
    let prompt = prompt(&server, [said("user", [svg, json!({"image_url": "a.png"})])]);
    assert!(prompt.contains("<svg/>") && prompt.contains(r#"{"image_url":"a.png"}"#), "{prompt}");
    let tokens = |reasoning: Value| {
        let answer = said("assistant", json!(["<think>", reasoning, "</think>Yes."]));
        prompt_tokens(
            &server,
            "/tokenize",
            &json!({"messages": [said("user", "Hi"), answer, said("user", "Hi")]}),
        )
    };
    assert_eq!(tokens(square()), tokens("Hm.".into()));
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
        (data("qwen3moe"), "--vision", "cannot read pictures"),
        (seeing.to_path_buf(), &format!("--mmproj {}", seeing.display()), "is no vision projector"),
    ] {
        let mut process = Process::start(&format!("run Hello --device host {flags}"), &model, |_| ());
        assert!(!process.wait().success() && process.log().contains(cause), "{cause}: {}", process.log());
    }
}
