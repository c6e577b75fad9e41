//! Text to tokens. Special and added tokens are cut out first; the text between them is split into words, and
//! each word is merged by BPE.

mod byte_level;
mod characters;
mod escape;
mod merges;
mod scheme;
mod vocabulary;

use std::ops::Range;

use aho_corasick::{AhoCorasick, MatchKind};
use byte_level::ByteLevel;
use characters::Characters;
pub(crate) use escape::{ESCAPE, unescape};
use merges::Merges;
use scheme::Scheme;
use tokio_util::sync::CancellationToken;
pub use vocabulary::{TokenKind, TokenizerKind, Vocabulary};

use crate::error::Error;

/// A file names one end token, where a model may have been trained with several of these.
const END_TOKENS: [&str; 3] = ["<|endoftext|>", "<|end_of_text|>", "<|im_end|>"];
/// In fill-in-the-middle, a model ends the middle by padding, or by starting the next file or repository.
const FIM_END_TOKENS: [&str; 8] = [
    "<|fim_pad|>",
    "<fim_pad>",
    "<|file_sep|>",
    "<file_sep>",
    "<|file_separator|>",
    "<|repo_name|>",
    "<repo_name>",
    "<reponame>",
];

/// A longer word is merged in pieces of this size, which bounds the memory that merging takes.
const PIECE_BYTES: usize = 2048;
/// A prompt past its limit is still counted to the end if no more than this is left.
const COUNTED_TAIL_BYTES: usize = 1 << 18;

/// What becomes of the spelling of a special token in a text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Specials {
    Tokens,
    /// Plain text.
    Text,
    /// Tokens, except in the parts that went through [`Tokenizer::escape`].
    UnlessEscaped,
}

pub struct Tokenizer {
    scheme: Box<dyn Scheme>,
    merges: Merges,
    tokens: Vec<(Box<[u8]>, TokenKind)>,
    longest_token_bytes: usize,
    /// Finds special and added tokens; `whole_ids` has the id of each pattern.
    whole: AhoCorasick,
    whole_ids: Vec<u32>,
    bos: Option<u32>,
    eos: Option<u32>,
    adds_bos: bool,
    ends: Vec<u32>,
    markers: Vec<u32>,
    /// See `Protocol::text_tokens`.
    text_tokens: Vec<u32>,
}

impl Tokenizer {
    pub fn new(vocabulary: &Vocabulary) -> Result<Self, Error> {
        let scheme: Box<dyn Scheme> = match vocabulary.kind {
            TokenizerKind::ByteLevel => Box::new(ByteLevel::new(vocabulary.pre_tokenizer, vocabulary.nfc)?),
            TokenizerKind::Characters => Box::new(Characters),
        };
        let bytes = |text: &str, kind| match kind {
            TokenKind::Normal => scheme.bytes(text),
            TokenKind::Special | TokenKind::Added => text.as_bytes().into(),
            TokenKind::Padding => Box::default(),
        };
        let tokens: Vec<_> =
            vocabulary.tokens.iter().map(|&(text, kind)| (bytes(text, kind), kind)).collect();
        let (whole_ids, whole_texts): (Vec<u32>, Vec<&str>) = (0u32..)
            .zip(&vocabulary.tokens)
            .filter(|(_, (text, kind))| {
                matches!(kind, TokenKind::Special | TokenKind::Added) && !text.is_empty()
            })
            .map(|(id, (text, _))| (id, text))
            .unzip();
        let ends: Vec<u32> = vocabulary.eos.iter().chain(&vocabulary.end_of_turn).copied().collect();
        let start = vocabulary.bos.filter(|_| vocabulary.add_bos);
        if let Some(id) = ends.iter().chain(&start).find(|&&id| id as usize >= tokens.len()) {
            return Err(Error::Vocabulary(format!("it names token {id}, but has {} tokens", tokens.len())));
        }
        let whole = AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(whole_texts);
        let mut tokenizer = Self {
            scheme,
            merges: Merges::new(vocabulary)?,
            longest_token_bytes: tokens.iter().map(|(bytes, _)| bytes.len()).fold(1, usize::max),
            tokens,
            whole: whole.map_err(|error| Error::Vocabulary(error.to_string()))?,
            whole_ids,
            bos: vocabulary.bos,
            eos: vocabulary.eos,
            adds_bos: vocabulary.add_bos,
            ends,
            markers: Vec::new(),
            text_tokens: Vec::new(),
        };
        tokenizer.add_end_tokens(&END_TOKENS);
        tokenizer.add_end_tokens(&FIM_END_TOKENS);
        Ok(tokenizer)
    }

    /// Makes a chat protocol's marker tokens special. None ends an answer until it is added as an end token.
    pub(crate) fn set_markers(&mut self, spellings: &[&str]) {
        self.markers = spellings.iter().filter_map(|text| self.whole_token(text)).collect();
        self.markers.iter().for_each(|&id| self.tokens[id as usize].1 = TokenKind::Special);
        self.ends.retain(|id| !self.markers.contains(id));
    }

    pub(crate) fn is_marker(&self, id: u32) -> bool {
        self.markers.contains(&id)
    }

    pub(crate) fn set_text_tokens(&mut self, spellings: &[&str]) {
        self.text_tokens = spellings.iter().filter_map(|text| self.whole_token(text)).collect();
    }

    /// Whether parsers and grammars tell the token from its spelling.
    pub(crate) fn is_special_in_answers(&self, id: u32) -> bool {
        self.is_special(id) && !self.text_tokens.contains(&id)
    }

