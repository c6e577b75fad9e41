//! The inner loops of every product: some tiles of a matrix times a batch of tokens.

mod float;
mod quantized;
mod unpack;

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use terrace_format::{Block, GROUP_VALUES, SEGMENT_VALUES, Shape, TILE_ROWS, TensorType};

use crate::ahead::{Prefetcher, Step};
use crate::decode;
use crate::lanes::{Floats, Lanes};
use crate::level::Level;
use crate::prefetch::touch;

/// The most tokens in one call. Their activations should stay near the first-level cache.
pub(crate) const BATCH_TOKENS: usize = 32;

const SEGMENT_GROUPS: usize = SEGMENT_VALUES / GROUP_VALUES;

/// A weight matrix in the 16-row tile layout of `docs/numerics.md`.
#[derive(Clone, Copy)]
pub struct Weights<'a> {
    pub shape: Shape,
    pub tiled: &'a [u8],
}

/// Activations, a row for each token, as quantized blocks and as floats. A format that no matrix needs may be empty.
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

/// Multiplies some tiles by `tokens`, which are rows of `input`. `results` gets an entry for each tile and token, tile
/// by tile. Meanwhile `ahead` prefetches as many bytes as are multiplied.
pub(crate) fn multiply(
    level: Level,
    (weights, tiles): (Weights<'_>, Range<usize>),
    (input, tokens): (Input<'_>, impl Iterator<Item = usize>),
    results: &mut [TileRows],
    ahead: Option<&mut Prefetcher<'_>>,
) {
    let (mut rows, mut count) = ([0; BATCH_TOKENS], 0);
    for token in tokens {
        rows[count] = token;
        count += 1;
    }
    let results = &mut results[..tiles.len() * count];
    let (shape, bytes) = (weights.shape, weights.tiles(tiles));
    dispatch(level, Product { shape, bytes, input, tokens: &rows[..count], results, ahead });
}

fn dispatch(level: Level, product: Product<'_, '_>) {
    let Shape { ty, cols, .. } = product.shape;
    assert!(cols > 0 && cols.is_multiple_of(GROUP_VALUES.max(ty.block_values())), "{cols} columns of {ty}");

    if let [token] = *product.tokens
        && !ty.is_float()
    {
        // Loads all the activations now. They are in another core's cache, and many lines take little longer than one.
        touch(bytemuck::cast_slice(
            &product.input.blocks[token * cols / GROUP_VALUES..][..cols / GROUP_VALUES],
        ));
    }
    product.results.fill(TileRows::zeroed());
    macro_rules! by_type {
        ($($kernel:ident: $($ty:ident)*;)*) => {
            match ty {
                $($(TensorType::$ty => $kernel::multiply::<decode::$ty>(level, product),)*)*
            }
        };
    }
    by_type! {
        float: F32 F16 BF16 F8E4M3;
        quantized: Q8_0 Q4K Q5K Q6K Q2K Q3K Q2_0 Q4_0 Q4_1 Q5_0 Q5_1;
        quantized: MXFP4 NVFP4 IQ4NL IQ4XS IQ3XXS IQ3S IQ2XXS IQ2XS IQ2S IQ1S IQ1M;
    }
}

struct Product<'a, 'b> {
    shape: Shape,
    bytes: &'a [u8],
    input: Input<'a>,
    tokens: &'a [usize],
    results: &'a mut [TileRows],
    ahead: Option<&'a mut Prefetcher<'b>>,
}

/// Bytes in 32 columns of a tile.
const fn group_bytes(ty: TensorType) -> usize {
    TILE_ROWS * GROUP_VALUES * ty.block_bytes() / ty.block_values()
}

/// The sizes of a tile's parts, known when compiling.
#[derive(Clone, Copy)]
struct Sizes {
    group_bytes: usize,
    row_scales_bytes: usize,
}

impl Sizes {
    const fn of(ty: TensorType) -> Self {
        Self {
            group_bytes: group_bytes(ty),
            row_scales_bytes: Shape { ty, rows: TILE_ROWS, cols: 0 }.tile_bytes(),
        }
    }
}

/// One segment of one tile.
#[derive(Clone, Copy)]
struct Segment<'a> {
    bytes: &'a [u8],
    /// The tile's, if its type has them.
    row_scales: Option<&'a [u8]>,
    /// Later weights, as many bytes as `bytes`, to prefetch while this segment is multiplied.
    ahead: Step,
    first_group: usize,
    groups: usize,
    /// The index of the tile's first entry in the results.
    first_result: usize,
}

impl Segment<'_> {
    /// Adds the segment's sums for one vector of the tile's rows to a token's results.
    #[inline(always)]
    fn add_to<L: Lanes>(self, results: &mut TileRows, part: usize, sums: L::Floats) {
        let first_row = part * L::COUNT;
        let sums = match self.row_scales {
            Some(scales) => sums * L::load(&scales[size_of::<f32>() * first_row..]).as_floats(),
            None => sums,
        };
        let results = &mut results.0[first_row..];
        (L::Floats::load(results) + sums).store(results);
    }
}

