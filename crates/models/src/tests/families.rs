use baton_kernels::CacheLayer;
use baton_pages::CacheDtype;

use super::*;
use crate::{Network, Options};

fn family(model_type: &str, changes: Value) -> Value {
    with(json!({"model_type": model_type}), changes)
}

fn selecting_layers(changes: Value) -> Vec<usize> {
    let network = Network::new(open(family("glm_moe_dsa", changes)).config(), Options::default());
    (0..network.device.layers.len())
        .filter(|&layer| matches!(network.device.layers[layer], CacheLayer::Attention { has_index_keys: true, .. }))
        .collect()
}

#[test]
fn glm5_shares_selections_by_a_list_a_pattern_or_a_period() {
    let few = |changes| selecting_layers(with(json!({"num_hidden_layers": 4}), changes));
    assert_eq!(few(json!({})), [0, 1, 2, 3]);
    assert_eq!(few(json!({"index_topk_pattern": "FSSFS"})), [0, 3]);
    assert_eq!(
        few(json!({"index_topk_pattern": "FSSF", "indexer_types": ["full", "full", "shared", "shared"]})),
        [0, 1]
    );
    let real = selecting_layers(json!({"index_skip_topk_offset": 3, "index_topk_freq": 4}));
    assert_eq!((&real[..5], real.len(), real[20]), (&[0, 1, 2, 6, 10][..], 21, 74));
    for (pattern, words) in [("SFFF", "no layer before it"), ("FS", "2 entries for 4 layers"), ("FSéF", "has é")] {
        let config = family("glm_moe_dsa", json!({"num_hidden_layers": 4, "index_topk_pattern": pattern}));
        assert_refused(open_at(&config, None), words);
    }
}

#[test]
fn glm5_pages_have_index_keys_only_where_a_layer_selects() {
    let bytes = |changes, dtype, draft_layer| {
        let model = open(family("glm_moe_dsa", with(json!({"num_nextn_predict_layers": 1}), changes)));
        let network = Network::new(model.config(), Options { draft_layer, ..Options::default() });
        assert_eq!(network.device.attention.len(), 1, "layers that differ only in that must share their kernels");
        network.device.layout(dtype).unwrap().bytes_per_token()
    };
    let sharing = || json!({"index_skip_topk_offset": 3, "index_topk_freq": 4});
    assert_eq!([CacheDtype::Fp8, CacheDtype::Bf16].map(|dtype| bytes(json!({}), dtype, false)), [61_464, 100_152]);
    assert_eq!([CacheDtype::Fp8, CacheDtype::Bf16].map(|dtype| bytes(sharing(), dtype, false)), [53_940, 92_628]);
    assert_eq!(bytes(sharing(), CacheDtype::Bf16, true), 93_912);
}

#[test]
fn a_long_window_is_used_only_beyond_its_length_and_a_short_one_always() {
    let served = |config, asked| {
        let model = open_at(&config, asked).unwrap();
        let window = |layer: &crate::LayerConfig| matches!(&layer.attention, AttentionConfig::Gqa(gqa) if gqa.sizes.window.is_some());
        (model.max_model_len(), model.config().layers.iter().filter(|layer| window(layer)).count())
    };
    assert_eq!(
        [None, Some(4096), Some(4097)].map(|asked| served(family("mistral", json!({})), asked)),
        [(4096, 0), (4096, 0), (4097, 32)]
    );
    assert_eq!(served(family("mistral", json!({"sliding_window": null})), None), (131_072, 0));
    assert_eq!(served(family("qwen2", json!({"sliding_window": 99})), None), (32768, 0));
    assert_eq!(served(family("qwen2", json!({"sliding_window": 99, "use_sliding_window": true})), None), (32768, 4));
    let unused = json!({"sliding_window": 2000, "use_sliding_window": true, "max_window_layers": 32});
    assert_eq!(served(family("qwen2", unused), None), (32768, 0));
    assert_eq!(served(family("gpt_oss", json!({})), None), (131_072, 18));
}

#[test]
fn hybrid_settings_that_would_give_wrong_results_are_refused() {
    let v4 =
        |changes| family("deepseek_v4", with(json!({"num_hidden_layers": 2, "compress_ratios": [0, 4, 0]}), changes));
    for (config, words) in [
        (family("qwen3_next", json!({"linear_num_value_heads": 24})), "linear_num_key_heads 16"),
        (family("qwen3_next", json!({"num_hidden_layers": 1, "layer_types": ["mamba"]})), "layer_types has mamba"),
        (family("gpt_oss", json!({"layer_types": ["full_attention"]})), "1 entries for 36 layers"),
        (v4(json!({"compress_ratios": [0, 2]})), "0, 4 or 128"),
        (v4(json!({"compress_ratios": [0]})), "each of 2 layers"),
        (v4(json!({"o_groups": 7})), "o_groups 7"),
        (v4(json!({"scoring_func": "sigmoid"})), "scoring_func sigmoid"),
    ] {
        assert_refused(open_at(&config, None), words);
    }
}

#[test]
fn attention_in_chunks_is_served_as_far_as_the_first() {
    let length = |config, asked| open_at(&config, asked).map(|model| model.max_model_len());
    let chunks = json!({"dual_chunk_attention_config": {"chunk_size": 1000, "local_size": 100}});
    assert_eq!(length(family("qwen3_moe", chunks), None).unwrap(), 900);
}

#[test]
fn a_draft_layer_is_found_under_either_name() {
    for key in ["num_nextn_predict_layers", "num_mtp_layers"] {
        assert!(open(family("deepseek_v3", json!({key: 1}))).config().draft.is_some(), "{key}");
    }
}

#[test]
fn qwen3_moe_leaves_out_the_layers_that_it_lists_or_steps_over() {
    let config = family("qwen3_moe", json!({"num_hidden_layers": 6, "decoder_sparse_step": 2, "mlp_only_layers": [3]}));
    assert_eq!(expert_layers(open(config).config()), [1, 5]);
}

#[test]
fn glm4_turns_part_of_a_head() {
    let pairs = |changes| open_at(&family("glm4_moe", with(json!({"head_dim": 128}), changes)), None);
    assert_eq!(gqa(pairs(json!({})).unwrap().config()).rope.frequencies.len(), 32);
    assert_eq!(gqa(pairs(json!({"partial_rotary_factor": 1})).unwrap().config()).rope.frequencies.len(), 64);
    assert_refused(pairs(json!({"partial_rotary_factor": 1.5})), "whole pairs");
}

#[test]
fn a_bias_on_the_output_of_attention_is_refused() {
    for model_type in ["qwen3", "qwen3_moe", "granitemoe", "glm_moe_dsa"] {
        assert_refused(open_at(&family(model_type, json!({"attention_bias": true})), None), "attention_bias");
    }
}

#[test]
fn kimi_k25_is_its_text_model() {
    let text = json!({"model_type": "kimi_k2", "num_hidden_layers": 5, "eos_token_id": 9});
    let model =
        open(family("kimi_k25", json!({"text_config": text, "architectures": ["KimiK25ForConditionalGeneration"]})));
    assert_eq!((model.config_digest(), model.eos_tokens()), (open(text).config_digest(), &[9][..]));
    assert_refused(open_at(&family("kimi_k25", json!({})), None), "text_config is missing");
}
