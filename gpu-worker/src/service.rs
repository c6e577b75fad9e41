//! The worker's start-up: open a device, load the model, reserve the pool, then start its threads.

use std::convert::Infallible;
use std::path::Path;
use std::sync::{Arc, Mutex, mpsc};

use anyhow::{Context, Result, ensure};
use terrace_board::{Board, Memory, Order};
use terrace_cuda_device::Cuda;
use terrace_device::{Buffer, Device, GRAPH_BYTES, PeerRunner, Setup, Sizes, StagingArea};
use terrace_format::KvType;
use terrace_host_device::Host;
use terrace_ids::{Helper, WorkerId};
use terrace_model::{Files, Model, Options};
use terrace_protocol::{
    DeviceInfo, Events, LoadRequest, Loaded, OpenRequest, ReserveRequest, Reserved, Service, Signal, command,
};

use crate::slots::Slots;
use crate::stage::{Encoder, Parking, Stage, largest_upload_bytes};
use crate::store::Store;
use crate::uploader::Uploader;

const MIB: u64 = 1 << 20;

#[derive(Default)]
pub struct GpuWorker {
    device: Option<Arc<dyn Device>>,
    loaded: Option<Parts>,
    slots: Option<Slots>,
    parking: Option<Parking>,
}

struct Parts {
    model: Arc<Model>,
    setup: Setup,
    uploader: Arc<Uploader>,
    role: Role,
}

enum Role {
    Stage(Box<Stage>),
    Peer(Box<dyn PeerRunner>),
}

impl GpuWorker {
    fn device(&self) -> Result<Arc<dyn Device>> {
        self.device.clone().context("no device is open")
    }
}

impl Service for GpuWorker {
    fn open(&mut self, request: OpenRequest) -> Result<DeviceInfo> {
        let device: Arc<dyn Device> = match request.card {
            Some(ordinal) => Arc::new(Cuda::open(ordinal, Path::new(&request.cache_dir))?),
            None => Arc::new(Host::default()),
        };
        let terrace_device::DeviceInfo { name, kind, free_bytes, total_bytes, drives_display } =
            self.device.insert(device).info()?;
        Ok(DeviceInfo { name, kind, free_bytes, total_bytes, drives_display })
    }

    fn load(&mut self, request: LoadRequest) -> Result<Loaded> {
        let (device, worker) = (self.device()?, WorkerId::from_index(request.worker as usize));
        let board = Arc::new(Board::attach(request.control_fd, request.bulk_fd)?);
        board.start_heartbeat(worker)?;
        let files = Files::inherit(&request.model_files)?;
        let options = Options {
            mtp: request.mtp_path.as_ref().map(Into::into),
            direct_ngrams: request.direct_ngrams,
            files,
        };
        let mut model = Model::open_with(Path::new(&request.model_path), &options)?;
        if let Some(path) = &request.mmproj_path {
            model = model.with_projector(Path::new(path))?;
        }
        let model = Arc::new(model);
        let setup = setup(board, &request);
        for region in setup.board.regions() {
            // SAFETY: the heartbeat's thread keeps the board mapped until the process ends.
            let region = unsafe { Buffer::from_raw(region.as_ptr() as u64, region.len()) };
            device.register(region).context("cannot register the mailboxes with the card")?;
        }

        let layers = request.first_layer as usize..request.end_layer as usize;
        let program =
            matches!(worker, WorkerId::Stage(_)).then(|| Arc::new(model.spec().program.stage(layers)));
        let (trunk_bytes, scratch_bytes) = match &program {
            Some(program) => {
                let staging_bytes = StagingArea::own(program, &setup.sizes.geometry).bytes();
                (program.trunk_bytes(), device.stage_scratch_bytes(&setup, program) + staging_bytes)
            }
            None => (0, device.peer_scratch_bytes(&setup, model.banks())),
        };
        let mut loaded =
            Loaded { trunk_bytes: trunk_bytes as u64, scratch_bytes: scratch_bytes as u64, free_bytes: 0 };
        check_room(&device.info()?, &loaded)?;
        let blobs = model.banks().iter().map(|bank| bank.layout.bytes);
        let largest_bytes = blobs.chain(program.as_deref().map(largest_upload_bytes)).fold(0, usize::max);
        let uploader = Arc::new(Uploader::new(&*device, largest_bytes)?);
        let role = match program {
            Some(program) => {
                let mut stage = Stage::load(&*device, &uploader, &model, &setup, program)?;
                let encoder =
                    |projector| Encoder::new(Arc::clone(&device), &setup, projector, request.epoch > 1);
                stage.encoder = model.projector().map(encoder).transpose()?;
                Role::Stage(Box::new(stage))
            }
            None => Role::Peer(device.peer(&setup, model.banks())?),
        };
        loaded.free_bytes = device.info()?.free_bytes.saturating_sub(GRAPH_BYTES);
        self.loaded = Some(Parts { model, setup, uploader, role });
        Ok(loaded)
    }

