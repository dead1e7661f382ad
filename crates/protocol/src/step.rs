//! What one forward pass computes, and what comes out of it.

use std::ops::Range;

use baton_pages::{PageId, Token};
use serde::{Deserialize, Serialize};

use crate::{MediaRows, Output};

/// The most alternatives that a sample can report.
pub const MAX_TOP_LOGPROBS: usize = 20;

/// What an engine can hold and do at once.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    pub pages: usize,
    /// Slots for the state that a model keeps beside its pages. Without such state there are none.
    pub state_slots: usize,
    /// A long sequence leaves a snapshot at each multiple of this many tokens, which is whole pages.
    pub snapshot_interval: usize,
    /// The snapshots at this many first page boundaries stay on the device, and go to no other tier.
    pub unsaved_snapshots: usize,
    pub vocab: usize,
    /// The longest sequence. The pool holds at least one of this length.
    pub max_model_len: usize,
    pub max_num_seqs: usize,
    /// Rows in a step. A step of decodes alone may always have `max_num_seqs * (num_speculative_tokens + 1)`.
    pub max_num_batched_tokens: usize,
    /// The most drafts of one sequence. With 0 there is no draft layer.
    pub num_speculative_tokens: usize,
    /// How many steps may be started and not finished: 2 if they overlap, or else 1. A pipeline takes more, of prompts.
    pub max_in_flight: usize,
    /// Prompts are cut into multiples of this many rows. A step always has room for one such run beside its decodes.
    pub chunk_alignment: usize,
}

/// One forward pass, with a row for each token. The sequences that decode come first.
///
/// It says nothing of how to sample. That is given apart, as a [`Sampling`] for each decode row, while the pass runs.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Step {
    pub sequences: Vec<Scheduled>,
}

/// One sequence's part in a step.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Scheduled {
    /// At least one.
    pub tokens: Vec<Input>,
    /// The position of `tokens[0]`. It can be anywhere in a page.
    pub start: usize,
    /// The sequence's pages, at least up to the one that holds the last token. Drafting stops where they end.
    pub pages: Vec<PageId>,
    /// For a model with state.
    pub state: Option<StateSlots>,
    pub media: MediaRows,
    pub work: Work,
}

/// Where a sequence keeps its windows and recurrent state, and what to do to that slot before the pass.
///
/// A slot can go on from the end of a chunk. After a decode it can go on from any of that decode's rows or from their
/// end, and even from the position before them, so rejected drafts and unwanted tokens leave no trace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StateSlots {
    pub working: PageId,
    /// Whether the sequence starts here, from no state.
    pub clear: bool,
    /// A snapshot at the sequence's first row, to copy into `working`.
    pub restore: Option<PageId>,
    /// Gets a copy of `working`, which makes a snapshot at the first row.
    pub save: Option<PageId>,
}

impl StateSlots {
    /// For rows from `start` on, with nothing to copy.
    pub fn at(working: PageId, start: usize) -> Self {
        Self { working, clear: start == 0, restore: None, save: None }
    }

    /// For a later pass of the same step.
    pub fn again(self) -> Self {
        Self { working: self.working, clear: false, restore: None, save: None }
    }
}

/// What is wanted of a sequence's rows, beside caching them. `next` is the token after the last.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Work {
    /// No logits. A prompt's last token is always a decode, so a first token is no special case.
    Prefill { next: Token },
    /// The logprob of the token that follows each row, with this many alternatives.
    Score { next: Token, top_logprobs: usize },
    /// A sample after each row. The rows are the last token and then its drafts.
    Decode(Drafting),
}

/// How to draft after the last row that is accepted. A row is accepted if it is the first, or if the row before was
/// accepted and sampled its token.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Drafting {
    pub count: usize,
    pub temperature: f32,
    pub seed: u64,
    pub choice: u32,
}

/// A row's token.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Input {
    Known(Token),
    /// One of the tokens that the step before draws: first each decode row's, and then its drafts. The device passes it
    /// on, so that step may still be running.
    Carried(usize),
}

impl Input {
    /// Its token, once the step before has `drawn` its own.
    pub fn token(self, drawn: &[Token]) -> Token {
        match self {
            Self::Known(token) => token,
            Self::Carried(index) => drawn[index],
        }
    }
}

impl From<Token> for Input {
    fn from(token: Token) -> Self {
        Self::Known(token)
    }
}

/// What is known of a decode while its next drafts are still being made. It is enough to plan the next step.
#[derive(Clone, Debug, PartialEq)]
pub struct Accepted {
    /// How many of its rows count. The first always does.
    pub rows: usize,
    pub drafts: Vec<Input>,
}

/// What came of each of a step's sequences, in its order.
#[derive(Clone, Debug, Default)]
pub struct Outcome {
    pub sequences: Vec<Computed>,
}

#[derive(Clone, Debug, Default)]
pub struct Computed {
    /// One for each row, accepted or not. A prefill has none.
    pub samples: Vec<Sample>,
    /// Each has as many alternatives as the last accepted row asked for.
    pub drafts: Vec<Sample>,
    /// A cached value or a logit was NaN or infinite. The samples mean nothing, and the rows must never be shared.
    pub non_finite: bool,
}

