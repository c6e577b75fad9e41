//! Which files of a folder or a repository make up the model that was asked for.

use std::cmp::Reverse;

use terrace_model::gguf::ShardName;

use crate::convert;
use crate::error::{Error, Result};

/// Tried in turn when there are several models and none was named.
const DEFAULT_QUANTS: [&str; 2] = ["Q4_K_M", "Q8_0"];
/// Parts of the paths of companions, which come with a model but are not one: vision projectors, importance
/// matrices, and the draft models of speculative decoding.
const COMPANIONS: [&str; 6] = ["mmproj", "imatrix.gguf", "/mtp-", "/dflash-", "/eagle3-", "/dspark-"];
/// The types of a vision projector, the most wanted first.
const PROJECTOR_TYPES: [&str; 4] = ["F16", "BF16", "F32", "Q8_0"];
/// Marks Unsloth's own mix of types, which a repository may offer beside the plain one of the same name.
const DYNAMIC_QUANT: &str = "UD-";

#[derive(Clone, PartialEq)]
pub(crate) enum Choice {
    /// The file, or all shards in order.
    Gguf(Vec<String>),
    Checkpoint,
}

impl Choice {
    /// The first file's name. A checkpoint goes by its repository's.
    pub(crate) fn name<'a>(&'a self, repository: &'a str) -> &'a str {
        if let Self::Gguf(shards) = self { &shards[0] } else { repository }
    }
}

/// `place` names the folder or repository for errors, and `names` are its files.
pub(crate) fn choose(place: &str, names: &[&str], quant: Option<&str>) -> Result<Choice> {
    let all = gguf_models(names);
    let models = || all.iter().filter(|model| !model.is_companion());
    let best_matches = |quant: &str| {
        let best = all.iter().filter_map(|model| model.fit(quant)).min();
        all.iter().filter(|model| best.is_some() && model.fit(quant) == best).collect::<Vec<_>>()
    };
    let fitting = match quant {
        Some(quant) => best_matches(quant),
        None => DEFAULT_QUANTS
            .into_iter()
            .map(best_matches)
            .find(|fitting| !fitting.is_empty())
            .unwrap_or_else(|| models().collect()),
    };
    let has_checkpoint = convert::is_checkpoint(names);
    let place = place.to_owned();
    match (&fitting[..], quant) {
        ([model], _) => Ok(Choice::Gguf(model.files())),
        ([_, _, ..], _) => {
            let stems: Vec<_> = fitting.iter().map(|model| model.stem).collect();
            Err(Error::Ambiguous { place, available: stems.join(", ") })
        }
        ([], _) if has_checkpoint && quant.is_none_or(|quant| quant.eq_ignore_ascii_case(convert::QUANT)) => {
            Ok(Choice::Checkpoint)
        }
        ([], Some(quant)) if has_checkpoint || models().next().is_some() => {
            let mut labels: Vec<_> =
                models().map(GgufModel::label).chain(has_checkpoint.then_some(convert::QUANT)).collect();
            labels.sort_unstable();
            labels.dedup();
            Err(Error::NoSuchQuant { place, quant: quant.to_owned(), available: labels.join(", ") })
        }
        ([], _) => Err(Error::NoModel(place)),
    }
}

/// The vision projector among `names` for the model with the name `model` among them. A repository may hold several
/// models' projectors: one that names this model comes before one that names none, and a near one before a far one.
pub(crate) fn choose_projector(names: &[&str], model: &str) -> Option<Vec<String>> {
    let rank = |file: &GgufModel| {
        let own = named_model(file.stem);
        let common = own.chars().zip(letters(model).chars()).take_while(|(a, b)| a == b).count();
        let is_for_another = names_another_model(file.stem, model);
        // The model lies in the projector's folder, or below it.
        let folder = file.stem.rfind('/').map_or("", |slash| &file.stem[..=slash]);
        let nearness = model.starts_with(folder).then_some(folder.len());
        let kind = PROJECTOR_TYPES.iter().position(|kind| file.label().eq_ignore_ascii_case(kind));
        let likeness = if is_for_another { common } else { own.len() };
        (is_for_another, Reverse(likeness), Reverse(nearness), kind.unwrap_or(usize::MAX))
    };
    gguf_models(names)
        .into_iter()
        .filter(|file| is_projector(file.stem))
        .min_by_key(rank)
        .map(|file| file.files())
}

pub(crate) fn is_projector(name: &str) -> bool {
    name.to_lowercase().contains("mmproj")
}

/// Both are file names. `mmproj-F16.gguf` names no model, and so suits any.
pub(crate) fn names_another_model(projector: &str, model: &str) -> bool {
    !letters(model).contains(&named_model(projector))
}

