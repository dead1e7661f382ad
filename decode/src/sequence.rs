//! One sequence: its tokens, its pages, and where the missing ones come from.

use std::collections::VecDeque;

use baton_cache::{PageTable, PendingPages};
use baton_grammar::Masks;
use baton_pages::{Filled, PAGE_TOKENS, Reserved, pages_for};
use baton_protocol::{Fill, Finish, Generate, Holder, Peer, Progress, Refusal, SCORES_PER_MESSAGE};
use baton_scheduler::{Admissible, Context, Embeddings, Owner, PrefixLoad, Pull, Received, Wanted};

use crate::rows::Part;
use crate::sampler::Sampler;

/// Admission leaves each running sequence this many pages to grow into. More would idle the pool on behalf of a
/// `max_tokens` that is seldom reached; fewer would admit sequences only to preempt them.
const HEADROOM_PAGES: usize = 2;

pub(crate) struct Sequence {
    /// Its tokens grow with the output, and its drafts are those that the next step will verify.
    pub request: Generate,
    owner: Owner,
    pub table: PageTable,
    pub sampler: Sampler,
    pub embeddings: Embeddings,
    phase: Phase,
    /// What it still wants of the steps in flight, oldest first.
    pub parts: VecDeque<Part>,
    /// Whether its router has been told that it can move.
    offered: bool,
    pub paused: bool,
    /// A step has computed NaN or infinity for it. Those rows never become valid, so they are never shared.
    pub non_finite: bool,
}

enum Phase {
    /// The tiers have its blank pages, to fill what they can.
    LoadingPrefix,
    /// A source is filling its pages. `spare` is for the last token, if that starts a page.
    Pulling { spare: Vec<Reserved> },
    /// Its pages are its own, and steps compute what they lack.
    Stepping,
}

impl Sequence {
    /// It has no pages yet.
    pub(crate) fn new(context: &Context, request: Generate, masks: Option<Box<Masks>>) -> Self {
        let chain = request.namespace.chain(&context.fingerprint, &request.tokens, &request.params.media);
        let table = PageTable::empty(&context.pages, chain);
        let sampler = Sampler::new(&request, masks);
        Self {
            owner: Owner::new(&request.namespace, request.priority, request.arrival_us),
            embeddings: Embeddings::new(&request.params.media),
            request,
            table,
            sampler,
            phase: Phase::Stepping,
            parts: VecDeque::new(),
            offered: false,
            paused: false,
            non_finite: false,
        }
    }

    /// How many alternatives to report for the prompt's own tokens, if that is wanted and still to be done. A cached
    /// page has no logits, so such a prompt is computed whole.
    pub(crate) fn scoring(&self) -> Option<usize> {
        self.request.params.prompt_logprobs.filter(|_| self.request.tokens.len() == self.request.prompt_len)
    }

    /// Positions before the last whose rows are not in place.
    pub(crate) fn unfilled(&self) -> usize {
        self.last() - self.table.valid()
    }

    /// Whether its blank pages are in its task's hands.
    pub(crate) fn is_fetching(&self) -> bool {
        matches!(self.phase, Phase::LoadingPrefix | Phase::Pulling { .. })
    }

    pub(crate) fn last(&self) -> usize {
        self.request.tokens.len() - 1
    }

    /// The positions that a source fills. With state they end at a page boundary, and the rest are computed here.
    fn fill_len(&self) -> usize {
        match self.table.has_state() {
            false => self.last(),
            true if self.request.moved => self.last_snapshot(),
            true => self.last() / PAGE_TOKENS * PAGE_TOKENS,
        }
    }

    /// Where a running sequence has its latest snapshot. One is taken by the step that starts at a boundary.
    fn last_snapshot(&self) -> usize {
        self.last().saturating_sub(1) / PAGE_TOKENS * PAGE_TOKENS
    }

    /// The most positions that it can come to cache. The final token is sampled but never cached.
    pub(crate) fn positions_max(&self) -> usize {
        self.request.prompt_len + self.request.params.max_tokens - 1
    }

    /// Sends `pages` round the tiers, or hands them back if that is of no use.
    pub(crate) fn load_prefix(
        &mut self,
        context: &Context,
        tail: usize,
        pages: Vec<Reserved>,
    ) -> Result<PrefixLoad, Vec<Reserved>> {
        let Generate { tokens, namespace, holder, source, .. } = &self.request;
        if self.scoring().is_some() {
            return Err(pages);
        }
        let wanted = Wanted { tokens, namespace, media: self.embeddings.media(), holder: *holder };
        let mut prefix = PrefixLoad::new(context, &self.table, wanted, pages)?;
        // A source would need the prefix too, and can look for it itself. One that has more of it is nearer than a store.
        prefix.least = match *source {
            None => 0,
            Some(source) if holder.is_some_and(|holder| holder.peer == source) => usize::MAX,
            Some(_) => self.last().saturating_sub(tail).div_ceil(PAGE_TOKENS),
        };
        self.phase = Phase::LoadingPrefix;
        Ok(prefix)
    }

    /// Returns the pages that are still blank.
    pub(crate) fn prefix_loaded(&mut self, pending: PendingPages) -> Vec<Reserved> {
        self.phase = Phase::Stepping;
        pending.finish(&mut self.table)
    }

    /// After a cached prefix, `tail` tokens are sooner computed here.
    pub(crate) fn source_worth_asking(&self, tail: usize) -> Option<Peer> {
        let short_tail = self.table.valid() > 0 && self.unfilled() <= tail && !self.request.moved;
        self.request.source.filter(|_| self.fill_len() > self.table.valid() && !short_tail)
    }