/// How to pick a token from logits.
///
/// The adjustments and `allowed` come first. A temperature of 0 then takes the largest logit, and the lowest id in a tie. Any other
/// divides the logits, and `top_k`, `top_p` and `min_p` narrow the field in that order, each keeping ties. The winner
/// has the largest scaled logit plus [`Sampling::noise`], which is a draw from the softmax that needs no sort.
#[derive(Clone, Debug, Serialize, Deserialize)]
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
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Adjustment {
    pub token: Token,
    pub penalty: f32,
    /// Negative infinity bans the token.
    pub bias: f32,
}

/// A sampled token. Logprobs are the model's own, before adjustments and temperature.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    /// Always inside the vocabulary, even if the logits are not numbers.
    pub token: Token,
    /// Not finite if the logits were not.
    pub logprob: f32,
    /// The likeliest tokens, best first.
    pub top: Vec<(Token, f32)>,
}

impl Sample {
    /// As the token at `position` is reported.
    pub fn output(&self, position: usize) -> Output {
        Output { position, token: self.token, logprob: self.logprob, top: self.top.clone() }
    }
}

impl Scheduled {
    /// One token to sample after, with no drafting.
    pub fn decode(token: impl Into<Input>, position: usize, pages: Vec<PageId>) -> Self {
        Self {
            tokens: vec![token.into()],
            start: position,
            pages,
            state: None,
            media: MediaRows::default(),
            work: Work::Decode(Drafting::default()),
        }
    }

    pub fn prefill(tokens: &[Token], next: Token, start: usize, pages: Vec<PageId>) -> Self {
        let tokens = tokens.iter().copied().map(Input::Known).collect();
        Self { tokens, start, pages, state: None, media: MediaRows::default(), work: Work::Prefill { next } }
    }

    pub fn with_state(self, state: Option<StateSlots>) -> Self {
        Self { state, ..self }
    }

    pub fn positions(&self) -> Range<usize> {
        self.start..self.start.saturating_add(self.tokens.len())
    }

    pub fn is_decode(&self) -> bool {
        matches!(self.work, Work::Decode(_))
    }

    /// How many of a decode's rows its `samples` accept. `drawn` is what the step before drew.
    pub fn accepted_rows(&self, samples: &[Sample], drawn: &[Token]) -> usize {
        let drafts = self.tokens.iter().skip(1).zip(samples);
        1 + drafts.take_while(|(draft, before)| draft.token(drawn) == before.token).count()
    }

    /// The token after each row of a prompt.
    pub fn following(&self) -> Vec<Token> {
        let (Work::Prefill { next } | Work::Score { next, .. }) = self.work else { return Vec::new() };
        let known = self.tokens.iter().skip(1).filter_map(|input| match *input {
            Input::Known(token) => Some(token),
            Input::Carried(_) => None,
        });
        known.chain([next]).collect()
    }
}

impl From<Vec<Scheduled>> for Step {
    fn from(sequences: Vec<Scheduled>) -> Self {
        Self { sequences }
    }
}

impl Step {
    pub fn rows(&self) -> usize {
        self.sequences.iter().map(|sequence| sequence.tokens.len()).sum()
    }

    pub fn decode_rows(&self) -> usize {
        self.sequences.iter().filter(|sequence| sequence.is_decode()).map(|sequence| sequence.tokens.len()).sum()
    }

    pub fn prompt_rows(&self) -> usize {
        self.rows() - self.decode_rows()
    }

    /// Whether it needs more than a recording of decodes can do: it has prompts, or brings embeddings of its own.
    pub fn is_irregular(&self) -> bool {
        self.sequences.iter().any(|sequence| !sequence.is_decode() || !sequence.media.embeddings.is_empty())
    }

    /// The embeddings that it brings, each with the number of its first row.
    pub fn embeddings(&self) -> Vec<(usize, bytes::Bytes)> {
        let mut all = Vec::new();
        for (first_row, sequence) in self.by_first_row() {
            all.extend(sequence.media.embeddings.iter().map(|(row, values)| (first_row + row, values.clone())));
        }
        all
    }

    /// Each row's time, height and width, which for text are all its position.
    pub fn rotary(&self) -> impl Iterator<Item = [u32; 3]> {
        self.sequences.iter().flat_map(|sequence| {
            let rotary = &sequence.media.rotary;
            sequence.positions().enumerate().map(move |(row, at)| rotary.get(row).copied().unwrap_or([at as u32; 3]))
        })
    }

    /// Each row's token.
    pub fn inputs(&self) -> impl Iterator<Item = Input> {
        self.sequences.iter().flat_map(|sequence| sequence.tokens.iter().copied())
    }

    /// Each sequence, with the number of its first row.
    pub fn by_first_row(&self) -> impl Iterator<Item = (usize, &Scheduled)> {
        let mut end = 0;
        self.sequences.iter().map(move |sequence| {
            end += sequence.tokens.len();
            (end - sequence.tokens.len(), sequence)
        })
    }

    /// The positions and pages of what attends together: each decode row alone, and then each chunk of a prompt.
    pub fn attention_runs(&self) -> impl Iterator<Item = (Range<usize>, &[PageId])> {
        self.sequences.iter().flat_map(|sequence| {
            let rows = if sequence.is_decode() { 1 } else { sequence.tokens.len().max(1) };
            sequence.positions().step_by(rows).map(move |start| (start..start + rows, &sequence.pages[..]))
        })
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
