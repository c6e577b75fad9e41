//! Standard input and output. They block off the main task, so a stalled pipe never keeps a signal waiting.

use std::fmt;
use std::io::{self, Write};

use anyhow::{Context, Result};
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;

/// Stdout is a pipe that was closed, as by `| head`. That is no failure.
#[derive(Debug)]
pub struct ReaderLeft;

impl fmt::Display for ReaderLeft {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("stdout was closed")
    }
}

impl std::error::Error for ReaderLeft {}

/// Writes to stdout at once.
pub async fn print(text: impl Into<Vec<u8>>) -> Result<()> {
    let (bytes, mut stdout) = (text.into(), io::stdout());
    match spawn_blocking(move || stdout.write_all(&bytes).and_then(|()| stdout.flush())).await? {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(ReaderLeft.into()),
        outcome => outcome.context("cannot write to stdout"),
    }
}

/// Writes to stderr, dimmed, what is for the eye but no part of the result.
pub fn aside(text: &str) {
    let (dim, plain) = if crate::log::stderr_takes_colour() { ("\x1b[2m", "\x1b[0m") } else { ("", "") };
    let _ = io::stderr().write_all(format!("{dim}{text}{plain}").as_bytes());
}

pub async fn read_to_end() -> Result<String> {
    let text = spawn_blocking(|| io::read_to_string(io::stdin())).await?.context("cannot read stdin")?;
    Ok(without_bom(&text).to_owned())
}

pub fn without_bom(text: &str) -> &str {
    text.strip_prefix('\u{feff}').unwrap_or(text)
}

/// Stdin's lines, without their endings.
pub fn lines() -> mpsc::Receiver<io::Result<String>> {
    let (sender, receiver) = mpsc::channel(1);
    spawn_blocking(move || io::stdin().lines().try_for_each(|line| sender.blocking_send(line)));
    receiver
}
