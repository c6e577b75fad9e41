//! `terrace plan`: how a model would be spread over the cards and RAM of this machine, or of a stated one.

use std::fmt;
use std::str::FromStr;

use anyhow::{Result, ensure};
use clap::Args;
use serde::Serialize;
use terrace_engine::{
    Bytes, CONVERSATION_TOKENS, Card, Estimate, Hardware, Machine, Settings, WorkerEstimate, estimate,
};
use tokio::task::spawn_blocking;

use crate::flags::{EngineFlags, List, list};
use crate::hardware::{self, Memory};
use crate::signals::Signals;
use crate::{preflight, terminal};

#[derive(Args, Debug)]
#[command(next_help_heading = "Plan")]
pub struct Plan {
    /// Plan for an idle card of this size, or several, or 0 for none [default: this machine's cards, as free as they are now]
    #[arg(long, value_name = "SIZE,...", value_parser = list::<MemorySize>)]
    vram: Option<List<MemorySize>>,

    /// Plan for this much free RAM [default: what this machine has free now]
    #[arg(long, value_name = "SIZE")]
    ram: Option<MemorySize>,

    /// Print the plan as JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    engine: EngineFlags,
}

/// In bytes.
#[derive(Clone, Copy, Debug)]
struct MemorySize(u64);

impl FromStr for MemorySize {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let Bytes(bytes) = text.parse()?;
        ensure!(bytes == 0 || bytes >= 1 << 20, "that is {bytes} bytes: add a unit, as in 12GiB");
        Ok(Self(bytes))
    }
}

#[derive(Serialize)]
struct Report {
    model: String,
    download_bytes: u64,
    /// In the cache directory.
    disk_free_bytes: u64,
    /// Those that the plan uses.
    cards: Vec<CardReport>,
    ram_free_bytes: u64,
    /// Without the copies of KV pages, which take only what is left.
    ram_planned_bytes: u64,
    #[serde(flatten)]
    estimate: Estimate,
}

#[derive(Serialize)]
struct CardReport {
    number: u32,
    name: String,
    total_bytes: u64,
    /// Once the worker's CUDA context exists.
    free_bytes: u64,
    planned_bytes: u64,
}

impl Plan {
    pub async fn run(self) -> Result<()> {
        let report = Signals::catch()?.interrupt(self.report()).await?;
        if self.json {
            terminal::print_json(&report).await
        } else {
            terminal::print(report.to_string()).await
        }
    }

    async fn report(&self) -> Result<Report> {
        let (settings, name) = (self.engine.settings()?, self.engine.model.clone());
        let located = preflight::locate(&settings, move |library| library.locate(&name)).await?;
        let read_headers = move || located.headers().map(|headers| (headers, located.download_bytes()));
        let (headers, download_bytes) = spawn_blocking(read_headers).await??;
        let (model, settings) = preflight::open(&headers, settings)?;
        let hardware = self.hardware(&settings).await;
        let estimate = estimate(&settings, &model, &hardware)?;
        let planned_bytes = |card| workers_on(&estimate, card).map(|worker| worker.total_bytes).sum::<u64>();
        let describe = |(number, Card { name, total_bytes, free_bytes })| CardReport {
            number,
            name,
            total_bytes,
            free_bytes,
            planned_bytes: planned_bytes(Some(number)),
        };
        Ok(Report {
            model: self.engine.model.clone(),
            download_bytes,
            disk_free_bytes: terrace_fetch::free_bytes(&settings.cache_dir)?,
            cards: hardware.cards.into_iter().map(describe).filter(|card| card.planned_bytes > 0).collect(),
            ram_free_bytes: hardware.machine.ram_bytes,
            ram_planned_bytes: planned_bytes(None)
                + estimate.mailbox_bytes
                + estimate.vision_bytes
                + kv_ram_bytes(&estimate),
            estimate,
        })
    }

    async fn hardware(&self, settings: &Settings) -> Hardware {
        let mut hardware = match &self.vram {
            Some(sizes) => {
                let cards = sizes
                    .0
                    .iter()
                    .filter(|size| size.0 > 0)
                    .map(|size| hardware::idle_card("as stated".into(), size.0));
                Hardware { cards: (0..).zip(cards).collect(), machine: Machine::detect() }
            }
            None => hardware::detect(settings, Memory::Free).await,
        };
        if let Some(ram) = self.ram {
            hardware.machine.ram_bytes = ram.0;
        }
        hardware
    }
}

