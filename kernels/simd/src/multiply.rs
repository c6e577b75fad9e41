//! The inner loops of every product: some tiles of a matrix times a batch of tokens.
//!
//! A group of weights is unpacked into registers once, and then meets each token's broadcast activations.

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use terrace_scalar::{Block, GROUP_VALUES, SEGMENT_VALUES, Shape, TILE_ROWS, TensorType};

use crate::decode::{self, Blocks, Float, Quantized, Scales};
use crate::lanes::{Floats, Lanes};
use crate::level::{Kernel, Level};
use crate::prefetch::{AHEAD_BYTES, prefetch};

/// The most tokens in one call. Their activations should stay near the first-level cache.
pub(crate) const BATCH_TOKENS: usize = 32;

const SEGMENT_GROUPS: usize = SEGMENT_VALUES / GROUP_VALUES;

/// Values that pass through a float segment's four chains in one round.
const ROUND_VALUES: usize = 8;
const GROUP_ROUNDS: usize = GROUP_VALUES / ROUND_VALUES;

/// A tiled matrix.
#[derive(Clone, Copy)]
pub struct Weights<'a> {
    pub shape: Shape,
    pub tiled: &'a [u8],
}

/// Activations, a row for each token. A form that no matrix needs may be empty.
#[derive(Clone, Copy)]
pub struct Input<'a> {
    pub blocks: &'a [Block],
    pub floats: &'a [f32],
}

/// One token's results for the rows of one tile.
#[repr(C, align(64))]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct TileRows(pub [f32; TILE_ROWS]);

impl<'a> Weights<'a> {
    pub(crate) fn tiles(self, tiles: Range<usize>) -> &'a [u8] {
        &self.tiled[tiles.start * self.shape.tile_bytes()..tiles.end * self.shape.tile_bytes()]
    }
}

/// Cuts `0..tokens` into as few batches as will do, of even sizes.
pub(crate) fn batches(tokens: usize) -> impl Iterator<Item = Range<usize>> {
    let count = tokens.div_ceil(BATCH_TOKENS);
    (0..count).map(move |batch| tokens * batch / count..tokens * (batch + 1) / count)
}

/// Fills `results` tile by tile, with an entry for each of `tokens`, which are rows of `input`.
pub(crate) fn multiply(
    level: Level,
    (weights, tiles): (Weights<'_>, Range<usize>),
    (input, tokens): (Input<'_>, impl Iterator<Item = usize>),
    results: &mut [TileRows],
) {
    let (mut rows, mut count) = ([0; BATCH_TOKENS], 0);
    for token in tokens {
        rows[count] = token;
        count += 1;
    }
    let results = &mut results[..tiles.len() * count];
    let (shape, bytes) = (weights.shape, weights.tiles(tiles));
    dispatch(level, Product { shape, bytes, input, tokens: &rows[..count], results });
}

fn dispatch(level: Level, product: Product<'_>) {
    let Shape { ty, cols, .. } = product.shape;
    assert!(cols > 0 && cols.is_multiple_of(GROUP_VALUES.max(ty.block_values())), "{cols} columns of {ty}");
    prefetch(product.bytes.as_ptr(), product.bytes.len().min(AHEAD_BYTES));
    product.results.fill(TileRows::zeroed());
    macro_rules! by_type {
        ($($kernel:ident: $($ty:ident)*;)*) => {
            match ty {
                $($(TensorType::$ty => level.run($kernel::<decode::$ty>(product, PhantomData)),)*)*
            }
        };
    }
    by_type! {
        FloatProduct: F32 F16 BF16;
        QuantizedProduct: Q8_0 Q4K Q5K Q6K Q2K Q3K Q2_0 Q4_0 Q4_1 Q5_0 Q5_1;
        QuantizedProduct: MXFP4 IQ4NL IQ4XS IQ3XXS IQ3S IQ2XXS IQ2XS IQ2S IQ1S IQ1M;
    }
}

struct Product<'a> {
    shape: Shape,
    bytes: &'a [u8],
    input: Input<'a>,
    tokens: &'a [usize],
    results: &'a mut [TileRows],
}

/// Bytes in 32 columns of a tile.
const fn group_bytes(ty: TensorType) -> usize {
    TILE_ROWS * GROUP_VALUES * ty.block_bytes() / ty.block_values()
}

/// One segment of one tile.
#[derive(Clone, Copy)]
struct Segment<'a> {
    bytes: &'a [u8],
    /// As many bytes further on, for prefetching.
    ahead: &'a [u8],
    first_group: usize,
    groups: usize,
    /// Of the tile's first entry in the results.
    first_result: usize,
}

