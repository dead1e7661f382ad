//! One sequence: its tokens, its pages, and its part in the current step.

use baton_cache::{PagePool, PageTable};
use baton_grammar::Matcher;
use baton_kernels::{Chunk, Decode, Sample, Sampling};
use baton_mesh::{Fill, Finish, Generate, Output, Peer, Progress};
use baton_pages::{Filled, Fingerprint, PAGE_TOKENS, PageKey, Reserved, Token, pages_for};
use baton_worker::{Pull, Received};

use crate::sampler::{self, Sampler};

/// Admission leaves each running sequence this many pages to grow into. More would idle the pool on behalf of a
/// `max_tokens` that is seldom reached; fewer would admit sequences only to preempt them.
const HEADROOM_PAGES: usize = 2;

/// The tokens whose pages could be shared: full ones before the last token, which is always computed.
pub(crate) fn shareable(tokens: &[Token]) -> &[Token] {
    &tokens[..tokens.len().saturating_sub(1) / PAGE_TOKENS * PAGE_TOKENS]
}

/// How many alternatives to report for the prompt's own tokens, if that is wanted and still to be done.
fn scoring(request: &Generate) -> Option<usize> {
    request.params.prompt_logprobs.filter(|_| request.tokens.len() == request.prompt_len)
}

/// A sequence without pages.
pub(crate) struct Waiting {
    pub request: Generate,
    matcher: Option<Box<Matcher>>,
    root: PageKey,
    keys: Vec<PageKey>,
}

impl Waiting {
    pub(crate) fn new(request: Generate, matcher: Option<Box<Matcher>>, fingerprint: &Fingerprint) -> Self {
        let root = PageKey::root(fingerprint, &request.salt);
        // A cached page has no logits, so a prompt that is scored is computed whole.
        let keys = if scoring(&request).is_some() { Vec::new() } else { root.chain(shareable(&request.tokens)) };
        Self { request, matcher, root, keys }
    }

    pub(crate) fn cached_prefix(&self, pool: &PagePool) -> PageTable {
        PageTable::from_cache(pool, self.root, &self.keys)
    }
}

pub(crate) struct Sequence {
    /// Its tokens grow with the output.
    request: Generate,
    root: PageKey,
    table: PageTable,
    sampler: Sampler,
    phase: Phase,
    /// Whether its router has been told that it can move.
    offered: bool,
    pub paused: bool,
}

enum Phase {
    /// A source is filling its pages. `spare` is for the last token, if that starts a page.
    Pulling { spare: Vec<Reserved> },
    /// It has no part in the current step.
    Resting,
    /// The current step computes its positions up to `end`.
    Chunk { end: usize },
    /// Likewise, but as decodes, which give the logprob of each next token.
    Score { end: usize },
    /// The current step samples its next token.
    Decode,
}

impl Sequence {
    pub(crate) fn new(Waiting { request, matcher, root, .. }: Waiting, table: PageTable) -> Self {
        Self {
            sampler: Sampler::new(&request, matcher),
            request,
            root,
            table,
            phase: Phase::Resting,
            offered: false,
            paused: false,
        }
    }

    pub(crate) fn request(&self) -> &Generate {
        &self.request
    }

    /// Positions before the last whose rows are not in place.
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

    pub(crate) fn source_worth_asking(&self, local_prefill_tokens: usize) -> Option<Peer> {
        let short_tail = self.table.valid() > 0 && self.unfilled() <= local_prefill_tokens && !self.request.moved;
        self.request.source.filter(|_| self.unfilled() > 0 && !short_tail && scoring(&self.request).is_none())
    }

    pub(crate) fn start_pull(&mut self, source: Peer, fingerprint: Fingerprint, mut pages: Vec<Reserved>) -> Pull {
        self.phase = Phase::Pulling { spare: pages.split_off(self.table.missing(self.last())) };
        let Generate { tokens, salt, arrival_us, .. } = &self.request;
        let (tokens, skip_pages) = (tokens[..self.last()].to_vec(), self.table.pages().len());
        Pull {
            source,
            pages,
            fill: Fill { skip_pages, salt: salt.clone(), arrival_us: *arrival_us, ..Fill::new(fingerprint, tokens) },
        }
    }

    pub(crate) fn commit(&mut self, Received { pages, cached_tokens }: Received) -> Progress {
        self.table.push_filled(pages, &self.request.tokens[..self.request.tokens.len() - 1]);
        self.started(cached_tokens, true)
    }

    pub(crate) fn fill_locally(&mut self, pages: Vec<Reserved>) -> Progress {
        self.table.push_blank(pages);
        self.started(self.table.valid(), false)
    }

