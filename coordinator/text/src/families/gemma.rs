//! Gemma 4's thought channel and calls. The arguments are like JSON, but a key stands bare, and a string stands as it
//! is between two tokens.
//!
//! ```text
//! <|channel>thought
//! Hm.<channel|><|tool_call>call:f{x:1,y:<|"|>text<|"|>}<tool_call|>
//! ```

use std::sync::Arc;

use terrace_interface::Finish;

use crate::call_stream::Call;
use crate::conversation::Tool;
use crate::grammar::{JsonRules, NOT_IN_BARE_KEY, Rules, literal};
use crate::literal::{Literal, quote};
use crate::protocol::{AnswerParts, Event, Events, Markers, Parser, Preamble, Protocol, Thinking, Tools};
use crate::schema::Refusal;
use crate::tagged::{self, CallReader, End, Reading, Syntax, TaggedParser, Wait, starts_with};

const CHANNEL_OPEN: &str = "<|channel>";
const CHANNEL_CLOSE: &str = "<channel|>";
const CALL_OPEN: &str = "<|tool_call>";
const CALL_CLOSE: &str = "<tool_call|>";
const RESPONSE_OPEN: &str = "<|tool_response>";
const BEFORE_NAME: &str = "call:";
const DELIMITER: &str = r#"<|"|>"#;
/// A noncharacter that stands for the delimiter's token, so that a string may hold the delimiter's spelling.
const DELIMITER_TOKEN: &str = "\u{FDD2}";

const SYNTAX: Syntax = Syntax {
    reasoning: Markers { open: "<|channel>thought", close: CHANNEL_CLOSE, forced_close: "\n<channel|>" },
    openings: &[CALL_OPEN],
    insides: &[BEFORE_NAME],
    bound_inside: None,
    closing: CALL_CLOSE,
    adjoins_text: true,
    after_calls: Some(RESPONSE_OPEN),
    reader: |tools, is_opened| Box::new(GemmaCall::new(tools, is_opened)),
};

pub struct Gemma;

impl Protocol for Gemma {
    fn is_spoken_by(&self, source: &str, _shows_calls: bool) -> bool {
        source.contains(CALL_OPEN)
    }

    fn marker_tokens(&self) -> &'static [&'static str] {
        &[CHANNEL_OPEN, CHANNEL_CLOSE, CALL_OPEN, CALL_CLOSE, RESPONSE_OPEN, "<tool_response|>", DELIMITER]
    }

    /// After its calls, the model opens the first result.
    fn end_tokens(&self) -> &'static [&'static str] {
        &["<eos>", "<turn|>", RESPONSE_OPEN]
    }

    fn reasoning_markers(&self) -> Markers {
        SYNTAX.reasoning
    }

    fn call_marker(&self) -> Option<&'static str> {
        Some(CALL_OPEN)
    }

    fn append_only_variables(&self) -> &'static [(&'static str, bool)] {
        &[("preserve_thinking", true)]
    }

    /// The templates put that text after the results, and then end the turn that the model is to go on with.
    fn preamble(&self) -> Option<Preamble> {
        Some(Preamble { call_start: CALL_OPEN, open: "", close: "" })
    }

    fn parser(&self, thinking: Thinking, tools: Option<Arc<Tools>>) -> Box<dyn Parser> {
        Box::new(GemmaParser(TaggedParser::new(&SYNTAX, thinking, tools)))
    }

    fn call_grammar(&self, name: &str, json: &mut JsonRules) -> Result<String, Refusal> {
        json.delimit_strings(DELIMITER);
        Ok(format!("{} {}", literal(&format!("{BEFORE_NAME}{name}")), json.arguments(JsonRules::object)?))
    }

    fn answer_grammar(&self, rules: &mut Rules, parts: &AnswerParts) -> String {
        let calls = tagged::framed_calls(&SYNTAX, rules, parts);
        tagged::answer_grammar(&SYNTAX, rules, parts, calls)
    }
}

struct GemmaParser(TaggedParser);

/// Spells the delimiters of what has turned out to be no call.
fn spell_delimiters(events: &mut Events) {
    for event in &mut events.0 {
        if let Event::Reasoning(text) | Event::Text(text) | Event::CallAbandoned { text } = event {
            *text = text.replace(DELIMITER_TOKEN, DELIMITER);
        }
    }
}

