//! The expert profile warms the next start, and no bad one stops it.

use std::fs;
use std::path::Path;

use crate::common::models::{self, Architecture, DraftHead, Synthetic};
use crate::common::{Completion, Device, Server};
use crate::residency::hit_percent;
use crate::speculation::hybrid;

const IGNORED: &str = "ignoring the expert profile";

/// Serves one short request. Returns its hit rate, and the log.
fn serve_once(model: &Path, flags: &str) -> (f64, String) {
    let server = Server::start(model, Device::Host, &format!("--expert-cache 25% --spec 1 {flags}"));
    server.complete(&Completion::new([7, 7], 1));
    (hit_percent(&server), server.stop().log())
}

#[test]
fn each_model_keeps_its_own_in_the_state_directory() {
    let (model, other) = (models::tiny(), models::synthetic(Synthetic::new(Architecture::GraniteMoe)));
    let folder = tempfile::tempdir().unwrap();
    let flags = format!("--state-dir {}", folder.path().display());
    let (cold, _) = serve_once(&model, &flags);
    let (_, log) = serve_once(&other, &flags);
    assert!(!log.contains(IGNORED), "{log}");
    assert_eq!(fs::read_dir(folder.path().join("profiles")).unwrap().count(), 2);
    let (warm, _) = serve_once(&model, &flags);
    assert!(warm > cold + 25.0, "{cold}% cold, {warm}% warm");
}

#[test]
fn it_outlasts_turning_the_draft_layer_on_and_off() {
    let (model, folder) = (hybrid(Architecture::Qwen35Moe, DraftHead::Random), tempfile::tempdir().unwrap());
    let [cold, with, without] = ["off", model.to_str().unwrap(), "off"]
        .map(|mtp| serve_once(&model, &format!("--state-dir {} --mtp {mtp}", folder.path().display())).0);
    assert!(with.min(without) > cold + 15.0, "{cold}% cold, then {with}% and {without}%");
}

#[test]
fn a_foreign_or_damaged_one_is_ignored_with_a_warning() {
    let (model, other) = (models::tiny(), models::synthetic(Synthetic::new(Architecture::GraniteMoe)));
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("profile");
    let flags = format!("--expert-profile {}", path.display());
    let (cold, _) = serve_once(&model, &flags);
    let learned = fs::read(&path).unwrap();

    let (_, log) = serve_once(&other, &flags);
    assert!(log.contains(IGNORED) && log.contains("it is for another model"), "{log}");
    assert_eq!(fs::read(&path).unwrap(), learned, "the first model still needs it");

    fs::write(&path, &learned[..learned.len() / 2]).unwrap();
    let (hits, log) = serve_once(&model, &flags);
    assert!(log.contains(IGNORED) && log.contains("it is damaged"), "{log}");
    assert_eq!(hits, cold);
    assert_eq!(fs::read(&path).unwrap(), learned, "it is learned again");
}
