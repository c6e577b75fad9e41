//! Repositories, from a mock hub.

use std::fs;
use std::time::{Duration, Instant};

use terrace_model::Model;

use crate::mock::{Fault, REPOSITORY, commit};
use crate::setup::{FILE, FILE_BYTES, Setup, content};
use crate::{assert_fails, checkpoint};

#[test]
fn only_the_chosen_shards_are_fetched_and_then_no_network_is_needed() {
    let shards = ["Q6 K/m-Q6_K-00001-of-00002.gguf", "Q6 K/m-Q6_K-00002-of-00002.gguf"];
    let setup =
        Setup::with_files(&["README.md", "mmproj-Q6_K.gguf", shards[0], shards[1], FILE, "../m-F16.gguf"]);
    let path = setup.resolve(":q6_k").unwrap();
    assert_eq!(
        path,
        setup.cache.path().join(format!("models/v2/{REPOSITORY}/{}/files/{}", commit(0), shards[0]))
    );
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
        setup.mock.push(vec![(FILE.into(), content(seed))]);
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
    assert_fails(setup.resolve("@v9"), "has no repository owner/repo with a revision v9");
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
    assert!(paths.iter().all(|path| path.ends_with("repo-Q8_0.gguf")));
    assert_eq!(Model::open(&paths[0]).unwrap().spec().name, "repo");
    assert_eq!(setup.mock.downloads().len(), files.len());
    let mut kept = fs::read_dir(paths[0].with_file_name("files")).unwrap().map(|entry| entry.unwrap().path());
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

#[test]
fn a_rate_limit_is_waited_out_for_as_long_as_the_hub_says() {
    for header in ["retry-after: 1", "ratelimit: \"resolvers\";r=0;t=0"] {
        let (setup, start) = (Setup::with_faults(&[Fault::Limit(header)]), Instant::now());
        setup.assert_gives(0, &[0, 0]);
        assert!(start.elapsed() >= Duration::from_secs(1), "{header}");
    }
    let setup = Setup::with_faults(&[Fault::Limit("retry-after: 86400")]);
    assert_fails(setup.resolve(""), "asks for a pause of 86400 s");
}

#[test]
fn a_commit_during_a_download_does_not_mix_two_revisions() {
    let shards = ["m-00001-of-00002.gguf", "m-00002-of-00002.gguf"];
    let setup = Setup::with_files(&shards);
    let located = setup.library.locate(REPOSITORY).unwrap();
    setup.mock.push(shards.map(|name| (name.to_owned(), content(9))).into());
    assert!(fs::read(located.fetch().unwrap().with_file_name(shards[1])).unwrap() == content(1));
}

#[test]
fn fetching_one_file_leaves_the_others_and_only_a_pull_updates_them() {
    let setup = Setup::with_files(&[FILE, "m-Q6_K.gguf"]);
    let old = setup.resolve(":Q8_0").unwrap();
    setup.mock.push(vec![(FILE.into(), content(7)), ("m-Q6_K.gguf".into(), content(8))]);
    assert!(fs::read(setup.resolve(":Q6_K").unwrap()).unwrap() == content(8));
    assert_eq!(setup.resolve(":Q8_0").unwrap(), old);

    let new = setup.pull(":Q8_0").unwrap();
    assert_eq!(setup.resolve(":Q8_0").unwrap(), new);
    assert!(fs::read(new).unwrap() == content(7) && fs::read(old).unwrap() == content(0));
}

#[test]
fn a_pull_downloads_nothing_that_a_new_commit_left_unchanged() {
    for files in [vec![(FILE.to_owned(), content(0))], checkpoint("qwen3moe-fused")] {
        let setup = Setup::new(files.clone());
        let (old, downloads) = (setup.resolve("").unwrap(), setup.mock.downloads());
        setup.mock.push([files, vec![("README.md".into(), content(1))]].concat());
        let new = setup.pull("").unwrap();
        assert!(new != old && fs::read(new).unwrap() == fs::read(old).unwrap());
        assert_eq!(setup.mock.downloads(), downloads);
    }
}

#[test]
fn a_revision_is_a_branch_or_a_commit_and_is_kept_apart_from_main() {
    let setup = Setup::with_files(&[FILE]);
    setup.mock.push(vec![(FILE.into(), content(1))]);
    setup.mock.state().branches.push(("refs/pr/1", 0));
    let read = |suffix: &str| fs::read(setup.resolve(suffix).unwrap()).unwrap();
    assert!(read("@refs/pr/1") == content(0) && read("") == content(1));

    setup.mock.state().is_down = true;
    for suffix in
        ["@refs/pr/1:Q8_0", ":Q8_0@refs/pr/1", &format!("@{}", commit(0)), &format!("@{}", &commit(0)[..7])]
    {
        assert!(read(suffix) == content(0), "{suffix}");
    }
    assert!(read("@main") == content(1));
    assert!(setup.library.locate("https://huggingface.co/owner/repo").unwrap().path().is_some());
}

#[test]
fn a_file_larger_than_the_disk_is_refused_before_its_first_byte() {
    let setup = Setup::with_files(&[FILE]);
    setup.mock.state().padded_to = Some(1 << 60);
    assert_fails(setup.resolve(""), "too little disk space");
    assert_eq!(setup.mock.downloads(), []);
}

#[test]
fn a_projector_comes_with_its_model_if_it_is_wanted() {
    let setup = Setup::with_files(&[FILE, "mmproj-BF16.gguf", "mmproj-F16.gguf", "mmproj-another-F16.gguf"]);
    setup.resolve("").unwrap();
    let library = setup.library.clone().with_projectors(true);
    for missing_bytes in [FILE_BYTES as u64, 0] {
        let mut located = library.locate(crate::mock::REPOSITORY).unwrap();
        assert_eq!(located.download_bytes(), missing_bytes);
        assert!(std::fs::read(located.fetch_projector().unwrap().unwrap()).unwrap() == content(2));
    }
    assert_eq!(setup.mock.downloads().len(), 2);

    let setup = Setup::with_files(&[FILE]);
    let located = setup.library.with_projectors(true).locate(crate::mock::REPOSITORY);
    assert_fails(located.and_then(|located| located.fetch()), "owner/repo has no vision projector");
}
