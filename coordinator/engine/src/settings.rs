//! Every engine flag, under the flag's own name, with its default.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use terrace_ids::WorkerId;
use terrace_model::{Model, Options};
use terrace_residency::{Mode, Policy};
use terrace_scheduler::Settings as Scheduling;
use tracing::info;

use crate::{Adapt, AdaptSignal, Bytes, CacheSize, Device, Kv, Mtp, PcieFrac, PleIo, Simd, TokenLimit};

/// Positions are exact as f32 up to here.
pub(crate) const MAX_CONTEXT_TOKENS: usize = 1 << 24;

#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    /// A GGUF file.
    pub model: PathBuf,
    /// Pictures are wanted. The caller finds `mmproj` if that is unset.
    pub vision: bool,
    /// The GGUF file with the vision tower.
    pub mmproj: Option<PathBuf>,
    /// A larger picture is scaled down to this many tokens.
    pub image_max_tokens: usize,
    /// Where expert profiles are kept. Without one, only `expert_profile` is.
    pub state_dir: Option<PathBuf>,
    /// Where compiled kernels are kept.
    pub cache_dir: PathBuf,

    /// One for each stage.
    pub devices: Vec<Device>,
    /// The first layer of each stage after the first. Empty splits by memory.
    pub layer_split: Vec<usize>,
    pub peer_device: Option<Device>,
    pub expert_cache: CacheSize,
    pub peer_cache: CacheSize,
    pub vram_reserve_mib: u64,
    /// For each worker that computes on the CPU. Unset shares out the cores.
    pub threads: Option<usize>,
    /// How many of `Machine::cores` make a thread pool faster, if that was measured. Otherwise only the strong ones do.
    pub helpful_cores: Option<usize>,
    pub max_context: TokenLimit,
    pub kv: Kv,
    /// The tokens whose keys and values lie on the stages' devices. The others' lie in RAM.
    pub kv_resident: TokenLimit,
    /// The most tokens in a window.
    pub prefill: TokenLimit,
    pub ple_io: PleIo,
    pub parallel: usize,
    /// The most requests that may wait for a place.
    pub max_queue: usize,
    /// The most RAM for parked pages and states.
    pub park_ram: Bytes,

    pub adapt: Adapt,
    pub adapt_every: u32,
    pub adapt_swaps: usize,
    pub adapt_min_gain: f32,
    pub adapt_decay: f32,
    pub adapt_wait: bool,
    pub adapt_signal: AdaptSignal,
    /// Unset is a file for this model in `state_dir`.
    pub expert_profile: Option<PathBuf>,
    pub pcie_frac: PcieFrac,
    pub resident_ram: bool,

    pub spec: usize,
    pub spec_min_p: f32,
    pub mtp: Mtp,
    pub pipeline_windows: usize,
    pub pipeline_theta: f32,

    /// A worker that holds up a window for this long without progress is replaced.
    pub hang_timeout_ms: u64,
    /// After this long without a request, the workers that have a device are ended until the next one.
    pub idle_unload: Option<Duration>,

    pub test: TestSettings,
}

/// What tests use to force rare paths, and benchmarks to measure a gain. The command line hides them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TestSettings {
    pub simd: Simd,
    /// The pool of a stage with an automatic cache, on `host` too, has only this much more than the requests need.
    pub pool_spare: Option<Bytes>,
    /// Windows of more tokens than this borrow a workspace. With it, `host` stages experts as a card does.
    pub stream_above: Option<usize>,
    /// Each card drops the landing signals of its n-th round.
    pub lose_signal: Option<u32>,
    /// Every k-th guess of the pipeline is wrong.
    pub wrong_guess_every: Option<u32>,
    /// Plan as if no more RAM than this were available.
    pub ram_limit: Option<Bytes>,
    /// The first stage is killed whenever it is sent this token.
    pub fault_on_token: Option<u32>,
    /// A card does not forecast the next layer's experts.
    pub no_forecast: bool,
    /// Each picture's embeddings replace this file's contents, as f32.
    pub dump_embeddings: Option<PathBuf>,
}

