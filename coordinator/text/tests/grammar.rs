//! What a constraint allows and forbids.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use serde_json::json;
use terrace_interface::{Finish, TokenSet};
use terrace_text::{Chat, ToolChoice};

use crate::answers::{JSON, LIST, Request, XML, hermes, question, with_tools, xml};
use crate::forms::Form;
use crate::models::{decode, encode, with_tokens};

fn with_schema(template: &str, chat: Chat) -> Request {
    let mut request = Request::new(template, &chat);
    let properties = json!({"n": {"type": "integer"}, "s": {"type": "string"}});
    request.structure.schema = Some(
        json!({"type": "object", "properties": properties, "required": ["n"], "additionalProperties": false}),
    );
    request
}

fn required() -> Chat {
    Chat { tool_choice: ToolChoice::Required, ..with_tools() }
}

fn strict() -> Chat {
    let mut chat = with_tools();
    chat.tools[0].strict = true;
    chat
}

fn thinking(chat: Chat) -> Chat {
    Chat { thinking: Some(true), ..chat }
}

#[test]
fn free_answers_have_no_constraint() {
    for chat in [thinking(with_tools()), Chat { thinking_budget: Some(5), ..with_tools() }] {
        let request = Request::new(XML, &chat);
        assert!(request.model.constraint(&request.structure, &Default::default()).unwrap().is_none());
    }
}

