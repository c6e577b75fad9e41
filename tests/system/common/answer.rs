//! Answers, and their comparison to the bit.

use std::fmt::Display;

use serde::Deserialize;
use serde_json::Value;

#[derive(Clone, Debug, PartialEq)]
pub struct Token {
    pub id: u32,
    pub logprob: f32,
    /// The likeliest ids at this position with their logprobs, best first.
    pub top: Vec<(u32, f32)>,
}

/// A whole answer, or a chunk of a streamed one.
#[derive(Clone, Debug, Default)]
pub struct Answer {
    pub text: String,
    /// Empty unless logprobs were asked for. The first token of an echoed prompt has none, and is left out.
    pub tokens: Vec<Token>,
    pub finish_reason: Option<String>,
}

#[derive(Deserialize)]
struct Choice {
    text: String,
    logprobs: Option<Columns>,
    finish_reason: Option<String>,
}

#[derive(Default, Deserialize)]
struct Columns {
    token_ids: Vec<u32>,
    token_logprobs: Vec<Option<f32>>,
    top_token_logprobs: Vec<Option<Vec<(u32, f32)>>>,
}

impl Answer {
    #[track_caller]
    pub fn parse(body: &Value) -> Self {
        let choice =
            Choice::deserialize(&body["choices"][0]).unwrap_or_else(|error| panic!("{error} in {body}"));
        let Columns { token_ids, token_logprobs, top_token_logprobs } = choice.logprobs.unwrap_or_default();
        let rows = token_ids.into_iter().zip(token_logprobs).zip(top_token_logprobs).enumerate();
        let tokens = rows.filter(|(index, ((_, logprob), _))| *index > 0 || logprob.is_some()).map(
            |(_, ((id, logprob), top))| Token {
                id,
                logprob: logprob.expect("a logprob is a number"),
                top: top.unwrap_or_default(),
            },
        );
        Self { text: choice.text, tokens: tokens.collect(), finish_reason: choice.finish_reason }
    }

    pub fn ids(&self) -> Vec<u32> {
        self.tokens.iter().map(|token| token.id).collect()
    }
}

impl FromIterator<Answer> for Answer {
    fn from_iter<I: IntoIterator<Item = Answer>>(chunks: I) -> Self {
        chunks.into_iter().fold(Self::default(), |mut whole, chunk| {
            whole.text += &chunk.text;
            whole.tokens.extend(chunk.tokens);
            Self { finish_reason: chunk.finish_reason.or(whole.finish_reason), ..whole }
        })
    }
}

/// Panics unless both have the same tokens, at least one, with logprobs that are finite and equal to the bit.
#[track_caller]
pub fn assert_same_bits(actual: &[Token], expected: &[Token], label: impl Display) {
    if let Some(difference) = difference(actual, expected) {
        panic!("{label}: {difference}");
    }
}

fn difference(actual: &[Token], expected: &[Token]) -> Option<String> {
    let bits = |token: &Token| {
        let pairs = [(token.id, token.logprob)].into_iter().chain(token.top.iter().copied());
        pairs
            .map(|(id, logprob)| logprob.is_finite().then_some((id, logprob.to_bits())))
            .collect::<Option<Vec<_>>>()
    };
    let differs = |(actual, expected)| bits(actual).is_none() || bits(actual) != bits(expected);
    if let Some(index) = actual.iter().zip(expected).position(differs) {
        return Some(format!("token {index} is\n{:?}, expected\n{:?}", actual[index], expected[index]));
    }
    (actual.is_empty() || actual.len() != expected.len())
        .then(|| format!("{} tokens, expected {}", actual.len(), expected.len()))
}

#[test]
fn the_comparison_sees_a_last_bit_a_nan_and_a_missing_token() {
    let token = |id, logprob, second| [Token { id, logprob, top: vec![(id, logprob), (9, second)] }];
    let right = token(1, -0.5, -2.0);
    assert_eq!(difference(&right, &right), None);
    for wrong in
        [token(2, -0.5, -2.0), token(1, (-0.5f32).next_up(), -2.0), token(1, -0.5, (-2f32).next_up())]
    {
        assert!(difference(&wrong, &right).is_some(), "{wrong:?}");
    }
    let nan = token(1, f32::NAN, -2.0);
    assert!(difference(&nan, &nan).is_some());
    assert!(difference(&right, &[right.clone(), right.clone()].concat()).is_some());
    assert!(difference(&[], &[]).is_some());
}
