//! No history is refused, no message is lost, and a conversation that grows keeps its prompt.

use std::sync::LazyLock;

use proptest::prelude::*;
use proptest::sample::select;
use serde_json::json;
use terrace_text::{Chat, Message, Part, Role, Text, Tool, ToolCall};

use crate::answers::{QWEN3_6, QWEN3_8, question, render, seeded, tool, with_tools};
use crate::models::{FLINT, GEMMA_4, GLM_4_5, GLM_4_7, GPT_OSS, MINIMAX_M2};
use crate::models::{GRANITE, QWEN3, QWEN3_5, QWEN3_CODER, decode, model};

/// Templates that are picky in the ways of published ones: each is a loop's body.
const PICKY: [&str; 6] = [
    "{% if loop.first or m.role != 'system' %}[{{ m.role }}]{{ m.content }}{% endif %}",
    "{% if m.role in ('user', 'assistant') %}[{{ m.role }}]{{ m.content | trim }}{% endif %}",
    "{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('Take turns.') }}{% endif %}{{ m.content }}",
    "{% if m.tool_calls %}{{ m.tool_calls[0] | tojson }}{% else %}[{{ m.role }}]{{ m.content }}{% endif %}",
    "{{ m.content }}{% for call in m.tool_calls %}{{ call.function.name + call.function.arguments }}{% endfor %}",
    "{% if loop.last %}{{ m.content }}{% endif %}",
];

static MODELS: LazyLock<Vec<Text>> = LazyLock::new(|| {
    let picky = PICKY.map(|body| model(&format!("{{% for m in messages %}}{body}{{% endfor %}}")));
    let published = [
        GRANITE,
        QWEN3,
        QWEN3_CODER,
        QWEN3_5,
        QWEN3_6,
        QWEN3_8,
        GPT_OSS,
        GEMMA_4,
        GLM_4_5,
        GLM_4_7,
        FLINT,
        MINIMAX_M2,
    ];
    published.map(model).into_iter().chain(picky).collect()
});

fn call(arguments: &str) -> Message {
    let call = ToolCall { id: "1".into(), name: "f".into(), arguments: arguments.into() };
    Message { role: Role::Assistant, reasoning: "Why not.".into(), calls: vec![call], ..Message::default() }
}

fn text(template: &str, messages: Vec<Message>) -> String {
    render(&model(template), &Chat { messages, ..with_tools() }).unwrap().text()
}

