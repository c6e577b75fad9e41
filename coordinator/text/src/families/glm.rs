//! The calls of GLM-4.5 and later, and of Flint. A string stands bare, and any other value is JSON. Before GLM-4.7,
//! the name, each key and each value end a line.
//!
//! ```text
//! <tool_call>f<arg_key>x</arg_key><arg_value>1</arg_value></tool_call>
//! ```

use std::sync::Arc;

use crate::grammar::{JsonRules, Rules};
use crate::protocol::{AnswerParts, Markers, Parser, Protocol, Thinking, Tools};
use crate::schema::Refusal;
use crate::tagged::{self, KeyForm, Pair, Syntax, THINK, TOOL_CALL, TOOL_CALL_TAGS, TaggedParser, Tags};

const KEY: Pair = Pair { open: "<arg_key>", close: "</arg_key>" };
const VALUE: Pair = Pair { open: "<arg_value>", close: "</arg_value>" };
const OBSERVATION: &str = "<|observation|>";
const TAGS: Tags = Tags {
    call: TOOL_CALL_TAGS.call,
    function: None,
    parameter: Pair { open: KEY.open, close: VALUE.close },
    key_form: KeyForm::Element { close: KEY.close, value_open: VALUE.open },
    frames_values: false,
    groups_functions: false,
};
const SYNTAX: Syntax = Syntax {
    insides: &[],
    adjoins_text: true,
    after_calls: Some(OBSERVATION),
    reader: |tools, is_opened| tagged::call_reader(&TAGS, tools, is_opened),
    ..TOOL_CALL
};

pub struct Glm;

impl Protocol for Glm {
    fn is_spoken_by(&self, source: &str, _shows_calls: bool) -> bool {
        source.contains(TAGS.call.open) && source.contains(TAGS.parameter.open)
    }

    fn text_tokens(&self) -> &'static [&'static str] {
        &[
            THINK.open,
            THINK.close,
            TAGS.call.open,
            TAGS.call.close,
            KEY.open,
            KEY.close,
            VALUE.open,
            VALUE.close,
        ]
    }

    /// A turn has no end of its own, so the model ends one by starting the next.
    fn end_tokens(&self) -> &'static [&'static str] {
        &["<|user|>", OBSERVATION, "<|developer|>"]
    }

    fn reasoning_markers(&self) -> Markers {
        SYNTAX.reasoning
    }

    fn call_marker(&self) -> Option<&'static str> {
        Some(TAGS.call.open)
    }

    fn append_only_variables(&self) -> &'static [(&'static str, bool)] {
        &[("clear_thinking", false)]
    }

    fn parser(&self, thinking: Thinking, tools: Option<Arc<Tools>>) -> Box<dyn Parser> {
        Box::new(TaggedParser::new(&SYNTAX, thinking, tools))
    }

    /// From the name on, with the closing tag.
    fn call_grammar(&self, name: &str, arguments: &mut JsonRules) -> Result<String, Refusal> {
        TAGS.call_grammar(name, arguments)
    }

    fn evident_end(&self) -> Option<&'static str> {
        Some(TAGS.call.close)
    }

    fn answer_grammar(&self, rules: &mut Rules, parts: &AnswerParts) -> String {
        let calls = parts.call.as_ref().map(|call| tagged::repeated_calls(&SYNTAX, rules, parts, call));
        tagged::answer_grammar(&SYNTAX, rules, parts, calls)
    }
}
