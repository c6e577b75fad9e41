//! Quantized weights times quantized activations. A group of weights is unpacked into registers once, and then
//! multiplied by each token's broadcast activations.

use std::marker::PhantomData;

use terrace_format::{Block, GROUP_VALUES, TILE_ROWS, TensorType};

use super::unpack::Entries;
use super::{BATCH_TOKENS, Product, Row, SEGMENT_GROUPS, Segment, Segments, Sizes, group_bytes};
use crate::decode::{Blocks, Quantized, Scales};
use crate::lanes::{Floats, Four, Lanes, each_of_eight};
use crate::level::{Kernel, Level};

pub(super) fn multiply<Q: Quantized>(level: Level, product: Product<'_, '_>) {
    let kernel = QuantizedProduct::<Q>(product, PhantomData);
    if const { Q::GRID.is_some() } { level.run_with_grids(kernel) } else { level.run(kernel) }
}

struct QuantizedProduct<'a, 'b, Q>(Product<'a, 'b>, PhantomData<Q>);

impl<Q: Quantized> Kernel for QuantizedProduct<'_, '_, Q> {
    #[inline(always)]
    fn run<L: Lanes>(self) {
        let mut product = self.0;
        let rows = Row::of_each(product.input.blocks, product.shape.cols / GROUP_VALUES, product.tokens);
        let (rows, zero) = (&rows[..product.tokens.len()], L::Floats::splat(0.0));
        let segments = Segments::new(const { Sizes::of(Q::TYPE) }, &mut product);
        // SAFETY: only `multiply` makes this kernel, and starts it in that way.
        let entries = &mut unsafe { Entries::new() };
        if const { L::COUNT > 1 }
            && let [row] = rows
        {
            for segment in segments {
                for part in 0..TILE_ROWS / L::COUNT {
                    let sum = segment.times_one::<Q, L>(part, entries, row);
                    segment.add_to::<L>(&mut product.results[segment.first_result], part, sum);
                }
            }
            return;
        }
        let mut sums = [zero; BATCH_TOKENS];
        for segment in segments {
            for part in 0..TILE_ROWS / L::COUNT {
                segment.add_groups::<Q, L, false>(part, entries, rows, &mut sums);
                let results = &mut product.results[segment.first_result..][..rows.len()];
                for (results, sum) in results.iter_mut().zip(&mut sums) {
                    segment.add_to::<L>(results, part, std::mem::replace(sum, zero));
                }
            }
        }
    }
}

/// Whether the loop over a segment's groups is unrolled for a single token, where unpacking is half the work. A K
/// type's block is one segment, so unrolling makes the shifts constant and decodes the scales' shared parts once.
const fn is_unrolled(ty: TensorType) -> bool {
    matches!(ty, TensorType::Q2K | TensorType::Q3K | TensorType::Q4K | TensorType::Q5K | TensorType::Q6K)
}

