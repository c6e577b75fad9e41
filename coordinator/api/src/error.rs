//! Every way in which a call can fail, and the one place where each gets its status.

use axum::http::StatusCode;
use terrace_interface::Error as EngineError;
use terrace_text::Error as TextError;
use tonic::Code;

use crate::limits::BODY_BYTES;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Engine(EngineError),
    #[error(transparent)]
    Text(TextError),
    #[error("{0}")]
    Invalid(String),
    /// `field` is a place in a JSON body, such as `messages[2].role`.
    #[error("{field} {cause}")]
    Field { field: String, cause: String },
    /// Agents shorten their conversation when they find one of these phrases: Anthropic's, with the two numbers
    /// that Claude Code reads, OpenAI's, and llama.cpp's.
    #[error(
        "prompt is too long: {tokens} tokens > {} maximum{}. This model's maximum context length is \
         {context_tokens} tokens (--max-context), so the request exceeds the available context size",
        context_tokens.saturating_sub(1),
        if *is_exact { "" } else { ", and not all of it was counted" }
    )]
    Overflow { tokens: usize, context_tokens: usize, is_exact: bool },
    #[error("no response is stored as {0:.100}")]
    NotStored(String),
    #[error(
        "the previous response {0:.100} was not found: the store keeps only the latest, and none across a \
         restart, so send the whole conversation"
    )]
    PreviousNotStored(String),
    /// Anthropic's clients then send the whole conversation.
    #[error("this service keeps no threads: send the whole conversation")]
    NoThread,
    #[error("too many {what}: {count}, but the limit is {limit}")]
    PastLimit { what: &'static str, count: usize, limit: usize },
    #[error(
        "the request's body is larger than the limit of {limit_bytes} bytes{}",
        if *limit_bytes > BODY_BYTES {
            ": the pictures of earlier messages count too, so drop some or send smaller ones"
        } else {
            ""
        }
    )]
    BodyTooLarge { limit_bytes: usize },
    #[error(
        "the request holds too many values: reading it could take {mib} MiB, and the limit is {limit_mib}"
    )]
    TooCostly { mib: usize, limit_mib: usize },
    #[error("the request's body came too slowly, and was given up after {received_bytes} bytes")]
    BodyTimeout { received_bytes: usize },
    #[error("the API key is missing or wrong: send it as \"Authorization: Bearer KEY\"")]
    Unauthenticated,
    #[error("{0}")]
    Forbidden(String),
    #[error("there is no endpoint {0}")]
    NoEndpoint(String),
    #[error("{path} does not take the method {method}")]
    WrongMethod { method: String, path: String },
    #[error("internal error: {0}")]
    Internal(String),
}

/// How the protocols name an error.
pub(crate) struct Class {
    pub http: StatusCode,
    pub grpc: Code,
    /// The `type` in both OpenAI's and Anthropic's error objects.
    pub name: &'static str,
}

impl Error {
    pub(crate) fn unavailable(reason: &str) -> Self {
        EngineError::Unavailable(reason.into()).into()
    }

