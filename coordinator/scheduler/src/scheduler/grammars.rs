//! The jobs in which grammars check finished windows and work out masks for those in flight.

use terrace_ids::WindowId;

use super::Scheduler;
use crate::sampling_job::RowsAhead;
use crate::{Action, Sampled, SamplingJob};

impl Scheduler {
    /// Gives each idle grammar its next work. This comes after planning, so that it includes a new window's masks.
    pub(super) fn hand_out_jobs(&mut self) {
        for sequence in self.requests.running.values_mut().filter(|sequence| sequence.sampler.has_grammar()) {
            let next = self.pipeline.oldest(sequence.id).filter(|(_, next)| {
                let is_known = next.message.follows.is_none() && sequence.checks.reach_the_pipeline();
                is_known && next.stage_samples && next.needs_masks && !next.has_ordered_masks
            });
            let ahead = next.map(|(window, next)| {
                next.has_ordered_masks = true;
                RowsAhead::new(window, next, self.settings.geometry.vocab)
            });
            if ahead.is_some() || sequence.checks.are_pending() {
                let (rows, sampler) = (sequence.checks.start_job(), Box::new(sequence.sampler.lend()));
                self.actions.push_back(Action::Sample(SamplingJob {
                    request: sequence.id,
                    sampler,
                    rows,
                    ahead,
                }));
            }
        }
    }

    pub(super) fn sampled(&mut self, Sampled { request, sampler, verdict, masks }: Sampled) {
        let Some(sequence) = self.requests.get_mut(request) else { return };
        sequence.sampler = sampler;
        let window = sequence.checks.end_job();
        self.conclude(request, window, verdict);
        let next = self.pipeline.oldest(request).map(|(window, _)| window);
        if let Some(masks) =
            masks.filter(|masks| next == Some(WindowId(masks.window)) && !masks.rows.is_empty())
        {
            // Ahead of the outputs, since the window may be about to end.
            self.actions.push_front(Action::Masks { stage: self.settings.geometry.stages - 1, masks });
        }
    }
}
