//! What is on the machine already: Hugging Face's cache, the first layout of ours, and listing and deleting.

use std::fs;
use std::path::{Path, PathBuf};

use terrace_fetch::State;
use terrace_model::Model;

use crate::mock::{Fault, Files, REPOSITORY, commit, sha256};
use crate::setup::{FILE, Setup, content};
use crate::{assert_fails, checkpoint, folder_of};

/// Written by Terrace 0.1.0. `tests/data/README.md` says how.
const FIRST_LAYOUT: &str = "../../tests/data/cache-v1";

/// Puts files into Hugging Face's cache as `hf download` does, and returns their folder.
fn hf_download(setup: &Setup, number: usize, files: &Files) -> PathBuf {
    let dir = setup.hf_cache.path().join("models--owner--repo");
    let snapshot = dir.join("snapshots").join(commit(number));
    for (name, bytes) in files {
        let (blob, link) = (dir.join("blobs").join(sha256(bytes)), snapshot.join(name));
        for path in [&blob, &link, &dir.join("refs/main")] {
            fs::create_dir_all(path.parent().unwrap()).unwrap();
        }
        fs::write(&blob, bytes).unwrap();
        std::os::unix::fs::symlink(blob, link).unwrap();
    }
    fs::write(dir.join("refs/main"), commit(number)).unwrap();
    snapshot
}

fn copy_tree(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        match entry.file_type().unwrap().is_dir() {
            true => copy_tree(&entry.path(), &to.join(entry.file_name())),
            false => drop(fs::copy(entry.path(), to.join(entry.file_name())).unwrap()),
        }
    }
}

fn listed(setup: &Setup) -> Vec<(String, State)> {
    setup.library.list().into_iter().map(|model| (model.name, model.state)).collect()
}

#[test]
fn gguf_files_in_hugging_faces_cache_are_used_with_no_request_and_never_deleted() {
    let setup = Setup::with_files(&[]);
    let shards = ["Q6_K/m-Q6_K-00001-of-00002.gguf", "Q6_K/m-Q6_K-00002-of-00002.gguf"];
    let older = hf_download(&setup, 0, &vec![(FILE.into(), content(0)), ("m-F16.gguf".into(), content(1))]);
    let newer =
        hf_download(&setup, 1, &[FILE, shards[0], shards[1]].map(|name| (name.into(), content(2))).into());
    assert_eq!(setup.resolve("").unwrap(), newer.join(FILE));
    assert_eq!(setup.resolve(":Q6_K").unwrap(), newer.join(shards[0]));
    assert_eq!(setup.resolve(":F16").unwrap(), older.join("m-F16.gguf"));
    assert_eq!(setup.resolve(&format!("@{}", commit(0))).unwrap(), older.join(FILE));
    assert_eq!(setup.mock.requests().len(), 0);

    assert_fails(setup.library.remove("owner/repo:Q6_K", true), "hf cache rm");
    assert_fails(setup.library.remove(newer.join(FILE).to_str().unwrap(), true), "hf cache rm");
    assert!(newer.join(FILE).exists() && newer.join(shards[0]).exists());
}

#[test]
fn of_a_model_that_hugging_faces_cache_holds_in_part_only_the_rest_is_downloaded() {
    let shards = ["m-00001-of-00002.gguf", "m-00002-of-00002.gguf"];
    let setup = Setup::with_files(&shards);
    hf_download(&setup, 0, &vec![(shards[0].into(), content(0))]);
    assert!(fs::read(setup.resolve("").unwrap()).unwrap() == content(0));
    assert_eq!(setup.mock.downloads(), [(shards[1].to_owned(), 0)]);
}

#[test]
fn a_checkpoint_in_hugging_faces_cache_is_converted_once_and_the_result_outlives_it() {
    let setup = Setup::with_files(&[]);
    let snapshot = hf_download(&setup, 0, &checkpoint("qwen3moe-published"));
    assert_eq!(listed(&setup), [(REPOSITORY.into(), State::Unconverted)]);
    let path = setup.resolve("").unwrap();
    assert_eq!(Model::open(&path).unwrap().spec().name, "repo");
    assert!(path.starts_with(&setup.cache) && snapshot.join("model-00001-of-00003.safetensors").exists());

    fs::remove_dir_all(&setup.hf_cache).unwrap();
    assert_eq!(setup.library.locate(REPOSITORY).unwrap().path(), Some(&*path));
    assert_eq!(setup.mock.requests().len(), 0);
}

#[test]
fn the_first_layout_opens_where_it_lies_and_its_partial_download_goes_on() {
    let setup = Setup::with_files(&[FILE, "m-Q6_K.gguf"]);
    copy_tree(FIRST_LAYOUT.as_ref(), setup.cache.path());
    let hub_dir = setup.cache.path().join("models/hub/owner");
    let expected = [
        ("owner/checkpoint".into(), State::Ready),
        ("owner/repo:Q6_K".into(), State::Partial),
        ("owner/repo:Q8_0".into(), State::Ready),
    ];
    assert_eq!(listed(&setup), expected);
    assert_eq!(setup.resolve(":Q8_0").unwrap(), hub_dir.join("repo").join(FILE));
    let converted = setup.library.locate("owner/checkpoint").unwrap().fetch().unwrap();
    assert_eq!(converted, hub_dir.join("checkpoint/checkpoint-Q8_0.gguf"));
    assert_eq!(Model::open(&converted).unwrap().spec().name, "checkpoint");
    assert_eq!(setup.mock.requests().len(), 0);

    assert!(fs::read(setup.resolve(":Q6_K").unwrap()).unwrap() == content(1));
    assert!(fs::read(setup.pull(":Q8_0").unwrap()).unwrap() == content(0));
    assert_eq!(setup.mock.downloads(), [("m-Q6_K.gguf".to_owned(), 1000)]);
    assert!(hub_dir.join("repo").join(FILE).exists());

    for name in ["owner/checkpoint", REPOSITORY] {
        setup.library.remove(name, true).unwrap();
    }
    assert_eq!(listed(&setup), []);
}

