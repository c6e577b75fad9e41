//! Eight lanes.

use std::arch::x86_64::*;

use super::{Coding, Floats, Lanes, require_now};

#[derive(Clone, Copy)]
pub(crate) struct Avx2(__m256i);

#[derive(Clone, Copy)]
pub(crate) struct Avx2Floats(__m256);

operators! { Avx2:
    Add::add(a, b: Self) = _mm256_add_epi32(a, b.0);
    Sub::sub(a, b: Self) = _mm256_sub_epi32(a, b.0);
    Mul::mul(a, b: Self) = _mm256_mullo_epi32(a, b.0);
    BitAnd::bitand(a, b: Self) = _mm256_and_si256(a, b.0);
    BitOr::bitor(a, b: Self) = _mm256_or_si256(a, b.0);
    BitXor::bitxor(a, b: Self) = _mm256_xor_si256(a, b.0);
    Shl::shl(a, bits: usize) = _mm256_sllv_epi32(a, Self::splat(bits as u32).0);
    Shr::shr(a, bits: usize) = _mm256_srlv_epi32(a, Self::splat(bits as u32).0);
}

operators! { Avx2Floats:
    Add::add(a, b: Self) = _mm256_add_ps(a, b.0);
    Mul::mul(a, b: Self) = _mm256_mul_ps(a, b.0);
}

impl Lanes for Avx2 {
    const COUNT: usize = 8;
    type Floats = Avx2Floats;

    intrinsics! {
        fn splat(value: u32) -> Self { Self(_mm256_set1_epi32(value as i32)) }
        fn load(bytes: &[u8]) -> Self { Self(_mm256_loadu_si256(bytes[..32].as_ptr().cast())) }
        fn shift_signed(self, bits: usize) -> Self { Self(_mm256_srav_epi32(self.0, Self::splat(bits as u32).0)) }
        fn to_floats(self) -> Avx2Floats { Avx2Floats(_mm256_cvtepi32_ps(self.0)) }
        fn as_floats(self) -> Avx2Floats { Avx2Floats(_mm256_castsi256_ps(self.0)) }

        fn load_bytes(bytes: &[u8]) -> Self { Self(_mm256_cvtepu8_epi32(_mm_loadl_epi64(bytes[..8].as_ptr().cast()))) }

        fn look_up(self, table: &[u8; 16]) -> Self {
            Self(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast())), self.0))
        }

        fn gather(self, table: &[u32]) -> Self {
            Self(_mm256_i32gather_epi32::<4>(table.as_ptr().cast(), self.within(table).0))
        }

        fn low_f16(self) -> Avx2Floats {
            let low = self.bits(0, 16).0;
            let packed = _mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256::<1>(low));
            Avx2Floats(_mm256_cvtph_ps(packed))
        }

        fn dot(w: &[Self], coding: Coding, q: &[u32], q_sum: i32) -> Self {
            // `maddubs` gives 16-bit sums of two products, which hold weights up to 129. Smaller weights
            // leave room to add several such sums before widening. Larger ones lend their signs to `q`.
            let signed = coding.largest_byte > 128;
            let run = if signed { 1 } else { 129 / usize::from(coding.largest_byte) };
            let mut sum = Self::splat(if signed { 0 } else { (-i32::from(coding.offset) * q_sum) as u32 });
            let mut narrow = _mm256_setzero_si256();
            for index in 0..w.len() {
                let (mut bytes, mut q) = (w[index].0, Self::splat(q[index]).0);
                if signed {
                    let weights = _mm256_xor_si256(bytes, _mm256_set1_epi8(-128));
                    (bytes, q) = (_mm256_abs_epi8(weights), _mm256_sign_epi8(q, weights));
                }
                narrow = _mm256_add_epi16(narrow, _mm256_maddubs_epi16(bytes, q));
                if (index + 1) % run == 0 || index + 1 == w.len() {
                    sum = sum + Self(_mm256_madd_epi16(narrow, _mm256_set1_epi16(1)));
                    narrow = _mm256_setzero_si256();
                }
            }
            sum
        }
    }
}

impl Floats for Avx2Floats {
    intrinsics! {
        fn splat(value: f32) -> Self { Self(_mm256_set1_ps(value)) }
        fn load(values: &[f32]) -> Self { Self(_mm256_loadu_ps(values[..8].as_ptr())) }
        fn load_f16(bytes: &[u8]) -> Self { Self(_mm256_cvtph_ps(_mm_loadu_si128(bytes[..16].as_ptr().cast()))) }
        fn store(self, values: &mut [f32]) { _mm256_storeu_ps(values[..8].as_mut_ptr(), self.0) }
        fn finish_here(self) { require_now(_mm256_castps256_ps128(self.0)) }
        fn mul_add(self, factor: Self, addend: Self) -> Self { Self(_mm256_fmadd_ps(self.0, factor.0, addend.0)) }
    }
}
