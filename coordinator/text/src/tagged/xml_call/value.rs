//! One argument's value: where it ends, among tags that may be its own text, and what of it goes into the JSON.

use super::XmlCall;
use crate::literal::{Literal, push_escaped};
use crate::protocol::CallRule;
use crate::tagged::syntax::End;
use crate::tagged::tags::{Cursor, KeyForm, Tag, Wait};

/// The deepest indentation of a tag that still starts its line.
const INDENT_BYTES: usize = 32;

#[derive(Default)]
pub(super) struct OpenValue {
    key: String,
    /// Just past its opening tag.
    start: usize,
    /// Whether it is sure to be a string. If so, it goes into the JSON as it comes, up to `copied`.
    is_text: Option<bool>,
    copied: Option<usize>,
    has_tags: bool,
    /// Its opening tag is missing or doubled. That is evident only if its closing tag is the one tag that follows.
    has_damaged_start: bool,
    /// Opening tags in the value that no closing tag has matched yet.
    quoted_parameters: usize,
    is_in_quoted_function: bool,
    has_unmatched_closing: bool,
    /// If a grammar holds it to JSON: that JSON, and how far it has been read.
    enforced_json: Option<(Literal, usize)>,
}

impl OpenValue {
    /// A tag in a string of enforced JSON is certainly a part of the value.
    fn is_in_json_string(&mut self, text: &str, at: usize) -> bool {
        self.enforced_json = self.enforced_json.take().and_then(|(mut literal, from)| {
            text[from..at].chars().try_for_each(|character| literal.push(character)).ok()?;
            Some((literal, at))
        });
        self.enforced_json.as_ref().is_some_and(|(literal, _)| literal.is_in_string())
    }
}

impl XmlCall {
    /// `cursor` has just read the key's tags.
    pub(super) fn open_value(&mut self, key: &str, is_tag_whole: bool, text: &str, cursor: Cursor) {
        if self.given.is_empty() {
            self.separator = text[self.at..cursor.tag_start].into();
        }
        let has_damaged_start = match self.tags.key_form {
            KeyForm::Element { close, .. } => text[..cursor.at].ends_with(close),
            KeyForm::Bare | KeyForm::Quoted => false,
        };
        let is_separated = has_damaged_start && text[cursor.at..].starts_with(&self.separator);
        let start = cursor.at + if is_separated { self.separator.len() } else { 0 };
        (self.at, self.closes_itself) = (start, false);
        let key = self.key(key).to_string();
        // A damaged tag may have swallowed the start of the value.
        self.is_spoiled |= key.is_empty() || !is_tag_whole && !self.listed_keys.contains(&key);
        let is_text = match self.given.contains_key(&key) {
            true => Some(false),
            false => self.with_type(&key, |bare| bare.is_always_text().then_some(true)),
        };
        let is_json = self.tools.rule != CallRule::Free && self.with_type(&key, |bare| bare.is_never_text());
        let enforced_json = is_json.then(|| (Literal::default(), start));
        self.value =
            Some(OpenValue { key, start, is_text, enforced_json, has_damaged_start, ..OpenValue::default() });
    }

    /// Returns where the value ends, with `self.at` at the next tag of the call. None if the answer ends first.
    pub(super) fn read_value(
        &mut self,
        value: &mut OpenValue,
        text: &str,
        end: Option<End>,
    ) -> Result<Option<usize>, Wait> {
        while let Some(offset) = text[self.at..].find('<') {
            self.at += offset;
            let tag_start = self.at;
            if value.is_in_json_string(text, tag_start) {
                self.at += 1;
            } else if self.ends_value(value, text, end)? {
                let lacks_closing_tag = self.at == tag_start && !self.tags.frames_values;
                self.is_spoiled |= value.has_damaged_start && (lacks_closing_tag || value.has_tags);
                self.has_guessed |= lacks_closing_tag || value.quoted_parameters > 0;
                return Ok(Some(tag_start - if lacks_closing_tag { self.separator.len() } else { 0 }));
            }
        }
        self.at = text.len();
        end.map(|_| None).ok_or(Wait)
    }

