use baton_checkpoint::Fields;
use baton_kernels::{Gate, Gqa, Indexer, MoeSpec};

use super::*;
use crate::reader::Source;
use crate::{LayerConfig, Network, Options};

fn moe(changes: Value) -> Option<MoeSpec> {
    open(with(v3(), changes)).config().layers.iter().find_map(LayerConfig::moe).map(|moe| moe.spec)
}

#[test]
fn spelling_does_not_change_the_config_digest_but_meaning_does() {
    let digest = |changes| open(with(v3(), changes)).config_digest();
    let yarn = json!({"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096});
    let old = json!({"rope_theta": 50000, "rope_scaling": yarn, "q_lora_rank": null, "torch_dtype": "bfloat16"});
    let new = json!({
        "model_type": "kimi_k2", "architectures": ["DeepseekV3ForCausalLM"], "dtype": "bfloat16", "head_dim": 64,
        "q_lora_rank": 0, "hidden_size": 7168.0, "rope_scaling": null, "rope_theta": 7, "quantization_config": null,
        "rope_parameters": {"rope_type": "yarn", "factor": 40.0, "rope_theta": 5e4, "beta_fast": 32, "beta_slow": null},
        "partial_rotary_factor": 1.0, "scoring_func": "sigmoid",
    });
    assert_eq!(digest(old.clone()), digest(new));
    assert_eq!(digest(old.clone()), digest(with(old.clone(), json!({"rope_parameters": {"rope_type": "default"}}))));
    for change in [json!({"rope_theta": 50001}), json!({"rms_norm_eps": 1e-5}), json!({"rope_interleave": false})] {
        assert_ne!(digest(old.clone()), digest(with(old.clone(), change)));
    }
}

#[test]
fn a_byte_order_mark_is_skipped_and_the_class_stands_in_for_the_model_type() {
    let model = open_text("\u{feff}{\"architectures\": [\"LlamaForCausalLM\"]}", None).unwrap();
    assert_eq!((model.model_type(), gqa(model.config()).sizes), ("llama", Gqa::plain(32, 128)));
}

#[test]
fn a_setting_that_is_not_finite_is_refused() {
    let refusal = open_text(r#"{"model_type": "llama", "rms_norm_eps": NaN}"#, None);
    assert_refused(refusal, r#"rms_norm_eps is "NaN", but must be a positive number"#);
}

#[test]
fn expert_layers_follow_either_spelling() {
    let layers = |changes| expert_layers(open(with(with(v3(), json!({"num_hidden_layers": 5})), changes)).config());
    assert_eq!(layers(json!({})), [3, 4]);
    assert_eq!(layers(json!({"first_k_dense_replace": 1, "moe_layer_freq": 2})), [2, 4]);
    assert_eq!(layers(json!({"mlp_layer_types": ["sparse", "dense", "dense", "sparse", "dense"]})), [0, 3]);
    assert!(layers(json!({"first_k_dense_replace": 9, "n_group": 7})).is_empty());
    assert!(layers(json!({"n_routed_experts": null})).is_empty());
}

#[test]
fn each_family_gets_its_gate() {
    let gate = |changes| moe(changes).map(|moe| (moe.gate, moe.groups, moe.groups_kept, moe.normalise)).unwrap();
    let v2 = json!({"model_type": "deepseek_v2", "num_experts_per_tok": 6, "n_group": 8, "topk_group": 3});
    assert_eq!(gate(v2.clone()), (Gate::Softmax, 1, 1, false));
    assert_eq!(gate(with(v2, json!({"topk_method": "group_limited_greedy"}))), (Gate::Softmax, 8, 3, false));
    assert_eq!(gate(json!({})), (Gate::BiasedSigmoid, 8, 4, true));
    assert_eq!(gate(json!({"model_type": "glm4_moe_lite"})), (Gate::BiasedSigmoid, 1, 1, true));
    assert_eq!(moe(json!({"n_shared_experts": null})).unwrap().shared, 0);
}

#[test]
fn v32_has_an_indexer_and_v3_has_none() {
    let plain = Indexer { heads: 64, head_size: 128, top_k: 2048, rope_interleaved: false, power_of_two_scales: false };
    let indexer =
        |changes| mla(open(with(json!({"model_type": "deepseek_v32"}), changes)).config()).sizes.indexer.unwrap();
    assert_eq!(mla(open(v3()).config()).sizes.indexer, None);
    assert_eq!(indexer(json!({})), plain);
    assert_eq!(indexer(json!({"indexer_rope_interleave": true})), Indexer { rope_interleaved: true, ..plain });
    assert!(indexer(json!({"scale_fmt": "ue8m0"})).power_of_two_scales);
    assert!(indexer(json!({"quantization_config": {"scale_fmt": "ue8m0"}})).power_of_two_scales);
}

#[test]
fn what_would_give_wrong_results_is_refused_by_name() {
    let v32 = || json!({"model_type": "deepseek_v32"});
    let cases = [
        (json!({}), json!({}), "no model_type"),
        (llama(), json!({"model_type": "mamba"}), "architecture mamba is not supported"),
        (llama(), json!({"architectures": ["LlamaForSequenceClassification"]}), "not a causal language model"),
        (llama(), json!({"attention_bias": true}), "attention_bias"),
        (llama(), json!({"mlp_bias": 1}), "mlp_bias"),
        (llama(), json!({"hidden_act": "gelu"}), "hidden_act gelu"),
        (llama(), json!({"num_attention_heads": 0}), "num_attention_heads is 0"),
        (llama(), json!({"num_hidden_layers": 1e18}), "num_hidden_layers is"),
        (llama(), json!({"hidden_size": 64.5}), "hidden_size is 64.5"),
        (llama(), json!({"vocab_size": "big"}), "vocab_size is \"big\""),
        (llama(), json!({"rms_norm_eps": 1e-60}), "rms_norm_eps"),
        (llama(), json!({"max_position_embeddings": 1}), "at least 2"),
        (llama(), json!({"num_key_value_heads": 5}), "not a multiple of num_key_value_heads 5"),
        (llama(), json!({"hidden_size": 100}), "does not split into 32 heads"),
        (llama(), json!({"head_dim": 33}), "head_dim 33 is odd"),
        (v3(), json!({"qk_rope_head_dim": 7}), "qk_rope_head_dim 7 is odd"),
        (v3(), json!({"num_experts_per_tok": 129}), "more than the 128 experts"),
        (v3(), json!({"n_group": 7}), "not a multiple of n_group 7"),
        (v3(), json!({"topk_group": 9}), "topk_group 9"),
        (v3(), json!({"n_group": 256}), "best two"),
        (v3(), json!({"scoring_func": "softmax"}), "noaux_tc with scoring_func softmax"),
        (v3(), json!({"topk_method": "gready"}), "topk_method gready"),
        (v3(), json!({"moe_layer_freq": 0}), "moe_layer_freq is 0"),
        (v3(), json!({"mlp_layer_types": ["dense"]}), "1 entries for 61 layers"),
        (v3(), json!({"mlp_layer_types": ["hash"], "num_hidden_layers": 1}), "has hash"),
        (v32(), json!({"q_lora_rank": null}), "q_lora_rank must be set"),
        (v32(), json!({"index_head_dim": 32}), "index_head_dim 32"),
        (v32(), json!({"scale_fmt": "e4m3"}), "scale_fmt e4m3"),
    ];
    for (base, changes, words) in cases {
        assert_refused(open_at(&with(base, changes), None), words);
    }
}

#[test]
fn no_value_of_any_key_causes_a_panic_or_an_empty_size() {
    for model in fs::read_dir(reference_models()).unwrap() {
        let path = model.unwrap().path().join("config.json");
        let original = Value::Object(baton_checkpoint::read_object(&path).unwrap().unwrap());
        let mut pointers = Vec::new();
        for (key, value) in original.as_object().unwrap() {
            pointers.push(format!("/{key}"));
            pointers.extend(value.as_object().into_iter().flatten().map(|(inner, _)| format!("/{key}/{inner}")));
        }
        let odd = json!([null, 0, 1, -1, 0.5, 1e-37, 1e38, 1e300, u64::MAX, true, "", [], {}]);
        for (pointer, value) in pointers.iter().flat_map(|at| odd.as_array().unwrap().iter().map(move |it| (at, it))) {
            let mut config = original.clone();
            *config.pointer_mut(pointer).unwrap() = value.clone();
            let fields = Fields { path: &path, object: config.as_object().unwrap() };
            let read =
                crate::families::find(fields).and_then(|family| (family.read)(Source { fields, asked_len: None }));
            let Ok(it) = read else { continue };
            assert!(it.layers.len() * it.hidden * it.vocab * it.dense_width > 0, "{pointer} = {value}");
            for attention in Network::new(&it, Options { draft_layer: true, ..Options::default() }).device.attention {
                let mut numbers = attention.rope.frequencies.iter().chain([&attention.softmax_scale]);
                assert!(attention.heads > 0 && numbers.all(|number| number.is_finite()), "{pointer} = {value}");
            }
        }
    }
}

#[test]
fn the_length_asked_for_must_be_within_the_models() {
    assert_eq!(open(llama()).max_model_len(), 2048);
    for asked in [2, 2048] {
        assert_eq!(open_at(&llama(), Some(asked)).unwrap().max_model_len(), asked);
    }
    for asked in [0, 1, 2049] {
        assert_refused(open_at(&llama(), Some(asked)), "2 to 2048");
    }
}
