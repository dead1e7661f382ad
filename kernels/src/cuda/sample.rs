//! The output head and sampling. The kernels write their results straight to host memory, and keep the tokens on
//! the card for later passes.

use std::ops::Range;

use baton_pages::Token;
use baton_protocol::{MAX_TOP_LOGPROBS, Sample, Sampling, Step, Work};

use super::{
    batch::Batch,
    compile::Source,
    core::Core,
    driver::{Address, Buffer, Kernel, Kernels, Pinned, Stream},
    setup::Setup,
    tables::ALIGNMENT_WORDS,
    tensor::{Plain, Tensor, padded},
};
use crate::{Error, MAX_PASSES, PassOutput, Result};

/// The sizes of the kernel's `Draw`, `Adjustment` and `Outcome`.
const DRAW_WORDS: usize = 16;
const ADJUSTMENT_WORDS: usize = 4;
const OUTCOME_WORDS: usize = 2 * (1 + MAX_TOP_LOGPROBS);
/// The tokens that a block of `survey` takes, and the size of what it finds.
const PART_TOKENS: usize = 4096;
const SURVEY_BYTES: usize = 24;
/// Room at first for a pass's adjustments and masks. Room for the most would pin gigabytes for nothing, so a pass that
/// has more doubles it. It is host memory, which the kernels read in place.
const USUAL_CONSTRAINT_WORDS: usize = 1 << 20;
/// The fewest rows of a scored prompt whose logits exist at once: enough to pay for reading the head.
const MIN_SCORED_ROWS: usize = 64;

pub(super) struct Sampler {
    survey: Kernel,
    /// How many of its blocks the card runs at once.
    survey_blocks: usize,
    sample: Kernel,
    vocab: usize,
    logits: Buffer,
    logit_rows: usize,
    surveys: Buffer,
    /// The tokens that rows may carry.
    pub(super) drawn: Buffer,
    lanes: Vec<SampleLane>,
    /// The lane of the pass that is being queued.
    current: usize,
}

/// The host memory of one pass, which is the kernels' until that has finished.
struct SampleLane {
    /// These three have an entry for each row of the step.
    draws: Pinned,
    outcomes: Pinned,
    faults: Pinned,
    /// The decodes' adjustments and masks.
    constraints: Pinned,
    /// How many alternatives each row reports.
    alternatives: Vec<usize>,
    sampled: usize,
    scored: Vec<Range<usize>>,
}

pub(super) fn logit_rows(setup: &Setup) -> usize {
    setup.limits.sequences.max(MIN_SCORED_ROWS)
}

fn parts(vocab: usize) -> usize {
    vocab.div_ceil(PART_TOKENS)
}

/// The words of a row's table of where each part's adjustments start, of those adjustments, and of its mask.
fn constraint_words(sampling: &Sampling, vocab: usize) -> [usize; 3] {
    let (adjustments, mask) = (sampling.adjustments.len(), sampling.allowed.as_ref().map_or(0, Vec::len));
    let starts = if adjustments == 0 { 0 } else { parts(vocab) + 1 };
    [starts, ADJUSTMENT_WORDS * adjustments, mask].map(|words| words.next_multiple_of(ALIGNMENT_WORDS))
}

impl SampleLane {
    /// Writes a row's adjustments and mask from word `at` on, and returns the addresses of the two, or 0 for none.
    fn set_constraints(&mut self, at: usize, sampling: &Sampling, vocab: usize) -> [Address; 2] {
        let [starts, adjustments, _] = constraint_words(sampling, vocab);
        let base = self.constraints.address() + 4 * at as u64;
        let (words, mut addresses) = (&mut self.constraints.words()[at..], [0; 2]);
        if adjustments > 0 {
            let mut sorted = sampling.adjustments.clone();
            sorted.sort_unstable_by_key(|adjustment| adjustment.token);
            for (part, start) in words[..=parts(vocab)].iter_mut().enumerate() {
                *start = sorted.partition_point(|adjustment| (adjustment.token as usize) < part * PART_TOKENS) as u32;
            }
            for (record, adjustment) in words[starts..].as_chunks_mut().0.iter_mut().zip(sorted) {
                *record = [adjustment.token, adjustment.penalty.to_bits(), adjustment.bias.to_bits(), 0];
            }
            addresses[0] = base + 4 * starts as u64;
        }
        if let Some(bits) = &sampling.allowed {
            words[starts + adjustments..][..bits.len()].copy_from_slice(bits);
            addresses[1] = base + 4 * (starts + adjustments) as u64;
        }
        addresses
    }

