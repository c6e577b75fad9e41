use std::fs;
use std::path::Path;

use terrace_engine::{Adapt, Bytes, CacheSize, Device, Settings};

use super::*;

const EXAMPLE: &str = include_str!("../../deploy/terrace.toml");
const MANUAL: &str = include_str!("../../docs/configuration.md");

/// Parses `words`, in which `FILE` stands for a file in `folder` that holds `config`.
fn parse_in(folder: &Path, words: &str, config: impl AsRef<[u8]>) -> Result<Cli> {
    let file = folder.join("t.toml");
    fs::write(&file, config).unwrap();
    let words = words.split(' ').map(|word| if word == "FILE" { file.as_os_str() } else { word.as_ref() });
    Cli::from_arguments(["terrace".as_ref()].into_iter().chain(words).map(OsString::from).collect())
}

fn parse(words: &str, config: impl AsRef<[u8]>) -> Result<Cli> {
    parse_in(tempfile::tempdir().unwrap().path(), words, config)
}

fn engine(cli: Cli) -> crate::flags::EngineFlags {
    match cli.command {
        Command::Serve(serve) => serve.engine,
        Command::Run(run) => run.engine,
        other => panic!("{other:?}"),
    }
}

fn settings(words: &str, config: &str) -> Settings {
    engine(parse(words, config).unwrap()).settings().unwrap()
}

fn refusal(words: &str, config: impl AsRef<[u8]>) -> String {
    let line = format!("{:#}", parse(words, config).unwrap_err());
    assert_eq!(line.lines().count(), 1, "{line}");
    line
}

#[test]
fn the_definition_is_consistent() {
    Cli::command().debug_assert();
}

#[test]
fn without_flags_the_engine_gets_its_own_defaults() {
    let expected = Settings { state_dir: Some("/s".into()), cache_dir: "/c".into(), ..Settings::default() };
    assert_eq!(settings("serve --state-dir /s --cache-dir /c", ""), expected);
}

#[test]
fn flags_override_the_file_wherever_they_stand() {
    let file = "threads = 3\nparallel = 2\ndevice = [0, 1]\nresident-ram = true\nadapt-wait = true\nlog-level = 'debug'";
    let words =
        "--log-level warn run --threads 5 --config FILE --device host --resident-ram=false -- --parallel";
    assert_eq!(parse(words, file).unwrap().log_level, LogLevel::Warn);
    assert_eq!(parse("--config FILE status", file).unwrap().log_level, LogLevel::Debug);
    let settings = settings(words, file);
    assert_eq!((settings.threads, settings.parallel, settings.devices), (Some(5), 2, vec![Device::Host]));
    assert_eq!((settings.resident_ram, settings.adapt_wait), (false, true));
}

#[test]
fn a_file_is_read_as_people_and_windows_write_it() {
    let file = "\u{feff}version = 1\r\nexpert-cache = \"4 GiB\" # half\r\npeer_cache = '4gb'\r\nmax_context = 32_768\r\n\
        device = \"0, host\"\r\npeer-device = 2\r\nadapt-wait = \"yes\"\r\nspec-min-p = 5e-1\r\nlisten = 9000\r\n";
    let settings = settings("serve --config FILE", file);
    assert_eq!([settings.expert_cache, settings.peer_cache], [CacheSize::Bytes(Bytes(4 << 30)); 2]);
    assert_eq!(settings.devices, [Device::Card(0), Device::Host]);
    assert_eq!(
        (settings.max_context.tokens(), settings.adapt_wait, settings.spec_min_p),
        (Some(32768), true, 0.5)
    );
}

#[test]
fn paths_start_from_the_files_folder() {
    let folder = tempfile::tempdir().unwrap();
    let read = |config| engine(parse_in(folder.path(), "serve --config FILE", config).unwrap());
    fs::write(folder.path().join("m.gguf"), "").unwrap();
    assert_eq!(read("model = 'm.gguf'").model, folder.path().join("m.gguf").to_str().unwrap());
    fs::create_dir(folder.path().join("quants")).unwrap();
    assert_eq!(read("model = 'quants:Q8_0'").model, folder.path().join("quants:Q8_0").to_str().unwrap());
    assert_eq!(read("model = 'owner/repo:Q8_0'").model, "owner/repo:Q8_0");
    assert_eq!(read("cache-dir = 'cache'").settings().unwrap().cache_dir, folder.path().join("cache"));
    let forgetful = read("expert-profile = 'off'\ncache-dir = '/c'").settings().unwrap();
    assert_eq!((forgetful.expert_profile, forgetful.state_dir), (None, None));
}

