//! State slots: who gets the spare ones, and which snapshots last.

use terrace_board::Geometry;
use terrace_ids::{STATE_DRAFTS, WorkerId};
use terrace_interface::{Output, Request};

use super::{Rig, constrained, copying, greedy, recurrent, sampled, settings, toy};
use crate::Settings;

/// The cached tokens of a prompt made of these (seed, length) passages, whose answer uses many drafts.
fn ask(rig: &mut Rig, passages: &[(u64, usize)]) -> usize {
    let prompt: Vec<_> = passages.iter().flat_map(|&(seed, tokens)| toy::text(seed, tokens)).collect();
    let request = || Request { prompt: prompt.clone(), ..sampled(1, 0, 30) };
    let id = rig.submit(request());
    rig.run();
    rig.assert_answered(id, request())
}

fn eager(stages: usize) -> Rig {
    Rig::new(recurrent(Settings { spec_min_p: 0.0, pipeline_theta: 0.0, ..settings(stages) }), 1)
}

#[test]
fn drafts_need_no_slots_of_their_own_but_must_fit_one() {
    for (spec_tokens, most_drafts) in [(4, 3), (16, STATE_DRAFTS)] {
        let settings = recurrent(Settings { parallel: 1, spec_tokens, spec_min_p: 0.0, ..settings(1) });
        let mut rig = Rig::new(Settings { state_slots: 2, ..settings }, 1);
        rig.serve(|| [copying(sampled(1, 0, 100))]);
        assert_eq!(rig.records.iter().map(|record| record.drafted).max(), Some(most_drafts));
    }
}

#[test]
fn both_windows_have_slots_and_drafts() {
    let mut rig = eager(2);
    rig.serve(|| [copying(greedy(1, 0, 100))]);
    let guesses = rig.records.iter().filter(|record| record.ahead && record.prefill_tokens == 0);
    assert!(guesses.filter(|record| record.drafted > 1 && !record.aborted).count() > 10);

    let mut rig = eager(2);
    rig.serve(|| [1, 2, 3, 4].map(|seed| copying(sampled(seed, 0, 200))));
    let windows = rig.status().windows;
    assert!(windows.accepted > 0 && 10 * windows.pipelined > 9 * windows.total, "{windows:?}");
}

#[test]
fn a_prompt_resumes_only_from_a_snapshot() {
    let rig = &mut eager(2);
    assert_eq!([300, 400, 400, 200].map(|tokens| ask(rig, &[(1, tokens)])), [0, 256, 384, 0]);
    rig.kill(WorkerId::Stage(1), false);
    assert_eq!([400, 400].map(|tokens| ask(rig, &[(1, tokens)])), [0, 384]);
}

#[test]
fn a_chunk_ends_at_a_checkpoint_only_for_want_of_a_slot() {
    for (state_slots, expected) in [(6, vec![700]), (3, vec![640, 60]), (2, vec![384, 256, 60])] {
        let geometry = Geometry { window_tokens: 1024, ..settings(1).geometry };
        let roomy = Settings { geometry, parallel: 1, context_tokens: 1024, kv_pages: 24, ..settings(1) };
        let rig = &mut Rig::new(Settings { state_slots, ..recurrent(roomy) }, 1);
        rig.serve(|| {
            [Request { prompt: toy::text(1, 700), turn_boundaries: vec![130, 390], ..greedy(1, 0, 1) }]
        });
        let chunks = rig.records.iter().map(|record| record.prefill_tokens).filter(|&tokens| tokens > 0);
        assert_eq!(Vec::from_iter(chunks), expected);
        if state_slots == 6 {
            assert_eq!([650, 400, 140].map(|tokens| ask(rig, &[(1, tokens), (2, 9)])), [640, 384, 128]);
        }
    }
}

#[test]
fn only_a_short_chunk_awaits_a_grammars_verdict() {
    let geometry = Geometry { window_tokens: 512, ..settings(1).geometry };
    let rig = &mut Rig::new(recurrent(Settings { geometry, ..settings(1) }), 1);
    rig.serve(|| [constrained(1, 300, 2)]);
    assert_eq!([0, 1].map(|window| rig.records[window].prefill_tokens), [256, 44]);
}

