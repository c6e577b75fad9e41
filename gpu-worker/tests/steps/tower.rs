//! Each of a vision tower's cases must come close to the reference, and give the same bits on any number of threads
//! and at any SIMD level, whatever its scratch memory held.

use std::time::Duration;

use terrace_device::{Buffer, Encoding, Scratch, Setup, Transfer};
use terrace_ids::Grid;
use terrace_scalar::cases::{self, TowerCase};
use terrace_scalar::{assert_close, assert_same_bits};

use crate::harness::Harness;
use crate::targets::Target;

/// Only `host` reads a tower's setup: for its threads.
fn setup(target: Target) -> Setup {
    let host = if let Target::Host { .. } = target { target } else { Target::AVX2 };
    Harness::new(&cases::residual()[0], host).setup
}

/// In scratch memory that holds NaN, and has room for a picture of `tokens`.
fn encode(
    case: &TowerCase,
    target: Target,
    setup: &Setup,
    grid: Grid,
    tokens: usize,
    goes_on: bool,
) -> Option<Vec<f32>> {
    let (device, tower) = (target.device(), &case.tower);
    let scratch_bytes = match target {
        Target::Host { .. } => terrace_host_device::tower_scratch_bytes(tower, tokens),
        Target::Card { .. } => terrace_cuda_device::tower_scratch_bytes(tower, tokens),
    };
    let (memory, junk) = (device.allocate(scratch_bytes).unwrap(), vec![0xff; scratch_bytes]);
    let (mut queue, mut runner) = (device.queue().unwrap(), device.tower(setup, tower).unwrap());
    // SAFETY: the scratch memory is new, and the vectors outlive their use.
    unsafe {
        let buffer = |bytes: &[u8]| Buffer::from_raw(bytes.as_ptr() as u64, bytes.len());
        queue.copy(Transfer::new(memory, buffer(&junk))).unwrap();
        assert!(queue.finish(Duration::from_secs(60)).unwrap());
        let (weights, pixels, scratch) =
            (buffer(&case.bytes), &case.pixels(grid), Scratch { tokens, memory });
        runner.encode(&Encoding { tower, weights, grid, pixels, scratch, goes_on: &|| goes_on }).unwrap()
    }
}

fn check(targets: &[Target]) {
    let setups = Vec::from_iter(targets.iter().map(|&target| setup(target)));
    for case in cases::towers() {
        let mut largest = 0f32;
        for grid in TowerCase::GRIDS {
            let expected = terrace_scalar::encode(&case.tower, &case.weights, grid, &case.pixels(grid));
            let first = encode(&case, targets[0], &setups[0], grid, grid.tokens(), true).unwrap();
            let label = format!("{}, {grid:?}", case.name);
            largest = largest.max(assert_close(&first, &expected, case.tolerance(), &label));
            for (&target, setup) in targets.iter().zip(&setups).skip(1) {
                let rows = encode(&case, target, setup, grid, grid.tokens() + 50, true).unwrap();
                assert_same_bits(&rows, &first, format_args!("{label}, on {target:?}"));
            }
        }
        println!("{largest:.1e} of {:.0e}: {}", case.tolerance(), case.name);
        assert_eq!(encode(&case, targets[0], &setups[0], TowerCase::GRIDS[1], 50, false), None);
    }
}

#[test]
fn host() {
    check(&[Target::AVX2, Target::SCALAR]);
}

#[test]
#[ignore = "needs a CPU with AVX-512 VNNI"]
fn avx512() {
    check(&[Target::AVX512, Target::AVX2]);
}

#[test]
#[ignore = "needs an NVIDIA card"]
fn gpu() {
    check(&Target::CARDS);
}
