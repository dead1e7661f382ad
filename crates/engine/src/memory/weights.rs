//! What a GPU adds to a model's weights.

use baton_models::Network;

/// It pads a bf16 expert's sides to multiples of a panel, and the rows of its down projection to a tile.
const PANEL: usize = 64;
const TILE: usize = 128;

/// The most that padding bf16 experts adds.
pub(crate) fn expert_padding_bytes(network: &Network) -> usize {
    let mut bytes = 0;
    for (moe, held) in network.parameters.held_experts() {
        let padded = moe.width.next_multiple_of(PANEL)
            * (2 * moe.hidden.next_multiple_of(PANEL) + moe.hidden.next_multiple_of(TILE));
        bytes += 2 * (held + moe.shared) * (padded - 3 * moe.width * moe.hidden);
    }
    bytes
}

#[cfg(test)]
mod tests {
    use std::fs;

    use baton_checkpoint::Spec;

    use baton_models::{FeedForwardConfig, ModelConfig, Pretrained};

    use super::*;
    use crate::{Parallelism, Settings};

    /// That of the last rank, which has the most experts.
    fn network(model: &ModelConfig, experts: usize, draft_layer: bool) -> Network {
        let rank = Parallelism { experts, ..Parallelism::default() }.rank(experts - 1);
        Settings { num_speculative_tokens: draft_layer.into(), ..Settings::default() }.network_of(rank, model, false)
    }

    fn rank_weight_bytes(checkpoint: &Pretrained, ranks: usize, draft_layer: bool) -> usize {
        network(checkpoint.config(), ranks, draft_layer).parameters.gpu_bytes(checkpoint)
    }

    fn open(folder: &str) -> Pretrained {
        let model = format!("{}/../../tests/reference/{folder}", env!("CARGO_MANIFEST_DIR"));
        Pretrained::open(&Spec { model, revision: None, max_model_len: None }).unwrap()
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
            let &ModelConfig { vocab, hidden, ref draft, .. } = checkpoint.config();
            let drafts = usize::from(draft.is_some());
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
    fn published_hybrids_keep_what_their_definitions_say() {
        use baton_pages::CacheDtype::{Bf16, Fp8};

        let published = [
            ("gpt-oss-20b", Bf16, 24_576, 3.0),
            ("qwen3.5-35b-fp8", Bf16, 20_480, 61.4),
            ("v4-flash", Fp8, 3850, 14.7),
        ];
        for (name, dtype, token_bytes, state_mib) in published {
            let layout = network(open(name).config(), 1, false).device.layout(dtype).unwrap();
            // Rings have rows to spare, and a page in which no group of 128 ends still has a row for one.
            let shares = [
                layout.bytes_per_token() as f64 / f64::from(token_bytes),
                layout.state_bytes as f64 / (state_mib * 1024.0 * 1024.0),
            ];
            assert!(shares.iter().all(|share| (1.0..1.1).contains(share)), "{name}: {shares:?}");
        }
    }

    #[test]
    fn v2_lite_takes_52_percent_in_fp8_and_34_in_w4a16() {
        let percent = |folder| (100.0 * whole(folder) as f64 / whole("v2-lite") as f64).round();
        assert_eq!([percent("v2-lite-fp8"), percent("v2-lite-w4a16")], [52.0, 34.0]);
    }

    #[test]
    fn only_experts_of_odd_sizes_are_padded() {
        for name in ["v2-lite", "v32", "kimi-k2-thinking"] {
            assert_eq!(expert_padding_bytes(&network(open(name).config(), 1, true)), 0, "{name}");
        }
        let mut model = open("v2-lite").config().clone();
        for layer in &mut model.layers {
            if let FeedForwardConfig::Moe(moe) = &mut layer.feed_forward {
                (moe.spec.width, moe.shared_width) = (1400, 2800);
            }
        }
        assert_eq!(expert_padding_bytes(&network(&model, 1, false)), 26 * (64 + 2) * 3 * 8 * 2048 * 2);
    }

    #[test]
    fn the_ranks_of_a_replica_hold_a_dense_model_once() {
        let (checkpoint, sizes) = (open("models/llama3"), Parallelism { tensor: 2, pipeline: 3, experts: 1 });
        let held = |index| Settings::default().network_of(sizes.rank(index), checkpoint.config(), true);
        let bytes: usize = (0..6).map(|index| held(index).parameters.gpu_bytes(&checkpoint)).sum();
        assert_eq!(bytes, Settings::default().network(checkpoint.config(), true).parameters.gpu_bytes(&checkpoint));
    }

    #[test]
    fn ranks_share_the_routed_experts_and_nothing_else() {
        let (checkpoint, expert) = (open("v2-lite"), 26 * 3 * 1408 * 2048 * 2);
        let shed = |ranks| whole("v2-lite") - rank_weight_bytes(&checkpoint, ranks, false);
        assert_eq!([2, 3, 64].map(shed), [32, 42, 63].map(|experts| experts * expert));
    }
}
