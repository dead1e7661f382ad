//! A model whose pages record whose tokens they hold.
//!
//! A row is its token, a hash of every token up to it under one fingerprint, and in a draft layer the token after it.
//! Before it computes a position the device follows that chain from the start, so it notices a stale, foreign or
//! missing row. The output comes from the hash, so a client notices even rows that are sound but another request's.

use std::sync::{Arc, LazyLock, Mutex, MutexGuard};

use baton_pages::{
    BufferDescriptor, Digest, Fingerprint, Layout, Memory, ModelId, PAGE_TOKENS, PageId, Pool, PoolError, Region, Span,
    Token, checksum, mix,
};
use baton_protocol::{Computed, Drafting, Outcome, Sample, Sampling, Scheduled, Step, Work};

use super::env::Bug;
use super::state::{self, SLOT_WORDS, SLOTS_MAX};

pub(super) const PAGES_MAX: usize = 8;
/// The model picks tokens below this one, and its worker dies if it is ever given it.
pub(super) const POISON: Token = 50;
const ROWS: usize = PAGES_MAX * PAGE_TOKENS;
pub(super) const LAYERS: usize = 3;
pub(super) const WORD_BYTES: usize = size_of::<u32>();

/// The tokens, the hashes, and the draft layer.
pub(super) static BUFFERS: LazyLock<Vec<BufferDescriptor>> = LazyLock::new(|| {
    let regions = [0, 1, 2].map(|layer| Region::of_tokens(layer, vec![WORD_BYTES])).into();
    Layout::without_state(regions).descriptors(0, PAGES_MAX, Memory::Host)
});

/// They follow the pages.
pub(super) static STATE_BUFFERS: LazyLock<Vec<BufferDescriptor>> = LazyLock::new(|| {
    let layout = Layout { regions: Vec::new(), state_bytes: SLOT_WORDS * WORD_BYTES };
    layout.state_descriptors((BUFFERS.len() * ROWS * WORD_BYTES) as u64, SLOTS_MAX, Memory::Host)
});

/// The layout of a model with state. Any other has none.
pub(super) static WITH_STATE: LazyLock<Digest> = LazyLock::new(|| Digest::of(["with state"]));

/// Stands for one model and the tokens that it has been given.
#[derive(Clone, Copy)]
pub(super) struct Context(pub(super) u32);

impl Context {
    pub(super) fn new(model: &ModelId) -> Self {
        Self(u32::from_le_bytes(model.weights.as_bytes().as_chunks().0[0]))
    }

    #[inline(always)]
    pub(super) fn then(self, token: Token) -> Self {
        let product = (self.0 ^ token) as u64 * 0x9e37_79b1;
        Self((product ^ (product >> 32)) as u32)
    }

    pub(super) fn next_token(self, key: u64) -> Token {
        (mix(key, self.0.into()) % u64::from(POISON)) as Token
    }

    /// As much of the hash as a float holds.
    pub(super) fn logprob(self) -> f32 {
        (self.0 >> 8) as f32
    }
}

pub(super) struct Device {
    words: Mutex<Vec<u32>>,
    empty: Context,
    /// Sets one cache type's hashes apart from another's.
    tag: u32,
    drafts: bool,
    has_state: bool,
}

impl Device {
    pub(super) fn new(fingerprint: &Fingerprint) -> Arc<Self> {
        let (words, empty) =
            (Mutex::new(vec![0; BUFFERS.len() * ROWS + SLOTS_MAX * SLOT_WORDS]), Context::new(&fingerprint.model));
        Arc::new(Self {
            words,
            empty,
            tag: fingerprint.kv_cache_dtype as u32,
            drafts: fingerprint.draft_layer,
            has_state: fingerprint.layout == *WITH_STATE,
        })
    }

    /// `before` is what the last step sampled. `None` if this one has killed the worker.
    pub(super) fn run(
        &self,
        step: &Step,
        samplings: &[Sampling],
        before: &[Token],
        planted: Option<Bug>,
    ) -> Option<Outcome> {
        let mut outcome = Outcome::default();
        for (first_row, sequence) in step.by_first_row() {
            let tokens = Vec::from_iter(sequence.tokens.iter().map(|input| input.token(before)));
            assert_eq!(sequence.state.is_some(), self.has_state);
            if self.has_state {
                let mut words = self.words();
                let hash = |position| words[ROWS + row(&sequence.pages, position)] ^ self.tag;
                let hashes = Vec::from_iter((0..sequence.start).map(hash));
                state::run(&mut words[BUFFERS.len() * ROWS..], sequence, &tokens, self.empty, &hashes, planted);
            }
            outcome.sequences.push(match sequence.work {
                Work::Decode(drafting) => self.decode(sequence, &tokens, &samplings[first_row..], drafting)?,
                Work::Prefill { .. } | Work::Score { .. } => self.prompt(sequence, &tokens)?,
            });
        }
        Some(outcome)
    }

    fn prompt(&self, sequence: &Scheduled, tokens: &[Token]) -> Option<Computed> {
        let (Scheduled { pages, start, work, .. }, mut computed) = (sequence, Computed::default());
        let (mut context, following) = (self.compute(pages, *start, &[])?, sequence.following());
        self.compute(pages, *start, tokens)?;
        self.write_draft_layer(pages, *start, &following);
        if matches!(work, Work::Score { .. }) {
            for (&fed, token) in tokens.iter().zip(following) {
                context = context.then(fed);
                computed.samples.push(Sample { token, logprob: context.logprob(), top: Vec::new() });
            }
        }
        Some(computed)
    }

