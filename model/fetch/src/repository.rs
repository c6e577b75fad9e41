//! A Hugging Face repository's folder in the cache: its listing, the files fetched from it, and its
//! converted checkpoint.

use std::path::PathBuf;

use crate::choice::{Choice, choose};
use crate::download::download;
use crate::error::{Error, Result};
use crate::hub::{Hub, RemoteFile};
use crate::{convert, files};

/// No file of a repository can take this name, since those that start with a dot are skipped.
const LISTING: &str = ".listing.json";

pub(crate) struct Repository<'a> {
    hub: &'a Hub,
    name: &'a str,
    directory: PathBuf,
    /// As it was when the cached files were fetched.
    listing: Vec<RemoteFile>,
}

impl<'a> Repository<'a> {
    pub(crate) fn new(hub: &'a Hub, name: &'a str, directory: PathBuf) -> Self {
        let listing = files::read_json(&directory.join(LISTING)).unwrap_or_default();
        Self { hub, name, directory, listing }
    }

    pub(crate) fn resolve(self, quant: Option<&str>) -> Result<PathBuf> {
        if let Some(path) = self.cached(quant) {
            return Ok(path);
        }
        let latest = Self { listing: self.hub.list(self.name)?, directory: self.directory.clone(), ..self };
        let choice = latest.choose(quant)?;
        let _lock = files::lock(&self.directory)?;
        latest.replace(&Self::new(self.hub, self.name, self.directory))?;
        match choice {
            Choice::Gguf(shards) => latest.fetch_all(&shards).map(|()| latest.directory.join(&shards[0])),
            Choice::Checkpoint => latest.fetch_checkpoint(),
        }
    }

    fn choose(&self, quant: Option<&str>) -> Result<Choice> {
        let names: Vec<_> = self.listing.iter().map(|file| file.path.as_str()).collect();
        choose(self.name, &names, quant)
    }

    fn cached(&self, quant: Option<&str>) -> Option<PathBuf> {
        match self.choose(quant).ok()? {
            Choice::Gguf(shards) => {
                let is_whole = |name: &String| self.find(name).is_ok_and(|file| self.has(file));
                shards.iter().all(is_whole).then(|| self.directory.join(&shards[0]))
            }
            Choice::Checkpoint => {
                Some(self.converted()).filter(|path| convert::is_current(path, &self.stamp()))
            }
        }
    }

    /// Drops what has changed since the `earlier` listing, so that no model mixes two revisions.
    fn replace(&self, earlier: &Self) -> Result<()> {
        for file in earlier.listing.iter().filter(|file| !self.listing.contains(file)) {
            let path = self.directory.join(&file.path);
            files::remove(&files::partial(&path))?;
            files::remove(&path)?;
        }
        let json = serde_json::to_vec(&self.listing).expect("a listing is plain data");
        files::write(&self.directory.join(LISTING), &json)
    }

    fn fetch_checkpoint(&self) -> Result<PathBuf> {
        let (target, stamp) = (self.converted(), self.stamp());
        if convert::is_current(&target, &stamp) {
            return Ok(target);
        }
        let small: Vec<_> = convert::SMALL_FILES.into_iter().filter(|name| self.find(name).is_ok()).collect();
        self.fetch_all(&small)?;
        // This also refuses an unsupported model, before its weights are downloaded.
        let weights = convert::weight_files(&self.directory)?;
        self.fetch_all(&weights)?;
        convert::convert(&self.directory, self.model_name(), &stamp, &target)?;
        weights.iter().try_for_each(|name| files::remove(&self.directory.join(name)))?;
        Ok(target)
    }

    fn fetch_all(&self, names: &[impl AsRef<str>]) -> Result<()> {
        let wanted = names.iter().map(|name| self.find(name.as_ref())).collect::<Result<Vec<_>>>()?;
        let mut lacking = wanted.into_iter().filter(|file| !self.has(file));
        lacking.try_for_each(|file| download(self.hub, self.name, file, &self.directory.join(&file.path)))
    }

    fn find(&self, name: &str) -> Result<&RemoteFile> {
        let missing = || Error::NotInRepository { repository: self.name.to_owned(), file: name.to_owned() };
        self.listing.iter().find(|file| file.path == name).ok_or_else(missing)
    }

    fn has(&self, file: &RemoteFile) -> bool {
        self.directory.join(&file.path).metadata().is_ok_and(|local| local.len() == file.size)
    }

    fn model_name(&self) -> &str {
        self.name.split_once('/').map_or(self.name, |(_, name)| name)
    }

    fn converted(&self) -> PathBuf {
        convert::target(&self.directory, self.model_name())
    }

    /// Identifies the revision of the checkpoint.
    fn stamp(&self) -> String {
        let sources = self.listing.iter().filter(|file| convert::is_source(&file.path));
        files::sha256(sources.map(|file| file.oid.as_str()).collect::<String>().as_bytes())
    }
}
