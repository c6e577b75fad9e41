//! Resizes a picture as transformers does for Qwen's models, to the byte.

use image::RgbImage;
use terrace_ids::Grid;

/// The sizes of picture that a vision tower is given.
#[derive(Clone, Copy, Debug)]
pub struct Sizing {
    /// The side of the square that a token stands for.
    pub token_pixels: usize,
    pub least_pixels: usize,
    pub most_tokens: usize,
}

impl Sizing {
    /// Rounds each side to whole tokens. A picture outside the bounds is scaled into them, in its own proportions.
    pub fn grid(self, width: u32, height: u32) -> Grid {
        let (side, sides) = (self.token_pixels as f64, [height, width].map(f64::from));
        let (area, most) = (sides[0] * sides[1], self.most_tokens as f64 * side * side);
        let (least, rounded) =
            (most.min(self.least_pixels as f64), sides.map(|each| (each / side).round_ties_even()));
        let [rows, columns] = match rounded[0] * rounded[1] * side * side {
            pixels if pixels > most => sides.map(|each| (each / (area / most).sqrt() / side).floor()),
            pixels if pixels < least => sides.map(|each| (each * (least / area).sqrt() / side).ceil()),
            _ => rounded,
        }
        .map(|tokens| (tokens as usize).max(1));
        // Rounding up passes the upper bound only if that is very low.
        let rows = rows.min(self.most_tokens);
        Grid { rows, columns: columns.min(self.most_tokens / rows) }
    }
}

/// An antialiasing filter along one axis, in fixed point.
struct Filter {
    /// For each pixel of the result: the first pixel that it reads, and the weights from there on.
    taps: Vec<(usize, Vec<i32>)>,
    fraction_bits: u32,
}

/// Keys' cubic, with a = -0.5.
fn cubic(x: f64) -> f64 {
    match x.abs() {
        x @ ..1.0 => (1.5 * x - 2.5) * x * x + 1.0,
        x @ ..2.0 => ((-0.5 * x + 2.5) * x - 4.0) * x + 2.0,
        _ => 0.0,
    }
}

impl Filter {
    fn new(from: usize, to: usize) -> Self {
        let scale = from as f64 / to as f64;
        let (reach, narrowing) = (2.0 * scale.max(1.0), scale.max(1.0).recip());
        let weights_of = |pixel: usize| {
            let centre = scale * (pixel as f64 + 0.5);
            let read = (centre - reach + 0.5) as usize..from.min((centre + reach + 0.5) as usize);
            let weights =
                Vec::from_iter(read.clone().map(|at| cubic((at as f64 - centre + 0.5) * narrowing)));
            let total: f64 = weights.iter().sum();
            (read.start, Vec::from_iter(weights.into_iter().map(|weight| weight / total)))
        };
        let exact = Vec::from_iter((0..to).map(weights_of));
        // As many bits as leave the largest weight within an i16.
        let largest = exact.iter().flat_map(|(_, weights)| weights).copied().fold(0.0, f64::max);
        let fixed = |weight: f64, bits: u32| (weight * f64::from(1 << bits)).round() as i32;
        let fraction_bits = (0..22).find(|bits| fixed(largest, bits + 1) > i16::MAX.into()).unwrap_or(22);
        let rounded =
            |weights: Vec<f64>| weights.into_iter().map(|weight| fixed(weight, fraction_bits)).collect();
        Self {
            taps: exact.into_iter().map(|(first, weights)| (first, rounded(weights))).collect(),
            fraction_bits,
        }
    }

    fn byte(&self, sum: i32) -> u8 {
        ((sum + (1 << (self.fraction_bits - 1))) >> self.fraction_bits).clamp(0, 255) as u8
    }

    /// Filters a list of items, each of which has as many bytes as `sums` has room for.
    #[inline(always)]
    fn apply(&self, items: &[u8], sums: &mut [i32], out: &mut Vec<u8>) {
        for (first, weights) in &self.taps {
            sums.fill(0);
            for (weight, item) in weights.iter().zip(items[first * sums.len()..].chunks_exact(sums.len())) {
                sums.iter_mut().zip(item).for_each(|(sum, &byte)| *sum += weight * i32::from(byte));
            }
            out.extend(sums.iter().map(|&sum| self.byte(sum)));
        }
    }
}

/// Rows of RGB bytes. It filters each row, rounds to bytes, and then filters the columns.
pub fn bicubic(image: RgbImage, width: usize, height: usize) -> Vec<u8> {
    let (old_width, old_height, mut pixels) =
        (image.width() as usize, image.height() as usize, image.into_raw());
    if width != old_width {
        let (filter, old) = (Filter::new(old_width, width), pixels);
        pixels = Vec::with_capacity(3 * width * old_height);
        old.chunks_exact(3 * old_width).for_each(|row| filter.apply(row, &mut [0; 3], &mut pixels));
    }
    if height != old_height {
        let old = std::mem::replace(&mut pixels, Vec::with_capacity(3 * width * height));
        Filter::new(old_height, height).apply(&old, &mut vec![0; 3 * width], &mut pixels);
    }
    pixels
}