impl Parser for GemmaParser {
    fn fork(&self) -> Option<Box<dyn Parser>> {
        Some(Box::new(Self(self.0.try_clone()?)))
    }

    fn push_text(&mut self, text: &str, events: &mut Events) {
        self.0.push_text(&text.replace(DELIMITER_TOKEN, "\u{FFFD}"), events);
        spell_delimiters(events);
    }

    fn push_special(&mut self, spelling: &str, events: &mut Events) {
        // The model opens the channel even where the prompt has closed it, and after text.
        if spelling == CHANNEL_OPEN {
            self.0.allow_reasoning(events);
        }
        match spelling {
            DELIMITER => self.0.push_text(DELIMITER_TOKEN, events),
            _ => self.0.push_special(spelling, events),
        }
        spell_delimiters(events);
    }

    fn push_end(&mut self, spelling: &str, events: &mut Events) {
        self.0.push_end(spelling, events);
    }

    fn finish(&mut self, finish: Finish, events: &mut Events) {
        self.0.finish(finish, events);
        spell_delimiters(events);
    }

    fn thinking(&self) -> Thinking {
        self.0.thinking()
    }
}

/// Reads `call:f{x:1}` and the closing marker, and spells the arguments as JSON for a `Literal`.
struct GemmaCall {
    tools: Arc<Tools>,
    /// The opening marker was there, or the closing one has come.
    has_marker: bool,
    name: String,
    arguments: Literal,
    /// How far the text has been read, and where the last piece that was no white space ends.
    at: usize,
    piece_end: usize,
    place: Place,
    /// It is no call. It is read to its end all the same, so that nothing inside it passes for one.
    is_spoiled: bool,
    /// A string ends as the text before a string does, so it may have lost its closing delimiter.
    is_suspect: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Name,
    Arguments,
    /// With its start.
    Key(usize),
    /// With the delimiter that has opened it: the token, or its spelling.
    String(&'static str),
    /// A value that can only be a string whose opening delimiter is missing, with its start.
    Unopened(usize),
}

/// What a string follows.
const BEFORE_STRING: [char; 4] = [':', ',', '[', '{'];

impl GemmaCall {
    fn new(tools: Arc<Tools>, is_opened: bool) -> Self {
        let (name, arguments) = Default::default();
        Self {
            tools,
            has_marker: is_opened,
            name,
            arguments,
            at: 0,
            piece_end: 0,
            place: Place::Name,
            is_spoiled: false,
            is_suspect: false,
        }
    }

    fn is_whole(&self) -> bool {
        !self.is_spoiled && self.arguments.is_whole()
    }

    /// Returns whether the text read so far is a call.
    fn advance(&mut self, text: &str, end: Option<End>) -> Result<bool, Wait> {
        loop {
            let rest = &text[self.at..];
            let Some(next) = rest.chars().next() else { return end.map(|_| self.is_whole()).ok_or(Wait) };
            let mut piece = &rest[..next.len_utf8()];
            let markers: &[&str] = match &self.place {
                Place::String(delimiter) => std::slice::from_ref(delimiter),
                _ if self.arguments.is_in_string() && !self.is_spoiled => &[],
                _ => &[CALL_OPEN, CALL_CLOSE, DELIMITER],
            };
            for marker in markers {
                if starts_with(rest, marker, end)? {
                    piece = &rest[..marker.len()];
                }
            }
            match (self.place, piece) {
                (Place::String(delimiter), _) => self.read_string(delimiter, piece, text),
                (Place::Name, CALL_OPEN) if self.name.is_empty() => {}
                (_, CALL_OPEN) => return Ok(self.is_whole()),
                (place, CALL_CLOSE) => {
                    (self.at, self.has_marker) = (self.at + piece.len(), true);
                    return Ok(place == Place::Arguments
                        && !self.is_spoiled
                        && self.arguments.close_object());
                }
                (Place::Name, "{") => self.start_arguments(),
                (Place::Name, _)
                    if Tool::is_name_character(next)
                        && (self.piece_end == self.at || self.tool().is_empty()) =>
                {
                    self.name.push(next);
                }
                // In prose, white space after `call:` is far more common than a call.
                (Place::Name, _) if next.is_whitespace() && (self.has_marker || !self.tool().is_empty()) => {}
                (Place::Name, _) => return Ok(false),
                // Another call without markers may follow one. If prose does, the section drops both.
                _ if self.arguments.is_whole() && !next.is_whitespace() && next != '}' => {
                    return Ok(self.is_whole() && !self.has_marker);
                }
                (_, DELIMITER) => self.read_delimiter(DELIMITER, text),
                (_, DELIMITER_TOKEN) => self.read_delimiter(DELIMITER_TOKEN, text),
                _ => self.read_character(next, text, end)?,
            }
            self.at += piece.len();
            if !next.is_whitespace() {
                self.piece_end = self.at;
            }
        }
    }

