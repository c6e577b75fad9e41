//! The flags that set up the engine. Each is declared here alone, for the command line, the configuration file,
//! the man page and the completions. The defaults are the engine's own.

use std::path::PathBuf;
use std::sync::LazyLock;

use anyhow::Result;
use clap::builder::BoolishValueParser;
use clap::{Arg, ArgAction, Args, ValueHint};
use terrace_engine::{
    Adapt, AdaptSignal, Bytes, CacheSize, Device, Kv, Mtp, PcieFrac, PleIo, Settings, Simd, TestSettings,
    TokenLimit,
};

use crate::directories::Directories;
use crate::paths::OFF;

static DEFAULT: LazyLock<Settings> = LazyLock::new(Settings::default);

#[derive(Args, Debug)]
pub struct EngineFlags {
    /// A GGUF file, a safetensors folder, or a Hugging Face repository as OWNER/REPO[@REVISION][:QUANT]
    ///
    /// A repository is downloaded once, and a safetensors checkpoint converted once to Q8_0, into the cache
    /// directory.
    #[arg(long, short, value_name = "PATH|REPO", value_hint = ValueHint::AnyPath, help_heading = "Model",
        default_value = terrace_fetch::DEFAULT_MODEL, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub model: String,

    /// A Jinja file to use in place of the model's own chat template
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath, help_heading = "Model")]
    pub chat_template: Option<PathBuf>,

    /// Read pictures, with the vision projector (mmproj) beside the model, which is downloaded with it
    #[arg(long, switch(), help_heading = "Model")]
    pub vision: bool,

    /// The vision projector's GGUF file; it turns --vision on
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath, help_heading = "Model")]
    mmproj: Option<PathBuf>,

    /// A picture is scaled down to at most this many tokens, each of 32 by 32 pixels
    #[arg(long, value_name = "TOKENS", help_heading = "Model", default_value_t = DEFAULT.image_max_tokens)]
    image_max_tokens: usize,

    /// The most tokens in a prompt and its answer together; auto is the model's own, as far as memory allows
    #[arg(long, value_name = "TOKENS", help_heading = "Model", default_value_t = DEFAULT.max_context)]
    max_context: TokenLimit,

    /// How the KV cache is stored: f16, int8 for half the memory, or f32 for comparing with references
    #[arg(long, value_name = "TYPE", help_heading = "Model", default_value_t = DEFAULT.kv)]
    kv: Kv,

    /// The tokens whose keys and values stay on the card; it reads the others' from RAM. auto is as many as fit
    #[arg(long, value_name = "TOKENS", help_heading = "Model", default_value_t = DEFAULT.kv_resident)]
    kv_resident: TokenLimit,

    /// The most tokens of a prompt in one forward pass; auto is up to 8192, in memory borrowed from the experts
    #[arg(long, alias = "prefill-chunk", value_name = "TOKENS", help_heading = "Model", default_value_t = DEFAULT.prefill)]
    prefill: TokenLimit,

    /// How a model's n-gram table is read from disk: cached (through the page cache) or direct
    #[arg(long, value_name = "MODE", help_heading = "Model", default_value_t = DEFAULT.ple_io)]
    ple_io: PleIo,

    /// The most requests that run at once
    #[arg(long, value_name = "N", help_heading = "Model", default_value_t = DEFAULT.parallel)]
    parallel: usize,

    /// The most requests that wait for their turn; more are refused
    #[arg(long, value_name = "N", help_heading = "Model", default_value_t = DEFAULT.max_queue)]
    max_queue: usize,

    /// The most RAM for copies of the KV cache, so that idle conversations and restarts need no new prefill; 0 is off
    #[arg(long, value_name = "SIZE", help_heading = "Model", default_value_t = DEFAULT.park_ram)]
    park_ram: Bytes,

    #[command(flatten)]
    devices: DeviceFlags,
    #[command(flatten)]
    adapt: AdaptFlags,
    #[command(flatten)]
    windows: WindowFlags,
    #[command(flatten)]
    pub directories: Directories,
    #[command(flatten)]
    test: TestFlags,
}

#[derive(Args, Debug)]
#[command(next_help_heading = "Devices")]
struct DeviceFlags {
    /// Where the layers run: auto, host (the CPU), or a card's number; a list splits them into stages
    ///
    /// auto takes the first usable card. If there is none, it says why and takes host.
    #[arg(long, value_name = "DEVICE,...", value_parser = list::<Device>, default_value = "auto")]
    device: List<Device>,

    /// The first layer of each stage after the first [default: by memory]
    #[arg(long, value_name = "LAYER,...", value_parser = list::<usize>)]
    layer_split: Option<List<usize>>,

