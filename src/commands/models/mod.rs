//! `terrace models`: the models in the caches, and on the hub.

mod show;

use anyhow::Result;
use clap::{Args, Subcommand, ValueHint};
use terrace_engine::Bytes;
use terrace_fetch::{CachedModel, Library, State};
use tokio::task::spawn_blocking;
use tracing::info;

use crate::directories::Directories;
use crate::flags::EngineFlags;
use crate::hardware::Memory;
use crate::signals::Signals;
use crate::{preflight, terminal};

#[derive(Debug, Subcommand)]
pub enum Models {
    /// List the models in Terrace's cache and in Hugging Face's
    List(List),
    /// Download a model or update it, and print its file's path
    ///
    /// Before the download, its headers are checked: the architecture, the tensor types, and whether it fits
    /// the disk and, with the flags given here, this machine's memory.
    #[command(allow_negative_numbers = true)]
    Pull(Box<Pull>),
    /// Describe a model from its headers alone, and say whether Terrace runs it
    Show(show::Show),
    /// Delete models from Terrace's cache
    Rm(Remove),
}

impl Models {
    pub async fn run(self) -> Result<()> {
        match self {
            Self::List(command) => command.run().await,
            Self::Pull(command) => Signals::catch()?.interrupt(command.run()).await,
            Self::Show(command) => Signals::catch()?.interrupt(command.run()).await,
            Self::Rm(command) => command.run().await,
        }
    }
}

#[derive(Args, Debug)]
pub struct List {
    /// Print the list as JSON, with each model's files
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    directories: Directories,
}

impl List {
    async fn run(self) -> Result<()> {
        let models = Library::from_env(&self.directories.cache()?).list();
        if self.json {
            return terminal::print_json(&models).await;
        }
        let width = models.iter().map(|model| model.name.len()).fold("MODEL".len(), usize::max);
        let row = |name: &str, size: &str, commit: &str, note: &str| {
            format!("{name:<width$}  {size:>10}  {commit:<7}  {note}").trim_end().to_owned() + "\n"
        };
        let rows = models.iter().map(|model| {
            row(
                &model.name,
                &Bytes(model.bytes).to_string(),
                model.short_commit().unwrap_or("-"),
                note(model),
            )
        });
        terminal::print(row("MODEL", "SIZE", "COMMIT", "NOTE") + &rows.collect::<String>()).await
    }
}

fn note(model: &CachedModel) -> &'static str {
    match (model.state, model.in_hugging_face_cache) {
        (State::Ready, false) => "",
        (State::Partial, false) => "incomplete",
        (State::Ready, true) => "in Hugging Face's cache",
        (State::Partial, true) => "in Hugging Face's cache, incomplete",
        (State::Unconverted, _) => "in Hugging Face's cache, to be converted",
    }
}

#[derive(Args, Debug)]
pub struct Pull {
    /// The model, written as for --model [default: that of --model or --config]
    #[arg(value_name = "MODEL", value_hint = ValueHint::AnyPath, conflicts_with = "model")]
    name: Option<String>,

    /// Download it even if Terrace cannot run it on this machine
    #[arg(long)]
    force: bool,

    #[command(flatten)]
    engine: EngineFlags,
}

impl Pull {
    async fn run(self) -> Result<()> {
        let (name, settings) =
            (self.name.unwrap_or_else(|| self.engine.model.clone()), self.engine.settings()?);
        let source = name.clone();
        let mut located = preflight::locate(&settings, move |library| library.locate_latest(&source)).await?;
        if !self.force {
            // A service may be holding the memory now, which this model would have in its place.
            located = preflight::check(&name, located, &settings, Memory::Total).await?;
        }
        if let Some(commit) = located.commit() {
            info!("{name} is at commit {commit}; {} to download", Bytes(located.download_bytes()));
        }
        let path = spawn_blocking(move || located.fetch_projector().and_then(|_| located.fetch())).await??;
        terminal::print(format!("{}\n", path.display())).await
    }
}

#[derive(Args, Debug)]
pub struct Remove {
    /// As `terrace models list` names them. A checkpoint's folder stands for its conversion, and is itself kept
    #[arg(value_name = "MODEL", value_hint = ValueHint::AnyPath, required = true)]
    names: Vec<String>,

    /// Let a repository's name stand for all of its cached models
    #[arg(long)]
    all: bool,

    #[command(flatten)]
    directories: Directories,
}

impl Remove {
    async fn run(self) -> Result<()> {
        let library = Library::from_env(&self.directories.cache()?);
        for name in &self.names {
            for model in library.remove(name, self.all)? {
                terminal::print(format!("deleted {} ({})\n", model.name, Bytes(model.bytes))).await?;
            }
        }
        Ok(())
    }
}
