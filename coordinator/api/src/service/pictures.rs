//! The pictures in a conversation: checks them, and gives them their tokens in the prompt.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use base64::{Engine, alphabet};
use terrace_interface::{Picture, PictureHash};
use terrace_picture::{PictureFile, Sizing};
use terrace_text::{CancellationToken, Encoded, Part};

use crate::error::Error;
use crate::v1::part::Kind;
use crate::{budget, limits, v1};

/// The verdicts on this many pictures are remembered.
const MOST_VERDICTS: usize = 4096;
const BASE64: GeneralPurpose = GeneralPurpose::new(
    &alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

/// What a service with a vision tower knows about pictures.
pub struct Vision {
    sizing: Sizing,
    /// Stands for a picture in a prompt.
    token: u32,
    /// Finding damage takes a whole decoding, and a conversation brings all its pictures with every request.
    verdicts: Mutex<HashMap<PictureHash, Result<(), terrace_picture::Error>>>,
    /// Held while a picture is decoded, which bounds the memory that this takes.
    decoding: Mutex<()>,
}

impl Vision {
    pub fn new(sizing: Sizing, token: u32) -> Self {
        Self { sizing, token, verdicts: Mutex::default(), decoding: Mutex::default() }
    }

    /// The error completes "the picture ...".
    fn open(&self, kind: Kind) -> Result<PictureFile, String> {
        let bytes = match kind {
            Kind::Image(bytes) => bytes,
            Kind::ImageUrl(url) => data_of(&url)?,
            _ => unreachable!("{kind:?} is no picture"),
        };
        let file = PictureFile::open(bytes.into(), self.sizing).map_err(|error| error.to_string())?;
        let verdicts = || self.verdicts.lock().unwrap_or_else(PoisonError::into_inner);
        let known = verdicts().get(&file.hash).cloned();
        let verdict = known.unwrap_or_else(|| {
            let _turn = self.decoding.lock().unwrap_or_else(PoisonError::into_inner);
            let (verdict, mut verdicts) = (file.check(), verdicts());
            if verdicts.len() == MOST_VERDICTS {
                verdicts.clear();
            }
            verdicts.entry(file.hash).or_insert(verdict).clone()
        });
        verdict.map(|()| file).map_err(|error| error.to_string())
    }
}

fn data_of(url: &str) -> Result<Vec<u8>, String> {
    let is_inline = |(head, _): &(&str, &str)| {
        let head = head.trim().to_ascii_lowercase();
        head.starts_with("data:") && head.ends_with("base64")
    };
    let (_, text) = url.split_once(',').filter(is_inline).ok_or(
        "is not in the request: the service fetches no URL and reads no file, so send it in base64, as a data: URL",
    )?;
    // Tools wrap base64 in lines, or use the alphabet for URLs.
    let plain = || text.replace(char::is_whitespace, "").replace('-', "+").replace('_', "/");
    BASE64
        .decode(text)
        .or_else(|_| BASE64.decode(plain()))
        .map_err(|error| format!("is not valid base64: {error}"))
}

fn is_picture(part: &v1::Part) -> bool {
    matches!(part.kind, Some(Kind::Image(_) | Kind::ImageUrl(_)))
}

/// A small file can take long to decode, so a chat that may have pictures does not queue with the small requests.
pub fn announce(vision: Option<&Vision>, chat: &v1::Chat) {
    if vision.is_some() && chat.messages.iter().flat_map(|message| &message.parts).any(is_picture) {
        budget::expect_slow_work();
    }
}

/// For a model that cannot see.
pub fn replace_by_placeholders(messages: &mut [v1::Message]) {
    let parts = messages.iter_mut().flat_map(|message| &mut message.parts);
    parts.filter(|part| is_picture(part)).for_each(|part| part.kind = Some(Kind::Unreadable("image".into())));
}

/// The bytes of these messages that are no pictures.
pub fn text_bytes(messages: &[v1::Message]) -> usize {
    use prost::Message;
    let pictures = messages.iter().flat_map(|message| &message.parts).filter(|part| is_picture(part));
    messages.iter().map(Message::encoded_len).sum::<usize>()
        - pictures.map(Message::encoded_len).sum::<usize>()
}

/// One conversation's pictures, in order.
pub struct Album<'a> {
    vision: Option<&'a Vision>,
    cancel: &'a CancellationToken,
    files: Vec<PictureFile>,
}

impl<'a> Album<'a> {
    pub fn new(
        vision: Option<&'a Vision>,
        messages: &[v1::Message],
        cancel: &'a CancellationToken,
    ) -> Result<Self, Error> {
        let count =
            messages.iter().flat_map(|message| &message.parts).filter(|part| is_picture(part)).count();
        limits::check("pictures", vision.map_or(0, |_| count), limits::PICTURES)?;
        Ok(Self { vision, cancel, files: Vec::new() })
    }

    /// A bad picture is refused in the last message only. An agent cannot take one out of its history, so there the
    /// model is told the cause, and the conversation goes on.
    pub fn add(&mut self, kind: Kind, is_in_last_message: bool) -> Result<Part, Error> {
        let vision = self.vision.filter(|_| !self.cancel.is_cancelled());
        match vision.map(|vision| vision.open(kind)) {
            Some(Ok(file)) => self.files.push(file),
            Some(Err(cause)) if is_in_last_message => {
                return Err(Error::Invalid(format!("a picture in the last message {cause}")));
            }
            Some(Err(cause)) => return Ok(Part::Text(format!("[image omitted: it {cause}]"))),
            None => return Ok(Part::Unreadable("image".into())),
        }
        Ok(Part::Picture)
    }

    /// Repeats each picture's one token in the prompt for all that it has.
    pub fn expand(self, prompt: &mut Encoded) -> Result<Vec<Picture>, Error> {
        let Some(vision) = self.vision.filter(|_| !self.files.is_empty()) else { return Ok(Vec::new()) };
        let places = Vec::from_iter((0..prompt.tokens.len()).filter(|&at| prompt.tokens[at] == vision.token));
        if places.len() != self.files.len() {
            let (shown, all) = (places.len(), self.files.len());
            return Err(terrace_text::Error::Template(format!("it shows {shown} pictures, not {all}")).into());
        }
        let (mut pictures, mut added) = (Vec::new(), 0);
        for (place, file) in places.into_iter().zip(self.files) {
            let (start, more) = (place + added, file.grid.tokens() - 1);
            prompt.tokens.splice(start..start, std::iter::repeat_n(vision.token, more));
            prompt.turn_boundaries.iter_mut().filter(|at| **at > start).for_each(|at| *at += more);
            pictures.push(Picture { start, grid: file.grid, hash: file.hash, source: Arc::new(file) });
            added += more;
        }
        Ok(pictures)
    }
}
