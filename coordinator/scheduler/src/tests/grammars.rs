//! Grammars that keep up with the windows, that are slow, that fail, or that leave most tokens alone.

use terrace_ids::WorkerId;
use terrace_interface::{Constraint, Error, Output, Request, TokenSet};
use terrace_residency::Policy;

use super::{
    Masks, Rig, constrained, copying, greedy, penalized, recurrent, sampled, settings, sliding, toy,
};
use crate::Settings;

/// With one stage: plain, recurrent and sliding caches, each with and without a draft layer.
fn one_stage() -> impl Iterator<Item = Settings> {
    let caches = [settings(1), recurrent(settings(1)), sliding(1, settings(1))].into_iter();
    caches.flat_map(|settings| {
        [false, true].map(|has_draft_layer| Settings { has_draft_layer, ..settings.clone() })
    })
}

fn queued_ahead(rig: &Rig) -> usize {
    rig.windows
        .iter()
        .filter(|window| window.sequences.iter().all(|scheduled| scheduled.follows.is_some()))
        .count()
}

#[test]
fn masks_that_come_in_time_cost_no_window_and_no_round_trip() {
    for settings in one_stage() {
        let mut rig = Rig::new(Settings { spec_tokens: 1, ..settings }, 1);
        rig.runs_after_reports = true;
        rig.serve(|| [constrained(1, 5, 200)]);
        assert_eq!((rig.windows.len(), queued_ahead(&rig), rig.masked_rows), (200, 199, 200));
    }
}

#[test]
fn the_rows_of_drafts_get_their_masks_too() {
    for settings in one_stage() {
        let mut rig = Rig::new(Settings { spec_min_p: 0.0, ..settings }, 1);
        rig.runs_after_reports = true;
        rig.serve(|| [copying(constrained(1, 0, 200))]);
        let windows = rig.status().windows;
        assert!(windows.accepted > 30 && rig.masked_rows >= 200, "{windows:?} {}", rig.masked_rows);
        assert_eq!((windows.rolled_back, windows.aborted), (0, 0));
    }
}

#[test]
fn late_masks_cost_their_own_request_only_where_they_change_a_token() {
    for settings in one_stage() {
        let refuted = |request: &dyn Fn() -> Request| {
            let mut rig = Rig::new(settings.clone(), 1);
            rig.masks = Masks::Late;
            rig.serve(|| [request()]);
            rig.status().windows.rolled_back
        };
        // The model never chooses that token anyway.
        assert_eq!(
            refuted(&|| Request { constraint: Some(Box::new(Never(toy::NAN_TOKEN))), ..greedy(1, 5, 200) }),
            0
        );
        assert!(refuted(&|| copying(constrained(1, 0, 200))) > 20);
    }
}

/// Each answer is held against the toy model's, which knows no windows.
#[test]
fn an_answer_depends_on_no_late_mask_no_draft_no_other_request_and_no_kill() {
    let requests = |seed| {
        let mut argmax = copying(constrained(seed + 1, 0, 90));
        argmax.sampling = greedy(0, 0, 0).sampling;
        [copying(constrained(seed, 0, 150)), argmax, constrained(seed, 120, 40), sampled(seed, 5, 60)]
    };
    let two_stages = [settings(2), recurrent(settings(2)), sliding(1, settings(2))];
    let (mut masked_rows, mut rolled_back, mut accepted) = (0, 0, 0);
    for (settings, seed) in
        one_stage().chain(two_stages).flat_map(|each| std::iter::repeat_n(each, 8)).zip(0..)
    {
        let workers = settings.geometry.stages + 2;
        let mut rig = Rig::new(
            Settings { spec_min_p: [0.0, settings.spec_min_p][seed as usize % 2], ..settings },
            seed,
        );
        let ids = rig.submit_all(requests(seed));
        while rig.step() {
            match rig.below(300) {
                0 => {
                    let worker = WorkerId::from_index(rig.below(workers));
                    rig.kill(worker, false);
                }
                1..30 => rig.masks = [Masks::Quick, Masks::Slow, Masks::Late][rig.below(3)],
                _ => {}
            }
        }
        ids.into_iter().zip(requests(seed)).for_each(|(id, request)| _ = rig.assert_answered(id, request));
        let windows = rig.status().windows;
        masked_rows += u64::from(rig.masked_rows);
        rolled_back += windows.rolled_back;
        accepted += windows.accepted;
    }
    assert!(masked_rows.min(rolled_back).min(accepted) > 500, "{masked_rows} {rolled_back} {accepted}");
}

#[test]
fn where_hit_counts_are_to_be_repeatable_no_window_rests_on_a_pick() {
    for masks in [Masks::Quick, Masks::Late, Masks::Slow] {
        let policy = Policy { wait: true, ..Policy::default() };
        let mut rig = Rig::with_policy(Settings { spec_tokens: 1, ..settings(1) }, policy, 1);
        rig.masks = masks;
        rig.serve(|| [constrained(1, 5, 100)]);
        assert_eq!(rig.windows.len(), 100);
    }
}

struct Never(u32);

impl Constraint for Never {
    fn mask(&mut self, allowed: &mut TokenSet) -> Result<(), Error> {
        allowed.remove(self.0);
        Ok(())
    }

    fn accept(&mut self, _token: u32) -> Result<(), Error> {
        Ok(())
    }
}

