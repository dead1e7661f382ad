//! `baton plan`, on the configs of real models.

use std::fs;

use serde_json::{Value, json};

use crate::harness::{Ended, Home, Model, Process, merged, repository};

fn plan(model: &str, flags: &str) -> Ended {
    let (home, folder) = (Home::new(), repository("tests/reference").join(model));
    Process::spawn(home.baton(&format!("plan {flags}")).arg("--model").arg(folder)).wait()
}

fn figures(model: &str, flags: &str) -> Value {
    serde_json::from_str(&plan(model, &format!("{flags} --json")).success()).unwrap()
}

#[test]
fn v32_on_eight_cards_fills_them_with_pages_that_include_the_draft_layer() {
    let flags = "--gpu-memory 141 --expert-parallel-size 8 --kv-cache-dtype fp8 --prefill-rate 20000";
    let (plain, drafting) = (figures("v32", flags), figures("v32", &format!("{flags} --num-speculative-tokens 1")));
    for (plan, layers) in [(&plain, 61), (&drafting, 62)] {
        let [usable, weights, working, tokens, token_bytes] =
            ["usable_bytes", "weight_bytes", "working_bytes", "kv_tokens", "kv_bytes_per_token"]
                .map(|field| plan[field].as_u64().unwrap());
        assert_eq!(token_bytes, layers * (656 + 132));
        assert!(usable - weights - working - tokens * token_bytes < 64 * token_bytes, "{plan}");
        assert!((plan["link_gbit_per_s"].as_f64().unwrap() - 20e3 * 8.0 * token_bytes as f64 / 1e9).abs() < 1e-9);
    }
    assert!(drafting["weight_bytes"].as_u64() > plain["weight_bytes"].as_u64());
}

#[test]
fn glm_5_2_has_index_keys_only_in_layers_with_an_indexer() {
    let flags = "--gpu-memory 141 --kv-cache-dtype fp8 --num-speculative-tokens 1";
    assert_eq!(figures("glm-5.2-cut", flags)["kv_bytes_per_token"], 9 * 656 + 5 * 132);
}

