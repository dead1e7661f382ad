//! What experts on many ranks send and how evenly they are loaded, with DeepSeek-V3's routing and dummy weights.

use std::fs;

use baton_checkpoint::{LoadFormat, Spec};
use baton_engine::{Balancing, DeviceChoice, Engine, Settings};
use baton_models::Pretrained;
use baton_pages::{CacheDtype, PageId, Token, pages_for};
use baton_protocol::{Scheduled, Step, Work};
use serde_json::json;
use tempfile::TempDir;

use crate::group::{on_replicas, sized};

const HIDDEN: usize = 256;
const VOCAB: usize = 4096;
const ROWS: usize = 128;

/// One layer, which chooses 8 of 256 experts from 4 of 8 groups.
fn v3_routing() -> (TempDir, Pretrained) {
    let config = json!({
        "model_type": "deepseek_v3", "architectures": ["DeepseekV3ForCausalLM"], "num_hidden_layers": 1,
        "hidden_size": HIDDEN, "vocab_size": VOCAB, "intermediate_size": 16, "max_position_embeddings": 1024,
        "num_attention_heads": 1, "q_lora_rank": 16, "kv_lora_rank": 32,
        "qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 16,
        "first_k_dense_replace": 0, "n_routed_experts": 256, "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4,
        "n_shared_experts": 1, "moe_intermediate_size": 16, "scoring_func": "sigmoid", "topk_method": "noaux_tc",
        "norm_topk_prob": true, "routed_scaling_factor": 2.5,
    });
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    let spec = Spec { model: folder.path().display().to_string(), revision: None, max_model_len: None };
    (folder, Pretrained::open(&spec).unwrap())
}

fn settings(ranks: usize) -> Settings {
    let settings = Settings {
        device: DeviceChoice::Cpu,
        load_format: LoadFormat::Dummy,
        kv_cache_dtype: CacheDtype::Float32,
        kv_cache_tokens: Some(1024),
        max_num_seqs: Some(1),
        max_num_batched_tokens: Some(ROWS),
        ..Settings::default()
    };
    sized(settings, [1, 1, ranks])
}

/// Scores a prompt of `rows` tokens. Of every four, `alike` are the same one, and so go to the same experts.
fn score(engine: &mut Engine, seed: usize, rows: usize, alike: usize) -> Vec<f32> {
    if rows == 0 {
        engine.step(&Step::default(), &[]).unwrap();
        return Vec::new();
    }
    let token = |row: usize| if row % 4 < alike { 7 } else { ((seed * ROWS + row) * 2_654_435_761 % VOCAB) as Token };
    let chunk =
        Scheduled::prefill(&Vec::from_iter((0..rows).map(token)), 0, 0, (0..pages_for(rows) as PageId).collect());
    let step = vec![Scheduled { work: Work::Score { next: 0, top_logprobs: 0 }, ..chunk }].into();
    engine.step(&step, &[]).unwrap().sequences[0].samples.iter().map(|sample| sample.logprob).collect()
}

#[test]
fn on_32_ranks_a_prefill_sends_at_most_a_quarter_of_what_gathering_every_row_would() {
    const RANKS: usize = 32;
    let (_folder, checkpoint) = v3_routing();
    let sent = on_replicas(&checkpoint, &settings(RANKS), |rank, engine| {
        [ROWS, ROWS >> (rank % 9)].map(|rows| {
            let before = engine.expert_counters().unwrap().status().bytes_sent;
            score(engine, rank, rows, 0);
            engine.expert_counters().unwrap().status().bytes_sent - before
        })
    });
    // An all-gather and a reduce-scatter, each of as many rows from every rank as the fullest has.
    let gathered = (2 * RANKS * (RANKS - 1) * ROWS * HIDDEN * size_of::<f32>()) as f64;
    let [even, uneven] = [0, 1].map(|step| sent.iter().map(|bytes| bytes[step]).sum::<u64>() as f64 / gathered);
    println!("of a gather's bytes: {even:.3} with even batches, {uneven:.3} with uneven ones");
    assert!((0.1..=0.25).contains(&even) && (0.02..=0.25).contains(&uneven));
}

#[test]
fn balancing_brings_the_busiest_of_8_ranks_within_15_percent_of_the_mean_and_changes_no_bit() {
    const INTERVAL: usize = 2;
    let (_folder, checkpoint) = v3_routing();
    let run = |balancing| {
        on_replicas(&checkpoint, &Settings { balancing, ..settings(8) }, |rank, engine| {
            let step = |step| {
                let scores = score(engine, 8 * step + rank, ROWS, 3);
                (scores, engine.expert_counters().unwrap().status())
            };
            (0..=3 * INTERVAL).map(step).unzip::<_, _, Vec<_>, Vec<_>>()
        })
    };
    let (still, balanced) = (run(None), run(Some(Balancing { redundant_experts: None, interval: INTERVAL })));
    assert!(still.iter().zip(&balanced).all(|(still, balanced)| still.0 == balanced.0));
    let statuses = &balanced[0].1;
    let [before, after] = [INTERVAL, 3 * INTERVAL].map(|step| statuses[step].imbalance.unwrap());
    println!("the busiest over the mean: {before:.3}, and {after:.3} after {} moves", statuses[3 * INTERVAL].moves);
    assert!(before > 1.5 && after <= 1.15);
}
