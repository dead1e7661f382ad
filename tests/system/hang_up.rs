//! A client that hangs up frees its pages, whatever its request was doing.

use std::net::TcpStream;

use serde_json::{Value, json};

use crate::harness::{Mesh, Model, Signal, WorkerStatus, signal, wait_until};

/// A prompt or an answer this long takes far longer than any test waits, so only cancelling can end it.
const ENDLESS: usize = 150_000;

/// It runs one sequence at a time, so work that was not cancelled would block the next request.
fn start() -> (Model, Mesh) {
    let model = Model::small("deepseek_v3");
    let mesh = Mesh::up(&model, "--kv-cache-tokens 163840 --max-num-seqs 1 --max-num-batched-tokens 128");
    (model, mesh)
}

fn request(prompt_len: usize, max_tokens: usize) -> Value {
    json!({"prompt": vec![7; prompt_len], "max_tokens": max_tokens, "ignore_eos": true})
}

fn begin_decoding(mesh: &Mesh) -> TcpStream {
    let connection = mesh.begin("/v1/completions", &request(100, ENDLESS));
    wait_until("the first token", || mesh.the("decode").tokens_generated > 0);
    connection
}

fn assert_recovers(model: &Model, mesh: &Mesh) {
    mesh.wait_until_clean();
    model.case(200).assert_answered_by(mesh);
    mesh.wait_until_clean();
}

#[test]
fn while_queued() {
    let (model, mesh) = start();
    let running = begin_decoding(&mesh);
    let queued = mesh.begin("/v1/completions", &request(100, ENDLESS));
    // The router does not show its queue. A round trip through it gives the request time to get there.
    assert_eq!(mesh.the("decode").running, 1);
    drop((queued, running));
    assert_recovers(&model, &mesh);
}

#[test]
fn while_its_prompt_is_computed_and_its_pages_cross() {
    let (model, mesh) = start();
    let connection = mesh.begin("/v1/completions", &request(ENDLESS, 1));
    wait_until("the first pages to be computed", || mesh.the("prefill").tokens_prefilled > 256);
    assert!(mesh.workers().iter().all(|worker| worker.pages_in_use > 0));
    drop(connection);
    assert_recovers(&model, &mesh);
    assert!(mesh.the("prefill").tokens_prefilled < ENDLESS as u64 - 1);
}

#[test]
fn while_its_source_is_silent() {
    let (model, mesh) = start();
    let prefill = mesh.the("prefill").pid;
    let decode_until = |what, holds: fn(&WorkerStatus) -> bool| {
        wait_until(what, || mesh.status().iter().any(|w| w.role == "decode" && w.state == "ready" && holds(w)));
    };
    signal(prefill, Signal::STOP);
    let connection = mesh.begin("/v1/completions", &request(600, ENDLESS));
    decode_until("pages to be reserved", |decode| decode.pages_in_use > 0);
    drop(connection);
    decode_until("the pages to be returned", |decode| decode.pages_in_use == 0);
    signal(prefill, Signal::CONT);
    assert_recovers(&model, &mesh);
    assert_eq!(mesh.the("decode").tokens_generated, 24);
}

#[test]
fn while_it_waits_for_a_whole_answer() {
    let (model, mesh) = start();
    drop(begin_decoding(&mesh));
    assert_recovers(&model, &mesh);
}

#[test]
fn while_it_reads_a_stream() {
    let (model, mesh) = start();
    assert_eq!(mesh.stream("/v1/completions", &request(100, ENDLESS)).take(5).count(), 5);
    assert_recovers(&model, &mesh);
}
