//! Tails: a conversation goes on from the very token at which it stopped.

use terrace_ids::WorkerId;
use terrace_interface::{Output, Request};

use super::{Rig, recurrent, sampled, settings, sliding, toy};
use crate::{Event, RequestId, Settings};

/// Attention alone, with a recurrent state, and with sliding windows.
fn models(settings: Settings) -> [Settings; 3] {
    let settings =
        Settings { context_tokens: 2048, kv_pages: 24, parked_pages: 32, parked_states: 24, ..settings };
    [settings.clone(), recurrent(settings.clone()), sliding(1, settings)]
}

fn turn(prompt: &[u32], max_tokens: usize) -> Request {
    Request { prompt: prompt.to_vec(), ..sampled(1, 0, max_tokens) }
}

impl Rig {
    fn answer_so_far(&self, id: RequestId) -> Vec<u32> {
        let token = |output: &Output| if let Output::Token { id, .. } = output { Some(*id) } else { None };
        self.outputs[&id].iter().filter_map(token).collect()
    }

    /// Adds the answer to `prompt`, and returns the cached tokens. Windows and copies may still be in flight.
    fn converse(&mut self, prompt: &mut Vec<u32>, request: impl Fn(&[u32]) -> Request) -> usize {
        let id = self.submit(request(prompt));
        self.run_until(|rig| matches!(rig.outputs[&id].last(), Some(Output::Finished { .. })));
        let cached_tokens = self.assert_answered(id, request(prompt));
        prompt.extend(self.answer_so_far(id));
        cached_tokens
    }

    /// The same for an answer of 10 tokens, after which everything comes to rest.
    fn converse_at_leisure(&mut self, prompt: &mut Vec<u32>) -> usize {
        let cached_tokens = self.converse(prompt, |prompt| turn(prompt, 10));
        self.run();
        cached_tokens
    }
}

#[test]
fn the_next_turn_computes_only_its_new_tokens_and_the_last_of_the_answer() {
    for settings in [1, 2].map(settings).into_iter().flat_map(models) {
        let (rig, prompt) = (&mut Rig::new(settings, 1), &mut toy::text(1, 150));
        assert_eq!(rig.converse_at_leisure(prompt), 0);
        for (seed, new_tokens) in [(2, 32), (3, 1), (4, 200), (5, 20)] {
            let known_tokens = prompt.len();
            prompt.extend(toy::text(seed, new_tokens));
            assert_eq!(rig.converse_at_leisure(prompt), known_tokens - 1);
        }
    }
}

#[test]
fn windows_behind_a_stop_token_do_not_spoil_the_tail() {
    for settings in [1, 2].map(settings).into_iter().flat_map(models) {
        let (mut taken, mut aborted) = (0, 0);
        for seed in 0..20 {
            let eager = Settings { spec_min_p: 0.0, pipeline_theta: 0.0, ..settings.clone() };
            let (rig, prompt) = (&mut Rig::new(eager, seed), &mut toy::text(seed, 140));
            for _ in 0..6 {
                let stopping =
                    |prompt: &[u32]| Request { stop_tokens: (0..8).collect(), ..turn(prompt, 100) };
                taken += usize::from(!rig.converse(prompt, stopping).is_multiple_of(128));
                prompt.extend(toy::text(seed, 25));
            }
            aborted += rig.status().windows.aborted;
        }
        assert!(taken > 70 && aborted > 20, "{taken} tails were taken, and {aborted} windows aborted");
    }
}

#[test]
fn keys_and_values_serve_as_far_as_the_tokens_agree_and_a_recurrent_state_only_if_all_do() {
    let cached_tokens = models(settings(1)).map(|settings| {
        let (rig, prompt) = (&mut Rig::new(settings, 1), &mut toy::text(1, 150));
        rig.converse_at_leisure(prompt);
        prompt[155] = (prompt[155] + 1) % 8;
        prompt.extend(toy::text(2, 20));
        rig.converse_at_leisure(prompt)
    });
    assert_eq!(cached_tokens, [155, 128, 155]);
}

