//! How one position's K and V lie in a piece.
//!
//! V is the first half of a piece and K the second. With int8, each half ends in a scale for each position.

use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::piece::{MOST_HEAD_VALUES, PIECE_TOKENS};

/// An int8 value is stored plus this, as an unsigned byte.
pub(crate) const INT8_OFFSET: u8 = 128;

/// The type of the values in a KV cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cell {
    F32,
    F16,
    /// With an f32 scale for each position and head.
    Int8,
}

impl Cell {
    pub(crate) fn head_bytes(self, size: usize) -> usize {
        match self {
            Self::F32 => 4 * size,
            Self::F16 => 2 * size,
            Self::Int8 => size + size_of::<f32>(),
        }
    }

    pub(crate) fn store(self, piece: &mut [u8], place: usize, k: &[f32], v: &[f32]) {
        let size = k.len();
        match self {
            Self::F32 => scatter(piece, place, k, v),
            Self::F16 => {
                let mut halves = [[f16::ZERO; MOST_HEAD_VALUES]; 2];
                let [k16, v16] = halves.each_mut().map(|halves| &mut halves[..size]);
                k16.convert_from_f32_slice(k);
                v16.convert_from_f32_slice(v);
                scatter(piece, place, k16.reinterpret_cast(), v16.reinterpret_cast());
            }
            Self::Int8 => {
                let ((k8, k_scale), (v8, v_scale)) = (to_bytes(k), to_bytes(v));
                scatter(piece, place, &k8[..size], &v8[..size]);
                for (half, scale) in piece.chunks_exact_mut(piece.len() / 2).zip([v_scale, k_scale]) {
                    half[PIECE_TOKENS * size..].as_chunks_mut().0[place] = scale.to_le_bytes();
                }
            }
        }
    }
}

/// Multiplies a value for each of the first positions by that position's scale in one half of an int8 piece.
#[inline(always)]
pub(crate) fn apply_scales(half: &[u8], values: &mut [f32]) {
    let scales = half[half.len() - PIECE_TOKENS * size_of::<f32>()..].as_chunks().0;
    for (value, scale) in values.iter_mut().zip(scales) {
        *value *= f32::from_le_bytes(*scale);
    }
}

fn scatter<T: bytemuck::Pod>(piece: &mut [u8], place: usize, k: &[T], v: &[T]) {
    let piece = bytemuck::cast_slice_mut::<u8, T>(piece);
    let (values, keys) = piece.split_at_mut(piece.len() / 2);
    values[place * v.len()..][..v.len()].copy_from_slice(v);
    for (row, value) in keys.as_chunks_mut::<PIECE_TOKENS>().0.iter_mut().zip(k) {
        row[place] = *value;
    }
}

/// A value that is not finite makes the scale so.
fn to_bytes(head: &[f32]) -> ([u8; MOST_HEAD_VALUES], f32) {
    let amax = f32::from_bits(head.iter().map(|value| value.abs().to_bits()).fold(0, u32::max));
    let (mut bytes, factor) = ([0; MOST_HEAD_VALUES], 127.0 / amax);
    for (byte, value) in bytes.iter_mut().zip(head) {
        *byte = INT8_OFFSET.wrapping_add_signed((value * factor).round_ties_even() as i8);
    }
    (bytes, amax / 127.0)
}
