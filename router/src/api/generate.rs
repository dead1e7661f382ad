//! The path of every request with a body: parse it within the budget, let its dialect read it, compile its grammar,
//! run its sequences and answer.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::Response;
use baton_protocol::now_us;
use bytes::Bytes;
use tokio::time::Instant;

use super::choices::Choices;
use super::error::ApiError;
use super::fields::Fields;
use super::images::{self, Fetched};
use super::lanes::{self, SHORT_BODY_BYTES};
use super::options::Options;
use super::parse::{self, Size};
use super::prompts::Generation;
use super::respond::{self, Encoder};
use super::{check_model, observe};
use crate::budget::Account;
use crate::stats::RequestSpan;
use crate::{Service, Tenant};

/// How long a grammar waits for its turn to be compiled.
const GRAMMAR_TIMEOUT: Duration = Duration::from_secs(30);

/// A request that has passed the edge.
pub(super) struct Incoming {
    pub(super) service: Arc<Service>,
    pub(super) tenant: Tenant,
    pub(super) account: Account,
    pub(super) head: Parts,
    pub(super) arrival_us: u64,
    arrival: Instant,
    pub(super) fetched: OnceLock<Fetched>,
}

/// The extractor of every route that needs its caller.
pub(super) struct Received(pub(super) Arc<Incoming>, pub(super) Bytes);

impl FromRequest<Arc<Service>> for Received {
    type Rejection = ApiError;

    async fn from_request(request: Request, service: &Arc<Service>) -> Result<Self, ApiError> {
        let (mut head, body) = request.into_parts();
        let (Some(tenant), Some(account)) = (head.extensions.remove(), head.extensions.remove()) else {
            return Err(ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "the request has no tenant"));
        };
        // The edge has read it, so this neither waits nor copies.
        let body = axum::body::to_bytes(body, usize::MAX).await;
        let body = body.map_err(|error| ApiError::new(StatusCode::BAD_REQUEST, error))?;
        let (service, arrival_us, arrival) = (service.clone(), now_us(), Instant::now());
        Ok(Self(
            Arc::new(Incoming { service, tenant, account, head, arrival_us, arrival, fetched: OnceLock::new() }),
            body,
        ))
    }
}

impl Incoming {
    /// Parses the body and gives it to `read`, which may take seconds, on a thread that carries no tokens.
    ///
    /// `stored` is any other JSON that `read` will parse and tokenize.
    pub(super) async fn read<T: Send + 'static>(
        self: &Arc<Self>,
        body: Bytes,
        stored: Vec<Bytes>,
        read: impl FnOnce(&Self, &Fields) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let texts = [vec![body.clone()], stored].concat();
        let length = texts.iter().map(Bytes::len).sum();
        let (lane, sees) = (self.service.lanes.for_body(length), self.service.model.vision.is_some());
        let measure = move || {
            let add = |a: Size, b: Size| Size { parsed: a.parsed + b.parsed, text: a.text + b.text };
            let size = texts.iter().map(|text| parse::measure(text)).fold(Size::default(), add);
            // Any string may be a picture, whose base64 is copied and made into a file.
            Size { parsed: size.parsed + if sees { 2 * size.text } else { 0 }, ..size }
        };
        // No request keeps its lane waiting for memory, and a long one holds none while its tenant's others go first.
        let (turn, charge) = if length <= SHORT_BODY_BYTES {
            let charge = self.account.charge(measure().parsed).await?;
            (lane.turn(&self.tenant).await, charge)
        } else {
            let (turn, size) = lanes::run_in(lane.turn(&self.tenant).await, measure).await?;
            // Pictures are strings too, but no more than the tokenizer's limit can be text.
            let text = if sees { size.text.min(self.service.model.text_bytes_max()) } else { size.text };
            let tokenizing = crate::text::tokenizing_bytes(text).min(self.account.bytes_max() / 2);
            let (turn, charge) = lane.step_aside(turn, self.account.charge(size.parsed + tokenizing)).await;
            (turn, charge?)
        };
        let incoming = self.clone();
        let work = move || {
            let _charge = charge;
            let object = parse::object(&body)?;
            let fields = Fields::new(&object);
            if let Some(name) = fields.text("model")?.filter(|name| !name.is_empty()) {
                check_model(&incoming.service, name)?;
            }
            read(&incoming, &fields)
        };
        lanes::run_in(turn, work).await?.1
    }

    /// Answers a request to generate. `read` is its dialect.
    pub(super) async fn generate<E: Encoder>(
        self: &Arc<Self>,
        body: Bytes,
        stored: Vec<Bytes>,
        read: impl FnOnce(&Self, &Fields) -> Result<(Generation, E), ApiError> + Send + 'static,
    ) -> Result<Response, ApiError> {
        let request_span = observe::request_span(self);
        let read_and_hash = move |incoming: &Self, fields: &Fields| {
            let (generation, encoder) = read(incoming, fields)?;
            incoming.service.dispatcher.hash(generation.jobs.iter().flatten().map(|job| &job.prompt));
            // With images it waits for its memory below, once that for parsing and tokenizing has been given back.
            let bytes = generation.bytes() + encoder.bytes();
            let charge = incoming.account.try_charge(if generation.images.media.is_empty() { bytes } else { 0 })?;
            Ok((generation, encoder, charge, bytes))
        };
        let answer = async {
            images::fetch(self, &body, &stored).await?;
            let (mut generation, encoder, mut charge, bytes) = self.read(body.clone(), stored, read_and_hash).await?;
            if bytes > charge.bytes() {
                charge.grow(bytes - charge.bytes()).await?;
            }
            // Until here, its charge stood for the files.
            drop(body);
            std::mem::take(&mut generation.images).check(self, &generation.options.namespace).await?;
            if let Some((field, grammar)) = generation.grammar.take() {
                let service = self.service.clone();
                let constrain = move || generation.constrained(&field, &grammar, &service.model);
                generation = self.service.lanes.compile(&self.tenant, GRAMMAR_TIMEOUT, constrain).await??;
            }
            observe::describe(&request_span, &generation, encoder.id());
            let Generation { options, jobs, .. } = generation;
            let events = self.choices(&options, &request_span).run(jobs)?;
            respond::answer(encoder, events, &options, charge, self.arrival).await
        };
        let answer = answer.await;
        if let Err(error) = &answer {
            request_span.fail(error.status.as_str());
            self.service.metrics.rejected.add((error.status == StatusCode::TOO_MANY_REQUESTS).into());
        }
        answer
    }

    fn choices(&self, options: &Options, request_span: &Arc<RequestSpan>) -> Choices {
        Choices {
            service: self.service.clone(),
            text: Arc::new(options.text.clone()),
            arrival_us: self.arrival_us,
            request_span: request_span.clone(),
            return_timing: options.return_timing,
        }
    }
}
