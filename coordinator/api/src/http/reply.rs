//! What the generating endpoints have in common: one JSON answer, or server-sent events.

use axum::body::Body;
use axum::extract::State;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::sse::{Event, Sse};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use futures_util::stream::{self, BoxStream, StreamExt};
use serde_json::{Value, json};
use tokio::time::{Instant, timeout_at};

use super::body;
use super::fields::Fields;
use crate::budget::off_the_runtime;
use crate::error::Error;
use crate::front::Front;
use crate::limits;
use crate::request_log::RequestLog;
use crate::service::{Batch, ChoicePart, Service};
use crate::v1::{self, GenerateResponse};

/// One endpoint's JSON, in both directions. A value writes the reply to one request.
pub trait Dialect: Sized + Send + 'static {
    /// Whether a streamed request whose prompt is too long gets an error event, and not an HTTP status.
    const STREAMS_OVERFLOW: bool = false;

    fn read(body: &mut Fields, service: &Service) -> Result<(Batch, Self), Error>;

    /// `answers` has one for each of the batch's choices.
    fn whole(self, answers: Vec<GenerateResponse>) -> Value;

    fn first_events(&mut self, _prompt_tokens: u32) -> Vec<Event> {
        Vec::new()
    }

    fn events(&mut self, choice: usize, part: GenerateResponse) -> Vec<Event>;

    fn error_event(&mut self, error: &Error) -> Event {
        Event::default().data(error_json(error).to_string())
    }

    fn keep_alive(&mut self) -> Event {
        keep_alive_comment()
    }
}

pub async fn generate<D: Dialect>(
    State(front): State<Front>,
    Extension(log): Extension<RequestLog>,
    body: Body,
) -> Result<Response, Error> {
    let (service, reader) = (front.service()?, front.service()?);
    let translate = move |body: &mut Fields| Ok((body.take_or_default("stream")?, D::read(body, &reader)?));
    let (streamed, (batch, dialect)): (bool, _) = body::parse(body, translate).await?;
    match service.generate_choices(batch, streamed, log.clone()).await {
        Ok(choices) if streamed => Ok(events(dialect, choices.prompt_tokens(), choices.into_stream())),
        Ok(choices) => {
            let answers = choices.collect().await?;
            off_the_runtime(move || Ok(Json(dialect.whole(answers)).into_response())).await
        }
        Err(error) if error.is_overflow() && streamed && D::STREAMS_OVERFLOW => {
            log.fail(&error);
            Ok(events(dialect, 0, stream::iter([Err(error)]).boxed()))
        }
        Err(error) => Err(error),
    }
}

fn events<D: Dialect>(mut dialect: D, prompt_tokens: u32, parts: BoxStream<'static, ChoicePart>) -> Response {
    let first = dialect.first_events(prompt_tokens);
    let rest = stream::unfold((dialect, parts), |(mut dialect, mut parts)| async move {
        // Tokens that are held back give no events, so the silence is counted from the last event.
        let deadline = Instant::now() + limits::KEEP_ALIVE;
        let mut events = Vec::new();
        while events.is_empty() {
            events = match timeout_at(deadline, parts.next()).await {
                Ok(Some(Ok((choice, part)))) => dialect.events(choice, part),
                Ok(Some(Err(error))) => vec![dialect.error_event(&error)],
                Ok(None) => return None,
                Err(_silence) => vec![dialect.keep_alive()],
            };
        }
        Some((stream::iter(events), (dialect, parts)))
    });
    let events = stream::iter(first).chain(rest.flatten()).map(Ok::<_, Error>);
    // The header keeps nginx from collecting the stream.
    ([("x-accel-buffering", "no")], Sse::new(events)).into_response()
}

pub fn keep_alive_comment() -> Event {
    Event::default().comment("keep-alive")
}

/// An event that is named for the `type` of its data, as Anthropic's and those of Responses are.
pub fn typed_event(json: Value) -> Event {
    Event::default().event(json["type"].as_str().unwrap_or_default()).data(json.to_string())
}

/// llama.cpp's `timings`. The prompt yields the first token, so the rates of the answer leave that one out.
pub fn timings(counts: &v1::Finish, times: &v1::Timings) -> Value {
    let ratio = |part: f64, whole: f64| if whole > 0.0 { part / whole } else { 0.0 };
    let computed = counts.prompt_tokens - counts.cached_tokens;
    let (prompt_ms, predicted_ms) = (times.prompt_seconds * 1e3, times.completion_seconds * 1e3);
    let later_tokens = f64::from(counts.completion_tokens.saturating_sub(1));
    json!({
        "cache_n": counts.cached_tokens,
        "prompt_n": computed,
        "prompt_ms": prompt_ms,
        "prompt_per_token_ms": ratio(prompt_ms, computed.into()),
        "prompt_per_second": ratio(computed.into(), times.prompt_seconds),
        "predicted_n": counts.completion_tokens,
        "predicted_ms": predicted_ms,
        "predicted_per_token_ms": ratio(predicted_ms, later_tokens),
        "predicted_per_second": ratio(later_tokens, times.completion_seconds),
    })
}

/// OpenAI's error object. With the outer `type`, it is Anthropic's too.
pub fn error_json(error: &Error) -> Value {
    let param = match error {
        Error::Field { field, .. } => Some(field.as_str()),
        Error::PreviousNotStored(_) => Some("previous_response_id"),
        _ => None,
    };
    let mut fields = json!({"message": error.to_string(), "type": error.class().name, "param": param, "code": error.code()});
    if *error == Error::NoThread {
        fields["details"] = json!({"error_code": error.code()});
    }
    json!({"type": "error", "error": fields})
}

impl IntoResponse for Error {
    /// The error goes along as an extension, for the log.
    fn into_response(self) -> Response {
        let mut response = (self.class().http, Json(error_json(&self))).into_response();
        response.extensions_mut().insert(self);
        let (name, value) = match response.status() {
            // This makes a browser ask for the key.
            StatusCode::UNAUTHORIZED => {
                (header::WWW_AUTHENTICATE, "Basic realm=\"Terrace: the API key is the password\"")
            }
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => (header::RETRY_AFTER, "1"),
            _ => return response,
        };
        response.headers_mut().insert(name, HeaderValue::from_static(value));
        response
    }
}
