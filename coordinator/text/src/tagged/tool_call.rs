//! The syntax of `<tool_call>`. Models that were trained on JSON inside it also write XML, and the other way
//! round, so the reader takes either.

use std::sync::Arc;

use serde_json::{Value, json};

use super::json_call::JsonCall;
use super::syntax::{CallReader, End, Reading, Syntax, THINK};
use super::tags::{Cursor, KeyForm, Pair, Tag, Tags, Wait, starts_with};
use super::xml_call::{XmlCall, tool_before_key};
use crate::protocol::{PastCall, Tools};

pub const CALL_OPEN: &str = "<tool_call>";
pub const CALL_CLOSE: &str = "</tool_call>";
pub const FUNCTION: Pair = Pair { open: "<function=", close: "</function>" };

pub const TOOL_CALL_TAGS: Tags = Tags {
    call: Pair { open: CALL_OPEN, close: CALL_CLOSE },
    function: Some(FUNCTION),
    parameter: Pair { open: "<parameter=", close: "</parameter>" },
    key_form: KeyForm::Bare,
    frames_values: true,
    groups_functions: false,
};

pub const TOOL_CALL: Syntax = Syntax {
    reasoning: THINK,
    openings: &[CALL_OPEN],
    insides: &[FUNCTION.open, r#"{"name""#],
    bound_inside: None,
    closing: CALL_CLOSE,
    adjoins_text: false,
    after_calls: None,
    reader: |tools, is_opened| call_reader(&TOOL_CALL_TAGS, tools, is_opened),
};

/// Reads arguments between these tags, or a call in JSON.
pub fn call_reader(tags: &'static Tags, tools: Arc<Tools>, is_opened: bool) -> Box<dyn CallReader> {
    Box::new(EitherCall { tags, tools, is_opened, at: 0, chosen: None })
}

pub fn json_call(call: &PastCall) -> Value {
    json!({"name": call.name, "arguments": call.arguments})
}

struct EitherCall {
    tags: &'static Tags,
    tools: Arc<Tools>,
    is_opened: bool,
    /// Past any repetitions of the opening marker.
    at: usize,
    chosen: Option<Box<dyn CallReader>>,
}

impl EitherCall {
    /// The reader for the arguments of the tool `name`, which start at `at`.
    fn arguments_reader(
        &self,
        name: &str,
        text: &str,
        at: usize,
        end: Option<End>,
    ) -> Result<Box<dyn CallReader>, Wait> {
        let (tools, mut own_name) = (self.tools.clone(), name);
        if let KeyForm::Element { close, .. } = self.tags.key_form {
            if starts_with(text[at..].trim_start(), "{", end)? {
                return Ok(Box::new(JsonCall::after_name(self.tags, tools, name, at)));
            }
            // Without its opening tag, the first key runs on from the name.
            if starts_with(&text[at..], close, end)? {
                own_name = tool_before_key(&tools, name).unwrap_or(name);
            }
        }
        let at = at - (name.len() - own_name.len());
        Ok(Box::new(XmlCall::new(self.tags, tools, own_name, &text[..at], self.is_opened)))
    }
}

impl CallReader for EitherCall {
    fn read(&mut self, text: &str, end: Option<End>) -> Reading {
        loop {
            if let Some(reader) = &mut self.chosen {
                return reader.read(text, end);
            }
            let mut cursor = Cursor::new(self.tags, text, self.at, end);
            let Ok(tag) = cursor.next_in_call() else { return Reading::Waiting };
            let (tools, is_opened) = (self.tools.clone(), self.is_opened);
            self.chosen = match tag {
                Tag::Call => None,
                Tag::Function(name) => {
                    let Ok(reader) = self.arguments_reader(name, text, cursor.at, end) else {
                        return Reading::Waiting;
                    };
                    Some(reader)
                }
                Tag::Text('{' | '[') => {
                    Some(Box::new(JsonCall::new(self.tags, tools, cursor.tag_start, is_opened)))
                }
                _ => return Reading::Done { calls: Vec::new(), used_bytes: self.at },
            };
            self.at = cursor.at;
        }
    }

    fn certain(&self) -> Option<(&str, &str)> {
        self.chosen.as_ref()?.certain()
    }

    fn lacks_markers(&self) -> bool {
        self.chosen.as_ref().is_some_and(|reader| reader.lacks_markers())
    }
}
