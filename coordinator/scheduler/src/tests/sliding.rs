//! Sliding pages: how few a request holds, and where a prompt resumes.

use terrace_board::Geometry;
use terrace_ids::WorkerId;
use terrace_interface::Request;

use super::{Rig, copying, sampled, settings, sliding, toy};
use crate::Settings;

/// A context of 16 pages, which windows of `window_tokens` see two pages of.
fn long(stages: usize, window_tokens: usize) -> Settings {
    let geometry = Geometry { window_tokens, ..settings(stages).geometry };
    let usual = Settings::new(geometry, 2048, 40);
    sliding(2, Settings { parallel: 2, spec_min_p: 0.0, ..usual })
}

/// Checks the answer to a prompt, and returns its cached tokens.
fn ask(rig: &mut Rig, prompt: &[u32], turn_boundaries: &[usize]) -> usize {
    let request =
        || Request { prompt: prompt.into(), turn_boundaries: turn_boundaries.into(), ..sampled(1, 0, 8) };
    let id = rig.submit(request());
    rig.run();
    rig.assert_answered(id, request())
}

#[test]
fn requests_of_any_length_share_a_few_slots() {
    for stages in [1, 2] {
        let settings = long(stages, 48);
        assert_eq!(settings.state_slots, 9);
        Rig::new(settings, 1)
            .serve(|| [sampled(1, 1500, 150), copying(sampled(2, 0, 700)), sampled(3, 900, 20)]);
    }
}

#[test]
fn one_chunk_leaves_a_snapshot_at_each_checkpoint() {
    let (rig, text) = (&mut Rig::new(long(1, 2048), 1), toy::text(1, 1500));
    assert_eq!(ask(rig, &text, &[400, 900]), 0);
    assert_eq!(rig.window_sizes()[0], 1500);
    let parting_at = |tokens: usize| [&text[..tokens], &toy::text(2, 30)].concat();
    assert_eq!([1408, 1000, 500, 300].map(|tokens| ask(rig, &parting_at(tokens), &[])), [1408, 896, 384, 0]);
}

#[test]
fn a_chunk_is_cut_to_the_slots() {
    let mut rig = Rig::new(Settings { state_slots: long(1, 512).state_slots, ..long(1, 2048) }, 1);
    rig.serve(|| [sampled(1, 1536, 4)]);
    assert_eq!(rig.window_sizes()[..3], [512; 3]);
}

#[test]
fn snapshots_come_back_from_ram() {
    let rig = &mut Rig::new(Settings { parked_pages: 40, parked_states: 16, ..long(2, 512) }, 1);
    let prompts = [toy::text(1, 200), toy::text(2, 1000)];
    assert_eq!(prompts.each_ref().map(|prompt| ask(rig, prompt, &[])), [0, 0]);
    rig.kill(WorkerId::Stage(1), false);
    assert_eq!(prompts.each_ref().map(|prompt| ask(rig, prompt, &[])), [128, 896]);
}
