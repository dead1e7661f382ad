//! A bucket on a real server. Stopping that server also gives the prefetch policies something to wait for.

use std::thread;
use std::time::Duration;

use super::sources::{CHECKPOINTS, assert_all_hit, warm_all};
use super::*;
use crate::harness::{Home, Process, S3, signal};

const STORE: &str = "--kv-store s3://pages/kv";

fn up(s3: &S3, model: &Model, flags: &str) -> Mesh {
    let home = Home::new();
    let mut command = home.baton(&format!("up {STORE} {flags}"));
    Mesh::up_by(command.arg("--model").arg(&model.folder).envs(s3.variables()), home)
}

/// The claims share a server, since it takes seconds to start.
#[test]
fn a_bucket_hits_after_a_restart_under_each_prefetch_policy_until_it_is_cleared() {
    let s3 = S3::start();
    for model in CHECKPOINTS.map(Model::small) {
        let writer = up(&s3, &model, "--prefill 0");
        warm_all(&writer, &model, |pages| count(&writer, "storage", "written") == pages as u64);
        drop(writer);
        assert_all_hit(&up(&s3, &model, &format!("{PATIENT} --kv-store-prefetch-min-tokens 64")), &model, "storage");
    }

    let model = Model::small("llama");
    for (policy, base, per_1k, waits) in [
        ("best-effort", "60s", "60s", false),
        ("timeout", "10ms", "10ms", false),
        ("timeout", "60s", "0s", true),
        ("timeout", "0s", "100s", true),
        ("wait-complete", "0s", "0s", true),
    ] {
        let timeouts = format!("--kv-store-prefetch-timeout {base} --kv-store-prefetch-timeout-per-1k {per_1k}");
        let mesh = up(&s3, &model, &format!("--prefill 0 --kv-store-prefetch {policy} {timeouts}"));
        let cached = ask_while_stalled(&s3, &mesh, model.case(600), waits);
        assert_eq!(cached, if waits { ALL } else { 0 }, "{policy} {timeouts}");
    }

    let home = Home::new();
    Process::spawn(home.baton(&format!("cache clear {STORE}")).envs(s3.variables())).wait().success();
    assert_eq!(ask(&up(&s3, &model, PATIENT), model.case(600), "600"), 0);
}

/// The server goes on soon if the request `waits` for it, and otherwise only after the answer.
fn ask_while_stalled(s3: &S3, mesh: &Mesh, case: &Case, waits: bool) -> u64 {
    signal(s3.pid(), Signal::STOP);
    let cached = thread::scope(|scope| {
        let request = scope.spawn(|| ask(mesh, case, "600"));
        if waits {
            wait_until("the request to arrive", || count(mesh, "device", "misses") > 0);
            thread::sleep(Duration::from_millis(300));
            signal(s3.pid(), Signal::CONT);
        }
        request.join().unwrap()
    });
    assert!(!mesh.process.log().contains("the store failed"), "the request waited until the store was given up");
    signal(s3.pid(), Signal::CONT);
    cached
}
