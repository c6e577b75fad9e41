//! The API before real workers. Its parsing and its errors are tested in `coordinator/api`.

use std::io::{BufRead, BufReader};
use std::process::Command;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};
use terrace_interface::WorkerStatus;
use terrace_model::Gguf;
use terrace_text::{Specials, Text};

use crate::common::models::{Architecture, Synthetic};
use crate::common::{Answer, Completion, Device, Server, assert_same_bits, models, wait_for};

#[test]
fn the_real_model_s_token_ids_equal_those_of_its_tokenizer_json() {
    let text = Text::from_gguf(&Gguf::open(&models::real()).unwrap(), None).unwrap();
    let recorded = std::fs::read(models::data("token_ids.json")).unwrap();
    for (sample, ids) in serde_json::from_slice::<Vec<(String, Vec<u32>)>>(&recorded).unwrap() {
        assert_eq!(
            text.tokenizer().encode(&sample, Specials::Tokens, usize::MAX, &Default::default()).unwrap(),
            ids,
            "{sample:?}"
        );
    }
}

/// The weights are random, so nothing but the grammar can make the answer JSON.
fn a_schema_bound_stream_outlives_its_workers(device: Device) {
    const ITEMS: usize = 60;
    let model = models::tiny();
    let server = Server::start(&model, device, "--expert-cache 25%");
    let schema =
        json!({"type": "array", "items": {"enum": ["red", 17, null]}, "minItems": ITEMS, "maxItems": ITEMS});
    let request = Completion::new(models::prompt(20, 1), 2000)
        .sampled(1.0, 5)
        .with("ignore_eos", false)
        .with("response_format", json!({"type": "json_schema", "json_schema": {"schema": schema}}));
    let calm = server.complete(&request);
    assert_eq!(serde_json::from_str::<Vec<Value>>(&calm.text).unwrap().len(), ITEMS);

    for name in ["primary", "cpu"] {
        wait_for("a kill that comes before the answer's end", || {
            let mut stream = server.stream(&request);
            let mut chunks = Vec::from_iter(stream.next());
            let was_running = kill_during(&server, name, || chunks.extend(stream));
            let disturbed: Answer = chunks.into_iter().collect();
            assert_eq!(disturbed.text, calm.text);
            assert_same_bits(&calm.tokens, &disturbed.tokens, name);
            was_running.then_some(())
        });
    }
    server.stop();
}

/// The events of a streamed response as they come, without the ids and the date that each response has anew.
fn response_events(server: &Server, request: &Value) -> impl Iterator<Item = Value> + use<> {
    fn strip(json: &mut Value) {
        match json {
            Value::Array(items) => items.iter_mut().for_each(strip),
            Value::Object(fields) => {
                fields.retain(|name, _| !["id", "item_id", "call_id", "created_at"].contains(&name.as_str()));
                fields.values_mut().for_each(strip);
            }
            _ => {}
        }
    }
    let agent = ureq::Agent::config_builder().proxy(None).build().new_agent();
    let response = agent.post(server.url("/v1/responses")).send(request.to_string()).unwrap();
    BufReader::new(response.into_body().into_reader()).lines().filter_map(|line| {
        let mut event = line.unwrap().strip_prefix("data: ")?.parse().unwrap();
        strip(&mut event);
        Some(event)
    })
}

/// The answer is reasoning up to its budget, and then a call that is long enough to stream.
fn a_responses_stream_has_the_same_events_when_a_worker_is_killed(device: Device) {
    let template = include_str!("../../coordinator/text/tests/data/templates/qwen3.5.jinja");
    let tiny = Synthetic::new(Architecture::Qwen3Moe);
    let small = Synthetic {
        layers: 2,
        hidden: 128,
        heads: 2,
        kv_heads: 1,
        experts_used: 2,
        expert_width: 128,
        ..tiny
    };
    let model = models::edited(small, |header| header.set("tokenizer.chat_template", template));
    let server = Server::start(&model, device, "--expert-cache 25%");
    let list = json!({"type": "array", "items": {"enum": ["red", "green"]}, "minItems": 70, "maxItems": 70});
    let parameters = json!({"type": "object", "properties": {"colours": list}, "required": ["colours"]});
    let request = json!({
        "input": "Paint.", "tools": [{"type": "function", "name": "paint", "parameters": parameters}],
        "tool_choice": {"type": "function", "name": "paint"}, "reasoning": {"max_tokens": 40}, "seed": 5, "stream": true,
    });
    // This fills the prefix cache, whose count is in the last event. The answer ends beyond the prompt's last page, so its
    // tail serves no later request.
    response_events(&server, &request).for_each(drop);
    let calm: Vec<_> = response_events(&server, &request).collect();
    assert_eq!(calm.last().unwrap()["type"], "response.completed");

    for (name, moment) in
        [("cpu", "response.reasoning_text.delta"), ("primary", "response.function_call_arguments.delta")]
    {
        let before_kill = calm.iter().position(|event| event["type"] == moment).expect(moment) + 1;
        wait_for("a kill that comes before the answer's end", || {
            let mut events = response_events(&server, &request);
            let mut disturbed: Vec<_> = events.by_ref().take(before_kill).collect();
            let was_running = kill_during(&server, name, || disturbed.extend(events));
            assert_eq!(disturbed, calm, "{name}");
            was_running.then_some(())
        });
    }
    server.stop();
}

