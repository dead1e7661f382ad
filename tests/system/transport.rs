//! Whole requests over each transport, and how one is chosen.

use std::fs;

use serde_json::Value;

use crate::harness::{Home, Mesh, Model, Signal, wait_until};

/// The decode worker has one link, and every byte has come over it. Returns the reason for its transport.
#[track_caller]
fn assert_all_came_by(mesh: &Mesh, transport: &str) -> String {
    let decode = mesh.the("decode");
    let [link] = &decode.rest["links"].as_array().unwrap()[..] else { panic!("one link: {}", decode.rest["links"]) };
    assert_eq!(link["transport"], transport, "{link}");
    assert!(decode.bytes_received[transport] > 0 && decode.bytes_received[transport] == mesh.bytes_received());
    link["reason"].as_str().unwrap().into()
}

#[test]
fn quic_and_local_are_each_exact() {
    let model = Model::small("deepseek_v32");
    for transport in ["quic", "local"] {
        let mesh = Mesh::up(&model, &format!("--transport {transport}"));
        model.compare(&mesh).assert_exact();
        assert!(assert_all_came_by(&mesh, transport).starts_with("named by --transport"));
    }
}

#[test]
fn auto_maps_a_neighbours_pool_says_so_and_lets_go_when_it_is_killed() {
    let model = Model::small("deepseek_v32");
    let mesh = Mesh::router(&model, "--peer-timeout 10s");
    let [prefill, decode] = ["prefill", "decode"].map(|role| mesh.worker(role, "--peer-timeout 10s"));
    let is_mapped = || {
        let maps = fs::read_to_string(format!("/proc/{}/maps", decode.pid())).unwrap();
        maps.lines().any(|line| line.contains("baton-pool") && line.contains(" r--s "))
    };
    model.longest_case().assert_answered_by(&mesh);
    let reason = assert_all_came_by(&mesh, "local");
    wait_until("the choice to be logged", || decode.log().contains(&format!("travel by local: {reason}")));
    assert!(is_mapped());

    prefill.signal(Signal::KILL);
    wait_until("the dead worker's pool to be unmapped", || !is_mapped());
    model.case(200).assert_answered_by(&mesh);
}

#[cfg(feature = "namespace-tests")]
#[test]
fn auto_takes_quic_between_network_namespaces() {
    let (model, secrets) = (Model::small("deepseek_v32"), Home::new());
    let secret = secrets.path().join("secret");
    fs::write(&secret, "a secret that only these test hosts know\n").unwrap();
    let network = crate::harness::Network::new(&["near", "far"]);
    let flags = |host| format!("--mesh-bind {} --secret-file {}", network.address(host), secret.display());
    let mesh =
        network.on("near", || Mesh::router(&model, &format!("--host {} {}", network.address("near"), flags("near"))));
    let _workers = [("prefill", "far"), ("decode", "near")]
        .map(|(role, host)| network.on(host, || mesh.worker(role, &flags(host))));
    network.on("near", || {
        model.longest_case().assert_answered_by(&mesh);
        let reason = assert_all_came_by(&mesh, "quic");
        assert!(
            reason.contains("not local: the source is on another host or in another network namespace"),
            "{reason}"
        );
    });
}

#[test]
fn the_benchmark_reports_on_the_transport_that_it_was_given() {
    for transport in ["quic", "local"] {
        let printed =
            Home::new().run(&format!("bench transfer --transport {transport} --pages 4 --rounds 1 --json")).success();
        let report: Value = serde_json::from_str(&printed).unwrap();
        assert_eq!((&report["transport"], &report["blocks"]), (&transport.into(), &108.into()));
        assert!(report["gb_per_s"].as_f64().unwrap() > 0.0 && report["cpu_s_per_gb"].is_number(), "{report}");
    }
}

/// These need an RDMA device.
#[cfg(feature = "rdma-tests")]
mod softroce {
    use super::*;
    use crate::harness::{Process, binary, is_alive, wait_for};

    /// A busy machine's emulated processor can take longer to greet the router than a new worker waits.
    fn rdma_worker(mesh: &Mesh, model: &Model, role: &str) -> Process {
        let mut command = mesh.worker_command(role, "--transport rdma --kv-cache-tokens 1024");
        command.arg("--model").arg(&model.folder);
        wait_for("a worker to join", || {
            let worker = Process::spawn(&mut command);
            wait_until("the worker to join or end", || {
                worker.stdout().contains("joined as") || !is_alive(worker.pid())
            });
            assert!(is_alive(worker.pid()) || worker.log().contains("is still unreachable"));
            is_alive(worker.pid()).then_some(worker)
        })
    }

    #[test]
    fn weights_and_a_request_over_rdma_are_exact() {
        let model = Model::small("deepseek_v32");
        let mesh = Mesh::router(&model, "");
        let bare = model.without_weights();
        let _workers = [(&model, "prefill"), (&bare, "decode")].map(|(model, role)| rdma_worker(&mesh, model, role));
        wait_until("both workers to be ready", || {
            mesh.status().iter().filter(|worker| worker.state == "ready").count() == 2
        });
        model.case(65).assert_answered_by(&mesh);
        assert_all_came_by(&mesh, "rdma");
        assert_eq!(mesh.the("decode").rest["weights_from"], "peer");
    }

    #[test]
    fn pages_go_by_rdma_from_one_layout_to_another() {
        let model = Model::small("llama");
        let mesh = Mesh::router(&model, "");
        let _workers = ["prefill --tensor-parallel-size 2", "decode --pipeline-parallel-size 2"].map(|role| {
            let mut command = mesh.worker_command(role, "--transport rdma --kv-cache-tokens 1024 --peer-timeout 30s");
            Process::spawn(command.arg("--model").arg(&model.folder))
        });
        wait_until("every rank to be ready", || mesh.status().iter().filter(|it| it.state == "ready").count() == 4);
        model.case(65).assert_answered_by(&mesh);
        let by_rdma: u64 = mesh.workers().iter().filter_map(|rank| rank.bytes_received.get("rdma")).sum();
        assert!(by_rdma > 0 && by_rdma == mesh.bytes_received());
    }

    #[test]
    fn too_low_a_memlock_limit_stops_the_start_with_the_limit_and_the_bytes_needed() {
        let home = Home::new();
        // Root is exempt from the limit, so it gives that up first.
        let mut command = home.command("prlimit");
        command.args(["--memlock=262144", "setpriv", "--bounding-set=-ipc_lock", "--inh-caps=-ipc_lock"]).arg(binary());
        let error =
            Process::spawn(command.args("bench transfer --transport rdma --pages 1".split(' '))).wait().only_error();
        assert!(error.contains("bytes of locked memory, but the memlock limit is 262144 bytes"), "{error}");
    }
}
