//! The inner loop of all of a tower's products.

use crate::lanes::{Floats, Lanes};

/// `sums[r] = sum over k of factors[r * ROW_STRIDE + k * DEPTH_STRIDE] * columns[k]`, from zero and in the order of k.
/// The sums fill the vector registers. The number of columns is even.
#[inline(always)]
pub(super) fn tile<
    L: Lanes,
    const P: usize,
    const R: usize,
    const ROW_STRIDE: usize,
    const DEPTH_STRIDE: usize,
>(
    factors: &[f32],
    columns: &[[f32; P]],
) -> [[L::Floats; 2]; R] {
    assert!((R - 1) * ROW_STRIDE + (columns.len().max(1) - 1) * DEPTH_STRIDE < factors.len());
    let mut sums = [[L::Floats::splat(0.0); 2]; R];
    // Two at a time, so that the loop's own instructions take fewer of the CPU's slots.
    for (pair, columns) in columns.as_chunks::<2>().0.iter().enumerate() {
        for (half, column) in columns.iter().enumerate() {
            let [low, high] = load::<L, P>(column);
            for (row, sums) in sums.iter_mut().enumerate() {
                // SAFETY: the largest index was checked above.
                let factor =
                    unsafe { *factors.get_unchecked(row * ROW_STRIDE + (2 * pair + half) * DEPTH_STRIDE) };
                let factor = L::Floats::splat(factor);
                *sums = [factor.mul_add(low, sums[0]), factor.mul_add(high, sums[1])];
            }
        }
    }
    sums
}

#[inline(always)]
pub(super) fn load<L: Lanes, const P: usize>(column: &[f32; P]) -> [L::Floats; 2] {
    [L::Floats::load(column), L::Floats::load(&column[P / 2..])]
}

#[inline(always)]
pub(super) fn store<L: Lanes, const P: usize>([low, high]: [L::Floats; 2], column: &mut [f32; P]) {
    low.store(column);
    high.store(&mut column[P / 2..]);
}

/// Adds a tile's sums to the first columns, as far as there are any.
#[inline(always)]
pub(super) fn add_to<L: Lanes, const P: usize, const R: usize>(
    sums: [[L::Floats; 2]; R],
    columns: &mut [[f32; P]],
) {
    for (index, [low, high]) in sums.into_iter().enumerate() {
        if let Some(column) = columns.get_mut(index) {
            let before = load::<L, P>(column);
            store::<L, P>([before[0] + low, before[1] + high], column);
        }
    }
}
