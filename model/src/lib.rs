//! Models as every Terrace process sees them: a GGUF file, turned into a program that no device needs to know the
//! architecture of, and read in the layout that the kernels want.

mod architecture;
mod error;
pub mod gguf;
mod model;
mod ngrams;
mod projector;
mod sources;
mod spec;
pub mod synthetic;

pub use error::{Error, Problem, Result};
pub use gguf::{Files, Gguf, Tensor};
pub use model::{Model, Options};
pub use ngrams::NgramTable;
pub use projector::Projector;
pub use sources::{BankSource, ExpertStack, Source, Sources};
pub use spec::Spec;
