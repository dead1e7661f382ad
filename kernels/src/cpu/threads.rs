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
type Task<'a> = &'a (dyn Fn(&mut Scratch) + Sync);

/// The calling thread and its helpers.
pub(super) struct Threads {
    board: Arc<Board>,
    helpers: Vec<JoinHandle<()>>,
    scratch: Scratch,
}

#[derive(Default)]
struct Board {
    /// A helper holds a read lock while it works, so taking the job down waits for those that joined and no others.
    job: RwLock<Option<Task<'static>>>,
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

    fn share(&mut self, work: usize, job: Task<'_>) {
        if self.helpers.is_empty() || work < SHARED_WORK {
            return job(&mut self.scratch);
        }
        let posting = Posting(&self.board);
        // SAFETY: helpers use the job only under the board's lock, and `posting` takes it down before this function
        // returns or unwinds.
        self.board.replace(Some(unsafe { mem::transmute::<Task<'_>, Task<'static>>(job) }));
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
    fn replace(&self, job: Option<Task<'static>>) {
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

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    /// Runs one task on each thread, all at once.
    fn on_every_thread(threads: &mut Threads, run: impl Fn() + Sync) {
        let (count, barrier) = (threads.count(), Barrier::new(threads.count()));
        threads.for_each(SHARED_WORK, 0..count, |_, _| {
            barrier.wait();
            run();
        });
    }

    #[test]
    fn every_task_has_run_once_when_the_call_returns() {
        let (mut threads, mut counts) = (Threads::new(4).unwrap(), [0; 37]);
        for round in 1..=2000 {
            threads.for_each(SHARED_WORK, counts.iter_mut(), |count, _| *count += 1);
            assert_eq!(counts, [round; 37]);
        }
    }

    #[test]
    fn a_panic_in_a_helper_reaches_the_caller_and_leaves_the_threads_usable() {
        let (mut threads, caller) = (Threads::new(3).unwrap(), thread::current().id());
        let only_the_caller_passes = || assert_eq!(thread::current().id(), caller);
        assert!(catch_unwind(AssertUnwindSafe(|| on_every_thread(&mut threads, only_the_caller_passes))).is_err());
        on_every_thread(&mut threads, || {});
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn an_idle_helper_falls_asleep_and_wakes_for_work() {
        let (mut threads, caller, helper) = (Threads::new(2).unwrap(), thread::current().id(), Mutex::default());
        on_every_thread(&mut threads, || {
            if thread::current().id() != caller {
                *helper.lock().unwrap() = std::fs::canonicalize("/proc/thread-self").unwrap();
            }
        });
        let status = helper.into_inner().unwrap().join("status");
        let asleep = |_| {
            thread::sleep(Duration::from_millis(1));
            std::fs::read_to_string(&status).unwrap().contains("S (sleeping)")
        };
        assert!((0..60_000).any(asleep));
        on_every_thread(&mut threads, || {});
    }
}
