//! The embeddings of the pictures that have been encoded. They outlive requests and workers, so a conversation that
//! comes back, or is replayed, needs no second encoding.

use std::collections::{HashMap, HashSet};

use bytes::Bytes;
use terrace_interface::{Picture, PictureHash};
use terrace_protocol::{PictureSpan, ScheduledSequence};

use crate::Settings;
use crate::sequence::Sequence;

pub(crate) struct Embeddings {
    /// Each with the time of its last use.
    pictures: HashMap<PictureHash, (Bytes, u64)>,
    clock: u64,
    most_bytes: usize,
    /// A request's pictures are encoded this far ahead, so that they cut no chunk short.
    ahead_tokens: usize,
}

impl Embeddings {
    pub fn new(settings: &Settings) -> Self {
        let (most_bytes, ahead_tokens) = (settings.embedding_bytes, settings.geometry.window_tokens);
        Self { pictures: HashMap::new(), clock: 0, most_bytes, ahead_tokens }
    }

    /// The pictures that the sequence's next window may reach, if that starts at `position`.
    pub fn wanted<'a>(&self, sequence: &'a Sequence, position: usize) -> &'a [Picture] {
        sequence.segments().pictures_in(position..position + self.ahead_tokens)
    }

    pub fn has(&self, picture: &Picture) -> bool {
        self.pictures.contains_key(&picture.hash)
    }

    /// Counts as a use of each.
    pub fn touch(&mut self, pictures: &[Picture]) {
        for picture in pictures {
            self.clock += 1;
            self.pictures.entry(picture.hash).and_modify(|(_, used)| *used = self.clock);
        }
    }

    /// Then drops the least recently used down to the limit, but none that is `wanted`.
    pub fn insert(&mut self, hash: PictureHash, rows: Bytes, wanted: &HashSet<PictureHash>) {
        self.clock += 1;
        self.pictures.insert(hash, (rows, self.clock));
        while self.pictures.values().map(|(rows, _)| rows.len()).sum::<usize>() > self.most_bytes {
            let spare = self.pictures.iter().filter(|(hash, _)| !wanted.contains(*hash));
            let Some((&oldest, _)) = spare.min_by_key(|(_, (_, used))| *used) else { break };
            self.pictures.remove(&oldest);
        }
    }

    /// Tells a scheduled sequence of its pictures, all of which must be here.
    pub fn fill_in(&self, sequence: &Sequence, message: &mut ScheduledSequence) {
        let (start, segments) = (message.position as usize, sequence.segments());
        let end = start + message.tokens.len();
        let span = |picture: &Picture| {
            let (rows, tokens) = (&self.pictures[&picture.hash].0, picture.grid.tokens());
            let offset =
                |position: usize| position.saturating_sub(picture.start).min(tokens) * (rows.len() / tokens);
            PictureSpan {
                start: picture.start as u32,
                rows: picture.grid.rows as u32,
                columns: picture.grid.columns as u32,
                embeddings: rows.slice(offset(start)..offset(end)),
            }
        };
        message.pictures = segments.pictures_in(start..end).iter().map(span).collect();
        message.rotary_lag = segments.rotary_lag(start) as u32;
    }
}
