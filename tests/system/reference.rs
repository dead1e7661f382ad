//! Logprobs that come through the whole mesh equal those of transformers.

use crate::harness::{Errors, Mesh, Model, together, wait_until};

/// One test for each checkpoint, so that a failure names it.
macro_rules! for_checkpoints {
    ($claim:ident, $flags:literal: $($name:ident),+) => {
        mod $claim {
            use super::*;
            $(
                #[test]
                fn $name() {
                    let model = Model::small(stringify!($name));
                    model.compare(&Mesh::up(&model, $flags)).assert_exact();
                }
            )+
        }
    };
}

for_checkpoints!(float32_is_exact, "":
    llama, llama3, deepseek_v2_lite, deepseek_v2_grouped, deepseek_v3, moonlight, glm4_moe_lite,
    deepseek_v32, deepseek_v32_aligned, deepseek_v3_fp8, kimi_w4a16, deepseek_v2_w8a8);

for_checkpoints!(each_quantisers_checkpoint_is_exact, "":
    llama_awq, deepseek_v2_gptq, deepseek_v2_compressed_4_bits, llama_modelopt_nvfp4,
    llama_compressed_fp8, llama_static_fp8, llama_fbgemm_fp8, llama_modelopt_mixed_fp8);

for_checkpoints!(each_family_is_exact, "":
    qwen2, qwen3, qwen3_moe, mistral, mixtral, granitemoe, deepseek, glm4_moe, glm_moe_dsa, kimi_k25);

for_checkpoints!(each_hybrid_is_exact, "":
    mistral_window, gpt_oss, qwen3_next, qwen3_5, qwen3_5_moe, deepseek_v4,
    gpt_oss_mxfp4, qwen3_5_moe_fp8, deepseek_v4_fp8);

for_checkpoints!(hybrids_in_odd_chunks_with_few_slots_are_exact, "--max-num-batched-tokens 37 --state-slots 3":
    gpt_oss, qwen3_next, qwen3_5, qwen3_5_moe, deepseek_v4);

for_checkpoints!(hybrids_with_drafts_are_exact, "--num-speculative-tokens 3 --transport quic --overlap-steps on":
    qwen3_next, qwen3_5, qwen3_5_moe, deepseek_v4);

for_checkpoints!(hybrids_over_two_ranks_are_exact, "--prefill 0 --expert-parallel-size 2":
    gpt_oss, qwen3_next, deepseek_v4);

for_checkpoints!(hybrids_with_overlapping_steps_are_exact, "--overlap-steps on": qwen3_5, deepseek_v4);

// 48 divides neither a page nor the indexer's 32 keys.
for_checkpoints!(chunks_smaller_than_the_prompt_are_exact, "--max-num-batched-tokens 48":
    llama, deepseek_v3, deepseek_v32, deepseek_v32_aligned, glm_moe_dsa);

#[test]
fn workers_started_one_by_one_are_exact() {
    let model = Model::small("deepseek_v32");
    let mesh = Mesh::router(&model, "");
    let _workers = ["prefill", "decode"].map(|role| mesh.worker(role, "--transport quic --threads 2"));
    model.compare(&mesh).assert_exact();
    assert_eq!(mesh.the("decode").bytes_received["quic"], mesh.bytes_received());
}

#[cfg(feature = "etcd-tests")]
#[test]
fn up_with_a_real_etcd_is_exact() {
    let (model, etcd) = (Model::small("moonlight"), crate::harness::Etcd::start());
    model.compare(&Mesh::up(&model, &etcd.flag())).assert_exact();
}

#[test]
fn colocated_serving_is_exact_and_moves_no_page() {
    let model = Model::small("deepseek_v32");
    let mesh = Mesh::up(&model, "--prefill 0");
    model.compare(&mesh).assert_exact();
    assert_eq!((mesh.workers().len(), mesh.bytes_received()), (1, 0));
}

