//! A checkpoint's tensors, by name and shape, loaded onto a device. Projections of one input are stacked.

use baton_checkpoint::Weights;
use baton_geometry::{Attention, Gate, Geometry, Indexer, Mla, Moe, Weight};
use baton_group::Group;
use baton_kernels::{Device, Mixture, Mlp};

use crate::{Error, group};

pub(crate) struct Model<D: Device> {
    pub embedding: D::Matrix,
    pub layers: Vec<Layer<D>>,
    pub norm: D::Vector,
    /// Absent when the embedding table serves as the head.
    pub head: Option<D::Matrix>,
    pub draft: Option<Draft<D>>,
}

/// The NextN layer. Its embedding table and head are copies of the main model's, and are not loaded.
pub(crate) struct Draft<D: Device> {
    pub embedding_norm: D::Vector,
    pub state_norm: D::Vector,
    /// Reads `[embedding | state]`.
    pub input: D::Matrix,
    pub layer: Layer<D>,
    pub norm: D::Vector,
}

pub(crate) struct Layer<D: Device> {
    pub attention_norm: D::Vector,
    /// `[queries | keys | values]` for GQA, and `[queries or their latent | latent | rope key]` for MLA.
    pub attention_in: D::Matrix,
    /// Absent for GQA.
    pub latent: Option<Latent<D>>,
    pub attention_out: D::Matrix,
    pub mlp_norm: D::Vector,
    pub mlp: FeedForward<D>,
}

pub(crate) struct Latent<D: Device> {
    pub norm: D::Vector,
    pub up: D::Matrix,
    pub query: Option<QueryLatent<D>>,
}

pub(crate) struct QueryLatent<D: Device> {
    pub norm: D::Vector,
    pub up: D::Matrix,
    pub index: Option<Index<D>>,
}

pub(crate) struct Index<D: Device> {
    /// `[key | a weight for each head]`.
    pub input: D::Matrix,
    pub norm: D::Vector,
    pub norm_bias: D::Vector,
    pub queries: D::Matrix,
}

pub(crate) enum FeedForward<D: Device> {
    Dense(Dense<D>),
    Experts(D::Mixture),
    /// In a group the routed experts see every rank's rows, and the shared MLP only this rank's.
    ExpertsAndShared(D::Mixture, Dense<D>),
}

pub(crate) struct Dense<D: Device> {
    pub gate_up: D::Matrix,
    pub down: D::Matrix,
}

impl<D: Device> Model<D> {
    pub(crate) fn load(
        device: &mut D,
        geometry: &Geometry,
        weights: &Weights,
        draft_layer: bool,
        group: Option<&Group>,
    ) -> Result<Self, Error> {
        let &Geometry { vocab, hidden, layers, tied_head, .. } = geometry;
        let mut loader = Loader { device, geometry, weights, group, prefix: String::new() };
        let embedding = loader.matrix(&[("model.embed_tokens", vocab)], hidden)?;
        let norm = loader.vector("model.norm.weight", hidden)?;
        let head = (!tied_head).then(|| loader.matrix(&[("lm_head", vocab)], hidden)).transpose()?;
        // First, since many conversions drop it and that should not take a whole load to find out.
        let draft = draft_layer.then(|| loader.draft()).transpose()?;
        let layers = (0..layers).map(|index| loader.layer(index)).collect::<Result<_, _>>()?;
        Ok(Self { embedding, layers, norm, head, draft })
    }
}

struct Loader<'a, D> {
    device: &'a mut D,
    geometry: &'a Geometry,
    weights: &'a Weights,
    group: Option<&'a Group>,
    prefix: String,
}

