//! Times the model step alone, with no scheduler, mesh or HTTP.

use std::time::Instant;

use baton_geometry::mix;
use baton_kernels::{Chunk, Decode, Sampling, Step};
use baton_pages::{PageId, Token, pages_for};
use serde::Serialize;

use crate::{Engine, Error};

/// Each figure is the median of this many rounds, after one that warms up.
const ROUNDS: usize = 3;

#[derive(Clone, Copy, Debug)]
pub struct Workload {
    /// Sequences that decode together, each after `context` cached tokens, for `steps` steps.
    pub batch: usize,
    pub context: usize,
    pub steps: usize,
    /// Prompts that are prefilled together.
    pub prompts: usize,
    pub prompt_tokens: usize,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Rates {
    pub prefill_tokens_per_s: f64,
    pub prefill_ms: f64,
    pub decode_tokens_per_s: f64,
    pub decode_step_ms: f64,
}

impl Workload {
    /// The longest sequence that it makes.
    pub fn max_len(&self) -> usize {
        (self.context + self.steps).max(self.prompt_tokens)
    }

    pub fn pages(&self) -> usize {
        (self.batch * pages_for(self.context + self.steps)).max(self.prompts * pages_for(self.prompt_tokens))
    }
}

/// Tokens are random, decoded ones too, so that a batch spreads over the experts as real traffic does.
pub fn bench_model(engine: &mut Engine, workload: Workload) -> Result<Rates, Error> {
    let Workload { batch, context, steps, prompts, prompt_tokens } = workload;
    let prefill_s = median_seconds(|| prefill(engine, prompts, prompt_tokens))?;
    prefill(engine, batch, context)?;
    let step_s = median_seconds(|| (context..context + steps).try_for_each(|at| decode(engine, batch, at)))?;
    let step_s = step_s / steps as f64;
    Ok(Rates {
        prefill_tokens_per_s: (prompts * prompt_tokens) as f64 / prefill_s,
        prefill_ms: prefill_s * 1e3,
        decode_tokens_per_s: batch as f64 / step_s,
        decode_step_ms: step_s * 1e3,
    })
}

fn median_seconds(mut work: impl FnMut() -> Result<(), Error>) -> Result<f64, Error> {
    work()?;
    let mut seconds = [0.0; ROUNDS];
    for round in &mut seconds {
        let start = Instant::now();
        work()?;
        *round = start.elapsed().as_secs_f64();
    }
    seconds.sort_by(f64::total_cmp);
    Ok(seconds[ROUNDS / 2])
}

/// Caches `len` tokens of each sequence, in steps as full as the engine takes.
fn prefill(engine: &mut Engine, sequences: usize, len: usize) -> Result<(), Error> {
    let capacity = engine.capacity();
    let mut step = Step::default();
    for sequence in 0..sequences {
        let mut start = 0;
        while start < len {
            let end = len.min(start + capacity.max_num_batched_tokens - step.rows());
            let tokens = (start..end).map(|position| token(sequence, position, capacity.vocab)).collect();
            step.chunks.push(Chunk { tokens, start, pages: pages(sequence, sequences, end) });
            start = end;
            if step.rows() == capacity.max_num_batched_tokens || (sequence + 1, end) == (sequences, len) {
                engine.step(&std::mem::take(&mut step))?;
            }
        }
    }
    Ok(())
}

fn decode(engine: &mut Engine, sequences: usize, position: usize) -> Result<(), Error> {
    let vocab = engine.capacity().vocab;
    let decode = |sequence| Decode {
        token: token(sequence, position, vocab),
        position,
        pages: pages(sequence, sequences, position + 1),
        sampling: Sampling::GREEDY,
    };
    engine.step(&Step { decodes: (0..sequences).map(decode).collect(), chunks: Vec::new() }).map(drop)
}

fn token(sequence: usize, position: usize, vocab: usize) -> Token {
    (mix(mix(0, sequence as u64), position as u64) % vocab as u64) as Token
}

/// Sequences take pages in turn, so that no sequence's pages are neighbours.
fn pages(sequence: usize, sequences: usize, len: usize) -> Vec<PageId> {
    (0..pages_for(len)).map(|page| (page * sequences + sequence) as PageId).collect()
}
