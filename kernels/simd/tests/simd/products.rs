use terrace_scalar::cases::{self, assert_same_bits, random_values, random_weights};
use terrace_scalar::{ExpertLayout, Formats, Shape, TensorType, dequantize, expert, product, tile};
use terrace_simd::{ExpertJob, Kernels, Level, Prepared, Threads, Weights};

use crate::kernels;

fn prepared(kernels: &mut Kernels, x: &[f32], cols: usize, formats: Formats) -> Prepared {
    let mut prepared = Prepared::default();
    kernels.prepare((x, cols), None, formats, &mut prepared);
    prepared
}

/// Checks the products of some matrices of one width, end to end.
fn check(pools: &mut [Kernels], matrices: &[(Shape, &[u8])], x: &[f32]) {
    let tile_one = |&(shape, weights): &(Shape, &[u8])| {
        let mut tiled = vec![0; shape.tiled_bytes()];
        tile(shape, weights, &mut tiled);
        tiled
    };
    let tiled: Vec<_> = matrices.iter().map(tile_one).collect();
    let weights: Vec<_> =
        matrices.iter().zip(&tiled).map(|(&(shape, _), tiled)| Weights { shape, tiled }).collect();
    let (shape, formats) = (matrices[0].0, Formats::of(matrices.iter().map(|(shape, _)| shape.ty)));
    let row = |x| matrices.iter().flat_map(move |&(shape, weights)| product(shape, weights, x));
    let expected: Vec<f32> = x.chunks(shape.cols).flat_map(row).collect();
    for kernels in pools {
        let (input, mut actual) = (prepared(kernels, x, shape.cols, formats), vec![f32::NAN; expected.len()]);
        kernels.project(&weights, input.input(), &mut actual);
        assert_same_bits(&actual, &expected, format!("{shape:?} on {} threads", kernels.pool().threads()));
    }
}

pub fn products_match_the_reference(level: Level) {
    let pools = &mut [1, 3].map(|threads| kernels(level, threads));
    for (seed, (shape, tokens)) in (0..).zip(cases::products()) {
        check(pools, &[(shape, &random_weights(shape, seed))], &random_values(tokens * shape.cols, seed));
    }
    let shapes = [(TensorType::Q4K, 70), (TensorType::F16, 5), (TensorType::Q6K, 32)];
    let shapes = shapes.map(|(ty, rows)| Shape { ty, rows, cols: 256 });
    let weights = shapes.map(|shape| random_weights(shape, 5));
    let matrices: Vec<_> = shapes.into_iter().zip(weights.iter().map(Vec::as_slice)).collect();
    check(pools, &matrices, &random_values(300 * 256, 6));
}

/// Narrow integer sums would overflow first with each weight at its limit and each activation at ±127.
pub fn extreme_values_do_not_saturate(level: Level) {
    for ty in TensorType::ALL.into_iter().filter(|ty| !ty.is_float()) {
        // Runs of one byte push the weights to their limits. The ends of a block keep its scales finite.
        let shape = Shape { ty, rows: 256, cols: 256 };
        let mut weights = random_weights(shape, 7);
        for (row, byte) in weights.chunks_mut(shape.row_bytes()).zip(0..=u8::MAX) {
            for block in row.chunks_mut(ty.block_bytes()) {
                let (before, mut values) = (block.to_vec(), vec![0.0; ty.block_values()]);
                block[4..ty.block_bytes() - 2].fill(byte);
                dequantize(ty, block, &mut values);
                if !values.iter().all(|value| value.is_finite()) {
                    block.copy_from_slice(&before);
                }
            }
        }
        let x = [[1.0; 256], [-1.0; 256], [0.0; 256], [1e-39; 256]];
        // A lone token has kernels of its own.
        for x in [x.as_flattened(), &x[0], &x[1]] {
            check(&mut [kernels(level, 1)], &[(shape, &weights)], x);
        }
    }
}

fn random_expert(layout: &ExpertLayout, seed: u64) -> ([Vec<u8>; 3], Vec<u8>) {
    let matrices = [0, 1, 2].map(|index| random_weights(layout.shapes()[index], 3 * seed + index as u64));
    let mut blob = vec![0; layout.bytes];
    layout.tile(matrices.each_ref().map(Vec::as_slice), &mut blob);
    (matrices, blob)
}

pub fn experts_match_the_reference(level: Level) {
    const UNTOUCHED: f32 = -7.0;
    let pools = &mut [1, 5, 14].map(|threads| kernels(level, threads));
    for (layout, tokens) in cases::experts() {
        let (width, experts) = (layout.gate.cols, [1, 2].map(|seed| random_expert(&layout, seed)));
        let x = random_values(tokens * width, 8);
        // Of two ranks, one expert has the second of all tokens; the other the first of some, backwards.
        let pairs: [Vec<u32>; 2] = [
            (0..tokens as u32).map(|token| 2 * token + 1).collect(),
            (0..tokens as u32).rev().step_by(7).map(|token| 2 * token).collect(),
        ];
        let (mut expected, mut jobs) = (vec![UNTOUCHED; 2 * x.len()], Vec::new());
        for ((matrices, blob), pairs) in experts.iter().zip(&pairs) {
            jobs.push(ExpertJob { blob, pairs });
            for pair in pairs.iter().map(|&pair| pair as usize) {
                let row =
                    expert(layout, matrices.each_ref().map(Vec::as_slice), &x[pair / 2 * width..][..width]);
                expected[pair * width..][..width].copy_from_slice(&row);
            }
        }
        for kernels in pools.iter_mut() {
            let input = prepared(kernels, &x, width, layout.input_formats());
            let mut actual = vec![UNTOUCHED; expected.len()];
            kernels.experts(&layout, &jobs, (input.input(), 2), &mut actual);
            assert_same_bits(&actual, &expected, format!("{tokens} tokens, {layout:?}"));
        }
    }
}

#[test]
fn warming_stays_in_the_store_and_ends_by_itself_or_with_the_next_job() {
    let (layout, store) = (cases::experts()[0].0, [1; 4096]);
    let mut kernels = Kernels::new(Level::best(), &Threads::unpinned(1)).unwrap();
    // SAFETY: the store outlives the pool.
    unsafe { kernels.pool().warm_from(&store[..]) };
    kernels.expect_experts(&layout, [0, 1 << 46].into_iter());
    let steps = (0..).take_while(|_| kernels.pool().warm_a_little()).count();
    assert_eq!(steps, store.len() / 2048);

    kernels.expect_experts(&layout, [0].into_iter());
    assert!(kernels.pool().warm_a_little());
    let (blob, mut row) = (random_expert(&layout, 1).1, vec![0.0; layout.gate.cols]);
    let input = prepared(&mut kernels, &row, row.len(), layout.input_formats());
    kernels.experts(&layout, &[ExpertJob { blob: &blob, pairs: &[0] }], (input.input(), 1), &mut row);
    assert!(!kernels.pool().warm_a_little());
}

#[test]
#[should_panic(expected = "pair 0 comes twice")]
fn two_experts_cannot_write_one_row() {
    let (layout, mut kernels) = (cases::experts()[0].0, kernels(Level::best(), 2));
    let (blob, mut row) = (random_expert(&layout, 1).1, vec![0.0; layout.gate.cols]);
    let input = prepared(&mut kernels, &row, row.len(), layout.input_formats());
    kernels.experts(&layout, &[ExpertJob { blob: &blob, pairs: &[0] }; 2], (input.input(), 1), &mut row);
}
