//! Where staged experts come from: the store, or the model file.

use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::Result;
use terrace_device::{Buffer, ExpertSource, Fetch, Transfer};
use terrace_model::Model;
use terrace_program::Bank;

use crate::store::Store;

pub struct StoreOrFile<'a> {
    pub model: &'a Model,
    pub store: &'a Store,
    /// The stage's `Vitals::progress`, which a slow read moves.
    pub progress: &'a AtomicU64,
    pub is_aborted: &'a dyn Fn() -> bool,
}

impl ExpertSource for StoreOrFile<'_> {
    fn add_from_store(&self, fetch: &mut Fetch, offset: u64, target: Buffer) -> Result<()> {
        fetch.transfers.extend(self.store.transfers(offset, target)?);
        Ok(())
    }

    fn add_from_file(&self, fetch: &mut Fetch, bank: &Bank, expert: usize, target: Buffer) -> Result<()> {
        if (self.is_aborted)() {
            return Ok(());
        }
        let mut blob = vec![0; bank.layout.bytes];
        self.model.read_expert(bank.index, expert, &mut blob)?;
        self.progress.fetch_add(1, Ordering::Relaxed);
        // SAFETY: the fetch keeps the blob for as long as its transfers are used.
        fetch
            .transfers
            .push(Transfer::new(target, unsafe { Buffer::from_raw(blob.as_ptr() as u64, blob.len()) }));
        fetch.blobs.push(blob);
        Ok(())
    }
}