#[test]
fn a_schema_binds_the_whole_text() {
    let allowed = [r#"{"n": 1}"#, r#"{"n":-2,"s":"🦀\n<think>"}"#, r#"{"s": "", "n": 1}"#];
    let forbidden = [
        "",
        "{}",
        r#"{"n": 1"#,
        r#"{"n": "1"}"#,
        r#"{"n": 1} "#,
        r#"{"n":    1}"#,
        r#"{"n": 1, "n": 1}"#,
        r#"{"n": 1, "s": "<|im_start|>"}"#,
    ];
    with_schema(JSON, question(Vec::new())).check(&allowed, &forbidden);
}

#[test]
fn a_schema_binds_only_after_the_reasoning() {
    let chat = || question(Vec::new());
    let allowed = ["Any {words.\n</think>\n\n{\"n\": 1}", "</think>{\"n\": 1}"];
    with_schema(XML, thinking(chat())).check(&allowed, &["Any words.", "Any.</think>Words."]);
    let allowed = ["<think>Any words.</think>\n{\"n\": 1}", "{\"n\": 1}"];
    let forbidden = ["<think>Any.", "Any.", "<think></think><think></think>{\"n\": 1}"];
    with_schema(JSON, thinking(chat())).check(&allowed, &forbidden);
    with_schema(JSON, chat()).check(&[], &allowed[..1]);
}

#[test]
fn the_reasoning_is_closed_when_its_budget_is_spent() {
    let budget = |tokens| Chat { thinking_budget: Some(tokens), ..thinking(question(Vec::new())) };
    let allowed = ["abc\n</think>Any length.", "ab</think>Any length.", "ab"];
    Request::new(XML, &budget(3)).check(&allowed, &["abcd</think>So.", "abc"]);
    Request::new(XML, &budget(0)).check(&["\n</think>So."], &["a</think>So."]);
    Request::new(JSON, &budget(3))
        .check(&["<think>abc\n</think>So.", "No reasoning."], &["<think>abcd</think>"]);
    with_schema(XML, budget(3)).check(&["abc\n</think>\n\n{\"n\": 1}"], &["abc\n</think>So."]);
}

#[test]
fn a_required_json_call_follows_a_tool() {
    let now = hermes("now", "{}");
    let two = format!("{now}\n{}", hermes("f", "{\n  \"point\": [1, 2],\n  \"text\": \"a\"\n}"));
    let forbidden = [
        "Hello.",
        &hermes("g", "{}"),
        &hermes("f", "{}"),
        &hermes("f", r#"{"text": "a", "other": 1}"#),
        &hermes("f", r#"{"text": "a", "count": 101}"#),
        &format!("{now} So."),
    ];
    Request::new(JSON, &required()).check(&[&now, &two], &forbidden);
    Request::new(JSON, &Chat { single_call: true, ..required() }).check(&[&now], &[&two]);
    let named = Chat { tool_choice: ToolChoice::Named("now".into()), ..with_tools() };
    Request::new(JSON, &named).check(&[&now], &[&hermes("f", r#"{"text": "a"}"#), &format!("{now}\n{now}")]);
    let request = Request::new(JSON, &thinking(required()));
    request.check(&[&format!("<think>Hm.</think>\n\n{now}")], &[&format!("<think>{now}</think>{now}")]);
}

#[test]
fn a_required_list_follows_a_tool() {
    let two = r#"<|tool_call|>[{"name": "now", "arguments": {}}, {"name": "f", "arguments": {"text": ""}}]"#;
    let forbidden = ["Hello.", "<|tool_call|>[]", r#"<|tool_call|>[{"name": "now", "arguments": {"a": 1}}]"#];
    Request::new(LIST, &required()).check(&[two], &forbidden);
}

#[test]
fn a_required_xml_call_follows_a_tool() {
    let text = ("text", "  two\n\"lines\" <b>");
    let all = xml(
        "f",
        &[("point", "[1, 2.5]"), ("count", "30"), text, ("flag", "True"), ("unit", "km"), ("maybe", "x")],
    );
    let empty = xml("f", &[("text", "")]);
    let quoting = xml("f", &[("text", &format!("So:\n{all}\n")), ("count", "1")]);
    let allowed = [&all, &format!("{all}\n{all}"), &empty, &empty.replace("\n\n", "\n"), &quoting];
    let forbidden =
        [("count", "101"), ("count", "x"), ("unit", "miles"), ("point", "[\"a\"]"), ("other", "1"), text];
    let forbidden = forbidden.map(|parameter| xml("f", &[text, parameter]));
    let request = Request::new(XML, &required());
    request.check(&allowed.map(String::as_str), &forbidden.each_ref().map(String::as_str));
    let inline = "<tool_call><function=f><parameter=text>a</parameter><parameter=count>1</parameter></function></tool_call>";
    request.check(&[inline], &[&xml("f", &[]), "Hello."]);
}

#[test]
fn strict_tools_leave_text_free_until_a_call_opens() {
    let now = hermes("now", "{}");
    let request = Request::new(JSON, &thinking(strict()));
    request.check(&["Hello.", &now, &format!("<think>Hm.</think>Well.\n{now}")], &[&hermes("g", "{}")]);
    // No grammar has seen a call without its opening marker.
    assert!(request.read(&hermes("f", "{}")["<tool_call>".len()..]).calls.is_empty());
}

#[test]
fn slips_in_enforced_xml_give_the_evident_call_if_it_fits_the_schema() {
    let request = Request::new(XML, &strict());
    let good = xml("f", &[("count", "1"), ("text", "a")]);
    let unopened = good.replace("<tool_call>\n", "So.\n");
    for slip in
        [&unopened, &good.replace("a\n</parameter>", "a"), &good.replace("a\n</parameter>", "a</parameter>")]
    {
        request.check(&[slip], &[&slip.replace('1', "x")]);
        assert_eq!(request.parts(slip)[2], json!([["f", {"count": 1, "text": "a"}]]));
    }
    assert!(request.read(&xml("save", &[("file", "a")]).replace("</parameter>\n", "")).calls.is_empty());
}

#[test]
fn a_strict_list_is_bound_after_either_opening() {
    let request = Request::new(LIST, &strict());
    for start in ["<|tool_call|>", "Well.<|tool_call|>", "<tool_call>", "Well.<tool_call>"] {
        let call = format!(r#"{start}[{{"name": "now", "arguments": {{}}}}]"#);
        request.check(&[&call, "", "Well. <tool"], &[&call.replace("now", "g"), start]);
    }
}

#[test]
fn with_a_schema_and_tools_the_answer_is_one_or_the_other() {
    with_schema(JSON, with_tools()).check(&[&hermes("now", "{}"), r#"{"n": 1}"#], &["Hello."]);
}

/// What ends a bare value.
fn value_closer(form: Option<Form>) -> &'static str {
    match form {
        Some(Form::Glm | Form::GlmLines) => "</arg_value><",
        Some(Form::MiniMax) => "</parameter>\n<",
        _ => "\n</parameter>\n",
    }
}

/// A model that picks at random, but leans towards the tokens that close something.
fn babble(request: &Request, value_closer: &str, seed: u64) -> Vec<u32> {
    let model = &request.model;
    let closers =
        [value_closer, "\"", "]", "}", ",", ":", "<|im_end|>", "<|\"|>", "</think>", "<|end|>"].into_iter();
    let closers: Vec<u32> =
        closers.filter_map(|text| Some(<[u32; 1]>::try_from(encode(model, text)).ok()?[0])).collect();
    let mut constraint = model.constraint(&request.structure, &Default::default()).unwrap().unwrap();
    let mut ids = Vec::new();
    while !ids.last().is_some_and(|id| model.tokenizer().end_tokens().contains(id)) {
        let random = BuildHasherDefault::<DefaultHasher>::new().hash_one((seed, ids.len())) as usize;
        let (vocab, mut mask) = (model.tokenizer().vocab(), TokenSet::all(model.tokenizer().vocab()));
        constraint.mask(&mut mask).unwrap();
        let mut allowed: Vec<u32> = (0..vocab as u32).filter(|&id| mask.contains(id)).collect();
        if random.is_multiple_of(2) && allowed.iter().any(|id| closers.contains(id)) {
            allowed.retain(|id| closers.contains(id));
        }
        ids.push(allowed[random / 2 % allowed.len()]);
        constraint.accept(ids[ids.len() - 1]).unwrap();
    }
    ids
}

#[test]
fn whatever_the_grammar_allows_is_read_as_calls() {
    let mut chat = required();
    // A grammar cannot keep a model from repeating a key that no schema lists.
    chat.tools[0].parameters.as_mut().unwrap()["properties"]["map"]["maxProperties"] = 1.into();
    for form in Form::ALL.map(Some).into_iter().chain([None]) {
        let closer = value_closer(form);
        let request = Request::to(with_tokens(form.map_or(LIST, Form::template), &[closer]), &chat);
        for seed in 0..50 {
            let ids = babble(&request, closer, seed);
            let answer = request.run(&ids, Finish::Stop);
            assert_eq!(
                (answer.text.as_str(), answer.calls.is_empty()),
                ("", false),
                "{}",
                decode(&request.model, &ids)
            );
            assert!(
                answer.calls.iter().all(|(name, arguments)| name != "f" || arguments.contains(r#""text":""#))
            );
        }
    }
}
