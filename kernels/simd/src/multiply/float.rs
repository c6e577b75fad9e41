//! Float weights times f32 activations. Each segment is summed in the four chains of `docs/numerics.md`.

use std::marker::PhantomData;

use terrace_format::{GROUP_VALUES, TILE_ROWS};

use super::{BATCH_TOKENS, Product, Row, Segment, Segments, Sizes, group_bytes};
use crate::decode::{Blocks, Float};
use crate::lanes::{Floats, Lanes};
use crate::level::{Kernel, Level};

/// The values in one round of the inner loop: two for each of the four chains.
const ROUND_VALUES: usize = 8;
const GROUP_ROUNDS: usize = GROUP_VALUES / ROUND_VALUES;

pub(super) fn multiply<F: Float>(level: Level, product: Product<'_, '_>) {
    level.run(FloatProduct::<F>(product, PhantomData));
}

struct FloatProduct<'a, 'b, F>(Product<'a, 'b>, PhantomData<F>);

impl<F: Float> Kernel for FloatProduct<'_, '_, F> {
    #[inline(always)]
    fn run<L: Lanes>(self) {
        let mut product = self.0;
        let rounds = product.input.floats.as_chunks::<ROUND_VALUES>().0;
        let rows = Row::of_each(rounds, product.shape.cols / ROUND_VALUES, product.tokens);
        let (rows, zeros) = (&rows[..product.tokens.len()], [L::Floats::splat(0.0); 4]);
        let mut chains = [zeros; BATCH_TOKENS];
        for segment in Segments::new(const { Sizes::of(F::TYPE) }, &mut product) {
            for part in 0..TILE_ROWS / L::COUNT {
                for round in 0..segment.groups * GROUP_ROUNDS {
                    segment.add_round::<F, L>(part, round, rows, &mut chains);
                }
                let results = &mut product.results[segment.first_result..][..rows.len()];
                for (results, chains) in results.iter_mut().zip(&mut chains) {
                    let [c0, c1, c2, c3] = std::mem::replace(chains, zeros);
                    segment.add_to::<L>(results, part, (c0 + c1) + (c2 + c3));
                }
            }
        }
    }
}

impl Segment<'_> {
    /// Adds a round of values to each token's chains, for one vector of the tile's rows.
    #[inline(always)]
    fn add_round<F: Float, L: Lanes>(
        self,
        part: usize,
        round: usize,
        rows: &[Row<'_, [f32; ROUND_VALUES]>],
        chains: &mut [[L::Floats; 4]],
    ) {
        let round_bytes = const { group_bytes(F::TYPE) / GROUP_ROUNDS };
        let step_bytes = round_bytes * L::COUNT / TILE_ROWS;
        self.ahead.prefetch(part * self.groups * GROUP_ROUNDS + round, step_bytes);
        let words = Blocks::<L>::new(&self.bytes[round * round_bytes..][..round_bytes], part * L::COUNT);
        let mut w = [L::Floats::splat(0.0); ROUND_VALUES];
        for (index, w) in w.iter_mut().enumerate() {
            *w = F::value(words, index);
        }
        for (row, chains) in rows.iter().zip(chains) {
            // SAFETY: the row is a token's, and a segment lies within it.
            let x = unsafe { *row.get(self.first_group * GROUP_ROUNDS + round) };
            for (chain, sum) in chains.iter_mut().enumerate() {
                let first = w[2 * chain].mul_add(L::Floats::splat(x[2 * chain]), *sum);
                *sum = w[2 * chain + 1].mul_add(L::Floats::splat(x[2 * chain + 1]), first);
            }
        }
    }
}
