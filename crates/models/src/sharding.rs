//! Whether a model can be divided among some ranks, and where a pipeline cuts it.

use std::ops::Range;

use baton_kernels::{Parallelism, Rank};

use crate::{AttentionConfig, FeedForwardConfig, LayerConfig, ModelConfig};

impl LayerConfig {
    /// Its heads, and the groups that they form.
    fn heads(&self) -> (usize, usize) {
        match &self.attention {
            AttentionConfig::Gqa(gqa) => (gqa.heads, gqa.sizes.kv_heads),
            AttentionConfig::Mla(mla) => (mla.heads, mla.heads),
            AttentionConfig::Delta(delta) => (delta.heads, delta.key_heads),
            AttentionConfig::Compressed(config) => (config.spec.heads, config.groups),
        }
    }

    fn fits(&self, rank: Rank, dense_width: usize) -> Result<(), String> {
        let (heads, groups) = self.heads();
        if rank.heads(heads, groups).heads.is_empty() {
            return Err(format!("{heads} heads"));
        }
        let (dense, expert) = match &self.feed_forward {
            FeedForwardConfig::Dense => (dense_width, 0),
            FeedForwardConfig::Moe(moe) => (moe.shared_width, moe.spec.width),
        };
        match [(dense, rank.mlp_width(dense)), (expert, rank.expert_width(expert))] {
            [(width @ 1.., own), _] | [_, (width @ 1.., own)] if own.is_empty() => {
                Err(format!("MLP of {width} values"))
            }
            _ => Ok(()),
        }
    }
}

impl ModelConfig {
    /// Refuses sizes that would leave a rank without a share.
    pub fn check_parallelism(&self, sizes: Parallelism) -> Result<(), String> {
        let Parallelism { tensor, pipeline, experts } = sizes;
        if !tensor.is_multiple_of(experts) && !experts.is_multiple_of(tensor) {
            return Err(format!(
                "of --tensor-parallel-size {tensor} and --expert-parallel-size {experts}, one must divide the other"
            ));
        }
        match self.routed_experts() {
            None if experts > 1 => {
                return Err(format!(
                    "--expert-parallel-size {experts} needs a model with experts, and this one has none; \
                     --tensor-parallel-size spreads any model over several GPUs"
                ));
            }
            Some(routed) if experts > routed => {
                return Err(format!(
                    "--expert-parallel-size {experts} must be from 1 to this model's {routed} routed experts"
                ));
            }
            _ => {}
        }
        for rank in (0..tensor).map(|index| sizes.rank(index)) {
            let too_many = |what| format!("--tensor-parallel-size {tensor} is too many ranks for this model's {what}");
            self.layers
                .iter()
                .chain(&self.draft)
                .try_for_each(|layer| layer.fits(rank, self.dense_width))
                .map_err(too_many)?;
            if rank.vocabulary(self.vocab).is_empty() {
                return Err(too_many(format!("{} tokens", self.vocab)));
            }
        }
        let most = self.stage_starts().len();
        if pipeline > most {
            return Err(format!(
                "--pipeline-parallel-size {pipeline} must be at most {most}, the parts that this model's layers can be cut into"
            ));
        }
        Ok(())
    }

    /// A layer that attends to the tokens which an earlier one chose stays with that one.
    fn stage_starts(&self) -> Vec<usize> {
        let follows =
            |layer: &LayerConfig| matches!(&layer.attention, AttentionConfig::Mla(mla) if mla.reuses_selection);
        (0..self.layers.len()).filter(|&index| index == 0 || !follows(&self.layers[index])).collect()
    }

    /// The layers of a rank's stage. The first stages have the most, since the last has the head and the draft layer.
    pub(crate) fn layers_of(&self, rank: Rank) -> Range<usize> {
        let starts = self.stage_starts();
        let start = |stage: usize| starts.get((starts.len() * stage).div_ceil(rank.sizes.pipeline)).copied();
        let [first, end] = [rank.stage(), rank.stage() + 1].map(|stage| start(stage).unwrap_or(self.layers.len()));
        first..end
    }
}
