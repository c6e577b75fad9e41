//! The inner loops of every product: some tiles of a matrix times a batch of tokens.
//!
//! A group of weights is unpacked into registers once, and then meets each token's broadcast activations.

use std::marker::PhantomData;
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
    prefetch(product.bytes, 0, product.bytes.len().min(AHEAD_BYTES));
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
        QuantizedProduct: Q8_0 Q4K Q5K Q6K;
    }
}

struct Product<'a> {
    shape: Shape,
    bytes: &'a [u8],
    input: Input<'a>,
    tokens: &'a [usize],
    results: &'a mut [TileRows],
}

/// One segment of one tile.
#[derive(Clone, Copy)]
struct Segment<'a> {
    bytes: &'a [u8],
    /// As many bytes further on, for prefetching.
    ahead: &'a [u8],
    first_value: usize,
    values: usize,
    /// Of the tile's first entry in the results.
    first_result: usize,
}

/// The segments of all tiles, in memory order.
struct Segments<'a> {
    ty: TensorType,
    cols: usize,
    tokens: usize,
    rest: &'a [u8],
    first_value: usize,
    first_result: usize,
}

impl<'a> Segments<'a> {
    #[inline(always)]
    fn new(ty: TensorType, product: &Product<'a>) -> Self {
        let (cols, tokens) = (product.shape.cols, product.tokens.len());
        Self { ty, cols, tokens, rest: product.bytes, first_value: 0, first_result: 0 }
    }
}

impl<'a> Iterator for Segments<'a> {
    type Item = Segment<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<Segment<'a>> {
        let Self { ty, first_value, first_result, .. } = *self;
        let values = (self.cols - first_value).min(SEGMENT_VALUES).max(ty.block_values());
        let (bytes, rest) =
            self.rest.split_at_checked(values / ty.block_values() * ty.block_bytes() * TILE_ROWS)?;
        // What lies past these tiles is another thread's, so prefetching stops at their end.
        let ahead = &self.rest[AHEAD_BYTES.min(rest.len())..];
        self.rest = rest;
        self.first_value += values;
        if self.first_value >= self.cols {
            (self.first_value, self.first_result) = (0, first_result + self.tokens);
        }
        Some(Segment { bytes, ahead, first_value, values, first_result })
    }
}

/// Each token's activations, checked once so that the innermost loops need not check them.
struct Rows<'a, T> {
    starts: [*const T; BATCH_TOKENS],
    count: usize,
    lifetime: PhantomData<&'a T>,
}

impl<'a, T> Rows<'a, T> {
    #[inline(always)]
    fn new(all: &'a [T], length: usize, tokens: &[usize]) -> Self {
        let mut starts = [all.as_ptr(); BATCH_TOKENS];
        for (start, token) in starts.iter_mut().zip(tokens) {
            *start = all[token * length..][..length].as_ptr();
        }
        Self { starts, count: tokens.len().min(BATCH_TOKENS), lifetime: PhantomData }
    }

    /// # Safety
    /// `token < count`, and `at` is below the rows' length.
    #[inline(always)]
    unsafe fn get(&self, token: usize, at: usize) -> &'a T {
        // SAFETY: `new` took each start from a slice of the rows' length.
        unsafe { &*self.starts[token].add(at) }
    }
}

#[inline(always)]
fn add_to<F: Floats>(results: &mut TileRows, first_row: usize, segment: F) {
    let results = &mut results.0[first_row..];
    (F::load(results) + segment).store(results);
}

struct QuantizedProduct<'a, Q>(Product<'a>, PhantomData<Q>);

impl<Q: Quantized> Kernel for QuantizedProduct<'_, Q> {
    #[inline(always)]
    fn run<L: Lanes>(self) {
        let product = self.0;
        let rows = Rows::new(product.input.blocks, product.shape.cols / GROUP_VALUES, product.tokens);
        let zero = L::Floats::splat(0.0);
        let mut sums = [zero; BATCH_TOKENS];
        for segment in Segments::new(Q::TYPE, &product) {
            let results = &mut product.results[segment.first_result..][..rows.count];
            for part in 0..TILE_ROWS / L::COUNT {
                // A lone token's sum stays in a register.
                if L::COUNT > 1 && rows.count == 1 {
                    let mut sum = [zero];
                    quantized_segment::<Q, L>(segment, part, &rows, &mut sum);
                    add_to(&mut results[0], part * L::COUNT, sum[0]);
                    continue;
                }
                quantized_segment::<Q, L>(segment, part, &rows, &mut sums[..rows.count]);
                for (results, sum) in results.iter_mut().zip(&mut sums) {
                    add_to(results, part * L::COUNT, std::mem::replace(sum, zero));
                }
            }
        }
    }
}

