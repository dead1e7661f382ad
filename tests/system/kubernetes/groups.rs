//! Roles whose replicas are groups of ranks. The test stands in for the LeaderWorkerSet's controller.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::chart::assert_understood;
use super::cluster::Namespace;
use super::node::Node;
use super::{items, text};
use crate::harness::{Model, wait_until};

const GROUP_LABEL: &str = "leaderworkerset.sigs.k8s.io/group-index";

/// The fields of the real kind that the chart may use. The API server refuses any other.
fn define_the_kind(namespace: &Namespace) {
    let object = |properties| json!({"type": "object", "properties": properties});
    let one_of = |names: &[&str]| json!({"type": "string", "enum": names});
    let (count, amount) = (json!({"type": "integer"}), json!({"x-kubernetes-int-or-string": true}));
    let spec = object(json!({
        "replicas": count,
        "startupPolicy": one_of(&["LeaderCreated", "LeaderReady"]),
        "rolloutStrategy": object(json!({
            "type": one_of(&["RollingUpdate"]),
            "rollingUpdateConfiguration": object(json!({"maxSurge": amount, "maxUnavailable": amount})),
        })),
        "leaderWorkerTemplate": object(json!({
            "size": count,
            "restartPolicy": one_of(&["RecreateGroupOnPodRestart", "None"]),
            "workerTemplate": {"type": "object", "x-kubernetes-preserve-unknown-fields": true},
        })),
    }));
    let version = json!({
        "name": "v1", "schema": {"openAPIV3Schema": object(json!({"spec": spec}))},
        "subresources": {"scale": {"specReplicasPath": ".spec.replicas", "statusReplicasPath": ".status.replicas"}},
    });
    namespace.define("LeaderWorkerSet", "leaderworkerset.x-k8s.io", &version);
}

/// Makes each set's pods, with the variables that the real webhook adds, and deletes those of surplus groups.
fn reconcile(namespace: &Namespace) {
    let mut wanted = BTreeMap::new();
    for set in namespace.list("leaderworkersets") {
        let (spec, group) = (&set["spec"], &set["spec"]["leaderWorkerTemplate"]);
        let range = |count: &Value| 0..count.as_u64().unwrap();
        for (replica, index) in range(&spec["replicas"]).flat_map(|it| range(&group["size"]).map(move |i| (it, i))) {
            let leader = format!("{}-{replica}", text(&set["metadata"]["name"]));
            let name = if index == 0 { leader.clone() } else { format!("{leader}-{index}") };
            let mut pod = group["workerTemplate"].clone();
            pod["metadata"]["name"] = json!(name);
            pod["metadata"]["labels"][GROUP_LABEL] = json!(replica.to_string());
            let added = [("LWS_LEADER_ADDRESS", leader), ("LWS_WORKER_INDEX", index.to_string())];
            let env = pod["spec"]["containers"][0]["env"].as_array_mut().unwrap();
            env.splice(..0, added.map(|(name, value)| json!({"name": name, "value": value})));
            wanted.insert(name, pod);
        }
    }
    for pod in namespace.list("pods").iter().filter(|pod| pod["metadata"]["labels"][GROUP_LABEL].is_string()) {
        let name = text(&pod["metadata"]["name"]);
        if wanted.remove(name).is_none() {
            namespace.kubectl(&format!("delete pod {name}")).success();
        }
    }
    wanted.values().for_each(|pod| namespace.create(&format!("/api/v1/namespaces/{}/pods", namespace.name), pod));
}

#[test]
fn the_v32_example_runs_and_scales_whole_groups() {
    let namespace = Namespace::new("v32", "privileged");
    define_the_kind(&namespace);
    namespace.define_loosely("ScaledObject", "keda.sh", "v1alpha1");
    let values = json!({
        "keda": {"prometheusUrl": "http://prometheus.invalid", "selector": "job=\"llm\""},
        "decode": {"autoscaling": {"enabled": true}},
    });
    namespace.helm("install", &["deepseek-v32"], &json!({})).success();
    let mut node = Node::pretending(&namespace).with_controller(reconcile);
    let decoders =
        || namespace.list("pods").iter().filter(|pod| pod["metadata"]["labels"][GROUP_LABEL].is_string()).count();
    for groups in [3, 1] {
        let scaled = node.during(&mut namespace.baton(&format!("scale decode {groups}")));
        assert!(!scaled.stderr.contains("warning"), "{scaled:?}");
        assert_eq!((scaled.success(), decoders()), (format!("decode workers: {groups}\n"), 2 * groups));
    }
    namespace.helm("upgrade", &["deepseek-v32"], &values).success();
    let set = namespace.get("leaderworkersets", "llm-baton-decode");
    assert_eq!(set["spec"]["replicas"], 1);
    let target = json!({"apiVersion": set["apiVersion"], "kind": set["kind"], "name": "llm-baton-decode"});
    assert_eq!(namespace.object("scaledobject/llm-baton-decode")["spec"]["scaleTargetRef"], target);

    let prefill = namespace.get("deployments", "llm-baton-prefill");
    for pod in [&prefill["spec"]["template"], &set["spec"]["leaderWorkerTemplate"]["workerTemplate"]] {
        let container = &pod["spec"]["containers"][0];
        assert_understood(container);
        assert_eq!(container["resources"]["limits"]["nvidia.com/gpu"].to_string().trim_matches('"'), "8");
        assert!(items(&container["volumeMounts"]).any(|mount| mount["mountPath"] == "/dev/shm"));
    }
    let rule = |policy| namespace.object(&format!("networkpolicy/llm-baton-{policy}"))["spec"]["ingress"][0].take();
    assert_eq!(rule("mesh")["ports"], json!([{"protocol": "UDP", "port": 7400, "endPort": 7471}]));
    assert_eq!(rule("decode")["from"][0]["podSelector"]["matchLabels"]["app.kubernetes.io/component"], "decode");
    assert!(rule("decode")["ports"].is_null());
}

#[test]
fn a_group_in_one_pod_and_a_group_in_two_answer_together() {
    let (namespace, model) = (Namespace::new("groups", "restricted"), Model::small("deepseek_v3"));
    define_the_kind(&namespace);
    let mut values = super::serving::values(json!({"name": model.folder}));
    values["prefill"] = json!({"tensorParallel": {"size": 2}});
    values["decode"] = json!({"expertParallel": {"size": 2}, "pipelineParallel": {"size": 2, "nodes": 2}});
    namespace.helm("install", &["cpu"], &values).success();
    let mut node = Node::running(&namespace).with_controller(reconcile);
    node.during(&mut namespace.baton("scale decode 1")).success();
    node.settle();
    let router = &node.router().http;
    wait_until("the router to have every rank", || router.workers().len() == 6);
    model.longest_case().assert_answered_by(router);
    assert!(router.bytes_received() > 0);
}
