//! Checkpoints that transformers wrote, against what llama.cpp's converter made of them.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde_json::{Value, json};
use tempfile::TempDir;
use terrace_model::{Gguf, Model, Source};

use crate::{CHECKPOINTS, assert_fails, checkpoint, folder_of, resolve_locally};

fn edit_json(path: &Path, edit: impl FnOnce(&mut Value)) {
    let mut json = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    edit(&mut json);
    fs::write(path, json.to_string()).unwrap();
}

/// The steps with their sizes and scales, and the numbers that follow from the metadata.
fn constants(model: &Model) -> String {
    let (spec, sources) = (model.spec(), model.sources());
    let computed: Vec<_> =
        sources.weights.iter().filter(|source| matches!(source, Source::Constant(_))).collect();
    format!("{:?} {computed:?} {} {}", spec.program, sources.embedding_scale, spec.context_tokens)
}

fn vocabulary(gguf: &Gguf) -> impl PartialEq + std::fmt::Debug {
    let key = |name| format!("tokenizer.ggml.{name}");
    (
        ["tokens", "merges"].map(|name| gguf.require::<Vec<String>>(&key(name)).unwrap()),
        gguf.require::<Vec<i32>>(&key("token_type")).unwrap(),
        ["bos_token_id", "eos_token_id"].map(|name| gguf.require::<u32>(&key(name)).unwrap()),
        gguf.require::<bool>(&key("normalizer.nfc")).unwrap(),
        gguf.require::<String>("tokenizer.chat_template").unwrap(),
    )
}

#[test]
fn every_layout_gives_the_bytes_of_llama_cpps_converter() {
    for (architecture, layout) in
        ["granitemoe", "qwen3moe"].into_iter().flat_map(|name| [(name, "published"), (name, "fused")])
    {
        let (data, cache) = (Path::new(CHECKPOINTS), TempDir::new().unwrap());
        let ours =
            Model::open(&resolve_locally(data.join(format!("{architecture}-{layout}")), &cache).unwrap())
                .unwrap();
        let theirs = Model::open(&data.join(format!("{architecture}-Q8_0.gguf"))).unwrap();
        assert_eq!(constants(&ours), constants(&theirs));

        let (ours, theirs) = (ours.gguf(), theirs.gguf());
        assert_eq!(vocabulary(ours), vocabulary(theirs));
        assert!(ours.tensor_names().eq(theirs.tensor_names()));
        for name in theirs.tensor_names() {
            let [our_tensor, tensor] = [ours, theirs].map(|gguf| gguf.tensor(name).unwrap());
            let same =
                our_tensor.shape == tensor.shape && our_tensor.bytes().unwrap() == tensor.bytes().unwrap();
            assert!(same, "{name} of {architecture}-{layout}");
        }
    }
}

#[test]
fn it_is_converted_again_only_when_the_checkpoint_or_the_cached_file_changed() {
    let (folder, cache) = (folder_of(&checkpoint("qwen3moe-fused")), TempDir::new().unwrap());
    let path = resolve_locally(&folder, &cache).unwrap();
    let first = fs::File::open(&path).unwrap();
    assert_eq!(resolve_locally(folder.path().join("model.safetensors"), &cache).unwrap(), path);
    assert_eq!(path.metadata().unwrap().ino(), first.metadata().unwrap().ino());

    let whole = fs::read(&path).unwrap();
    let key = b"terrace.format_version";
    let mut older = whole.clone();
    older[whole.windows(key.len()).position(|window| window == key).unwrap() + key.len() + 4] -= 1;
    for damaged in [&older[..], &whole[..whole.len() / 2]] {
        fs::write(&path, damaged).unwrap();
        assert!(fs::read(resolve_locally(&folder, &cache).unwrap()).unwrap() == whole);
    }

    edit_json(&folder.path().join("config.json"), |config| config["max_position_embeddings"] = 99.into());
    assert_eq!(Model::open(&resolve_locally(&folder, &cache).unwrap()).unwrap().spec().context_tokens, 99);
}

