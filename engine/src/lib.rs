//! A model's forward pass, written once for every device.
//!
//! [`Engine::load`] picks a device, sizes the page pool and loads a checkpoint. [`Engine::step`] runs one batch.

mod bench;
#[cfg(feature = "cuda")]
mod cuda;
mod forward;
mod load;
mod memory;
mod model;
mod settings;

use std::sync::Arc;

use baton_kernels::{Limits, MAX_TOP_LOGPROBS, Pool, Sample, Step};
use baton_pages::{Fingerprint, PageId, Token, pages_for};

pub use bench::{Rates, Workload, bench_model};
pub use load::{Placement, place_workers};
pub use memory::Bytes;
pub use settings::{DeviceChoice, Settings};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Checkpoint(#[from] baton_checkpoint::Error),
    #[error(transparent)]
    Layout(#[from] baton_geometry::LayoutError),
    #[error(transparent)]
    Device(#[from] baton_kernels::Error),
    #[error("{0}")]
    NoDevice(String),
    #[error("{0}")]
    WillNotFit(String),
    #[error("a step is malformed: {0}")]
    BadStep(&'static str),
}

/// Is told, on any thread, how many leading layers have all of a step's rows in the pool.
pub type Progress = Arc<dyn Fn(usize) + Send + Sync>;

/// A loaded model with its page pool.
pub struct Engine {
    runner: Box<dyn forward::Run>,
    pool: Arc<dyn Pool>,
    limits: Limits,
    capacity: Capacity,
    fingerprint: Fingerprint,
    device: DeviceChoice,
}

/// What an engine can hold and do at once.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    pub pages: usize,
    pub vocab: usize,
    /// The longest sequence. The pool holds at least one of this length.
    pub max_model_len: usize,
    pub max_num_seqs: usize,
    /// Rows in a step. A step of decodes alone may always have `max_num_seqs`.
    pub max_num_batched_tokens: usize,
}

impl Engine {
    pub fn capacity(&self) -> Capacity {
        self.capacity
    }

    pub fn fingerprint(&self) -> Fingerprint {
        self.fingerprint
    }

    pub fn device(&self) -> DeviceChoice {
        self.device
    }

    pub fn pool(&self) -> Arc<dyn Pool> {
        Arc::clone(&self.pool)
    }

    /// Runs one step to its end, and returns a sample for each decode.
    pub fn step(&mut self, step: &Step) -> Result<Vec<Sample>, Error> {
        self.step_reporting(step, None)
    }

    /// As [`Engine::step`]. If the step has chunks, `progress` hears of some of its layers before the end.
    pub fn step_reporting(&mut self, step: &Step, progress: Option<&Progress>) -> Result<Vec<Sample>, Error> {
        self.check(step).map_err(Error::BadStep)?;
        Ok(self.runner.run(step, progress)?)
    }

    /// Kernels trust their indices, so none goes to them unchecked.
    fn check(&self, step: &Step) -> Result<(), &'static str> {
        let require = |holds: bool, otherwise| if holds { Ok(()) } else { Err(otherwise) };
        let sequence = |tokens: &[Token], start: usize, pages: &[PageId]| {
            let end = start + tokens.len();
            require(start < end && end <= self.limits.context, "a position is out of range")?;
            require(tokens.iter().all(|&token| (token as usize) < self.capacity.vocab), "a token is out of range")?;
            require(pages.len() == pages_for(end), "a page table has the wrong length")?;
            require(pages.iter().all(|&page| (page as usize) < self.capacity.pages), "a page is out of range")
        };
        require((1..=self.limits.rows).contains(&step.rows()), "it has no rows, or too many")?;
        require(step.decodes.len() + step.chunks.len() <= self.limits.sequences, "it has too many sequences")?;
        for decode in &step.decodes {
            sequence(&[decode.token], decode.position, &decode.pages)?;
            require(decode.sampling.top_logprobs <= MAX_TOP_LOGPROBS, "it asks for too many logprobs")?;
            let words = self.capacity.vocab.div_ceil(32);
            require(
                decode.sampling.allowed.as_ref().is_none_or(|mask| mask.len() == words),
                "a mask has the wrong length",
            )?;
            let mut adjusted = decode.sampling.adjustments.iter().map(|adjustment| adjustment.token as usize);
            require(adjusted.all(|token| token < self.capacity.vocab), "an adjusted token is out of range")?;
        }
        step.chunks.iter().try_for_each(|chunk| sequence(&chunk.tokens, chunk.start, &chunk.pages))
    }
}
