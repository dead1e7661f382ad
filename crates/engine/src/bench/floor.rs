//! The least that a step must read and multiply, from the model's config.

use baton_models::{Network, Options, Pretrained};
use baton_pages::CacheDtype;

use crate::{Error, Parallelism};

#[derive(Clone, Copy, Debug)]
pub(super) struct Work {
    pub bytes: f64,
    pub multiplications: f64,
}

pub(super) struct Floors<'a> {
    checkpoint: &'a Pretrained,
    network: Network,
    dtype: CacheDtype,
    /// What a prompt's token is multiplied by.
    prompt_weights: usize,
}

impl<'a> Floors<'a> {
    /// For one rank of each stage together.
    pub(super) fn new(checkpoint: &'a Pretrained, dtype: CacheDtype, sizes: Parallelism) -> Self {
        let rank = Parallelism { pipeline: 1, ..sizes }.rank(0);
        let network = Network::new(checkpoint.config(), Options { rank, ..Options::default() });
        let prompt_weights = network.parameters.multiplied(checkpoint.config().layers.len() - 1, sizes.replicas());
        Self { checkpoint, dtype, network, prompt_weights }
    }

    pub(super) fn weight_bytes(&self) -> usize {
        self.network.parameters.gpu_bytes(self.checkpoint)
    }

    /// One step of sequences that each see `keys` tokens.
    pub(super) fn decode(&self, batch: usize, keys: usize) -> Result<Work, Error> {
        let (model, parameters) = (self.checkpoint.config(), &self.network.parameters);
        let rank = self.network.device.rank;
        let (head, replicas) = (rank.vocabulary(model.vocab).len() * model.hidden, rank.sizes.replicas());
        let (mut cache, mut each) = (0, parameters.multiplied(model.layers.len(), replicas) + head);
        for layer in 0..model.layers.len() {
            let cost = self.network.device.cost(layer, self.dtype, keys, true)?;
            cache += cost.bytes;
            each += cost.multiplications;
        }
        let embedding = if model.tied_head { 0 } else { 2 * head };
        let weights =
            (self.weight_bytes() - embedding) as f64 - parameters.untouched_bytes(self.checkpoint, batch * replicas);
        Ok(Work { bytes: weights + (batch * cache) as f64, multiplications: batch as f64 * each as f64 })
    }

    /// Only arithmetic counts.
    pub(super) fn prefill(&self, prompts: usize, tokens: usize) -> Result<Work, Error> {
        let each = (1..=tokens).map(|keys| self.prompt_token(keys)).sum::<Result<f64, _>>()?;
        Ok(Work { bytes: 0.0, multiplications: prompts as f64 * each })
    }

    /// The multiplications of one that sees `keys` tokens. A fill ends where the last layer has its pages, so that layer
    /// is left out.
    pub(super) fn prompt_token(&self, keys: usize) -> Result<f64, Error> {
        let mut each = self.prompt_weights;
        for layer in 0..self.checkpoint.config().layers.len() - 1 {
            each += self.network.device.cost(layer, self.dtype, keys, false)?.multiplications;
        }
        Ok(each as f64)
    }
}

#[cfg(test)]
mod tests {
    use baton_checkpoint::Spec;

    use super::*;

    fn with_floors<T>(folder: &str, measure: impl FnOnce(&Floors) -> T) -> T {
        let model = format!("{}/../../tests/reference/{folder}", env!("CARGO_MANIFEST_DIR"));
        let checkpoint = Pretrained::open(&Spec { model, revision: None, max_model_len: None }).unwrap();
        measure(&Floors::new(&checkpoint, CacheDtype::Bf16, Parallelism::default()))
    }

    /// To the nearest tenth of a billion.
    fn billions(count: f64) -> f64 {
        (count / 1e8).round() / 10.0
    }

    #[test]
    fn one_token_reads_the_active_parameters_and_a_large_batch_reads_every_expert() {
        // V2-Lite has 15.7 billion parameters, of which 0.2 are the embedding table and 2.45 are active.
        let work = [1, 128].map(|batch| with_floors("v2-lite", |floors| floors.decode(batch, 0).unwrap()));
        assert_eq!(work.map(|work| billions(work.bytes)), [4.9, 31.0]);
        assert_eq!(billions(2.0 * work[0].multiplications), 4.9);
    }

    #[test]
    fn sparse_attention_reads_only_index_keys_of_a_longer_context() {
        let growth = |folder| {
            with_floors(folder, |floors| floors.decode(1, 9000).unwrap().bytes - floors.decode(1, 8000).unwrap().bytes)
        };
        assert_eq!(growth("v2-lite").round(), 1000.0 * 27.0 * 576.0 * 2.0);
        assert_eq!(growth("v32").round(), 1000.0 * 61.0 * (128.0 + 4.0));
    }

    #[test]
    fn a_prompt_costs_its_tokens_and_their_pairs() {
        let cost = |tokens| with_floors("v2-lite", |floors| floors.prefill(2, tokens).unwrap().multiplications);
        assert_eq!(billions(cost(1)), 4.3);
        assert_eq!(cost(100) - 100.0 * cost(1), 2.0 * 4950.0 * 26.0 * 16.0 * (192.0 + 128.0));
    }
}
