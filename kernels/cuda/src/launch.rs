//! The grid of each kernel. No choice here changes a result's bits.

use crate::Kernels;
use crate::args::*;
use crate::module::Kernel;

/// A kernel with its grid and arguments, for `Stream::launch`.
pub struct Launch<A> {
    pub(crate) kernel: Kernel,
    pub(crate) grid: [usize; 3],
    pub(crate) threads: usize,

    pub(crate) args: A,
}

pub(crate) fn launch<A>(kernel: Kernel, grid: [usize; 3], threads: usize, args: A) -> Launch<A> {
    Launch { kernel, grid, threads, args }
}

/// The two forms of attention; see `device/attention.cu`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AttentionForm {
    Pieces,
    Whole,
}

impl Kernels {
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
        let (attend, merge) = match form {
            AttentionForm::Pieces => {
                let beside = (self.card.multiprocessors / (shapes.kv_heads * tiles)).max(8);
                let grid = [beside.min(args.parts as usize), shapes.kv_heads, tiles];
                (launch(self.attend_pieces, grid, 128, args), self.merge_pieces)
            }
            AttentionForm::Whole => {
                (launch(self.attend_whole, [shapes.kv_heads, tiles, 1], 128, args), self.merge_whole)
            }
        };
        [
            launch(
                self.store_heads,
                [(shapes.heads + 2 * shapes.kv_heads).div_ceil(4), tokens, 1],
                128,
                args,
            ),
            attend,
            launch(merge, [(shapes.heads * shapes.head_size).div_ceil(512), tokens, 1], 128, args),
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
