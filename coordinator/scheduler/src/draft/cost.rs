//! What a decode window costs, as a line through recent windows, and which drafts are worth their price.

use std::collections::VecDeque;

use terrace_protocol::Report;

use super::drafter::{Draft, survival};

/// What a further token costs, as a share of a one-token window, until windows of several sizes have run.
const PRIOR_SLOPE: f64 = 0.3;
/// A prior counts as this many samples. One slow window spoils two: those with the windows before and after it.
const PRIOR_SAMPLES: usize = 3;
const RECENT_SAMPLES: usize = 32;
/// This many windows of one size and without drafts count as a sample of the prior. So drafts that were too dear are
/// tried again.
const STALE_WINDOWS: u32 = 176;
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

/// Two windows in a row, of different sizes. A drift in load, hit rate or context length does not reach their difference.
#[derive(Clone, Copy)]
struct Change {
    /// The windows' tokens after the first: their mean, and the step from one to the other.
    further: f64,
    step: f64,
    /// The step in time, as a share of the mean.
    growth: f64,
}

impl Change {
    const PRIOR: Self = Self { further: 0.5, step: 1.0, growth: PRIOR_SLOPE / (1.0 + PRIOR_SLOPE / 2.0) };

    /// How much more the larger window cost than it would with this slope, weighted by the step.
    fn excess(self, slope: f64) -> f64 {
        (self.growth - slope * self.step / (1.0 + slope * self.further)) * self.step
    }
}

/// What a further token costs on average. A median would not do: a wrong draft wants experts that no card has, so a
/// minority of the windows has much of the cost.
struct Slope {
    changes: VecDeque<Change>,
    value: f64,
}

impl Slope {
    fn new() -> Self {
        Self { changes: [Change::PRIOR; PRIOR_SAMPLES].into(), value: PRIOR_SLOPE }
    }

    /// Fits the recent changes, but for the two least expected, which one stall would account for.
    fn add(&mut self, change: Change) {
        if self.changes.len() == RECENT_SAMPLES {
            self.changes.pop_front();
        }
        self.changes.push_back(change);
        let mut changes = Vec::from(self.changes.clone());
        let median = Self::solve(|slope| changes.iter().map(|change| change.excess(slope).signum()).sum());
        let surprise = |change: &Change| (change.excess(median) / change.step).abs();
        changes.sort_by(|a, b| surprise(b).total_cmp(&surprise(a)));
        self.value = Self::solve(|slope| changes[2..].iter().map(|change| change.excess(slope)).sum());
    }

    /// The slope at which a falling function is zero. It is at most 1: two tokens never cost more together than apart.
    fn solve(excess: impl Fn(f64) -> f64) -> f64 {
        let halve = |slope: f64, round: i32| slope + excess(slope).signum() * 0.5f64.powi(round);
        (2..12).fold(0.5, halve)
    }
}

/// Costs are shares of a one-token window's time.
pub(crate) struct Cost {
    skipped_windows: u32,
    /// The window before: its tokens after the first, and its nanoseconds.
    last: Option<(f64, f64)>,
    same_size_windows: u32,
    slope: Slope,
    /// The stage's idle time before a window that was not queued ahead.
    gap: Median,
    /// The draft layer's pass that stores keys and values, and one that proposes a token.
    storing: Median,
    proposing: Median,
}