    /// Looks at the `<` at `self.at`, and moves on. It changes nothing before it has seen all that it needs.
    fn ends_value(&mut self, value: &mut OpenValue, text: &str, end: Option<End>) -> Result<bool, Wait> {
        let before = Cursor::new(self.tags, text, self.at, end);
        let mut cursor = before;
        let tag = cursor.next()?;
        let so_far = &text[value.start..self.at];
        // The usual layout has each tag on a line of its own. A value laid out so ends at the start of a line.
        let is_inline = !self.tags.frames_values || strip_line_break(so_far).is_none();
        let starts_line = is_inline || strip_last_line_break(so_far).is_some();
        let may_have_ended =
            if self.tags.frames_values { starts_line } else { so_far.ends_with(&self.separator) };
        let opens_value = match self.tags.key_form {
            KeyForm::Element { value_open, .. } => text[self.at..cursor.at] == *value_open,
            KeyForm::Bare | KeyForm::Quoted => false,
        };
        match tag {
            Tag::Text(_) | Tag::End(_) => {
                self.at += 1;
                return Ok(false);
            }
            _ if value.is_in_quoted_function => {
                let closing = if self.tags.function.is_some() { Tag::EndFunction } else { Tag::EndCall };
                value.is_in_quoted_function = !(tag == closing && starts_line)
            }
            Tag::Function(_) => {
                value.is_in_quoted_function = matches!(cursor.peek()?, Tag::Parameter(_))
                    && (is_inline || cursor.gap()?.contains('\n'));
            }
            // The opening tag is doubled.
            Tag::Parameter(key) if self.key(key) == value.key && so_far.trim_start().is_empty() => {
                (value.start, self.at) = (cursor.at, cursor.at);
                return Ok(false);
            }
            Tag::Element if opens_value && so_far.is_empty() && !value.has_damaged_start => {
                (value.start, self.at, value.has_damaged_start) = (cursor.at, cursor.at, true);
                return Ok(false);
            }
            // The closing tag is missing before the next argument.
            Tag::Parameter(key) if may_have_ended && self.may_follow(value, key) => {
                self.is_spoiled |= value.has_tags || !self.listed_keys.contains(self.key(key));
                return Ok(true);
            }
            Tag::Parameter(key) => {
                self.is_suspect |= self.may_follow(value, key) && cursor.gap()?.contains('\n');
                value.quoted_parameters += 1;
            }
            Tag::Element => {
                // Where a key has tags of its own, this may be a doubled one, or what is left of the next argument's.
                if self.tags.function.is_none() {
                    self.is_spoiled |= so_far.is_empty();
                    self.is_suspect |= value.has_unmatched_closing;
                }
                value.quoted_parameters += 1;
            }
            Tag::EndParameter => {
                if let Some(next) = self.after_closing_tag(value, cursor, starts_line)? {
                    self.at = next;
                    return Ok(true);
                }
                if value.quoted_parameters == 0 {
                    self.doubt_closing_tag(cursor, starts_line)?;
                    value.has_unmatched_closing = true;
                }
                value.quoted_parameters = value.quoted_parameters.saturating_sub(1);
            }
            // The closing tag is missing before the end of the call.
            Tag::EndFunction | Tag::EndCall
                if may_have_ended && self.ends_without_closing_tag(before, text, end)? =>
            {
                self.is_spoiled |= value.has_tags;
                return Ok(true);
            }
            Tag::EndFunction | Tag::EndCall | Tag::Call => {}
        }
        value.has_tags = true;
        self.at = cursor.at;
        Ok(false)
    }

    /// An unmatched closing tag that is not followed as a value's own is, may be one whose next tag is damaged.
    fn doubt_closing_tag(&mut self, after: Cursor, starts_line: bool) -> Result<(), Wait> {
        if self.tags.frames_values {
            self.is_suspect |= starts_line;
        } else {
            let (next, gap) = (after.peek()?, after.gap()?);
            self.is_spoiled |= self.has_guessed || !matches!(next, Tag::Text(first) if first != '<');
            self.is_suspect |= self.tags.function.is_some() && gap.starts_with(&self.separator);
        }
        Ok(())
    }

