//! The events of one answer, up to whatever ends it.

use std::sync::Arc;

use terrace_interface::Finish;

use super::reader::TokenReader;
use super::stop::StopFilter;
use crate::protocol::{Event, Events};
use crate::structure::Structure;
use crate::tokenizer::Tokenizer;

/// Why an answer ends before the model ends it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Ending {
    StopString(String),
    SingleCall,
    /// See [`Event::CallAbandoned`].
    AbandonedCall,
    /// The model has begun to invent a message of the user or of a tool.
    ForeignTurn,
}

pub struct Decoder {
    reader: TokenReader,
    stops: StopFilter,
    single_call: bool,
    ending: Option<Ending>,
    reasoning_tokens: usize,
}

impl Decoder {
    pub fn new(tokenizer: Arc<Tokenizer>, structure: &Structure, stop_strings: Vec<String>) -> Self {
        Self {
            reader: TokenReader::new(
                tokenizer,
                structure.protocol,
                structure.thinking,
                structure.tools.clone(),
            ),
            stops: StopFilter::new(stop_strings),
            single_call: structure.tools.as_ref().is_some_and(|tools| tools.single_call),
            ending: None,
            reasoning_tokens: 0,
        }
    }

    pub fn push(&mut self, token: u32) -> Vec<Event> {
        self.reasoning_tokens += usize::from(self.reader.is_reasoning());
        let parsed = self.reader.push(token);
        let mut events = self.up_to_ending(parsed);
        if self.ending.is_none() && self.reader.parser.has_left_its_turn() {
            events.push(Event::Text(self.stops.release()));
            self.ending = Some(Ending::ForeignTurn);
        }
        events.0
    }

    /// Gives up what was held back. An unfinished character is dropped.
    pub fn finish(&mut self, finish: Finish) -> Vec<Event> {
        let mut parsed = Events::default();
        self.reader.parser.finish(finish, &mut parsed);
        let mut events = self.up_to_ending(parsed);
        events.push(Event::Text(self.stops.release()));
        events.0
    }

    /// Once this is set, the decoder gives nothing more.
    pub fn ending(&self) -> Option<&Ending> {
        self.ending.as_ref()
    }

    /// With the marker that closes the reasoning.
    pub fn reasoning_tokens(&self) -> usize {
        self.reasoning_tokens
    }

    fn up_to_ending(&mut self, parsed: Events) -> Events {
        let mut events = Events::default();
        for event in parsed.0 {
            match &event {
                _ if self.ending.is_some() => break,
                Event::Text(text) => {
                    let (certain, stop) = self.stops.push(text);
                    events.push(Event::Text(certain));
                    self.ending = stop.map(Ending::StopString);
                    continue;
                }
                Event::CallEnd { .. } => self.ending = self.single_call.then_some(Ending::SingleCall),
                Event::CallAbandoned { .. } => self.ending = Some(Ending::AbandonedCall),
                _ => events.push(Event::Text(self.stops.release())),
            }
            events.push(event);
        }
        events
    }
}
