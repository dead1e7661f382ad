//! DeepSeek-V3 and its NextN layer straight from the formulas, a token at a time in float64. The fixtures have only
//! first drafts, so this is what deeper ones are compared with. It shares nothing with the engine but the checkpoint.

use baton_checkpoint::{LoadFormat, Weights};
use baton_kernels::{Mla, MoeSpec};
use baton_models::{AttentionConfig, MlaConfig, ModelConfig, Pretrained};
use baton_pages::Token;
use baton_weights::Weight;

use crate::harness::Likeliest;

/// One layer's keys and values: for each position, each head's.
type Past = Vec<Vec<(Vec<f64>, Vec<f64>)>>;

pub(crate) struct Naive<'a> {
    model: &'a ModelConfig,
    attention: &'a MlaConfig,
    weights: Weights,
    pasts: Vec<Past>,
}

fn row(weight: &Weight, row: usize) -> impl Iterator<Item = f64> {
    (0..weight.columns).map(move |column| weight.value(row * weight.columns + column).into())
}

fn dot(a: impl Iterator<Item = f64>, b: &[f64]) -> f64 {
    a.zip(b).map(|(a, b)| a * b).sum()
}

fn add(sum: &mut [f64], factor: f64, terms: &[f64]) {
    sum.iter_mut().zip(terms).for_each(|(sum, term)| *sum += factor * term);
}

fn best(scores: &[f64], count: usize) -> Vec<usize> {
    let mut order = Vec::from_iter(0..scores.len());
    order.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    order[..count].to_vec()
}

fn softmax(scores: &[f64]) -> Vec<f64> {
    let total: f64 = scores.iter().map(|score| score.exp()).sum();
    scores.iter().map(|score| score.exp() / total).collect()
}

impl<'a> Naive<'a> {
    pub(crate) fn new(checkpoint: &'a Pretrained) -> Self {
        let (model, weights) = (checkpoint.config(), checkpoint.weights(LoadFormat::Auto).unwrap());
        let AttentionConfig::Mla(attention) = &model.layers[0].attention else { panic!("GQA") };
        Self { model, attention, weights, pasts: vec![Past::new(); model.layers.len() + 1] }
    }

    /// Takes in `token`, which `next` follows, and returns `depth` greedy guesses at the tokens after that.
    pub(crate) fn advance(&mut self, token: Token, mut next: Token, depth: usize) -> Vec<Likeliest> {
        let (layers, vocab) = (self.model.layers.len(), self.model.vocab);
        let last = (0..layers).fold(self.embed(token), |x, layer| self.layer(layer, x));
        let (mut state, valid) = (self.norm("model.norm", &last), self.pasts[layers].len() + 1);
        let mut guess = |_| {
            let at = format!("model.layers.{layers}");
            let halves = [("enorm", &self.embed(next)), ("hnorm", &state)];
            let joined = halves.map(|(norm, half)| self.norm(&format!("{at}.{norm}"), half)).concat();
            let out = self.layer(layers, self.linear(&format!("{at}.eh_proj"), state.len(), &joined));
            state = self.norm(&format!("{at}.shared_head.norm"), &out);
            let shares = softmax(&self.linear(&format!("{at}.shared_head.head"), vocab, &state));
            let top = best(&shares, 5).into_iter().map(|id| (id as Token, shares[id].ln() as f32));
            let (top_ids, top_logprobs): (Vec<_>, _) = top.unzip();
            next = top_ids[0];
            Likeliest { top_ids, top_logprobs }
        };
        let guesses = (0..depth).map(&mut guess).collect();
        self.pasts[layers].truncate(valid);
        guesses
    }

    fn layer(&mut self, layer: usize, mut x: Vec<f64>) -> Vec<f64> {
        let at = format!("model.layers.{layer}");
        let attended = self.attend(layer, &self.norm(&format!("{at}.input_layernorm"), &x));
        add(&mut x, 1.0, &attended);
        let (input, name) = (self.norm(&format!("{at}.post_attention_layernorm"), &x), format!("{at}.mlp"));
        let Some(moe) = self.model.layers.get(layer).or(self.model.draft.as_ref()).unwrap().moe().map(|moe| &moe.spec)
        else {
            add(&mut x, 1.0, &self.mlp(&name, self.model.dense_width, &input));
            return x;
        };
        for (expert, share) in self.route(moe, &name, &input) {
            add(&mut x, share, &self.mlp(&format!("{name}.experts.{expert}"), moe.width, &input));
        }
        add(&mut x, 1.0, &self.mlp(&format!("{name}.shared_experts"), moe.shared * moe.width, &input));
        x
    }

