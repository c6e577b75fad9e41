//! Requests to a model of `models.rs`, and answers that it recites.

use std::time::UNIX_EPOCH;

use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};
use terrace_interface::{Constraint, Finish, TokenSet};
use terrace_text::{Chat, Decoder, Ending, Error, Event, Message, Prompt, Role, Structure, Text, Tool};

use crate::models::{END, GRANITE, QWEN3, QWEN3_5, encode, model};

pub const QWEN3_6: &str = include_str!("data/templates/qwen3.6.jinja");
pub const QWEN3_8: &str = include_str!("data/templates/qwen3.8.jinja");

/// A template for each form of calls.
pub const XML: &str = QWEN3_5;
pub const JSON: &str = QWEN3;
pub const LIST: &str = GRANITE;

/// `PROPTEST_CASES=2560` runs ten times as many cases.
pub fn seeded(cases: u32) -> Config {
    let cases = cases * Config::default().cases / 256;
    Config { cases, rng_seed: RngSeed::Fixed(14), failure_persistence: None, ..Config::default() }
}

pub fn tool(name: &str, parameters: Value) -> Tool {
    Tool { name: name.into(), parameters: Some(parameters), ..Tool::default() }
}

/// A question with `tools`, and with thinking off.
pub fn question(tools: Vec<Tool>) -> Chat {
    Chat {
        messages: vec![Message::new(Role::User, "Go on.")],
        tools,
        thinking: Some(false),
        ..Chat::default()
    }
}

/// A question with the tools `f`, `save` and `now`.
pub fn with_tools() -> Chat {
    let properties = json!({
        "text": {"type": "string"},
        "count": {"type": "integer", "maximum": 100},
        "flag": {"type": "boolean"},
        "unit": {"enum": ["1", "km"]},
        "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "either": {"type": ["string", "integer"]},
        "point": {"$ref": "#/$defs/point"},
        "map": {"type": "object"},
    });
    let point = json!({"type": "array", "items": {"type": "number"}});
    let text = json!({"type": "string"});
    question(vec![
        tool("f", json!({"properties": properties, "required": ["text"], "$defs": {"point": point}})),
        tool("save", json!({"properties": {"file": text, "body": text}, "required": ["file", "body"]})),
        Tool { name: "now".into(), ..Tool::default() },
    ])
}

pub fn xml(name: &str, parameters: &[(&str, &str)]) -> String {
    let tags = parameters.iter().map(|(key, value)| format!("<parameter={key}>\n{value}\n</parameter>\n"));
    format!("<tool_call>\n<function={name}>\n{}</function>\n</tool_call>", tags.collect::<String>())
}

pub fn hermes(name: &str, arguments: &str) -> String {
    format!("<tool_call>\n{{\"name\": \"{name}\", \"arguments\": {arguments}}}\n</tool_call>")
}

pub fn render(model: &Text, chat: &Chat) -> Result<Prompt, Error> {
    model.chat()?.render(chat, UNIX_EPOCH, &Default::default())
}

pub struct Request {
    pub model: Text,
    pub structure: Structure,
    pub stops: Vec<String>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Answer {
    pub reasoning: String,
    pub text: String,
    /// Each call's name and arguments.
    pub calls: Vec<(String, String)>,
    /// The arguments of a call that has started and not ended.
    pub open_call: Option<String>,
    pub ending: Option<Ending>,
}

impl Request {
    pub fn new(template: &str, chat: &Chat) -> Self {
        Self::to(model(template), chat)
    }

    pub fn to(model: Text, chat: &Chat) -> Self {
        Self { structure: render(&model, chat).unwrap().structure, model, stops: Vec::new() }
    }

    pub fn raw(stops: &[&str]) -> Self {
        Self {
            model: model(""),
            structure: Structure::default(),
            stops: stops.iter().map(|&stop| stop.into()).collect(),
        }
    }

    pub fn decoder(&self) -> Decoder {
        Decoder::new(self.model.tokenizer().clone(), &self.structure, self.stops.clone())
    }

    pub fn run(&self, ids: &[u32], finish: Finish) -> Answer {
        let (mut decoder, mut answer) = (self.decoder(), Answer::default());
        ids.iter().for_each(|&id| answer.add(decoder.push(id)));
        answer.add(decoder.finish(finish));
        answer.ending = decoder.ending().cloned();
        assert_eq!(answer.open_call.is_some(), answer.ending == Some(Ending::AbandonedCall));
        answer
    }