impl Default for Cost {
    fn default() -> Self {
        let (slope, [gap, storing, proposing]) = (Slope::new(), [0.0; 3].map(Median::new));
        Self { skipped_windows: 0, last: None, same_size_windows: 0, slope, gap, storing, proposing }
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
    pub fn observe(
        &mut self,
        tokens: usize,
        drafts: usize,
        busy_ns: u64,
        report: &Report,
        gap_ns: Option<u64>,
    ) {
        let (further, ns) = ((tokens - 1) as f64, busy_ns.saturating_sub(report.draft_ns) as f64);
        if self.skipped_windows < WARM_UP_WINDOWS || ns == 0.0 {
            self.skipped_windows = WARM_UP_WINDOWS.min(self.skipped_windows + 1);
            return;
        }
        self.same_size_windows += 1;
        if let Some(last) = self.last.replace((further, ns)).filter(|last| last.0 != further) {
            let growth = 2.0 * (ns - last.1) / (ns + last.1);
            self.slope.add(Change { further: (further + last.0) / 2.0, step: further - last.0, growth });
            self.same_size_windows = 0;
        } else if drafts == 0 && self.same_size_windows.is_multiple_of(STALE_WINDOWS) {
            self.slope.add(Change::PRIOR);
        }
        let one_token_ns = ns / (1.0 + self.slope() * further);
        let measured = [
            (&mut self.gap, gap_ns),
            (&mut self.storing, Some(report.draft_ns.saturating_sub(report.proposing_ns))),
            (&mut self.proposing, report.proposing_ns.checked_div(report.proposing_passes.into())),
        ];
        for (share, ns) in measured {
            ns.into_iter().for_each(|ns| share.add(ns as f64 / one_token_ns));
        }
    }

    fn slope(&self) -> f64 {
        self.slope.value
    }

    /// One of the draft layer's passes that propose a token.
    pub fn proposing(&self) -> f64 {
        self.proposing.value
    }

    /// Whether the last of these drafts gains more as a guess that starts the next window early than in this window. A
    /// right guess saves half a window's time.
    pub fn favours_guess(&self, drafts: &[Draft]) -> bool {
        let (slope, last) = (self.slope(), survival(drafts).last().unwrap_or(0.0));
        let (tokens, time) = (1.0 + survival(drafts).sum::<f64>(), 1.0 + slope * drafts.len() as f64);
        (tokens - last) / ((time - slope) * (1.0 - last / 2.0)) > tokens / time
    }

    /// If each request can expect proposals like these, in every window.
    pub fn worth(&self, proposals: &[Vec<Draft>]) -> Worth {
        let (requests, slope) = (proposals.len() as f64, self.slope());
        let (mut tokens, mut time) = (requests, 1.0 + slope * (requests - 1.0) + self.storing.value);
        let (mut speed, mut depth) = (tokens / time, 0);
        for index in 0..proposals.iter().map(Vec::len).fold(0, usize::max) {
            let chances: Vec<_> = proposals.iter().filter_map(|drafts| survival(drafts).nth(index)).collect();
            tokens += chances.iter().sum::<f64>();
            time += self.proposing() + slope * chances.len() as f64;
            if tokens / time > speed {
                (speed, depth) = (tokens / time, index + 1);
            }
        }
        Worth {
            depth,
            verifying: (speed * slope) as f32,
            proposing: (speed * (slope + self.proposing() / requests)) as f32,
        }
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
        let slope = self.slope();
        let mut tokens = drafts.len() as f64;
        let mut time = 1.0 + slope * (tokens - 1.0) + gap;
        let mut best = (tokens / time, 0);
        let ranked = rank(drafts, room);
        for (taken, &(_, probability)) in (1..).zip(&ranked) {
            (tokens, time) = (tokens + probability, time + slope);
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

#[cfg(test)]
mod tests {
    use super::*;

    /// A window of a millisecond and this slope, which is `slowdown` times as slow as usual.
    fn run(cost: &mut Cost, slope: f64, tokens: usize, slowdown: f64, gap_ns: Option<u64>) {
        let ns = slowdown * 1e6 * (1.0 + slope * (tokens - 1) as f64);
        cost.observe(tokens, tokens - 1, ns as u64, &Report::default(), gap_ns);
    }

    fn measured(slope: f64, gap_ns: u64) -> Cost {
        let mut cost = Cost::default();
        for tokens in [1, 1, 4, 2].into_iter().cycle().take(200) {
            run(&mut cost, slope, tokens, 1.0, Some(gap_ns));
        }
        cost
    }

    /// The sizes of a request's windows, as the cost chooses them, for drafts that are right seven times in ten.
    fn sizes(cost: &mut Cost, slope: f64, slowdowns: impl Iterator<Item = f64>) -> Vec<usize> {
        let window = |(index, slowdown): (usize, f64)| {
            // Every other window has nothing to draft.
            let tokens = 1 + cost.choose(&[drafts(0.7)], 7 * (index % 2))[0];
            run(cost, slope, tokens, slowdown, None);
            tokens
        };
        slowdowns.enumerate().map(window).skip(1).step_by(2).collect()
    }

    fn drafts(probability: f32) -> Vec<Draft> {
        vec![Draft { token: 0, probability }; 7]
    }

    #[test]
    fn dearer_tokens_make_shorter_drafts() {
        let sizes = [0.02, 0.3, 0.8].map(|slope| measured(slope, 0).choose(&[drafts(0.7)], 7)[0]);
        assert_eq!(sizes, [7, 2, 0]);
    }

    #[test]
    fn room_goes_to_the_likelier_request() {
        assert_eq!(measured(0.05, 0).choose(&[drafts(0.6), drafts(0.99)], 8), [1, 7]);
    }

    #[test]
    fn a_small_gain_does_not_pay_for_round_trips() {
        let waits = |gap_ns| measured(0.3, gap_ns).favours_waiting(&[Vec::new()], &[drafts(0.4)], 7);
        assert_eq!([0, 200_000].map(waits), [true, false]);
    }

    #[test]
    fn dearer_draft_passes_make_fewer_proposals() {
        let depth = |proposing_ns| {
            let (mut cost, report) = (measured(0.1, 0), Report::default());
            let report = Report { draft_ns: proposing_ns, proposing_ns, proposing_passes: 1, ..report };
            (0..50).for_each(|_| cost.observe(1, 0, 1_000_000 + proposing_ns, &report, None));
            cost.worth(&[drafts(0.7)]).depth
        };
        assert_eq!([0, 200_000, 700_000].map(depth), [4, 2, 0]);
    }

    #[test]
    fn the_cost_of_wrong_drafts_counts_though_they_are_a_minority() {
        let mut cost = Cost::default();
        for (index, tokens) in [1, 3].into_iter().cycle().take(200).enumerate() {
            run(&mut cost, if index % 6 == 1 { 1.0 } else { 0.3 }, tokens, 1.0, None);
        }
        assert!((0.4..0.6).contains(&cost.slope()), "{}", cost.slope());
    }

    #[test]
    fn a_slow_spell_is_not_blamed_on_its_larger_windows() {
        let mut cost = measured(0.1, 0);
        for tokens in [8, 8, 8, 5].into_iter().cycle().take(100) {
            run(&mut cost, 0.1, tokens, 1.8, None);
        }
        assert!(cost.slope() < 0.14, "{}", cost.slope());
    }

    #[test]
    fn one_slow_window_never_stops_drafts() {
        for (slow, slowdown) in (0..40).flat_map(|slow| [(slow, 2.0), (slow, 5000.0)]) {
            let slowdowns = (0..80).map(|index| if index == slow { slowdown } else { 1.0 });
            let sizes = sizes(&mut Cost::default(), 0.1, slowdowns);
            assert!(sizes.iter().all(|&tokens| tokens > 2) && sizes.last() == Some(&5), "{slow}: {sizes:?}");
        }
    }

    #[test]
    fn dear_drafts_are_given_up_at_once_and_tried_seldom_until_they_are_cheap() {
        let cost = &mut Cost::default();
        let dear = sizes(cost, 1.0, std::iter::repeat_n(1.0, 4000));
        let tried = |sizes: &[usize]| sizes.iter().filter(|&&tokens| tokens > 1).count();
        assert!(tried(&dear[..50]) <= 4 && (10..=20).contains(&tried(&dear[50..])), "{}", tried(&dear));
        let cheap = sizes(cost, 0.1, std::iter::repeat_n(1.0, 800));
        assert_eq!(tried(&cheap[200..]), 200);
    }

    #[test]
    fn steady_drafts_keep_the_cost_that_was_measured() {
        let mut cost = measured(0.1, 0);
        (0..5000).for_each(|_| run(&mut cost, 0.1, 4, 1.0, None));
        assert!((cost.slope() - 0.1).abs() < 0.01, "{}", cost.slope());
    }
}
