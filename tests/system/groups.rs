//! Workers that are groups of CPU ranks: they match the reference, and fail, drain, scale and change role as one.

use std::collections::BTreeMap;
use std::thread;
use std::time::Duration;

use crate::harness::{
    Client, Home, Mesh, Model, Process, Signal, Witness, WorkerStatus, free_address, is_alive, signal, wait_for,
    wait_until,
};

/// A death is noticed after this long. It is still far more than a busy machine keeps a process waiting.
const PEER_TIMEOUT: &str = "--peer-timeout 5s";

type Group = Vec<WorkerStatus>;

/// The groups of a role whose ranks are all ready, each in rank order.
fn groups(client: &Client, role: &str) -> Vec<Group> {
    let mut groups = BTreeMap::<u64, Group>::new();
    for rank in client.status().into_iter().filter(|rank| rank.role == role && rank.state == "ready") {
        groups.entry(rank.rest["group"]["group"].as_u64().unwrap()).or_default().push(rank);
    }
    groups.into_values().filter(|group| group[0].rest["group"]["size"] == group.len()).collect()
}

fn wait_for_groups(client: &Client, role: &str, count: usize) -> Vec<Group> {
    wait_for("whole groups", || Some(groups(client, role)).filter(|groups| groups.len() == count))
}

/// The decode group that has a stream, with the rank that runs it first.
fn busy_group(client: &Client) -> Group {
    let is_busy = |group: &Group| group.iter().any(|rank| rank.running > 0);
    let mut group = wait_for("a busy group", || groups(client, "decode").into_iter().find(is_busy));
    group.sort_by_key(|rank| rank.running == 0);
    group
}

/// Follows a stream to a rank outside `old`, and compares it with one that is left alone.
fn assert_moves_from(old: &Group, mut witness: Witness, client: &Client) {
    let took_over =
        |rank: &WorkerStatus| rank.running > 0 && rank.role == "decode" && old.iter().all(|old| old.pid != rank.pid);
    let new = wait_for("another group to take over", || client.status().into_iter().find(took_over));
    witness.follow_to(client, new.pid);
    witness.assert_within(client, 0.001);
}

fn wait_until_gone(group: &Group) {
    wait_until("every rank to end", || group.iter().all(|rank| !is_alive(rank.pid)));
}

