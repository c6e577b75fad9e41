//! `terrace serve` on free ports.

use std::ops::Deref;
use std::path::Path;
use std::process::Command;

use nix::sys::signal::Signal;

use super::{Client, Device, Process, wait_for};

/// It dereferences to its [`Client`].
pub struct Server {
    pub process: Process,
    /// `HOST:PORT`.
    pub grpc: String,
    client: Client,
}

impl Server {
    /// Waits until it serves. `flags` are split at spaces, and a `--device` among them replaces `device`.
    #[track_caller]
    pub fn start(model: &Path, device: Device, flags: &str) -> Self {
        let mut server = Self::launch(model, device, flags, |_| ());
        server.wait_until_serving();
        server
    }

    /// Waits only until its ports are open. `prepare` may add arguments and set variables.
    #[track_caller]
    pub fn launch(model: &Path, device: Device, flags: &str, prepare: impl FnOnce(&mut Command)) -> Self {
        let mut arguments = format!("serve {flags}");
        for (flag, value) in [("--device", device.name()), ("--listen", "0"), ("--grpc-listen", "0")] {
            if !flags.split_whitespace().any(|given| given == flag) {
                arguments += &format!(" {flag} {value}");
            }
        }
        let mut process = Process::start(&arguments, model, prepare);
        let [http, grpc] = ["HTTP", "gRPC"].map(|protocol| {
            wait_for("the ports to open", || {
                assert_eq!(process.exit_status(), None, "terrace {arguments} ended");
                let log = process.log();
                let rest = log.split_once(&format!("listening for {protocol} on "))?.1;
                Some(rest.split_once('\n')?.0.to_owned())
            })
        });
        Self { process, grpc, client: Client::new(&http) }
    }

    #[track_caller]
    pub fn wait_until_serving(&mut self) {
        wait_for("the service to be ready", || {
            assert_eq!(self.process.exit_status(), None, "terrace ended before it served");
            self.client.is_healthy().then_some(())
        });
    }

    /// Runs a client command such as `restart-worker cpu` against this server, to its end.
    pub fn admin(&self, arguments: &str) -> Process {
        let sandbox = super::Sandbox::default();
        let mut command = sandbox.command(&format!("{arguments} --server {}", self.grpc));
        let mut process = sandbox.spawn(&mut command);
        process.wait();
        process
    }

    /// Sends SIGTERM, and checks that it exits with success and leaves nothing behind.
    #[track_caller]
    pub fn stop(mut self) -> Process {
        self.process.signal(Signal::SIGTERM);
        let status = self.process.wait();
        assert!(status.success(), "terrace ended with {status}");
        self.process.assert_left_nothing();
        self.process
    }
}

impl Deref for Server {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}
