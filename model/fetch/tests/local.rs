//! Paths, and the choice among a folder's files.

use tempfile::TempDir;
use terrace_fetch::{Hub, Library};

use crate::mock::Mock;
use crate::{assert_fails, folder_of, resolve_locally};

fn choose(names: &[&str], suffix: &str) -> Result<std::path::PathBuf, terrace_fetch::Error> {
    let folder = folder_of(&names.iter().map(|name| (name, "")).collect::<Vec<_>>());
    let path = resolve_locally(format!("{}{suffix}", folder.path().display()), &TempDir::new().unwrap())?;
    Ok(path.strip_prefix(folder.path()).unwrap().to_owned())
}

#[test]
fn a_quant_is_a_whole_word_in_any_case() {
    let names = [
        "m-BF16.gguf",
        "m-F16.gguf",
        "m-F16-v2.gguf",
        "m-IQ4_XS-imat.gguf",
        "m.Q4_K_M.gguf",
        "m-UD-Q4_K_XL.gguf",
        "m_q4_k.gguf",
        "mmproj-F16.gguf",
    ];
    for (suffix, expected) in [
        ("", "m.Q4_K_M.gguf"),
        (":f16", "m-F16.gguf"),
        (":iq4_xs", "m-IQ4_XS-imat.gguf"),
        (":Q4_K", "m_q4_k.gguf"),
        (":Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        (":m-BF16.gguf", "m-BF16.gguf"),
        ("/m-F16.gguf", "m-F16.gguf"),
    ] {
        assert_eq!(choose(&names, suffix).unwrap(), *expected, "{suffix}");
    }
}

#[test]
fn the_only_model_needs_no_name() {
    let names = [
        "mmproj-F16.gguf",
        "imatrix.gguf",
        "mtp-m-Q8_0.gguf",
        "dflash-m-Q8_0.gguf",
        "drafts/Eagle3-m-Q4_K_M.gguf",
        "dspark-m-Q6_K.gguf",
        "Q6_K/m-Q6_K-00002-of-00002.gguf",
        "Q6_K/m-Q6_K-00001-of-00002.gguf",
    ];
    assert_eq!(choose(&names, "").unwrap(), *"Q6_K/m-Q6_K-00001-of-00002.gguf");
}

#[test]
fn an_exact_name_wins() {
    let names = [
        "m-Q4_K_M.gguf",
        "m-UD-Q4_K_M.gguf",
        "dflash-m-Q4_K_M.gguf",
        "m-Q8_0.gguf",
        "small-m-Q8_0.gguf",
        "old/m-Q8_0.gguf",
        "split/m-Q6_K-00001-of-00002.gguf",
        "split/m-Q6_K-00002-of-00002.gguf",
    ];
    for (suffix, expected) in [
        ("", names[0]),
        (":Q4_K_M", names[0]),
        (":ud-q4_k_m", names[1]),
        (":dflash-m-Q4_K_M", names[2]),
        (":m-Q8_0", names[3]),
        (":m-Q8_0.gguf", names[3]),
        (":old/m-Q8_0.gguf", names[5]),
        (":m-Q6_K-00002-of-00002.gguf", names[6]),
    ] {
        assert_eq!(choose(&names, suffix).unwrap(), *expected, "{suffix}");
    }
}

#[test]
fn a_wrong_or_unclear_choice_lists_what_there_is() {
    let names = ["small-Q6_K.gguf", "large-Q6_K.gguf", "small-F16-v2.gguf"];
    assert_fails(choose(&names, ":Q2_K"), "has no Q2_K model; it has F16, Q6_K");
    assert_fails(choose(&names, ":Q6_K"), "after a colon: large-Q6_K, small-Q6_K");
    assert_fails(choose(&names, ""), "after a colon: large-Q6_K, small-F16-v2, small-Q6_K");
    assert_fails(choose(&["model.safetensors"], ":Q4_K_M"), "has no Q4_K_M model; it has Q8_0");
    assert_fails(choose(&["README.md"], ""), "holds neither");
}

#[test]
fn a_mistyped_path_is_not_taken_for_a_repository() {
    for path in
        ["models/m.gguf", "m.gguf", "./models/m", "../m", "/models/m", "a/b/c", "~/m", "a/..", "a/b@../c", ""]
    {
        assert_fails(
            resolve_locally(path, &TempDir::new().unwrap()),
            &format!("{path}: no such file or folder"),
        );
    }
}

#[test]
fn a_projector_is_found_above_a_quants_folder_and_at_either_end_of_a_link() {
    let names = [
        "a/Q4_K_M/m.gguf",
        "a/mmproj-F16.gguf",
        "a/other/m.gguf",
        "b/Q4_K_M/m.gguf",
        "b/Q4_K_M/mmproj-m.gguf",
        "mmproj-other.gguf",
    ];
    let (folder, mock) = (folder_of(&names.map(|name| (name, ""))), Mock::serve(Vec::new()));
    let root = folder.path().canonicalize().unwrap();
    std::os::unix::fs::symlink(names[3], root.join("link.gguf")).unwrap();
    let library =
        Library::new(Hub::new(&mock.endpoint, None), &root.join("cache"), None).with_projectors(true);
    let projector = |model: &str| library.locate(root.join(model).to_str().unwrap())?.fetch_projector();
    for (model, expected) in [(names[0], 1), ("a:Q4_K_M", 1), ("b:Q4_K_M", 4), ("link.gguf", 4)] {
        assert_eq!(projector(model).unwrap(), Some(root.join(names[expected])), "{model}");
    }
    assert_fails(projector(names[2]), "a/other has no vision projector");
}
