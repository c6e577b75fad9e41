//! Finds the calls in one section of an answer: in its reasoning, or in what follows that.
//!
//! What looks like a call stays prose if it is malformed, if Markdown quotes it, if prose stands on both sides
//! of it on its line, or if it is in the reasoning and the answer goes on after it.

use std::collections::VecDeque;
use std::mem::take;
use std::sync::Arc;

use terrace_interface::Finish;

use super::markdown::Markdown;
use super::syntax::{CallReader, Reading, Syntax};
use crate::call_stream::{Call, CallStream, HELD_CALL_BYTES};
use crate::protocol::{CallRule, Event, Events, Tools};

pub struct Section {
    syntax: &'static Syntax,
    tools: Option<Arc<Tools>>,
    is_reasoning: bool,
    /// Characters that wait to be looked at: a new one, and those that a reader looked ahead at.
    unread: VecDeque<char>,
    markdown: Markdown,
    /// White space that is dropped if a call or a marker follows.
    gap: String,
    /// The start of what may become a marker.
    partial_marker: String,
    open_call: Option<OpenCall>,
    /// Whole calls that what follows may yet show to be quoted or drafted, and their text.
    doubtful_calls: Vec<Call>,
    doubtful_text: String,
    /// No prose has come since the last whole call.
    is_after_call: bool,
}

struct OpenCall {
    reader: Box<dyn CallReader>,
    /// From the opening marker on.
    text: String,
    inside_start: usize,
    /// Its length if it turns out to be no call, at the least.
    marker_bytes: usize,
    is_doubtful: bool,
    stream: CallStream,
}

impl Section {
    pub fn new(syntax: &'static Syntax, tools: Option<Arc<Tools>>, is_reasoning: bool) -> Self {
        Self {
            syntax,
            tools,
            is_reasoning,
            unread: VecDeque::new(),
            markdown: Markdown::default(),
            gap: String::new(),
            partial_marker: String::new(),
            open_call: None,
            doubtful_calls: Vec::new(),
            doubtful_text: String::new(),
            is_after_call: false,
        }
    }

    /// As `Parser::fork`.
    pub fn fork(&self) -> Option<Self> {
        (self.open_call.is_none() && self.doubtful_calls.is_empty()).then(|| Self {
            tools: self.tools.clone(),
            unread: self.unread.clone(),
            gap: self.gap.clone(),
            partial_marker: self.partial_marker.clone(),
            open_call: None,
            doubtful_calls: Vec::new(),
            doubtful_text: self.doubtful_text.clone(),
            ..*self
        })
    }

    pub fn is_in_call(&self) -> bool {
        self.open_call.is_some()
    }

    /// Whether a call here stands where its family puts one after text.
    fn adjoins_text(&self) -> bool {
        self.syntax.adjoins_text && self.markdown.ends_in_text()
    }

    pub fn push(&mut self, character: char, events: &mut Events) {
        if self.tools.is_none() && !self.is_reasoning {
            return self.send_prose(character.into(), events);
        }
        self.unread.push_back(character);
        self.read_unread(events);
    }

    /// `finish` is None where a marker ends the section, and the answer goes on.
    pub fn finish(&mut self, finish: Option<Finish>, events: &mut Events) {
        while self.open_call.is_some() || !self.partial_marker.is_empty() {
            match self.open_call {
                Some(_) => self.read_call(finish.or(Some(Finish::Length)), events),
                None => self.rule_out_marker(events),
            }
            self.read_unread(events);
        }
        // A model that calls without closing its reasoning means the call, but only if it stops there itself.
        if !self.is_reasoning || finish == Some(Finish::Stop) {
            self.confirm_calls(events);
        }
        self.reject_calls(events);
        if finish.is_some() && !self.is_after_call {
            let gap = take(&mut self.gap);
            self.send_prose(gap, events);
        }
    }

    fn read_unread(&mut self, events: &mut Events) {
        while let Some(character) = self.unread.pop_front() {
            if let Some(call) = &mut self.open_call {
                call.text.push(character);
                self.read_call(None, events);
            } else {
                self.partial_marker.push(character);
                self.read_marker(events);
            }
        }
    }

