//! What a stage asks of its helper. Both devices are held to the same orders and forecasts.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::ops::Range;

use terrace_board::FORECAST_EXPERTS;
use terrace_device::{Prefetching, StageWork};
use terrace_ids::Helper;
use terrace_program::steps::{Experts, InputSource};
use terrace_program::{PassKind, Step};
use terrace_scalar::cases::{self, Case};
use terrace_scalar::{Reference, assert_close};

use crate::harness::{COSTS, CPU_PAIRS, Harness, is_in_a_slot};
use crate::targets::Target;

fn routed_steps(case: &Case) -> Vec<Experts> {
    case.steps()
        .iter()
        .filter_map(|step| if let Step::Experts(step) = *step { Some(step) } else { None })
        .collect()
}

/// The expert of each of these tokens' pairs.
fn picks_of(reference: &Reference<'_>, step: &Experts, tokens: Range<usize>) -> Vec<u32> {
    let rows = tokens.map(|token| reference.row(step.picks, token));
    Vec::from_iter(rows.flat_map(|row| row.iter().step_by(2)).map(|&expert| expert as u32))
}

/// In ascending order.
fn misses_among(picks: &[u32]) -> Vec<u32> {
    let misses = picks.iter().copied().filter(|&expert| !is_in_a_slot(expert as usize));
    Vec::from_iter(BTreeSet::from_iter(misses))
}

fn tokens_of(picks: &[u32], expert: u32) -> usize {
    picks.iter().filter(|&&pick| pick == expert).count()
}

fn the_busiest_misses_are_pulled_and_the_next_banks_are_announced(target: Target) {
    cases::two_banks().iter().for_each(|case| check_pulls_and_forecasts(case, target));
}

fn check_pulls_and_forecasts(case: &Case, target: Target) {
    let (steps, mut reference) =
        (routed_steps(case), Reference::new(&case.weights, &case.prompts[0], case.kv));
    let (expected, mut harness) = (reference.run(case.steps()), Harness::new(case, target));
    let mut kinds_seen = BTreeSet::new();
    for tokens in [0..1, 1..3, 3..6, 6..10, 10..11] {
        let picks = |step: &Experts| picks_of(&reference, step, tokens.clone());
        let misses = |step| misses_among(&picks(step));
        let hit_experts = |step| BTreeSet::from_iter(picks(step)).len() - misses(step).len();
        // The cpu-worker's experts, such that it and the stage finish soonest.
        let on_cpu = |step| {
            let (mut misses, picks) = (misses(step), picks(step));
            misses.sort_by_key(|&expert| Reverse((tokens_of(&picks, expert), expert)));
            let cost = |&expert: &u32| COSTS.cpu + tokens_of(&picks, expert) as f32 * COSTS.cpu_token;
            let time = |&pulls: &usize| {
                let on_stage =
                    ((hit_experts(step) + pulls) as f32 * COSTS.hit).max(pulls as f32 * COSTS.link);
                on_stage.max(misses[pulls..].iter().map(cost).sum())
            };
            let pulls = (0..=misses.len()).min_by(|a, b| time(a).total_cmp(&time(b))).unwrap();
            misses_among(&misses[pulls..])
        };
        let pulls = |step| misses(step).len() - on_cpu(step).len();
        harness.next_window();
        let results = harness.run_tokens(PassKind::Forecasting, tokens.clone());
        assert_close(&results.rows.concat(), &expected[tokens.clone()].concat(), case.tolerance, "the rows");

        let orders = steps.iter().map(|step| (step.bank.index, on_cpu(step)));
        assert_eq!(std::mem::take(&mut *harness.orders.lock().unwrap()), Vec::from_iter(orders));
        let (counters, all_picks) = (results.counters, Vec::from_iter(steps.iter().flat_map(picks)));
        let hits = all_picks.iter().filter(|&&expert| is_in_a_slot(expert as usize)).count();
        assert_eq!(
            [counters.hits, counters.misses],
            [hits, all_picks.len() - hits].map(|count| count as u32)
        );
        assert_eq!(counters.pulled_experts as usize, steps.iter().map(pulls).sum());
        let timed: usize = steps.iter().filter(|step| pulls(step) == 0).map(hit_experts).sum();
        assert_eq!((counters.timed_hits as usize, counters.timed_hits_ns > 0), (timed, timed > 0));
        kinds_seen.extend(steps.iter().map(|step| pulls(step) > 0));
        for step in &steps {
            let uses = (0..step.bank.experts as u32).map(|expert| tokens_of(&picks(step), expert) as u32);
            assert_eq!(results.uses[step.bank.expert_numbers()], Vec::from_iter(uses));
        }

        let (next, forecast) =
            (steps[1].bank, harness.setup.board.mailbox(0, harness.window, Helper::Cpu).forecast());
        let offsets = misses(&steps[1])
            .into_iter()
            .map(|expert| (next.experts as u64 + u64::from(expert)) * next.layout.bytes as u64);
        assert_eq!(
            (forecast.bank(), Vec::from_iter(forecast.offsets())),
            (next.index, Vec::from_iter(offsets.take(FORECAST_EXPERTS)))
        );
    }
    assert_eq!(kinds_seen.len(), 2, "there must be exchanges with pulls and without");
}

