//! An open model, and the reading of its weights.

use std::cell::RefCell;
use std::ops::Range;
use std::path::{Path, PathBuf};

use terrace_format::{Shape, TILE_ROWS, dequantize_rows, tile};
use terrace_program::{Bank, WeightId};

use crate::ngrams::NgramReader;
use crate::{
    ExpertStack, Files, Gguf, Problem, Projector, Result, Source, Sources, Spec, Tensor, architecture,
};

/// Small enough to stay in a core's cache between the read and the tiling.
const READ_BYTES: usize = 256 << 10;
const FINGERPRINT_BYTES_PER_BANK: usize = 4096;

thread_local! {
    static READ_BUFFER: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The file with the draft layer, which may be the model's own.
    pub mtp: Option<PathBuf>,
    /// Read the n-gram table past the page cache.
    pub direct_ngrams: bool,
    /// Files that are open already. The others are opened by name.
    pub files: Files,
}

/// Weights are copied out of the page cache and never mapped in bulk, so that a process's resident set
/// holds only what it keeps. Any number of threads may read at once.
#[derive(Debug)]
pub struct Model {
    files: Files,
    gguf: Gguf,
    spec: Spec,
    sources: Sources,
    ngrams: Option<NgramReader>,
    projector: Option<Projector>,
}

impl Model {
    /// Reads the header only, and leaves out any draft layer. It fails unless the kernels can run every tensor.
    pub fn open(path: &Path) -> Result<Self> {
        Self::open_with(path, &Options::default())
    }

    pub fn open_with(path: &Path, options: &Options) -> Result<Self> {
        let mut files = options.files.clone();
        let gguf = Gguf::open_in(&mut files, path)?;
        let separate = options
            .mtp
            .as_deref()
            .filter(|&mtp| mtp != path)
            .map(|mtp| Gguf::open_in(&mut files, mtp))
            .transpose()?;
        let draft = options.mtp.as_ref().map(|_| separate.as_ref().unwrap_or(&gguf));
        let (spec, sources) = architecture::build(&gguf, draft)?;
        let ngrams = sources.ngrams.as_ref().map(|table| NgramReader::new(table, options.direct_ngrams));
        Ok(Self { files, ngrams: ngrams.transpose()?, gguf, spec, sources, projector: None })
    }

    /// Refuses a model that no projector would let read pictures.
    pub fn check_can_see(&self) -> Result<()> {
        architecture::qwen3vl::check_model(&self.gguf, &self.spec)
    }

    /// Adds the vision tower of an `mmproj` file. It reads the header only.
    pub fn with_projector(mut self, path: &Path) -> Result<Self> {
        self.check_can_see()?;
        let projector =
            architecture::qwen3vl::build(&Gguf::open_in(&mut self.files, path)?, self.spec.hidden)?;
        self.spec.tower = Some(projector.tower.clone());
        Ok(Self { projector: Some(projector), ..self })
    }

    pub fn projector(&self) -> Option<&Projector> {
        self.projector.as_ref()
    }

    /// Whether the model's own path will do for `Options::mtp`.
    pub fn has_own_draft(&self) -> bool {
        architecture::has_draft(&self.gguf)
    }

    pub fn files(&self) -> &Files {
        &self.files
    }

    pub fn gguf(&self) -> &Gguf {
        &self.gguf
    }

    pub fn spec(&self) -> &Spec {
        &self.spec
    }

    pub fn sources(&self) -> &Sources {
        &self.sources
    }

    pub fn banks(&self) -> &[Bank] {
        &self.spec.program.tables.banks
    }

    /// Identifies the model's routing: FNV-1a over its expert counts and the start of each main router.
    /// Quantizers leave routers in F32, so a model keeps it when it is renamed, split or requantized.
    pub fn fingerprint(&self) -> Result<u64> {
        let spec = &self.spec;
        let banks = &self.sources.banks[spec.program.main_banks()];
        let counts = [banks.len(), spec.experts, spec.experts_used].map(|count| (count as u64).to_le_bytes());
        let mut bytes = [spec.architecture.as_bytes(), counts.as_flattened()].concat();
        for bank in banks {
            let start = bytes.len();
            bytes.resize(start + bank.router.shape.bytes().min(FINGERPRINT_BYTES_PER_BANK), 0);
            bank.router.read_rows(0, &mut bytes[start..])?;
        }
        let step = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
        Ok(bytes.into_iter().fold(0xcbf2_9ce4_8422_2325, step))
    }