impl<D: Device> Loader<'_, D> {
    fn draft(&mut self) -> Result<Draft<D>, Error> {
        let &Geometry { layers, hidden, .. } = self.geometry;
        self.prefix = format!("model.layers.{layers}.");
        let embedding_norm = self.vector("enorm.weight", hidden).map_err(|error| match error {
            Error::Checkpoint(missing @ baton_checkpoint::Error::NoTensor { .. }) => {
                Error::BadSettings(format!("--num-speculative-tokens needs the weights of an MTP layer: {missing}"))
            }
            other => other,
        })?;
        Ok(Draft {
            embedding_norm,
            state_norm: self.vector("hnorm.weight", hidden)?,
            input: self.matrix(&[("eh_proj", hidden)], 2 * hidden)?,
            norm: self.vector("shared_head.norm.weight", hidden)?,
            layer: self.layer(layers)?,
        })
    }

    fn layer(&mut self, index: usize) -> Result<Layer<D>, Error> {
        self.prefix = format!("model.layers.{index}.");
        let &Geometry { layers, hidden, heads, attention, .. } = self.geometry;
        let (inputs, latent, value) = match attention {
            Attention::Gqa(gqa) => {
                let kv = gqa.kv_heads * gqa.head_size;
                let queries = ("self_attn.q_proj", heads * gqa.head_size);
                (vec![queries, ("self_attn.k_proj", kv), ("self_attn.v_proj", kv)], None, gqa.head_size)
            }
            Attention::Mla(mla) => {
                let queries = match mla.query_rank {
                    Some(rank) => ("self_attn.q_a_proj", rank),
                    None => ("self_attn.q_proj", heads * (mla.nope + mla.rope)),
                };
                let cached = ("self_attn.kv_a_proj_with_mqa", mla.latent + mla.rope);
                (vec![queries, cached], Some(self.latent(&mla)?), mla.value)
            }
        };
        Ok(Layer {
            attention_norm: self.vector("input_layernorm.weight", hidden)?,
            attention_in: self.matrix(&inputs, hidden)?,
            latent,
            attention_out: self.matrix(&[("self_attn.o_proj", hidden)], heads * value)?,
            mlp_norm: self.vector("post_attention_layernorm.weight", hidden)?,
            mlp: match &self.geometry.moe {
                Some(moe) if moe.layers.contains(&index) || index == layers => self.experts(moe)?,
                _ => FeedForward::Dense(self.dense(self.mlp("mlp", self.geometry.dense_width)?)?),
            },
        })
    }

    fn latent(&mut self, mla: &Mla) -> Result<Latent<D>, Error> {
        let up = self.weight("self_attn.kv_b_proj", self.geometry.heads * (mla.nope + mla.value), mla.latent)?;
        Ok(Latent {
            norm: self.vector("self_attn.kv_a_layernorm.weight", mla.latent)?,
            up: self.device.load_up(&up)?,
            query: mla.query_rank.map(|rank| self.query_latent(mla, rank)).transpose()?,
        })
    }

    fn query_latent(&mut self, mla: &Mla, rank: usize) -> Result<QueryLatent<D>, Error> {
        Ok(QueryLatent {
            norm: self.vector("self_attn.q_a_layernorm.weight", rank)?,
            up: self.matrix(&[("self_attn.q_b_proj", self.geometry.heads * (mla.nope + mla.rope))], rank)?,
            index: mla.indexer.map(|indexer| self.index(&indexer, rank)).transpose()?,
        })
    }

    fn index(&mut self, indexer: &Indexer, rank: usize) -> Result<Index<D>, Error> {
        let inputs = [("self_attn.indexer.wk", indexer.head_size), ("self_attn.indexer.weights_proj", indexer.heads)];
        Ok(Index {
            input: self.matrix(&inputs, self.geometry.hidden)?,
            norm: self.vector("self_attn.indexer.k_norm.weight", indexer.head_size)?,
            norm_bias: self.vector("self_attn.indexer.k_norm.bias", indexer.head_size)?,
            queries: self.matrix(&[("self_attn.indexer.wq_b", indexer.heads * indexer.head_size)], rank)?,
        })
    }

    fn dense(&mut self, Mlp { gate, up, down }: Mlp) -> Result<Dense<D>, Error> {
        Ok(Dense { gate_up: self.device.load_matrix(&[gate, up])?, down: self.device.load_matrix(&[down])? })
    }

    fn experts(&mut self, moe: &Moe) -> Result<FeedForward<D>, Error> {
        let held = self.group.map_or(0..moe.experts, |group| group::share(moe.experts, group.rank(), group.size()));
        let bias = || self.weights.vector(&format!("{}mlp.gate.e_score_correction_bias", self.prefix), moe.experts);
        let expert = |index| self.mlp(&format!("mlp.experts.{index}"), moe.width);
        let mut mixture = Mixture {
            router: self.weight("mlp.gate", moe.experts, self.geometry.hidden)?,
            bias: (moe.gate == Gate::BiasedSigmoid).then(bias).transpose()?,
            first_routed: held.start,
            routed: held.map(expert).collect::<Result<_, _>>()?,
            shared: (moe.shared > 0).then(|| self.mlp("mlp.shared_experts", moe.shared * moe.width)).transpose()?,
        };
        let apart = mixture.shared.take_if(|_| self.group.is_some());
        let mixture = self.device.load_mixture(&mixture)?;
        Ok(match apart {
            Some(shared) => FeedForward::ExpertsAndShared(mixture, self.dense(shared)?),
            None => FeedForward::Experts(mixture),
        })
    }

    fn mlp(&self, name: &str, width: usize) -> Result<Mlp, Error> {
        let hidden = self.geometry.hidden;
        Ok(Mlp {
            gate: self.weight(&format!("{name}.gate_proj"), width, hidden)?,
            up: self.weight(&format!("{name}.up_proj"), width, hidden)?,
            down: self.weight(&format!("{name}.down_proj"), hidden, width)?,
        })
    }

    fn matrix(&mut self, parts: &[(&str, usize)], columns: usize) -> Result<D::Matrix, Error> {
        let parts = parts.iter().map(|&(name, rows)| self.weight(name, rows, columns));
        let parts = parts.collect::<Result<Vec<_>, _>>()?;
        Ok(self.device.load_matrix(&parts)?)
    }

    fn vector(&mut self, name: &str, len: usize) -> Result<D::Vector, Error> {
        Ok(self.device.load_vector(&self.weights.vector(&format!("{}{name}", self.prefix), len)?)?)
    }

    fn weight(&self, name: &str, rows: usize, columns: usize) -> Result<Weight, Error> {
        Ok(self.weights.matrix(&format!("{}{name}.weight", self.prefix), rows, columns)?)
    }
}
