//! The download of one model from one commit of a repository.

use std::fs;
use std::path::{Path, PathBuf};

use crate::cache::Cache;
use crate::choice::Choice;
use crate::error::{AtPath, Result};
use crate::headers::{HeaderReader, Headers, has_gguf_header};
use crate::hub::{Hub, RemoteFile};
use crate::name::{HubName, without_owner};
use crate::snapshot::{Layout, Snapshot};
use crate::transfer::Transfer;
use crate::{convert, files};

pub(crate) struct Download {
    hub: Hub,
    revision: String,
    pub commit: String,
    /// Where the files go, with the hub's listing.
    pub snapshot: Snapshot,
    /// The repository's snapshots, which may hold some of the same files.
    others: Vec<Snapshot>,
    pub choice: Choice,
}

impl Download {
    /// Asks the hub what `name` stands for now, and lets `choose` pick among its files.
    pub(crate) fn prepare(
        hub: &Hub,
        cache: &Cache,
        name: HubName,
        choose: impl FnOnce(&Snapshot) -> Result<Choice>,
    ) -> Result<Self> {
        let commit = hub.commit(name.repository, name.revision())?;
        let mut snapshot = cache.snapshot(name.repository, &commit);
        snapshot.manifest.listing = hub.list(name.repository, &commit)?;
        let choice = choose(&snapshot)?;
        let mut others = cache.snapshots(name.repository, name.revision());
        others.retain(|other| other.files_dir != snapshot.files_dir);
        let download =
            Self { hub: hub.clone(), revision: name.revision().into(), commit, snapshot, others, choice };
        if let Choice::Gguf(shards) = &download.choice {
            download.listed(shards)?;
        }
        Ok(download)
    }

    /// The model's GGUF file, if this commit or another has left the same on this machine.
    pub(crate) fn local_copy(&self) -> Option<PathBuf> {
        self.snapshot.ready(&self.choice).or_else(|| match self.choice {
            Choice::Gguf(_) => None,
            Choice::Checkpoint => {
                let stamp = Some(self.snapshot.checkpoint_stamp());
                self.others
                    .iter()
                    .map(|other| other.converted.clone())
                    .find(|path| convert::source_stamp(path) == stamp)
            }
        })
    }

    /// What the hub has yet to send. Until a checkpoint's index is read, all its safetensors files count.
    pub(crate) fn missing_bytes(&self) -> u64 {
        let files = self.snapshot.manifest.listing.iter().filter(|file| match &self.choice {
            Choice::Gguf(shards) => shards.contains(&file.path),
            Choice::Checkpoint => convert::is_source(&file.path),
        });
        if self.local_copy().is_some() { 0 } else { files.map(|file| self.missing_bytes_of(file)).sum() }
    }

    pub(crate) fn headers(&self) -> Result<Headers> {
        if let Some(path) = self.local_copy() {
            return Ok(Headers::of_file(&path));
        }
        Headers::make(&self.snapshot.repository, |dir| {
            let mut reader = HeaderReader::default();
            let mut read = |names: &[String], has_header| {
                self.listed(names)?.into_iter().try_for_each(|file| {
                    let path = dir.join(&file.path);
                    reader.read(self.transfer(file, &path)?, &path, file.size, has_header)
                })
            };
            match &self.choice {
                Choice::Gguf(shards) => read(shards, has_gguf_header).map(|()| dir.join(&shards[0])),
                Choice::Checkpoint => {
                    let weights = self.weight_files(dir, |names| read(names, |_| false))?;
                    read(&weights, convert::has_safetensors_header)?;
                    convert::header_only(dir, self.model_name(), dir)
                }
            }
        })
    }

    /// Fails before any weights are fetched if the disk has too little room.
    pub(crate) fn run(self, cache: &Cache) -> Result<PathBuf> {
        let _lock = cache.lock(&self.snapshot)?;
        // The manifest comes first, so that a download that is cut short can be listed and continued.
        cache.pin(&self.snapshot, &self.revision)?;
        match &self.choice {
            Choice::Gguf(shards) => self.fetch(shards, 0).map(|()| self.snapshot.path(&shards[0])),
            Choice::Checkpoint => self.fetch_and_convert().map(|()| self.snapshot.converted.clone()),
        }
    }

