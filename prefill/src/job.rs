//! One fill: its tokens, its pages, and how far each has come.

use std::collections::VecDeque;

use baton_cache::{PageTable, PendingPages};
use baton_pages::{Filled, PAGE_TOKENS, Reserved, Token};
use baton_protocol::{Fill, Holder, Namespace, Outcome, Output, Refusal};
use baton_scheduler::{Admissible, Batch, Context, Embeddings, Owner, PrefixLoad, Supply, Wanted};

pub(crate) struct FillJob {
    /// The fill's tokens, and the one after them.
    tokens: Vec<Token>,
    namespace: Namespace,
    pub embeddings: Embeddings,
    holder: Option<Holder>,
    owner: Owner,
    /// Whether it was admitted ahead of a fill whose turn came first.
    pub has_passed: bool,
    table: PageTable,
    /// How many alternatives to report, if its tokens are to be scored.
    top_logprobs: Option<usize>,
    scores: Vec<Output>,
    wants_snapshot: bool,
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

impl FillJob {
    pub(crate) fn new(context: &Context, fill: Fill) -> Self {
        let tokens = fill.tokens_and_next();
        Self {
            table: PageTable::empty(&context.pages, fill.namespace.chain(&context.fingerprint, &tokens, &fill.media)),
            embeddings: Embeddings::new(&fill.media),
            owner: Owner::new(&fill.namespace, fill.priority, fill.arrival_us),
            has_passed: false,
            tokens,
            namespace: fill.namespace,
            holder: fill.holder,
            top_logprobs: fill.prompt_logprobs,
            scores: Vec::new(),
            wants_snapshot: fill.snapshot,
            cached_tokens: None,
            supplied: fill.skip_pages,
            chunks: VecDeque::new(),
        }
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

    fn unplanned(&self) -> usize {
        self.len() - self.planned()
    }

    /// Positions that the next steps could compute.
    pub(crate) fn computable(&self) -> usize {
        if self.cached_tokens.is_some() { self.unplanned().min(self.embeddings.ready_from(self.planned())) } else { 0 }
    }

    /// The images that it must now ask for.
    pub(crate) fn images_to_ask_for(&mut self) -> Vec<usize> {
        if self.cached_tokens.is_none() || self.unplanned() == 0 {
            return Vec::new();
        }
        self.embeddings.look_ahead(self.planned()..self.len())
    }

    /// The most of those that one step may take.
    pub(crate) fn chunk_max(&self) -> usize {
        self.computable().min(self.table.chunk_max(self.planned()))
    }

    /// Lets go of cached pages that no snapshot covers, unless one may yet be found.
    pub(crate) fn settle(&mut self, context: &Context) {
        if !self.has_elsewhere_to_look(context) {
            self.table.rewind(self.table.valid());
        }
    }

    /// False if it gave up such pages after its admission, and there is no room to compute them again.
    pub(crate) fn has_pages(&mut self) -> bool {
        self.table.grow(self.len())
    }

    /// Whether it may share steps with a running fill, rather than wait for it.
    pub(crate) fn may_pass(&self, running: &Self) -> bool {
        self.owner.tenant != running.owner.tenant
            || self.owner.priority < running.owner.priority
            || 2 * self.unplanned() <= running.unplanned()
    }

    pub(crate) fn has_elsewhere_to_look(&self, context: &Context) -> bool {
        let has_holder = context.holder_of_more(&self.table, self.holder).is_some();
        self.uses_cache() && (has_holder || context.tiers.may_have_more(&self.table))
    }

    /// Takes the rest of its pages. It starts to compute at once, unless there is a prefix to look for first.
    pub(crate) fn load_prefix(&mut self, context: &Context, pages: Vec<Reserved>) -> Option<PrefixLoad> {
        if !self.uses_cache() {
            self.start_computing(pages);
            return None;
        }
        let wanted = Wanted {
            tokens: &self.tokens,
            namespace: &self.namespace,
            media: self.embeddings.media(),
            holder: self.holder,
        };
        PrefixLoad::new(context, &self.table, wanted, pages).map_err(|pages| self.start_computing(pages)).ok()
    }

    pub(crate) fn prefix_loaded(&mut self, pending: PendingPages) {
        let blank = pending.finish(&mut self.table);
        self.start_computing(blank);
    }

    fn start_computing(&mut self, blank: Vec<Reserved>) {
        self.table.rewind(self.table.valid());
        self.table.push_blank(blank);
        self.cached_tokens = Some(self.table.valid());
    }

    pub(crate) fn plan_chunk(&mut self, step: u64, rows: usize, batch: &mut Batch) {
        let start = self.planned();
        let index =
            batch.push_chunk(&self.tokens, &self.embeddings, start..start + rows, &mut self.table, self.top_logprobs);
        self.chunks.push_back(Chunk { step, index, end: start + rows });
    }

    /// Takes its share of a finished step, and returns its last supplies if it is over.
    pub(crate) fn complete(&mut self, step: u64, outcome: &Outcome) -> Option<Vec<Supply>> {
        let chunk = self.chunks.pop_front_if(|chunk| chunk.step == step)?;
        let computed = &outcome.sequences[chunk.index];
        if computed.non_finite {
            // Pages that have left already are never committed without a `Done`.
            return Some(vec![Supply::Refused(Refusal::NonFinite)]);
        }
        let samples = (self.table.valid() + 1..).zip(&computed.samples);
        self.scores.extend(samples.map(|(position, sample)| sample.output(position)));
        self.table.advance(chunk.end);
        self.finish()
    }

    /// Claims the pages, not supplied yet, that have no row left to compute after the steps in flight.
    pub(crate) fn newly_final(&mut self) -> Option<Vec<Filled>> {
        let end = if self.unplanned() == 0 { self.table.pages().len() } else { self.planned() / PAGE_TOKENS };
        let pages = self.table.pages().get(self.supplied..end).filter(|pages| !pages.is_empty())?;
        self.supplied = end;
        Some(pages.iter().map(Filled::pin).collect())
    }

    /// Its last supplies, once it has nothing left to compute.
    pub(crate) fn finish(&mut self) -> Option<Vec<Supply>> {
        let cached_tokens = self.cached_tokens.filter(|_| self.unfilled() == 0)?;
        let mut supplies = Vec::new();
        if let Some(snapshot) = self.table.finish_state().filter(|_| self.wants_snapshot) {
            supplies.push(Supply::Pages(vec![snapshot]));
        }
        if !self.scores.is_empty() {
            supplies.push(Supply::Scores(std::mem::take(&mut self.scores)));
        }
        supplies.push(Supply::Done { cached_tokens });
        Some(supplies)
    }
}

impl Admissible for FillJob {
    fn owner(&self) -> Owner {
        self.owner
    }

    fn table(&mut self) -> &mut PageTable {
        &mut self.table
    }

    fn uses_cache(&self) -> bool {
        self.top_logprobs.is_none()
    }

    fn leads(&self, waiting: &Self) -> bool {
        self.table.leads(&waiting.table)
    }

    fn missing_pages(&self) -> usize {
        self.table.missing(self.len())
    }
}