/// The workers whose memory is on this card, or with `None` in RAM.
fn workers_on(estimate: &Estimate, card: Option<u32>) -> impl Iterator<Item = &WorkerEstimate> {
    estimate.workers.iter().filter(move |worker| worker.card == card)
}

fn kv_ram_bytes(estimate: &Estimate) -> u64 {
    estimate.workers.iter().map(|worker| worker.kv_ram_bytes).sum()
}

const EXPERTS: &str = "experts";

impl Report {
    fn write_workers(&self, f: &mut fmt::Formatter<'_>, card: Option<u32>) -> fmt::Result {
        for worker in workers_on(&self.estimate, card) {
            let lends = worker.experts_at_full_context < worker.experts;
            let rows = [
                ("dense weights", worker.trunk_bytes, String::new()),
                (
                    "KV cache",
                    worker.kv_bytes,
                    if lends { ": at most, borrowed from the experts as it fills" } else { "" }.into(),
                ),
                ("working buffers", worker.scratch_bytes, String::new()),
                (EXPERTS, worker.expert_bytes, format!(": {}", self.share(worker.experts))),
            ];
            for (label, bytes, note) in rows.into_iter().filter(|&(_, bytes, _)| bytes > 0) {
                write_row(f, label, bytes, &format!("{}{note}", worker.name))?;
            }
            if lends {
                let context_tokens = self.estimate.context_tokens;
                for (experts, tokens) in [
                    (worker.experts_in_conversation, CONVERSATION_TOKENS.min(context_tokens)),
                    (worker.experts_at_full_context, context_tokens),
                ] {
                    writeln!(f, "{:35}{} in a conversation of {tokens} tokens", "", self.share(experts))?;
                }
            }
        }
        Ok(())
    }

    fn share(&self, experts: u64) -> String {
        let all = self.estimate.experts;
        format!("{experts} of {all} ({:.0}%)", 100.0 * experts as f64 / all as f64)
    }
}

fn write_row(f: &mut fmt::Formatter<'_>, label: &str, bytes: u64, note: &str) -> fmt::Result {
    writeln!(f, "{}", format!("  {label:<20}{:>11}  {note}", Bytes(bytes)).trim_end())
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let estimate = &self.estimate;
        writeln!(f, "model     {}", self.model)?;
        if self.download_bytes > 0 {
            writeln!(
                f,
                "download  {}, with {} free on disk",
                Bytes(self.download_bytes),
                Bytes(self.disk_free_bytes)
            )?;
        }
        writeln!(
            f,
            "context   {} tokens, of the model's {}",
            estimate.context_tokens, estimate.model_context_tokens
        )?;
        writeln!(f, "prefill   up to {} tokens at a time", estimate.prefill_tokens)?;
        for card in &self.cards {
            let (free, total) = (Bytes(card.free_bytes), Bytes(card.total_bytes));
            writeln!(f, "\ncard {} ({}), {free} free of {total}", card.number, card.name)?;
            self.write_workers(f, Some(card.number))?;
            write_row(f, "in all", card.planned_bytes, "")?;
        }
        writeln!(f, "\nRAM, {} free", Bytes(self.ram_free_bytes))?;
        self.write_workers(f, None)?;
        if let bytes @ 1.. = kv_ram_bytes(estimate) {
            write_row(f, "KV cache", bytes, "the part beyond --kv-resident")?;
        }
        if estimate.vision_bytes > 0 {
            write_row(f, "vision tower", estimate.vision_bytes, "with the embeddings of recent pictures")?;
        }
        write_row(f, "working buffers", estimate.mailbox_bytes, "shared by the workers")?;
        write_row(f, "in all", self.ram_planned_bytes, "")?;
        if estimate.parking_bytes > 0 {
            let note =
                format!("at most, as it fills: {} tokens of idle conversations", estimate.parking_tokens);
            write_row(f, "saved KV cache", estimate.parking_bytes, &note)?;
        }
        if estimate.file_experts > 0 {
            writeln!(f, "\nleft in the model's file")?;
            write_row(f, EXPERTS, estimate.file_bytes, &self.share(estimate.file_experts))?;
        }
        estimate.warnings.iter().try_for_each(|warning| writeln!(f, "\nwarning: {warning}"))
    }
}
