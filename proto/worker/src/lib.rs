//! The gRPC protocol between the coordinator and its workers: the messages of `worker.proto`, and a worker's server.

mod busy_poll;
mod drafts;
mod sampling;
mod server;
mod sliding;

pub use busy_poll::BusyPoll;
pub use drafts::with_rows;
pub use messages::*;
pub use sampling::sample_window;
pub use server::{Events, Service, serve};
pub use sliding::sliding_pages;

#[allow(clippy::large_enum_variant)]
mod messages {
    tonic::include_proto!("terrace.worker.v1");
}

impl Report {
    /// How long the device worked on the window. A card stands idle while its worker launches and reports.
    pub fn device_ns(&self) -> u64 {
        let whole_ns = self.finished_ns.saturating_sub(self.started_ns);
        if self.card_ns > 0 { self.card_ns.min(whole_ns) } else { whole_ns }
    }
}
