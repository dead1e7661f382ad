//! One fill: its tokens, its pages, and how far each has come.

use std::collections::VecDeque;

use baton_cache::{PageTable, PendingPages};
use baton_pages::{Filled, PAGE_TOKENS, Reserved, Token};
use baton_protocol::{Fill, Holder, Namespace, Outcome, Refusal};
use baton_worker::{Batch, Context, PrefixLoad, Supply, Wanted};

pub(crate) struct Job {
    /// The fill's tokens, and the one after them.
    tokens: Vec<Token>,
    namespace: Namespace,
    holder: Option<Holder>,
    pub table: PageTable,
    /// Positions that needed no computing, once every tier has had its turn.
    cached_tokens: Option<usize>,
    /// Pages that the receiver had already, or has been supplied with.
    supplied: usize,
    /// The steps in flight that have a chunk of it, oldest first.
    chunks: VecDeque<Chunk>,
}

struct Chunk {
    step: u64,
    /// Its place in the step's outcome.
    index: usize,
    end: usize,
}

impl Job {
    pub(crate) fn new(context: &Context, fill: Fill) -> Self {
        let (tokens, Fill { namespace, holder, skip_pages, .. }) = (fill.tokens_and_next(), fill);
        let table = PageTable::empty(&context.pages, namespace.chain(&context.fingerprint, &tokens));
        Self { tokens, namespace, holder, table, cached_tokens: None, supplied: skip_pages, chunks: VecDeque::new() }
    }

    fn len(&self) -> usize {
        self.tokens.len() - 1
    }

    pub(crate) fn unfilled(&self) -> usize {
        self.len() - self.table.valid()
    }

    /// Positions that are in place or in flight.
    fn planned(&self) -> usize {
        self.chunks.back().map_or(self.table.valid(), |chunk| chunk.end)
    }

    pub(crate) fn unplanned(&self) -> usize {
        self.len() - self.planned()
    }

    pub(crate) fn missing_pages(&self) -> usize {
        self.table.missing(self.len())
    }

    pub(crate) fn is_computing(&self) -> bool {
        self.cached_tokens.is_some()
    }

    pub(crate) fn has_elsewhere_to_look(&self, context: &Context) -> bool {
        context.tiers.may_have_more(&self.table) || context.holder_of_more(&self.table, self.holder).is_some()
    }

    /// Takes the rest of its pages. It starts to compute at once, unless there is a prefix to look for first.
    pub(crate) fn load_prefix(&mut self, context: &Context, pages: Vec<Reserved>) -> Option<PrefixLoad> {
        let wanted = Wanted { tokens: &self.tokens, namespace: &self.namespace, holder: self.holder };
        PrefixLoad::new(context, &self.table, wanted, pages).map_err(|pages| self.start_computing(pages)).ok()
    }

    pub(crate) fn prefix_loaded(&mut self, pending: PendingPages) {
        let blank = pending.finish(&mut self.table);
        self.start_computing(blank);
    }

    fn start_computing(&mut self, blank: Vec<Reserved>) {
        self.table.push_blank(blank);
        self.cached_tokens = Some(self.table.valid());
    }

    pub(crate) fn plan_chunk(&mut self, step: u64, budget: &mut usize, batch: &mut Batch) {
        let (start, len) = (self.planned(), self.unplanned().min(*budget));
        if len > 0 {
            *budget -= len;
            let index = batch.push_chunk(&self.tokens, start..start + len, &mut self.table, None);
            self.chunks.push_back(Chunk { step, index, end: start + len });
        }
    }

    /// Takes its share of a finished step, and returns its last supply if it is over.
    pub(crate) fn complete(&mut self, step: u64, outcome: &Outcome) -> Option<Supply> {
        let chunk = self.chunks.pop_front_if(|chunk| chunk.step == step)?;
        if outcome.sequences[chunk.index].non_finite {
            // Pages that have left already are never committed without a `Done`.
            return Some(Supply::Refused(Refusal::NonFinite));
        }
        self.table.advance(chunk.end);
        self.done()
    }

    /// Claims the pages, not supplied yet, that have no row left to compute after the steps in flight.
    pub(crate) fn newly_final(&mut self) -> Option<Vec<Filled>> {
        let end = if self.unplanned() == 0 { self.table.pages().len() } else { self.planned() / PAGE_TOKENS };
        let pages = self.table.pages().get(self.supplied..end).filter(|pages| !pages.is_empty())?;
        self.supplied = end;
        Some(pages.iter().map(Filled::pin).collect())
    }

    pub(crate) fn done(&self) -> Option<Supply> {
        self.cached_tokens.filter(|_| self.unfilled() == 0).map(|cached_tokens| Supply::Done { cached_tokens })
    }
}