#[test]
fn every_listed_name_opens_and_deletes_its_own_model() {
    let setup = Setup::with_files(&["a-Q8_0.gguf", "b-Q8_0.gguf", "a-UD-Q6_K.gguf", "mmproj-F16.gguf"]);
    setup.mock.push(checkpoint("qwen3moe-fused"));
    setup.mock.state().branches.push(("gguf", 0));
    for suffix in ["", "@gguf:a-Q8_0", "@gguf:b-Q8_0", "@gguf:Q6_K", "@gguf:mmproj-F16"] {
        setup.resolve(suffix).unwrap();
    }
    let folder = folder_of(&checkpoint("granitemoe-fused"));
    setup.library.locate(folder.path().to_str().unwrap()).unwrap().fetch().unwrap();
    setup.mock.state().is_down = true;

    let models = setup.library.list();
    assert_eq!(models.len(), 6);
    assert!(models.iter().any(|model| model.name == "owner/repo@gguf:UD-Q6_K"), "{models:?}");
    // The projector comes first, since it would go with the last of its models.
    for (index, model) in models.iter().rev().enumerate() {
        assert_eq!(setup.library.locate(&model.name).unwrap().path(), Some(&*model.files[0]));
        setup.library.remove(&model.name, false).unwrap();
        assert!(!model.files[0].exists());
        assert_eq!(setup.library.list().len(), models.len() - index - 1, "{}", model.name);
    }
    assert!(folder.path().join("model.safetensors").exists());
}

#[test]
fn a_removal_that_is_unclear_or_not_of_the_cache_deletes_nothing() {
    let setup = Setup::with_files(&[FILE, "m-Q6_K.gguf"]);
    let path = setup.resolve(":Q8_0").unwrap();
    setup.mock.state().faults.extend([Fault::Cut(1000), Fault::Status(404)]);
    assert_fails(setup.resolve(":Q6_K"), "kept for the next start");
    assert_fails(setup.library.remove(REPOSITORY, false), "add --all: owner/repo:Q6_K, owner/repo:Q8_0");

    let own = folder_of(&[(FILE, "mine")]);
    for name in [own.path().join(FILE).to_str().unwrap(), own.path().to_str().unwrap(), "owner/repo:Q2_K"] {
        assert_fails(setup.library.remove(name, true), "is not in Terrace's cache");
    }
    assert!(path.exists() && own.path().join(FILE).exists());
    setup.mock.push(vec![(FILE.into(), content(5))]);
    setup.resolve(&format!("@{}", commit(1))).unwrap();
    assert_eq!(setup.library.remove(REPOSITORY, true).unwrap().len(), 3);
    assert!(!setup.cache.path().join("models/v2/owner/repo").join(commit(0)).exists());
}

const TWO_MODELS: [&str; 5] =
    ["A3B-Q4_K_M.gguf", "B10-Q8_0.gguf", "B10-Q6_K.gguf", "mmproj-A3B-F16.gguf", "mmproj-B10-F16.gguf"];

/// Fetches a model with its projector, and returns that one's file.
fn fetch_seeing(setup: &Setup, quant: &str) -> PathBuf {
    let library = setup.library.clone().with_projectors(true);
    let mut located = library.locate(&format!("{REPOSITORY}:{quant}")).unwrap();
    let projector = located.fetch_projector().unwrap().unwrap();
    located.fetch().unwrap();
    projector
}

#[test]
fn each_model_of_a_repository_gets_its_own_projector_whatever_is_cached() {
    let setup = Setup::with_files(&TWO_MODELS);
    hf_download(&setup, 0, &vec![(TWO_MODELS[3].into(), content(3))]);
    for (quant, projector) in [("Q8_0", 4), ("Q4_K_M", 3), ("Q8_0", 4)] {
        assert!(fetch_seeing(&setup, quant).ends_with(TWO_MODELS[projector]), "{quant}");
    }
    let setup =
        Setup::with_files(&["a/m-Q8_0.gguf", "a/mmproj-F16.gguf", "b/m-Q6_K.gguf", "b/mmproj-F16.gguf"]);
    for (quant, projector) in [("Q8_0", "a/mmproj-F16.gguf"), ("Q6_K", "b/mmproj-F16.gguf")] {
        assert!(fetch_seeing(&setup, quant).ends_with(projector), "{quant}");
    }
}

#[test]
fn a_projector_is_deleted_with_the_last_model_that_it_suits() {
    let setup = Setup::with_files(&TWO_MODELS);
    ["Q4_K_M", "Q8_0", "Q6_K"].into_iter().for_each(|quant| drop(fetch_seeing(&setup, quant)));
    let remove = |suffix: &str| {
        let deleted = setup.library.remove(&format!("{REPOSITORY}{suffix}"), false).unwrap();
        Vec::from_iter(deleted.iter().map(|model| model.files[0].file_name().unwrap().to_owned()))
    };
    assert_eq!(remove(":Q6_K"), [TWO_MODELS[2]]);
    assert_eq!(remove(":Q8_0"), [TWO_MODELS[1], TWO_MODELS[4]]);
    assert_eq!(remove(""), [TWO_MODELS[0], TWO_MODELS[3]]);
    assert_eq!(listed(&setup), []);
}
