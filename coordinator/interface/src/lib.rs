//! What the front of the coordinator (API, text) and its back (scheduler, supervisor) say to each other.

mod error;
mod picture;
mod request;
mod status;

use std::future::Future;
use std::pin::Pin;

pub use error::Error;
pub use picture::{Picture, PictureHash, PixelSource};
pub use request::{Constraint, Finish, Logprobs, Output, Request, Sampling};
pub use status::*;
pub use terrace_sampler::TokenSet;
use tokio::sync::{mpsc, watch};

/// A request's outputs, ending with `Finished` or `Failed`. Dropping it cancels the request. It is
/// unbounded so that a slow reader holds nobody up; the context bounds what it can hold.
pub type Outputs = mpsc::UnboundedReceiver<Output>;

pub trait Engine: Send + Sync + 'static {
    /// Queues a request, or refuses it at once.
    fn submit(&self, request: Request) -> Result<Outputs, Error>;

    /// While the service is loading, an automatic context is not settled, and this gives its upper bound.
    fn limits(&self) -> Limits;

    fn status(&self) -> Pin<Box<dyn Future<Output = Status> + Send + '_>>;

    fn expert_map(&self) -> Pin<Box<dyn Future<Output = ExpertMap> + Send + '_>>;

    fn health(&self) -> watch::Receiver<Health>;

    /// Restarts a worker at a window's edge, and returns when it is ready again.
    fn restart_worker(&self, name: &str) -> Pin<Box<dyn Future<Output = Result<(), Error>> + Send + '_>>;
}

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub vocab: usize,
    /// The most tokens in a prompt and its answer together.
    pub context_tokens: usize,
}
