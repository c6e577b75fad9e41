//! What can be checked without a card. The cases run on one in the tests of `terrace-gpu-worker`.

use std::collections::HashSet;
use std::sync::Arc;

use terrace_format::TensorType;
use terrace_program::{PassKind, WindowLimits};
use terrace_scalar::cases::{self, Case};

use crate::fuse::{Op, fuse};
use crate::{LoweredStage, LoweredTower, Unit, module, nvrtc};

fn units_of(cases: Vec<Case>) -> Vec<Unit> {
    let limits =
        WindowLimits { tokens: 300, outputs: 300, context_tokens: 300, resident_pages: 2, ram_pages: 1 };
    let units =
        cases.into_iter().flat_map(|case| LoweredStage::new(&Arc::new(case.program), limits, case.kv).units);
    let mut units = Vec::from_iter(units.collect::<HashSet<_>>());
    units.sort_by_key(|unit| (unit.source.name, unit.types.clone(), unit.constants.clone()));
    units
}

/// Each source is compiled for each architecture. Its variants, such as KV types and weight types, are shared out
/// among the architectures, since compiling takes minutes.
#[test]
#[ignore = "needs NVRTC"]
fn compiles_for_every_architecture() {
    const CAPABILITIES: [u32; 4] = [75, 86, 90, 120];
    let mut jobs = Vec::new();
    for units in units_of(cases::all()).chunk_by(|a, b| a.source == b.source) {
        for (turn, capability) in CAPABILITIES.into_iter().enumerate() {
            let chosen: Vec<_> = if units[0].source.name == "project" {
                // One unit with several types stands for the many with one type. Its rows are whole blocks of any.
                let types = TensorType::ALL.into_iter().skip(turn).step_by(CAPABILITIES.len());
                let (floats, quantized): (Vec<_>, Vec<_>) = types.partition(|ty| ty.is_float());
                let with = |types: Vec<TensorType>| {
                    let is_like =
                        |unit: &&Unit| unit.types == types[..1] && unit.constants.contains(&("COLS", 2048));
                    let like = units.iter().find(is_like).unwrap().clone();
                    Unit { types, ..like }
                };
                [floats, quantized].into_iter().filter(|types| !types.is_empty()).map(with).collect()
            } else {
                let count = if units[0].types.is_empty() { 2 } else { 1 };
                let all = CAPABILITIES.len() * count;
                let nth =
                    |index: usize| units[(index * CAPABILITIES.len() + turn) * units.len() / all].clone();
                let mut chosen: Vec<_> = (0..count).map(nth).collect();
                chosen.dedup();
                chosen
            };
            jobs.extend(chosen.into_iter().map(|unit| (unit, capability)));
        }
    }
    let compile = |(unit, capability): &(Unit, u32)| {
        let cubin = nvrtc::compile(&unit.text(), *capability)?;
        let has = |name: &&str| cubin.windows(name.len()).any(|bytes| bytes == name.as_bytes());
        anyhow::ensure!(
            cubin.starts_with(b"\x7fELF") && unit.kernels.iter().all(has),
            "{} lacks a kernel",
            unit.source.name
        );
        Ok(())
    };
    terrace_parallel::spread(jobs.iter(), |_| true, compile).unwrap_or_else(|error| panic!("{error}"));
}

/// Its code has two forms: for sm_75, and for all later cards.
#[test]
#[ignore = "needs NVRTC"]
fn the_tower_compiles_for_every_architecture() {
    let cases = cases::towers().into_iter().filter(|case| case.name.contains("72"));
    let jobs = cases
        .zip([90, 75])
        .flat_map(|(case, card)| LoweredTower::units(&case.tower).into_iter().map(move |unit| (unit, card)));
    let jobs = Vec::from_iter(jobs);
    assert_eq!(jobs.len(), 4);
    let compile = |(unit, capability): &(Unit, u32)| nvrtc::compile(&unit.text(), *capability).map(drop);
    terrace_parallel::spread(jobs.iter(), |_| true, compile).unwrap_or_else(|error| panic!("{error:#}"));
}

#[test]
#[ignore = "needs NVRTC"]
fn a_damaged_cache_file_is_compiled_again() {
    let folder = tempfile::tempdir().unwrap();
    let source = "extern \"C\" __global__ void nothing() {}";
    let cubin = module::cached(source, 86, folder.path()).unwrap();
    let path = folder.path().read_dir().unwrap().next().unwrap().unwrap().path();
    let whole = std::fs::read(&path).unwrap();
    std::fs::write(&path, &whole[..whole.len() / 2]).unwrap();
    assert_eq!(module::cached(source, 86, folder.path()).unwrap(), cubin);
    assert_eq!(std::fs::read(&path).unwrap(), whole);
}

#[test]
fn a_layers_steps_are_fused() {
    let [Case { program, .. }, _] = cases::two_banks();
    let steps_by_op = |kind| {
        Vec::from_iter(fuse(&program, program.steps(kind).unwrap()).iter().map(|(_, steps)| steps.len()))
    };
    // Two inputs; for each layer its routers, its routing and experts, and their sum onto the residual; the logits.
    assert_eq!(steps_by_op(PassKind::Main), [1, 1, 1, 2, 2, 1, 2, 2, 1]);
    assert_eq!(steps_by_op(PassKind::Forecasting), [1, 1, 2, 2, 2, 1, 2, 2, 1]);
}

#[test]
fn attention_whose_result_is_not_read_only_stores() {
    let case = cases::attention().remove(0);
    let only_stores = |kind| {
        let ops = fuse(&case.program, case.program.steps(kind).unwrap());
        ops.iter().any(|(op, _)| matches!(op, Op::StoreHeads(_)))
    };
    assert_eq!([PassKind::Main, PassKind::KvOnly].map(only_stores), [false, true]);
}

#[test]
fn a_norm_is_fused_into_a_router() {
    let cases = cases::residual().into_iter().filter(|case| case.name.contains("before a router"));
    let is_fused = |case: Case| {
        fuse(&case.program, case.steps()).iter().any(|(op, _)| matches!(op, Op::NormAndProjections(..)))
    };
    assert_eq!(Vec::from_iter(cases.map(is_fused)), [true; 3]);
}
