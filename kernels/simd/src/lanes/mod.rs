//! Vectors of 32-bit lanes, for each SIMD level. A lane is a matrix row, so no operation crosses lanes.
//!
//! Only `Level::run` names the x86 types, after it has checked the CPU. That is what makes their methods safe.

use std::ops::{Add, BitAnd, BitOr, BitXor, Mul, Shl, Shr, Sub};

use crate::grid::Grid;

/// Implements trait methods with intrinsics.
macro_rules! intrinsics {
    ($(fn $name:ident($($parameter:tt)*) $(-> $result:ty)? $body:block)*) => {$(
        #[inline(always)]
        #[allow(unused_unsafe)]
        fn $name($($parameter)*) $(-> $result)? {
            // SAFETY: the CPU has this level, and every access stays within the slice that it starts from.
            unsafe { $body }
        }
    )*};
}

/// Implements operators of a newtype, each from an expression on the bare vector and the right operand.
macro_rules! operators {
    ($ty:ident: $($trait:ident::$method:ident($a:ident, $b:ident: $right:ty) = $body:expr;)*) => {$(
        impl std::ops::$trait<$right> for $ty {
            type Output = Self;
            intrinsics! {
                fn $method(self, $b: $right) -> Self {
                    let $a = self.0;
                    Self($body)
                }
            }
        }
    )*};
}

/// An array of the results for 0 to 7, made without a loop.
macro_rules! each_of_eight {
    (|$index:ident| $body:expr) => { each_of_eight!($index, $body, 0 1 2 3 4 5 6 7) };
    ($index:ident, $body:expr, $($number:literal)*) => { [$({ let $index: usize = $number; $body }),*] };
}

mod avx2;
mod avx512;
mod word;

pub(crate) use {avx2::Avx2, avx512::Avx512, each_of_eight, word::Word};

/// How integer weights are held in unsigned bytes: a weight is its byte less `offset`.
#[derive(Clone, Copy)]
pub(crate) struct Coding {
    pub largest_byte: u8,
    /// Must be 128 if `largest_byte` is above 128.
    pub offset: u8,
}

/// The signs of a word's four weights. A weight is negative if its byte of `bytes & bits` is not zero.
#[derive(Clone, Copy)]
pub(crate) struct Signs<L> {
    bytes: L,
    bits: u32,
}

impl<L: Lanes> Signs<L> {
    /// Selects the signs of one word from `all`, which has a bit for each of a group's 32 weights.
    #[inline(always)]
    pub fn of_word(all: L, word: usize) -> Self {
        Self { bytes: all.shuffle([word as u8 / 2; 4]), bits: 0x0804_0201 << (word % 2 * 4) }
    }
}

/// Four weights in each lane, a byte each: in their [`Coding`], or as magnitudes if `signs` is set.
#[derive(Clone, Copy)]
pub(crate) struct Four<L> {
    pub bytes: L,
    pub signs: Option<Signs<L>>,
}

impl<L: Lanes> Four<L> {
    #[inline(always)]
    pub fn coded(self, coding: Coding) -> L {
        match self.signs {
            Some(signs) => self.bytes.with_signs(signs, coding.offset),
            None => self.bytes,
        }
    }
}

pub(crate) const NO_BYTE: u8 = 128;

/// The 16-byte control mask with which x86's byte shuffle does `Lanes::shuffle`.
#[inline(always)]
fn shuffle_control(from: [u8; 4]) -> [u32; 4] {
    let first = u32::from_le_bytes(from);
    [first, first + 0x0404_0404, first + 0x0808_0808, first + 0x0c0c_0c0c]
}