    fn decode(
        &self,
        sequence: &Scheduled,
        tokens: &[Token],
        samplings: &[Sampling],
        drafting: Drafting,
    ) -> Option<Computed> {
        let (&Scheduled { ref pages, start, .. }, mut computed) = (sequence, Computed::default());
        let (mut nexts, mut context) = (Vec::new(), self.empty);
        for (index, (&fed, sampling)) in tokens.iter().zip(samplings).enumerate() {
            let after = self.compute(pages, start + index, &[fed])?;
            // Penalties count too, so that a client notices one that lags behind its tokens.
            let penalty = -sampling.adjustments.iter().map(|adjustment| adjustment.bias).sum::<f32>();
            let token = after.next_token(sampling.key ^ penalty as u64);
            computed.samples.push(Sample { token, logprob: after.logprob(), top: Vec::new() });
            if nexts.len() == index && nexts.last().is_none_or(|&next| next == fed) {
                nexts.push(token);
                context = after;
            }
        }
        while computed.drafts.len() < drafting.count && start + nexts.len() <= pages.len() * PAGE_TOKENS {
            context = context.then(nexts[nexts.len() - 1]);
            let is_wrong = context.0.is_multiple_of(3);
            let key = Sampling::key(drafting.seed, drafting.choice, start + nexts.len() + 1);
            let token = context.next_token(key ^ u64::from(is_wrong));
            computed.drafts.push(Sample { token, logprob: 0.0, top: Vec::new() });
            nexts.push(token);
        }
        // The last draft is fed to no slot.
        self.write_draft_layer(pages, start, &nexts[..nexts.len() - computed.drafts.len().min(1)]);
        Some(computed)
    }

    /// Reads the rows before `start`, and writes those of `tokens`.
    fn compute(&self, pages: &[PageId], start: usize, tokens: &[Token]) -> Option<Context> {
        let mut words = self.words();
        let (all_tokens, hashes) = words.split_at_mut(ROWS);
        let (mut context, mut position) = (self.empty, 0);
        // This loop is most of a run's time, and is written to be quick without optimisation.
        while position < start + tokens.len() {
            let row = row(pages, position);
            if position < start {
                context = context.then(all_tokens[row]);
                assert!(hashes[row] == context.0 ^ self.tag, "a step read rows that are not its own, at {position}");
            } else {
                all_tokens[row] = tokens[position - start];
                context = context.then(all_tokens[row]);
                hashes[row] = context.0 ^ self.tag;
            }
            position += 1;
        }
        (!tokens.contains(&POISON)).then_some(context)
    }

    /// Likewise for the slots of the draft layer, if there is one.
    fn write_draft_layer(&self, pages: &[PageId], start: usize, nexts: &[Token]) {
        let mut words = self.words();
        let (all_tokens, slots) = words.split_at_mut(2 * ROWS);
        let mut position = 0;
        while self.drafts && position < start + nexts.len() {
            let slot = &mut slots[row(pages, position)];
            if position < start {
                assert!(*slot == all_tokens[row(pages, position + 1)], "a draft read rows that are not its own");
            } else {
                *slot = nexts[position - start];
            }
            position += 1;
        }
    }

    pub(super) fn words(&self) -> MutexGuard<'_, Vec<u32>> {
        self.words.lock().unwrap()
    }
}

#[inline(always)]
fn row(pages: &[PageId], position: usize) -> usize {
    pages[position / PAGE_TOKENS] as usize * PAGE_TOKENS + position % PAGE_TOKENS
}

impl Pool for Device {
    fn buffers(&self) -> &[BufferDescriptor] {
        &BUFFERS
    }

    fn state_buffers(&self) -> &[BufferDescriptor] {
        &STATE_BUFFERS
    }

    fn read(&self, spans: &[Span], bytes: &mut [u8]) -> Result<(), PoolError> {
        let (words, rows) = (self.words(), spans.iter().flat_map(words_of));
        bytes.as_chunks_mut().0.iter_mut().zip(rows).for_each(|(word, row)| *word = words[row].to_le_bytes());
        Ok(())
    }

    fn write(&self, spans: &[Span], bytes: &[u8]) -> Result<(), PoolError> {
        let (mut words, rows) = (self.words(), spans.iter().flat_map(words_of));
        bytes.as_chunks().0.iter().zip(rows).for_each(|(word, row)| words[row] = u32::from_le_bytes(*word));
        Ok(())
    }

    fn checksums(&self, spans: &[Span]) -> Result<Vec<u64>, PoolError> {
        checksums(self, spans)
    }
}

pub(super) fn checksums(pool: &dyn Pool, spans: &[Span]) -> Result<Vec<u64>, PoolError> {
    let of = |&span: &Span| {
        let mut bytes = vec![0; span.len];
        pool.read(&[span], &mut bytes).map(|()| checksum(&bytes))
    };
    spans.iter().map(of).collect()
}

fn words_of(span: &Span) -> std::ops::Range<usize> {
    span.address as usize / WORD_BYTES..(span.address as usize + span.len) / WORD_BYTES
}
