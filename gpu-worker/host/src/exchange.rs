//! A host stage's exchanges with its helpers: it dispatches a bank's experts, computes its own share, and sums the rows.

use std::sync::atomic::Ordering;

use anyhow::{Result, bail};
use terrace_board::{Backoff, Job, Mailbox, Posting, now_ns};
use terrace_device::{
    Buffer, COPY_PATIENCE, Counters, Dispatch, ExpectedMisses, Fetch, Owner, Pass, Setup, Staged,
    StagedExperts, Transfer,
};
use terrace_ids::{Helper, Place, TableEntry, WorkerId};
use terrace_program::Bank;
use terrace_program::steps::{Combine, Experts, Forecast};
use terrace_simd::{ExpertJob, Kernels, Operands, Pick, Ranking};

use crate::queue;

/// A fetch is cut into parts of this size for the pool.
const FETCH_PART_BYTES: usize = 256 << 10;

/// What a stage keeps of its experts between passes.
pub struct Routing {
    /// These two have an entry for each expert of the model.
    pub table: Vec<TableEntry>,
    pub uses: Vec<u32>,
    pub dispatch: Dispatch,
}

/// One pass's exchanges.
pub struct Exchanges<'a> {
    setup: &'a Setup,
    /// The model's.
    banks: &'a [Bank],
    pass: &'a Pass<'a>,
    routing: &'a mut Routing,
    /// The number in the window of the current exchange.
    number: usize,
    /// By expert: where those of the current bank are staged. Empty if none is.
    staged: Vec<Staged>,
    pub counters: Counters,
}

/// # Safety
/// `memory` is host memory, and nobody writes the job's blob in it while the result lives.
pub unsafe fn expert_job<'a>(
    bank: &Bank,
    memory: Buffer,
    job: &Job,
    pairs: &'a [u32],
) -> Result<ExpertJob<'a>> {
    let (Place::Ram(offset) | Place::Slot(offset) | Place::Peer(offset)) = Place::from_word(job.place) else {
        bail!("only the cpu-worker reads experts from the file")
    };
    // SAFETY: by the caller's promise.
    let blob = unsafe { &*memory.get(offset, bank.layout.bytes)?.as_ptr() };
    Ok(ExpertJob { blob, pairs: &pairs[job.first as usize..][..job.count as usize] })
}

/// Carries out a pass's copies into the staging buffers.
fn copy(kernels: &mut Kernels, transfers: &[Transfer]) -> Result<()> {
    let parts: Vec<_> = transfers.iter().flat_map(|transfer| transfer.chunks(FETCH_PART_BYTES)).collect();
    // SAFETY: the parts are apart, what was there before is computed, and nobody writes the pass's places.
    kernels.pool().for_each(parts.len(), |part| unsafe { queue::copy(parts[part]) });
    Ok(())
}

/// Of an order's rows for each token, one for each pair.
fn gathered<T: Copy>(rows: &[T], order: &Posting<'_>) -> Vec<T> {
    let width = rows.len() / order.tokens;
    order
        .pairs
        .iter()
        .flat_map(|&pair| &rows[pair as usize / order.experts_used * width..][..width])
        .copied()
        .collect()
}

impl<'a> Exchanges<'a> {
    /// # Safety
    /// While the result lives, the promises made to `StageRunner::run` hold for this pass.
    pub unsafe fn new(
        setup: &'a Setup,
        banks: &'a [Bank],
        pass: &'a Pass<'a>,
        routing: &'a mut Routing,
    ) -> Self {
        for &(expert, entry) in pass.table {
            routing.table[expert as usize] = entry;
        }
        Self {
            setup,
            banks,
            pass,
            routing,
            number: pass.first_exchange,
            staged: Vec::new(),
            counters: Counters::default(),
        }
    }

