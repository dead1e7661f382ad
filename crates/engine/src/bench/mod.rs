//! Times the model step alone, with no scheduler, mesh or HTTP, and compares it with what the device could do.

mod ceilings;
mod estimate;
mod floor;
mod steps;

use std::time::Instant;

use baton_models::Pretrained;
use baton_pages::{PAGE_TOKENS, pages_for};
use serde::Serialize;

use self::ceilings::{Ceilings, Meter};
pub use self::estimate::{Estimate, Hardware, estimate};
use self::floor::Floors;
use self::steps::{Drafts, Steps};
use crate::{Engine, Error, Settings, place_workers};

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

/// What the model does without its draft layer. A floor is the least time that the work could take at the ceilings.
#[derive(Clone, Debug, Serialize)]
pub struct Rates {
    pub prefill_tokens_per_s: f64,
    pub prefill_ms: f64,
    pub prefill_floor_ms: f64,
    pub prefill_share_of_floor: f64,
    pub decode_tokens_per_s: f64,
    pub decode_step_ms: f64,
    pub decode_floor_ms: f64,
    pub decode_share_of_floor: f64,
    #[serde(flatten)]
    pub ceilings: Ceilings,
    /// Worked out from the config.
    pub weight_bytes: usize,
    /// How much of a card's free memory went, the pool and scratch included.
    pub gpu_bytes: Option<usize>,
    pub speculation: Option<Speculation>,
    /// What a step of a whole replica would do besides, if this was one rank of several.
    pub left_out: Option<String>,
}

/// A step that verifies each sequence's drafts and then makes as many new ones.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Speculation {
    pub drafts: usize,
    pub rejected_step_ms: f64,
    pub accepted_step_ms: f64,
}

impl Workload {
    /// The longest sequence that decoding makes. A step verifies its drafts and then makes more.
    ///
    /// State cannot go back, so with state each round goes on from the last, under either verdict.
    fn decoded_len(&self, drafts: usize, has_state: bool) -> usize {
        let rounds = if has_state { (1 + ROUNDS) * (1 + drafts.min(1)) } else { 1 };
        self.context + rounds * self.steps + if drafts > 0 { 2 * drafts + 1 } else { 0 }
    }

    /// `settings`, with room for this workload and no more.
    fn fit(&self, checkpoint: &Pretrained, settings: &Settings) -> Result<Settings, Error> {
        let layout = settings.network(checkpoint.config(), false).device.layout(settings.kv_cache_dtype)?;
        let decoded = self.decoded_len(settings.num_speculative_tokens, layout.state_bytes > 0);
        let (len, limit) = (decoded.max(self.prompt_tokens), checkpoint.max_model_len());
        if len > limit {
            let problem = format!("the workload needs sequences of {len} tokens, and the model's limit is {limit}");
            return Err(Error::BadSettings(problem));
        }
        let pages = (self.batch * pages_for(decoded)).max(self.prompts * pages_for(self.prompt_tokens));
        let (kv_cache_tokens, max_num_seqs) = (Some(pages * PAGE_TOKENS), Some(self.batch.max(self.prompts)));
        let state_slots = max_num_seqs.map(|sequences| sequences + 1);
        Ok(Settings {
            kv_cache_tokens,
            state_slots,
            max_num_seqs,
            max_model_len: None,
            leaves_out_collectives: true,
            ..settings.clone()
        })
    }
}

/// Of several tensor ranks only the first runs. With speculation the model is loaded twice, since the draft layer adds work to every step.
pub fn bench_model(checkpoint: &Pretrained, settings: &Settings, workload: Workload) -> Result<Rates, Error> {
    settings.check(checkpoint)?;
    let Workload { batch, context, steps, prompts, prompt_tokens } = workload;
    let speculating = workload.fit(checkpoint, settings)?;
    let plain = Settings { num_speculative_tokens: 0, ..speculating.clone() };
    let placement = place_workers(checkpoint, &plain, 1)?[0];
    let [plain, speculating] = [plain, speculating].map(|settings| Settings { device: placement.device, ..settings });

    let meter = Meter::open(placement)?;
    // First, since a card copies more slowly for a while after a model has been freed.
    let ceilings = meter.ceilings()?;
    let free_before = meter.free_gpu_bytes()?;
    let mut engine = Engine::load(checkpoint, &plain)?;
    let free_after = meter.free_gpu_bytes()?;
    let prefill_ms = 1e3 * median_seconds(|| Steps::new(&mut engine, prompts).prefill(prompt_tokens))?;
    let [decode_step_ms] = step_ms(engine, workload, [Drafts::Rejected])?;

    let speculate = |drafts| {
        let (engine, verdicts) = (Engine::load(checkpoint, &speculating)?, [Drafts::Rejected, Drafts::Accepted]);
        let [rejected_step_ms, accepted_step_ms] = step_ms(engine, workload, verdicts)?;
        Ok::<_, Error>(Speculation { drafts, rejected_step_ms, accepted_step_ms })
    };
    let speculation = Some(settings.num_speculative_tokens).filter(|&drafts| drafts > 0).map(speculate).transpose()?;

    let floors = Floors::new(checkpoint, settings.kv_cache_dtype, settings.parallelism);
    let prefill_floor_ms = ceilings.ms(floors.prefill(prompts, prompt_tokens)?);
    let decode_floor_ms = ceilings.ms(floors.decode(batch, context + steps.div_ceil(2))?);
    let left_out = (settings.parallelism.tensor > 1).then(|| {
        let (others, sums) = (settings.parallelism.tensor - 1, 2 * checkpoint.config().layers.len() + 1);
        format!("the other {others} ranks, {sums} all-reduces a step, the gathering of logits and the sharing of tokens, so a real step takes longer")
    });
    Ok(Rates {
        prefill_tokens_per_s: 1e3 * (prompts * prompt_tokens) as f64 / prefill_ms,
        prefill_ms,
        prefill_floor_ms,
        prefill_share_of_floor: prefill_floor_ms / prefill_ms,
        decode_tokens_per_s: 1e3 * batch as f64 / decode_step_ms,
        decode_step_ms,
        decode_floor_ms,
        decode_share_of_floor: decode_floor_ms / decode_step_ms,
        ceilings,
        weight_bytes: floors.weight_bytes(),
        gpu_bytes: free_before.zip(free_after).map(|(before, after)| before.saturating_sub(after)),
        speculation,
        left_out,
    })
}

/// The time of a decode step under each verdict.
fn step_ms<const N: usize>(mut engine: Engine, workload: Workload, verdicts: [Drafts; N]) -> Result<[f64; N], Error> {
    let Workload { batch, context, steps, .. } = workload;
    let (has_state, mut first) = (engine.capacity().state_slots > 0, context);
    let len = workload.decoded_len(engine.capacity().num_speculative_tokens, has_state);
    let (mut sequences, mut times) = (Steps::new(&mut engine, batch), [0.0; N]);
    sequences.prefill(context)?;
    for (time, verdict) in times.iter_mut().zip(verdicts) {
        let round = || {
            let positions = first..first + steps;
            if has_state {
                first = positions.end;
            }
            sequences.decode(positions, len, verdict)
        };
        *time = 1e3 * median_seconds(round)? / steps as f64;
    }
    Ok(times)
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
