//! An answer's tokens become text, reasoning and tool calls as they arrive: bytes are joined into
//! characters, characters are sorted into sections, and the text is watched for stop strings. Each
//! step holds back just what is still in doubt, so the sum does not depend on how the answer is cut.

mod sections;
mod stop;
mod utf8;

use std::sync::Arc;

use sections::{Piece, Sections};
use stop::StopFilter;
use utf8::Utf8Joiner;

use crate::{Structure, Tokenizer, ToolCall};

/// A further part of an answer.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Delta {
    pub reasoning: String,
    pub text: String,
    pub calls: Vec<ToolCall>,
    /// The answer ends here, and the decoder gives nothing more.
    pub ending: Option<Ending>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Ending {
    StopString(String),
    SingleCall,
}

pub struct Decoder {
    tokenizer: Arc<Tokenizer>,
    /// The one special token that is not dropped, if a call opens with one.
    call_opening: Option<u32>,
    single_call: bool,
    characters: Utf8Joiner,
    sections: Sections,
    stops: StopFilter,
    ended: bool,
}

impl Decoder {
    pub fn new(tokenizer: Arc<Tokenizer>, structure: Structure, stop_strings: Vec<String>) -> Self {
        let tools = structure.tools.as_ref();
        Self {
            call_opening: tools.and_then(|tools| tokenizer.whole_token(tools.form.opening())),
            single_call: tools.is_some_and(|tools| tools.single_call),
            tokenizer,
            characters: Utf8Joiner::default(),
            sections: Sections::new(structure),
            stops: StopFilter::new(stop_strings),
            ended: false,
        }
    }

    pub fn push(&mut self, token: u32, delta: &mut Delta) {
        if !self.tokenizer.is_special(token) || Some(token) == self.call_opening {
            let text = self.characters.push(self.tokenizer.bytes(token));
            self.advance(&text, false, delta);
        }
    }

    /// Gives up what was held back. An unfinished character is dropped.
    pub fn finish(&mut self, delta: &mut Delta) {
        self.advance("", true, delta);
        self.stops.release(&mut delta.text);
    }

    fn advance(&mut self, text: &str, at_end: bool, delta: &mut Delta) {
        for piece in self.sections.push(text, at_end) {
            if self.ended {
                return;
            }
            match piece {
                Piece::Reasoning(text) => delta.reasoning += &text,
                Piece::Text(text) => {
                    delta.ending = self.stops.push(&text, &mut delta.text).map(Ending::StopString)
                }
                Piece::Call(call) => {
                    self.stops.release(&mut delta.text);
                    delta.calls.push(call);
                    delta.ending = self.single_call.then_some(Ending::SingleCall);
                }
            }
            self.ended = delta.ending.is_some();
        }
    }
}

/// Where the longest end of `text` starts that more text could turn into one of the markers.
fn start_of_doubt(text: &str, markers: &[impl AsRef<str>]) -> usize {
    let longest_bytes = markers.iter().map(|marker| marker.as_ref().len()).max().unwrap_or(0);
    let begins_marker = |end: &str| markers.iter().any(|marker| marker.as_ref().starts_with(end));
    (text.len().saturating_sub(longest_bytes)..text.len())
        .find(|&start| text.get(start..).is_some_and(begins_marker))
        .unwrap_or(text.len())
}
