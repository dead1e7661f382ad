//! Real verbs, on the two devices of `tests/softroce/run`. Some count or limit the whole process, so run one at a time.

#![allow(unsafe_code)]

use std::os::fd::AsFd;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{fs, thread};

use rdma_sys::ibv_wr_opcode;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

use super::Dice;
use crate::pump::{Queues, Request};
use crate::regions::split;
use crate::{Access, Error, Memlock, Memory, Nics, Options, Reader, Responder, Result, Run};

const PATIENCE: Duration = Duration::from_secs(240);

/// Words that a NIC may change behind the compiler's back.
struct Words(Arc<Vec<AtomicU64>>);

impl Words {
    /// Each holds its own index plus one.
    fn counting(words: usize) -> Self {
        Self(Arc::new((1..=words as u64).map(AtomicU64::new).collect()))
    }

    fn zeros(words: usize) -> Self {
        Self(Arc::new((0..words).map(|_| AtomicU64::new(0)).collect()))
    }

    fn address(&self, word: usize) -> u64 {
        self.0.as_ptr() as u64 + 8 * word as u64
    }

    fn values(&self) -> Vec<u64> {
        self.0.iter().map(|word| word.load(Relaxed)).collect()
    }

    fn register(&self, nics: &Nics, access: Access) -> Result<Memory> {
        let range = self.address(0)..self.address(self.0.len());
        // SAFETY: the owner is the allocation, and no test looks at it during a read.
        unsafe { nics.register(&[range], access, self.0.clone()) }
    }
}

/// A source and a receiver, each with NICs opened for itself.
struct Pair {
    source: Words,
    target: Words,
    source_nics: Nics,
    target_nics: Nics,
    exported: [Memory; 1],
    landing: [Memory; 1],
}

impl Pair {
    fn new(devices: &str, words: usize) -> Self {
        let (source, target) = (Words::counting(words), Words::zeros(words));
        let (source_nics, target_nics) = (open(devices), open(devices));
        // As in a worker, whose pool is both a source and a target.
        let exported = [source.register(&source_nics, Access::Both).unwrap()];
        let landing = [target.register(&target_nics, Access::Land).unwrap()];
        Self { source, target, source_nics, target_nics, exported, landing }
    }

    fn connect(&self) -> (Reader, Responder) {
        let (pending, offer) = self.target_nics.offer().unwrap();
        let (responder, answer) = self.source_nics.accept(&offer, &self.exported).unwrap();
        (pending.connect(&answer, &self.landing, PATIENCE).unwrap(), responder)
    }

    fn run(&self, from: usize, to: usize, words: usize) -> Run {
        Run { remote: self.source.address(from), local: self.target.address(to), bytes: 8 * words as u64 }
    }

    fn everything(&self) -> [Run; 1] {
        [self.run(0, 0, self.source.0.len())]
    }

    fn is_untouched(&self) -> bool {
        self.target.values().iter().all(|&word| word == 0)
    }
}

fn open(devices: &str) -> Nics {
    Nics::open(&Options { devices: Some(devices.into()), queue_depth: 16, ..Options::default() }).unwrap()
}

/// What the process holds of the kernel's: descriptors, locked memory and verbs objects.
fn holdings() -> (usize, String, String) {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let pinned = status.lines().find(|line| line.starts_with("VmPin")).unwrap().to_owned();
    let objects = Command::new("rdma").arg("resource").env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin").output().unwrap();
    let objects = String::from_utf8(objects.stdout).unwrap();
    assert!(objects.contains(" qp "), "{objects}");
    (fs::read_dir("/proc/self/fd").unwrap().count(), pinned, objects)
}

#[test]
fn by_default_both_devices_are_used_with_their_ipv4_gids() {
    let choice = Nics::open(&Options::default()).unwrap().to_string();
    assert!(choice.starts_with("rxe0:1 GID ") && choice.contains("(192.0.2.1, RoCE v2), rxe1:1 GID "), "{choice}");
    assert!(choice.ends_with("(198.51.100.1, RoCE v2)"), "{choice}");
}

