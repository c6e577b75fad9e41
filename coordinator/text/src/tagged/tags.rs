//! The tags in and around a call, and a cursor that reads them from a text that is still growing.

use super::syntax::End;
use crate::conversation::Tool;

/// A cursor takes whatever lies further ahead for text. That keeps parsing linear.
const LOOK_AHEAD_BYTES: usize = 512;

/// How a family spells a call whose arguments stand between tags.
pub struct Tags {
    pub call: Pair,
    /// Its opening tag goes on with the name. Without it, the name follows the call's opening tag.
    pub function: Option<Pair>,
    /// Its opening tag goes on with the key.
    pub parameter: Pair,
    pub key_form: KeyForm,
    /// A line break after a parameter's opening tag, and one before its closing tag, are no part of the value.
    pub frames_values: bool,
    /// The call's tags stand around all the functions, so a function is a whole call without them.
    pub groups_functions: bool,
}

#[derive(Clone, Copy)]
pub struct Pair {
    pub open: &'static str,
    pub close: &'static str,
}

#[derive(Clone, Copy, PartialEq)]
pub enum KeyForm {
    /// `key>`
    Bare,
    /// `"key">`
    Quoted,
    /// The key, a tag that closes it, and one that opens the value.
    Element { close: &'static str, value_open: &'static str },
}

#[derive(Clone, Copy, PartialEq)]
pub enum Tag<'a> {
    Call,
    EndCall,
    Function(&'a str),
    EndFunction,
    Parameter(&'a str),
    EndParameter,
    /// A tag that a parameter's closing tag may match, but which names no key: a value may hold XML.
    Element,
    /// No tag. It has the first character.
    Text(char),
    /// The answer has ended.
    End(End),
}

/// More text must come before the next tag can be told.
pub struct Wait;

/// A tag and its length, if there is one.
type Found<'a> = Result<Option<(Tag<'a>, usize)>, Wait>;

#[derive(Clone, Copy)]
pub struct Cursor<'a> {
    tags: &'static Tags,
    text: &'a str,
    end: Option<End>,
    origin: usize,
    /// Where the last tag that was read starts.
    pub tag_start: usize,
    /// Just past that tag.
    pub at: usize,
}

/// Whether `text` starts with `marker`. Unless the answer has ended, that may be too early to tell.
pub fn starts_with(text: &str, marker: &str, end: Option<End>) -> Result<bool, Wait> {
    let may_become_it = end.is_none() && text.len() < marker.len() && marker.starts_with(text);
    if may_become_it { Err(Wait) } else { Ok(text.starts_with(marker)) }
}

impl<'a> Cursor<'a> {
    pub fn new(tags: &'static Tags, text: &'a str, at: usize, end: Option<End>) -> Self {
        Self { tags, text, end, origin: at, tag_start: at, at }
    }