    fn attend(&mut self, layer: usize, x: &[f64]) -> Vec<f64> {
        let &MlaConfig { heads, sizes: Mla { latent, nope, rope, value, .. }, softmax_scale, query_rank, .. } =
            self.attention;
        let rank = query_rank.unwrap();
        let (name, position) = (|part| format!("model.layers.{layer}.self_attn.{part}"), self.pasts[layer].len());
        let narrow = self.norm(&name("q_a_layernorm"), &self.linear(&name("q_a_proj"), rank, x));
        let queries = self.linear(&name("q_b_proj"), heads * (nope + rope), &narrow);
        let cached = self.linear(&name("kv_a_proj_with_mqa"), latent + rope, x);
        let normed = self.norm(&name("kv_a_layernorm"), &cached[..latent]);
        let expanded = self.linear(&name("kv_b_proj"), heads * (nope + value), &normed);
        let rope_key = self.rotate(position, &cached[latent..]);
        let split = |head: &[f64]| ([&head[..nope], &rope_key].concat(), head[nope..].to_vec());
        self.pasts[layer].push(expanded.chunks(nope + value).map(split).collect());

        let mut mixed = vec![0.0; heads * value];
        for (head, (query, out)) in queries.chunks(nope + rope).zip(mixed.chunks_mut(value)).enumerate() {
            let query = [&query[..nope], &self.rotate(position, &query[nope..])].concat();
            let past = || self.pasts[layer].iter().map(|heads| &heads[head]);
            let scores = past().map(|(key, _)| dot(key.iter().copied(), &query) * f64::from(softmax_scale));
            softmax(&Vec::from_iter(scores)).into_iter().zip(past()).for_each(|(share, past)| add(out, share, &past.1));
        }
        self.linear(&name("o_proj"), x.len(), &mixed)
    }

    fn rotate(&self, position: usize, values: &[f64]) -> Vec<f64> {
        let rope = &self.attention.rope;
        assert!(rope.interleaved);
        let turn = |(&[a, b], frequency): (&[f64; 2], &f32)| {
            let (sin, cos) = f64::from(position as f32 * frequency).sin_cos();
            [a * cos - b * sin, b * cos + a * sin].map(|value| value * f64::from(rope.amplitude))
        };
        values.as_chunks().0.iter().zip(&rope.frequencies).flat_map(turn).collect()
    }

    fn route(&self, moe: &MoeSpec, name: &str, x: &[f64]) -> Vec<(usize, f64)> {
        let logits = self.linear(&format!("{name}.gate"), moe.experts, x);
        let scores = Vec::from_iter(logits.iter().map(|logit| 1.0 / (1.0 + (-logit).exp())));
        let bias = self.weights.vector(&format!("{name}.gate.e_score_correction_bias"), moe.experts).unwrap();
        let ranks = Vec::from_iter(row(&bias, 0).zip(&scores).map(|(bias, score)| bias + score));
        let size = moe.experts / moe.groups;
        let merits = ranks.chunks(size).map(|group| best(group, 2).iter().map(|&expert| group[expert]).sum());
        let kept = best(&Vec::from_iter(merits), moe.groups_kept);
        let eligible = best(&ranks, moe.experts).into_iter().filter(|expert| kept.contains(&(expert / size)));
        let chosen = Vec::from_iter(eligible.take(moe.active));
        let total = if moe.normalise { chosen.iter().map(|&expert| scores[expert]).sum() } else { 1.0 };
        chosen.into_iter().map(|expert| (expert, scores[expert] / total * f64::from(moe.scale))).collect()
    }

    fn mlp(&self, name: &str, width: usize, x: &[f64]) -> Vec<f64> {
        let [gate, up] = ["gate", "up"].map(|part| self.linear(&format!("{name}.{part}_proj"), width, x));
        let inner = Vec::from_iter(gate.iter().zip(up).map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up));
        self.linear(&format!("{name}.down_proj"), x.len(), &inner)
    }

    fn embed(&self, token: Token) -> Vec<f64> {
        let &ModelConfig { vocab, hidden, .. } = self.model;
        row(&self.weights.matrix("model.embed_tokens.weight", vocab, hidden).unwrap(), token as usize).collect()
    }

    fn linear(&self, name: &str, outputs: usize, x: &[f64]) -> Vec<f64> {
        let weight = self.weights.matrix(&format!("{name}.weight"), outputs, x.len()).unwrap();
        (0..outputs).map(|output| dot(row(&weight, output), x)).collect()
    }

    fn norm(&self, name: &str, x: &[f64]) -> Vec<f64> {
        let weight = self.weights.vector(&format!("{name}.weight"), x.len()).unwrap();
        let size = (dot(x.iter().copied(), x) / x.len() as f64 + f64::from(self.model.norm_eps)).sqrt();
        row(&weight, 0).zip(x).map(|(weight, value)| weight * value / size).collect()
    }
}
