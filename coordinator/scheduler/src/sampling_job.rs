//! A grammar's work, which the scheduler hands out. A mask can take any time, and no window ever waits for one.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};

use terrace_ids::WindowId;
use terrace_interface::{Error, Output};
use terrace_protocol::{SequenceMasks, TokenSet};

use crate::RequestId;
use crate::pipeline::Scheduled;
use crate::sampler::{Ending, Rows, Sampler, Verdict};

/// Checks the rows of a request's oldest finished window, and then works out the masks for its next, which is in flight.
pub struct SamplingJob {
    pub(crate) request: RequestId,
    pub(crate) sampler: Box<Sampler>,
    pub(crate) rows: Option<Rows<'static>>,
    pub(crate) ahead: Option<RowsAhead>,
}

/// The output rows of a scheduled sequence that is in flight.
pub(crate) struct RowsAhead {
    window: WindowId,
    sequence: usize,
    position: usize,
    /// Each row's input.
    tokens: Vec<u32>,
    vocab: usize,
}

/// The result of a `SamplingJob`.
pub struct Sampled {
    pub(crate) request: RequestId,
    pub(crate) sampler: Box<Sampler>,
    pub(crate) verdict: Verdict,
    pub(crate) masks: Option<SequenceMasks>,
}

impl RowsAhead {
    pub fn new(window: WindowId, scheduled: &Scheduled, vocab: usize) -> Self {
        let (rows, tokens) = (scheduled.rows(), &scheduled.message.tokens);
        let tokens = tokens[tokens.len() - rows.len()..].to_vec();
        Self { window, sequence: scheduled.index, position: rows.start, tokens, vocab }
    }

    /// Whether the answer goes on with these rows after that verdict.
    fn follow(&self, rows: &Rows<'_>, Verdict { outputs, ending }: &Verdict) -> bool {
        ending.is_none()
            && rows.position + outputs.len() == self.position
            && matches!(outputs.last(), Some(&Output::Token { id, .. }) if id == self.tokens[0])
    }

    fn masks(&self, sampler: &mut Sampler) -> SequenceMasks {
        let masks = sampler.masks(&self.tokens[1..], self.vocab).into_iter();
        let rows = masks.map(|mask| TokenSet { words: mask.words }).collect();
        SequenceMasks { window: self.window.0, sequence: self.sequence as u32, rows }
    }
}

impl SamplingJob {
    /// A grammar that panics fails its own request and no other. If it does so ahead of the answer, it only gives no masks.
    pub fn run(self) -> Sampled {
        let Self { request, mut sampler, rows, ahead } = self;
        let verify = || rows.as_ref().map(|rows| sampler.verify(rows)).unwrap_or_default();
        let verdict = catch_unwind(AssertUnwindSafe(verify)).unwrap_or_else(|_| Verdict {
            outputs: Vec::new(),
            ending: Some(Ending::Grammar(Error::Faulted("the grammar has panicked".into()))),
        });
        let masks = ahead
            .filter(|ahead| rows.is_none_or(|rows| ahead.follow(&rows, &verdict)))
            .and_then(|ahead| catch_unwind(AssertUnwindSafe(|| ahead.masks(&mut sampler))).ok());
        Sampled { request, sampler, verdict, masks }
    }
}

impl fmt::Debug for SamplingJob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (rows, ahead) = (self.rows.as_ref(), self.ahead.as_ref());
        let (checked, masked) = (rows.map(|rows| rows.position), ahead.map(|ahead| ahead.position));
        write!(f, "{:?}: checks at {checked:?}, masks at {masked:?}", self.request)
    }
}

impl fmt::Debug for Sampled {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {:?}", self.request, self.verdict.outputs)
    }
}
