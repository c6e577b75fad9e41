//! Checks a window, and looks up on the host what its passes need.

use std::collections::HashSet;

use anyhow::{Context, Result, ensure};
use terrace_model::Model;
use terrace_proto::worker::{Span, Window};
use terrace_proto::{Geometry, NO_TOKEN, PAGE_TOKENS};

use super::placer::Capacity;
use crate::device::{OutputRow, Run};

pub struct Limits {
    pub geometry: Geometry,
    pub capacity: Capacity,
    pub context_tokens: usize,
}

pub struct Input<'a> {
    spans: &'a [Span],
    pub runs: Vec<Run<'a>>,
    pub outputs: Vec<OutputRow>,
    pub tokens: Vec<u32>,
}

impl<'a> Input<'a> {
    /// Checks everything that a kernel would index by. `None` if a span follows a row that gave no token.
    pub fn new(window: &'a Window, limits: &Limits, last_tokens: &[u32]) -> Result<Option<Self>> {
        let mut input =
            Self { spans: &window.spans, runs: Vec::new(), outputs: Vec::new(), tokens: Vec::new() };
        for span in &window.spans {
            input.runs.push(run(span, limits)?);
            input.tokens.push(match span.follows_row.map(|row| last_tokens.get(row as usize)) {
                None => span.tokens[0],
                Some(None | Some(&NO_TOKEN)) => return Ok(None),
                Some(Some(&token)) => token,
            });
            input.tokens.extend(&span.tokens[1..]);
            let rows = input.tokens.len() - span.outputs as usize..input.tokens.len();
            input.outputs.extend(rows.map(|token| OutputRow { token, logits: span.logits }));
        }
        let (spans, tokens, outputs) = (input.runs.len(), input.tokens.len(), input.outputs.len());
        ensure!(
            (1..=limits.geometry.window_tokens).contains(&tokens)
                && outputs.max(spans - 1) <= limits.geometry.output_rows,
            "{spans} spans with {tokens} tokens and {outputs} outputs do not fit a window"
        );
        let mut taken: HashSet<_> = input.runs.iter().filter_map(|run| run.state).collect();
        ensure!(
            input.runs.iter().flat_map(|run| run.keep).all(|&slot| taken.insert(slot)),
            "a state slot is written twice, or both read and written"
        );
        Ok(Some(input))
    }

    /// Each span with its tokens, a placeholder filled in.
    fn spans(&self) -> impl Iterator<Item = (&Span, &[u32])> {
        let mut rest = &self.tokens[..];
        self.spans
            .iter()
            .map(move |span| (span, rest.split_off(..span.tokens.len()).expect("`new` took them all")))
    }

    pub fn ngram_rows(&self, model: &Model, rows: &mut Vec<f32>) -> Result<()> {
        let width = model.spec().ngram_width();
        rows.clear();
        for (span, tokens) in self.spans() {
            let start = rows.len();
            rows.resize(start + tokens.len() * width, 0.0);
            model.ngram_rows(&span.history, tokens, &mut rows[start..])?;
        }
        Ok(())
    }

    /// The token after each of the window's: for an output row, the one `chosen`. A wrong one only spoils drafts.
    pub fn following_tokens(&self, chosen: &[u32]) -> Vec<u32> {
        let shifted = self
            .spans()
            .flat_map(|(span, tokens)| tokens[1..].iter().copied().chain([span.next_token.unwrap_or(0)]));
        let mut following: Vec<_> = shifted.collect();
        for (row, &token) in self.outputs.iter().zip(chosen).filter(|&(_, &token)| token != NO_TOKEN) {
            following[row.token] = token;
        }
        following
    }
}

fn run<'a>(span: &'a Span, Limits { capacity, context_tokens, .. }: &Limits) -> Result<Run<'a>> {
    let (position, tokens) = (span.position as usize, span.tokens.len());
    let pages =
        span.pages.get(..(position + tokens).div_ceil(PAGE_TOKENS)).context("a span has too few pages")?;
    let (outputs, kept) = (span.outputs as usize, span.keep.len());
    ensure!(
        tokens > 0 && outputs.max(kept) <= tokens,
        "a span has {tokens} tokens, {outputs} outputs and {kept} states"
    );
    ensure!(span.logits || span.draw.is_none(), "a span is to be drawn without its logits");
    ensure!(position + tokens <= *context_tokens, "a span ends past the context");
    ensure!(
        pages.iter().all(|&page| (page as usize) < capacity.kv_pages),
        "a page lies outside the KV cache"
    );
    ensure!(
        span.state.iter().chain(&span.keep).all(|&slot| (slot as usize) < capacity.state_slots),
        "no such state slot"
    );
    ensure!(
        capacity.state_slots == 0 || span.state.is_some() == (position > 0),
        "a span at {position} has the wrong state"
    );
    Ok(Run { position, tokens, pages, state: span.state, keep: &span.keep })
}

/// Makes `rows` each token's embedding, `copies` times over.
pub fn embed(model: &Model, tokens: &[u32], copies: usize, rows: &mut Vec<f32>) -> Result<()> {
    let hidden = model.spec().hidden;
    rows.resize(tokens.len() * copies * hidden, 0.0);
    for (row, &token) in rows.chunks_exact_mut(copies * hidden).zip(tokens) {
        model.embed(token, &mut row[..hidden])?;
        (1..copies).for_each(|copy| row.copy_within(..hidden, copy * hidden));
    }
    Ok(())
}
