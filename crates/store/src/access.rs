//! Calls a backend: in parallel, with a limit on every wait, and not at all while it is away.
//!
//! A call to a dead NFS server cannot be interrupted. So calls run on threads of their own, which a caller can leave.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use crate::{Backend, Entry};

/// Calls that run at once.
pub(crate) const THREADS: usize = 16;
/// Calls that one batch has under way, so that a long write leaves threads for reads.
const WINDOW: usize = 8;
/// The longest wait for one call.
pub(crate) const PATIENCE: Duration = Duration::from_secs(10);
/// How often a store that is away is tried.
const PROBE_PERIOD: Duration = Duration::from_secs(1);
const LOG_PERIOD: Duration = Duration::from_secs(10);

type Job = Box<dyn FnOnce() + Send>;

pub(crate) struct Access {
    backend: Arc<dyn Backend>,
    threads: Option<Threads>,
    errors: AtomicU64,
    /// Why calls are skipped, while they are.
    away: Mutex<Option<String>>,
    logged: Mutex<Option<Instant>>,
}

struct Threads {
    /// Holds a window for each caller at most, since nothing is added once a wait has run out.
    queue: Sender<Job>,
    patience: Duration,
}

impl Access {
    pub(crate) fn inline(backend: Box<dyn Backend>) -> Arc<Self> {
        Self::new(backend, None)
    }

    pub(crate) fn threaded(backend: Box<dyn Backend>, patience: Duration) -> Arc<Self> {
        let (queue, jobs) = mpsc::channel::<Job>();
        let jobs = Arc::new(Mutex::new(jobs));
        for jobs in std::iter::repeat_n(jobs, THREADS) {
            spawn(move || std::iter::from_fn(|| lock(&jobs).recv().ok()).for_each(|job| job()));
        }
        Self::new(backend, Some(Threads { queue, patience }))
    }

    fn new(backend: Box<dyn Backend>, threads: Option<Threads>) -> Arc<Self> {
        let (errors, away, logged) = Default::default();
        Arc::new(Self { backend: backend.into(), threads, errors, away, logged })
    }

    /// The calls' outcomes, in order. Calls start a window ahead of the outcome that is asked for, and no further.
    pub(crate) fn each<T, Call>(
        self: &Arc<Self>,
        calls: impl Iterator<Item = Call>,
    ) -> impl Iterator<Item = io::Result<T>>
    where
        T: Send + 'static,
        Call: FnOnce(&dyn Backend) -> io::Result<T> + Send + 'static,
    {
        let (mut calls, mut started) = (calls.fuse(), VecDeque::new());
        std::iter::from_fn(move || {
            let Some(threads) = &self.threads else { return calls.next().map(|call| call(&*self.backend)) };
            started.extend(calls.by_ref().take(WINDOW - started.len()).map(|call| self.start(threads, call)));
            started.pop_front().map(|outcome| self.wait(threads, &outcome?))
        })
    }

    pub(crate) fn call<T: Send + 'static>(
        self: &Arc<Self>,
        call: impl FnOnce(&dyn Backend) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        self.each(std::iter::once(call)).next().expect("a call has an outcome")
    }

    fn start<T: Send + 'static>(
        &self,
        threads: &Threads,
        call: impl FnOnce(&dyn Backend) -> io::Result<T> + Send + 'static,
    ) -> io::Result<Receiver<io::Result<T>>> {
        self.present()?;
        let (backend, (answer, outcome)) = (self.backend.clone(), mpsc::sync_channel(1));
        let job = Box::new(move || drop(answer.send(call(&*backend))));
        threads.queue.send(job).map_err(|_| io::Error::other("no thread could be started"))?;
        Ok(outcome)
    }

    fn wait<T>(self: &Arc<Self>, threads: &Threads, outcome: &Receiver<io::Result<T>>) -> io::Result<T> {
        self.present()?;
        outcome.recv_timeout(threads.patience).unwrap_or_else(|_| {
            let error = io::Error::new(ErrorKind::TimedOut, format!("no answer in {:?}", threads.patience));
            self.skip_until_back(&error);
            Err(error)
        })
    }

    fn present(&self) -> io::Result<()> {
        lock(&self.away).as_ref().map_or(Ok(()), |why| Err(io::Error::other(format!("it is away: {why}"))))
    }

    /// What is ours by its name. This takes as long as the store is large, so callers first see that it answers.
    pub(crate) fn list(&self) -> io::Result<Vec<Entry>> {
        let mut entries = self.backend.list()?;
        entries.retain(|entry| entry.is_page() || entry.is_temporary());
        Ok(entries)
    }

    pub(crate) fn remove(self: &Arc<Self>, entries: &[Entry]) -> io::Result<()> {
        let names = entries.iter().map(|entry| entry.name.clone());
        self.each(names.map(|name| move |backend: &dyn Backend| backend.remove(&name))).collect()
    }

    pub(crate) fn errors(&self) -> u64 {
        self.errors.load(Ordering::Relaxed)
    }

    pub(crate) fn count(&self, error: &io::Error) {
        let errors = self.errors.fetch_add(1, Ordering::Relaxed) + 1;
        let mut logged = lock(&self.logged);
        if self.threads.is_some() && logged.is_none_or(|logged| logged.elapsed() >= LOG_PERIOD) {
            *logged = Some(Instant::now());
            tracing::warn!(errors, "the store failed, and pages are computed instead: {error}");
        }
    }

    /// Counts a failure that the next call would meet too.
    pub(crate) fn lost(self: &Arc<Self>, error: io::Error) {
        self.count(&error);
        self.skip_until_back(&error);
    }

    /// A thread finds out when the store is back, so that no request waits to learn that it is not.
    fn skip_until_back(self: &Arc<Self>, error: &io::Error) {
        let (mut away, access) = (lock(&self.away), Arc::downgrade(self));
        if self.threads.is_some() && away.is_none() && spawn(move || probe(&access)) {
            *away = Some(error.to_string());
        }
    }
}

fn probe(access: &Weak<Access>) {
    loop {
        std::thread::sleep(PROBE_PERIOD);
        let Some(access) = access.upgrade() else { return };
        let outcome = access.backend.prepare();
        *lock(&access.away) = outcome.as_ref().err().map(io::Error::to_string);
        if outcome.is_ok() {
            return tracing::debug!("the store is back");
        }
    }
}

/// Whether the thread started.
pub(crate) fn spawn(work: impl FnOnce() + Send + 'static) -> bool {
    std::thread::Builder::new().name("store".into()).spawn(work).is_ok()
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