    /// Writes the `Draw` of `row`, which points at its `adjustments` and its mask of `allowed` tokens.
    fn set_draw(
        &mut self,
        row: usize,
        sampling: &Sampling,
        forced: Option<Token>,
        [adjustments, allowed]: [Address; 2],
    ) {
        let outcome = self.outcomes.address() + (4 * OUTCOME_WORDS * row) as u64;
        self.draws.words().as_chunks_mut::<DRAW_WORDS>().0[row] = [
            sampling.key as u32,
            (sampling.key >> 32) as u32,
            adjustments as u32,
            (adjustments >> 32) as u32,
            allowed as u32,
            (allowed >> 32) as u32,
            outcome as u32,
            (outcome >> 32) as u32,
            sampling.adjustments.len() as u32,
            sampling.temperature.to_bits(),
            sampling.top_k.min(i32::MAX as usize) as u32,
            sampling.top_p.to_bits(),
            sampling.min_p.to_bits(),
            self.alternatives[row] as u32,
            forced.unwrap_or(u32::MAX),
            0,
        ];
    }

    fn draw_address(&self, row: usize) -> Address {
        self.draws.address() + (4 * DRAW_WORDS * row) as u64
    }
}

impl Sampler {
    pub(super) fn source(setup: &Setup) -> Source {
        Source::new("sample.cu", include_str!("sample.cu"))
            .define("VOCAB", setup.spec.vocab)
            .define("MAX_TOP_LOGPROBS", MAX_TOP_LOGPROBS)
            .define("DRAW_WORDS", DRAW_WORDS)
            .define("PART_TOKENS", PART_TOKENS)
            .define("SURVEY_BYTES", SURVEY_BYTES)
    }

    pub(super) fn scratch(setup: &Setup) -> [usize; 3] {
        let (rows, vocab) = (logit_rows(setup), setup.spec.vocab);
        [4 * rows * padded(vocab), SURVEY_BYTES * rows * parts(vocab), 4 * MAX_PASSES * setup.limits.sequences]
    }

    pub(super) fn new(Core { setup, stream, .. }: &Core, kernels: &Kernels) -> Result<Self> {
        let ([logits, surveys, drawn], limits, vocab) = (Self::scratch(setup), setup.limits, setup.spec.vocab);
        let pinned = |what, words| Pinned::new(&stream.context, what, words);
        let lane = |_| {
            Ok(SampleLane {
                draws: pinned("samples", limits.rows * DRAW_WORDS)?,
                outcomes: pinned("samples", limits.rows * OUTCOME_WORDS)?,
                faults: pinned("samples", limits.rows)?,
                constraints: pinned("masks and penalties", USUAL_CONSTRAINT_WORDS)?,
                alternatives: Vec::with_capacity(limits.rows),
                sampled: 0,
                scored: Vec::with_capacity(limits.sequences),
            })
        };
        let survey = kernels.get("survey")?;
        Ok(Self {
            survey_blocks: survey.resident_blocks(&stream.context)?,
            survey,
            sample: kernels.get("sample")?,
            surveys: stream.zeroed("samples", surveys)?,
            vocab,
            logits: stream.zeroed("logits", logits)?,
            logit_rows: logit_rows(setup),
            drawn: stream.zeroed("samples", drawn)?,
            lanes: (0..MAX_PASSES).map(lane).collect::<Result<_>>()?,
            current: 0,
        })
    }

