//! The second half of a window's life: a stage reports it, and it goes to the next stage, or gets its verdict.

use terrace_ids::{WindowId, WorkerId};
use terrace_interface::{Finish, Output};
use terrace_protocol::{Finished, Report};

use super::Scheduler;
use super::workers::Presence;
use crate::checks::Unchecked;
use crate::pipeline::{InFlightWindow, Scheduled, State};
use crate::sampler::{Ending, Verdict};
use crate::{Action, RequestId, WindowRecord};

impl Scheduler {
    pub(super) fn finished(&mut self, stage: usize, finished: Finished, logits: &[f32]) {
        let is_reported = |window: &InFlightWindow| {
            (window.id, window.stage) == (WindowId(finished.window), stage)
                && !matches!(window.state, State::Held(_))
        };
        let Some(index) = self.pipeline.windows.iter().position(is_reported) else { return };
        if self.presence(WorkerId::Stage(stage)) != Presence::Ready {
            return;
        }
        if finished.aborted && self.pipeline.windows[index].state == State::Running {
            self.pipeline.abort_from(index, &mut self.actions);
        }
        let window = &self.pipeline.windows[index];
        match (window.picture, &window.state) {
            (Some(picture), State::Running) => return self.encoded(index, picture.hash, finished),
            (Some(_), _) => return self.leave_stage(index, false),
            (None, _) => {}
        }
        self.pipeline.follow(index, &finished, self.settings.history_tokens);
        let report = finished.report.unwrap_or_default();
        let mut record = self.record(index, report);
        let window = &mut self.pipeline.windows[index];
        if record.aborted {
            self.leave_stage(index, finished.aborted);
        } else {
            self.meter.add_report(window, &report);
            self.residency.record_uses(&finished.used_experts, &finished.use_counts, window.tokens());
            if stage + 1 < self.settings.geometry.stages {
                window.stage += 1;
                self.send_window(index);
            } else {
                let window = self.pipeline.windows.remove(index);
                self.verdict(window, &finished, logits, &report);
                record.accepted = std::mem::take(&mut self.unrecorded_accepted);
                record.predictions = std::mem::take(&mut self.unrecorded_predictions);
            }
        }
        self.actions.push_back(Action::Record(record));
    }

    fn verdict(&mut self, window: InFlightWindow, finished: &Finished, logits: &[f32], report: &Report) {
        let gap_ns = self.meter.add_verdict(&window, report.finished_ns);
        self.meter.windows.drafted += window.live_sequences().map(Scheduled::drafts).sum::<usize>() as u64;
        self.planner.observe(self.now_ns, &window, finished, gap_ns);
        let live = window.sequences.into_iter().filter(|scheduled| scheduled.is_live);
        live.for_each(|scheduled| self.sample(scheduled, finished, logits));
        self.residency.retired(window.id);
        self.residency.tick();
        self.loans.tick(&mut self.requests, &self.residency);
    }

    /// Turns a sequence's rows into tokens at once, or leaves them to a job if its grammar has work to do.
    fn sample(&mut self, scheduled: Scheduled, finished: &Finished, logits: &[f32]) {
        let request = scheduled.request;
        let Some(sequence) = self.requests.running.get_mut(&request) else { return };
        let (window, rows) = sequence.share(scheduled, finished, logits, self.settings.geometry.vocab);
        let is_masked = sequence.sampler.has_grammar() && window.scheduled.needs_masks;
        if is_masked || sequence.checks.has_job() || sequence.checks.are_pending() {
            return sequence.checks.push(window, rows.into_owned());
        }
        let verdict = sequence.sampler.verify(&rows);
        self.conclude(request, Some(window), verdict);
    }

    /// Sends a request's new tokens, commits as far as they go, and rolls back a guess that they refute.
    pub(super) fn conclude(
        &mut self,
        request: RequestId,
        mut uncommitted: Option<Unchecked>,
        Verdict { outputs, ending }: Verdict,
    ) {
        let Some(sequence) = self.requests.get_mut(request) else { return };
        let (known_tokens, rows) = (sequence.tokens.len(), outputs.len());
        sequence.append(&outputs);
        for new in known_tokens..sequence.tokens.len() {
            let prediction = uncommitted
                .as_mut()
                .and_then(|window| window.prediction.take_if(|made| made.position + 1 == new));
            self.planner.observe_token(request, &sequence.tokens[..=new], prediction.as_ref());
            self.unrecorded_predictions.extend(prediction);
        }
        if rows > 0
            && let Some(tokens @ 1..) = sequence.unreported_cached_tokens.replace(0)
        {
            self.actions.push_back(Action::Output { request, output: Output::Cached { tokens } });
        }
        self.actions.extend(outputs.into_iter().map(|output| Action::Output { request, output }));
        let (new_tokens, is_at_limit) = (sequence.tokens.len() - known_tokens, sequence.is_at_limit());
        self.requests.counts.generated_tokens += new_tokens as u64;
        match (&ending, uncommitted) {
            (Some(Ending::NotFinite(_)), _) => self.requests.unpublish(request),
            (Some(Ending::Grammar(_)), Some(window)) => self.commit(&window.scheduled, rows + 1),
            (_, Some(window)) => self.commit(&window.scheduled, rows),
            (_, None) => {}
        }
        match ending {
            Some(Ending::Grammar(error) | Ending::NotFinite(error)) => self.end(request, Err(error)),
            Some(Ending::Stop) => self.end(request, Ok(Finish::Stop)),
            None if is_at_limit => self.end(request, Ok(Finish::Length)),
            None => self.roll_back_if_refuted(request),
        }
    }

    /// Drops a request's windows after the committed tokens, unless they go on from those.
    fn roll_back_if_refuted(&mut self, request: RequestId) {
        let Some(sequence) = self.requests.running.get_mut(&request) else { return };
        let in_flight = self.pipeline.oldest(request).map(|(_, next)| &*next);
        let next = sequence.checks.oldest().map(|window| &window.scheduled).or(in_flight);
        if next.is_some_and(|next| !sequence.is_continued_by(next)) {
            self.meter.windows.rolled_back += 1;
            sequence.checks.drop_windows();
            self.pipeline.disown(request, &mut self.actions);
        }
    }

    /// Commits a sequence through its first `rows` output rows, and offers the result to later requests.
    fn commit(&mut self, scheduled: &Scheduled, rows: usize) {
        self.requests.commit(scheduled, scheduled.rows().start + rows);
        let accepted = scheduled.drafts().min(rows.saturating_sub(1));
        self.meter.windows.accepted += accepted as u64;
        self.unrecorded_accepted += accepted;
    }

    fn record(&mut self, index: usize, report: Report) -> WindowRecord {
        let window = &self.pipeline.windows[index];
        let swaps = self.residency.swaps();
        WindowRecord {
            window: window.id.0,
            stage: window.stage,
            requests: window.sequences.len(),
            tokens: window.tokens(),
            prefill_tokens: window.prefill_tokens(),
            drafted: window.sequences.iter().map(Scheduled::drafts).sum(),
            accepted: 0,
            ahead: window.is_ahead,
            aborted: window.state != State::Running,
            swaps: swaps - std::mem::replace(&mut self.recorded_swaps, swaps),
            report,
            predictions: Vec::new(),
        }
    }
}
