//! Reads `{"name": "f", "arguments": {"x": 1}}`, a list of such calls, or the arguments alone after a tool's name.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use serde_json::value::RawValue;

use super::syntax::{CallReader, End, Reading};
use super::tags::{Cursor, Tag, Tags, Wait};
use crate::call_stream::Call;
use crate::literal::{Literal, quote};
use crate::protocol::Tools;

const BEFORE_NAME: &str = r#"{"name":""#;
const AFTER_NAME: &str = r#"","arguments":{"#;
/// The keys under which a call may have its arguments.
const WRAPPING_KEYS: [&str; 3] = ["arguments", "parameters", "function"];

pub struct JsonCall {
    tags: &'static Tags,
    tools: Arc<Tools>,
    is_opened: bool,
    /// The text has only the arguments. The reader writes the rest of the call around them.
    is_after_name: bool,
    /// How far the text has been read.
    at: usize,
    literal: Literal,
    first: Option<FirstCall>,
}

/// The first call, once it has begun in the usual way: with the name of a tool that is offered.
struct FirstCall {
    name: String,
    /// Its arguments so far, in the literal's JSON.
    arguments: Range<usize>,
    /// The literal's depth inside the arguments, until they are closed.
    depth: Option<usize>,
}

impl JsonCall {
    pub fn new(tags: &'static Tags, tools: Arc<Tools>, at: usize, is_opened: bool) -> Self {
        Self { tags, tools, is_opened, is_after_name: false, at, literal: Literal::default(), first: None }
    }

