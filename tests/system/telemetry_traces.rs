//! Traces, as a collector that is built on OpenTelemetry's own definitions receives them.

use std::net::TcpListener;
use std::sync::mpsc::{self, Receiver, Sender};

use axum::body::Bytes;
use axum::http::HeaderMap;
use opentelemetry_proto::tonic::collector::trace::v1::trace_service_server::{TraceService, TraceServiceServer};
use opentelemetry_proto::tonic::collector::trace::v1::{ExportTraceServiceRequest, ExportTraceServiceResponse};
use opentelemetry_proto::tonic::common::v1::{KeyValue, any_value};
use opentelemetry_proto::tonic::trace::v1::Span;
use opentelemetry_proto::tonic::trace::v1::status::StatusCode;
use prost::Message;
use serde_json::json;
use tokio::runtime::Runtime;
use tonic::transport::server::{Server, TcpIncoming};

use crate::harness::{Home, Mesh, Model, PATIENCE, Signal};

const PROTOCOLS: [&str; 2] = ["http/protobuf", "grpc"];
const TRACE: &[u8] = b"sixteen byte id!";
const CALLER: &[u8] = b"a caller";
const PROMPT: &str = "a prompt that is nobody else's business";

fn traced_mesh(collector: &TcpListener, protocol: &str, timeout_ms: &str) -> Mesh {
    let (home, model) = (Home::new(), Model::small("deepseek_v3"));
    let mut command = home.baton("up");
    command.arg("--model").arg(&model.folder).envs([
        ("OTEL_EXPORTER_OTLP_ENDPOINT", &*format!("http://{}", collector.local_addr().unwrap())),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", protocol),
        ("OTEL_EXPORTER_OTLP_TIMEOUT", timeout_ms),
        ("OTEL_EXPORTER_OTLP_HEADERS", "team=a%20b"),
        ("OTEL_BSP_SCHEDULE_DELAY", "10"),
    ]);
    Mesh::up_by(&mut command, home)
}

#[derive(Clone)]
struct Collector(Sender<(HeaderMap, ExportTraceServiceRequest)>);

#[tonic::async_trait]
impl TraceService for Collector {
    async fn export(
        &self,
        request: tonic::Request<ExportTraceServiceRequest>,
    ) -> tonic::Result<tonic::Response<ExportTraceServiceResponse>> {
        let (metadata, _, export) = request.into_parts();
        drop(self.0.send((metadata.into_headers(), export)));
        Ok(ExportTraceServiceResponse::default().into())
    }
}

/// Serves one protocol until the runtime is dropped.
fn collect(listener: TcpListener, protocol: &str) -> (Runtime, Receiver<(HeaderMap, ExportTraceServiceRequest)>) {
    let (runtime, (sender, exports)) = (Runtime::new().unwrap(), mpsc::channel());
    listener.set_nonblocking(true).unwrap();
    let listener = runtime.block_on(async { tokio::net::TcpListener::from_std(listener).unwrap() });
    if protocol == "grpc" {
        let server = Server::builder().add_service(TraceServiceServer::new(Collector(sender)));
        runtime.spawn(server.serve_with_incoming(TcpIncoming::from(listener)));
    } else {
        let export = async move |headers: HeaderMap, body: Bytes| {
            drop(sender.send((headers, ExportTraceServiceRequest::decode(body).unwrap())));
        };
        let routes = axum::Router::new().route("/v1/traces", axum::routing::post(export));
        runtime.spawn(axum::serve(listener, routes).into_future());
    }
    (runtime, exports)
}

/// Each span, after the name of its service.
fn receive(exports: &Receiver<(HeaderMap, ExportTraceServiceRequest)>, count: usize) -> Vec<(String, Span)> {
    let mut spans = Vec::new();
    while spans.len() < count {
        let (headers, export) = exports.recv_timeout(PATIENCE).unwrap();
        assert_eq!(headers["team"], "a b");
        assert!(!format!("{export:?}").contains("nobody"));
        for process in export.resource_spans {
            let service = text(&process.resource.unwrap().attributes, "service.name");
            spans.extend(process.scope_spans.into_iter().flat_map(|it| it.spans).map(|span| (service.clone(), span)));
        }
    }
    spans
}

