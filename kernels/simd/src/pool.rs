//! A pool of threads for jobs that last microseconds.
//!
//! The caller works too. Threads claim tasks one at a time from one word, and a job ends when its tasks
//! have: a thread that is asleep or descheduled, and holds no task, delays nobody.

use std::cell::Cell;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize, Ordering};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};
use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::Pid;

/// The threads that a pool may use.
#[derive(Clone, Debug, Default)]
pub struct Threads {
    /// The caller included. Zero counts as one.
    pub count: usize,
    /// A core for each thread, the caller's first. Threads past its end are not pinned.
    pub cores: Vec<usize>,
    /// Others need the same cores, so waits yield at once and idle threads sleep soon.
    pub scarce: bool,
}

impl Threads {
    pub fn unpinned(count: usize) -> Self {
        Self { count, ..Self::default() }
    }
}

/// A thread's own memory, which holds whatever its last task left there.
#[repr(C, align(64))]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct Scratch([[u8; 4096]; 32]);

impl Scratch {
    pub fn view<T: Pod>(&mut self) -> &mut T {
        const { assert!(size_of::<T>() <= size_of::<Self>()) };
        bytemuck::from_bytes_mut(&mut self.0.as_flattened_mut()[..size_of::<T>()])
    }
}

type Task<'a> = dyn Fn(usize, &mut Scratch) + Sync + 'a;

/// Keeps a word that many threads write on cache lines of its own.
#[repr(align(128))]
#[derive(Default)]
pub(crate) struct Padded<T>(pub T);

#[derive(Default)]
struct Offer {
    /// The job's number of tasks in the high half, and the next one to claim in the low half.
    tickets: AtomicU64,
    /// Points to a `&Task`. Valid while one holds a claimed task that is not yet counted as finished.
    task: AtomicPtr<()>,
}

#[derive(Default)]
struct State {
    offer: Padded<Offer>,
    finished: Padded<AtomicUsize>,
    has_sleepers: AtomicBool,
    panicked: AtomicBool,
    closing: AtomicBool,
    scarce: bool,
}

pub struct Pool {
    state: Arc<State>,
    workers: Vec<JoinHandle<()>>,
    caller_core: Option<usize>,
    scratch: Box<Scratch>,
}

impl Pool {
    pub fn new(threads: &Threads) -> io::Result<Self> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let scarce = threads.scarce || threads.cores.is_empty() && threads.count > cores;
        let state = Arc::new(State { scarce, ..State::default() });
        let caller_core = threads.cores.first().copied();
        let mut pool = Self { state, workers: Vec::new(), caller_core, scratch: bytemuck::zeroed_box() };
        for index in 1..threads.count {
            let (state, core) = (Arc::clone(&pool.state), threads.cores.get(index).copied());
            pool.workers.push(std::thread::Builder::new().name(format!("pool-{index}")).spawn(
                move || {
                    pin(core);
                    state.serve(&mut bytemuck::zeroed_box());
                },
            )?);
        }
        Ok(pool)
    }

    /// The caller included.
    pub fn threads(&self) -> usize {
        self.workers.len() + 1
    }

    /// Pins the calling thread to the pool's first core. Threads that it starts afterwards inherit that.
    pub fn pin_caller(&self) {
        pin(self.caller_core);
    }

    /// Calls `task` once with each number below `count`, and returns when all have ended.
    pub fn for_each(&mut self, count: usize, task: impl Fn(usize) + Sync) {
        self.run(count, &|index, _| task(index));
    }

    /// Tasks start in ascending order, so one may wait for an earlier one.
    pub(crate) fn run(&mut self, count: usize, task: &Task<'_>) {
        if count < 2 || self.workers.is_empty() {
            return (0..count).for_each(|index| task(index, &mut self.scratch));
        }
        assert!(count < 1 << 31, "{count} tasks are too many for one job");
        let state = &*self.state;
        state.finished.0.store(0, Ordering::Relaxed);
        state.offer.0.task.store((&raw const task).cast_mut().cast(), Ordering::Relaxed);
        // Pairs with the Acquire in `claim`, and with the SeqCst pair in `serve`: either a thread on its
        // way to sleep sees the job, or we see its flag.
        state.offer.0.tickets.store((count as u64) << 32, Ordering::SeqCst);
        if state.has_sleepers.load(Ordering::SeqCst) && state.has_sleepers.swap(false, Ordering::SeqCst) {
            self.workers.iter().for_each(|worker| worker.thread().unpark());
        }
        state.work(&mut self.scratch);
        let mut patience = Patience::new(state.scarce);
        while state.finished.0.load(Ordering::Acquire) < count {
            patience.pause();
        }
        assert!(!state.panicked.swap(false, Ordering::Relaxed), "a task of the pool panicked");
    }

    pub(crate) fn is_scarce(&self) -> bool {
        self.state.scarce
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.state.closing.store(true, Ordering::Relaxed);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            // A task's panic was passed on by `run`.
            let _ = worker.join();
        }
    }
}