#[test]
fn ten_thousand_scattered_runs_arrive_through_queues_16_deep() {
    const RUNS: usize = 10_000;
    const SLOT_WORDS: usize = 16;
    for devices in ["rxe0", "rxe0,rxe1"] {
        let (pair, mut dice) = (Pair::new(devices, RUNS * SLOT_WORDS), Dice(7));
        let mut expected = vec![0; RUNS * SLOT_WORDS];
        let scatter = |slot: usize| {
            let (from, to) = (dice.below((RUNS - 1) * SLOT_WORDS), slot * 7919 % RUNS * SLOT_WORDS);
            let words = 1 + dice.below(SLOT_WORDS);
            (0..words).for_each(|word| expected[to + word] = (from + word + 1) as u64);
            pair.run(from, to, words)
        };
        let runs: Vec<Run> = (0..RUNS).map(scatter).collect();
        let (mut reader, _responder) = pair.connect();
        reader.read(&runs, PATIENCE).unwrap();
        assert!(pair.target.values() == expected, "through {devices}");
    }
}

#[test]
fn a_run_longer_than_a_message_arrives_over_lanes_of_unlike_mtus() {
    let pair = Pair::new("rxe0,rxe1", 300_000);
    let (mut reader, _responder) = pair.connect();
    assert!(reader.to_string().contains("MTU 4096; rxe1") && reader.to_string().ends_with("MTU 1024"), "{reader}");
    thread::scope(|scope| scope.spawn(|| reader.read(&pair.everything(), PATIENCE)).join().unwrap()).unwrap();
    assert!(pair.target.values() == pair.source.values());
}

#[test]
fn both_ends_keep_to_a_peers_smaller_mtu() {
    let pair = Pair::new("rxe0", 4096);
    // Each end is told that the other is the small one. If either kept its own MTU, the packets would not fit.
    let (pending, mut offer) = pair.target_nics.offer().unwrap();
    offer.ends[0].port.mtu = 1024;
    let (_responder, mut answer) = pair.source_nics.accept(&offer, &pair.exported).unwrap();
    answer.ends[0].as_mut().unwrap().port.mtu = 1024;
    let mut reader = pending.connect(&answer, &pair.landing, PATIENCE).unwrap();
    reader.read(&pair.everything(), PATIENCE).unwrap();
    assert!(reader.to_string().ends_with("MTU 1024") && pair.target.values() == pair.source.values());
}

#[test]
fn a_dead_peer_is_an_error_that_closes_the_link() {
    let pair = Pair::new("rxe0", 64);
    for (timeout, message) in [(Duration::from_millis(20), "did not finish within"), (PATIENCE, "the peer is gone")] {
        let (mut reader, _) = pair.connect();
        let error = reader.read(&pair.everything(), timeout).unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
        assert!(matches!(reader.read(&[], PATIENCE), Err(Error::Closed)) && pair.is_untouched());
    }
}

#[test]
fn a_dead_lane_is_named_and_left_out() {
    let pair = Pair::new("rxe0,rxe1", 300_000);
    let connect = |dead: &[usize]| {
        let (pending, offer) = pair.target_nics.offer().unwrap();
        let (responder, mut answer) = pair.source_nics.accept(&offer, &pair.exported).unwrap();
        // Packets for a queue pair that does not exist are dropped without a word.
        dead.iter().for_each(|&lane| answer.ends[lane].as_mut().unwrap().queue_pair ^= 1 << 15);
        (pending.connect(&answer, &pair.landing, PATIENCE), responder)
    };
    let (reader, _responder) = connect(&[0]);
    let mut reader = reader.unwrap();
    let [dead] = reader.dead_lanes() else { panic!("one dead lane") };
    assert!(dead.starts_with("rxe0:1") && dead.contains("cannot be reached") && pair.is_untouched(), "{dead}");
    reader.read(&pair.everything(), PATIENCE).unwrap();
    assert!(reader.lanes() == 1 && pair.target.values() == pair.source.values());
    assert!(matches!(connect(&[0, 1]).0, Err(Error::NoLane(_))));
}

