//! Answers with all of a request's output, or with a stream of it, in any dialect.
//!
//! The response owns the sequences. When the client hangs up it is dropped, and that cancels them.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use baton_pages::Digest;
use baton_protocol::Output;
use futures_util::stream::{self, ReadyChunks, StreamExt};
use tokio::time::{Instant, timeout_at};

use super::choices::{Event, Events};
use super::error::ApiError;
use super::json::Json;
use super::options::Options;
use crate::budget::Charge;
use crate::choice::Delta;

/// The most deltas that are encoded before any is written.
const BATCH_MAX: usize = 64;
/// A stream that has been silent for this long gets a comment, so that proxies keep it open.
const KEEP_ALIVE: Duration = Duration::from_secs(10);
/// Coding agents' idle timers count only events, so once a minute the comment comes with one.
const COMMENTS_PER_HEARTBEAT: usize = 6;
/// A growing answer is charged this much at a time.
const CHARGE_BYTES: usize = 16 << 10;

/// A dialect's half of an answer. It writes events to `out` if the request is streamed, and else one value at the end.
pub(super) trait Encoder: Send + Sized + 'static {
    fn id(&self) -> &str;

    /// The memory that it holds from the start.
    fn bytes(&self) -> usize {
        0
    }

    /// Whether it keeps the output until the end, even in a stream.
    fn keeps_output(&self) -> bool {
        true
    }

    /// Takes the next step of the choice at `index`.
    fn push(&mut self, index: usize, delta: Delta, out: &mut Json);

    /// No more steps are ready for now.
    fn flush(&mut self, _out: &mut Json) {}

    /// Writes an event that says nothing, if the API has one.
    fn heartbeat(&mut self, _out: &mut Json) {}

    /// Every choice has finished.
    fn finish(self, out: &mut Json) -> impl Future<Output = ()> + Send;

    /// Ends a stream so that no client can take it for a whole one.
    fn fail(self, error: &ApiError, out: &mut Json);
}

pub(super) async fn answer<E: Encoder>(
    encoder: E,
    events: Events,
    options: &Options,
    charge: Charge,
    arrival: Instant,
) -> Result<Response, ApiError> {
    let mut reply = Reply::new(encoder, events, options, charge, arrival);
    if !options.stream {
        while reply.encoder.is_some() {
            let batch = reply.batches.next().await;
            reply.encode(batch).await?;
        }
        return Ok((version_header(reply.weights), reply.out.into_response(reply.charge)).into_response());
    }
    // The status line waits for the first token or comment, so that what nobody can serve gets an HTTP error.
    match timeout_at(arrival + KEEP_ALIVE, reply.batches.next()).await {
        Ok(Some(mut batch)) if batch[0].is_err() => drop(batch.swap_remove(0)?),
        Ok(batch) => reply.encode_or_fail(batch).await,
        Err(_) => reply.keep_alive(),
    }
    let version = version_header(reply.weights);
    let writes = stream::unfold(reply, |mut reply| async {
        let text = reply.next_write().await?;
        Some((Ok::<_, Infallible>(text), reply))
    });
    let headers = [("content-type", "text/event-stream"), ("x-accel-buffering", "no")];
    Ok((headers, version, [(header::CACHE_CONTROL, "no-cache")], Body::from_stream(writes)).into_response())
}