/// The segments of all tiles, in memory order.
struct Segments<'a> {
    group_bytes: usize,
    row_groups: usize,
    tokens: usize,
    rest: &'a [u8],
    first_group: usize,
    first_result: usize,
}

impl<'a> Segments<'a> {
    #[inline(always)]
    fn new(group_bytes: usize, product: &Product<'a>) -> Self {
        let (row_groups, tokens) = (product.shape.cols / GROUP_VALUES, product.tokens.len());
        Self { group_bytes, row_groups, tokens, rest: product.bytes, first_group: 0, first_result: 0 }
    }
}

impl<'a> Iterator for Segments<'a> {
    type Item = Segment<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<Segment<'a>> {
        let Self { first_group, first_result, .. } = *self;
        let groups = (self.row_groups - first_group).min(SEGMENT_GROUPS);
        let (bytes, rest) = self.rest.split_at_checked(groups * self.group_bytes)?;
        // What lies past these tiles is another thread's, so prefetching stops at their end.
        let ahead = &self.rest[AHEAD_BYTES.min(rest.len())..];
        self.rest = rest;
        self.first_group += groups;
        if self.first_group == self.row_groups {
            (self.first_group, self.first_result) = (0, first_result + self.tokens);
        }
        Some(Segment { bytes, ahead, first_group, groups, first_result })
    }
}

/// Where a token's activations start. Its row is checked once, so that the innermost loops need not.
struct Row<'a, T>(*const T, PhantomData<&'a T>);

impl<'a, T> Row<'a, T> {
    #[inline(always)]
    fn of_each(all: &'a [T], length: usize, tokens: &[usize]) -> [Self; BATCH_TOKENS] {
        let mut rows = [const { Self(std::ptr::null(), PhantomData) }; BATCH_TOKENS];
        for (row, token) in rows.iter_mut().zip(tokens) {
            row.0 = all[token * length..][..length].as_ptr();
        }
        rows
    }

    /// # Safety
    /// The row is a token's, and `at` is below its length.
    #[inline(always)]
    unsafe fn get(&self, at: usize) -> &'a T {
        // SAFETY: `of_each` took the start from a slice of that length.
        unsafe { &*self.0.byte_add(at.wrapping_mul(size_of::<T>())) }
    }
}

#[inline(always)]
fn add_to<F: Floats>(results: &mut TileRows, first_row: usize, segment: F) {
    let results = &mut results.0[first_row..];
    (F::load(results) + segment).store(results);
}

/// Keeps the compiler from moving the work for `value` behind later prefetches. Those would then come in one
/// burst, and memory would stand idle while the work is done.
#[inline(always)]
fn finish_here<F: Floats>(value: F) {
    let mut place = MaybeUninit::<F>::uninit();
    // SAFETY: the place is a local of the value's type.
    unsafe { place.as_mut_ptr().write_volatile(value) };
}

struct QuantizedProduct<'a, Q>(Product<'a>, PhantomData<Q>);

impl<Q: Quantized> Kernel for QuantizedProduct<'_, Q> {
    #[inline(always)]
    fn run<L: Lanes>(self) {
        let product = self.0;
        let rows = Row::of_each(product.input.blocks, product.shape.cols / GROUP_VALUES, product.tokens);
        let (rows, zero) = (&rows[..product.tokens.len()], L::Floats::splat(0.0));
        let segments = Segments::new(const { group_bytes(Q::TYPE) }, &product);
        if const { L::COUNT > 1 }
            && let Ok(row) = rows.try_into()
        {
            for segment in segments {
                for part in 0..TILE_ROWS / L::COUNT {
                    let sum = segment.for_one_token::<Q, L>(part, row);
                    add_to(&mut product.results[segment.first_result], part * L::COUNT, sum);
                }
            }
            return;
        }
        let mut sums = [zero; BATCH_TOKENS];
        for segment in segments {
            for part in 0..TILE_ROWS / L::COUNT {
                for group in 0..segment.groups {
                    segment.add_group::<Q, L>(part, group, rows, &mut sums);
                }
                let results = &mut product.results[segment.first_result..][..rows.len()];
                for (results, sum) in results.iter_mut().zip(&mut sums) {
                    add_to(results, part * L::COUNT, std::mem::replace(sum, zero));
                }
            }
        }
    }
}

