//! Receives a request's body, within the limits on its size, its pace and the server's memory.

use std::sync::atomic::Ordering;
use std::time::Duration;

use axum::body::{Body, Bytes, HttpBody};
use futures_util::StreamExt;
use tokio::time::Instant;

use super::account::{Account, off_the_runtime};
use super::cost;
use crate::{Error, limits};

/// A body up to this size has its cost estimated on the runtime's own thread.
const QUICK_BYTES: usize = 16 << 10;

/// Returns the whole body, once the request may be parsed.
pub async fn receive(body: Body) -> Result<Bytes, Error> {
    let account = Account::current().ok_or_else(|| Error::Internal("a body has no account".into()))?;
    let bytes = account.wait_for_client(read(&account, body)).await??;
    account.has_received_body.store(true, Ordering::Relaxed);
    let (estimate, body) = (if account.is_grpc { cost::of_grpc } else { cost::of_json }, bytes.clone());
    let takes_pictures = account.bounds().body_bytes > limits::BODY_BYTES;
    let work_bytes = match bytes.len() <= QUICK_BYTES {
        true => estimate(&body, takes_pictures),
        false => off_the_runtime(move || Ok(estimate(&body, takes_pictures))).await?,
    };
    account.begin_preparing(work_bytes).await?;
    Ok(bytes)
}

/// Memory is counted as the bytes arrive, so a client that only announces a large body holds none.
async fn read(account: &Account, body: Body) -> Result<Bytes, Error> {
    let body_bytes = account.bounds().body_bytes;
    let limit_bytes = body_bytes + if account.is_grpc { limits::GRPC_PREFIX_BYTES } else { 0 };
    let check_size = |bytes: u64| match bytes > limit_bytes as u64 {
        true => Err(Error::BodyTooLarge { limit_bytes: body_bytes }),
        false => Ok(()),
    };
    check_size(body.size_hint().lower())?;
    let (began, patience) = (Instant::now(), account.bounds().receive_timeout);
    let (mut chunks, mut bytes) = (body.into_data_stream(), Vec::new());
    loop {
        let earned = Duration::from_secs_f64(bytes.len() as f64 / limits::SLOWEST_BYTES_PER_SECOND as f64);
        let deadline = Instant::now().min(began + earned) + patience;
        let late = |_| Error::BodyTimeout { received_bytes: bytes.len() };
        let Some(chunk) = tokio::time::timeout_at(deadline, chunks.next()).await.map_err(late)? else {
            return Ok(bytes.into());
        };
        let chunk = chunk.map_err(|error| Error::Invalid(format!("cannot read the body: {error}")))?;
        check_size((bytes.len() + chunk.len()) as u64)?;
        account.hold(chunk.len())?;
        bytes.extend_from_slice(&chunk);
    }
}