/// Kills a worker, reads the rest of an answer, and waits for the new worker. Says whether the answer was running.
fn kill_during(server: &Server, name: &str, read_the_rest: impl FnOnce()) -> bool {
    let worker = server.worker(name);
    kill(Pid::from_raw(worker.pid as i32), Signal::SIGKILL).unwrap();
    let was_running = server.status().requests.running == 1;
    read_the_rest();
    let is_replaced = |new: &WorkerStatus| new.restarts > worker.restarts && new.state == "ready";
    wait_for("the restart", || Some(server.worker(name)).filter(is_replaced));
    was_running
}

crate::on_each_device!(
    a_schema_bound_stream_outlives_its_workers,
    a_responses_stream_has_the_same_events_when_a_worker_is_killed,
);

#[test]
fn a_chat_s_sampling_comes_from_the_flags_and_then_from_the_file() {
    let model = models::edited(Synthetic::new(Architecture::Qwen3Moe), |header| {
        header.set("general.sampling.temp", 0.5f32);
        header.set("general.sampling.top_k", 20);
    });
    for (flags, expected) in [
        ("", json!([0.5, 20, 0.0])),
        ("--top-k 0 --min-p 0.25", json!([0.5, 0, 0.25])),
        ("--sampling-defaults neutral --min-p 0.25", json!([1.0, 0, 0.25])),
    ] {
        let server = Server::start(&model, Device::Host, &format!("--alias coder {flags}"));
        let props: Value = server.get("/props").1.parse().unwrap();
        let params = &props["default_generation_settings"]["params"];
        assert_eq!(json!([params["temperature"], params["top_k"], params["min_p"]]), expected, "{flags}");
        assert_eq!(props["model_alias"], "coder");
    }
}

#[test]
fn each_request_has_one_line_in_the_log_and_none_of_its_content() {
    let model = models::tiny();
    let server = Server::start(&model, Device::Host, "--max-context 512");
    server.post("/v1/completions?key=SECRET", &Completion::new("SECRET", 3).0);
    server.post("/v1/completions", &json!({"prompt": "a", "temperature": "SECRET"}));
    server.post("/v1/completions", &json!({"prompt": "SECRET".repeat(100)}));
    server.post("/v1/responses", &json!({"input": "a", "tools": [{"name": "SECRET?"}]}));
    server.get("/nowhere");
    assert!(server.admin("restart-worker nobody").log().contains("no worker named"));
    server.stream(&Completion::new("SECRET", 2)).for_each(drop);

    let log = server.stop().log();
    let expected = [
        [
            "POST /v1/completions status=200 client=127.0.0.1",
            "prompt_tokens=6 cached_tokens=0 completion_tokens=3",
        ],
        ["POST /v1/completions status=400", "the field temperature is refused"],
        ["POST /v1/completions status=400", "600 tokens does not fit a context of 512"],
        ["POST /v1/responses status=400", "invalid_request_error"],
        ["GET /nowhere status=404", "there is no endpoint"],
        ["/terrace.v1.Admin/RestartWorker status=NotFound", "client=127.0.0.1"],
        ["completion_tokens=2 first_token_seconds=", "finish=length"],
    ];
    let lines: Vec<_> = log.lines().filter(|line| line.contains(" status=")).collect();
    assert!(lines.len() == expected.len() && !log.contains("SECRET"), "{log}");
    for parts in expected {
        assert!(
            lines.iter().any(|line| parts.iter().all(|part| line.contains(part))),
            "{log} lacks {parts:?}"
        );
    }
}

#[test]
#[ignore = "needs the Python packages openai and anthropic"]
fn a_tool_round_trip_works_through_both_python_clients() {
    let model = models::real();
    let server = Server::start(&model, Device::Host, "");
    let status = Command::new("python3").args(["tests/system/sdk_clients.py", &server.url("")]).status();
    assert!(status.unwrap().success());
    server.stop();
}
