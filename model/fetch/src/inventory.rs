//! Lists the cached models, and deletes them.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde::Serialize;

use crate::cache::Cache;
use crate::choice::{Choice, choose_projector, gguf_choices, is_projector, names_another_model};
use crate::error::{AtPath, Error, Result};
use crate::name::{DEFAULT_REVISION, HubName, Name};
use crate::snapshot::{Layout, SHORT_COMMIT_DIGITS, Snapshot};
use crate::{convert, files};

#[derive(Clone, Debug, Serialize)]
pub struct CachedModel {
    /// As `--model` takes it.
    pub name: String,
    /// Unknown for a local checkpoint's conversion, and in the cache's first layout.
    pub commit: Option<String>,
    pub bytes: u64,
    pub state: State,
    pub in_hugging_face_cache: bool,
    pub files: Vec<PathBuf>,
    /// Its `Choice::name`, if it is from a repository.
    #[serde(skip)]
    source: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Ready,
    /// A whole checkpoint, which is converted at its first use.
    Unconverted,
    /// A download that was cut short.
    Partial,
}

impl CachedModel {
    pub fn short_commit(&self) -> Option<&str> {
        self.commit.as_deref().map(short)
    }

    /// `None` if none of the files exists, whole or in part.
    fn new(name: String, state: State, paths: impl IntoIterator<Item = PathBuf>) -> Option<Self> {
        let paths = paths.into_iter().flat_map(|path| [files::partial(&path), path]);
        let (files, sizes): (Vec<_>, Vec<_>) =
            paths.filter_map(|path| files::size(&path).map(|size| (path, size))).unzip();
        let bytes = sizes.iter().sum();
        (!files.is_empty()).then_some(Self {
            name,
            commit: None,
            bytes,
            state,
            in_hugging_face_cache: false,
            files,
            source: String::new(),
        })
    }
}

/// A model, and the snapshot that it lies in unless it is a local checkpoint's conversion.
type Entry = (Option<Snapshot>, CachedModel);

pub(crate) fn list(cache: &Cache) -> Vec<CachedModel> {
    everything(cache).map(|(_, model)| model).collect()
}

fn everything(cache: &Cache) -> impl Iterator<Item = Entry> {
    let snapshots =
        cache.repositories().into_iter().flat_map(|name| cache.snapshots(&name, DEFAULT_REVISION));
    let of_hub = snapshots.flat_map(|snapshot| {
        models_in(&snapshot).into_iter().map(move |(_, model)| (Some(snapshot.clone()), model))
    });
    of_hub.chain(local_conversions(cache).map(|model| (None, model)))
}

/// Only the hash of a local checkpoint's path is kept, so its conversion goes by its own path.
fn local_conversions(cache: &Cache) -> impl Iterator<Item = CachedModel> {
    cache.local_conversions().into_iter().filter_map(|path| {
        let state = if convert::source_stamp(&path).is_some() { State::Ready } else { State::Partial };
        CachedModel::new(path.to_string_lossy().into_owned(), state, [path])
    })
}

/// The models of which a snapshot holds any part.
fn models_in(snapshot: &Snapshot) -> Vec<(Choice, CachedModel)> {
    let Snapshot { repository, commit, manifest, .. } = snapshot;
    let in_hugging_face_cache = snapshot.layout == Layout::HuggingFace;
    let revision = match manifest.refs.keys().map(String::as_str).next().or(commit.as_deref().map(short)) {
        Some(revision) if !snapshot.is_of(DEFAULT_REVISION) => format!("@{revision}"),
        _ => String::new(),
    };
    let names = snapshot.names();
    let ggufs = gguf_choices(&names).into_iter().map(|(quant, shards)| {
        let paths: Vec<_> = shards.iter().map(|name| snapshot.path(name)).collect();
        (format!("{repository}{revision}:{quant}"), Choice::Gguf(shards), paths)
    });
    // Hugging Face's cache also holds checkpoints that have nothing to do with Terrace.
    let has_checkpoint =
        convert::is_checkpoint(&names) && (!in_hugging_face_cache || snapshot.has_whole_checkpoint());
    let checkpoint = has_checkpoint.then(|| {
        let sources = names.iter().filter(|name| convert::is_source(name)).map(|name| snapshot.path(name));
        let converted = Some(snapshot.converted.clone()).filter(|_| !in_hugging_face_cache);
        let is_default = snapshot.choose(None).ok() == Some(Choice::Checkpoint);
        let quant = if is_default { String::new() } else { format!(":{}", convert::QUANT) };
        (
            format!("{repository}{revision}{quant}"),
            Choice::Checkpoint,
            converted.into_iter().chain(sources).collect(),
        )
    });
    // Where a repository offers its own Q8_0 file, no name stands for its checkpoint.
    let checkpoint =
        checkpoint.filter(|_| snapshot.choose(Some(convert::QUANT)).ok() == Some(Choice::Checkpoint));
    let describe = |(name, choice, paths): (String, Choice, Vec<PathBuf>)| {
        let state = match snapshot.ready(&choice) {
            _ if in_hugging_face_cache && choice == Choice::Checkpoint => State::Unconverted,
            Some(_) => State::Ready,
            None => State::Partial,
        };
        let model = CachedModel::new(name, state, paths)?;
        let source = choice.name(repository).to_owned();
        Some((choice, CachedModel { commit: commit.clone(), in_hugging_face_cache, source, ..model }))
    };
    ggufs.chain(checkpoint).filter_map(describe).collect()
}

