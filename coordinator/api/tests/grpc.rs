use futures_util::stream::{self, TryStreamExt};
use terrace_api::v1::generate_request::Input;
use terrace_api::v1::inference_client::InferenceClient;
use terrace_api::v1::item::Content;
use terrace_api::v1::{self, FinishReason, GenerateRequest, GenerateResponse, Message, Role};
use terrace_api::{Client, ClientError};
use terrace_interface::{Engine, Error};
use tonic::{Code, Status, Streaming};

use crate::chat::long_call;
use crate::engine::Script;
use crate::models::{END, QWEN3};
use crate::site::{Site, options};

pub fn start(site: &Site, input: Input) -> Result<Streaming<GenerateResponse>, Status> {
    let request = GenerateRequest { input: Some(input), ..Default::default() };
    site.wait(InferenceClient::new(site.channel()).generate(request)).map(tonic::Response::into_inner)
}

#[test]
fn a_chat_streams_one_response_a_token_and_tokenize_gives_its_prompt() {
    let site = Site::new(QWEN3);
    let chat = v1::Chat { messages: vec![Message::new(Role::User, "Hi")], ..Default::default() };
    let stream = start(site.say("<think>a</think>é"), Input::Chat(chat.clone())).unwrap();
    let responses: Vec<_> = site.wait(stream.try_collect()).unwrap();
    let parts: Vec<_> = responses
        .iter()
        .map(|part| (part.reasoning.as_str(), part.text.as_str(), part.tokens.len()))
        .collect();
    assert_eq!(
        parts,
        [("", "", 1), ("a", "", 1), ("", "", 1), ("", "", 1), ("", "é", 1), ("", "", 1), ("", "", 0)]
    );
    let finish = responses[6].finish.as_ref().unwrap();
    assert_eq!((finish.reason(), finish.completion_tokens, finish.cached_tokens), (FinishReason::Stop, 6, 1));

    let request =
        v1::TokenizeRequest { input: Some(v1::tokenize_request::Input::Chat(chat)), ..Default::default() };
    let tokens = site.wait(InferenceClient::new(site.channel()).tokenize(request)).unwrap();
    assert_eq!(tokens.into_inner().ids, site.last_request().prompt);
}

#[test]
fn items_stream_in_order_and_a_stored_answer_is_continued() {
    let (site, (call, arguments)) = (Site::new(QWEN3), long_call());
    let mut client = InferenceClient::new(site.channel());
    let tool = v1::Tool { name: "wait".into(), namespace: "clock".into(), ..Default::default() };
    let chat =
        v1::Chat { messages: vec![Message::new(Role::User, "Hi")], tools: vec![tool], ..Default::default() };
    let request = GenerateRequest {
        input: Some(Input::Chat(chat.clone())),
        store_as: "one".into(),
        ..Default::default()
    };
    site.say(&format!("<think>Hm.</think>So.\n{}", call.replace("wait", "clock.wait")));
    let responses: Vec<_> =
        site.wait(async { client.generate(request).await?.into_inner().try_collect().await }).unwrap();
    let mut strings = [const { String::new() }; 3];
    for piece in responses.iter().flat_map(|response| &response.items) {
        let (Content::Reasoning(text)
        | Content::Text(text)
        | Content::Call(v1::ToolCall { arguments: text, .. })) = piece.content.as_ref().unwrap();
        strings[piece.index as usize] += text;
    }
    assert_eq!(strings, ["Hm.", "So.", &arguments]);
    let calls: Vec<_> = responses.into_iter().flat_map(|response| response.tool_calls).collect();
    assert_eq!([&calls[0].namespace, &calls[0].name, &calls[0].arguments], ["clock", "wait", &arguments]);

    let id = v1::StoredResponseRequest { id: "one".into() };
    let stored = site.wait(client.get_stored_response(id.clone())).unwrap().into_inner();
    assert_eq!(stored.items[2].content, Some(Content::Call(calls[0].clone())));
    let next =
        v1::ApplyTemplateRequest { chat: Some(v1::Chat { previous_response_id: "one".into(), ..chat }) };
    let prompt = site.wait(client.apply_template(next.clone())).unwrap().into_inner().prompt;
    assert!(prompt.contains("So.\n<tool_call>\n{\"name\": \"clock.wait\""), "{prompt}");
    site.wait(client.delete_stored_response(id.clone())).unwrap();
    assert_eq!(site.wait(client.get_stored_response(id)).unwrap_err().code(), Code::NotFound);
    assert_eq!(site.wait(client.apply_template(next)).unwrap_err().code(), Code::InvalidArgument);
}

#[test]
fn the_model_describes_itself_on_both_protocols() {
    let site = Site::new("{{ messages }}");
    let expected = v1::ModelResponse {
        name: "owner/tiny".into(),
        context_tokens: 4000,
        vocab_tokens: 266,
        end_token_ids: vec![END, END + 2],
        supports_chat: true,
        supports_tools: false,
        chat_template: "{{ messages }}".into(),
        bos_token: None,
        eos_token: Some("<|im_end|>".into()),
        chat_sampling: Some(v1::Sampling::default()),
        parallel: 1,
        supports_images: false,
    };
    assert_eq!(
        site.wait(InferenceClient::new(site.channel()).model(v1::ModelRequest {})).unwrap().into_inner(),
        expected
    );
    let listed = &site.get("/v1/models").1["data"][0];
    assert_eq!((listed["id"].as_str(), listed["max_model_len"].as_u64()), (Some("owner/tiny"), Some(4000)));
    assert_eq!(site.get("/v1/models/owner/tiny").1, *listed);
}

