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

/// A thread for each four of a row's values.
fn by_fours<A>(kernel: Kernel, values: usize, rows: usize, args: A) -> Launch<A> {
    launch(kernel, [values.div_ceil(512), rows, 1], 128, args)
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
        let (shapes, values) = (&self.shapes, self.shapes.heads * self.shapes.head_size);
        let (attend, merge) = match form {
            AttentionForm::Pieces => {
                let beside = (2 * self.card.multiprocessors / (shapes.kv_heads * tiles)).max(8);
                let merge_threads = (args.parts as usize).next_multiple_of(32).min(32 * MERGE_WARPS);
                let grid = [beside.min(args.parts as usize), shapes.kv_heads, tiles];
                (
                    launch(self.attend_pieces, grid, 128, args),
                    launch(self.merge_pieces, [values / 32, tokens, 1], merge_threads, args),
                )
            }
            AttentionForm::Whole => (
                launch(self.attend_whole, [shapes.kv_heads, tiles, 1], 128, args),
                by_fours(self.merge_whole, values, tokens, args),
            ),
        };
        [
            launch(
                self.store_heads,
                [(shapes.heads + 2 * shapes.kv_heads).div_ceil(4), tokens, 1],
                128,
                args,
            ),
            attend,
            merge,
        ]
    }

    /// Before `attention`, for a layer with an indexer.
    pub fn index(&self, tokens: usize, args: AttentionArgs) -> [Launch<AttentionArgs>; 4] {
        let beside = (4 * self.card.multiprocessors).div_ceil(tokens).min(args.mask_words as usize);
        [
            launch(
                self.store_index_heads,
                [(self.shapes.indexer().heads + 1).div_ceil(4), tokens, 1],
                128,
                args,
            ),
            launch(self.pool_index_keys, [tokens, 1, 1], 32, args),
            launch(self.score_blocks, [beside, tokens, 1], 256, args),
            launch(self.select_blocks, [tokens, 1, 1], 256, args),
        ]
    }

    /// `runs` is any bound on their number.
    pub fn delta_net(&self, tokens: usize, runs: usize, args: DeltaArgs) -> [Launch<DeltaArgs>; 3] {
        let shape = self.shapes.delta_net();
        let values = shape.value_heads * shape.head_size;
        [
            by_fours(self.prepare_delta, shape.channels(), tokens, args),
            launch(self.step_delta, [values / 16, runs, 1], 128, args),
            by_fours(self.gate_delta, values, tokens, args),
        ]
    }

    pub fn recall(&self, tokens: usize, args: RecallArgs) -> [Launch<RecallArgs>; 2] {
        [
            launch(self.gate_ngrams, [tokens, self.shapes.streams, 1], NORM_THREADS, args),
            by_fours(self.convolve_ngrams, args.convolution.channels as usize, tokens, args),
        ]
    }

    pub fn squeeze(&self, rows: usize, args: SqueezeArgs) -> Launch<SqueezeArgs> {
        launch(self.squeeze, [rows, 1, 1], 128, args)
    }

    pub fn blend(&self, rows: usize, args: BlendArgs) -> Launch<BlendArgs> {
        by_fours(self.blend, self.shapes.hidden, rows, args)
    }

    pub fn take_side(&self, args: SideArgs) -> Launch<SideArgs> {
        by_fours(self.take_side, args.values as usize, 1, args)
    }

    pub fn join_inputs(&self, tokens: usize, args: JoinArgs) -> Launch<JoinArgs> {
        launch(self.join_inputs, [tokens, 1, 1], NORM_THREADS, args)
    }

    pub fn route(&self, args: RouteArgs) -> impl Iterator<Item = Launch<RouteArgs>> + use<> {
        let picked = args.tokens as usize > PLAN_PICKS_TOKENS;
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

    /// Finds each row's best, and if `weighs` its probability.
    pub fn scan_logits(
        &self,
        rows: usize,
        weighs: bool,
        args: ScanArgs,
    ) -> impl Iterator<Item = Launch<ScanArgs>> + use<> {
        let kernels = [self.scan_logits].into_iter().chain(weighs.then_some(self.weigh_logits));
        kernels.map(move |kernel| {
            launch(kernel, [(args.vocab as usize).div_ceil(8 * LOGIT_BLOCK), rows, 1], 256, args)
        })
    }

    pub fn end_window(&self, args: EndArgs) -> Launch<EndArgs> {
        launch(self.end_window, [1; 3], 512, args)
    }
}

/// 64 blocks fill the link.
fn copy_grid(bytes: u64) -> [usize; 3] {
    [(bytes as usize / 4096).clamp(8, 64), 1, 1]
}