    pub fn after_name(tags: &'static Tags, tools: Arc<Tools>, name: &str, at: usize) -> Self {
        let mut call = Self { is_after_name: true, ..Self::new(tags, tools, at, true) };
        let head = format!(r#"{{"name":{},"arguments":"#, quote(name));
        head.chars().try_for_each(|character| call.literal.push(character)).expect("the head is JSON");
        call
    }

    fn advance(&mut self, text: &str, end: Option<End>) -> Result<Option<Vec<Call>>, Wait> {
        while !self.literal.is_whole() {
            match text[self.at..].chars().next() {
                Some(character) if character != '<' || self.literal.is_in_string() => {
                    if self.literal.push(character).is_err() {
                        return Ok(None);
                    }
                    self.at += character.len_utf8();
                    self.follow_first_call();
                    if self.is_after_name && character == '}' && self.literal.depth() == 1 {
                        self.literal.push('}').expect("the arguments are whole");
                    }
                }
                _ => return self.end_early(Cursor::new(self.tags, text, self.at, end)),
            }
        }
        self.end(Cursor::new(self.tags, text, self.at, end))
    }

    fn follow_first_call(&mut self) {
        let (json, depth) = (self.literal.json(), self.literal.depth());
        if let Some(first) = &mut self.first {
            first.depth = first.depth.filter(|&inside| depth >= inside);
            if first.depth.is_some() {
                first.arguments.end = json.len();
            }
        } else if self.literal.tokens() <= 6 {
            let head = json.strip_prefix('[').unwrap_or(json);
            let name = head.strip_prefix(BEFORE_NAME).and_then(|rest| rest.strip_suffix(AFTER_NAME));
            self.first = name.and_then(|name| self.tools.find(name)).map(|tool| FirstCall {
                name: tool.name.clone(),
                arguments: json.len() - 1..json.len(),
                depth: Some(depth),
            });
        }
    }

    /// The call ends while brackets are open.
    fn end_early(&mut self, mut cursor: Cursor) -> Result<Option<Vec<Call>>, Wait> {
        let allowed: &[&str] = match cursor.next()? {
            Tag::EndCall => &["]", "}", "}}"],
            Tag::End(End::Stop | End::Calls) if self.is_opened && self.literal.json().ends_with('}') => {
                &["]", "}"]
            }
            _ => &[],
        };
        let Some(missing) = self.literal.close().ok().filter(|missing| allowed.contains(&missing.as_str()))
        else {
            return Ok(None);
        };
        self.at = cursor.at;
        // If the last argument is an object, the missing brace may have been that one's, anywhere inside it.
        let is_evident = |call: &Call| missing == "]" || !call.arguments.ends_with("}}");
        Ok(self.calls().filter(|calls| calls.iter().all(is_evident)))
    }

    fn end(&mut self, mut cursor: Cursor) -> Result<Option<Vec<Call>>, Wait> {
        if self.is_opened && self.literal.json().starts_with('[') {
            return Ok(self.calls());
        }
        let mut has_surplus_braces = false;
        while cursor.peek()? == Tag::Text('}') {
            cursor.next()?;
            has_surplus_braces = true;
        }
        let (before, is_on_new_line) = (cursor.at, cursor.gap()?.contains('\n'));
        self.at = match cursor.next()? {
            Tag::EndCall => cursor.at,
            // A second object after a name may hold further arguments.
            Tag::Text(_) if self.is_after_name => return Ok(None),
            Tag::Call | Tag::End(_) | Tag::Text('{') if self.is_opened => before,
            Tag::Text(first) if self.is_opened && is_on_new_line && first.is_alphabetic() => before,
            _ => return Ok(None),
        };
        let is_evident = !has_surplus_braces
            || self.literal.json().ends_with("}}") && !self.literal.may_have_closed_early();
        Ok(self.calls().filter(|_| is_evident))
    }

    fn calls(&self) -> Option<Vec<Call>> {
        let json = self.literal.json();
        let items: Vec<&RawValue> = match json.starts_with('[') {
            true => serde_json::from_str(json).ok()?,
            false => vec![serde_json::from_str(json).ok()?],
        };
        let offered = |item: &RawValue| call(item).filter(|call| self.tools.find(&call.name).is_some());
        // What follows a name may also be a whole call, with the name once more.
        let is_evident = |call: &Call| !(self.is_after_name && wraps_arguments(&call.arguments));
        items.into_iter().map(|item| offered(item).filter(is_evident)).collect()
    }
}

fn wraps_arguments(json: &str) -> bool {
    serde_json::from_str::<HashMap<String, &RawValue>>(json)
        .is_ok_and(|fields| WRAPPING_KEYS.iter().any(|key| fields.contains_key(*key)))
}

/// Models also say `parameters`, put the arguments in a string, and wrap a call as OpenAI's API does. Any other
/// key may be an argument that has strayed, so it makes this no call.
fn call(json: &RawValue) -> Option<Call> {
    let mut fields: HashMap<String, &RawValue> = serde_json::from_str(json.get()).ok()?;
    let has_arguments = WRAPPING_KEYS.iter().any(|key| fields.contains_key(*key));
    fields.retain(|key, _| !(has_arguments && ["id", "type"].contains(&key.as_str())));
    if let Some(inner) = fields.get("function").filter(|_| fields.len() == 1) {
        return call(inner);
    }
    let name = serde_json::from_str(fields.remove("name")?.get()).ok()?;
    let arguments =
        match fields.remove("arguments").or_else(|| fields.remove("parameters")).map(RawValue::get) {
            None | Some("null" | r#""""#) => "{}".into(),
            Some(json) => match serde_json::from_str::<String>(json) {
                Ok(text) => Literal::parse(&text)?.json().to_string(),
                Err(_) => json.into(),
            },
        };
    (fields.is_empty() && arguments.starts_with('{')).then_some(Call { name, arguments })
}

impl CallReader for JsonCall {
    fn read(&mut self, text: &str, end: Option<End>) -> Reading {
        match self.advance(text, end) {
            Ok(calls) => Reading::Done { calls: calls.unwrap_or_default(), used_bytes: self.at },
            Err(Wait) => Reading::Waiting,
        }
    }

    fn certain(&self) -> Option<(&str, &str)> {
        let first = self.first.as_ref().filter(|_| self.is_opened)?;
        Some((&first.name, &self.literal.json()[first.arguments.clone()]))
    }
}
