//! The pictures in a conversation: which of them the model sees, and their tokens in the prompt.
//!
//! A picture is *new* if it is in the user's message or in the tools' results that the conversation ends with. A bad new
//! picture is refused. An agent cannot take an older one out of its history, so there the model reads the cause, and the
//! conversation goes on.

use std::mem::replace;
use std::sync::Arc;

use prost::Message as _;
use terrace_interface::Picture;
use terrace_text::{CancellationToken, Encoded, Part, THINK};

use super::cancel::cancellable;
use super::model::Model;
use super::store::Conversation;
use super::vision::{Opened, Vision};
use crate::error::Error;
use crate::v1::generate_request::Input;
use crate::v1::part::Kind;
use crate::v1::{self, Role};
use crate::{budget, limits};

/// Past the limit, the oldest pictures are left out this many at a time. So the prompt's start changes seldom, and
/// stays in the prefix cache.
const OMITTED_AT_ONCE: usize = 64;

/// What a chat's prompt needs beside the chat: the stored conversation that it continues, and the pictures of both.
#[derive(Default)]
pub struct Album {
    pub earlier: Conversation,
    /// One for each picture's part, in order. The parts stay in their messages, empty.
    pictures: Vec<Opened>,
    /// How many of them are the stored conversation's.
    stored: usize,
    /// For each new picture, which are the last: the call whose result has it, or nothing.
    new_calls: Vec<String>,
}

impl Album {
    pub async fn of_input(model: &Arc<Model>, input: &mut Input) -> Result<Self, Error> {
        let Input::Chat(chat) = input else { return Ok(Self::default()) };
        Self::gather(model, chat, model.engine.limits().context_tokens).await
    }

    /// Takes the pictures out of `chat`, and checks them. None is decoded if their tokens alone reach `limit_tokens`.
    pub async fn gather(model: &Arc<Model>, chat: &mut v1::Chat, limit_tokens: usize) -> Result<Self, Error> {
        let earlier = match chat.previous_response_id.as_str() {
            "" => Conversation::default(),
            id => model.store.get(id).map_err(|_| Error::PreviousNotStored(id.into()))?,
        };
        // A small body can continue a large conversation, whose text is copied for the template and again as the prompt.
        budget::hold(2 * earlier.text_bytes())?;
        let Some(vision) = &model.vision else { return Ok(Self { earlier, ..Self::default() }) };
        let (mut whole, shared, mut album) =
            (std::mem::take(chat), vision.clone(), Self { earlier, ..Self::default() });
        (*chat, album) = cancellable(model, move |model, cancel| {
            album.open(model, &shared, &mut whole, cancel)?;
            Ok((whole, album))
        })
        .await?;
        (album.first_new()..album.pictures.len()).try_for_each(|index| album.refuse_if_bad(index))?;
        let tokens = album.pictures.iter().flatten().map(|file| file.grid.tokens()).sum();
        if tokens >= limit_tokens {
            return Err(Error::Overflow { tokens, context_tokens: limit_tokens, is_exact: false });
        }
        // The new ones come first, for a quick refusal.
        for index in (album.first_new()..album.pictures.len()).chain(album.stored..album.first_new()) {
            if let Ok(file) = album.pictures[index].clone() {
                album.pictures[index] = vision.check(file).await?;
                album.refuse_if_bad(index)?;
            }
        }
        Ok(album)
    }

    /// Reads headers only, and none of a picture that is left out.
    fn open(
        &mut self,
        model: &Model,
        vision: &Vision,
        chat: &mut v1::Chat,
        cancel: &CancellationToken,
    ) -> Result<(), Error> {
        let (first_new_message, mut own) = (first_new_message(&chat.messages), Vec::new());
        for (index, message) in chat.messages.iter_mut().enumerate() {
            hide_pictures_in_reasoning(message);
            for kind in message.parts.iter_mut().filter_map(picture_mut) {
                own.push(replace(kind, Kind::Image(Vec::new())));
                if index >= first_new_message {
                    self.new_calls.push(format!("{:.100}", message.tool_call_id));
                }
            }
        }
        limits::check("pictures in the latest turn", self.new_calls.len(), limits::PICTURES)?;
        model.check_text_bytes(chat.encoded_len())?;
        if !own.is_empty() {
            // The parsed chat will wait outside its lane, which has accounted for it so far.
            budget::hold(
                chat.messages.iter().map(|message| size_of_val(message) + size_of_val(&*message.parts)).sum(),
            )?;
        }
        self.pictures = self.earlier.pictures();
        self.stored = self.pictures.len();
        let count = self.stored + own.len();
        let excess = count.saturating_sub(limits::PICTURES);
        let omitted = excess.next_multiple_of(OMITTED_AT_ONCE).min(count - self.new_calls.len());
        let too_old = || Err(format!("is among the oldest of more than {} pictures", limits::PICTURES));
        self.pictures.iter_mut().take(omitted).for_each(|picture| *picture = too_old());
        for kind in own {
            if cancel.is_cancelled() {
                return Err(terrace_text::Error::Cancelled.into());
            }
            self.pictures.push(if self.pictures.len() < omitted { too_old() } else { vision.open(kind) });
        }
        Ok(())
    }

