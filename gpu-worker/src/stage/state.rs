//! What a stage holds between windows, and how it is set up.

use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use terrace_board::Memory;
use terrace_device::{
    Buffer, Device, PageTables, Rates, Scratch, Setup, StageRunner, StagingArea, cache_layout, page_tables,
};
use terrace_model::Model;
use terrace_program::StageProgram;
use terrace_program::steps::InputSource;
use terrace_protocol::{ParkingArea, SequenceMasks, Window, Workspace};

use super::parking::Parking;
use super::pictures::Encoder;
use super::table::Table;
use super::trunk;
use crate::store::Store;
use crate::uploader::Uploader;

pub struct Stage {
    pub(super) model: Arc<Model>,
    pub(super) setup: Setup,
    pub(super) program: Arc<StageProgram>,
    caches: PageTables,
    pub(super) runner: Box<dyn StageRunner>,
    pub(super) table: Table,
    pub(super) rates: Rates,
    /// The stage's own staging buffers.
    staging: Buffer,
    pub(super) store: Option<Arc<Store>>,
    pub(super) pool: Buffer,
    pub encoder: Option<Encoder>,
    /// Whether the driver's stream writes work. A prefetch needs one to say that it has landed.
    pub signals_in_stream: bool,
    /// The masks that have arrived, for windows that are yet to be sampled.
    pub masks: Arc<Mutex<Vec<SequenceMasks>>>,
    /// The values in a token's n-gram rows; 0 unless the stage has the layer that takes them.
    pub(super) ngram_width: usize,
}

impl Stage {
    /// The program is a stage of the model's, and the uploader is the device's.
    pub fn load(
        device: &dyn Device,
        uploader: &Uploader,
        model: &Arc<Model>,
        setup: &Setup,
        program: Arc<StageProgram>,
    ) -> Result<Self> {
        let weights = trunk::allocate(device, &program)?;
        // Compiling or loading the kernels takes about as long as uploading.
        let (runner, uploaded) = std::thread::scope(|scope| {
            // SAFETY: the memory is new, and the runner does not touch it until its first pass.
            let upload = scope.spawn(|| unsafe { trunk::upload(uploader, model, &program, &weights) });
            (device.stage(setup, &program, &weights), upload.join().expect("a panic ends the process"))
        });
        uploaded?;
        let staging = device.allocate(StagingArea::own(&program, &setup.sizes.geometry).bytes())?;
        Ok(Self {
            model: Arc::clone(model),
            setup: setup.clone(),
            runner: runner?,
            table: Table::new(&program.tables.banks[program.banks()]),
            ngram_width: program.input_width(InputSource::NgramRows),
            rates: Rates::of_stage(&program, &setup.sizes.geometry, 0.0),
            program,
            caches: PageTables::new(),
            staging,
            store: None,
            pool: Buffer::default(),
            encoder: None,
            signals_in_stream: false,
            masks: Arc::default(),
        })
    }

    /// The pages and states end at the offset `caches_end` in the pool.
    pub fn prepare(
        &mut self,
        device: &dyn Device,
        store: Arc<Store>,
        pool: Buffer,
        caches_end: u64,
    ) -> Result<()> {
        let (mut ram, ram_bytes) =
            (Buffer::default(), cache_layout(&self.program, &self.setup.sizes).ram_bytes());
        if ram_bytes > 0 {
            ram =
                Buffer::of(Box::leak(Box::new(Memory::private(ram_bytes.next_multiple_of(4096) as usize)?)));
            device.register(ram).context("cannot pin RAM for the KV cache (--kv-resident)")?;
        }
        self.caches = page_tables(&self.program, &self.setup.sizes, pool.get(0, caches_end as usize)?, ram)?;
        self.table.set_bounds(pool.bytes(), store.bytes());
        (self.store, self.pool) = (Some(store), pool);
        self.runner.prepare(&self.caches)
    }

    /// The staging buffers of a pass of this many tokens, and the scratch memory that it borrows.
    pub(super) fn memory_for(
        &self,
        window: &Window,
        tokens: usize,
    ) -> Result<(StagingArea, Buffer, Option<Scratch>)> {
        let geometry = &self.setup.sizes.geometry;
        if tokens <= self.setup.sizes.own_tokens() {
            return Ok((StagingArea::own(&self.program, geometry), self.staging, None));
        }
        let Workspace { offset, bytes, tokens: room } = window.workspace.context("it has no workspace")?;
        ensure!(tokens <= room as usize, "its workspace has room for {room} tokens");
        let (area, workspace) =
            (StagingArea::borrowed(&self.program, geometry), self.pool.get(offset, bytes as usize)?);
        let staging = workspace.get(0, area.bytes())?;
        let memory = workspace.part(staging.bytes(), workspace.bytes() - staging.bytes());
        Ok((area, staging, Some(Scratch { tokens: room as usize, memory })))
    }

    pub(super) fn store(&self) -> Result<&Store> {
        self.store.as_deref().context("the stage has no store")
    }

    pub fn parking(&self, uploader: Arc<Uploader>, area: ParkingArea) -> Result<Parking> {
        let tables_of = |in_state_slots| {
            let caches = self
                .program
                .caches()
                .into_iter()
                .filter(|&id| self.program.tables[id].kind.is_in_state_slots() == in_state_slots);
            caches.map(|id| self.caches[id.0].clone()).collect()
        };
        let (pages, states) = (tables_of(false), tables_of(true));
        Parking::new(uploader, area, pages, states)
    }

    /// Measures the link, unless an earlier process has, and returns its bytes a second. Call it before any copies run.
    pub fn measure_link(&mut self, known: Option<f64>) -> Result<f64> {
        let Some(first) = self.store()?.first_registration() else { return Ok(0.0) };
        // SAFETY: it is registered, and what is read of it is not used.
        let bytes_per_second = known.map_or_else(|| unsafe { self.runner.pull_rate(first) }, Ok)?;
        self.rates = Rates::of_stage(&self.program, &self.setup.sizes.geometry, bytes_per_second);
        Ok(bytes_per_second)
    }
}