#[test]
fn a_new_link_finds_the_ports_as_they_are_by_then() {
    let ip = |words: &str| {
        let status = Command::new("ip").args(words.split(' ')).env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin").status();
        assert!(status.unwrap().success(), "{words}");
    };
    let pair = Pair::new("rxe0,rxe1", 1024);
    // The kernel changes its table of GIDs a moment later.
    let readdress = |old: &str, new: &str| {
        ip(&format!("addr del {old}/24 dev roce1"));
        ip(&format!("addr add {new}/24 dev roce1"));
        while !open("rxe1").to_string().contains(&format!("({new},")) {
            thread::sleep(Duration::from_millis(20));
        }
        let (mut reader, _responder) = pair.connect();
        reader.read(&pair.everything(), PATIENCE).map(|()| reader.to_string())
    };
    let moved = readdress("198.51.100.1", "203.0.113.1");
    assert!(readdress("203.0.113.1", "198.51.100.1").unwrap().contains("to 198.51.100.1"));
    assert!(moved.unwrap().contains("(203.0.113.1, RoCE v2) to 203.0.113.1"));
}

#[test]
fn the_traffic_class_reaches_the_queue_pairs_and_a_partition_must_exist() {
    let options = Options { devices: Some("rxe0".into()), traffic_class: 104, ..Options::default() };
    let (nics, words) = (Nics::open(&options).unwrap(), Words::counting(64));
    let memory = [words.register(&nics, Access::Both).unwrap()];
    let (pending, offer) = nics.offer().unwrap();
    let (_responder, answer) = nics.accept(&offer, &memory).unwrap();
    assert_eq!(pending.connect(&answer, &memory, PATIENCE).unwrap().queue_pairs[0].traffic_class(), 104);
    let refusal = Nics::open(&Options { pkey_index: 999, ..options }).err().unwrap().to_string();
    assert!(refusal.contains("--rdma-pkey-index cannot be 999"), "{refusal}");
}

#[test]
fn nothing_lands_after_a_read_has_timed_out() {
    let pair = Pair::new("rxe0", 1 << 17);
    let (mut reader, _responder) = pair.connect();
    assert!(matches!(reader.read(&[pair.everything()[0]; 64], Duration::ZERO), Err(Error::TimedOut(_))));
    pair.target.0.iter().for_each(|word| word.store(0, Relaxed));

    // A whole read over another link gives any straggler the time to arrive.
    let other = Pair::new("rxe0", 1 << 17);
    let (mut reader, _responder) = other.connect();
    reader.read(&other.everything(), PATIENCE).unwrap();
    assert!(pair.is_untouched());
}

#[test]
fn a_read_outside_the_region_is_refused_here_and_by_the_peers_nic() {
    let pair = Pair::new("rxe0", 2048);
    let (mut reader, _responder) = pair.connect();
    let refusal = reader.read(&[pair.run(0, 0, 8), pair.run(2044, 8, 5)], PATIENCE);
    assert!(matches!(refusal, Err(Error::Outside { side: "source", .. })) && !reader.is_open());

    let (pending, offer) = pair.target_nics.offer().unwrap();
    let (_responder, mut answer) = pair.source_nics.accept(&offer, &pair.exported).unwrap();
    answer.regions[0].range.end += 8;
    let refusal =
        pending.connect(&answer, &pair.landing, PATIENCE).unwrap().read(&[pair.run(2044, 8, 5)], PATIENCE).unwrap_err();
    assert!(refusal.to_string().contains("the peer's NIC refused it") && pair.is_untouched(), "{refusal}");
}

