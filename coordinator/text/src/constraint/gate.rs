//! Masks the tokens of one answer: by the budget while the model reasons, and by the grammar otherwise.

use std::sync::Arc;

use llguidance::Matcher;
use terrace_interface::{Constraint, Error, TokenSet};
use tokio_util::sync::CancellationToken;

use super::compiler::summary;
use crate::answer::TokenReader;
use crate::protocol::{Markers, Thinking};
use crate::structure::Structure;
use crate::tokenizer::{Specials, Tokenizer};

pub struct Gate {
    /// It sees the marker that opens the reasoning, and then nothing until the reasoning has been closed.
    matcher: Option<Matcher>,
    tokenizer: Arc<Tokenizer>,
    /// Tells where the reasoning is.
    reader: TokenReader,
    /// The tokens with which the reasoning could take the place of the answer that the grammar asks for.
    banned_in_reasoning: Vec<u32>,
    reasoning_tokens: usize,
    /// It holds until the answer proper begins.
    budget_tokens: usize,
    /// The tokens that close the reasoning once the budget is spent.
    forced_close: Vec<u32>,
    /// See `Protocol::evident_end`.
    evident_end: Option<&'static str>,
    /// As many of the answer's last bytes as that has.
    tail: Vec<u8>,
}

impl Gate {
    pub fn new(
        matcher: Option<Matcher>,
        structure: &Structure,
        tokenizer: Arc<Tokenizer>,
        cancel: &CancellationToken,
    ) -> Result<Self, crate::error::Error> {
        let protocol = structure.protocol;
        let call_marker = protocol.call_marker().filter(|_| structure.tools.is_some());
        let Markers { close, forced_close, .. } = protocol.reasoning_markers();
        let markers =
            protocol.marker_tokens().iter().copied().filter(|&marker| marker != close).chain(call_marker);
        let exits = tokenizer
            .end_tokens()
            .iter()
            .copied()
            .chain(markers.filter_map(|text| tokenizer.whole_token(text)));
        Ok(Self {
            reader: TokenReader::new(tokenizer.clone(), protocol, structure.thinking, None),
            banned_in_reasoning: exits.filter(|_| matcher.is_some()).collect(),
            reasoning_tokens: 0,
            budget_tokens: structure.thinking_budget.unwrap_or(usize::MAX),
            forced_close: tokenizer.encode(forced_close, Specials::Tokens, usize::MAX, cancel)?,
            evident_end: protocol.evident_end().filter(|_| structure.tools.is_some()),
            tail: Vec::new(),
            matcher,
            tokenizer,
        })
    }

    fn forced_token(&self) -> Option<u32> {
        // Reasoning that is opened again is closed again.
        let past_budget = self.reasoning_tokens.checked_sub(self.budget_tokens)?;
        Some(self.forced_close[past_budget.checked_rem(self.forced_close.len())?])
    }
}

impl Constraint for Gate {
    fn mask(&mut self, allowed: &mut TokenSet) -> Result<(), Error> {
        if self.reader.is_reasoning() {
            if let Some(id) = self.forced_token() {
                allowed.intersect(&TokenSet::from_iter([id]).words);
            }
            self.banned_in_reasoning.iter().for_each(|&id| allowed.remove(id));
        } else if let Some(matcher) = &mut self.matcher {
            let mut next = matcher.compute_mask_or_eos().map_err(stuck)?;
            if self.evident_end.is_some_and(|end| self.tail == end.as_bytes()) {
                self.tokenizer.end_tokens().iter().for_each(|&id| next.allow_token(id));
            }
            allowed.intersect(next.as_slice());
        }
        Ok(())
    }

    fn fork(&self) -> Option<Box<dyn Constraint>> {
        Some(Box::new(Self {
            reader: self.reader.fork()?,
            matcher: self.matcher.clone(),
            tokenizer: self.tokenizer.clone(),
            banned_in_reasoning: self.banned_in_reasoning.clone(),
            forced_close: self.forced_close.clone(),
            tail: self.tail.clone(),
            ..*self
        }))
    }

    fn accept(&mut self, token: u32) -> Result<(), Error> {
        if self.reader.is_reasoning() {
            self.reasoning_tokens += 1;
        } else if let Some(matcher) =
            self.matcher.as_mut().filter(|_| !self.tokenizer.end_tokens().contains(&token))
        {
            matcher.consume_token(token).map_err(stuck)?;
            self.tail.extend(self.tokenizer.bytes(token));
            self.tail.drain(..self.tail.len().saturating_sub(self.evident_end.map_or(0, str::len)));
        }
        self.reader.push(token);
        if self.reader.parser.thinking() == Thinking::Off {
            self.budget_tokens = usize::MAX;
        }
        Ok(())
    }

    /// A budget alone masks nothing until it is spent, and nothing once the reasoning is over.
    fn free_tokens(&self) -> usize {
        let left_tokens = self.budget_tokens.saturating_sub(self.reasoning_tokens);
        match self.reader.parser.thinking() {
            _ if self.matcher.is_some() => 0,
            Thinking::Open => left_tokens,
            Thinking::Optional => left_tokens.saturating_add(1),
            Thinking::Off => usize::MAX,
        }
    }
}

fn stuck(cause: impl ToString) -> Error {
    Error::Invalid(format!("the schema cannot be followed any further: {}", summary(cause)))
}