fn short(commit: &str) -> &str {
    commit.get(..SHORT_COMMIT_DIGITS).unwrap_or(commit)
}

/// Only files in Terrace's own cache are ever deleted. A service that has one open goes on using it.
pub(crate) fn remove(cache: &Cache, model: &str, all: bool) -> Result<Vec<CachedModel>> {
    let matches = match Name::parse(model)? {
        Name::Hub(name) => matching_name(cache, name, all),
        Name::File(path) => matching_file(cache, |file| is_same_entry(file, path)),
        Name::Folder { path, .. } => {
            let dir = cache.local_dir(&path.canonicalize().at(&path)?);
            matching_file(cache, |file| file.starts_with(&dir))
        }
    };
    let (theirs, mut ours): (Vec<_>, Vec<_>) =
        matches.into_iter().partition(|(_, model)| model.in_hugging_face_cache);
    // A projector beside a model is a part of it.
    let has_model = ours.iter().any(|(_, model)| !is_projector(&model.source));
    let counted = ours.iter().filter(|(_, model)| !has_model || !is_projector(&model.source));
    let names: BTreeSet<_> = counted.map(|(_, model)| model.name.as_str()).collect();
    match (names.len(), theirs.first()) {
        (0, None) => return Err(Error::NotCached(model.to_owned())),
        (0, Some((_, model))) => return Err(Error::InHuggingFaceCache(model.name.clone())),
        (2.., _) if !all => return Err(Error::SeveralCached(Vec::from_iter(names).join(", "))),
        _ => {}
    }
    ours.extend(projectors_left_behind(cache, &ours));
    for (snapshot, model) in &ours {
        let _lock = match snapshot {
            Some(snapshot) => cache.lock(snapshot)?,
            None => files::lock(model.files[0].parent().expect("the file is in the cache"))?,
        };
        model.files.iter().try_for_each(|file| files::remove(file))?;
        if let Some(snapshot) = snapshot.as_ref().filter(|snapshot| models_in(snapshot).is_empty()) {
            cache.forget(snapshot)?;
        }
    }
    Ok(ours.into_iter().map(|(_, model)| model).collect())
}

/// The projectors in our cache that suit one of the `deleted` models, and no model of its repository that stays.
fn projectors_left_behind(cache: &Cache, deleted: &[Entry]) -> Vec<Entry> {
    let suits = |(snapshot, projector): &Entry, (models_snapshot, model): &Entry| {
        let (Some(snapshot), Some(other)) = (snapshot, models_snapshot) else { return false };
        let is_chosen = || {
            choose_projector(&snapshot.names(), &model.source)
                .is_some_and(|files| files[0] == projector.source)
        };
        snapshot.repository == other.repository
            && !is_projector(&model.source)
            && (!names_another_model(&projector.source, &model.source) || is_chosen())
    };
    let stays = |(_, model): &Entry| deleted.iter().all(|(_, gone)| gone.files != model.files);
    let (mut projectors, models): (Vec<_>, Vec<_>) =
        everything(cache).filter(stays).partition(|(_, model)| is_projector(&model.source));
    projectors.retain(|projector| {
        let suits_any = |models: &[Entry]| models.iter().any(|model| suits(projector, model));
        !projector.1.in_hugging_face_cache && suits_any(deleted) && !suits_any(&models)
    });
    projectors
}

/// A branch stands for every commit that was fetched of it, so the versions that a pull has replaced match too.
/// With `all`, a name without a revision stands for every revision.
fn matching_name(cache: &Cache, name: HubName, all: bool) -> Vec<Entry> {
    let mut matches = Vec::new();
    for snapshot in cache.snapshots(name.repository, name.revision()) {
        let is_meant = snapshot.is_of(name.revision()) || all && name.revision.is_none();
        let chosen = snapshot.choose(name.quant).ok();
        for (choice, model) in models_in(&snapshot) {
            if is_meant && (name.quant.is_none() || chosen.as_ref() == Some(&choice)) {
                matches.push((Some(snapshot.clone()), model));
            }
        }
    }
    matches
}

fn matching_file(cache: &Cache, is_meant: impl Fn(&Path) -> bool) -> Vec<Entry> {
    everything(cache).filter(|(_, model)| model.files.iter().any(|file| is_meant(file))).collect()
}

/// The last component is not resolved, since a link in our cache may lead into Hugging Face's.
fn is_same_entry(one: &Path, other: &Path) -> bool {
    let folder = |path: &Path| std::path::absolute(path).ok()?.parent()?.canonicalize().ok();
    one.file_name() == other.file_name() && folder(one) == folder(other)
}
