//! Files in the layout of Ollama's converter.

use tempfile::TempPath;
use terrace_format::TensorType;
use terrace_model::gguf::Header;
use terrace_model::{Gguf, Model};

use crate::{all_weights, assert_refused, reference_path, with_tensors};

const SIZES: &str = "context_length embedding_length attention.head_count attention.key_length attention.value_length \
                     rope.dimension_count expert_count expert_used_count expert_feed_forward_length \
                     expert_shared_feed_forward_length ssm.conv_kernel ssm.state_size ssm.group_count \
                     ssm.time_step_rank ssm.inner_size";

/// The six main layers of the reference model, of which every third attends.
fn as_ollama_writes_it(is_reordered: bool) -> TempPath {
    let source = Gguf::open(&reference_path("qwen35moe")).unwrap();
    let key = |name: &str| format!("qwen35moe.{name}");
    let size = |name| source.require::<u32>(&key(name)).unwrap();
    let sizes = Vec::from_iter(SIZES.split(' ').map(|name| (name, size(name))).chain([("block_count", 6)]));
    let floats = ["rope.freq_base", "attention.layer_norm_rms_epsilon"];
    let mut header = Header::default();
    header.set_architecture(
        "qwen35moe",
        &sizes,
        &floats.map(|name| (name, source.require(&key(name)).unwrap())),
    );
    header.set(&key("attention.head_count_kv"), [0, 0, size("attention.head_count_kv")].repeat(2));
    let sections: Vec<i32> = source.require(&key("rope.dimension_sections")).unwrap();
    header.set(&key("rope.dimension_sections"), sections[..3].to_vec());
    header.set(&key("ssm.v_head_reordered"), is_reordered);

    let mut tensors = Vec::new();
    for name in source.tensor_names().filter(|name| !name.starts_with("blk.6.")) {
        let tensor = source.tensor(name).unwrap();
        let bytes = tensor.bytes().unwrap();
        tensors.push((name.replace("ssm_dt.bias", "ssm_dt"), tensor.shape.ty, tensor.dims, bytes));
    }
    tensors.extend(["v.blk.0.attn_q.weight", "mtp.fc.weight"].map(zeros));
    with_tensors(header, &tensors)
}

fn zeros(name: &str) -> (String, TensorType, Vec<usize>, Vec<u8>) {
    (name.into(), TensorType::F32, vec![8], vec![0; 32])
}

#[test]
fn ollamas_file_is_the_same_model() {
    let usual = Model::open(&reference_path("qwen35moe")).unwrap();
    let ollamas = Model::open(&as_ollama_writes_it(true)).unwrap();
    assert_eq!(format!("{:?}", ollamas.spec().program.main), format!("{:?}", usual.spec().program.main));
    assert!(all_weights(&ollamas) == all_weights(&usual) && !ollamas.has_own_draft());
}

#[test]
fn another_order_of_the_value_heads_is_refused() {
    assert_refused(
        &as_ollama_writes_it(false),
        "this file of Ollama's, take one that llama.cpp has converted",
    );
}

#[test]
fn ollamas_other_files_are_refused_with_what_to_get_instead() {
    for (architecture, tokenizer, tensor, instead) in [
        ("gptoss", "gpt2", "token_embd.weight", "gpt-oss-20b"),
        ("glm4moelite", "gpt2", "token_embd.weight", "GLM-4.7-Flash"),
        ("gemma4", "gemma4", "v.blk.0.attn_q.weight", "gemma-4-26B-A4B-it"),
        ("gemma4", "llama", "token_embd.weight", "gemma-4-26B-A4B-it"),
    ] {
        let mut header = Header::default();
        header.set_architecture(architecture, &[], &[]);
        header.set("tokenizer.ggml.model", tokenizer);
        let file = with_tensors(header, &[zeros(tensor)]);
        assert_refused(&file, "this file is Ollama's own");
        assert_refused(&file, &format!("--model ggml-org/{instead}-GGUF"));
    }
}