impl<'a> Segment<'a> {
    /// Adds the segment to each token's sum, for one vector of the tile's rows.
    #[inline(always)]
    fn add_groups<Q: Quantized, L: Lanes, const GEMV: bool>(
        self,
        part: usize,
        entries: &mut Entries<Q, L>,
        rows: &[Row<'a, Block>],
        sums: &mut [L::Floats],
    ) {
        entries.note(self.blocks::<Q, L>(part, 0).0);
        for group in 0..if Q::GRID.is_some() { SEGMENT_GROUPS } else { self.groups } {
            let (blocks, index) = self.blocks::<Q, L>(part, group);
            self.add_group::<Q, L, GEMV>((part, group), (entries, Q::scales(blocks, index)), rows, sums);
        }
    }

    /// Like `add_groups`, for a single token (GEMV), whose sum stays in a register.
    #[inline(always)]
    fn times_one<Q: Quantized, L: Lanes>(
        self,
        part: usize,
        entries: &mut Entries<Q, L>,
        row: &Row<'a, Block>,
    ) -> L::Floats {
        let (rows, mut sums) = (&[row.skip(self.first_group)], [L::Floats::splat(0.0)]);
        let from_start = Self { first_group: 0, ..self };
        if const { is_unrolled(Q::TYPE) } {
            let (whole, blocks) =
                (Self { groups: SEGMENT_GROUPS, ..from_start }, self.blocks::<Q, L>(part, 0).0);
            let scales = each_of_eight!(|group| Q::scales(blocks, group));
            each_of_eight!(|group| {
                whole.add_group::<Q, L, true>((part, group), (entries, scales[group]), rows, &mut sums);
                sums[0].finish_here();
            });
        } else {
            from_start.add_groups::<Q, L, true>(part, entries, rows, &mut sums);
        }
        sums[0]
    }

    /// The blocks that hold a group, and its number in them.
    #[inline(always)]
    fn blocks<Q: Quantized, L: Lanes>(self, part: usize, group: usize) -> (Blocks<'a, L>, usize) {
        let block_groups = const { Q::TYPE.block_values() / GROUP_VALUES };
        let bytes = const { Q::TYPE.block_bytes() * TILE_ROWS };
        let at = if block_groups == SEGMENT_GROUPS { 0 } else { group / block_groups * bytes };
        (Blocks::new(&self.bytes[at..at + bytes], part * L::COUNT), group % block_groups)
    }

    #[inline(always)]
    fn add_group<Q: Quantized, L: Lanes, const GEMV: bool>(
        self,
        (part, group): (usize, usize),
        (entries, scales): (&Entries<Q, L>, Scales<L>),
        rows: &[Row<'a, Block>],
        sums: &mut [L::Floats],
    ) {
        let step_bytes = const { group_bytes(Q::TYPE) * L::COUNT / TILE_ROWS };
        self.ahead.prefetch(part * self.groups + group, step_bytes);
        let (blocks, index) = self.blocks::<Q, L>(part, group);
        let mut unpacker = entries.unpacker(blocks, index);
        // SAFETY: the row is a token's, and a segment lies within it.
        let block_of = |row: &Row<'a, Block>| unsafe { row.get(self.first_group + group) };
        if GEMV {
            // Each word is used as soon as it is unpacked, so look-ups and arithmetic overlap. Q4_K's odd groups are
            // high nibbles, which can stay in place if the dot product is shifted down instead.
            let raised_bits =
                if L::DOTS_WHOLE_BYTES && matches!(Q::TYPE, TensorType::Q4K) { group % 2 * 4 } else { 0 };
            sums[0] = add_product::<Q, L>(
                sums[0],
                (scales, raised_bits),
                block_of(&rows[0]),
                #[inline(always)]
                |word| {
                    let four = unpacker.word(word);
                    Four { bytes: four.bytes << raised_bits, ..four }
                },
            );
            return;
        }
        let w = each_of_eight!(|word| unpacker.word(word).coded(Q::CODING));
        for (row, sum) in rows.iter().zip(sums) {
            *sum = add_product::<Q, L>(
                *sum,
                (scales, 0),
                block_of(row),
                #[inline(always)]
                |word| Four { bytes: w[word], signs: None },
            );
        }
    }
}

#[inline(always)]
fn words_of(block: &Block) -> &[u32] {
    &bytemuck::cast_ref::<Block, [u32; 12]>(block)[..8]
}

#[inline(always)]
fn half_dot<Q: Quantized, L: Lanes>(
    half: usize,
    word: &mut impl FnMut(usize) -> Four<L>,
    block: &Block,
) -> L {
    L::dot(
        #[inline(always)]
        |index| word(4 * half + index),
        Q::CODING,
        &words_of(block)[4 * half..][..4],
        block.sums[half],
    )
}

/// Adds one group's product with `block` to `sum`. The weights from `word` come shifted up by `raised_bits`.
#[inline(always)]
fn add_product<Q: Quantized, L: Lanes>(
    sum: L::Floats,
    (scales, raised_bits): (Scales<L>, usize),
    block: &Block,
    mut word: impl FnMut(usize) -> Four<L>,
) -> L::Floats {
    let dot = match (scales.halves, scales.large_halves) {
        (Some(halves), _) => (halves[0] * half_dot::<Q, L>(0, &mut word, block)
            + halves[1] * half_dot::<Q, L>(1, &mut word, block))
        .to_floats(),
        // The first product is exact, so the sum is rounded once, as an integer's conversion is.
        (None, Some(halves)) => {
            let first = halves[0] * half_dot::<Q, L>(0, &mut word, block).to_floats();
            halves[1].mul_add(half_dot::<Q, L>(1, &mut word, block).to_floats(), first)
        }
        (None, None) => L::dot(word, Q::CODING, words_of(block), block.sums[0] + block.sums[1])
            .shift_signed(raised_bits)
            .to_floats(),
    };
    let sum = (scales.scale * L::Floats::splat(block.scale)).mul_add(dot, sum);
    match (scales.min, scales.half_mins) {
        (None, _) => sum,
        (Some(min), None) => min.mul_add(L::Floats::splat(block.total), sum),
        (Some(min), Some([first, second])) => {
            let total = first * L::splat(block.sums[0] as u32) + second * L::splat(block.sums[1] as u32);
            (min * L::Floats::splat(block.scale)).mul_add(total.to_floats(), sum)
        }
    }
}