    fn read_marker(&mut self, events: &mut Events) {
        let is_quoted = self.markdown.is_in_code() || self.markdown.is_line_quoted() && !self.adjoins_text();
        let Some(tools) = self.tools.clone().filter(|_| !is_quoted) else {
            return self.rule_out_marker(events);
        };
        let Syntax { openings, insides, bound_inside, closing, reader, .. } = self.syntax;
        let insides =
            insides.iter().filter(|inside| tools.rule == CallRule::Free || Some(**inside) == *bound_inside);
        let mut markers = openings.iter().chain(insides).chain(self.is_after_call.then_some(closing));
        match markers.find(|marker| marker.starts_with(&self.partial_marker)) {
            None => self.rule_out_marker(events),
            Some(marker) if *marker != self.partial_marker => {}
            Some(marker) if marker == closing => {
                let repeated = take(&mut self.gap) + &take(&mut self.partial_marker);
                self.doubtful_text.extend((!self.doubtful_calls.is_empty()).then_some(repeated));
            }
            Some(marker) => {
                let is_opened = openings.contains(marker);
                let follows_prose = !self.is_after_call && self.markdown.line_has_text();
                self.open_call = Some(OpenCall {
                    reader: reader(tools, is_opened || self.is_after_call),
                    text: take(&mut self.partial_marker),
                    inside_start: if is_opened { marker.len() } else { 0 },
                    marker_bytes: marker.len(),
                    is_doubtful: self.is_reasoning || follows_prose || !self.doubtful_calls.is_empty(),
                    stream: CallStream::default(),
                });
            }
        }
    }

    /// The first character of the partial marker is prose, and the others are looked at again.
    fn rule_out_marker(&mut self, events: &mut Events) {
        let character = self.partial_marker.remove(0);
        self.partial_marker.drain(..).rev().for_each(|later| self.unread.push_front(later));
        self.markdown.push(character);
        if character == '\n' || self.is_after_call && character.is_whitespace() {
            self.gap.push(character);
            if character == '\n' && !self.is_reasoning {
                self.confirm_calls(events);
            }
        } else {
            self.continue_prose(character.encode_utf8(&mut [0; 4]), events);
        }
    }

    fn read_call(&mut self, end: Option<Finish>, events: &mut Events) {
        let Some(mut call) = self.open_call.take() else { return };
        let Reading::Done { calls, used_bytes } = call.reader.read(&call.text[call.inside_start..], end)
        else {
            assert!(end.is_none(), "a reader decides once the answer has ended");
            self.stream(&mut call, events);
            self.open_call = Some(call);
            return;
        };
        let used_bytes = call.marker_bytes.max(call.inside_start + used_bytes);
        call.text.drain(used_bytes..).rev().for_each(|later| self.unread.push_front(later));
        if calls.is_empty() && call.stream.has_started() {
            events.push(Event::CallAbandoned { text: take(&mut self.gap) + &call.text });
        } else if calls.is_empty() {
            call.text.chars().for_each(|character| self.markdown.push(character));
            self.continue_prose(&call.text, events);
        } else if call.is_doubtful {
            self.doubtful_calls.extend(calls);
            self.doubtful_text += &(take(&mut self.gap) + &call.text);
            self.is_after_call = true;
        } else {
            calls.into_iter().for_each(|whole| take(&mut call.stream).finish(whole, events));
            self.gap.clear();
            self.is_after_call = true;
        }
    }

    /// A long call that adjoins the text is taken to be meant, and so are those before it on its line.
    fn stream(&mut self, call: &mut OpenCall, events: &mut Events) {
        let is_meant = !call.is_doubtful || !self.is_reasoning && self.adjoins_text();
        let may_stream = is_meant && call.text.len() > HELD_CALL_BYTES;
        if let Some((name, arguments)) = call.reader.certain().filter(|_| may_stream) {
            self.confirm_calls(events);
            call.is_doubtful = false;
            call.stream.send(name, arguments, events);
        }
    }

    fn continue_prose(&mut self, text: &str, events: &mut Events) {
        self.reject_calls(events);
        self.is_after_call = false;
        let text = take(&mut self.gap) + text;
        self.send_prose(text, events);
    }

    fn confirm_calls(&mut self, events: &mut Events) {
        self.doubtful_calls.drain(..).for_each(|call| CallStream::default().finish(call, events));
        self.doubtful_text.clear();
    }

    fn reject_calls(&mut self, events: &mut Events) {
        self.doubtful_calls.clear();
        let text = take(&mut self.doubtful_text);
        self.send_prose(text, events);
    }

    fn send_prose(&self, text: String, events: &mut Events) {
        events.push(if self.is_reasoning { Event::Reasoning(text) } else { Event::Text(text) });
    }
}
