//! Which files of a folder or a repository make up the model that was asked for.

use terrace_model::gguf::ShardName;

use crate::convert;
use crate::error::{Error, Result};

/// Tried in turn when there are several models and none was named.
const DEFAULT_QUANTS: [&str; 2] = ["Q4_K_M", "Q8_0"];
/// GGUF files that come with a model but are not one.
const COMPANIONS: [&str; 3] = ["mmproj", "imatrix.gguf", "/mtp-"];

pub(crate) enum Choice {
    /// The file, or all shards in order.
    Gguf(Vec<String>),
    Checkpoint,
}

pub(crate) fn choose(place: &str, names: &[&str], quant: Option<&str>) -> Result<Choice> {
    let models = gguf_models(names);
    // Names that end with the word come first: `m-Q6_K` before `m-Q6_K-imat`.
    let matching = |quant: &str| {
        let with = |ending: bool| models.iter().filter(move |model| model.has_word(quant, ending));
        with(with(true).next().is_some()).collect::<Vec<_>>()
    };
    let fitting = match quant {
        Some(quant) => matching(quant),
        None => DEFAULT_QUANTS
            .into_iter()
            .map(matching)
            .find(|fitting| !fitting.is_empty())
            .unwrap_or_else(|| models.iter().collect()),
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
        ([], Some(quant)) if has_checkpoint || !models.is_empty() => {
            let mut labels: Vec<_> =
                models.iter().map(GgufModel::label).chain(has_checkpoint.then_some(convert::QUANT)).collect();
            labels.sort_unstable();
            labels.dedup();
            Err(Error::NoSuchQuant { place, quant: quant.to_owned(), available: labels.join(", ") })
        }
        ([], _) => Err(Error::NoModel(place)),
    }
}

struct GgufModel<'a> {
    /// The relative path, without the extension and the shard's number.
    stem: &'a str,
    shard: Option<ShardName<'a>>,
}

fn gguf_models<'a>(names: &[&'a str]) -> Vec<GgufModel<'a>> {
    let is_model =
        |name: &&&str| !COMPANIONS.iter().any(|word| format!("/{name}").to_lowercase().contains(word));
    let model = |name: &&'a str| {
        let shard = ShardName::parse(name);
        Some(GgufModel { stem: shard.map(|shard| shard.stem).or(name.strip_suffix(".gguf"))?, shard })
    };
    let mut models: Vec<_> = names.iter().filter(is_model).filter_map(model).collect();
    models.sort_by_key(|model| model.stem);
    models.dedup_by_key(|model| model.stem);
    models
}

impl<'a> GgufModel<'a> {
    fn files(&self) -> Vec<String> {
        match self.shard {
            Some(shard) => (1..=shard.count).map(|number| shard.sibling(number)).collect(),
            None => vec![format!("{}.gguf", self.stem)],
        }
    }

    /// Whether the name holds `quant` as a whole word: `Q4_K` is not `Q4_K_M`, nor `F16` `BF16`.
    fn has_word(&self, quant: &str, as_ending: bool) -> bool {
        let (stem, quant) = (self.stem.to_lowercase(), quant.to_lowercase());
        stem.match_indices(quant.strip_suffix(".gguf").unwrap_or(&quant)).any(|(at, word)| {
            let (before, after) = (&stem[..at], &stem[at + word.len()..]);
            (before.is_empty() || before.ends_with(['-', '.', '_', '/']))
                && (after.is_empty() || !as_ending && after.starts_with(['-', '.', '/']))
        })
    }

    /// The name's last word that looks like a quantization, such as `IQ4_XS` or `bf16`, or else all of it.
    fn label(&self) -> &'a str {
        let is_quant = |word: &&str| {
            let kind =
                word.split_once(|letter: char| letter.is_ascii_digit()).map(|(kind, _)| kind.to_uppercase());
            matches!(kind.as_deref(), Some("Q" | "IQ" | "TQ" | "F" | "BF" | "MXFP"))
        };
        self.stem.rsplit(['-', '.', '/']).find(is_quant).unwrap_or(self.stem)
    }
}
