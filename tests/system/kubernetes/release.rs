//! A release from its install to its removal. Its pods are only marked ready.

use std::fs;

use serde_json::{Value, json};

use super::cluster::Namespace;
use super::node::{Node, secret};
use super::text;
use crate::harness::{Process, is_alive, repository, together, wait_until};

const ROLES: [&str; 3] = ["router", "prefill", "decode"];

fn counts(namespace: &Namespace) -> [u64; 3] {
    ROLES.map(|role| namespace.get("deployments", &format!("llm-baton-{role}"))["spec"]["replicas"].as_u64().unwrap())
}

fn pods(namespace: &Namespace, role: &str) -> Vec<String> {
    let has_role = |pod: &&Value| pod["metadata"]["labels"]["app.kubernetes.io/component"] == role;
    namespace.list("pods").iter().filter(has_role).map(|pod| text(&pod["metadata"]["name"]).into()).collect()
}

#[test]
fn every_example_installs_scales_upgrades_and_uninstalls() {
    let files = fs::read_dir(repository("deploy/helm/baton/examples")).unwrap();
    let examples = files.map(|file| file.unwrap().path().file_stem().unwrap().to_str().unwrap().to_owned());
    // The others need kinds of their own, and have tests of their own.
    let done = together(
        examples.filter(|example| !["autoscaling", "deepseek-v32", "two-nodes"].contains(&&**example)),
        |example| {
            let namespace = Namespace::new(&example, if example == "gpu-rdma" { "privileged" } else { "restricted" });
            let mut node = Node::pretending(&namespace);
            namespace.helm("install", &[&example], &json!({})).success();
            node.settle();
            let first_secret = secret(&namespace, "llm-baton-mesh");

            for (role, count) in ROLES.into_iter().zip([3, 0, 4]) {
                let scaled = node.during(&mut namespace.baton(&format!("scale {role} {count}")));
                assert!(!scaled.stderr.contains("warning"), "{scaled:?}");
                assert!(scaled.success().ends_with(&format!(": {count}\n")));
                assert_eq!(pods(&namespace, role).len(), count);
            }

            let old_pods = pods(&namespace, "decode");
            namespace.helm("upgrade", &[&example], &json!({"flags": {"log-level": "debug"}})).success();
            node.settle();
            assert!(pods(&namespace, "decode").iter().all(|pod| !old_pods.contains(pod)));
            assert_eq!(counts(&namespace), [3, 0, 4]);
            assert_eq!(secret(&namespace, "llm-baton-mesh"), first_secret);

            namespace.helm_release("uninstall");
            let resources = ["deployments", "pods", "services", "secrets"];
            wait_until("everything to go", || resources.iter().all(|resource| namespace.list(resource).is_empty()));
        },
    );
    assert!(done.len() >= 3);
}

#[test]
fn a_changed_value_and_a_rollback_both_overrule_a_scaling() {
    let namespace = Namespace::new("overruled", "restricted");
    let mut node = Node::pretending(&namespace);
    namespace.helm("install", &[], &json!({})).success();
    node.during(&mut namespace.baton("scale decode 3")).success();
    namespace.helm("upgrade", &[], &json!({"decode": {"replicas": 2}})).success();
    assert_eq!(counts(&namespace), [1, 1, 2]);

    node.during(&mut namespace.baton("scale decode 3")).success();
    namespace.helm_release("rollback");
    assert_eq!(counts(&namespace), [1, 1, 1]);
}

#[test]
fn scale_waits_for_drains_and_says_what_stands_in_its_way() {
    let namespace = Namespace::new("waiting", "restricted");
    let run = |words| Process::spawn(&mut namespace.baton(words)).wait();
    assert!(run("scale decode 2").only_error().contains("no Baton release named llm in namespace waiting"));
    namespace.helm("install", &[], &json!({})).success();
    Node::pretending(&namespace).settle();

    // A finalizer holds a deleted pod, as a drain would.
    let pod = format!("pods/{}", pods(&namespace, "prefill")[0]);
    namespace.patch(&pod, &json!({"metadata": {"finalizers": ["example.com/draining"]}}));
    let mut scale = Process::spawn(&mut namespace.baton("scale prefill 0"));
    scale.wait_for("word of the drain", || scale.log().contains("1 draining").then_some(()));
    assert!(is_alive(scale.pid()));
    namespace.patch(&pod, &json!({"metadata": {"finalizers": null}}));
    assert_eq!(scale.wait().success(), "prefill workers: 0\n");

    assert!(run("scale decode 2 --timeout 0").only_error().contains("1 of 2 ready"));

    namespace.kubectl("autoscale deployment llm-baton-decode --name=mine --max=4").success();
    let mut scale = Process::spawn(&mut namespace.baton("scale decode 3"));
    scale.wait_for("the count to be set", || scale.log().contains("of 3 ready").then_some(()));
    assert!(scale.log().contains("HorizontalPodAutoscaler mine sets this count, and will undo"), "{}", scale.log());
    namespace.patch("deployments/llm-baton-decode", &json!({"spec": {"replicas": 4}}));
    assert!(scale.wait().only_error().contains("set the count to 4"));

    // kubectl takes the arguments and finds a router's pod, and only then misses the kubelet.
    for words in ["status", "drain decode-0"] {
        let error = run(words).only_error();
        assert!(error.contains("llm-baton-router-") && error.contains("does not have a host"), "{error}");
    }
}
