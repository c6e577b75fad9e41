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
    /// Fewer than a page only in a tail.
    tokens: Vec<u32>,
    /// The pictures that start in the page, each with its position.
    pictures: Vec<(usize, PictureHash)>,
}

impl PageContent {
    pub fn len(&self) -> usize {
        self.tokens.len()
    }

    /// How many tokens two pages at the same place begin alike with.
    pub fn shared_tokens(&self, other: &Self) -> usize {
        let pictures = self.pictures.iter().zip(&other.pictures).take_while(|(a, b)| a == b).count();
        let unshared = [self, other].into_iter().filter_map(|page| page.pictures.get(pictures));
        let tokens = self.tokens.iter().zip(&other.tokens).take_while(|(a, b)| a == b).count();
        unshared.map(|(start, _)| start % PAGE_TOKENS).fold(tokens, usize::min)
    }
}

impl<'a> Segments<'a> {
    pub fn before(self, end: usize) -> Self {
        Self { tokens: &self.tokens[..end], ..self }
    }

    /// The full pages from number `first` on, each with its number.
    pub fn pages(self, first: usize) -> impl Iterator<Item = (usize, PageContent)> {
        (first..self.tokens.len() / PAGE_TOKENS).map(move |number| (number, self.page(number)))
    }

    /// What there is of one page.
    pub fn page(self, number: usize) -> PageContent {
        let positions = number * PAGE_TOKENS..self.tokens.len().min((number + 1) * PAGE_TOKENS);
        let own =
            self.pictures_in(positions.clone()).iter().filter(|picture| picture.start >= positions.start);
        let pictures = own.map(|picture| (picture.start, picture.hash)).collect();
        PageContent { tokens: self.tokens[positions].to_vec(), pictures }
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
