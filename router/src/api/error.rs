//! Every error. It has OpenAI's shape, except on Anthropic's routes.

use std::fmt::Display;

use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use super::{anthropic, json_response};
use crate::dispatch::QueueFull;
use crate::placement::Unplaced;
use crate::sequence::Failure;

#[derive(Debug)]
pub(super) struct ApiError {
    pub(super) status: StatusCode,
    pub(super) message: String,
    param: Option<String>,
    code: Option<&'static str>,
    /// The tokens that did not fit the context, and its length.
    pub(super) overflow: Option<(usize, usize)>,
}

impl ApiError {
    pub(super) fn new(status: StatusCode, message: impl Display) -> Self {
        Self { status, message: message.to_string(), param: None, code: None, overflow: None }
    }

    /// A 400 whose message starts with the field's name, and goes on with `problem`.
    pub(super) fn field(name: &str, problem: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, format_args!("`{name}` {problem}")).param(name)
    }

    /// It begins with OpenAI's words, by which LiteLLM and LangChain know to fall back to another model.
    pub(super) fn overflow(tokens: usize, limit: usize, cause: impl Display) -> Self {
        let message =
            format!("This model's maximum context length is {limit} tokens, the answer included. However, {cause}.");
        let error = Self::new(StatusCode::BAD_REQUEST, message).code("context_length_exceeded");
        Self { overflow: Some((tokens, limit)), ..error }
    }

    /// Gives those words to an error that says in others that a prompt is too long.
    pub(super) fn worded_as_overflow(self, limit: usize) -> Self {
        if self.code != Some("context_length_exceeded") || self.overflow.is_some() {
            return self;
        }
        Self { param: self.param, ..Self::overflow(limit, limit, self.message) }
    }

    pub(super) fn status(self, status: StatusCode) -> Self {
        Self { status, ..self }
    }

    pub(super) fn grammars_busy() -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, baton_grammar::Error::Busy).code("grammars_busy")
    }

    pub(super) fn param(self, name: &str) -> Self {
        Self { param: Some(name.to_owned()), ..self }
    }

    pub(super) fn code(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }

    /// The response in the error shape of the API that `path` belongs to.
    pub(super) fn response_for(self, path: &str) -> Response {
        let body = if path.starts_with(anthropic::PATH) { anthropic::error_body(&self) } else { self.body() };
        let mut response = (self.status, json_response(&body)).into_response();
        let (name, value) = match self.status {
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => (header::RETRY_AFTER, "1"),
            StatusCode::UNAUTHORIZED => (header::WWW_AUTHENTICATE, "Bearer"),
            _ => return response,
        };
        response.headers_mut().insert(name, HeaderValue::from_static(value));
        response
    }

    pub(super) fn body(&self) -> Value {
        let kind = match self.status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        json!({"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}})
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        self.response_for("")
    }
}

impl From<QueueFull> for ApiError {
    fn from(full: QueueFull) -> Self {
        Self::new(StatusCode::TOO_MANY_REQUESTS, full).code("queue_full")
    }
}

impl From<Failure> for ApiError {
    fn from(failure: Failure) -> Self {
        let (status, code) = match failure {
            Failure::Unplaced(Unplaced::TooLong { length, limit }) => {
                return Self::overflow(length, limit, format_args!("the request needs {length} tokens"));
            }
            Failure::Unplaced(Unplaced::Asleep) => (StatusCode::SERVICE_UNAVAILABLE, "asleep"),
            Failure::Unplaced(_) => (StatusCode::SERVICE_UNAVAILABLE, "no_worker"),
            Failure::Invalid(_) => (StatusCode::BAD_REQUEST, "refused_by_worker"),
            Failure::Model(_) => (StatusCode::INTERNAL_SERVER_ERROR, "non_finite"),
            Failure::Exhausted { .. } => (StatusCode::BAD_GATEWAY, "worker_failed"),
        };
        Self::new(status, failure).code(code)
    }
}
