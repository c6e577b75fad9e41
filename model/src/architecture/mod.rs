//! One file for each architecture, which builds its program from the blocks in `scope`, `attention` and `moe`.

mod assembly;
mod attention;
mod deepseek2;
mod draft;
mod flint;
mod gemma4;
mod glm4moe;
mod gpt_oss;
mod granitemoe;
mod hybrid;
mod loader;
mod minimax_m2;
mod moe;
mod ollama;
mod qwen35moe;
mod qwen3moe;
mod qwen3next;
pub(crate) mod qwen3vl;
mod qwen4exp;
mod rope;
mod scope;

use self::assembly::Assembly;
use self::loader::Loader;
use self::scope::Scope;
use crate::{Gguf, Problem, Result, Sources, Spec};

/// Takes the model's own file, and the draft layer with its index.
type AddDraft = fn(&Loader, &mut Scope, usize) -> Result<()>;

struct Architecture {
    name: &'static str,
    /// The main layers and the head.
    build: fn(&Loader) -> Result<Assembly>,
    add_draft: Option<AddDraft>,
}

static ARCHITECTURES: [Architecture; 11] = [
    Architecture { name: "deepseek2", build: deepseek2::build, add_draft: Some(deepseek2::add_draft) },
    Architecture { name: "flint", build: flint::build, add_draft: None },
    Architecture { name: "gemma4", build: gemma4::build, add_draft: None },
    Architecture { name: "glm4moe", build: glm4moe::build, add_draft: Some(glm4moe::add_draft) },
    Architecture { name: "gpt-oss", build: gpt_oss::build, add_draft: None },
    Architecture { name: "granitemoe", build: granitemoe::build, add_draft: None },
    Architecture { name: "minimax-m2", build: minimax_m2::build, add_draft: None },
    Architecture { name: "qwen3moe", build: qwen3moe::build, add_draft: None },
    Architecture { name: "qwen3next", build: qwen3next::build, add_draft: Some(qwen3next::add_draft) },
    Architecture { name: "qwen35moe", build: qwen35moe::build, add_draft: Some(qwen35moe::add_draft) },
    Architecture { name: "qwen4exp", build: qwen4exp::build, add_draft: Some(qwen4exp::add_draft) },
];

/// `draft` has the draft layer: it is the model's own file, or one made for it.
pub(crate) fn build(gguf: &Gguf, draft: Option<&Gguf>) -> Result<(Spec, Sources)> {
    let (file, architecture) = open(gguf)?;
    let has_first_layer = gguf.tensor_names().any(|name| name.starts_with("blk.0."));
    if !has_first_layer && has_draft(gguf) {
        return Err(gguf.error(Problem::DraftAlone));
    }
    let mut model = (architecture.build)(&file)?;
    file.check(!model.sources.banks.is_empty(), "the number of layers with experts", 0, "at least 1")?;
    let draft_layers = file.main_layers()?..file.size("block_count")?;
    file.check_used(|layer| !layer.is_some_and(|layer| draft_layers.contains(&layer)))?;
    draft.into_iter().try_for_each(|draft| add_draft(&file, draft, &mut model))?;
    model.finish(&file)
}

pub(crate) fn has_draft(gguf: &Gguf) -> bool {
    open(gguf)
        .is_ok_and(|(file, architecture)| architecture.add_draft.is_some() && file.draft_layer().is_ok())
}

/// Adds the first draft layer of `gguf`.
fn add_draft(main: &Loader, gguf: &Gguf, model: &mut Assembly) -> Result<()> {
    let found: &str = gguf.require("general.architecture")?;
    if found != main.architecture {
        return Err(gguf.error(Problem::draft_mismatch("the architecture", found, main.architecture)));
    }
    let (file, architecture) = open(gguf)?;
    let add_draft = architecture.add_draft.ok_or_else(|| gguf.error(Problem::NoDraft))?;
    let index = file.draft_layer()?;
    for (what, found, expected) in [
        ("the number of main layers", index, main.main_layers()?),
        ("the hidden size", file.hidden, main.hidden),
        ("the number of heads", file.heads, main.heads),
        ("the number of KV heads", file.kv_heads(0)?, main.kv_heads(0)?),
        ("the head size", file.head_size("key_length")?, main.head_size("key_length")?),
        ("the number of experts", file.experts, main.experts),
        ("the number of experts used", file.size("expert_used_count")?, model.experts_used),
        ("the vocabulary's size", file.rows("token_embd").unwrap_or(model.vocab), model.vocab),
    ] {
        file.check_as_in_model(what, found, expected)?;
    }
    add_draft(main, &mut Scope::draft(&file, model, index), index)?;
    file.check_used(|layer| layer == Some(index))
}

fn open(gguf: &Gguf) -> Result<(Loader<'_>, &'static Architecture)> {
    let found: &str = gguf.require("general.architecture")?;
    ollama::refuse_unsupported(gguf, found)?;
    // Such weights have the usual names and shapes, but give wrong answers unless their inputs are rotated too.
    if let Some(key) = gguf.keys().find(|key| key.starts_with("prism.hadamard.")) {
        return Err(gguf.error(Problem::Hadamard(key.to_owned())));
    }
    let Some(architecture) = ARCHITECTURES.iter().find(|architecture| architecture.name == found) else {
        let supported = ARCHITECTURES.each_ref().map(|architecture| architecture.name).join(", ");
        return Err(gguf.error(Problem::UnknownArchitecture { found: found.to_owned(), supported }));
    };
    Ok((Loader::new(gguf, found)?, architecture))
}
