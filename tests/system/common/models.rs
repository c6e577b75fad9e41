//! The models that tests run: synthetic ones, the tiny references in `tests/data`, and the real one.

use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use tempfile::TempPath;
use terrace_model::gguf::{Gguf, Header, token_type};
pub use terrace_model::synthetic::{Architecture, DraftHead, Mix, Synthetic, VOCAB};

/// A model's file, which is removed when this is dropped.
pub fn synthetic(settings: Synthetic) -> TempPath {
    edited(settings, |_| ())
}

pub fn edited(settings: Synthetic, edit: impl FnOnce(&mut Header)) -> TempPath {
    let path = new_file();
    settings.write_with(&path, edit).unwrap();
    path
}

/// The model without its draft layer, and that layer in a file for `--mtp`.
pub fn apart(settings: Synthetic) -> (TempPath, TempPath) {
    let (model, draft) = (new_file(), new_file());
    settings.write_main(&model).unwrap();
    settings.write_draft(&draft).unwrap();
    (model, draft)
}

/// One of the models in `tests/data`, in Q8_0.
pub fn quantized(name: &str) -> TempPath {
    let path = new_file();
    terrace_model::synthetic::write_quantized(&data(&format!("{name}.gguf")), &path, |_| ()).unwrap();
    path
}

/// One of the models in `tests/data`, in which the last three ordinary tokens have become a picture's markers.
pub fn seeing(name: &str) -> TempPath {
    let (from, path) = (data(&format!("{name}.gguf")), new_file());
    let gguf = Gguf::open(&from).unwrap();
    let [mut tokens, mut merges]: [Vec<String>; 2] =
        ["tokens", "merges"].map(|key| gguf.require(&format!("tokenizer.ggml.{key}")).unwrap());
    let mut types: Vec<i32> = gguf.require("tokenizer.ggml.token_type").unwrap();
    merges.truncate(merges.len() - 3);
    for (id, marker) in (256 + merges.len()..).zip(["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]) {
        (tokens[id], types[id]) = (marker.into(), token_type::CONTROL);
    }
    terrace_model::synthetic::write_edited(&from, &path, |header| {
        header.set_bpe("qwen35", tokens, types, merges)
    })
    .unwrap();
    path
}

fn new_file() -> TempPath {
    tempfile::Builder::new().prefix("terrace-test-").suffix(".gguf").tempfile().unwrap().into_temp_path()
}

/// The default synthetic qwen3moe: 4 layers of 16 experts in a Q4_K_M mix.
pub fn tiny() -> TempPath {
    synthetic(Synthetic::new(Architecture::Qwen3Moe))
}

/// Ordinary tokens of a synthetic model, which differ from seed to seed.
pub fn prompt(length: usize, seed: u64) -> Vec<u32> {
    let values = terrace_format::random::random_values(length, seed);
    values.into_iter().map(|value| (value.abs() * 1e5) as u32 % 512).collect()
}

/// A file of `tests/data`. Tests run in the repository's root.
pub fn data(name: &str) -> PathBuf {
    std::path::absolute(Path::new("tests/data").join(name)).unwrap()
}

/// Where `terrace` keeps its cache for this user.
pub fn cache_dir() -> PathBuf {
    let base = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    base.or_else(|| Some(std::env::home_dir()?.join(".cache")))
        .unwrap_or_else(std::env::temp_dir)
        .join("terrace")
}

/// The path of the real model, and the turn to run it: tests of it take gigabytes and every core, so
/// they go one at a time.
pub struct RealModel {
    path: &'static Path,
    _turn: MutexGuard<'static, ()>,
}

/// The default model, which is downloaded once for all tests and for `terrace` itself.
pub fn real() -> RealModel {
    static TURN: Mutex<()> = Mutex::new(());
    static PATH: OnceLock<PathBuf> = OnceLock::new();
    let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    let path = PATH.get_or_init(|| {
        let model =
            std::env::var("TERRACE_TEST_MODEL").unwrap_or_else(|_| terrace_fetch::DEFAULT_MODEL.to_owned());
        terrace_fetch::resolve(&model, &cache_dir()).unwrap_or_else(|error| panic!("{error}"))
    });
    RealModel { path, _turn: turn }
}

impl Deref for RealModel {
    type Target = Path;

    fn deref(&self) -> &Path {
        self.path
    }
}
