//! An open model, and the reading of its weights.

use std::cell::RefCell;
use std::ops::Range;
use std::path::Path;

use terrace_scalar::{Shape, TILE_ROWS, dequantize, tile};

use crate::{Gguf, Problem, Result, Spec, Tensor, architecture};

/// Small enough to stay in a core's cache between the read and the tiling.
const READ_BYTES: usize = 256 << 10;
const FINGERPRINT_BYTES_PER_LAYER: usize = 4096;

thread_local! {
    static READ_BUFFER: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

/// Weights are copied out of the page cache and never mapped in bulk, so that a process's resident set
/// holds only what it keeps. Any number of threads may read at once.
#[derive(Debug)]
pub struct Model {
    gguf: Gguf,
    spec: Spec,
}

impl Model {
    /// Reads the header only. It fails unless the kernels can run every tensor.
    pub fn open(path: &Path) -> Result<Self> {
        let gguf = Gguf::open(path)?;
        let spec = architecture::describe(&gguf)?;
        Ok(Self { gguf, spec })
    }

    pub fn gguf(&self) -> &Gguf {
        &self.gguf
    }

    pub fn spec(&self) -> &Spec {
        &self.spec
    }

    /// Identifies the model's routing: FNV-1a over its expert counts and the start of each router.
    /// Quantizers leave routers in F32, so a model keeps it when it is renamed, split or requantized.
    pub fn fingerprint(&self) -> u64 {
        let spec = &self.spec;
        let counts =
            [spec.layers.len(), spec.experts, spec.experts_used].map(|count| (count as u64).to_le_bytes());
        let routers = spec
            .layers
            .iter()
            .flat_map(|layer| self.gguf.mapped(&layer.router).iter().take(FINGERPRINT_BYTES_PER_LAYER));
        let bytes = spec.architecture.as_bytes().iter().chain(counts.as_flattened()).chain(routers);
        bytes
            .fold(0xcbf2_9ce4_8422_2325, |hash, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
    }

    /// A small tensor, such as a norm's weights, as f32.
    pub fn floats(&self, tensor: &Tensor) -> Vec<f32> {
        let mut values = vec![0.0; tensor.shape.rows * tensor.shape.cols];
        dequantize(tensor.shape.ty, self.gguf.mapped(tensor), &mut values);
        values
    }

    /// Fills the first `tiles.len() * tensor.shape.tile_bytes()` of `out` with those tiles.
    pub fn read_tiled(&self, tensor: &Tensor, tiles: Range<usize>, out: &mut [u8]) -> Result<()> {
        assert!(tiles.end <= tensor.shape.tiles(), "{} has no tile {}", tensor.name, tiles.end - 1);
        self.tile_rows(tensor, tiles.start * TILE_ROWS..tensor.shape.rows.min(tiles.end * TILE_ROWS), out)
    }

    /// Fills the first `layout.bytes` of `blob` with an expert's blob, its padding zeroed.
    pub fn read_expert(&self, layer: usize, expert: usize, blob: &mut [u8]) -> Result<()> {
        let experts = &self.spec.layers[layer].experts;
        let (layout, stacks) = (experts.layout, [&experts.gate, &experts.up, &experts.down]);
        let mut rest = &mut blob[..layout.bytes];
        for ((stack, shape), offset) in stacks.into_iter().zip(layout.shapes()).zip(layout.offsets).rev() {
            let room;
            (rest, room) = rest.split_at_mut(offset);
            self.tile_rows(stack, expert * shape.rows..(expert + 1) * shape.rows, room)?;
            room[shape.tiled_bytes()..].fill(0);
        }
        Ok(())
    }

    /// The first layer's input for a token: `hidden` values.
    pub fn embed(&self, token: u32, out: &mut [f32]) -> Result<()> {
        let Spec { ref embedding, vocab, embedding_scale, .. } = self.spec;
        if token as usize >= vocab {
            return Err(self.gguf.error(Problem::TokenOutOfRange { token, vocab }));
        }
        self.with_rows(embedding, token as usize, 1, |row| dequantize(embedding.shape.ty, row, out))?;
        out.iter_mut().for_each(|value| *value *= embedding_scale);
        Ok(())
    }

    fn tile_rows(&self, tensor: &Tensor, rows: Range<usize>, out: &mut [u8]) -> Result<()> {
        let rows_per_read = (READ_BYTES / tensor.shape.tile_bytes()).max(1) * TILE_ROWS;
        for first in rows.clone().step_by(rows_per_read) {
            let piece = Shape { rows: rows_per_read.min(rows.end - first), ..tensor.shape };
            let out = &mut out[(first - rows.start) * piece.row_bytes()..];
            self.with_rows(tensor, first, piece.rows, |bytes| tile(piece, bytes, out))?;
        }
        Ok(())
    }

    fn with_rows(&self, tensor: &Tensor, first: usize, count: usize, take: impl FnOnce(&[u8])) -> Result<()> {
        READ_BUFFER.with_borrow_mut(|buffer| {
            let bytes = count * tensor.shape.row_bytes();
            buffer.resize(buffer.len().max(bytes), 0);
            self.gguf.read_rows(tensor, first, &mut buffer[..bytes])?;
            take(&buffer[..bytes]);
            Ok(())
        })
    }
}
