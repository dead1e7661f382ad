//! A control plane on loopback, and a namespace of it for each test.

use std::ffi::OsStr;
use std::process::Command;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::{env, fs};

use serde_json::{Value, json};
use ureq::Agent;
use ureq::http::Request;
use ureq::tls::TlsConfig;

use super::items;
use crate::harness::{Ended, Etcd, Home, PATIENCE, Process, binary, free_address, merged, repository, wait_until};

/// Every test's release has this name, and so its Deployments are `llm-baton-ROLE`.
pub(super) const RELEASE: &str = "llm";

/// The processes end in the order of the fields.
struct Cluster {
    _processes: [Process; 2],
    _etcd: Etcd,
    api: Api,
    home: Home,
}

struct Api {
    agent: Agent,
    url: String,
    token: String,
}

pub(super) struct Namespace {
    pub name: String,
    cluster: Arc<Cluster>,
}

impl Cluster {
    /// Tests that overlap share one, since its start is most of what they cost.
    fn shared() -> Arc<Self> {
        static SHARED: Mutex<Weak<Cluster>> = Mutex::new(Weak::new());
        let mut shared = SHARED.lock().unwrap_or_else(PoisonError::into_inner);
        let cluster = shared.upgrade().unwrap_or_else(|| Arc::new(Self::start()));
        *shared = Arc::downgrade(&cluster);
        cluster
    }

    fn start() -> Self {
        let (home, etcd, address) = (Home::new(), Etcd::start(), free_address());
        let openssl = |words: &str| Process::spawn(home.command("openssl").args(words.split(' '))).wait().success();
        openssl("ecparam -name prime256v1 -genkey -noout -out accounts.key");
        let api = Api::new(format!("https://{address}"), openssl("rand -hex 16").trim().into());
        let kubeconfig = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "test",
            "clusters": [{"name": "test", "cluster": {"server": api.url, "insecure-skip-tls-verify": true}}],
            "users": [{"name": "test", "user": {"token": api.token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        });
        fs::write(home.path().join("kubeconfig"), kubeconfig.to_string()).unwrap();
        fs::write(home.path().join("tokens"), format!("{},test,test,system:masters", api.token)).unwrap();

        let spawn = |program, flags: &str| Process::spawn(isolated(&home, program).args(flags.split_whitespace()));
        let (ip, port, etcd_flag) = (address.ip(), address.port(), etcd.flag().replace("--etcd", "--etcd-servers"));
        let flags = format!(
            "{etcd_flag} --bind-address={ip} --advertise-address={ip} --secure-port={port} --cert-dir=certificates
             --endpoint-reconciler-type=none --service-cluster-ip-range=192.0.2.0/24 --token-auth-file=tokens
             --service-account-issuer=test --service-account-key-file=accounts.key
             --service-account-signing-key-file=accounts.key --enable-priority-and-fairness=false"
        );
        let server = spawn("kube-apiserver", &flags);
        server.wait_for("the API server", || api.call("GET", "/readyz", None).filter(|(status, _)| *status == 200));
        let controllers = spawn(
            "kube-controller-manager",
            "--kubeconfig=kubeconfig --secure-port=0 --leader-elect=false --kube-api-qps=200 --kube-api-burst=200
             --controllers=deployment,replicaset,serviceaccount,garbagecollector --flex-volume-plugin-dir=plugins",
        );
        Self { _processes: [controllers, server], _etcd: etcd, api, home }
    }
}

/// A command that knows of no cluster but the test's own.
fn isolated(home: &Home, program: impl AsRef<OsStr>) -> Command {
    let mut command = home.command(program);
    for (name, _) in env::vars_os() {
        if ["HELM", "KUBE"].iter().any(|prefix| name.as_encoded_bytes().starts_with(prefix.as_bytes())) {
            command.env_remove(name);
        }
    }
    command.env("KUBECONFIG", home.path().join("kubeconfig")).env("HOME", home.path());
    // These are Go programs, which otherwise spend much of their short lives collecting garbage.
    command.env("GOGC", "400");
    command
}

impl Api {
    fn new(url: String, token: String) -> Self {
        #[allow(deprecated, reason = "ring builds with only a C compiler")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls = TlsConfig::builder().disable_verification(true).unversioned_rustls_crypto_provider(provider).build();
        let config = Agent::config_builder().proxy(None).http_status_as_error(false).max_idle_connections(0);
        Self { agent: config.tls_config(tls).timeout_global(Some(PATIENCE)).build().into(), url, token }
    }

