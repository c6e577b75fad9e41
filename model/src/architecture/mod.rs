//! One file for each architecture, which describes it as a [`Spec`] with the help of a [`Loader`].

mod granitemoe;
mod hybrid;
mod layer;
mod loader;
mod qwen35moe;
mod qwen3moe;
mod qwen4exp;

use self::layer::LayerLoader;
use self::loader::Loader;
use crate::{Gguf, Problem, Result, Spec};

type Describe = fn(&Loader) -> Result<Spec>;
type AddDraft = fn(&LayerLoader, &mut Spec) -> Result<()>;

const ARCHITECTURES: [(&str, Describe, Option<AddDraft>); 4] = [
    ("granitemoe", granitemoe::describe, None),
    ("qwen3moe", qwen3moe::describe, None),
    ("qwen35moe", qwen35moe::describe, Some(qwen35moe::add_draft)),
    ("qwen4exp", qwen4exp::describe, Some(qwen4exp::add_draft)),
];

/// The main pass alone.
pub(crate) fn describe(gguf: &Gguf) -> Result<Spec> {
    let (loader, describe, _) = open(gguf)?;
    let has_first_layer = gguf.tensor_names().any(|name| name.starts_with("blk.0."));
    if !has_first_layer && has_draft(gguf) {
        return Err(gguf.error(Problem::DraftAlone));
    }
    let spec = describe(&loader)?;
    let draft_layers = spec.layers.len()..loader.size("block_count")?;
    loader.check_used(|layer| !layer.is_some_and(|layer| draft_layers.contains(&layer)))?;
    Ok(spec)
}

pub(crate) fn has_draft(gguf: &Gguf) -> bool {
    open(gguf).is_ok_and(|(loader, _, add_draft)| add_draft.is_some() && loader.draft_layer().is_ok())
}

/// Adds the first draft layer of `gguf`, which is the model's own file or one made for it.
pub(crate) fn add_draft(gguf: &Gguf, spec: &mut Spec) -> Result<()> {
    let found: &str = gguf.require("general.architecture")?;
    if found != spec.architecture {
        return Err(gguf.error(Problem::draft_mismatch("the architecture", found, &spec.architecture)));
    }
    let (loader, _, add_draft) = open(gguf)?;
    let add_draft = add_draft.ok_or_else(|| gguf.error(Problem::NoDraft))?;
    let layer = loader.draft_layer()?;
    for (what, found, expected) in [
        ("the number of main layers", layer.index, spec.layers.len()),
        ("the hidden size", loader.hidden, spec.hidden),
        ("the number of heads", loader.heads, spec.heads),
        ("the number of KV heads", loader.kv_heads, spec.kv_heads),
        ("the head size", loader.head_size, spec.head_size),
        ("the number of experts", loader.experts, spec.experts),
        ("the number of experts used", loader.size("expert_used_count")?, spec.experts_used),
        ("the vocabulary's size", loader.rows("token_embd").unwrap_or(spec.vocab), spec.vocab),
    ] {
        loader.check_as_in_model(what, found, expected)?;
    }
    add_draft(&layer, spec)?;
    loader.check_used(|index| index == Some(layer.index))
}

fn open(gguf: &Gguf) -> Result<(Loader<'_>, Describe, Option<AddDraft>)> {
    let found: &str = gguf.require("general.architecture")?;
    let Some(&(_, describe, add_draft)) = ARCHITECTURES.iter().find(|(name, ..)| *name == found) else {
        let supported = ARCHITECTURES.map(|(name, ..)| name).join(", ");
        return Err(gguf.error(Problem::UnknownArchitecture { found: found.to_owned(), supported }));
    };
    Ok((Loader::new(gguf, found)?, describe, add_draft))
}
