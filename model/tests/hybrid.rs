//! The DeltaNet models: their variants, their draft layer, and what they refuse.

use std::path::Path;

use tempfile::{NamedTempFile, TempPath};
use terrace_format::{KvType, TensorType};
use terrace_model::gguf::Header;
use terrace_model::synthetic::{Architecture, DraftHead, Mix, Synthetic, write_quantized};
use terrace_model::{Gguf, Model, Options};
use terrace_program::steps::{DeltaNetShape, IndexerShape};
use terrace_program::{CacheKind, Step};

use crate::{
    all_weights, assert_refused, ngram_width, reference_path, small, steps_of, with_tensors, written,
};

const BOTH: [Architecture; 2] = [Architecture::Qwen35Moe, Architecture::Qwen4Exp];

fn drafting(architecture: Architecture) -> Synthetic {
    Synthetic { layers: 4, draft: DraftHead::Random, ..small(architecture) }
}

fn open_with(path: &Path, mtp: &Path) -> terrace_model::Result<Model> {
    Model::open_with(path, &Options { mtp: Some(mtp.to_owned()), ..Options::default() })
}

fn draft_file(settings: Synthetic) -> TempPath {
    let path = NamedTempFile::new().unwrap().into_temp_path();
    settings.write_draft(&path).unwrap();
    path
}

/// A letter for each layer: DeltaNet, attention, or sparse attention.
fn mixers(model: &Model) -> String {
    let letter = |step: &Step| match step {
        Step::GatedDeltaNet(_) => Some('D'),
        Step::Attention(attention) => Some(if attention.mask.is_some() { 'S' } else { 'A' }),
        _ => None,
    };
    let program = &model.spec().program;
    program.main.iter().chain(&program.draft).filter_map(letter).collect()
}

fn state_bytes(model: &Model, layers: std::ops::Range<usize>) -> usize {
    model.spec().program.cache_bytes(CacheKind::State, layers, KvType::F16)
}

#[test]
fn qwen35moe_has_its_draft_layer_only_on_request() {
    let path = reference_path("qwen35moe");
    let (plain, drafting) = (Model::open(&path).unwrap(), open_with(&path, &path).unwrap());
    assert_eq!([mixers(&plain), mixers(&drafting)], ["DDADDA", "DDADDAA"]);
    assert!(plain.has_own_draft() && !plain.spec().program.has_draft());
    let (spec, program) = (drafting.spec(), &drafting.spec().program);
    let delta_net = steps_of!(program.main, GatedDeltaNet)[0];
    assert_eq!(
        delta_net.shape,
        DeltaNetShape { key_heads: 2, value_heads: 6, head_size: 32, grouped: false }
    );
    assert_eq!((program.main_layers(), delta_net.convolution.taps, delta_net.sigmoid_gate), (6, 4, false));
    // The matrices, three tokens' inputs, and for each of seven drafts its inputs and what it changes.
    assert_eq!(state_bytes(&drafting, 1..4), 2 * 4 * (6 * 32 * 32 + 3 * 320 + 7 * (320 + 392)));
    assert_eq!((program.is_recurrent(), spec.history_tokens, ngram_width(&drafting)), (true, 0, 0));
    // The draft layer adds a layer like the last, the MTP projection, and three norms. It shares the rest.
    let rope_bytes = 4 * steps_of!(program.draft, Attention)[0].rope.table.len;
    let added = program.weight_bytes(&[&program.main[..], &program.draft].concat())
        - program.weight_bytes(&program.main);
    assert_eq!(added, program.weight_bytes(program.layer(5)) - rope_bytes + 4 * 96 * (2 * 96 + 3));
}

#[test]
fn qwen4exp_has_branches_an_indexer_and_ngrams() {
    let path = reference_path("qwen4exp");
    let model = open_with(&path, &path).unwrap();
    let (spec, program) = (model.spec(), &model.spec().program);
    assert_eq!((&*mixers(&model), program.tables[program.residual].width()), ("DSDSS", 4 * spec.hidden));
    let shape = IndexerShape { heads: 8, head_size: 32, block_tokens: 4, blocks: 8 };
    assert_eq!(steps_of!(program.main, Indexer)[0].shape, shape);
    assert!(steps_of!(program.main, GatedDeltaNet)[0].sigmoid_gate);
    assert_eq!((spec.history_tokens, ngram_width(&model)), (2, 128));
    assert_eq!(state_bytes(&model, 2..3) - state_bytes(&model, 0..1), 4 * (9 + 7) * 512);
}

