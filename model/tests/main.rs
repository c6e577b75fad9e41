mod container;
mod damage;
mod description;
mod files;
mod hybrid;
mod ngrams;
mod ollama;
mod reference;
mod weights;

use std::path::{Path, PathBuf};

use tempfile::{NamedTempFile, TempPath};
use terrace_format::TensorType;
use terrace_model::gguf::Header;
use terrace_model::synthetic::{Architecture, Synthetic};
use terrace_model::{Model, NgramTable};
use terrace_program::WeightId;

/// Settings for a model that is as small as the kernels allow.
fn small(architecture: Architecture) -> Synthetic {
    let sizes = Synthetic {
        hidden: 64,
        heads: 2,
        kv_heads: 1,
        head_size: 32,
        small_head_size: 32,
        expert_width: 32,
        ..Synthetic::new(architecture)
    };
    Synthetic { layers: 2, experts: 4, experts_used: 2, ..sizes }
}

/// The path of a tiny test model that llama.cpp's converter wrote.
fn reference_path(architecture: &str) -> PathBuf {
    Path::new("../tests/data").join(architecture).with_extension("gguf")
}

/// The steps of one kind, such as `Attention`, among some steps.
#[macro_export]
macro_rules! steps_of {
    ($steps:expr, $kind:ident) => {
        Vec::from_iter($steps.iter().filter_map(|step| match *step {
            terrace_program::Step::$kind(step) => Some(step),
            _ => None,
        }))
    };
}

/// Every weight as a device holds it, and then every routed expert.
fn all_weights(model: &Model) -> Vec<Vec<u8>> {
    let weights = model.spec().program.tables.weights.iter().enumerate().map(|(id, weight)| {
        let mut bytes = vec![0; weight.bytes()];
        model.read_weight(WeightId(id), 0, &mut bytes).unwrap();
        bytes
    });
    let experts = model.banks().iter().flat_map(|bank| (0..bank.experts).map(move |expert| (bank, expert)));
    let blobs = experts.map(|(bank, expert)| {
        let mut blob = vec![0; bank.layout.bytes];
        model.read_expert(bank.index, expert, &mut blob).unwrap();
        blob
    });
    weights.chain(blobs).collect()
}

fn ngram_width(model: &Model) -> usize {
    model.sources().ngrams.as_ref().map_or(0, NgramTable::width)
}

fn written(settings: Synthetic, edit: impl FnOnce(&mut Header)) -> TempPath {
    let path = NamedTempFile::new().unwrap().into_temp_path();
    settings.write_with(&path, edit).unwrap();
    path
}

/// A file with the metadata of `header`, and these tensors: each with its name, type, dimensions and bytes.
fn with_tensors(mut header: Header, tensors: &[(String, TensorType, Vec<usize>, Vec<u8>)]) -> TempPath {
    tensors.iter().for_each(|(name, ty, dims, _)| header.add_tensor(name, *ty, dims));
    let mut file = NamedTempFile::new().unwrap();
    let mut writer = header.write_to(&mut file).unwrap();
    tensors.iter().for_each(|(.., bytes)| writer.append(bytes).unwrap());
    writer.finish().unwrap();
    file.into_temp_path()
}

#[track_caller]
fn assert_refused(path: &Path, cause: &str) {
    let message = Model::open(path).map(drop).expect_err(cause).to_string();
    assert!(message.contains(cause) && !message.contains('\n'), "{message:?} lacks {cause:?}");
}
