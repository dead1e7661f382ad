//! Runs a request's sequences, and answers with all of their output or with a stream of it.
//!
//! The response owns the sequences. When the client hangs up it is dropped, and that cancels them.

use std::convert::Infallible;
use std::sync::Arc;

use axum::body::Body;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures_util::stream::{self, BoxStream, StreamExt};
use serde_json::Value;

use super::error::ApiError;
use super::request::Generation;
use super::shapes::{Shapes, Tally};
use super::{json_response, off_thread};
use crate::Service;
use crate::choice::{Choice, Delta};
use crate::sequence::{self, Steps};

/// The most deltas that go into one write.
const BATCH_MAX: usize = 256;

/// A choice's index and its next delta.
type Event = Result<(usize, Delta), ApiError>;
type Events = BoxStream<'static, Event>;

pub(super) async fn generate(
    service: &Arc<Service>,
    Generation { route, options, jobs }: Generation,
    arrival_us: u64,
) -> Result<Response, ApiError> {
    let seats = service.dispatcher.admit(arrival_us, jobs.iter().map(|job| job.need(0)).collect())?;
    let shapes = Shapes::new(route, options, jobs.iter().map(|job| job.prompt.clone()).collect(), service, arrival_us);
    let choices = jobs.into_iter().zip(seats).enumerate().map(|(index, (job, seat))| {
        let choice = Choice::new(service.model.vocabulary.clone(), shapes.options.text.clone());
        choice_events(index, choice, sequence::spawn(job, seat, service.endpoint.clone()))
    });
    let events = stream::select_all(choices).boxed();
    if shapes.options.stream { streamed(shapes, events).await } else { whole(service, shapes, events).await }
}

fn choice_events(index: usize, choice: Choice, steps: Steps) -> Events {
    let next = move |state: Option<(Choice, Steps)>| async move {
        let (mut choice, mut steps) = state?;
        let delta = match steps.recv().await {
            Some(Ok(step)) => choice.push(step),
            Some(Err(failure)) => return Some((Err(failure.into()), None)),
            None => {
                return Some((Err(ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "the sequence was lost")), None));
            }
        };
        let rest = delta.step.finish.is_none().then_some((choice, steps));
        Some((Ok((index, delta)), rest))
    };
    stream::unfold(Some((choice, steps)), next).boxed()
}

async fn whole(service: &Service, shapes: Shapes, mut events: Events) -> Result<Response, ApiError> {
    let mut choices: Vec<Vec<Delta>> = (0..shapes.choices()).map(|_| Vec::new()).collect();
    let mut tallies = vec![Tally::default(); shapes.choices()];
    while let Some((index, delta)) = events.next().await.transpose()? {
        tallies[index].add(&delta);
        choices[index].push(delta);
    }
    // Logprobs make megabytes of JSON out of a long answer.
    let is_large = shapes.options.logprobs.is_some();
    let respond = move || json_response(&shapes.whole(&choices, &tallies));
    if is_large { off_thread(service, respond).await } else { Ok(respond()) }
}

async fn streamed(shapes: Shapes, mut events: Events) -> Result<Response, ApiError> {
    // The status line waits for the first token, so that a request that nobody can serve gets an HTTP error.
    let first = events.next().await.transpose()?;
    let batches = stream::iter(first.map(Ok)).chain(events).ready_chunks(BATCH_MAX);
    let tallies = vec![Tally::default(); shapes.choices()];
    let writer = EventWriter { unfinished: tallies.len(), tallies, shapes, opened: false };
    let writes = stream::unfold(Some((writer, batches)), |state| async {
        let (mut writer, mut batches) = state?;
        let bytes = writer.write(batches.next().await?);
        Some((Ok::<_, Infallible>(bytes), (writer.unfinished > 0).then_some((writer, batches))))
    });
    let headers = [("content-type", "text/event-stream"), ("x-accel-buffering", "no")];
    Ok((headers, [(header::CACHE_CONTROL, "no-cache")], Body::from_stream(writes)).into_response())
}

/// Writes server-sent events.
struct EventWriter {
    shapes: Shapes,
    tallies: Vec<Tally>,
    unfinished: usize,
    opened: bool,
}

impl EventWriter {
    fn write(&mut self, batch: Vec<Event>) -> Bytes {
        let mut text = String::new();
        let mut send = |event: Value| text.extend(["data: ", &event.to_string(), "\n\n"]);
        if !std::mem::replace(&mut self.opened, true) {
            self.shapes.opening_chunks().for_each(&mut send);
        }
        for event in batch {
            let (index, delta) = match event {
                Ok(event) => event,
                Err(error) => {
                    // No `[DONE]` follows, so even a client that skips the event cannot take this for a normal end.
                    send(error.body());
                    self.unfinished = 0;
                    return text.into();
                }
            };
            send(self.shapes.chunk(index, &delta, self.tallies[index].tokens == 0));
            self.tallies[index].add(&delta);
            self.unfinished -= usize::from(delta.step.finish.is_some());
        }
        if self.unfinished == 0 {
            if self.shapes.options.include_usage {
                send(self.shapes.usage_chunk(&self.tallies));
            }
            text.push_str("data: [DONE]\n\n");
        }
        text.into()
    }
}
