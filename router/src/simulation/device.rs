//! A model whose pages record whose tokens they hold.
//!
//! A row is two words: its token, and a hash of every token up to it under one fingerprint. Before it computes a
//! position the device follows that chain from the start, so it notices a stale, foreign or missing row. The output
//! comes from the hash, so a client notices even rows that are sound but another request's.

use std::sync::LazyLock;

use baton_geometry::mix;
use baton_kernels::{Sample, Step};
use baton_pages::{BufferDescriptor, Fingerprint, Layout, Memory, ModelId, PAGE_TOKENS, PageId, Region, Span, Token};

pub(super) const PAGES_MAX: usize = 8;
/// The model picks tokens below this one, and its worker dies if it is ever given it.
pub(super) const POISON: Token = 50;
const WORD_BYTES: usize = size_of::<u32>();

/// The tokens, and then the hashes.
pub(super) static BUFFERS: LazyLock<Vec<BufferDescriptor>> = LazyLock::new(|| {
    let regions = [0, 1].map(|layer| Region { layer, row_bytes: vec![WORD_BYTES] }).into();
    Layout { regions }.descriptors(0, PAGES_MAX, Memory::Host)
});

/// Stands for one model and the tokens that it has been given.
#[derive(Clone, Copy)]
pub(super) struct Context(u32);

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
    words: Vec<u32>,
    empty: Context,
    /// Sets one cache type's hashes apart from another's.
    tag: u32,
}

impl Device {
    pub(super) fn new(fingerprint: &Fingerprint) -> Self {
        let words = vec![0; BUFFERS.len() * PAGES_MAX * PAGE_TOKENS];
        Self { words, empty: Context::new(&fingerprint.model), tag: fingerprint.kv_cache_dtype as u32 }
    }

    /// `None` if the step has killed the worker.
    pub(super) fn run(&mut self, step: &Step) -> Option<Vec<Sample>> {
        for chunk in &step.chunks {
            self.compute(&chunk.pages, chunk.start, &chunk.tokens)?;
        }
        let sample = |decode: &baton_kernels::Decode| {
            let context = self.compute(&decode.pages, decode.position, &[decode.token])?;
            let forced = decode.sampling.adjustments.iter().find(|adjustment| adjustment.bias > 0.0);
            let token = forced.map_or_else(|| context.next_token(decode.sampling.key), |forced| forced.token);
            Some(Sample { token, logprob: context.logprob(), top: Vec::new() })
        };
        step.decodes.iter().map(sample).collect()
    }

    /// Reads the rows before `start`, and writes those of `tokens`.
    fn compute(&mut self, pages: &[PageId], start: usize, tokens: &[Token]) -> Option<Context> {
        let (all_tokens, hashes) = self.words.split_at_mut(PAGES_MAX * PAGE_TOKENS);
        let (mut context, mut position) = (self.empty, 0);
        // This loop is most of a run's time, and is written to be quick without optimisation.
        while position < start + tokens.len() {
            let row = pages[position / PAGE_TOKENS] as usize * PAGE_TOKENS + position % PAGE_TOKENS;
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

    pub(super) fn read(&self, spans: &[Span]) -> Vec<u32> {
        spans.iter().map(|span| &self.words[words_of(span)]).collect::<Vec<_>>().concat()
    }

    pub(super) fn write(&mut self, spans: &[Span], mut words: &[u32]) {
        for range in spans.iter().map(words_of) {
            self.words[range.clone()].copy_from_slice(words.split_off(..range.len()).unwrap());
        }
    }

    pub(super) fn checksums(&self, spans: &[Span]) -> Vec<u64> {
        let checksum = |span| self.words[words_of(span)].iter().fold(Context(1), |sum, &word| sum.then(word)).0.into();
        spans.iter().map(checksum).collect()
    }
}

fn words_of(span: &Span) -> std::ops::Range<usize> {
    span.address as usize / WORD_BYTES..(span.address as usize + span.len) / WORD_BYTES
}
