//! The directory against a real etcd, which each test starts for itself.

mod access;
#[path = "../common/mod.rs"]
mod common;

use std::net::{Ipv4Addr, SocketAddr};
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use baton_mesh::Members;
use baton_mesh::directory::{self, Location, Registration};
use baton_protocol::random_u64;
use etcd_client::{Client, DeleteOptions, GetOptions, KeyValue};
use tempfile::{NamedTempFile, TempDir};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::process::{Child, Command};
use tokio::sync::watch;
use tokio::time::sleep;

use common::{endpoint, ids, member, soon, until_listed};

const PREFIX: &str = "/baton";

struct Etcd {
    address: SocketAddr,
    process: Child,
    data: TempDir,
}

impl Etcd {
    async fn start() -> Self {
        Self::start_at(free_address()).await
    }

    async fn start_at(address: SocketAddr) -> Self {
        let etcd = Self::spawn(address, "http", &[]);
        until_serving(async || etcd.client().await).await;
        etcd
    }

    fn spawn(address: SocketAddr, scheme: &str, flags: &[String]) -> Self {
        let data = tempfile::tempdir().unwrap();
        let (url, peer_url) = (format!("{scheme}://{address}"), format!("http://{}", free_address()));
        let process = Command::new("etcd")
            .args(["--listen-client-urls", &url, "--advertise-client-urls", &url])
            .args(["--listen-peer-urls", &peer_url, "--initial-advertise-peer-urls", &peer_url])
            .args(["--initial-cluster", &format!("default={peer_url}"), "--data-dir"])
            .arg(data.path())
            .args(flags)
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .kill_on_drop(true)
            .spawn()
            .expect("these tests need `etcd` on the PATH");
        Self { address, process, data }
    }

    async fn wipe(mut self) -> Self {
        self.process.kill().await.unwrap();
        self.data.close().unwrap();
        Self::start_at(self.address).await
    }

    async fn client(&self) -> Client {
        Client::connect([self.address.to_string()], None).await.unwrap()
    }

    async fn records(&self) -> Vec<KeyValue> {
        self.client().await.get(PREFIX, Some(GetOptions::new().with_prefix())).await.unwrap().take_kvs()
    }
}

async fn until_serving(client: impl AsyncFn() -> Client) {
    soon(async {
        while client().await.get("ready", None).await.is_err() {
            sleep(Duration::from_millis(50)).await;
        }
    })
    .await;
}

/// On a loopback address of its own, where nothing else takes the port before etcd does.
fn free_address() -> SocketAddr {
    let [a, b, c, ..] = random_u64().to_le_bytes();
    std::net::TcpListener::bind((Ipv4Addr::new(127, a | 1, b, c % 254 + 1), 0)).unwrap().local_addr().unwrap()
}

/// Refuses connections for as long as the socket lives.
fn closed_port() -> (TcpSocket, SocketAddr) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let address = socket.local_addr().unwrap();
    (socket, address)
}

/// A path to etcd that can go dark. Connections that it had by then stay open and never speak again.
struct Relay {
    address: SocketAddr,
    dark: watch::Sender<bool>,
    dialled: watch::Receiver<()>,
}

impl Relay {
    async fn to(etcd: &Etcd) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, target) = (listener.local_addr().unwrap(), etcd.address);
        let ((dark, is_dark), (dial, dialled)) = (watch::channel(false), watch::channel(()));
        tokio::spawn(async move {
            while let Ok((mut near, _)) = listener.accept().await {
                dial.send_replace(());
                let mut is_dark = is_dark.clone();
                tokio::spawn(async move {
                    let mut far = TcpStream::connect(target).await.unwrap();
                    tokio::select! {
                        biased;
                        _ = is_dark.wait_for(|&dark| dark) => {}
                        _ = tokio::io::copy_bidirectional(&mut near, &mut far) => return,
                    }
                    std::future::pending().await
                });
            }
        });
        Self { address, dark, dialled }
    }

    /// Returns once the client has noticed and dialled again.
    async fn go_dark(&mut self) {
        self.dialled.mark_unchanged();
        self.dark.send_replace(true);
        soon(self.dialled.changed()).await.unwrap();
    }

    fn recover(&self) {
        self.dark.send_replace(false);
    }
}

fn cluster(servers: &[SocketAddr]) -> directory::Etcd {
    let urls = servers.iter().map(ToString::to_string).collect();
    directory::Etcd { urls, prefix: PREFIX.into(), ..Default::default() }
}

async fn join(id: &str, etcd: SocketAddr) -> Registration {
    join_at(id, cluster(&[etcd])).await
}

async fn join_at(id: &str, cluster: directory::Etcd) -> Registration {
    let worker = endpoint();
    directory::register(&Location::Etcd(cluster), &worker, member(id, &worker)).await.unwrap()
}

async fn follow(etcd: SocketAddr) -> Members {
    cluster(&[etcd]).watch().await.unwrap()
}

#[tokio::test]
async fn a_router_sees_workers_join_and_leave_under_its_own_prefix_only() {
    let etcd = Etcd::start().await;
    let elsewhere = directory::Etcd { prefix: format!("{PREFIX}2"), ..cluster(&[etcd.address]) };
    let _x = join_at("x", elsewhere.clone()).await;
    let b = join("b", etcd.address).await;
    let mut members = follow(etcd.address).await;
    assert_eq!(ids(&members), ["b"]);

    let _y = join_at("y", elsewhere).await;
    let _a = join("a", etcd.address).await;
    until_listed(&mut members, &["a", "b"]).await;
    b.leave().await;
    assert_eq!(ids(&follow(etcd.address).await), ["a"]);
    until_listed(&mut members, &["a"]).await;
}

