//! Log lines on stderr, in the form that suits what reads them.

mod queue;

use std::backtrace::{Backtrace, BacktraceStatus};
use std::fmt;
use std::io::{self, IsTerminal, Write};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use clap::ValueEnum;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;

use self::queue::LogQueue;

/// How long a process that ends waits for the log's reader.
const EXIT_PATIENCE: Duration = Duration::from_secs(2);

static QUEUE: OnceLock<Arc<LogQueue>> = OnceLock::new();

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum LogLevel {
    Error,
    Warn,
    Info,
    Debug,
    Trace,
}

#[derive(Clone, Copy, PartialEq)]
enum Sink {
    /// systemd's journal stamps the lines itself, and reads their priority from a prefix.
    Journal,
    /// A person reads the lines as they come.
    Terminal,
    File,
}

struct Line {
    sink: Sink,
    worker: Option<String>,
}

/// Workers share the coordinator's stderr, so a worker's lines start with its name.
pub fn init(level: LogLevel, worker: Option<String>) -> io::Result<()> {
    let level = match level {
        LogLevel::Error => LevelFilter::ERROR,
        LogLevel::Warn => LevelFilter::WARN,
        LogLevel::Info => LevelFilter::INFO,
        LogLevel::Debug => LevelFilter::DEBUG,
        LogLevel::Trace => LevelFilter::TRACE,
    };
    let sink = match (stderr_is_journal(), io::stderr().is_terminal()) {
        (true, _) => Sink::Journal,
        (false, true) => Sink::Terminal,
        (false, false) => Sink::File,
    };
    let report_loss =
        |lines| tracing::warn!("{lines} log lines were dropped, because the log was not being read");
    let queue = LogQueue::start(io::stderr(), report_loss)?;
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(QUEUE.get_or_init(|| queue).clone())
        .with_ansi(stderr_takes_colour())
        .log_internal_errors(false)
        .event_format(Line { sink, worker });
    // At debug level the HTTP/2 stack logs every frame.
    let filter = Targets::new().with_target("terrace", level).with_default(level.min(LevelFilter::WARN));
    let subscriber = tracing_subscriber::registry().with(lines).with(filter);
    tracing::subscriber::set_global_default(subscriber).expect("logging is set up once");
    // The default hook writes to stderr itself, where a stalled reader would keep a worker from ending.
    std::panic::set_hook(Box::new(|panic| {
        if terrace_picture::expects_panics() {
            return;
        }
        let (thread, backtrace) = (std::thread::current(), Backtrace::capture());
        tracing::error!("thread {:?} {panic}", thread.name().unwrap_or_default());
        if backtrace.status() == BacktraceStatus::Captured {
            tracing::error!("{backtrace}");
        }
    }));
    Ok(())
}

/// Gives the log's reader a moment to take the last lines.
pub fn finish() {
    QUEUE.get().inspect(|queue| queue.drain(EXIT_PATIENCE));
}

/// Says why a command failed, always in one line.
pub fn fatal(cause: &str) {
    let priority = if stderr_is_journal() { journal_priority(Level::ERROR) } else { "" };
    let line = cause.lines().map(str::trim).filter(|line| !line.is_empty()).collect::<Vec<_>>().join(" ");
    let line = format!("{priority}terrace: {line}\n");
    match QUEUE.get() {
        Some(queue) => queue.push(line.as_bytes()),
        None => drop(io::stderr().write_all(line.as_bytes())),
    }
}

pub fn stderr_takes_colour() -> bool {
    io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
}

/// Children inherit `JOURNAL_STREAM` even when their stderr is redirected, so it is compared with the real one.
fn stderr_is_journal() -> bool {
    let (Ok(stream), Ok(stderr)) = (std::env::var("JOURNAL_STREAM"), nix::sys::stat::fstat(io::stderr()))
    else {
        return false;
    };
    stream == format!("{}:{}", stderr.st_dev, stderr.st_ino)
}

fn journal_priority(level: Level) -> &'static str {
    match level {
        Level::ERROR => "<3>",
        Level::WARN => "<4>",
        Level::INFO => "<6>",
        _ => "<7>",
    }
}

impl Line {
    fn write_prefix(&self, out: &mut Writer<'_>, level: Level) -> fmt::Result {
        let (label, colour) = match level {
            Level::ERROR => ("error:", 31),
            Level::WARN => ("warning:", 33),
            Level::INFO => ("info:", 32),
            _ => ("debug:", 34),
        };
        if self.sink == Sink::File {
            SystemTime.format_time(out)?;
            out.write_char(' ')?;
        }
        match self.sink {
            Sink::Journal => out.write_str(journal_priority(level))?,
            Sink::Terminal if level == Level::INFO => {}
            _ if out.has_ansi_escapes() => write!(out, "\x1b[{colour}m{label}\x1b[0m ")?,
            _ => write!(out, "{label} ")?,
        }
        self.worker.iter().try_for_each(|worker| write!(out, "{worker}: "))
    }
}

impl<S, N> FormatEvent<S, N> for Line
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut out: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let mut message = String::new();
        context.format_fields(Writer::new(&mut message), event)?;
        // The journal makes an entry of each line, so each needs the prefix.
        message.lines().try_for_each(|line| {
            self.write_prefix(&mut out, *event.metadata().level())?;
            writeln!(out, "{line}")
        })
    }
}
