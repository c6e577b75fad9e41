//! Chooses what the next window holds: a token and drafts for each decoding request, then chunks of prompts.

mod decode;
mod prefill;
mod proposals;

use std::ops::Range;

use decode::{Decode, DecodePlanner};
use proposals::ProposalPlanner;
use terrace_board::Geometry;
use terrace_protocol::Finished;

use crate::draft::WindowTokens;
use crate::pipeline::{FirstToken, InFlightWindow, Pipeline, Scheduled};
use crate::requests::Requests;
use crate::{Prediction, RequestId, Settings};

/// After a window with prefill, decoding requests have the stages to themselves for its time divided by this.
const DECODE_TIME_DIVISOR: u64 = 4;
/// A prefill of at most this many tokens hardly delays decoding, so it need not wait for that time to end.
const SHORT_PREFILL_TOKENS: usize = 32;

pub(crate) struct Planner {
    settings: Settings,
    decode: DecodePlanner,
    proposals: ProposalPlanner,
    /// Until this time, decoding requests have the stages to themselves.
    decodes_until_ns: u64,
}

/// The running requests that need another window, by what they are waiting for.
#[derive(Default)]
struct Candidates<'a> {
    /// Their last token, or the stage's last pick, can run. The one served longest ago comes first.
    ready: Vec<RequestId>,
    /// Their next token comes out of this scheduled sequence, which is in flight.
    awaiting: Vec<&'a Scheduled>,
    /// These positions of a prompt or a replay are in no window yet.
    prefills: Vec<(RequestId, Range<usize>)>,
}

impl<'a> Candidates<'a> {
    fn new(
        requests: &Requests,
        pipeline: &'a Pipeline,
        only: Option<RequestId>,
        builds_on_picks: bool,
    ) -> Self {
        let mut candidates = Self::default();
        for sequence in requests.running.values().filter(|sequence| only.is_none_or(|id| id == sequence.id)) {
            let (newest, picks) = (pipeline.newest(sequence.id), sequence.picks().len());
            let may_go_on = builds_on_picks && picks > 0 && !sequence.faults.is_suspect();
            let (position, embeddings) = (pipeline.next_position(sequence), &requests.embeddings);
            match (sequence.tokens.len() + picks).saturating_sub(position) {
                _ if position == sequence.end_position()
                    || sequence.host.restoring.is_some()
                    || sequence.checks.are_pending() && !may_go_on
                    || !embeddings
                        .wanted(sequence, position)
                        .iter()
                        .all(|picture| embeddings.has(picture)) => {}
                0 => candidates.awaiting.extend(newest),
                1 => candidates.ready.push(sequence.id),
                _ => candidates.prefills.push((sequence.id, position..sequence.known_end())),
            }
        }
        candidates.ready.sort_by_key(|id| requests.running[id].last_window);
        candidates
    }
}

impl Planner {
    pub fn new(settings: Settings) -> Self {
        // Decoding takes pages as it is planned, so it counts only on the window that fits beside all of them.
        let mut for_decoding = settings.clone();
        for_decoding.geometry.window_tokens = settings.window_tokens_beside(settings.kv_pages);
        Self {
            decode: DecodePlanner::new(for_decoding),
            proposals: ProposalPlanner::default(),
            settings,
            decodes_until_ns: 0,
        }
    }

