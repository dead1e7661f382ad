//! A mesh over several hosts, each a network namespace.

use crate::harness::{Etcd, Home, Mesh, Model, Network};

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
