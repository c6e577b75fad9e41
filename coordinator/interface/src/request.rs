//! A request in tokens, and what comes back.

use crate::{Error, Limits, Picture, TokenSet};

#[derive(Default)]
pub struct Request {
    pub prompt: Vec<u32>,
    /// In order. Text follows each.
    pub pictures: Vec<Picture>,
    /// The offsets in `prompt`, ascending, at which a user's turn starts or ends. Later prompts tend to diverge from
    /// this one there, so a recurrent model saves its state. They change no answer.
    pub turn_boundaries: Vec<usize>,
    /// The answer also ends where the context does. Zero only scores the prompt.
    pub max_tokens: usize,
    pub sampling: Sampling,
    /// Tokens that end the answer. The one that does is still sent.
    pub stop_tokens: Vec<u32>,
    /// Report each token's logprob, and this many of the best alternatives.
    pub logprobs: Option<usize>,
    /// With `logprobs`, also report them for the prompt's tokens after the first.
    pub prompt_logprobs: bool,
    pub constraint: Option<Box<dyn Constraint>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Sampling {
    /// Zero is greedy.
    pub temperature: f32,
    /// Zero is off.
    pub top_k: usize,
    pub top_p: f32,
    pub min_p: f32,
    /// Over the prompt and the answer; 1 is off.
    pub repetition_penalty: f32,
    /// These two count the answer alone.
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    pub logit_bias: Vec<(u32, f32)>,
    pub seed: u64,
}

impl Default for Sampling {
    /// Greedy.
    fn default() -> Self {
        Self {
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            repetition_penalty: 1.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            logit_bias: Vec::new(),
            seed: 0,
        }
    }
}

/// A grammar. It sees each token of the answer once, in order, whatever happens to the workers.
pub trait Constraint: Send {
    /// Takes the tokens that cannot come next out of `allowed`. It may be asked for one token several times, or never.
    fn mask(&mut self, allowed: &mut TokenSet) -> Result<(), Error>;
    fn accept(&mut self, token: u32) -> Result<(), Error>;

    /// A copy that is given drafts, for the masks that follow them. Without one, those masks come after the window.
    fn fork(&self) -> Option<Box<dyn Constraint>> {
        None
    }

    /// How many of the next tokens `mask` would leave alone, whatever they are. A stage samples those without
    /// a mask. `accept` still sees them, on the engine's own thread, and must be quick then.
    fn free_tokens(&self) -> usize {
        0
    }
}

/// From the model's own distribution, before temperature, penalties and constraints.
#[derive(Clone, Debug, PartialEq)]
pub struct Logprobs {
    pub chosen: f32,
    /// Best first; ties go to the lower id.
    pub top: Vec<(u32, f32)>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Output {
    /// The prefix cache held this many of the prompt's tokens. It comes first, and only if there were any.
    Cached {
        tokens: usize,
    },
    /// For the prompt's next token, from its second on. All come before the first `Token`.
    PromptLogprobs(Logprobs),
    Token {
        id: u32,
        logprobs: Option<Logprobs>,
    },
    Finished {
        reason: Finish,
    },
    Failed(Error),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    /// The last token was a stop token.
    Stop,
    Length,
}

impl Request {
    pub const MAX_LOGPROBS: usize = 20;

    pub fn check(&self, Limits { vocab, context_tokens }: Limits) -> Result<(), Error> {
        let tokens = self.prompt.len();
        if tokens == 0 {
            return Err(Error::Invalid("the prompt is empty".into()));
        }
        if tokens + usize::from(self.max_tokens > 0) > context_tokens {
            return Err(Error::PromptTooLong { tokens, context_tokens });
        }
        let starts = self.pictures.iter().skip(1).map(|next| next.start).chain([tokens]);
        if self.pictures.iter().zip(starts).any(|(picture, next)| picture.positions().end >= next) {
            return Err(Error::Invalid("a picture in the prompt has no text after it".into()));
        }
        let s = &self.sampling;
        let mut ids =
            self.prompt.iter().chain(&self.stop_tokens).chain(s.logit_bias.iter().map(|(id, _)| id));
        if let Some(&id) = ids.find(|&&id| id as usize >= vocab) {
            return Err(Error::TokenOutOfRange { id, vocab });
        }
        let ranges = [
            ("temperature", s.temperature, 0.0..=100.0),
            ("top_p", s.top_p, 0.0..=1.0),
            ("min_p", s.min_p, 0.0..=1.0),
            ("repetition_penalty", s.repetition_penalty, 0.01..=100.0),
            ("presence_penalty", s.presence_penalty, -2.0..=2.0),
            ("frequency_penalty", s.frequency_penalty, -2.0..=2.0),
            ("logprobs", self.logprobs.unwrap_or(0) as f32, 0.0..=Self::MAX_LOGPROBS as f32),
        ];
        let biases = s.logit_bias.iter().map(|&(_, bias)| ("logit_bias", bias, -100.0..=100.0));
        match ranges.into_iter().chain(biases).find(|(_, value, range)| !range.contains(value)) {
            Some((name, value, range)) => Err(Error::Invalid(format!(
                "{name} is {value}, but must be from {} to {}",
                range.start(),
                range.end()
            ))),
            None => Ok(()),
        }
    }
}
