//! Reads `<function=f><parameter=x>1</parameter></function>`, in the tags of any family.
//!
//! Nothing in a value is escaped, so a tag there may be the call's own or a part of the value. And models drop
//! and double tags. The reader takes the evident meaning. Where there are two, the call is spoiled: it is read
//! to its end, so that nothing inside it passes for another call, and all of it is text.

mod value;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use serde_json::Value;

use self::value::OpenValue;
use super::bare_value::BareValue;
use super::syntax::{CallReader, End, Reading};
use super::tags::{Cursor, KeyForm, Tag, Tags, Wait};
use crate::call_stream::Call;
use crate::literal::quote;
use crate::protocol::{CallRule, Tools};
use crate::schema::{Branch, Schema};

/// The most work on a tool's schema for one argument.
const SCHEMA_STEPS: usize = 100_000;

pub struct XmlCall {
    tags: &'static Tags,
    tools: Arc<Tools>,
    name: String,
    is_opened: bool,
    /// The function's opening tag ends in `/>`, and no argument has followed it.
    closes_itself: bool,
    lacks_markers: bool,
    /// The arguments that the tool lists, and whether it takes others.
    listed_keys: HashSet<String>,
    takes_other_keys: bool,
    /// How far the text has been read.
    at: usize,
    /// The text of each argument that has been closed.
    given: HashMap<String, String>,
    value: Option<OpenValue>,
    json: String,
    is_spoiled: bool,
    /// A value holds what may be another argument that lost a tag, so the call is spoiled if it lacks any.
    is_suspect: bool,
    /// The white space before the first argument, which the model also writes after each.
    separator: String,
    /// A value was taken to end at something other than an unmatched closing tag.
    has_guessed: bool,
}

/// How a call ends.
struct CallEnd {
    at: usize,
    has_function_tag: bool,
    has_call_tag: bool,
}

impl XmlCall {
    /// `head` is the text up to the end of the function's tag.
    pub fn new(tags: &'static Tags, tools: Arc<Tools>, name: &str, head: &str, is_opened: bool) -> Self {
        let name = unquote(name);
        let objects = objects(&tools, name);
        Self {
            tags,
            separator: String::new(),
            has_guessed: false,
            name: name.into(),
            is_opened,
            closes_itself: tags.key_form == KeyForm::Quoted && head.ends_with("/>"),
            lacks_markers: false,
            listed_keys: objects.iter().flat_map(Branch::keys).take(SCHEMA_STEPS).map(String::from).collect(),
            takes_other_keys: objects.is_empty() || objects.iter().any(Branch::takes_other_arguments),
            at: head.len(),
            given: HashMap::new(),
            value: None,
            json: "{".into(),
            is_spoiled: tools.find(name).is_none(),
            is_suspect: false,
            tools: tools.clone(),
        }
    }

    /// Returns whether the text read so far is a call.
    fn advance(&mut self, text: &str, end: Option<End>) -> Result<bool, Wait> {
        loop {
            if let Some(mut value) = self.value.take() {
                match self.read_value(&mut value, text, end) {
                    Ok(Some(value_end)) => self.close_value(value, text, value_end),
                    Ok(None) => return Ok(false),
                    Err(Wait) => {
                        self.copy_text(&mut value, text);
                        self.value = Some(value);
                        return Err(Wait);
                    }
                }
            }
            let before = Cursor::new(self.tags, text, self.at, end);
            let mut cursor = before;
            match cursor.next()? {
                Tag::Function(_) if self.closes_itself => return self.close(before),
                // The tag is doubled, unless calls can follow one another directly and this one has lost its end.
                Tag::Function(_) if self.given.is_empty() && !self.tags.frames_values => return Ok(false),
                Tag::Function(name) if unquote(name) == self.name && self.given.is_empty() => {}
                Tag::Parameter(key) => {
                    let is_whole = text[..cursor.at].ends_with('>') && key.matches('"').count() != 1;
                    self.open_value(key, is_whole, text, cursor);
                    continue;
                }
                tag => {
                    cursor = before;
                    if let Tag::Text(_) = tag
                        && let Some(key) = cursor.damaged_key()?
                    {
                        self.open_value(key, false, text, cursor);
                        continue;
                    }
                    return self.close(before);
                }
            }
            self.at = cursor.at;
        }
    }

