//! Multi-token prediction: the draft layer guesses one token, and lookup confirms, beats or extends it.

use std::collections::HashMap;

use super::rate::Rates;
use super::{Draft, Drafter, Lookup};
use crate::{Prediction, RequestId};

/// Guesses are told apart by the probability that the draft layer gives them, in this many equal steps.
const LEVELS: usize = 5;
/// From here on, lookup is sure of its token.
const SURE: f32 = 0.7;
/// The class of all guesses, beside those of `Contest`.
const ANY: usize = 0;
/// How often a guess is there and right, before anything is learned.
const ANY_PRIOR: f32 = 0.6;
/// Neither side's word is taken as certain.
const MOST_PRIOR: f32 = 0.98;

#[derive(Default)]
pub(crate) struct Mtp {
    lookup: Lookup,
    /// For the token after each request's last, if the layer was asked. `None` if its guess is of no use.
    contests: HashMap<RequestId, Option<Contest>>,
    rates: Rates,
}

/// What the two say of one token.
#[derive(Clone, Copy)]
struct Contest {
    layer: Draft,
    lookup: Option<Draft>,
}

impl Contest {
    /// Each token that is proposed, with its class, and its probability if the two were independent.
    fn entries(self) -> impl Iterator<Item = (usize, Draft)> {
        let level = ((self.layer.probability * LEVELS as f32) as usize).min(LEVELS - 1);
        let entry = |kind: usize, token, probability| {
            Some((ANY + 1 + kind * LEVELS + level, Draft { token, probability }))
        };
        let (token, own) = (self.layer.token, self.layer.probability.clamp(0.0, MOST_PRIOR));
        let Some(lookup) = self.lookup else { return [entry(0, token, own), None].into_iter().flatten() };
        let (sure, other) = (usize::from(lookup.probability >= SURE), lookup.probability.min(MOST_PRIOR));
        let entries = if lookup.token == token {
            [entry(1 + sure, token, 1.0 - (1.0 - own) * (1.0 - other)), None]
        } else {
            let against = |a: f32, b: f32| a * (1.0 - b) / (1.0 - a * b);
            [entry(3 + sure, token, against(own, other)), entry(5 + sure, lookup.token, against(other, own))]
        };
        entries.into_iter().flatten()
    }
}

impl Drafter for Mtp {
    fn draft(&mut self, request: RequestId, tokens: &[u32], limit: usize) -> Vec<Draft> {
        let mut drafts = self.lookup.draft(request, tokens, limit);
        let calibrated = |(class, draft): (usize, Draft)| Draft {
            probability: self.rates.estimate(request, class, draft.probability),
            ..draft
        };
        let entries = self.contests.get(&request).into_iter().flatten().flat_map(|contest| contest.entries());
        let best = entries.map(calibrated).max_by(|a, b| a.probability.total_cmp(&b.probability));
        let Some(best) = best.filter(|_| limit > 0) else { return drafts };
        match drafts.first_mut() {
            Some(first) if first.token == best.token => *first = best,
            _ => {
                drafts =
                    [vec![best], self.lookup.draft_after(request, tokens, best.token, limit - 1)].concat()
            }
        }
        drafts
    }

    /// Every token tests the guess at it, whether or not that was verified.
    fn hear(&mut self, request: RequestId, tokens: &[u32], prediction: Option<Prediction>) {
        let (last, contest) = (tokens[tokens.len() - 1], self.contests.remove(&request));
        for (class, draft) in contest.into_iter().flatten().flat_map(Contest::entries) {
            self.rates.observe(request, class, draft.token == last);
        }
        if let Some(contest) = contest {
            self.rates.observe(request, ANY, contest.is_some_and(|contest| contest.layer.token == last));
        }
        if let Some(Prediction { token, guess, probability, .. }) = prediction {
            // A guess at what follows the stage's token says nothing if the coordinator drew another.
            let contest = (token == last).then(|| Contest {
                layer: Draft { token: guess, probability },
                lookup: self.lookup.draft(request, tokens, 1).pop(),
            });
            self.contests.insert(request, contest);
        }
    }

    fn guess_rate(&self, request: RequestId) -> f32 {
        self.rates.estimate(request, ANY, ANY_PRIOR)
    }

    /// A copy goes on as it does now, but one guess says little about the next: that is as good as they are on average.
    fn look_ahead(&self, request: RequestId, drafts: &mut Vec<Draft>) {
        let probability = self.guess_rate(request);
        match &mut drafts[..] {
            [first, _, ..] => first.probability = first.probability.max(probability),
            _ => *drafts = vec![Draft { token: 0, probability }],
        }
    }

    fn forget(&mut self, request: RequestId) {
        self.lookup.forget(request);
        self.contests.remove(&request);
        self.rates.forget(request);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ID: RequestId = RequestId(1);

    /// The drafts once `tokens` has got its last, from a row from which the stage chose `token`.
    fn drafts(mtp: &mut Mtp, tokens: &[u32], token: u32, (guess, probability): (u32, f32)) -> Vec<Draft> {
        mtp.hear(ID, tokens, Some(Prediction { position: tokens.len() - 2, token, guess, probability }));
        mtp.draft(ID, tokens, 3)
    }

    fn drafted(tokens: &[u32], token: u32, guess: (u32, f32)) -> Vec<u32> {
        drafts(&mut Mtp::default(), tokens, token, guess).iter().map(|draft| draft.token).collect()
    }

    #[test]
    fn a_guess_counts_only_after_its_own_token() {
        assert_eq!(drafted(&[1, 2, 3], 3, (7, 0.9)), [7]);
        assert!(drafted(&[1, 2, 3], 4, (7, 0.9)).is_empty());
    }

    #[test]
    fn lookup_extends_a_guess_or_beats_it() {
        assert_eq!(drafted(&[3, 7, 8, 9, 1, 3], 3, (7, 0.9)), [7, 8, 9]);
        assert_eq!(drafted(&[1, 3, 3], 3, (3, 0.9)), [3, 3, 3]);
        assert_eq!(drafted(&[1, 2, 3, 4, 1, 2], 2, (50, 0.8)), [50]);
        let copy: Vec<u32> = (0..30).chain(0..25).collect();
        assert_eq!(drafted(&copy, 24, (50, 0.8)), [25, 26, 27]);
    }

    #[test]
    fn a_claimed_probability_gives_way_to_the_measured_one() {
        for (claimed, right_in_ten) in [(0.95, 2), (0.05, 7)] {
            let mtp = &mut Mtp::default();
            let tokens: Vec<u32> = (0..300).collect();
            let probabilities = (2..300).map(|end: u32| {
                let guess = if end % 10 < right_in_ten { end } else { 1000 };
                drafts(mtp, &tokens[..end as usize], end - 1, (guess, claimed))[0].probability
            });
            let learned = probabilities.last().unwrap();
            let mut ahead = Vec::new();
            mtp.look_ahead(ID, &mut ahead);
            for found in [learned, ahead[0].probability] {
                assert!((found - right_in_ten as f32 / 10.0).abs() < 0.06, "{found}");
            }
        }
    }
}
