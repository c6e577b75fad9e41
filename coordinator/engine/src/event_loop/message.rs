//! What the event loop is told, by the engine's handle and by its own background tasks.

use std::time::Duration;

use anyhow::Result;
use terrace_ids::WorkerId;
use terrace_interface::{Error, ExpertMap, Outputs, Request, Status};
use terrace_scheduler::{RequestId, Sampled, WindowRecord};
use terrace_supervisor::WorkerEvent;
use tokio::sync::{mpsc, oneshot};

pub type Inbox = mpsc::UnboundedSender<Message>;

#[allow(clippy::large_enum_variant, reason = "the large one is the common one")]
pub enum Message {
    Submit(Box<Request>, std::sync::mpsc::Sender<Result<Outputs, Error>>),
    Cancel(RequestId),
    Sampled(Sampled),
    /// A picture's pixels.
    Decoded(Result<Vec<u8>, Error>),
    Status(oneshot::Sender<Status>),
    ExpertMap(oneshot::Sender<ExpertMap>),
    Restart(String, oneshot::Sender<Result<(), Error>>),
    Subscribe(mpsc::UnboundedSender<WindowRecord>),
    /// Refuse new requests, and give the running ones this long to finish.
    Stop(Duration),
    /// `epoch` says which of the worker's processes the event is from.
    Worker {
        id: WorkerId,
        epoch: u32,
        event: WorkerEvent,
    },
    /// The expert store's RAM has been allocated.
    StoreAllocated(Result<()>),
}
