//! Drafts, windows queued ahead, and pipelining.

use terrace_interface::Request;

use super::{Rig, constrained, copying, greedy, penalized, recurrent, sampled, settings};
use crate::{Settings, WindowRecord};

#[test]
fn drafts_change_the_number_of_windows_and_nothing_else() {
    for request in [greedy, sampled, penalized, constrained] {
        let totals = [1, 2, 4, 8].map(|spec_tokens| {
            let mut rig = Rig::new(Settings { spec_tokens, spec_min_p: 0.0, ..settings(1) }, 1);
            rig.serve(|| [copying(request(1, 0, 200))]);
            let windows = rig.status().windows;
            assert!(spec_tokens == 1 || (0 < windows.accepted && windows.accepted < windows.drafted));
            assert_eq!(rig.records.iter().map(|record| record.drafted + 1).max(), Some(spec_tokens));
            windows.total
        });
        assert!(totals.is_sorted_by(|a, b| a > b), "{totals:?}");
    }
}

#[test]
fn drafts_gain_much_where_tokens_are_cheap_and_lose_little_where_they_are_dear() {
    let speedup = |spec_min_p, token_ns| {
        let mut rig = Rig::new(Settings { spec_min_p, ..settings(1) }, 1);
        rig.token_ns = token_ns;
        rig.serve(|| [copying(sampled(1, 0, 301))]);
        300e6 / rig.status().timing.stage_ns as f64
    };
    let [cheap, dear, forced] =
        [(0.3, 50_000), (0.3, 1_000_000), (0.0, 1_000_000)].map(|(p, ns)| speedup(p, ns));
    assert!(cheap > 2.0 && dear > 0.9 && forced < 0.7, "{cheap} {dear} {forced}");
    assert_eq!(speedup(1.0, 50_000), 1.0);
}

#[test]
fn a_verdict_is_awaited_only_by_an_idle_card_with_cores_to_spare() {
    // With two stages and one window at a time, none is queued ahead.
    let awaited = |may_poll, cpu_is_awake, stages| {
        let mut rig =
            Rig::new(Settings { may_poll, spec_tokens: 1, pipeline_windows: 1, ..settings(stages) }, 1);
        rig.cpu_is_awake = cpu_is_awake;
        rig.serve(|| [sampled(1, 5, 50)]);
        rig.windows.iter().filter(|window| window.is_awaited).count()
    };
    // All but the prompt's window and the one after it.
    assert_eq!(awaited(true, false, 2), 48);
    assert_eq!([awaited(true, false, 1), awaited(true, true, 2), awaited(false, false, 2)], [0; 3]);
}

#[test]
fn windows_are_queued_ahead_unless_lookup_has_a_draft() {
    let followers = |spec_tokens, requests: fn() -> [Request; 2]| {
        let mut rig = Rig::new(Settings { spec_tokens, ..settings(1) }, 1);
        rig.serve(requests);
        assert_eq!(rig.status().windows.pipelined, 0);
        let follows =
            rig.windows.iter().flat_map(|window| &window.sequences).filter_map(|scheduled| scheduled.follows);
        (follows.count(), rig.status().windows.accepted)
    };
    assert_eq!(
        followers(1, || [greedy(1, 5, 50), Request { logprobs: Some(1), ..greedy(2, 5, 50) }]),
        (98, 0)
    );
    assert_eq!(followers(1, || [sampled(1, 5, 50), greedy(2, 5, 50)]), (98, 0));
    assert_eq!(followers(1, || [penalized(1, 5, 50), greedy(2, 5, 50)]), (98, 0));
    // The window that scores a prompt is not followed.
    assert_eq!(
        followers(1, || [Request { prompt_logprobs: true, ..sampled(1, 3, 50) }, greedy(2, 5, 0)]),
        (48, 0)
    );
    let (follows, accepted) = followers(8, || [copying(greedy(1, 0, 200)), greedy(2, 5, 0)]);
    assert!(follows > 0 && accepted > follows as u64, "{follows} {accepted}");
}

