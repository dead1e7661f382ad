mod eviction;
mod faults;
mod folder;
#[cfg(feature = "s3-tests")]
mod s3;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Instant;

use baton_pages::{CacheDtype, Digest, ModelId, PAGE_TOKENS, Token};
use tempfile::TempDir;

use super::*;

const PAGE_BYTES: usize = 4000;
const STORED_BYTES: u64 = PAGE_BYTES as u64 + 96;

fn fingerprint(weights: &str) -> Fingerprint {
    let any = Digest::of(["any"]);
    let model = ModelId { weights: Digest::of([weights]), tokenizer: any, config: any };
    Fingerprint { model, kv_cache_dtype: CacheDtype::Bf16, layout: any, draft_layer: false }
}

fn format() -> Format {
    Format::new(&fingerprint("ours"), PAGE_BYTES)
}

fn chain(salt: &str, pages: usize) -> Vec<PageKey> {
    let tokens: Vec<Token> = (0..).take(pages * PAGE_TOKENS).collect();
    PageKey::root(&fingerprint("ours"), salt).chain(&tokens)
}

fn content(key: &PageKey) -> Vec<u8> {
    key.as_bytes().repeat(PAGE_BYTES / 32)
}

fn put(store: &Store, keys: &[PageKey]) -> usize {
    let pages: Vec<_> = keys.iter().map(content).collect();
    store.put(&keys.iter().copied().zip(pages.iter().map(Vec::as_slice)).collect::<Vec<_>>())
}

/// How many pages come back. Each must be the right one.
fn get(store: &Store, keys: &[PageKey]) -> usize {
    let pages = store.get(keys);
    assert!(pages.iter().zip(keys).all(|(page, key)| *page == content(key)));
    pages.len()
}

/// What a worker does with a chain that it has computed.
fn write_through(store: &Store, keys: &[PageKey]) {
    let missing: Vec<_> = store.missing(keys).into_iter().map(|index| keys[index]).collect();
    for batch in missing.chunks(5) {
        assert_eq!(put(store, batch), batch.len());
    }
}

#[track_caller]
fn wait_until(mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < Duration::from_secs(120), "waited in vain");
        std::thread::sleep(Duration::from_millis(10));
    }
}

struct Disk(TempDir);

impl Disk {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn config(&self, max_pages: Option<u64>) -> Config {
        Config { location: Location::Folder(self.0.path().into()), max_bytes: max_pages.map(|n| n * STORED_BYTES) }
    }

    fn open(&self, max_pages: Option<u64>) -> Store {
        Store::open(&self.config(max_pages), &fingerprint("ours"), PAGE_BYTES).unwrap()
    }

    fn own(&self) -> PathBuf {
        self.0.path().join(format!("baton-pages-{}", rustix::process::geteuid().as_raw()))
    }

    fn file(&self, key: &PageKey) -> PathBuf {
        self.own().join(page_name(key))
    }

    fn edit(&self, key: &PageKey, edit: impl FnOnce(&mut Vec<u8>)) {
        let mut bytes = fs::read(self.file(key)).unwrap();
        edit(&mut bytes);
        fs::write(self.file(key), bytes).unwrap();
    }

    fn files(&self) -> Vec<PathBuf> {
        let inside = |folder: &Path| fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
        inside(&self.own()).flat_map(|shard| inside(&shard).collect::<Vec<_>>()).collect()
    }
}
