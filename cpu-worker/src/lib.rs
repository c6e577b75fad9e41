//! The cpu-worker: a helper that computes any expert, from the store or the model file. It also fills the store.

mod orders;
mod store;

use std::path::Path;
use std::sync::{Arc, mpsc};

use anyhow::{Context, Result};
use terrace_board::{Board, Memory};
use terrace_ids::{Helper, WorkerId};
use terrace_model::{Files, Model, Options};
use terrace_protocol::{
    DeviceInfo, Events, Landed, LoadRequest, Loaded, OpenRequest, ReserveRequest, Reserved, Service, command,
    event,
};
use terrace_simd::{Level, Threads};

use crate::orders::Orders;
use crate::store::Store;

/// Serves the coordinator on stdin, until it ends the process.
pub fn run() -> Result<()> {
    terrace_protocol::serve(CpuWorker::default())
}

#[derive(Default)]
struct CpuWorker {
    attached: Option<Attached>,
    store: Option<Memory>,
}

struct Attached {
    board: Arc<Board>,
    model: Model,
    level: Level,
    threads: Threads,
}

impl Service for CpuWorker {
    fn open(&mut self, _request: OpenRequest) -> Result<DeviceInfo> {
        Ok(DeviceInfo { name: "cpu".into(), kind: "host".into(), ..DeviceInfo::default() })
    }

    fn load(&mut self, request: LoadRequest) -> Result<Loaded> {
        let board = Arc::new(Board::attach(request.control_fd, request.bulk_fd)?);
        board.start_heartbeat(WorkerId::Cpu)?;
        let level = Level::choose(&request.simd)?;
        let files = Files::inherit(&request.model_files)?;
        let options = Options { mtp: request.mtp_path.map(Into::into), direct_ngrams: false, files };
        let model = Model::open_with(Path::new(&request.model_path), &options)?;
        let threads = Threads {
            count: request.threads as usize,
            cores: request.cores.iter().map(|&core| core as usize).collect(),
            oversubscribed: request.shares_hardware,
        };
        let scratch_bytes = Orders::scratch_bytes(&model, &threads) as u64;
        self.attached = Some(Attached { board, model, level, threads });
        Ok(Loaded { scratch_bytes, ..Loaded::default() })
    }

    fn reserve(&mut self, request: ReserveRequest) -> Result<Reserved> {
        self.store = Some(Memory::map(request.store_fd).context("cannot map the expert store")?);
        Ok(Reserved::default())
    }

    fn run(&mut self, events: Events) -> Result<Box<dyn FnMut(command::Kind) + Send>> {
        let Attached { board, model, level, threads } = self.attached.take().context("Run before Load")?;
        let store = Arc::new(Store::new(model, self.store.take().context("Run before Reserve")?));

        tracing::debug!(%level, threads = threads.count, "starting the expert pool");
        let orders = Orders::new(Arc::clone(&store), level, &threads)?;
        events.spawn("pool-0", move |_| board.help(Helper::Cpu, threads.oversubscribed, orders).map(drop))?;

        let mapped = Arc::clone(&store);
        events.spawn("page-tables", move |_| {
            mapped.fill_page_tables();
            Ok(())
        })?;

        let (rounds, incoming) = mpsc::channel::<terrace_protocol::Round>();
        events.spawn("rounds", move |events| {
            incoming.into_iter().try_for_each(|round| {
                store.load(&round.moves)?;
                events.send(event::Kind::Landed(Landed { round: round.id }));
                Ok(())
            })
        })?;

        Ok(Box::new(move |command| match command {
            // The send fails only if the `rounds` thread has ended, and that thread has reported why.
            command::Kind::Round(round) => _ = rounds.send(round),
            command::Kind::Window(_) | command::Kind::Park(_) | command::Kind::Masks(_) => {
                events.send(event::Kind::Fault("the cpu-worker is no stage".into()))
            }
        }))
    }
}

#[cfg(test)]
mod tests;