#[test]
fn the_next_turn_need_not_repeat_the_last_tokens_of_a_prompt() {
    let rig = &mut eager(1);
    ask(rig, &[(1, 254), (2, 4)]);
    assert_eq!(ask(rig, &[(1, 254), (3, 40)]), 128);
}

#[test]
fn prompts_that_begin_alike_get_a_snapshot_where_they_part() {
    let rig = &mut eager(1);
    let cached = [2, 3, 4, 5, 6, 7, 8, 9].map(|seed| ask(rig, &[(1, 150), (seed, 150)]));
    assert_eq!(cached, [0, 0, 128, 128, 128, 128, 128, 128]);
}

#[test]
fn drafts_spare_the_last_turn_of_each_conversation() {
    let settings = Settings { kv_pages: 32, spec_min_p: 0.0, ..settings(1) };
    let rig = &mut Rig::new(recurrent(settings), 1);
    let mut turn = |seed, tokens| ask(rig, &[(seed, tokens), (seed, 20)]);
    for (tokens, cached_tokens) in [(150, 0), (280, 128), (400, 256)] {
        assert_eq!([1, 2, 3, 4].map(|seed| turn(seed, tokens)), [cached_tokens; 4]);
    }
    turn(5, 150);
    assert_eq!([4, 1].map(|seed| turn(seed, 400)), [384, 384]);
}

/// An agent's conversation under a template that drops a task's reasoning once the user speaks again.
struct Agent {
    /// Without the reasoning.
    history: Vec<u32>,
    turn_boundaries: Vec<usize>,
}

impl Agent {
    /// With a system prompt and a user's preamble that all conversations share.
    fn new() -> Self {
        Self { history: toy::text(1, 560), turn_boundaries: vec![280, 560] }
    }

    /// Runs a task of several steps, whose prompts repeat the answers, and adds all prompts and answers to `seen`.
    /// Returns the most tokens that a request computed although `seen` had them.
    fn work(&mut self, rig: &mut Rig, task: u64, seen: &mut Vec<Vec<u32>>) -> usize {
        self.turn_boundaries.extend([self.history.len(), self.history.len() + 140]);
        self.history.extend(toy::text(100 + task, 140));
        let (mut prompt, mut most) = (self.history.clone(), 0);
        for step in 0..6 {
            let shared = |other: &Vec<u32>| other.iter().zip(&prompt).take_while(|(a, b)| a == b).count();
            let shared = seen.iter().map(shared).max().unwrap_or(0);
            let (turn_boundaries, max_tokens) =
                (self.turn_boundaries.clone(), if step == 1 { 300 } else { 9 });
            let id = rig.submit(Request {
                prompt: prompt.clone(),
                turn_boundaries,
                max_tokens,
                ..Request::default()
            });
            rig.run();
            let mut cached = 0;
            for output in &rig.outputs[&id] {
                match *output {
                    Output::Cached { tokens } => cached = tokens,
                    Output::Token { id, .. } => prompt.push(id),
                    _ => assert!(matches!(output, Output::Finished { .. }), "{output:?}"),
                }
            }
            most = most.max(shared - cached);
            seen.push(prompt.clone());
            prompt.extend(toy::text(1000 + 10 * task + step, 130));
        }
        self.history.extend(toy::text(200 + task, 200));
        most
    }
}

#[test]
fn agents_resume_within_two_pages_of_what_they_share_although_snapshots_are_few() {
    let geometry = Geometry { window_tokens: 512, ..settings(1).geometry };
    let long = Settings { geometry, context_tokens: 4096, kv_pages: 36, spec_min_p: 0.0, ..settings(1) };
    let rig = &mut Rig::new(recurrent(Settings { parked_pages: 96, parked_states: 11, ..long }), 1);
    let (mut agent, seen) = (Agent::new(), &mut Vec::new());
    for task in 0..5 {
        assert!(agent.work(rig, task, seen) <= 256, "task {task}");
        if task % 2 == 0 {
            assert!(Agent::new().work(rig, 10 + task, seen) <= 256, "a new conversation after task {task}");
        }
    }
}
