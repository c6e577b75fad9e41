//! Takes each worker through Open, Load, Reserve and Run, at its first start and at every later one.
//!
//! The first start has two barriers: the layout needs every device opened, and the memory plan needs every
//! worker loaded. A worker that dies meanwhile is replaced as at any other time, and the others wait for it.

use std::collections::HashMap;
use std::os::fd::RawFd;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result};
use terrace_board::{Board, MemoryFile};
use terrace_ids::WorkerId;
use terrace_model::Model;
use terrace_protocol::{DeviceInfo, KvType, LoadRequest, ParkingArea, ReserveRequest, Reserved, Signal};
use terrace_residency::{Profile, Residency};
use terrace_scheduler::Scheduler;
use terrace_supervisor::policy::{Cause, Recovery};
use terrace_supervisor::{Call, open_call};
use tracing::{info, warn};

use super::card_search::{CardSearch, Outcome};
use super::message::{Inbox, Message};
use super::serving::{Serving, scheduling};
use super::workers::{Entry, Phase, Workers};
use crate::plan::{Layout, MemoryPlan, Opened, ParkingPlan, Room, lay_out};
use crate::{AdaptSignal, Bytes, Device, Kv, Machine, Mtp, PleIo, Settings, Simd};

/// Only the primary can have the device `auto`.
const PRIMARY: WorkerId = WorkerId::Stage(0);

pub struct Startup {
    settings: Arc<Settings>,
    model: Arc<Model>,
    inbox: Inbox,
    /// Workers inherit the model's files and these regions, so all are made before the first one starts.
    model_files: HashMap<String, RawFd>,
    control: MemoryFile,
    bulk: MemoryFile,
    store: Arc<MemoryFile>,
    parking: MemoryFile,
    card_search: CardSearch,
    laid_out: Option<LaidOut>,
    pub context_tokens: Arc<OnceLock<usize>>,
    plan: Option<MemoryPlan>,
    store_is_allocated: bool,
}

/// What is settled once every device is open.
struct LaidOut {
    layout: Layout,
    room: Room,
    board: Arc<Board>,
}

impl Startup {
    pub fn new(settings: Arc<Settings>, model: Arc<Model>, inbox: Inbox) -> Result<Self> {
        let memory = |name| MemoryFile::new(name).context("cannot create shared memory");
        Ok(Self {
            model_files: model.files().share()?,
            control: memory("terrace-board")?,
            bulk: memory("terrace-mailboxes")?,
            store: Arc::new(memory("terrace-store")?),
            parking: memory("terrace-parking")?,
            card_search: CardSearch::default(),
            laid_out: None,
            context_tokens: Arc::default(),
            plan: None,
            store_is_allocated: false,
            settings,
            model,
            inbox,
        })
    }

    /// Makes the worker's next start-up call, if it has answered the last and the next one's inputs are known.
    pub fn call_next(&self, id: WorkerId, entry: &mut Entry, is_restart: bool) -> Result<()> {
        let Some(process) = entry.process.as_mut().filter(|process| !process.is_called) else {
            return Ok(());
        };
        let call = match process.phase {
            Phase::Spawned => Some(open_call(self.card(entry.device), &self.settings.cache_dir)),
            Phase::Opened => self.load_request(id, entry.epoch)?.map(Call::Load),
            Phase::Loaded => {
                self.reserve_request(id, entry.signal, entry.reserved, is_restart).map(Call::Reserve)
            }
            Phase::Reserved | Phase::Running => process.queued_commands.take().map(Call::Run),
        };
        call.into_iter().for_each(|call| process.call(call));
        Ok(())
    }

    /// A worker has opened its device. It is lost if that is not of the kind that its first process had.
    pub fn opened(&self, entry: &mut Entry, info: DeviceInfo) -> Result<(), Cause> {
        let card = self.card(entry.answered(Phase::Opened).device);
        let (was, is) =
            (&entry.opened.get_or_insert_with(|| Opened { card, info: info.clone() }).info.kind, info.kind);
        if *was != is {
            return Err(Cause::Refused(format!(
                "its device was {was} and is now {is}, which computes other bits"
            )));
        }
        Ok(())
    }

