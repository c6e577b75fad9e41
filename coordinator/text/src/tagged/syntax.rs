//! What a family tells the tagged parser.

use std::sync::Arc;

use crate::call_stream::Call;
use crate::protocol::{Markers, Tools};

pub const THINK: Markers = Markers { open: "<think>", close: "</think>", forced_close: "\n</think>" };

pub struct Syntax {
    pub reasoning: Markers,
    /// The markers that open a call, the proper one first.
    pub openings: &'static [&'static str],
    /// How a call's inside starts, for calls whose opening marker the model left out.
    pub insides: &'static [&'static str],
    /// The one of those from which the grammar binds too. A call that starts with another would escape its
    /// schema, so it counts only where no schema is enforced.
    pub bound_inside: Option<&'static str>,
    pub closing: &'static str,
    /// A call follows the text before it with no line break or space between them.
    pub adjoins_text: bool,
    /// The end token with which the model asks for its calls' results, if it has one.
    pub after_calls: Option<&'static str>,
    /// `is_opened` is false if the opening marker was left out.
    pub reader: fn(tools: Arc<Tools>, is_opened: bool) -> Box<dyn CallReader>,
}

/// How an answer has ended.
#[derive(Clone, Copy, PartialEq)]
pub enum End {
    /// It was cut off.
    Length,
    /// The model has ended it.
    Stop,
    /// The model has ended it with `Syntax::after_calls`, which proves that it means a call.
    Calls,
}

/// Reads the inside of a call as it grows. It may look ahead of what it has used by a bounded length only.
pub trait CallReader: Send {
    /// `text` is all of the inside so far. With `end`, no more will come, and `Reading::Waiting` is no answer.
    fn read(&mut self, text: &str, end: Option<End>) -> Reading;

    /// The tool's name, and as much of the arguments' JSON as is certain. It never has the closing brace.
    fn certain(&self) -> Option<(&str, &str)>;

    /// Whether the call that was read has neither marker. It then counts only if the model ends its answer on it.
    fn lacks_markers(&self) -> bool {
        false
    }
}

pub enum Reading {
    Waiting,
    /// The first `used_bytes` of the text are these calls. With none, those bytes are text.
    Done {
        calls: Vec<Call>,
        used_bytes: usize,
    },
}