    /// Strata's name for what Terrace always does: a stage loads only its own layers
    #[arg(long, switch())]
    trim_stage_weights: bool,

    /// A further device, the peer, that holds only experts: host, or a card's number
    #[arg(long, value_name = "DEVICE")]
    peer_device: Option<Device>,

    /// The experts on each stage's device: auto, a share (25%), a size (4GiB), or a number of experts (8000)
    ///
    /// auto fills the VRAM that is left after the dense weights and the reserve, and lends it to the KV cache as that
    /// grows. A cache of any other size is never lent.
    #[arg(long, value_name = "SIZE", default_value_t = DEFAULT.expert_cache)]
    expert_cache: CacheSize,

    /// The experts on the peer, written as for --expert-cache
    #[arg(long, value_name = "SIZE", default_value_t = DEFAULT.peer_cache)]
    peer_cache: CacheSize,

    /// The VRAM that an automatic cache leaves free on each card
    #[arg(long, value_name = "MIB", default_value_t = DEFAULT.vram_reserve_mib)]
    vram_reserve_mib: u64,

    /// The threads of each worker that computes on the CPU [default: the cores, shared out]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,

    /// A worker that makes no progress for this long is replaced
    #[arg(long, value_name = "MS", default_value_t = DEFAULT.hang_timeout_ms)]
    hang_timeout_ms: u64,

    /// Free the cards after this long without a request; the next one loads them again. 0 never does
    #[arg(long, value_name = "SECONDS", default_value_t = 0)]
    idle_unload: u64,
}

#[derive(Args, Debug)]
#[command(next_help_heading = "Moving experts")]
struct AdaptFlags {
    /// When experts are swapped: overlap (beside the next window, or forward pass), blocking (between windows), or off
    #[arg(long, value_name = "MODE", default_value_t = DEFAULT.adapt)]
    adapt: Adapt,

    /// Strata's spelling: 1 is --adapt overlap, and 0 is --adapt blocking
    #[arg(long, value_name = "0|1", overrides_with = "adapt", value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    adapt_async: Option<bool>,

    /// The windows from one round of swaps to the next
    #[arg(long, value_name = "WINDOWS", default_value_t = DEFAULT.adapt_every)]
    adapt_every: u32,

    /// The most swaps in a round
    #[arg(long, value_name = "N", default_value_t = DEFAULT.adapt_swaps)]
    adapt_swaps: usize,

    /// How far an expert's recent use count must exceed that of the one it replaces
    #[arg(long, value_name = "GAIN", default_value_t = DEFAULT.adapt_min_gain)]
    adapt_min_gain: f32,
    /// What is left of a use count after one window; tests lower it to force swaps
    #[arg(long, hide = true, default_value_t = DEFAULT.adapt_decay)]
    adapt_decay: f32,

    /// A layer waits for the experts that are being copied for it, which makes hit counts repeatable
    #[arg(long, switch())]
    adapt_wait: bool,

    /// How a card reports that copies are complete: auto (probe at start-up), stream, or host (a host function)
    #[arg(long, value_name = "SIGNAL", default_value_t = DEFAULT.adapt_signal)]
    adapt_signal: AdaptSignal,

    /// Where the learned ranking of experts is kept for the next start, or off [default: in the state directory]
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    expert_profile: Option<PathBuf>,

    /// Of the experts that a card lacks, the share that it reads from RAM over PCIe: 0 to 1, or auto to balance it against the CPU
    #[arg(long, value_name = "SHARE", default_value_t = DEFAULT.pcie_frac)]
    pcie_frac: PcieFrac,

    /// Keep in RAM only the experts that no card holds; chosen by itself when RAM is short
    #[arg(long, switch())]
    resident_ram: bool,
}

#[derive(Args, Debug)]
#[command(next_help_heading = "Speculation")]
struct WindowFlags {
    /// The most tokens of a request in a window, drafts included; 1 turns drafting off
    #[arg(long, value_name = "TOKENS", default_value_t = DEFAULT.spec)]
    spec: usize,

    /// A draft is cut where its probability falls below this
    #[arg(long, value_name = "P", default_value_t = DEFAULT.spec_min_p)]
    spec_min_p: f32,

    /// The layer that drafts by multi-token prediction: a GGUF file that has it, auto, or off
    ///
    /// auto takes the model's own, or else an mtp-*.gguf beside the model, if --spec is above 1.
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath, default_value = "auto")]
    mtp: Mtp,

    /// The windows in flight at once: 1 or 2
    #[arg(long, value_name = "N", default_value_t = DEFAULT.pipeline_windows)]
    pipeline_windows: usize,

    /// With several stages, a window starts early on a draft token only if that is at least this likely
    #[arg(long, value_name = "P", default_value_t = DEFAULT.pipeline_theta)]
    pipeline_theta: f32,
}

