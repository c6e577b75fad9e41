//! The grid of each kernel. No choice here changes a result's bits.

use terrace_scalar::{ExpertLayout, Formats, SEGMENT_VALUES, TILE_ROWS};

use crate::Kernels;
use crate::args::*;
use crate::module::Kernel;

/// A kernel with its grid and arguments, for `Stream::launch`.
pub struct Launch<A> {
    pub(crate) kernel: Kernel,
    pub(crate) grid: [usize; 3],
    pub(crate) threads: usize,
    pub(crate) shared_bytes: usize,
    pub(crate) args: A,
}

fn launch<A>(kernel: Kernel, grid: [usize; 3], threads: usize, args: A) -> Launch<A> {
    Launch { kernel, grid, threads, shared_bytes: 0, args }
}

/// The two forms of a matrix product; see `device/product.cu`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    Narrow,
    Wide,
}

impl Form {
    /// A wide product of the trunk has too few blocks to fill a card until there are many tokens.
    pub fn of_trunk(tokens: usize) -> Self {
        if tokens <= 64 { Self::Narrow } else { Self::Wide }
    }

    pub fn of_experts(pairs: usize, experts: usize) -> Self {
        if pairs <= NARROW_TOKENS * experts { Self::Narrow } else { Self::Wide }
    }

    /// The most tokens that a block takes.
    pub fn tokens(self) -> usize {
        match self {
            Self::Narrow => NARROW_TOKENS,
            Self::Wide => WIDE_TOKENS,
        }
    }

    /// The tiles, threads and shared bytes of a block.
    fn block(self, narrow_tiles: usize, cols: u32, tokens: usize) -> (usize, usize, usize) {
        match self {
            Self::Narrow => {
                let warps = narrow_tiles * segments(cols).min(NARROW_WARPS / narrow_tiles);
                let token_bytes = warps * STAGED_BYTES + 4 * TILE_ROWS * narrow_tiles;
                (narrow_tiles, 32 * warps, tokens.min(NARROW_TOKENS) * token_bytes)
            }
            Self::Wide => {
                (WIDE_TILES, 32 * WIDE_TILES, WIDE_TOKENS * (STAGED_BYTES + 4 * WIDE_RESULT_STRIDE))
            }
        }
    }

    fn choose(self, narrow: Kernel, wide: Kernel) -> Kernel {
        if self == Self::Narrow { narrow } else { wide }
    }
}

fn segments(cols: u32) -> usize {
    (cols as usize).div_ceil(SEGMENT_VALUES)
}

/// The two forms of attention; see `device/attention.cu`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AttentionForm {
    Pieces,
    Whole,
}

impl ExpertArgs {
    /// Fills in the matrices, and keeps only the activation formats that they use.
    pub fn for_layout(self, layout: &ExpertLayout) -> Self {
        let [gate, up, down] =
            std::array::from_fn(|i| Weights::new(layout.shapes()[i], layout.offsets[i] as u64));
        let (input, hidden) =
            (self.input.only(layout.input_formats()), self.hidden.only(Formats::of([layout.down.ty])));
        Self { gate, up, down, input, hidden, ..self }
    }
}

impl Kernels {
    pub fn project(&self, form: Form, args: ProjectArgs) -> Launch<ProjectArgs> {
        let tokens = args.tokens as usize;
        let narrow_tiles = (8 / segments(args.cols)).clamp(1, 4);
        let (tiles, threads, shared_bytes) = form.block(narrow_tiles, args.cols, tokens);
        let blocks =
            args.matrices.iter().map(|matrix| (matrix.rows as usize).div_ceil(TILE_ROWS * tiles)).sum();
        Launch {
            kernel: form.choose(self.project_narrow, self.project_wide),
            grid: [blocks, tokens.div_ceil(form.tokens()), 1],
            threads,
            shared_bytes,
            args: ProjectArgs { tiles: tiles as u32, ..args },
        }
    }