    /// Reads what follows the last argument, and returns whether all of it is a call.
    fn close(&mut self, cursor: Cursor) -> Result<bool, Wait> {
        let Some(call_end) = self.call_end(cursor)? else { return Ok(false) };
        self.at = call_end.at;
        let lacks_arguments =
            self.takes_other_keys || self.listed_keys.iter().any(|key| !self.given.contains_key(key));
        self.is_spoiled |= self.is_suspect && lacks_arguments || self.breaks_enforced_schema();
        self.lacks_markers = !self.is_opened && !call_end.has_call_tag;
        Ok(!self.is_spoiled && (!self.lacks_markers || self.tags.groups_functions))
    }

    /// A call that was mended may have ended before the grammar could ask for its required arguments.
    fn breaks_enforced_schema(&self) -> bool {
        let is_complete = |object: &Branch| object.required().all(|key| self.given.contains_key(key));
        let objects =
            if self.tools.rule == CallRule::Free { Vec::new() } else { objects(&self.tools, &self.name) };
        !objects.is_empty() && !objects.iter().any(is_complete)
    }

    /// The closing tags of the function and the call, of which one may be missing or doubled.
    fn call_end(&self, mut cursor: Cursor) -> Result<Option<CallEnd>, Wait> {
        let mut has_function_tag = self.tags.function.is_none() || self.closes_itself;
        loop {
            let before = cursor;
            match cursor.next()? {
                Tag::EndFunction => has_function_tag = true,
                Tag::EndCall => {
                    return Ok(Some(CallEnd { at: cursor.at, has_function_tag, has_call_tag: true }));
                }
                tag => {
                    // Without a function's closing tag, only the end token shows that no argument is missing.
                    let ends_answer =
                        matches!(tag, Tag::End(end) if end == End::Calls || self.tags.function.is_some());
                    let is_last = has_function_tag && (ends_answer || self.starts_call(before)?);
                    return Ok(is_last.then_some(CallEnd {
                        at: before.at,
                        has_function_tag,
                        has_call_tag: false,
                    }));
                }
            }
        }
    }

    fn starts_call(&self, mut cursor: Cursor) -> Result<bool, Wait> {
        loop {
            match cursor.next()? {
                Tag::Call => {}
                Tag::Function(name) => return Ok(self.tools.find(unquote(name)).is_some()),
                _ => return Ok(false),
            }
        }
    }

    fn push_key(&mut self, key: &str) {
        self.json.extend((!self.given.is_empty()).then_some(','));
        self.json += &quote(key);
        self.json.push(':');
    }

    fn key<'a>(&self, in_tag: &'a str) -> &'a str {
        if self.listed_keys.contains(in_tag) { in_tag } else { unquote(in_tag) }
    }

    fn with_type<T>(&self, key: &str, look: impl FnOnce(BareValue) -> T) -> T {
        let root = self.tools.find(&self.name).and_then(|tool| tool.parameters.as_ref());
        let bare = root.and_then(|root| BareValue::new(&Schema::new(root, SCHEMA_STEPS), key).ok());
        look(bare.unwrap_or_else(BareValue::any))
    }
}

impl CallReader for XmlCall {
    fn read(&mut self, text: &str, end: Option<End>) -> Reading {
        let Ok(is_call) = self.advance(text, end) else { return Reading::Waiting };
        let call = is_call.then(|| Call { name: self.name.clone(), arguments: format!("{}}}", self.json) });
        Reading::Done { calls: call.into_iter().collect(), used_bytes: self.at }
    }

    fn certain(&self) -> Option<(&str, &str)> {
        let is_certain = self.is_opened && !self.is_spoiled && !self.is_suspect;
        is_certain.then_some((&self.name, &self.json))
    }

    fn lacks_markers(&self) -> bool {
        self.lacks_markers
    }
}

/// The start of `word` that names a tool, if the rest is one of that tool's keys, and no other cut is like that.
pub fn tool_before_key<'a>(tools: &Tools, word: &'a str) -> Option<&'a str> {
    let mut names = tools.offered.iter().filter_map(|tool| {
        let key = word.strip_prefix(&tool.name)?;
        let is_listed = objects(tools, &tool.name).iter().flat_map(Branch::keys).any(|listed| listed == key);
        is_listed.then_some(&word[..tool.name.len()])
    });
    names.next().filter(|_| names.next().is_none())
}

/// The alternatives of a tool's schema. There are none if that cannot be read.
fn objects<'a>(tools: &'a Tools, name: &str) -> Vec<Branch<'a>> {
    let root = tools.find(name).and_then(|tool| tool.parameters.as_ref()).unwrap_or(&Value::Null);
    Schema::new(root, SCHEMA_STEPS).branches(&[root]).unwrap_or_default()
}

fn unquote(name: &str) -> &str {
    name.trim().trim_matches(['"', '\''])
}
