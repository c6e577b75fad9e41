//! Finds what a model's name stands for, and what it takes to get it.

use std::path::{Path, PathBuf};

use crate::cache::Cache;
use crate::choice::{Choice, choose};
use crate::conversion::Conversion;
use crate::download::Download;
use crate::error::Result;
use crate::headers::Headers;
use crate::hub::Hub;
use crate::inventory::{self, CachedModel};
use crate::name::{HubName, Name};
use crate::snapshot::{Layout, Offer};
use crate::{files, hf_home, projector};

/// The models within reach: on disk, in the caches and on the hub. Its calls block.
#[derive(Clone)]
pub struct Library {
    hub: Hub,
    cache: Cache,
    with_projectors: bool,
}

/// A model that was found, but may still need a download or a conversion.
pub struct Located {
    cache: Cache,
    work: Work,
    offers: Vec<Offer>,
    projector: Option<Box<Located>>,
}

enum Work {
    None(PathBuf),
    Convert(Box<Conversion>),
    Download(Box<Download>),
}

impl Library {
    /// `hf_cache_dir` is Hugging Face's own cache, which is only read.
    pub fn new(hub: Hub, cache_dir: &Path, hf_cache_dir: Option<PathBuf>) -> Self {
        Self { hub, cache: Cache { dir: cache_dir.to_owned(), hf_dir: hf_cache_dir }, with_projectors: false }
    }

    /// With the hub, the token and the cache that Hugging Face's own tools would use.
    pub fn from_env(cache_dir: &Path) -> Self {
        Self::new(Hub::from_env(), cache_dir, hf_home::cache_dir())
    }

    /// If `wanted`, a model is located with the vision projector that lies beside it.
    pub fn with_projectors(self, wanted: bool) -> Self {
        Self { with_projectors: wanted, ..self }
    }

    /// `model` is a GGUF file, a checkpoint's folder, `FOLDER[:QUANT]` for a folder of GGUF files, or
    /// `OWNER/REPO[@REVISION][:QUANT]`. The hub is asked only for what no cache holds.
    pub fn locate(&self, model: &str) -> Result<Located> {
        self.locate_with(model, true)
    }

    /// Like [`locate`](Self::locate), but the hub says which commit a repository's revision is now.
    pub fn locate_latest(&self, model: &str) -> Result<Located> {
        self.locate_with(model, false)
    }

    pub fn list(&self) -> Vec<CachedModel> {
        inventory::list(&self.cache)
    }

    /// Deletes a model from Terrace's cache, with a projector that only it needs, and returns what it deleted. With `all`,
    /// a repository's name without a quantization may stand for several models.
    pub fn remove(&self, model: &str, all: bool) -> Result<Vec<CachedModel>> {
        inventory::remove(&self.cache, model, all)
    }

    fn locate_with(&self, model: &str, uses_caches: bool) -> Result<Located> {
        let beside = |model: &Path, folder| {
            self.with_projectors.then(|| projector::beside(model, folder).map(Work::None)).transpose()
        };
        let (offers, work, projector) = match &Name::parse(model)? {
            Name::File(path) => (Vec::new(), Work::None(path.into()), beside(path, None)?),
            Name::Folder { path, quant } => {
                let (source, work) = self.in_folder(path, *quant)?;
                (Vec::new(), work, beside(&source, Some(path))?)
            }
            &Name::Hub(name) => {
                let (offers, choice, work) = match uses_caches.then(|| self.cached(name)).flatten() {
                    Some(found) => found,
                    None => {
                        let download =
                            Download::prepare(&self.hub, &self.cache, name, |all| all.choose(name.quant))?;
                        (
                            download.snapshot.offers(),
                            download.choice.clone(),
                            Work::Download(Box::new(download)),
                        )
                    }
                };
                let projector = || self.hub_projector(name, choice.name(name.repository), uses_caches);
                (offers, work, self.with_projectors.then(projector).transpose()?)
            }
        };
        let located = |work, offers| Located { cache: self.cache.clone(), work, offers, projector: None };
        Ok(Located {
            projector: projector.map(|work| Box::new(located(work, Vec::new()))),
            ..located(work, offers)
        })
    }

