//! Answers with all of a request's output, or with a stream of it.
//!
//! The response owns the sequences. When the client hangs up it is dropped, and that cancels them.

use std::convert::Infallible;
use std::sync::Arc;

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures_util::stream::{self, StreamExt};
use serde_json::Value;

use super::choices::{Choices, Event, Events};
use super::error::ApiError;
use super::json_response;
use super::request::Generation;
use super::shapes::{Route, Shapes, Tally};
use crate::Service;
use crate::choice::Delta;
use crate::journey::Visit;

/// The most deltas that go into one write.
const BATCH_MAX: usize = 256;

pub(super) async fn generate(
    service: Arc<Service>,
    Generation { route, options, prompts, jobs }: Generation,
    arrival_us: u64,
    visit: Arc<Visit>,
) -> Result<Response, ApiError> {
    let (text, return_timing) = (Arc::new(options.text.clone()), options.return_timing);
    let events =
        Choices { service: service.clone(), text, arrival_us, visit: visit.clone(), return_timing }.run(jobs)?;
    let shapes = Shapes::new(route, options, prompts, &service, arrival_us);
    visit.set("gen_ai.response.id", shapes.id.as_str());
    if shapes.options.stream { streamed(service, shapes, events).await } else { whole(&service, shapes, events).await }
}

async fn whole(service: &Service, shapes: Shapes, mut events: Events) -> Result<Response, ApiError> {
    let mut choices: Vec<Vec<Delta>> = (0..shapes.choices()).map(|_| Vec::new()).collect();
    let mut tallies = vec![Tally::default(); shapes.choices()];
    while let Some((index, delta)) = events.next().await.transpose()? {
        tallies[index].add(&delta);
        choices[index].push(delta);
    }
    let is_large = shapes.options.reports.logprobs.is_some() || shapes.options.reports_prompt();
    let respond = move || json_response(&shapes.whole(&choices, &tallies));
    if is_large { service.lanes.answers.run(respond).await } else { Ok(respond()) }
}

async fn streamed(service: Arc<Service>, shapes: Shapes, mut events: Events) -> Result<Response, ApiError> {
    // The status line waits for the first token, so that a request that nobody can serve gets an HTTP error.
    let first = events.next().await.transpose()?;
    let batches = stream::iter(first.map(Ok)).chain(events).ready_chunks(BATCH_MAX);
    let writes = stream::unfold(Some((EventWriter::new(shapes), batches, service)), |state| async {
        let (mut writer, mut batches, service) = state?;
        let batch = batches.next().await?;
        let is_large = batch.iter().flatten().any(|(index, delta)| writer.is_large(*index, delta));
        let write = move || (writer.write(batch), writer);
        let (bytes, writer) = if is_large { service.lanes.answers.run(write).await.ok()? } else { write() };
        Some((Ok::<_, Infallible>(bytes), (writer.unfinished > 0).then_some((writer, batches, service))))
    });
    let headers = [("content-type", "text/event-stream"), ("x-accel-buffering", "no")];
    Ok((headers, [(header::CACHE_CONTROL, "no-cache")], Body::from_stream(writes)).into_response())
}

/// Writes server-sent events.
struct EventWriter {
    shapes: Shapes,
    tallies: Vec<Tally>,
    /// Each choice's deltas, which `/generate` repeats in every event.
    so_far: Vec<Vec<Delta>>,
    unfinished: usize,
    opened: bool,
}

impl EventWriter {
    fn new(shapes: Shapes) -> Self {
        let (tallies, so_far) = (0..shapes.choices()).map(|_| (Tally::default(), Vec::new())).unzip();
        Self { unfinished: shapes.choices(), tallies, so_far, shapes, opened: false }
    }

    /// Whether the delta's event may be megabytes of JSON.
    fn is_large(&self, index: usize, delta: &Delta) -> bool {
        match self.shapes.route {
            Route::Native(_) => delta.step.finish.is_some() || self.so_far[index].len() > BATCH_MAX,
            _ => self.tallies[index].steps == 0 && self.shapes.options.reports_prompt(),
        }
    }

    fn write(&mut self, batch: Vec<Event>) -> Bytes {
        let mut text = String::new();
        let mut send = |event: Value| text.extend(["data: ", &event.to_string(), "\n\n"]);
        if !std::mem::replace(&mut self.opened, true) {
            self.shapes.opening_chunks().for_each(&mut send);
        }
        let (mut grown, mut failure) = (Vec::new(), None);
        for (index, delta) in batch.into_iter().map_while(|event| event.map_err(|error| failure = Some(error)).ok()) {
            let first = self.tallies[index].steps == 0;
            self.tallies[index].add(&delta);
            self.unfinished -= usize::from(delta.step.finish.is_some());
            if let Route::Native(_) = self.shapes.route {
                self.so_far[index].push(delta);
                grown.push(index);
            } else {
                send(self.shapes.chunk(index, &delta, first));
            }
        }
        if let Route::Native(native) = self.shapes.route {
            grown.sort_unstable();
            grown.dedup();
            grown.into_iter().for_each(|index| send(native.answer(&self.shapes, index, &self.so_far[index])));
        }
        if let Some(error) = failure {
            // No `[DONE]` follows, so even a client that skips the event cannot take this for a normal end.
            send(error.body());
            self.unfinished = 0;
        } else if self.unfinished == 0 {
            self.shapes.usage_chunk(&self.tallies).into_iter().for_each(send);
            text.push_str("data: [DONE]\n\n");
        }
        text.into()
    }
}
