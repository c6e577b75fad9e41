//! What is checked before a download, from the model's headers alone: that Terrace supports the model, and that
//! this machine's memory holds it.

use anyhow::{Context, Result, anyhow, ensure};
use terrace_engine::{Bytes, Estimate, Hardware, PleIo, Settings, estimate};
use terrace_fetch::{Error as FetchError, Headers, Library, Located};
use terrace_model::{Model, Problem};
use terrace_text::Text;
use tokio::task::spawn_blocking;

use crate::hardware::{self, Memory};

/// Runs `find` on the library, with projectors if the settings want one and name none.
pub async fn locate(
    settings: &Settings,
    find: impl Fn(&Library) -> Result<Located, FetchError> + Send + 'static,
) -> Result<Located> {
    let (library, wants_projector) = (Library::from_env(&settings.cache_dir), settings.lacks_projector());
    spawn_blocking(move || {
        let located = find(&library.clone().with_projectors(wants_projector));
        if let Err(FetchError::NoProjector(_)) = located {
            check_architecture_sees(&find(&library)?.headers()?)?;
        }
        Ok(located?)
    })
    .await?
}

/// Nobody should be sent to find a projector for a model that cannot use one.
fn check_architecture_sees(headers: &Headers) -> Result<()> {
    match Model::open(headers.path()).and_then(|model| model.check_can_see()) {
        Err(error) if matches!(error.problem, Problem::NoVision { .. }) => {
            Err(reworded(headers, &error.into()))
        }
        _ => Ok(()),
    }
}

/// Hands `located` back if its download is worth making, or if it needs none.
pub async fn check(name: &str, located: Located, settings: &Settings, memory: Memory) -> Result<Located> {
    if located.download_bytes() == 0 {
        return Ok(located);
    }
    let (located, headers) =
        spawn_blocking(move || located.headers().map(|headers| (located, headers))).await??;
    let (model, settings) =
        open(&headers, settings.clone()).with_context(|| format!("{name} was not downloaded"))?;
    // Only the projector is missing.
    if located.path().is_some() {
        return Ok(located);
    }
    let hardware = hardware::detect(&settings, memory).await;
    fit(&model, &settings, &hardware).map_err(|error| {
        anyhow!("{name} was not downloaded: {error:#}; see `terrace plan`, or take it anyway with `terrace models pull --force`")
    })?;
    Ok(located)
}

/// Opens the model and its tokenizer as `serve` would, and returns the settings with `--mtp auto` settled.
pub fn open(headers: &Headers, mut settings: Settings) -> Result<(Model, Settings)> {
    // The temporary folder may refuse direct reads, which says nothing about the cache.
    (settings.model, settings.ple_io) = (headers.path().to_owned(), PleIo::Cached);
    settings.mmproj = headers.projector.as_ref().map(|own| own.path().to_owned()).or(settings.mmproj);
    let opened = settings.open_model().and_then(|model| {
        let text = Text::from_gguf(model.gguf(), None)?;
        model.projector().map(|_| text.picture_token()).transpose()?;
        Ok(model)
    });
    Ok((opened.map_err(|error| reworded(headers, &error))?, settings))
}

pub fn reworded(headers: &Headers, error: &anyhow::Error) -> anyhow::Error {
    anyhow!(headers.reword(&format!("{error:#}")))
}

/// A model that is here already may run with experts left in its file, but that is too slow to download one for.
fn fit(model: &Model, settings: &Settings, hardware: &Hardware) -> Result<()> {
    let Estimate { file_bytes, .. } = estimate(settings, model, hardware)?;
    ensure!(file_bytes == 0, "{} of its experts would fit in neither VRAM nor RAM", Bytes(file_bytes));
    Ok(())
}
