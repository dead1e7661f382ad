//! A tower's parameters, and the memory that it works in.

use baton_kernels::TowerSpec;

use super::VisionConfig;
use crate::builder::Builder;
use crate::parameters::{MatrixId, VectorId};
use crate::{ModelConfig, Parameters};

pub struct Tower {
    pub config: VisionConfig,
    pub spec: TowerSpec,
    pub(crate) parameters: Parameters,
    /// The text model's hidden size.
    pub(super) out_width: usize,
    pub(super) patches: Linear,
    pub(super) positions: MatrixId,
    pub(super) layers: Vec<Layer>,
    pub(super) last_norm: Norm,
    pub(super) merger_hidden: Option<Linear>,
    pub(super) merger_out: Linear,
}

pub(super) struct Layer {
    pub norms: [Norm; 2],
    pub qkv: Linear,
    pub attention_out: Linear,
    pub up: Linear,
    pub down: Linear,
}

#[derive(Clone, Copy)]
pub(super) struct Linear {
    pub weight: MatrixId,
    pub bias: Option<VectorId>,
}

/// A LayerNorm's weight and bias.
pub(super) type Norm = [VectorId; 2];

impl Tower {
    pub(crate) fn declare(config: &VisionConfig, model: &ModelConfig) -> Self {
        let &VisionConfig { ref processor, hidden, heads, mlp_width, norm_eps, position_side, names, .. } = config;
        let (mut builder, merged) = (Builder::default(), processor.merge.pow(2));
        let b = &mut builder;
        let mut kernel = vec![3, processor.patch, processor.patch];
        if names.takes_video {
            kernel.insert(1, processor.repeats);
        }
        let patches = Linear {
            weight: b.convolution(names.patches, hidden, kernel),
            bias: Some(b.vector(&format!("{}.bias", names.patches), hidden)),
        };
        let positions = b.table(names.positions, position_side * position_side, hidden);
        let mut layers = Vec::new();
        for index in 0..config.layers {
            b.prefix = format!("{}.{index}.", names.layers);
            layers.push(Layer {
                norms: names.norms.map(|name| norm(b, name, hidden)),
                qkv: linear(b, names.qkv, 3 * hidden, hidden),
                attention_out: linear(b, &[names.attention_out], hidden, hidden),
                up: linear(b, &[names.mlp[0]], mlp_width, hidden),
                down: linear(b, &[names.mlp[1]], hidden, mlp_width),
            });
        }
        b.prefix.clear();
        let (last_norm, joined) = (norm(b, names.last_norm, hidden), merged * hidden);
        let merger_hidden = names.merger_hidden.map(|name| linear(b, &[name], joined, joined));
        let merger_out = match merger_hidden {
            Some(_) => linear(b, &[names.merger_out], model.hidden, joined),
            None => Linear { weight: b.table(names.merger_out, model.hidden, joined), bias: None },
        };
        let most = merged * processor.frame_tokens_max().min(model.max_model_len);
        Self {
            config: config.clone(),
            spec: TowerSpec { heads, head_size: hidden / heads, patches: most, norm_eps },
            parameters: builder.parameters,
            out_width: model.hidden,
            patches,
            positions,
            layers,
            last_norm,
            merger_hidden,
            merger_out,
        }
    }

    /// The rows and the width of each tensor: the residual, a block's input and output, and its inner rows; and then
    /// the merged rows and the embeddings.
    pub fn tensors(&self) -> [(usize, usize); 6] {
        let VisionConfig { ref processor, hidden, mlp_width, .. } = self.config;
        let (patches, merged) = (self.spec.patches, processor.merge.pow(2));
        let (narrow, tokens) = ((patches, hidden), patches / merged);
        let wide = (patches, processor.patch_len().max(3 * hidden).max(mlp_width));
        [narrow, narrow, wide, (tokens, merged * hidden), (tokens, merged * hidden), (tokens, self.out_width)]
    }
}

/// Projections of one input, with `rows` between them.
fn linear(b: &mut Builder, names: &[&str], rows: usize, columns: usize) -> Linear {
    let each = [rows / names.len()];
    let weight = match names {
        [name] => b.table(name, rows, columns),
        _ => b.matrix(&Vec::from_iter(names.iter().map(|&name| (name, each[0]))), columns),
    };
    let biases = Vec::from_iter(names.iter().map(|name| format!("{name}.bias")));
    let biases = Vec::from_iter(biases.iter().map(|name| (name.as_str(), &each[..])));
    Linear { weight, bias: Some(b.joined_vector(&biases)) }
}

fn norm(b: &mut Builder, name: &str, len: usize) -> Norm {
    ["weight", "bias"].map(|part| b.vector(&format!("{name}.{part}"), len))
}