#[test]
fn a_tilde_is_the_home_directory_in_every_path_flag_and_key() {
    let expanded = std::env::home_dir().unwrap().join("some/where");
    let serve = subcommand("serve");
    let takes_path = |hint| matches!(hint, ValueHint::FilePath | ValueHint::DirPath | ValueHint::AnyPath);
    for (key, flag) in config::keys(&serve) {
        let names_a_path = ["FILE", "DIR", "PATH"].iter().any(|word| flag.to_string().contains(word));
        assert_eq!(takes_path(flag.get_value_hint()), names_a_path, "--{key} needs the value hint of a path");
        if names_a_path {
            let meaning = |words: &str, config: &str| format!("{:?}", parse(words, config).unwrap().command);
            let expected = meaning(&format!("serve --{key}={}", expanded.display()), "");
            assert_eq!(meaning(&format!("serve --{key}=~/some/where"), ""), expected);
            assert_eq!(meaning(&format!("serve --{key} ~/some/where"), ""), expected);
            assert_eq!(meaning("serve --config FILE", &format!("{key} = '~/some/where'")), expected);
        }
    }
    for (words, expansions) in
        [("run -m~/a ~/a", 1), ("run --system ~/a -m ~/a", 1), ("models rm ~/a ~/a", 2)]
    {
        let command = format!("{:?}", parse(words, "").unwrap().command);
        let in_home = format!("{:?}", std::env::home_dir().unwrap().join("a"));
        assert_eq!(command.matches(&in_home).count(), expansions, "{command}");
    }
    assert_eq!(settings("serve --config FILE", "cache-dir = '~'").cache_dir, std::env::home_dir().unwrap());
}

#[test]
fn a_nested_command_reads_the_file_too() {
    let file = "cache-dir = '/from/file'\nmodel = 'of/file'";
    let meaning = |words| format!("{:?}", parse(words, file).unwrap().command);
    assert!(meaning("--config FILE models list").contains("/from/file"));
    assert!(meaning("models --config FILE pull").contains("of/file"));
    assert!(!meaning("models pull other/one --config FILE").contains("of/file"));
}

#[test]
fn a_mistake_in_the_file_is_named_with_its_line() {
    let cases = [
        (
            "spec = 2\nexpert-cach = '25%'",
            "t.toml:2: unknown key \"expert-cach\": did you mean \"expert-cache\"?",
        ),
        ("THREADS = 2", "did you mean \"threads\"?"),
        ("zzz = 2", "unknown key \"zzz\": the keys are the flags of `terrace serve --help`"),
        ("config = 'other.toml'", "unknown key \"config\""),
        ("fault-on-token = 1", "unknown key \"fault-on-token\""),
        ("[server]\nlisten = 80", "t.toml:1: the file has no sections such as [server]"),
        ("\nthreads = 'many'", "t.toml:2: invalid value 'many' for threads"),
        ("threads = -1", "invalid value '-1' for threads"),
        ("expert-cache = '4 gigs'", "a size such as 4GiB"),
        ("\n\nexpert-cache = 25%", "t.toml:3: "),
        ("max-context = 64\nmax_context = 32", "t.toml:2: max_context is set twice"),
        ("new-key = 1\nversion = 2", "t.toml:2: the file has format version 2, but this terrace reads 1"),
    ];
    for (config, expected) in cases {
        // A command that has no use for a key still refuses a wrong one.
        for command in ["serve", "status"] {
            let line = refusal(&format!("{command} --config FILE"), config);
            assert!(line.contains(expected), "{config:?} gave: {line}");
        }
    }
    assert!(refusal("serve --config FILE", b"\xff\xfes\0p\0").contains("save it as UTF-8"));
    assert!(refusal("serve --config /nowhere.toml", "").starts_with("cannot read /nowhere.toml"));
}

