//! Which files of a folder or a repository make up the model that was asked for.

use terrace_model::gguf::ShardName;

use crate::convert;
use crate::error::{Error, Result};

/// Tried in turn when there are several models and none was named.
const DEFAULT_QUANTS: [&str; 2] = ["Q4_K_M", "Q8_0"];
/// GGUF files that come with a model but are not one.
const COMPANIONS: [&str; 2] = ["mmproj", "imatrix.gguf"];

pub(crate) enum Choice {
    /// The file, or all shards in order.
    Gguf(Vec<String>),
    Checkpoint,
}

pub(crate) fn choose(place: &str, names: &[&str], quant: Option<&str>) -> Result<Choice> {
    let models = gguf_models(names);
    let matching = |quant: &str| models.iter().filter(|model| model.is(quant)).collect::<Vec<_>>();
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
    let is_model = |name: &&&str| !COMPANIONS.iter().any(|word| name.to_lowercase().contains(word));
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

    /// Whether the name ends with `quant` as a whole word: `Q4_K` is not `Q4_K_M`, nor `F16` `BF16`.
    fn is(&self, quant: &str) -> bool {
        let (stem, quant) = (self.stem.to_lowercase(), quant.to_lowercase());
        let before = stem.strip_suffix(quant.strip_suffix(".gguf").unwrap_or(&quant));
        before.is_some_and(|before| before.is_empty() || before.ends_with(['-', '.', '_', '/']))
    }

    /// The name's last word, which by custom is its quantization.
    fn label(&self) -> &'a str {
        self.stem.rsplit(['-', '.', '/']).next().unwrap_or(self.stem)
    }
}