impl Segment<'_> {
    /// With one token, unpacking is half the work. Spelled out, a K type's groups have constant shifts, and
    /// share their loads and scales.
    #[inline(always)]
    fn for_one_token<Q: Quantized, L: Lanes>(self, part: usize, row: &[Row<'_, Block>; 1]) -> L::Floats {
        let mut sum = [L::Floats::splat(0.0)];
        if const {
            matches!(
                Q::TYPE,
                TensorType::Q2K | TensorType::Q3K | TensorType::Q4K | TensorType::Q5K | TensorType::Q6K
            )
        } {
            let whole = Self { groups: SEGMENT_GROUPS, ..self };
            macro_rules! add_groups {
                ($($group:literal)*) => { $(
                    whole.add_group::<Q, L>(part, $group, row, &mut sum);
                    finish_here(sum[0]);
                )* };
            }
            add_groups!(0 1 2 3 4 5 6 7);
        } else {
            for group in 0..self.groups {
                self.add_group::<Q, L>(part, group, row, &mut sum);
            }
        }
        sum[0]
    }

    /// Adds a group to each token's sum, for one vector of the tile's rows.
    #[inline(always)]
    fn add_group<Q: Quantized, L: Lanes>(
        self,
        part: usize,
        group: usize,
        rows: &[Row<'_, Block>],
        sums: &mut [L::Floats],
    ) {
        let block_groups = const { Q::TYPE.block_values() / GROUP_VALUES };
        let blocks_bytes = const { Q::TYPE.block_bytes() * TILE_ROWS };
        let step_bytes = const { group_bytes(Q::TYPE) * L::COUNT / TILE_ROWS };
        prefetch(self.ahead.as_ptr().wrapping_add((part * self.groups + group) * step_bytes), step_bytes);
        let at = if block_groups == SEGMENT_GROUPS { 0 } else { group / block_groups * blocks_bytes };
        let blocks = Blocks::<L>::new(&self.bytes[at..at + blocks_bytes], part * L::COUNT);
        let scales = Q::scales(blocks, group % block_groups);
        let mut w = [L::splat(0); GROUP_VALUES / 4];
        for (word, w) in w.iter_mut().enumerate() {
            *w = Q::weights(blocks, group % block_groups, word);
        }
        for (row, sum) in rows.iter().zip(sums) {
            // SAFETY: the row is a token's, and a segment lies within it.
            *sum = add_product::<Q, L>(*sum, &w, scales, unsafe { row.get(self.first_group + group) });
        }
    }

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
        prefetch(
            self.ahead.as_ptr().wrapping_add((part * self.groups * GROUP_ROUNDS + round) * step_bytes),
            step_bytes,
        );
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

struct FloatProduct<'a, F>(Product<'a>, PhantomData<F>);

impl<F: Float> Kernel for FloatProduct<'_, F> {
    #[inline(always)]
    fn run<L: Lanes>(self) {
        let product = self.0;
        let rounds = product.input.floats.as_chunks::<ROUND_VALUES>().0;
        let rows = Row::of_each(rounds, product.shape.cols / ROUND_VALUES, product.tokens);
        let (rows, zeros) = (&rows[..product.tokens.len()], [L::Floats::splat(0.0); 4]);
        let mut chains = [zeros; BATCH_TOKENS];
        for segment in Segments::new(const { group_bytes(F::TYPE) }, &product) {
            for part in 0..TILE_ROWS / L::COUNT {
                for round in 0..segment.groups * GROUP_ROUNDS {
                    segment.add_round::<F, L>(part, round, rows, &mut chains);
                }
                let results = &mut product.results[segment.first_result..][..rows.len()];
                for (results, chains) in results.iter_mut().zip(&mut chains) {
                    let [c0, c1, c2, c3] = std::mem::replace(chains, zeros);
                    add_to(results, part * L::COUNT, (c0 + c1) + (c2 + c3));
                }
            }
        }
    }
}
