//! Each case must come close to the reference, and give the same bits however its tokens are cut into windows, on any
//! number of threads and at any SIMD level.

use std::collections::BTreeMap;

use terrace_format::KvType;
use terrace_ids::{PAGE_TOKENS, STATE_DRAFTS};
use terrace_program::steps::InputSource;
use terrace_program::{PassKind, Sequence, Step};
use terrace_scalar::cases::{self, Case};
use terrace_scalar::{assert_close, assert_same_bits};

use crate::harness::{Harness, MOST_DRAFTS, Token};
use crate::targets::{Target, compile_for_the_card};

/// How the first prompt is cut into windows.
#[derive(Debug)]
struct Schedule {
    /// The numbers of tokens, over and over.
    windows: &'static [usize],
    /// The second prompt comes before the first in each window, and the first ends in drafts. The last of those are rejected.
    is_crowded: bool,
}

const WHOLE: Schedule = Schedule { windows: &[usize::MAX], is_crowded: false };

/// On both sides of the sizes at which kernels change their form, and of a page's end.
const CUT: [Schedule; 2] = [
    Schedule { windows: &[1, 1, 2, 3, 4, 8, 16, 17, 1, 33, 41, 1, 1, 126, 1, 1], is_crowded: false },
    Schedule { windows: &[1, 3, 7, 15, 100, 1, 1, 5], is_crowded: true },
];

/// The first prompt's result rows, by position.
fn run(harness: &mut Harness<'_>, schedule: &Schedule) -> BTreeMap<usize, Vec<f32>> {
    let (length, pages) = (harness.case.tokens(), harness.setup.sizes.pages as u32);
    let gathers = harness.case.steps().iter().any(|step| matches!(step, Step::Gather(_)));
    let page_lists = [0, 1].map(|prompt| Vec::from_iter((prompt..pages).step_by(2)));
    // Sliding pages lie in state slots, under other numbers than the paged caches'.
    let slot_lists =
        [0, 1].map(|prompt| Vec::from_iter((prompt..harness.setup.sizes.states as u32).step_by(2).rev()));
    let earlier_pages = Some(harness.case.program.tables.sliding_pages()).filter(|&pages| pages > 0);
    let (mut rows, mut states, mut position) = (BTreeMap::new(), [(None, 0); 2], 0);
    for (number, &size) in schedule.windows.iter().cycle().enumerate() {
        let count = size.min(length - position);
        if count == 0 {
            break;
        }
        let (mut sequences, mut tokens) = (Vec::new(), Vec::new());
        for prompt in (0..=usize::from(schedule.is_crowded)).rev() {
            let (rejected, right) = if schedule.is_crowded && prompt == 0 {
                (MOST_DRAFTS, (count - 1).min(STATE_DRAFTS - MOST_DRAFTS))
            } else {
                (0, 0)
            };
            let pages = &page_lists[prompt][..(position + count + rejected).div_ceil(PAGE_TOKENS)];
            // Each prompt has two state slots, and writes them in turn.
            let (keep, drafts) = (Some((2 * prompt + number % 2) as u32), right + rejected);
            let (state, accepted) = std::mem::replace(&mut states[prompt], (keep, right));
            let seen = |earlier| (position / PAGE_TOKENS).saturating_sub(earlier)..pages.len();
            sequences.push(Sequence {
                position,
                tokens: count + rejected,
                pages,
                sliding_pages: earlier_pages.map_or(&[], |earlier| &slot_lists[prompt][seen(earlier)]),
                state,
                accepted,
                keep,
                drafts,
                ..Sequence::default()
            });
            let own = (position..position + count).map(|position| (prompt, position));
            let token =
                |(prompt, position)| Token { prompt, position, is_output: !gathers || position % 3 == 1 };
            tokens.extend(own.chain((0..rejected).map(|draft| (1, draft))).map(token));
        }
        harness.next_window();
        let results = harness.run(PassKind::Main, sequences, &tokens);
        let outputs = tokens.iter().filter(|token| token.is_output).zip(results.rows);
        rows.extend(outputs.filter(|(token, _)| token.prompt == 0).map(|(token, row)| (token.position, row)));
        position += count;
    }
    assert_eq!(rows.len(), if gathers { (length + 1) / 3 } else { length });
    rows
}

