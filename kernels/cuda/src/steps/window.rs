//! A pass's first and last kernels, its inputs, and its logits.

use terrace_ids::TableEntry;
use terrace_program::steps::{Input, Logits, Quantize};

use crate::args::{Activations, Best, Counters, LOGIT_BLOCK, Output, Range, WindowDescriptor};
use crate::lowering::Lowering;
use crate::shared::shared;
use crate::unit::{Source, device_files};
use crate::{Command, Launch, Ptr, Unit};

shared! {
    constants {
        BEGIN_THREADS = 1024;
    }

    struct CopyArgs {
        ranges: [Range; 3],
    }

    struct BeginArgs {
        /// The descriptor and the lists, up to the page list.
        lists: Range,
        changed: Ptr<u32>,
        changes: Ptr<TableEntry>,
        table: Ptr<TableEntry>,
        counters: Ptr<Counters>,
        best: Ptr<Best>,
        outputs: u32,
    }

    struct InputArgs {
        rows: Ptr<f32>,
        output: Activations,
        values: u32,
    }

    struct MarkArgs {
        mark_ns: Ptr<u64>,
    }

    struct ScanArgs {
        window: Ptr<WindowDescriptor>,
        outputs: Ptr<Output>,
        logits: Ptr<f32>,
        best: Ptr<Best>,
        /// On the host.
        maxima: Ptr<f32>,
        vocab: u32,
        divisor: f32,
        /// 0 for none.
        soft_cap: f32,
    }

    struct EndArgs {
        window: Ptr<WindowDescriptor>,
        counters: Ptr<Counters>,
        best: Ptr<Best>,
        uses: Range,
        /// The rest is on the host.
        argmax: Ptr<u32>,
        probabilities: Ptr<f32>,
        report: Ptr<Counters>,
        finished: Ptr<u64>,
    }
}

fn unit() -> Unit {
    static SOURCE: Source = Source { name: "window", declarations, text: device_files!("window.cu") };
    let kernels = &[
        "copy_ranges",
        "begin_window",
        "load_input",
        "quantize_rows",
        "mark_time",
        "scan_logits",
        "weigh_logits",
        "end_window",
    ];
    Unit::new(&SOURCE, kernels, Vec::new())
}

/// For a copy by blocks of so many threads, each of which takes 16 bytes at a time.
fn copy_grid(bytes: u64, threads: usize) -> [usize; 3] {
    const THREADS_TO_FILL_LINK: usize = 16384;
    [(bytes as usize / 16).clamp(1, THREADS_TO_FILL_LINK).div_ceil(threads), 1, 1]
}

/// Copies by a kernel, which need not wait for a copy engine that is busy with experts.
pub fn copy_ranges(ranges: [Range; 3]) -> Launch {
    let grid = copy_grid(ranges.iter().map(|range| range.bytes).sum(), 256);
    unit().launch("copy_ranges", grid, 256, CopyArgs { ranges })
}

impl Lowering<'_> {
    pub fn begin_window(&mut self) {
        let (card, pinned) = (self.at.card, self.at.pinned);
        let args = BeginArgs {
            lists: Range { to: card.lists.0, from: pinned.lists.0, bytes: self.lists.pages.0 - card.lists.0 },
            changed: pinned.changed,
            changes: pinned.changes,
            table: card.table,
            counters: card.counters,
            best: card.best,
            outputs: self.shape.outputs as u32,
        };
        let grid = copy_grid(args.lists.bytes, BEGIN_THREADS);
        let launch = unit().launch("begin_window", grid, BEGIN_THREADS, args);
        // Later kernels read the lists and the table before they await.
        self.commands.extend([Command::Barrier, Command::Launch(launch), Command::Barrier]);
    }

    pub fn end_window(&mut self) {
        let (card, pinned) = (self.at.card, self.at.pinned);
        let args = EndArgs {
            window: self.lists.window,
            counters: card.counters,
            best: card.best,
            uses: Range::of(pinned.uses, card.uses, self.tables.experts()),
            argmax: pinned.argmax,
            probabilities: pinned.probabilities,
            report: pinned.counters,
            finished: pinned.finished,
        };
        self.launch([unit().launch("end_window", [1; 3], 512, args)]);
    }

    pub fn input(&mut self, Input { source, out }: Input) {
        let (rows, values) = (self.at.pinned.inputs[source as usize], self.rows(out) * self.width(out));
        let args = InputArgs { rows, output: self.activations(out), values: values as u32 };
        self.launch([unit().by_fours("load_input", values, 1, args)]);
    }

    pub fn quantize(&mut self, Quantize { input, out }: Quantize) {
        let values = self.rows(out) * self.width(out);
        let args =
            InputArgs { rows: self.floats(input), output: self.activations(out), values: values as u32 };
        self.launch([unit().by_fours("quantize_rows", values, 1, args)]);
    }

    /// Notes the card's time in one of `Counters::marks_ns`.
    pub fn mark_time(&mut self, mark: usize) {
        let marks_ns = self.at.card.counters.cast::<u8>().skip(std::mem::offset_of!(Counters, marks_ns));
        self.launch([unit().launch(
            "mark_time",
            [1; 3],
            1,
            MarkArgs { mark_ns: marks_ns.cast().skip(mark) },
        )]);
    }

    pub fn logits(&mut self, Logits { input, divisor, soft_cap }: Logits) {
        let args = ScanArgs {
            window: self.lists.window,
            outputs: self.lists.outputs,
            logits: self.floats(input),
            best: self.at.card.best,
            maxima: self.at.pinned.maxima,
            vocab: self.width(input) as u32,
            divisor,
            soft_cap: soft_cap.unwrap_or(0.0),
        };
        let grid = [self.width(input).div_ceil(8 * LOGIT_BLOCK), self.rows(input), 1];
        let kernels = ["scan_logits"].into_iter().chain((!self.kind.is_main()).then_some("weigh_logits"));
        self.launch(kernels.map(|kernel| unit().launch(kernel, grid, 256, args)));
    }
}
