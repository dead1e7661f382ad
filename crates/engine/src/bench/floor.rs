//! The least that a step must read and multiply, from the model's config.

use baton_checkpoint::Checkpoint;
use baton_geometry::{Attention, Geometry, Indexer};
use baton_pages::{CacheDtype, Layout};

use crate::Error;
use crate::memory::{attention_matrices, rank_weight_bytes};

#[derive(Clone, Copy, Debug)]
pub(super) struct Work {
    pub bytes: f64,
    pub multiplications: f64,
}

pub(super) struct Floors<'a> {
    checkpoint: &'a Checkpoint,
    geometry: &'a Geometry,
    layout: Layout,
}

impl<'a> Floors<'a> {
    pub(super) fn new(checkpoint: &'a Checkpoint, dtype: CacheDtype) -> Result<Self, Error> {
        let geometry = checkpoint.geometry();
        Ok(Self { checkpoint, geometry, layout: geometry.layout(dtype)? })
    }

    /// One step of sequences that each see `keys` tokens.
    pub(super) fn decode(&self, batch: usize, keys: usize) -> Work {
        let &Geometry { layers, hidden, vocab, attention, .. } = self.geometry;
        let head = match attention {
            Attention::Gqa(gqa) => 2 * gqa.head_size,
            Attention::Mla(mla) => 2 * mla.latent + mla.rope,
        };
        // An indexer reads its own key of every token, and attention only the rows that it picks.
        let passed_over = (keys - self.attended(keys)) * layers * self.layout.regions[0].row_bytes[0];
        let cache = keys * self.layout.bytes_per_token() - passed_over;
        let each = self.weights_multiplied(layers) + (vocab * hidden + layers * self.attention(keys, head)) as f64;
        Work { bytes: self.weights_read(batch) + (batch * cache) as f64, multiplications: batch as f64 * each }
    }

    /// Only arithmetic counts. A fill ends where the last layer has its pages, so that layer is left out.
    pub(super) fn prefill(&self, prompts: usize, tokens: usize) -> Work {
        let head = match self.geometry.attention {
            Attention::Gqa(gqa) => 2 * gqa.head_size,
            Attention::Mla(mla) => mla.nope + mla.rope + mla.value,
        };
        let layers = self.geometry.layers - 1;
        let attention: f64 = (1..=tokens).map(|keys| self.attention(keys, head) as f64).sum();
        let each = tokens as f64 * self.weights_multiplied(layers) + layers as f64 * attention;
        Work { bytes: 0.0, multiplications: prompts as f64 * each }
    }

    /// The bytes of the weights that `rows` are expected to touch, if each picks its experts at random.
    fn weights_read(&self, rows: usize) -> f64 {
        let &Geometry { hidden, vocab, tied_head, ref moe, .. } = self.geometry;
        let held = |ranks| rank_weight_bytes(self.checkpoint, ranks, false) as f64;
        let untouched = moe.as_ref().filter(|moe| moe.experts > 1).map_or(0.0, |moe| {
            let experts = moe.experts as f64;
            // With a rank for each expert, one holds all but the other ranks' experts.
            let routed = (held(1) - held(moe.experts)) * experts / (experts - 1.0);
            routed * (1.0 - moe.active as f64 / experts).powi(rows as i32)
        });
        held(1) - untouched - if tied_head { 0.0 } else { (2 * vocab * hidden) as f64 }
    }

    /// The weights that one token is multiplied by in the first `layers`.
    fn weights_multiplied(&self, layers: usize) -> f64 {
        let &Geometry { hidden, dense_width, ref moe, .. } = self.geometry;
        let attention: usize = attention_matrices(self.geometry).iter().map(|(_, rows, columns)| rows * columns).sum();
        let mlp = |layer| match moe {
            Some(moe) if moe.layers.contains(&layer) => 3 * (moe.active + moe.shared) * moe.width + moe.experts,
            _ => 3 * dense_width,
        };
        (0..layers).map(|layer| attention + hidden * mlp(layer)).sum::<usize>() as f64
    }

    /// One query's multiplications in one layer, where a head takes `head` for each key.
    fn attention(&self, keys: usize, head: usize) -> usize {
        // Index scores are taken in FP8, where a product counts as half.
        let indexer = self.indexer().filter(|indexer| keys > indexer.top_k);
        let scores = indexer.map_or(0, |indexer| keys * indexer.heads * indexer.head_size / 2);
        scores + self.attended(keys) * self.geometry.heads * head
    }

    fn attended(&self, keys: usize) -> usize {
        self.indexer().map_or(keys, |indexer| keys.min(indexer.top_k))
    }

    fn indexer(&self) -> Option<Indexer> {
        if let Attention::Mla(mla) = self.geometry.attention { mla.indexer } else { None }
    }
}

#[cfg(test)]
mod tests {
    use baton_checkpoint::Spec;

    use super::*;

    fn with_floors<T>(folder: &str, measure: impl FnOnce(&Floors) -> T) -> T {
        let model = format!("{}/../../tests/reference/{folder}", env!("CARGO_MANIFEST_DIR"));
        let checkpoint = Checkpoint::open(&Spec { model, revision: None, max_model_len: None }).unwrap();
        measure(&Floors::new(&checkpoint, CacheDtype::Bf16).unwrap())
    }

    /// To the nearest tenth of a billion.
    fn billions(count: f64) -> f64 {
        (count / 1e8).round() / 10.0
    }

    #[test]
    fn one_token_reads_the_active_parameters_and_a_large_batch_reads_every_expert() {
        // V2-Lite has 15.7 billion parameters, of which 0.2 are the embedding table and 2.45 are active.
        let work = [1, 128].map(|batch| with_floors("v2-lite", |floors| floors.decode(batch, 0)));
        assert_eq!(work.map(|work| billions(work.bytes)), [4.9, 31.0]);
        assert_eq!(billions(2.0 * work[0].multiplications), 4.9);
    }

    #[test]
    fn sparse_attention_reads_only_index_keys_of_a_longer_context() {
        let growth = |folder| with_floors(folder, |floors| floors.decode(1, 9000).bytes - floors.decode(1, 8000).bytes);
        assert_eq!(growth("v2-lite").round(), 1000.0 * 27.0 * 576.0 * 2.0);
        assert_eq!(growth("v32").round(), 1000.0 * 61.0 * (128.0 + 4.0));
    }

    #[test]
    fn a_prompt_costs_its_tokens_and_their_pairs() {
        let cost = |tokens| with_floors("v2-lite", |floors| floors.prefill(2, tokens).multiplications);
        assert_eq!(billions(cost(1)), 4.3);
        assert_eq!(cost(100) - 100.0 * cost(1), 2.0 * 4950.0 * 26.0 * 16.0 * (192.0 + 128.0));
    }
}
