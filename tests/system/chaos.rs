//! Many requests at once, while workers are killed, frozen and drained at random and clients hang up.
//!
//! `CHAOS_REQUESTS=5000` makes the run longer, with faults in proportion. `--nocapture` shows memory and open files.

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;
use std::{env, fs, thread};

use crate::harness::{Etcd, Mesh, Model, Signal, Worker, free_address, together, wait_until};

const CLIENTS: usize = 500;
/// These go on past the last request, for as long as there are faults to come.
const TIRELESS_CLIENTS: usize = 24;
/// A kill, a freeze and a drain come for this many requests.
const REQUESTS_A_ROUND: usize = 125;
/// Answers between two faults. A request that met four faults before its next token would be given up, as it should.
const ANSWERS_BETWEEN_FAULTS: usize = 24;
const PEER_TIMEOUT: Duration = Duration::from_secs(3);

/// The workers that faults strike. Their pools are so small that sequences are preempted.
const VICTIMS: [(&str, &str); 3] = [
    ("prefill", "--kv-cache-tokens 1024"),
    ("decode", "--kv-cache-tokens 1024 --max-num-seqs 6"),
    ("decode", "--kv-cache-tokens 1024 --max-num-seqs 6 --transport quic"),
];

fn random(below: usize) -> usize {
    RandomState::new().hash_one(()) as usize % below
}

fn timeout_flag() -> String {
    format!("--peer-timeout {}s", PEER_TIMEOUT.as_secs())
}

#[derive(Default)]
struct Progress {
    sent: AtomicUsize,
    answered: AtomicUsize,
    /// Set when the faults are over, or when a failure has made the rest pointless.
    calm: AtomicBool,
}

/// Ends the storm if its thread ends, by a panic too.
struct EndsStorm<'a>(&'a Progress);

impl Drop for EndsStorm<'_> {
    fn drop(&mut self) {
        self.0.calm.store(true, SeqCst);
    }
}

#[test]
fn every_client_that_stays_gets_its_reference_tokens_and_the_mesh_ends_clean() {
    let requests = env::var("CHAOS_REQUESTS").map_or(CLIENTS, |text| text.parse().expect("bad CHAOS_REQUESTS"));
    let (model, etcd) = (Model::small("deepseek_v32"), Etcd::start());
    let mesh = Mesh::router(&model, &format!("{} {}", etcd.flag(), timeout_flag()));
    let survivor_flags = format!("--kv-cache-tokens 2048 --max-num-seqs 6 {}", timeout_flag());
    let [prefill, decode] = ["prefill", "decode"].map(|role| mesh.worker(role, &survivor_flags));
    let mut victims = VICTIMS.map(|(role, flags)| Victim::start(&mesh, role, flags));
    let report = |when: &str| {
        let survivors = [("router", mesh.process.pid()), ("prefill", prefill.pid()), ("decode", decode.pid())];
        println!("{when}: {}", survivors.map(|(name, pid)| format!("{name} {}", resources(pid))).join("; "));
    };
    report("at the start");

    let progress = Progress::default();
    thread::scope(|scope| {
        scope.spawn(|| together(0..CLIENTS, |client| keep_asking(&model, &mesh, &progress, client, requests)));
        let _ends = EndsStorm(&progress);
        for round in 0..requests.div_ceil(REQUESTS_A_ROUND) {
            let first = random(3);
            for fault in 0..3 {
                let due = progress.answered.load(SeqCst) + ANSWERS_BETWEEN_FAULTS;
                wait_until("answers", || progress.answered.load(SeqCst) >= due || progress.calm.load(SeqCst));
                let victim = &mut victims[random(VICTIMS.len())];
                [Victim::kill, Victim::freeze, Victim::drain][(first + fault) % 3](victim, &mesh);
            }
            report(&format!("after round {round} and {} answers", progress.answered.load(SeqCst)));
        }
    });

    mesh.wait_until_clean();
    assert_eq!(mesh.workers().len(), 2 + victims.len());
    report(&format!("idle after {} answers", progress.answered.load(SeqCst)));
}

fn keep_asking(model: &Model, mesh: &Mesh, progress: &Progress, client: usize, requests: usize) {
    let is_tireless = client < TIRELESS_CLIENTS;
    let _ends = is_tireless.then(|| EndsStorm(progress));
    loop {
        let number = progress.sent.fetch_add(1, SeqCst);
        if number >= requests && (!is_tireless || progress.calm.load(SeqCst)) {
            return;
        }
        let case = &model.cases[number % model.cases.len()];
        // Few salts, so that some prompts are cached and some are not.
        let request = case.request(&random(16).to_string());
        match random(10) {
            0 => {
                let _connection = mesh.begin("/v1/completions", &request);
                thread::sleep(Duration::from_millis(random(500) as u64));
                continue;
            }
            1 => {
                mesh.stream("/v1/completions", &request).take(random(10)).for_each(drop);
                continue;
            }
            2..6 => case.assert_answer(mesh.stream("/v1/completions", &request)),
            _ => case.assert_answer([mesh.post("/v1/completions", &request)]),
        }
        progress.answered.fetch_add(1, SeqCst);
    }
}

/// A worker that comes back at the same address whenever it ends.
struct Victim {
    role: &'static str,
    flags: String,
    worker: Worker,
}

impl Victim {
    fn start(mesh: &Mesh, role: &'static str, flags: &str) -> Self {
        let flags = format!("{flags} --mesh-bind {} {}", free_address(), timeout_flag());
        Self { role, worker: mesh.worker(role, &flags), flags }
    }

    fn kill(&mut self, mesh: &Mesh) {
        self.worker.signal(Signal::KILL);
        self.worker.process.wait();
        self.worker = mesh.worker(self.role, &self.flags);
    }

    /// For less than a peer timeout, or for more.
    fn freeze(&mut self, _: &Mesh) {
        self.worker.signal(Signal::STOP);
        thread::sleep(PEER_TIMEOUT * [1, 6, 6][random(3)] / 4);
        self.worker.signal(Signal::CONT);
    }

    fn drain(&mut self, mesh: &Mesh) {
        self.worker.signal(Signal::TERM);
        let ended = self.worker.process.wait();
        assert!(ended.status.success() && !ended.stderr.contains("--drain-timeout"), "{ended:#?}");
        self.worker = mesh.worker(self.role, &self.flags);
    }
}

fn resources(pid: u32) -> String {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let kib = status.lines().find_map(|line| line.strip_prefix("RssAnon:")?.trim().strip_suffix(" kB")?.parse().ok());
    let files = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count();
    let shared = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap().matches("/memfd:").count();
    format!("{} MiB, {files} files, {shared} pools", kib.unwrap_or(0usize) / 1024)
}
