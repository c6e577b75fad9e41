//! A stage: takes windows from the coordinator, and runs its share of the program on them.

mod drafting;
mod input;
mod outbox;
mod parking;
mod passes;
mod pictures;
mod staging;
mod state;
mod table;
mod trunk;
mod windows;

pub use self::parking::Parking;
pub use self::pictures::Encoder;
pub use self::state::Stage;
pub use self::trunk::largest_upload_bytes;
