//! Several models behind one endpoint. Each has all the routes, and this picks or combines their answers.

use std::borrow::Cow;
use std::sync::Arc;

use axum::body::{Body, to_bytes};
use axum::http::request::Parts;
use axum::http::{Method, Request, StatusCode};
use axum::response::Response;
use baton_telemetry::merge_scrapes;
use bytes::Bytes;
use futures_util::future::join_all;
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use serde_json::Value;
use tower::ServiceExt;

use crate::api::error::ApiError;
use crate::{Config, Service};

/// Never empty. The first answers requests that name no model.
pub(super) struct Models(Vec<Model>);

struct Model {
    service: Arc<Service>,
    routes: axum::Router,
}

/// In a response's extensions: the model that made it.
#[derive(Clone)]
pub(super) struct ServedBy(pub(super) String);

impl Models {
    pub(super) fn new(services: Vec<Arc<Service>>) -> Self {
        Self(
            services
                .into_iter()
                .map(|service| Model { routes: crate::api::routes(service.clone()), service })
                .collect(),
        )
    }

    pub(super) async fn answer(&self, head: Parts, body: Bytes) -> Response {
        if let [only] = &self.0[..] {
            return only.answer(head, body).await;
        }
        let name = if head.method == Method::POST { named_in_body(body.clone()).await } else { named_in_query(&head) };
        if let Some(name) = name.filter(|name| !name.is_empty()) {
            return match self.0.iter().find(|model| model.config().has_name(&name)) {
                Some(model) => model.answer(head, body).await,
                None => self.not_found(&name).response_for(head.uri.path()),
            };
        }
        match (&head.method, head.uri.path()) {
            (&Method::POST, _) => self.0[0].answer(head, body).await,
            (&Method::GET, "/v1/models" | "/status") => self.added_up(&head).await,
            (&Method::GET, "/metrics") => self.metrics(&head).await,
            // One model without workers must not take the router away from the others.
            (_, "/ready") => self.first_that_is_not(StatusCode::SERVICE_UNAVAILABLE, &head).await,
            // What the path names, such as a stored response, may be any model's.
            _ => self.first_that_is_not(StatusCode::NOT_FOUND, &head).await,
        }
    }

    fn not_found(&self, name: &str) -> ApiError {
        let names: Vec<_> = self.0.iter().map(|model| format!("`{}`", model.config().served_model_name)).collect();
        let message = format!("the model `{name:.256}` does not exist; this server has {}", names.join(", "));
        ApiError::new(StatusCode::NOT_FOUND, message).param("model").code("model_not_found")
    }

    async fn first_that_is_not(&self, status: StatusCode, head: &Parts) -> Response {
        let mut response = self.0[0].answer(head.clone(), Bytes::new()).await;
        for model in &self.0[1..] {
            if response.status() == status {
                response = model.answer(head.clone(), Bytes::new()).await;
            }
        }
        response
    }

    /// Each model's answer as text, and the first one's response to put the combination in.
    async fn ask_all(&self, head: &Parts) -> (Response<()>, Vec<String>) {
        let responses = join_all(self.0.iter().map(|model| model.answer(head.clone(), Bytes::new()))).await;
        let (mut combined, mut texts) = (Response::new(()), Vec::new());
        combined.headers_mut().clone_from(responses[0].headers());
        combined.headers_mut().remove(axum::http::header::CONTENT_LENGTH);
        for response in responses {
            let bytes = to_bytes(response.into_body(), usize::MAX).await.unwrap_or_default();
            texts.push(String::from_utf8_lossy(&bytes).into_owned());
        }
        (combined, texts)
    }

    async fn added_up(&self, head: &Parts) -> Response {
        let (response, texts) = self.ask_all(head).await;
        let mut total = Value::Null;
        for text in texts {
            add(&mut total, serde_json::from_str(&text).unwrap_or_default());
        }
        response.map(|()| total.to_string().into())
    }

    async fn metrics(&self, head: &Parts) -> Response {
        let (response, texts) = self.ask_all(head).await;
        let names = self.0.iter().map(|model| model.config().served_model_name.clone());
        response.map(|()| merge_scrapes("model_name", &names.zip(texts).collect::<Vec<_>>()).into())
    }
}

impl Model {
    fn config(&self) -> &Config {
        &self.service.config
    }

    async fn answer(&self, head: Parts, body: Bytes) -> Response {
        let Ok(mut response) = self.routes.clone().oneshot(Request::from_parts(head, Body::from(body))).await;
        response.extensions_mut().insert(ServedBy(self.config().served_model_name.clone()));
        response
    }
}

/// Skips every other field without building it. A body that cannot be read is left for a route to refuse.
async fn named_in_body(body: Bytes) -> Option<String> {
    #[derive(Deserialize)]
    struct Named<'a> {
        #[serde(borrow)]
        model: Cow<'a, str>,
    }
    let read = move || Some(serde_json::from_slice::<Named>(&body).ok()?.model.into_owned());
    tokio::task::spawn_blocking(read).await.ok()?
}

fn named_in_query(head: &Parts) -> Option<String> {
    let name = head.uri.query()?.split('&').find_map(|pair| pair.strip_prefix("model="))?;
    Some(percent_decode_str(name).decode_utf8_lossy().into_owned())
}

/// Joins lists and sums numbers, field by field. Of anything else the first stays.
fn add(total: &mut Value, more: Value) {
    match (total, more) {
        (Value::Object(total), Value::Object(more)) => {
            for (name, value) in more {
                add(total.entry(name).or_insert(Value::Null), value);
            }
        }
        (Value::Array(total), Value::Array(more)) => total.extend(more),
        (total @ Value::Number(_), Value::Number(more)) => {
            *total = match total.as_u64().zip(more.as_u64()) {
                Some((a, b)) => (a + b).into(),
                None => (total.as_f64().unwrap_or(0.0) + more.as_f64().unwrap_or(0.0)).into(),
            };
        }
        (total @ Value::Null, more) => *total = more,
        _ => {}
    }
}