impl Default for Settings {
    fn default() -> Self {
        let policy = Policy::default();
        Self {
            model: PathBuf::new(),
            vision: false,
            mmproj: None,
            image_max_tokens: 4096,
            state_dir: None,
            cache_dir: PathBuf::new(),
            devices: vec![Device::Auto],
            layer_split: Vec::new(),
            peer_device: None,
            expert_cache: CacheSize::Auto,
            peer_cache: CacheSize::Auto,
            vram_reserve_mib: 512,
            threads: None,
            helpful_cores: None,
            max_context: TokenLimit::Auto,
            kv: Kv::F16,
            kv_resident: TokenLimit::Auto,
            prefill: TokenLimit::Auto,
            ple_io: PleIo::Cached,
            parallel: Scheduling::DEFAULT_PARALLEL,
            max_queue: Scheduling::DEFAULT_QUEUE_LIMIT,
            park_ram: Bytes(4 << 30),
            adapt: Adapt::Overlap,
            adapt_every: policy.every,
            adapt_swaps: policy.swaps as usize,
            adapt_min_gain: policy.min_gain,
            adapt_decay: policy.decay,
            adapt_wait: false,
            adapt_signal: AdaptSignal::Auto,
            expert_profile: None,
            pcie_frac: PcieFrac::Auto,
            resident_ram: false,
            spec: Scheduling::DEFAULT_SPEC_TOKENS,
            spec_min_p: Scheduling::DEFAULT_SPEC_MIN_P,
            mtp: Mtp::Auto,
            pipeline_windows: Scheduling::DEFAULT_PIPELINE_WINDOWS,
            pipeline_theta: Scheduling::DEFAULT_PIPELINE_THETA,
            hang_timeout_ms: 10_000,
            idle_unload: None,
            test: TestSettings::default(),
        }
    }
}

impl Settings {
    /// Checks all that can be checked without the model.
    pub fn check(&self) -> Result<()> {
        let stages = self.devices.len();
        within("the number of stages in --device", stages, 1..=64)?;
        ensure!(
            stages == 1 || !self.devices.contains(&Device::Auto),
            "--device auto stands alone: name each stage of a split, as in 0,1"
        );
        ensure!(self.peer_device != Some(Device::Auto), "--peer-device is host or a card's number, not auto");
        ensure!(
            self.layer_split.is_empty() || self.layer_split.len() + 1 == stages,
            "--layer-split makes {} stages, but --device names {stages}",
            self.layer_split.len() + 1
        );
        within("--threads", self.threads.unwrap_or(1), 1..=1024)?;
        within("--max-context", self.max_context.tokens().unwrap_or(2), 2..=MAX_CONTEXT_TOKENS)?;
        within("--vram-reserve-mib", self.vram_reserve_mib, 0..=1 << 30)?;
        within("--image-max-tokens", self.image_max_tokens, 1..=16_384)?;
        within("--parallel", self.parallel, 1..=256)?;
        within("--max-queue", self.max_queue, 0..=1 << 20)?;
        within("--adapt-every", self.adapt_every, 1..=1 << 20)?;
        within("--adapt-swaps", self.adapt_swaps, 0..=1 << 20)?;
        within("--adapt-min-gain", self.adapt_min_gain, 0.0..=1e6)?;
        within("--adapt-decay", self.adapt_decay, 0.1..=0.999)?;
        within("--spec", self.spec, 1..=32)?;
        within("--spec-min-p", self.spec_min_p, 0.0..=1.0)?;
        within("--pipeline-windows", self.pipeline_windows, 1..=2)?;
        within("--pipeline-theta", self.pipeline_theta, 0.0..=1.0)?;
        within("--hang-timeout-ms", self.hang_timeout_ms, 100..=86_400_000)?;
        within("--kv-resident", self.kv_resident.tokens().unwrap_or(0), 0..=MAX_CONTEXT_TOKENS)?;
        within("--prefill", self.prefill.tokens().unwrap_or(1), 1..=16_384)?;
        within("--stream-above", self.test.stream_above.unwrap_or(1), 1..=16_384)
    }

