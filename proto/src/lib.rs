//! The contracts between Terrace's processes: control messages, and shared memory with its doorbells.

mod board;
mod doorbell;
mod helper;
mod ids;
mod layout;
mod mailbox;
mod memory;
mod server;
mod spread;
mod wait;

pub use board::{Board, Vitals};
pub use doorbell::{ABORTED, Doorbell, SERVED, Word};
pub use helper::Help;
pub use ids::{Helper, PAGE_TOKENS, PLACE_ALIGN_BYTES, Place, WorkerId};
pub use layout::Geometry;
pub use mailbox::{FORECAST_EXPERTS, Forecast, Job, Mailbox, MailboxAddresses, Order, Timings};
pub use memory::{Memory, MemoryFile};
pub use server::{Events, Service, serve};
pub use spread::{cores, spread};
pub use wait::{Backoff, Vigil, now_ns};

/// `terrace.worker.v1`.
#[allow(clippy::large_enum_variant)]
pub mod worker {
    tonic::include_proto!("terrace.worker.v1");

    impl Draw {
        pub fn is_greedy(&self) -> bool {
            self.temperature == 0.0 || self.top_k == 1
        }
    }

    impl Report {
        /// How long the device worked on the window. A card stands idle while its worker launches and reports.
        pub fn device_ns(&self) -> u64 {
            let whole_ns = self.finished_ns.saturating_sub(self.started_ns);
            if self.card_ns > 0 { self.card_ns.min(whole_ns) } else { whole_ns }
        }
    }
}

/// In `Finished::tokens`: the row's logits are not all finite.
pub const NO_TOKEN: u32 = u32::MAX;

/// A draw starts from the largest of every so many logits.
pub const LOGIT_BLOCK: usize = 128;