/// Adds the segment's groups to a sum for each token, for one vector of the tile's rows.
#[inline(always)]
fn quantized_segment<Q: Quantized, L: Lanes>(
    segment: Segment<'_>,
    part: usize,
    rows: &Rows<'_, Block>,
    sums: &mut [L::Floats],
) {
    let block_groups = const { Q::TYPE.block_values() / GROUP_VALUES };
    let blocks_bytes = const { Q::TYPE.block_bytes() * TILE_ROWS };
    let step_bytes = Q::TYPE.block_bytes() * L::COUNT / block_groups;
    let groups = (segment.values / GROUP_VALUES).min(SEGMENT_GROUPS);
    assert!(sums.len() <= rows.count);
    for group in 0..groups {
        prefetch(segment.ahead, (part * groups + group) * step_bytes, step_bytes);
        let bytes = &segment.bytes[group / block_groups * blocks_bytes..][..blocks_bytes];
        let blocks = Blocks::<L>::new(bytes, part * L::COUNT);
        let scales = Q::scales(blocks, group % block_groups);
        let mut w = [L::splat(0); GROUP_VALUES / 4];
        for (word, w) in w.iter_mut().enumerate() {
            *w = Q::weights(blocks, group % block_groups, word);
        }
        for (token, sum) in sums.iter_mut().enumerate() {
            // SAFETY: the token was checked above, and a segment lies within the row.
            let block = unsafe { rows.get(token, segment.first_value / GROUP_VALUES + group) };
            *sum = add_group::<Q, L>(*sum, &w, scales, block);
        }
    }
}

#[inline(always)]
fn add_group<Q: Quantized, L: Lanes>(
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
    match scales.min {
        None => sum,
        Some(min) => min.mul_add(L::Floats::splat(block.total), sum),
    }
}

struct FloatProduct<'a, F>(Product<'a>, PhantomData<F>);

/// Values that pass through a segment's four chains in one round.
const ROUND_VALUES: usize = 8;

impl<F: Float> Kernel for FloatProduct<'_, F> {
    #[inline(always)]
    fn run<L: Lanes>(self) {
        let product = self.0;
        let rounds = product.input.floats.as_chunks::<ROUND_VALUES>().0;
        let rows = Rows::new(rounds, product.shape.cols / ROUND_VALUES, product.tokens);
        let zeros = [L::Floats::splat(0.0); 4];
        let mut chains = [zeros; BATCH_TOKENS];
        for segment in Segments::new(F::TYPE, &product) {
            let results = &mut product.results[segment.first_result..][..rows.count];
            for part in 0..TILE_ROWS / L::COUNT {
                float_segment::<F, L>(segment, part, &rows, &mut chains);
                for (results, chains) in results.iter_mut().zip(&mut chains) {
                    let [c0, c1, c2, c3] = std::mem::replace(chains, zeros);
                    add_to(results, part * L::COUNT, (c0 + c1) + (c2 + c3));
                }
            }
        }
    }
}

#[inline(always)]
fn float_segment<F: Float, L: Lanes>(
    segment: Segment<'_>,
    part: usize,
    rows: &Rows<'_, [f32; ROUND_VALUES]>,
    chains: &mut [[L::Floats; 4]; BATCH_TOKENS],
) {
    let round_bytes = const { ROUND_VALUES * F::TYPE.block_bytes() * TILE_ROWS };
    let step_bytes = round_bytes * L::COUNT / TILE_ROWS;
    let rounds = segment.values / ROUND_VALUES;
    for round in 0..rounds {
        prefetch(segment.ahead, (part * rounds + round) * step_bytes, step_bytes);
        let words = Blocks::<L>::new(&segment.bytes[round * round_bytes..][..round_bytes], part * L::COUNT);
        let mut w = [L::Floats::splat(0.0); ROUND_VALUES];
        for (index, w) in w.iter_mut().enumerate() {
            *w = F::value(words, index);
        }
        for (token, chains) in chains[..rows.count].iter_mut().enumerate() {
            // SAFETY: the token is below the count, and a segment lies within the row.
            let x = unsafe { rows.get(token, segment.first_value / ROUND_VALUES + round) };
            for k in 0..ROUND_VALUES {
                chains[k / 2] = w[k].mul_add(L::Floats::splat(x[k]), chains[k / 2]);
            }
        }
    }
}
