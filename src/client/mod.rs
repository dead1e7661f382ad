//! The commands that talk to a running router.

mod cache;
mod chat;
mod drain;
mod release;
mod scale;
mod status;
mod weights;

use std::io::Read;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use baton_mesh::{Endpoint, EndpointConfig, Secret};
use baton_protocol::{Peer, Request};
use baton_router::{MeshStatus, WorkerStatus, parse_key_file};
use clap::Args;
use reqwest::blocking::{ClientBuilder, RequestBuilder, Response};
use reqwest::header::CONTENT_TYPE;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::task::block_in_place;

pub(crate) use cache::{CacheCommand, cache};
pub(crate) use chat::{ChatFlags, chat};
pub(crate) use drain::{DrainFlags, RoleFlags, drain, role};
use release::{ReleaseFlags, Running};
pub(crate) use scale::{ScaleFlags, scale};
pub(crate) use status::{StatusFlags, status};
pub(crate) use weights::{OrderFlags, UpdateFlags, sleep, update, wake};

/// For connecting, and for the whole of any request but a generation.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// A generation may wait this long for its next token, its time in the queue included.
const TOKEN_TIMEOUT: Duration = Duration::from_secs(600);
/// Of any reply but a generation. The status of a thousand workers is well under it.
const REPLY_BYTES_MAX: u64 = 64 << 20;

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

/// Its calls block. reqwest allows that on a runtime's thread only inside `block_in_place`.
#[derive(Clone)]
pub(crate) struct Client {
    http: reqwest::blocking::Client,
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
            return Client::with(&self.url, key, if self.insecure { Verify::Nothing } else { Verify::Name });
        };
        // The cluster has proved itself to kubectl, and no certificate names this end of the tunnel.
        let (url, forward) = release.forward()?;
        Ok(Client { forward: Some(Arc::new(forward)), ..Client::with(&url, key, Verify::Nothing)? })
    }
}

impl Client {
    /// For a port that needs no key.
    pub(crate) fn new(url: &str) -> Result<Self> {
        Self::with(url, ApiKey { key: None, file: None }, Verify::Name)
    }

    /// Takes the URL as OpenAI's clients do too, with `/v1`, and without a scheme.
    pub(crate) fn with(url: &str, api_key: ApiKey, verify: Verify) -> Result<Self> {
        let url = url.trim_end_matches('/').trim_end_matches("/v1");
        let url = if url.contains("://") { url.into() } else { format!("http://{url}") };
        let mut builder = ClientBuilder::from(baton_http::builder(&url))
            .tls_danger_accept_invalid_certs(verify == Verify::Nothing)
            .connect_timeout(REQUEST_TIMEOUT)
            .timeout(TOKEN_TIMEOUT);
        if ["://127.", "://localhost", "://[::1]"].iter().any(|loopback| url.contains(loopback)) {
            // A proxy from the environment cannot reach this host's loopback.
            builder = builder.no_proxy();
        }
        let http = block_in_place(|| builder.build()).with_context(|| format!("cannot make a client for {url}"))?;
        Ok(Self { http, url, api_key, forward: None })
    }

    pub(crate) fn get(&self, path: &str) -> Result<String> {
        let request = self.http.get(format!("{}{path}", self.url)).timeout(REQUEST_TIMEOUT);
        block_in_place(|| read(self.send(request)?))
    }

    pub(crate) fn status<T: DeserializeOwned>(&self) -> Result<T> {
        let reply = self.get("/status")?;
        serde_json::from_str(&reply).with_context(|| format!("what answers at {} is not a Baton router", self.url))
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

    /// Looks a worker up by its id, or by the name of its host or pod.
    pub(crate) fn find(&self, name: &str) -> Result<Peer> {
        let MeshStatus { workers, .. } = self.status()?;
        let is_named = |worker: &&WorkerStatus| worker.id == name || worker.status.host.as_deref() == Some(name);
        let named: Vec<&WorkerStatus> = workers.iter().filter(is_named).collect();
        let Some(first) = named.first() else {
            bail!("there is no worker {name:?}; the router has [{}]", ids(&workers));
        };
        // Any rank speaks for its group.
        if !named.iter().all(|worker| worker.is_with(first)) {
            bail!("{name:?} runs several workers; name one of [{}]", ids(named));
        }
        Ok(Peer { boot: first.boot, address: first.address })
    }

    fn post(&self, path: &str, body: &Value) -> Result<Response> {
        let request = self.http.post(format!("{}{path}", self.url));
        block_in_place(|| self.send(request.header(CONTENT_TYPE, "application/json").body(body.to_string())))
    }

    fn send(&self, mut request: RequestBuilder) -> Result<Response> {
        if let Some(key) = self.api_key.read()? {
            request = request.bearer_auth(key);
        }
        let response = request.send().map_err(|error| self.unreachable(&anyhow!(error).root_cause().to_string()))?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let reply: Value = serde_json::from_str(&read(response).unwrap_or_default()).unwrap_or_default();
        match reply["error"]["message"].as_str() {
            Some(message) => bail!("{} ({status})", printable(message)),
            None => bail!("{} answered {status}", self.url),
        }
    }

    fn unreachable(&self, cause: &str) -> anyhow::Error {
        let url = &self.url;
        if self.forward.is_some() {
            anyhow!("the release's router does not answer ({cause}): `kubectl get pods` shows its state")
        } else if cause.contains("certificate") {
            anyhow!("cannot trust {url} ({cause}): name its authority in SSL_CERT_FILE, or use --insecure")
        } else {
            anyhow!("no router answers at {url} ({cause}): start `baton up`, or set --url, with https:// if it has TLS")
        }
    }
}

fn read(response: Response) -> Result<String> {
    let mut bytes = Vec::new();
    response.take(REPLY_BYTES_MAX).read_to_end(&mut bytes).context("the reply was cut off")?;
    Ok(String::from_utf8_lossy(&bytes).into())
}

fn ids<'a>(workers: impl IntoIterator<Item = &'a WorkerStatus>) -> String {
    let ids: Vec<&str> = workers.into_iter().map(|worker| worker.id.as_str()).collect();
    printable(&ids.join(", "))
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
            assert_eq!(Client::new(url).unwrap().url, "http://127.0.0.1:9");
        }
    }
}
