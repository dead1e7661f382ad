//! Keeps the latest compiled grammars, so that the choices of a request, and requests that are alike, compile once.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, PoisonError};

use baton_mesh::Grammar;
use llguidance::Matcher;

use crate::Error;

/// A grammar at the limits takes tens of megabytes.
pub(crate) const KEPT_MAX: usize = 8;

/// Locked while it is compiled, so only those who want the same grammar wait.
type Slot = Arc<Mutex<Option<Matcher>>>;

/// The most recently used comes first.
#[derive(Default)]
pub(crate) struct Cache(Mutex<VecDeque<(Grammar, Slot)>>);

impl Cache {
    /// A matcher at the start of `grammar`. A failure is not kept.
    pub(crate) fn matcher(
        &self,
        grammar: &Grammar,
        compile: impl FnOnce() -> Result<Matcher, Error>,
    ) -> Result<Matcher, Error> {
        let slot = self.slot(grammar);
        let mut kept = slot.lock().unwrap_or_else(PoisonError::into_inner);
        let compiled = kept.take().map_or_else(compile, Ok)?;
        // Plain clones share a lexer behind a lock, on which a step loop would wait for another thread's replay.
        Ok(kept.insert(compiled).deep_clone())
    }

    fn slot(&self, grammar: &Grammar) -> Slot {
        let mut entries = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let found = entries.iter().position(|(other, _)| other == grammar).and_then(|index| entries.remove(index));
        let (grammar, slot) = found.unwrap_or_else(|| (grammar.clone(), Slot::default()));
        entries.push_front((grammar, slot.clone()));
        entries.truncate(KEPT_MAX);
        slot
    }
}
