//! Pictures on a stage: encoding one, and its place in a sequence.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result, ensure};
use terrace_board::Memory;
use terrace_device::{Buffer, Device, Encoding, Scratch, Setup, TowerRunner};
use terrace_ids::{Grid, Helper};
use terrace_model::Projector;
use terrace_program::{RotaryPosition, WeightId};
use terrace_protocol::{Finished, Picture, PictureSpan, ScheduledSequence, Window, Workspace};

use super::state::Stage;

/// The first stage's vision tower.
pub struct Encoder {
    device: Arc<dyn Device>,
    runner: Box<dyn TowerRunner>,
    /// In RAM. A stage that replaces another reads them for its first picture, so that they delay no restart.
    weights: Option<Buffer>,
}

impl Encoder {
    pub fn new(
        device: Arc<dyn Device>,
        setup: &Setup,
        projector: &Projector,
        is_restart: bool,
    ) -> Result<Self> {
        let mut encoder = Self { runner: device.tower(setup, &projector.tower)?, device, weights: None };
        if !is_restart {
            encoder.weights(projector, setup.board.vitals(setup.worker).progress)?;
        }
        Ok(encoder)
    }

    fn weights(&mut self, projector: &Projector, progress: &AtomicU64) -> Result<Buffer> {
        if let Some(weights) = self.weights {
            return Ok(weights);
        }
        let memory = Memory::private(projector.tower.weight_bytes().next_multiple_of(4096));
        let memory = Buffer::of(Box::leak(Box::new(memory.context("cannot map RAM for the vision tower")?)));
        let read = |(id, range): (usize, &Range<usize>)| {
            progress.fetch_add(1, Ordering::Relaxed);
            // SAFETY: the memory is new, and the weights lie apart.
            projector
                .read_weight(WeightId(id), unsafe { &mut *memory.part(range.start, range.len()).as_ptr() })
        };
        terrace_parallel::spread(projector.tower.weights.iter().enumerate(), |_| true, read)?;
        if let Err(error) = self.device.register(memory) {
            tracing::warn!(
                "the vision tower's RAM cannot be pinned ({error:#}); going on, with slower pictures"
            );
        }
        Ok(*self.weights.insert(memory))
    }
}

impl Stage {
    pub(super) fn encode(&mut self, window: &Window, picture: &Picture) -> Result<Finished> {
        let (encoder, projector) =
            self.encoder.as_mut().zip(self.model.projector()).context("there is no tower")?;
        let Workspace { offset, bytes, tokens } = window.workspace.context("it has no workspace")?;
        let (board, stage) = (&*self.setup.board, self.setup.stage());
        let progress = board.vitals(self.setup.worker).progress;
        let goes_on = &|| {
            progress.fetch_add(1, Ordering::Relaxed);
            !board.mailbox(stage, window.id, Helper::Cpu).doorbell().is_aborted(window.id)
        };
        let encoding = Encoding {
            tower: &projector.tower,
            weights: encoder.weights(projector, progress)?,
            grid: Grid { rows: picture.rows as usize, columns: picture.columns as usize },
            pixels: &picture.pixels,
            scratch: Scratch { tokens: tokens as usize, memory: self.pool.get(offset, bytes as usize)? },
            goes_on,
        };
        // SAFETY: the coordinator's fences keep copies off the workspace of a window in flight.
        let rows = unsafe { encoder.runner.encode(&encoding)? };
        let aborted = rows.is_none();
        let embeddings = bytemuck::cast_slice::<f32, u8>(&rows.unwrap_or_default()).to_vec().into();
        Ok(Finished { window: window.id, aborted, embeddings, ..Finished::default() })
    }
}

fn grid(span: &PictureSpan) -> Grid {
    Grid { rows: span.rows as usize, columns: span.columns as usize }
}

/// Text lies at its position on every axis, less the lag that earlier pictures have caused. A picture that starts at p
/// has its tokens at (p, p + row, p + column).
pub fn rotary_positions(sequence: &ScheduledSequence) -> impl Iterator<Item = RotaryPosition> {
    let (mut pictures, mut lag) = (sequence.pictures.iter().peekable(), sequence.rotary_lag);
    (sequence.position..).take(sequence.tokens.len()).map(move |position| {
        while let Some(span) = pictures.next_if(|span| position >= span.start + span.rows * span.columns) {
            lag += grid(span).rotary_lag() as u32;
        }
        match pictures.peek().filter(|span| position >= span.start) {
            Some(span) => {
                let (corner, index) = (span.start - lag, position - span.start);
                [corner, corner + index / span.columns, corner + index % span.columns]
            }
            None => [position - lag; 3],
        }
    })
}

/// The embeddings of a window's tokens that belong to pictures, each with the token's index in the window.
pub fn embeddings(sequences: &[ScheduledSequence], hidden: usize) -> Result<Vec<(usize, &[u8])>> {
    let (mut all, mut first, row_bytes) = (Vec::new(), 0, hidden * size_of::<f32>());
    for sequence in sequences {
        let (position, tokens) = (sequence.position as usize, sequence.tokens.len());
        for span in &sequence.pictures {
            let index = |at: usize| first + at.saturating_sub(position).min(tokens);
            let indices = index(span.start as usize)..index(span.start as usize + grid(span).tokens());
            ensure!(
                span.embeddings.len() == indices.len() * row_bytes,
                "a picture has the wrong number of rows"
            );
            all.extend(indices.zip(span.embeddings.chunks_exact(row_bytes)));
        }
        first += tokens;
    }
    Ok(all)
}
