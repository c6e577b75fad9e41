//! The calls of MiniMax-M2. One block holds them all. A string stands bare, and any other value is JSON.
//!
//! ```text
//! <minimax:tool_call>
//! <invoke name="f">
//! <parameter name="x">1</parameter>
//! </invoke>
//! </minimax:tool_call>
//! ```

use std::sync::Arc;

use crate::grammar::{JsonRules, Rules, literal};
use crate::protocol::{AnswerParts, Markers, Parser, Protocol, Thinking, Tools};
use crate::schema::Refusal;
use crate::tagged::{self, KeyForm, Pair, Syntax, THINK, TaggedParser, Tags};

const INVOKE: &str = "<invoke name=";
const TAGS: Tags = Tags {
    call: Pair { open: "<minimax:tool_call>", close: "</minimax:tool_call>" },
    function: Some(Pair { open: INVOKE, close: "</invoke>" }),
    parameter: Pair { open: "<parameter name=", close: "</parameter>" },
    key_form: KeyForm::Quoted,
    frames_values: false,
    groups_functions: true,
};
const SYNTAX: Syntax = Syntax {
    reasoning: THINK,
    openings: &[TAGS.call.open],
    insides: &[INVOKE],
    bound_inside: Some(INVOKE),
    closing: TAGS.call.close,
    adjoins_text: false,
    after_calls: None,
    reader: |tools, is_opened| tagged::call_reader(&TAGS, tools, is_opened),
};

pub struct MiniMax;

impl Protocol for MiniMax {
    fn is_spoken_by(&self, source: &str, _shows_calls: bool) -> bool {
        source.contains(TAGS.call.open) && source.contains(INVOKE)
    }

    fn end_tokens(&self) -> &'static [&'static str] {
        &["[e~["]
    }

    fn reasoning_markers(&self) -> Markers {
        THINK
    }

    fn call_marker(&self) -> Option<&'static str> {
        Some(TAGS.call.open)
    }

    fn parser(&self, thinking: Thinking, tools: Option<Arc<Tools>>) -> Box<dyn Parser> {
        Box::new(TaggedParser::new(&SYNTAX, thinking, tools))
    }

    /// From the name on.
    fn call_grammar(&self, name: &str, arguments: &mut JsonRules) -> Result<String, Refusal> {
        TAGS.call_grammar(name, arguments)
    }

    fn evident_end(&self) -> Option<&'static str> {
        Some("</invoke>\n</minimax:tool_call>")
    }

    fn answer_grammar(&self, rules: &mut Rules, parts: &AnswerParts) -> String {
        let block = |call: &String| {
            let separator = format!(r#""\n"? {}"#, literal(INVOKE));
            let calls = Rules::list(call, &separator, 1, parts.single_call.then_some(1));
            format!(r#"{calls} "\n"? {} "\n"?"#, rules.marker(SYNTAX.closing))
        };
        let calls = parts.call.as_ref().map(block);
        tagged::answer_grammar(&SYNTAX, rules, parts, calls)
    }
}