    /// A worker has answered a call with an error. Returns why it is lost, unless it can try another device.
    pub fn refused(&mut self, entry: &mut Entry, message: String) -> Result<Option<Cause>> {
        let is_opening = entry.process.as_ref().is_some_and(|process| process.phase == Phase::Spawned);
        match entry.device {
            Device::Auto => match self.card_search.refused(message) {
                Outcome::TryNext => {}
                Outcome::UseHost(reasons) => {
                    warn!("running on the CPU, since no card is usable: {reasons}");
                    entry.device = Device::Host;
                }
                Outcome::Fail(error) => return Err(error),
            },
            Device::Card(card) if is_opening => {
                return Ok(Some(Cause::Refused(format!("cannot use card {card}: {message}"))));
            }
            _ => return Ok(Some(Cause::Refused(message))),
        }
        entry.answered(Phase::Spawned).opened = None;
        Ok(None)
    }

    /// Once every device is open, divides the layers and the memory, and creates the board.
    pub fn lay_out(&mut self, now: Duration, workers: &mut Workers, recovery: &mut Recovery) -> Result<()> {
        let devices = self.laid_out.is_none().then(|| workers.collect(|entry| entry.opened.clone()));
        let Some(devices) = devices.flatten() else { return Ok(()) };
        let primary = &mut workers[PRIMARY];
        let (layout, room) = match lay_out(&self.settings, self.model.spec(), &Machine::detect(), &devices) {
            Err(error) if primary.device == Device::Auto => {
                // A process keeps a card that it has opened, so the next card needs a new one.
                self.card_search.does_not_fit(error);
                primary.opened = None;
                recovery.lose(now, PRIMARY, Cause::Unloaded);
                return Ok(());
            }
            laid_out => laid_out?,
        };
        primary.device = self.card(primary.device).map_or(Device::Host, Device::Card);
        self.context_tokens.get_or_init(|| layout.context_tokens);
        if layout.uses_a_card() {
            let bytes = layout.geometry.bulk_bytes();
            self.bulk
                .reserve(bytes)
                .with_context(|| format!("too little RAM for mailboxes of {}", Bytes(bytes)))?;
        }
        let board = Arc::new(Board::create(layout.geometry, &self.control, &self.bulk)?);
        if let Some(bytes) = room.whole_store_bytes() {
            self.allocate_store(bytes);
        }
        self.laid_out = Some(LaidOut { layout, room, board });
        Ok(())
    }

    /// Once every worker has loaded, gives the memory that is left to the experts, and makes the scheduler.
    pub fn plan_memory(
        &mut self,
        workers: &Workers,
        profile: impl FnOnce() -> Option<Profile>,
    ) -> Result<Option<Serving>> {
        let Some(LaidOut { layout, room, board }) = &self.laid_out else { return Ok(None) };
        // Residency queues its first rounds for every worker at once, so each must have a process to take them.
        let Some(loaded) = workers.collect(|entry| entry.process.as_ref().and(entry.loaded)) else {
            return Ok(None);
        };
        let plan = room.fill(layout, &loaded)?;
        room.summary(layout, &loaded, &plan).iter().for_each(|line| info!("{line}"));
        room.warnings(layout, &plan).iter().for_each(|line| warn!("{line}"));
        if self.settings.idle_unload.is_some() && room.parking.pages == 0 {
            warn!("there is no parking (--park-ram), so --idle-unload drops every cached conversation");
        }
        if room.whole_store_bytes().is_none() {
            self.allocate_store(plan.experts.size(WorkerId::Cpu).bytes);
        }
        let residency = Residency::new(&plan.experts, self.settings.policy(), profile().as_ref());
        let scheduling = scheduling(&self.settings, self.model.spec(), layout, room.parking, &plan);
        self.plan = Some(plan);
        let scheduler = Scheduler::new(scheduling, residency);
        Ok(Some(Serving::new(&self.settings, scheduler, board.clone(), self.inbox.clone())))
    }

    pub fn store_allocated(&mut self, result: Result<()>) -> Result<()> {
        self.store_is_allocated = true;
        result
    }

