//! Adds up the stages' reports into the status counters.

use terrace_interface::{ExpertCounts, Timing, WindowCounts};
use terrace_protocol::Report;

use crate::pipeline::InFlightWindow;

#[derive(Default)]
pub(crate) struct Meter {
    pub experts: ExpertCounts,
    pub windows: WindowCounts,
    pub timing: Timing,
    /// When the last window ended, if it was a decode window and a request has run ever since.
    decode_ended_ns: Option<u64>,
    /// The last window was a decode window, and the cpu-worker slept through it.
    pub cpu_rests: bool,
}

impl Meter {
    /// A stage has finished a window that is still wanted.
    pub fn add_report(&mut self, window: &mut InFlightWindow, report: &Report) {
        let stage_ns = report.finished_ns.saturating_sub(report.started_ns);
        window.busy_ns += stage_ns;
        window.woke_cpu |= report.cpu_was_awake;
        if window.stage == 0 {
            window.started_ns = report.started_ns;
        }
        let experts = &mut self.experts;
        experts.hits += u64::from(report.hits);
        experts.peer_hits += u64::from(report.peer_hits);
        experts.misses += u64::from(report.misses);
        experts.cpu += u64::from(report.cpu_experts);
        experts.pulled += u64::from(report.pulled_experts);
        experts.file_reads += u64::from(report.file_reads);
        if window.prefill_tokens() > 0 {
            return;
        }
        let timing = &mut self.timing;
        timing.stage_ns += report.device_ns();
        timing.gap_ns += stage_ns - report.device_ns();
        timing.cpu_busy_ns += report.cpu_busy_ns;
        timing.cpu_wait_ns += report.cpu_wait_ns;
        timing.cpu_experts += u64::from(report.cpu_experts);
        timing.peer_launch_ns += report.peer_launch_ns;
        timing.peer_wait_ns += report.peer_wait_ns;
        timing.copy_wait_ns += report.copy_wait_ns;
    }

    /// The last stage finished a window at `ended_ns`. Returns the idle time before it, if both it and the window
    /// before were decode windows.
    pub fn add_verdict(&mut self, window: &InFlightWindow, ended_ns: u64) -> Option<u64> {
        self.windows.total += 1;
        let is_decode = window.prefill_tokens() == 0;
        self.timing.windows += u64::from(is_decode);
        self.cpu_rests = is_decode && !window.woke_cpu;
        let before_ns = std::mem::replace(&mut self.decode_ended_ns, is_decode.then_some(ended_ns));
        let gap_ns = window.started_ns.saturating_sub(before_ns.filter(|_| is_decode)?);
        self.timing.gap_ns += gap_ns;
        Some(gap_ns)
    }

    /// Keeps the time until the next window out of the measured gaps: nothing runs, or a worker is away.
    pub fn interrupt(&mut self) {
        self.decode_ended_ns = None;
    }
}