    fn call(&self, method: &str, path: &str, body: Option<&Value>) -> Option<(u16, Value)> {
        let request = Request::builder()
            .method(method)
            .uri(format!("{}{path}", self.url))
            .header("Authorization", format!("Bearer {}", self.token))
            .header("Content-Type", if method == "PATCH" { "application/merge-patch+json" } else { "application/json" })
            .body(body.map(Value::to_string).unwrap_or_default());
        let mut response = self.agent.run(request.unwrap()).ok()?;
        let reply = serde_json::from_slice(&response.body_mut().read_to_vec().ok()?).unwrap_or_default();
        Some((response.status().as_u16(), reply))
    }
}

impl Namespace {
    /// It admits only the pods that meet a Pod Security `level`.
    pub(super) fn new(name: &str, level: &str) -> Self {
        let namespace = Self { name: name.into(), cluster: Cluster::shared() };
        let labels = json!({"pod-security.kubernetes.io/enforce": level});
        namespace.create("/api/v1/namespaces", &json!({"metadata": {"name": name, "labels": labels}}));
        wait_until("the default service account", || !namespace.list("serviceaccounts").is_empty());
        namespace
    }

    #[track_caller]
    pub(super) fn create(&self, path: &str, object: &Value) {
        let (status, reply) = self.cluster.api.call("POST", path, Some(object)).unwrap();
        assert_eq!(status, 201, "{reply}");
    }

    /// Lets the API server store a kind, unless another test has.
    pub(super) fn define(&self, kind: &str, group: &str, version: &Value) {
        let plural = format!("{}s", kind.to_lowercase());
        let spec = json!({
            "group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural},
            "versions": [merged(version, json!({"served": true, "storage": true}))],
        });
        // The API server asks for this in groups under k8s.io.
        let annotations = json!({"api-approved.kubernetes.io": "unapproved, for a test"});
        let definition =
            json!({"metadata": {"name": format!("{plural}.{group}"), "annotations": annotations}, "spec": spec});
        let path = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";
        let (status, reply) = self.cluster.api.call("POST", path, Some(&definition)).unwrap();
        assert!(matches!(status, 201 | 409), "{reply}");
        wait_until("the kind to be served", || self.kubectl(&format!("get {plural}")).status.success());
    }

    /// Likewise, with any fields.
    pub(super) fn define_loosely(&self, kind: &str, group: &str, version: &str) {
        let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
        self.define(kind, group, &json!({"name": version, "schema": schema}));
    }

    /// Any object, as `KIND/NAME`.
    pub(super) fn object(&self, reference: &str) -> Value {
        serde_json::from_str(&self.kubectl(&format!("get {reference} --output=json")).success()).unwrap()
    }

    /// Lists `pods`, `deployments` or another core resource, far more cheaply than kubectl does.
    pub(super) fn list(&self, resource: &str) -> Vec<Value> {
        let (status, reply) = self.cluster.api.call("GET", &self.path(resource), None).unwrap();
        assert_eq!(status, 200, "{reply}");
        items(&reply["items"]).cloned().collect()
    }

    #[track_caller]
    pub(super) fn get(&self, resource: &str, name: &str) -> Value {
        self.list(resource).into_iter().find(|object| object["metadata"]["name"] == name).unwrap()
    }

    /// Does nothing to an object that has just gone.
    pub(super) fn patch(&self, object: &str, patch: &Value) {
        let (status, reply) = self.cluster.api.call("PATCH", &self.path(object), Some(patch)).unwrap();
        assert!(matches!(status, 200 | 404), "{reply}");
    }

    fn path(&self, rest: &str) -> String {
        let group = match rest.split('/').next() {
            Some("deployments") => "apis/apps",
            Some("leaderworkersets") => "apis/leaderworkerset.x-k8s.io",
            _ => "api",
        };
        format!("/{group}/v1/namespaces/{}/{rest}", self.name)
    }

    fn command(&self, program: impl AsRef<OsStr>, words: &str) -> Command {
        let mut command = isolated(&self.cluster.home, program);
        command.args(words.split_whitespace()).args(["-n", &self.name]);
        command
    }

    pub(super) fn kubectl(&self, words: &str) -> Ended {
        Process::spawn(&mut self.command("kubectl", words)).wait()
    }

    /// Runs a verb such as `install` on the chart, with these example files and then these values.
    pub(super) fn helm(&self, verb: &str, examples: &[&str], values: &Value) -> Ended {
        let (chart, file) = (repository("deploy/helm/baton"), tempfile::NamedTempFile::new().unwrap());
        fs::write(&file, values.to_string()).unwrap();
        let mut command = self.command("helm", &format!("{verb} {RELEASE}"));
        for example in examples {
            command.arg("--values").arg(chart.join(format!("examples/{example}.yaml")));
        }
        Process::spawn(command.arg("--values").arg(file.path()).arg(chart)).wait()
    }

    /// Runs a verb that takes no chart, such as `uninstall`.
    pub(super) fn helm_release(&self, verb: &str) {
        Process::spawn(&mut self.command("helm", &format!("{verb} {RELEASE}"))).wait().success();
    }

    /// A client command for the release.
    pub(super) fn baton(&self, words: &str) -> Command {
        self.command(binary(), &format!("{words} --release {RELEASE}"))
    }
}
