//! Harmony, which gpt-oss writes. An answer is several messages, each with a header that names its channel, and a
//! recipient if it is a call. The prompt has begun the first with `<|start|>assistant`.
//!
//! ```text
//! <|channel|>analysis<|message|>Hm.<|end|>
//! <|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"x": 1}<|call|>
//! ```
//!
//! Only the special tokens mark anything. Their spellings are text.

use std::mem::take;
use std::sync::Arc;

use terrace_interface::Finish;

use crate::call_stream::{Call, CallStream, HELD_CALL_BYTES};
use crate::conversation::Tool;
use crate::grammar::{ANY_TEXT, JsonRules, Rules, literal};
use crate::literal::Literal;
use crate::protocol::{
    AnswerParts, AnswerText, Event, Events, Markers, Parser, Preamble, Protocol, Thinking, Tools,
};
use crate::schema::Refusal;

const START: &str = "<|start|>";
const CHANNEL: &str = "<|channel|>";
const CONSTRAIN: &str = "<|constrain|>";
const MESSAGE: &str = "<|message|>";
/// Ends a message, but not the answer.
const END: &str = "<|end|>";
const CALL: &str = "<|call|>";
const RECIPIENT: &str = " to=functions.";
const REASONING: Markers = Markers { open: "<|channel|>analysis<|message|>", close: END, forced_close: END };
const CHANNELS: [&str; 3] = ["analysis", "commentary", "final"];
/// A longer header is a message that has lost its `<|message|>`.
const MAX_HEADER_BYTES: usize = 1024;

pub struct Harmony;

impl Protocol for Harmony {
    fn is_spoken_by(&self, source: &str, _shows_calls: bool) -> bool {
        source.contains(CHANNEL) && source.contains(MESSAGE)
    }

