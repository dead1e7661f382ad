//! The chart's containers, run as local processes with their own commands, variables, secrets and probes.

use std::env;

use serde_json::{Value, json};

use super::cluster::Namespace;
use super::node::{Node, secret};
use crate::harness::{Ended, Model, Process, binary, merged, repository, wait_until};

pub(super) fn values(model: Value) -> Value {
    json!({
        "model": model,
        "flags": {"peer-timeout": "120s"},
        "workers": {"flags": {"threads": 1, "kv-cache-dtype": "float32"}},
    })
}

/// Runs a client command, with the router's process in place of its pod for `port-forward` and `exec`.
fn run(namespace: &Namespace, node: &Node, words: &str) -> Ended {
    let path = format!("{}:{}", repository("tests/system/kubernetes/streams").display(), env::var("PATH").unwrap());
    let mut command = namespace.baton(words);
    command.env("PATH", path).env("BATON", binary()).env("ROUTER_ADDRESS", node.router().http.address());
    Process::spawn(command.env("ROUTER_SECRET_FILE", node.router().file("/secrets/mesh/secret"))).wait()
}

fn wait_for_workers(node: &Node, count: usize) {
    wait_until("the router to have every worker", || {
        let workers = node.router().http.status();
        workers.len() == count && workers.iter().all(|worker| worker.state == "ready")
    });
}

#[test]
fn the_containers_answer_and_take_orders() {
    let (namespace, model) = (Namespace::new("serving", "restricted"), Model::small("deepseek_v3"));
    let mut node = Node::running(&namespace);
    // The download step runs, and finds that a folder needs no fetching.
    let store = json!({"kvStore": {"volume": {"emptyDir": {}}, "maxSize": "1GiB"}});
    namespace.helm("install", &["cpu"], &merged(&values(json!({"name": model.folder})), store)).success();
    node.settle();
    wait_for_workers(&node, 2);
    let router = node.router().http.clone();
    model.longest_case().assert_answered_by(&router);
    assert!(router.the("decode").bytes_received["quic"] > 0);

    node.during(&mut namespace.baton("scale prefill 2")).success();
    wait_for_workers(&node, 3);
    let prefill = router.workers().remove(0).id;
    assert!(run(&namespace, &node, "status").success().contains(&prefill));
    run(&namespace, &node, "chat hello --max-tokens 2").success();
    assert!(run(&namespace, &node, "sleep").success().contains("asleep: 3"));
    assert!(run(&namespace, &node, "wake").success().contains("awake: 3"));
    let other = Model::small("deepseek_v3_mtp");
    run(&namespace, &node, &format!("update --model {}", other.folder.display())).success();
    other.case(65).assert_answered_by(&router);
    assert!(run(&namespace, &node, &format!("role {prefill} decode")).success().contains("pod restarts"));
    let prefill = router.the("prefill").id;
    assert!(run(&namespace, &node, &format!("drain {prefill}")).success().contains("will start it again"));
}

#[test]
fn no_request_fails_while_the_secret_rotates() {
    let (namespace, model) = (Namespace::new("rotating", "restricted"), Model::small("deepseek_v3"));
    let mut node = Node::running(&namespace);
    let volume = json!({"persistentVolumeClaim": {"claimName": "weights"}});
    let helm = |verb, generations: &[u32]| {
        let values = values(json!({"volume": volume, "path": "deepseek_v3"}));
        namespace.helm(verb, &["cpu"], &merged(&values, json!({"meshSecret": {"generations": generations}})))
    };
    let lines = || secret(&namespace, "llm-baton-mesh")["secret"].lines().map(String::from).collect::<Vec<_>>();
    helm("install", &[1]).success();
    node.settle();
    let old = lines();
    assert!(helm("upgrade", &[2, 1]).stderr.contains("a step at a time"));

    for generations in [&[1, 2][..], &[2, 1], &[2]] {
        let old_router = node.router().http.clone();
        helm("upgrade", generations).success();
        node.settle_while(|node| model.case(65).assert_answered_by(&node.router().http));
        assert_ne!(node.router().http.url, old_router.url);
    }
    wait_for_workers(&node, 2);
    model.longest_case().assert_answered_by(&node.router().http);
    assert!(lines().len() == 1 && lines() != old);
}