fn unclaimed(tickets: u64) -> Option<usize> {
    (u64::from(tickets as u32) < tickets >> 32).then_some(tickets as u32 as usize)
}

impl State {
    fn serve(&self, scratch: &mut Scratch) {
        // Long enough to span the gaps between a card's layers and windows.
        let linger = Duration::from_micros(if self.scarce { 200 } else { 5000 });
        let mut patience = Patience::new(self.scarce);
        while !self.closing.load(Ordering::Relaxed) {
            if unclaimed(self.offer.0.tickets.load(Ordering::Relaxed)).is_some() {
                self.work(scratch);
                patience = Patience::new(self.scarce);
            } else if patience.pause() > linger {
                self.has_sleepers.store(true, Ordering::SeqCst);
                if unclaimed(self.offer.0.tickets.load(Ordering::SeqCst)).is_none() {
                    std::thread::park();
                }
                patience = Patience::new(self.scarce);
            }
        }
    }

    fn claim(&self) -> Option<usize> {
        unclaimed(self.offer.0.tickets.fetch_add(1, Ordering::Acquire))
    }

    fn work(&self, scratch: &mut Scratch) {
        let mut finished = 0;
        while let Some(index) = self.claim() {
            // SAFETY: `run` keeps the task alive until this claim has been counted below.
            let task = unsafe { *self.offer.0.task.load(Ordering::Relaxed).cast::<&Task<'_>>() };
            if catch_unwind(AssertUnwindSafe(|| task(index, scratch))).is_err() {
                self.panicked.store(true, Ordering::Relaxed);
            }
            finished += 1;
        }
        if finished > 0 {
            // Pairs with the Acquire in `run`, which then sees all that the tasks wrote.
            self.finished.0.fetch_add(finished, Ordering::Release);
        }
    }
}

/// Paces a wait: it spins for a while, and then yields.
pub(crate) struct Patience {
    spins_left: u32,
    yielding_since: Option<Instant>,
}

impl Patience {
    pub fn new(scarce: bool) -> Self {
        Self { spins_left: if scarce { 32 } else { 8192 }, yielding_since: None }
    }

    /// Returns for how long it has been yielding.
    pub fn pause(&mut self) -> Duration {
        if self.spins_left > 0 {
            self.spins_left -= 1;
            std::hint::spin_loop();
            return Duration::ZERO;
        }
        let since = *self.yielding_since.get_or_insert_with(Instant::now);
        std::thread::yield_now();
        since.elapsed()
    }
}

/// A core that the process may not use leaves the thread where it was, which costs only speed.
fn pin(core: Option<usize>) {
    thread_local!(static PINNED_TO: Cell<Option<usize>> = const { Cell::new(None) });
    if let Some(core) = core
        && PINNED_TO.replace(Some(core)) != Some(core)
    {
        let mut set = CpuSet::new();
        let _ = set.set(core).and_then(|()| sched_setaffinity(Pid::from_raw(0), &set));
    }
}