#[test]
fn two_workers_of_each_role_are_exact_and_all_get_work() {
    let model = Model::small("deepseek_v2_lite");
    let mesh = Mesh::up(&model, "--prefill 2 --decode 2");
    let roles: Vec<_> = mesh.workers().into_iter().map(|worker| worker.role).collect();
    assert_eq!(roles, ["prefill", "prefill", "decode", "decode"]);
    model.compare(&mesh).assert_exact();

    // Work spreads only while requests overlap, and one round cannot promise that they do.
    let (case, mut rounds) = (model.longest_case(), 0..);
    wait_until("every worker to have had work", || {
        let round = rounds.next().unwrap();
        together(0..4, |i| case.assert_answer([mesh.post("/v1/completions", &case.request(&format!("{round}/{i}")))]));
        mesh.workers().iter().all(|worker| match worker.role.as_str() {
            "prefill" => worker.tokens_prefilled > 0,
            _ => worker.tokens_generated > 0,
        })
    });
}

#[test]
fn bf16_pages_stay_close() {
    let model = Model::small("deepseek_v32_aligned");
    model.compare(&Mesh::up(&model, "--kv-cache-dtype bf16")).assert_close();
}

#[test]
fn fp8_pages_stay_close() {
    let model = Model::small("deepseek_v32_aligned");
    model.compare(&Mesh::up(&model, "--kv-cache-dtype fp8 --transport quic")).assert_close();
}

#[test]
fn fp8_pages_take_656_and_132_bytes_a_token_a_layer_and_just_those_cross() {
    let model = Model::small("deepseek_v32_aligned");
    let bytes_per_token = model.json("config.json")["num_hidden_layers"].as_u64().unwrap() * (656 + 132);
    for transport in ["auto", "quic"] {
        let mesh = Mesh::up(&model, &format!("--kv-cache-dtype fp8 --transport {transport}"));
        assert_eq!(["prefill", "decode"].map(|role| mesh.the(role).bytes_per_token), [bytes_per_token; 2]);
        let mut positions = 0;
        for (i, case) in model.cases.iter().enumerate() {
            mesh.post("/v1/completions", &case.request(&i.to_string()));
            mesh.wait_until_clean();
            // The decode worker computes the last position itself.
            positions += case.prompt.len() as u64 - 1;
            assert_eq!(mesh.bytes_received(), positions * bytes_per_token, "{transport}, prompt {i}");
        }
    }
}

#[test]
fn fp8_pages_of_gqa_stay_close() {
    let model = Model::small("qwen3");
    model.compare(&Mesh::up(&model, "--kv-cache-dtype fp8")).assert_close_for_gqa_in_fp8();
}

#[test]
fn fp8_pages_with_shared_selections_stay_close_and_have_index_keys_only_where_there_is_an_indexer() {
    let model = Model::small("glm_moe_dsa_aligned");
    let mesh = Mesh::up(&model, "--kv-cache-dtype fp8");
    Errors(vec![model.longest_case().errors(&mesh, "")]).assert_close();
    assert_eq!(mesh.the("decode").bytes_per_token, 4 * 656 + 2 * 132);
}

#[test]
fn the_bounds_for_rounding_notice_a_selection_that_is_skipped_or_is_another_layers() {
    for model in Model::small("glm_moe_dsa_aligned").with_wrong_selections() {
        let mesh = Mesh::up(&model, "--prefill 0 --kv-cache-dtype fp8");
        Errors(vec![model.case(200).errors(&mesh, "")]).assert_far();
    }
}

#[test]
#[should_panic(expected = "a tenth of the logprobs are off by")]
fn the_bounds_for_rounding_notice_a_fault_in_every_eighth_step() {
    Errors(vec![(0..24).map(|step| if step % 8 == 0 { 0.5 } else { 0.0 }).collect(); 7]).assert_close();
}

/// The comparison is the ground for most other tests, so it must be able to fail.
#[test]
#[should_panic(expected = "a logprob is off by")]
fn the_comparison_notices_an_indexer_that_keeps_one_key_too_many() {
    let model = Model::small("deepseek_v32").with_config(serde_json::json!({"index_topk": 33}));
    model.compare(&Mesh::up(&model, "")).assert_exact();
}