#[test]
fn older_checkpoints_keep_the_rope_base_and_the_template_elsewhere() {
    let (folder, cache) = (folder_of(&checkpoint("granitemoe-published")), TempDir::new().unwrap());
    fs::remove_file(folder.path().join("chat_template.jinja")).unwrap();
    edit_json(&folder.path().join("tokenizer_config.json"), |settings| {
        settings["chat_template"] = "{{ old }}".into()
    });
    edit_json(&folder.path().join("config.json"), |config| {
        (config["rope_parameters"], config["rope_theta"]) = (Value::Null, 1234.into());
    });
    let gguf = Gguf::open(&resolve_locally(&folder, &cache).unwrap()).unwrap();
    assert_eq!(gguf.require::<f32>("granitemoe.rope.freq_base").unwrap(), 1234.0);
    assert_eq!(gguf.require::<&str>("tokenizer.chat_template").unwrap(), "{{ old }}");
}

#[test]
fn the_authors_sampling_defaults_are_kept() {
    let (folder, cache) = (folder_of(&checkpoint("qwen3moe-fused")), TempDir::new().unwrap());
    edit_json(&folder.path().join("generation_config.json"), |generation| {
        (generation["temperature"], generation["top_k"]) = (json!(0.6), json!(20));
    });
    let gguf = Gguf::open(&resolve_locally(&folder, &cache).unwrap()).unwrap();
    assert_eq!(gguf.require::<f32>("general.sampling.temp").unwrap(), 0.6);
    assert_eq!(gguf.require::<i32>("general.sampling.top_k").unwrap(), 20);
    assert_eq!(gguf.get::<f32>("general.sampling.top_p").unwrap(), None);
}

#[test]
fn settings_that_would_be_lost_or_do_not_fit_are_refused() {
    let cases = [
        ("config.json", "model_type", json!("llama"), "architecture \"llama\" is not supported"),
        ("config.json", "model_type", json!("glm4_moe_lite"), "such as --model ggml-org/GLM-4.7-Flash-GGUF"),
        (
            "config.json",
            "model_type",
            json!("gemma4_text"),
            "such as --model ggml-org/gemma-4-26B-A4B-it-GGUF",
        ),
        ("config.json", "model_type", json!("qwen4_moe"), "use a GGUF file of this model"),
        ("config.json", "rope_scaling", json!({"rope_type": "yarn"}), "rope_scaling.rope_type is \"yarn\""),
        ("config.json", "quantization_config", json!({"quant_method": "fp8"}), "quant_method is \"fp8\""),
        ("config.json", "norm_topk_prob", json!(false), "norm_topk_prob is false"),
        ("config.json", "moe_intermediate_size", json!(48), "the expert width is 48"),
        (
            "config.json",
            "moe_intermediate_size",
            json!(64),
            "shape [32, 64], but config.json calls for [64, 64]",
        ),
        (
            "config.json",
            "num_hidden_layers",
            json!(2),
            "\"model.layers.1.input_layernorm.weight\" is missing",
        ),
        ("config.json", "num_experts_per_tok", json!(4), "experts used is 4, but must be at most 3"),
        ("tokenizer.json", "pre_tokenizer", json!({"type": "Metaspace"}), "Metaspace"),
        ("model.safetensors.index.json", "weight_map", json!({"a": "../b"}), "\"../b\" is not a file of"),
    ];
    for (file, key, value, cause) in cases {
        let folder = folder_of(&checkpoint("qwen3moe-published"));
        edit_json(&folder.path().join(file), |json| json[key] = value);
        assert_fails(resolve_locally(&folder, &TempDir::new().unwrap()), cause);
    }
}

#[test]
fn damaged_weights_are_named() {
    let (folder, cache) = (folder_of(&checkpoint("qwen3moe-fused")), TempDir::new().unwrap());
    let path = folder.path().join("model.safetensors");
    let whole = fs::read(&path).unwrap();
    let truncated =
        format!("model.safetensors: the file is truncated: expected {} bytes, found 9000", whole.len());
    let pointer = b"version https://git-lfs.github.com/spec/v1";
    for (bytes, cause) in [(&whole[..9000], &*truncated), (pointer, "not a safetensors file")] {
        fs::write(&path, bytes).unwrap();
        assert_fails(resolve_locally(&folder, &cache), cause);
    }
}