    pub(crate) fn start_pull(&mut self, context: &Context, source: Peer, mut pages: Vec<Reserved>) -> Pull {
        let len = self.fill_len();
        self.table.rewind(len);
        self.phase = Phase::Pulling { spare: pages.split_off(self.table.missing(len)) };
        self.table.add_state_to(&mut pages);
        let &Generate { ref tokens, ref namespace, priority, arrival_us, holder, .. } = &self.request;
        let (skip_pages, next) = (self.table.pages().len(), tokens[len]);
        let own = Holder { peer: context.here, pages: self.table.valid() / PAGE_TOKENS };
        let holder = context.holder_of_more(&self.table, holder).or(Some(own));
        let fill = Fill::new(context.fingerprint, tokens[..len].to_vec());
        Pull {
            source,
            pages,
            fill: Fill {
                skip_pages,
                snapshot: self.table.has_state(),
                next,
                holder,
                priority,
                arrival_us,
                namespace: namespace.clone(),
                media: self.embeddings.media().clone(),
                prompt_logprobs: self.scoring(),
                ..fill
            },
        }
    }

    /// Takes a source's pages, and returns what the router is to hear of that.
    pub(crate) fn commit(&mut self, Received { pages, cached_tokens, scores }: Received) -> Vec<Progress> {
        if self.scoring().is_some() && scores.len() < self.fill_len() {
            // A source of release 59e794a cannot score. Nobody shares these pages yet, so they can be computed again.
            self.table.push_filled(pages, 0);
            return vec![self.started(0, false)];
        }
        self.table.push_filled(pages, self.fill_len());
        let mut replies = vec![self.started(cached_tokens, true)];
        replies.extend(scores.chunks(SCORES_PER_MESSAGE).map(|part| Progress::Prompt(part.to_vec())));
        replies
    }

    /// If that gives up cached pages, for want of a snapshot, it grows into new ones as it would for its output.
    pub(crate) fn fill_locally(&mut self, mut pages: Vec<Reserved>) -> Progress {
        if matches!(self.phase, Phase::Pulling { .. }) {
            self.table.take_state_from(&mut pages);
        }
        self.table.rewind(self.table.valid());
        self.table.push_blank(pages);
        let started = self.started(self.table.valid(), false);
        self.grow();
        started
    }

    fn started(&mut self, cached_tokens: usize, pulled: bool) -> Progress {
        if let Phase::Pulling { spare } = std::mem::replace(&mut self.phase, Phase::Stepping) {
            self.table.push_blank(spare);
        }
        Progress::Started { cached_tokens, pulled }
    }

    /// True once: when it is first asked with all in place that another worker would need.
    pub(crate) fn offer_once(&mut self) -> bool {
        self.unfilled() == 0
            && self.table.hold_snapshot(self.last_snapshot())
            && !std::mem::replace(&mut self.offered, true)
    }

    /// Claims the pages that `fill` asks for, if this sequence has them.
    pub(crate) fn pages_for(&self, fill: &Fill) -> Option<Vec<Filled>> {
        let (Generate { tokens, namespace, .. }, len) = (&self.request, fill.tokens.len());
        let has = fill.namespace.private_salt() == namespace.private_salt()
            && tokens[..self.table.valid()].starts_with(&fill.tokens)
            && tokens[len] == fill.next
            && fill.media.marks() == self.embeddings.media().marks();
        if !has {
            return None;
        }
        let mut pages = Vec::from_iter(self.table.pages()[fill.skip_pages..pages_for(len)].iter().map(Filled::pin));
        if fill.snapshot {
            pages.push(self.table.held_snapshot(len)?);
        }
        Some(pages)
    }

    /// Whether preempting it would free a page.
    pub(crate) fn can_yield(&self) -> bool {
        !self.is_fetching() && !self.table.pages().is_empty()
    }

    /// Makes sure of a page for its next row, and for every token.
    pub(crate) fn grow(&mut self) -> bool {
        self.is_fetching() || self.paused || self.table.grow(self.positions_needed())
    }

    /// Its last reply, once it has one. A stop token wins over the length.
    pub(crate) fn ending(&self) -> Option<Progress> {
        let Generate { tokens, prompt_len, params, .. } = &self.request;
        if self.non_finite {
            return Some(Progress::Refused(Refusal::NonFinite));
        }
        let output = &tokens[*prompt_len..];
        if output.last().is_some_and(|token| params.stop_tokens.contains(token)) {
            return Some(Progress::Finished(Finish::Stop));
        }
        let by_grammar = self.sampler.ending().filter(|_| self.unfilled() == 0);
        by_grammar.or((output.len() >= params.max_tokens).then_some(Progress::Finished(Finish::Length)))
    }
}

impl Admissible for Sequence {
    fn owner(&self) -> Owner {
        self.owner
    }

    fn table(&mut self) -> &mut PageTable {
        &mut self.table
    }

    fn uses_cache(&self) -> bool {
        self.scoring().is_none()
    }

    /// A pull commits only at its end, however little of it the two share, so there it is the source that avoids the
    /// second computation.
    fn leads(&self, waiting: &Self) -> bool {
        !matches!(self.phase, Phase::Pulling { .. }) && self.table.leads(&waiting.table)
    }

    fn missing_pages(&self) -> usize {
        self.table.missing(self.last() + 1)
    }

    fn headroom(&self) -> usize {
        let held = if self.is_fetching() { pages_for(self.last() + 1) } else { self.table.pages().len() };
        (pages_for(self.positions_max()) - held).min(HEADROOM_PAGES)
    }
}
