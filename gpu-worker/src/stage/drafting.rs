//! The draft layer's passes, which follow a window's main pass: one that stores the window's keys and values, and then
//! one for each token that it proposes.

use anyhow::{Result, ensure};
use terrace_board::now_ns;
use terrace_ids::PAGE_TOKENS;
use terrace_program::passes::banks_of;
use terrace_program::steps::InputSource;
use terrace_program::{Batch, OutputRow, PassKind, RotaryPosition, Sequence};
use terrace_protocol::{Drafting, Proposals, with_rows};
use terrace_sampler::NO_TOKEN;

use super::input::embed;
use super::passes::Work;
use super::pictures;
use super::state::Stage;

/// A sequence for which the draft layer is to propose another token.
struct Chain<'a> {
    /// Its index in the window.
    sequence: usize,
    drafting: &'a Drafting,
    pages: &'a [u32],
    /// Where the draft layer runs next, and the token after that position.
    position: usize,
    rotary: RotaryPosition,
    next_token: u32,
    /// The row of the pass before that has its hidden state.
    row: usize,
}

impl Stage {
    pub(super) fn draft_passes(&mut self, work: &mut Work<'_>) -> Result<()> {
        let began_ns = now_ns();
        // A picture's token is the next of the one before it, unless it is its sequence's first in this window.
        let offsets =
            Vec::from_iter(work.input.batch.sequences.iter().flat_map(|sequence| 0..sequence.tokens));
        let given = pictures::embeddings(&work.window.sequences, self.model.spec().hidden)?.into_iter();
        let given = Vec::from_iter(given.filter(|&(at, _)| offsets[at] > 0).map(|(at, row)| (at - 1, row)));
        self.embed_next(&work.input.following_tokens(&work.finished.tokens), &given)?;
        let mut chains = start_chains(work);
        self.pass(PassKind::DraftKvOnly, work)?;

        let (stored_ns, mut passes) = (now_ns(), 0);
        work.finished.proposals.resize(work.window.sequences.len(), Proposals::default());
        while !chains.is_empty() && !self.is_aborted(work.window) {
            self.propose(&chains, work)?;
            passes += 1;
            let mut proposed = work.proposed.iter().enumerate();
            chains.retain_mut(|chain| {
                let Some((row, &proposal)) = proposed.next() else { return false };
                if proposal.token == NO_TOKEN || !proposal.confidence.is_finite() {
                    return false;
                }
                let made = &mut work.finished.proposals[chain.sequence].list;
                made.push(proposal);
                (chain.position, chain.rotary) = (chain.position + 1, chain.rotary.map(|axis| axis + 1));
                (chain.next_token, chain.row) = (proposal.token, row);
                chain.drafting.goes_deeper(made)
            });
        }
        let (report, ended_ns) = (work.finished.report.get_or_insert_default(), now_ns());
        report.draft_ns = ended_ns - began_ns;
        (report.proposing_ns, report.proposing_passes) = (ended_ns - stored_ns, passes);
        Ok(())
    }

    /// Runs the draft layer on one token of each chain.
    fn propose<'a>(&mut self, chains: &[Chain<'a>], work: &mut Work<'a>) -> Result<()> {
        let are_common = chains.iter().all(|chain| chain.drafting.common_tokens)
            && self.program.steps(PassKind::DraftCommon).is_some();
        let kind = if are_common { PassKind::DraftCommon } else { PassKind::Draft };
        let (geometry, banks) =
            (self.setup.sizes.geometry, banks_of(self.program.steps(kind).unwrap_or_default()));
        ensure!(work.exchanges + banks.len() <= geometry.exchanges, "a sequence asks for too many proposals");

        self.embed_next(&Vec::from_iter(chains.iter().map(|chain| chain.next_token)), &[])?;
        // SAFETY: the pass that handed these over has ended, and only this thread starts another.
        let handed_over = unsafe { &*self.setup.board.residual(self.setup.stage(), work.window.id) };
        let width = geometry.residual_width;
        let hidden = self.runner.input(InputSource::Residual, chains.len() * width);
        for (row, chain) in hidden.chunks_exact_mut(width).zip(chains) {
            row.copy_from_slice(&handed_over[chain.row * width..][..width]);
        }
        let sequence = |chain: &Chain<'a>| Sequence {
            position: chain.position,
            tokens: 1,
            pages: &chain.pages[..=chain.position / PAGE_TOKENS],
            ..Sequence::default()
        };
        work.input.batch = Batch {
            sequences: chains.iter().map(sequence).collect(),
            rotary: chains.iter().map(|chain| chain.rotary).collect(),
            outputs: (0..chains.len()).map(|token| OutputRow { token, logits: false }).collect(),
        };
        self.pass(kind, work)
    }

    fn embed_next(&mut self, tokens: &[u32], given: &[(usize, &[u8])]) -> Result<()> {
        let rows = self.runner.input(InputSource::NextEmbedding, tokens.len() * self.model.spec().hidden);
        embed(&self.model, tokens, given, rows)
    }
}

/// A chain for each sequence that asks for proposals, from its last output row that counts. Those rows become the
/// batch's only outputs.
fn start_chains<'a>(work: &mut Work<'a>) -> Vec<Chain<'a>> {
    let (window, batch) = (work.window, &mut work.input.batch);
    let (outputs, mut chains) = (std::mem::take(&mut batch.outputs), Vec::new());
    for (index, (sequence, rows)) in with_rows(&window.sequences).enumerate() {
        let accepted = work.finished.tokens.get(rows.clone()).and_then(|chosen| sequence.accepted(chosen));
        let drafting = sequence.drafting.as_ref().filter(|drafting| drafting.depth > 0);
        let Some((drafting, (answered, counted))) = drafting.zip(accepted) else { continue };
        let token = outputs[rows.start + answered.len() - 1].token;
        batch.outputs.push(OutputRow { token, logits: false });
        chains.push(Chain {
            sequence: index,
            drafting,
            pages: &sequence.pages,
            position: sequence.position as usize + counted - 1,
            rotary: batch.rotary[token],
            next_token: answered[answered.len() - 1],
            row: chains.len(),
        });
    }
    chains
}
