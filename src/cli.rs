//! The commands, and how a command line and a configuration file become one of them.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Result, anyhow};
use clap::parser::ValueSource;
use clap::{ArgMatches, Args, CommandFactory, FromArgMatches, Parser, Subcommand, ValueHint};

use crate::commands::{admin, bench, chat, doctor, manual, models, plan, run, serve};
use crate::log::LogLevel;
use crate::{config, paths, usage};

const EXAMPLES: &str = "\
Examples:
  terrace run \"Why is the sky blue?\"
  terrace plan --model Qwen/Qwen3-30B-A3B-GGUF:Q4_K_M
  terrace serve --model model.gguf
  terrace status";

/// Runs Mixture-of-Experts language models larger than the graphics cards in the box
///
/// The dense part of the model and the most used experts live on the cards. The other experts are computed on
/// the CPU, or on a second card. An answer never depends on where an expert ran, and goes on when a worker dies.
#[derive(Debug, Parser)]
#[command(name = "terrace", version, args_override_self = true, max_term_width = 110, after_help = EXAMPLES)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,

    /// Read settings from a TOML file, whose keys are the flags of `terrace serve`; flags override it
    #[arg(long, global = true, value_name = "FILE", value_hint = ValueHint::FilePath, help_heading = "General")]
    config: Option<PathBuf>,

    /// How much is logged on stderr; debug adds a line for each window
    #[arg(
        long,
        global = true,
        value_name = "LEVEL",
        ignore_case = true,
        default_value = "info",
        help_heading = "General"
    )]
    pub log_level: LogLevel,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Print one answer
    #[command(allow_negative_numbers = true)]
    Run(run::Run),
    /// Hold a conversation in the terminal
    #[command(allow_negative_numbers = true)]
    Chat(chat::Chat),
    /// Serve a model over HTTP and gRPC
    #[command(allow_negative_numbers = true)]
    Serve(serve::Serve),
    /// Show how a model would be spread over the cards and RAM, without loading or downloading it
    #[command(allow_negative_numbers = true)]
    Plan(plan::Plan),
    /// List, download, describe and delete models
    #[command(subcommand)]
    Models(models::Models),
    /// Show a running service's workers, hit rates and timing
    Status(admin::ShowStatus),
    /// Replace a worker of a running service; its requests pause, and then go on
    RestartWorker(admin::RestartWorker),
    /// Measure prefill and decode speed, and where a window's time goes
    #[command(allow_negative_numbers = true)]
    Bench(bench::Bench),
    /// Check this machine, and say what to do about each problem
    Doctor(doctor::Doctor),
    /// Print a shell's completion script
    Completions(manual::Completions),
    #[command(hide = true)]
    ManPages(manual::ManPages),
    #[command(hide = true)]
    GpuWorker(Worker),
    #[command(hide = true)]
    CpuWorker(Worker),
}

#[derive(Args, Debug)]
pub struct Worker {
    #[arg(long)]
    pub name: Option<String>,
}

impl Cli {
    /// A `clap::Error` comes back only for help and the version, which are to be printed as they are.
    pub fn from_arguments(mut arguments: Vec<OsString>) -> Result<Self> {
        let parse = |arguments: &[OsString]| Self::command().try_get_matches_from(arguments).map_err(refusal);
        let matches = parse(&arguments)?;
        let (mut command, mut given, mut after_name) = (&definition(), &matches, 1);
        while let Some((name, inner)) = given.subcommand() {
            (command, given) = (command.find_subcommand(name).expect("clap found it"), inner);
            let is_name = |index: &usize| arguments[*index] == name && arguments[index - 1] != "--config";
            after_name = (after_name..arguments.len()).find(is_name).expect("the command was named") + 1;
        }
        paths::expand_tildes(&mut arguments, command, given);
        if let Some(path) = given.get_one::<PathBuf>("config") {
            let entries = config::read(&terrace_fetch::expand_tilde(path), &subcommand("serve"))?;
            let taken = entries.into_iter().filter(|entry| takes_from_file(command, given, &entry.id));
            arguments.splice(after_name..after_name, taken.map(|entry| entry.flag));
        }
        Self::from_arg_matches(&parse(&arguments)?).map_err(refusal)
    }
}

/// The commands, each with the global flags filled in.
fn definition() -> clap::Command {
    let mut terrace = Cli::command();
    terrace.build();
    terrace
}

fn subcommand(name: &str) -> clap::Command {
    definition().find_subcommand(name).expect("the name is a subcommand's").clone()
}

/// A command takes the keys that it has a flag for, so one file serves them all. The command line overrides a key
/// by giving its flag, or one that excludes it. `--vision=false` excludes `mmproj`, which would turn it on again.
fn takes_from_file(command: &clap::Command, given: &ArgMatches, key: &clap::Id) -> bool {
    let is_given = |name: &str| {
        given.ids().any(|id| id == name) && given.value_source(name) == Some(ValueSource::CommandLine)
    };
    if key == "mmproj" && is_given("vision") && !given.get_flag("vision") {
        return false;
    }
    let on_command_line = command.get_arguments().filter(|flag| is_given(flag.get_id().as_str()));
    let mut overridden =
        on_command_line.flat_map(|flag| command.get_arg_conflicts_with(flag).into_iter().chain([flag]));
    command.get_arguments().any(|flag| flag.get_id() == key) && !overridden.any(|flag| flag.get_id() == key)
}

fn refusal(error: clap::Error) -> anyhow::Error {
    use clap::error::ErrorKind::{DisplayHelp, DisplayHelpOnMissingArgumentOrSubcommand, DisplayVersion};
    match error.kind() {
        DisplayHelp | DisplayHelpOnMissingArgumentOrSubcommand | DisplayVersion => error.into(),
        _ => anyhow!(usage::one_line(&error, &Cli::command())),
    }
}

#[cfg(test)]
mod tests;
