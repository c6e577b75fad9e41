//! Lost workers, requests that cannot go on, pauses and the end of the service.

use terrace_ids::WorkerId;
use terrace_interface::{Error, Output, Request};

use super::toy::{self, NAN_TOKEN, POISON_TOKEN};
use super::{Alternating, Masks, Rig, greedy, recurrent, sampled, settings, sliding};
use crate::{Event, RequestId, Settings};

/// Prompts often begin alike, so that pages are shared.
fn varied(seed: u64) -> Request {
    let pick = |salt, limit: u64| (toy::mix(seed, salt) % limit) as usize;
    let prompt = toy::text(pick(1, 2) as u64, 1 + pick(2, 300));
    let mut request = Request { prompt, ..[greedy, sampled][pick(3, 2)](seed, 0, pick(4, 120)) };
    match pick(5, 8) {
        0 => request.prompt_logprobs = true,
        1 => request.stop_tokens = vec![3],
        2 => request.sampling.frequency_penalty = 0.5,
        3 => request.constraint = Some(Box::new(Alternating(0))),
        _ => {}
    }
    request.turn_boundaries = vec![pick(6, 150), 150 + pick(7, 150)];
    request
}

fn failure(rig: &Rig, id: RequestId) -> String {
    match rig.outputs[&id].as_slice() {
        [Output::Failed(error)] => error.to_string(),
        outputs => panic!("{id:?} got {outputs:?}"),
    }
}

#[test]
fn random_kills_and_cancellations_change_no_answer() {
    for seed in 0..400 {
        let pick = |salt, limit: u64| (toy::mix(seed, salt) % limit) as usize;
        let settings = Settings {
            kv_pages: 4 + pick(1, 6),
            parallel: 1 + pick(2, 4),
            spec_tokens: 1 + pick(3, 8),
            pipeline_windows: 1 + pick(4, 2),
            pipeline_theta: [0.0, 0.2][pick(5, 2)],
            wrong_guess_every: pick(6, 4) as u32,
            has_draft_layer: pick(8, 3) == 0,
            ..settings(1 + pick(7, 3))
        };
        let settings = match pick(9, 5) {
            0 => recurrent(settings),
            1 => Settings { state_slots: 2 * settings.parallel, ..recurrent(settings) },
            2 => sliding(
                1 + pick(11, 2),
                Settings { parked_pages: 4 * pick(12, 3), parked_states: 4, ..settings },
            ),
            _ => settings,
        };
        let workers = settings.geometry.stages + 2;
        let mut rig = Rig::new(settings, seed);
        rig.masks = [Masks::Quick, Masks::Slow, Masks::Late][pick(10, 3)];
        let (mut kept, mut kills) = (Vec::new(), 0);
        for number in seed * 8..seed * 8 + 8 {
            kept.push((rig.submit(varied(number)), number));
            for _ in 0..rig.below(200) {
                match rig.below(200) {
                    0..4 => {
                        let worker = WorkerId::from_index(rig.below(workers));
                        rig.kill(worker, false);
                        kills += 1;
                    }
                    4 => kept.pop().into_iter().for_each(|(id, _)| rig.handle(Event::Cancel(id))),
                    _ => _ = rig.step(),
                }
            }
        }
        rig.run();
        assert!(
            rig.scheduler.is_idle() && rig.scheduler.is_at_edge(),
            "seed {seed} stalled after {kills} kills"
        );
        kept.into_iter().for_each(|(id, number)| _ = rig.assert_answered(id, varied(number)));
        // This needs four pages at once, which the smallest pool has only if none has leaked.
        rig.serve(|| [greedy(seed, 511, 1)]);
    }
}

#[test]
fn a_lost_helper_costs_no_replay() {
    for helper in [WorkerId::Cpu, WorkerId::Peer] {
        let mut rig = Rig::new(settings(2), 1);
        let id = rig.submit(sampled(1, 40, 40));
        rig.run_until(|rig| rig.outputs[&id].len() >= 10);
        rig.kill(helper, true);
        rig.run();
        rig.assert_answered(id, sampled(1, 40, 40));
        assert_eq!(rig.records.iter().filter(|record| record.prefill_tokens > 0).count(), 2);
        assert!(rig.status().windows.aborted > 0);
    }
}