fn text(attributes: &[KeyValue], key: &str) -> String {
    let attribute = attributes.iter().find(|attribute| attribute.key == key).unwrap();
    let Some(any_value::Value::StringValue(text)) = attribute.value.clone().unwrap().value else { panic!("{key}") };
    text
}

#[test]
fn a_request_is_one_trace_across_three_processes_by_either_protocol() {
    for protocol in PROTOCOLS {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mesh = traced_mesh(&listener, protocol, "0");
        let (_collector, exports) = collect(listener, protocol);
        let hex = |bytes: &[u8]| bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>();
        for (trace, flags) in [(&b"one not sampled!"[..], "00"), (TRACE, "01")] {
            let traceparent = format!("00-{}-{}-{flags}", hex(trace), hex(CALLER));
            let request = json!({"prompt": PROMPT, "max_tokens": 2, "cache_salt": flags});
            mesh.post_with("/v1/completions", &request, ("traceparent", &traceparent));
        }

        let spans = receive(&exports, 7);
        let name_of = |id: &[u8]| match spans.iter().find(|(_, span)| span.span_id == id) {
            Some((service, span)) => format!("{service} {}", span.name.split(' ').next().unwrap()),
            None => String::from_utf8_lossy(id).into(),
        };
        let mut edges = Vec::new();
        for (_, span) in &spans {
            assert_eq!(span.trace_id, TRACE, "{protocol}");
            assert!(span.start_time_unix_nano <= span.end_time_unix_nano, "{span:?}");
            edges.push(format!("{} > {}", name_of(&span.parent_span_id), name_of(&span.span_id)));
        }
        edges.sort();
        let expected = [
            "a caller > baton-router text_completion",
            "baton-decode fill > baton-prefill prefill",
            "baton-decode fill > baton-prefill transfer",
            "baton-decode generate > baton-decode decode",
            "baton-decode generate > baton-decode fill",
            "baton-router text_completion > baton-decode generate",
            "baton-router text_completion > baton-router queue",
        ];
        assert_eq!(edges, expected, "{protocol}");

        // A request that is refused has a span too, in a trace of its own.
        assert_eq!(mesh.try_post("/v1/completions", json!({"prompt": PROMPT, "n": 0})).0, 400);
        let (_, refused) = receive(&exports, 1).remove(0);
        assert!(refused.trace_id != TRACE && refused.parent_span_id.is_empty());
        assert_eq!(text(&refused.attributes, "error.type"), "400");
        assert_eq!(refused.status.unwrap().code(), StatusCode::Error);
    }
}

#[test]
fn a_collector_that_never_answers_holds_up_neither_requests_nor_the_exit() {
    for protocol in PROTOCOLS {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut mesh = traced_mesh(&listener, protocol, "0");
        for _ in 0..3 {
            mesh.post("/v1/completions", &json!({"prompt": PROMPT, "max_tokens": 2}));
        }
        mesh.process.signal(Signal::TERM);
        mesh.process.wait().success();
    }
}

#[test]
fn a_collector_that_fails_is_reported_once_by_each_process() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut mesh = traced_mesh(&listener, "grpc", "1");
    let warnings = |log: &str| log.matches("traces are dropped").count();
    mesh.post("/v1/completions", &json!({"prompt": PROMPT, "max_tokens": 2}));
    mesh.process.wait_for("three warnings", || (warnings(&mesh.process.log()) >= 3).then_some(()));
    mesh.post("/v1/completions", &json!({"prompt": PROMPT, "max_tokens": 2, "cache_salt": "anew"}));
    mesh.process.signal(Signal::TERM);
    assert_eq!(warnings(&mesh.process.wait().stderr), 3);
}