#[tokio::test]
async fn a_record_expires_unless_it_is_renewed() {
    let etcd = Etcd::start().await;
    let _alive = join("alive", etcd.address).await;
    let dead = join("dead", etcd.address).await;
    let mut members = follow(etcd.address).await;
    let created = etcd.records().await[0].create_revision();

    drop(dead);
    until_listed(&mut members, &["alive"]).await;
    assert_eq!(etcd.records().await[0].create_revision(), created, "the older record lapsed too");
}

#[tokio::test]
async fn a_worker_mends_a_revoked_lease_and_a_deleted_record() {
    let etcd = Etcd::start().await;
    let _a = join("a", etcd.address).await;

    etcd.client().await.lease_revoke(etcd.records().await[0].lease()).await.unwrap();
    until_listed(&mut follow(etcd.address).await, &["a"]).await;
    let deletion = etcd.client().await.delete(PREFIX, Some(DeleteOptions::new().with_prefix())).await.unwrap();
    assert_eq!(deletion.deleted(), 1);
    until_listed(&mut follow(etcd.address).await, &["a"]).await;
}

#[tokio::test]
async fn a_worker_cut_off_until_its_lease_expires_comes_back() {
    let etcd = Etcd::start().await;
    let mut relay = Relay::to(&etcd).await;
    let _a = join("a", relay.address).await;
    let mut members = follow(etcd.address).await;

    relay.go_dark().await;
    until_listed(&mut members, &[]).await;
    relay.recover();
    until_listed(&mut members, &["a"]).await;
}

#[tokio::test]
async fn a_router_keeps_its_view_through_an_outage_and_catches_up_after_compaction() {
    let etcd = Etcd::start().await;
    let mut relay = Relay::to(&etcd).await;
    let a = join("a", etcd.address).await;
    let mut members = follow(relay.address).await;

    relay.go_dark().await;
    a.leave().await;
    let _b = join("b", etcd.address).await;
    let latest = etcd.records().await.pop().unwrap().mod_revision();
    etcd.client().await.compact(latest, None).await.unwrap();
    assert_eq!(ids(&members), ["a"]);

    relay.recover();
    until_listed(&mut members, &["b"]).await;
    let _c = join("c", etcd.address).await;
    until_listed(&mut members, &["b", "c"]).await;
}

#[tokio::test]
async fn the_mesh_forms_again_in_a_wiped_store() {
    let etcd = Etcd::start().await;
    // The new store's revisions must stay below the old one's, where a resumed watch would wait for ever.
    let mut client = etcd.client().await;
    for _ in 0..20 {
        client.put("unrelated", "", None).await.unwrap();
    }
    let (_a, gone) = (join("a", etcd.address).await, join("gone", etcd.address).await);
    let mut members = follow(etcd.address).await;

    drop(gone);
    let etcd = etcd.wipe().await;
    let _b = join("b", etcd.address).await;
    until_listed(&mut members, &["a", "b"]).await;
}

#[tokio::test]
async fn servers_that_are_down_or_frozen_do_not_matter_while_one_answers() {
    let etcd = Etcd::start().await;
    let (_closed, down) = closed_port();
    let frozen = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let servers = cluster(&[down, frozen.local_addr().unwrap(), etcd.address]);

    let mut members = servers.watch().await.unwrap();
    let a = join_at("a", servers).await;
    until_listed(&mut members, &["a"]).await;
    a.leave().await;
    until_listed(&mut members, &[]).await;
}

#[tokio::test]
async fn unreadable_records_are_skipped_with_one_warning_each() {
    let log = NamedTempFile::new().unwrap();
    let subscriber = tracing_subscriber::fmt().with_writer(Arc::new(log.reopen().unwrap())).finish();
    tracing::subscriber::set_global_default(subscriber).unwrap();

    let etcd = Etcd::start().await;
    let mut client = etcd.client().await;
    client.put("/baton/workers/junk", [0xff, 0xfe], None).await.unwrap();
    let mut members = follow(etcd.address).await;
    client.put("/baton/workers/junk", [0xff, 0xfe], None).await.unwrap();
    client.put("/baton/workers/newer", r#"{"format": 2}"#, None).await.unwrap();
    let _a = join("a", etcd.address).await;
    until_listed(&mut members, &["a"]).await;

    let log = std::fs::read_to_string(log).unwrap();
    assert_eq!((log.matches("workers/junk").count(), log.matches("format 2").count()), (1, 1), "{log}");
}

#[tokio::test]
async fn an_absent_etcd_is_reported_with_the_cause() {
    let (_closed, address) = closed_port();
    let absent = cluster(&[address]);
    let (location, worker) = (Location::Etcd(absent.clone()), endpoint());
    let (reached, watched) = tokio::join!(directory::reach(&location, &worker), absent.watch());
    for message in [reached.unwrap_err().to_string(), watched.unwrap_err().to_string()] {
        assert!(message.contains(&format!("etcd at {address} is still unreachable")), "{message}");
        assert!(message.contains("refused") && message.contains("--etcd"), "{message}");
    }
}
