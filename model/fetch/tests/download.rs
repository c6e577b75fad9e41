//! Repositories, from a mock hub.

use std::fs;
use std::path::PathBuf;

use tempfile::TempDir;
use terrace_fetch::{Error, Hub, resolve_with};
use terrace_model::Model;

use crate::mock::{Fault, Mock, REPOSITORY};
use crate::{assert_fails, checkpoint};

const FILE: &str = "m-Q8_0.gguf";
const FILE_BYTES: usize = 50_000;

struct Setup {
    mock: Mock,
    cache: TempDir,
}

fn content(seed: usize) -> Vec<u8> {
    (0..FILE_BYTES).map(|index| ((index + seed) % 251) as u8).collect()
}

impl Setup {
    fn new(files: Vec<(String, Vec<u8>)>) -> Self {
        Self { mock: Mock::serve(files), cache: TempDir::new().unwrap() }
    }

    /// The n-th file holds `content(n)`.
    fn with_files(names: &[&str]) -> Self {
        Self::new(names.iter().enumerate().map(|(seed, &name)| (name.to_owned(), content(seed))).collect())
    }

    fn with_faults(faults: &[Fault]) -> Self {
        let setup = Self::with_files(&[FILE]);
        setup.mock.state().faults.extend(faults);
        setup
    }

    fn resolve(&self, suffix: &str) -> Result<PathBuf, Error> {
        let hub = Hub::new(&self.mock.endpoint, Some("test-token".into()));
        resolve_with(&hub, &format!("{REPOSITORY}{suffix}"), self.cache.path())
    }

    #[track_caller]
    fn assert_gives(&self, seed: usize, first_bytes: &[usize]) {
        assert!(fs::read(self.resolve("").unwrap()).unwrap() == content(seed));
        assert_eq!(
            self.mock.downloads().into_iter().map(|(_, first)| first).collect::<Vec<_>>(),
            first_bytes
        );
    }
}

#[test]
fn only_the_chosen_shards_are_fetched_and_then_no_network_is_needed() {
    let shards = ["Q6 K/m-Q6_K-00001-of-00002.gguf", "Q6 K/m-Q6_K-00002-of-00002.gguf"];
    let setup =
        Setup::with_files(&["README.md", "mmproj-Q6_K.gguf", shards[0], shards[1], FILE, "../m-F16.gguf"]);
    let path = setup.resolve(":q6_k").unwrap();
    assert_eq!(path, setup.cache.path().join("models/hub").join(REPOSITORY).join(shards[0]));
    assert!(fs::read(path.with_file_name("m-Q6_K-00002-of-00002.gguf")).unwrap() == content(3));
    assert_eq!(setup.mock.downloads(), shards.map(|name| (name.to_owned(), 0)));
    assert_fails(setup.resolve(":F16"), "owner/repo has no F16 model; it has Q6_K, Q8_0");

    let requests = setup.mock.requests().len();
    setup.mock.state().is_down = true;
    assert_eq!((setup.resolve(":Q6_K").unwrap(), setup.mock.requests().len()), (path, requests));
    assert_fails(setup.resolve(":Q8_0"), "cannot be reached");
}

#[test]
fn the_token_goes_to_the_hub_alone() {
    let setup = Setup::with_faults(&[]);
    setup.assert_gives(0, &[0]);
    for request in setup.mock.requests() {
        assert_eq!(
            request.token.as_deref(),
            (!request.path.starts_with("/storage")).then_some("test-token"),
            "{request:?}"
        );
    }
}

#[test]
fn a_cut_download_goes_on_where_it_stopped() {
    Setup::with_faults(&[Fault::Cut(1000), Fault::Status(503), Fault::Cut(500)])
        .assert_gives(0, &[0, 1000, 1000, 1500]);
    Setup::with_faults(&[Fault::Cut(1000), Fault::IgnoreRange]).assert_gives(0, &[0, 1000]);
}

#[test]
fn the_next_start_goes_on_unless_the_file_has_changed() {
    for (seed, first_byte) in [(0, 1000), (9, 0)] {
        let setup = Setup::with_faults(&[Fault::Cut(1000), Fault::Status(404)]);
        assert_fails(setup.resolve(""), "kept for the next start");
        setup.mock.state().files[0].1 = content(seed);
        setup.assert_gives(seed, &[0, 1000, first_byte]);
    }
}

#[test]
fn a_wrong_download_is_never_used() {
    for (fault, cause) in [
        (Fault::FlipByte, "expected SHA-256"),
        (Fault::Resize(100), "expected 50000 bytes, got 100"),
        (Fault::Resize(FILE_BYTES + 1), "expected 50000 bytes, got 50001"),
        (Fault::Status(403), "set HF_TOKEN"),
    ] {
        let setup = Setup::with_faults(&[fault]);
        assert_fails(setup.resolve(""), cause);
        setup.assert_gives(0, &[0, 0]);
    }
}

#[test]
fn what_the_hub_lacks_is_named() {
    let setup = Setup::with_files(&["m-00001-of-00002.gguf"]);
    assert_fails(setup.resolve(""), "owner/repo lacks m-00002-of-00002.gguf");
    assert_fails(setup.resolve("-typo"), "owner/repo-typo: no such file or folder, and no such repository");
    assert_eq!(setup.mock.downloads(), []);
}

/// The lock is on an open file, so threads contend for it as processes do.
#[test]
fn many_at_once_fetch_and_convert_a_checkpoint_once() {
    let files = checkpoint("qwen3moe-published");
    let setup = Setup::new(files.clone());
    let paths = std::thread::scope(|scope| {
        [(); 4].map(|()| scope.spawn(|| setup.resolve("").unwrap())).map(|thread| thread.join().unwrap())
    });
    assert!(paths.iter().all(|path| path.ends_with("owner/repo/repo-Q8_0.gguf")));
    assert_eq!(Model::open(&paths[0]).unwrap().spec().name, "repo");
    assert_eq!(setup.mock.downloads().len(), files.len());
    let mut kept = fs::read_dir(paths[0].parent().unwrap()).unwrap().map(|entry| entry.unwrap().path());
    assert!(!kept.any(|path| path.extension().is_some_and(|end| end == "safetensors" || end == "part")));

    setup.mock.state().is_down = true;
    assert_eq!(setup.resolve(":Q8_0").unwrap(), paths[0]);
}

#[test]
fn an_unsupported_checkpoint_is_refused_before_its_weights_are_fetched() {
    let config = ("config.json".to_owned(), br#"{"model_type": "llama"}"#.to_vec());
    let setup = Setup::new(vec![config, ("model.safetensors".to_owned(), content(0))]);
    assert_fails(setup.resolve(""), "architecture \"llama\" is not supported, only granitemoe, qwen3_moe");
    assert_eq!(setup.mock.downloads(), [("config.json".to_owned(), 0)]);
}
