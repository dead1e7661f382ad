//! The commands that talk to a running router.

mod cache;
mod chat;
mod drain;
mod release;
mod scale;
mod status;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use baton_mesh::{Endpoint, EndpointConfig, Secret};
use baton_protocol::{Peer, Request};
use baton_router::{MeshStatus, WorkerStatus, parse_key_file};
use clap::Args;
use serde::de::DeserializeOwned;
use serde_json::Value;
use ureq::http::Response;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, RequestBuilder};

pub(crate) use cache::{CacheCommand, cache};
pub(crate) use chat::{ChatFlags, chat};
pub(crate) use drain::{DrainFlags, RoleFlags, drain, role};
use release::{ReleaseFlags, Running};
pub(crate) use scale::{ScaleFlags, scale};
pub(crate) use status::{StatusFlags, status};

/// For connecting, and for the whole of any request but a generation.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// A generation may wait this long for its next token, its time in the queue included.
const TOKEN_TIMEOUT: Duration = Duration::from_secs(600);

#[derive(Args)]
pub(crate) struct ClientFlags {
    /// The router
    #[arg(long, default_value = "http://127.0.0.1:8000")]
    url: String,
    /// The router's API key, if it has one
    #[arg(long, value_name = "KEY")]
    api_key: Option<String>,
    /// A file with that key. Of a router's own key file, the first key is used
    #[arg(long, value_name = "PATH")]
    api_key_file: Option<PathBuf>,
    /// Take any certificate from an https:// router. To trust a private authority instead, set SSL_CERT_FILE
    #[arg(long)]
    insecure: bool,
    #[command(flatten)]
    release: ReleaseFlags,
}

/// For the commands that talk to a worker itself.
#[derive(Args)]
pub(crate) struct SecretFlags {
    /// The mesh secret [default: the one in the user's config folder]
    #[arg(long, value_name = "PATH")]
    pub secret_file: Option<PathBuf>,
}

impl SecretFlags {
    /// Sends an order over a link that proves the secret, and waits for its one answer.
    async fn ask<T: DeserializeOwned>(&self, peer: Peer, request: &Request) -> Result<T> {
        let endpoint = self.dial(peer)?;
        let answer = async { endpoint.open(peer, request).await?.receiver.recv().await }.await;
        endpoint.close().await;
        Ok(answer?)
    }

    /// An endpoint from which `peer` can be reached.
    pub(crate) fn dial(&self, peer: Peer) -> Result<Endpoint> {
        let secret = self.secret_file.as_deref().map_or_else(Secret::of_user, Secret::read)?;
        // Connecting a UDP socket sends nothing, but has the system choose the address that routes to the peer.
        let any: IpAddr =
            if peer.address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        let route = UdpSocket::bind((any, 0)).and_then(|socket| socket.connect(peer.address).and(socket.local_addr()));
        let bind = (route.with_context(|| format!("there is no route to {}", peer.address))?.ip(), 0).into();
        Ok(Endpoint::bind(EndpointConfig { bind, advertise: None, secret, peer_timeout: REQUEST_TIMEOUT })?)
    }
}

#[derive(Clone)]
pub(crate) struct Client {
    agent: Agent,
    url: String,
    api_key: ApiKey,
    /// The `kubectl port-forward` behind `url`, for a release.
    forward: Option<Arc<Running>>,
}

#[derive(Clone)]
pub(crate) struct ApiKey {
    pub key: Option<String>,
    /// Read for each request, since its keys may change.
    pub file: Option<PathBuf>,
}

/// What a router's certificate must prove.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Verify {
    Name,
    Nothing,
}

impl ApiKey {
    pub(crate) fn is_set(&self) -> bool {
        self.key.is_some() || self.file.is_some()
    }

    fn read(&self) -> Result<Option<String>> {
        match (&self.key, &self.file) {
            (Some(keys), _) => Ok(keys.trim().lines().next().map(String::from)),
            (None, Some(path)) => {
                let unusable = || format!("cannot use --api-key-file {}", path.display());
                let text = std::fs::read_to_string(path).with_context(unusable)?;
                let keys = parse_key_file(&text).map_err(|cause| anyhow!(cause)).with_context(unusable)?;
                Ok(keys.first().map(|(_, key)| key.to_string()))
            }
            (None, None) => Ok(None),
        }
    }
}

impl ClientFlags {
    pub(crate) fn names_release(&self) -> bool {
        self.release.release().is_some()
    }

    pub(crate) fn client(self) -> Result<Client> {
        let key = ApiKey { key: self.api_key, file: self.api_key_file };
        let Some(release) = self.release.release() else {
            return Ok(Client::with(&self.url, key, if self.insecure { Verify::Nothing } else { Verify::Name }));
        };
        // The cluster has proved itself to kubectl, and no certificate names this end of the tunnel.
        let (url, forward) = release.forward()?;
        Ok(Client { forward: Some(Arc::new(forward)), ..Client::with(&url, key, Verify::Nothing) })
    }
}

