//! A sequence's content: its tokens, of which some stretches stand for pictures.

use std::ops::Range;

use terrace_ids::PAGE_TOKENS;
use terrace_interface::{Picture, PictureHash};

/// From position 0. The pictures may go on beyond the tokens.
#[derive(Clone, Copy)]
pub(crate) struct Segments<'a> {
    pub tokens: &'a [u32],
    pub pictures: &'a [Picture],
}

/// What a page holds, given all that comes before it. All pictures have the same tokens, so those do not suffice.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct PageContent {
    tokens: [u32; PAGE_TOKENS],
    /// The pictures that start in the page, each with its position.
    pictures: Vec<(usize, PictureHash)>,
}

impl<'a> Segments<'a> {
    pub fn before(self, end: usize) -> Self {
        Self { tokens: &self.tokens[..end], ..self }
    }

    /// The full pages from number `first` on, each with its number.
    pub fn pages(self, first: usize) -> impl Iterator<Item = (usize, PageContent)> {
        self.tokens.as_chunks().0.iter().enumerate().skip(first).map(move |(number, &tokens)| {
            let start = number * PAGE_TOKENS;
            let own =
                self.pictures_in(start..start + PAGE_TOKENS).iter().filter(|picture| picture.start >= start);
            (
                number,
                PageContent { tokens, pictures: own.map(|picture| (picture.start, picture.hash)).collect() },
            )
        })
    }

    /// The pictures that have a token at one of these positions.
    pub fn pictures_in(self, positions: Range<usize>) -> &'a [Picture] {
        let started =
            &self.pictures[..self.pictures.partition_point(|picture| picture.start < positions.end)];
        &started[started.partition_point(|picture| picture.positions().end <= positions.start)..]
    }

    /// Of the pictures that end before this position.
    pub fn rotary_lag(self, position: usize) -> usize {
        let ended = self.pictures.iter().take_while(|picture| picture.positions().end <= position);
        ended.map(|picture| picture.grid.rotary_lag()).sum()
    }
}
