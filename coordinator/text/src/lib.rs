//! Text to tokens and back: the tokenizer, chat templates, and the parsing of an answer as it streams.

mod chat;
mod error;
mod stream;
mod template;
mod tokenizer;
mod tools;
mod vocabulary;

use std::sync::Arc;

pub use chat::{Chat, ChatFormat, Message, Prompt, Role, Thinking};
pub use error::Error;
pub use stream::{Decoder, Delta, Ending, Structure};
use terrace_model::gguf::Gguf;
pub use tokenizer::{Specials, Tokenizer};
pub use tools::{CallForm, Tool, ToolCall, Tools};
pub use vocabulary::{TokenKind, Vocabulary};

/// All that a model file says about text.
pub struct Text {
    tokenizer: Arc<Tokenizer>,
    /// A template that does not compile costs chat alone, so its error waits for a chat request.
    chat: Result<ChatFormat, Error>,
}

impl Text {
    pub fn from_gguf(gguf: &Gguf) -> Result<Self, Error> {
        Self::new(&Vocabulary::from_gguf(gguf)?)
    }

    pub fn new(vocabulary: &Vocabulary) -> Result<Self, Error> {
        let tokenizer = Arc::new(Tokenizer::new(vocabulary)?);
        let chat = ChatFormat::new(vocabulary, tokenizer.clone());
        Ok(Self { tokenizer, chat })
    }

    pub fn tokenizer(&self) -> &Arc<Tokenizer> {
        &self.tokenizer
    }

    pub fn chat(&self) -> Result<&ChatFormat, Error> {
        self.chat.as_ref().map_err(Error::clone)
    }
}
