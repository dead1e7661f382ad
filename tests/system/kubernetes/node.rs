//! What a kubelet would do for a namespace's pods: mark them ready, and if asked run them as local processes.
//!
//! A loopback address stands for a pod's network, and a folder for each volume. Everything else is as the chart says.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::Command;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::cluster::Namespace;
use super::{items, text};
use crate::harness::{
    Client, Ended, Home, Process, Signal, binary, free_address, is_alive, repository, wait_for, wait_until,
};

pub(super) struct Node<'a> {
    namespace: &'a Namespace,
    /// By name. There is no map if pods are only marked ready.
    running: Option<BTreeMap<String, Pod>>,
    stopping: Vec<Pod>,
    /// Stands in for a controller that the cluster lacks.
    controller: fn(&Namespace),
}

pub(super) struct Pod {
    process: Process,
    labels: Value,
    ip: String,
    /// The server and the route of its readiness probe.
    pub http: Client,
    ready_route: String,
    /// Stands for the root of its file system.
    home: Home,
}

impl<'a> Node<'a> {
    pub(super) fn pretending(namespace: &'a Namespace) -> Self {
        Self { namespace, running: None, stopping: Vec::new(), controller: |_| {} }
    }

    pub(super) fn running(namespace: &'a Namespace) -> Self {
        Self { running: Some(BTreeMap::new()), ..Self::pretending(namespace) }
    }

    pub(super) fn with_controller(self, controller: fn(&Namespace)) -> Self {
        Self { controller, ..self }
    }

    /// Works until every Deployment has just the pods that it asks for, all of them ready.
    pub(super) fn settle(&mut self) {
        self.settle_while(|_| {});
    }

    /// Likewise, with something to do after each step.
    pub(super) fn settle_while(&mut self, meanwhile: impl Fn(&Self)) {
        let is_settled = |deployment: &Value| {
            let (status, wanted) = (&deployment["status"], deployment["spec"]["replicas"].as_u64().unwrap());
            let counts = ["replicas", "updatedReplicas", "readyReplicas"].map(|count| status[count].as_u64());
            status["observedGeneration"] == deployment["metadata"]["generation"]
                && counts.iter().all(|count| count.unwrap_or(0) == wanted)
        };
        wait_until("every Deployment to settle", || {
            let settled = self.namespace.list("deployments").iter().all(is_settled);
            self.step();
            meanwhile(self);
            settled
        });
    }

    /// Works until a command has ended.
    pub(super) fn during(&mut self, command: &mut Command) -> Ended {
        let mut process = Process::spawn(command);
        wait_until("the command to end", || {
            self.step();
            !is_alive(process.pid())
        });
        process.wait()
    }

    /// One that the Service would send to.
    pub(super) fn router(&self) -> &Pod {
        wait_for("a router to be ready", || self.ready("router").next())
    }

    fn ready(&self, role: &str) -> impl Iterator<Item = &Pod> {
        self.pods().filter(move |pod| pod.labels["app.kubernetes.io/component"] == role && pod.is_ready())
    }

    fn routers_are_current(&self) -> bool {
        self.ready("router").map(|router| router.http.status()).all(|listed| {
            let is_listed = |pod: &Pod| listed.iter().any(|it| it.pid == pod.process.pid() && it.state == "ready");
            self.ready("prefill").chain(self.ready("decode")).all(is_listed)
        })
    }

    fn pods(&self) -> impl Iterator<Item = &Pod> {
        self.running.iter().flat_map(BTreeMap::values)
    }

