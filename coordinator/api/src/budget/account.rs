//! The server's budget, and the account on which one request draws from it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use tokio::sync::{Mutex, OnceCell, OwnedSemaphorePermit, Semaphore};

use super::connections::{Connection, Connections};
use super::cost;
use super::lanes::{self, Lanes, Permit};
use super::memory::{Holding, Pool};
use crate::Error;
use crate::limits::Bounds;

/// One connection in this many is kept from requests for the model, so that health checks find a place.
const KEPT_FOR_HEALTH: usize = 8;

tokio::task_local! {
    static CURRENT: Arc<Account>;
}

pub struct Budget {
    pub bounds: Bounds,
    connections: Arc<Connections>,
    memory: Arc<Pool>,
    lanes: Lanes,
    /// One for each request that has begun to use the lanes.
    places: Arc<Semaphore>,
}

impl Budget {
    pub fn new(bounds: Bounds) -> Arc<Self> {
        Arc::new(Self {
            connections: Connections::new(bounds.connections, bounds.grace),
            memory: Pool::new(bounds.memory_bytes, bounds.grace),
            lanes: Lanes::default(),
            places: Arc::new(Semaphore::new(
                bounds.connections - bounds.connections.div_ceil(KEPT_FOR_HEALTH),
            )),
            bounds,
        })
    }

    /// Waits until there is room for one more connection.
    pub async fn admit(&self) -> Arc<Connection> {
        Arc::new(self.connections.admit().await)
    }
}

/// All that it has drawn goes back when the last reference is dropped.
pub struct Account {
    budget: Arc<Budget>,
    connection: Arc<Connection>,
    pub(super) is_grpc: bool,
    pub(super) memory: Holding,
    place: OnceCell<OwnedSemaphorePermit>,
    /// The estimated memory of the request's largest piece of work, which picks its lane.
    work_bytes: AtomicUsize,
    /// A large request keeps one permit from parsing until it is queued, since it is large all that time.
    /// Each piece of work holds the lock, so a request uses one thread at a time.
    permit: Arc<Mutex<Option<Permit>>>,
    pub(super) has_received_body: AtomicBool,
    /// In the answers that are being collected for a response in one piece.
    pub(super) kept_logprobs: AtomicUsize,
}

impl Account {
    pub fn open(budget: &Arc<Budget>, connection: &Arc<Connection>, is_grpc: bool) -> Arc<Self> {
        connection.begin_request();
        Arc::new(Self {
            budget: budget.clone(),
            connection: connection.clone(),
            is_grpc,
            memory: budget.memory.holding(),
            place: OnceCell::new(),
            work_bytes: AtomicUsize::new(0),
            permit: Arc::default(),
            has_received_body: AtomicBool::new(false),
            kept_logprobs: AtomicUsize::new(0),
        })
    }

    /// Runs a handler, or a response's body, on this account.
    pub async fn scope<T>(self: &Arc<Self>, work: impl Future<Output = T>) -> T {
        CURRENT.scope(self.clone(), work).await
    }

    pub(super) fn current() -> Option<Arc<Self>> {
        CURRENT.try_with(Arc::clone).ok()
    }

    pub fn bounds(&self) -> &Bounds {
        &self.budget.bounds
    }

    pub fn has_received_body(&self) -> bool {
        self.has_received_body.load(Ordering::Relaxed)
    }

    /// Counts `bytes` more against the memory that requests may hold.
    pub fn hold(&self, bytes: usize) -> Result<(), Error> {
        let (wanted_bytes, most_bytes) = (self.memory.bytes() + bytes, self.memory.most_bytes());
        if wanted_bytes > most_bytes {
            return Err(Error::TooCostly {
                mib: wanted_bytes.div_ceil(1 << 20),
                limit_mib: most_bytes >> 20,
            });
        }
        self.memory.grow(bytes).then_some(()).ok_or_else(out_of_memory)
    }

    /// Counts a finished response in place of all that the request has held so far.
    pub fn hold_response(&self, bytes: usize) -> Result<(), Error> {
        self.memory.shrink(usize::MAX);
        self.memory.grow(bytes).then_some(()).ok_or_else(out_of_memory)
    }

    /// Waits for something that is up to the client. Meanwhile the request can lose its memory, which is an
    /// error here, or its connection to other clients.
    pub async fn wait_for_client<T>(&self, progress: impl Future<Output = T>) -> Result<T, Error> {
        let _waiting = Waiting::begin(self);
        tokio::select! {
            biased;
            () = self.memory.evicted() => Err(out_of_memory()),
            outcome = progress => Ok(outcome),
        }
    }

    pub(super) fn expect_work(&self, bytes: usize) {
        self.work_bytes.fetch_max(bytes, Ordering::Relaxed);
    }

    /// Waits for the permit that a large request keeps until `end_preparing`.
    pub(super) async fn begin_preparing(&self, work_bytes: usize) -> Result<(), Error> {
        self.expect_work(work_bytes);
        if work_bytes > lanes::SMALL_BYTES {
            *self.permit.lock().await = Some(self.take_permit().await?);
        }
        Ok(())
    }

    /// The request is queued or answered. If work is still under way, the handler's return calls this again.
    pub fn end_preparing(&self) {
        drop(self.permit.try_lock().map(|mut permit| permit.take()));
    }

    async fn take_permit(&self) -> Result<Permit, Error> {
        let place = async || self.budget.places.clone().try_acquire_owned();
        if self.place.get_or_try_init(place).await.is_err() {
            return Err(Error::unavailable("the server has too many requests in progress: try again"));
        }
        self.budget.lanes.permit(self.work_bytes.load(Ordering::Relaxed)).await
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        self.connection.end_request();
    }
}

struct Waiting<'a>(&'a Account);

impl<'a> Waiting<'a> {
    fn begin(account: &'a Account) -> Self {
        account.connection.pause_serving();
        account.memory.set_waiting(true);
        Self(account)
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.memory.set_waiting(false);
        self.0.connection.resume_serving();
    }
}

fn out_of_memory() -> Error {
    Error::unavailable("the server's memory for requests is in use by other clients: try again")
}

/// Counts memory that the current request is about to take, until its response ends.
pub fn hold(bytes: usize) -> Result<(), Error> {
    Account::current().map_or(Ok(()), |account| account.hold(bytes))
}

/// Gives up the permit that a large request keeps, before a long wait. Its further work queues for one again.
pub fn leave_lane() {
    Account::current().inspect(|account| account.end_preparing());
}

/// Counts a schema before it is parsed. It is kept until the answer ends, and a batch has a copy for each prompt.
pub fn hold_schema(json: &str) -> Result<(), Error> {
    hold(json.len() + cost::of_json_values(json.as_bytes()))
}

/// Runs work that grows with the size of a request, and so would stall the streams on a runtime thread. It
/// waits for a permit first, and does not start if the caller has gone by then.
pub async fn off_the_runtime<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    let account = Account::current();
    let mut permits = None;
    if let Some(account) = &account {
        let kept = account.permit.clone().lock_owned().await;
        let single = if kept.is_some() { None } else { Some(account.take_permit().await?) };
        permits = Some((kept, single));
    }
    // The thread holds the permit, because it may outlive a caller whose client has left.
    let thread = tokio::task::spawn_blocking(move || {
        let _permits = permits;
        match account {
            Some(account) => CURRENT.sync_scope(account, work),
            None => work(),
        }
    });
    thread.await.map_err(|error| Error::Internal(error.to_string()))?
}
