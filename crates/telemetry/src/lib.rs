//! What every role tells the outside about itself: metrics for Prometheus, and traces over OTLP.
//!
//! A [`Span`] is an empty value unless [`Exporter::start`] found an endpoint and the request is sampled. Ending one
//! never waits: it goes into a bounded queue, which a thread of its own sends on.

mod export;
mod otlp;
mod scrape;
mod settings;
mod span;

pub use export::Exporter;
pub use otlp::Value;
pub use scrape::{DROPPED_LOG_LINES, Latency, Scrape, merge_scrapes};
pub use settings::SettingError;
pub use span::{Kind, Span};
