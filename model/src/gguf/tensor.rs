//! A tensor, and the reading of its bytes.

use std::fmt;
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use terrace_format::{Shape, dequantize_rows};

use super::file::ModelFile;
use super::shard::Shard;
use crate::Result;

/// A tensor of a type that the kernels know, lying wholly within its file, which it keeps open.
#[derive(Clone)]
pub struct Tensor {
    pub name: String,
    /// All outer dimensions count as rows, so a vector has one row, and stacked experts follow each other.
    pub shape: Shape,
    /// The dimensions, outermost first.
    pub dims: Vec<usize>,
    pub(super) shard: Arc<Shard>,
    pub(super) offset_bytes: usize,
    /// If the rows do not all follow each other in the file.
    pub(super) runs: Option<Runs>,
    /// Without them, a type that has row scales gets scales of 1.
    pub(super) scales: Option<Scales>,
}

/// The tensor `NAME.scale` that goes with `NAME.weight`. It has one value, or one for each expert.
#[derive(Clone)]
pub(super) struct Scales {
    pub tensor: Arc<Tensor>,
    /// Its values, once any part of the scaled tensor has been read. A header alone is enough to open a model.
    pub values: Arc<OnceLock<Vec<f32>>>,
    /// The rows that share a value.
    pub rows_each: usize,
    /// The row of the file's tensor at which a part of it starts.
    pub first_row: usize,
}

/// The file has `groups` groups of `stride` rows. The tensor is the first of `parts` from every group, then the second
/// from every group, and so on.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Runs {
    parts: Vec<Range<usize>>,
    stride: usize,
    groups: usize,
}

impl Tensor {
    /// Reads the whole tensor as an untiled matrix. For bulk data, use [`read_untiled`](Self::read_untiled).
    pub fn bytes(&self) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.shape.untiled_bytes()];
        self.read_untiled(0..self.shape.rows, &mut bytes).map(|()| bytes)
    }

    /// Fills `out` with these rows as an untiled matrix: their blocks, and then any row scales.
    pub fn read_untiled(&self, rows: Range<usize>, out: &mut [u8]) -> Result<()> {
        let (blocks, row_scales) = out.split_at_mut(rows.len() * self.shape.row_bytes());
        let row_scales = row_scales.as_chunks_mut().0;
        row_scales.fill(1f32.to_le_bytes());
        if let Some(Scales { tensor, values, rows_each, first_row }) = &self.scales {
            let values = match values.get() {
                Some(values) => values,
                None => tensor.floats().map(|read| values.get_or_init(|| read))?,
            };
            for (row, scale) in rows.clone().zip(row_scales) {
                *scale = values[(first_row + self.run_from(row).start) / rows_each].to_le_bytes();
            }
        }
        self.read_rows(rows.start, blocks)
    }

    /// The name of the tensor that scales this one's rows.
    pub fn scale_name(&self) -> Option<&str> {
        self.scales.as_ref().map(|scales| scales.tensor.name.as_str())
    }

    /// Fills `out` with the bytes from `first_row` on, as the file has them.
    pub fn read_rows(&self, first_row: usize, out: &mut [u8]) -> Result<()> {
        let end = first_row * self.shape.row_bytes() + out.len();
        assert!(end <= self.shape.bytes(), "a read passes the end of {}", self.name);
        let (mut row, mut rest) = (first_row, out);
        while !rest.is_empty() {
            let (rows, run) = (self.run_from(row).len(), std::mem::take(&mut rest));
            let (run, after) = run.split_at_mut(run.len().min(rows * self.shape.row_bytes()));
            self.file().read(self.row_offset_bytes(row), run).map_err(|problem| problem.at(self.path()))?;
            (row, rest) = (row + rows, after);
        }
        Ok(())
    }

    /// Reads the whole tensor and dequantizes it.
    pub fn floats(&self) -> Result<Vec<f32>> {
        let mut values = vec![0.0; self.shape.rows * self.shape.cols];
        dequantize_rows(self.shape, &self.bytes()?, &mut values);
        Ok(values)
    }

    /// Part of a matrix, as a matrix of its own.
    pub(crate) fn rows(&self, rows: Range<usize>) -> Self {
        assert!(rows.end <= self.shape.rows && self.runs.is_none(), "{} has no rows {rows:?}", self.name);
        Self {
            shape: Shape { rows: rows.len(), ..self.shape },
            dims: vec![rows.len(), self.shape.cols],
            offset_bytes: self.row_offset_bytes(rows.start) as usize,
            scales: self.scales.clone().map(|all| Scales { first_row: all.first_row + rows.start, ..all }),
            ..self.clone()
        }
    }

    /// The same `parts` of each `stride` rows, as a matrix of its own: such as every head's query, and then every
    /// head's key.
    pub(crate) fn rows_of_each(&self, stride: usize, parts: Vec<Range<usize>>) -> Self {
        let groups = self.shape.rows / stride;
        let rows = groups * parts.iter().map(Range::len).sum::<usize>();
        Self { runs: Some(Runs { parts, stride, groups }), ..self.rows(0..rows) }
    }

    /// Where this row is in the file, with those of the next rows that follow it there. It counts from `offset_bytes`.
    fn run_from(&self, mut row: usize) -> Range<usize> {
        let Some(Runs { parts, stride, groups }) = &self.runs else { return row..self.shape.rows };
        for part in parts {
            if row < groups * part.len() {
                let group_start = row / part.len() * stride;
                return group_start + part.start + row % part.len()..group_start + part.end;
            }
            row -= groups * part.len();
        }
        panic!("a read passes the end of {}", self.name)
    }

    /// A row's offset from the start of the file.
    pub(crate) fn row_offset_bytes(&self, row: usize) -> u64 {
        (self.offset_bytes + self.run_from(row).start * self.shape.row_bytes()) as u64
    }

    pub(crate) fn file(&self) -> &ModelFile {
        &self.shard.file
    }

    pub(crate) fn path(&self) -> &Path {
        &self.shard.file.path
    }
}

impl PartialEq for Tensor {
    fn eq(&self, other: &Self) -> bool {
        (self.path(), self.offset_bytes, self.shape, &self.runs)
            == (other.path(), other.offset_bytes, other.shape, &other.runs)
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{:?} {} {:?}", self.name, self.shape.ty, self.dims)
    }
}
