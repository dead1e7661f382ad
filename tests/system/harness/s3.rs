//! A real S3 server that checks signatures: SeaweedFS, from the `PATH`.
//!
//! The store's own tests include this file too, so it uses nothing else of the harness.

use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::net::{Ipv4Addr, TcpListener};
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use tempfile::TempDir;
use ureq::Agent;

const PATIENCE: Duration = Duration::from_secs(240);
/// Each takes two ports: one for HTTP and the next for gRPC.
const PARTS: [&str; 4] = ["s3", "filer", "master", "volume"];

/// Has one empty bucket, [`S3::BUCKET`]. When dropped, it is killed.
pub(crate) struct S3 {
    server: Child,
    port: u16,
    home: TempDir,
}

impl S3 {
    pub(crate) const BUCKET: &str = "pages";
    pub(crate) const SECRET: &str = "made/up+secret";

    pub(crate) fn start() -> Self {
        let (home, port) = (TempDir::new().unwrap(), free_ports());
        let log = File::create(home.path().join("log")).unwrap();
        let mut command = Command::new("weed");
        command.current_dir(&home).env_clear().env("HOME", home.path()).envs(variables(port));
        command.env("PATH", std::env::var_os("PATH").unwrap()).stdout(log.try_clone().unwrap()).stderr(log);
        command.args(["server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]);
        command.args(["-master.peers=none", "-master.volumeSizeLimitMB=1000", "-volume.minFreeSpace=1MiB"]);
        command.args(["-volume.max=64", "-s3", "-s3.iam=false", "-s3.port.iceberg=0"]);
        command.args(["-s3.localSocket=s3.sock", "-filer.localSocket=filer.sock"]);
        for (part, port) in PARTS.iter().zip((port..).step_by(2)) {
            command.args([format!("-{part}.port={port}"), format!("-{part}.port.grpc={}", port + 1)]);
        }
        let mut s3 = Self { server: command.spawn().expect("cannot start weed"), port, home };

        // Once it has a volume, a new master refuses writes until it is 15 s old. So a write has to succeed after that.
        let grow = format!("http://127.0.0.1:{}/vol/grow?collection={}&count=1", port + 4, Self::BUCKET);
        s3.wait_until(|_| agent().get(&grow).call().is_ok());
        // A bucket is a folder to the filer, which asks for no signature.
        let file = format!("http://127.0.0.1:{}/buckets/{}/ready", port + 2, Self::BUCKET);
        s3.wait_until(|s3| agent().put(&file).send("ready").is_ok() && s3.unsigned_get("ready") == Some(403));
        s3
    }

    fn wait_until(&mut self, holds: impl Fn(&Self) -> bool) {
        let started = Instant::now();
        while !holds(self) {
            let alive = self.server.try_wait().unwrap().is_none() && started.elapsed() < PATIENCE;
            assert!(alive, "weed did not start: {}", fs::read_to_string(self.home.path().join("log")).unwrap());
            std::thread::sleep(Duration::from_millis(100));
        }
    }

    pub(crate) fn pid(&self) -> u32 {
        self.server.id()
    }

    /// The environment of a client.
    pub(crate) fn variables(&self) -> [(&'static str, String); 3] {
        variables(self.port)
    }

    /// Writes an object through the filer.
    pub(crate) fn put(&self, key: &str, bytes: &[u8]) {
        agent().put(format!("http://127.0.0.1:{}/buckets/{}/{key}", self.port + 2, Self::BUCKET)).send(bytes).unwrap();
    }

    /// The status that a stranger gets for an object.
    pub(crate) fn unsigned_get(&self, key: &str) -> Option<u16> {
        match agent().get(format!("http://127.0.0.1:{}/{}/{key}", self.port, Self::BUCKET)).call() {
            Err(ureq::Error::StatusCode(status)) => Some(status),
            outcome => outcome.ok().map(|response| response.status().as_u16()),
        }
    }
}

impl Drop for S3 {
    fn drop(&mut self) {
        _ = self.server.kill().and_then(|()| self.server.wait());
        // No flag moves these.
        for (part, port) in PARTS.iter().zip((self.port + 1..).step_by(2)) {
            _ = fs::remove_file(format!("/tmp/seaweedfs-{part}-grpc-{port}.sock"));
        }
    }
}

fn variables(port: u16) -> [(&'static str, String); 3] {
    [
        ("AWS_ENDPOINT_URL_S3", format!("http://127.0.0.1:{port}")),
        ("AWS_ACCESS_KEY_ID", "baton".into()),
        ("AWS_SECRET_ACCESS_KEY", S3::SECRET.into()),
    ]
}

fn agent() -> Agent {
    Agent::config_builder().proxy(None).timeout_global(Some(PATIENCE)).build().into()
}

/// The first of a run. It is below the ports that the system hands out, so nothing takes one before the server does.
fn free_ports() -> u16 {
    let is_free = |port| TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok();
    let mut firsts = std::iter::repeat_with(|| 12_000 + (RandomState::new().hash_one(()) % 18_000) as u16);
    firsts.find(|&first| (first..).take(2 * PARTS.len()).all(is_free)).unwrap()
}