    /// Where the call goes on, if the closing tag that `cursor` has just read is the value's own.
    fn after_closing_tag(
        &self,
        value: &OpenValue,
        mut cursor: Cursor,
        starts_line: bool,
    ) -> Result<Option<usize>, Wait> {
        let is_unmatched = value.quoted_parameters == 0;
        // `</parameter>` is common in XML, so without line breaks around a value it may be the value's last word.
        let may_be_doubled = match self.tags.key_form {
            KeyForm::Element { .. } => !value.has_tags && !value.has_damaged_start,
            KeyForm::Bare | KeyForm::Quoted => self.tags.frames_values && starts_line && is_unmatched,
        };
        // A second closing tag after an empty line would be that of an empty value that lost its opening tag.
        while may_be_doubled && cursor.peek()? == Tag::EndParameter && cursor.gap()?.matches('\n').count() < 2
        {
            cursor.next()?;
        }
        let is_own = match cursor.peek()? {
            Tag::Parameter(key) if self.may_follow(value, key) => starts_line || is_unmatched,
            Tag::Parameter(_) => starts_line && is_unmatched,
            Tag::Text(_) => {
                let mut ahead = cursor;
                ahead.damaged_key()?.is_some_and(|key| {
                    self.listed_keys.contains(self.key(key)) && self.may_follow(value, key)
                })
            }
            _ => (starts_line || is_unmatched) && self.call_end(cursor)?.is_some(),
        };
        Ok(is_own.then_some(cursor.at))
    }

    /// A value may hold the call's closing tags, so they count only if the answer ends there, or another call
    /// follows.
    fn ends_without_closing_tag(&self, cursor: Cursor, text: &str, end: Option<End>) -> Result<bool, Wait> {
        let Some(call_end) = self.call_end(cursor)?.filter(|call_end| call_end.has_call_tag) else {
            return Ok(false);
        };
        let after = Cursor::new(self.tags, text, call_end.at, end);
        let is_last = matches!(after.peek()?, Tag::End(End::Stop | End::Calls));
        Ok(is_last || call_end.has_function_tag && self.starts_call(after)?)
    }

    /// Whether the call could still have this argument.
    fn may_follow(&self, value: &OpenValue, key: &str) -> bool {
        let key = self.key(key);
        let is_taken = self.takes_other_keys || self.listed_keys.contains(key);
        is_taken && key != value.key && !self.given.contains_key(key)
    }

    /// Copies what has been read of a string into the JSON, but for white space that may be a part of its frame.
    pub(super) fn copy_text(&mut self, value: &mut OpenValue, text: &str) {
        let so_far = &text[value.start..self.at];
        if so_far.is_empty() || so_far.ends_with(char::is_whitespace) {
            return;
        }
        let content = strip_line_break(so_far).filter(|_| self.tags.frames_values).unwrap_or(so_far);
        if value.is_text.is_none() && content.trim_start().len() > "False".len() {
            value.is_text = Some(self.with_type(&value.key, |bare| bare.is_text_from(content)));
        }
        if value.is_text == Some(true) {
            if value.copied.is_none() {
                self.push_key(&value.key);
                self.json.push('"');
            }
            push_escaped(&mut self.json, &content[value.copied.replace(content.len()).unwrap_or(0)..]);
        }
    }

    pub(super) fn close_value(&mut self, value: OpenValue, text: &str, value_end: usize) {
        let content = &text[value.start..value_end];
        let content = if self.tags.frames_values { unframe(content) } else { content };
        // A tag that the tool lacks may be the start of a value whose own opening tag is missing.
        let is_stray = !self.takes_other_keys && !self.listed_keys.contains(&value.key);
        self.is_spoiled |= is_stray && value.has_unmatched_closing && !self.tags.frames_values;
        if let Some(earlier) = self.given.get(&value.key) {
            self.is_spoiled |= earlier != content;
            return;
        }
        if let Some(copied) = value.copied {
            push_escaped(&mut self.json, &content[copied..]);
            self.json.push('"');
        } else {
            self.push_key(&value.key);
            self.json += &self.with_type(&value.key, |bare| bare.read(content));
        }
        self.given.insert(value.key, content.into());
    }
}

/// A value without the line break after its opening tag, and the one before its closing tag.
fn unframe(text: &str) -> &str {
    let Some(content) = strip_line_break(text) else { return text.strip_suffix('\n').unwrap_or(text) };
    let end = strip_last_line_break(text).map_or(text, |before| match text.starts_with('\r') {
        true => before.strip_suffix('\r').unwrap_or(before),
        false => before,
    });
    // One line break can be both.
    end.get(text.len() - content.len()..).unwrap_or_default()
}

fn strip_line_break(text: &str) -> Option<&str> {
    text.strip_prefix('\n').or(text.strip_prefix("\r\n"))
}

/// Also strips the indentation after it.
fn strip_last_line_break(text: &str) -> Option<&str> {
    let indent_bytes = text.bytes().rev().take(INDENT_BYTES).take_while(|byte| b" \t".contains(byte)).count();
    text[..text.len() - indent_bytes].strip_suffix('\n')
}
