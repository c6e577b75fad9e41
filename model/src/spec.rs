//! A model as the rest of Terrace sees it: a few sizes, and its program.

use std::sync::Arc;

use terrace_program::Program;
use terrace_program::tower::Tower;

#[derive(Clone, Debug)]
pub struct Spec {
    pub architecture: String,
    pub name: String,
    pub hidden: usize,
    pub vocab: usize,
    /// The longest context that the model was trained for.
    pub context_tokens: usize,
    /// In each bank, and for each token there.
    pub experts: usize,
    pub experts_used: usize,
    /// How many tokens before its own a token's n-grams reach.
    pub history_tokens: usize,
    pub program: Program,
    /// Set if the model was opened with a projector.
    pub tower: Option<Arc<Tower>>,
}