    fn marker_tokens(&self) -> &'static [&'static str] {
        &[START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL]
    }

    fn end_tokens(&self) -> &'static [&'static str] {
        &["<|return|>", CALL]
    }

    fn reasoning_markers(&self) -> Markers {
        REASONING
    }

    fn reasoning_field(&self) -> &'static str {
        "thinking"
    }

    fn call_marker(&self) -> Option<&'static str> {
        Some(RECIPIENT)
    }

    /// The template takes that text for reasoning, and so drops it later, or fails if there is reasoning too.
    fn preamble(&self) -> Option<Preamble> {
        let open = "<|start|>assistant<|channel|>commentary<|message|>";
        Some(Preamble { call_start: "<|start|>assistant to=", open, close: END })
    }

    fn has_parallel_calls(&self) -> bool {
        false
    }

    fn parser(&self, thinking: Thinking, tools: Option<Arc<Tools>>) -> Box<dyn Parser> {
        let place = match thinking {
            Thinking::Optional => Place::default(),
            Thinking::Open => Place::Prose(Kind::Reasoning),
            Thinking::Off => Place::Prose(Kind::Text),
        };
        Box::new(HarmonyParser { tools, place, last_sent: None, is_message_new: false })
    }

    /// From the role on. The recipient stands before the channel or after it.
    fn call_grammar(&self, name: &str, json: &mut JsonRules) -> Result<String, Refusal> {
        let arguments = json.arguments(JsonRules::object)?;
        let channel = format!(r#"{} ("commentary" | "analysis")"#, json.rules.marker(CHANNEL));
        let (recipient, body) = (literal(&format!("{RECIPIENT}{name}")), start_of_json(json.rules));
        Ok(format!("({recipient} {channel} | {channel} {recipient}) {body} {arguments}"))
    }

    fn answer_grammar(&self, rules: &mut Rules, parts: &AnswerParts) -> String {
        let [channel, message, end] = [CHANNEL, MESSAGE, END].map(|marker| rules.marker(marker));
        let next_message = format!(r#"{} "assistant""#, rules.marker(START));
        let (text, preamble) = match &parts.text {
            AnswerText::Forbidden => (None, String::new()),
            AnswerText::Free => (
                Some(ANY_TEXT),
                format!(r#"({channel} "commentary" {message} {ANY_TEXT} {end} {next_message})?"#),
            ),
            AnswerText::Json(value) => (Some(value.as_str()), String::new()),
        };
        let (start, text_header, before_call) = match parts.thinking {
            Thinking::Off => (String::new(), String::new(), format!("{end} {next_message}")),
            thinking => {
                let reasoning = match thinking {
                    Thinking::Open => next_message,
                    _ => format!("({} {next_message})?", rules.marker(REASONING.open)),
                };
                let text_header = format!(r#"{channel} "final" {}"#, start_of_json(rules));
                (format!("{reasoning} {preamble}"), text_header, String::new())
            }
        };
        let text = text.map(|text| format!("{text_header} {text}"));
        let call = parts.call.as_ref().map(|call| format!("{before_call} {call}"));
        format!("{start} ({})", Vec::from_iter(text.into_iter().chain(call)).join(" | "))
    }
}

/// The end of a header, which may say that JSON follows.
fn start_of_json(rules: &mut Rules) -> String {
    rules.rule(&format!(r#"(" "? {} "json" | " json")? {}"#, rules.marker(CONSTRAIN), rules.marker(MESSAGE)))
}

struct HarmonyParser {
    tools: Option<Arc<Tools>>,
    place: Place,
    /// Two messages of one kind in a row get an empty line between them.
    last_sent: Option<Kind>,
    is_message_new: bool,
}

enum Place {
    Header(Header),
    Prose(Kind),
    Call(Box<OpenCall>),
    /// In a message of the user or of a tool, or after one.
    Foreign,
}

impl Default for Place {
    fn default() -> Self {
        Self::Header(Header::default())
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Reasoning,
    Text,
}

#[derive(Clone, Default)]
struct Header {
    /// With a space for each marker.
    text: String,
    has_markers: bool,
    /// It has a role, unlike the first header, whose start is in the prompt.
    has_start: bool,
    /// Where the last channel's name starts. The model sometimes begins with a wrong one.
    channel_start: Option<usize>,
}

#[derive(Default)]
struct OpenCall {
    name: String,
    /// The recipient and the body, in case that it is no call.
    text: String,
    arguments: Literal,
    is_broken: bool,
    stream: CallStream,
}

impl Header {
    fn push_marker(&mut self, marker: &str) {
        self.text.push(' ');
        self.has_markers = true;
        self.has_start |= marker == START;
        if marker == CHANNEL {
            self.channel_start = Some(self.text.len());
        }
    }

    fn recipients(&self) -> impl Iterator<Item = &str> {
        let names = self
            .text
            .split("to=")
            .skip(1)
            .filter_map(|rest| rest.split(|next| !Tool::is_name_character(next)).next());
        names.filter(|name| !["", "assistant", "user"].contains(name))
    }

    /// Whether its role is another's. A header that goes straight to its channel or recipient is the assistant's.
    fn is_foreign(&self) -> bool {
        let role = self.text.split(' ').nth(1).filter(|_| self.has_start).unwrap_or_default();
        !role.is_empty() && !["assistant", "to="].iter().chain(&CHANNELS).any(|own| role.starts_with(own))
    }

    /// Whether it is the header of a call and nothing else, so that only `<|message|>` can come before the arguments.
    fn awaits_arguments(&self) -> bool {
        let is_usual = |word| ["assistant", "commentary", "analysis", "json", "code"].contains(&word);
        self.has_markers
            && self.recipients().next().is_some()
            && self.text.split_whitespace().all(|word| word.starts_with("to=") || is_usual(word))
    }

    /// A message for a tool is never hidden in the reasoning, since the answer ends with it.
    fn kind(&self) -> Kind {
        let is_analysis = self.channel_start.is_some_and(|at| self.text[at..].starts_with("analysis"));
        if is_analysis && self.recipients().next().is_none() { Kind::Reasoning } else { Kind::Text }
    }

    /// What it has beside the role and the channel.
    fn stray_text(&self) -> &str {
        if !self.has_markers {
            return &self.text;
        }
        let words = ["assistant"].into_iter().chain(CHANNELS);
        words.fold(self.text.trim_start(), |rest, word| rest.strip_prefix(word).unwrap_or(rest).trim_start())
    }
}

impl HarmonyParser {
    fn push(&mut self, character: char, events: &mut Events) {
        match &mut self.place {
            Place::Foreign => {}
            Place::Header(header) if character == '{' && header.awaits_arguments() => {
                let header = take(header);
                self.start_body(&header, events);
                self.push(character, events);
            }
            Place::Header(header) => {
                header.text.push(character);
                if header.text.len() > MAX_HEADER_BYTES {
                    let header = take(header);
                    self.place = Place::Prose(header.kind());
                    self.send(header.kind(), header.stray_text(), events);
                }
            }
            &mut Place::Prose(kind) => self.send(kind, character.encode_utf8(&mut [0; 4]), events),
            Place::Call(call) => {
                call.text.push(character);
                call.is_broken = call.is_broken || call.arguments.push_to_arguments(character).is_err();
                let may_stream = !call.is_broken && call.text.len() > HELD_CALL_BYTES;
                if let Some(arguments) = call.arguments.open_object().filter(|_| may_stream) {
                    call.stream.send(&call.name, arguments, events);
                }
            }
        }
    }

    fn start_body(&mut self, header: &Header, events: &mut Events) {
        if header.is_foreign() {
            self.place = Place::Foreign;
            return;
        }
        self.place = Place::Prose(header.kind());
        let Some(recipient) = header.recipients().next() else { return };
        let (name, text) =
            (recipient.strip_prefix("functions.").unwrap_or(recipient), format!("to={recipient} "));
        let is_offered = self.tools.as_ref().is_some_and(|tools| tools.find(name).is_some());
        if is_offered && header.recipients().all(|other| other == recipient) {
            self.place = Place::Call(Box::new(OpenCall { name: name.into(), text, ..OpenCall::default() }));
        } else {
            self.send(Kind::Text, &text, events);
        }
    }

    /// `is_closed` if the model has marked the message's end, so that nothing can have been cut off.
    fn end_message(&mut self, is_closed: bool, events: &mut Events) {
        match take(&mut self.place) {
            Place::Header(header) => self.send(header.kind(), header.stray_text(), events),
            Place::Prose(_) => {}
            Place::Foreign => self.place = Place::Foreign,
            Place::Call(call) => {
                let OpenCall { name, text, mut arguments, is_broken, stream } = *call;
                if is_closed && arguments.json().is_empty() && !is_broken {
                    arguments = Literal::parse("{}").unwrap_or_default();
                }
                if !is_broken && (is_closed || arguments.is_whole()) && arguments.close_object() {
                    stream.finish(Call { name, arguments: arguments.json().into() }, events);
                    self.last_sent = None;
                } else if stream.has_started() {
                    events.push(Event::CallAbandoned { text });
                } else {
                    self.send(Kind::Text, &text, events);
                }
            }
        }
        self.is_message_new = true;
    }

    fn send(&mut self, kind: Kind, text: &str, events: &mut Events) {
        if !text.is_empty() {
            let follows_its_kind = self.last_sent.replace(kind) == Some(kind);
            let text = if take(&mut self.is_message_new) && follows_its_kind {
                format!("\n\n{text}")
            } else {
                text.into()
            };
            events.push(if kind == Kind::Reasoning { Event::Reasoning(text) } else { Event::Text(text) });
        }
    }
}

impl Parser for HarmonyParser {
    fn fork(&self) -> Option<Box<dyn Parser>> {
        let place = match &self.place {
            Place::Header(header) => Place::Header(header.clone()),
            Place::Prose(kind) => Place::Prose(*kind),
            Place::Call(_) => return None,
            Place::Foreign => Place::Foreign,
        };
        Some(Box::new(Self { tools: self.tools.clone(), place, ..*self }))
    }

    fn push_text(&mut self, text: &str, events: &mut Events) {
        text.chars().for_each(|character| self.push(character, events));
    }

    fn push_special(&mut self, spelling: &str, events: &mut Events) {
        match (&mut self.place, spelling) {
            (Place::Foreign, _) => {}
            (Place::Call(call), _) if call.arguments.is_in_string() => self.push_text(spelling, events),
            (Place::Header(header), CHANNEL | CONSTRAIN) => header.push_marker(spelling),
            (Place::Header(header), MESSAGE) => {
                let header = take(header);
                self.start_body(&header, events);
            }
            // The last message's end may be missing.
            (_, START | CHANNEL) => {
                self.end_message(false, events);
                let mut header = Header::default();
                header.push_marker(spelling);
                self.place = Place::Header(header);
            }
            (_, END | CALL) => self.end_message(true, events),
            _ => {}
        }
    }

    fn push_end(&mut self, spelling: &str, events: &mut Events) {
        self.end_message(spelling == CALL, events);
    }

    fn has_left_its_turn(&self) -> bool {
        matches!(self.place, Place::Foreign)
    }

    fn finish(&mut self, finish: Finish, events: &mut Events) {
        let is_cut_in_header =
            finish == Finish::Length && matches!(&self.place, Place::Header(header) if header.has_markers);
        if !is_cut_in_header {
            self.end_message(false, events);
        }
    }

    fn thinking(&self) -> Thinking {
        match self.place {
            Place::Header(_) => Thinking::Optional,
            Place::Prose(Kind::Reasoning) => Thinking::Open,
            Place::Prose(Kind::Text) | Place::Call(_) | Place::Foreign => Thinking::Off,
        }
    }
}