#[test]
fn refusals_have_their_codes() {
    let site = Site::new(QWEN3);
    let code = |input| start(&site, input).unwrap_err().code();
    let no_role = v1::Chat { messages: vec![Message::default()], ..Default::default() };
    for input in
        [Input::Prompt("a".repeat(4000)), Input::Tokens(v1::Tokens { ids: vec![266] }), Input::Chat(no_role)]
    {
        assert_eq!(code(input), Code::InvalidArgument);
    }
    for (error, expected) in [
        (Error::QueueFull { limit: 1 }, Code::ResourceExhausted),
        (Error::Unavailable("".into()), Code::Unavailable),
    ] {
        site.script(Script::Refuse(error));
        assert_eq!(code(Input::Prompt("a".into())), expected);
    }
}

/// Fails to decode if the engine's status has a field that admin.proto lacks.
#[test]
fn the_admin_client_gets_the_engine_s_whole_status() {
    let site = Site::new("");
    let mut client = site.wait(Client::connect(&site.server.grpc_addr().unwrap().to_string(), None)).unwrap();
    site.wait(client.restart_worker("primary")).unwrap();
    let error = site.wait(client.restart_worker("third")).unwrap_err();
    assert_eq!(error.to_string(), "there is no worker named \"third\": the workers are primary");
    let status = site.wait(client.status()).unwrap();
    assert_eq!((status.workers[0].restarts, &status), (1, &site.wait(site.engine.status())));
    assert_eq!(site.get("/status").1, serde_json::to_value(status).unwrap());
}

#[test]
fn the_admin_client_names_a_wrong_address() {
    let site = Site::new("");
    let http = site.server.http_addr().to_string();
    let status = site.wait(async { Client::connect(&http, None).await?.status().await });
    assert!(status.unwrap_err().to_string().contains("give the service's --grpc-listen address"));
    assert!(matches!(site.wait(Client::connect("no such", None)), Err(ClientError::Address(_))));
    // Bound, so that nobody else can have the port, but not listening.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind(options(None).http).unwrap();
    let address = socket.local_addr().unwrap().to_string();
    let error = site.wait(Client::connect(&address, None)).err().unwrap().to_string();
    assert_eq!(error, format!("no service answers gRPC at {address}: Connection refused (os error 111)"));
}

#[test]
fn the_page_is_self_contained_and_its_map_is_on_both_protocols() {
    let site = Site::new("");
    let (status, page) = site.send("/", &[], b"");
    assert_eq!((status, page.contains("status/experts"), page.contains("://")), (200, true, false));
    assert_eq!(site.get("/status/experts").1, serde_json::json!({"layers": ["sprf"]}));
    let map =
        site.wait(v1::admin_client::AdminClient::new(site.channel()).expert_map(v1::ExpertMapRequest {}));
    assert_eq!(map.unwrap().into_inner().layers, ["sprf"]);
}

#[test]
fn metrics_show_the_status() {
    let (status, page) = Site::new("").send("/metrics", &[], b"");
    assert_eq!(status, 200);
    let lines = [
        "terrace_serving 1",
        "terrace_kv_tokens{state=\"used\"} 1024",
        "terrace_prefill_pending_tokens 750",
        "# TYPE terrace_worker_ready gauge",
        "terrace_worker_ready{worker=\"primary\"} 1",
        "# TYPE terrace_expert_uses_total counter",
        "terrace_expert_uses_total{tier=\"stage\"} 18446744073709551615",
        "terrace_decode_seconds_total{part=\"stage\"} 1.5",
    ];
    lines.iter().for_each(|line| assert!(page.lines().any(|other| other == *line), "{page} lacks {line}"));
}

/// The two versions have the same messages under different names.
macro_rules! services {
    ($site:expr, $version:ident) => {{
        use tonic_reflection::pb::$version::server_reflection_response::MessageResponse;
        use tonic_reflection::pb::$version::{
            ServerReflectionRequest, server_reflection_client, server_reflection_request,
        };
        let list = server_reflection_request::MessageRequest::ListServices(String::new());
        let request = ServerReflectionRequest { host: String::new(), message_request: Some(list) };
        let mut client = server_reflection_client::ServerReflectionClient::new($site.channel());
        let mut replies =
            $site.wait(client.server_reflection_info(stream::iter([request]))).unwrap().into_inner();
        let reply = $site.wait(replies.message()).unwrap().unwrap().message_response;
        let Some(MessageResponse::ListServicesResponse(list)) = reply else { panic!("{reply:?}") };
        list.service.into_iter().map(|service| service.name).collect::<Vec<_>>()
    }};
}

#[test]
fn both_versions_of_reflection_list_the_services() {
    let site = Site::loading(None);
    for names in [services!(site, v1), services!(site, v1alpha)] {
        for name in ["terrace.v1.Inference", "terrace.v1.Admin", "grpc.health.v1.Health"] {
            assert!(names.iter().any(|other| other == name), "{names:?} lacks {name}");
        }
    }
}
