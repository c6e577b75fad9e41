//! A tower's matrix products.

use std::cell::RefCell;
use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use terrace_format::exp;
use terrace_program::tower::{Epilogue, Linear};

use super::tile::{add_to, tile};
use super::{Context, Job};
use crate::lanes::{Floats, Lanes};
use crate::shared::room;

/// A task computes this many rows of the input times this many of the matrix. Its results stay in L2.
const TASK_ROWS: usize = 512;
const TASK_COLUMNS: usize = 96;
/// Sums are made in segments of this length, each from zero. That much of a panel stays in L1.
const DEPTH: usize = 256;
/// Rows of weights lie this far apart, which spreads them over the cache's sets.
const STRIDE: usize = DEPTH + 16;

thread_local! {
    /// A segment of a task's weights, as f32.
    static WEIGHTS: RefCell<Vec<f32>> = const { RefCell::new(Vec::new()) };
}

impl Job for Linear {
    fn tasks(&self, context: &Context<'_>) -> usize {
        context.rows(self.out).div_ceil(TASK_ROWS) * self.matrix.rows.div_ceil(TASK_COLUMNS)
    }

    #[inline(always)]
    fn run<L: Lanes, const P: usize, const R: usize>(&self, context: &Context<'_>, task: usize) {
        let (&Self { input, matrix, bias, epilogue, out }, run) = (self, context.run);
        let across = matrix.rows.div_ceil(TASK_COLUMNS);
        let (first_panel, first) = (task / across * TASK_ROWS / P, task % across * TASK_COLUMNS);
        let panels = first_panel..context.panels(out).min(first_panel + TASK_ROWS / P);
        let columns = first..matrix.rows.min(first + TASK_COLUMNS);
        // SAFETY: these columns of these panels are this task's alone, and it holds one slice of them at a time.
        let results = |panel| unsafe { context.write::<P>(out, panel, columns.clone()) };
        for panel in panels.clone() {
            for (column, &bias) in results(panel).iter_mut().zip(&context.vector(bias)[first..]) {
                for value in column {
                    *value = if epilogue == Epilogue::Add { *value + bias } else { bias };
                }
            }
        }

        let (halves, mut buffer) = (&run.weights[run.tower.weights[matrix.id.0].clone()], WEIGHTS.take());
        let weights = room(&mut buffer, TASK_COLUMNS * STRIDE);
        for start in (0..matrix.cols).step_by(DEPTH) {
            let depth = DEPTH.min(matrix.cols - start);
            for (row, floats) in columns.clone().zip(weights.chunks_exact_mut(STRIDE)) {
                let (high, low) = halves.split_at(2 * matrix.rows * matrix.cols);
                let at = 2 * (row * matrix.cols + start);
                widen::<L>(&high[at..], low.get(at..).unwrap_or_default(), &mut floats[..depth]);
            }
            for panel in panels.clone() {
                // SAFETY: this step does not write its input.
                let segment = unsafe { context.read::<P>(input, panel, start..start + depth) };
                for (weights, results) in weights.chunks_exact(R * STRIDE).zip(results(panel).chunks_mut(R)) {
                    add_to::<L, P, R>(tile::<L, P, R, STRIDE, 1>(weights, segment), results);
                }
            }
        }
        WEIGHTS.set(buffer);

        for panel in panels {
            let values = results(panel).as_flattened_mut();
            match epilogue {
                Epilogue::None | Epilogue::Add => {}
                Epilogue::GeluTanh => apply(values, gelu_tanh),
                Epilogue::GeluErf => apply(values, gelu_erf),
            }
        }
    }
}

/// Converts f16 values, and adds those of the second plane if there is one.
#[inline(always)]
fn widen<L: Lanes>(high: &[u8], low: &[u8], floats: &mut [f32]) {
    for (floats, halves) in floats.chunks_exact_mut(L::COUNT).zip(high.chunks_exact(2 * L::COUNT)) {
        L::Floats::load_f16(halves).store(floats);
    }
    for (floats, halves) in floats.chunks_exact_mut(L::COUNT).zip(low.chunks_exact(2 * L::COUNT)) {
        (L::Floats::load(floats) + L::Floats::load_f16(halves)).store(floats);
    }
}

#[inline(always)]
fn apply(values: &mut [f32], function: impl Fn(f32) -> f32) {
    for value in values {
        *value = function(*value);
    }
}

/// With `(1 + tanh(u)) / 2 = sigmoid(2u)`.
#[inline(always)]
fn gelu_tanh(x: f32) -> f32 {
    x / (1.0 + exp(-2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2 * x * (0.044715 * x).mul_add(x, 1.0)))
}

/// With Hastings' approximation of `1 - erf(z)`, which is off by at most 1.5e-7.
#[inline(always)]
fn gelu_erf(x: f32) -> f32 {
    let z = x.abs() * FRAC_1_SQRT_2;
    let (t, mut sum) = (z.mul_add(0.327_591_1, 1.0).recip(), 0.0);
    for coefficient in [1.061_405_4, -1.453_152_1, 1.421_413_8, -0.284_496_72, 0.254_829_6] {
        sum = (sum + coefficient) * t;
    }
    let tail = 0.5 * sum * exp(-z * z);
    x * if x < 0.0 { tail } else { 1.0 - tail }
}
