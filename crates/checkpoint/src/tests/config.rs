use baton_geometry::{Attention, Gate, Gqa, Indexer, Mla, Moe};

use super::*;
use crate::SamplingDefaults;

fn mla(config: Value) -> Mla {
    let Attention::Mla(mla) = open(config).geometry().attention else { panic!("GQA") };
    mla
}

fn moe(changes: Value) -> Option<Moe> {
    open(with(v3(), changes)).geometry().moe.clone()
}

#[test]
fn every_reference_model_opens_and_has_the_tensors_that_its_geometry_implies() {
    let home = Home::new();
    let models = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/reference/models")).unwrap();
    let mut gates = Vec::new();
    for model in models {
        let checkpoint = home.open(model.unwrap().path(), None).unwrap();
        let (geometry, weights) = (checkpoint.geometry(), checkpoint.weights(LoadFormat::Auto).unwrap());
        let value = match geometry.attention {
            Attention::Gqa(gqa) => gqa.head_size,
            Attention::Mla(mla) => mla.value,
        };
        weights.matrix("model.embed_tokens.weight", geometry.vocab, geometry.hidden).unwrap();
        for layer in 0..geometry.layers {
            let has =
                |name, rows, columns| weights.matrix(&format!("model.layers.{layer}.{name}.weight"), rows, columns);
            has("self_attn.o_proj", geometry.hidden, geometry.heads * value).unwrap();
            match geometry.moe.as_ref().filter(|moe| moe.layers.contains(&layer)) {
                Some(moe) => has("mlp.shared_experts.up_proj", moe.shared * moe.width, geometry.hidden).unwrap(),
                None => has("mlp.up_proj", geometry.dense_width, geometry.hidden).unwrap(),
            };
        }
        gates.extend(geometry.moe.as_ref().map(|moe| moe.gate));
    }
    assert!(gates.contains(&Gate::Softmax) && gates.contains(&Gate::BiasedSigmoid));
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
    let home = Home::new();
    home.write("config.json", "\u{feff}{\"architectures\": [\"LlamaForCausalLM\"]}");
    let checkpoint = home.open(home.path(""), None).unwrap();
    assert_eq!(checkpoint.model_type(), "llama");
    assert_eq!(checkpoint.geometry().attention, Attention::Gqa(Gqa { kv_heads: 32, head_size: 128 }));
}

#[test]
fn expert_layers_follow_either_spelling() {
    let layers = |changes| moe(with(json!({"num_hidden_layers": 5}), changes)).map(|moe| moe.layers);
    assert_eq!(layers(json!({})), Some(vec![3, 4]));
    assert_eq!(layers(json!({"first_k_dense_replace": 1, "moe_layer_freq": 2})), Some(vec![2, 4]));
    assert_eq!(layers(json!({"mlp_layer_types": ["sparse", "dense", "dense", "sparse", "dense"]})), Some(vec![0, 3]));
    assert_eq!(layers(json!({"first_k_dense_replace": 9, "n_group": 7})), None);
    assert_eq!(layers(json!({"n_routed_experts": null})), None);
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
fn only_v32_has_an_indexer() {
    let plain = Indexer { heads: 64, head_size: 128, top_k: 2048, rope_interleaved: false, power_of_two_scales: false };
    let indexer = |changes| mla(with(json!({"model_type": "deepseek_v32"}), changes)).indexer.unwrap();
    assert_eq!(mla(v3()).indexer, None);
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
    let models = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/reference/models");
    for model in ["llama3", "deepseek_v32", "deepseek_v2_grouped"] {
        let path = models.join(model).join("config.json");
        let original = Value::Object(crate::fields::read_object(&path).unwrap().unwrap());
        let mut pointers = Vec::new();
        for (key, value) in original.as_object().unwrap() {
            pointers.push(format!("/{key}"));
            pointers.extend(value.as_object().into_iter().flatten().map(|(inner, _)| format!("/{key}/{inner}")));
        }
        let odd = json!([null, 0, 1, -1, 0.5, 1e-37, 1e38, 1e300, u64::MAX, true, "", [], {}]);
        for (pointer, value) in pointers.iter().flat_map(|at| odd.as_array().unwrap().iter().map(move |it| (at, it))) {
            let mut config = original.clone();
            *config.pointer_mut(pointer).unwrap() = value.clone();
            let fields = crate::Fields { path: &path, object: config.as_object().unwrap() };
            let Ok(crate::Config { geometry: it, .. }) = crate::Config::parse(fields, None) else { continue };
            assert!(it.layers * it.hidden * it.heads * it.vocab * it.dense_width > 0, "{pointer} = {value}");
            assert!(it.rope.frequencies.iter().all(|frequency| frequency.is_finite()), "{pointer} = {value}");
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

#[test]
fn generation_config_adds_end_tokens_and_sampling_defaults() {
    let home = Home::new();
    home.write("config.json", with(llama(), json!({"eos_token_id": 7})).to_string());
    let open = || home.open(home.path(""), None);
    assert_eq!(open().unwrap().sampling_defaults(), SamplingDefaults::default());

    home.write("generation_config.json", r#"{"eos_token_id": [9.0, 7, 32000, -1], "temperature": 0.5, "top_k": 0}"#);
    assert_eq!(open().unwrap().eos_tokens(), [7, 9]);
    assert_eq!(open().unwrap().sampling_defaults(), SamplingDefaults { temperature: Some(0.5), ..Default::default() });

    home.write("generation_config.json", r#"{"top_p": 0}"#);
    assert_refused(open(), "generation_config.json: top_p is 0");
}

#[test]
fn the_tokenizer_digest_follows_the_vocabulary() {
    let home = Home::new();
    home.write("config.json", llama().to_string());
    let digest = || home.open(home.path(""), None).unwrap().tokenizer_digest();
    let none = digest();
    assert_eq!(none, open(v3()).tokenizer_digest());
    home.write("tokenizer.json", "one");
    let one = digest();
    home.write("tokenizer.json", "two");
    assert!(none != one && one != digest());
}

#[test]
fn a_wrong_path_is_named_as_one_and_never_taken_to_the_hub() {
    let home = Home::new();
    for path in ["/no/such", "./no-such", "../no-such", "~/no-such", "no/such/model", "no-such", "no-such/", ""] {
        assert_refused(home.open(path, None), "does not exist");
    }
    assert_refused(home.open(home.path(""), None), "has no config.json");
    home.write("config.json", "{");
    assert_refused(home.open(home.path(""), None), "config.json: not valid JSON");
    assert_refused(home.open(home.path("config.json"), None), "is a file");
}
