//! Endpoints, members and waits that the test files share.
#![allow(dead_code, reason = "each test file uses only a part")]

use std::net::SocketAddr;
use std::time::Duration;

use baton_mesh::{Endpoint, EndpointConfig, Members, Secret};
use baton_pages::{CacheDtype, Digest, Fingerprint, ModelId};
use baton_protocol::{Limits, Member, Role};

/// Turns a hang into a failure. No passing test comes near it, however busy the machine.
pub(crate) const PATIENCE: Duration = Duration::from_secs(120);
/// The peer timeout of tests that wait for it.
pub(crate) const SHORT_TIMEOUT: Duration = Duration::from_secs(3);

pub(crate) fn config() -> EndpointConfig {
    let secret = Secret::from_bytes(b"the secret of this mesh").unwrap();
    EndpointConfig { bind: ([127, 0, 0, 1], 0).into(), advertise: None, secret, peer_timeout: Duration::from_secs(30) }
}

pub(crate) fn endpoint() -> Endpoint {
    Endpoint::bind(config()).unwrap()
}

pub(crate) fn impatient_endpoint() -> Endpoint {
    Endpoint::bind(EndpointConfig { peer_timeout: SHORT_TIMEOUT, ..config() }).unwrap()
}

pub(crate) fn stranger() -> Endpoint {
    let secret = Secret::from_bytes(b"the secret of another mesh").unwrap();
    Endpoint::bind(EndpointConfig { secret, ..config() }).unwrap()
}

pub(crate) fn fingerprint() -> Fingerprint {
    let digest = Digest::of(["test"]);
    let model = ModelId { weights: digest, tokenizer: digest, config: digest };
    Fingerprint { model, kv_cache_dtype: CacheDtype::Bf16, layout: digest, draft_layer: false }
}

pub(crate) fn member(id: &str, endpoint: &Endpoint) -> Member {
    let limits = Limits { max_model_len: 4096, max_num_seqs: 8, pages: 64, state_slots: 0 };
    Member {
        id: id.into(),
        followers: Vec::new(),
        role: Role::Decode,
        peer: endpoint.peer(),
        fingerprint: fingerprint(),
        limits,
        provenance: Default::default(),
    }
}

pub(crate) async fn soon<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, future).await.expect("it never happened")
}

pub(crate) fn ids(members: &Members) -> Vec<String> {
    members.borrow().iter().map(|member| member.id.clone()).collect()
}

pub(crate) async fn until_listed(members: &mut Members, expected: &[&str]) {
    let listed = members.wait_for(|members| members.iter().map(|member| &member.id).eq(expected));
    let in_time = tokio::time::timeout(PATIENCE, listed).await.is_ok_and(|listed| listed.is_ok());
    assert!(in_time, "expected {expected:?}, found {:?}", ids(members));
}

/// An endpoint on a runtime of its own, so that it can die as a process does: without a word to its peers.
pub(crate) struct Mortal {
    pub(crate) endpoint: Endpoint,
    runtime: tokio::runtime::Runtime,
}

impl Mortal {
    pub(crate) fn new(config: EndpointConfig) -> Self {
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let _inside = runtime.enter();
        Self { endpoint: Endpoint::bind(config).unwrap(), runtime }
    }

    pub(crate) fn spawn<T: Send + 'static>(
        &self,
        task: impl Future<Output = T> + Send + 'static,
    ) -> tokio::task::JoinHandle<T> {
        self.runtime.spawn(task)
    }

    /// Returns the address, which is free again.
    pub(crate) async fn kill(self) -> SocketAddr {
        let Self { endpoint, runtime } = self;
        tokio::task::spawn_blocking(|| drop(runtime)).await.unwrap();
        endpoint.peer().address
    }
}
