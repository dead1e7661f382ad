//! The size of a model's weights, from its config.

use baton_checkpoint::Checkpoint;
use baton_geometry::{Attention, Geometry};

/// The side of a tile of weights on a GPU.
const TILE: usize = 128;

/// It pads a bf16 expert's sides to multiples of this, and the rows of its down projection to a tile.
const PANEL: usize = 64;

const UP_PROJECTION: &str = "self_attn.kv_b_proj";

/// What the matrices take on a GPU of the rank with the most experts. Vectors are too small to count.
pub(crate) fn rank_weight_bytes(checkpoint: &Checkpoint, ranks: usize, draft_layer: bool) -> usize {
    let geometry = checkpoint.geometry();
    let &Geometry { layers, hidden, vocab, .. } = geometry;
    let layer = |index: usize| {
        let matrix = |name: &str, rows: usize, columns: usize| {
            // Attention reads this one by rows and by columns, so a GPU keeps it dequantised.
            if name == UP_PROJECTION {
                return 2 * rows * columns;
            }
            checkpoint.matrix_size(&format!("model.layers.{index}.{name}"), rows, columns).bytes
        };
        let mlp = |name: &str, width: usize| {
            let part = |part: &str, rows, columns| matrix(&format!("{name}.{part}_proj"), rows, columns);
            part("gate", width, hidden) + part("up", width, hidden) + part("down", hidden, width)
        };
        let feed_forward = match &geometry.moe {
            // A layer's routed experts are all quantised alike.
            Some(moe) if index == layers || moe.layers.contains(&index) => {
                matrix("mlp.gate", moe.experts, hidden)
                    + moe.experts.div_ceil(ranks) * mlp("mlp.experts.0", moe.width)
                    + if moe.shared > 0 { mlp("mlp.shared_experts", moe.shared * moe.width) } else { 0 }
            }
            _ => mlp("mlp", geometry.dense_width),
        };
        let joining = (index == layers).then_some(("eh_proj", hidden, 2 * hidden));
        let others = attention_matrices(geometry).into_iter().chain(joining);
        feed_forward + others.map(|(name, rows, columns)| matrix(name, rows, columns)).sum::<usize>()
    };
    let tables = if geometry.tied_head { 1 } else { 2 } * 2 * vocab * hidden;
    tables + (0..layers + usize::from(draft_layer)).map(layer).sum::<usize>()
}

/// The most that padding bf16 experts adds to [`rank_weight_bytes`].
pub(crate) fn expert_padding_bytes(geometry: &Geometry, ranks: usize, draft_layer: bool) -> usize {
    let (Some(moe), hidden) = (&geometry.moe, geometry.hidden) else { return 0 };
    let padded =
        moe.width.next_multiple_of(PANEL) * (2 * hidden.next_multiple_of(PANEL) + hidden.next_multiple_of(TILE));
    let experts = (moe.layers.len() + usize::from(draft_layer)) * (moe.experts.div_ceil(ranks) + moe.shared);
    2 * experts * (padded - 3 * moe.width * hidden)
}

/// The name, rows and columns of each.
pub(crate) fn attention_matrices(
    &Geometry { hidden, heads, attention, .. }: &Geometry,
) -> Vec<(&'static str, usize, usize)> {
    let mla = match attention {
        Attention::Mla(mla) => mla,
        Attention::Gqa(gqa) => {
            let (queries, cached) = (heads * gqa.head_size, gqa.kv_heads * gqa.head_size);
            return vec![
                ("self_attn.q_proj", queries, hidden),
                ("self_attn.k_proj", cached, hidden),
                ("self_attn.v_proj", cached, hidden),
                ("self_attn.o_proj", hidden, queries),
            ];
        }
    };
    let queries = heads * (mla.nope + mla.rope);
    let mut matrices = match mla.query_rank {
        Some(rank) => vec![("self_attn.q_a_proj", rank, hidden), ("self_attn.q_b_proj", queries, rank)],
        None => vec![("self_attn.q_proj", queries, hidden)],
    };
    matrices.extend([
        ("self_attn.kv_a_proj_with_mqa", mla.latent + mla.rope, hidden),
        (UP_PROJECTION, heads * (mla.nope + mla.value), mla.latent),
        ("self_attn.o_proj", hidden, heads * mla.value),
    ]);
    if let (Some(indexer), Some(rank)) = (mla.indexer, mla.query_rank) {
        matrices.extend([
            ("self_attn.indexer.wk", indexer.head_size, hidden),
            ("self_attn.indexer.weights_proj", indexer.heads, hidden),
            ("self_attn.indexer.wq_b", indexer.heads * indexer.head_size, rank),
        ]);
    }
    matrices
}

