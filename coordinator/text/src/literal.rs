//! Reads a JSON value as models spell it, a character at a time, and writes it as compact, strict JSON.
//!
//! Beyond JSON it takes Python's quotes and its `True`, `False` and `None`, keys without quotes, trailing commas,
//! and raw line breaks in strings. A number keeps its digits. What could mean two things is refused.

use std::collections::HashSet;

use serde::de::IgnoredAny;

/// What serde_json, and so many a client, can read.
const MAX_DEPTH: usize = 127;

/// The text is not a value.
#[derive(Debug)]
pub struct Broken;

#[derive(Default)]
pub struct Literal {
    json: String,
    /// The closing bracket of each container that is open, outermost first.
    closers: String,
    /// The keys of each open container so far.
    keys: Vec<HashSet<String>>,
    expects: Expects,
    /// A comma is written only when an item follows it.
    owes_comma: bool,
    token: Option<Token>,
    /// Where in `json` the token that is being read starts.
    token_start: usize,
    tokens: usize,
    /// See `push_to_arguments`.
    has_doubled_start: bool,
    has_doubled_end: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Expects {
    #[default]
    Value,
    /// An item of an array, or its end.
    Item,
    /// A key of an object, or its end.
    Key,
    Colon,
    /// A comma or the container's end.
    Separator,
}

enum Token {
    /// A number, a constant or a bare key.
    Word(String),
    Quoted(Quoted),
}

#[derive(Default)]
struct Quoted {
    quote: char,
    /// What follows a backslash, until the escape is whole.
    escape: Option<String>,
    has_escapes: bool,
    /// It has a backslash that starts no escape, as in `\d`.
    has_bare_backslashes: bool,
}

impl Literal {
    /// A whole text that is one value.
    pub fn parse(text: &str) -> Option<Self> {
        let mut literal = Self::default();
        text.chars().chain([' ']).try_for_each(|character| literal.push(character)).ok()?;
        literal.is_whole().then_some(literal)
    }

    pub fn json(&self) -> &str {
        &self.json
    }

    /// The number of keys and values.
    pub fn tokens(&self) -> usize {
        self.tokens
    }

    pub fn depth(&self) -> usize {
        self.closers.len()
    }

    pub fn is_whole(&self) -> bool {
        self.closers.is_empty() && self.expects == Expects::Separator
    }

    pub fn is_in_string(&self) -> bool {
        matches!(self.token, Some(Token::Quoted(_)))
    }

    pub fn expects_key(&self) -> bool {
        self.token.is_none() && self.expects == Expects::Key
    }

    pub fn expects_value(&self) -> bool {
        self.token.is_none() && matches!(self.expects, Expects::Value | Expects::Item)
    }

    /// The JSON so far, if it is an object, but never the object's closing brace.
    pub fn open_object(&self) -> Option<&str> {
        self.json.starts_with('{').then(|| &self.json[..self.json.len() - usize::from(self.is_whole())])
    }

    /// Whether it is an object: a whole one, or one that evidently lacks just its last brace, which it then gets. If
    /// the last member is an object too, the missing brace may have been that one's, anywhere inside it.
    pub fn close_object(&mut self) -> bool {
        let is_evident =
            self.is_whole() || self.close().is_ok_and(|missing| missing == "}") && !self.json.ends_with("}}");
        is_evident && self.json.starts_with('{')
    }

    /// Closes what is open, if the text so far ends with a whole value. Returns the brackets that it added.
    pub fn close(&mut self) -> Result<String, Broken> {
        self.push(' ')?;
        if self.expects != Expects::Separator {
            return Err(Broken);
        }
        let missing: String = self.closers.chars().rev().collect();
        missing.chars().try_for_each(|closer| self.push(closer))?;
        Ok(missing)
    }

