//! Gives tokens to a protocol's parser.

use std::sync::Arc;

use super::utf8::Utf8Joiner;
use crate::protocol::{Events, Parser, Protocol, Thinking, Tools};
use crate::tokenizer::Tokenizer;

pub struct TokenReader {
    tokenizer: Arc<Tokenizer>,
    characters: Utf8Joiner,
    /// In a raw completion, the chat protocol's markers are text, so that the client can read them itself.
    shows_markers: bool,
    pub parser: Box<dyn Parser>,
}

impl TokenReader {
    pub fn new(
        tokenizer: Arc<Tokenizer>,
        protocol: &dyn Protocol,
        thinking: Thinking,
        tools: Option<Arc<Tools>>,
    ) -> Self {
        let (shows_markers, parser) = (protocol.marker_tokens().is_empty(), protocol.parser(thinking, tools));
        Self { tokenizer, characters: Utf8Joiner::default(), shows_markers, parser }
    }

    /// As `Parser::fork`.
    pub fn fork(&self) -> Option<Self> {
        let (tokenizer, characters) = (self.tokenizer.clone(), self.characters.clone());
        Some(Self { tokenizer, characters, parser: self.parser.fork()?, ..*self })
    }

    pub fn is_reasoning(&self) -> bool {
        self.parser.thinking() == Thinking::Open
    }

    pub fn push(&mut self, token: u32) -> Events {
        let (bytes, mut events) = (self.tokenizer.bytes(token), Events::default());
        // An end token is no part of the text, even where the vocabulary does not call it special.
        if self.tokenizer.end_tokens().contains(&token) {
            self.parser.push_end(&String::from_utf8_lossy(bytes), &mut events);
        } else if self.tokenizer.is_special_in_answers(token)
            && !(self.shows_markers && self.tokenizer.is_marker(token))
        {
            // Nothing can finish a character across it, and its first bytes must not spoil the text that follows.
            self.characters = Utf8Joiner::default();
            self.parser.push_special(&String::from_utf8_lossy(bytes), &mut events);
        } else {
            self.parser.push_text(&self.characters.push(bytes), &mut events);
        }
        events
    }
}