    fn started(&mut self, cached_tokens: usize, pulled: bool) -> Progress {
        if let Phase::Pulling { spare } = std::mem::replace(&mut self.phase, Phase::Resting) {
            self.table.push_blank(spare);
        }
        Progress::Started { cached_tokens, pulled }
    }

    /// True once: when it is first asked with every row in place that another worker would need.
    pub(crate) fn offer_once(&mut self) -> bool {
        self.unfilled() == 0 && !std::mem::replace(&mut self.offered, true)
    }

    /// Claims the pages that `fill` asks for, if this sequence has them.
    pub(crate) fn pages_for(&self, fill: &Fill) -> Option<Vec<Filled>> {
        let has = fill.salt == self.request.salt && self.request.tokens[..self.table.valid()].starts_with(&fill.tokens);
        has.then(|| self.table.pages()[fill.skip_pages..pages_for(fill.tokens.len())].iter().map(Filled::pin).collect())
    }

    /// Whether preempting it would free a page. A pull's pages are in its task's hands until they have landed.
    pub(crate) fn can_yield(&self) -> bool {
        !self.is_pulling() && !self.table.pages().is_empty()
    }

    /// Gives up its pages but stays, to compute them again once there is room for all.
    pub(crate) fn evict(&mut self) {
        self.table.clear(self.root);
    }

    /// Makes sure of a page for every token.
    pub(crate) fn grow(&mut self) -> bool {
        self.is_pulling() || self.paused || self.table.grow(self.request.tokens.len())
    }

    /// Adds its rows: one to generate, or to score a prompt one and as many as there are `spare_slots`.
    pub(crate) fn plan_decodes(&mut self, vocab: usize, spare_slots: &mut usize, rows: &mut Vec<Decode>) {
        let (tokens, start) = (&self.request.tokens, self.table.valid());
        if self.paused || self.table.missing(tokens.len()) > 0 {
            return;
        }
        let row = |position, sampling: Sampling| Decode {
            token: tokens[position],
            position,
            pages: self.table.ids(position + 1),
            sampling,
        };
        if self.unfilled() == 0 {
            let Some(sampling) = self.sampler.next(&self.request, vocab) else { return };
            rows.push(row(start, sampling));
            self.phase = Phase::Decode;
        } else if let Some(top_logprobs) = scoring(&self.request) {
            let end = start + self.unfilled().min(1 + *spare_slots);
            *spare_slots -= end - start - 1;
            rows.extend(
                (start..end).map(|position| row(position, sampler::forced(tokens[position + 1], top_logprobs))),
            );
            self.phase = Phase::Score { end };
        }
    }

    pub(crate) fn plan_chunk(&mut self, budget: &mut usize) -> Option<Chunk> {
        let (start, len) = (self.table.valid(), self.unfilled().min(*budget));
        let has_pages = self.table.missing(self.request.tokens.len()) == 0;
        (len > 0 && has_pages && !self.paused && matches!(self.phase, Phase::Resting)).then(|| {
            let end = start + len;
            *budget -= len;
            self.phase = Phase::Chunk { end };
            Chunk { tokens: self.request.tokens[start..end].to_vec(), start, pages: self.table.ids(end) }
        })
    }

    /// Takes its share of a finished step's `samples`, and says what there is to report.
    pub(crate) fn complete(&mut self, samples: &mut impl Iterator<Item = Sample>) -> Option<Progress> {
        let output = |(position, Sample { token, logprob, top })| Output { position, token, logprob, top };
        let start = self.table.valid();
        let (end, progress) = match self.phase {
            Phase::Pulling { .. } | Phase::Resting => return None,
            Phase::Chunk { end } => (end, None),
            Phase::Score { end } => (end, Some(Progress::Prompt((start + 1..=end).zip(samples).map(output).collect()))),
            Phase::Decode => {
                let sample = samples.next()?;
                self.request.tokens.push(sample.token);
                self.sampler.accept(sample.token);
                (start + 1, Some(Progress::Token(output((start + 1, sample)))))
            }
        };
        self.phase = Phase::Resting;
        self.table.advance(&self.request.tokens[..end]);
        progress
    }

    /// Its last reply, once it has one. A stop token wins over the length.
    pub(crate) fn ending(&self) -> Option<Progress> {
        let Generate { tokens, prompt_len, params, .. } = &self.request;
        let output = &tokens[*prompt_len..];
        if output.last().is_some_and(|token| params.stop_tokens.contains(token)) {
            return Some(Progress::Finished(Finish::Stop));
        }
        let by_grammar = self.sampler.ending().filter(|_| self.unfilled() == 0);
        by_grammar.or((output.len() >= params.max_tokens).then_some(Progress::Finished(Finish::Length)))
    }
}