#[test]
fn another_request_is_queued_ahead_in_every_window_whatever_a_grammar_does() {
    for settings in one_stage() {
        for masks in [Masks::Quick, Masks::Late, Masks::Slow, Masks::Stuck] {
            let mut rig = Rig::new(Settings { spec_tokens: 1, ..settings.clone() }, 1);
            rig.masks = masks;
            let ids = rig.submit_all([greedy(2, 5, 100), constrained(1, 5, 300)]);
            rig.run_until(|rig| matches!(rig.outputs[&ids[0]].last(), Some(Output::Finished { .. })));
            rig.assert_answered(ids[0], greedy(2, 5, 100));
            // It is in each of the first 100 windows, and only it has no logits.
            let own =
                rig.windows[..100].iter().flat_map(|window| &window.sequences).filter(|own| !own.logits);
            assert_eq!(own.filter(|own| own.follows.is_some()).count(), 99);
        }
    }
}

#[test]
fn a_repetition_penalty_sends_a_bit_for_each_token_of_the_vocabulary_and_the_answer_alone() {
    let mut rig = Rig::new(Settings { spec_tokens: 1, ..settings(1) }, 1);
    rig.serve(|| [penalized(1, 400, 8)]);
    let sampling = rig.windows.iter().filter_map(|window| window.sequences[0].sampling.clone());
    let sent: Vec<_> = sampling.map(|sampling| sampling.penalties.unwrap()).collect();
    assert_eq!(sent.len(), 8);
    for (answer_tokens, penalties) in sent.into_iter().enumerate() {
        assert!(penalties.seen.len() <= answer_tokens);
        assert_eq!(penalties.prompt.unwrap().words.len(), toy::VOCAB.div_ceil(32));
    }
}

#[test]
fn a_stuck_mask_holds_up_no_other_request_and_changes_no_token() {
    for settings in [settings(1), settings(2), recurrent(settings(1)), recurrent(settings(2))] {
        for loses_stage in [false, true] {
            let mut rig = Rig::new(Settings { spec_min_p: 0.0, ..settings.clone() }, 1);
            let id = rig.submit(copying(constrained(1, 0, 60)));
            rig.run_until(|rig| rig.outputs[&id].len() >= 3);
            rig.masks = Masks::Stuck;
            rig.run();
            let stuck_at = rig.outputs[&id].len();
            if loses_stage {
                rig.kill(WorkerId::Stage(0), false);
            }
            rig.serve(|| [2, 3, 4, 5].map(|seed| sampled(seed, 20, 30)));
            assert_eq!(rig.outputs[&id].len(), stuck_at);
            rig.masks = Masks::Slow;
            rig.run();
            rig.assert_answered(id, copying(constrained(1, 0, 60)));
        }
    }
}

#[derive(Clone, Copy)]
enum Broken {
    Mask,
    Accept,
    AllowsNothing,
    Panics,
}

impl Constraint for Broken {
    fn mask(&mut self, allowed: &mut TokenSet) -> Result<(), Error> {
        match self {
            Self::Mask => return Err(Error::Invalid("too complex".into())),
            Self::AllowsNothing => allowed.intersect(&[]),
            Self::Panics => std::panic::resume_unwind(Box::new(())),
            Self::Accept => {}
        }
        Ok(())
    }

    fn accept(&mut self, _token: u32) -> Result<(), Error> {
        Err(Error::Invalid("stuck".into()))
    }
}

#[test]
fn a_grammars_error_fails_its_request_and_evicts_no_prefix() {
    for broken in [Broken::Mask, Broken::Accept, Broken::AllowsNothing, Broken::Panics] {
        for settings in [settings(1), recurrent(settings(1))] {
            let mut rig = Rig::new(Settings { parked_pages: 8, parked_states: 4, ..settings }, 1);
            let failed = rig.submit(Request { constraint: Some(Box::new(broken)), ..greedy(1, 270, 9) });
            rig.run();
            assert!(matches!(rig.outputs[&failed][..], [Output::Failed(_)]));
            for _ in ["from the stage", "from the parking memory"] {
                let id = rig.submit(greedy(1, 270, 9));
                rig.run();
                assert_eq!(rig.assert_answered(id, greedy(1, 270, 9)), 256);
                rig.kill(WorkerId::Stage(0), false);
            }
        }
    }
}

/// Leaves this many tokens alone, and then allows only token 5.
struct Budget(usize);

impl Constraint for Budget {
    fn mask(&mut self, allowed: &mut TokenSet) -> Result<(), Error> {
        if self.0 == 0 {
            allowed.intersect(&[1 << 5]);
        }
        Ok(())
    }

    fn accept(&mut self, _token: u32) -> Result<(), Error> {
        self.0 = self.0.saturating_sub(1);
        Ok(())
    }

    fn free_tokens(&self) -> usize {
        self.0
    }
}

#[test]
fn free_tokens_need_no_masks() {
    let request =
        |free| copying(Request { constraint: Some(Box::new(Budget(free))), ..constrained(1, 0, 50) });
    let mut rig = Rig::new(Settings { spec_tokens: 1, ..settings(1) }, 1);
    rig.runs_after_reports = true;
    rig.serve(|| [request(40)]);
    assert_eq!((queued_ahead(&rig), rig.masked_rows), (49, 10));
    for (stages, free) in [1, 2].into_iter().flat_map(|stages| (0..20).map(move |free| (stages, free))) {
        Rig::new(Settings { spec_min_p: 0.0, ..settings(stages) }, 1).serve(|| [request(free)]);
    }
}