    /// Whether a closing brace too many may have closed an object early, and left its last members to the one
    /// around it.
    pub fn may_have_closed_early(&self) -> bool {
        self.json.contains(r#"},""#)
    }

    /// Like `push`, for the arguments of a call, whose first brace and last brace may be doubled.
    pub fn push_to_arguments(&mut self, character: char) -> Result<(), Broken> {
        match character {
            '{' if self.json == "{" && self.expects_key() && !self.has_doubled_start => {
                self.has_doubled_start = true;
                Ok(())
            }
            '}' if self.is_whole() && !self.has_doubled_end => {
                self.has_doubled_end = true;
                if self.has_doubled_start || !self.may_have_closed_early() { Ok(()) } else { Err(Broken) }
            }
            _ => self.push(character),
        }
    }

    pub fn push(&mut self, character: char) -> Result<(), Broken> {
        match &mut self.token {
            Some(Token::Quoted(quoted)) if quoted.escape.is_none() && character == quoted.quote => {
                self.json.push('"');
                return self.end_token();
            }
            Some(Token::Quoted(quoted)) => return quoted.push(character, &mut self.json),
            Some(Token::Word(word)) if is_in_word(character) => {
                word.push(character);
                return Ok(());
            }
            Some(Token::Word(word)) => {
                self.json += &match self.expects {
                    Expects::Key => quote(word),
                    _ => scalar(word)?.into(),
                };
                self.end_token()?;
            }
            None => {}
        }
        self.push_between_tokens(character)
    }

    fn push_between_tokens(&mut self, character: char) -> Result<(), Broken> {
        use Expects::*;
        match (self.expects, character) {
            _ if character.is_whitespace() => {}
            (Colon, ':') => {
                self.json.push(':');
                self.expects = Value;
            }
            (Separator, ',') if !self.closers.is_empty() => {
                self.owes_comma = true;
                self.expects = if self.closers.ends_with('}') { Key } else { Item };
            }
            (Separator | Item | Key, _) if self.closers.ends_with(character) => {
                self.json.extend(self.closers.pop());
                self.keys.pop();
                (self.expects, self.owes_comma) = (Separator, false);
            }
            (Value | Item, '{' | '[') if self.depth() < MAX_DEPTH => {
                self.start_token();
                self.json.push(character);
                self.closers.push(if character == '{' { '}' } else { ']' });
                self.keys.push(HashSet::new());
                self.expects = if character == '{' { Key } else { Item };
            }
            (Value | Item | Key, '"' | '\'') => {
                self.start_token();
                self.json.push('"');
                self.token = Some(Token::Quoted(Quoted { quote: character, ..Quoted::default() }));
            }
            (Value | Item | Key, _) if is_in_word(character) => {
                self.start_token();
                self.token = Some(Token::Word(character.into()));
            }
            _ => return Err(Broken),
        }
        Ok(())
    }

    fn start_token(&mut self) {
        self.json.extend(std::mem::take(&mut self.owes_comma).then_some(','));
        self.token_start = self.json.len();
        self.tokens += 1;
    }

    /// Refuses a key that its object has already: one of the two values would be lost.
    fn end_token(&mut self) -> Result<(), Broken> {
        self.token = None;
        let is_key = self.expects == Expects::Key;
        self.expects = if is_key { Expects::Colon } else { Expects::Separator };
        let is_repeated = is_key
            && self.keys.last_mut().is_some_and(|keys| !keys.insert(self.json[self.token_start..].into()));
        if is_repeated { Err(Broken) } else { Ok(()) }
    }
}

impl Quoted {
    fn push(&mut self, character: char, json: &mut String) -> Result<(), Broken> {
        let Some(escape) = &mut self.escape else {
            match character {
                '\\' => self.escape = Some(String::new()),
                _ => push_escaped(json, character.encode_utf8(&mut [0; 4])),
            }
            return Ok(());
        };
        escape.push(character);
        let is_python = self.quote == '\'';
        let meant = match escape.as_bytes() {
            [b'"' | b'\''] => character.to_string(),
            [b'u', ..] => {
                // The first half of a surrogate pair waits for the second.
                let is_pair = matches!(
                    escape.as_bytes(),
                    [_, b'd' | b'D', b'8' | b'9' | b'a' | b'b' | b'A' | b'B', ..]
                );
                if escape.len() < if is_pair { r"uD83E\uDD80".len() } else { "u00E9".len() } {
                    return Ok(());
                }
                serde_json::from_str(&format!("\"\\{escape}\"")).map_err(|_| Broken)?
            }
            [kind @ (b'x' | b'U'), digits @ ..] if is_python => {
                if digits.len() < if *kind == b'x' { 2 } else { 8 } {
                    return Ok(());
                }
                u32::from_str_radix(&escape[1..], 16).ok().and_then(char::from_u32).ok_or(Broken)?.into()
            }
            [b'\\' | b'/' | b'b' | b'f' | b'n' | b'r' | b't'] => {
                self.has_escapes = true;
                serde_json::from_str(&format!("\"\\{escape}\"")).map_err(|_| Broken)?
            }
            _ => {
                self.has_bare_backslashes = true;
                format!("\\{escape}")
            }
        };
        self.escape = None;
        // In `C:\new\dir`, the `\d` shows that the `\n` may be no line break.
        if self.has_escapes && self.has_bare_backslashes {
            return Err(Broken);
        }
        push_escaped(json, &meant);
        Ok(())
    }
}

fn is_in_word(character: char) -> bool {
    character.is_alphanumeric() || "+-._$".contains(character)
}

fn scalar(word: &str) -> Result<&str, Broken> {
    match word.to_ascii_lowercase().as_str() {
        "true" => Ok("true"),
        "false" => Ok("false"),
        "null" | "none" => Ok("null"),
        _ if is_strict_json(word) => Ok(word),
        _ => Err(Broken),
    }
}

pub fn is_strict_json(text: &str) -> bool {
    serde_json::from_str::<IgnoredAny>(text).is_ok()
}

/// `text` as a JSON string.
pub fn quote(text: &str) -> String {
    serde_json::to_string(text).expect("a string has a JSON form")
}

/// Appends `text` to a JSON string that is open.
pub fn push_escaped(json: &mut String, text: &str) {
    let quoted = quote(text);
    json.push_str(&quoted[1..quoted.len() - 1]);
}
