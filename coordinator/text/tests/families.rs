//! The protocols of gpt-oss, Gemma, GLM, Flint and MiniMax, on their published templates.

use serde_json::{Value, json};
use terrace_interface::Finish;
use terrace_text::{Chat, Effort, Ending, Message, Role, Specials, TokenKind, ToolCall, ToolChoice};

use crate::answers::{Answer, LIST, Request, question, render, tool, with_tools};
use crate::forms::Form;
use crate::models::{
    FLINT, GEMMA_4, GLM_4_5, GLM_4_7, GPT_OSS, MINIMAX_M2, encode, model, with_typed_tokens,
};

const ANALYSIS: &str = "<|channel|>analysis<|message|>";
const NEXT: &str = "<|end|><|start|>assistant";
const FINAL: &str = "<|channel|>final<|message|>";

/// A template, its form of calls, and what its model writes before and after its reasoning and before its text.
const FAMILIES: [(&str, Form, [&str; 3]); 6] = [
    (GPT_OSS, Form::Harmony, [ANALYSIS, NEXT, FINAL]),
    (GEMMA_4, Form::Gemma, ["<|channel>thought\n", "\n<channel|>", ""]),
    (GLM_4_5, Form::GlmLines, ["\n<think>", "</think>\n", ""]),
    (GLM_4_7, Form::Glm, ["", "</think>", ""]),
    (FLINT, Form::Glm, ["<think>", "</think>", ""]),
    (MINIMAX_M2, Form::MiniMax, ["", "\n</think>\n\n", ""]),
];

fn thinking(chat: Chat) -> Chat {
    Chat { thinking: Some(true), ..chat }
}

/// The calls alone.
fn calls(form: Form, name: &str, arguments: &[Value]) -> String {
    form.answer(name, arguments)[form.opening().len()..].into()
}

