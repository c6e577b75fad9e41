//! Splits an answer into its reasoning and the rest. The line breaks that frame a marker are dropped.

use std::sync::Arc;

use terrace_interface::Finish;

use super::section::Section;
use super::syntax::{End, Syntax};
use crate::protocol::{Events, Parser, Thinking, Tools};

pub struct TaggedParser {
    syntax: &'static Syntax,
    tools: Option<Arc<Tools>>,
    /// `Optional` until the first character that is not white space.
    thinking: Thinking,
    section: Section,
    leading_space: String,
    /// The start of what may become a marker.
    partial_marker: String,
    /// Only line breaks have come since a marker, so a repetition of it is dropped too.
    is_after_marker: bool,
    /// The reasoning, if it was closed on a call and nothing has come since. The answer's end may yet prove that call.
    closed_reasoning: Option<Section>,
    /// The last token was `Syntax::after_calls`.
    awaits_results: bool,
}

impl TaggedParser {
    pub fn new(syntax: &'static Syntax, thinking: Thinking, tools: Option<Arc<Tools>>) -> Self {
        Self {
            syntax,
            section: Section::new(syntax, tools.clone(), thinking == Thinking::Open),
            tools,
            thinking,
            leading_space: String::new(),
            partial_marker: String::new(),
            is_after_marker: thinking == Thinking::Open,
            closed_reasoning: None,
            awaits_results: false,
        }
    }

    /// Lets the model open its reasoning again, unless it is inside a call.
    pub fn allow_reasoning(&mut self, events: &mut Events) {
        if self.thinking == Thinking::Off && !self.section.is_in_call() {
            self.start_section(Thinking::Optional, events);
        }
    }

    fn push(&mut self, character: char, events: &mut Events) {
        self.partial_marker.push(character);
        while !self.partial_marker.is_empty() {
            let (open, close) = (self.syntax.reasoning.open, self.syntax.reasoning.close);
            let expected: &[&str] = match (self.thinking, self.is_after_marker) {
                (Thinking::Optional, _) => &[open],
                (Thinking::Open, true) => &[open, close],
                (Thinking::Open, false) | (Thinking::Off, true) => &[close],
                (Thinking::Off, false) => &[],
            };
            match expected.iter().find(|marker| marker.starts_with(&self.partial_marker)) {
                Some(&marker) if marker == self.partial_marker => {
                    self.partial_marker.clear();
                    self.start_section(if marker == open { Thinking::Open } else { Thinking::Off }, events);
                }
                Some(_) => return,
                None if self.has_opening_tag() => self.open_by_tag(events),
                None => {
                    let first = self.partial_marker.remove(0);
                    self.pass_on(first, events);
                }
            }
        }
    }

    /// The tag that starts the reasoning's opening marker. It is enough where the model leaves out the word after it.
    fn opening_tag(&self) -> &'static str {
        self.syntax.reasoning.open.split_inclusive('>').next().unwrap_or_default()
    }

    fn has_opening_tag(&self) -> bool {
        self.partial_marker.starts_with(self.opening_tag())
    }

    fn open_by_tag(&mut self, events: &mut Events) {
        self.partial_marker.drain(..self.opening_tag().len());
        self.start_section(Thinking::Open, events);
    }

    fn finish_closed_reasoning(&mut self, end: Option<End>, events: &mut Events) {
        if let Some(mut reasoning) = self.closed_reasoning.take() {
            reasoning.finish(end, events);
        }
    }

    fn start_section(&mut self, thinking: Thinking, events: &mut Events) {
        let next = Section::new(self.syntax, self.tools.clone(), thinking == Thinking::Open);
        let mut last = std::mem::replace(&mut self.section, next);
        if self.thinking == Thinking::Open && last.holds_calls() {
            self.closed_reasoning = Some(last);
        } else {
            last.finish(None, events);
        }
        self.leading_space.clear();
        (self.thinking, self.is_after_marker) = (thinking, true);
    }

    fn pass_on(&mut self, character: char, events: &mut Events) {
        if self.thinking == Thinking::Optional && character.is_whitespace() {
            self.leading_space.push(character);
        } else if !(self.is_after_marker && character == '\n') {
            self.is_after_marker = false;
            self.finish_closed_reasoning(None, events);
            self.rule_out_reasoning(events);
            self.section.push(character, events);
        }
    }

    fn rule_out_reasoning(&mut self, events: &mut Events) {
        if self.thinking == Thinking::Optional {
            self.thinking = Thinking::Off;
            self.leading_space.drain(..).for_each(|space| self.section.push(space, events));
        }
    }

    /// As `Parser::fork`.
    pub fn try_clone(&self) -> Option<Self> {
        Some(Self {
            tools: self.tools.clone(),
            section: self.section.fork().filter(|_| self.closed_reasoning.is_none())?,
            closed_reasoning: None,
            leading_space: self.leading_space.clone(),
            partial_marker: self.partial_marker.clone(),
            ..*self
        })
    }
}

impl Parser for TaggedParser {
    fn fork(&self) -> Option<Box<dyn Parser>> {
        Some(Box::new(self.try_clone()?))
    }

    fn push_text(&mut self, text: &str, events: &mut Events) {
        self.awaits_results = false;
        text.chars().for_each(|character| self.push(character, events));
    }

    /// A special token counts as its spelling does if it is a marker, or inside a call. Any other is dropped.
    fn push_special(&mut self, spelling: &str, events: &mut Events) {
        let Syntax { reasoning, openings, closing, .. } = self.syntax;
        let marks_reasoning = self.thinking != Thinking::Off && reasoning.open.starts_with(spelling)
            || (self.thinking == Thinking::Open || self.has_opening_tag()) && spelling == reasoning.close;
        let marks_call = self.tools.is_some() && (openings.contains(&spelling) || *closing == spelling);
        if marks_reasoning || marks_call || self.section.is_in_call() {
            self.push_text(spelling, events);
        }
    }

    fn push_end(&mut self, spelling: &str, _events: &mut Events) {
        self.awaits_results = self.syntax.after_calls == Some(spelling);
    }

    fn finish(&mut self, finish: Finish, events: &mut Events) {
        let end = match finish {
            Finish::Length => End::Length,
            Finish::Stop if self.awaits_results => End::Calls,
            Finish::Stop => End::Stop,
        };
        if self.has_opening_tag() {
            self.open_by_tag(events);
        }
        std::mem::take(&mut self.partial_marker)
            .chars()
            .for_each(|character| self.pass_on(character, events));
        self.rule_out_reasoning(events);
        self.finish_closed_reasoning((end == End::Calls).then_some(end), events);
        self.section.finish(Some(end), events);
    }

    fn thinking(&self) -> Thinking {
        self.thinking
    }
}