    /// The next window's sequences. Empty if the window is better started after a verdict.
    pub fn plan(
        &mut self,
        now_ns: u64,
        requests: &mut Requests,
        pipeline: &Pipeline,
        builds_on_picks: bool,
    ) -> Vec<Scheduled> {
        let suspect = requests
            .running
            .values()
            .find(|sequence| sequence.faults.is_suspect() && !sequence.checks.are_pending())
            .map(|s| s.id);
        if suspect.is_some() && !pipeline.windows.is_empty() {
            return Vec::new();
        }
        let mut candidates = Candidates::new(requests, pipeline, suspect, builds_on_picks);
        let would_follow_pick =
            !self.settings.is_pipelined() && candidates.awaiting.iter().any(|newest| newest.needs_masks);
        if would_follow_pick && !builds_on_picks {
            return Vec::new();
        }
        let has_decodes = !(candidates.ready.is_empty() && candidates.awaiting.is_empty());
        let is_prefilling =
            pipeline.live_sequences().any(|scheduled| scheduled.first_token == FirstToken::Prefill);
        if has_decodes && (is_prefilling || self.is_decodes_turn(now_ns)) {
            candidates.prefills.retain(|(_, positions)| positions.len() <= SHORT_PREFILL_TOKENS);
        }
        let Some(mut decodes) = self.decodes(&candidates, requests) else { return Vec::new() };
        // Each sequence writes a state slot. Another window or a copy to RAM may have to let go of one first.
        let lacks_slots = |decodes: &[Decode]| {
            let states = &requests.states;
            let slots =
                if decodes.iter().any(Decode::is_ahead) { states.spare() } else { states.available() };
            decodes.len() + candidates.prefills.len() > slots
        };
        if pipeline.windows.is_empty() && lacks_slots(&decodes) {
            // These go on from picks, and the others must not wait for their grammars.
            decodes.retain(|decode| !decode.is_ahead());
        }
        if lacks_slots(&decodes) {
            return Vec::new();
        }
        if requests.states.is_recurrent() {
            let spare = requests.states.spare().saturating_sub(decodes.len() + candidates.prefills.len());
            prefill::limit_snapshots(&mut candidates.prefills, spare, requests);
        }
        let mut sequences = self.decode.schedule(decodes, candidates.prefills.len(), requests);
        if !candidates.prefills.is_empty() {
            // Each request may yet take a page for the draft layer's proposals.
            let pages = self.settings.kv_pages.min(requests.pool.end() + requests.running.len());
            let window_tokens = self.settings.window_tokens_beside(pages);
            let window_tokens = window_tokens.min(requests.states.most_window_tokens(requests.running.len()));
            let geometry = Geometry { window_tokens, ..self.settings.geometry };
            prefill::fill(&geometry, &mut sequences, candidates.prefills, has_decodes, requests);
        }
        // Another window, or a copy to RAM, will let go of enough sliding pages.
        if !requests.states.has_pages_for(sequences.iter().map(Scheduled::positions)) {
            sequences.clear();
        }
        if suspect.is_none() {
            self.proposals.ask(
                &self.settings,
                (&*self.decode.drafter, &self.decode.cost),
                &mut sequences,
                requests,
            );
        }
        sequences
    }

    /// Learns from a window that all stages have finished, and from the last stage's report.
    pub fn observe(
        &mut self,
        now_ns: u64,
        window: &InFlightWindow,
        finished: &Finished,
        gap_ns: Option<u64>,
    ) {
        if window.prefill_tokens() > 0 {
            self.give_decodes_a_turn(now_ns, window.busy_ns);
        } else {
            let gap_ns = gap_ns.filter(|_| !window.is_ahead);
            let rejected = window.sequences.iter().map(|scheduled| scheduled.rejected_drafts(finished)).sum();
            let tokens = WindowTokens { all: window.tokens(), rejected };
            self.decode.cost.observe(tokens, window.busy_ns, &finished.report.unwrap_or_default(), gap_ns);
        }
    }

    /// Prompts have held the stages for `busy_ns`.
    pub fn give_decodes_a_turn(&mut self, now_ns: u64, busy_ns: u64) {
        self.decodes_until_ns = now_ns + busy_ns / DECODE_TIME_DIVISOR;
    }

    pub fn is_decodes_turn(&self, now_ns: u64) -> bool {
        now_ns < self.decodes_until_ns
    }

    /// Tells the drafter of a request's new token, the last of `tokens`.
    pub fn observe_token(&mut self, request: RequestId, tokens: &[u32], prediction: Option<&Prediction>) {
        self.decode.drafter.observe_token(request, tokens, prediction);
    }

    pub fn forget(&mut self, request: RequestId) {
        self.decode.drafter.forget(request);
    }

    /// The decode steps that take part in the next window. `None` holds the whole window back.
    fn decodes(&mut self, candidates: &Candidates<'_>, requests: &mut Requests) -> Option<Vec<Decode>> {
        let Candidates { ready, awaiting, prefills } = candidates;
        let is_alone = requests.running.len() == 1;
        let mut decodes: Vec<_> =
            ready.iter().filter_map(|&id| self.decode.resume(id, requests, is_alone)).collect();
        if !self.settings.is_pipelined() {
            // A request that is left out would get only every other window.
            for newest in awaiting {
                decodes.push(self.decode.follow(newest, requests)?);
            }
            if !awaiting.is_empty() && self.decode.favours_waiting(awaiting, requests) {
                return None;
            }
        } else if ready.is_empty() && prefills.is_empty() {
            decodes.extend(awaiting.iter().filter_map(|newest| self.decode.guess(newest, requests)));
        } else {
            // The other half of the requests fills the other window, so no guess is needed.
            decodes.truncate(requests.running.len().div_ceil(2));
        }
        decodes.truncate(self.decode.most_tokens());
        Some(decodes)
    }
}
