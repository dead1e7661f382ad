//! Times the attention kernels alone, with DeepSeek-V3.2's sizes, and compares each with what the card could do.

mod rig;
mod stopwatch;

use baton_pages::CacheDtype;

pub use self::rig::Work;
use self::rig::{INDEXER, LATENT, NOPE, ROPE, Rig, VALUE};
pub use self::stopwatch::{Card, Ceilings};
use super::attention::Stage;
use crate::Result;

const HEADS: usize = 128;
const SPARSE_WORK: [Work; 4] = [
    Work::decode(32, 8000),
    Work::decode(32, 64_000),
    Work::decode(128, 16_384),
    Work { sequences: 1, queries: 4096, context: 16_384 },
];
const DENSE_WORK: [Work; 2] = [Work::decode(128, 4096), Work::decode(32, 64_000)];
/// For DeepSeek-V2-Lite's heads.
const FEW_HEADS: usize = 16;
const FEW_HEADS_WORK: [Work; 2] = [Work::decode(128, 4096), Work::decode(1, 32_768)];

#[derive(Debug)]
pub struct Report {
    pub gpu: String,
    pub ceilings: Ceilings,
    /// What the indexer takes for steps of up to `max_rows` rows and contexts of up to `max_context` tokens.
    pub indexer_scratch_bytes: usize,
    pub max_rows: usize,
    pub max_context: usize,
    pub timings: Vec<Timing>,
}

#[derive(Debug)]
pub struct Timing {
    /// `sparse` or `dense`.
    pub attention: &'static str,
    pub heads: usize,
    pub dtype: CacheDtype,
    pub work: Work,
    pub stage: &'static str,
    /// The median, each run starting with L2 flushed.
    pub seconds: f64,
    /// The bytes that it must move or the products that it must take, whichever is slower at the ceilings.
    pub floor_seconds: f64,
}

impl Timing {
    pub fn share_of_floor(&self) -> f64 {
        self.floor_seconds / self.seconds
    }
}

/// Runs every case on one card.
pub fn run(ordinal: usize) -> Result<Report> {
    let card = Card::open(ordinal)?;
    let (ceilings, rig) = (card.ceilings()?, Rig::new(ordinal, HEADS, CacheDtype::Bf16)?);
    let indexer_scratch_bytes = rig.indexer_bytes()?;
    let mut timings = time_all(rig, ceilings, &SPARSE_WORK, &DENSE_WORK)?;
    timings.extend(time_all(Rig::new(ordinal, HEADS, CacheDtype::Fp8)?, ceilings, &SPARSE_WORK, &DENSE_WORK)?);
    for dtype in [CacheDtype::Bf16, CacheDtype::Fp8] {
        timings.extend(time_all(Rig::new(ordinal, FEW_HEADS, dtype)?, ceilings, &[], &FEW_HEADS_WORK)?);
    }
    let (gpu, max_rows, max_context) = (card.describe()?.name, rig::LIMITS.rows, rig::LIMITS.context);
    Ok(Report { gpu, ceilings, indexer_scratch_bytes, max_rows, max_context, timings })
}

fn time_all(mut rig: Rig, ceilings: Ceilings, sparse: &[Work], dense: &[Work]) -> Result<Vec<Timing>> {
    use Stage::*;
    let parts: [(_, &[_]); 5] = [
        ("scores", &[Score]),
        ("top-k", &[Select]),
        ("attention", &[Attend]),
        ("all three", &[Score, Select, Attend]),
        ("with projections", &Stage::ALL),
    ];
    let (heads, dtype, row_bytes, mut timings) = (rig.heads, rig.dtype, rig.row_bytes()?, Vec::new());
    for &work in sparse {
        let floors = Floors { ceilings, heads, row_bytes, work };
        for (stage, stages) in parts {
            let seconds = rig.time_sparse(work, stages)?;
            let floor_seconds = stages.iter().map(|&stage| floors.sparse(stage)).sum();
            timings.push(Timing { attention: "sparse", heads, dtype, work, stage, seconds, floor_seconds });
        }
    }
    for &work in dense {
        let floor_seconds = Floors { ceilings, heads, row_bytes, work }.attention(work.context);
        let seconds = rig.time_dense(work)?;
        timings.push(Timing { attention: "dense", heads, dtype, work, stage: "attention", seconds, floor_seconds });
    }
    Ok(timings)
}

/// The least time that each stage of some work could take.
struct Floors {
    ceilings: Ceilings,
    heads: usize,
    row_bytes: usize,
    work: Work,
}

impl Floors {
    fn seconds(&self, bytes: usize, multiplications: usize) -> f64 {
        (bytes as f64 / self.ceilings.bytes_per_second).max(2.0 * multiplications as f64 / self.ceilings.flops)
    }

    /// Each query attends to `keys` rows.
    fn attention(&self, keys: usize) -> f64 {
        let Work { sequences, queries, context } = self.work;
        let (rows_read, values) = (context.min(queries * keys), queries * self.heads * (2 * LATENT + ROPE));
        self.seconds(sequences * (rows_read * self.row_bytes + 2 * values), sequences * values * keys)
    }

    fn sparse(&self, stage: Stage) -> f64 {
        let Work { sequences, queries, context } = self.work;
        let (rows, scores) = (sequences * queries, sequences * (context + 1 - queries..=context).sum::<usize>());
        let projection = |size| {
            let weights = self.heads * size * LATENT;
            self.seconds(2 * (weights + rows * self.heads * (size + LATENT)), rows * weights)
        };
        match stage {
            // A product in FP8 counts as half of one in bf16.
            Stage::Score => self.seconds(
                sequences * context * (INDEXER.head_size + 4) + 4 * scores,
                scores * INDEXER.heads * INDEXER.head_size / 2,
            ),
            Stage::Select | Stage::Mask => self.seconds(4 * (scores + rows * INDEXER.top_k), 0),
            Stage::Absorb => projection(NOPE),
            Stage::Attend => self.attention(INDEXER.top_k),
            Stage::Unabsorb => projection(VALUE),
        }
    }
}
