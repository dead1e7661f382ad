//! `baton up` keeps its processes alive, and takes them with it however it ends.

use std::panic::{self, AssertUnwindSafe};
use std::process::ExitStatus;

use crate::harness::{Mesh, Model, Signal, is_alive, signal, wait_until};

/// Ends a mesh that has served a request. `check` gets the exit status, and a way to count the children left.
fn end(how: impl FnOnce(&Mesh), check: impl FnOnce(ExitStatus, &dyn Fn() -> usize)) {
    let model = Model::small("llama");
    let mut mesh = Mesh::up(&model, "");
    model.case(65).assert_answered_by(&mesh);
    let children = mesh.process.children();
    assert_eq!(children.len(), 3);
    assert!(mesh.workers().iter().all(|worker| children.contains(&worker.pid)));

    how(&mesh);
    let (status, left) = (mesh.process.wait().status, || children.iter().copied().filter(|&pid| is_alive(pid)));
    if let Err(failure) = panic::catch_unwind(AssertUnwindSafe(|| check(status, &|| left().count()))) {
        left().for_each(|orphan| signal(orphan, Signal::KILL));
        panic::resume_unwind(failure);
    }
}

#[test]
fn ctrl_c_leaves_no_process() {
    end(|mesh| mesh.process.signal(Signal::INT), |status, left| assert_eq!((status.code(), left()), (Some(0), 0)));
}

#[test]
fn sigterm_leaves_no_process() {
    end(|mesh| mesh.process.signal(Signal::TERM), |status, left| assert_eq!((status.code(), left()), (Some(0), 0)));
}

#[test]
fn sigkill_leaves_no_process() {
    end(|mesh| mesh.process.signal(Signal::KILL), |_, left| wait_until("the orphans to end", || left() == 0));
}

#[test]
fn ctrl_c_leaves_no_process_even_if_a_worker_is_frozen() {
    let freeze_and_interrupt = |mesh: &Mesh| {
        signal(mesh.the("decode").pid, Signal::STOP);
        mesh.process.signal(Signal::INT);
    };
    end(freeze_and_interrupt, |status, left| assert_eq!((status.code(), left()), (Some(0), 0)));
}

#[test]
fn a_clean_shutdown_warns_of_nothing() {
    let model = Model::small("llama");
    for signal in [Signal::INT, Signal::TERM] {
        let mut mesh = Mesh::up(&model, "--prefill 2 --decode 2");
        model.case(65).assert_answered_by(&mesh);
        mesh.process.signal(signal);
        let log = mesh.process.wait().stderr;
        assert!(log.contains(" INFO ") && !log.contains(" WARN "), "{log}");
    }
}

/// Under `baton up` the processes race each other, so here each is stopped while the other looks on.
#[test]
fn a_peer_that_is_stopped_causes_no_warning() {
    let mut mesh = Mesh::router(&Model::small("llama"), "");
    let (stopped, survivor) = (mesh.worker("prefill", ""), mesh.worker("decode", ""));
    wait_until("the router to reach both", || mesh.status().iter().all(|worker| worker.state == "ready"));
    stopped.process.signal(Signal::INT);
    wait_until("the router to forget the worker", || mesh.status().len() == 1);
    mesh.process.signal(Signal::INT);
    wait_until("the worker to miss the router", || survivor.process.log().contains("has shut down"));
    for log in [mesh.process.wait().stderr, survivor.process.log()] {
        assert!(!log.contains(" WARN "), "{log}");
    }
}

#[test]
fn killed_workers_are_started_again_and_pair_up() {
    let model = Model::small("deepseek_v3");
    // The dead stay listed for this long.
    let mesh = Mesh::up(&model, "--peer-timeout 8s");
    let killed = ["prefill", "decode"].map(|role| mesh.the(role).pid);
    killed.iter().for_each(|&pid| signal(pid, Signal::KILL));

    mesh.process.wait_for("two new workers", || {
        let workers = mesh.status();
        let is_new = |i: usize| workers[i].state == "ready" && !killed.contains(&workers[i].pid);
        (workers.len() == 2 && is_new(0) && is_new(1)).then_some(())
    });
    assert_eq!(mesh.process.children().len(), 3);
    model.compare(&mesh).assert_exact();
    assert!(mesh.the("prefill").tokens_prefilled > 0);
}

#[test]
fn a_killed_router_comes_back_on_its_port_and_finds_the_same_workers() {
    let model = Model::small("llama");
    let mesh = Mesh::up(&model, "--peer-timeout 8s");
    let workers = ["prefill", "decode"].map(|role| mesh.the(role).pid);
    let router = mesh.process.children().into_iter().find(|pid| !workers.contains(pid)).unwrap();
    signal(router, Signal::KILL);
    wait_until("the router to end", || !is_alive(router));

    mesh.process.wait_for("both to join", || (mesh.passes("/ready") && mesh.status().len() == 2).then_some(()));
    assert_eq!(["prefill", "decode"].map(|role| mesh.the(role).pid), workers);
    model.case(65).assert_answered_by(&mesh);
}

#[test]
fn a_frozen_worker_is_replaced() {
    let model = Model::small("llama");
    let mesh = Mesh::up(&model, "--prefill 0 --peer-timeout 8s");
    let frozen = mesh.the("decode").pid;
    signal(frozen, Signal::STOP);
    let is_replaced = || mesh.status().iter().any(|worker| worker.state == "ready" && worker.pid != frozen);
    mesh.process.wait_for("a new worker", || (is_replaced() && mesh.passes("/ready")).then_some(()));
    assert!(!is_alive(frozen));
    model.case(65).assert_answered_by(&mesh);
}
