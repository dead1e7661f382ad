//! What one forward pass computes, and what comes out of it.

use std::ops::Range;

use baton_pages::{PageId, Token};

/// The most alternatives that a sample can report.
pub const MAX_TOP_LOGPROBS: usize = 20;

/// One forward pass. Its rows are the decodes, one each, and then the chunks' tokens.
///
/// Only decodes sample: a prompt's last token is always a decode, so a first token is no special case. Of
/// the rows that a decode attends to, the step caches only an unbroken run of the last.
#[derive(Clone, Debug, Default)]
pub struct Step {
    pub decodes: Vec<Decode>,
    pub chunks: Vec<Chunk>,
}

/// Caches one token of a sequence and samples the next. A step may have several of one sequence, at adjacent positions.
#[derive(Clone, Debug)]
pub struct Decode {
    pub token: Input,
    pub position: usize,
    /// The sequence's pages, up to and including the one that holds `position`.
    pub pages: Vec<PageId>,
    pub sampling: Sampling,
}

/// A decode's token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Input {
    Known(Token),
    /// Whatever this decode of the step before samples. The device passes it on, so that step may still be running.
    Carried(usize),
}

impl From<Token> for Input {
    fn from(token: Token) -> Self {
        Self::Known(token)
    }
}

/// Caches a run of a sequence's tokens, at least one. A step has at most one chunk of any sequence.
#[derive(Clone, Debug)]
pub struct Chunk {
    pub tokens: Vec<Token>,
    /// The position of `tokens[0]`. It can be anywhere in a page.
    pub start: usize,
    /// The sequence's pages, up to and including the one that holds the last token.
    pub pages: Vec<PageId>,
}

/// How to pick a token from logits.
///
/// The adjustments and `allowed` come first. A temperature of 0 then takes the largest logit, and the lowest id in a tie. Any other
/// divides the logits, and `top_k`, `top_p` and `min_p` narrow the field in that order, each keeping ties. The winner
/// has the largest scaled logit plus [`Sampling::noise`], which is a draw from the softmax that needs no sort.
#[derive(Clone, Debug)]
pub struct Sampling {
    pub temperature: f32,
    /// 0 keeps every token.
    pub top_k: usize,
    /// Keeps the fewest likeliest tokens that hold this share of what `top_k` left.
    pub top_p: f32,
    /// Keeps tokens at least this share as likely as the likeliest.
    pub min_p: f32,
    /// Keys this one draw. See [`Sampling::key`].
    pub key: u64,
    /// At most one for any token.
    pub adjustments: Vec<Adjustment>,
    /// A bit for each token of the vocabulary, bit `t % 32` of word `t / 32`. Those that are clear are banned.
    pub allowed: Option<Vec<u32>>,
    /// How many alternatives to report, at most [`MAX_TOP_LOGPROBS`].
    pub top_logprobs: usize,
}

/// Changes one token's logit: a positive one is divided by `penalty`, a negative one multiplied, then `bias` is added.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Adjustment {
    pub token: Token,
    pub penalty: f32,
    /// Negative infinity bans the token.
    pub bias: f32,
}

/// A sampled token. Logprobs are the model's own, before adjustments and temperature.
#[derive(Clone, Debug, PartialEq)]
pub struct Sample {
    /// Always inside the vocabulary, even if the logits are not numbers.
    pub token: Token,
    pub logprob: f32,
    /// The likeliest tokens, best first.
    pub top: Vec<(Token, f32)>,
}

impl Step {
    pub fn rows(&self) -> usize {
        self.decodes.len() + self.chunks.iter().map(|chunk| chunk.tokens.len()).sum::<usize>()
    }

    /// Each row's token.
    pub fn inputs(&self) -> impl Iterator<Item = Input> {
        let in_chunks = self.chunks.iter().flat_map(|chunk| &chunk.tokens).map(|&token| Input::Known(token));
        self.decodes.iter().map(|decode| decode.token).chain(in_chunks)
    }

    /// The positions and the pages of each decode, and then of each chunk.
    pub fn sequences(&self) -> impl Iterator<Item = (Range<usize>, &[PageId])> {
        let decodes = self.decodes.iter().map(|decode| (decode.position, 1, &decode.pages));
        let chunks = self.chunks.iter().map(|chunk| (chunk.start, chunk.tokens.len(), &chunk.pages));
        decodes.chain(chunks).map(|(start, rows, pages)| (start..start.saturating_add(rows), &pages[..]))
    }
}

impl Sampling {
    pub const GREEDY: Self = Self {
        temperature: 0.0,
        top_k: 0,
        top_p: 1.0,
        min_p: 0.0,
        key: 0,
        adjustments: Vec::new(),
        allowed: None,
        top_logprobs: 0,
    };

    /// The key for the token at `position`. Nothing else enters it, so any worker can make the draw.
    pub fn key(seed: u64, choice: u32, position: usize) -> u64 {
        baton_pages::mix(baton_pages::mix(seed, choice.into()), position as u64)
    }

    /// Gumbel noise for one token of one draw.
    pub fn noise(&self, token: Token) -> f32 {
        let uniform = ((baton_pages::mix(self.key, token.into()) >> 41) as f32 + 0.5) / (1 << 23) as f32;
        -(-uniform.ln()).ln()
    }
}
