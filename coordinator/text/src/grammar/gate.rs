//! Decides from which token on the grammar binds: never during the reasoning, and for a call that the
//! model may or may not make, only once it has opened one.

use std::sync::Arc;

use llguidance::Matcher;
use terrace_engine::{Constraint, Error};

use crate::chat::{THINK_CLOSE, THINK_OPEN};
use crate::{Structure, Thinking, Tokenizer};

pub struct Gate {
    matcher: Matcher,
    tokenizer: Arc<Tokenizer>,
    thinking: Thinking,
    think_open: Option<u32>,
    /// Text is free until this marker.
    trigger: Option<&'static str>,
    /// The tokens with which reasoning could take the place of the answer that is asked for.
    banned_in_reasoning: Vec<u32>,
    /// The last bytes of free text, since a marker may be spelled in several tokens.
    tail: Vec<u8>,
}

impl Gate {
    pub fn new(matcher: Matcher, structure: &Structure, tokenizer: Arc<Tokenizer>) -> Self {
        let opening = structure.tools.as_ref().map(|tools| tools.form.opening());
        let trigger = opening.filter(|_| structure.allows_free_text());
        let exits = tokenizer
            .end_tokens()
            .iter()
            .copied()
            .chain(opening.and_then(|text| tokenizer.whole_token(text)));
        Self {
            matcher,
            thinking: structure.thinking,
            think_open: tokenizer.whole_token(THINK_OPEN),
            trigger,
            banned_in_reasoning: exits.filter(|_| trigger.is_none()).collect(),
            tail: Vec::new(),
            tokenizer,
        }
    }

    fn completes(&mut self, token: u32, marker: &str) -> bool {
        self.tail.extend(self.tokenizer.bytes(token));
        let found = self.tail.windows(marker.len()).any(|window| window == marker.as_bytes());
        self.tail.drain(..self.tail.len().saturating_sub(marker.len() - 1));
        found
    }
}

impl Constraint for Gate {
    fn mask(&mut self, logits: &mut [f32]) -> Result<(), Error> {
        if self.thinking == Thinking::Open {
            self.banned_in_reasoning.iter().for_each(|&id| logits[id as usize] = f32::NEG_INFINITY);
        } else if self.trigger.is_none() {
            let mut allowed = self.matcher.compute_mask_or_eos().map_err(stuck)?;
            if let (Thinking::Optional, Some(id)) = (self.thinking, self.think_open) {
                allowed.allow_token(id);
            }
            let vocab = self.tokenizer.vocab() as u32;
            for (id, logit) in (0..).zip(logits) {
                if id >= vocab || !allowed.is_allowed(id) {
                    *logit = f32::NEG_INFINITY;
                }
            }
        }
        Ok(())
    }

    fn accept(&mut self, token: u32) -> Result<(), Error> {
        if self.thinking == Thinking::Optional {
            self.thinking = if Some(token) == self.think_open { Thinking::Open } else { Thinking::Off };
        }
        if self.thinking == Thinking::Open {
            if self.completes(token, THINK_CLOSE) {
                self.thinking = Thinking::Off;
            }
        } else if let Some(marker) = self.trigger {
            self.trigger = (!self.completes(token, marker)).then_some(marker);
        } else if !self.tokenizer.end_tokens().contains(&token) {
            self.matcher.consume_token(token).map_err(stuck)?;
        }
        Ok(())
    }
}

fn stuck(cause: impl ToString) -> Error {
    Error::Invalid(format!("the schema cannot be followed any further: {}", super::summary(cause)))
}
