//! A mesh over several hosts, each a network namespace.

use crate::harness::{Etcd, Home, Mesh, Model, Network, together, wait_until};

#[test]
fn roles_on_separate_hosts_meet_in_etcd_and_are_exact() {
    let (model, secrets) = (Model::small("deepseek_v32"), Home::new());
    let secret = secrets.path().join("secret");
    std::fs::write(&secret, "a secret that only these test hosts know\n").unwrap();
    let network = Network::new(&["etcd", "router", "prefill", "decode", "client"]);
    let flags = |host| format!("--mesh-bind {} --secret-file {}", network.address(host), secret.display());

    let etcd = network.on("etcd", || Etcd::start_at((network.address("etcd"), 2379).into()));
    let router = format!("--host {} {} {}", network.address("router"), etcd.flag(), flags("router"));
    let mesh = network.on("router", || Mesh::router(&model, &router));
    // These hosts share a kernel, so `auto` would be free to go round the network.
    let worker = |role| network.on(role, || mesh.worker(role, &format!("--transport quic {}", flags(role))));
    let _workers = ["prefill", "decode"].map(worker);

    network.on("client", || {
        model.compare(&mesh).assert_exact();
        for role in ["prefill", "decode"] {
            assert!(mesh.the(role).address.starts_with(&format!("{}:", network.address(role))));
        }
        assert_eq!(mesh.the("decode").bytes_received["quic"], mesh.bytes_received());
    });
}

#[test]
fn a_decode_worker_that_cannot_reach_the_prefill_worker_is_shown_and_routed_around_until_it_can() {
    let (model, secrets) = (Model::small("deepseek_v3"), Home::new());
    let secret = secrets.path().join("secret");
    std::fs::write(&secret, "a secret that only these test hosts know\n").unwrap();
    let network = Network::new(&["router", "prefill", "cut", "whole"]);
    let flags = |host| format!("--mesh-bind {} --secret-file {}", network.address(host), secret.display());
    let route = |verb| network.ip("prefill", &format!("route {verb} blackhole {}", network.address("cut")));
    route("add");

    let mesh = network
        .on("router", || Mesh::router(&model, &format!("--host {} {}", network.address("router"), flags("router"))));
    let worker =
        |host, role, more| network.on(host, || mesh.worker(role, &format!("--transport quic {} {more}", flags(host))));
    let _prefill = worker("prefill", "prefill", "");
    let cut = worker("cut", "decode", "--peer-timeout 5s");
    let status = || mesh.workers().into_iter().find(|worker| worker.pid == cut.pid()).unwrap();
    let case = model.case(200);
    let ask = |salt: &str| case.assert_answer([mesh.post("/v1/completions", &case.request(salt))]);

    network.on("router", || {
        ask("first");
        wait_until("the cut to show", || status().state == "degraded");
        assert!(mesh.run("status").success().contains(&format!("{} cannot reach prefill-", status().id)));
    });
    let _whole = worker("whole", "decode", "");
    network.on("router", || {
        let before = status().tokens_generated;
        together(["a", "b", "c", "d"], ask);
        assert_eq!(status().tokens_generated, before);
        route("delete");
        wait_until("the link to heal", || status().state == "ready");
    });
}
