use std::fs;

use terrace_residency::{ModelKey, Profile, ProfileError};

use crate::rig::{Rig, eager, sizing};

/// Written by the first release. It must open for ever.
const VERSION_1: &[u8] = include_bytes!("version-1.profile");
const MODEL: ModelKey = ModelKey { fingerprint: 0x0123_4567_89ab_cdef, experts: 4 };

fn fixture() -> Profile {
    Profile::decode(VERSION_1, MODEL).unwrap()
}

#[test]
fn version_1_opens_and_decides_the_first_placement() {
    assert_eq!(fixture().rates(), [0.25, 0.0, 1.0, 0.75]);
    let mut rig = Rig::loading(&sizing(2, 2, 2), eager(), Some(&fixture()));
    rig.land_all();
    assert_eq!(rig.in_slots(4), [2, 3]);
}

#[test]
fn what_was_learned_warms_the_next_start() {
    let mut first = Rig::loaded(&sizing(1, 4, 1), eager());
    [3, 3, 1].into_iter().for_each(|expert| first.decode(&[expert]));
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("state/model.profile");
    assert!(Profile::load(&path, MODEL).unwrap().is_none());
    fixture().save(&path).unwrap();
    first.residency.profile(MODEL.fingerprint).save(&path).unwrap();
    assert_eq!(fs::read_dir(path.parent().unwrap()).unwrap().count(), 1);

    let mut second = Rig::loading(&sizing(1, 4, 1), eager(), Profile::load(&path, MODEL).unwrap().as_ref());
    second.land_all();
    assert_eq!(second.in_slots(4), [3]);
}

#[test]
fn a_profile_fits_its_model_with_and_without_a_draft_layer() {
    let main_layers = ModelKey { experts: 2, ..MODEL };
    for (layers, experts, expected) in [(1, 2, &[0][..]), (3, 6, &[2, 3, 4])] {
        let profile = Profile::decode(VERSION_1, main_layers).unwrap();
        let mut rig = Rig::loading(&sizing(layers, 2, expected.len() as u64), eager(), Some(&profile));
        rig.land_all();
        assert_eq!(rig.in_slots(experts), expected);
    }
}

#[test]
fn any_flipped_bit_cut_or_addition_is_refused() {
    for bit in 0..VERSION_1.len() * 8 {
        let mut flipped = VERSION_1.to_vec();
        flipped[bit / 8] ^= 1 << (bit % 8);
        assert!(Profile::decode(&flipped, MODEL).is_err(), "bit {bit}");
        assert!(Profile::decode(&VERSION_1[..bit / 8], MODEL).is_err(), "{} bytes", bit / 8);
    }
    assert!(matches!(Profile::decode(&[VERSION_1, b"\n"].concat(), MODEL), Err(ProfileError::Damaged(_))));
}

#[test]
fn errors_name_the_cause() {
    let refusal = |bytes: &[u8], model| Profile::decode(bytes, model).unwrap_err().to_string();
    assert_eq!(refusal(b"GGUF", MODEL), "it is not an expert profile");
    assert_eq!(refusal(b"TERRPROF\x02\0\0\0", MODEL), "it has version 2, and this build reads version 1");
    assert_eq!(
        refusal(VERSION_1, ModelKey { fingerprint: 1, experts: 8 }),
        "it is for another model: 0123456789abcdef with 4 experts, not 0000000000000001 with 8"
    );
}

#[test]
fn saving_replaces_a_damaged_profile_but_no_other_file() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("file");
    fs::write(&path, &VERSION_1[..5]).unwrap();
    fixture().save(&path).unwrap();
    assert_eq!(Profile::load(&path, MODEL).unwrap(), Some(fixture()));

    fs::write(&path, "GGUF").unwrap();
    assert!(fixture().save(&path).is_err());
    assert_eq!(fs::read(&path).unwrap(), b"GGUF");
}