    /// The name so far, without `call:` or what is left of that.
    fn tool(&self) -> &str {
        self.name.strip_prefix(BEFORE_NAME).or(self.name.strip_prefix(':')).unwrap_or(&self.name)
    }

    fn start_arguments(&mut self) {
        self.name = self.tool().into();
        self.is_spoiled = self.tools.find(&self.name).is_none();
        self.place = Place::Arguments;
        self.write("{");
    }

    fn read_string(&mut self, delimiter: &str, piece: &str, text: &str) {
        match piece {
            _ if piece == delimiter => {
                self.is_suspect |= text[..self.at].ends_with(BEFORE_STRING);
                self.place = Place::Arguments;
                self.write("\"");
            }
            "\"" | "\\" => self.write(&format!("\\{piece}")),
            DELIMITER_TOKEN => self.is_spoiled = true,
            _ => self.write(piece),
        }
    }

    fn read_delimiter(&mut self, delimiter: &'static str, text: &str) {
        match self.place {
            Place::Unopened(start)
                if !self.is_suspect && !text[..self.piece_end].ends_with(BEFORE_STRING) =>
            {
                // What is left of a delimiter is no part of the string.
                self.is_spoiled |= text[start..self.at].contains("<|");
                self.place = Place::Arguments;
                self.write(&quote(&text[start..self.at]));
            }
            place => {
                self.is_spoiled |= place != Place::Arguments || self.arguments.is_in_string();
                self.place = Place::String(delimiter);
                self.write("\"");
            }
        }
    }

    /// Models also write keys and strings in JSON's quotes and in Python's, which the literal reads.
    fn read_character(&mut self, next: char, text: &str, end: Option<End>) -> Result<(), Wait> {
        match self.place {
            Place::Unopened(_) => {}
            Place::Key(start) if next == ':' => {
                self.place = Place::Arguments;
                self.write(&format!("{}:", quote(text[start..self.at].trim_end())));
            }
            Place::Key(_) => self.is_spoiled |= NOT_IN_BARE_KEY.contains(next),
            _ if self.is_spoiled => {}
            _ if self.arguments.expects_key() && !next.is_whitespace() && !NOT_IN_BARE_KEY.contains(next) => {
                self.place = Place::Key(self.at);
            }
            _ if self.arguments.expects_value() && !may_start_literal(&text[self.at..], end)? => {
                self.place = Place::Unopened(self.piece_end);
            }
            _ => self.write(next.encode_utf8(&mut [0; 4])),
        }
        Ok(())
    }

    fn write(&mut self, json: &str) {
        self.is_spoiled =
            self.is_spoiled || json.chars().any(|next| self.arguments.push_to_arguments(next).is_err());
    }
}

fn may_start_literal(text: &str, end: Option<End>) -> Result<bool, Wait> {
    let mut is_constant = false;
    for word in ["true", "false", "null", "none", "True", "False", "None"] {
        is_constant |= starts_with(text, word, end)?;
    }
    let is_start =
        |first: char| first.is_whitespace() || first.is_ascii_digit() || "\"'{}[],-".contains(first);
    Ok(is_constant || text.starts_with(is_start))
}

impl CallReader for GemmaCall {
    fn read(&mut self, text: &str, end: Option<End>) -> Reading {
        let Ok(is_call) = self.advance(text, end) else { return Reading::Waiting };
        let call = is_call.then(|| Call { name: self.name.clone(), arguments: self.arguments.json().into() });
        Reading::Done { calls: call.into_iter().collect(), used_bytes: self.at }
    }

    fn certain(&self) -> Option<(&str, &str)> {
        let json = self.arguments.open_object().filter(|_| self.has_marker && !self.is_spoiled)?;
        Some((&self.name, json))
    }

    fn lacks_markers(&self) -> bool {
        !self.has_marker
    }
}
