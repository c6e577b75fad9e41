//! Finds the calls in one section of an answer: in its reasoning, or in what follows that.
//!
//! What looks like a call stays prose if it is malformed, if Markdown quotes it, if prose stands on both sides
//! of it on its line, or if it is in the reasoning and the answer goes on after it. But a model that asks for
//! results right after a call means it, although a backtick or a fence before it is still open.

use std::collections::VecDeque;
use std::mem::take;
use std::sync::Arc;

use super::markdown::Markdown;
use super::syntax::{CallReader, End, Reading, Syntax};
use crate::call_stream::{Call, CallStream, HELD_CALL_BYTES};
use crate::protocol::{CallRule, Event, Events, Tools};

/// What starts in code and is no call is read again as prose. Past so many bytes of that, code is no longer searched
/// for calls, which keeps parsing linear.
const MAX_REREAD_BYTES: usize = 1 << 16;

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
    /// One of those is in code or has no markers, so they count only if the model ends its answer on them.
    needs_proof: bool,
    reread_bytes: usize,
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
    is_in_code: bool,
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
            needs_proof: false,
            reread_bytes: 0,
            is_after_call: false,
        }
    }

    /// As `Parser::fork`.
    pub fn fork(&self) -> Option<Self> {
        (!self.holds_calls()).then(|| Self {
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

    pub fn holds_calls(&self) -> bool {
        self.is_in_call() || !self.doubtful_calls.is_empty()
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

    /// `end` is None where a marker ends the section, and the answer goes on.
    pub fn finish(&mut self, end: Option<End>, events: &mut Events) {
        while self.open_call.is_some() || !self.partial_marker.is_empty() {
            match self.open_call {
                Some(_) => self.read_call(end.or(Some(End::Length)), events),
                None => self.rule_out_marker(events),
            }
            self.read_unread(events);
        }
        let is_meant = match end {
            Some(End::Calls) => true,
            // A model that calls without closing its reasoning means the call, but only if it stops there itself.
            Some(End::Stop) => !self.needs_proof || self.syntax.after_calls.is_none(),
            Some(End::Length) | None => !self.needs_proof && !self.is_reasoning,
        };
        if is_meant {
            self.confirm_calls(events);
        }
        self.reject_calls(events);
        if end.is_some() && !self.is_after_call {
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
        let is_in_code = self.markdown.is_in_code();
        let searches_code = self.syntax.after_calls.is_some() && self.reread_bytes < MAX_REREAD_BYTES;
        let is_quoted =
            is_in_code && !searches_code || self.markdown.is_line_quoted() && !self.adjoins_text();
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
                    is_doubtful: self.is_reasoning
                        || follows_prose
                        || is_in_code
                        || !self.doubtful_calls.is_empty(),
                    is_in_code,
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
            if character == '\n' && !self.is_reasoning && !self.needs_proof {
                self.confirm_calls(events);
            }
        } else {
            self.continue_prose(character.encode_utf8(&mut [0; 4]), events);
        }
    }

    fn read_call(&mut self, end: Option<End>, events: &mut Events) {
        let Some(mut call) = self.open_call.take() else { return };
        let Reading::Done { calls, used_bytes } = call.reader.read(&call.text[call.inside_start..], end)
        else {
            assert!(end.is_none(), "a reader decides once the answer has ended");
            self.stream(&mut call, events);
            self.open_call = Some(call);
            return;
        };
        let mut used_bytes = call.marker_bytes.max(call.inside_start + used_bytes);
        if call.is_in_code && calls.is_empty() {
            // The code may have ended anywhere in it, and a real call may follow.
            self.reread_bytes += used_bytes;
            used_bytes = call.marker_bytes;
        }
        call.text.drain(used_bytes..).rev().for_each(|later| self.unread.push_front(later));
        if calls.is_empty() && call.stream.has_started() {
            events.push(Event::CallAbandoned { text: take(&mut self.gap) + &call.text });
        } else if calls.is_empty() {
            call.text.chars().for_each(|character| self.markdown.push(character));
            self.continue_prose(&call.text, events);
        } else if call.is_doubtful || call.reader.lacks_markers() {
            if call.is_in_code {
                call.text.chars().for_each(|character| self.markdown.push(character));
            }
            self.needs_proof |= call.is_in_code || call.reader.lacks_markers();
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
        let may_stream =
            is_meant && !call.is_in_code && !self.needs_proof && call.text.len() > HELD_CALL_BYTES;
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
        self.needs_proof = false;
        let text = take(&mut self.doubtful_text);
        self.send_prose(text, events);
    }

    fn send_prose(&self, text: String, events: &mut Events) {
        events.push(if self.is_reasoning { Event::Reasoning(text) } else { Event::Text(text) });
    }
}
