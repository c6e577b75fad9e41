use terrace_format::{ExpertLayout, Formats, KvType, Shape, TensorType};

use crate::passes::{Group, ScratchPlan, banks_of, leading_projections};
use crate::steps::{Convolution, InputSource, Logits, NgramMix, RmsNorm, RoutingRule};
use crate::{Builder, CacheElement, CacheKind, PassKind, Program, Step, ValueId};

const HIDDEN: usize = 64;

fn shape(ty: TensorType, rows: usize) -> Shape {
    Shape { ty, rows, cols: HIDDEN }
}

fn norm(builder: &mut Builder) -> RmsNorm {
    RmsNorm { weights: builder.vector(HIDDEN), size: HIDDEN, epsilon: 1e-6 }
}

/// A layer for each letter: `D` is dense, `E` has experts, and `R` is recurrent.
fn add_layer(builder: &mut Builder, kind: char) {
    let (residual, norm, square) = (builder.residual(), norm(builder), shape(TensorType::Q8_0, HIDDEN));
    let (input, layout) = (builder.norm(residual, norm), ExpertLayout::new(square, square, square));
    let result = if kind == 'E' {
        let (router, bank) = (builder.matrix(shape(TensorType::F32, 8)), builder.bank(8, layout));
        let logits = builder.project(input, router);
        let picks = builder.route(logits, 2, RoutingRule::SOFTMAX);
        let experts = builder.experts(input, picks, bank);
        builder.combine(experts, None)
    } else {
        if kind == 'R' {
            let convolution = Convolution { weights: builder.vector(2 * HIDDEN), taps: 2, dilation: 1 };
            let cache = builder.cache(CacheKind::State, CacheElement::Words(HIDDEN));
            let (key_norm, query_norm, convolution_norm, keys, value) = (norm, norm, norm, input, input);
            builder.push(NgramMix {
                residual,
                keys,
                value,
                key_norm,
                query_norm,
                convolution_norm,
                convolution,
                cache,
            });
        }
        let mlp = builder.mlp(layout);
        builder.feed_forward(input, mlp)
    };
    builder.add_residual(residual, result, None, 1.0);
}

fn program(layers: &str, draft: &str) -> Program {
    let mut builder = Builder::new(HIDDEN);
    for kind in layers.chars() {
        builder.begin_layer();
        add_layer(&mut builder, kind);
    }
    builder.begin_head();
    let (output, rows) = (builder.matrix(shape(TensorType::F32, 32)), builder.gather(builder.residual()));
    let input = builder.project(rows, output);
    builder.push(Logits::of(input));
    builder.begin_draft();
    draft.chars().for_each(|kind| add_layer(&mut builder, kind));
    builder.finish()
}

#[test]
fn banks_are_numbered_apart_from_layers() {
    let program = program("DEDE", "E");
    assert_eq!(Vec::from_iter(program.tables.banks.iter().map(|bank| bank.layer)), [1, 3, 4]);
    assert_eq!([0..1, 0..3, 2..5].map(|layers| program.banks_in(layers)), [0..0, 0..1, 1..3]);
    assert_eq!([&program.main[..], &program.draft, program.layer(0)].map(banks_of), [0..2, 2..3, 0..0]);
}

#[test]
fn a_value_is_made_in_the_formats_that_its_readers_need() {
    let program = program("DE", "");
    let formats = |layer| {
        let Step::Norm(norm) = program.layer(layer)[0] else { panic!("no norm") };
        program.tables[norm.out].formats()
    };
    assert_eq!([0, 1].map(formats), [false, true].map(|floats| Formats { blocks: true, floats }));
}

#[test]
fn a_product_is_quantized_by_a_step_of_its_own_only_for_a_quantized_matrix() {
    let quantize_steps = |ty| {
        let mut builder = Builder::new(HIDDEN);
        builder.begin_layer();
        let matrix = builder.matrix(shape(ty, HIDDEN));
        let input = builder.input(InputSource::NgramRows, HIDDEN);
        let product = builder.project(input, matrix);
        builder.project(product, matrix);
        builder.begin_head();
        builder.finish().main.iter().filter(|step| matches!(step, Step::Quantize(_))).count()
    };
    assert_eq!([TensorType::Q8_0, TensorType::F32].map(quantize_steps), [1, 0]);
}