#[test]
fn two_and_four_ranks_match_the_reference_in_either_role() {
    for (name, prefill, decode) in [("deepseek_v3", 2, 4), ("deepseek_v32", 4, 2)] {
        let model = Model::small(name);
        let mesh =
            Mesh::up(&model, &format!("--expert-parallel-size {decode} --prefill-expert-parallel-size {prefill}"));
        assert_eq!(["prefill", "decode"].map(|role| wait_for_groups(&mesh, role, 1)[0].len()), [prefill, decode]);
        model.compare(&mesh).assert_exact();

        let (table, decoders) = (mesh.run("status").success(), wait_for_groups(&mesh, "decode", 1).remove(0));
        assert!(decoders.iter().filter(|rank| rank.tokens_generated > 0).count() > 1, "{table}");
        for (rank, WorkerStatus { id, rest, .. }) in decoders.iter().enumerate() {
            let seat = format!("{:06x}/{rank}", rest["group"]["group"].as_u64().unwrap() >> 40);
            assert!(table.lines().any(|row| row.starts_with(id) && row.contains(&seat)), "{table}");
        }
        wait_until("a group to count once", || mesh.metric(r#"workers{role="decode",state="ready"}"#) == 1.0);
    }
}

/// The victim is a rank with no stream of its own, so only its group's failure can disturb one.
fn outlive(model: &Model, how: Signal, sizes: &str) -> Mesh {
    let mesh = Mesh::up(model, &format!("--prefill 0 {sizes} {PEER_TIMEOUT}"));
    let witness = Witness::start(&mesh);
    let old = busy_group(&mesh);
    let size = old.len();
    signal(old[size - 1].pid, how);
    assert_moves_from(&old, witness, &mesh);
    wait_until_gone(&old);
    assert!(mesh.metric("failovers_total") >= 1.0);
    assert_eq!(mesh.process.children().len(), 1 + size);
    wait_until("the dead rank to be struck off", || mesh.status().len() == size);
    mesh
}

#[test]
fn a_group_restarts_as_one_after_a_rank_is_killed_and_loses_no_token() {
    let model = Model::small("deepseek_v3");
    model.compare(&outlive(&model, Signal::KILL, "--expert-parallel-size 2")).assert_exact();
}

#[test]
fn a_group_restarts_as_one_after_a_rank_freezes_and_loses_no_token() {
    let model = Model::small("deepseek_v3");
    model.longest_case().assert_answered_by(&outlive(&model, Signal::STOP, "--expert-parallel-size 4"));
}

#[test]
fn a_replica_restarts_as_one_after_a_follower_is_killed_and_loses_no_token() {
    let model = Model::small("llama");
    for sizes in ["--tensor-parallel-size 2", "--pipeline-parallel-size 3"] {
        model.longest_case().assert_answered_by(&outlive(&model, Signal::KILL, sizes));
    }
}

#[test]
fn a_pause_of_five_seconds_ends_no_group() {
    let model = Model::small("deepseek_v3");
    let mesh = Mesh::up(&model, "--prefill 0 --tensor-parallel-size 2 --expert-parallel-size 4");
    let (mut witness, group) = (Witness::start(&mesh), busy_group(&mesh));
    // First the others, and then the stream's own rank.
    for paused in [&group[1..], &group[..1]] {
        paused.iter().for_each(|rank| signal(rank.pid, Signal::STOP));
        thread::sleep(Duration::from_secs(5));
        paused.iter().for_each(|rank| signal(rank.pid, Signal::CONT));
        witness.read_more(200);
    }
    witness.assert_within(&mesh, 0.001);
    assert!(group.iter().all(|rank| is_alive(rank.pid)), "{}", mesh.process.log());
}

#[test]
fn a_group_scales_drains_and_changes_role_as_one() {
    scale_drain_and_change_role("--expert-parallel-size 2");
}

#[test]
fn a_replica_scales_drains_and_changes_role_as_one() {
    scale_drain_and_change_role("--tensor-parallel-size 2");
}

fn scale_drain_and_change_role(sizes: &str) {
    let model = Model::small("deepseek_v3");
    let mesh = Mesh::up(&model, &format!("--prefill 0 {sizes}"));
    assert!(mesh.run(&format!("role {} prefill", mesh.workers()[1].id)).only_error().contains("the only decode"));
    assert_eq!(mesh.run("scale decode 3").success(), "decode workers: 3\n");
    assert_eq!(mesh.workers().len(), 6);

    // Each order goes to the idle rank, which must step on until the other has handed its stream over.
    let witness = Witness::start(&mesh);
    let drained = busy_group(&mesh);
    assert!(mesh.run(&format!("drain {}", drained[1].id)).success().contains("group of 2 ranks has drained"));
    wait_until_gone(&drained);
    let changed = busy_group(&mesh);
    mesh.run(&format!("role {} prefill", changed[1].id)).success();
    assert!(wait_for_groups(&mesh, "prefill", 1)[0].iter().all(|new| changed.iter().any(|old| old.pid == new.pid)));
    assert_moves_from(&changed, witness, &mesh);
    assert_eq!(["moves_total", "failovers_total"].map(|series| mesh.metric(series)), [2.0, 0.0]);
    model.longest_case().assert_answered_by(&mesh);

    mesh.run("scale prefill 0").success();
    assert!(changed.iter().all(|rank| !is_alive(rank.pid)));
    assert_eq!(mesh.process.children().len(), 3);
}

/// One of two nodes of a decode group of four ranks, and a client of its one port.
fn node(mesh: &Mesh, model: &Model, index: usize, leader: &str, flags: &str) -> (Process, Client) {
    let ip = leader.split(':').next().unwrap();
    let flags =
        format!("--ep-size 4 --nnodes 2 --node-rank {index} --dist-init-addr {leader} --mesh-bind {ip} {flags}");
    let process = Process::spawn(mesh.worker_command("decode", &flags).arg("--model").arg(&model.folder));
    let probes = Client::new(&process.printed("http address: "));
    (process, probes)
}

#[test]
fn two_nodes_are_ready_only_together_and_both_leave_when_one_is_told_to() {
    let (model, leader) = (Model::small("deepseek_v3"), free_address().to_string());
    let mesh = Mesh::router(&model, "");
    let (mut second, probes) = node(&mesh, &model, 1, &leader, "");
    second.wait_for("its ranks to start", || (second.children().len() == 2).then_some(()));
    assert!(probes.passes("/health") && !probes.passes("/ready") && mesh.status().is_empty());

    let (mut first, _) = node(&mesh, &model, 0, &leader, "");
    wait_until("the group to be ready", || probes.passes("/ready") && groups(&mesh, "decode").len() == 1);
    assert!(
        [2, 3].iter().all(|rank| probes.metric(&format!(r#"kv_cache_pages{{rank="{rank}",role="decode"}}"#)) > 0.0)
    );

    let case = model.longest_case();
    let events = mesh.stream("/v1/completions", &case.request("in flight"));
    second.signal(Signal::TERM);
    case.assert_answer(events);
    first.wait().success();
    second.wait().success();
}

#[test]
fn both_nodes_exit_with_the_cause_when_a_rank_freezes() {
    let (model, leader) = (Model::small("deepseek_v3"), free_address().to_string());
    let mesh = Mesh::router(&model, "");
    let nodes = [0, 1].map(|index| node(&mesh, &model, index, &leader, PEER_TIMEOUT).0);
    let group = wait_for_groups(&mesh, "decode", 1).remove(0);
    signal(group[3].pid, Signal::STOP);
    for mut node in nodes {
        let error = node.wait().only_error();
        assert!(error.contains("rank 3 is lost"), "{error}");
    }
    assert!(group.iter().all(|rank| !is_alive(rank.pid)));
    wait_until("the router to warn of it", || mesh.process.log().contains("has stopped on an error"));
}

#[test]
fn a_group_that_cannot_be_is_refused_by_its_cause() {
    let (home, experts, dense) = (Home::new(), Model::small("deepseek_v3"), Model::small("llama"));
    let decode = format!("decode --join {} --expert-parallel-size", free_address());
    for (model, words, cause) in [
        (&dense, "up --expert-parallel-size 2".into(), "--expert-parallel-size"),
        (&experts, "up --decode-expert-parallel-size 500".into(), "experts"),
        (&experts, format!("{decode} 4 --nnodes 3"), "evenly over --nnodes 3"),
        (&experts, format!("{decode} 4 --nnodes 2"), "needs --dist-init-addr"),
        (&experts, format!("{decode} 4 --node-rank 1"), "below --nnodes 1"),
        (&experts, format!("{decode} 4 --dist-init-addr localhost"), "HOST:PORT"),
    ] {
        let error = Process::spawn(home.baton(&words).arg("--model").arg(&model.folder)).wait().only_error();
        assert!(error.contains(cause), "{words}: {error}");
    }
}
