//! Makes a sequence's masks off the step loop's thread, which then waits for one only as long as it likes.
//!
//! Each grammar has a thread, since its sequences take turns at one lexer anyway. So a costly grammar holds up only
//! those who use it.

use std::sync::{Arc, Condvar, Mutex, PoisonError, Weak, mpsc};
use std::time::{Duration, Instant};
use std::{fmt, mem, thread};

use baton_pages::Token;

use crate::{Error, Matcher, lock};

/// After a mask that took this long, a grammar is costly. Only so many of those work at once, to leave the engine cores.
const COSTLY: Duration = Duration::from_millis(20);
const COSTLY_AT_ONCE: u64 = 2;

/// The turns that costly grammars have asked for, and those that are over.
static TURNS: (Mutex<(u64, u64)>, Condvar) = (Mutex::new((0, 0)), Condvar::new());

/// What a grammar says comes next.
#[derive(Clone, Debug, PartialEq)]
pub enum Next {
    /// The mask for the next token, and then one after each draft for as long as the grammar could go on that way.
    Masks(Vec<Vec<u32>>),
    Finished,
    Failed(Error),
}

/// A matcher that works on its grammar's thread.
pub struct Masks {
    shared: Arc<Shared>,
    thread: mpsc::Sender<Job>,
    /// Accepted since the last request.
    unsent: Vec<Token>,
}

struct Shared {
    matcher: Mutex<Matcher>,
    /// The answer to the last request, and how long it took to come.
    answer: Mutex<Option<(Next, Duration)>>,
    answered: Condvar,
    wake: Box<dyn Fn() + Send + Sync>,
}

/// A sequence has at most one, which bounds the queue.
pub(crate) struct Job {
    sequence: Weak<Shared>,
    accepted: Vec<Token>,
    drafts: Vec<Token>,
    asked: Instant,
}

impl Masks {
    /// Starts on the first mask. `wake` is called, on another thread, whenever an answer is ready.
    pub fn new(matcher: Matcher, drafts: &[Token], wake: impl Fn() + Send + Sync + 'static) -> Result<Self, Error> {
        let thread = {
            let mut thread = lock(&matcher.compiled.mask_thread);
            match &*thread {
                Some(thread) => thread.clone(),
                None => thread.insert(spawn()?).clone(),
            }
        };
        let (answer, answered) = Default::default();
        let shared = Arc::new(Shared { matcher: matcher.into(), answer, answered, wake: Box::new(wake) });
        let mut masks = Self { shared, thread, unsent: Vec::new() };
        masks.request(drafts);
        Ok(masks)
    }

    /// Notes a token that was sampled under the last answer. There is no new answer until [`Masks::request`].
    pub fn accept(&mut self, token: Token) {
        self.unsent.push(token);
        *lock(&self.shared.answer) = None;
    }

    pub fn request(&mut self, drafts: &[Token]) {
        let (sequence, accepted) = (Arc::downgrade(&self.shared), mem::take(&mut self.unsent));
        let job = Job { sequence, accepted, drafts: drafts.to_vec(), asked: Instant::now() };
        if self.thread.send(job).is_err() {
            let failure = Next::Failed(Error::Stuck("its thread has failed".into()));
            *lock(&self.shared.answer) = Some((failure, Duration::ZERO));
        }
    }

    /// Reads the answer and how long it took, if it comes within `wait`.
    pub fn read<T>(&self, wait: Duration, read: impl FnOnce(&Next, Duration) -> T) -> Option<T> {
        let waited =
            self.shared.answered.wait_timeout_while(lock(&self.shared.answer), wait, |answer| answer.is_none());
        let (answer, _) = waited.unwrap_or_else(PoisonError::into_inner);
        answer.as_ref().map(|(next, took)| read(next, *took))
    }
}

impl fmt::Debug for Masks {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Masks").finish_non_exhaustive()
    }
}

/// The thread ends when its grammar is dropped.
fn spawn() -> Result<mpsc::Sender<Job>, Error> {
    let (sender, jobs) = mpsc::channel::<Job>();
    let serve = move || {
        let mut is_costly = false;
        for job in jobs {
            let Some(sequence) = job.sequence.upgrade() else { continue };
            let _turn = is_costly.then(Turn::wait);
            let started = Instant::now();
            let next = next(&mut lock(&sequence.matcher), &job).unwrap_or_else(Next::Failed);
            is_costly = started.elapsed() > COSTLY;
            *lock(&sequence.answer) = Some((next, job.asked.elapsed()));
            sequence.answered.notify_all();
            (sequence.wake)();
        }
    };
    let spawned = thread::Builder::new().name("masks".into()).spawn(serve);
    spawned.map(|_| sender).map_err(|cause| Error::Stuck(format!("no thread to make its masks on: {cause}")))
}

fn next(matcher: &mut Matcher, job: &Job) -> Result<Next, Error> {
    for &token in &job.accepted {
        matcher.accept(token)?;
    }
    if matcher.is_finished() {
        return Ok(Next::Finished);
    }
    let mut masks = vec![matcher.allowed()?];
    if !job.drafts.is_empty() {
        let mut ahead = matcher.clone();
        for &draft in &job.drafts {
            if ahead.accept(draft).is_err() || ahead.is_finished() {
                break;
            }
            let Ok(mask) = ahead.allowed() else { break };
            masks.push(mask);
        }
    }
    Ok(Next::Masks(masks))
}

/// First come, first served.
struct Turn;

impl Turn {
    fn wait() -> Self {
        let mut turns = lock(&TURNS.0);
        let number = turns.0;
        turns.0 += 1;
        drop(TURNS.1.wait_while(turns, |&mut (_, over)| number >= over + COSTLY_AT_ONCE));
        Self
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        lock(&TURNS.0).1 += 1;
        TURNS.1.notify_all();
    }
}