    /// `model` is the chosen file's name.
    fn hub_projector(&self, name: HubName, model: &str, uses_caches: bool) -> Result<Work> {
        if uses_caches && let Some(path) = projector::cached(&self.cache, name, model) {
            return Ok(Work::None(path));
        }
        let download = Download::prepare(&self.hub, &self.cache, name, |all| projector::choose(all, model))?;
        projector::warn_if_for_another(download.choice.name(name.repository), model);
        Ok(Work::Download(Box::new(download)))
    }

    /// The path is that of the chosen GGUF file, or of a checkpoint's folder.
    fn in_folder(&self, folder: &Path, quant: Option<&str>) -> Result<(PathBuf, Work)> {
        let names = files::list(folder)?;
        let names: Vec<&str> = names.iter().map(String::as_str).collect();
        Ok(match choose(&folder.to_string_lossy(), &names, quant)? {
            Choice::Gguf(shards) => (folder.join(&shards[0]), Work::None(folder.join(&shards[0]))),
            Choice::Checkpoint => match Conversion::of_folder(&self.cache, folder)? {
                conversion if conversion.is_done() => (folder.into(), Work::None(conversion.target)),
                conversion => (folder.into(), Work::Convert(Box::new(conversion))),
            },
        })
    }

    fn cached(&self, name: HubName) -> Option<(Vec<Offer>, Choice, Work)> {
        let snapshots = self.cache.snapshots(name.repository, name.revision());
        snapshots.into_iter().filter(|snapshot| snapshot.is_of(name.revision())).find_map(|snapshot| {
            let (choice, offers) = (snapshot.choose(name.quant).ok()?, snapshot.offers());
            if let Some(path) = snapshot.ready(&choice) {
                return Some((offers, choice, Work::None(path)));
            }
            let is_theirs = snapshot.layout == Layout::HuggingFace;
            (choice == Choice::Checkpoint && is_theirs && snapshot.has_whole_checkpoint()).then(|| {
                (offers, choice, Work::Convert(Box::new(Conversion::of_snapshot(snapshot, name.revision()))))
            })
        })
    }
}

impl Located {
    /// The GGUF file, if it needs neither a download nor a conversion.
    pub fn path(&self) -> Option<&Path> {
        if let Work::None(path) = &self.work { Some(path) } else { None }
    }

    /// The commit that a download would fetch.
    pub fn commit(&self) -> Option<&str> {
        if let Work::Download(download) = &self.work { Some(&download.commit) } else { None }
    }

    /// A repository's GGUF models, as far as the cache or the hub has told.
    pub fn offers(&self) -> &[Offer] {
        &self.offers
    }

    pub fn download_bytes(&self) -> u64 {
        let own_bytes = if let Work::Download(download) = &self.work { download.missing_bytes() } else { 0 };
        own_bytes + self.projector.as_ref().map_or(0, |projector| projector.download_bytes())
    }

    /// Downloads and converts no weights, and writes nothing to the cache.
    pub fn headers(&self) -> Result<Headers> {
        let mut headers = match &self.work {
            Work::None(path) => Headers::of_file(path),
            Work::Convert(conversion) => conversion.headers()?,
            Work::Download(download) => download.headers()?,
        };
        headers.projector = self.projector.as_ref().map(|own| own.headers().map(Box::new)).transpose()?;
        Ok(headers)
    }

    /// Downloads the projector, if one was located and is missing, and returns its file. Call it before `fetch`.
    pub fn fetch_projector(&mut self) -> Result<Option<PathBuf>> {
        self.projector.take().map(|projector| projector.fetch()).transpose()
    }

    /// Downloads and converts what is missing, and returns the GGUF file or its first shard.
    pub fn fetch(self) -> Result<PathBuf> {
        match self.work {
            Work::None(path) => Ok(path),
            Work::Convert(conversion) => conversion.run(&self.cache),
            Work::Download(download) => download.run(&self.cache),
        }
    }
}