    /// Readies a lane for a checked step, and returns the address of its rows' flags.
    pub(super) fn begin(&mut self, lane: usize, step: &Step) -> Address {
        self.current = lane;
        let lane = &mut self.lanes[lane];
        lane.faults.words()[..step.rows()].fill(0);
        lane.alternatives.resize(step.rows(), 0);
        lane.scored.clear();
        for (first_row, sequence) in step.by_first_row() {
            let Work::Score { top_logprobs, .. } = sequence.work else { continue };
            lane.scored.push(first_row..first_row + sequence.tokens.len());
            for (row, token) in (first_row..).zip(sequence.following()) {
                lane.alternatives[row] = top_logprobs.min(self.vocab);
                lane.set_draw(row, &Sampling::GREEDY, Some(token), [0; 2]);
            }
        }
        lane.faults.address()
    }

    /// The decodes go last, so that their logits stay for [`Sampler::sample`].
    pub(super) fn logits(&self, core: &mut Core, batch: &Batch, x: &Tensor, head: &Plain) -> Result<()> {
        let tokens = core.setup.spec.rank.vocabulary(self.vocab).len();
        if head.rows != tokens {
            return Err(Error::Unsupported(format!("the head has {} rows for {tokens} tokens", head.rows)));
        }
        let (x, lane, logits) = (x.input(head.columns)?, &self.lanes[self.current], self.logits.address);
        for rows in &lane.scored {
            for first in rows.clone().step_by(self.logit_rows) {
                let count = self.logit_rows.min(rows.end - first);
                core.logits(count, x.at(first, 0), head, logits)?;
                self.draw(&core.stream, lane.draw_address(first), count, 0)?;
            }
        }
        core.logits(batch.decodes, x, head, logits)
    }

    /// Queues the draws of the leading rows, whose tokens are kept from place `first` on. It is no part of a graph, so it
    /// can follow long after the logits.
    pub(super) fn sample(&mut self, stream: &Stream, lane: usize, first: usize, samplings: &[Sampling]) -> Result<()> {
        let (lane, vocab) = (&mut self.lanes[lane], self.vocab);
        let own_words = |sampling| constraint_words(sampling, vocab).iter().sum::<usize>();
        let words: usize = samplings.iter().map(own_words).sum();
        if words > lane.constraints.words().len() {
            lane.constraints = Pinned::new(&stream.context, "masks and penalties", words.next_power_of_two())?;
        }
        let mut at = 0;
        for (row, sampling) in samplings.iter().enumerate() {
            let constraints = lane.set_constraints(at, sampling, vocab);
            lane.alternatives[row] = sampling.top_logprobs.min(vocab);
            lane.set_draw(row, sampling, None, constraints);
            at += own_words(sampling);
        }
        lane.sampled = samplings.len();
        let draws = lane.draw_address(0);
        self.draw(stream, draws, samplings.len(), self.drawn.address + 4 * first as u64)
    }

    /// Queues the `draws` of the leading `rows` of logits. Their tokens also go to `kept`, unless that is 0.
    fn draw(&self, stream: &Stream, draws: Address, rows: usize, kept: Address) -> Result<()> {
        let (logits, surveys) = (self.logits.address, self.surveys.address);
        let blocks = parts(self.vocab).min((self.survey_blocks / rows.max(1)).max(1));
        stream.launch(&self.survey, [blocks, rows, 1], &[&draws, &logits, &surveys])?;
        stream.launch(&self.sample, [rows, 1, 1], &[&draws, &logits, &surveys, &kept])
    }

    /// What the finished pass in `lane` wrote.
    pub(super) fn output(&mut self, lane: usize) -> PassOutput {
        let SampleLane { outcomes, faults, alternatives, sampled, scored, .. } = &mut self.lanes[lane];
        let (outcomes, faults) = (&*outcomes.words().as_chunks_mut::<OUTCOME_WORDS>().0, faults.words());
        let read = |row: usize| {
            let top = outcomes[row].as_chunks().0.iter().skip(1).take(alternatives[row]);
            let top = top.map(|&[token, logprob]| (token, f32::from_bits(logprob))).collect();
            Sample { token: outcomes[row][0], logprob: f32::from_bits(outcomes[row][1]), top }
        };
        PassOutput {
            samples: (0..*sampled).map(read).collect(),
            scores: scored.iter().cloned().flatten().map(read).collect(),
            non_finite_rows: (0..alternatives.len()).filter(|&row| faults[row] != 0).collect(),
        }
    }
}
