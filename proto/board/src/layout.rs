//! Where everything lies on the board. Every process derives the offsets from one `Geometry`.

use bytemuck::{Pod, Zeroable};
use terrace_ids::{Helper, WorkerId};

use crate::{FORECAST_EXPERTS, Job};

/// Words that different processes write are kept this far apart.
pub(crate) const LINE_BYTES: usize = 128;
/// Bytes of quantized activations for each 32 values.
pub(crate) const BLOCK_BYTES: usize = 48;

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Geometry {
    pub stages: usize,
    /// 0 or 1.
    pub peers: usize,
    /// Of experts, in the whole model: a draft layer's included.
    pub banks: usize,
    /// The most exchanges that a stage has with its helpers in one window, through all its passes.
    pub exchanges: usize,
    pub hidden: usize,
    /// The values in a token's residual.
    pub residual_width: usize,
    pub vocab: usize,
    /// In a bank.
    pub experts: usize,
    pub experts_used: usize,
    /// The most tokens in a window.
    pub window_tokens: usize,
    /// The most tokens in a window that borrows no workspace.
    pub own_tokens: usize,
    /// The most tokens in a *small* window, whose misses a stage reads in place if at all. A larger one stages them.
    pub small_tokens: usize,
    /// The most pairs of a token and an expert that the cpu-worker takes in one exchange of a larger window.
    pub cpu_pairs: usize,
    /// 1 if some experts multiply floats and not quantized activations, or else 0.
    pub float_inputs: usize,
    /// The most output rows in a window.
    pub output_rows: usize,
}

impl Geometry {
    pub fn helpers(&self) -> &'static [Helper] {
        &Helper::ALL[..1 + self.peers]
    }

    /// The size of the board's bulk memory.
    pub fn bulk_bytes(&self) -> u64 {
        Layout::new(self).bulk_bytes as u64
    }

    /// The last stage hands over only output rows, from one draft pass to the next.
    pub(crate) fn handed_over_values(&self, stage: usize) -> usize {
        self.residual_width * if stage + 1 < self.stages { self.window_tokens } else { self.output_rows }
    }

    /// The most rows of input, and of results, in an order.
    pub(crate) fn mailbox_rows(&self, helper: Helper) -> (usize, usize) {
        let (tokens, gathered) = match helper {
            Helper::Cpu => (self.small_tokens, self.cpu_pairs),
            Helper::Peer => (self.window_tokens, 0),
        };
        (tokens.max(gathered), (tokens * self.experts_used).max(gathered))
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct Header {
    pub magic: [u8; 8],
    pub geometry: Geometry,
}

pub(crate) struct WorkerLayout {
    pub heartbeat: usize,
    pub progress: usize,
    pub wake: usize,
    pub landed: usize,
}

pub(crate) struct MailboxLayout {
    pub abort: usize,
    /// The stage's line: the bell, the order's header, and the open window.
    pub stage_line: usize,
    /// The helper's line: its acknowledgement and its timings.
    pub helper_line: usize,
    pub forecast: usize,
    pub done: usize,
    pub jobs: usize,
    pub pairs: usize,
    // These three are in the bulk memory.
    pub blocks: usize,
    pub floats: usize,
    pub rows: usize,
}

pub(crate) struct Layout {
    pub workers: Vec<WorkerLayout>,
    /// By stage, parity and helper.
    pub mailboxes: Vec<[Vec<MailboxLayout>; 2]>,
    /// By the stage that writes it, and parity.
    pub residuals: Vec<[usize; 2]>,
    pub logits: [usize; 2],
    pub control_bytes: usize,
    pub bulk_bytes: usize,
}

struct Cursor(usize);

impl Cursor {
    fn take(&mut self, bytes: usize) -> usize {
        let offset = self.0;
        self.0 = (offset + bytes).next_multiple_of(LINE_BYTES);
        offset
    }
}

impl Layout {
    pub fn new(g: &Geometry) -> Self {
        let (mut control, mut bulk) = (Cursor(0), Cursor(0));
        control.take(size_of::<Header>());
        let workers = (0..WorkerId::Stage(g.stages).index())
            .map(|_| WorkerLayout {
                heartbeat: control.take(8),
                progress: control.take(8),
                wake: control.take(4),
                landed: control.take(4 * g.banks),
            })
            .collect();
        let mut parity = || {
            let abort = control.take(8);
            let mailbox = |&helper| {
                let (tokens, pairs) = g.mailbox_rows(helper);
                MailboxLayout {
                    abort,
                    stage_line: control.take(LINE_BYTES),
                    helper_line: control.take(LINE_BYTES),
                    forecast: control.take(8 * FORECAST_EXPERTS),
                    done: control.take(8 * g.exchanges),
                    jobs: control.take(size_of::<Job>() * g.experts),
                    pairs: control.take(4 * pairs),
                    blocks: bulk.take(tokens * g.hidden / 32 * BLOCK_BYTES),
                    floats: bulk.take(4 * tokens * g.hidden * g.float_inputs),
                    rows: bulk.take(4 * pairs * g.hidden),
                }
            };
            g.helpers().iter().map(mailbox).collect()
        };
        let mailboxes = (0..g.stages).map(|_| [parity(), parity()]).collect();
        let mut both = |bytes| [bulk.take(bytes), bulk.take(bytes)];
        let residuals = (0..g.stages).map(|stage| both(4 * g.handed_over_values(stage))).collect();
        let logits = both(4 * g.output_rows * g.vocab);
        let control_bytes = control.0.next_multiple_of(4096);
        Self { workers, mailboxes, residuals, logits, control_bytes, bulk_bytes: bulk.0 }
    }
}