#[test]
fn stages_share_out_the_weights_and_caches() {
    let program = program("RERE", "RE");
    let [first, last, whole] = [0..1, 1..5, 0..5].map(|layers| program.stage(layers));
    assert!(matches!(first.steps(PassKind::Main).unwrap(), [Step::Input(_), .., Step::HandOver(_)]));
    assert!(matches!(last.steps(PassKind::Main).unwrap(), [Step::Input(_), .., Step::Logits(_)]));
    assert_eq!((first.passes.len(), first.carried, last.carried), (1, None, Some(program.residual)));
    assert_eq!(first.trunk().len() + last.trunk().len(), program.tables.weights.len());
    assert_eq!(first.trunk_bytes() + last.trunk_bytes(), whole.trunk_bytes());
    assert_eq!([first.caches().len(), last.caches().len()], [1, 2]);
    assert_eq!(program.cache_bytes(CacheKind::State, 1..5, KvType::F16), 2 * 4 * HIDDEN);
    assert!(matches!(
        last.steps(PassKind::DraftKvOnly).unwrap(),
        [Step::Norm(_), Step::NgramMix(_), Step::Gather(_), Step::HandOver(_)]
    ));
}

#[test]
fn without_outputs_a_pass_ends_at_its_last_cache_unless_the_residual_goes_on() {
    let (plain, drafting) = (program("RERE", ""), program("RERE", "RE"));
    let stage = plain.stage(0..4);
    let storing = stage.steps(PassKind::KvOnly).unwrap();
    assert!(stage.steps(PassKind::Main).unwrap().starts_with(storing));
    assert!(matches!(storing, [.., Step::NgramMix(_)]));
    assert_eq!(banks_of(storing), 0..1);
    assert!(
        [plain.stage(0..2), drafting.stage(0..5)].iter().all(|stage| stage.steps(PassKind::KvOnly).is_none())
    );
}

#[test]
fn each_bank_but_a_stages_last_forecasts_the_next() {
    let stage = program("EDEE", "E").stage(0..5);
    let steps = stage.steps(PassKind::Forecasting).unwrap();
    let forecasts = steps.iter().filter_map(|step| match step {
        Step::Experts(experts) => Some(experts.forecast.map(|forecast| forecast.bank)),
        _ => None,
    });
    assert_eq!(Vec::from_iter(forecasts), [Some(1), Some(2), None]);
    let [own, early] = leading_projections(&steps[2..])[..] else {
        panic!("the routers are not side by side")
    };
    assert!(
        own.matrix != early.matrix
            && steps
                .iter()
                .skip(4)
                .any(|step| matches!(step, Step::Project(later) if later.matrix == early.matrix))
    );
    assert!(program("DE", "").stage(0..2).steps(PassKind::Forecasting).is_none());
}

#[test]
fn values_share_scratch_only_while_their_lifetimes_do_not_meet() {
    let value_bytes = |value: ValueId| 1000 + 300 * (value.0 % 4);
    let plan_of = |steps: &[Step], carried, group_steps| {
        let groups: Vec<_> =
            steps.chunks(group_steps).map(|steps| Group { steps, workspace_bytes: 700 }).collect();
        ScratchPlan::new(&groups, carried, value_bytes)
    };
    let stage = program(&"ERD".repeat(10), "R").stage(0..31);
    for (kind, steps) in &stage.passes {
        for group_steps in 1..4 {
            let plan = plan_of(steps, stage.carried, group_steps);
            assert!(plan.bytes < 16_000, "{kind:?} takes {} bytes", plan.bytes);
            assert_eq!(plan.range(ValueId(0)), Some(0..1000));
            // Each byte remembers the value that was last written to it.
            let mut owners = vec![None; plan.bytes];
            owners[..1000].fill(stage.carried);
            for (group, workspace) in steps.chunks(group_steps).zip(&plan.workspaces) {
                let operands = || group.iter().flat_map(Step::operands);
                for value in operands().filter_map(|operand| operand.value_written()) {
                    owners[plan.range(value).unwrap_or_default()].fill(Some(value));
                }
                owners[workspace.clone()].fill(None);
                for value in operands().filter_map(|operand| operand.value_read().or(operand.value_written()))
                {
                    assert!(
                        owners[plan.range(value).unwrap_or_default()]
                            .iter()
                            .all(|&owner| owner == Some(value))
                    );
                    assert!(
                        plan.range(value).map_or(group_steps > 1, |range| range.len() == value_bytes(value))
                    );
                }
            }
        }
    }
}