/// The first target's result is compared with the reference's, and all others with that. Returns its largest error.
fn check(case: &Case, targets: &[Target]) -> f32 {
    let (expected, mut first, mut largest) = (case.expected(), None::<BTreeMap<_, Vec<f32>>>, 0f32);
    for &target in targets {
        let harness = &mut Harness::new(case, target);
        // The cut schedules come first, while the caches still hold NaN.
        for schedule in CUT.iter().rev().chain([&WHOLE]) {
            let rows = run(harness, schedule);
            for (position, row) in &rows {
                let label = format_args!("{}, token {position}, on {target:?} in {schedule:?}", case.name);
                match &first {
                    Some(first) => assert_same_bits(row, &first[position], label),
                    None if case.tolerance == 0.0 => assert_same_bits(row, &expected[*position], label),
                    None => {
                        largest = largest.max(assert_close(row, &expected[*position], case.tolerance, label))
                    }
                }
            }
            first.get_or_insert(rows);
        }
    }
    largest
}

fn check_all(cases: &[Case], targets: impl Fn(&Case) -> Vec<Target>) {
    for case in cases {
        let error = check(case, &targets(case));
        if case.tolerance > 0.0 {
            println!("{error:.1e} of {:.0e}: {}", case.tolerance, case.name);
        }
    }
}

macro_rules! families {
    ($($family:ident),*) => {
        mod host {$(
            #[test]
            fn $family() {
                super::check_all(&super::cases::$family(), |_| vec![super::Target::AVX2, super::Target::SCALAR]);
            }
        )*}

        mod gpu {$(
            #[test]
            #[ignore = "needs an NVIDIA card"]
            fn $family() {
                super::check_on_the_card(&super::cases::$family());
            }
        )*}
    };
}

families!(products, residual, attention, recurrent, experts);

fn check_on_the_card(cases: &[Case]) {
    compile_for_the_card(cases);
    check_all(cases, |_| Target::CARDS.to_vec());
}

#[test]
#[ignore = "needs a CPU with AVX-512 VNNI"]
fn avx512() {
    check_all(&cases::all(), |_| vec![Target::AVX512, Target::AVX2]);
}

mod snapshots {
    use super::*;

    /// From a large window, and from a small one.
    fn a_prompt_goes_on_from_a_snapshot_with_the_same_bits(target: Target) {
        for case in cases::recurrent() {
            let (harness, length) = (&mut Harness::new(&case, target), case.tokens());
            let (expected, pages) =
                (run(harness, &WHOLE), Vec::from_iter(0..length.div_ceil(PAGE_TOKENS) as u32));
            let mut run = |positions: std::ops::Range<usize>, state, keep, snapshot_slots: &[u32]| {
                let sequence = Sequence {
                    position: positions.start,
                    tokens: positions.len(),
                    pages: &pages[..positions.end.div_ceil(PAGE_TOKENS)],
                    state,
                    keep: Some(keep),
                    snapshot_slots,
                    snapshot_positions: &[PAGE_TOKENS as u32][..snapshot_slots.len()],
                    ..Sequence::default()
                };
                let token = |position| Token { prompt: 0, position, is_output: true };
                harness.next_window();
                let rows = harness
                    .run(PassKind::Main, vec![sequence], &Vec::from_iter(positions.clone().map(token)))
                    .rows;
                for (position, row) in positions.zip(rows) {
                    assert_same_bits(
                        &row,
                        &expected[&position],
                        format_args!("{}, token {position}", case.name),
                    );
                }
            };
            run(0..PAGE_TOKENS - 2, None, 0, &[]);
            run(PAGE_TOKENS - 2..PAGE_TOKENS + 1, Some(0), 1, &[4]);
            run(PAGE_TOKENS + 1..length, Some(1), 2, &[]);
            run(0..length, None, 0, &[5]);
            [4, 5].into_iter().for_each(|slot| run(PAGE_TOKENS..length, Some(slot), 1, &[]));
        }
    }

    crate::on_each_device!(a_prompt_goes_on_from_a_snapshot_with_the_same_bits);
}

#[test]
fn on_the_cpu_a_nan_reaches_the_later_tokens_only() {
    for mut case in cases::attention().into_iter().take(KvType::ALL.len()) {
        let width = case.program.input_width(InputSource::Residual);
        case.prompts[0].inputs[InputSource::Residual as usize][200 * width] = f32::NAN;
        for (position, row) in run(&mut Harness::new(&case, Target::AVX2), &WHOLE) {
            assert!(
                row.iter().all(|value| value.is_nan() == (position >= 200)),
                "{}, token {position}",
                case.name
            );
        }
    }
}
