//! Finds the vision projector that belongs to a model on this machine: beside its file, or in a cache.

use std::path::{Path, PathBuf};

use crate::cache::Cache;
use crate::choice::{Choice, choose_projector, names_another_model, quant_word};
use crate::error::{AtPath, Error, Result};
use crate::files;
use crate::name::HubName;
use crate::snapshot::{Layout, Snapshot};

/// `model` is a GGUF file or a checkpoint's folder, and `named_folder` the one that the user named for it, if any. A
/// link may have its projector at either end.
pub(crate) fn beside(model: &Path, named_folder: Option<&Path>) -> Result<PathBuf> {
    let ends = [std::path::absolute(model).at(model)?, model.canonicalize().at(model)?];
    let mut found = Vec::new();
    for end in &ends {
        let (name, own_folder) = (file_name(end), end.parent().filter(|_| !end.is_dir()).unwrap_or(end));
        // A repository keeps a large model in a folder such as Q4_K_M, and the projector above it.
        let above = own_folder.parent().filter(|_| quant_word(&file_name(own_folder)).is_some());
        for folder in [Some(own_folder), above, named_folder].into_iter().flatten() {
            let names = files::names_in(folder);
            let chosen = choose_projector(&Vec::from_iter(names.iter().map(String::as_str)), &name);
            found.extend(chosen.map(|files| (folder.join(&files[0]), name.clone())));
        }
    }
    let best = found.into_iter().min_by_key(|(path, model)| names_another_model(&file_name(path), model));
    let place = || named_folder.or(ends[1].parent()).unwrap_or(model).display().to_string();
    let (path, model) = best.ok_or_else(|| Error::NoProjector(place()))?;
    warn_if_for_another(&file_name(&path), &model);
    Ok(path)
}

/// For the model with this name in the repository.
pub(crate) fn choose(snapshot: &Snapshot, model: &str) -> Result<Choice> {
    let files = choose_projector(&snapshot.names(), model);
    files.map(Choice::Gguf).ok_or_else(|| Error::NoProjector(snapshot.repository.clone()))
}

pub(crate) fn cached(cache: &Cache, name: HubName, model: &str) -> Option<PathBuf> {
    let snapshots = cache.snapshots(name.repository, name.revision());
    snapshots.iter().filter(|snapshot| snapshot.is_of(name.revision())).find_map(|snapshot| {
        let choice = choose(snapshot, model).ok()?;
        // Hugging Face's cache lists only the files that it holds, so the hub may have the right one.
        let is_in_doubt = snapshot.layout == Layout::HuggingFace
            && names_another_model(choice.name(name.repository), model);
        snapshot
            .ready(&choice)
            .filter(|_| !is_in_doubt)
            .inspect(|path| warn_if_for_another(&file_name(path), model))
    })
}

/// Another model's tower may fit in width, and then the model misreads every picture without an error.
pub(crate) fn warn_if_for_another(projector: &str, model: &str) {
    if names_another_model(projector, model) {
        tracing::warn!(
            "{projector} is named for another model than {model}: if it is the wrong one, use --mmproj"
        );
    }
}

fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}
