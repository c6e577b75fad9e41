//! An open `mmproj` file: a vision tower, and the reading of its weights.

use std::sync::Arc;

use terrace_format::{TensorType, to_halves};
use terrace_program::WeightId;
use terrace_program::tower::{Dense, Tower};

use crate::{Result, Tensor};

#[derive(Debug)]
pub struct Projector {
    pub tower: Arc<Tower>,
    /// A smaller picture is enlarged.
    pub least_pixels: usize,
    /// By `WeightId`.
    pub(crate) sources: Vec<TowerSource>,
}

/// A weight may be larger than its tensor. Zeros pad it.
#[derive(Debug)]
pub(crate) enum TowerSource {
    Floats(Tensor),
    Constant(Vec<f32>),
    /// The sum of some tensors, each of whose rows has `cols` values.
    Matrix {
        terms: Vec<Tensor>,
        cols: usize,
        padded: Dense,
    },
}

impl Projector {
    /// Fills `out`, which holds zeros and is as long as the weight, with its bytes as a device takes them.
    pub fn read_weight(&self, weight: WeightId, out: &mut [u8]) -> Result<()> {
        let mut write_floats =
            |values: &[f32]| out[..size_of_val(values)].copy_from_slice(bytemuck::cast_slice(values));
        match &self.sources[weight.0] {
            TowerSource::Floats(tensor) => write_floats(&tensor.floats()?),
            TowerSource::Constant(values) => write_floats(values),
            TowerSource::Matrix { terms, cols, padded } => match &terms[..] {
                [only] if only.shape.ty == TensorType::F16 && self.tower.planes == 1 => {
                    for (to, row) in
                        out.chunks_exact_mut(2 * padded.cols).zip(only.bytes()?.chunks_exact(2 * cols))
                    {
                        to[..row.len()].copy_from_slice(row);
                    }
                }
                _ => {
                    let mut sums = vec![0.0; padded.rows * padded.cols];
                    for term in terms {
                        for (sums, row) in
                            sums.chunks_exact_mut(padded.cols).zip(term.floats()?.chunks_exact(*cols))
                        {
                            sums.iter_mut().zip(row).for_each(|(sum, value)| *sum += value);
                        }
                    }
                    to_halves(&sums, out);
                }
            },
        }
        Ok(())
    }
}
