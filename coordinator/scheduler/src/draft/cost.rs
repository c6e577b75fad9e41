//! What a decode window costs, and which drafts are worth their price.

use std::collections::VecDeque;

use terrace_protocol::Report;

use super::drafter::{Draft, survival};
use super::token_cost::TokenCost;

/// A prior counts as this many samples.
const PRIOR_SAMPLES: usize = 3;
const RECENT_SAMPLES: usize = 32;
/// The first windows are slow for reasons that do not last.
const WARM_UP_WINDOWS: u32 = 4;

/// The median of the recent samples, which a stall does not move.
struct Median {
    samples: VecDeque<f64>,
    value: f64,
}

impl Median {
    fn new(prior: f64) -> Self {
        Self { samples: [prior; PRIOR_SAMPLES].into(), value: prior }
    }

    /// A sample counts as at most a whole one-token window.
    fn add(&mut self, sample: f64) {
        if self.samples.len() == RECENT_SAMPLES {
            self.samples.pop_front();
        }
        self.samples.push_back(sample.clamp(0.0, 1.0));
        let mut sorted = Vec::from(self.samples.clone());
        self.value = *sorted.select_nth_unstable_by(self.samples.len() / 2, f64::total_cmp).1;
    }
}

#[derive(Clone, Copy)]
pub(crate) struct WindowTokens {
    pub all: usize,
    /// The drafts from each request's first wrong one on.
    pub rejected: usize,
}

/// Costs are shares of a one-token window's time.
pub(crate) struct Cost {
    skipped_windows: u32,
    tokens: TokenCost,
    /// The stage's idle time before a window that was not queued ahead.
    gap: Median,
    /// The draft layer's pass that stores keys and values, and one that proposes a token.
    storing: Median,
    proposing: Median,
}

impl Default for Cost {
    fn default() -> Self {
        let [gap, storing, proposing] = [0.0; 3].map(Median::new);
        Self { skipped_windows: 0, tokens: TokenCost::default(), gap, storing, proposing }
    }
}

/// What the draft layer's proposals are worth.
pub(crate) struct Worth {
    /// How many average proposals give the most tokens for the time.
    pub depth: usize,
    /// The chance to be accepted above which a proposal pays for its token in a window, and for its pass too.
    pub verifying: f32,
    pub proposing: f32,
}

impl Cost {
    /// Learns from a decode window that took the stages `busy_ns`, and from the last stage's report on it.
    pub fn observe(&mut self, tokens: WindowTokens, busy_ns: u64, report: &Report, gap_ns: Option<u64>) {
        let ns = busy_ns.saturating_sub(report.draft_ns) as f64;
        if self.skipped_windows < WARM_UP_WINDOWS || ns == 0.0 {
            self.skipped_windows = WARM_UP_WINDOWS.min(self.skipped_windows + 1);
            return;
        }
        let further = [(tokens.all - tokens.rejected - 1) as f64, tokens.rejected as f64];
        self.tokens.observe(further, ns);
        let one_token_ns = ns / self.tokens.window(further);
        let measured = [
            (&mut self.gap, gap_ns),
            (&mut self.storing, Some(report.draft_ns.saturating_sub(report.proposing_ns))),
            (&mut self.proposing, report.proposing_ns.checked_div(report.proposing_passes.into())),
        ];
        for (share, ns) in measured {
            ns.into_iter().for_each(|ns| share.add(ns as f64 / one_token_ns));
        }
    }

    /// A window of this many requests, with no drafts.
    fn without_drafts(&self, requests: usize) -> f64 {
        self.tokens.window([requests as f64 - 1.0, 0.0])
    }

    /// One of the draft layer's passes that propose a token.
    pub fn proposing(&self) -> f64 {
        self.proposing.value
    }

    /// Whether the last of these drafts gains more as a guess that starts the next window early than in this window. A
    /// right guess saves half a window's time.
    pub fn favours_guess(&self, drafts: &[Draft]) -> bool {
        let last = survival(drafts).last().unwrap_or(0.0);
        let tokens = 1.0 + survival(drafts).sum::<f64>();
        let time = 1.0 + survival(drafts).map(|chance| self.tokens.of(chance)).sum::<f64>();
        (tokens - last) / ((time - self.tokens.of(last)) * (1.0 - last / 2.0)) > tokens / time
    }

    /// If each request can expect proposals like these, in every window.
    pub fn worth(&self, proposals: &[Vec<Draft>]) -> Worth {
        let requests = proposals.len() as f64;
        let (mut tokens, mut time) = (requests, self.without_drafts(proposals.len()) + self.storing.value);
        let (mut speed, mut depth) = (tokens / time, 0);
        for index in 0..proposals.iter().map(Vec::len).fold(0, usize::max) {
            time += self.proposing();
            for chance in proposals.iter().filter_map(|drafts| survival(drafts).nth(index)) {
                (tokens, time) = (tokens + chance, time + self.tokens.of(chance));
            }
            if tokens / time > speed {
                (speed, depth) = (tokens / time, index + 1);
            }
        }
        // The chance at which a draft yields as many tokens as its time would otherwise.
        let (right, wrong) = (self.tokens.of(1.0), self.tokens.of(0.0));
        let break_even =
            |pass: f64| (speed * (wrong + pass) / (1.0 - speed * (right - wrong)).max(f64::EPSILON)) as f32;
        Worth { depth, verifying: break_even(0.0), proposing: break_even(self.proposing() / requests) }
    }

    /// Whether waiting for a verdict, and then verifying the `later` drafts, is faster than queueing a window with the
    /// `sooner` ones. Each comes with the room that there would be for them.
    pub fn favours_waiting(&self, sooner: &[Vec<Draft>], later: &[Vec<Draft>], room: usize) -> bool {
        self.best(later, room, self.gap.value).0 > self.best(sooner, room, 0.0).0
    }

    /// How many of each request's drafts give the most tokens for the time, at most `room` in all.
    pub fn choose(&self, drafts: &[Vec<Draft>], room: usize) -> Vec<usize> {
        self.best(drafts, room, 0.0).1
    }

    /// The same for a window that follows a gap, with the tokens that it gives in the time of a one-token window.
    fn best(&self, drafts: &[Vec<Draft>], room: usize, gap: f64) -> (f64, Vec<usize>) {
        let (mut tokens, mut time) = (drafts.len() as f64, self.without_drafts(drafts.len()) + gap);
        let mut best = (tokens / time, 0);
        let ranked = rank(drafts, room);
        for (taken, &(_, probability)) in (1..).zip(&ranked) {
            (tokens, time) = (tokens + probability, time + self.tokens.of(probability));
            if tokens / time > best.0 {
                best = (tokens / time, taken);
            }
        }
        (best.0, count(drafts.len(), &ranked[..best.1]))
    }

    /// As many drafts as there is `room` for, the likeliest first, whatever they cost.
    pub fn choose_all(drafts: &[Vec<Draft>], room: usize) -> Vec<usize> {
        count(drafts.len(), &rank(drafts, room))
    }
}

/// The drafts likeliest to survive with all before them, as (request, probability).
fn rank(drafts: &[Vec<Draft>], room: usize) -> Vec<(usize, f64)> {
    let mut ranked = Vec::new();
    for (request, drafts) in drafts.iter().enumerate() {
        ranked.extend(survival(drafts).map(|survives| (request, survives)));
    }
    ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
    ranked.truncate(room);
    ranked
}

fn count(requests: usize, taken: &[(usize, f64)]) -> Vec<usize> {
    (0..requests).map(|request| taken.iter().filter(|&&(owner, _)| owner == request).count()).collect()
}