#[test]
fn merged_tensors_and_a_separate_draft_file_give_the_same_weights() {
    for architecture in BOTH {
        let settings = Synthetic { mix: Mix::All(TensorType::Q8_0), ..drafting(architecture) };
        let [apart, merged] = [false, true].map(|merged| written(Synthetic { merged, ..settings }, |_| ()));
        let [apart, merged] = [apart, merged].map(|path| open_with(&path, &path).unwrap());
        assert!(merged.gguf().has_tensor("blk.1.attn_qkv.weight"));
        assert!(merged.gguf().has_tensor("blk.1.ffn_gate_up_exps.weight"));
        assert!(all_weights(&merged) == all_weights(&apart), "{architecture:?}");

        let main = NamedTempFile::new().unwrap().into_temp_path();
        settings.write_main(&main).unwrap();
        let two_files = open_with(&main, &draft_file(settings)).unwrap();
        assert!(
            !two_files.has_own_draft() && all_weights(&two_files) == all_weights(&apart),
            "{architecture:?}"
        );
    }
}

/// The same Qwen3-Next as early converters wrote it, with `ssm_in` in place of `attn_qkv` and `attn_gate`.
fn with_ssm_in(path: &Path) -> TempPath {
    let source = Gguf::open(path).unwrap();
    let [key_heads, head_size] = ["group_count", "state_size"]
        .map(|key| source.require::<usize>(&format!("qwen3next.ssm.{key}")).unwrap());
    let mut tensors = Vec::new();
    for name in source.tensor_names() {
        let tensor = source.tensor(name).unwrap();
        let (shape, bytes) = (tensor.shape, tensor.bytes().unwrap());
        if name.contains("attn_gate") {
            let qkv = source.tensor(&name.replace("attn_gate", "attn_qkv")).unwrap().bytes().unwrap();
            let key_bytes = key_heads * head_size * shape.row_bytes();
            let parts = [&qkv[..key_bytes], &qkv[key_bytes..2 * key_bytes], &qkv[2 * key_bytes..], &bytes];
            let of_head =
                |head| parts.map(|part| part.chunks(part.len() / key_heads).nth(head).unwrap()).concat();
            let whole = Vec::from_iter((0..key_heads).flat_map(of_head));
            let dims = vec![whole.len() / shape.row_bytes(), shape.cols];
            tensors.push((name.replace("attn_gate", "ssm_in"), shape.ty, dims, whole));
        } else if !name.contains("attn_qkv") {
            tensors.push((name.into(), shape.ty, tensor.dims, bytes));
        }
    }
    with_tensors(source.metadata(), &tensors)
}

#[test]
fn an_early_qwen3next_file_is_the_same_model() {
    for floats in ["qwen3next", "qwen3next-reshaped"].map(reference_path) {
        let quantized = NamedTempFile::new().unwrap().into_temp_path();
        write_quantized(&floats, &quantized, |_| ()).unwrap();
        for path in [&*floats, &*quantized] {
            let (split, early) = (Model::open(path).unwrap(), Model::open(&with_ssm_in(path)).unwrap());
            assert!(early.gguf().tensor_names().any(|name| name.contains("ssm_in")));
            assert_eq!(
                format!("{:?}", early.spec().program.main),
                format!("{:?}", split.spec().program.main)
            );
            assert!(all_weights(&early) == all_weights(&split), "{floats:?}");
        }
    }
}

#[test]
fn weights_with_a_hadamard_transform_are_refused() {
    let file = written(small(Architecture::Qwen35Moe), |header| header.set("prism.hadamard.version", 1u32));
    assert_refused(&file, "a Hadamard transform folded in (\"prism.hadamard.version\")");
}

