//! One file for each architecture, which describes it as a [`Spec`] with the help of a [`Loader`].

mod granitemoe;
mod loader;
mod qwen3moe;

use self::loader::Loader;
use crate::{Gguf, Problem, Result, Spec};

type Describe = fn(&Loader) -> Result<Spec>;

const ARCHITECTURES: [(&str, Describe); 2] =
    [("granitemoe", granitemoe::describe), ("qwen3moe", qwen3moe::describe)];

pub(crate) fn describe(gguf: &Gguf) -> Result<Spec> {
    let found: &str = gguf.require("general.architecture")?;
    let Some((_, describe)) = ARCHITECTURES.iter().find(|(name, _)| *name == found) else {
        let supported = ARCHITECTURES.map(|(name, _)| name).join(", ");
        return Err(gguf.error(Problem::UnknownArchitecture { found: found.to_owned(), supported }));
    };
    let loader = Loader::new(gguf, found)?;
    let spec = describe(&loader)?;
    loader.check_all_used()?;
    Ok(spec)
}
