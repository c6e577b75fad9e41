//! AVX2 vectors: eight lanes, or half a tile.

use std::arch::x86_64::*;

use super::{Coding, Floats, Four, Lanes, Signs, require_now, shuffle_control};
use crate::grid::Grid;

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

        fn shuffle(self, from: [u8; 4]) -> Self {
            let control = _mm_loadu_si128(shuffle_control(from).as_ptr().cast());
            Self(_mm256_shuffle_epi8(self.0, _mm256_broadcastsi128_si256(control)))
        }

        fn with_signs(self, signs: Signs<Self>, offset: u8) -> Self {
            Self(_mm256_add_epi8(signs.apply(self.0), _mm256_set1_epi8(offset as i8)))
        }

        fn low_f16(self) -> Avx2Floats {
            let low = self.bits(0, 16).0;
            let packed = _mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256::<1>(low));
            Avx2Floats(_mm256_cvtph_ps(packed))
        }

        fn dot(mut word: impl FnMut(usize) -> Four<Self>, coding: Coding, q: &[u32], q_sum: i32) -> Self {
            let (mut sum, mut narrow, mut has_offset) = (Self::splat(0), _mm256_setzero_si256(), false);
            each_of_eight!(|index| if index < q.len() {
                // `maddubs` needs unsigned weights. Where they do not fit, their signs move to the activations.
                let (four, four_q) = (word(index), Self::splat(q[index]).0);
                let (bytes, four_q, largest) = match four.signs {
                    Some(signs) => (four.bytes.0, signs.apply(four_q), coding.offset),
                    None if coding.largest_byte > 128 => {
                        let weights = _mm256_xor_si256(four.bytes.0, _mm256_set1_epi8(-128));
                        (_mm256_abs_epi8(weights), _mm256_sign_epi8(four_q, weights), 128)
                    }
                    None => {
                        has_offset = true;
                        (four.bytes.0, four_q, coding.largest_byte)
                    }
                };
                // Its 16-bit sums of two products fit for weights up to 129. Smaller ones leave room to add several.
                let (run, pairs) = (129 / usize::from(largest), _mm256_maddubs_epi16(bytes, four_q));
                narrow = if index.is_multiple_of(run) { pairs } else { _mm256_add_epi16(narrow, pairs) };
                if (index + 1).is_multiple_of(run) || index + 1 == q.len() {
                    sum = sum + Self(_mm256_madd_epi16(narrow, _mm256_set1_epi16(1)));
                }
            });
            if has_offset { sum - Self::splat((i32::from(coding.offset) * q_sum) as u32) } else { sum }
        }
    }

    /// The result is the 16-bit indices, where [`index_offset`] says.
    #[inline(always)]
    unsafe fn find_entries(_: &Grid, low: Self, high: Self) -> [Self; 2] {
        // SAFETY: the CPU has this level.
        unsafe { [Self(_mm256_unpacklo_epi8(low.0, high.0)), Self(_mm256_unpackhi_epi8(low.0, high.0))] }
    }

    #[inline(always)]
    unsafe fn entry_words(grid: &Grid, found: &[Self; 2], pair: usize) -> [Self; 2] {
        let indices = |entry: usize| found.as_ptr().cast::<u16>().wrapping_add(entry);
        // SAFETY: by the caller's promise, and the CPU has this level.
        unsafe {
            match grid.entry_words {
                1 => {
                    [load_words(grid.words, indices(2 * pair)), load_words(grid.words, indices(2 * pair + 1))]
                }
                _ => load_pairs(grid.words, indices(pair)),
            }
        }
    }
}

/// The bytes from lane 0's index to that of `lane`, in what `find_entries` gives. A lane's four indices are neighbours.
const fn index_offset(lane: usize) -> usize {
    lane % 2 * 8 + lane / 4 * 16 + lane / 2 % 2 * 32
}

impl Signs<Avx2> {
    /// Negates the bytes whose sign is set.
    #[inline(always)]
    fn apply(self, bytes: __m256i) -> __m256i {
        // Adding 127 makes a byte negative exactly if its sign's bit is set.
        let signs = (self.bytes & Avx2::splat(self.bits)) + Avx2::splat(0x7f7f_7f7f);
        // SAFETY: the CPU has this level.
        unsafe { _mm256_sign_epi8(bytes, signs.0) }
    }
}

/// A gather by hand: broadcasts each lane's table entry, and merges it into the result with `vpblendd`. The gather
/// instruction is slower on AMD's cores, and on Intel's with the Downfall mitigation. It is assembly because the
/// compiler would extract the indices with shuffles, and the shuffle unit is busy already.
macro_rules! load_each {
    ($broadcast:literal of $bytes:literal, $table:ident, $indices:ident; $first:literal $(, $lane:literal to $mask:literal)*) => {{
        let entries: __m256i;
        std::arch::asm!(
            "movzx {index:e}, word ptr [{indices} + {}]",
            concat!($broadcast, " {entries}, [{table} + {bytes} * {index}]"),
            $(
                "movzx {index:e}, word ptr [{indices} + {}]",
                concat!($broadcast, " {entry}, [{table} + {bytes} * {index}]"),
                concat!("vpblendd {entries}, {entries}, {entry}, ", $mask),
            )*
            const index_offset($first),
            $(const index_offset($lane),)*
            table = in(reg) $table.as_ptr(),
            bytes = const $bytes,
            indices = in(reg) $indices,
            entries = out(ymm_reg) entries,
            index = out(reg) _,
            entry = out(ymm_reg) _,
            options(pure, readonly, nostack, preserves_flags),
        );
        entries
    }};
}

/// # Safety
/// `indices` points to one of lane 0's in what `find_entries` gave for the table's grid.
#[inline]
#[target_feature(enable = "avx2")]
unsafe fn load_words(table: &[u32], indices: *const u16) -> Avx2 {
    // SAFETY: by the caller's promise.
    Avx2(unsafe {
        load_each!("vpbroadcastd" of 4, table, indices; 0, 1 to 2, 2 to 4, 3 to 8, 4 to 16, 5 to 32, 6 to 64, 7 to 128)
    })
}

/// # Safety
/// As for `load_words`, with entries of two words.
#[inline]
#[target_feature(enable = "avx2")]
unsafe fn load_pairs(table: &[u32], indices: *const u16) -> [Avx2; 2] {
    // SAFETY: by the caller's promise.
    let (a, b) = unsafe {
        (
            _mm256_castsi256_ps(
                load_each!("vpbroadcastq" of 8, table, indices; 0, 1 to 12, 4 to 48, 5 to 192),
            ),
            _mm256_castsi256_ps(
                load_each!("vpbroadcastq" of 8, table, indices; 2, 3 to 12, 6 to 48, 7 to 192),
            ),
        )
    };
    [
        Avx2(_mm256_castps_si256(_mm256_shuffle_ps::<0x88>(a, b))),
        Avx2(_mm256_castps_si256(_mm256_shuffle_ps::<0xdd>(a, b))),
    ]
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
