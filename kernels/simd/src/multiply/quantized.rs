//! Quantized weights times blocks. A group is unpacked into registers once, and then meets each token's
//! broadcast activations.

use std::marker::PhantomData;

use terrace_scalar::{Block, GROUP_VALUES, TILE_ROWS, TensorType};

use super::{BATCH_TOKENS, Product, Row, SEGMENT_GROUPS, Segment, Segments, add_to, group_bytes};
use crate::decode::{Blocks, Quantized, Scales};
use crate::lanes::{Floats, Lanes};
use crate::level::Kernel;
use crate::prefetch::prefetch;

pub(super) struct QuantizedProduct<'a, Q>(pub Product<'a>, pub PhantomData<Q>);

impl<Q: Quantized> Kernel for QuantizedProduct<'_, Q> {
    #[inline(always)]
    fn run<L: Lanes>(self) {
        let product = self.0;
        let rows = Row::of_each(product.input.blocks, product.shape.cols / GROUP_VALUES, product.tokens);
        let (rows, zero) = (&rows[..product.tokens.len()], L::Floats::splat(0.0));
        let segments = Segments::new(const { group_bytes(Q::TYPE) }, &product);
        if const { L::COUNT > 1 }
            && let [row] = rows
        {
            for segment in segments {
                for part in 0..TILE_ROWS / L::COUNT {
                    let sum = segment.times_one::<Q, L>(part, row);
                    add_to(&mut product.results[segment.first_result], part * L::COUNT, sum);
                }
            }
            return;
        }
        let mut sums = [zero; BATCH_TOKENS];
        for segment in segments {
            for part in 0..TILE_ROWS / L::COUNT {
                segment.add_groups::<Q, L>(part, rows, &mut sums);
                let results = &mut product.results[segment.first_result..][..rows.len()];
                for (results, sum) in results.iter_mut().zip(&mut sums) {
                    add_to(results, part * L::COUNT, std::mem::replace(sum, zero));
                }
            }
        }
    }
}

/// For one token, unpacking is half the work. A K type's block is a segment, and with its groups spelled out,
/// the shifts are constant and what the scales share is done once.
const fn is_spelled_out(ty: TensorType) -> bool {
    matches!(ty, TensorType::Q2K | TensorType::Q3K | TensorType::Q4K | TensorType::Q5K | TensorType::Q6K)
}

macro_rules! for_each_group {
    (|$group:ident| $body:expr) => { for_each_group!($group, $body, 0 1 2 3 4 5 6 7) };
    ($group:ident, $body:expr, $($number:literal)*) => { [$({ let $group: usize = $number; $body }),*] };
}

impl<'a> Segment<'a> {
    /// Adds the segment to each token's sum, for one vector of the tile's rows.
    #[inline(always)]
    fn add_groups<Q: Quantized, L: Lanes>(
        self,
        part: usize,
        rows: &[Row<'_, Block>],
        sums: &mut [L::Floats],
    ) {
        for group in 0..self.groups {
            let (blocks, index) = self.blocks::<Q, L>(part, group);
            self.add_group::<Q, L>((part, group), Q::scales(blocks, index), rows, sums);
        }
    }

    /// The same for a lone token, whose sum stays in a register.
    #[inline(always)]
    fn times_one<Q: Quantized, L: Lanes>(self, part: usize, row: &Row<'_, Block>) -> L::Floats {
        let (rows, mut sums) = (std::slice::from_ref(row), [L::Floats::splat(0.0)]);
        if const { is_spelled_out(Q::TYPE) } {
            let (whole, blocks) = (Self { groups: SEGMENT_GROUPS, ..self }, self.blocks::<Q, L>(part, 0).0);
            let scales = for_each_group!(|group| Q::scales(blocks, group));
            for_each_group!(|group| {
                whole.add_group::<Q, L>((part, group), scales[group], rows, &mut sums);
                sums[0].finish_here();
            });
        } else {
            self.add_groups::<Q, L>(part, rows, &mut sums);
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
    fn add_group<Q: Quantized, L: Lanes>(
        self,
        (part, group): (usize, usize),
        scales: Scales<L>,
        rows: &[Row<'_, Block>],
        sums: &mut [L::Floats],
    ) {
        let step_bytes = const { group_bytes(Q::TYPE) * L::COUNT / TILE_ROWS };
        prefetch(self.ahead.as_ptr().wrapping_add((part * self.groups + group) * step_bytes), step_bytes);
        let (blocks, index) = self.blocks::<Q, L>(part, group);
        let mut w = [L::splat(0); GROUP_VALUES / 4];
        for (word, w) in w.iter_mut().enumerate() {
            *w = Q::weights(blocks, index, word);
        }
        for (row, sum) in rows.iter().zip(sums) {
            // SAFETY: the row is a token's, and a segment lies within it.
            *sum = add_product::<Q, L>(*sum, &w, scales, unsafe { row.get(self.first_group + group) });
        }
    }
}

#[inline(always)]
fn add_product<Q: Quantized, L: Lanes>(
    sum: L::Floats,
    w: &[L; 8],
    scales: Scales<L>,
    block: &Block,
) -> L::Floats {
    let q = &bytemuck::cast_ref::<Block, [u32; 12]>(block)[..8];
    let dot = match scales.halves {
        None => L::dot(w, Q::CODING, q, block.sums[0] + block.sums[1]),
        Some([first, second]) => {
            first * L::dot(&w[..4], Q::CODING, &q[..4], block.sums[0])
                + second * L::dot(&w[4..], Q::CODING, &q[4..], block.sums[1])
        }
    };
    let sum = (scales.scale * L::Floats::splat(block.scale)).mul_add(dot.to_floats(), sum);
    match (scales.min, scales.half_mins) {
        (None, _) => sum,
        (Some(min), None) => min.mul_add(L::Floats::splat(block.total), sum),
        (Some(min), Some([first, second])) => {
            let total = first * L::splat(block.sums[0] as u32) + second * L::splat(block.sums[1] as u32);
            (min * L::Floats::splat(block.scale)).mul_add(total.to_floats(), sum)
        }
    }
}
