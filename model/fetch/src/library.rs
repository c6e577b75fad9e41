//! Finds what a model's name stands for, and what it takes to get it.

use std::path::{Path, PathBuf};

use crate::cache::Cache;
use crate::choice::{Choice, choose, choose_projector};
use crate::conversion::Conversion;
use crate::download::Download;
use crate::error::Result;
use crate::headers::Headers;
use crate::hub::Hub;
use crate::inventory::{self, CachedModel};
use crate::name::{HubName, Name};
use crate::snapshot::{Layout, Offer};
use crate::{files, hf_home};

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

    /// Deletes a model from Terrace's cache, and returns what it deleted. With `all`, a repository's name
    /// without a quantization may stand for several models.
    pub fn remove(&self, model: &str, all: bool) -> Result<Vec<CachedModel>> {
        inventory::remove(&self.cache, model, all)
    }

    fn locate_with(&self, model: &str, uses_caches: bool) -> Result<Located> {
        let (offers, work) = match Name::parse(model)? {
            Name::File(path) => (Vec::new(), Work::None(path.to_owned())),
            Name::Folder { path, quant } => (Vec::new(), self.in_folder(&path, quant)?),
            Name::Hub(name) => match uses_caches.then(|| self.cached(name)).flatten() {
                Some(found) => found,
                None => {
                    let download =
                        Download::prepare(&self.hub, &self.cache, name, |all| all.choose(name.quant))?;
                    (download.snapshot.offers(), Work::Download(Box::new(download)))
                }
            },
        };
        let located = |work, offers| Located { cache: self.cache.clone(), work, offers, projector: None };
        let projector =
            self.with_projectors.then(|| self.projector(model, &work, uses_caches)).transpose()?;
        Ok(Located {
            projector: projector.map(|work| Box::new(located(work, Vec::new()))),
            ..located(work, offers)
        })
    }

    /// `work` is the model's own.
    fn projector(&self, model: &str, work: &Work, uses_caches: bool) -> Result<Work> {
        let file_name =
            if let Work::None(path) = work { path.file_name() } else { Path::new(model).file_name() };
        let like = &file_name.unwrap_or_default().to_string_lossy();
        let folder = match Name::parse(model)? {
            Name::File(path) => path.with_file_name("."),
            Name::Folder { path, .. } => path.to_path_buf(),
            Name::Hub(name) => {
                let choose =
                    |names: &[&str]| choose_projector(name.repository, names, like).map(Choice::Gguf);
                let snapshots = self.cache.snapshots(name.repository, name.revision());
                let cached = snapshots
                    .iter()
                    .filter(|each| uses_caches && each.is_of(name.revision()))
                    .find_map(|each| {
                        each.ready(
                            &choose(&Vec::from_iter(each.names().into_iter().filter(|file| each.has(file))))
                                .ok()?,
                        )
                    });
                let download = || Download::prepare(&self.hub, &self.cache, name, |all| choose(&all.names()));
                return cached.map_or_else(
                    || download().map(Box::new).map(Work::Download),
                    |path| Ok(Work::None(path)),
                );
            }
        };
        let (names, folder) = (files::list(&folder)?, folder.components().as_path());
        // What lies in a folder below belongs to another model.
        let beside = Vec::from_iter(names.iter().map(String::as_str).filter(|name| !name.contains('/')));
        let chosen = choose_projector(&folder.to_string_lossy(), &beside, like)?;
        Ok(Work::None(folder.join(&chosen[0])))
    }

    fn in_folder(&self, folder: &Path, quant: Option<&str>) -> Result<Work> {
        let names = files::list(folder)?;
        let names: Vec<&str> = names.iter().map(String::as_str).collect();
        Ok(match choose(&folder.to_string_lossy(), &names, quant)? {
            Choice::Gguf(shards) => Work::None(folder.join(&shards[0])),
            Choice::Checkpoint => match Conversion::of_folder(&self.cache, folder)? {
                conversion if conversion.is_done() => Work::None(conversion.target),
                conversion => Work::Convert(Box::new(conversion)),
            },
        })
    }

    fn cached(&self, name: HubName) -> Option<(Vec<Offer>, Work)> {
        let snapshots = self.cache.snapshots(name.repository, name.revision());
        snapshots.into_iter().filter(|snapshot| snapshot.is_of(name.revision())).find_map(|snapshot| {
            let (choice, offers) = (snapshot.choose(name.quant).ok()?, snapshot.offers());
            if let Some(path) = snapshot.ready(&choice) {
                return Some((offers, Work::None(path)));
            }
            let is_theirs = snapshot.layout == Layout::HuggingFace;
            (choice == Choice::Checkpoint && is_theirs && snapshot.has_whole_checkpoint()).then(|| {
                (offers, Work::Convert(Box::new(Conversion::of_snapshot(snapshot, name.revision()))))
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