    pub(crate) fn class(&self) -> Class {
        use EngineError::*;
        let (http, grpc, name) = match self {
            Self::Text(TextError::Internal(_)) => {
                (StatusCode::INTERNAL_SERVER_ERROR, Code::Internal, "api_error")
            }
            Self::Engine(PromptTooLong { .. } | TokenOutOfRange { .. } | Invalid(_))
            | Self::Text(_)
            | Self::Invalid(_)
            | Self::Field { .. }
            | Self::Overflow { .. }
            | Self::PreviousNotStored(_)
            | Self::PastLimit { .. } => {
                (StatusCode::BAD_REQUEST, Code::InvalidArgument, "invalid_request_error")
            }
            Self::Unauthenticated => {
                (StatusCode::UNAUTHORIZED, Code::Unauthenticated, "authentication_error")
            }
            Self::Forbidden(_) => (StatusCode::FORBIDDEN, Code::PermissionDenied, "permission_error"),
            Self::Engine(NoSuchWorker { .. }) | Self::NoEndpoint(_) | Self::NotStored(_) | Self::NoThread => {
                (StatusCode::NOT_FOUND, Code::NotFound, "not_found_error")
            }
            Self::WrongMethod { .. } => {
                (StatusCode::METHOD_NOT_ALLOWED, Code::Unimplemented, "invalid_request_error")
            }
            Self::BodyTimeout { .. } => {
                (StatusCode::REQUEST_TIMEOUT, Code::DeadlineExceeded, "timeout_error")
            }
            Self::BodyTooLarge { .. } | Self::TooCostly { .. } => {
                (StatusCode::PAYLOAD_TOO_LARGE, Code::OutOfRange, "request_too_large")
            }
            Self::Engine(QueueFull { .. }) => {
                (StatusCode::TOO_MANY_REQUESTS, Code::ResourceExhausted, "rate_limit_error")
            }
            Self::Engine(Faulted(_)) | Self::Internal(_) => {
                (StatusCode::INTERNAL_SERVER_ERROR, Code::Internal, "api_error")
            }
            Self::Engine(Unavailable(_)) => {
                (StatusCode::SERVICE_UNAVAILABLE, Code::Unavailable, "overloaded_error")
            }
        };
        Class { http, grpc, name }
    }

    /// An agent is to shorten its conversation.
    pub(crate) fn is_overflow(&self) -> bool {
        matches!(self, Self::Overflow { .. } | Self::Text(TextError::TooLongToRender(_)))
    }

    /// The `code` of OpenAI's error object, where its clients act on one.
    pub(crate) fn code(&self) -> Option<&'static str> {
        match self {
            _ if self.is_overflow() => Some("context_length_exceeded"),
            Self::PreviousNotStored(_) => Some("previous_response_not_found"),
            Self::NoThread => Some("thread_not_found"),
            Self::Unauthenticated => Some("invalid_api_key"),
            _ => None,
        }
    }

    /// For the log. A message that may quote the request or the answer gives way to its kind.
    pub(crate) fn without_content(&self) -> String {
        match self {
            Self::Field { field, .. } => format!("the field {field} is refused"),
            Self::Overflow { tokens, context_tokens, .. } => {
                format!(
                    "a prompt of {tokens} tokens does not fit a context of {context_tokens} (--max-context)"
                )
            }
            Self::NotStored(_) | Self::PreviousNotStored(_) => "the response is not in the store".into(),
            Self::Text(TextError::Template(_)) => "the chat template failed".into(),
            Self::Text(TextError::Schema(_)) => "a schema cannot be compiled".into(),
            Self::Text(TextError::NoTemplate | TextError::NoTools) => self.to_string(),
            Self::Invalid(_)
            | Self::Internal(_)
            | Self::Text(_)
            | Self::Engine(EngineError::Invalid(_) | EngineError::Faulted(_)) => self.class().name.into(),
            _ => self.to_string(),
        }
    }
}

impl From<EngineError> for Error {
    fn from(error: EngineError) -> Self {
        match error {
            EngineError::PromptTooLong { tokens, context_tokens } => {
                Self::Overflow { tokens, context_tokens, is_exact: true }
            }
            error => Self::Engine(error),
        }
    }
}

impl From<TextError> for Error {
    fn from(error: TextError) -> Self {
        match error {
            TextError::TooLong { tokens, limit_tokens, .. } => {
                Self::Overflow { tokens, context_tokens: limit_tokens, is_exact: false }
            }
            error => Self::Text(error),
        }
    }
}

impl From<Error> for tonic::Status {
    fn from(error: Error) -> Self {
        Self::new(error.class().grpc, error.to_string())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_conversation_that_is_too_long_for_its_template_has_the_code_of_an_overflow() {
        let errors =
            [TextError::TooLongToRender, TextError::Template].map(|kind| Error::from(kind("why".into())));
        assert_eq!(errors.map(|error| error.code()), [Some("context_length_exceeded"), None]);
    }
}