    /// Allocating takes seconds, so a thread does it while the workers load.
    fn allocate_store(&self, bytes: u64) {
        let (store, inbox) = (self.store.clone(), self.inbox.clone());
        std::thread::spawn(move || {
            let result = store.reserve(bytes);
            let result =
                result.with_context(|| format!("too little RAM for an expert store of {}", Bytes(bytes)));
            let _ = inbox.send(Message::StoreAllocated(result));
        });
    }

    fn card(&self, device: Device) -> Option<u32> {
        match device {
            Device::Auto => Some(self.card_search.card()),
            Device::Host => None,
            Device::Card(card) => Some(card),
        }
    }

    fn load_request(&self, id: WorkerId, epoch: u32) -> Result<Option<LoadRequest>> {
        let Some(LaidOut { layout, .. }) = &self.laid_out else { return Ok(None) };
        let (settings, part) = (&self.settings, &layout.parts[&id]);
        let kv_type = match settings.kv {
            Kv::F16 => KvType::F16,
            Kv::F32 => KvType::F32,
            Kv::Int8 => KvType::Int8,
        };
        Ok(Some(LoadRequest {
            model_path: text(&settings.model)?,
            model_files: self.model_files.clone(),
            worker: id.index() as u32,
            epoch,
            control_fd: self.control.fd(),
            bulk_fd: self.bulk.fd(),
            threads: part.cores.threads as u32,
            cores: part.cores.pinned.iter().map(|&core| core as u32).collect(),
            simd: if settings.test.simd == Simd::Auto {
                String::new()
            } else {
                settings.test.simd.to_string()
            },
            shares_hardware: part.shares_hardware,
            first_layer: part.layers.start as u32,
            end_layer: part.layers.end as u32,
            kv_type: kv_type.into(),
            kv_pages: layout.kv_pages as u32,
            resident_pages: layout.resident_pages as u32,
            context_tokens: layout.context_tokens as u32,
            state_slots: layout.state_slots as u32,
            mtp_path: if let Mtp::File(path) = &settings.mtp { Some(text(path)?) } else { None },
            mmproj_path: settings.mmproj.as_deref().filter(|_| id == PRIMARY).map(text).transpose()?,
            direct_ngrams: settings.ple_io == PleIo::Direct,
            forecasts: part.may_forecast && !settings.test.no_forecast,
        }))
    }

    fn reserve_request(
        &self,
        id: WorkerId,
        signal: Option<i32>,
        first: Option<Reserved>,
        is_restart: bool,
    ) -> Option<ReserveRequest> {
        let plan = self.plan.as_ref().filter(|_| self.store_is_allocated)?;
        let configured = match self.settings.adapt_signal {
            AdaptSignal::Auto => Signal::Auto,
            AdaptSignal::Stream => Signal::Stream,
            AdaptSignal::Host => Signal::Host,
        };
        let ParkingPlan { bytes, state_slots, .. } = self.laid_out.as_ref()?.room.parking;
        // Each stage gets an area of the whole size. It takes RAM only for its own layers' share.
        let area = |stage: usize| ParkingArea {
            fd: self.parking.fd(),
            offset: stage as u64 * bytes,
            bytes,
            state_places: state_slots as u32,
        };
        Some(ReserveRequest {
            store_fd: self.store.fd(),
            pool_bytes: if id == WorkerId::Cpu { 0 } else { plan.pool_bytes(id) },
            caches_end: plan.pool(id).map_or(0, |pool| pool.layout.caches_end),
            signal: signal.unwrap_or(configured.into()),
            register_later: is_restart,
            link_bytes_per_second: first.map(|first| first.link_bytes_per_second).filter(|&rate| rate > 0.0),
            lose_signal: self.settings.test.lose_signal.filter(|_| !is_restart).unwrap_or(0),
            parking: match id {
                WorkerId::Stage(stage) if bytes > 0 => Some(area(stage)),
                _ => None,
            },
        })
    }
}

fn text(path: &Path) -> Result<String> {
    Ok(path.to_str().with_context(|| format!("{} is not a UTF-8 path", path.display()))?.into())
}
