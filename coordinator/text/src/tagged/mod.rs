//! What the protocols share whose answers are text with markers in it: reasoning between two markers, and calls
//! that a marker opens. A family gives its `Syntax`, and with it a reader for the inside of a call.

mod bare_value;
mod grammar;
mod json_call;
mod markdown;
mod parser;
mod section;
mod syntax;
mod tags;
mod tool_call;
mod xml_call;
mod xml_grammar;

pub use grammar::{answer_grammar, framed_calls, json_call_grammar, repeated_calls};
pub use parser::TaggedParser;
pub use syntax::{CallReader, End, Reading, Syntax, THINK};
pub use tags::{KeyForm, Pair, Tags, Wait, starts_with};
pub use tool_call::{CALL_CLOSE, CALL_OPEN, FUNCTION, TOOL_CALL, TOOL_CALL_TAGS, call_reader, json_call};