#[test]
fn a_mistake_on_the_command_line_is_one_line_with_a_tip() {
    assert!(refusal("serve --expert-cach 1", "").contains("'--expert-cache'"));
    assert!(refusal("plan --vram 12", "").contains("add a unit"));
    assert!(refusal("srve", "").contains("'serve'"));
    assert!(refusal("restart-worker", "").contains("<NAME>"));
    assert!(refusal("serve --listen 127.0.0.1", "").contains("such as 127.0.0.1:8080"));
    assert!(parse("serve --help", "").unwrap_err().is::<clap::Error>());
}

#[test]
fn a_refusal_never_suggests_a_hidden_flag_or_command() {
    for words in
        ["serve --stream-abov 1", "run --adapt-decai 1", "plan --sim 1", "gpu-worke", "--no-forecast serve"]
    {
        let line = refusal(words, "");
        let tips = line.split_once("tip:").map_or("", |(_, tips)| tips);
        let hidden = ["--stream-above", "--adapt-decay", "--simd", "-worker'", "--no-forecast"];
        assert!(!hidden.iter().any(|name| tips.contains(name)) && !line.ends_with("; "), "{line}");
    }
}

#[test]
fn stratas_spellings_are_taken() {
    let cases = [
        ("serve --adapt-async 0 --trim-stage-weights", "", Adapt::Blocking),
        ("serve --adapt-async 1 --config FILE", "adapt = 'off'", Adapt::Overlap),
        ("serve --adapt off --config FILE", "adapt-async = 1\ntrim-stage-weights = true", Adapt::Off),
    ];
    cases
        .iter()
        .for_each(|(words, config, adapt)| assert_eq!(settings(words, config).adapt, *adapt, "{words}"));
    assert!(refusal("serve --adapt-async 2", "").contains("--adapt-async"));
    let usual = "serve --expert-cache auto --prefill auto --spec 4 --spec-min-p 0.7 --mtp mtp.gguf --max-context 131072 \
        --kv int8 --kv-resident 32768 --pcie-frac 0.55 --ple-io direct --vram-reserve-mib 450 --vision";
    assert!(settings(usual, "").lacks_projector());
}

#[test]
fn turning_vision_off_overrides_the_files_projector() {
    for (flag, sees) in [("", true), ("--vision", true), ("--vision=false", false)] {
        let settings = settings(format!("serve --config FILE {flag}").trim(), "mmproj = 'tower.gguf'");
        assert_eq!((settings.vision, settings.mmproj.is_some()), (sees, sees), "{flag}");
    }
}

#[test]
fn the_example_file_has_every_key_with_its_default() {
    let lines = EXAMPLE
        .lines()
        .filter_map(|line| line.strip_prefix('#'))
        .filter(|line| line.starts_with(char::is_alphabetic));
    let lines: Vec<_> = lines.collect();
    let serve = subcommand("serve");
    let mut shown: Vec<_> = lines.iter().map(|line| line.split(' ').next().unwrap()).collect();
    let mut keys: Vec<_> = config::keys(&serve).map(|(key, _)| key).collect();
    shown.sort_unstable();
    keys.sort_unstable();
    assert_eq!(shown, keys);
    parse("serve --config FILE", lines.join("\n")).unwrap();

    let meaning = |config: &str| {
        let cli = parse("serve --config FILE", config).unwrap();
        format!("{:?} {:?}", cli.log_level, cli.command)
    };
    assert_eq!(meaning(EXAMPLE), meaning(""));
    for line in lines.iter().filter(|line| !line.ends_with("# example")) {
        assert!(meaning(line) == meaning(""), "deploy/terrace.toml shows `{line}`, which is not the default");
    }
}

#[test]
fn the_manual_has_every_key_with_its_default() {
    for (key, arg) in config::keys(&subcommand("serve")) {
        let is_its_row =
            |line: &&str| [' ', '`'].iter().any(|end| line.starts_with(&format!("| `--{key}{end}")));
        let row =
            MANUAL.lines().find(is_its_row).unwrap_or_else(|| panic!("docs/configuration.md lacks --{key}"));
        if let [default] = arg.get_default_values() {
            assert!(
                row.contains(&format!("| `{}` |", default.display())),
                "the default is {default:?}: {row}"
            );
        }
    }
}
