//! The gRPC side of a worker. Calls become plain blocking methods on the worker's main thread.

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::mpsc;

use anyhow::{Context, Result};
use tokio::sync::{mpsc as async_mpsc, oneshot};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Request, Response, Status, Streaming};

use crate::worker_server::{Worker, WorkerServer};
use crate::{
    BusyPoll, Command, DeviceInfo, Event, LoadRequest, Loaded, OpenRequest, ReserveRequest, Reserved,
    command, event,
};

/// A window may carry an embedding for each of its tokens.
const MAX_MESSAGE_BYTES: usize = 1 << 30;

pub trait Service: 'static {
    fn open(&mut self, request: OpenRequest) -> Result<DeviceInfo>;
    fn load(&mut self, request: LoadRequest) -> Result<Loaded>;
    fn reserve(&mut self, request: ReserveRequest) -> Result<Reserved>;
    /// Starts the worker's threads, and returns what hands each command to one of them without blocking.
    fn run(&mut self, events: Events) -> Result<Box<dyn FnMut(command::Kind) + Send>>;
}

/// The worker's end of the event stream.
#[derive(Clone)]
pub struct Events(async_mpsc::UnboundedSender<Result<Event, Status>>);

impl Events {
    pub fn send(&self, kind: event::Kind) {
        // If the coordinator has gone, the process is about to exit.
        let _ = self.0.send(Ok(Event { kind: Some(kind) }));
    }

    /// Runs `work` on a new thread. Its error is reported as the worker's fault.
    pub fn spawn(&self, name: &str, work: impl FnOnce(&Self) -> Result<()> + Send + 'static) -> Result<()> {
        let events = self.clone();
        let thread = std::thread::Builder::new().name(name.into()).spawn(move || {
            if let Err(error) = work(&events) {
                events.send(event::Kind::Fault(format!("{error:#}")));
            }
        });
        thread.map(drop).with_context(|| format!("cannot start the {name} thread"))
    }
}

type Call<S> = Box<dyn FnOnce(&mut S) + Send>;

struct Shell<S>(mpsc::Sender<Call<S>>);

impl<S: Service> Shell<S> {
    async fn call<T: Send + 'static>(
        &self,
        method: impl FnOnce(&mut S) -> Result<T> + Send + 'static,
    ) -> Result<T, Status> {
        let (reply, answer) = oneshot::channel();
        let _ = self.0.send(Box::new(move |service| drop(reply.send(method(service)))));
        let result = answer.await.map_err(|_| Status::internal("the worker's main thread has ended"))?;
        result.map_err(|error| Status::failed_precondition(format!("{error:#}")))
    }
}

#[tonic::async_trait]
impl<S: Service> Worker for Shell<S> {
    type RunStream = UnboundedReceiverStream<Result<Event, Status>>;

    async fn open(&self, request: Request<OpenRequest>) -> Result<Response<DeviceInfo>, Status> {
        self.call(|service| service.open(request.into_inner())).await.map(Response::new)
    }

    async fn load(&self, request: Request<LoadRequest>) -> Result<Response<Loaded>, Status> {
        self.call(|service| service.load(request.into_inner())).await.map(Response::new)
    }

    async fn reserve(&self, request: Request<ReserveRequest>) -> Result<Response<Reserved>, Status> {
        self.call(|service| service.reserve(request.into_inner())).await.map(Response::new)
    }

    async fn run(&self, request: Request<Streaming<Command>>) -> Result<Response<Self::RunStream>, Status> {
        let (events, stream) = async_mpsc::unbounded_channel();
        let mut dispatch = self.call(|service| service.run(Events(events))).await?;
        let mut commands = request.into_inner();
        tokio::spawn(async move {
            let mut busy_poll = BusyPoll::default();
            while let Ok(Some(command)) = busy_poll.watch(commands.message()).await {
                if let Some(command::Kind::Window(window)) = &command.kind {
                    busy_poll = BusyPoll::after(window);
                }
                command.kind.into_iter().for_each(&mut dispatch);
            }
            exit(0);
        });
        Ok(Response::new(UnboundedReceiverStream::new(stream)))
    }
}

/// Serves `service` on the socket that is stdin, until the coordinator ends the command stream, and exits the
/// process then. A panic on any thread ends the process too, so that the supervisor sees it.
pub fn serve<S: Service>(mut service: S) -> Result<()> {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        exit(101);
    }));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let socket = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    socket.peer_addr().context("a worker is started by the coordinator, with a socket as its stdin")?;
    socket.set_nonblocking(true)?;
    let socket = runtime.block_on(async { tokio::net::UnixStream::from_std(socket) })?;
    let (calls, incoming) = mpsc::channel::<Call<S>>();
    let server = tonic::transport::Server::builder().serve_with_incoming(
        WorkerServer::new(Shell(calls)).max_decoding_message_size(MAX_MESSAGE_BYTES),
        tokio_stream::once(Ok::<_, std::io::Error>(socket)).chain(tokio_stream::pending()),
    );
    let grpc = std::thread::Builder::new().name("grpc".into()).spawn(move || runtime.block_on(server))?;
    incoming.into_iter().for_each(|call| call(&mut service));
    Ok(grpc.join().expect("a panic ends the process")?)
}

/// Skips exit handlers: the CUDA driver's can block behind a kernel that waits for another process.
fn exit(code: i32) -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(code) }
}
