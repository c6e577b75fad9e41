//! Speculation: guessing the next tokens, and choosing how many of the guesses to verify.

mod cost;
mod lookup;
mod mtp;
mod rate;

pub(crate) use cost::Cost;
pub(crate) use lookup::Lookup;
pub(crate) use mtp::Mtp;

use crate::{Prediction, RequestId};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Draft {
    pub token: u32,
    /// Of being accepted, if the drafts before it are.
    pub probability: f32,
}

/// A drafter changes speed alone: a draft survives only if it equals the token drawn there.
pub(crate) trait Drafter: Send {
    /// At most `limit` tokens to follow `tokens`, which only ever grow from one call to the next.
    fn draft(&mut self, request: RequestId, tokens: &[u32], limit: usize) -> Vec<Draft>;

    /// Called for each new token of an answer, the last of `tokens`, with the prediction of the row that gave it.
    fn hear(&mut self, _request: RequestId, _tokens: &[u32], _prediction: Option<Prediction>) {}

    /// How often the draft layer's guesses are right.
    fn guess_rate(&self, _request: RequestId) -> f32 {
        0.0
    }

    /// Turns the present `drafts` into a forecast of those after the next token. Only probabilities count.
    fn look_ahead(&self, _request: RequestId, _drafts: &mut Vec<Draft>) {}

    /// The request has ended.
    fn forget(&mut self, request: RequestId);
}