    fn step(&mut self) {
        (self.controller)(self.namespace);
        let pods = self.namespace.list("pods");
        if let Some(running) = &mut self.running {
            let is_gone = |name: &String, _: &mut Pod| pods.iter().all(|pod| pod["metadata"]["name"] != *name);
            for (_, pod) in running.extract_if(.., is_gone).collect::<Vec<_>>() {
                // On a busy machine, routers can take longer to meet a new worker than it takes to stop the old one.
                wait_until("the routers to know every ready worker", || self.routers_are_current());
                pod.process.signal(Signal::TERM);
                self.stopping.push(pod);
            }
        }
        for pod in pods.iter().filter(|pod| pod["status"]["phase"] != "Running") {
            if self.is_ready(pod) {
                let status = json!({"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]});
                let path = format!("pods/{}/status", text(&pod["metadata"]["name"]));
                self.namespace.patch(&path, &json!({"status": status}));
            }
        }
    }

    fn is_ready(&mut self, pod: &Value) -> bool {
        let Some(running) = &self.running else { return true };
        let name = text(&pod["metadata"]["name"]);
        if let Some(pod) = running.get(name) {
            assert!(is_alive(pod.process.pid()), "{name} has ended");
            return pod.is_ready();
        }
        // On a cluster, a pod that comes before etcd would fail and be restarted.
        let etcd = self.etcd();
        if etcd.is_some() || pod["spec"]["containers"][0]["name"] == "etcd" {
            let started = Pod::start(self.namespace, pod, etcd, running);
            self.running.get_or_insert_default().insert(name.into(), started);
        }
        false
    }

    /// The name of etcd's Service, and the address of the ready pod that it selects.
    fn etcd(&self) -> Option<(String, String)> {
        let service = self.namespace.list("services").into_iter().find(|it| it["spec"]["ports"][0]["port"] == 2379)?;
        let selector = service["spec"]["selector"].as_object().unwrap();
        let is_selected = |pod: &&Pod| selector.iter().all(|(label, value)| pod.labels[label] == *value);
        let pod = self.pods().filter(is_selected).find(|pod| pod.is_ready())?;
        Some((text(&service["metadata"]["name"]).into(), pod.ip.clone()))
    }
}

impl Pod {
    fn start(
        namespace: &Namespace,
        pod: &Value,
        etcd: Option<(String, String)>,
        others: &BTreeMap<String, Self>,
    ) -> Self {
        let (spec, home, ip) = (&pod["spec"], Home::new(), free_address().ip().to_string());
        assert_eq!(spec["enableServiceLinks"], false);
        let command = |container: &Value| {
            let mounts: Vec<_> =
                items(&container["volumeMounts"]).map(|it| mount(namespace, spec, it, &home)).collect();
            let localised = |text: &str| {
                let mut text = text.replace("127.0.0.1", "0.0.0.0").replace("0.0.0.0", &ip);
                if let Some((service, address)) = &etcd {
                    text = text.replace(&format!("//{service}:"), &format!("//{address}:"));
                }
                let (flag, value) = text.split_at(text.find('=').map_or(0, |at| at + 1));
                let root = mounts.iter().any(|mount| value.starts_with(mount)).then(|| home.path().to_str().unwrap());
                format!("{flag}{}{value}", root.unwrap_or_default())
            };
            let mut env = BTreeMap::new();
            for variable in items(&container["env"]) {
                let (source, key) = (&variable["valueFrom"], &variable["valueFrom"]["secretKeyRef"]);
                let value = match source {
                    // A leader's name resolves to its address. Pods start in the order of their names, so it is known.
                    _ if variable["name"] == "LWS_LEADER_ADDRESS" => {
                        others.get(text(&variable["value"])).map_or(&ip, |leader| &leader.ip).clone()
                    }
                    Value::Null => expanded(localised(text(&variable["value"])), &env),
                    _ if source["fieldRef"]["fieldPath"] == "status.podIP" => ip.clone(),
                    _ => secret(namespace, text(&key["name"])).remove(text(&key["key"])).unwrap(),
                };
                env.insert(text(&variable["name"]), value);
            }
            let program = text(&container["command"][0]);
            let mut command = home.command(if program.starts_with("baton") { binary() } else { program.into() });
            command.args(items(&container["args"]).map(|arg| expanded(localised(text(arg)), &env))).envs(&env);
            command
        };
        for container in items(&spec["initContainers"]) {
            Process::spawn(&mut command(container)).wait().success();
        }
        let container = &spec["containers"][0];
        let probe = &container["readinessProbe"]["httpGet"];
        let port = &items(&container["ports"]).find(|port| port["name"] == probe["port"]).unwrap()["containerPort"];
        Self {
            process: Process::spawn(&mut command(container)),
            labels: pod["metadata"]["labels"].clone(),
            http: Client::new(&format!("{ip}:{port}")),
            ready_route: text(&probe["path"]).into(),
            ip,
            home,
        }
    }

    fn is_ready(&self) -> bool {
        self.http.passes(&self.ready_route)
    }

    pub(super) fn file(&self, path: &str) -> PathBuf {
        self.home.path().join(path.trim_start_matches('/'))
    }
}

/// Replaces each `$(NAME)`, as a kubelet does.
fn expanded(text: String, env: &BTreeMap<&str, String>) -> String {
    env.iter().fold(text, |text, (name, value)| text.replace(&format!("$({name})"), value))
}

/// Fills a mount's folder and returns its path in the pod. Every claim holds the reference checkpoints.
fn mount<'a>(namespace: &Namespace, spec: &Value, mount: &'a Value, home: &Home) -> &'a str {
    let (path, volume) = (text(&mount["mountPath"]), items(&spec["volumes"]).find(|it| it["name"] == mount["name"]));
    let (folder, volume) = (home.path().join(&path[1..]), volume.unwrap());
    if volume["persistentVolumeClaim"].is_object() {
        symlink(repository("tests/reference/models"), folder).unwrap();
        return path;
    }
    fs::create_dir_all(&folder).unwrap();
    for (key, value) in volume["secret"]["secretName"].as_str().into_iter().flat_map(|name| secret(namespace, name)) {
        fs::write(folder.join(key), value).unwrap();
    }
    path
}

pub(super) fn secret(namespace: &Namespace, name: &str) -> BTreeMap<String, String> {
    let decoded = |value| String::from_utf8(BASE64_STANDARD.decode(text(value)).unwrap()).unwrap();
    let secret = namespace.get("secrets", name);
    secret["data"].as_object().unwrap().iter().map(|(key, value)| (key.clone(), decoded(value))).collect()
}
