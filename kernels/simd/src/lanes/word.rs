//! The scalar level: one lane, in plain Rust.

use half::f16;

use super::{Coding, Floats, Four, Lanes, Signs};
use crate::grid::Grid;

#[derive(Clone, Copy)]
pub(crate) struct Word(u32);

operators! { Word:
    Add::add(a, b: Self) = a.wrapping_add(b.0);
    Sub::sub(a, b: Self) = a.wrapping_sub(b.0);
    Mul::mul(a, b: Self) = a.wrapping_mul(b.0);
    BitAnd::bitand(a, b: Self) = a & b.0;
    BitOr::bitor(a, b: Self) = a | b.0;
    BitXor::bitxor(a, b: Self) = a ^ b.0;
    Shl::shl(a, bits: usize) = a << bits;
    Shr::shr(a, bits: usize) = a >> bits;
}

impl Lanes for Word {
    const COUNT: usize = 1;
    type Floats = f32;

    intrinsics! {
        fn splat(value: u32) -> Self { Self(value) }
        fn load(bytes: &[u8]) -> Self { Self(u32::from_le_bytes(bytes.as_chunks().0[0])) }
        fn load_bytes(bytes: &[u8]) -> Self { Self(bytes[0].into()) }
        fn shift_signed(self, bits: usize) -> Self { Self((self.0 as i32 >> bits) as u32) }
        fn to_floats(self) -> f32 { self.0 as i32 as f32 }
        fn as_floats(self) -> f32 { f32::from_bits(self.0) }
        fn low_f16(self) -> f32 { f32::load_f16(&self.0.to_le_bytes()) }
    }

    fn look_up(self, table: &[u8; 16]) -> Self {
        Self(u32::from_le_bytes(self.0.to_le_bytes().map(|byte| table[usize::from(byte)])))
    }

    fn shuffle(self, from: [u8; 4]) -> Self {
        let bytes = self.0.to_le_bytes();
        Self(u32::from_le_bytes(from.map(|from| bytes.get(usize::from(from)).copied().unwrap_or(0))))
    }

    #[inline]
    unsafe fn find_entries(_: &Grid, low: Self, high: Self) -> [Self; 2] {
        [low, high]
    }

    #[inline]
    unsafe fn entry_words(grid: &Grid, found: &[Self; 2], pair: usize) -> [Self; 2] {
        [2 * pair, 2 * pair + 1].map(|word| {
            let index = u16::from_le_bytes(found.map(|bytes| bytes.0.to_le_bytes()[word / grid.entry_words]));
            Self(grid.words[usize::from(index) * grid.entry_words + word % grid.entry_words])
        })
    }

    fn with_signs(self, signs: Signs<Self>, offset: u8) -> Self {
        let (bytes, signs) = (self.0.to_le_bytes(), (signs.bytes.0 & signs.bits).to_le_bytes());
        Self(u32::from_le_bytes(std::array::from_fn(|i| {
            if signs[i] == 0 { offset + bytes[i] } else { offset - bytes[i] }
        })))
    }

    #[inline]
    fn dot(mut word: impl FnMut(usize) -> Four<Self>, coding: Coding, q: &[u32], q_sum: i32) -> Self {
        let mut sum = -i32::from(coding.offset) * q_sum;
        for (index, q) in q.iter().enumerate() {
            for (w, q) in word(index).coded(coding).0.to_le_bytes().into_iter().zip(q.to_le_bytes()) {
                sum += i32::from(w) * i32::from(q as i8);
            }
        }
        Self(sum as u32)
    }
}

impl Floats for f32 {
    intrinsics! {
        fn splat(value: f32) -> Self { value }
        fn load(values: &[f32]) -> Self { values[0] }
        fn store(self, values: &mut [f32]) { values[0] = self }
        fn mul_add(self, factor: Self, addend: Self) -> Self { f32::mul_add(self, factor, addend) }
    }

    #[inline(never)]
    fn load_f16(bytes: &[u8]) -> Self {
        f16::from_le_bytes([bytes[0], bytes[1]]).to_f32_const()
    }
}
