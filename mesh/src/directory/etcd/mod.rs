//! The directory in etcd: one record a worker, under a lease.

mod lease;
mod record;
mod view;

use std::error::Error;
use std::time::Duration;

use axum::http::uri::Authority;
use etcd_client::{Client, ConnectOptions, GetOptions};
use tokio::task::JoinSet;
use tokio::time::timeout;

pub(super) use self::lease::Leased;
pub(super) use self::view::watch;
use super::DirectoryError;
use super::retry::Failure;

/// Covers a leader election. A server that takes longer is given up for another.
const CALL_WAIT: Duration = Duration::from_secs(3);
const CLIENT_PORT: u16 = 2379;

/// A client of whichever server first answers a read, which only one that is in touch with a quorum can do.
///
/// A client of all the servers would go on sending a share of its calls to a dead one.
pub(super) async fn connect(urls: &[String], prefix: &str) -> Result<Client, Failure> {
    let mut attempts = JoinSet::new();
    for url in server_urls(urls)? {
        let folder = record::folder(prefix);
        attempts.spawn(async move {
            let options = ConnectOptions::new().with_require_leader(true);
            let mut client = call(Client::connect([url], Some(options))).await?;
            probe(&mut client, &folder).await?;
            Ok(client)
        });
    }
    let mut failure = no_answer();
    while let Some(Ok(attempt)) = attempts.join_next().await {
        match attempt {
            Ok(client) => return Ok(client),
            Err(latest) => failure = latest,
        }
    }
    Err(failure)
}

/// What the cheapest read of one key shows.
struct Probe {
    exists: bool,
    revision: i64,
}

async fn probe(client: &mut Client, key: &str) -> Result<Probe, Failure> {
    let reply = call(client.get(key, Some(GetOptions::new().with_count_only()))).await?;
    Ok(Probe { exists: reply.count() > 0, revision: reply.header().map_or(0, |header| header.revision()) })
}

async fn call<T>(call: impl Future<Output = Result<T, etcd_client::Error>>) -> Result<T, Failure> {
    Ok(timeout(CALL_WAIT, call).await.map_err(|_| no_answer())??)
}

fn no_answer() -> Failure {
    Failure::Passing(format!("no answer within {CALL_WAIT:?}"))
}

impl From<etcd_client::Error> for Failure {
    /// Keeps the innermost cause, such as "Connection refused", and leaves out gRPC's layers around it.
    fn from(error: etcd_client::Error) -> Self {
        Self::Passing(match &error {
            etcd_client::Error::GRpcStatus(status) => std::iter::successors(status.source(), |&cause| cause.source())
                .last()
                .map_or_else(|| status.message().into(), ToString::to_string),
            other => other.to_string(),
        })
    }
}

fn server_urls(urls: &[String]) -> Result<Vec<String>, DirectoryError> {
    let named: Vec<_> = urls.iter().map(|url| url.trim()).filter(|url| !url.is_empty()).collect();
    if named.is_empty() {
        return Err(DirectoryError::Url { url: urls.join(","), problem: "names no server" });
    }
    named.into_iter().map(server_url).collect()
}

fn server_url(url: &str) -> Result<String, DirectoryError> {
    const MALFORMED: &str = "is not of the form HOST:PORT or http://HOST:PORT";
    let refuse = |url: &str, problem| DirectoryError::Url { url: url.into(), problem };

    if let Some((_, host)) = url.rsplit_once('@') {
        return Err(refuse(host, "comes with a user name or password, which is not supported"));
    }
    let (scheme, rest) = url.split_once("://").unwrap_or(("http", url));
    if scheme.eq_ignore_ascii_case("https") {
        return Err(refuse(url, "needs TLS, which is not supported; use an http:// address, or `etcd grpc-proxy`"));
    }
    let rest = rest.trim_end_matches('/');
    let parsed = rest.parse::<Authority>().ok().filter(|_| scheme.eq_ignore_ascii_case("http"));
    match parsed.filter(|server| !server.host().is_empty()) {
        Some(server) if server.port().is_some() => Ok(format!("http://{server}")),
        Some(server) if server.host() == rest => Ok(format!("http://{server}:{CLIENT_PORT}")),
        _ => Err(refuse(url, MALFORMED)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ordinary_spellings_of_a_server_are_accepted() {
        for url in ["etcd:2379", "http://etcd:2379", "HTTP://etcd:2379/", " etcd "] {
            assert_eq!(server_urls(&[url.into(), String::new()]).unwrap(), ["http://etcd:2379"]);
        }
        assert_eq!(server_url("[::1]:4001").unwrap(), "http://[::1]:4001");
    }

    #[test]
    fn a_url_that_cannot_work_is_refused_with_the_reason() {
        let refusal = |url: &str| server_urls(&[url.into()]).unwrap_err().to_string();
        assert!(refusal("https://etcd:2379").contains("TLS"));
        assert!(refusal("").contains("no server"));
        assert!(!refusal("http://root:hunter2@etcd:2379").contains("hunter2"));
        for url in ["unix://etcd", "etcd:port", "etcd:99999", "http://", ":2379", "et cd:1", "etcd:2379/v3"] {
            assert!(refusal(url).contains("HOST:PORT"), "{url}");
        }
    }
}