/// A card's copies race with its kernels. With patience it waits for them. With next to none it reads late ones in the
/// store, and with none at all they are misses.
fn a_forecasts_highest_misses_are_prefetched_and_never_reach_the_cpu(target: Target) {
    let [case, _] = cases::two_banks();
    let (steps, mut reference) =
        (routed_steps(&case), Reference::new(&case.weights, &case.prompts[0], case.kv));
    let (expected, mut harness) = (reference.run(case.steps()), Harness::new(&case, target));
    for patience_ns in [1_000_000_000, 1, 0] {
        harness.prefetching = Prefetching { most: 2, mixer: 100.0, patience_ns, ..Prefetching::default() };
        let mut both_used = 0;
        for (number, first) in (0..case.tokens() - 2).cycle().take(100).enumerate() {
            let tokens = first..first + 1 + number % 3;
            harness.next_window();
            let results = harness.run_tokens(PassKind::Forecasting, tokens.clone());
            assert_close(
                &results.rows.concat(),
                &expected[tokens.clone()].concat(),
                case.tolerance,
                "the rows",
            );
            let (misses, used) = (
                misses_among(&picks_of(&reference, &steps[1], tokens)),
                results.counters.prefetched_experts as usize,
            );
            let due = misses.len().min(2);
            assert!(used == due || used < due && patience_ns <= 1, "{used} of {due} after {patience_ns} ns");
            let orders = std::mem::take(&mut *harness.orders.lock().unwrap());
            if used == 2 {
                let mut on_cpu =
                    orders.iter().filter(|(bank, _)| *bank == 1).flat_map(|(_, experts)| experts);
                assert!(on_cpu.all(|expert| !misses[misses.len() - 2..].contains(expert)));
                both_used += 1;
            }
        }
        assert!(both_used > 0);
    }
}

fn prefetches_are_as_many_as_pay(target: Target) {
    let [case, _] = cases::two_banks();
    let (steps, mut reference) =
        (routed_steps(&case), Reference::new(&case.weights, &case.prompts[0], case.kv));
    reference.run(case.steps());
    let (mut harness, mut counts) = (Harness::new(&case, target), BTreeSet::new());
    for [hit, mixer, cpu] in [[0.0, -0.5, 0.25], [0.25, -1.5, 0.0], [0.0, -4.0, 0.75], [0.125, -3.0, 0.5]] {
        let rule = Prefetching { most: 2, hit, mixer, cpu, patience_ns: 1_000_000_000 };
        harness.prefetching = rule;
        for first in 0..case.tokens() - 2 {
            let tokens = first..first + 1 + first % 3;
            harness.next_window();
            let counters = harness.run_tokens(PassKind::Forecasting, tokens.clone()).counters;
            let used = counters.prefetched_experts;
            assert_eq!(counters.prefetches, used, "these forecasts are always right");
            let [now, next] = [0, 1].map(|bank| picks_of(&reference, &steps[bank], tokens.clone()));
            let orders = std::mem::take(&mut *harness.orders.lock().unwrap());
            let on_cpu = orders.iter().find(|(bank, _)| *bank == 0).map_or(0, |(_, experts)| experts.len());
            let stage = StageWork {
                experts: BTreeSet::from_iter(&now).len() - on_cpu,
                landed: 0,
                copies: misses_among(&now).len() - on_cpu,
            };
            let misses = misses_among(&next).len();
            assert_eq!(used as usize, rule.count(misses, stage, on_cpu), "{rule:?} for {tokens:?}");
            counts.extend((misses >= rule.most).then_some(used));
        }
    }
    assert_eq!(counts, [0, 1, 2].into(), "the rule must decide, and not the number of misses");
}

