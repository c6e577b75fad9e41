//! A sequence's windows between their end and their verdict, which under a grammar comes from another thread.
//!
//! The stage samples such a sequence too, and the next windows go on from its *picks*. A pick is final if its mask
//! reached the stage in time. Otherwise the job samples again, and if it gets another token, what was built on the pick
//! is dropped. Only a verdict commits, so nothing has to be undone.

use std::collections::VecDeque;

use crate::Prediction;
use crate::pipeline::Scheduled;
use crate::sampler::Rows;

/// A sequence's share of a finished window, until it is known how many of its rows count.
pub(crate) struct Unchecked {
    pub scheduled: Scheduled,
    pub prediction: Option<Prediction>,
    /// The tokens that the stage would add to the answer. Empty if it did not sample.
    pub picks: Vec<u32>,
}

/// What a `SamplingJob` has the grammar for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Job {
    /// The oldest window's rows, and perhaps masks too.
    Rows,
    Masks,
}

#[derive(Default)]
pub(crate) struct Checks {
    /// Oldest first, each with its rows until a job has them.
    windows: VecDeque<(Unchecked, Option<Rows<'static>>)>,
    job: Option<Job>,
}

impl Checks {
    pub fn has_job(&self) -> bool {
        self.job.is_some()
    }

    /// Whether a verdict is outstanding on a window that has finished.
    pub fn are_pending(&self) -> bool {
        !self.windows.is_empty() || self.job == Some(Job::Rows)
    }

    pub fn oldest(&self) -> Option<&Unchecked> {
        self.windows.front().map(|(window, _)| window)
    }

    /// The one window without a verdict, if it has picks. A grammar that falls further behind stops its own request.
    pub fn to_build_on(&self) -> Option<&Unchecked> {
        self.oldest().filter(|window| self.windows.len() == 1 && !window.picks.is_empty())
    }

    pub fn push(&mut self, window: Unchecked, rows: Rows<'static>) {
        self.windows.push_back((window, Some(rows)));
    }

    /// Whether the first window in flight is the next one after those that a job could check at once.
    pub fn reach_the_pipeline(&self) -> bool {
        self.windows.len() <= 1
    }

    /// Notes that a job has the grammar, and gives it the oldest window's rows.
    pub fn start_job(&mut self) -> Option<Rows<'static>> {
        let rows = self.windows.front_mut().and_then(|(_, rows)| rows.take());
        self.job = Some(if rows.is_some() { Job::Rows } else { Job::Masks });
        rows
    }

    /// Returns the window that the job has checked. If that was dropped, its tokens still count, but have to run again.
    pub fn end_job(&mut self) -> Option<Unchecked> {
        self.job.take().filter(|&job| job == Job::Rows)?;
        self.windows.pop_front().map(|(window, _)| window)
    }

    /// Frees the windows' state slots too.
    pub fn drop_windows(&mut self) {
        self.windows.clear();
    }
}
