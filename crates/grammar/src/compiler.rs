//! Compiles each grammar on a thread of its own, and keeps the latest, so that requests that are alike compile once.
//!
//! Nothing can interrupt llguidance while it compiles. So at the deadline only its callers give up, and the thread goes
//! on to the end that `limits` ensures. While too many such threads run, no new one starts.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use baton_protocol::Grammar;
use llguidance::Matcher;

use crate::Error;

/// A grammar at the limits takes tens of megabytes.
pub(crate) const KEPT_MAX: usize = 8;
/// Threads past their deadline at which new grammars are turned away. Callers limit how many others there are.
pub(crate) const OVERDUE_MAX: usize = 2;
/// llguidance recurses once for each level and each property of a schema. Only the part that it uses is touched.
const STACK_BYTES: usize = 64 << 20;

type Outcome = Result<Arc<Mutex<Matcher>>, Error>;

#[derive(Clone, Default)]
pub(crate) struct Compiler(Arc<Shared>);

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    finished: Condvar,
}

#[derive(Default)]
struct State {
    /// Each with its deadline.
    running: Vec<(Grammar, Instant)>,
    /// The most recently used comes first.
    kept: VecDeque<(Grammar, Outcome)>,
}

impl Compiler {
    /// A matcher at the start of `grammar`. All who want the same grammar share one compilation, and its deadline.
    pub(crate) fn matcher(
        &self,
        grammar: &Grammar,
        time_max: Duration,
        compile: impl Fn(&Grammar) -> Result<Matcher, Error> + Clone + Send + 'static,
    ) -> Result<Matcher, Error> {
        let mut state = self.lock();
        let outcome = loop {
            if let Some(outcome) = state.take_kept(grammar) {
                break outcome;
            }
            let now = Instant::now();
            match state.running.iter().find(|(other, _)| other == grammar) {
                Some(&(_, deadline)) if deadline <= now => return Err(Error::TooSlow(time_max)),
                Some(&(_, deadline)) => {
                    let waited = self.0.finished.wait_timeout(state, deadline - now);
                    state = waited.unwrap_or_else(PoisonError::into_inner).0;
                }
                None if state.overdue(now) >= OVERDUE_MAX => return Err(Error::Busy),
                None => {
                    self.spawn(grammar.clone(), compile.clone())?;
                    state.running.push((grammar.clone(), now + time_max));
                }
            }
        };
        drop(state);
        // Plain clones share a lexer behind a lock, on which a step loop would wait for another thread's replay.
        outcome.map(|compiled| compiled.lock().unwrap_or_else(PoisonError::into_inner).deep_clone())
    }

    fn spawn(
        &self,
        grammar: Grammar,
        compile: impl FnOnce(&Grammar) -> Result<Matcher, Error> + Send + 'static,
    ) -> Result<(), Error> {
        let compiler = self.clone();
        let run = move || {
            let compiled = catch_unwind(AssertUnwindSafe(|| compile(&grammar)));
            let compiled = compiled.unwrap_or_else(|_| Err(Error::Invalid("the compiler failed".into())));
            compiler.lock().finish(grammar, compiled.map(|matcher| Arc::new(Mutex::new(matcher))));
            compiler.0.finished.notify_all();
        };
        let spawned = thread::Builder::new().name("grammar".into()).stack_size(STACK_BYTES).spawn(run);
        spawned.map(drop).map_err(|cause| Error::Stuck(format!("no thread to compile it on: {cause}")))
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn take_kept(&mut self, grammar: &Grammar) -> Option<Outcome> {
        let index = self.kept.iter().position(|(other, _)| other == grammar)?;
        self.kept.make_contiguous()[..=index].rotate_right(1);
        Some(self.kept[0].1.clone())
    }

    fn overdue(&self, now: Instant) -> usize {
        self.running.iter().filter(|(_, deadline)| *deadline <= now).count()
    }

    fn finish(&mut self, grammar: Grammar, outcome: Outcome) {
        self.running.retain(|(other, _)| *other != grammar);
        self.kept.push_front((grammar, outcome));
        self.kept.truncate(KEPT_MAX);
    }
}