    /// Opens the model as the workers will, and settles `Mtp::Auto`.
    pub fn open_model(&mut self) -> Result<Model> {
        let model = self.open_language_model()?;
        match &self.mmproj {
            Some(path) => model.with_projector(path).context("cannot load the vision tower"),
            None => Ok(model),
        }
    }

    /// Whether a projector is to be found beside the model.
    pub fn lacks_projector(&self) -> bool {
        self.vision && self.mmproj.is_none()
    }

    fn open_language_model(&mut self) -> Result<Model> {
        let options = Options { direct_ngrams: self.ple_io == PleIo::Direct, ..Options::default() };
        let plain = Model::open_with(&self.model, &options)?;
        let files = plain.files().clone();
        let with_draft = |path: &Path| {
            Model::open_with(
                &self.model,
                &Options { mtp: Some(path.into()), files: files.clone(), ..options.clone() },
            )
        };
        if self.mtp == Mtp::Auto && self.spec > 1 && plain.has_own_draft() {
            self.mtp = Mtp::File(self.model.clone());
        }
        if let Mtp::File(path) = &self.mtp {
            return with_draft(path).context("cannot load the draft layer (--mtp off runs without one)");
        }
        let beside =
            if self.mtp == Mtp::Auto && self.spec > 1 { draft_files_beside(&self.model) } else { Vec::new() };
        for path in beside {
            match with_draft(&path) {
                Ok(model) => {
                    info!("the draft layer is from {}", path.display());
                    self.mtp = Mtp::File(path);
                    return Ok(model);
                }
                Err(error) => info!("no draft layer for this model: {error}"),
            }
        }
        self.mtp = Mtp::Off;
        Ok(plain)
    }

    /// Every worker, with the device that the flags name for it.
    pub(crate) fn worker_devices(&self) -> impl Iterator<Item = (WorkerId, Device)> {
        let stages = self.devices.iter().enumerate().map(|(stage, &device)| (WorkerId::Stage(stage), device));
        let peer = self.peer_device.map(|device| (WorkerId::Peer, device));
        stages.chain(peer).chain([(WorkerId::Cpu, Device::Host)])
    }

    pub(crate) fn policy(&self) -> Policy {
        let mode = match self.adapt {
            Adapt::Overlap => Mode::Overlap,
            Adapt::Blocking => Mode::Blocking,
            Adapt::Off => Mode::Off,
        };
        let (every, swaps) = (self.adapt_every, self.adapt_swaps as u32);
        Policy {
            mode,
            every,
            swaps,
            min_gain: self.adapt_min_gain,
            decay: self.adapt_decay,
            wait: self.adapt_wait,
        }
    }
}

/// The files `mtp-*.gguf` in the model's folder. Those whose names go on most like the model's come first.
fn draft_files_beside(model: &Path) -> Vec<PathBuf> {
    let name = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let rank = |path: PathBuf| {
        let own = name(&path);
        let stem = own.strip_prefix("mtp-")?.strip_suffix(".gguf")?;
        Some((Reverse(stem.chars().zip(name(model).chars()).take_while(|(a, b)| a == b).count()), path))
    };
    let entries = std::fs::read_dir(model.with_file_name(".")).into_iter().flatten().flatten();
    let ranked: BTreeSet<_> = entries.filter_map(|entry| rank(entry.path())).collect();
    ranked.into_iter().map(|(_, path)| path).collect()
}

fn within<T: PartialOrd + Display>(name: &str, value: T, range: RangeInclusive<T>) -> Result<()> {
    ensure!(
        range.contains(&value),
        "{name} is {value}, but must be from {} to {}",
        range.start(),
        range.end()
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bad_setting_is_named() {
        Settings::default().check().unwrap();
        let refusal = |settings: Settings| settings.check().unwrap_err().to_string();
        assert_eq!(
            refusal(Settings { spec_min_p: f32::NAN, ..Settings::default() }),
            "--spec-min-p is NaN, but must be from 0 to 1"
        );
        assert_eq!(
            refusal(Settings { layer_split: vec![3], ..Settings::default() }),
            "--layer-split makes 2 stages, but --device names 1"
        );
    }
}
