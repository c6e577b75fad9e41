//! Makes the calls to one worker, in order, and turns all that comes back into events.

use std::io;

use hyper_util::rt::TokioIo;
use terrace_ids::WorkerId;
use terrace_protocol::worker_client::WorkerClient;
use terrace_protocol::{
    Command, DeviceInfo, LoadRequest, Loaded, OpenRequest, ReserveRequest, Reserved, event,
};
use tokio::net::UnixStream;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Status};

use crate::policy::Exit;

pub enum Call {
    Open(OpenRequest),
    Load(LoadRequest),
    Reserve(ReserveRequest),
    Run(UnboundedReceiver<Command>),
}

#[allow(clippy::large_enum_variant, reason = "the large one is the common one")]
pub enum WorkerEvent {
    Opened(DeviceInfo),
    Loaded(Loaded),
    Reserved(Reserved),
    Running,
    /// The worker answered a call with this error.
    Refused(String),
    Event(event::Kind),
    /// The connection is broken.
    HungUp,
    /// The process has been reaped.
    Exited(Exit),
}

pub async fn run(
    id: WorkerId,
    socket: UnixStream,
    calls: UnboundedReceiver<Call>,
    tell: impl Fn(WorkerEvent) + Sync,
) {
    if let Err(error) = converse(socket, calls, &tell).await {
        tracing::debug!("the connection to {id} broke: {error:#}");
    }
    tell(WorkerEvent::HungUp);
}

async fn converse(
    socket: UnixStream,
    mut calls: UnboundedReceiver<Call>,
    tell: &(impl Fn(WorkerEvent) + Sync),
) -> anyhow::Result<()> {
    let mut client = WorkerClient::new(connect(socket).await?).max_decoding_message_size(usize::MAX);
    while let Some(call) = calls.recv().await {
        let answer = match call {
            Call::Open(request) => {
                client.open(request).await.map(|info| WorkerEvent::Opened(info.into_inner()))
            }
            Call::Load(request) => {
                client.load(request).await.map(|loaded| WorkerEvent::Loaded(loaded.into_inner()))
            }
            Call::Reserve(request) => {
                client.reserve(request).await.map(|done| WorkerEvent::Reserved(done.into_inner()))
            }
            Call::Run(commands) => listen(&mut client, commands, tell).await.map(|()| WorkerEvent::HungUp),
        };
        match answer {
            Ok(event) => tell(event),
            Err(status) if status.code() == Code::FailedPrecondition => {
                tell(WorkerEvent::Refused(status.message().into()))
            }
            Err(status) => return Err(status.into()),
        }
    }
    Ok(())
}

async fn listen(
    client: &mut WorkerClient<Channel>,
    commands: UnboundedReceiver<Command>,
    tell: &(impl Fn(WorkerEvent) + Sync),
) -> Result<(), Status> {
    let mut events = client.run(UnboundedReceiverStream::new(commands)).await?.into_inner();
    tell(WorkerEvent::Running);
    while let Some(event) = events.message().await? {
        event.kind.into_iter().map(WorkerEvent::Event).for_each(tell);
    }
    Ok(())
}

async fn connect(socket: UnixStream) -> anyhow::Result<Channel> {
    let mut stream = Some(TokioIo::new(socket));
    // tonic asks for another connection when the first has broken. There is none.
    let once = move |_| std::future::ready(stream.take().ok_or(io::Error::from(io::ErrorKind::NotConnected)));
    Ok(Endpoint::from_static("http://worker").connect_with_connector(tower::service_fn(once)).await?)
}
