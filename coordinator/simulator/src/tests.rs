use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::LazyLock;

use terrace_ids::Place;
use terrace_interface::{Output, Status};
use terrace_residency::Guard;

use crate::scenario::{REQUESTS, Scenario, is_plainly_greedy, request};
use crate::toy::greedy_answer;
use crate::violation::{Checked, Violation};
use crate::world::World;

const SEEDS: u64 = 10_000;
/// Higher ones that have failed. In this one, the last event ends a window that waited for a workspace.
const RARE_SEEDS: [u64; 1] = [221_963];

/// Each request's answer, alone and with nothing going wrong.
static UNDISTURBED: LazyLock<Vec<Vec<Output>>> = LazyLock::new(|| {
    let answer = |number| {
        let scenario = Scenario::plain(number);
        let mut world = World::new(&scenario, 0);
        world.run().unwrap_or_else(|violation| panic!("undisturbed request {number}: {violation}"));
        world.clients.answers.remove(0).outputs
    };
    (0..2 * REQUESTS).map(answer).collect()
});

fn simulate(world: &mut World<'_>) -> Checked<Status> {
    let outcome = world.run();
    world.clients.compare(&UNDISTURBED).and(outcome).map(|()| world.status())
}

/// Also fails if the seeds never reached something that they are meant to test.
fn check_seeds(seeds: impl Iterator<Item = u64>) {
    let mut reached = BTreeMap::new();
    for seed in seeds {
        let scenario = Scenario::from_seed(seed);
        let mut world = World::new(&scenario, seed);
        let outcome =
            catch_unwind(AssertUnwindSafe(|| simulate(&mut world).map_err(|broken| broken.to_string())));
        let Status { experts, windows, requests, .. } = outcome
            .unwrap_or_else(|_| Err("it panicked".into()))
            .unwrap_or_else(|why| panic!("seed {seed}: {why}\nTERRACE_TEST_SEED={seed} shows its steps"));
        let slides = u64::from(scenario.settings.sliding_pages > 0);
        let is_recurrent = u64::from(scenario.settings.state_slots > 0) - slides;
        for (what, count) in [
            ("faults", world.faults.injected as u64),
            ("swaps", experts.swaps),
            ("swaps with resident RAM", experts.swaps * u64::from(scenario.sizing.resident_ram)),
            ("peer hits", experts.peer_hits),
            ("windows", windows.total),
            ("aborted windows", windows.aborted),
            ("pipelined windows", windows.pipelined),
            ("wrong guesses", windows.rolled_back),
            ("accepted drafts", windows.accepted),
            ("rejected drafts", windows.drafted - windows.accepted),
            ("restored pages", world.restored[0]),
            ("restored states", world.restored[1]),
            ("windows beside a grammar at work", world.windows_beside_masks),
            ("rows sampled under their masks", world.masked_rows),
            ("refuted picks", windows.rolled_back * u64::from(scenario.settings.geometry.stages == 1)),
            ("windows in lent slots", world.windows_on_loan),
            ("the same with resident RAM", world.windows_on_loan * u64::from(scenario.sizing.resident_ram)),
            ("failed grammars", requests.failed),
            ("requests that passed an earlier one", world.clients.overtakers),
            ("cancellations", requests.cancelled),
            ("cached tokens", requests.cached_tokens),
            ("wrong guesses with recurrent state", windows.rolled_back * is_recurrent),
            ("tokens behind sliding pages", requests.cached_tokens * slides),
            ("tokens in tails", world.clients.tail_tokens),
            ("the same with recurrent state", world.clients.tail_tokens * is_recurrent),
            ("the same with sliding pages", world.clients.tail_tokens * slides),
            ("tokens behind snapshots", requests.cached_tokens * is_recurrent),
        ] {
            *reached.entry(what).or_insert(0) += count;
        }
    }
    println!("{reached:#?}");
    assert!(reached.values().all(|&count| count >= 1000), "{reached:#?}");
}

#[test]
fn every_seed_is_safe_and_comes_to_rest() {
    let Ok(seed) = std::env::var("TERRACE_TEST_SEED") else {
        return check_seeds((0..SEEDS).chain(RARE_SEEDS));
    };
    let seed = seed.parse().expect("TERRACE_TEST_SEED is a number");
    let scenario = Scenario::from_seed(seed);
    println!("{scenario:?}");
    let mut world = World::new(&scenario, seed);
    world.is_verbose = true;
    simulate(&mut world).unwrap_or_else(|violation| panic!("{violation}"));
}

#[test]
#[ignore = "takes minutes"]
fn a_million_more_seeds() {
    check_seeds(SEEDS..SEEDS + 1_000_000);
}

#[test]
fn undisturbed_greedy_answers_are_the_toy_models() {
    for (number, outputs) in UNDISTURBED.iter().enumerate() {
        let token = |output: &Output| if let Output::Token { id, .. } = output { Some(*id) } else { None };
        let (request, tokens) = (request(number), outputs.iter().filter_map(token).collect::<Vec<_>>());
        if is_plainly_greedy(&request) {
            assert_eq!(tokens, greedy_answer(&request.prompt, request.max_tokens), "request {number}");
        }
    }
}

/// The places that are misread in the usual seeds, with one fence taken out and no faults.
fn misread_without(guard: Guard) -> impl Iterator<Item = Place> {
    (0..SEEDS).filter_map(move |seed| {
        let scenario = Scenario { removed_fence: Some(guard), faults: 0, ..Scenario::from_seed(seed) };
        match simulate(&mut World::new(&scenario, seed)) {
            Err(Violation::WrongContent { place, .. }) => Some(place),
            _ => None,
        }
    })
}

#[test]
fn without_the_first_fence_a_slot_is_overwritten_under_a_reader() {
    assert!(misread_without(Guard::Overwrite).any(|place| matches!(place, Place::Slot(_))));
    assert!(misread_without(Guard::Overwrite).any(|place| matches!(place, Place::Peer(_))));
}

#[test]
fn without_the_second_fence_a_ram_place_is_reused_under_a_reader() {
    assert!(matches!(misread_without(Guard::Reuse).next(), Some(Place::Ram(_))));
}

#[test]
fn without_the_lending_fence_a_borrower_writes_under_a_reader() {
    assert!(misread_without(Guard::Lend).any(|place| matches!(place, Place::Slot(_))));
}

#[test]
fn waiting_for_copies_makes_hit_counts_independent_of_timing() {
    let timing_matters = |seed, wait| {
        let mut scenario = Scenario { faults: 0, cancellations: 0, ..Scenario::from_seed(seed) };
        scenario.requests.truncate(1);
        // A loan lasts as long as a window or a copy to parking does.
        scenario.spare_grains = None;
        // How far a wrong guess gets is a matter of timing, and so is the size of a draft.
        scenario.settings.pipeline_theta = f32::INFINITY;
        (scenario.policy.wait, scenario.settings.spec_tokens) = (wait, 1);
        let [first, second] = [1, 2].map(|order| {
            let experts = simulate(&mut World::new(&scenario, order)).unwrap().experts;
            (experts.hits, experts.peer_hits, experts.misses, experts.swaps)
        });
        first != second
    };
    assert_eq!((0..500).find(|&seed| timing_matters(seed, true)), None);
    assert!((0..500).any(|seed| timing_matters(seed, false)));
}
