//! Progress of a long job: a bar on a terminal, log lines anywhere else.

use std::io::{IsTerminal, stderr};
use std::time::{Duration, Instant};

use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};

const LOG_INTERVAL: Duration = Duration::from_secs(10);
const BAR_TEMPLATE: &str = "{msg} {wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left";
/// Smaller jobs end before anyone could read about them.
const LEAST_SHOWN_BYTES: u64 = 1 << 20;

pub(crate) enum Progress {
    Silent,
    Bar(ProgressBar),
    Log { what: String, total_bytes: u64, logged: Instant },
}

impl Progress {
    pub(crate) fn new(what: String, done_bytes: u64, total_bytes: u64) -> Self {
        if total_bytes < LEAST_SHOWN_BYTES {
            Self::Silent
        } else if stderr().is_terminal() {
            let style = ProgressStyle::with_template(BAR_TEMPLATE).expect("the template is valid");
            let bar =
                ProgressBar::new(total_bytes).with_style(style).with_message(what).with_position(done_bytes);
            bar.reset_eta();
            Self::Bar(bar.with_finish(ProgressFinish::AndClear))
        } else {
            log(&what, done_bytes, total_bytes);
            Self::Log { what, total_bytes, logged: Instant::now() }
        }
    }

    pub(crate) fn set(&mut self, done_bytes: u64) {
        match self {
            Self::Bar(bar) => bar.set_position(done_bytes),
            Self::Log { what, total_bytes, logged } if logged.elapsed() >= LOG_INTERVAL => {
                log(what, done_bytes, *total_bytes);
                *logged = Instant::now();
            }
            Self::Log { .. } | Self::Silent => {}
        }
    }
}

fn log(what: &str, done_bytes: u64, total_bytes: u64) {
    tracing::info!("{what}: {} of {}", HumanBytes(done_bytes), HumanBytes(total_bytes));
}
