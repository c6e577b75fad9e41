//! What all requests to the one model share.

use std::sync::Arc;

use terrace_interface::Engine;
use terrace_text::Text;

use super::latency::Latencies;
use super::store::Store;
use super::vision::Vision;
use crate::error::Error;
use crate::{limits, v1};

#[derive(Clone)]
pub struct Model {
    pub engine: Arc<dyn Engine>,
    pub text: Arc<Text>,
    /// Set if the engine has a vision tower.
    pub vision: Option<Arc<Vision>>,
    /// As clients see it.
    pub name: String,
    /// For the sampling fields that a chat leaves out.
    pub chat_sampling: v1::Sampling,
    pub parallel: usize,
    pub store: Arc<Store>,
    pub latencies: Latencies,
}

impl Model {
    /// The larger bodies that a service with a vision tower takes are for pictures alone.
    pub fn check_text_bytes(&self, bytes: usize) -> Result<(), Error> {
        self.vision.as_ref().map_or(Ok(()), |_| limits::check("bytes of text", bytes, limits::BODY_BYTES))
    }
}