    /// Gate and up, then down, for a window of `tokens`. `items` is a guess at their number.
    pub fn experts(
        &self,
        form: Form,
        tokens: usize,
        items: usize,
        args: ExpertArgs,
    ) -> [Launch<ExpertArgs>; 2] {
        let product = |kernel, rows: u32, cols| {
            let (tiles, threads, shared_bytes) = form.block(4, cols, tokens);
            let grid = [(rows as usize).div_ceil(TILE_ROWS * tiles), items.max(1), 1];
            Launch { kernel, grid, threads, shared_bytes, args: ExpertArgs { tiles: tiles as u32, ..args } }
        };
        [
            product(form.choose(self.gate_up_narrow, self.gate_up_wide), 2 * args.gate.rows, args.down.rows),
            product(form.choose(self.down_narrow, self.down_wide), args.down.rows, args.gate.rows),
        ]
    }

    /// The most queries in a `QueryTile`.
    pub fn tile_queries(&self, form: AttentionForm) -> usize {
        match form {
            AttentionForm::Pieces => 16,
            AttentionForm::Whole => self.shapes.whole_queries(),
        }
    }

    /// `tiles` is their number, or for `Pieces` any bound on it.
    pub fn attention(
        &self,
        form: AttentionForm,
        tokens: usize,
        tiles: usize,
        args: AttentionArgs,
    ) -> [Launch<AttentionArgs>; 3] {
        let shapes = &self.shapes;
        let attend = match form {
            AttentionForm::Pieces => {
                let beside = (4 * self.card.multiprocessors / (shapes.kv_heads * tiles)).max(16);
                launch(
                    self.attend_pieces,
                    [beside.min(args.parts as usize), shapes.kv_heads, tiles],
                    128,
                    args,
                )
            }
            AttentionForm::Whole => launch(self.attend_whole, [shapes.kv_heads, tiles, 1], 128, args),
        };
        [
            launch(
                self.store_heads,
                [(shapes.heads + 2 * shapes.kv_heads).div_ceil(4), tokens, 1],
                128,
                args,
            ),
            attend,
            launch(self.merge_parts, [(shapes.heads * shapes.head_size).div_ceil(512), tokens, 1], 128, args),
        ]
    }

    pub fn route(&self, args: RouteArgs) -> impl Iterator<Item = Launch<RouteArgs>> + use<> {
        let picked = args.tokens > 16;
        let args = RouteArgs { picked: picked.into(), ..args };
        let pick = launch(self.pick_experts, [(args.tokens as usize).div_ceil(8), 1, 1], 256, args);
        picked.then_some(pick).into_iter().chain([launch(
            self.plan,
            [1; 3],
            self.shapes.plan_threads(),
            args,
        )])
    }

    pub fn norm(&self, rows: usize, args: NormArgs) -> Launch<NormArgs> {
        launch(self.add_and_norm, [rows, 1, 1], NORM_THREADS, args)
    }

    pub fn mark_time(&self, args: MarkArgs) -> Launch<MarkArgs> {
        launch(self.mark_time, [1; 3], 1, args)
    }

    pub fn copy_ranges(&self, args: CopyArgs) -> Launch<CopyArgs> {
        launch(self.copy_ranges, copy_grid(args.ranges.iter().map(|range| range.bytes).sum()), 256, args)
    }

    pub fn begin_window(&self, args: BeginArgs) -> Launch<BeginArgs> {
        launch(self.begin_window, copy_grid(args.residual.bytes), 256, args)
    }

    pub fn scan_logits(&self, rows: usize, args: ScanArgs) -> Launch<ScanArgs> {
        launch(self.scan_logits, [(args.vocab as usize).div_ceil(1024), rows, 1], 256, args)
    }

    pub fn end_window(&self, args: EndArgs) -> Launch<EndArgs> {
        launch(self.end_window, [1; 3], 512, args)
    }
}

/// 64 blocks fill the link.
fn copy_grid(bytes: u64) -> [usize; 3] {
    [(bytes as usize / 4096).clamp(8, 64), 1, 1]
}