    /// A token for each byte, but for the markers of Harmony and Gemma, whose spellings are only text.
    pub fn bytewise(&self, text: &str) -> Vec<u32> {
        let tokenizer = self.model.tokenizer();
        let first_other = tokenizer.whole_token("</tool_call>").unwrap() + 1;
        let split = |id| match id >= first_other && tokenizer.is_special(id) {
            true => vec![id],
            false => tokenizer.bytes(id).iter().map(|&byte| byte.into()).collect(),
        };
        encode(&self.model, text).into_iter().flat_map(split).collect()
    }

    /// Reads an answer in its usual tokens, and checks that byte by byte it reads the same.
    pub fn read(&self, text: &str) -> Answer {
        let answer = self.run(&encode(&self.model, text), Finish::Stop);
        assert_eq!(self.run(&self.bytewise(text), Finish::Stop), answer);
        answer
    }

    /// Reasoning, text and calls.
    pub fn parts(&self, text: &str) -> Value {
        let answer = self.read(text);
        json!([answer.reasoning, answer.text, answer.parsed_calls()])
    }

    /// Whether the constraint lets the model say `text` and end there.
    pub fn allows(&self, text: &str) -> bool {
        let mut constraint = self.model.constraint(&self.structure, &Default::default()).unwrap().unwrap();
        let mut free_tokens = 0usize;
        // A model's logits may be padded past its vocabulary.
        let all = TokenSet::all(self.model.tokenizer().vocab() + 3);
        let mask_of = |constraint: &mut dyn Constraint| {
            let mut allowed = all.clone();
            constraint.mask(&mut allowed).map(|()| allowed).unwrap()
        };
        // The second is never asked for a mask, like a grammar whose forks have given them all.
        let (mut fork, mut unasked) = (constraint.fork().unwrap(), constraint.fork().unwrap());
        encode(&self.model, text).into_iter().chain([END]).enumerate().all(|(index, id)| {
            let allowed = mask_of(&mut *constraint);
            assert_eq!(mask_of(&mut *fork), allowed, "a fork has gone astray");
            if index % 3 == 0 {
                fork = unasked.fork().unwrap();
            }
            free_tokens = constraint.free_tokens().max(free_tokens.saturating_sub(1));
            assert!(free_tokens == 0 || allowed == all, "a free token is masked");
            let is_allowed = allowed.contains(id);
            if is_allowed {
                [&mut constraint, &mut fork, &mut unasked]
                    .into_iter()
                    .for_each(|each| each.accept(id).unwrap());
            }
            is_allowed
        })
    }

    #[track_caller]
    pub fn check(&self, allowed: &[&str], forbidden: &[&str]) {
        for text in allowed {
            assert!(self.allows(text), "must allow {text:?}");
        }
        for text in forbidden {
            assert!(!self.allows(text), "must forbid {text:?}");
        }
    }

    /// Why the constraint cannot be made.
    pub fn refusal(&self) -> Option<String> {
        self.model.constraint(&self.structure, &Default::default()).err().map(|error| error.to_string())
    }
}

impl Answer {
    /// Also checks that the events come in a valid order.
    pub fn add(&mut self, events: Vec<Event>) {
        for event in events {
            let is_in_call =
                matches!(event, Event::Arguments(_) | Event::CallEnd { .. } | Event::CallAbandoned { .. });
            assert_eq!(self.open_call.is_some(), is_in_call, "{event:?}");
            match event {
                Event::Reasoning(text) => self.reasoning += &text,
                Event::Text(text) => self.text += &text,
                Event::CallStart { .. } => self.open_call = Some(String::new()),
                Event::Arguments(piece) => *self.open_call.as_mut().unwrap() += &piece,
                Event::CallEnd { name, arguments } => {
                    assert_eq!(self.open_call.take().as_ref(), Some(&arguments));
                    self.calls.push((name, arguments));
                }
                Event::CallAbandoned { text } => {
                    assert!(self.open_call.as_ref().unwrap().parse::<Value>().is_err());
                    self.text += &text;
                }
            }
        }
    }

    /// `[name, arguments]` for each call.
    pub fn parsed_calls(&self) -> Vec<Value> {
        self.calls
            .iter()
            .map(|(name, arguments)| json!([name, arguments.parse::<Value>().unwrap()]))
            .collect()
    }
}
