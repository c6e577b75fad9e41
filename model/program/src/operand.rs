//! How a step uses a weight, a cache or a value.

use terrace_format::Formats;

use crate::{CacheId, ValueId, WeightId};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operand {
    /// Reads a value; activations as floats.
    Read(ValueId),
    /// Reads activations in the formats that its weight matrices need.
    Multiply(ValueId, Formats),
    /// Writes a value; activations as floats only.
    Write(ValueId),
    /// Writes activations in whatever formats their readers need.
    Emit(ValueId),
    Weight(WeightId),
    /// Reads and writes a cache.
    Cache(CacheId),
}

impl Operand {
    pub fn value_read(self) -> Option<ValueId> {
        match self {
            Self::Read(value) | Self::Multiply(value, _) => Some(value),
            _ => None,
        }
    }

    pub fn value_written(self) -> Option<ValueId> {
        match self {
            Self::Write(value) | Self::Emit(value) => Some(value),
            _ => None,
        }
    }
}

/// A step of any kind of program.
pub trait HasOperands {
    fn operands(&self) -> Vec<Operand>;
}
