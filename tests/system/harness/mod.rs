//! Starts real processes, talks to them as a client would, and ends them.
//!
//! ```text
//! let model = Model::small("deepseek_v3");
//!
//! let mesh = Mesh::up(&model, "--prefill 2");
//! model.compare(&mesh).assert_exact();
//!
//! let mesh = Mesh::router(&model, "");
//! let (prefill, decode) = (mesh.worker("prefill", ""), mesh.worker("decode", "--kv-cache-tokens 1024"));
//! prefill.signal(Signal::KILL);
//! model.longest_case().assert_answered_by(&mesh);
//! ```

mod client;
mod etcd;
mod home;
mod mesh;
mod model;
mod network;
mod process;
mod s3;
mod witness;

use std::thread;
use std::time::{Duration, Instant};

pub(crate) use client::{Client, Events, WorkerStatus, merged};
pub(crate) use etcd::{Etcd, free_address};
pub(crate) use home::{Home, binary, repository};
pub(crate) use mesh::{Mesh, Worker};
pub(crate) use model::{Case, Errors, Model};
pub(crate) use network::Network;
pub(crate) use process::{Ended, Process, is_alive, signal};
pub(crate) use rustix::process::Signal;
pub(crate) use s3::S3;
pub(crate) use witness::Witness;

/// The limit on every wait. It only turns a hang into a failure, so it is far more than a busy machine needs.
pub(crate) const PATIENCE: Duration = Duration::from_secs(240);
/// Polls start fast and slow down to this, to leave the cores to the processes under test.
const POLL_MAX: Duration = Duration::from_millis(200);

/// Polls until there is a value.
#[track_caller]
pub(crate) fn wait_for<T>(what: &str, mut poll: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(value) = poll() {
            return value;
        }
        assert!(started.elapsed() < PATIENCE, "waited in vain for {what}");
        thread::sleep((started.elapsed() / 8).clamp(Duration::from_millis(5), POLL_MAX));
    }
}

#[track_caller]
pub(crate) fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()));
}

/// Maps the items all at once, each on a thread of its own.
pub(crate) fn together<T: Send, U: Send>(items: impl IntoIterator<Item = T>, work: impl Fn(T) -> U + Sync) -> Vec<U> {
    thread::scope(|scope| {
        let threads: Vec<_> = items.into_iter().map(|item| scope.spawn(|| work(item))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}
