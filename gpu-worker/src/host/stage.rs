//! A stage on the CPU: what it keeps between windows.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, bail};
use terrace_proto::worker::KvType;
use terrace_proto::{Board, WorkerId};
use terrace_simd::{Heads, Kernels, Pick, Prepared};

use super::plan::Plan;
use super::slice_at;
use super::steps::Steps;
use crate::device::{Address, Entry, Forward, Outcome, Pass, Setup, StageRunner};

pub(super) struct Stage {
    pub board: Arc<Board>,
    pub index: usize,
    pub heads: Heads,
    pub shares_hardware: bool,
    pub kernels: Kernels,
    /// These two are by layer and expert.
    pub table: Vec<Entry>,
    pub uses: Vec<u32>,
    pub argmax: Vec<u32>,
    pub plan: Plan,
    // The rest has a row for each token, or for each of its picks.
    pub residual: Vec<f32>,
    pub input: Prepared,
    pub projected: Vec<f32>,
    pub attended: Vec<f32>,
    pub picks: Vec<Pick>,
    pub expert_rows: Vec<f32>,
}

impl Stage {
    pub fn new(setup: &Setup, kernels: Kernels) -> Result<Self> {
        let WorkerId::Stage(index) = setup.worker else { bail!("{} is not a stage", setup.worker) };
        let geometry = setup.board.geometry();
        let (experts, tokens) = (geometry.layers * geometry.experts, geometry.window_tokens);
        let f16 = setup.kv_type == KvType::F16;
        Ok(Self {
            board: Arc::clone(&setup.board),
            index,
            heads: Heads { queries: setup.heads, kv: setup.kv_heads, size: setup.head_size, f16 },
            shares_hardware: setup.shares_hardware,
            kernels,
            table: vec![Entry::default(); experts],
            uses: vec![0; experts],
            argmax: Vec::with_capacity(geometry.output_rows),
            plan: Plan::default(),
            residual: Vec::with_capacity(tokens * geometry.hidden),
            input: Prepared::default(),
            projected: vec![0.0; tokens * setup.widest_projection.max(geometry.hidden)],
            attended: vec![0.0; tokens * setup.heads * setup.head_size],
            picks: vec![Pick::default(); tokens * geometry.experts_used],
            expert_rows: vec![0.0; tokens * geometry.experts_used * geometry.hidden],
        })
    }
}

impl StageRunner for Stage {
    /// The steps cost far more than issuing them, so there is nothing to record.
    fn record(&mut self, _forward: &mut Forward<'_>) -> Result<()> {
        Ok(())
    }

    fn run(&mut self, pass: &Pass<'_>, forward: &mut Forward<'_>) -> Result<Outcome<'_>> {
        self.kernels.pool().pin_caller();
        for &(index, entry) in pass.table {
            self.table[index as usize] = entry;
        }
        pass.residual.clone_into(&mut self.residual);
        self.argmax.clear();
        let mut steps = Steps::new(self, pass);
        forward(&mut steps)?;
        let report = steps.into_report();
        Ok(Outcome { argmax: &self.argmax, uses: &self.uses, report })
    }

    fn pull_rate(&mut self, start: Address, bytes: usize) -> Result<f64> {
        if self.shares_hardware || bytes == 0 {
            return Ok(0.0);
        }
        // SAFETY: the range is registered, and what is read is not used.
        let range = unsafe { slice_at(start, bytes) };
        // The first reading fills the page tables.
        self.kernels.read_through(range);
        let began = Instant::now();
        self.kernels.read_through(range);
        Ok(bytes as f64 / began.elapsed().as_secs_f64())
    }
}
