//! Sixteen lanes: a whole tile.

use std::arch::x86_64::*;

use super::{Coding, Floats, Lanes, require_now};

#[derive(Clone, Copy)]
pub(crate) struct Avx512(__m512i);

#[derive(Clone, Copy)]
pub(crate) struct Avx512Floats(__m512);

operators! { Avx512:
    Add::add(a, b: Self) = _mm512_add_epi32(a, b.0);
    Sub::sub(a, b: Self) = _mm512_sub_epi32(a, b.0);
    Mul::mul(a, b: Self) = _mm512_mullo_epi32(a, b.0);
    BitAnd::bitand(a, b: Self) = _mm512_and_si512(a, b.0);
    BitOr::bitor(a, b: Self) = _mm512_or_si512(a, b.0);
    BitXor::bitxor(a, b: Self) = _mm512_xor_si512(a, b.0);
    Shl::shl(a, bits: usize) = _mm512_sllv_epi32(a, Self::splat(bits as u32).0);
    Shr::shr(a, bits: usize) = _mm512_srlv_epi32(a, Self::splat(bits as u32).0);
}

operators! { Avx512Floats:
    Add::add(a, b: Self) = _mm512_add_ps(a, b.0);
    Mul::mul(a, b: Self) = _mm512_mul_ps(a, b.0);
}

impl Lanes for Avx512 {
    const COUNT: usize = 16;
    type Floats = Avx512Floats;

    intrinsics! {
        fn splat(value: u32) -> Self { Self(_mm512_set1_epi32(value as i32)) }
        fn load(bytes: &[u8]) -> Self { Self(_mm512_loadu_si512(bytes[..64].as_ptr().cast())) }
        fn shift_signed(self, bits: usize) -> Self { Self(_mm512_srav_epi32(self.0, Self::splat(bits as u32).0)) }
        fn to_floats(self) -> Avx512Floats { Avx512Floats(_mm512_cvtepi32_ps(self.0)) }
        fn as_floats(self) -> Avx512Floats { Avx512Floats(_mm512_castsi512_ps(self.0)) }
        fn low_f16(self) -> Avx512Floats { Avx512Floats(_mm512_cvtph_ps(_mm512_cvtepi32_epi16(self.0))) }

        fn load_bytes(bytes: &[u8]) -> Self { Self(_mm512_cvtepu8_epi32(_mm_loadu_si128(bytes[..16].as_ptr().cast()))) }

        fn look_up(self, table: &[u8; 16]) -> Self {
            Self(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128(table.as_ptr().cast())), self.0))
        }

        fn gather(self, table: &[u32]) -> Self {
            Self(_mm512_i32gather_epi32::<4>(self.within(table).0, table.as_ptr().cast()))
        }

        fn dot(w: &[Self], coding: Coding, q: &[u32], q_sum: i32) -> Self {
            let mut sum = Self::splat((-i32::from(coding.offset) * q_sum) as u32).0;
            for index in 0..w.len() {
                sum = _mm512_dpbusd_epi32(sum, w[index].0, Self::splat(q[index]).0);
            }
            Self(sum)
        }
    }
}

impl Floats for Avx512Floats {
    intrinsics! {
        fn splat(value: f32) -> Self { Self(_mm512_set1_ps(value)) }
        fn load(values: &[f32]) -> Self { Self(_mm512_loadu_ps(values[..16].as_ptr())) }
        fn load_f16(bytes: &[u8]) -> Self { Self(_mm512_cvtph_ps(_mm256_loadu_si256(bytes[..32].as_ptr().cast()))) }
        fn store(self, values: &mut [f32]) { _mm512_storeu_ps(values[..16].as_mut_ptr(), self.0) }
        fn finish_here(self) { require_now(_mm512_castps512_ps128(self.0)) }
        fn mul_add(self, factor: Self, addend: Self) -> Self { Self(_mm512_fmadd_ps(self.0, factor.0, addend.0)) }
    }
}
