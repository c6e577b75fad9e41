//! Copies a stage's share of KV pages and recurrent states to the coordinator's parking memory and back, on a
//! thread of its own.
//!
//! The memory is read and written as a file, so it grows as it fills, and a write that finds no RAM fails
//! instead of raising a signal.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, mpsc};

use anyhow::{Context, Result, ensure};
use terrace_proto::Events;
use terrace_proto::worker::{Berth, Park, Parked, ParkingArea, event};

use crate::device::{Address, Device, Transfer};
use crate::uploader::{Lane, Uploader};

const BATCH_BYTES: usize = 4 << 20;

/// Arrays on the device, each with an element for every page, or for every state slot.
#[derive(Clone)]
pub struct Arrays {
    pub elements: usize,
    /// The start of each, and the bytes of one of its elements.
    pub starts: Vec<(Address, usize)>,
}

impl Arrays {
    /// A place in parking memory holds one element of each array, end to end.
    fn place_bytes(&self) -> u64 {
        self.starts.iter().map(|&(_, bytes)| bytes as u64).sum()
    }
}

/// A stretch of parking memory that fits a lane's buffer, and its pieces on the device.
#[derive(Default)]
struct Batch {
    offset: u64,
    bytes: usize,
    pieces: Vec<(Address, usize)>,
}

impl Batch {
    /// From the device to the buffer.
    fn transfers(&self, buffer: Address) -> impl Iterator<Item = Transfer> {
        self.pieces.iter().scan(buffer, |next, &(from, bytes)| {
            Some(Transfer { to: std::mem::replace(next, *next + bytes as u64), from, bytes })
        })
    }
}

pub struct Parking {
    device: Arc<dyn Device>,
    file: File,
    area: ParkingArea,
    pages: Arrays,
    states: Arrays,
}

impl Parking {
    pub fn new(device: Arc<dyn Device>, area: ParkingArea, [pages, states]: [Arrays; 2]) -> Result<Self> {
        let file = File::options().read(true).write(true).open(format!("/proc/self/fd/{}", area.fd));
        Ok(Self { device, file: file.context("cannot open the parking memory")?, area, pages, states })
    }

    pub fn start(self, events: &Events) -> Result<mpsc::Sender<Park>> {
        let (sender, parks) = mpsc::channel::<Park>();
        events.spawn("parking", move |events| {
            let mut uploader = Uploader::new(&*self.device, BATCH_BYTES)?;
            for park in parks {
                let batches = self.batches(&park)?;
                let mut failed = false;
                if park.restores {
                    uploader.spread(&batches, |lane, batch| self.restore(lane, batch))?;
                } else {
                    failed = !self.save(uploader.first_lane(), &batches)?;
                }
                events.send(event::Kind::Parked(Parked { id: park.id, failed }));
            }
            Ok(())
        })?;
        Ok(sender)
    }

    fn batches(&self, park: &Park) -> Result<Vec<Batch>> {
        let states_bytes = u64::from(self.area.state_places) * self.states.place_bytes();
        let pages = park.pages.iter().map(|berth| (berth, &self.pages, states_bytes..self.area.bytes));
        let state = park.state.iter().map(|berth| (berth, &self.states, 0..states_bytes));
        let mut batches = Vec::new();
        for (&Berth { on_device, in_ram }, arrays, room) in pages.chain(state) {
            let start = room.start + u64::from(in_ram) * arrays.place_bytes();
            ensure!(
                (on_device as usize) < arrays.elements && start + arrays.place_bytes() <= room.end,
                "element {on_device} of {}, or parking place {in_ram}, does not exist",
                arrays.elements
            );
            let mut batch = Batch { offset: self.area.offset + start, ..Batch::default() };
            for &(array, element_bytes) in &arrays.starts {
                for done in (0..element_bytes).step_by(BATCH_BYTES) {
                    let bytes = BATCH_BYTES.min(element_bytes - done);
                    if batch.bytes + bytes > BATCH_BYTES {
                        let next = Batch { offset: batch.offset + batch.bytes as u64, ..Batch::default() };
                        batches.push(std::mem::replace(&mut batch, next));
                    }
                    batch.pieces.push((array + (on_device as usize * element_bytes + done) as u64, bytes));
                    batch.bytes += bytes;
                }
            }
            batches.push(batch);
        }
        Ok(batches)
    }

    /// Nobody waits for it, so it takes one core only. False if there is no RAM.
    fn save(&self, lane: &mut Lane, batches: &[Batch]) -> Result<bool> {
        for batch in batches {
            // SAFETY: the pieces were checked, and nothing writes them until the coordinator has our answer.
            unsafe { lane.copy(batch.transfers(lane.address()))? };
            if let Err(error) = self.file.write_all_at(lane.buffer(batch.bytes), batch.offset) {
                tracing::debug!("cannot write to the parking memory: {error}");
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn restore(&self, lane: &mut Lane, batch: &Batch) -> Result<()> {
        let read = self.file.read_exact_at(lane.buffer(batch.bytes), batch.offset);
        read.context("cannot read the parking memory")?;
        // SAFETY: the pieces were checked, and no window has them until the coordinator has our answer.
        unsafe { lane.copy(batch.transfers(lane.address()).map(Transfer::reversed)) }
    }
}
