//! A request's sampling parameters, with the tokens that its penalties have counted.

use crate::TokenSet;

#[derive(Clone, Debug, PartialEq)]
pub struct SamplingParams {
    pub temperature: f32,
    /// Zero keeps all tokens.
    pub top_k: u32,
    pub top_p: f32,
    pub min_p: f32,
    pub seed: u64,
    /// In ascending order of token.
    pub biases: Vec<Bias>,
    pub penalties: Option<Penalties>,
}

/// An amount added to one token's logit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Bias {
    pub token: u32,
    pub amount: f32,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Penalties {
    pub repetition: f32,
    pub presence: f32,
    pub frequency: f32,
    /// The prompt's tokens, for the repetition penalty. However long the prompt, they take a bit of the vocabulary each.
    pub prompt: TokenSet,
    /// The answer's tokens, in ascending order of id.
    pub seen: Vec<Seen>,
}

/// A token of the answer, and how often the answer has it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Seen {
    pub token: u32,
    pub uses: u32,
}

impl SamplingParams {
    pub fn is_greedy(&self) -> bool {
        self.temperature == 0.0 || self.top_k == 1
    }

    /// Counts one more use of `token` in the answer, for the penalties.
    pub fn count(&mut self, token: u32) {
        let Some(Penalties { seen, .. }) = &mut self.penalties else { return };
        match seen.binary_search_by_key(&token, |seen| seen.token) {
            Ok(index) => seen[index].uses += 1,
            Err(index) => seen.insert(index, Seen { token, uses: 1 }),
        }
    }
}
