//! What all requests to the one model share.

use std::sync::Arc;

use terrace_interface::Engine;
use terrace_text::Text;

use super::latency::Latencies;
use super::pictures::Vision;
use super::store::Store;
use crate::v1;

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
