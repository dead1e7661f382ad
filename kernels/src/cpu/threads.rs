//! The threads that share a step's operations.
#![allow(unsafe_code)]

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError, RwLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{hint, mem};

use super::memory::Scratch;
use crate::{Error, Result};

/// Below this many multiply-adds, a few microseconds' worth, sharing an operation costs more than it saves.
const SHARED_WORK: usize = 1 << 17;

/// How long a thread polls before it sleeps: longer than the gaps in a step, and far shorter than a time slice.
const PATIENCE: Duration = Duration::from_micros(100);

/// Claims and runs tasks until none is left.
type Job<'a> = &'a (dyn Fn(&mut Scratch) + Sync);

/// The calling thread and its helpers.
pub(super) struct Threads {
    board: Arc<Board>,
    helpers: Vec<JoinHandle<()>>,
    scratch: Scratch,
}

#[derive(Default)]
struct Board {
    /// A helper holds a read lock while it works, so taking the job down waits for those that joined and no others.
    job: RwLock<Option<Job<'static>>>,
    /// Counts the jobs posted.
    posted: AtomicUsize,
    panicked: AtomicBool,
    closed: AtomicBool,
}

impl Threads {
    pub(super) fn new(count: usize) -> Result<Self> {
        let mut threads = Self { board: Arc::default(), helpers: Vec::new(), scratch: Scratch::default() };
        for index in 1..count {
            let board = Arc::clone(&threads.board);
            let helper = thread::Builder::new().name(format!("baton-cpu-{index}")).spawn(move || board.help());
            threads.helpers.push(helper.map_err(|error| {
                Error::Unsupported(format!("cannot start {count} threads: {error}; ask for fewer with --threads"))
            })?);
        }
        Ok(threads)
    }

    pub(super) fn count(&self) -> usize {
        self.helpers.len() + 1
    }

    /// Runs every task, each on whichever thread is free first. Together they cost about `work` multiply-adds.
    pub(super) fn for_each<T>(
        &mut self,
        work: usize,
        tasks: impl Iterator<Item = T> + Send,
        run: impl Fn(T, &mut Scratch) + Sync,
    ) {
        let tasks = Mutex::new(tasks.fuse());
        let claim = || tasks.lock().unwrap_or_else(PoisonError::into_inner).next();
        self.share(work, &|scratch| {
            while let Some(task) = claim() {
                run(task, scratch);
            }
        });
    }

    fn share(&mut self, work: usize, job: Job<'_>) {
        if self.helpers.is_empty() || work < SHARED_WORK {
            return job(&mut self.scratch);
        }
        let posting = Posting(&self.board);
        // SAFETY: helpers use the job only under the board's lock, and `posting` takes it down before this function
        // returns or unwinds.
        self.board.replace(Some(unsafe { mem::transmute::<Job<'_>, Job<'static>>(job) }));
        self.wake();
        job(&mut self.scratch);
        drop(posting);
        assert!(!self.board.panicked.swap(false, Ordering::Relaxed), "a CPU helper thread panicked");
    }

    fn wake(&self) {
        self.board.posted.fetch_add(1, Ordering::Release);
        self.helpers.iter().for_each(|helper| helper.thread().unpark());
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.board.closed.store(true, Ordering::Relaxed);
        self.wake();
        for helper in self.helpers.drain(..) {
            // Helpers catch their panics.
            let _ = helper.join();
        }
    }
}

/// Takes the job down when dropped.
struct Posting<'a>(&'a Board);

impl Drop for Posting<'_> {
    fn drop(&mut self) {
        self.0.replace(None);
    }
}

impl Board {
    fn replace(&self, job: Option<Job<'static>>) {
        let start = Instant::now();
        let mut slot = loop {
            match self.job.try_write() {
                Ok(slot) => break slot,
                Err(_) if start.elapsed() < PATIENCE => hint::spin_loop(),
                Err(_) => break self.job.write().unwrap_or_else(PoisonError::into_inner),
            }
        };
        *slot = job;
    }

    fn help(&self) {
        let (mut scratch, mut seen) = (Scratch::default(), 0);
        loop {
            seen = self.wait_past(seen);
            if self.closed.load(Ordering::Relaxed) {
                return;
            }
            if let Ok(slot) = self.job.try_read()
                && let Some(job) = *slot
                && catch_unwind(AssertUnwindSafe(|| job(&mut scratch))).is_err()
            {
                self.panicked.store(true, Ordering::Relaxed);
            }
        }
    }

    /// Polling yields, since other workers may be waiting for the same cores.
    fn wait_past(&self, seen: usize) -> usize {
        let start = Instant::now();
        loop {
            match self.posted.load(Ordering::Acquire) {
                posted if posted != seen => return posted,
                _ if start.elapsed() < PATIENCE => thread::yield_now(),
                _ => thread::park(),
            }
        }
    }
}
