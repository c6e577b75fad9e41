//! Serves *orders*: a stage's requests to compute some experts of one bank for a window's tokens.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, OnceLock};

use anyhow::{Context, Result, bail};
use terrace_board::{Forecast, Help, Job, Memory, Order};
use terrace_ids::Place;
use terrace_model::Model;
use terrace_simd::{ExpertJob, Input, Kernels, Level, Pool, Threads};

use crate::store::Store;

/// A prompt's order can be long, so the worker shows its progress after this many experts.
const JOBS_AT_ONCE: usize = 64;

pub struct Orders {
    kernels: Kernels,
    /// Declared after `kernels`, so that the store is dropped only after the pool's threads have ended.
    store: Arc<Store>,
    /// Room for one expert per thread, for experts that must be read from the model file. It takes no RAM until used.
    scratch: Memory,
    /// The store offsets of the experts in the latest forecast.
    expected: Vec<u64>,
}

impl Orders {
    pub fn scratch_bytes(model: &Model, threads: &Threads) -> usize {
        let blobs = model.banks().iter().map(|bank| bank.layout.bytes);
        threads.count.max(1) * blobs.max().unwrap_or(0)
    }

    pub fn new(store: Arc<Store>, level: Level, threads: &Threads) -> Result<Self> {
        let mut kernels = Kernels::new(level, threads).context("cannot start the expert pool's threads")?;
        // SAFETY: we keep the store for longer than the pool.
        unsafe { kernels.pool().warm_from(store.mapping()) };
        let scratch = Memory::private(Self::scratch_bytes(&store.model, threads));
        let scratch = scratch.context("cannot map the expert pool's scratch memory")?;
        Ok(Self { kernels, store, scratch, expected: Vec::new() })
    }
}

impl Help for Orders {
    fn fill(&mut self, order: Order<'_>) -> Result<u64> {
        let store = &*self.store;
        self.kernels.pool().pin_caller();
        store.note_an_order();
        let used = order.experts_used;
        let layout = &store.model.banks()[order.bank].layout;
        let input = Input { blocks: bytemuck::cast_slice(order.blocks), floats: order.floats };
        let pairs = |job: &Job| &order.pairs[job.first as usize..][..job.count as usize];

        let (mut in_ram, mut in_file) = (Vec::with_capacity(order.jobs.len()), Vec::new());
        for job in order.jobs {
            match Place::from_word(job.place) {
                Place::Ram(offset) => {
                    // SAFETY: the order is answered only after we return.
                    let blob = unsafe { store.blob(offset, layout.bytes) }?;
                    in_ram.push((offset, ExpertJob { blob, pairs: pairs(job) }));
                }
                Place::File => in_file.push(*job),
                place => bail!("the cpu-worker cannot read an expert from {place:?}"),
            }
        }
        // Forecast experts go first: they are in the CPU's caches already, and the rest are prefetched meanwhile.
        in_ram.sort_by_key(|(offset, _)| {
            self.expected.iter().take_while(|&expected| expected != offset).count()
        });
        let in_ram: Vec<_> = in_ram.into_iter().map(|(_, job)| job).collect();
        for jobs in in_ram.chunks(JOBS_AT_ONCE) {
            self.kernels.experts(layout, jobs, input, used, order.rows);
            order.progress.fetch_add(1, Ordering::Relaxed);
        }

        for jobs in in_file.chunks(self.scratch.len() / layout.bytes) {
            // SAFETY: the memory is private, and this is its only slice.
            let blobs = unsafe { self.scratch.slice_mut(0, jobs.len() * layout.bytes) };
            read_blobs(self.kernels.pool(), &store.model, order.bank, jobs, blobs)?;
            order.progress.fetch_add(1, Ordering::Relaxed);
            let blobs = blobs.chunks_exact(layout.bytes);
            let jobs: Vec<_> =
                blobs.zip(jobs).map(|(blob, job)| ExpertJob { blob, pairs: pairs(job) }).collect();
            self.kernels.experts(layout, &jobs, input, used, order.rows);
        }
        Ok(0)
    }

    fn expect(&mut self, forecast: &Forecast) {
        self.expected.clear();
        self.expected.extend(forecast.offsets());
        if let Some(bank) = self.store.model.banks().get(forecast.bank()) {
            self.kernels.expect_experts(&bank.layout, self.expected.iter().map(|&offset| offset as usize));
        }
    }

    fn idle(&mut self) -> bool {
        self.kernels.pool().warm_a_little()
    }
}

/// Reads the jobs' experts from the model file and tiles them into `blobs`, one on each thread.
fn read_blobs(pool: &mut Pool, model: &Model, bank: usize, jobs: &[Job], blobs: &mut [u8]) -> Result<()> {
    let unread = Mutex::new(blobs.chunks_exact_mut(blobs.len() / jobs.len()).zip(jobs));
    let failure = OnceLock::new();
    pool.for_each(jobs.len(), |_| {
        let next = unread.lock().expect("a panic ends the process").next();
        if let Some((blob, job)) = next
            && let Err(error) = model.read_expert(bank, job.expert as usize, blob)
        {
            failure.get_or_init(|| error);
        }
    });
    failure.into_inner().map_or(Ok(()), |error| Err(error.into()))
}
