//! Spans that cost nothing while tracing is off, and W3C's `traceparent`, which carries a trace to the next process.

use std::collections::HashMap;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{Span as _, SpanBuilder, Status, TraceContextExt};
use opentelemetry::{Array, Context, KeyValue};
use opentelemetry_sdk::propagation::TraceContextPropagator;

use crate::Kind;
use crate::export::TRACER;

const TRACEPARENT: &str = "traceparent";

/// Ends when it is dropped. The default records nothing, and neither do its children.
#[derive(Default)]
pub struct Span(Option<Box<Recording>>);

struct Recording {
    span: opentelemetry_sdk::trace::Span,
    parent: Context,
    /// Kept here until the end, since the SDK would send a key twice if it were set twice.
    attributes: HashMap<&'static str, Value>,
    end: Option<SystemTime>,
}

impl Span {
    /// A request's first span here. It continues the caller's trace if there is one, and the sampler decides on it.
    pub fn entry(name: &str, traceparent: Option<&str>) -> Self {
        if TRACER.get().is_none() {
            return Self::default();
        }
        // A malformed header starts a new trace, as the standard asks.
        let headers = HashMap::from([(TRACEPARENT.to_owned(), traceparent.unwrap_or_default().to_owned())]);
        let parent = TraceContextPropagator::new().extract_with_context(&Context::new(), &headers);
        Self::start(parent, name, Kind::Server, SystemTime::now())
    }

    /// Work that another process of the mesh asked for. The router has decided whether it is sampled.
    pub fn continuing(name: &str, traceparent: Option<&str>) -> Self {
        if traceparent.is_none() {
            return Self::default();
        }
        Self::entry(name, traceparent)
    }

    pub fn child(&self, name: &str, kind: Kind) -> Self {
        let Some(recording) = &self.0 else { return Self::default() };
        Self::start(recording.context(), name, kind, SystemTime::now())
    }

    fn start(parent: Context, name: &str, kind: Kind, at: SystemTime) -> Self {
        let Some(tracer) = TRACER.get() else { return Self::default() };
        let builder = SpanBuilder::from_name(name.to_owned()).with_kind(kind).with_start_time(at);
        let span = builder.start_with_context(tracer, &parent);
        if !span.is_recording() {
            return Self::default();
        }
        Self(Some(Box::new(Recording { span, parent, attributes: HashMap::new(), end: None })))
    }

    /// Ends this span at a time that has passed, and gives the span that followed it under the same parent.
    pub fn split(mut self, at_us: u64, name: &str) -> Self {
        let Some(recording) = &mut self.0 else { return self };
        let at = UNIX_EPOCH + Duration::from_micros(at_us);
        recording.end = Some(at);
        Self::start(recording.parent.clone(), name, Kind::Internal, at)
    }

    /// Users' text never goes here.
    pub fn set(&mut self, key: &'static str, value: impl Into<Value>) {
        if let Some(recording) = &mut self.0 {
            recording.attributes.insert(key, value.into());
        }
    }

    /// `kind` is a short name from a fixed set.
    pub fn fail(&mut self, kind: &str) {
        self.set("error.type", kind);
        if let Some(recording) = &mut self.0 {
            recording.span.set_status(Status::error(""));
        }
    }

    pub fn traceparent(&self) -> Option<String> {
        let (context, mut headers) = (self.0.as_ref()?.context(), HashMap::new());
        TraceContextPropagator::new().inject_context(&context, &mut headers);
        headers.remove(TRACEPARENT)
    }
}

impl Recording {
    /// For this span's children.
    fn context(&self) -> Context {
        Context::new().with_remote_span_context(self.span.span_context().clone())
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        self.span.set_attributes(self.attributes.drain().map(|(key, value)| KeyValue::new(key, value.0)));
        self.span.end_with_timestamp(self.end.unwrap_or_else(SystemTime::now));
    }
}

/// What an attribute may hold. Nothing is converted or copied unless the span is recorded.
pub struct Value(opentelemetry::Value);

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self(text.to_owned().into())
    }
}

impl From<usize> for Value {
    fn from(count: usize) -> Self {
        Self((count as i64).into())
    }
}

impl From<f32> for Value {
    fn from(number: f32) -> Self {
        Self(f64::from(number).into())
    }
}

impl From<&[&'static str]> for Value {
    fn from(texts: &[&'static str]) -> Self {
        Self(opentelemetry::Value::Array(Array::String(texts.iter().map(|&text| text.into()).collect())))
    }
}
