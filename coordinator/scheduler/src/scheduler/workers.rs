//! What the scheduler knows of each worker.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::RequestId;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Presence {
    /// There is no process, or one that takes no commands yet.
    #[default]
    Absent,
    Ready,
    /// The process may still touch shared memory.
    Lost,
}

#[derive(Clone, Default)]
pub(super) struct Worker {
    pub presence: Presence,
    /// The requests and positions that it was running when it was lost.
    pub suspects: BTreeMap<RequestId, Range<usize>>,
}
