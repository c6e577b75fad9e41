//! What goes into the scheduler, and what comes out.

use terrace_ids::{Helper, WindowId, WorkerId};
use terrace_interface::{Error, Output, Picture};
use terrace_protocol::{Finished, Landed, Park, Parked, Proposal, Report, Round, SequenceMasks, Window};

use crate::{RequestId, Sampled, SamplingJob};

/// A worker goes through `Ready`, `Lost` and `Reaped`, in that order, any number of times.
#[derive(Debug)]
#[allow(clippy::large_enum_variant, reason = "the large one is the common one")]
pub enum Event<'a> {
    /// The client has left. The request gets no further output.
    Cancel(RequestId),
    /// A stage is done with a window. `logits` are the window's rows on the board, and are read only for the last stage.
    Finished {
        stage: usize,
        finished: Finished,
        logits: &'a [f32],
    },
    Landed {
        worker: WorkerId,
        landed: Landed,
    },
    Parked {
        stage: usize,
        parked: Parked,
    },
    /// The worker takes commands.
    Ready {
        worker: WorkerId,
    },
    /// The worker is dead, hung or about to be killed. It may still touch shared memory.
    Lost(WorkerId),
    /// The process is gone. `by_itself` says that it faulted or hung, and was not stopped from outside.
    Reaped {
        worker: WorkerId,
        by_itself: bool,
    },
    /// Answers [`Action::AwaitRelease`].
    Released {
        stage: usize,
        window: WindowId,
        helper: Helper,
    },
    /// Answers an [`Action::Sample`].
    Sampled(Sampled),
    /// Answers [`Action::Decode`].
    Decoded(Result<Vec<u8>, Error>),
    /// Starts no window until as many `Resume`s have come as `Pause`s.
    Pause,
    Resume,
    /// Refuses new requests, and finishes the others.
    Drain,
    /// Fails every request with this error, now and from now on.
    GiveUp(Error),
}

/// To be carried out in the order given.
#[derive(Debug)]
pub enum Action {
    Window {
        stage: usize,
        window: Window,
    },
    Round {
        worker: WorkerId,
        round: Round,
    },
    /// Copies between a stage and the parking memory. Later actions may overtake this one.
    Park {
        stage: usize,
        park: Park,
    },
    /// Call `Board::abort`.
    Abort {
        stage: usize,
        window: WindowId,
    },
    /// Answer with [`Event::Released`] once `Board::released` holds, unless the helper is reaped first.
    AwaitRelease {
        stage: usize,
        window: WindowId,
        helper: Helper,
    },
    /// Run the job on another thread, since a grammar may be slow, and answer with [`Event::Sampled`]. Windows go on
    /// meanwhile.
    Sample(SamplingJob),
    Masks {
        stage: usize,
        masks: SequenceMasks,
    },
    /// Get the picture's pixels on another thread, and answer with [`Event::Decoded`].
    Decode(Picture),
    Output {
        request: RequestId,
        output: Output,
    },
    Record(WindowRecord),
}

/// One window's run on one stage, for logs and traces.
#[derive(Clone, Debug)]
pub struct WindowRecord {
    pub window: u64,
    pub stage: usize,
    pub requests: usize,
    /// All of the window's tokens, of which `prefill_tokens` are prompt or replay, and `drafted` are drafts.
    pub tokens: usize,
    pub prefill_tokens: usize,
    pub drafted: usize,
    /// Drafts accepted since the last record. Under a grammar, a window's own are in the record after it.
    pub accepted: usize,
    /// The window was started before the verdict on the one before it.
    pub ahead: bool,
    pub aborted: bool,
    /// Swaps that have landed since the last record.
    pub swaps: u64,
    pub report: Report,
    /// The draft layer's output for the tokens that answers have gained since the last record.
    pub predictions: Vec<Prediction>,
}

/// The draft layer's output for one output row.
#[derive(Clone, Debug, PartialEq)]
pub struct Prediction {
    /// The position of the row's input token.
    pub position: usize,
    /// The token that the stage chose from the row.
    pub token: u32,
    /// The tokens that the draft layer expects after `token`, in order.
    pub proposals: Vec<Proposal>,
}
