//! The fields that we send of `opentelemetry.proto.collector.trace.v1.ExportTraceServiceRequest`.

use prost::{Message, Oneof};

pub(crate) const STATUS_ERROR: i32 = 2;

#[derive(Message)]
pub(crate) struct ExportRequest {
    #[prost(message, required, tag = "1")]
    pub resource_spans: ResourceSpans,
}

#[derive(Message)]
pub(crate) struct ResourceSpans {
    #[prost(message, required, tag = "1")]
    pub resource: Resource,
    #[prost(message, required, tag = "2")]
    pub scope_spans: ScopeSpans,
}

#[derive(Clone, Message)]
pub(crate) struct Resource {
    #[prost(message, repeated, tag = "1")]
    pub attributes: Vec<Attribute>,
}

#[derive(Message)]
pub(crate) struct ScopeSpans {
    #[prost(message, required, tag = "1")]
    pub scope: Scope,
    #[prost(message, repeated, tag = "2")]
    pub spans: Vec<Span>,
}

#[derive(Message)]
pub(crate) struct Scope {
    #[prost(string, tag = "1")]
    pub name: String,
}

#[derive(Message)]
pub(crate) struct Span {
    #[prost(bytes, tag = "1")]
    pub trace_id: Vec<u8>,
    #[prost(bytes, tag = "2")]
    pub span_id: Vec<u8>,
    #[prost(bytes, tag = "4")]
    pub parent_span_id: Vec<u8>,
    #[prost(string, tag = "5")]
    pub name: String,
    #[prost(int32, tag = "6")]
    pub kind: i32,
    #[prost(fixed64, tag = "7")]
    pub start_ns: u64,
    #[prost(fixed64, tag = "8")]
    pub end_ns: u64,
    #[prost(message, repeated, tag = "9")]
    pub attributes: Vec<Attribute>,
    #[prost(message, optional, tag = "15")]
    pub status: Option<Status>,
}

#[derive(Message)]
pub(crate) struct Status {
    #[prost(int32, tag = "3")]
    pub code: i32,
}

#[derive(Clone, Message)]
pub(crate) struct Attribute {
    #[prost(string, tag = "1")]
    pub key: String,
    #[prost(message, required, tag = "2")]
    pub value: Value,
}

impl Attribute {
    pub(crate) fn new(key: &str, value: impl Into<Value>) -> Self {
        Self { key: key.into(), value: value.into() }
    }
}

/// What an attribute may hold.
#[derive(Clone, PartialEq, Message)]
pub struct Value {
    #[prost(oneof = "Any", tags = "1, 3, 4, 5")]
    any: Option<Any>,
}

#[derive(Clone, PartialEq, Oneof)]
enum Any {
    #[prost(string, tag = "1")]
    Text(String),
    #[prost(int64, tag = "3")]
    Integer(i64),
    #[prost(double, tag = "4")]
    Number(f64),
    #[prost(message, tag = "5")]
    List(List),
}

#[derive(Clone, PartialEq, Message)]
struct List {
    #[prost(message, repeated, tag = "1")]
    values: Vec<Value>,
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self { any: Some(Any::Text(text.into())) }
    }
}

impl From<usize> for Value {
    fn from(count: usize) -> Self {
        Self { any: Some(Any::Integer(count as i64)) }
    }
}

impl From<f32> for Value {
    fn from(number: f32) -> Self {
        Self { any: Some(Any::Number(number.into())) }
    }
}

impl From<&[&str]> for Value {
    fn from(texts: &[&str]) -> Self {
        Self { any: Some(Any::List(List { values: texts.iter().map(|&text| text.into()).collect() })) }
    }
}
