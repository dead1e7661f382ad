//! What the chart refuses, and what its optional parts come to.

use serde_json::{Value, json};

use super::cluster::Namespace;
use super::node::Node;
use super::{items, text};
use crate::harness::{Home, Process, binary, wait_until};

#[test]
fn mistaken_values_are_refused_by_name() {
    let namespace = Namespace::new("mistakes", "restricted");
    let mistakes = [
        (json!({"decode": {"replica": 2}}), "replica"),
        (json!({"workers": {"gpu": {"enable": true}}}), "enable"),
        (json!({"flags": {"mesh-bind": "0.0.0.0"}}), "mesh-bind"),
        (json!({"etcd": {"caSecret": "ca"}}), "etcd.urls"),
        (json!({"decode": {"autoscaling": {"enabled": true}}}), "serviceMonitor.enabled"),
    ];
    for (values, name) in mistakes {
        let refused = namespace.helm("template", &[], &values);
        assert!(!refused.status.success() && refused.stderr.contains(name), "{refused:?}");
    }
}

/// Lets the API server store a kind, with any fields.
fn define(namespace: &Namespace, kind: &str, group: &str, version: &str) {
    let plural = format!("{}s", kind.to_lowercase());
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let spec = json!({
        "group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural},
        "versions": [{"name": version, "served": true, "storage": true, "schema": schema}],
    });
    let definition = json!({"metadata": {"name": format!("{plural}.{group}")}, "spec": spec});
    namespace.create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", &definition);
    wait_until("the kind to be served", || namespace.kubectl(&format!("get {plural}")).status.success());
}

/// Every argument parses, and every `BATON_` variable stands for a flag.
fn assert_understood(container: &Value) {
    let args = items(&container["args"]).map(|arg| text(arg).replace("$(BATON_ADVERTISE_ADDRESS)", "::1"));
    let help = Process::spawn(Home::new().command(binary()).args(args).arg("--help")).wait().success();
    for name in items(&container["env"]).filter_map(|variable| text(&variable["name"]).strip_prefix("BATON_")) {
        assert!(help.contains(&format!("--{} ", name.to_lowercase().replace('_', "-"))), "BATON_{name} is no flag");
    }
}

#[test]
fn the_optional_parts_fit_together() {
    let namespace = Namespace::new("everything", "privileged");
    define(&namespace, "ScaledObject", "keda.sh", "v1alpha1");
    define(&namespace, "ServiceMonitor", "monitoring.coreos.com", "v1");
    let etcd = json!({
        "urls": ["https://etcd.invalid:2379"], "caSecret": "etcd", "clientSecret": "etcd",
        "user": "baton", "passwordSecret": {"name": "etcd"},
    });
    let values = json!({"etcd": etcd, "ipv6": true, "decode": {"flags": {"kv-cache-tokens": 4_000_000}}});
    let helm = |verb| namespace.helm(verb, &["gpu-rdma", "autoscaling"], &values).success();
    helm("install");
    let get = |object: &str| -> Value {
        serde_json::from_str(&namespace.kubectl(&format!("get {object} --output=json")).success()).unwrap()
    };

    let pods = namespace.list("deployments").into_iter().map(|mut it| it["spec"]["template"]["spec"].take());
    let containers: Vec<_> = pods.map(|mut pod| pod["containers"][0].take()).collect();
    let [decode, _prefill, router] = &containers[..] else { panic!("an etcd was bundled") };
    containers.iter().for_each(assert_understood);
    assert_eq!(decode["resources"]["limits"], json!({"nvidia.com/gpu": "1", "rdma/hca": "1"}));
    assert_eq!(decode["securityContext"]["capabilities"]["add"], json!(["IPC_LOCK"]));
    assert_eq!([&decode["command"][0], &router["command"][0]], ["baton-memlock", "baton"]);
    assert_eq!([&decode["image"], &router["image"]], ["baton:0.1.0-cuda", "baton:0.1.0-cpu"]);

    let ingress = get("ingress/llm-baton");
    let paths: Vec<_> = items(&ingress["spec"]["rules"][0]["http"]["paths"]).map(|path| &path["path"]).collect();
    assert_eq!(paths, ["/detokenize", "/generate", "/tokenize", "/v1"]);

    let (monitor, scraped) = (get("servicemonitor/llm-baton"), namespace.get("services", "llm-baton-metrics"));
    let (selector, endpoint) = (&monitor["spec"]["selector"]["matchLabels"], &monitor["spec"]["endpoints"][0]);
    assert!(selector.as_object().unwrap().iter().all(|(label, value)| scraped["metadata"]["labels"][label] == *value));
    assert_eq!(endpoint["port"], scraped["spec"]["ports"][0]["name"]);
    assert_eq!(endpoint["authorization"]["credentials"], json!({"name": "api", "key": "api-key"}));

    let scaled = get("scaledobject/llm-baton-decode")["spec"].take();
    let series = r#"{namespace="everything",service="llm-baton-metrics",role="decode"}"#;
    let query = format!("ceil(max(baton_workers_needed{series}) + sum(baton_workers_needed_for_queue{series}))");
    assert_eq!(scaled["triggers"][0]["metadata"]["query"], query);
    assert_eq!(scaled["triggers"][0]["metadata"]["threshold"], "1");

    let scale = Node::pretending(&namespace).during(&mut namespace.baton("scale decode 5"));
    assert!(scale.stderr.contains("ScaledObject llm-baton-decode sets this count, and will undo"), "{scale:?}");
    helm("upgrade");
    assert_eq!(namespace.get("deployments", text(&scaled["scaleTargetRef"]["name"]))["spec"]["replicas"], 5);
}