/// Gemma's text, with `§` for the token that delimits a string.
fn gemma(text: &str) -> String {
    text.replace('§', r#"<|"|>"#)
}

#[test]
fn each_family_gives_its_reasoning_text_and_calls() {
    let all = json!({
        "text": " two\n\"lines\" \\n <b>é🦀</b>\n", "count": 30, "flag": true, "unit": "1", "maybe": null,
        "point": [1.5, -2], "map": {"a b": {"c": ["d", {}]}},
    });
    let both = [all, json!({"text": "30"})];
    for (template, form, [open, close, start]) in FAMILIES {
        let request = Request::new(template, &thinking(with_tools()));
        assert_eq!(
            request.parts(&format!("{open}Hm.{close}{start}So.")),
            json!(["Hm.", "So.", []]),
            "{form:?}"
        );
        let preamble = match form {
            Form::Harmony => format!("<|channel|>commentary<|message|>Well.{NEXT}"),
            Form::GlmLines | Form::MiniMax => "Well.\n".into(),
            _ => "Well.".into(),
        };
        let answer = format!("{open}Hm.{close}{preamble}{}", calls(form, "f", &both));
        assert_eq!(
            request.parts(&answer),
            json!(["Hm.", "Well.", [["f", both[0]], ["f", both[1]]]]),
            "{answer}"
        );
        let single =
            Request::new(template, &Chat { single_call: true, ..thinking(with_tools()) }).read(&answer);
        assert_eq!((single.calls.len(), single.ending), (1, Some(Ending::SingleCall)), "{answer}");
    }
}

#[test]
fn each_family_ends_with_its_own_tokens() {
    for (template, ends, others) in [
        (GPT_OSS, ["<|return|>", "<|call|>"].as_slice(), "<|end|>"),
        (GEMMA_4, &["<turn|>", "<|tool_response>"], "<tool_call|>"),
        (GLM_4_7, &["<|user|>", "<|observation|>"], "</tool_call>"),
        (MINIMAX_M2, &["[e~["], "</minimax:tool_call>"),
    ] {
        let model = model(template);
        let is_end = |text| model.tokenizer().end_tokens().contains(&encode(&model, text)[0]);
        assert!(ends.iter().all(|text| is_end(text)) && !is_end(others), "{ends:?}");
    }
}

#[test]
fn a_call_that_is_drafted_quoted_or_not_offered_is_none() {
    for (template, form, [open, close, start]) in FAMILIES {
        let request = Request::new(template, &thinking(with_tools()));
        let read = request.read(&format!("{open}Hm.{close}{}", calls(form, "rm", &[json!({"file": "all"})])));
        assert!(read.calls.is_empty() && read.text.contains("rm") && read.text.contains("all"), "{read:?}");
        // Harmony's calls are messages of their own, so its model can quote only their spelling.
        let specials = if form == Form::Harmony { Specials::Text } else { Specials::Tokens };
        let call = calls(form, "save", &[json!({"file": "a", "body": "b"})]);
        let quoted =
            request.model.tokenizer().encode(&call, specials, usize::MAX, &Default::default()).unwrap();
        for (before, after) in [
            (format!("{open}Hm.\n"), format!("\nNo.{close}{start}So.")),
            (format!("{open}Hm.{close}{start}Like this:\n```\n"), "\n```".into()),
            (format!("{open}Hm.{close}{start}You could write "), " to save.".into()),
        ] {
            let ids =
                [encode(&request.model, &before), quoted.clone(), encode(&request.model, &after)].concat();
            let read = request.run(&ids, Finish::Stop);
            assert!(
                read.calls.is_empty() && (read.reasoning.clone() + &read.text).contains(&call),
                "{read:?}"
            );
        }
    }
}

#[test]
fn a_long_call_streams_and_is_never_closed_if_it_is_cut_off() {
    let arguments = json!({"file": "a", "body": "One \"line\" of <b>🦀</b>.\n".repeat(40)});
    for (template, form, _) in FAMILIES {
        let request = Request::new(template, &with_tools());
        let ids = encode(&request.model, &form.answer("save", std::slice::from_ref(&arguments)));
        let (mut decoder, mut so_far) = (request.decoder(), Answer::default());
        ids[..ids.len() - 50].iter().for_each(|&id| so_far.add(decoder.push(id)));
        let (sent, whole) = (so_far.open_call.unwrap(), arguments.to_string());
        assert!(whole.starts_with(&sent) && sent.len() > whole.len() - 80, "{sent}");
        let cut = request.run(&ids[..600], Finish::Length);
        assert_eq!((cut.calls.len(), cut.ending), (0, Some(Ending::AbandonedCall)), "{form:?}");
    }
}

#[test]
fn slips_give_the_evident_call() {
    let slips: [(Form, &[(&str, &str)]); 5] = [
        (
            Form::Glm,
            &[
                ("a</arg_value>", "a"),
                ("b</arg_value>", "b"),
                ("file</arg_key>", "file"),
                ("<arg_value>", ""),
                ("<arg_key>", ""),
                ("<arg_key>", " "),
                ("<arg_key>", "<arg_key><arg_key>"),
                ("</arg_key>", "</arg_key></arg_key>"),
                ("<arg_value>", "<arg_value><arg_value>"),
                ("</arg_value>", "</arg_value></arg_value>"),
                (
                    "<arg_key>file</arg_key><arg_value>a</arg_value><arg_key>body</arg_key><arg_value>b</arg_value>",
                    r#"{"file": "a", "body": "b"}"#,
                ),
                ("<tool_call>", "<tool_call><tool_call>"),
                ("<tool_call>", "<tool_call>\n"),
                ("</tool_call>", "</tool_call></tool_call>"),
                ("><", ">\n<"),
            ],
        ),
        (
            Form::GlmLines,
            &[("<arg_value>", ""), ("<arg_key>", ""), ("</arg_value>", "</arg_value>\n</arg_value>")],
        ),
        (
            Form::MiniMax,
            &[
                ("\">", ">"),
                ("=\"", "="),
                ("a</parameter>", "a"),
                ("b</parameter>", "b"),
                ("\"", ""),
                ("\"", "'"),
                ("<minimax:tool_call>\n", ""),
                ("</invoke>\n", ""),
                ("\n</minimax:tool_call>", ""),
                ("\n<p", "\n  <p"),
            ],
        ),
        (
            Form::Gemma,
            &[
                ("§", "\""),
                ("§", "'"),
                ("file", "\"file\""),
                ("file", "§file§"),
                ("§a", "a"),
                ("call:", ""),
                ("call:", ":"),
                ("call:", "call: "),
                ("save", "save "),
                ("<|tool_call>", ""),
                ("}", "}}"),
                ("{file:§a§,body:§b§}", r#"{{"file":"a","body":"b"}}"#),
                ("}", ""),
                ("}", ",}"),
                (",", ", "),
                ("<tool_call|>", ""),
                ("<|tool_call>", "<|tool_call><|tool_call>"),
            ],
        ),
        (
            Form::Harmony,
            &[
                ("<|channel|>commentary to=functions.save ", " to=functions.save<|channel|>commentary "),
                ("commentary", "analysis"),
                ("<|constrain|>json", ""),
                (" <|constrain|>json", "<|channel|>commentary"),
                ("functions.", ""),
                ("<|message|>", "<|message|><|message|>"),
                ("<|message|>", ""),
                ("}", "}}"),
                ("}", "<|call|>"),
                ("\"", "'"),
            ],
        ),
    ];
    let arguments = [json!({"file": "a", "body": "b"})];
    for (form, slips) in slips {
        let (request, good) = (Request::new(form.template(), &with_tools()), form.answer("save", &arguments));
        for (from, to) in slips {
            let slip = good.replace(&gemma(from), &gemma(to));
            assert_ne!(slip, good);
            assert_eq!(request.parts(&slip), json!(["", "", [["save", arguments[0]]]]), "{slip}");
        }
    }
}

#[test]
fn slips_with_two_readings_stay_text() {
    let (glm, minimax) =
        ("<tool_call>f<arg_key>text</arg_key>", "<minimax:tool_call>\n<invoke name=\"f\">\n");
    for (form, answer) in [
        (Form::Glm, format!("{glm}</tool_call>")),
        (Form::Glm, format!("{glm}</arg_value>a</arg_value></tool_call>")),
        (Form::Glm, format!("{glm}<arg_valuea</arg_value></tool_call>")),
        (Form::Glm, format!("{glm}<arg_value><arg_value>a</arg_value></arg_value></tool_call>")),
        (Form::Glm, "<tool_call>fun</arg_key><arg_value>a</arg_value></tool_call>".into()),
        (Form::Glm, r#"<tool_call>f{"name": "f", "arguments": {"text": "a"}}</tool_call>"#.into()),
        (Form::MiniMax, format!("{minimax}<parameter name=\"texta>b</parameter>\n</invoke>")),
        (Form::MiniMax, format!("{minimax}<parameter name=\"text\">a</parameter></parameter>\n</invoke>")),
        (Form::Gemma, "<|tool_call>call:f{map:{a:1},count:2}}<tool_call|>".into()),
        (Form::Glm, r#"<tool_call>f{"text": "a"}{"count": 1}</tool_call>"#.into()),
        (Form::Gemma, "<|tool_call>call:n ow{}<tool_call|>".into()),
    ] {
        let read = Request::new(form.template(), &with_tools()).parts(&format!("{}{answer}", form.opening()));
        assert_eq!(read, json!(["", answer, []]));
    }
}

#[test]
fn a_function_without_arguments_may_close_itself() {
    let answer =
        "</think><minimax:tool_call>\n<invoke name=\"now\"/>\n<invoke name=\"now\" />\n</minimax:tool_call>";
    assert_eq!(
        Request::new(MINIMAX_M2, &with_tools()).parts(answer),
        json!(["", "", [["now", {}], ["now", {}]]])
    );
}

#[test]
fn an_enforced_value_may_hold_elements_that_close_as_it_does() {
    let chat = Chat { tool_choice: ToolChoice::Required, ..with_tools() };
    let parameters = [
        r#"<a><parameter name="x">1</parameter></a>"#,
        r#"<parameter name="x" type="y">1</parameter><parameter>2</parameter>"#,
        "<parameter name=\"x\">\n<parameter name=\"y\">\n1\n</parameter>\n</parameter>\n<b/>",
        r#"<parameter name="x"/>"#,
    ];
    let values = ["<a><arg_value>1</arg_value></a>"];
    for (form, texts) in [(Form::MiniMax, &parameters[..]), (Form::Xml, &parameters), (Form::Glm, &values)] {
        let request = Request::new(form.template(), &chat);
        for text in texts {
            let [good, bad] = [1, 101].map(|count| json!({"text": text, "count": count}));
            let answer = form.answer("f", std::slice::from_ref(&good));
            request.check(&[&answer], &[&form.answer("f", &[bad])]);
            assert_eq!(request.parts(&answer), json!(["", "", [["f", good]]]), "{answer}");
        }
    }
}

#[test]
fn flints_tags_may_be_special_tokens() {
    let is_tag = |text: &str| ["arg_", "think>", "tool_call>"].iter().any(|name| text.contains(name));
    let arguments = [json!({"text": "a <think> b <tool_call> c", "count": 1})];
    let answer = format!("<think>Hm.</think>{}", Form::Glm.answer("f", &arguments));
    for tool_choice in [ToolChoice::Auto, ToolChoice::Required] {
        let mut chat = Chat { tool_choice, ..thinking(with_tools()) };
        chat.tools[0].strict = true;
        let model =
            with_typed_tokens(FLINT, &[], |text, kind| if is_tag(text) { TokenKind::Special } else { kind });
        let request = Request::to(model, &chat);
        request.check(&[&answer], &[&answer.replace('1', "101")]);
        assert_eq!(request.parts(&answer), json!(["Hm.", "", [["f", arguments[0]]]]));
    }
}

#[test]
fn harmony_loses_no_text_to_a_broken_header() {
    let request = Request::new(GPT_OSS, &with_tools());
    let long = "My analysis. ".repeat(100);
    for (answer, reasoning, text) in [
        ("My analysis.".into(), "", "My analysis."),
        (long.clone(), "", &long),
        ("<|channel|>final My analysis.".into(), "", "My analysis."),
        (format!("<|channel|>analysis{FINAL}So."), "", "So."),
        (format!("{ANALYSIS}Hm.{FINAL}So."), "Hm.", "So."),
        (format!("{ANALYSIS}A.{NEXT}{ANALYSIS}B.{NEXT}{FINAL}C.{NEXT}{FINAL}D."), "A.\n\nB.", "C.\n\nD."),
        ("<|channel|>analysis to=python<|message|>1 + 1".into(), "", "to=python 1 + 1"),
    ] {
        assert_eq!(request.parts(&answer), json!([reasoning, text, []]), "{answer}");
    }
}

#[test]
fn a_string_may_hold_the_spelling_of_a_marker() {
    let text = gemma("§ <tool_call|> <|end|><|call|>");
    for form in [Form::Gemma, Form::Harmony] {
        let request = Request::new(form.template(), &with_tools());
        let tokenizer = request.model.tokenizer();
        let spelled = if form == Form::Gemma { text.clone() } else { text.replace('"', "\\\"") };
        let answer = form.answer("f", &[json!({"text": "#"})]).replace('#', &tokenizer.escape(&spelled));
        let ids =
            tokenizer.encode(&answer, Specials::UnlessEscaped, usize::MAX, &Default::default()).unwrap();
        assert_eq!(request.run(&ids, Finish::Stop).parsed_calls(), [json!(["f", {"text": text}])]);
    }
}

#[test]
fn gemma_may_open_its_thought_channel_although_thinking_is_off() {
    let request = Request::new(GEMMA_4, &with_tools());
    assert_eq!(request.parts("<|channel>thought\nHm.<channel|>So."), json!(["Hm.", "So.", []]));
    assert_eq!(request.parts("<|channel>thought\n<channel|>So."), json!(["", "So.", []]));
}

#[test]
fn gemmas_thought_channel_may_lack_its_name_or_open_twice() {
    let request = Request::new(GEMMA_4, &thinking(with_tools()));
    for (answer, reasoning, text) in [
        ("<|channel>then.<channel|>So.", "then.", "So."),
        ("<|channel><|channel>thought\nHm.<channel|>So.", "Hm.", "So."),
        ("<|channel><channel|>So.", "", "So."),
        ("So.<|channel>", "", "So."),
    ] {
        assert_eq!(request.parts(answer), json!([reasoning, text, []]), "{answer}");
    }
}

#[test]
fn a_raw_completion_shows_a_protocols_markers() {
    let request = Request { model: model(GPT_OSS), ..Request::raw(&[]) };
    let text = format!("{ANALYSIS}Hm.{NEXT}{FINAL}So.");
    assert_eq!(request.read(&text).text, text);
}

#[test]
fn a_grammar_binds_each_family_after_its_reasoning() {
    for (template, form, [open, close, start]) in FAMILIES {
        let answer = |rest: &str| format!("{open}Any {{words.{close}{rest}");
        let call = |name, arguments| answer(&calls(form, name, &[arguments]));
        let (good, now) = (call("f", json!({"count": 1, "text": "a"})), call("now", json!({})));
        let (text, json) = (answer(&format!("{start}So.")), answer(&format!("{start}[1]")));
        let wrong =
            [call("g", json!({})), call("f", json!({})), call("f", json!({"count": 101, "text": "a"}))];
        let wrong = wrong.each_ref().map(String::as_str);
        let required = Chat { tool_choice: ToolChoice::Required, ..thinking(with_tools()) };
        Request::new(template, &required).check(&[&good, &now], &[wrong.as_slice(), &[&text]].concat());
        let mut strict = thinking(with_tools());
        strict.tools[0].strict = true;
        Request::new(template, &strict).check(&[&good, &now, &text], &wrong);
        let mut request = Request::new(template, &thinking(question(Vec::new())));
        request.structure.schema = Some(json!({"type": "array"}));
        request.check(&[&json], &[&text, &format!("{open}Any words.")]);
    }
}

#[test]
fn each_familys_reasoning_is_closed_when_its_budget_is_spent() {
    for (template, form, [open, close, start]) in FAMILIES {
        // The line break after Gemma's marker is a token of its reasoning.
        let budget =
            Chat { thinking_budget: Some(3 + usize::from(form == Form::Gemma)), ..thinking(with_tools()) };
        let close = if close.starts_with("</think>") { format!("\n{close}") } else { close.into() };
        let answer = |reasoning| format!("{open}{reasoning}{close}{start}Any length.");
        Request::new(template, &budget).check(&[&answer("abc")], &[&answer("abcd")]);
    }
}

/// A question, two calls after some text, and their results in the other order.
fn two_calls() -> Chat {
    let call = |id: &str| ToolCall { id: id.into(), name: format!("f{id}"), arguments: r#"{"x": 1}"#.into() };
    let result = |id: &str| Message { call_id: id.into(), ..Message::new(Role::Tool, format!("R{id}")) };
    let calls = vec![call("1"), call("2")];
    let asking = Message { reasoning: "Hm.".into(), calls, ..Message::new(Role::Assistant, "Well.") };
    let mut chat = thinking(with_tools());
    chat.messages.extend([asking, result("2"), result("1")]);
    chat
}

#[test]
fn text_stands_before_its_calls_and_each_result_has_its_tools_name() {
    let harmony_round = |n| {
        format!(
            "<|start|>assistant to=functions.f{n}<|channel|>commentary json<|message|>{{\"x\": 1}}<|call|>\
             <|start|>functions.f{n} to=assistant<|channel|>commentary<|message|>\"R{n}\"<|end|>"
        )
    };
    let harmony = format!(
        "{ANALYSIS}Hm.{NEXT}<|channel|>commentary<|message|>Well.<|end|>{}{}<|start|>assistant",
        harmony_round(1),
        harmony_round(2)
    );
    let gemma = gemma(
        "Hm.\n<channel|>Well.<|tool_call>call:f1{x:1}<tool_call|><|tool_call>call:f2{x:1}<tool_call|>\
         <|tool_response>response:f1{value:§R1§}<tool_response|>\
         <|tool_response>response:f2{value:§R2§}<tool_response|><|channel>thought\n",
    );
    for (template, end) in [(GPT_OSS, harmony), (GEMMA_4, gemma)] {
        let prompt = render(&model(template), &two_calls()).unwrap().text();
        assert!(prompt.ends_with(&end), "{prompt}");
    }
}

#[test]
fn results_are_shown_in_the_order_of_their_calls() {
    for template in Form::ALL.map(Form::template).into_iter().chain([FLINT, LIST]) {
        let prompt = render(&model(template), &two_calls()).unwrap().text();
        assert!(prompt.find("R1").unwrap() < prompt.find("R2").unwrap(), "{prompt}");
    }
    let mut one_result = two_calls();
    one_result.messages.pop();
    let prompt = render(&model(GPT_OSS), &one_result).unwrap().text();
    assert!(prompt.contains("functions.f2 to=assistant") && !prompt.contains("f1 to=assistant"), "{prompt}");
}

#[test]
fn a_schema_that_the_template_fails_on_goes_into_the_tools_description() {
    let odd = tool("odd", json!({"properties": {"level": {"enum": [1, 2], "default": 1}}}));
    let plain = tool("plain", json!({"properties": {"path": {"type": "string"}}}));
    let prompt = render(&model(GPT_OSS), &question(vec![odd, plain])).unwrap().text();
    assert!(
        prompt.contains(r#"{"enum": [1, 2], "default": 1}"#) && prompt.contains("path?: string"),
        "{prompt}"
    );
}

#[test]
fn gpt_oss_knows_three_levels_of_effort() {
    let model = model(GPT_OSS);
    for (effort, level) in [(Effort::None, "low"), (Effort::Medium, "medium"), (Effort::Max, "high")] {
        let prompt = render(&model, &Chat { effort: Some(effort), ..question(Vec::new()) }).unwrap().text();
        assert!(prompt.contains(&format!("Reasoning: {level}\n")), "{prompt}");
    }
    let variables = [("enable_thinking".into(), false.into())].into_iter().collect();
    for chat in [question(Vec::new()), Chat { variables, thinking: None, ..question(Vec::new()) }] {
        assert!(render(&model, &chat).unwrap().text().contains("Reasoning: low\n"));
    }
}
