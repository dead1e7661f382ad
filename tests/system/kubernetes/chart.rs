//! What the chart refuses, and what its optional parts come to.

use serde_json::{Value, json};

use super::cluster::Namespace;
use super::node::Node;
use super::{items, text};
use crate::harness::{Home, Process, binary};

#[test]
fn mistaken_values_are_refused_by_name() {
    let namespace = Namespace::new("mistakes", "restricted");
    let mistakes = [
        (json!({"decode": {"replica": 2}}), "replica"),
        (json!({"workers": {"gpu": {"enable": true}}}), "enable"),
        (json!({"flags": {"mesh-bind": "0.0.0.0"}}), "mesh-bind"),
        (json!({"etcd": {"caSecret": "ca"}}), "etcd.urls"),
        (json!({"decode": {"autoscaling": {"enabled": true}}}), "serviceMonitor.enabled"),
        (json!({"decode": {"expertParallel": {"size": 4, "nodes": 3}}}), "multiple of expertParallel.nodes"),
        (json!({"workers": {"pipelineParallel": {"nodes": 2}}}), "multiple of pipelineParallel.nodes"),
        (json!({"kvStore": {"s3": {"url": "s3://pages"}}}), "kvStore.s3.secret"),
        (json!({"image": {"digest": "latest"}}), "digest"),
        (json!({"httpRoute": {"enabled": true}}), "httpRoute.parentRefs"),
        (json!({"inferencePool": {"enabled": true}, "tlsSecret": "cert"}), "tlsSecret"),
    ];
    for (values, name) in mistakes {
        let refused = namespace.helm("template", &[], &values);
        assert!(!refused.status.success() && refused.stderr.contains(name), "{refused:?}");
    }
}

#[test]
fn the_encode_role_is_there_once_it_is_asked_for() {
    let namespace = Namespace::new("encode", "restricted");
    assert!(!namespace.helm("template", &[], &json!({})).success().contains("component: encode"));
    let values =
        json!({"encode": {"replicas": 2}, "workers": {"expertParallel": {"size": 2}, "tensorParallel": {"size": 2}}});
    namespace.helm("install", &[], &values).success();
    let spec = namespace.object("deployment/llm-baton-encode")["spec"].take();
    let container = &spec["template"]["spec"]["containers"][0];
    assert!(spec["replicas"] == 2 && container["args"][0] == "encode", "{spec}");
    assert!(!container["args"].to_string().contains("-parallel"));
    assert_understood(container);
}

#[test]
fn a_pod_gets_a_device_and_a_network_for_each_rail() {
    let namespace = Namespace::new("rails", "privileged");
    let pooled = json!({"prefill": {"rdma": {"rails": [{"network": "a"}, {"network": "b"}]}}});
    namespace.helm("install", &["deepseek-v32", "two-nodes"], &pooled).success();
    let pod = |role| namespace.object(&format!("deployment/llm-baton-{role}"))["spec"]["template"].take();
    let (prefill, decode) = (pod("prefill"), pod("decode"));
    let networks = |pod: &Value| pod["metadata"]["annotations"]["k8s.v1.cni.cncf.io/networks"].clone();
    let limits = |pod: &Value| pod["spec"]["containers"][0]["resources"]["limits"].clone();
    assert_eq!([networks(&prefill), limits(&prefill)], [json!("a,b"), json!({"nvidia.com/gpu": "8", "rdma/hca": "2"})]);

    assert_eq!(networks(&decode), Vec::from_iter((0..8).map(|rail| format!("rail-{rail}"))).join(","));
    let mut expected = json!({"nvidia.com/gpu": "8"});
    (0..8).for_each(|rail| expected[format!("nvidia.com/rail_{rail}")] = json!("1"));
    assert_eq!(limits(&decode), expected);
    assert_understood(&decode["spec"]["containers"][0]);
}

/// Every argument parses, and every `BATON_` variable stands for a flag.
pub(super) fn assert_understood(container: &Value) {
    let expanded = |arg| text(arg).replace("$(BATON_ADVERTISE_ADDRESS)", "::1").replace("$(LWS_WORKER_INDEX)", "1");
    let args = items(&container["args"]).map(expanded);
    let mut help = Process::spawn(Home::new().command(binary()).args(args).arg("--help")).wait().success();
    // Some are for the commands that are run in a pod.
    help += &Home::new().run("status --help").success();
    for name in items(&container["env"]).filter_map(|variable| text(&variable["name"]).strip_prefix("BATON_")) {
        assert!(help.contains(&format!("--{} ", name.to_lowercase().replace('_', "-"))), "BATON_{name} is no flag");
    }
}