    fn reserve(&mut self, request: ReserveRequest) -> Result<Reserved> {
        let device = self.device()?;
        let Parts { model, setup, uploader, role } = self.loaded.as_mut().context("nothing is loaded")?;
        let memory = Memory::map(request.store_fd).context("cannot map the expert store")?;
        let store = Store::attach(&device, &setup.board, setup.worker, memory)?;
        let slots = Slots::new(
            &*device,
            Arc::clone(uploader),
            Arc::clone(model),
            setup,
            Arc::clone(&store),
            &request,
        )?;
        if let Role::Stage(stage) = role {
            stage.prepare(&*device, Arc::clone(&store), slots.memory(), request.caches_end)?;
            self.parking =
                request.parking.map(|area| stage.parking(Arc::clone(uploader), area)).transpose()?;
        }
        if !request.register_later {
            store.await_registered(store.bytes());
        }
        let mut link_bytes_per_second = 0.0;
        if let Role::Stage(stage) = role {
            stage.signals_in_stream = slots.signal() == Signal::Stream;
            link_bytes_per_second = stage.measure_link(request.link_bytes_per_second)?;
        }
        Ok(Reserved { signal: self.slots.insert(slots).signal().into(), link_bytes_per_second })
    }

    fn run(&mut self, events: Events) -> Result<Box<dyn FnMut(command::Kind) + Send>> {
        let (Parts { model, setup, role, .. }, slots) =
            self.loaded.take().zip(self.slots.take()).context("no slots are reserved")?;
        let slot_memory = slots.memory();
        let mut rounds = slots.start(&events)?;
        let parks = self.parking.take().map(|parking| parking.start(&events)).transpose()?;
        let (windows, incoming) = mpsc::channel();
        let masks = Arc::new(Mutex::new(Vec::new()));
        match role {
            Role::Stage(mut stage) => {
                stage.masks = Arc::clone(&masks);
                events.spawn("stage", move |events| stage.serve(&incoming, events))?
            }
            Role::Peer(runner) => {
                events.spawn("peer", move |_| match help(runner, &model, &setup, slot_memory)? {})?
            }
        }
        Ok(Box::new(move |command| match command {
            command::Kind::Round(round) => rounds.send(round),
            // A send fails only if the receiving thread has ended, and that thread has reported its fault.
            command::Kind::Window(window) => drop(windows.send((window, rounds.so_far()))),
            command::Kind::Masks(new) => masks.lock().expect("a panic ends the process").push(new),
            command::Kind::Park(park) => drop(parks.as_ref().expect("parking is on").send(park)),
        }))
    }
}

fn setup(board: Arc<Board>, request: &LoadRequest) -> Setup {
    let sizes = Sizes {
        geometry: *board.geometry(),
        kv: match request.kv_type() {
            terrace_protocol::KvType::F32 => KvType::F32,
            terrace_protocol::KvType::F16 => KvType::F16,
            terrace_protocol::KvType::Int8 => KvType::Int8,
        },
        context_tokens: request.context_tokens as usize,
        pages: request.kv_pages as usize,
        resident_pages: request.resident_pages.min(request.kv_pages) as usize,
        states: request.state_slots as usize,
    };
    Setup {
        board,
        worker: WorkerId::from_index(request.worker as usize),
        sizes,
        shares_hardware: request.shares_hardware,
        forecasts: request.forecasts,
        threads: request.threads as usize,
        cores: request.cores.iter().map(|&core| core as usize).collect(),
        simd: request.simd.clone(),
    }
}

/// The peer's main loop: computes the experts that stages order from it.
fn help(mut runner: Box<dyn PeerRunner>, model: &Model, setup: &Setup, slots: Buffer) -> Result<Infallible> {
    setup.board.help(Helper::Peer, setup.shares_hardware, |order: Order<'_>| {
        // SAFETY: the slots are on the runner's device, and overwriting one needs a fence, which waits for this order.
        unsafe { runner.run(&model.banks()[order.bank], slots, order) }
    })
}

fn check_room(info: &terrace_device::DeviceInfo, needs: &Loaded) -> Result<()> {
    let Loaded { trunk_bytes, scratch_bytes, .. } = *needs;
    let needed_bytes = trunk_bytes + scratch_bytes + GRAPH_BYTES;
    ensure!(
        info.total_bytes == 0 || needed_bytes <= info.free_bytes,
        "too little VRAM: {} MiB are needed (trunk {}, scratch {}), and {} MiB are available",
        needed_bytes.div_ceil(MIB),
        trunk_bytes / MIB,
        (scratch_bytes + GRAPH_BYTES) / MIB,
        info.free_bytes / MIB
    );
    Ok(())
}
