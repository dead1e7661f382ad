//! The output head and sampling. The kernel writes its results straight to host memory, and keeps the tokens on
//! the card for the next step.

use std::ops::Range;

use baton_pages::Token;
use baton_protocol::{MAX_TOP_LOGPROBS, Sample, Sampling, Step, Work};

use super::{
    batch::Batch,
    compile::Source,
    core::Core,
    driver::{Address, Buffer, Kernel, Kernels, Pinned, Stream},
    product::Product,
    setup::Setup,
    tensor::{Plain, Tensor, padded},
};
use crate::{Error, MAX_IN_FLIGHT, PassOutput, Result};

/// The sizes of the kernel's `Draw`, `Adjustment` and `Outcome`.
const DRAW_WORDS: usize = 16;
const ADJUSTMENT_WORDS: usize = 4;
const OUTCOME_WORDS: usize = 2 * (1 + MAX_TOP_LOGPROBS);
/// Room at first for each sequence's adjustments. Room for a whole vocabulary each would pin gigabytes for nothing, so
/// a step that has more in all doubles it. It is host memory, which the kernel reads in place.
const USUAL_ADJUSTMENTS: usize = 2048;
/// The fewest rows of a scored prompt whose logits exist at once: enough to pay for reading the head.
const MIN_SCORED_ROWS: usize = 64;

pub(super) struct Sampler {
    kernel: Kernel,
    vocab: usize,
    logits: Buffer,
    logit_rows: usize,
    /// The token of each decode that has last sampled.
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
    adjustments: Pinned,
    /// Room for each decode's bits of allowed tokens.
    masks: Pinned,
    /// How many alternatives each row reports.
    alternatives: Vec<usize>,
    sampled: usize,
    scored: Vec<Range<usize>>,
}

fn logit_rows(setup: &Setup) -> usize {
    setup.limits.sequences.max(MIN_SCORED_ROWS)
}

impl SampleLane {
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
    }

    pub(super) fn scratch(setup: &Setup) -> [usize; 2] {
        [4 * logit_rows(setup) * padded(setup.spec.vocab), 4 * setup.limits.sequences]
    }

    pub(super) fn new(Core { setup, stream, .. }: &Core, kernels: &Kernels) -> Result<Self> {
        let ([logits, drawn], limits, vocab) = (Self::scratch(setup), setup.limits, setup.spec.vocab);
        let pinned = |what, words| Pinned::new(&stream.context, what, words);
        let lane = |_| {
            Ok(SampleLane {
                draws: pinned("samples", limits.rows * DRAW_WORDS)?,
                outcomes: pinned("samples", limits.rows * OUTCOME_WORDS)?,
                faults: pinned("samples", limits.rows)?,
                adjustments: pinned("adjustments", limits.sequences * USUAL_ADJUSTMENTS * ADJUSTMENT_WORDS)?,
                masks: pinned("token masks", limits.sequences * vocab.div_ceil(32))?,
                alternatives: Vec::with_capacity(limits.rows),
                sampled: 0,
                scored: Vec::with_capacity(limits.sequences),
            })
        };
        Ok(Self {
            kernel: kernels.get("sample")?,
            vocab,
            logits: stream.zeroed("logits", logits)?,
            logit_rows: logit_rows(setup),
            drawn: stream.zeroed("samples", drawn)?,
            lanes: (0..MAX_IN_FLIGHT).map(lane).collect::<Result<_>>()?,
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
        if head.rows != self.vocab {
            return Err(Error::Unsupported(format!("the head has {} rows for {} tokens", head.rows, self.vocab)));
        }
        let (x, lane, logits) = (x.input(head.columns)?, &self.lanes[self.current], self.logits.address);
        for rows in &lane.scored {
            for first in rows.clone().step_by(self.logit_rows) {
                let count = self.logit_rows.min(rows.end - first);
                core.multiply(&Product::logits(count, x.at(first, 0), head, logits))?;
                core.stream.launch(&self.kernel, [count, 1, 1], &[&lane.draw_address(first), &logits, &0u64])?;
            }
        }
        core.multiply(&Product::logits(batch.decodes, x, head, logits))
    }

    /// Queues the draws of the leading rows. It is no part of a graph, so it can follow long after the logits.
    pub(super) fn sample(&mut self, stream: &Stream, lane: usize, samplings: &[Sampling]) -> Result<()> {
        let (lane, mask_words) = (&mut self.lanes[lane], self.vocab.div_ceil(32));
        let adjustments = || samplings.iter().flat_map(|sampling| &sampling.adjustments);
        let words = ADJUSTMENT_WORDS * adjustments().count();
        if words > lane.adjustments.words().len() {
            lane.adjustments = Pinned::new(&stream.context, "adjustments", words.next_power_of_two())?;
        }
        for (record, adjustment) in lane.adjustments.words().as_chunks_mut().0.iter_mut().zip(adjustments()) {
            *record = [adjustment.token, adjustment.penalty.to_bits(), adjustment.bias.to_bits(), 0];
        }
        let mut own_adjustments = lane.adjustments.address();
        for (row, sampling) in samplings.iter().enumerate() {
            let mut allowed = 0;
            if let Some(bits) = &sampling.allowed {
                lane.masks.words()[row * mask_words..][..mask_words].copy_from_slice(bits);
                allowed = lane.masks.address() + (4 * row * mask_words) as u64;
            }
            lane.alternatives[row] = sampling.top_logprobs.min(self.vocab);
            lane.set_draw(row, sampling, None, [own_adjustments, allowed]);
            own_adjustments += (4 * ADJUSTMENT_WORDS * sampling.adjustments.len()) as u64;
        }
        lane.sampled = samplings.len();
        let (logits, drawn) = (self.logits.address, self.drawn.address);
        stream.launch(&self.kernel, [samplings.len(), 1, 1], &[&lane.draw_address(0), &logits, &drawn])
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
