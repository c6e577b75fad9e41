//! The shape of a picture in a prompt.

/// A picture's tokens, which follow each other row by row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Grid {
    pub rows: usize,
    pub columns: usize,
}

impl Grid {
    pub fn tokens(self) -> usize {
        self.rows * self.columns
    }

    /// How far the picture makes the rotary positions of later tokens lag behind their positions: it takes only as
    /// many as its longer side has tokens.
    pub fn rotary_lag(self) -> usize {
        self.tokens() - self.rows.max(self.columns)
    }
}
