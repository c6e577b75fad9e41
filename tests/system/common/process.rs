//! `terrace` as a child process, kept apart from the user's files and from other tests.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::TempDir;

use super::{models, wait_for};

pub fn binary() -> PathBuf {
    let path = std::env::var_os("TERRACE_TEST_BIN").unwrap_or_else(|| env!("CARGO_BIN_EXE_terrace").into());
    std::path::absolute(path).unwrap()
}

/// A temporary folder for a process's state, sockets and output. The cache is the user's own, so that
/// the real model and the compiled kernels are made once.
pub struct Sandbox(TempDir);

impl Default for Sandbox {
    fn default() -> Self {
        let sandbox = Self(TempDir::with_prefix("terrace-test-").unwrap());
        fs::create_dir(sandbox.path("run")).unwrap();
        sandbox
    }
}

impl Sandbox {
    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// `terrace` with these arguments, which are split at spaces. Its output goes to files.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(binary());
        command.args(arguments.split_whitespace()).stdin(Stdio::null());
        command.stdout(File::create(self.path("stdout")).unwrap());
        command.stderr(File::create(self.path("stderr")).unwrap());
        // These are systemd's variables, which come before any other convention.
        command.env("STATE_DIRECTORY", self.path("state")).env("RUNTIME_DIRECTORY", self.path("run"));
        command.env("CACHE_DIRECTORY", models::cache_dir()).env_remove("NOTIFY_SOCKET");
        command
    }

    /// Starts a command that [`command`](Self::command) made.
    pub fn spawn(self, command: &mut Command) -> Process {
        Process { child: command.spawn().expect("terrace starts"), sandbox: self }
    }
}

/// Dropping it stops the process, and prints its log if the test is failing.
pub struct Process {
    child: Child,
    sandbox: Sandbox,
}

impl Process {
    /// `terrace ARGUMENTS --model MODEL`, after `prepare` has had its say.
    pub fn start(arguments: &str, model: &Path, prepare: impl FnOnce(&mut Command)) -> Self {
        let sandbox = Sandbox::default();
        let mut command = sandbox.command(arguments);
        prepare(command.arg("--model").arg(model));
        sandbox.spawn(&mut command)
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn sandbox(&self) -> &Sandbox {
        &self.sandbox
    }

    pub fn stdout(&self) -> String {
        self.read("stdout")
    }

    /// What it and its workers have written to stderr so far.
    pub fn log(&self) -> String {
        self.read("stderr")
    }

    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().unwrap()
    }

    pub fn wait(&mut self) -> ExitStatus {
        wait_for("terrace to exit", || self.exit_status())
    }

    /// Does nothing once the process is reaped, since its id may then be another's.
    pub fn signal(&mut self, signal: Signal) {
        if self.exit_status().is_none() {
            kill(Pid::from_raw(self.pid() as i32), signal).unwrap();
        }
    }

    /// The workers, sockets and shared memory of this process that exist now.
    pub fn belongings(&self) -> Vec<String> {
        let paths = |folder: &Path| fs::read_dir(folder).unwrap().flatten().map(|entry| entry.path());
        let sockets = self.sandbox.path("run");
        let command_lines =
            paths("/proc".as_ref()).filter_map(|process| fs::read_to_string(process.join("cmdline")).ok());
        let workers = command_lines.filter(|line| line.contains(sockets.to_str().unwrap()));
        let board = format!("/dev/shm/terrace-board-{}-", self.pid());
        let segments = paths("/dev/shm".as_ref()).filter(|path| path.to_string_lossy().starts_with(&board));
        let files = paths(&sockets).chain(segments).map(|path| path.display().to_string());
        workers.map(|line| line.replace('\0', " ")).chain(files).collect()
    }

    #[track_caller]
    pub fn assert_left_nothing(&self) {
        assert_eq!(self.belongings(), [""; 0], "left behind");
    }

    fn read(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.sandbox.path(name)).unwrap_or_default()).into_owned()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            eprintln!("--- the end of terrace's log\n{}", lines[lines.len().saturating_sub(60)..].join("\n"));
        }
        // The second signal ends the drain; only a process that ignores both is killed.
        for signal in [Signal::SIGTERM, Signal::SIGINT] {
            self.signal(signal);
        }
        for _ in 0..2000 {
            if self.exit_status().is_none() {
                std::thread::sleep(std::time::Duration::from_millis(5));
            }
        }
        self.signal(Signal::SIGKILL);
        self.child.wait().unwrap();
    }
}
