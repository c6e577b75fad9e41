//! What `terrace status --json` and `/status` show. Counts run from the service's start.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Health {
    #[default]
    Loading,
    Ready,
    /// A worker is being replaced. Requests wait, and none is lost.
    Recovering,
    /// Serving without the peer, which kept failing.
    Degraded,
    /// Finishing the running requests, and taking no new ones.
    Draining,
    /// Recovery was given up.
    Failed,
}

impl Health {
    pub fn is_serving(self) -> bool {
        matches!(self, Self::Ready | Self::Recovering | Self::Degraded)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Status {
    pub state: Health,
    pub workers: Vec<WorkerStatus>,
    pub experts: ExpertCounts,
    pub windows: WindowCounts,
    pub requests: RequestCounts,
    pub timing: Timing,
    #[serde(default)]
    pub kv: KvUse,
    /// The running requests that are still computing their prompts, oldest first.
    #[serde(default)]
    pub prefills: Vec<PrefillProgress>,
}

/// The KV cache on the stages, counted in whole pages.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct KvUse {
    pub capacity_tokens: u64,
    /// Held by running requests.
    pub used_tokens: u64,
    /// Left by earlier requests for the prefix cache, until the room is needed.
    pub cached_tokens: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PrefillProgress {
    /// Computed, or found in the prefix cache.
    pub done_tokens: u64,
    /// The prompt, and in a replay the answer so far as well.
    pub total_tokens: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct WorkerStatus {
    pub name: String,
    /// Zero while there is no process.
    pub pid: u32,
    /// "starting", "ready", "restarting", "unloading", "unloaded" or "failed".
    pub state: String,
    pub restarts: u32,
    pub device: String,
    /// Slots on a card; places in the store for the cpu-worker.
    pub slots: u64,
    pub resident: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ExpertCounts {
    /// These three count (token, expert) pairs.
    pub hits: u64,
    pub peer_hits: u64,
    pub misses: u64,
    pub swaps: u64,
    /// Distinct missed experts, a layer at a time: computed on the CPU, pulled over the link.
    pub cpu: u64,
    pub pulled: u64,
    /// Experts read from the model file after start-up.
    pub file_reads: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct WindowCounts {
    pub total: u64,
    pub drafted: u64,
    pub accepted: u64,
    pub pipelined: u64,
    pub rolled_back: u64,
    pub aborted: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RequestCounts {
    pub running: u64,
    pub queued: u64,
    pub finished: u64,
    pub failed: u64,
    pub cancelled: u64,
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
    pub generated_tokens: u64,
    /// The pictures that the vision tower has encoded, and its time for them.
    #[serde(default)]
    pub encoded_images: u64,
    #[serde(default)]
    pub encoding_ns: u64,
}

/// Totals over the decode windows, in nanoseconds.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Timing {
    pub windows: u64,
    pub stage_ns: u64,
    /// From the end of one decode window to the start of the next, while a request was running. A card's own
    /// clock says when that is, so launching counts.
    pub gap_ns: u64,
    pub cpu_busy_ns: u64,
    pub cpu_wait_ns: u64,
    /// The experts that `cpu_busy_ns` was spent on.
    pub cpu_experts: u64,
    pub peer_launch_ns: u64,
    pub peer_wait_ns: u64,
    pub copy_wait_ns: u64,
}

/// Where each expert lives. It is empty until the memory has been planned.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ExpertMap {
    /// A letter for each of a layer's experts: `s` in the stage's slots, `p` in the peer's, `r` in RAM, `f` in the file.
    pub layers: Vec<String>,
}
