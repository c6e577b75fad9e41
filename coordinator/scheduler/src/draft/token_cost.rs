//! What a further token adds to a decode window, learned by recursive least squares.
//!
//! The samples are *changes*: two windows in a row with different tokens, and the step in time as a share of their mean.
//! Slow drifts in load, hit rate or context length cancel in that share.

/// For the tokens that count, and for the rejected drafts.
type Pair = [f64; 2];

/// The cost of either kind of token until windows of several sizes have run.
const PRIOR: f64 = 0.3;
/// The mean of the two costs and their difference, as factors for a `Pair`.
const MEAN: Pair = [0.5, 0.5];
const DIFFERENCE: Pair = [-1.0, 1.0];
/// The standard deviations of those: at first, and once all changes are forgotten.
const FIRST_DEVIATIONS: [f64; 2] = [0.35, 0.25];
const MOST_DEVIATIONS: [f64; 2] = [0.7, 0.25];
/// The standard deviation of a change, since windows differ in their misses.
const NOISE: f64 = 0.2;
/// A change that is further from the expected is probably a stall, and soon counts for next to nothing.
const STALL_SURPRISE: f64 = 0.3;
/// In this many windows a change's weight falls to 1/e.
const MEMORY_WINDOWS: f64 = 256.0;
/// Only a change of size shows what a token costs. So for a few windows in each round the costs count as a standard
/// deviation lower, and for a few as higher. Another size is then tried only if the uncertainty allows that it is
/// the better one.
const ROUND_WINDOWS: u64 = 32;
const TRIAL_WINDOWS: u64 = 3;

fn dot(a: Pair, b: Pair) -> f64 {
    a[0] * b[0] + a[1] * b[1]
}

/// Costs are shares of a one-token window's time. A rejected draft has its own, since it is mostly a token off the
/// topic, whose experts no card has.
pub(super) struct TokenCost {
    costs: Pair,
    /// The inverse of the costs' covariance.
    information: [Pair; 2],
    /// The window before: its tokens after the first, and its nanoseconds.
    last: Option<(Pair, f64)>,
    windows: u64,
}

impl Default for TokenCost {
    fn default() -> Self {
        let mut new =
            Self { costs: [PRIOR; 2], information: [[0.0; 2]; 2], last: None, windows: TRIAL_WINDOWS };
        new.add_prior(FIRST_DEVIATIONS);
        new
    }
}

impl TokenCost {
    /// The expected cost of a token that counts with this probability, as the next window is to be planned.
    pub fn of(&self, probability: f64) -> f64 {
        let deviation = || dot(MEAN, self.covariance_times(MEAN)).sqrt();
        let shift = match self.windows % ROUND_WINDOWS {
            ..TRIAL_WINDOWS => -deviation(),
            window if window % (ROUND_WINDOWS / 2) < TRIAL_WINDOWS => deviation(),
            _ => 0.0,
        };
        // The shift grows with a large cost, so that drafts are tried again whatever was measured.
        let cost = dot(self.costs, [probability, 1.0 - probability]);
        (cost + shift * dot(self.costs, MEAN).max(1.0)).max(0.0)
    }

    /// A window with these tokens after its first.
    pub fn window(&self, further: Pair) -> f64 {
        1.0 + dot(self.costs, further)
    }

    pub fn observe(&mut self, further: Pair, ns: f64) {
        self.windows += 1;
        self.forget();
        let Some((earlier, earlier_ns)) = self.last.replace((further, ns)) else { return };
        let mean = [0, 1].map(|kind| (further[kind] + earlier[kind]) / 2.0);
        let step = [0, 1].map(|kind| further[kind] - earlier[kind]);
        let expected = dot(self.costs, step) / self.window(mean);
        let surprise = 2.0 * (ns - earlier_ns) / (ns + earlier_ns) - expected;
        let derivative = [0, 1].map(|kind| (step[kind] - expected * mean[kind]) / self.window(mean));
        self.learn(derivative, surprise, NOISE * (1.0 + (surprise / STALL_SURPRISE).powi(4)).sqrt());
    }

    fn forget(&mut self) {
        self.information.as_flattened_mut().iter_mut().for_each(|entry| *entry -= *entry / MEMORY_WINDOWS);
        self.add_prior(MOST_DEVIATIONS.map(|deviation| deviation * MEMORY_WINDOWS.sqrt()));
    }

    fn add_prior(&mut self, [of_mean, of_difference]: [f64; 2]) {
        self.add_information(MEAN, of_mean);
        self.add_information(DIFFERENCE, of_difference);
    }

    /// Takes a measurement of `dot(costs, direction)` that was higher than expected by `surprise`.
    fn learn(&mut self, direction: Pair, surprise: f64, deviation: f64) {
        self.add_information(direction, deviation);
        let gain = self.covariance_times(direction);
        self.costs =
            [0, 1].map(|kind| (self.costs[kind] + gain[kind] * surprise / deviation.powi(2)).max(0.0));
    }

    fn add_information(&mut self, direction: Pair, deviation: f64) {
        for (row, factor) in self.information.iter_mut().zip(direction) {
            *row = [0, 1].map(|column| row[column] + factor * direction[column] / deviation.powi(2));
        }
    }

    fn covariance_times(&self, vector: Pair) -> Pair {
        let [[a, b], [_, d]] = self.information;
        [[d, -b], [-b, a]].map(|row| dot(row, vector) / (a * d - b * b))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Windows with these numbers of right drafts at a tenth each, all `slowdown` times as slow as usual.
    fn run(cost: &mut TokenCost, drafts: Vec<u8>, slowdown: f64) {
        for drafts in drafts.into_iter().map(f64::from) {
            cost.observe([drafts, 0.0], slowdown * 1e6 * (1.0 + 0.1 * drafts));
        }
    }

    fn measured() -> TokenCost {
        let mut cost = TokenCost::default();
        run(&mut cost, [0, 0, 3, 1].repeat(50), 1.0);
        cost
    }

    #[test]
    fn the_cost_of_wrong_drafts_counts_though_they_are_a_minority() {
        let mut cost = TokenCost::default();
        let (none, right, wrong) = (([0.0, 0.0], 1e6), ([2.0, 0.0], 1.6e6), ([0.0, 2.0], 3e6));
        for (further, ns) in [none, wrong, none, right, none, right].into_iter().cycle().take(200) {
            cost.observe(further, ns);
        }
        let mean = dot(cost.costs, [2.0 / 3.0, 1.0 / 3.0]);
        assert!((0.4..0.6).contains(&mean), "{mean}");
    }

    #[test]
    fn a_slow_spell_keeps_the_cost_that_was_measured() {
        let mut cost = measured();
        run(&mut cost, [7, 7, 7, 4].repeat(25), 1.8);
        assert!(cost.costs[0] < 0.14, "{:?}", cost.costs);
    }

    #[test]
    fn steady_drafts_keep_the_cost_that_was_measured() {
        let mut cost = measured();
        run(&mut cost, vec![3; 5000], 1.0);
        assert!((cost.costs[0] - 0.1).abs() < 0.01, "{:?}", cost.costs);
    }
}
