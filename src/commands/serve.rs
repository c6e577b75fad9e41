//! `terrace serve`.

use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueHint};
use terrace_api::{Bounds, Server, ServerOptions};
use terrace_engine::{EngineHandle, notify};
use tracing::info;

use crate::flags::EngineFlags;
use crate::request_flags::RequestFlags;
use crate::session::Session;
use crate::signals::{Signals, Stop};
use crate::terminal;

pub const DEFAULT_GRPC_ADDRESS: &str = "127.0.0.1:50051";
/// How long the ends of the answers may take to reach slow clients, once the engine has stopped.
const FLUSH: Duration = Duration::from_secs(2);

/// `None` is `off`. The alias keeps clap from taking the flag itself for optional.
pub type GrpcAddress = Option<SocketAddr>;

#[derive(Args, Debug)]
#[command(next_help_heading = "Service")]
pub struct Serve {
    /// The address for HTTP: HOST:PORT, or a port on loopback; port 0 takes a free one
    #[arg(long, value_name = "ADDR", value_parser = address, default_value = "127.0.0.1:8080")]
    listen: SocketAddr,

    /// The address for gRPC, written as for --listen, or off
    #[arg(long, value_name = "ADDR", value_parser = grpc_address, default_value = DEFAULT_GRPC_ADDRESS)]
    grpc_listen: GrpcAddress,

    /// A file with the key that clients must send as a bearer token; health checks need none
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    api_key_file: Option<PathBuf>,

    /// After SIGTERM, how long running requests may take to finish; a second signal ends them at once
    #[arg(long, value_name = "SECONDS", default_value_t = 30)]
    drain_seconds: u32,

    #[command(flatten)]
    requests: RequestFlags,

    #[command(flatten)]
    pub engine: EngineFlags,
}

impl Serve {
    pub async fn run(self) -> Result<()> {
        let mut signals = Signals::catch()?;
        let settings = self.engine.settings()?;
        let api_key = self.api_key_file.as_deref().map(read_api_key).transpose()?;
        // A port in use should be known before a long download, and health checks get their answer meanwhile.
        let server = Server::start(ServerOptions {
            http: self.listen,
            grpc: self.grpc_listen,
            api_key,
            allowed_origins: self.requests.allow_origin.clone(),
            bounds: if settings.vision { Bounds::default().with_pictures() } else { Bounds::default() },
        })?;
        let options = self.requests.options(settings.parallel);
        let starting = notify::keep_starting();
        let session = match signals
            .interrupt(Session::start(&self.engine.model, self.engine.chat_template.as_deref(), settings))
            .await
        {
            Err(error) if error.is::<Stop>() => return Ok(()),
            session => session?,
        };
        let service = session.service.with_options(options);
        server.attach(service.clone());

        let engine = &session.engine;
        let serve = async {
            engine.ready().await?;
            drop(starting);
            notify::ready();
            info!("serving {} at http://{}", service.name(), server.http_addr());
            engine.stopped().await
        };
        let outcome = tokio::select! {
            outcome = serve => engine.stop(Duration::ZERO).await.and(outcome),
            stop = signals.next() => self.drain(engine, stop, &mut signals).await,
        };
        server.shutdown(FLUSH).await;
        outcome
    }

    async fn drain(&self, engine: &EngineHandle, stop: Stop, signals: &mut Signals) -> Result<()> {
        info!("{stop}: running requests have {} s to finish", self.drain_seconds);
        tokio::select! {
            outcome = engine.stop(Duration::from_secs(self.drain_seconds.into())) => outcome,
            _ = signals.next() => engine.stop(Duration::ZERO).await,
        }
    }
}

pub fn read_api_key(path: &Path) -> Result<String> {
    let text = std::fs::read_to_string(path)
        .with_context(|| format!("cannot read the API key in {}", path.display()))?;
    let key = terminal::without_bom(&text).trim();
    ensure!(
        !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_graphic()),
        "{} must hold one API key, of ASCII characters without spaces",
        path.display()
    );
    Ok(key.to_owned())
}

pub fn grpc_address(text: &str) -> Result<GrpcAddress> {
    (text != "off").then(|| address(text)).transpose()
}

pub fn address(text: &str) -> Result<SocketAddr> {
    if let Ok(port) = text.trim_start_matches(':').parse() {
        return Ok((Ipv4Addr::LOCALHOST, port).into());
    }
    // `localhost` may list ::1 first, where clients of the default address would not find the service.
    let found = text.to_socket_addrs().ok().and_then(|found| found.min_by_key(SocketAddr::is_ipv6));
    found.context("expected a known host and a port, such as 127.0.0.1:8080 or [::]:8080")
}