/// The segments of all tiles, in memory order.
struct Segments<'a, 'b> {
    ahead: Option<&'a mut Prefetcher<'b>>,
    sizes: Sizes,
    row_groups: usize,
    tokens: usize,
    rest: &'a [u8],
    first_group: usize,
    first_result: usize,
}

impl<'a, 'b> Segments<'a, 'b> {
    #[inline(always)]
    fn new(sizes: Sizes, product: &mut Product<'a, 'b>) -> Self {
        let (row_groups, tokens) = (product.shape.cols / GROUP_VALUES, product.tokens.len());
        Self {
            ahead: product.ahead.take(),
            sizes,
            row_groups,
            tokens,
            rest: product.bytes,
            first_group: 0,
            first_result: 0,
        }
    }
}

impl<'a> Iterator for Segments<'a, '_> {
    type Item = Segment<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<Segment<'a>> {
        let Self { first_group, first_result, sizes: Sizes { group_bytes, row_scales_bytes }, .. } = *self;
        let groups = (self.row_groups - first_group).min(SEGMENT_GROUPS);
        let (bytes, rest) = self.rest.split_at_checked(groups * group_bytes)?;
        let row_scales = (row_scales_bytes > 0)
            .then(|| &self.rest[(self.row_groups - first_group) * group_bytes..][..row_scales_bytes]);
        let ahead = if let Some(ahead) = &mut self.ahead
            && let Some(step) = ahead.step(bytes.len())
        {
            step
        } else {
            // With nothing left to prefetch from RAM, the next segment is prefetched into the first-level cache.
            Step::over(&rest[..bytes.len().min(rest.len())])
        };
        self.rest = rest;
        self.first_group += groups;
        if self.first_group == self.row_groups {
            (self.first_group, self.first_result) = (0, first_result + self.tokens);
            self.rest = &rest[row_scales_bytes..];
        }
        Some(Segment { bytes, row_scales, ahead, first_group, groups, first_result })
    }
}

/// A pointer to a token's activations. Its bounds are checked once, so that the innermost loops need no checks.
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

    /// The row from `at` on. The pointer is opaque to the compiler, which would otherwise use indexed loads; those cost
    /// Intel's cores a second micro-op.
    #[inline(always)]
    fn skip(&self, at: usize) -> Self {
        let start = self.0.wrapping_add(at);
        let mut address = start.addr();
        // SAFETY: it has no instructions.
        unsafe {
            std::arch::asm!("/* {} */", inout(reg) address, options(pure, nomem, nostack, preserves_flags))
        };
        Self(start.with_addr(address), PhantomData)
    }

    /// # Safety
    /// The row is a token's, and `at` is below its length.
    #[inline(always)]
    unsafe fn get(&self, at: usize) -> &'a T {
        // SAFETY: `of_each` took the start from a slice of that length.
        unsafe { &*self.0.byte_add(at.wrapping_mul(size_of::<T>())) }
    }
}