/// The letters of a projector's name, without its type.
fn named_model(projector: &str) -> String {
    let stem = GgufModel::of_file(projector).map_or(projector, |file| file.stem);
    letters(&quant_word(stem).map_or_else(|| stem.to_owned(), |quant| stem.replace(quant, "")))
}

/// What is compared of a file's name: its letters and digits, without the words that any name may have.
fn letters(path: &str) -> String {
    let name = path.rsplit('/').next().unwrap_or_default().to_lowercase();
    name.replace(|letter: char| !letter.is_alphanumeric(), "").replace("mmproj", "").replace("model", "")
}

/// The name's last word that looks like a quantization, such as `IQ4_XS` or `bf16`.
pub(crate) fn quant_word(name: &str) -> Option<&str> {
    name.rsplit(['-', '.', '/']).find(|word| {
        let kind =
            word.split_once(|letter: char| letter.is_ascii_digit()).map(|(kind, _)| kind.to_uppercase());
        matches!(kind.as_deref(), Some("Q" | "IQ" | "TQ" | "F" | "BF" | "MXFP"))
    })
}

/// Each GGUF model and companion among `names`: a short `QUANT` that chooses it, and its files.
pub(crate) fn gguf_choices<'a>(names: &[&'a str]) -> Vec<(&'a str, Vec<String>)> {
    let describe = |model: GgufModel<'a>| {
        let label_suffices = choose("", names, Some(model.label())).ok() == Some(Choice::Gguf(model.files()));
        (if label_suffices { model.label() } else { model.stem }, model.files())
    };
    gguf_models(names).into_iter().map(describe).collect()
}

/// How well a model's name fits what was asked for, best first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fit {
    WholePath,
    FileName,
    /// `Q6_K` for `m-Q6_K`.
    Label,
    /// `Q6_K` for `m-UD-Q6_K`.
    LastWord,
    /// `Q6_K` for `m-Q6_K-imat`.
    AnyWord,
}

struct GgufModel<'a> {
    /// The relative path, without the extension and the shard's number.
    stem: &'a str,
    shard: Option<ShardName<'a>>,
}

fn gguf_models<'a>(names: &[&'a str]) -> Vec<GgufModel<'a>> {
    let mut models: Vec<_> = names.iter().filter_map(|name| GgufModel::of_file(name)).collect();
    models.sort_by_key(|model| model.stem);
    models.dedup_by_key(|model| model.stem);
    models
}

impl<'a> GgufModel<'a> {
    fn of_file(name: &'a str) -> Option<Self> {
        let shard = ShardName::parse(name);
        Some(Self { stem: shard.map(|shard| shard.stem).or(name.strip_suffix(".gguf"))?, shard })
    }

    fn files(&self) -> Vec<String> {
        match self.shard {
            Some(shard) => (1..=shard.count).map(|number| shard.sibling(number)).collect(),
            None => vec![format!("{}.gguf", self.stem)],
        }
    }

    fn is_companion(&self) -> bool {
        let path = format!("/{}.gguf", self.stem).to_lowercase();
        COMPANIONS.iter().any(|part| path.contains(part))
    }

    /// Case is ignored, and only its exact name chooses a companion. A word counts only as a whole: `Q4_K` is
    /// not in `Q4_K_M`, nor `F16` in `BF16`.
    fn fit(&self, wanted: &str) -> Option<Fit> {
        let (stem, wanted) = (self.stem.to_lowercase(), wanted.to_lowercase());
        let wanted = GgufModel::of_file(&wanted).map_or(&*wanted, |file| file.stem);
        let fit_at = |(at, word): (usize, &str)| {
            let (before, after) = (&stem[..at], &stem[at + word.len()..]);
            match (before, after) {
                ("", "") => Some(Fit::WholePath),
                (_, "") if before.ends_with('/') => Some(Fit::FileName),
                _ if self.is_companion() => None,
                _ if !before.is_empty() && !before.ends_with(['-', '.', '_', '/']) => None,
                (_, "") if self.label().eq_ignore_ascii_case(word) => Some(Fit::Label),
                (_, "") => Some(Fit::LastWord),
                _ => after.starts_with(['-', '.', '/']).then_some(Fit::AnyWord),
            }
        };
        stem.match_indices(wanted).filter_map(fit_at).min()
    }

    /// Its quantization, such as `IQ4_XS` or `UD-Q4_K_XL`, or else the whole name.
    fn label(&self) -> &'a str {
        let Some(word) = quant_word(self.stem) else { return self.stem };
        let dynamic = format!("{DYNAMIC_QUANT}{word}");
        self.stem.matches(&dynamic).next().unwrap_or(word)
    }
}
