//! A chat protocol is how one family of models marks reasoning and calls in an answer.

use std::sync::Arc;

use serde_json::Value;
use terrace_interface::Finish;

use crate::conversation::Tool;
use crate::grammar::{JsonRules, Rules};
use crate::schema::Refusal;
use crate::template::dumps;

pub trait Protocol: Sync {
    /// Whether a template's source bears this protocol's marks. Where the template can show a call,
    /// `shows_calls` is true, and the protocol's parser must also read that call back.
    fn is_spoken_by(&self, source: &str, shows_calls: bool) -> bool;

    /// The tokens that a vocabulary must have for this protocol. They count as special, whatever type the file gives
    /// them, so that a client's text cannot spell them.
    fn marker_tokens(&self) -> &'static [&'static str] {
        &[]
    }

    /// The tags that count as their spellings in an answer, even where the file makes them special tokens. So one
    /// grammar serves every file.
    fn text_tokens(&self) -> &'static [&'static str] {
        &[]
    }

    /// The spellings of tokens that end an answer, beside those that the model file names.
    fn end_tokens(&self) -> &'static [&'static str] {
        &[]
    }

    /// What opens and what closes the reasoning.
    fn reasoning_markers(&self) -> Markers;

    /// The field of an earlier message in which the family's templates look for its reasoning.
    fn reasoning_field(&self) -> &'static str {
        "reasoning_content"
    }

    /// What opens a call. None if the protocol has no calls.
    fn call_marker(&self) -> Option<&'static str>;

    /// Template variables that keep earlier turns as the model wrote them. They are set if there are tools.
    fn append_only_variables(&self) -> &'static [(&'static str, bool)] {
        &[]
    }

    /// Where the text of a message with calls belongs, if the family's templates put it elsewhere.
    fn preamble(&self) -> Option<Preamble> {
        None
    }

    /// If not, an earlier message with several calls is shown as one message for each, followed by its result.
    fn has_parallel_calls(&self) -> bool {
        true
    }

    fn parser(&self, thinking: Thinking, tools: Option<Arc<Tools>>) -> Box<dyn Parser>;

    /// Earlier calls as text, for a template that leaves them out. All text is escaped. A family with such templates
    /// writes them as its models do.
    fn write_calls(&self, calls: &[PastCall]) -> String {
        let write =
            |call: &PastCall| format!("[Called the tool {} with {}]", call.name, dumps(&call.arguments));
        calls.iter().map(write).collect::<Vec<_>>().join("\n")
    }

    /// The grammar of one call of the tool `name`, whose schema `arguments` holds.
    fn call_grammar(&self, name: &str, arguments: &mut JsonRules) -> Result<String, Refusal>;

    /// The last tags of a call, if the grammar can take them for a part of a value whose closing tag the model
    /// dropped. An answer may always end after them, or the model would have to go on in that value.
    fn evident_end(&self) -> Option<&'static str> {
        None
    }

    /// The grammar of a whole answer, with the opening marker of its reasoning but without the rest of that.
    fn answer_grammar(&self, rules: &mut Rules, parts: &AnswerParts) -> String;
}

/// Turns an answer's tokens into events. The events must not depend on where the tokens are cut, and the work
/// must be linear in the answer's length.
pub trait Parser: Send {
    /// The whole characters of a token that is text.
    fn push_text(&mut self, text: &str, events: &mut Events);

    fn push_special(&mut self, spelling: &str, events: &mut Events);

    /// A token that ends the answer, unless the request ignores those.
    fn push_end(&mut self, _spelling: &str, _events: &mut Events) {}

    /// Whether the model has gone on to write another's message. No events come of that.
    fn has_left_its_turn(&self) -> bool {
        false
    }

    /// Gives up what was held back.
    fn finish(&mut self, finish: Finish, events: &mut Events);

    /// Where the answer is now.
    fn thinking(&self) -> Thinking;

    /// A copy that goes on by itself. `None` while it holds a call, which a parser without tools never does.
    fn fork(&self) -> Option<Box<dyn Parser>>;
}

/// The text that a model writes before its calls.
pub struct Preamble {
    /// What the template starts each call with. The text goes before that, between `open` and `close`.
    pub call_start: &'static str,
    pub open: &'static str,
    pub close: &'static str,
}

#[derive(Clone, Copy)]
pub struct Markers {
    pub open: &'static str,
    pub close: &'static str,
    /// What ends the reasoning when its budget is spent.
    pub forced_close: &'static str,
}

/// Where an answer is, relative to the model's reasoning.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Thinking {
    #[default]
    Off,
    /// The model may go on by reasoning.
    Optional,
    /// The prompt or the model has opened the reasoning.
    Open,
}

/// The calls that an answer may hold.
pub struct Tools {
    pub offered: Vec<Tool>,
    pub rule: CallRule,
    /// The answer ends with its first call.
    pub single_call: bool,
}

impl Tools {
    pub fn find(&self, name: &str) -> Option<&Tool> {
        self.offered.iter().find(|tool| tool.name == name)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallRule {
    Free,
    /// The model may answer with text, but a call that it opens follows a tool's schema.
    Strict,
    /// The answer is calls that follow the tools' schemas.
    Required,
}

#[derive(Clone)]
pub struct PastCall {
    pub id: String,
    pub name: String,
    /// An object.
    pub arguments: Value,
}

/// The grammar's expressions for what an answer may be: text, or else calls.
pub struct AnswerParts {
    pub thinking: Thinking,
    pub text: AnswerText,
    /// One call of any tool.
    pub call: Option<String>,
    pub single_call: bool,
}

#[derive(PartialEq)]
pub enum AnswerText {
    Forbidden,
    /// Any text, which calls may follow.
    Free,
    Json(String),
}

/// A further part of an answer. No string in it is empty.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    Reasoning(String),
    Text(String),
    /// Only `Arguments` come between this and the call's end.
    CallStart {
        name: String,
    },
    /// A piece of the JSON object.
    Arguments(String),
    /// The whole call, checked.
    CallEnd {
        name: String,
        arguments: String,
    },
    /// A call whose start was sent has been cut off or has broken. `text` is what the model wrote of it.
    CallAbandoned {
        text: String,
    },
}

/// Collects events, joins neighbours of one kind, and leaves out empty ones.
#[derive(Default)]
pub struct Events(pub Vec<Event>);

impl Events {
    pub fn push(&mut self, event: Event) {
        use Event::*;
        match (self.0.last_mut(), event) {
            (_, Reasoning(text) | Text(text) | Arguments(text)) if text.is_empty() => {}
            (Some(Reasoning(last)), Reasoning(text))
            | (Some(Text(last)), Text(text))
            | (Some(Arguments(last)), Arguments(text)) => last.push_str(&text),
            (_, event) => self.0.push(event),
        }
    }
}
