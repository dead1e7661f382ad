//! One sequence: its tokens, its pages, and its part in the current step.

use baton_cache::{PagePool, PageTable};
use baton_kernels::{Chunk, Decode, Sample};
use baton_mesh::{Fill, Finish, Generate, Output, Peer};
use baton_pages::{Filled, Fingerprint, PAGE_TOKENS, PageKey, Reserved, pages_for};

use crate::sampler::Sampler;

/// Admission leaves each running sequence this many pages to grow into. More would idle the pool on behalf of a
/// `max_tokens` that is seldom reached; fewer would admit sequences only to preempt them.
const HEADROOM_PAGES: usize = 2;

/// A sequence without pages.
pub(crate) struct Waiting {
    request: Generate,
    root: PageKey,
    /// The pages that could come from a cache: full ones before the last token, which is always computed.
    keys: Vec<PageKey>,
}

impl Waiting {
    pub(crate) fn new(request: Generate, fingerprint: &Fingerprint) -> Self {
        let root = PageKey::root(fingerprint, &request.salt);
        let keys = root.chain(&request.tokens[..(request.tokens.len() - 1) / PAGE_TOKENS * PAGE_TOKENS]);
        Self { request, root, keys }
    }

    /// Pins the cached prefix and reserves pages for the other tokens, if that leaves `headroom` pages over.
    pub(crate) fn reserve(&self, pool: &PagePool, headroom: usize) -> Option<(PageTable, Vec<Reserved>)> {
        let table = PageTable::from_cache(pool, self.root, &self.keys);
        let missing = table.missing(self.request.tokens.len());
        (pool.usage().available() >= missing + headroom).then_some(())?;
        Some((table, pool.reserve(missing)?))
    }
}

pub(crate) struct Sequence {
    /// Its tokens grow with the output.
    request: Generate,
    table: PageTable,
    sampler: Sampler,
    phase: Phase,
}

enum Phase {
    /// A source is filling its pages. `spare` is for the last token, if that starts a page.
    Pulling { spare: Vec<Reserved> },
    /// It has no part in the current step.
    Resting,
    /// The current step computes its positions up to `end`.
    Chunk { end: usize },
    /// The current step samples its next token.
    Decode,
}

impl Sequence {
    pub(crate) fn new(Waiting { request, .. }: Waiting, table: PageTable) -> Self {
        Self { sampler: Sampler::new(&request), request, table, phase: Phase::Resting }
    }

    pub(crate) fn source(&self) -> Option<Peer> {
        self.request.source
    }

    pub(crate) fn source_required(&self) -> bool {
        self.request.source_required
    }

    /// Positions whose rows are in place.
    pub(crate) fn cached(&self) -> usize {
        self.table.valid()
    }

    /// Positions before the last whose rows are not.
    pub(crate) fn unfilled(&self) -> usize {
        self.last() - self.table.valid()
    }

    pub(crate) fn is_pulling(&self) -> bool {
        matches!(self.phase, Phase::Pulling { .. })
    }

    fn last(&self) -> usize {
        self.request.tokens.len() - 1
    }

    /// The pages that admission should leave for this sequence.
    pub(crate) fn headroom(&self) -> usize {
        let held = if self.is_pulling() { pages_for(self.last() + 1) } else { self.table.pages().len() };
        // The final token is sampled but never cached.
        (pages_for(self.request.prompt_len + self.request.params.max_tokens - 1) - held).min(HEADROOM_PAGES)
    }

    /// Returns what to ask a source for, and those of the reserved `pages` that it will fill.
    pub(crate) fn start_pull(&mut self, fingerprint: Fingerprint, mut pages: Vec<Reserved>) -> (Fill, Vec<Reserved>) {
        self.phase = Phase::Pulling { spare: pages.split_off(self.table.missing(self.last())) };
        let Generate { tokens, salt, arrival_us, .. } = &self.request;
        let (tokens, skip_pages) = (tokens[..self.last()].to_vec(), self.table.pages().len());
        (Fill { fingerprint, tokens, skip_pages, salt: salt.clone(), arrival_us: *arrival_us }, pages)
    }

    pub(crate) fn commit(&mut self, pages: Vec<Filled>) {
        self.table.push_filled(pages, &self.request.tokens[..self.request.tokens.len() - 1]);
        self.end_pull();
    }

    pub(crate) fn fill_locally(&mut self, pages: Vec<Reserved>) {
        self.table.push_blank(pages);
        self.end_pull();
    }

    fn end_pull(&mut self) {
        if let Phase::Pulling { spare } = std::mem::replace(&mut self.phase, Phase::Resting) {
            self.table.push_blank(spare);
        }
    }

    /// Makes sure of a page for the last token.
    pub(crate) fn grow(&mut self) -> bool {
        self.is_pulling() || self.table.grow(self.request.tokens.len())
    }

    pub(crate) fn plan_decode(&mut self, vocab: usize) -> Option<Decode> {
        let position = self.last();
        (self.unfilled() == 0 && self.table.missing(position + 1) == 0).then(|| {
            self.phase = Phase::Decode;
            let sampling = self.sampler.next(&self.request, vocab);
            Decode { token: self.request.tokens[position], position, pages: self.table.ids(position + 1), sampling }
        })
    }

    pub(crate) fn plan_chunk(&mut self, budget: &mut usize) -> Option<Chunk> {
        let (start, len) = (self.table.valid(), self.unfilled().min(*budget));
        (len > 0 && !self.is_pulling()).then(|| {
            let end = start + len;
            *budget -= len;
            self.phase = Phase::Chunk { end };
            Chunk { tokens: self.request.tokens[start..end].to_vec(), start, pages: self.table.ids(end) }
        })
    }

    /// Takes its share of a finished step: the next of `samples`, if it decoded.
    pub(crate) fn complete(&mut self, samples: &mut impl Iterator<Item = Sample>) -> Option<Output> {
        let tokens = &mut self.request.tokens;
        let (end, sample) = match self.phase {
            Phase::Pulling { .. } | Phase::Resting => return None,
            Phase::Chunk { end } => (end, None),
            Phase::Decode => (tokens.len(), samples.next()),
        };
        self.phase = Phase::Resting;
        self.table.advance(&tokens[..end]);
        let Sample { token, logprob, top } = sample?;
        tokens.push(token);
        self.sampler.count(token);
        Some(Output { position: end, token, logprob, top })
    }

    /// Whether the token just sampled ends the sequence. A stop token wins over the length.
    pub(crate) fn finish(&self) -> Option<Finish> {
        let Generate { tokens, prompt_len, params, .. } = &self.request;
        if params.stop_tokens.contains(&tokens[self.last()]) {
            return Some(Finish::Stop);
        }
        (tokens.len() - prompt_len >= params.max_tokens).then_some(Finish::Length)
    }
}