    /// Makes the tokens with these spellings end an answer too, whatever type the file gives them.
    pub(crate) fn add_end_tokens(&mut self, spellings: &[&str]) {
        let find = |text: &&str| self.whole_token(text).or_else(|| self.merges.id_of(text));
        let ids: Vec<u32> = spellings.iter().filter_map(find).collect();
        self.ends.extend(ids);
        self.ends.sort_unstable();
        self.ends.dedup();
    }

    pub fn vocab(&self) -> usize {
        self.tokens.len()
    }

    /// The token that the model wants before a plain prompt. A chat template writes its own.
    pub fn start_token(&self) -> Option<u32> {
        self.bos.filter(|_| self.adds_bos)
    }

    pub fn bos(&self) -> Option<u32> {
        self.bos
    }

    pub fn eos(&self) -> Option<u32> {
        self.eos
    }

    /// The tokens that end an answer, ascending.
    pub fn end_tokens(&self) -> &[u32] {
        &self.ends
    }

    /// A token's bytes, which need not be whole characters. Padding has none.
    pub fn bytes(&self, id: u32) -> &[u8] {
        self.tokens.get(id as usize).map_or(&[], |(bytes, _)| bytes)
    }

    /// Whether the token marks structure, and so is no part of an answer's text.
    pub fn is_special(&self, id: u32) -> bool {
        matches!(self.tokens.get(id as usize), Some((_, TokenKind::Special)))
    }

    /// The special or added token with this spelling.
    pub fn whole_token(&self, text: &str) -> Option<u32> {
        self.whole_ids.iter().copied().find(|&id| self.bytes(id) == text.as_bytes())
    }

    /// Where `text` spells special tokens.
    pub(crate) fn find_specials(&self, text: &str) -> impl Iterator<Item = Range<usize>> {
        let matches = self.whole.find_iter(text);
        matches.filter(|found| self.is_special(self.whole_ids[found.pattern()])).map(|found| found.range())
    }

    /// Cuts `text` into the spellings of special tokens and of `further` ones, each with its id, and the text between.
    pub(crate) fn split_specials<'t>(&self, text: &'t str, further: &[&str]) -> Vec<(&'t str, Option<u32>)> {
        let (mut parts, mut done_bytes) = (Vec::new(), 0);
        for found in self.whole.find_iter(text) {
            let (id, spelling) = (self.whole_ids[found.pattern()], &text[found.range()]);
            if self.is_special(id) || further.contains(&spelling) {
                parts.extend([(&text[done_bytes..found.start()], None), (spelling, Some(id))]);
                done_bytes = found.end();
            }
        }
        parts.push((&text[done_bytes..], None));
        parts.retain(|(part, _)| !part.is_empty());
        parts
    }

    /// Keeps `text` plain inside a larger text that is encoded with [`Specials::UnlessEscaped`].
    pub fn escape(&self, text: &str) -> String {
        let mut last_characters =
            self.find_specials(text).map(|found| text.floor_char_boundary(found.end - 1)).peekable();
        if last_characters.peek().is_none() && !text.contains(ESCAPE) {
            return text.into();
        }
        let mut escaped = String::with_capacity(text.len());
        for (at, character) in text.char_indices() {
            if last_characters.next_if_eq(&at).is_some() || character == ESCAPE {
                escaped.push(ESCAPE);
            }
            escaped.push(character);
        }
        escaped
    }

    fn whole_word(&self, word: &str) -> Option<u32> {
        let may_be_one = self.scheme.skips_merges_for_known_words() && word.len() <= self.longest_token_bytes;
        let id = may_be_one.then(|| self.merges.id_of(&self.scheme.spell(word)))??;
        (self.tokens[id as usize].1 == TokenKind::Normal).then_some(id)
    }

    /// Gives up on a text that is far longer than `limit_tokens`. One that is a little longer is encoded, so
    /// that the caller's refusal can give its exact size. Time is linear in the text's length.
    pub fn encode(
        &self,
        text: &str,
        specials: Specials,
        limit_tokens: usize,
        cancel: &CancellationToken,
    ) -> Result<Vec<u32>, Error> {
        if specials == Specials::Text {
            return self.encode(&self.escape(text), Specials::UnlessEscaped, limit_tokens, cancel);
        }
        let check_progress = |tokens_so_far: usize, left_bytes: usize| {
            let tokens = tokens_so_far + left_bytes / self.longest_token_bytes;
            if tokens > limit_tokens && left_bytes > COUNTED_TAIL_BYTES {
                return Err(Error::TooLong { bytes: text.len(), tokens, limit_tokens });
            }
            Error::if_cancelled(cancel)
        };
        let mut ids = Vec::new();
        let mut done_bytes = 0;
        let matches =
            self.whole.find_iter(text).map(|found| (found.range(), Some(self.whole_ids[found.pattern()])));
        for (range, whole_id) in matches.chain([(text.len()..text.len(), None)]) {
            let mut left_bytes = text.len() - done_bytes;
            check_progress(ids.len(), left_bytes)?;
            let plain = &text[done_bytes..range.start];
            let plain = if specials == Specials::UnlessEscaped { unescape(plain) } else { plain.into() };
            self.scheme.split(&plain, &mut |mut word| {
                let word_start = ids.len();
                if let Some(id) = self.whole_word(word) {
                    ids.push(id);
                    left_bytes = left_bytes.saturating_sub(word.len());
                    return check_progress(ids.len(), left_bytes);
                }
                while !word.is_empty() {
                    let piece;
                    (piece, word) = word.split_at(word.floor_char_boundary(PIECE_BYTES));
                    self.merges.extend(&mut ids, word_start, &self.scheme.spell(piece))?;
                    left_bytes = left_bytes.saturating_sub(piece.len());
                    check_progress(ids.len(), left_bytes)?;
                }
                Ok(())
            })?;
            ids.extend(whole_id);
            done_bytes = range.end;
        }
        Ok(ids)
    }
}
