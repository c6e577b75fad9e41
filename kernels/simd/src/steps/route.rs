//! The router's top-k choice of experts, and the weighted sum of their outputs.

use terrace_format::exp;
use terrace_program::steps::{Combine, ExpertGroups, Route, Scoring};

use crate::rows::{add_weighted, sigmoid};
use crate::shared::Shared;
use crate::{Kernels, Operands, Pick};

/// Keeps a sum of sigmoids that are all 0 from being divided by.
const SMALLEST_SUM: f32 = 1e-20;

/// A router's way to rank the experts.
#[derive(Clone, Copy)]
pub struct Ranking<'a> {
    scoring: Scoring,
    bias: &'a [f32],
}

impl<'a> Ranking<'a> {
    pub fn new(scoring: Scoring, operands: &Operands<'a>) -> Self {
        Self { scoring, bias: scoring.bias().map_or(&[], |bias| operands.vector(bias)) }
    }

    /// Fills `picks` with one token's best experts, the best first. Their weights mean nothing yet.
    #[inline(always)]
    pub fn choose(self, logits: &[f32], picks: &mut [Pick]) {
        let Scoring::Sigmoid { groups, .. } = self.scoring else { return pick_largest(logits, picks) };
        let mut ranks = logits.to_vec();
        for rank in &mut ranks {
            *rank = sigmoid(*rank);
        }
        ranks.iter_mut().zip(self.bias).for_each(|(rank, bias)| *rank += bias);
        if let Some(groups) = groups {
            keep_best_groups(&mut ranks, groups);
        }
        pick_largest(&ranks, picks);
    }
}

/// Puts the experts outside the best groups last.
fn keep_best_groups(ranks: &mut [f32], ExpertGroups { count, used }: ExpertGroups) {
    let best_two = |group: &[f32]| {
        let mut best = [Pick::default(); 2];
        pick_largest(group, &mut best);
        best[0].weight + best[1].weight
    };
    let (size, mut kept) = (ranks.len() / count, vec![Pick::default(); used]);
    pick_largest(&Vec::from_iter(ranks.chunks(size).map(best_two)), &mut kept);
    for (group, ranks) in (0..).zip(ranks.chunks_mut(size)) {
        if !kept.iter().any(|pick| pick.expert == group) {
            ranks.fill(f32::NEG_INFINITY);
        }
    }
}

impl Kernels {
    pub fn route(&mut self, &Route { logits, experts, used, rule, out }: &Route, operands: &Operands<'_>) {
        assert!((1..=experts).contains(&used), "cannot pick {used} of {experts} experts");
        let (logits, picks) = (operands.floats(logits), Shared::new(operands.picks_mut(out, used)));
        let (ranking, is_softmax) = (Ranking::new(rule.scoring, operands), rule.scoring == Scoring::Softmax);
        let expert_scales = rule.expert_scales.map(|scales| operands.vector(scales));
        self.for_each_row(
            logits.len() / experts,
            experts * used,
            #[inline(always)]
            |token| {
                // SAFETY: each token has its own picks.
                let picks = unsafe { picks.part_mut(token * used, used) };
                let logits = &logits[token * experts..][..experts];
                ranking.choose(logits, picks);
                let (largest, mut sum) = (logits[picks[0].expert as usize], 0.0);
                for pick in picks.iter_mut() {
                    let logit = logits[pick.expert as usize];
                    pick.weight = if is_softmax { exp(logit - largest) } else { sigmoid(logit) };
                    sum += pick.weight;
                }
                let divisor = match (rule.renormalizes, is_softmax) {
                    (true, _) => sum + SMALLEST_SUM,
                    (false, true) => logits.iter().map(|logit| exp(logit - largest)).sum(),
                    (false, false) => 1.0,
                };
                for pick in picks {
                    let own_scale = expert_scales.map_or(1.0, |scales| scales[pick.expert as usize]);
                    pick.weight = pick.weight / divisor * rule.scale * own_scale;
                }
            },
        );
    }

    /// Sums each token's expert outputs by the router's weights, and adds any shared expert. A pick's output is in
    /// `helper_rows[pick.owner]`, or in the stage's own rows if `owner` is past the end of that list.
    pub fn combine(&mut self, step: &Combine, operands: &Operands<'_>, helper_rows: &[&[f32]]) {
        let (used, hidden) = (step.used, operands.width(step.out));
        let (picks, own_rows) = (operands.picks(step.picks, used), operands.floats(step.rows));
        let shared = step
            .shared
            .map(|shared| (shared.gate.map(|gate| operands.floats(gate)), operands.floats(shared.row)));
        let sums = Shared::new(operands.floats_mut(step.out));
        self.for_each_row(
            picks.len() / used,
            hidden * used,
            #[inline(always)]
            |token| {
                // SAFETY: each token has its own row.
                let sums = unsafe { sums.part_mut(token * hidden, hidden) };
                sums.fill(0.0);
                for pick in &picks[token * used..][..used] {
                    let rows = helper_rows.get(pick.owner as usize).unwrap_or(&own_rows);
                    add_weighted(sums, pick.weight, &rows[pick.row as usize * hidden..]);
                }
                if let Some((gates, rows)) = shared {
                    add_weighted(
                        sums,
                        gates.map_or(1.0, |gates| sigmoid(gates[token])),
                        &rows[token * hidden..],
                    );
                }
            },
        );
    }
}

/// Top-k: fills `picks` in descending order of logit, ties going to the lower index. A pick's weight is its logit.
fn pick_largest(logits: &[f32], picks: &mut [Pick]) {
    for (expert, &logit) in logits.iter().enumerate() {
        let mut place = expert.min(picks.len());
        while place > 0 && logit > picks[place - 1].weight {
            if place < picks.len() {
                picks[place] = picks[place - 1];
            }
            place -= 1;
        }
        if let Some(pick) = picks.get_mut(place) {
            *pick = Pick { expert: expert as u32, weight: logit, ..Pick::default() };
        }
    }
}