#[test]
fn a_cancelled_request_leaves_a_tail_and_a_lost_stage_none() {
    for settings in models(Settings { spec_tokens: 1, ..settings(1) }) {
        let (rig, prompt) = (&mut Rig::new(settings, 1), &mut toy::text(1, 150));
        let id = rig.submit(turn(prompt, 100));
        rig.run_until(|rig| rig.answer_so_far(id).len() == 20);
        rig.handle(Event::Cancel(id));
        prompt.extend([rig.answer_so_far(id), toy::text(2, 5)].concat());
        assert_eq!(rig.converse_at_leisure(prompt), 169);
        rig.kill(WorkerId::Stage(0), false);
        assert_eq!(rig.converse_at_leisure(prompt), 128);
    }
}

#[test]
fn a_tail_serves_one_request() {
    for settings in models(settings(1)) {
        let (rig, prompt) = (&mut Rig::new(settings, 1), &mut toy::text(1, 150));
        rig.converse_at_leisure(prompt);
        let twins = rig.submit_all([turn(prompt, 5), turn(prompt, 5)]);
        rig.run();
        assert_eq!([0, 1].map(|twin| rig.assert_answered(twins[twin], turn(prompt, 5))), [159, 128]);
    }
}

#[test]
fn only_the_latest_tails_are_kept() {
    let rig = &mut Rig::new(Settings { parallel: 1, ..settings(1) }, 1);
    let mut prompts = [1, 2, 3, 4, 5].map(|seed| toy::text(seed, 150));
    prompts.iter_mut().for_each(|prompt| _ = rig.converse_at_leisure(prompt));
    assert_eq!([1, 0].map(|index| rig.converse_at_leisure(&mut prompts[index])), [159, 128]);
}

#[test]
fn conversations_that_take_turns_keep_their_tails_among_the_snapshots_of_old_ones() {
    for settings in models(settings(1)) {
        let rig = &mut Rig::new(Settings { kv_pages: 64, ..settings }, 1);
        (10..30).for_each(|seed| _ = rig.converse_at_leisure(&mut toy::text(seed, 150)));
        let mut prompts = [1, 2].map(|seed| toy::text(seed, 150));
        let rounds = [(); 3].map(|()| prompts.each_mut().map(|prompt| rig.converse_at_leisure(prompt)));
        assert_eq!(rounds, [[0; 2], [159; 2], [169; 2]]);
    }
}

#[test]
fn a_short_turn_is_one_window_while_a_snapshot_is_near() {
    let [_, settings, _] = models(settings(1));
    let (rig, prompt) = (&mut Rig::new(settings, 1), &mut toy::text(1, 230));
    rig.converse_at_leisure(prompt);
    let chunks = [40, 40, 40].map(|new_tokens| {
        rig.records.clear();
        prompt.extend(toy::text(2, new_tokens));
        rig.converse_at_leisure(prompt);
        Vec::from_iter(rig.records.iter().map(|record| record.prefill_tokens).filter(|&tokens| tokens > 0))
    });
    // The first passes 256. The last ends at 380, and its answer leaves a snapshot at 384.
    assert_eq!(chunks, [[41]; 3]);
    prompt[381] = (prompt[381] + 1) % 8;
    assert_eq!(rig.converse_at_leisure(&mut prompt[..383].to_vec()), 128);
}

#[test]
fn a_tail_never_skips_the_snapshot_that_a_changed_answer_would_need() {
    // Without parking, an answer leaves no snapshots.
    let rig = &mut Rig::new(recurrent(Settings { context_tokens: 1024, ..settings(1) }), 1);
    let prompt = &mut toy::text(1, 150);
    rig.converse(prompt, |prompt| turn(prompt, 280));
    prompt.extend(toy::text(2, 20));
    assert_eq!(rig.converse_at_leisure(&mut prompt.clone()), 128);
    prompt[400] = (prompt[400] + 1) % 8;
    assert_eq!(rig.converse_at_leisure(prompt), 384);
}
