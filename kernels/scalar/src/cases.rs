//! The cases that every implementation of the kernels is tested on, and made-up weights and inputs.

use half::{bf16, f16};

use crate::{ExpertLayout, GROUP_VALUES, Shape, TensorType, dequantize};

/// SplitMix64.
struct Random(u64);

impl Random {
    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    /// In [0, 1).
    fn uniform(&mut self) -> f32 {
        (self.next() >> 40) as f32 / (1 << 24) as f32
    }

    /// Bell-shaped, with mean 0 and deviation 1: the sum of four uniform numbers.
    fn bell(&mut self) -> f32 {
        let parts: [i16; 4] = bytemuck::cast(self.next());
        parts.into_iter().map(f32::from).sum::<f32>() * (3f32.sqrt() / 65536.0)
    }

    fn fill(&mut self, bytes: &mut [u8]) {
        let (words, rest) = bytes.as_chunks_mut::<8>();
        words.fill_with(|| self.next().to_le_bytes());
        rest.fill_with(|| self.next() as u8);
    }
}

/// Values with mean 0 and deviation 1.
pub fn random_values(count: usize, seed: u64) -> Vec<f32> {
    let mut random = Random(seed);
    (0..count).map(|_| random.bell()).collect()
}

/// Untiled weights with a mean near 0 and a deviation near `1 / sqrt(cols)`. Every bit of a quantized
/// block but its scales is random.
pub fn random_weights(shape: Shape, seed: u64) -> Vec<u8> {
    let mut random = Random(!seed);
    let deviation = (shape.cols as f32).sqrt().recip();
    let floats = (0..shape.rows * shape.cols).map(|_| random.bell() * deviation);
    match shape.ty {
        TensorType::F32 => floats.flat_map(f32::to_le_bytes).collect(),
        TensorType::F16 => floats.flat_map(|value| f16::from_f32(value).to_le_bytes()).collect(),
        TensorType::BF16 => floats.flat_map(|value| bf16::from_f32(value).to_le_bytes()).collect(),
        ty => random_blocks(ty, shape.bytes(), deviation / deviation_at_unit_scale(ty), &mut random),
    }
}

fn random_blocks(ty: TensorType, bytes: usize, typical_scale: f32, random: &mut Random) -> Vec<u8> {
    let mut blocks = vec![0; bytes];
    random.fill(&mut blocks);
    for block in blocks.chunks_exact_mut(ty.block_bytes()) {
        let sign = if random.next() & 1 == 0 { 1.0 } else { -1.0 };
        set_scale(ty, block, sign * typical_scale * (0.5 + random.uniform()));
    }
    blocks
}

/// A minimum is set so that it centres the weights.
fn set_scale(ty: TensorType, block: &mut [u8], d: f32) {
    let fields: &[(usize, f32)] = match ty {
        TensorType::Q4K => &[(0, d), (2, 7.5 * d)],
        TensorType::Q5K => &[(0, d), (2, 15.5 * d)],
        TensorType::Q6K => &[(208, d)],
        TensorType::Q2K => &[(80, d), (82, 1.5 * d)],
        TensorType::Q3K => &[(108, d)],
        TensorType::Q4_1 => &[(0, d), (2, -7.5 * d)],
        TensorType::Q5_1 => &[(0, d), (2, -15.5 * d)],
        TensorType::MXFP4 => {
            block[0] = ((d * std::f32::consts::SQRT_2).to_bits() >> 23) as u8 + 1;
            &[]
        }
        TensorType::IQ1M => {
            for part in 0..4 {
                let nibble = (f16::from_f32(d).to_bits() >> (4 * part)) as u8;
                block[49 + 2 * part] = block[49 + 2 * part] & 15 | nibble << 4;
            }
            &[]
        }
        _ => &[(0, d)],
    };
    for &(at, value) in fields {
        block[at..at + 2].copy_from_slice(&f16::from_f32(value).to_le_bytes());
    }
}

fn deviation_at_unit_scale(ty: TensorType) -> f32 {
    let sample = Shape { ty, rows: 1, cols: 4096 };
    let mut values = vec![0.0; sample.cols];
    dequantize(ty, &random_blocks(ty, sample.bytes(), 1.0, &mut Random(0)), &mut values);
    (values.iter().map(|value| value * value).sum::<f32>() / values.len() as f32).sqrt()
}

/// The least length from `values` on that a row of this type can have.
fn row_length(ty: TensorType, values: usize) -> usize {
    values.next_multiple_of(ty.block_values().max(GROUP_VALUES))
}

/// Matrices, each with a number of tokens: every type with short segments, partial tiles, and token counts
/// on both sides of the sizes that kernels work in. Widths are few, since each is a CUDA program of its own.
pub fn products() -> Vec<(Shape, usize)> {
    const SIZES: [(usize, usize, usize); 10] = [
        (1, 32, 1),
        (16, 32, 2),
        (37, 288, 3),
        (72, 2048, 1),
        (130, 640, 4),
        (48, 640, 7),
        (33, 2048, 8),
        (20, 288, 17),
        (17, 2336, 33),
        (70, 288, 70),
    ];
    let cases_of =
        |ty| SIZES.map(|(rows, cols, tokens)| (Shape { ty, rows, cols: row_length(ty, cols) }, tokens));
    TensorType::ALL.into_iter().flat_map(cases_of).collect()
}

/// Experts, each with a number of tokens: every type alone, and in each position among other types.
pub fn experts() -> Vec<(ExpertLayout, usize)> {
    const TOKENS: [usize; 9] = [1, 2, 3, 5, 1, 8, 19, 4, 70];
    let types = TensorType::ALL;
    let alone = types.map(|ty| [ty; 3]);
    let mixed = (0..types.len()).map(|first| [0, 1, 3].map(|step| types[(first + step) % types.len()]));
    let case = |(index, [gate, up, down]): (usize, [TensorType; 3])| {
        let width = row_length(gate, row_length(up, [96, 288, 512][index % 3]));
        let hidden = row_length(down, [160, 32, 320, 64][index % 4]);
        let layout = ExpertLayout::new(
            Shape { ty: gate, rows: hidden, cols: width },
            Shape { ty: up, rows: hidden, cols: width },
            Shape { ty: down, rows: width, cols: hidden },
        );
        (layout, TOKENS[index % TOKENS.len()])
    };
    alone.into_iter().chain(mixed).enumerate().map(case).collect()
}

/// Panics unless both hold the same numbers to the bit, at least one, and no NaN.
#[track_caller]
pub fn assert_same_bits(actual: &[f32], expected: &[f32], label: impl std::fmt::Display) {
    assert_eq!(actual.len(), expected.len(), "{label}: the lengths differ");
    assert!(!actual.is_empty(), "{label}: nothing to compare");
    for (index, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        assert!(
            actual.to_bits() == expected.to_bits() && !actual.is_nan(),
            "{label}: value {index} is {actual:e} ({:#010x}), expected {expected:e} ({:#010x})",
            actual.to_bits(),
            expected.to_bits()
        );
    }
}