/// The sizes are those of the tensors in the published files: transformers' shapes, in each format's bytes.
#[test]
fn weights_are_sized_to_within_two_percent() {
    let qwen3_8b = json!({
        "model_type": "qwen3", "vocab_size": 151_936, "hidden_size": 4096, "intermediate_size": 12_288,
        "num_hidden_layers": 36, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128,
    });
    let qwen3_235b = merged(
        &qwen3_8b,
        json!({
            "model_type": "qwen3_moe", "num_hidden_layers": 94, "num_attention_heads": 64, "num_key_value_heads": 4,
            "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1536,
        }),
    );
    let nvfp4 = json!({"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}});
    let mixtral = json!({
        "model_type": "mixtral", "vocab_size": 32_000, "hidden_size": 4096, "intermediate_size": 14_336,
        "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8, "num_local_experts": 8,
        "num_experts_per_tok": 2,
    });
    let config = |name| Model::at(repository("tests/reference").join(name)).json("config.json");
    let glm_5_2 = merged(&config("glm-5.2-cut"), json!({"num_hidden_layers": 78}));
    let kimi_k2_5 = json!({"model_type": "kimi_k25", "text_config": config("kimi-k2-thinking")});
    for (config, bytes) in [
        (merged(&qwen3_235b, nvfp4), 134_101_651_392_u64),
        (qwen3_235b, 470_187_269_120),
        (qwen3_8b, 16_381_470_720),
        (mixtral, 93_405_585_408),
        (glm_5_2, 745_584_430_656),
        (kimi_k2_5, 594_205_812_736),
    ] {
        let home = Home::new();
        fs::write(home.path().join("config.json"), config.to_string()).unwrap();
        let plan = figures(home.path().to_str().unwrap(), "--gpu-memory 141");
        let ratio = plan["weight_bytes"].as_f64().unwrap() / bytes as f64;
        assert!((0.98..=1.02).contains(&ratio), "{ratio} times {bytes} bytes for {config}");
    }
}

#[test]
fn a_model_that_does_not_fit_is_given_the_smallest_group_that_does() {
    let alone = figures("kimi-k2-thinking", "--gpu-memory 141");
    assert_eq!((&alone["fits"], &alone["kv_tokens"]), (&false.into(), &0.into()));
    let size = alone["smallest_group"]["expert_parallel_size"].as_u64().unwrap();
    let text = plan("kimi-k2-thinking", "--gpu-memory 141 --expert-parallel-size 4").success();
    assert!(text.contains("will not fit") && text.contains("--expert-parallel-size 8,"), "{text}");
    let text = plan("kimi-k2-thinking", &format!("--gpu-memory 141 --expert-parallel-size {size}")).success();
    assert!(text.contains("It fits"), "{text}");
    assert!(plan("kimi-k2-thinking", "--gpu-memory 16").success().contains("No group fits"));
}

#[test]
fn the_advice_is_whole_hosts_with_a_pool_that_is_of_use() {
    let alone = figures("v32", "--gpu-memory 80");
    let size = |group: &Value| group["expert_parallel_size"].as_u64().unwrap();
    let (smallest, advised) = (&alone["smallest_group"], &alone["advised_group"]);
    assert!(
        smallest["kv_tokens"].as_u64() < Some(131_072) && advised["kv_tokens"].as_u64() >= Some(131_072),
        "{alone}"
    );
    assert_eq!(size(advised), 24);
    assert_eq!(size(&figures("v32", "--gpu-memory 80 --gpus-per-node 7")["advised_group"]), 21);

    let barely = plan("v32", &format!("--gpu-memory 80 --expert-parallel-size {}", size(smallest))).success();
    assert!(barely.contains("It fits") && barely.contains("take --expert-parallel-size 24,"), "{barely}");
    assert!(figures("v32", "--gpu-memory 80 --expert-parallel-size 24")["advised_group"].is_null());
}

#[test]
fn each_role_is_given_a_layout_of_whole_hosts_and_the_figures_say_where_they_come_from() {
    let plan = figures("v32", "--gpu-memory 141");
    for layout in plan["layouts"].as_array().unwrap() {
        assert!(layout["gpus"].as_u64().unwrap() % 8 == 0 && layout["kv_tokens"].as_u64() >= Some(131_072), "{layout}");
    }
    assert_eq!(plan["quickest_stream_layout"]["tensor_parallel_size"], 8);
    assert!(plan["decode_layout"]["expert_parallel_size"].as_u64() >= Some(8), "{plan}");
    assert!(["Measured", "Modelled"].iter().all(|word| plan["basis"].as_str().unwrap().contains(word)));
}

#[test]
fn a_dense_model_that_fits_no_card_is_given_tensor_ranks() {
    let llama_70b = json!({
        "model_type": "llama", "vocab_size": 128_256, "hidden_size": 8192, "intermediate_size": 28_672,
        "num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8, "max_position_embeddings": 131_072,
    });
    let home = Home::new();
    fs::write(home.path().join("config.json"), llama_70b.to_string()).unwrap();
    let planned = |flags: &str| figures(home.path().to_str().unwrap(), &format!("--gpu-memory 80 {flags}"));
    let [alone, tensor, stages] = ["", "--tensor-parallel-size 4", "--pipeline-parallel-size 4"].map(planned);
    assert!(alone["fits"] == false && alone["decode_layout"]["tensor_parallel_size"].as_u64() >= Some(4), "{alone}");
    for plan in [tensor, stages] {
        let share = plan["weight_bytes"].as_f64().unwrap() / alone["weight_bytes"].as_f64().unwrap();
        assert!(plan["fits"] == true && (0.25..0.27).contains(&share), "{plan}");
    }
}

#[test]
fn settings_that_a_worker_would_refuse_are_refused() {
    for (flags, words) in
        [("--num-speculative-tokens 1", "needs an MTP layer"), ("--kv-cache-dtype float32", "float32")]
    {
        let error = plan("v2-lite", &format!("--gpu-memory 80 {flags}")).only_error();
        assert!(error.contains(words), "{error}");
    }
}
