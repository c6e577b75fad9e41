//! The public API. [`Service`] speaks the messages of `terrace.v1`; gRPC carries them as they are,
//! HTTP translates JSON to and from them, and the command line calls it in process.

mod access;
mod budget;
mod client;
mod data_url;
mod error;
mod front;
mod grpc;
mod http;
mod ids;
mod limits;
mod request_log;
mod server;
mod service;
mod status;
mod transport;
pub mod v1;

pub use access::Access;
pub use client::{Client, ClientError, RemoteGeneration};
pub use error::Error;
pub use limits::Bounds;
pub use server::{BindError, Server, ServerOptions};
pub use service::{Generation, Service, ServiceOptions};
pub use terrace_picture::Sizing as PictureSizing;
