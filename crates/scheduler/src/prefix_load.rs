//! Finding a prefix outside the pool: in the host tier, then at a peer, then in the store. There is no I/O here.

use baton_cache::{PageTable, PendingPages};
use baton_pages::{PAGE_TOKENS, Reserved, Token};
use baton_protocol::{Fill, Holder, Media, Namespace, Peer, Refusal};

use crate::{Context, Failed, Pull, Received, Supply};

/// A holder must find this many spare pages in its pool for what it has in its host tier.
const PAGES_PER_PULL: usize = 128;

/// Asks for as many of a sequence's next pages as can be had without computing them.
#[derive(Debug)]
pub struct PrefixLoad {
    pub pending: PendingPages,
    /// A peer or the store is worth waiting for only if that brings the sequence to this many pages.
    pub least: usize,
    /// A long prefix comes from a peer in parts, and those that came are kept if a later one does not.
    pub pages_per_pull: usize,
    /// A peer, and all that it is believed to have.
    holder: Option<(Peer, Fill)>,
    has_asked: bool,
    /// Whether the pull that is under way has a snapshot.
    pulls_snapshot: bool,
}

/// What a sequence says of itself to a peer.
pub struct Wanted<'a> {
    pub tokens: &'a [Token],
    pub namespace: &'a Namespace,
    pub media: &'a Media,
    pub holder: Option<Holder>,
}

impl PrefixLoad {
    /// Takes an admitted sequence's blank pages, or hands them back if there is nowhere to look.
    pub fn new(
        context: &Context,
        table: &PageTable,
        wanted: Wanted,
        blank: Vec<Reserved>,
    ) -> Result<Self, Vec<Reserved>> {
        let holder = context.holder_of_more(table, wanted.holder).map(|Holder { peer, pages }| {
            let (tokens, rest) = wanted.tokens.split_at(pages * PAGE_TOKENS);
            let fill = Fill::new(context.fingerprint, tokens.to_vec());
            let (namespace, media) = (wanted.namespace.clone(), wanted.media.without_content());
            (peer, Fill { next: rest[0], namespace, media, cached_only: true, ..fill })
        });
        if context.tiers.admit(table) || holder.is_some() {
            Ok(Self {
                pending: PendingPages::new(table, blank),
                least: 0,
                pages_per_pull: PAGES_PER_PULL,
                holder,
                has_asked: false,
                pulls_snapshot: false,
            })
        } else {
            Err(blank)
        }
    }

    /// The next pull from the holder, if it has enough more, and pages are `quicker_fetched` than computed.
    pub fn ask_holder(&mut self, quicker_fetched: impl FnOnce() -> bool) -> Option<Pull> {
        let (source, all) = self.holder.as_ref()?;
        let theirs = all.tokens.len() / PAGE_TOKENS;
        if theirs <= self.pending.usable() || theirs < self.least || !(self.has_asked || quicker_fetched()) {
            return None;
        }
        self.has_asked = true;
        let skip_pages = self.pending.have().min(theirs);
        let count = self.pages_per_pull.min(theirs - skip_pages);
        let slot = match self.pending.state_slots() {
            Some(slots) if skip_pages + count == theirs => Some(slots.reserve_one()?),
            _ => None,
        };
        self.pulls_snapshot = slot.is_some();
        let mut fill = Fill { skip_pages, snapshot: slot.is_some(), ..all.clone() };
        if let Some(next) = fill.tokens.drain((skip_pages + count) * PAGE_TOKENS..).next() {
            fill.next = next;
        }
        let mut pages = self.pending.take(count);
        pages.extend(slot);
        Some(Pull { source: *source, fill, pages })
    }

    /// Whether the store could have enough.
    pub fn is_worth_asking_store(&self) -> bool {
        self.pending.have() + self.pending.lacking().len() >= self.least
    }

    /// Takes the outcome of that pull, and says how many pages it brought.
    pub fn holder_answered(&mut self, result: Result<Received, Failed>) -> usize {
        let before = self.pending.have();
        match result {
            Ok(Received { mut pages, .. }) => {
                if let (Some(snapshot), Some((_, all))) = (pages.pop_if(|_| self.pulls_snapshot), &self.holder) {
                    self.pending.commit_snapshot(all.tokens.len() / PAGE_TOKENS, snapshot);
                }
                self.pending.commit(pages);
            }
            Err(Failed { mut pages, .. }) => {
                pages.pop_if(|_| self.pulls_snapshot);
                self.pending.give_up(pages);
                self.holder = None;
            }
        }
        self.pending.have() - before
    }
}

impl Context {
    /// `holder`, with the part of its pages that `table` could use, if that is more than it has.
    pub fn holder_of_more(&self, table: &PageTable, holder: Option<Holder>) -> Option<Holder> {
        let holder = holder.map(|holder| Holder { pages: holder.pages.min(table.keys().len()), ..holder });
        holder.filter(|holder| holder.peer != self.here && holder.pages > table.valid() / PAGE_TOKENS)
    }

    /// Answers a fill that is `cached_only`. Cached pages never change, so this needs no turn in the step loop. It
    /// blocks while it copies from the host tier.
    pub fn lend(&self, fill: &Fill) -> Vec<Supply> {
        let chain = fill.namespace.chain(&self.fingerprint, &fill.tokens_and_next(), &fill.media);
        let keys = chain.keys().get(fill.skip_pages..).unwrap_or_default();
        let is_whole = (fill.skip_pages + keys.len()) * PAGE_TOKENS == fill.tokens.len();
        let snapshot = || match (fill.snapshot, self.tiers.snapshots()) {
            (false, _) => Some(Vec::new()),
            (true, snapshots) => snapshots?.lend(&[chain.keys().last()?.snapshot()]),
        };
        if is_whole
            && let Some(snapshot) = snapshot()
            && let Some(mut pages) = self.tiers.lend(keys)
        {
            pages.extend(snapshot);
            return vec![Supply::Pages(pages), Supply::Done { cached_tokens: fill.tokens.len() }];
        }
        vec![Supply::Refused(Refusal::Mismatch(
            "those pages are no longer cached here, or there is no room for them".into(),
        ))]
    }
}
