//! What can be wrong with a model's vocabulary or template, or with a request's text.

use tokio_util::sync::CancellationToken;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Metadata(String),
    #[error(
        "the tokenizer is of kind {0:?}, but only \"gpt2\" (byte-level BPE) and \"gemma4\" are supported"
    )]
    UnknownTokenizer(String),
    #[error("the pre-tokenizer {name:?} is not supported: the known ones are {known}")]
    UnknownPreTokenizer { name: String, known: String },
    #[error("the vocabulary is damaged: {0}")]
    Vocabulary(String),
    #[error("cannot tokenize the text: {0}")]
    Encode(String),
    #[error(
        "prompt is too long: it has {bytes} bytes and at least {tokens} tokens, but the context holds {limit_tokens}"
    )]
    TooLong { bytes: usize, tokens: usize, limit_tokens: usize },
    /// The template has passed one of its bounds. Agents shorten their conversation when they find one of these
    /// phrases: Anthropic's, OpenAI's and llama.cpp's.
    #[error(
        "prompt is too long: {0}. That is past the maximum context length of the chat template, so the request \
         exceeds the available context size"
    )]
    TooLongToRender(String),
    #[error("the model file has no chat template: send a plain prompt, or name one with --chat-template")]
    NoTemplate,
    #[error("the model's chat template failed: {0}")]
    Template(String),
    #[error("the model's chat template has no form for tool calls that Terrace knows")]
    NoTools,
    #[error("the schema cannot be compiled: {0}")]
    Schema(String),
    #[error("the schema of the tool {tool:?} cannot be compiled: {cause}")]
    ToolSchema { tool: String, cause: String },
    #[error("{0}")]
    Invalid(String),
    #[error("the client has left")]
    Cancelled,
    /// A shortage or a fault of the server's own.
    #[error("internal error: {0}")]
    Internal(String),
}

impl Error {
    pub(crate) fn if_cancelled(cancel: &CancellationToken) -> Result<(), Self> {
        if cancel.is_cancelled() { Err(Self::Cancelled) } else { Ok(()) }
    }
}

impl From<terrace_model::Error> for Error {
    fn from(error: terrace_model::Error) -> Self {
        Self::Metadata(error.to_string())
    }
}
