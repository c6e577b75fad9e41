//! A model with its running engine: fetches the model, starts the workers, and stops them.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use terrace_api::{PictureSizing, Service};
use terrace_engine::{EngineHandle, Settings};
use tokio::task::spawn_blocking;
use tracing::info;

use crate::chat_template::{self, TemplateFile};
use crate::flags::EngineFlags;
use crate::hardware::{self, Memory};
use crate::preflight;
use crate::signals::Signals;

pub struct Session {
    pub engine: Arc<EngineHandle>,
    pub service: Service,
}

impl Session {
    /// Fetches and opens the model, and sets the workers loading. The caller must stop the engine. Until
    /// this returns there is no worker, so it may be dropped.
    pub async fn start(source: &str, template: Option<&Path>, mut settings: Settings) -> Result<Self> {
        let template = template.map(TemplateFile::read).transpose()?;
        let (name, source) = (model_name(source), source.to_owned());
        let located = preflight::locate(&settings, move |library| library.locate(&source)).await?;
        let mut located = preflight::check(&name, located, &settings, Memory::Free).await?;
        let open = move || {
            if let Some(path) = located.fetch_projector()? {
                info!("the vision tower is from {}", path.display());
                settings.mmproj = Some(path);
            }
            settings.model = located.fetch()?;
            let model = settings.open_model()?;
            settings.helpful_cores = hardware::helpful_cores(&settings, model.spec());
            let text = chat_template::open_text(model.gguf(), template.as_ref())?;
            anyhow::Ok((settings, Arc::new(model), text))
        };
        let (settings, model, text) = spawn_blocking(open).await??;
        let sizing = model.projector().map(|projector| PictureSizing {
            token_pixels: projector.tower.token_pixels(),
            least_pixels: projector.least_pixels,
            most_tokens: settings.image_max_tokens,
        });
        let vision = sizing.zip(sizing.map(|_| text.picture_token()).transpose()?);
        let engine = EngineHandle::start(settings, model)?;
        let mut service = Service::new(engine.clone(), text, name);
        if let Some((sizing, token)) = vision {
            service = service.with_vision(sizing, token);
        }
        Ok(Self { engine, service })
    }

    /// Runs `work` once the workers are ready, and stops them however it ends.
    pub async fn scope(
        flags: &EngineFlags,
        work: impl AsyncFnOnce(&Self, &mut Signals) -> Result<()>,
    ) -> Result<()> {
        let mut signals = Signals::catch()?;
        let session = signals
            .interrupt(Self::start(&flags.model, flags.chat_template.as_deref(), flags.settings()?))
            .await?;
        let outcome = match signals.interrupt(session.engine.ready()).await {
            Ok(()) => work(&session, &mut signals).await,
            failure => failure,
        };
        // If the engine gave up, its reason explains the work's failure too.
        session.engine.stop(Duration::ZERO).await.and(outcome)
    }
}

/// What clients call the model: a repository as it was typed, a file without its folder and extension.
fn model_name(source: &str) -> String {
    let path = Path::new(source);
    let local = path.exists().then(|| if path.is_dir() { path.file_name() } else { path.file_stem() });
    local.flatten().map_or_else(|| source.to_owned(), |name| name.to_string_lossy().into_owned())
}