fn in_a_large_window_the_cpu_gets_the_misses_with_the_fewest_tokens(target: Target) {
    let [case, _] = cases::two_banks();
    let (steps, mut reference) =
        (routed_steps(&case), Reference::new(&case.weights, &case.prompts[0], case.kv));
    let (expected, mut harness) = (reference.run(case.steps()), Harness::new(&case, target));
    for share in [0.0, 0.5, 0.9] {
        harness.fixed_share = Some(share);
        harness.next_window();
        let results = harness.run_tokens(PassKind::Main, 0..case.tokens());
        assert_close(&results.rows.concat(), &expected.concat(), case.tolerance, "the rows");
        let orders = std::mem::take(&mut *harness.orders.lock().unwrap());
        assert_eq!(orders.len(), steps.len());
        for (step, (_, on_cpu)) in steps.iter().zip(orders) {
            let picks = picks_of(&reference, step, 0..case.tokens());
            let mut tokens =
                Vec::from_iter(misses_among(&picks).into_iter().map(|expert| tokens_of(&picks, expert)));
            tokens.sort_unstable();
            let (due, taken) = ((1.0 - share) * tokens.len() as f32, on_cpu.len());
            let pairs: usize = on_cpu.into_iter().map(|expert| tokens_of(&picks, expert)).sum();
            assert_eq!(pairs, tokens[..taken].iter().sum());
            assert!(
                (taken as f32 - due).abs() < 1.0 || pairs + tokens[taken] > CPU_PAIRS,
                "{taken} at {share}"
            );
        }
    }
}

/// As a second draft pass would. With done words by layer, it would take the first pass's rows for its own.
fn a_second_pass_through_the_same_banks_waits_for_its_own_rows(target: Target) {
    let [case, _] = cases::two_banks();
    let (expected, mut harness) = (case.expected(), Harness::new(&case, target));
    for first in [0, 4, 8] {
        harness.next_window();
        for tokens in [first..first + 2, first + 2..first + 4] {
            let rows = harness.run_tokens(PassKind::Main, tokens.clone()).rows;
            assert_close(&rows.concat(), &expected[tokens].concat(), case.tolerance, "the rows");
        }
    }
}

fn picks_are_distinct_and_in_range_whatever_the_logits(target: Target) {
    cases::router_ties().into_iter().for_each(|case| check_picks_of_wild_logits(case, target));
}

fn check_picks_of_wild_logits(mut case: Case, target: Target) {
    for (index, logit) in case.prompts[0].inputs[InputSource::NextEmbedding as usize].iter_mut().enumerate() {
        // The first token has NaN alone, and later ones a mixture.
        *logit = [f32::NAN, f32::NEG_INFINITY, f32::INFINITY, *logit][index / 32 * index % 61 % 4];
    }
    let (used, mut harness) = (routed_steps(&case)[0].used, Harness::new(&case, target));
    for token in 0..case.tokens() {
        harness.next_window();
        let uses = harness.run_tokens(PassKind::Main, token..token + 1).uses;
        assert_eq!(Vec::from_iter(uses.into_iter().filter(|&uses| uses > 0)), vec![1; used], "token {token}");
    }
}

crate::on_each_device!(
    the_busiest_misses_are_pulled_and_the_next_banks_are_announced,
    a_forecasts_highest_misses_are_prefetched_and_never_reach_the_cpu,
    prefetches_are_as_many_as_pay,
    in_a_large_window_the_cpu_gets_the_misses_with_the_fewest_tokens,
    a_second_pass_through_the_same_banks_waits_for_its_own_rows,
    picks_are_distinct_and_in_range_whatever_the_logits
);