    fn mailbox(&self, helper: Helper) -> Mailbox<'a> {
        self.setup.board.mailbox(self.setup.stage(), self.pass.window, helper)
    }

    /// Once true, it stays so.
    pub fn is_aborted(&self) -> bool {
        self.mailbox(Helper::Cpu).doorbell().is_aborted(self.pass.window)
    }

    pub fn experts(
        &mut self,
        kernels: &mut Kernels,
        step: &Experts,
        operands: &Operands<'_>,
        mut staged: Option<&mut StagedExperts<'_>>,
    ) -> Result<()> {
        let picks = operands.picks_mut(step.picks, step.used);
        if let Some(staged) = &mut staged
            && staged.begin(step.bank)
        {
            staged.fetch_likely(|Fetch { transfers, .. }| copy(kernels, &transfers))?;
            let mut uses = vec![0; step.bank.experts];
            picks.iter().for_each(|pick| uses[pick.expert as usize] += 1);
            self.staged = staged.share_out(&uses);
        }
        self.dispatch(step.bank, picks, staged.is_some());
        self.setup.board.vitals(self.setup.worker).progress.fetch_add(1, Ordering::Relaxed);
        if self.is_aborted() {
            return Ok(());
        }
        self.post_orders(step, operands, staged.is_some());
        if let Some(forecast) = step.forecast {
            self.forecast(kernels, forecast, step, operands)?;
        }

        let (memory, rows) = (self.pass.experts, operands.floats_mut(step.out));
        let mut compute = |kernels: &mut Kernels, load: u32| {
            let Dispatch { lists: [.., own], owners, .. } = &self.routing.dispatch;
            let due = own.jobs.iter().filter_map(|job| {
                let memory = match (owners[job.expert as usize], load) {
                    (Owner::Hit, 0) => memory.slots,
                    (Owner::Pulled, 0) => memory.store,
                    (Owner::Staged(number), _) if number == load => self.pass.staging.memory,
                    _ => return None,
                };
                // SAFETY: by the promise made to `new`.
                Some(unsafe { expert_job(&step.bank, memory, job, &own.pairs) })
            });
            let jobs = due.collect::<Result<Vec<_>>>()?;
            kernels.experts(&step.bank.layout, &jobs, operands.input(step.input), step.used, rows);
            anyhow::Ok(())
        };
        let began_ns = now_ns();
        compute(kernels, 0)?;
        if let hits @ 1.. = self.routing.dispatch.hits_to_time() {
            self.counters.timed_hits += hits;
            self.counters.timed_hits_ns += now_ns() - began_ns;
        }
        while let Some(staged) = staged.as_mut().filter(|_| !self.is_aborted()) {
            staged.fetch_routed(|Fetch { transfers, blobs: _sources, .. }| copy(kernels, &transfers))?;
            let Some(load) = staged.next_load() else { break };
            compute(kernels, load.number)?;
        }
        Ok(())
    }

    fn dispatch(&mut self, bank: Bank, picks: &mut [Pick], is_large: bool) {
        let staged = std::mem::take(&mut self.staged);
        let mut landings = Landings {
            setup: self.setup,
            pass: self.pass,
            mailbox: self.mailbox(Helper::Cpu),
            bank: bank.index,
            waited_ns: 0,
        };
        let Routing { table, uses, dispatch } = self.routing;
        let (experts, table) = (picks.iter().map(|pick| pick.expert), &table[bank.expert_numbers()]);
        dispatch.locate(experts.clone(), &mut uses[bank.expert_numbers()], |expert| {
            let entry = table[expert];
            let place = if entry.round > 0 && landings.has_landed(entry) { entry.next } else { entry.now };
            (place, staged.get(expert).copied().unwrap_or_default())
        });
        if !is_large {
            let registered_bytes = self.pass.experts.store.bytes() as u64;
            dispatch.choose_pulls(self.pass.costs, |offset| {
                offset + bank.layout.bytes as u64 <= registered_bytes
            });
        }
        dispatch.list(experts);
        dispatch.count_into(&mut self.counters);
        self.counters.copy_wait_ns += landings.waited_ns;
        for (owner, list) in dispatch.lists.iter().enumerate() {
            let is_gathered = is_large && owner == Helper::Cpu as usize;
            for (nth, &pair) in (0..).zip(&list.pairs) {
                let pick = &mut picks[pair as usize];
                (pick.owner, pick.row) = (owner as u32, if is_gathered { nth } else { pair });
            }
        }
    }

    fn post_orders(&self, step: &Experts, operands: &Operands<'_>, is_large: bool) {
        let (input, formats) = (operands.input(step.input), step.bank.layout.input_formats());
        let lists = Helper::ALL.into_iter().zip(&self.routing.dispatch.lists);
        for (helper, list) in lists.filter(|(_, list)| !list.jobs.is_empty()) {
            let whole = Posting {
                bank: step.bank.index,
                tokens: operands.rows(step.input),
                experts_used: step.used,
                jobs: &list.jobs,
                pairs: &list.pairs,
                blocks: if formats.blocks { bytemuck::cast_slice(input.blocks) } else { &[] },
                floats: if formats.floats { input.floats } else { &[] },
            };
            let posting = if is_large && helper == Helper::Cpu {
                Posting {
                    tokens: list.pairs.len(),
                    experts_used: 1,
                    pairs: &Vec::from_iter(0..list.pairs.len() as u32),
                    blocks: &gathered(whole.blocks, &whole),
                    floats: &gathered(whole.floats, &whole),
                    ..whole
                }
            } else {
                whole
            };
            // SAFETY: we are its stage, and `combine` saw the last order served, or the pass would be over.
            unsafe { self.mailbox(helper).post(self.pass.window, self.number, &posting) };
        }
    }

    fn forecast(
        &mut self,
        kernels: &mut Kernels,
        Forecast { logits, scoring, bank }: Forecast,
        step: &Experts,
        operands: &Operands<'_>,
    ) -> Result<()> {
        let next = self.banks[bank];
        let (mut is_named, mut picks) = (vec![false; next.experts], vec![Pick::default(); step.used]);
        for logits in operands.floats(logits).chunks_exact(next.experts) {
            Ranking::new(scoring, operands).choose(logits, &mut picks);
            picks.iter().for_each(|pick| is_named[pick.expert as usize] = true);
        }
        let table = &self.routing.table[next.expert_numbers()];
        let misses = ExpectedMisses::new(
            table,
            |expert| is_named[expert],
            self.pass.prefetching,
            &self.routing.dispatch,
        );
        if !misses.announced.is_empty() {
            self.mailbox(Helper::Cpu).post_forecast(self.pass.window, bank, &misses.announced);
        }
        self.counters.prefetches += misses.prefetched.len() as u32;
        for (index, (expert, offset)) in misses.prefetched.into_iter().enumerate() {
            copy(kernels, &self.pass.staging.prefetch(&next, index, offset)?)?;
            self.staged.resize(next.experts, Staged::default());
            self.staged[expert].place = self.pass.staging.prefetch_place(&next, index).word();
        }
        Ok(())
    }

    /// Does nothing if the window is aborted while it waits.
    pub fn combine(&mut self, kernels: &mut Kernels, step: &Combine, operands: &Operands<'_>) {
        let mut helper_rows: [&[f32]; Helper::ALL.len()] = Default::default();
        for helper in Helper::ALL
            .into_iter()
            .filter(|&helper| !self.routing.dispatch.lists[helper as usize].jobs.is_empty())
        {
            let (backoff, began_ns) = (Backoff::new(self.setup.shares_hardware), now_ns());
            // SAFETY: we are its stage, and are through with the rows before the next order.
            let served = unsafe { self.mailbox(helper).wait_rows(self.number, backoff) };
            self.counters.helper_wait_ns[helper as usize] += now_ns() - began_ns;
            let Some(rows) = served else { return };
            helper_rows[helper as usize] = rows;
        }
        self.number += 1;
        kernels.combine(step, operands, &helper_rows);
    }
}

/// Tells whether the copies of one bank have landed, and waits for them if the pass says so.
struct Landings<'a> {
    setup: &'a Setup,
    pass: &'a Pass<'a>,
    mailbox: Mailbox<'a>,
    bank: usize,
    /// For all of the bank's experts together.
    waited_ns: u64,
}

impl Landings<'_> {
    fn has_landed(&mut self, entry: TableEntry) -> bool {
        let on_peer = matches!(Place::from_word(entry.next), Place::Peer(_));
        let word =
            &self.setup.board.landed(if on_peer { WorkerId::Peer } else { self.setup.worker })[self.bank];
        // Pairs with the Release of the queue's signal.
        let has_landed = || word.load(Ordering::Acquire) >= entry.round;
        if self.pass.wait_for_copies && !has_landed() {
            let (began_ns, mut backoff) =
                (now_ns() - self.waited_ns, Backoff::new(self.setup.shares_hardware));
            while !has_landed()
                && self.waited_ns < COPY_PATIENCE.as_nanos() as u64
                && !self.mailbox.doorbell().is_aborted(self.pass.window)
            {
                backoff.pause();
                self.waited_ns = now_ns() - began_ns;
            }
        }
        has_landed()
    }
}