    fn fetch_and_convert(&self) -> Result<()> {
        let Snapshot { files_dir, converted, .. } = &self.snapshot;
        if let Some(copy) = self.local_copy() {
            return if copy == *converted { Ok(()) } else { files::link(&copy, converted) };
        }
        let weights = self.weight_files(files_dir, |names| self.fetch(names, 0))?;
        let weight_bytes = self.listed(&weights)?.iter().map(|file| file.size).sum();
        self.fetch(&weights, convert::most_converted_bytes(weight_bytes))?;
        convert::convert(files_dir, self.model_name(), &self.snapshot.checkpoint_stamp(), converted)?;
        weights.iter().try_for_each(|name| files::remove(&self.snapshot.path(name)))
    }

    /// Has `get` put a checkpoint's small files into `dir`, and returns the names of its weights' files. The
    /// configuration is checked first, since a tokenizer alone may be 30 MB.
    fn weight_files(&self, dir: &Path, mut get: impl FnMut(&[String]) -> Result<()>) -> Result<Vec<String>> {
        get(&[convert::CONFIG.to_owned()])?;
        convert::check_config(dir)?;
        let others = convert::SMALL_FILES.into_iter().filter(|&name| name != convert::CONFIG);
        get(&others.filter(|name| self.snapshot.listed(name).is_ok()).map(String::from).collect::<Vec<_>>())?;
        convert::weight_files(dir)
    }

    /// Brings these files into the snapshot, if the disk has room for them and for `extra_bytes`.
    fn fetch(&self, names: &[String], extra_bytes: u64) -> Result<()> {
        let wanted = self.listed(names)?;
        let missing_bytes: u64 = wanted.iter().map(|file| self.missing_bytes_of(file)).sum();
        files::require_room(&self.snapshot.files_dir, missing_bytes + extra_bytes)?;
        for file in wanted.into_iter().filter(|file| !self.snapshot.has(&file.path)) {
            let target = self.snapshot.path(&file.path);
            if let Some(copy) = self.whole_copy(file) {
                files::link(&copy, &target)?;
                continue;
            }
            let partial = files::partial(&target);
            if let Some(begun) = self.partial_copy(file) {
                files::create_parent(&partial)?;
                fs::rename(&begun, &partial).at(&begun)?;
            }
            files::publish(self.transfer(file, &partial)?.finish()?, &target)?;
        }
        Ok(())
    }

    fn missing_bytes_of(&self, file: &RemoteFile) -> u64 {
        let begun_bytes = self.partial_copy(file).and_then(|path| files::size(&path)).unwrap_or(0);
        if self.whole_copy(file).is_some() { 0 } else { file.size.saturating_sub(begun_bytes) }
    }

    /// Where each snapshot, this one first, would keep a file with this content.
    fn places(&self, file: &RemoteFile) -> impl Iterator<Item = (Layout, PathBuf)> {
        [&self.snapshot].into_iter().chain(&self.others).flat_map(move |snapshot| {
            let same =
                snapshot.manifest.listing.iter().filter(|other| other.content_id() == file.content_id());
            same.map(|other| (snapshot.layout, snapshot.path(&other.path)))
        })
    }

    fn whole_copy(&self, file: &RemoteFile) -> Option<PathBuf> {
        self.places(file).map(|(_, path)| path).find(|path| files::size(path) == Some(file.size))
    }

    fn partial_copy(&self, file: &RemoteFile) -> Option<PathBuf> {
        let ours = self.places(file).filter(|(layout, _)| *layout != Layout::HuggingFace);
        ours.map(|(_, path)| files::partial(&path)).find(|path| path.exists())
    }

    fn listed(&self, names: &[String]) -> Result<Vec<&RemoteFile>> {
        names.iter().map(|name| self.snapshot.listed(name)).collect()
    }

    fn transfer<'a>(&'a self, file: &'a RemoteFile, path: &Path) -> Result<Transfer<'a>> {
        Transfer::open(
            &self.hub,
            self.hub.file_url(&self.snapshot.repository, &self.commit, file),
            file,
            path,
        )
    }

    fn model_name(&self) -> &str {
        without_owner(&self.snapshot.repository)
    }
}
