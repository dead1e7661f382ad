//! Traces, as a collector receives them.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::mpsc;
use std::thread;

use prost::bytes::Buf;
use prost::encoding::{WireType, decode_key, decode_varint};
use serde_json::json;

use crate::harness::{Home, Mesh, Model, PATIENCE, Signal};

const TRACE: &[u8] = b"sixteen byte id!";
const CALLER: &[u8] = b"a caller";
const PROMPT: &str = "a prompt that is nobody else's business";

fn traced_mesh(collector: &TcpListener) -> Mesh {
    let (home, model) = (Home::new(), Model::small("deepseek_v3"));
    let mut command = home.baton("up");
    command.arg("--model").arg(&model.folder).env("OTEL_BSP_SCHEDULE_DELAY", "10");
    command.env("OTEL_EXPORTER_OTLP_ENDPOINT", format!("http://{}", collector.local_addr().unwrap()));
    Mesh::up_by(command.env("OTEL_EXPORTER_OTLP_TIMEOUT", "0"), home)
}

/// Takes one export, and closes the connection.
fn receive(connection: TcpStream) -> Option<Vec<u8>> {
    let mut reader = BufReader::new(&connection);
    let head: Vec<_> = reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    assert_eq!(head.first()?, "POST /v1/traces HTTP/1.1");
    let mut body = vec![0; head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok())?];
    reader.read_exact(&mut body).ok()?;
    (&connection).write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\nconnection: close\r\n\r\n").ok()?;
    Some(body)
}

/// The length-delimited fields of a protobuf message that lie at this path of field numbers.
fn fields<'a>(mut message: &'a [u8], path: &[u32]) -> Vec<&'a [u8]> {
    let Some((wanted, rest)) = path.split_first() else { return vec![message] };
    let mut found = Vec::new();
    while !message.is_empty() {
        match decode_key(&mut message).unwrap() {
            (number, WireType::LengthDelimited) => {
                let len = decode_varint(&mut message).unwrap() as usize;
                found.extend(if number == *wanted { fields(&message[..len], rest) } else { Vec::new() });
                message.advance(len);
            }
            (_, WireType::SixtyFourBit) => message.advance(8),
            _ => drop(decode_varint(&mut message).unwrap()),
        }
    }
    found
}

fn text_attribute(attributes: Vec<&[u8]>, key: &str) -> String {
    let attribute = attributes.into_iter().find(|attribute| fields(attribute, &[1]) == [key.as_bytes()]).unwrap();
    String::from_utf8(fields(attribute, &[2, 1]).concat()).unwrap()
}

#[test]
fn a_request_is_one_trace_across_three_processes_under_the_callers_span() {
    let collector = TcpListener::bind("127.0.0.1:0").unwrap();
    let (mesh, (sender, exports)) = (traced_mesh(&collector), mpsc::channel());
    thread::spawn(move || collector.incoming().flatten().filter_map(receive).try_for_each(|body| sender.send(body)));
    let hex = |bytes: &[u8]| bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>();
    for (trace, flags) in [(&b"one not sampled!"[..], "00"), (TRACE, "01")] {
        let traceparent = format!("00-{}-{}-{flags}", hex(trace), hex(CALLER));
        let request = json!({"prompt": PROMPT, "max_tokens": 2, "cache_salt": flags});
        mesh.post_with("/v1/completions", &request, ("traceparent", &traceparent));
    }

    // Each span's id, its parent's id, and its service and name.
    let mut spans = vec![(CALLER.to_vec(), Vec::new(), "caller".to_owned())];
    while spans.len() < 8 {
        let export = exports.recv_timeout(PATIENCE).unwrap();
        assert!(!String::from_utf8_lossy(&export).contains("nobody"));
        let service = text_attribute(fields(&export, &[1, 1, 1]), "service.name");
        for span in fields(&export, &[1, 2, 2]) {
            let [trace, id, parent, name] = [1, 2, 4, 5].map(|number| fields(span, &[number]).concat());
            assert_eq!(trace, TRACE);
            let name = match parent == CALLER {
                true => text_attribute(fields(span, &[9]), "gen_ai.operation.name"),
                false => String::from_utf8(name).unwrap(),
            };
            spans.push((id, parent, format!("{service} {name}")));
        }
    }
    let name_of = |id: &Vec<u8>| &spans.iter().find(|span| span.0 == *id).unwrap().2;
    let mut edges: Vec<_> =
        spans[1..].iter().map(|(_, parent, name)| format!("{} > {name}", name_of(parent))).collect();
    edges.sort();
    let expected = [
        "baton-decode fill > baton-prefill prefill",
        "baton-decode fill > baton-prefill transfer",
        "baton-decode generate > baton-decode decode",
        "baton-decode generate > baton-decode fill",
        "baton-router text_completion > baton-decode generate",
        "baton-router text_completion > baton-router queue",
        "caller > baton-router text_completion",
    ];
    assert_eq!(edges, expected);
}

#[test]
fn a_collector_that_never_answers_holds_up_neither_requests_nor_the_exit() {
    let collector = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut mesh = traced_mesh(&collector);
    for _ in 0..3 {
        mesh.post("/v1/completions", &json!({"prompt": PROMPT, "max_tokens": 2}));
    }
    mesh.process.signal(Signal::TERM);
    mesh.process.wait().success();
}