// `TestSettings` says what each does.
#[derive(Args, Debug)]
struct TestFlags {
    #[arg(long, hide = true, default_value_t = DEFAULT.test.simd)]
    simd: Simd,
    #[arg(long, hide = true)]
    pool_spare: Option<Bytes>,
    #[arg(long, hide = true)]
    stream_above: Option<usize>,
    #[arg(long, hide = true)]
    lose_signal: Option<u32>,
    #[arg(long, hide = true)]
    wrong_guess_every: Option<u32>,
    #[arg(long, hide = true)]
    ram_limit: Option<Bytes>,
    #[arg(long, hide = true)]
    fault_on_token: Option<u32>,
    #[arg(long, hide = true)]
    no_forecast: bool,
    #[arg(long, hide = true)]
    dump_embeddings: Option<PathBuf>,
}

impl EngineFlags {
    /// The engine's settings, without the model's path, which is known only after any download.
    pub fn settings(&self) -> Result<Settings> {
        let Self { devices, adapt, windows, test, .. } = self;
        let keeps_profile = adapt.expert_profile.as_ref().is_none_or(|file| file != OFF);
        let mmproj = self.mmproj.clone().filter(|file| file != OFF);
        let settings = Settings {
            model: PathBuf::new(),
            vision: self.vision || mmproj.is_some(),
            mmproj,
            image_max_tokens: self.image_max_tokens,
            state_dir: self.directories.state().filter(|_| keeps_profile),
            cache_dir: self.directories.cache()?,
            devices: devices.device.0.clone(),
            layer_split: devices.layer_split.clone().map_or_else(Vec::new, |layers| layers.0),
            peer_device: devices.peer_device,
            expert_cache: devices.expert_cache,
            peer_cache: devices.peer_cache,
            vram_reserve_mib: devices.vram_reserve_mib,
            threads: devices.threads,
            helpful_cores: None,
            max_context: self.max_context,
            kv: self.kv,
            kv_resident: self.kv_resident,
            prefill: self.prefill,
            ple_io: self.ple_io,
            parallel: self.parallel,
            max_queue: self.max_queue,
            park_ram: self.park_ram,
            adapt: adapt
                .adapt_async
                .map_or(adapt.adapt, |overlaps| if overlaps { Adapt::Overlap } else { Adapt::Blocking }),
            adapt_every: adapt.adapt_every,
            adapt_swaps: adapt.adapt_swaps,
            adapt_min_gain: adapt.adapt_min_gain,
            adapt_decay: adapt.adapt_decay,
            adapt_wait: adapt.adapt_wait,
            adapt_signal: adapt.adapt_signal,
            expert_profile: adapt.expert_profile.clone().filter(|_| keeps_profile),
            pcie_frac: adapt.pcie_frac,
            resident_ram: adapt.resident_ram,
            spec: windows.spec,
            spec_min_p: windows.spec_min_p,
            mtp: windows.mtp.clone(),
            pipeline_windows: windows.pipeline_windows,
            pipeline_theta: windows.pipeline_theta,
            hang_timeout_ms: devices.hang_timeout_ms,
            idle_unload: (devices.idle_unload > 0)
                .then(|| std::time::Duration::from_secs(devices.idle_unload)),
            test: TestSettings {
                simd: test.simd,
                pool_spare: test.pool_spare,
                stream_above: test.stream_above,
                lose_signal: test.lose_signal,
                wrong_guess_every: test.wrong_guess_every,
                ram_limit: test.ram_limit,
                fault_on_token: test.fault_on_token,
                no_forecast: test.no_forecast,
                dump_embeddings: test.dump_embeddings.clone(),
            },
        };
        settings.check()?;
        Ok(settings)
    }
}

/// Values between commas. As one value, a later list replaces an earlier one instead of adding to it.
#[derive(Clone, Debug)]
pub struct List<T>(pub Vec<T>);

pub fn list<T: std::str::FromStr>(text: &str) -> Result<List<T>, T::Err> {
    text.split(',').map(|item| item.trim().parse()).collect::<Result<_, _>>().map(List)
}

trait Switch {
    /// Makes a boolean flag that is on when named. `--flag=false` turns off what the configuration file turned on.
    fn switch(self) -> Self;
}

impl Switch for Arg {
    fn switch(self) -> Self {
        self.action(ArgAction::Set)
            .value_parser(BoolishValueParser::new())
            .value_name("BOOL")
            .required(false)
            .num_args(0..=1)
            .require_equals(true)
            .default_value("false")
            .default_missing_value("true")
            .hide_default_value(true)
            .hide_possible_values(true)
    }
}