#[test]
fn the_optional_parts_fit_together() {
    let namespace = Namespace::new("everything", "privileged");
    namespace.define_loosely("ScaledObject", "keda.sh", "v1alpha1");
    namespace.define_loosely("ServiceMonitor", "monitoring.coreos.com", "v1");
    let etcd = json!({
        "urls": ["https://etcd.invalid:2379"], "caSecret": "etcd", "clientSecret": "etcd",
        "user": "baton", "passwordSecret": {"name": "etcd"},
    });
    let to_s3 = json!({"to": [{"ipBlock": {"cidr": "192.0.2.0/24"}}], "ports": [{"protocol": "TCP", "port": 443}]});
    let values = json!({
        "etcd": etcd, "ipv6": true, "numSpeculativeTokens": 2, "networkPolicy": {"egress": [to_s3]},
        "kvStore": {"s3": {"url": "s3://pages/llm", "secret": "s3"}},
        "decode": {"flags": {"kv-cache-tokens": 4_000_000}, "activationScales": "static", "hostCache": {"tokens": 8_000_000}},
    });
    let helm = |verb| namespace.helm(verb, &["gpu-rdma", "autoscaling"], &values).success();
    helm("install");
    let get = |object| namespace.object(object);

    let pods = namespace.list("deployments").into_iter().map(|mut it| it["spec"]["template"]["spec"].take());
    let containers: Vec<_> = pods.map(|mut pod| pod["containers"][0].take()).collect();
    let [decode, prefill, router] = &containers[..] else { panic!("an etcd was bundled") };
    containers.iter().for_each(assert_understood);
    assert_eq!(decode["resources"]["limits"], json!({"nvidia.com/gpu": "1", "rdma/hca": "1"}));
    assert_eq!(decode["securityContext"]["capabilities"]["add"], json!(["IPC_LOCK"]));
    assert_eq!([&decode["command"][0], &router["command"][0]], ["baton-memlock", "baton"]);
    assert_eq!([&decode["image"], &router["image"]], ["baton:0.1.0-cuda", "baton:0.1.0-cpu"]);

    let has = |container: &Value, arg: &str| items(&container["args"]).any(|it| it == arg);
    for (arg, is_shared) in [
        ("--num-speculative-tokens=2", true),
        ("--kv-store=s3://pages/llm", true),
        ("--activation-scales=static", false),
        ("--host-cache-tokens=8000000", false),
    ] {
        assert_eq!([decode, prefill, router].map(|container| has(container, arg)), [true, is_shared, false], "{arg}");
    }
    let has_key =
        |container: &Value| items(&container["env"]).any(|it| it["valueFrom"]["secretKeyRef"]["name"] == "s3");
    assert_eq!([decode, router].map(has_key), [true, false]);
    assert_eq!(get("networkpolicy/llm-baton-egress")["spec"]["egress"][2], to_s3);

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

#[test]
fn only_routers_get_the_keys_and_the_certificate_and_as_files_that_can_change() {
    let namespace = Namespace::new("tls", "restricted");
    namespace.define_loosely("ServiceMonitor", "monitoring.coreos.com", "v1");
    let monitor = json!({"enabled": true, "apiKeySecret": {"name": "scraper"}, "tlsConfig": {"serverName": "llm"}});
    let values =
        json!({"apiKeySecret": {"name": "api", "key": "tenants"}, "tlsSecret": "cert", "serviceMonitor": monitor});
    namespace.helm("install", &["cpu"], &values).success();

    for (role, scheme, secrets) in
        [("router", "HTTPS", &["api", "llm-baton-mesh", "cert"][..]), ("decode", "HTTP", &["llm-baton-mesh"])]
    {
        let pod = namespace.get("deployments", &format!("llm-baton-{role}"))["spec"]["template"]["spec"].take();
        let container = &pod["containers"][0];
        assert_understood(container);
        let mounted: Vec<_> = items(&pod["volumes"]).filter_map(|it| it["secret"]["secretName"].as_str()).collect();
        assert_eq!(mounted, secrets);
        assert_eq!(items(&container["env"]).any(|it| it["name"] == "BATON_WEIGHT_VERSION"), role == "decode");
        let probes = ["startupProbe", "livenessProbe", "readinessProbe"];
        assert_eq!(probes.map(|probe| &container[probe]["httpGet"]["scheme"]), [scheme; 3]);
        for arg in ["--api-key-file=/secrets/api-keys/tenants", "--ssl-certfile=/secrets/tls/tls.crt"] {
            assert_eq!(items(&container["args"]).any(|it| it == arg), role == "router", "{arg}");
        }
    }
    let endpoints = namespace.object("servicemonitor/llm-baton")["spec"]["endpoints"].take();
    assert_eq!([&endpoints[0]["scheme"], &endpoints[0]["authorization"]["credentials"]["name"]], ["https", "scraper"]);
    assert_eq!(
        [&endpoints[0]["relabelings"][0]["action"], &endpoints[1]["relabelings"][0]["action"]],
        ["keep", "drop"]
    );
}

#[test]
fn the_values_that_most_charts_take_reach_the_pods() {
    let namespace = Namespace::new("usual", "baseline");
    let digest = format!("sha256:{}", "ab".repeat(32));
    let container = |name| json!([{"name": name, "image": "tools"}]);
    let values = json!({
        "fullnameOverride": "mine", "image": {"digest": digest},
        "serviceAccount": {"create": true, "annotations": {"cloud.example.com/role": "reader"}},
        "initContainers": container("first"), "envFrom": [{"configMapRef": {"name": "settings"}}],
        "podLabels": {"team": "a"}, "nodeSelector": {"pool": "any"},
        "decode": {"image": {"tag": "other"}, "extraContainers": container("beside"), "nodeSelector": {"pool": "big"}},
    });
    namespace.helm("install", &[], &values).success();
    let account = namespace.get("serviceaccounts", "mine");
    assert_eq!(account["metadata"]["annotations"]["cloud.example.com/role"], "reader");

    let names = |containers: &Value| items(containers).map(|it| it["name"].clone()).collect::<Value>();
    for (role, expected) in [
        ("router", json!([format!("baton@{digest}"), ["first"], ["baton"], "any"])),
        ("decode", json!(["baton:other", ["first", "download"], ["baton", "beside"], "big"])),
    ] {
        let pod = namespace.get("deployments", &format!("mine-{role}"))["spec"]["template"].take();
        let (spec, baton) = (&pod["spec"], &pod["spec"]["containers"][0]);
        let (before, during) = (names(&spec["initContainers"]), names(&spec["containers"]));
        assert_eq!(json!([baton["image"], before, during, spec["nodeSelector"]["pool"]]), expected);
        assert_eq!([&spec["serviceAccountName"], &pod["metadata"]["labels"]["team"]], ["mine", "a"]);
        assert_eq!(baton["envFrom"], values["envFrom"]);
    }
    // The commands find a release by its labels, whatever its objects are named.
    Node::pretending(&namespace).during(&mut namespace.baton("scale decode 2")).success();
}

/// With `GATEWAY_CRDS`, a folder of the two kinds' published definitions, the API server holds the objects to those.
#[test]
fn a_gateway_reaches_the_routers_by_their_service_or_as_a_pool() {
    let namespace = Namespace::new("gateway", "restricted");
    if let Ok(folder) = std::env::var("GATEWAY_CRDS") {
        namespace.kubectl(&format!("create --filename={folder}")).success();
        namespace.kubectl(&format!("wait --for=condition=Established --filename={folder}")).success();
    } else {
        namespace.define_loosely("HTTPRoute", "gateway.networking.k8s.io", "v1");
        namespace.define_loosely("InferencePool", "inference.networking.k8s.io", "v1");
    }
    let route = json!({"enabled": true, "parentRefs": [{"name": "public"}], "hostnames": ["llm.example.com"]});
    namespace.helm("install", &[], &json!({"httpRoute": route, "service": {"port": 80}})).success();
    let rule = || namespace.object("httproute/llm-baton")["spec"]["rules"][0].take();
    let paths: Value = items(&rule()["matches"]).map(|it| json!([it["path"]["value"], it["path"]["type"]])).collect();
    let exact = |path| json!([path, "Exact"]);
    assert_eq!(paths, json!([exact("/detokenize"), exact("/generate"), exact("/tokenize"), ["/v1", "PathPrefix"]]));
    let backend = rule()["backendRefs"][0].take();
    assert_eq!(namespace.get("services", text(&backend["name"]))["spec"]["ports"][0]["port"], backend["port"]);
    assert_eq!(rule()["timeouts"]["request"], "0s");

    let pool = json!({"enabled": true, "endpointPicker": {"name": "picker"}});
    namespace.helm("upgrade", &[], &json!({"httpRoute": route, "inferencePool": pool})).success();
    let backend = rule()["backendRefs"][0].take();
    let pool = namespace.object(&format!("{}/{}", text(&backend["kind"]), text(&backend["name"])))["spec"].take();
    let routers = namespace.get("deployments", "llm-baton-router")["spec"].take();
    assert_eq!(pool["selector"], routers["selector"]);
    let http = &routers["template"]["spec"]["containers"][0]["ports"][0];
    assert_eq!(pool["targetPorts"], json!([{"number": http["containerPort"]}]));
    assert_eq!(pool["endpointPickerRef"]["port"]["number"], 9002);
}