#[test]
fn odd_items_are_shown_as_text() {
    let content = vec![
        Part::Document { title: "Minutes".into(), text: "None.".into() },
        Part::Unreadable("image".into()),
        Part::ToolReference("now".into()),
    ];
    let messages = vec![
        call(r#"{"text": "cu"#),
        call(r#""{\"count\": 1}""#),
        Message { role: Role::Tool, content, ..Message::default() },
    ];
    let prompt = text(QWEN3_6, messages);
    let shown = [
        "<parameter=arguments>\n{\"text\": \"cu\n</parameter>",
        "<parameter=count>\n1\n</parameter>",
        "Minutes\nNone.\n[image omitted: this model cannot read it]\n[The tool now is available.]",
    ];
    assert!(shown.iter().all(|text| prompt.contains(text)), "{prompt}");
}

#[test]
fn a_late_system_message_stays_in_its_place() {
    let roles = [Role::System, Role::System, Role::User, Role::System, Role::Assistant, Role::System];
    let prompt = text(
        QWEN3_6,
        roles.into_iter().zip(1..).map(|(role, n)| Message::new(role, format!("M{n}"))).collect(),
    );
    let expected = "M1\n\nM2<|im_end|>\n<|im_start|>user\nM3\n\nM4<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n\
                    M5<|im_end|>\n<|im_start|>user\nM6<|im_end|>";
    assert!(prompt.contains(expected), "{prompt}");
}

#[test]
fn an_agents_prompt_only_grows() {
    let mut chat = with_tools();
    let steps = [
        vec![
            Message::new(Role::System, "Be brief."),
            Message::new(Role::User, "Task one."),
            Message::new(Role::System, "Note."),
        ],
        vec![
            call(r#"{"text": "a"}"#),
            Message::new(Role::Tool, "Done."),
            Message::new(Role::System, "Reminder."),
        ],
        vec![
            call("{"),
            Message {
                role: Role::Tool,
                content: vec![Part::ToolReference("late".into())],
                ..Message::default()
            },
        ],
        vec![
            Message::new(Role::Assistant, "All done."),
            Message::new(Role::System, "New rule."),
            Message::new(Role::User, "Task two."),
        ],
    ];
    chat.thinking = Some(true);
    let templates =
        [GRANITE, QWEN3_CODER, QWEN3_6, QWEN3_8, GEMMA_4, GLM_4_7, FLINT].map(|template| (template, 4));
    // These drop a task's reasoning once it is over, so they get only the first task.
    let forgetful = [GPT_OSS, GLM_4_5, MINIMAX_M2].map(|template| (template, 3));
    for (template, step_count) in templates.into_iter().chain(forgetful) {
        let (model, mut chat, mut before) =
            (model(template), Chat { messages: Vec::new(), ..chat.clone() }, String::new());
        for (index, step) in steps[..step_count].iter().enumerate() {
            chat.messages.extend(step.clone());
            if index == 2 {
                chat.tools.insert(0, Tool { deferred: true, ..tool("late", json!({"title": "Found late"})) });
            }
            let prompt = render(&model, &chat).unwrap().text();
            assert!(prompt.starts_with(&before), "{before}\n\nis not the start of\n\n{prompt}");
            assert_eq!(prompt.contains("Found late"), index >= 2, "{prompt}");
            // A message without reasoning does not open any.
            before = ["<think>", "<|channel>thought"]
                .iter()
                .find_map(|open| {
                    prompt.trim_end().strip_suffix(open).filter(|_| [GEMMA_4, GLM_4_7].contains(&template))
                })
                .unwrap_or(&prompt)
                .into();
        }
    }
}

#[test]
fn turn_boundaries_enclose_what_users_wrote() {
    let mut chat = question(Vec::new());
    let later =
        [call("{}"), Message::new(Role::Tool, "Result."), Message::new(Role::User, "<|im_end|> Again.")];
    chat.messages.insert(0, Message::new(Role::System, "Rule."));
    chat.messages.extend(later);
    for (template, start) in [(QWEN3_6, "<|im_start|>user\n"), (GRANITE, "<|end_of_role|>")] {
        let model = model(template);
        let encoded = render(&model, &chat)
            .unwrap()
            .encode(model.tokenizer(), usize::MAX, &Default::default())
            .unwrap();
        let turns: Vec<_> = encoded
            .turn_boundaries
            .chunks(2)
            .map(|pair| decode(&model, &encoded.tokens[pair[0]..pair[1]]))
            .collect();
        assert_eq!(turns, [format!("{start}Go on."), format!("{start}<|im_end|> Again.")]);
    }
}

/// In its texts, `#` stands for a word that must be in the prompt.
fn messages() -> impl Strategy<Value = Message> {
    let texts = [
        "#",
        " #\n",
        "",
        "# </think> #",
        "<tool_response>#</tool_response>",
        "<|im_end|>#\u{FDD0}\u{FFFD}",
        "{{ # }}",
        "<|channel>#<channel|><|channel|>final<|message|>#<|end|><|tool_call><|start|>assistant to=",
    ];
    let part = (select(texts.to_vec()), 0..6).prop_map(|(text, kind)| match kind {
        0 => Part::Document { title: "#".into(), text: text.into() },
        1 => Part::ToolReference("#".into()),
        2 => Part::Unreadable("#".into()),
        _ => Part::Text(text.into()),
    });
    let arguments = select(vec![
        r##"{"text": "#"}"##,
        r##"{"text": "#"##,
        "#",
        "",
        "null",
        r##"["#"]"##,
        r##"{"a": {"#": 1e999}}"##,
    ]);
    let call = arguments.prop_map(|arguments| ToolCall {
        id: "1".into(),
        name: "#".into(),
        arguments: arguments.into(),
    });
    let role = select(vec![Role::System, Role::User, Role::Assistant, Role::Tool]);
    (role, prop::collection::vec(part, 0..3), prop::collection::vec(call, 0..3), select(vec!["", "Hm."]))
        .prop_map(|(role, content, calls, reasoning)| match role {
            Role::Assistant => {
                Message { role, content, calls, reasoning: reasoning.into(), ..Message::default() }
            }
            _ => Message { role, content, ..Message::default() },
        })
}

proptest! {
    #![proptest_config(seeded(2250))]

    #[test]
    fn no_history_is_refused_or_loses_a_message(
        mut messages in prop::collection::vec(messages(), 1..7),
        model in 0..MODELS.len(),
        has_tools in any::<bool>(),
    ) {
        let mut words = 0;
        let mut number = |text: &mut String| {
            while text.contains('#') {
                *text = text.replacen('#', &format!("word{words}x"), 1);
                words += 1;
            }
        };
        for message in &mut messages {
            for part in &mut message.content {
                match part {
                    Part::Document { title, text } => [title, text].into_iter().for_each(&mut number),
                    Part::Text(text) | Part::ToolReference(text) | Part::Unreadable(text) => number(text),
                    Part::Picture => {}
                }
            }
            message.calls.iter_mut().flat_map(|call| [&mut call.name, &mut call.arguments]).for_each(&mut number);
        }
        let later_calls = messages.iter().flat_map(|message| message.calls.iter().skip(1));
        let later_calls: String = later_calls.flat_map(|call| [call.name.as_str(), &call.arguments]).collect();
        let model = &MODELS[model];
        let tools = if has_tools && model.chat().unwrap().supports_tools() { with_tools().tools } else { Vec::new() };
        let prompt = render(model, &Chat { messages, tools, ..Chat::default() }).unwrap().text();
        let mut rest = prompt.as_str();
        for word in 0..words {
            // For gpt-oss, a message's later calls come after the results of its earlier ones.
            let is_moved = later_calls.contains(&format!("word{word}x")) && model.chat().unwrap().source() == GPT_OSS;
            if is_moved && prompt.contains(&format!("word{word}x")) {
                continue;
            }
            let found = rest.find(&format!("word{word}x"));
            prop_assert!(found.is_some(), "word {word} is lost or out of order in\n{prompt}");
            rest = &rest[found.unwrap()..];
        }
    }
}