#[test]
fn guesses_right_and_wrong_leave_the_answer_alone() {
    for (stages, spec_tokens, request) in [
        (2, 1, greedy as fn(_, _, _) -> _),
        (2, 4, sampled),
        (2, 4, penalized),
        (2, 4, constrained),
        (3, 4, greedy),
    ] {
        let [honest, spoiled, always_spoiled] = [0, 2, 1].map(|wrong_guess_every| {
            let settings =
                Settings { spec_tokens, wrong_guess_every, pipeline_theta: 0.0, ..settings(stages) };
            let mut rig = Rig::new(settings, 1);
            rig.serve(|| [copying(request(1, 0, 200))]);
            let windows = rig.status().windows;
            assert!(windows.rolled_back > 0 && windows.aborted >= windows.rolled_back, "{windows:?}");
            windows.rolled_back as f64 / windows.pipelined as f64
        });
        assert!(honest < spoiled && spoiled < always_spoiled, "{honest} {spoiled} {always_spoiled}");
    }
}

#[test]
fn without_a_likely_guess_only_prefill_overlaps() {
    for (pipeline_windows, pipeline_theta) in [(1, 0.0), (2, 1.0)] {
        let mut rig = Rig::new(Settings { pipeline_windows, pipeline_theta, ..settings(2) }, 1);
        rig.serve(|| [copying(greedy(1, 0, 50))]);
        let ahead: Vec<_> = rig.records.iter().filter(|record| record.ahead).collect();
        assert!(!ahead.is_empty() && ahead.iter().all(|record| record.prefill_tokens > 0));
    }
}

#[test]
fn another_request_fills_the_pipeline_without_a_guess() {
    let mut rig = Rig::new(Settings { spec_tokens: 1, pipeline_theta: 1.0, ..settings(2) }, 1);
    rig.serve(|| [greedy(1, 5, 50), sampled(2, 5, 50)]);
    let windows = rig.status().windows;
    assert_eq!((windows.total, windows.pipelined, windows.rolled_back), (100, 99, 0));
}

/// The windows of short answers to random prompts, which leave lookup little to copy, once an edit has
/// shown what windows cost.
fn with_draft_layer(stages: usize, token_ns: u64, gap_ns: u64) -> Vec<WindowRecord> {
    let mut rig = Rig::new(Settings { has_draft_layer: true, ..recurrent(settings(stages)) }, 1);
    (rig.token_ns, rig.gap_ns) = (token_ns, gap_ns);
    rig.serve(|| [copying(sampled(1, 0, 200))]);
    rig.records.clear();
    (1..=20).for_each(|seed| rig.serve(|| [greedy(seed, 5, 15)]));
    rig.records.into_iter().filter(|record| record.stage + 1 == stages && !record.aborted).collect()
}

/// Of 300 tokens, those that came from windows started ahead, and those that were drafts.
fn ahead_and_accepted(records: Vec<WindowRecord>) -> (usize, usize) {
    (records.iter().filter(|record| record.ahead).count(), records.iter().map(|record| record.accepted).sum())
}

#[test]
fn proposals_are_verified_several_deep_without_a_round_trip() {
    let records = with_draft_layer(1, 50_000, 500_000);
    let decoding: Vec<_> = records.into_iter().filter(|record| record.prefill_tokens == 0).collect();
    let (windows, deep) = (decoding.len(), decoding.iter().filter(|record| record.accepted >= 2).count());
    let (ahead, accepted) = ahead_and_accepted(decoding);
    assert!(windows - ahead < 30 && accepted > 130 && deep > 30, "{windows} {ahead} {accepted} {deep}");
}