/// A stream whose head left before its first token has none.
fn version_header(weights: Option<Digest>) -> Option<[(&'static str, String); 1]> {
    weights.map(|weights| [("x-weight-version", weights.to_string())])
}

struct Reply<E> {
    /// Gone once it has written the end.
    encoder: Option<E>,
    batches: ReadyChunks<Events>,
    /// Encoded, and not yet written.
    out: Json,
    keeps_output: bool,
    keeps_logprobs: bool,
    /// Bytes of memory that the request holds by now. `charge` covers at least that.
    needed: usize,
    charge: Charge,
    last_write: Instant,
    /// Since the last step.
    comments: usize,
    weights: Option<Digest>,
}

impl<E: Encoder> Reply<E> {
    fn new(encoder: E, events: Events, options: &Options, charge: Charge, arrival: Instant) -> Self {
        Self {
            keeps_output: !options.stream || encoder.keeps_output(),
            keeps_logprobs: options.reports.logprobs.is_some(),
            encoder: Some(encoder),
            batches: events.ready_chunks(BATCH_MAX),
            out: Json::default(),
            needed: charge.bytes(),
            charge,
            last_write: arrival,
            comments: 0,
            weights: None,
        }
    }

    async fn next_write(&mut self) -> Option<String> {
        while self.out.is_empty() {
            self.encoder.as_ref()?;
            match timeout_at(self.last_write + KEEP_ALIVE, self.batches.next()).await {
                Ok(batch) => self.encode_or_fail(batch).await,
                Err(_) => self.keep_alive(),
            }
        }
        let text = self.out.take_text();
        if !self.out.is_empty() {
            tokio::task::yield_now().await;
        }
        self.last_write = Instant::now();
        Some(text)
    }

    /// `None` says that every choice has finished.
    async fn encode(&mut self, batch: Option<Vec<Event>>) -> Result<(), ApiError> {
        let Some(batch) = batch else {
            if let Some(encoder) = self.encoder.take() {
                encoder.finish(&mut self.out).await;
            }
            return Ok(());
        };
        let Some(encoder) = &mut self.encoder else { return Ok(()) };
        for event in batch {
            let (index, delta) = event?;
            self.weights = self.weights.or(delta.step.weights);
            if self.keeps_output {
                self.needed += bytes_to_keep(&delta, self.keeps_logprobs);
            }
            if self.needed > self.charge.bytes() {
                self.charge.grow(self.needed - self.charge.bytes() + CHARGE_BYTES).await?;
            }
            encoder.push(index, delta, &mut self.out);
        }
        encoder.flush(&mut self.out);
        self.comments = 0;
        Ok(())
    }

    async fn encode_or_fail(&mut self, batch: Option<Vec<Event>>) {
        if let Err(error) = self.encode(batch).await
            && let Some(mut encoder) = self.encoder.take()
        {
            encoder.flush(&mut self.out);
            encoder.fail(&error, &mut self.out);
            // The other choices stop now, and not when the client has read this.
            *self.batches.get_mut() = stream::empty().boxed();
        }
    }

    fn keep_alive(&mut self) {
        self.out.push_str(": keep-alive\n\n");
        self.comments += 1;
        if let Some(encoder) = &mut self.encoder
            && self.comments.is_multiple_of(COMMENTS_PER_HEARTBEAT)
        {
            encoder.heartbeat(&mut self.out);
        }
    }
}

/// Lists grow by doubling, and at the end the text is also there as JSON, in up to three events.
fn bytes_to_keep(delta: &Delta, keeps_logprobs: bool) -> usize {
    let parts = &delta.parts;
    let calls: usize =
        parts.calls.iter().map(|call| call.arguments.len() + call.head.as_ref().map_or(0, |_| 512)).sum();
    let logprobs = match &delta.step.output {
        Some(output) if keeps_logprobs => 2 * size_of::<(Output, usize)>() + size_of_val(&output.top[..]),
        _ => 0,
    };
    8 + 6 * (parts.reasoning.len() + parts.content.len() + calls) + logprobs
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::Tenant;
    use crate::budget::Budget;

    struct Pinging;

    impl Encoder for Pinging {
        fn id(&self) -> &str {
            ""
        }

        fn push(&mut self, _: usize, _: Delta, _: &mut Json) {}

        fn heartbeat(&mut self, out: &mut Json) {
            out.event(Some("ping"), json!({}));
        }

        async fn finish(self, _: &mut Json) {}

        fn fail(self, _: &ApiError, _: &mut Json) {}
    }

    #[tokio::test]
    async fn a_silent_stream_gets_a_comment_every_ten_seconds_and_an_event_every_minute() {
        let charge = Budget::new(1 << 20).open(&Tenant::default()).empty();
        let mut reply = Reply::new(Pinging, stream::pending().boxed(), &Options::default(), charge, Instant::now());
        for count in 1..=7 {
            reply.last_write -= KEEP_ALIVE;
            let expected = if count == 6 { ": keep-alive\n\nevent: ping\ndata: {}\n\n" } else { ": keep-alive\n\n" };
            assert_eq!(reply.next_write().await.unwrap(), expected);
        }
    }
}