    fn first_new(&self) -> usize {
        self.pictures.len() - self.new_calls.len()
    }

    fn refuse_if_bad(&self, index: usize) -> Result<(), Error> {
        let (Err(cause), Some(new)) = (&self.pictures[index], index.checked_sub(self.first_new())) else {
            return Ok(());
        };
        let place = match self.new_calls[new].as_str() {
            "" => String::new(),
            call => format!(", in the result of the call {call},"),
        };
        Err(Error::Invalid(format!(
            "picture {} of {} in the latest turn{place} {cause}",
            new + 1,
            self.new_calls.len()
        )))
    }

    /// The chat's own pictures, for the store.
    pub fn own(&self) -> Vec<Opened> {
        self.pictures[self.stored..].into()
    }

    /// What the template gets for each picture. It has none for a model that cannot see.
    pub fn parts(&self) -> impl Iterator<Item = Part> {
        self.pictures.iter().map(|picture| match picture {
            Ok(_) => Part::Picture,
            Err(cause) => Part::Text(format!("[image omitted: it {cause}]")),
        })
    }

    /// Repeats each picture's one token in the prompt for all that it has.
    pub fn expand(&self, model: &Model, prompt: &mut Encoded) -> Result<Vec<Picture>, Error> {
        let files = Vec::from_iter(self.pictures.iter().flatten());
        let Some(vision) = model.vision.as_ref().filter(|_| !files.is_empty()) else { return Ok(Vec::new()) };
        let places = Vec::from_iter((0..prompt.tokens.len()).filter(|&at| prompt.tokens[at] == vision.token));
        if places.len() != files.len() {
            let (shown, all) = (places.len(), files.len());
            return Err(terrace_text::Error::Template(format!("it shows {shown} pictures, not {all}")).into());
        }
        let (mut pictures, mut added) = (Vec::new(), 0);
        for (place, file) in places.into_iter().zip(files) {
            let (start, more) = (place + added, file.grid.tokens() - 1);
            prompt.tokens.splice(start..start, std::iter::repeat_n(vision.token, more));
            prompt.turn_boundaries.iter_mut().filter(|at| **at > start).for_each(|at| *at += more);
            pictures.push(Picture { start, grid: file.grid, hash: file.hash, source: file.clone() });
            added += more;
        }
        Ok(pictures)
    }
}

fn picture_mut(part: &mut v1::Part) -> Option<&mut Kind> {
    part.kind.as_mut().filter(|kind| matches!(kind, Kind::Image(_) | Kind::ImageUrl(_)))
}

pub fn replace_by_placeholders(parts: &mut [v1::Part]) {
    parts.iter_mut().filter_map(picture_mut).for_each(|kind| *kind = Kind::Unreadable("image".into()));
}

/// System messages do not count. Nor does a last one of the assistant without calls, which is the start of its answer.
fn first_new_message(messages: &[v1::Message]) -> usize {
    let is_prefill = |last: &v1::Message| last.role() == Role::Assistant && last.tool_calls.is_empty();
    let finished = &messages[..messages.len() - usize::from(messages.last().is_some_and(is_prefill))];
    let mut backwards =
        finished.iter().map(v1::Message::role).enumerate().rev().filter(|&(_, role)| role != Role::System);
    match backwards.next() {
        Some((last, Role::User)) => last,
        Some((last, Role::Tool)) => {
            backwards.take_while(|&(_, role)| role == Role::Tool).last().map_or(last, |(first, _)| first)
        }
        _ => messages.len(),
    }
}

/// Qwen's templates drop an earlier answer's reasoning, so a picture there would have no place in the prompt.
fn hide_pictures_in_reasoning(message: &mut v1::Message) {
    let ends_reasoning =
        |part: &v1::Part| matches!(&part.kind, Some(Kind::Text(text)) if text.contains(THINK.close));
    if message.role() == Role::Assistant
        && let Some(end) = message.parts.iter().position(ends_reasoning)
    {
        replace_by_placeholders(&mut message.parts[..end]);
    }
}
