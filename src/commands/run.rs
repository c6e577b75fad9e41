//! `terrace run`.

use std::io::{self, IsTerminal, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, ValueHint};
use terrace_api::v1::generate_request::Input;
use terrace_api::v1::part::Kind;
use terrace_api::v1::{Message, Part, Role};
use terrace_picture::MOST_FILE_BYTES;
use tracing::warn;

use super::answer::AnswerFlags;
use crate::flags::EngineFlags;
use crate::session::Session;
use crate::terminal;

#[derive(Args, Debug)]
pub struct Run {
    /// What to ask. Stdin is read in place of a `-`, or when there is no prompt
    ///
    /// For example: terrace run "Sum this up:" - < notes.txt
    prompt: Vec<String>,

    /// Continue the prompt as it is, without the model's chat template
    #[arg(long, conflicts_with = "system")]
    raw: bool,

    /// A picture to ask about: PNG, JPEG, WebP or GIF. It turns --vision on, and may be given several times
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath, conflicts_with = "raw")]
    image: Vec<PathBuf>,

    #[command(flatten)]
    answer: AnswerFlags,
    #[command(flatten)]
    pub engine: EngineFlags,
}

impl Run {
    pub async fn run(mut self) -> Result<()> {
        let pictures: Vec<_> = self.image.iter().map(|path| read_picture(path)).collect::<Result<_>>()?;
        self.engine.vision |= !pictures.is_empty();
        let prompt = self.read_prompt().await?;
        ensure!(!prompt.trim().is_empty(), "the prompt is empty: give it as an argument, or on stdin");
        Session::scope(&self.engine, async |session, signals| {
            let input = match (self.raw, session.service.has_chat_template()) {
                (true, _) => Input::Prompt(prompt),
                _ if !pictures.is_empty() => {
                    let parts = pictures
                        .into_iter()
                        .chain([Kind::Text(prompt)])
                        .map(|kind| Part { kind: Some(kind) });
                    self.answer.chat(&[Message { parts: parts.collect(), ..Message::new(Role::User, "") }])
                }
                (false, true) => self.answer.chat(&[Message::new(Role::User, &prompt)]),
                (false, false) => {
                    warn!("the model has no chat template, so it continues the prompt alone, as with --raw");
                    Input::Prompt(prompt)
                }
            };
            signals.interrupt(self.answer.stream(&session.into(), input, &mut String::new())).await
        })
        .await
    }

    async fn read_prompt(&self) -> Result<String> {
        if self.prompt.is_empty() && io::stdin().is_terminal() {
            bail!("there is no prompt: try `terrace run \"Why is the sky blue?\"`, or `terrace chat`");
        }
        if self.prompt.is_empty() {
            return terminal::read_to_end().await;
        }
        let mut parts = Vec::new();
        for words in self.prompt.chunk_by(|a, b| a != "-" && b != "-") {
            parts.push(if words == ["-"] { terminal::read_to_end().await? } else { words.join(" ") });
        }
        Ok(parts.join("\n\n"))
    }
}

/// Checks it before the model is loaded.
fn read_picture(path: &Path) -> Result<Kind> {
    let mut bytes = Vec::new();
    let read = std::fs::File::open(path)
        .and_then(|file| file.take(MOST_FILE_BYTES as u64 + 1).read_to_end(&mut bytes));
    read.with_context(|| format!("cannot read {}", path.display()))?;
    terrace_picture::check(&bytes)
        .map_err(|error| anyhow::anyhow!("the picture {} {error}", path.display()))?;
    Ok(Kind::Image(bytes))
}
