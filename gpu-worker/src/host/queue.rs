//! The host device's copy engine: a thread that works through its commands in order.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};

use super::{slice_at, slice_at_mut};
use crate::device::{Queue, Transfer};

enum Command {
    Copy(Transfer),
    Signal(&'static AtomicU32, u32),
    Reply(Sender<()>),
}

pub(super) struct CopyThread(Sender<Command>);

impl CopyThread {
    pub fn start() -> Result<Self> {
        let (commands, incoming) = mpsc::channel();
        let thread = std::thread::Builder::new().name("copies".into());
        thread.spawn(move || incoming.into_iter().for_each(obey)).context("cannot start the copy thread")?;
        Ok(Self(commands))
    }

    fn send(&self, command: Command) -> Result<()> {
        self.0.send(command).map_err(|_| ended())
    }
}

fn ended() -> anyhow::Error {
    anyhow!("the copy thread has ended")
}

fn obey(command: Command) {
    match command {
        // SAFETY: by the promise made to `Queue::copy`.
        Command::Copy(transfer) => unsafe { copy(transfer) },
        // Pairs with the router's Acquire, which then sees the copies before it.
        Command::Signal(word, value) => word.store(value, Ordering::Release),
        // The caller may have run out of patience.
        Command::Reply(reply) => _ = reply.send(()),
    }
}

/// # Safety
/// Both ranges are valid and apart, nobody writes the source, and nobody else uses the target.
pub(super) unsafe fn copy(Transfer { to, from, bytes }: Transfer) {
    // SAFETY: by the caller's promise.
    unsafe { slice_at_mut::<u8>(to, bytes).copy_from_slice(slice_at(from, bytes)) };
}

impl Queue for CopyThread {
    unsafe fn copy(&mut self, transfer: Transfer) -> Result<()> {
        self.send(Command::Copy(transfer))
    }

    fn signal_in_stream(&mut self, word: &'static AtomicU32, value: u32) -> Result<()> {
        self.send(Command::Signal(word, value))
    }

    fn signal_from_host(&mut self, word: &'static AtomicU32, value: u32) -> Result<()> {
        self.signal_in_stream(word, value)
    }

    fn finish(&mut self, patience: Duration) -> Result<bool> {
        let (reply, answer) = mpsc::channel();
        self.send(Command::Reply(reply))?;
        match answer.recv_timeout(patience) {
            Ok(()) => Ok(true),
            Err(RecvTimeoutError::Timeout) => Ok(false),
            Err(RecvTimeoutError::Disconnected) => Err(ended()),
        }
    }
}