impl Client {
    /// For a port that needs no key.
    pub(crate) fn new(url: &str) -> Self {
        Self::with(url, ApiKey { key: None, file: None }, Verify::Name)
    }

    /// Takes the URL as OpenAI's clients do too, with `/v1`, and without a scheme.
    pub(crate) fn with(url: &str, api_key: ApiKey, verify: Verify) -> Self {
        let url = url.trim_end_matches('/').trim_end_matches("/v1");
        let url = if url.contains("://") { url.into() } else { format!("http://{url}") };
        #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds with only a C compiler")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls =
            TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).unversioned_rustls_crypto_provider(provider);
        let mut config = Agent::config_builder()
            .tls_config(tls.disable_verification(verify == Verify::Nothing).build())
            .http_status_as_error(false)
            .timeout_connect(Some(REQUEST_TIMEOUT))
            .timeout_per_read(Some(TOKEN_TIMEOUT));
        if ["://127.", "://localhost", "://[::1]"].iter().any(|loopback| url.contains(loopback)) {
            // A proxy from the environment cannot reach this host's loopback.
            config = config.proxy(None);
        }
        Self { agent: config.build().into(), url, api_key, forward: None }
    }

    pub(crate) fn get(&self, path: &str) -> Result<Body> {
        let request = self.authorised(self.agent.get(format!("{}{path}", self.url)))?;
        self.body(request.config().timeout_global(Some(REQUEST_TIMEOUT)).build().call())
    }

    pub(crate) fn status<T: DeserializeOwned>(&self) -> Result<T> {
        let reply = self.get("/status")?.read_to_vec()?;
        serde_json::from_slice(&reply).with_context(|| format!("what answers at {} is not a Baton router", self.url))
    }

    /// Waits for the router to see a change that has been made.
    fn until(&self, seen: impl Fn(&[WorkerStatus]) -> bool) -> Result<()> {
        let deadline = Instant::now() + REQUEST_TIMEOUT;
        while !seen(&self.status::<MeshStatus>()?.workers) {
            ensure!(Instant::now() < deadline, "the change was made, but `baton status` does not show it");
            std::thread::sleep(REQUEST_TIMEOUT / 200);
        }
        Ok(())
    }

    /// Looks a worker up by its id.
    pub(crate) fn find(&self, id: &str) -> Result<Peer> {
        let MeshStatus { workers, .. } = self.status()?;
        let ids: Vec<&str> = workers.iter().map(|worker| worker.id.as_str()).collect();
        match workers.iter().find(|worker| worker.id == id) {
            Some(worker) => Ok(Peer { boot: worker.boot, address: worker.address }),
            None => bail!("there is no worker {id:?}; the router has [{}]", printable(&ids.join(", "))),
        }
    }

    fn post(&self, path: &str, body: &Value) -> Result<Body> {
        let request = self.authorised(self.agent.post(format!("{}{path}", self.url)))?;
        self.body(request.content_type("application/json").send(body.to_string()))
    }

    fn authorised<B>(&self, request: RequestBuilder<B>) -> Result<RequestBuilder<B>> {
        Ok(match self.api_key.read()? {
            Some(key) => request.header("Authorization", format!("Bearer {key}")),
            None => request,
        })
    }

    fn body(&self, response: Result<Response<Body>, ureq::Error>) -> Result<Body> {
        let unreachable = |error: ureq::Error| match self.forward {
            None if error.to_string().contains("certificate") => {
                anyhow!("cannot trust {} ({error}): name its authority in SSL_CERT_FILE, or use --insecure", self.url)
            }
            None => anyhow!(
                "no router answers at {} ({error}): start `baton up`, or set --url, with https:// if it has TLS",
                self.url
            ),
            Some(_) => anyhow!("the release's router does not answer ({error}): `kubectl get pods` shows its state"),
        };
        let (head, mut body) = response.map_err(unreachable)?.into_parts();
        if head.status.is_success() {
            return Ok(body);
        }
        let reply: Value = serde_json::from_slice(&body.read_to_vec().unwrap_or_default()).unwrap_or_default();
        match reply["error"]["message"].as_str() {
            Some(message) => bail!("{} ({})", printable(message), head.status),
            None => bail!("{} answered {}", self.url, head.status),
        }
    }
}

/// Drops the characters that would command a terminal rather than show on it.
pub(crate) fn printable(text: &str) -> String {
    text.chars().filter(|&c| !c.is_control() || c == '\n' || c == '\t').collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_model_cannot_command_the_terminal() {
        assert_eq!(printable("a\x1b[2J\r\u{9b}é\n\t"), "a[2Jé\n\t");
    }

    #[test]
    fn a_url_may_be_written_as_other_clients_take_it() {
        for url in ["http://127.0.0.1:9", "http://127.0.0.1:9/", "http://127.0.0.1:9/v1/", "127.0.0.1:9"] {
            assert_eq!(Client::new(url).url, "http://127.0.0.1:9");
        }
    }
}