    /// Fills `out` with a weight's bytes from `offset` on, as a device holds them. A matrix may be read in whole tiles
    /// at a time; any other weight is read at once.
    pub fn read_weight(&self, weight: WeightId, offset: usize, out: &mut [u8]) -> Result<()> {
        match &self.sources.weights[weight.0] {
            Source::Floats(tensor) => out.copy_from_slice(bytemuck::cast_slice(&tensor.floats()?)),
            Source::Constant(values) => out.copy_from_slice(bytemuck::cast_slice(values)),
            Source::Matrix(tensor) => {
                let row_at =
                    |bytes: usize| (bytes / tensor.shape.tile_bytes() * TILE_ROWS).min(tensor.shape.rows);
                self.tile_rows(tensor, row_at(offset)..row_at(offset + out.len()), out)?;
            }
            Source::Mlp(stack) => self.read_blob(stack, 0, out)?,
        }
        Ok(())
    }

    /// Fills the first `layout.bytes` of `blob` with an expert's blob, its padding zeroed.
    pub fn read_expert(&self, bank: usize, expert: usize, blob: &mut [u8]) -> Result<()> {
        self.read_blob(&self.sources.banks[bank].experts, expert, blob)
    }

    fn read_blob(&self, stack: &ExpertStack, expert: usize, blob: &mut [u8]) -> Result<()> {
        let mut rest = &mut blob[..stack.layout.bytes];
        for (matrix, offset) in stack.matrices(expert).iter().zip(stack.layout.offsets).rev() {
            let room;
            (rest, room) = rest.split_at_mut(offset);
            self.tile_rows(matrix, 0..matrix.shape.rows, room)?;
            room[matrix.shape.tiled_bytes()..].fill(0);
        }
        stack.layout.write_biases(&stack.biases(expert)?, blob);
        Ok(())
    }

    /// The first layer's input for a token: `hidden` values.
    pub fn embed(&self, token: u32, out: &mut [f32]) -> Result<()> {
        let (Sources { embedding, embedding_scale, .. }, vocab) = (&self.sources, self.spec.vocab);
        if token as usize >= vocab {
            return Err(self.gguf.error(Problem::TokenOutOfRange { token, vocab }));
        }
        self.with_rows(embedding, token as usize, 1, |row| {
            dequantize_rows(Shape { rows: 1, ..embedding.shape }, row, out)
        })?;
        out.iter_mut().for_each(|value| *value *= embedding_scale);
        Ok(())
    }

    /// Fills `out` with `NgramTable::width` values for each token. `history` has the tokens just before
    /// them: `Spec::history_tokens` or more, or all that there are.
    pub fn ngram_rows(&self, history: &[u32], tokens: &[u32], out: &mut [f32]) -> Result<()> {
        self.ngrams.as_ref().map_or(Ok(()), |reader| reader.read(history, tokens, out))
    }

    fn tile_rows(&self, tensor: &Tensor, rows: Range<usize>, out: &mut [u8]) -> Result<()> {
        let rows_per_read = (READ_BYTES / tensor.shape.tile_bytes()).max(1) * TILE_ROWS;
        for first in rows.clone().step_by(rows_per_read) {
            let piece = Shape { rows: rows_per_read.min(rows.end - first), ..tensor.shape };
            let out = &mut out[(first - rows.start) / TILE_ROWS * piece.tile_bytes()..];
            self.with_rows(tensor, first, piece.rows, |bytes| tile(piece, bytes, out))?;
        }
        Ok(())
    }

    fn with_rows(&self, tensor: &Tensor, first: usize, count: usize, take: impl FnOnce(&[u8])) -> Result<()> {
        READ_BUFFER.with_borrow_mut(|buffer| {
            let bytes = Shape { rows: count, ..tensor.shape }.untiled_bytes();
            buffer.resize(buffer.len().max(bytes), 0);
            tensor.read_untiled(first..first + count, &mut buffer[..bytes])?;
            take(&buffer[..bytes]);
            Ok(())
        })
    }
}
