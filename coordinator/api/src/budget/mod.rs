//! What clients may use of the server: connections, memory and threads. docs/operations.md states the figures.
//!
//! The transport opens an [`Account`] for each request, and runs the handler inside it. [`receive`],
//! [`off_the_runtime`] and [`Unread`] charge that account. Calls from the command line have none, and are free.

mod account;
mod body;
mod connections;
mod cost;
mod lanes;
mod memory;
mod unread;

pub use account::{Account, Budget, hold, hold_schema, leave_lane, off_the_runtime};
pub use body::receive;
pub use connections::Connection;
pub use unread::{Unread, hold_echo};