#[test]
fn the_depth_of_proposals_leaves_the_answer_alone() {
    for (stages, spec_tokens) in [(1, 2), (1, 3), (1, 8), (2, 4)] {
        let settings =
            Settings { has_draft_layer: true, spec_tokens, spec_min_p: 0.0, ..recurrent(settings(stages)) };
        let mut rig = Rig::new(settings, 1);
        rig.serve(|| [greedy(1, 120, 30), penalized(2, 5, 30)]);
        rig.serve(|| [sampled(3, 500, 30), constrained(4, 5, 30)]);
        let depths =
            rig.records.iter().flat_map(|record| &record.predictions).map(|made| made.proposals.len());
        assert_eq!(depths.max(), Some(spec_tokens - 1));
    }
}

#[test]
fn the_draft_layer_runs_seldom_while_that_does_not_pay() {
    let drafting_share = |token_ns, draft_layer_ns| {
        let mut rig = Rig::new(Settings { has_draft_layer: true, ..recurrent(settings(1)) }, 1);
        (rig.token_ns, rig.draft_layer_ns) = (token_ns, draft_layer_ns);
        (1..=40).for_each(|seed| rig.serve(|| [greedy(seed, 5, 15)]));
        let decoding: Vec<_> = rig.records.iter().filter(|record| record.prefill_tokens == 0).collect();
        decoding.iter().filter(|record| record.report.draft_ns > 0).count() as f32 / decoding.len() as f32
    };
    let [cheap, dear_tokens, dear_proposals] = [
        drafting_share(100_000, 100_000),
        drafting_share(900_000, 200_000),
        drafting_share(100_000, 900_000),
    ];
    assert!(cheap > 0.9, "{cheap}");
    assert!(
        [dear_tokens, dear_proposals].iter().all(|share| (0.005..0.1).contains(share)),
        "{dear_tokens} {dear_proposals}"
    );
}

#[test]
fn the_draft_layer_loses_under_two_percent_whatever_tokens_cost_and_however_often_it_is_right() {
    // The time for decoding the same answers, with the stalls taken out.
    let decode_ns = |token_ns, draft_layer: Option<(u64, u64)>| {
        let has_draft_layer = draft_layer.is_some();
        let mut rig = Rig::new(Settings { has_draft_layer, ..recurrent(settings(1)) }, 1);
        (rig.draft_layer_ns, rig.right_in_ten) = draft_layer.unwrap_or_default();
        (rig.token_ns, rig.gap_ns, rig.stall_odds) = (token_ns, 300_000, 50);
        (1..=100).for_each(|seed| rig.serve(|| [greedy(seed, 5, 16)]));
        let decoding = rig.records.iter().filter(|record| record.prefill_tokens == 0);
        let usual_ns = |record: &WindowRecord| {
            let passes = u64::from(record.report.proposing_passes);
            1_000_000 + token_ns * (record.tokens as u64 - 1) + rig.draft_layer_ns * passes
        };
        (decoding.map(usual_ns).sum::<u64>() + rig.status().timing.gap_ns) as f64
    };
    for token_ns in [0, 250_000, 500_000, 750_000, 1_000_000] {
        let without_ns = decode_ns(token_ns, None);
        for proposal_ns in [50_000, 400_000] {
            let speedups =
                [0, 3, 5, 7, 9].map(|right| without_ns / decode_ns(token_ns, Some((proposal_ns, right))));
            let label = format!("{token_ns} ns a token, {proposal_ns} ns a proposal: {speedups:.3?}");
            println!("{label}");
            assert!(speedups.iter().all(|&speedup| speedup > 0.98), "{label}");
            // Good proposals win at least half of what one in every window of an endless answer would.
            let possible = 1.9e6 / (1_000_000 + token_ns + proposal_ns) as f64;
            assert!(possible < 1.1 || speedups[4] > (1.0 + possible) / 2.0, "{label}");
        }
    }
}

#[test]
fn the_draft_layer_feeds_the_pipeline_where_tokens_are_dear() {
    let [cheap, dear] =
        [10_000, 600_000].map(|token_ns| ahead_and_accepted(with_draft_layer(2, token_ns, 0)));
    assert!(cheap.1 > 2 * cheap.0 && dear.0 > 2 * dear.1 && dear.0 > 90, "{cheap:?} {dear:?}");
}
