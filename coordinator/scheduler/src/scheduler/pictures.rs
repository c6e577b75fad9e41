//! Has pictures encoded, one at a time, when running requests come near them.
//!
//! A picture is first decoded on another thread, while windows go on. Then it gets a window of its own on the first
//! stage, with none beside it, since it borrows the same memory as a prompt's chunk.

use std::collections::HashSet;

use bytes::Bytes;
use terrace_interface::{Error, Picture, PictureHash};
use terrace_protocol::{Finished, Window};

use super::Scheduler;
use crate::pipeline::PictureWindow;
use crate::{Action, RequestId};

/// The picture whose turn it is. It stays until it has been encoded, so an aborted window only runs again.
pub(super) struct NextPicture {
    picture: Picture,
    /// `None` while it is being decoded.
    pixels: Option<Bytes>,
    /// Its window is about to start, and its workspace is asked for.
    is_due: bool,
}

impl Scheduler {
    /// What the running requests' next windows may need, the oldest request's first.
    fn wanted_pictures(&self) -> impl Iterator<Item = (RequestId, &Picture)> {
        self.requests.running.values().filter(|sequence| !sequence.pictures.is_empty()).flat_map(|sequence| {
            let wanted = self.requests.embeddings.wanted(sequence, self.pipeline.next_position(sequence));
            wanted.iter().map(|picture| (sequence.id, picture))
        })
    }

    fn waiting_for(&self, hash: PictureHash) -> impl Iterator<Item = RequestId> {
        self.wanted_pictures().filter(move |(_, picture)| picture.hash == hash).map(|(request, _)| request)
    }

    /// Forgets a decoded picture whose requests have all ended. One that waits to be replayed keeps it.
    pub(super) fn drop_unwanted_picture(&mut self) {
        let Some(next) = self.next_picture.as_ref().filter(|next| next.pixels.is_some()) else { return };
        let is_replayed = self.requests.running.is_empty() && !self.is_idle();
        if !is_replayed && self.waiting_for(next.picture.hash).next().is_none() {
            self.next_picture = None;
        }
    }

    /// The tokens of the picture that borrows a workspace now.
    pub(super) fn borrowing_picture(&self) -> Option<usize> {
        let due =
            self.next_picture.as_ref().filter(|next| next.is_due).map(|next| next.picture.grid.tokens());
        self.pipeline.picture().map(|window| window.tokens).or(due)
    }

    /// Takes the next picture a step further. True if no other window may start now.
    pub(super) fn advance_picture(&mut self) -> bool {
        if self.pipeline.picture().is_some() {
            return true;
        }
        self.drop_unwanted_picture();
        let Some(next) = &self.next_picture else {
            let lacking = self.wanted_pictures().find(|(_, picture)| !self.requests.embeddings.has(picture));
            if let Some(picture) = lacking.map(|(_, picture)| picture.clone()) {
                self.actions.push_back(Action::Decode(picture.clone()));
                self.next_picture = Some(NextPicture { picture, pixels: None, is_due: false });
            }
            return false;
        };
        let Picture { hash, grid, .. } = next.picture;
        let Some((pixels, request)) = next.pixels.clone().zip(self.waiting_for(hash).next()) else {
            return false;
        };
        let has_decodes =
            self.requests.running.values().any(|sequence| sequence.prefill_progress().is_none());
        if !next.is_due && has_decodes && self.planner.is_decodes_turn(self.now_ns) {
            return false;
        }
        self.next_picture.iter_mut().for_each(|next| next.is_due = true);
        if !(self.settle_loans(0) && self.pipeline.windows.is_empty()) {
            return true;
        }

        let index = self.pipeline.start(Vec::new());
        let in_flight = &mut self.pipeline.windows[index];
        let tokens = grid.tokens();
        (in_flight.picture, in_flight.started_ns) =
            (Some(PictureWindow { request, hash, tokens }), self.now_ns);
        let id = in_flight.id;
        self.residency.dispatched(id);
        self.send_rounds();
        let window = Window {
            id: id.0,
            table: self.residency.take_table(0),
            workspace: self.settings.picture_workspace(tokens),
            picture: Some(terrace_protocol::Picture {
                rows: grid.rows as u32,
                columns: grid.columns as u32,
                pixels,
            }),
            ..Window::default()
        };
        self.actions.push_back(Action::Window { stage: 0, window });
        self.meter.interrupt();
        true
    }

    pub(super) fn decoded(&mut self, pixels: Result<Vec<u8>, Error>) {
        let Some(next) = self.next_picture.take() else { return };
        match pixels {
            Ok(pixels) => self.next_picture = Some(NextPicture { pixels: Some(pixels.into()), ..next }),
            Err(error) => {
                let mut requests = Vec::from_iter(self.waiting_for(next.picture.hash));
                requests.dedup();
                requests.into_iter().for_each(|request| self.end(request, Err(error.clone())));
            }
        }
    }

    /// The window at `index` has encoded its picture.
    pub(super) fn encoded(&mut self, index: usize, hash: PictureHash, finished: Finished) {
        let window = self.pipeline.windows.remove(index);
        let wanted: HashSet<_> = self.wanted_pictures().map(|(_, picture)| picture.hash).collect();
        self.requests.embeddings.insert(hash, finished.embeddings, &wanted);
        self.next_picture = None;
        let busy_ns = self.now_ns.saturating_sub(window.started_ns);
        self.requests.counts.encoded_images += 1;
        self.requests.counts.encoding_ns += busy_ns;
        self.planner.give_decodes_a_turn(self.now_ns, busy_ns);
        self.residency.retired(window.id);
    }
}
