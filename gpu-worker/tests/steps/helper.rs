//! Stands in for the cpu-worker, and notes what it is asked for.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use terrace_board::{Board, Job, Order};
use terrace_device::Buffer;
use terrace_ids::{Helper, Place};
use terrace_program::Bank;
use terrace_simd::{ExpertJob, Input, Kernels, Level, Threads};

/// For each order: its bank, and its experts in ascending order.
pub type Orders = Arc<Mutex<Vec<(usize, Vec<u32>)>>>;

/// A stage that did not wait for its rows would be through long before this.
const DELAY: Duration = Duration::from_micros(300);

/// Serves the board until the process ends. Nobody writes `store`.
pub fn start(board: Arc<Board>, banks: Vec<Bank>, store: Buffer) -> Orders {
    let orders = Orders::default();
    let (noted, mut kernels) =
        (Arc::clone(&orders), Kernels::new(Level::best(), &Threads::unpinned(1)).unwrap());
    let fill = move |order: Order<'_>| {
        std::thread::sleep(DELAY);
        let layout = banks[order.bank].layout;
        let job = |job: &Job| {
            let Place::Ram(offset) = Place::from_word(job.place) else { panic!("{job:?} is not in RAM") };
            // SAFETY: the store is host memory that nobody writes.
            let blob = unsafe { &*store.part(offset as usize, layout.bytes).as_ptr() };
            ExpertJob { blob, pairs: &order.pairs[job.first as usize..][..job.count as usize] }
        };
        let input = Input { blocks: bytemuck::cast_slice(order.blocks), floats: order.floats };
        kernels.experts(
            &layout,
            &Vec::from_iter(order.jobs.iter().map(job)),
            input,
            order.experts_used,
            order.rows,
        );
        let mut experts = Vec::from_iter(order.jobs.iter().map(|job| job.expert));
        experts.sort_unstable();
        noted.lock().unwrap().push((order.bank, experts));
        Ok(0)
    };
    std::thread::spawn(move || board.help(Helper::Cpu, true, fill).unwrap());
    orders
}
