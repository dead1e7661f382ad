//! Compiles each grammar on a thread of its own, and keeps those that are in use and the latest others, so that
//! requests that are alike share one.
//!
//! Nothing can interrupt llguidance while it compiles. So at the deadline only its callers give up, and the thread goes
//! on to the end that `limits` ensures. While too many such threads run, no new one starts.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use baton_protocol::Grammar;

use crate::compiled::Compiled;
use crate::{Error, lock};

/// Grammars that are kept though no sequence uses them.
pub(crate) const UNUSED_MAX: usize = 8;
/// Threads past their deadline at which new grammars are turned away. Callers limit how many others there are.
pub(crate) const OVERDUE_MAX: usize = 2;
/// A grammar up to this size is taken even when memory is full, so that large ones cannot keep ordinary ones out.
pub(crate) const SMALL_BYTES: usize = 512 << 10;
/// llguidance recurses once for each level and each property of a schema. Only the part that it uses is touched.
const STACK_BYTES: usize = 64 << 20;

type Outcome = Result<Arc<Compiled>, Error>;

#[derive(Clone, Default)]
pub(crate) struct Compiler(Arc<Shared>);

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    finished: Condvar,
}

#[derive(Default)]
struct State {
    running: Vec<Arc<Compilation>>,
    /// The most recently used comes first.
    kept: VecDeque<(Grammar, Outcome)>,
}

struct Compilation {
    grammar: Grammar,
    deadline: Instant,
    outcome: OnceLock<Outcome>,
}

impl Compiler {
    /// All who want the same grammar share one compilation, and its deadline.
    pub(crate) fn get(
        &self,
        grammar: &Grammar,
        time_max: Duration,
        compile: impl FnOnce(&Grammar) -> Result<Compiled, Error> + Send + 'static,
    ) -> Outcome {
        let (mut state, now) = (lock(&self.0.state), Instant::now());
        if let Some(outcome) = state.use_kept(grammar) {
            return outcome;
        }
        let compilation = match state.running.iter().find(|running| running.grammar == *grammar) {
            Some(running) => Arc::clone(running),
            None if state.overdue(now) >= OVERDUE_MAX => return Err(Error::Busy),
            None => {
                let (grammar, deadline) = (grammar.clone(), now + time_max);
                let compilation = Arc::new(Compilation { grammar, deadline, outcome: OnceLock::new() });
                self.spawn(Arc::clone(&compilation), compile)?;
                state.running.push(Arc::clone(&compilation));
                compilation
            }
        };
        let time_left = compilation.deadline.saturating_duration_since(now);
        let waited = self.0.finished.wait_timeout_while(state, time_left, |_| compilation.outcome.get().is_none());
        let _state = waited.unwrap_or_else(PoisonError::into_inner);
        compilation.outcome.get().cloned().unwrap_or(Err(Error::TooSlow(time_max)))
    }

    fn spawn(
        &self,
        compilation: Arc<Compilation>,
        compile: impl FnOnce(&Grammar) -> Result<Compiled, Error> + Send + 'static,
    ) -> Result<(), Error> {
        let shared = Arc::clone(&self.0);
        let run = move || {
            let compiled = catch_unwind(AssertUnwindSafe(|| compile(&compilation.grammar)));
            let compiled = compiled.unwrap_or_else(|_| Err(Error::Invalid("the compiler failed".into())));
            let mut state = lock(&shared.state);
            state.running.retain(|running| !Arc::ptr_eq(running, &compilation));
            compilation.outcome.get_or_init(|| state.keep(&compilation.grammar, compiled.map(Arc::new)));
            // Before anyone wakes, since a grammar counts as in use for as long as this refers to it.
            drop(compilation);
            shared.finished.notify_all();
        };
        let spawned = thread::Builder::new().name("grammar".into()).stack_size(STACK_BYTES).spawn(run);
        spawned.map(drop).map_err(|cause| Error::Stuck(format!("no thread to compile it on: {cause}")))
    }
}

impl State {
    fn use_kept(&mut self, grammar: &Grammar) -> Option<Outcome> {
        let index = self.kept.iter().position(|(other, _)| other == grammar)?;
        self.kept.make_contiguous()[..=index].rotate_right(1);
        let outcome = self.kept[0].1.clone();
        let is_full = outcome.as_ref().is_ok_and(|compiled| compiled.memory.is_full());
        self.keep_unused(if is_full { 0 } else { UNUSED_MAX });
        Some(outcome)
    }

    fn overdue(&self, now: Instant) -> usize {
        self.running.iter().filter(|running| running.deadline <= now).count()
    }

    /// Drops all but the latest `unused_max` of the grammars that no sequence uses.
    fn keep_unused(&mut self, unused_max: usize) {
        let mut unused = 0;
        self.kept.retain(|(_, kept)| {
            let is_in_use = kept.as_ref().is_ok_and(|compiled| Arc::strong_count(compiled) > 1);
            unused += usize::from(!is_in_use);
            is_in_use || unused <= unused_max
        });
    }

    /// Makes room for a new grammar and keeps it, or turns it away.
    fn keep(&mut self, grammar: &Grammar, outcome: Outcome) -> Outcome {
        let is_full = || outcome.as_ref().is_ok_and(|compiled| compiled.memory.is_full());
        self.keep_unused(if is_full() { 0 } else { UNUSED_MAX - 1 });
        if is_full() && outcome.as_ref().is_ok_and(|compiled| compiled.charge.bytes() > SMALL_BYTES) {
            return Err(Error::Busy);
        }
        self.kept.push_front((grammar.clone(), outcome.clone()));
        outcome
    }
}