#[test]
fn a_peer_cannot_write() {
    let pair = Pair::new("rxe0", 64);
    let (mut reader, _responder) = pair.connect();
    let piece = split(&pair.everything(), &reader.remote, &reader.local, 512).unwrap()[0];
    let write = [Request { piece, number: 1, is_signalled: true }];
    reader.queue_pairs[0].post(ibv_wr_opcode::IBV_WR_RDMA_WRITE, 0, &write).unwrap();
    let outcome = loop {
        match reader.queue_pairs.completed(0).transpose() {
            Some(outcome) => break outcome,
            None => reader.queue_pairs.wait(PATIENCE).unwrap(),
        }
    };
    assert!(outcome.unwrap_err().to_string().contains("the peer's NIC refused it"));
    assert_eq!(pair.source.values(), Words::counting(64).values());
}

#[test]
fn memory_serves_only_the_nics_and_the_direction_that_it_was_registered_for() {
    let pair = Pair::new("rxe0", 64);
    let (pending, offer) = pair.target_nics.offer().unwrap();
    assert!(matches!(pair.target_nics.accept(&offer, &pair.landing), Err(Error::WrongMemory(_))));
    let exported = pair.source.register(&pair.source_nics, Access::Export).unwrap();
    let (_responder, answer) = pair.source_nics.accept(&offer, &[exported]).unwrap();
    assert!(matches!(pending.connect(&answer, &pair.exported, PATIENCE), Err(Error::WrongMemory(_))));
}

#[test]
fn a_link_keeps_its_memory_alive_and_nothing_is_left_after_many() {
    let before = holdings();
    let pair = Pair::new("rxe0,rxe1", 1024);
    for round in 0..40 {
        let (mut reader, _responder) = pair.connect();
        // Every other link is torn down with reads in flight.
        let timeout = if round % 2 == 0 { PATIENCE } else { Duration::ZERO };
        assert_eq!(reader.read(&[pair.run(0, 0, 1024); 40], timeout).is_ok(), round % 2 == 0);
    }
    let ((mut reader, responder), runs) = (pair.connect(), pair.everything());
    let owners = [&pair.source, &pair.target].map(|words| Arc::downgrade(&words.0));
    drop(pair);
    reader.read(&runs, PATIENCE).unwrap();
    assert!(owners.iter().all(|owner| owner.strong_count() == 1) && holdings() != before);
    drop((reader, responder));
    assert!(owners.iter().all(|owner| owner.strong_count() == 0));
    assert_eq!(holdings(), before);
}

#[test]
fn a_low_memlock_limit_is_raised_if_it_can_be_and_otherwise_named() {
    const HARD: u64 = 3 << 20;
    // Capabilities belong to a thread, but limits to the process.
    let unprivileged = || {
        let mut sets = capabilities(None).unwrap();
        sets.effective.remove(CapabilitySet::IPC_LOCK);
        set_capabilities(None, sets).unwrap();
        setrlimit(Resource::Memlock, Rlimit { current: Some(65_536), maximum: Some(HARD) }).unwrap();
        assert_eq!(Memlock::of_this_process(), Memlock::Bytes(HARD));

        let words = Words::zeros(1 << 18);
        words.register(&open("rxe0"), Access::Land).unwrap();
        // Each NIC locks the same 2 MiB anew, and an unaligned start takes one more page.
        match words.register(&open("rxe0,rxe1"), Access::Land).err() {
            Some(Error::Memlock { limit: HARD, needed }) => assert!((4 << 20..=(4 << 20) + 8192).contains(&needed)),
            other => panic!("{other:?}"),
        }
    };
    let original = getrlimit(Resource::Memlock);
    let outcome = thread::spawn(unprivileged).join();
    let with_the_capability = Memlock::of_this_process();
    setrlimit(Resource::Memlock, original).unwrap();
    outcome.unwrap();
    assert_eq!(with_the_capability, Memlock::Unlimited);
}

#[test]
fn a_device_without_dma_buf_support_says_so() {
    let file = tempfile::tempfile().unwrap();
    // SAFETY: an ordinary file is no dma-buf, so nothing is registered.
    let refusal = unsafe { open("rxe0").register_dmabuf(file.as_fd(), 0, 0..4096, Access::Export, Arc::new(())) };
    assert!(refusal.err().unwrap().to_string().starts_with("rxe0 cannot register a dma-buf"));
}
