//! A hit from any tier gives the reference result, and whatever goes wrong in a tier is a miss.

mod faults;
mod policies;
#[cfg(feature = "s3-tests")]
mod s3;
mod snapshots;
mod sources;

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::{Case, Client, Mesh, Model, Signal, merged, wait_until};

/// A busy machine must not turn a hit into a timeout.
const PATIENT: &str = "--kv-store-prefetch wait-complete";
/// The pages that a request for the longest case can share, and their tokens.
const PAGES: usize = 9;
const ALL: u64 = 576;

/// A store that outlives the meshes that use it.
struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn flags(&self) -> String {
        format!("--kv-store {} {PATIENT}", self.0.path().display())
    }

    /// One worker, which computes prompts too.
    fn serve(&self, model: &Model, flags: &str) -> Mesh {
        Mesh::up(model, &format!("--prefill 0 {} {flags}", self.flags()))
    }

    /// Stores the longest case under each salt in turn.
    fn fill(&self, model: &Model, salts: &[&str]) {
        let mesh = self.serve(model, "");
        salts.iter().for_each(|salt| drop(warm(&mesh, model.longest_case(), 600, salt)));
        // A page is dated after it appears, and counted after that.
        wait_until("the pages to be stored", || count(&mesh, "storage", "written") == (salts.len() * PAGES) as u64);
    }

    fn own(&self) -> PathBuf {
        inside(self.0.path()).pop().unwrap()
    }

    /// In the order of eviction: the oldest chain first, and each chain from its end.
    fn pages(&self) -> Vec<PathBuf> {
        let mut files: Vec<_> = inside(&self.own()).iter().flat_map(|shard| inside(shard)).collect();
        files.retain(|file| file.extension().is_some_and(|extension| extension == "page"));
        files.sort_by_cached_key(|file| file.metadata().and_then(|file| file.modified()).ok());
        files
    }

    #[track_caller]
    fn wait_for_pages(&self, count: usize) {
        wait_until("the pages to be stored", || self.pages().len() == count);
    }
}

fn inside(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).into_iter().flatten().map(|entry| entry.unwrap().path()).collect()
}

fn cached_tokens(reply: &Value) -> u64 {
    reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap()
}

/// Expects the reference answer, and returns how many tokens came from a cache.
#[track_caller]
fn ask(client: &Client, case: &Case, salt: &str) -> u64 {
    let reply = client.post("/v1/completions", &case.request(salt));
    let cached = cached_tokens(&reply);
    case.assert_answer([reply]);
    cached
}

/// Has the first tokens of a prompt computed.
fn warm(client: &Client, case: &Case, tokens: usize, salt: &str) -> Value {
    let fields = json!({"prompt": case.prompt[..tokens], "max_tokens": 1});
    client.post("/v1/completions", &merged(&case.request(salt), fields))
}

/// One of a tier's counters, over all workers.
fn count(client: &Client, tier: &str, counter: &str) -> u64 {
    let workers = client.workers();
    let tiers = workers.iter().flat_map(|worker| worker.rest["tiers"].as_array().unwrap());
    tiers.filter(|counters| counters["tier"] == tier).map(|counters| counters[counter].as_u64().unwrap()).sum()
}
