//! Where Ollama's own files differ from llama.cpp's. The weights of the DeltaNet models do not: its converter folds
//! the same constants in, and puts the value heads in the same order. So those load, and the others are refused.

use super::loader::Loader;
use crate::{Gguf, Problem, Result};

const KV_HEADS: &str = "attention.head_count_kv";
/// The vision tower, its projector, and a draft layer under the checkpoint's own names.
const OTHER_PARTS: [&str; 3] = ["v.", "mm.", "mtp."];
/// The towers and projectors that Ollama puts into a Gemma 4 file.
const GEMMA_PARTS: [&str; 4] = ["v.", "a.", "mm.", "model.vision_tower."];

/// Knows these files by the marks that Ollama's own loader looks for, in its `llama/compat`.
pub(super) fn refuse_unsupported(gguf: &Gguf, architecture: &str) -> Result<()> {
    let has_towers = || gguf.tensor_names().any(|name| GEMMA_PARTS.iter().any(|part| name.starts_with(part)));
    let instead = match architecture {
        "gptoss" => "ggml-org/gpt-oss-20b-GGUF",
        "glm4moelite" => "ggml-org/GLM-4.7-Flash-GGUF",
        "gemma4" if has_towers() || gguf.get("tokenizer.ggml.model")? == Some("llama") => {
            "ggml-org/gemma-4-26B-A4B-it-GGUF"
        }
        _ => return Ok(()),
    };
    Err(gguf.error(Problem::OllamaLayout { instead }))
}

/// Lets the file's other parts go unused, and refuses it if it states another order of the value heads.
pub(super) fn accept(file: &Loader) -> Result<()> {
    OTHER_PARTS.into_iter().for_each(|prefix| file.ignore(prefix));
    let is_reordered = file.get("ssm.v_head_reordered")?.unwrap_or(true);
    let allowed = "true: in place of this file of Ollama's, take one that llama.cpp has converted";
    file.check(is_reordered, "ssm.v_head_reordered", is_reordered, allowed)
}

/// Ollama lists the KV heads by layer, with 0 for each recurrent one.
pub(super) fn recurrent_layers(file: &Loader) -> Result<Option<Vec<bool>>> {
    if !matches!(file.get::<Vec<usize>>(KV_HEADS), Ok(Some(heads)) if heads.contains(&0)) {
        return Ok(None);
    }
    let heads: Vec<usize> = file.list(KV_HEADS, file.main_layers()?)?;
    Ok(Some(heads.into_iter().map(|heads| heads == 0).collect()))
}
