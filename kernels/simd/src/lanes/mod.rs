//! Vectors of 32-bit lanes, at each level. A lane is a row, so no operation crosses lanes.
//!
//! Only `Level::run` names the x86 types, after it has checked the CPU. That is what makes their methods safe.

use std::ops::{Add, BitAnd, BitOr, BitXor, Mul, Shl, Shr, Sub};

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

mod avx2;
mod avx512;
mod word;

pub(crate) use {avx2::Avx2, avx512::Avx512, word::Word};

/// How integer weights are held in unsigned bytes: a weight is its byte less `offset`.
#[derive(Clone, Copy)]
pub(crate) struct Coding {
    pub largest_byte: u8,
    /// 128 if `largest_byte` is above that.
    pub offset: u8,
}

/// Integers, which wrap. `>>` shifts zeros in.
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
    type Floats: Floats;

    fn splat(value: u32) -> Self;
    /// From the first `4 * COUNT` bytes.
    fn load(bytes: &[u8]) -> Self;
    /// Widens the first `COUNT` bytes.
    fn load_bytes(bytes: &[u8]) -> Self;
    /// Replaces each byte, which is below 16, by that entry.
    fn look_up(self, table: &[u8; 16]) -> Self;
    /// Replaces each lane by that entry. The table's length is a power of two, at which lanes wrap around.
    fn gather(self, table: &[u32]) -> Self;
    /// Shifts copies of the sign in.
    fn shift_signed(self, bits: usize) -> Self;
    /// Converts signed integers.
    fn to_floats(self) -> Self::Floats;
    /// Takes the bits as they are.
    fn as_floats(self) -> Self::Floats;
    /// Converts the f16 in each lane's low 16 bits.
    fn low_f16(self) -> Self::Floats;

    /// The exact sum of the weights in each lane of `w`, four a word, times the activations in `q`, which
    /// are packed alike, lie within ±127 and add up to `q_sum`.
    fn dot(w: &[Self], coding: Coding, q: &[u32], q_sum: i32) -> Self;

    #[inline(always)]
    fn bits(self, lowest: usize, count: usize) -> Self {
        (self >> lowest) & Self::splat((1 << count) - 1)
    }

    /// Keeps each lane below the length of a table that is not empty.
    #[inline(always)]
    fn within(self, table: &[u32]) -> Self {
        self & Self::splat(table[1..].len() as u32)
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
    /// From two bytes for each lane.
    fn load_f16(bytes: &[u8]) -> Self;
    fn store(self, values: &mut [f32]);
    fn mul_add(self, factor: Self, addend: Self) -> Self;

    /// Keeps the compiler from moving the work for this value behind later prefetches. Those would then come
    /// in one burst, and memory would stand idle while the work is done.
    #[inline(always)]
    fn finish_here(self) {}
}

#[inline(always)]
fn require_now(lanes: std::arch::x86_64::__m128) {
    // SAFETY: it has no instructions.
    unsafe { std::arch::asm!("/* {} */", in(xmm_reg) lanes, options(nomem, nostack, preserves_flags)) };
}
