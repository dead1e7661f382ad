use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::*;
use crate::access::{THREADS, lock};

#[derive(Clone, Copy, Default, PartialEq)]
enum Fault {
    #[default]
    None,
    Full,
    Dead,
    Hung,
}

/// A disk with room for 400 pages.
#[derive(Default)]
struct Memory {
    pages: Mutex<BTreeMap<String, Vec<u8>>>,
    fault: Mutex<Fault>,
    /// Of those that name a page.
    calls: AtomicUsize,
}

impl Memory {
    fn store(self: &Arc<Self>, patience: Duration) -> Store {
        let config = Config { location: "memory".parse().unwrap(), max_bytes: None };
        Store::start(Access::threaded(Box::new(self.clone()), patience), &config, format()).unwrap()
    }

    fn set(&self, fault: Fault) {
        *lock(&self.fault) = fault;
    }

    fn reach<T>(self: &Arc<Self>, work: impl FnOnce(&mut BTreeMap<String, Vec<u8>>) -> T) -> io::Result<T> {
        self.calls.fetch_add(1, Relaxed);
        self.prepare().map(|()| work(&mut lock(&self.pages)))
    }
}

impl Backend for Arc<Memory> {
    fn has(&self, name: &str) -> io::Result<bool> {
        self.reach(|pages| pages.contains_key(name))
    }

    fn read(&self, name: &str, _: usize) -> io::Result<Option<Vec<u8>>> {
        self.reach(|pages| pages.get(name).cloned())
    }

    fn write(&self, name: &str, bytes: &[u8]) -> io::Result<()> {
        if *lock(&self.fault) == Fault::Full {
            return Err(ErrorKind::StorageFull.into());
        }
        self.reach(|pages| drop(pages.insert(name.into(), bytes.into())))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        self.reach(|pages| drop(pages.remove(name)))
    }

    fn list(&self) -> io::Result<Vec<Entry>> {
        let entry = |name: &String| Entry { name: name.clone(), bytes: STORED_BYTES, used: SystemTime::UNIX_EPOCH };
        self.prepare().map(|()| lock(&self.pages).keys().map(entry).collect())
    }

    fn prepare(&self) -> io::Result<()> {
        wait_until(|| *lock(&self.fault) != Fault::Hung);
        if *lock(&self.fault) == Fault::Dead { Err(ErrorKind::ConnectionRefused.into()) } else { Ok(()) }
    }

    fn free_bytes(&self) -> io::Result<Option<u64>> {
        Ok(Some((400 - lock(&self.pages).len() as u64) * STORED_BYTES))
    }
}

#[test]
fn by_default_a_store_takes_a_quarter_of_the_room() {
    let memory = Arc::<Memory>::default();
    write_through(&memory.store(access::PATIENCE), &chain("", 500));
    let stored = lock(&memory.pages).len();
    assert!((80..=102).contains(&stored), "{stored}");
}

#[test]
fn a_full_disk_takes_no_page_and_still_gives_those_it_has() {
    let (memory, keys) = (Arc::<Memory>::default(), chain("", 50));
    let store = memory.store(access::PATIENCE);
    put(&store, &keys[..10]);
    memory.set(Fault::Full);
    assert_eq!((put(&store, &keys), store.errors(), get(&store, &keys)), (10, 1, 10));
    memory.set(Fault::None);
    assert_eq!(put(&store, &keys), 50);
}

#[test]
fn a_store_that_dies_or_hangs_is_skipped_until_it_is_back() {
    for (fault, patience) in [(Fault::Dead, access::PATIENCE), (Fault::Hung, Duration::from_millis(300))] {
        let (memory, keys) = (Arc::<Memory>::default(), chain("", 50));
        let store = memory.store(patience);
        wait_until(|| put(&store, &keys) == 50 && get(&store, &keys) == 50);
        memory.set(fault);
        let (calls, errors) = (memory.calls.load(Relaxed), store.errors());
        for _ in 0..10 {
            assert_eq!((get(&store, &keys), store.leading(&keys), put(&store, &keys)), (0, 0, 0));
            assert_eq!(store.missing(&keys).len(), 50);
        }
        assert!(memory.calls.load(Relaxed) - calls <= THREADS && store.errors() - errors >= 40);
        assert!(store.clear().unwrap_err().to_string().contains("it is away"));
        memory.set(Fault::None);
        wait_until(|| get(&store, &keys) == 50);
    }
}

#[test]
fn a_store_that_is_away_at_the_start_is_no_error() {
    let (memory, keys) = (Arc::<Memory>::default(), chain("", 3));
    memory.set(Fault::Dead);
    let store = memory.store(access::PATIENCE);
    assert_eq!(put(&store, &keys), 0);
    memory.set(Fault::None);
    wait_until(|| put(&store, &keys) == 3);
}

#[test]
fn without_threads_nothing_is_skipped_or_read_ahead() {
    let (memory, keys) = (Arc::<Memory>::default(), chain("", 9));
    let store = Store::over(Box::new(memory.clone()), &fingerprint("ours"), PAGE_BYTES);
    put(&store, &keys[..3]);
    memory.set(Fault::Dead);
    assert_eq!((get(&store, &keys), store.errors()), (0, 1));
    memory.set(Fault::None);
    memory.calls.store(0, Relaxed);
    assert_eq!((get(&store, &keys), memory.calls.load(Relaxed)), (3, 4));
}