/// A vector of 32-bit integers. Arithmetic wraps, and `>>` shifts zeros in.
pub(crate) trait Lanes:
    Copy
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + BitAnd<Output = Self>
    + BitOr<Output = Self>
    + BitXor<Output = Self>
    + Shl<usize, Output = Self>
    + Shr<usize, Output = Self>
{
    const COUNT: usize;
    /// Whether `dot` takes any byte values at the same speed, even those above the coding's largest.
    const DOTS_WHOLE_BYTES: bool = false;
    type Floats: Floats;

    fn splat(value: u32) -> Self;
    /// Loads the first `4 * COUNT` bytes.
    fn load(bytes: &[u8]) -> Self;
    /// Widens the first `COUNT` bytes.
    fn load_bytes(bytes: &[u8]) -> Self;
    /// Replaces each byte `b`, which is below 16, by `table[b]`.
    fn look_up(self, table: &[u8; 16]) -> Self;
    /// Byte `i` of each lane becomes its byte `from[i]`, or zero for `NO_BYTE`.
    fn shuffle(self, from: [u8; 4]) -> Self;
    /// Each byte becomes `offset` plus itself, or minus itself if its sign is set.
    fn with_signs(self, signs: Signs<Self>, offset: u8) -> Self;
    /// Starts four look-ups in each lane. Byte `i` of `low` and of `high` are the two bytes of index `i`. The result is in a
    /// form of the level's own, for `entry_words`.
    ///
    /// # Safety
    /// Each index is within the grid, and the kernel was started by `Level::run_with_grids`.
    unsafe fn find_entries(grid: &Grid, low: Self, high: Self) -> [Self; 2];
    /// Words `2 * pair` and `2 * pair + 1` of those four entries. It is fastest if `found` was stored a while ago.
    ///
    /// # Safety
    /// `found` is what `find_entries` gave for this grid, and the entries have that pair.
    unsafe fn entry_words(grid: &Grid, found: &[Self; 2], pair: usize) -> [Self; 2];
    /// An arithmetic shift to the right.
    fn shift_signed(self, bits: usize) -> Self;
    /// Converts signed integers.
    fn to_floats(self) -> Self::Floats;
    /// Reinterprets the bits as floats.
    fn as_floats(self) -> Self::Floats;
    /// Converts the f16 in each lane's low 16 bits.
    fn low_f16(self) -> Self::Floats;

    /// The exact sum of each lane's weights, four a word, times the activations in `q`, which are packed alike, lie
    /// within ±127 and add up to `q_sum`. It asks for each of the at most eight words once, in order.
    fn dot(word: impl FnMut(usize) -> Four<Self>, coding: Coding, q: &[u32], q_sum: i32) -> Self;

    #[inline(always)]
    fn bits(self, lowest: usize, count: usize) -> Self {
        (self >> lowest) & Self::splat((1 << count) - 1)
    }

    #[inline(always)]
    fn byte(self, index: usize) -> Self {
        self.shuffle([index as u8, NO_BYTE, NO_BYTE, NO_BYTE])
    }

    /// `bits` of each of the four bytes.
    #[inline(always)]
    fn byte_bits(self, lowest: usize, count: usize) -> Self {
        (self >> lowest) & Self::splat(((1 << count) - 1) * 0x0101_0101)
    }
}

pub(crate) trait Floats: Copy + Add<Output = Self> + Mul<Output = Self> {
    fn splat(value: f32) -> Self;
    fn load(values: &[f32]) -> Self;
    /// Loads an f16 for each lane.
    fn load_f16(bytes: &[u8]) -> Self;
    fn store(self, values: &mut [f32]);
    fn mul_add(self, factor: Self, addend: Self) -> Self;

    /// Keeps the compiler from delaying this value's computation past later prefetches. Those would then come in one
    /// burst, and memory would be idle during the computation.
    #[inline(always)]
    fn finish_here(self) {}
}

#[inline(always)]
fn require_now(lanes: std::arch::x86_64::__m128) {
    // SAFETY: it has no instructions.
    unsafe { std::arch::asm!("/* {} */", in(xmm_reg) lanes, options(nomem, nostack, preserves_flags)) };
}
