//! Runs the peer's orders on a card.

use std::path::Path;

use anyhow::{Result, bail};
use terrace_board::{Geometry, Order, now_ns};
use terrace_cuda::args::{Activations, Item, Range};
use terrace_cuda::{Arena, Card, ExpertBuffers, ExpertWork, Form, Kernels, Launch, Ptr, Stream, copy_ranges};
use terrace_device::{Buffer, PeerRunner};
use terrace_format::Formats;
use terrace_ids::Place;
use terrace_program::Bank;

/// The peer's memory on the card, beside its slots.
struct Scratch {
    input: Activations,
    experts: ExpertBuffers,
}

impl Scratch {
    fn new(arena: &mut Arena, banks: &[Bank], geometry: &Geometry) -> Self {
        let formats =
            banks.iter().map(|bank| bank.layout.input_formats()).fold(Formats::default(), Formats::union);
        Self {
            input: arena.activations(geometry.window_tokens * geometry.hidden, formats),
            experts: ExpertBuffers::new(arena, banks, geometry.window_tokens, geometry.experts_used),
        }
    }

    fn launches(&self, bank: &Bank, form: Form, items: usize, rows: Ptr<f32>, card: Card) -> [Launch; 2] {
        let multiprocessors = card.multiprocessors;
        self.experts.launches(
            ExpertWork {
                form,
                layout: bank.layout,
                input: self.input,
                rows,
                prefetches: Ptr::NULL,
                multiprocessors,
            },
            0,
            items,
        )
    }
}

/// What a peer allocates on its card, beside its slots. It needs no card.
pub fn peer_scratch_bytes(banks: &[Bank], geometry: &Geometry) -> usize {
    Arena::measure(|arena| Scratch::new(arena, banks, geometry))
}

pub struct CudaPeer {
    card: Card,
    kernels: Kernels,
    stream: Stream,
    scratch: Scratch,
    /// In pinned memory: where an order's bounds and items are written.
    bounds: Ptr<u32>,
    items: Ptr<Item>,
}

impl CudaPeer {
    pub fn new(card: Card, kernel_dir: &Path, banks: &[Bank], geometry: Geometry) -> Result<Self> {
        let most_items = ExpertBuffers::most_items(banks, geometry.window_tokens * geometry.experts_used);
        let (bounds, items) = Arena::pinned(card, |arena| (arena.take(2), arena.take(most_items)))?;
        let scratch = Arena::on_card(card, |arena| Scratch::new(arena, banks, &geometry))?;
        let launches = banks.iter().flat_map(|bank| scratch.launches(bank, Form::Gemv, 1, Ptr::NULL, card));
        let units = launches.chain([copy_ranges(Default::default())]).map(|launch| launch.unit).collect();
        let kernels = Kernels::load(card, &units, kernel_dir)?;
        Ok(Self { card, kernels, stream: Stream::new(card)?, scratch, bounds, items })
    }
}

impl PeerRunner for CudaPeer {
    unsafe fn run(&mut self, bank: &Bank, slots: Buffer, order: Order<'_>) -> Result<u64> {
        let began_ns = now_ns();
        let form = Form::of_experts(&bank.layout, order.tokens, order.experts_used, bank.experts);
        let mut items = Vec::new();
        for job in order.jobs {
            let Place::Peer(offset) = Place::from_word(job.place) else {
                bail!("expert {} is not on the peer", job.expert)
            };
            let (blob, end) = (slots.get(offset, bank.layout.bytes)?.address(), job.first + job.count);
            let item = |first| Item {
                blob,
                first,
                count: (end - first).min(form.tokens() as u32) as u16,
                prefetch: 0,
            };
            items.extend((job.first..end).step_by(form.tokens()).map(item));
        }

        // Every block reads the order, so it crosses the link once, first. Rows go straight to the mailbox.
        let (Scratch { input, experts }, formats) = (&self.scratch, bank.layout.input_formats());
        let range = |to: u64, from: &[u8], wanted: bool| Range {
            to,
            from: from.as_ptr() as u64,
            bytes: if wanted { from.len() as u64 } else { 0 },
        };
        let copies = [
            [
                Range::of(experts.bounds, self.bounds, 2),
                Range::of(experts.items, self.items, items.len()),
                range(experts.pairs.0, bytemuck::cast_slice(order.pairs), true),
            ],
            [
                range(input.blocks.0, order.blocks, formats.blocks),
                range(input.floats.0, bytemuck::cast_slice(order.floats), formats.floats),
                Range::default(),
            ],
        ];
        let products = self.scratch.launches(
            bank,
            form,
            items.len(),
            Ptr::at(order.rows.as_mut_ptr() as u64),
            self.card,
        );
        // SAFETY: the mailbox checked the order against the geometry, which sized the buffers, and the stream is idle
        // between orders. The caller promises the rest.
        unsafe {
            self.bounds.write_all([0, self.items.write_all(items)]);
            let mut launches = copies.into_iter().map(copy_ranges).chain(products);
            launches.try_for_each(|launch| self.stream.launch(&self.kernels, launch))?;
        }
        let launch_ns = now_ns() - began_ns;
        self.stream.synchronize()?;
        Ok(launch_ns)
    }
}
