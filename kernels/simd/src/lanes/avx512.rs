//! AVX-512 vectors: sixteen lanes, or a whole tile.

use std::arch::x86_64::*;

use super::{Coding, Floats, Four, Lanes, Signs, require_now, shuffle_control};
use crate::grid::Grid;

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
    const DOTS_WHOLE_BYTES: bool = true;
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

        fn shuffle(self, from: [u8; 4]) -> Self {
            let control = _mm_loadu_si128(shuffle_control(from).as_ptr().cast());
            Self(_mm512_shuffle_epi8(self.0, _mm512_broadcast_i32x4(control)))
        }

        fn with_signs(self, signs: Signs<Self>, offset: u8) -> Self {
            let negative = _mm512_test_epi8_mask(signs.bytes.0, Self::splat(signs.bits).0);
            let offset = _mm512_set1_epi8(offset as i8);
            Self(_mm512_mask_sub_epi8(_mm512_add_epi8(offset, self.0), negative, offset, self.0))
        }

        fn dot(mut word: impl FnMut(usize) -> Four<Self>, coding: Coding, q: &[u32], q_sum: i32) -> Self {
            let mut sum = Self::splat((-i32::from(coding.offset) * q_sum) as u32).0;
            each_of_eight!(|index| if index < q.len() {
                sum = _mm512_dpbusd_epi32(sum, word(index).coded(coding).0, Self::splat(q[index]).0);
            });
            Self(sum)
        }
    }

    /// The result is the entries' codes. Byte permutes find them several times as fast as gathers do on AMD's cores.
    #[inline(always)]
    unsafe fn find_entries(grid: &Grid, low: Self, high: Self) -> [Self; 2] {
        // SAFETY: by the caller's promise, the CPU has VBMI.
        unsafe {
            let [first, second] = &grid.code_bytes;
            let first = permute_bytes(&first[..grid.entries()], low.0, high.0);
            let second = permute_bytes(&second[..grid.entries()], low.0, high.0);
            if grid.entry_words == 2 {
                // Each byte of a code has the four weights of one word.
                return [Self(first), Self(second)];
            }
            // One word's weights take both bytes of a code, so those are joined: for the even entries, and for the odd.
            const ODD_BYTES: u64 = 0xaaaa_aaaa_aaaa_aaaa;
            [
                Self(_mm512_mask_blend_epi8(ODD_BYTES, first, _mm512_slli_epi16::<8>(second))),
                Self(_mm512_mask_blend_epi8(ODD_BYTES, _mm512_srli_epi16::<8>(first), second)),
            ]
        }
    }

    #[inline(always)]
    unsafe fn entry_words(grid: &Grid, found: &[Self; 2], pair: usize) -> [Self; 2] {
        // The lowest bit of each of the word's four fields, for the two lanes that share 64 bits.
        let lowest_bits = (4 * pair as u64 * 0x0101_0101 + 0x0302_0100) * grid.field_bits() as u64;
        // SAFETY: by the caller's promise, the CPU has VBMI.
        unsafe {
            let lowest_bits = _mm512_set1_epi64((lowest_bits | (lowest_bits + 0x2020_2020) << 32) as i64);
            let levels = Self::load(&grid.levels).0;
            [
                Self(_mm512_permutexvar_epi8(_mm512_multishift_epi64_epi8(lowest_bits, found[0].0), levels)),
                Self(_mm512_permutexvar_epi8(_mm512_multishift_epi64_epi8(lowest_bits, found[1].0), levels)),
            ]
        }
    }
}

/// Looks up 64 bytes in a table of a multiple of 256. `low` and `high` have the two bytes of each index.
///
/// # Safety
/// The CPU has VBMI.
#[inline(always)]
unsafe fn permute_bytes(table: &[u8], low: __m512i, high: __m512i) -> __m512i {
    // SAFETY: by the caller's promise.
    unsafe {
        let (in_upper_half, mut found) = (_mm512_movepi8_mask(low), low);
        each_of_eight!(|part| if 256 * part < table.len() {
            let quarter = |index: usize| Avx512::load(&table[256 * part + 64 * index..]).0;
            // A permute reaches 128 bytes. Where its mask is clear it leaves the index, for the other one.
            let lower = _mm512_mask2_permutex2var_epi8(quarter(0), low, !in_upper_half, quarter(1));
            let both = _mm512_mask2_permutex2var_epi8(quarter(2), lower, in_upper_half, quarter(3));
            let in_part = _mm512_cmpeq_epi8_mask(high, _mm512_set1_epi8(part as i8));
            found = if part == 0 { both } else { _mm512_mask_mov_epi8(found, in_part, both) };
        });
        found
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
