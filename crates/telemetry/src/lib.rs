//! What every role tells the outside about itself: metrics for Prometheus, and traces through OpenTelemetry's SDK.
//!
//! A [`Span`] is an empty value unless [`Exporter::start`] found an endpoint and the request is sampled. Ending one
//! never waits: it goes into the SDK's bounded queue, which a thread of its own sends on.

mod export;
mod scrape;
mod settings;
mod span;

pub use export::{Exporter, StartError};
pub use opentelemetry::trace::SpanKind as Kind;
pub use scrape::{DROPPED_LOG_LINES, Latency, Scrape, merge_scrapes};
pub use span::{Span, Value};