#[test]
fn windows_go_on_without_the_peer_before_it_is_reaped() {
    let mut rig = Rig::new(settings(1), 1);
    let id = rig.submit(greedy(1, 40, 40));
    rig.handle(Event::Lost(WorkerId::Peer));
    rig.run();
    rig.assert_answered(id, greedy(1, 40, 40));
    assert!(rig.windows[0].use_peer && !rig.windows.last().unwrap().use_peer);
}

#[test]
fn a_request_that_keeps_crashing_a_worker_fails_alone() {
    let poisoned =
        || Request { prompt: [toy::text(3, 100), vec![POISON_TOKEN, 1]].concat(), ..greedy(3, 0, 9) };
    for (seed, stages, worker) in
        [(1, 1, WorkerId::Stage(0)), (2, 2, WorkerId::Stage(0)), (3, 1, WorkerId::Cpu)]
    {
        let mut rig = Rig::new(settings(stages), seed);
        rig.poisoned = worker;
        let id = rig.submit(poisoned());
        rig.run();
        assert!(failure(&rig, id).contains(&format!("{worker} fault 3 times")));
        assert_eq!(rig.crashes, 3);

        let ids = rig.submit_all([sampled(1, 9, 150), greedy(2, 9, 150), poisoned()]);
        rig.run();
        rig.assert_answered(ids[0], sampled(1, 9, 150));
        rig.assert_answered(ids[1], greedy(2, 9, 150));
        failure(&rig, ids[2]);
        assert!(rig.crashes <= 3 + 4, "{}", rig.crashes);
    }
}

#[test]
fn kills_from_outside_never_count_and_progress_clears_the_count() {
    for (by_itself, kills) in [(false, 10), (true, 2)] {
        let mut rig = Rig::new(Settings { spec_tokens: 1, ..settings(1) }, 1);
        let id = rig.submit(sampled(1, 5, 30));
        for tokens in [3, 6, 9, 12] {
            rig.run_until(|rig| rig.outputs[&id].len() >= tokens);
            for _ in 0..kills {
                let sent = rig.windows.len();
                rig.kill(WorkerId::Stage(0), by_itself);
                rig.run_until(|rig| rig.windows.len() > sent);
            }
        }
        rig.run();
        rig.assert_answered(id, sampled(1, 5, 30));
    }
}

#[test]
fn nan_logits_fail_one_request_and_drop_its_pages() {
    let start = toy::text(3, 200);
    let mut rig = Rig::new(settings(1), 1);
    let bad = rig.submit(Request { prompt: [&start[..], &[NAN_TOKEN]].concat(), ..greedy(3, 0, 9) });
    rig.serve(|| [greedy(1, 9, 80), greedy(2, 9, 80)]);
    assert_eq!(failure(&rig, bad), "the model's logits at position 200 are not finite");
    let id = rig.submit(greedy(3, 200, 5));
    rig.run();
    assert_eq!(rig.assert_answered(id, greedy(3, 200, 5)), 0);
}

#[test]
fn a_pause_stops_at_an_edge_and_aborts_nothing() {
    let mut rig = Rig::new(settings(2), 1);
    let id = rig.submit(greedy(1, 300, 20));
    rig.handle(Event::Pause);
    rig.handle(Event::Pause);
    assert!(!rig.scheduler.is_at_edge());
    rig.handle(Event::Resume);
    rig.run();
    assert!(rig.scheduler.is_at_edge() && rig.outputs[&id].is_empty());
    rig.kill(WorkerId::Cpu, false);
    assert_eq!((rig.status().windows.total, rig.status().windows.aborted), (2, 0));
    rig.handle(Event::Resume);
    rig.run();
    rig.assert_answered(id, greedy(1, 300, 20));
}

#[test]
fn a_drain_finishes_requests_and_giving_up_fails_them() {
    let mut rig = Rig::new(Settings { parallel: 1, ..settings(1) }, 1);
    let ids = rig.submit_all([greedy(1, 9, 9), greedy(2, 300, 9), greedy(3, 9, 9)]);
    rig.handle(Event::Drain);
    assert!(matches!(rig.scheduler.submit(greedy(4, 9, 9)), Err(Error::Unavailable(_))));
    rig.run_until(|rig| rig.status().requests.finished == 1);
    rig.handle(Event::GiveUp(Error::Unavailable("no card".into())));
    rig.run();
    rig.assert_answered(ids[0], greedy(1, 9, 9));
    assert_eq!([failure(&rig, ids[1]), failure(&rig, ids[2])], ["no card"; 2]);
    assert!(rig.scheduler.is_idle() && rig.scheduler.is_at_edge());
}
