//! Reads GGUF blocks: one plain decoder for each type.

use std::array::from_fn;

use half::{bf16, f16};

use crate::{GROUP_VALUES, TensorType};

/// 32 weights of a quantized row, in the terms of `docs/numerics.md`.
pub(crate) struct Group {
    pub w: [i32; GROUP_VALUES],
    pub scale: f32,
    pub min: Option<f32>,
    /// A further scale for each 16 values.
    pub half_scales: [i32; 2],
}

impl Group {
    fn new(scale: f32, w: impl FnMut(usize) -> i32) -> Self {
        Self { w: from_fn(w), scale, min: None, half_scales: [1, 1] }
    }

    fn value(&self, index: usize) -> f32 {
        let scaled = self.scale * self.half_scales[index / 16] as f32 * self.w[index] as f32;
        self.min.map_or(scaled, |min| scaled + min)
    }
}

/// The groups of whole quantized blocks, in order.
pub(crate) fn groups(ty: TensorType, bytes: &[u8]) -> impl Iterator<Item = Group> {
    let decode: fn(&[u8], usize) -> Group = match ty {
        TensorType::Q8_0 => q8_0,
        TensorType::Q4K => q4_k,
        TensorType::Q5K => q5_k,
        TensorType::Q6K => q6_k,
        TensorType::F32 | TensorType::F16 | TensorType::BF16 => unreachable!("{ty} has no groups"),
    };
    bytes
        .chunks_exact(ty.block_bytes())
        .flat_map(move |block| (0..ty.block_values() / GROUP_VALUES).map(move |group| decode(block, group)))
}

fn f16_at(bytes: &[u8], at: usize) -> f32 {
    f16::from_le_bytes([bytes[at], bytes[at + 1]]).to_f32()
}

fn bits(byte: u8, lowest: usize, count: usize) -> i32 {
    i32::from(byte >> lowest) & ((1 << count) - 1)
}

/// d, 32 signed bytes.
fn q8_0(block: &[u8], _: usize) -> Group {
    Group::new(f16_at(block, 0), |i| i32::from(block[2 + i] as i8))
}

/// What Q4_K and Q5_K start with: d, dmin, and 12 bytes with a 6-bit scale and minimum for each group.
fn with_packed_scales(block: &[u8], group: usize, w: impl FnMut(usize) -> i32) -> Group {
    let packed = &block[4..16];
    let six_bits = |which: usize| match group {
        0..4 => bits(packed[4 * which + group], 0, 6),
        _ => bits(packed[4 + group], 4 * which, 4) | bits(packed[4 * which + group - 4], 6, 2) << 4,
    };
    let min = -(f16_at(block, 2) * six_bits(1) as f32);
    Group { min: Some(min), ..Group::new(f16_at(block, 0) * six_bits(0) as f32, w) }
}

/// Packed scales, then 32 bytes of nibbles for each two groups.
fn q4_k(block: &[u8], group: usize) -> Group {
    with_packed_scales(block, group, |i| bits(block[16 + group / 2 * 32 + i], group % 2 * 4, 4))
}

/// Packed scales, 32 bytes of fifth bits, then nibbles as in Q4_K.
fn q5_k(block: &[u8], group: usize) -> Group {
    with_packed_scales(block, group, |i| {
        bits(block[48 + group / 2 * 32 + i], group % 2 * 4, 4) | bits(block[16 + i], group, 1) << 4
    })
}

/// 128 bytes of nibbles, 64 of upper bit pairs, 16 signed scales, d.
fn q6_k(block: &[u8], group: usize) -> Group {
    let (half, quarter) = (group / 4, group % 4);
    let w = |i: usize| {
        let low = bits(block[half * 64 + quarter % 2 * 32 + i], quarter / 2 * 4, 4);
        (low | bits(block[128 + half * 32 + i], quarter * 2, 2) << 4) - 32
    };
    let half_scales = from_fn(|which| i32::from(block[192 + 2 * group + which] as i8));
    Group { half_scales, ..Group::new(f16_at(block, 208), w) }
}

/// Decodes untiled blocks, to the same bits as the `gguf` Python package.
pub fn dequantize(ty: TensorType, bytes: &[u8], values: &mut [f32]) {
    assert_eq!(
        bytes.len() * ty.block_values(),
        values.len() * ty.block_bytes(),
        "{} bytes of {ty} are not {} values",
        bytes.len(),
        values.len()
    );
    match ty {
        TensorType::F32 => widen(bytes, values, f32::from_le_bytes),
        TensorType::F16 => widen(bytes, values, |bytes| f16::from_le_bytes(bytes).to_f32()),
        TensorType::BF16 => widen(bytes, values, |bytes| bf16::from_le_bytes(bytes).to_f32()),
        _ => {
            for (group, values) in groups(ty, bytes).zip(values.as_chunks_mut::<GROUP_VALUES>().0) {
                *values = from_fn(|index| group.value(index));
            }
        }
    }
}

fn widen<const BYTES: usize>(bytes: &[u8], values: &mut [f32], read: impl Fn([u8; BYTES]) -> f32) {
    for (value, bytes) in values.iter_mut().zip(bytes.as_chunks().0) {
        *value = read(*bytes);
    }
}

/// Encodes whole Q8_0 blocks as llama.cpp's converter does: halves round away from zero.
pub fn quantize_q8_0(values: &[f32], bytes: &mut [u8]) {
    const BLOCK_BYTES: usize = TensorType::Q8_0.block_bytes();
    assert_eq!(values.len() * BLOCK_BYTES, bytes.len() * GROUP_VALUES, "bytes for {} values", values.len());
    let blocks = bytes.as_chunks_mut::<BLOCK_BYTES>().0;
    for (values, block) in values.as_chunks::<GROUP_VALUES>().0.iter().zip(blocks) {
        let d = values.iter().fold(0.0, |amax: f32, value| amax.max(value.abs())) / 127.0;
        let inverse = if d == 0.0 { 0.0 } else { 1.0 / d };
        block[..2].copy_from_slice(&f16::from_f32(d).to_le_bytes());
        for (byte, value) in block[2..].iter_mut().zip(values) {
            // `f32::round` is a library call without SSE4; in f64 the added half is exact.
            let scaled = f64::from(value * inverse);
            *byte = (scaled + 0.5f64.copysign(scaled)) as i8 as u8;
        }
    }
}