    /// Skips white space, and reads a tag, or one character of text.
    pub fn next(&mut self) -> Result<Tag<'a>, Wait> {
        self.read(Self::tag)
    }

    /// Like `next`, right after a call's opening tag.
    pub fn next_in_call(&mut self) -> Result<Tag<'a>, Wait> {
        self.read(|this, rest| Ok(this.bare_function(rest, 0)?.or(this.tag(rest)?)))
    }

    /// Reads the tags around a key, of which one may be missing and any doubled. Text in a value can look like that,
    /// so this is only for where an argument is due.
    pub fn damaged_key(&mut self) -> Result<Option<&'a str>, Wait> {
        Ok(if let Tag::Parameter(key) = self.read(Self::damaged_key_element)? { Some(key) } else { None })
    }

    pub fn peek(mut self) -> Result<Tag<'a>, Wait> {
        self.next()
    }

    /// The white space between the last tag and the next.
    pub fn gap(mut self) -> Result<&'a str, Wait> {
        let start = self.at;
        self.next()?;
        Ok(&self.text[start..self.tag_start])
    }

    fn read(&mut self, find: impl Fn(&Self, &'a str) -> Found<'a>) -> Result<Tag<'a>, Wait> {
        let rest = self.text[self.at..].trim_start();
        self.tag_start = self.text.len() - rest.len();
        let (tag, bytes) = match (rest.chars().next(), self.end) {
            _ if self.text.len() - self.origin > LOOK_AHEAD_BYTES => (Tag::Text(' '), 0),
            (Some(first), _) => find(self, rest)?.unwrap_or((Tag::Text(first), first.len_utf8())),
            (None, Some(finish)) => (Tag::End(finish), 0),
            (None, None) => return Err(Wait),
        };
        self.at = self.tag_start + bytes;
        Ok(tag)
    }

    /// The tag that `rest` starts with. Where the next tag would follow, its `>` may be missing.
    fn tag(&self, rest: &'a str) -> Found<'a> {
        let Tags { call, function, parameter, key_form, frames_values, .. } = *self.tags;
        let elements = match key_form {
            KeyForm::Element { close, value_open } => [Some(close), Some(value_open)],
            KeyForm::Bare | KeyForm::Quoted => [Some("<parameter>"), None],
        };
        let plain =
            [(call.open, Tag::Call), (call.close, Tag::EndCall), (parameter.close, Tag::EndParameter)]
                .into_iter()
                .chain(function.map(|function| (function.close, Tag::EndFunction)))
                .chain(elements.into_iter().flatten().map(|spelling| (spelling, Tag::Element)));
        let endings: &[char] = if frames_values { &['>', '\n'] } else { &['>', '\n', '<'] };
        for (spelling, tag) in plain {
            let after = rest.strip_prefix(spelling.trim_end_matches('>'));
            if let Some(after) = after.filter(|after| after.starts_with(endings)) {
                let bytes = rest.len() - after.strip_prefix('>').unwrap_or(after).len();
                let named = if tag == Tag::Call { self.bare_function(rest, bytes)? } else { None };
                return Ok(named.or(Some((tag, bytes))));
            }
            starts_with(rest, spelling, self.end)?;
        }
        if let Some(function) = function
            && starts_with(rest, function.open, self.end)?
        {
            return Ok(self.name(rest, function.open)?.and_then(|(name, bytes)| {
                // The tag of a function without arguments may close itself.
                let quoted = name.strip_suffix('/').map(str::trim_end).filter(|name| name.ends_with('"'));
                let name = quoted.unwrap_or(name);
                self.is_one_name(name).then_some((Tag::Function(name), bytes))
            }));
        }
        match (starts_with(rest, parameter.open, self.end)?, key_form) {
            (true, KeyForm::Element { close, value_open }) => self.key_element(rest, [close, value_open]),
            (true, _) => Ok(self.name(rest, parameter.open)?.and_then(|(key, bytes)| {
                let tag = if self.is_one_name(key) { Tag::Parameter(key) } else { Tag::Element };
                (tag != Tag::Element || key.ends_with('"')).then_some((tag, bytes))
            })),
            (false, KeyForm::Bare | KeyForm::Quoted) if starts_with(rest, "<parameter ", self.end)? => {
                let attributes = self.name(rest, "<parameter ")?;
                Ok(attributes
                    .filter(|(text, _)| !text.ends_with('/'))
                    .map(|(_, bytes)| (Tag::Element, bytes)))
            }
            (false, _) => Ok(None),
        }
    }

    /// Where the first character that `ends` accepts is, if there is one.
    fn find(&self, text: &str, ends: impl Fn(char) -> bool) -> Result<Option<usize>, Wait> {
        text.find(ends).map_or(self.end.map(|_| None).ok_or(Wait), |at| Ok(Some(at)))
    }

    /// What stands between `head` and the end of its tag, and the tag's length.
    fn name(&self, rest: &'a str, head: &str) -> Result<Option<(&'a str, usize)>, Wait> {
        let Some(bytes) = self.find(&rest[head.len()..], |next| ">\n<".contains(next))? else {
            return Ok(None);
        };
        let (name, after) = rest[head.len()..].split_at(bytes);
        Ok((!after.starts_with('<'))
            .then_some((name, head.len() + bytes + usize::from(after.starts_with('>')))))
    }

    /// A quote inside shows that the tag has further attributes, or has lost its `>` and runs on into the value.
    fn is_one_name(&self, name: &str) -> bool {
        let inner = name.strip_prefix('"').unwrap_or(name);
        self.tags.key_form != KeyForm::Quoted || !inner.strip_suffix('"').unwrap_or(inner).contains('"')
    }

    /// The key's closing tag may be missing.
    fn key_element(&self, rest: &'a str, [close, value_open]: [&str; 2]) -> Found<'a> {
        let key = &rest[self.tags.parameter.open.len()..];
        let Some(bytes) = self.find(key, |next| next == '<')? else { return Ok(None) };
        let (key, mut after) = key.split_at(bytes);
        if starts_with(after, close, self.end)? {
            after = after[close.len()..].trim_start();
        }
        let is_whole = starts_with(after, value_open, self.end)?;
        Ok(is_whole.then(|| (Tag::Parameter(key), rest.len() - after.len() + value_open.len())))
    }

    fn damaged_key_element(&self, rest: &'a str) -> Found<'a> {
        let KeyForm::Element { close, value_open } = self.tags.key_form else { return Ok(None) };
        let (is_opened, key) = self.skip_all(rest, self.tags.parameter.open)?;
        let Some(bytes) = self.find(key, |next| next == '<')? else { return Ok(None) };
        let (key, after) = key.split_at(bytes);
        let (is_closed, after) = self.skip_all(after, close)?;
        let next = after.trim_start();
        let value = if starts_with(next, value_open, self.end)? {
            Some(&next[value_open.len()..]).filter(|_| is_opened || is_closed)
        } else {
            // What is left of the value's opening tag is no part of the value.
            let name = value_open.trim_matches(['<', '>']);
            let has_remnant = starts_with(next.trim_start_matches('<'), name, self.end)?;
            Some(after).filter(|_| is_opened && is_closed && !has_remnant)
        };
        Ok(value.filter(|_| !key.is_empty()).map(|value| (Tag::Parameter(key), rest.len() - value.len())))
    }

    /// Whether `text` starts with `tag`, and what follows all its repetitions.
    fn skip_all(&self, text: &'a str, tag: &str) -> Result<(bool, &'a str), Wait> {
        let mut rest = text;
        while starts_with(rest.trim_start(), tag, self.end)? {
            rest = &rest.trim_start()[tag.len()..];
        }
        Ok((rest.len() < text.len(), rest))
    }

    /// A tool's name at `start`, in a family that has no tag for it.
    fn bare_function(&self, rest: &'a str, start: usize) -> Found<'a> {
        if self.tags.function.is_some() {
            return Ok(None);
        }
        let to_end = (self.end == Some(End::Calls)).then_some(rest.len() - start);
        let bytes = self.find(&rest[start..], |next| !Tool::is_name_character(next))?.or(to_end);
        let bytes = bytes.filter(|&bytes| bytes > 0);
        Ok(bytes.map(|bytes| (Tag::Function(&rest[start..start + bytes]), start + bytes)))
    }
}