#[cfg(test)]
mod tests {
    use std::fs;

    use baton_checkpoint::Spec;

    use super::*;

    fn open(folder: &str) -> Checkpoint {
        let model = format!("{}/../../tests/reference/{folder}", env!("CARGO_MANIFEST_DIR"));
        Checkpoint::open(&Spec { model, revision: None, max_model_len: None }).unwrap()
    }

    fn whole(folder: &str) -> usize {
        rank_weight_bytes(&open(folder), 1, false)
    }

    #[test]
    fn the_estimate_is_within_two_percent_of_the_file() {
        let names = ["llama", "llama3", "deepseek_v2_lite", "deepseek_v2_grouped", "deepseek_v32_aligned"];
        for name in names.into_iter().chain(["deepseek_v3_mtp"]) {
            let checkpoint = open(&format!("models/{name}"));
            let file = fs::read(checkpoint.folder().join("model.safetensors")).unwrap();
            let header = u64::from_le_bytes(*file.first_chunk().unwrap()) as usize;
            // A NextN layer's copies of the embedding table and the head stay in the file.
            let (drafts, &Geometry { vocab, hidden, .. }) = (checkpoint.draft_layers(), checkpoint.geometry());
            let loaded = file.len() - header - drafts * 4 * vocab * hidden;
            let share = rank_weight_bytes(&checkpoint, 1, drafts > 0) as f64 / loaded as f64;
            assert!((0.98..=1.0).contains(&share), "{name}: {share}");
        }
    }

    #[test]
    fn real_models_have_their_published_sizes() {
        assert_eq!(whole("v2-lite") / 2 / 100_000_000, 157, "15.7 billion parameters");
        assert_eq!(whole("kimi-k2-thinking") / 1_000_000_000, 594, "594 GB of files");
        // Its files also have those two copies, but hold `kv_b_proj` in FP8, and a tile's scale only once.
        let held = rank_weight_bytes(&open("v32"), 1, true) + 4 * 129_280 * 7168 - 62 * 32_768 * 512;
        assert_eq!(held / 16_512 * 16_388 / 1_000_000_000, 689, "689 GB of files");
    }

    #[test]
    fn v2_lite_takes_52_percent_in_fp8_and_34_in_w4a16() {
        let percent = |folder| (100.0 * whole(folder) as f64 / whole("v2-lite") as f64).round();
        assert_eq!([percent("v2-lite-fp8"), percent("v2-lite-w4a16")], [52.0, 34.0]);
    }

    #[test]
    fn only_experts_of_odd_sizes_are_padded() {
        for name in ["v2-lite", "v32", "kimi-k2-thinking"] {
            assert_eq!(expert_padding_bytes(open(name).geometry(), 1, true), 0, "{name}");
        }
        let mut geometry = open("v2-lite").geometry().clone();
        geometry.moe.as_mut().unwrap().width = 1400;
        assert_eq!(expert_padding_bytes(&geometry, 2, false), 26 * (32 + 2) * 3 * 8 * 2048 * 2);
    }

    #[test]
    fn ranks_share_the_routed_experts_and_nothing_else() {
        let (checkpoint, expert) = (open("v2-lite"), 26 * 3 * 1408 * 2048 * 2);
        let shed = |ranks| whole("v2-lite") - rank_weight_bytes(&checkpoint, ranks, false);
        assert_eq!([2, 3, 64].map(shed), [32, 42, 63].map(|experts| experts * expert));
    }
}