#[test]
fn an_indexer_runs_in_every_attention_layer_or_in_none() {
    let with_ratios = |ratios: [i32; 5]| {
        let edit = |header: &mut Header| header.set("qwen4exp.attention.compress_ratios", ratios.to_vec());
        mixers(&Model::open(&written(drafting(Architecture::Qwen4Exp), edit)).unwrap())
    };
    assert_eq!([with_ratios([0, 0, 0, 0, 4]), with_ratios([0; 5])], ["DSDS", "DADA"]);
}

#[test]
fn a_draft_file_must_be_the_models() {
    let settings = drafting(Architecture::Qwen4Exp);
    let model = written(settings, |_| ());
    let refuses = |mtp: TempPath, cause: &str| {
        let error = open_with(&model, &mtp).unwrap_err();
        assert!(error.path == *mtp && error.to_string().contains(cause), "{error} lacks {cause:?}");
    };
    for (other, cause) in [
        (drafting(Architecture::Qwen35Moe), "the architecture is \"qwen35moe\" here, and \"qwen4exp\" in"),
        (Synthetic { hidden: 96, ..settings }, "the hidden size is 96 here, and 64 in the model"),
        (Synthetic { layers: 6, ..settings }, "main layers is 6 here, and 4 in the model"),
        (Synthetic { experts: 5, ..settings }, "experts is 5 here, and 4 in the model"),
        (Synthetic { small_head_size: 64, ..settings }, "the indexer's shape is"),
    ] {
        refuses(draft_file(other), cause);
    }
    refuses(written(Synthetic { draft: DraftHead::None, ..settings }, |_| ()), "has no draft layer");
    assert_refused(&draft_file(settings), "holds a draft layer alone: give it to --mtp");
}

#[test]
fn shapes_that_the_kernels_cannot_run_are_refused() {
    let settings = drafting(Architecture::Qwen4Exp);
    for (key, size, cause) in [
        ("ssm.state_size", 256, "the DeltaNet head size is 256, but must be one of [32, 64, 128]"),
        ("ssm.group_count", 3, "key heads is 3, but must be a divisor of the 4 value heads"),
        ("ssm.inner_size", 256, "DeltaNet's values is 256, but must be 128"),
        ("ssm.conv_kernel", 9, "conv_kernel is 9, but must be from 2 to 8"),
        ("hyper_connection.count", 1, "count is 1, but must be from 2 to 8"),
        ("hyper_connection.low_rank", 48, "rank is 48, but must be a multiple of 32"),
        (
            "expert_shared_feed_forward_length",
            48,
            "shared expert's width is 48, but must be a multiple of 32",
        ),
        ("attention.indexer.key_length", 48, "the indexer's head size is 48, but must be one of"),
        ("attention.indexer.top_k", 30, "is 30, but must be a multiple of its block size, 4"),
        ("nextn_predict_layers", 5, "draft layers is 5, but must be below the 5 layers"),
        ("ple.ngram_size", 4, "the length of qwen4exp.ple.head_offsets is 4, but must be at least 6"),
    ] {
        assert_refused(
            &written(settings, |header| header.set::<u32>(&format!("qwen4exp.{key}"), size)),
            cause,
        );
    }
    for (key, list, cause) in [
        ("attention.compress_ratios", vec![0, 4, 0, 8, 4], "is 8, but must be that of the others, 4"),
        ("attention.compress_ratios", vec![0, 3, 0, 3, 3], "block size is 3, but must be one of"),
        ("ple.layers", vec![0, 2], "n-gram layers is 2, but must be at most 1"),
        ("ple.head_offsets", vec![0, 0, 0, 800], "is 800..1069, but must be some of the table's 1040"),
    ] {
        assert_refused(
            &written(settings, |header| header.set::<Vec<i32>>(&format!("qwen4exp.{key}"), list)),
            cause,
        );
    }
    let wide = Synthetic { head_size: 64, ..settings };
    let rotary = written(wide, |header| header.set("qwen4exp.rope.dimension_count", 64));
    assert_refused(&rotary, "the rotary size is 64, but must be at most the indexer's head size, 32");
}
