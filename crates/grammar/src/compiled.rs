//! A compiled grammar, which all of its sequences share.
//!
//! llguidance builds its lexer's automaton as masks need it. Sharing that saves each sequence the work and the memory.
//! It only ever grows, and going over a limit spoils it for good, so it is a cache: it can be retired at any time, and
//! each sequence then replays its output on the next one.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, mpsc};

use llguidance::TokenParser;

use crate::lock;
use crate::masks::Job;
use crate::memory::{Charge, Memory};

/// What masks may add to one lexer. While grammars' memory is full, the second applies.
const LEARNT_BYTES_MAX: usize = 32 << 20;
const LEARNT_BYTES_MAX_WHEN_FULL: usize = 2 << 20;

pub(crate) struct Compiled {
    /// As it was compiled. It is only ever copied.
    pristine: Mutex<TokenParser>,
    lexer: Mutex<Arc<Lexer>>,
    /// Set once a mask over the whole vocabulary has proved too costly, even on a new lexer.
    pub(crate) spells_out: AtomicBool,
    /// Started by the first sequence that needs it.
    pub(crate) mask_thread: Mutex<Option<mpsc::Sender<Job>>>,
    pub(crate) memory: Memory,
    pub(crate) charge: Charge,
}

pub(crate) struct Lexer {
    /// At the grammar's start. Its plain clones share the automaton, behind a lock.
    start: Mutex<TokenParser>,
    learnt_bytes: AtomicUsize,
    retired: AtomicBool,
    charge: Charge,
}

impl Compiled {
    /// `rule_bytes` is an estimate for all but the lexer.
    pub(crate) fn new(mut parser: TokenParser, rule_bytes: usize, memory: &Memory) -> Self {
        parser.start_without_prompt();
        let (lexer, charge) = (Lexer::new(&parser, memory), memory.charge(rule_bytes + lexer_bytes(&parser)));
        Self {
            pristine: parser.into(),
            lexer: lexer.into(),
            spells_out: false.into(),
            mask_thread: None.into(),
            memory: memory.clone(),
            charge,
        }
    }

    pub(crate) fn lexer(&self) -> Arc<Lexer> {
        let mut lexer = lock(&self.lexer);
        if lexer.is_retired() {
            *lexer = self.new_lexer();
        }
        Arc::clone(&lexer)
    }

    /// One that no other sequence knows of. It has no limits until it makes its first mask.
    pub(crate) fn new_lexer(&self) -> Arc<Lexer> {
        Lexer::new(&lock(&self.pristine), &self.memory)
    }

    pub(crate) fn share(&self, lexer: &Arc<Lexer>) {
        std::mem::replace(&mut *lock(&self.lexer), Arc::clone(lexer)).retire();
    }
}

impl Lexer {
    fn new(pristine: &TokenParser, memory: &Memory) -> Arc<Self> {
        let (start, charge) = (pristine.deep_clone().into(), memory.charge(lexer_bytes(pristine)));
        Arc::new(Self { start, learnt_bytes: 0.into(), retired: false.into(), charge })
    }

    pub(crate) fn start(&self) -> TokenParser {
        lock(&self.start).clone()
    }

    pub(crate) fn retire(&self) {
        self.retired.store(true, Ordering::Relaxed);
    }

    pub(crate) fn is_retired(&self) -> bool {
        self.retired.load(Ordering::Relaxed)
    }

    /// Makes a mask, and retires the lexer if that leaves it too large. What the output itself needs does not count,
    /// since the next lexer would need that too.
    pub(crate) fn learning<T>(
        &self,
        parser: &mut TokenParser,
        memory: &Memory,
        mask: impl FnOnce(&mut TokenParser) -> T,
    ) -> T {
        let before = lexer_bytes(parser);
        let outcome = mask(parser);
        let after = lexer_bytes(parser);
        self.charge.grow_to(after);
        let learnt = self.learnt_bytes.fetch_add(after - before, Ordering::Relaxed) + after - before;
        if learnt > if memory.is_full() { LEARNT_BYTES_MAX_WHEN_FULL } else { LEARNT_BYTES_MAX } {
            self.retire();
        }
        outcome
    }
}

fn lexer_bytes(parser: &TokenParser) -> usize {
    parser.parser.lexer_stats().num_bytes
}
