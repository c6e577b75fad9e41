//! Text to tokens and back: the tokenizer, chat templates, grammars, and the parsing of an answer as it streams.
//! docs/chat.md says what users see of it.

mod answer;
mod call_stream;
mod constraint;
mod conversation;
mod error;
mod families;
mod grammar;
mod literal;
mod prompt;
mod protocol;
mod sampling;
mod schema;
mod structure;
mod tagged;
mod template;
mod tokenizer;

use std::sync::{Arc, OnceLock};

pub use answer::{Decoder, Ending};
use constraint::{Compiler, Gate};
pub use conversation::{Chat, Effort, Message, Part, Role, Tool, ToolCall, ToolChoice};
pub use error::Error;
pub use prompt::{ChatFormat, Encoded, Prompt};
use prompt::{Dialect, picture};
pub use protocol::Event;
pub use sampling::SamplingDefaults;
pub use structure::Structure;
pub use tagged::THINK;
use terrace_interface::Constraint;
use terrace_model::gguf::Gguf;
pub use tokenizer::{Specials, TokenKind, Tokenizer, TokenizerKind, Vocabulary};
pub use tokio_util::sync::CancellationToken;

/// All that a model file says about text.
pub struct Text {
    tokenizer: Arc<Tokenizer>,
    /// A template that does not compile costs chat alone: raw completions still work.
    chat: Result<ChatFormat, Error>,
    sampling: SamplingDefaults,
    /// Built for the first request that needs it, to keep start-up short.
    compiler: OnceLock<Result<Compiler, Error>>,
}

impl Text {
    /// `template` takes the place of the file's own chat template.
    pub fn from_gguf(gguf: &Gguf, template: Option<&str>) -> Result<Self, Error> {
        let mut vocabulary = Vocabulary::from_gguf(gguf)?;
        vocabulary.chat_template = template.or(vocabulary.chat_template);
        Ok(Self { sampling: SamplingDefaults::from_gguf(gguf), ..Self::new(&vocabulary)? })
    }

    pub fn new(vocabulary: &Vocabulary) -> Result<Self, Error> {
        let mut tokenizer = Tokenizer::new(vocabulary)?;
        let dialect = Dialect::new(vocabulary, &tokenizer);
        if let Ok(dialect) = &dialect {
            tokenizer.set_markers(dialect.protocol.marker_tokens());
            tokenizer.set_text_tokens(dialect.protocol.text_tokens());
            tokenizer.add_end_tokens(dialect.protocol.end_tokens());
        }
        let tokenizer = Arc::new(tokenizer);
        let chat = dialect.map(|dialect| ChatFormat::new(dialect, tokenizer.clone()));
        Ok(Self { tokenizer, chat, sampling: SamplingDefaults::default(), compiler: OnceLock::new() })
    }

    pub fn tokenizer(&self) -> &Arc<Tokenizer> {
        &self.tokenizer
    }

    pub fn sampling(&self) -> &SamplingDefaults {
        &self.sampling
    }

    /// The token that stands for a picture in a prompt.
    pub fn picture_token(&self) -> Result<u32, Error> {
        let lack =
            || Error::Vocabulary(format!("pictures need the special tokens {}", picture::MARKERS.join(" ")));
        picture::marker_tokens(&self.tokenizer).map(|[_, pad, _]| pad).ok_or_else(lack)
    }

    pub fn chat(&self) -> Result<&ChatFormat, Error> {
        self.chat.as_ref().map_err(Error::clone)
    }

    /// What holds one answer to `structure`, if that has anything to enforce.
    pub fn constraint(
        &self,
        structure: &Structure,
        cancel: &CancellationToken,
    ) -> Result<Option<Box<dyn Constraint>>, Error> {
        let matcher = if structure.needs_grammar() {
            let compiler = self.compiler.get_or_init(|| Compiler::new(self.tokenizer.clone()));
            Some(compiler.as_ref().map_err(Error::clone)?.compile(structure, cancel)?)
        } else if structure.thinking_budget.is_some() {
            None
        } else {
            return Ok(None);
        };
        Ok(Some(Box::new(Gate::new(matcher, structure, self.tokenizer.clone(), cancel)?)))
    }
}
