//! A tower's steps that make each row by itself. A task is a panel of the result.

use terrace_program::tower::{LayerNorm, Patches, Positions};

use super::{Context, Job};
use crate::lanes::Lanes;

impl Job for Patches {
    fn tasks(&self, context: &Context<'_>) -> usize {
        context.panels(self.out)
    }

    #[inline(always)]
    fn run<L: Lanes, const P: usize, const R: usize>(&self, context: &Context<'_>, panel: usize) {
        let (side, pixels) = (context.run.tower.patch_pixels, context.run.pixels.as_chunks::<3>().0);
        let picture_width = 2 * side * context.run.grid.columns;
        // SAFETY: the panel is this task's.
        let out = unsafe { context.write::<P>(self.out, panel, 0..3 * side * side) };
        for lane in 0..P {
            let [row, column] = context.place(panel, lane);
            for (index, line) in out.chunks_exact_mut(side).enumerate() {
                let (channel, y) = (index / side, row * side + index % side);
                for (value, pixel) in line.iter_mut().zip(&pixels[y * picture_width + column * side..]) {
                    value[lane] =
                        (f32::from(pixel[channel]) / 255.0 - self.mean[channel]) / self.deviation[channel];
                }
            }
        }
    }
}

impl Job for Positions {
    fn tasks(&self, context: &Context<'_>) -> usize {
        context.panels(self.out)
    }

    #[inline(always)]
    fn run<L: Lanes, const P: usize, const R: usize>(&self, context: &Context<'_>, panel: usize) {
        let (table, width, grid) =
            (context.vector(self.table), context.run.tower.width(self.out), context.run.grid);
        // The two entries of the table that a patch lies between on one axis, each with its share.
        let neighbours = |patch: usize, tokens: usize| {
            let (place, spans) = (patch * (self.side - 1), 2 * tokens - 1);
            let (before, beyond) = (place / spans, (place % spans) as f32 / spans as f32);
            [(before, 1.0 - beyond), ((before + 1).min(self.side - 1), beyond)]
        };
        // SAFETY: the panel is this task's.
        let out = unsafe { context.write::<P>(self.out, panel, 0..width) };
        out.fill([0.0; P]);
        for lane in 0..P {
            let [row, column] = context.place(panel, lane);
            for (y, vertical) in neighbours(row, grid.rows) {
                for (x, horizontal) in neighbours(column, grid.columns) {
                    for (sum, entry) in out.iter_mut().zip(&table[(y * self.side + x) * width..]) {
                        sum[lane] += vertical * horizontal * entry;
                    }
                }
            }
        }
    }
}

impl Job for LayerNorm {
    fn tasks(&self, context: &Context<'_>) -> usize {
        context.panels(self.out)
    }

    #[inline(always)]
    fn run<L: Lanes, const P: usize, const R: usize>(&self, context: &Context<'_>, panel: usize) {
        let (width, last) = (self.weights.len, context.rows(self.out) - 1);
        let joined = context.run.tower.width(self.out) / width;
        // SAFETY: this step does not write its input.
        let input = |panel| unsafe { context.read::<P>(self.input, panel, 0..width) };
        // SAFETY: the panel is this task's.
        let out = unsafe { context.write::<P>(self.out, panel, 0..joined * width) };
        for (part, out) in out.chunks_exact_mut(width).enumerate() {
            if joined == 1 {
                out.copy_from_slice(input(panel));
            } else {
                for lane in 0..P {
                    let patch = last.min(panel * P + lane) * joined + part;
                    out.iter_mut().zip(input(patch / P)).for_each(|(to, from)| to[lane] = from[patch % P]);
                }
            }
            normalize(out, [context.vector(self.weights), context.vector(self.bias)], self.epsilon);
        }
    }
}

#[inline(always)]
fn normalize<const P: usize>(columns: &mut [[f32; P]], [weights, bias]: [&[f32]; 2], epsilon: f32) {
    let (count, mut sums, mut squares) = (columns.len() as f32, [0f32; P], [0f32; P]);
    for column in &*columns {
        for lane in 0..P {
            sums[lane] += column[lane];
        }
    }
    let means = sums.map(|sum| sum / count);
    for column in &mut *columns {
        for lane in 0..P {
            column[lane] -= means[lane];
            squares[lane] = column[lane].mul_add(column[lane], squares[lane]);
        }
    }
    let scales = squares.map(|sum| (sum / count + epsilon).sqrt().recip());
    for ((column, &weight), &bias) in columns.iter_mut().zip(weights).zip(bias) {
        for lane in 0..P {
            column[lane] = (column[lane] * scales[lane]).mul_add(weight, bias);
        }
    }
}
