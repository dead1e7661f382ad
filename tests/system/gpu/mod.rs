//! The mesh on one Hopper GPU. `tests/gpu` runs these, and `$WIDE_MODELS` names the folder of wide checkpoints.

use std::env;
use std::iter::zip;
use std::process::Command;
use std::sync::{Mutex, PoisonError};

use serde_json::{Value, json};

use crate::harness::{
    Errors, Home, Mesh, Model, Process, Signal, Witness, WorkerStatus, merged, repository, signal, wait_for,
};
use crate::{images, quantised};

mod alone;
mod batches;
mod ranks;

/// A mesh may take most of the card's memory, so the tests of one process take turns. `tests/gpu` gives each test a
/// process, and runs several at a time unless they are in [`alone`].
static CARD: Mutex<()> = Mutex::new(());

fn on_the_card(model: &Model, flags: &str, test: impl FnOnce(&Mesh)) {
    on_the_card_with(model, flags, |_, _| (), test);
}

fn on_the_card_with(model: &Model, flags: &str, prepare: impl FnOnce(&Home, &mut Command), test: impl FnOnce(&Mesh)) {
    let _turn = CARD.lock().unwrap_or_else(PoisonError::into_inner);
    let home = Home::new();
    let roles = if flags.contains("--prefill ") { "" } else { "--prefill 1" };
    let mut command = home.baton(&format!("up --device cuda --threads 4 {roles} {flags}"));
    // Shared, so that each kernel is compiled once and not once a test.
    command.env("XDG_CACHE_HOME", repository("target/tests/cache"));
    prepare(&home, &mut command);
    let mesh = Mesh::up_by(command.arg("--model").arg(&model.folder), home);
    assert!(mesh.workers().iter().all(|worker| worker.device.starts_with("cuda")));
    test(&mesh);
}

#[test]
fn on_one_card_the_default_is_one_worker_for_both_roles() {
    let (model, home) = (small("llama"), Home::new());
    let mut command = home.baton("up --device cuda:0 --kv-cache-tokens 16384 --kv-cache-dtype bf16");
    let mesh = Mesh::up_by(command.arg("--model").arg(&model.folder), home);
    assert_eq!(mesh.workers().len(), 1);
    model.compare(&mesh).assert_close();
}

fn small(name: &str) -> Model {
    Model::small(name)
}

fn wide(name: &str) -> Model {
    let folder = env::var_os("WIDE_MODELS").map_or_else(|| repository("target/tests/wide"), Into::into);
    Model::at(folder.join(name))
}

/// One test for each checkpoint, so that a failure names it.
macro_rules! stay_close {
    ($claim:ident, $size:ident, $flags:literal: $($name:ident),+) => {
        stay_close!($claim, $size, $flags, assert_close: $($name),+);
    };
    ($claim:ident, $size:ident, $flags:literal, $bounds:ident: $($name:ident),+) => {
        mod $claim {
            use super::*;
            $(
                #[test]
                fn $name() {
                    let model = $size(stringify!($name));
                    let flags = concat!("--kv-cache-tokens 16384 ", $flags);
                    on_the_card(&model, flags, |mesh| model.compare(mesh).$bounds());
                }
            )+
        }
    };
}

// Not deepseek_v32: any rounding changes what its random indexer selects. The engine's tests take all the others.
stay_close!(small_in_bf16_stays_close, small, "--kv-cache-dtype bf16":
    llama, llama3, deepseek_v2_lite, deepseek_v2_grouped, deepseek_v3, moonlight, glm4_moe_lite, deepseek_v32_aligned);
stay_close!(small_in_fp8_stays_close, small, "--kv-cache-dtype fp8": deepseek_v32_aligned);
stay_close!(wide_in_bf16_stays_close, wide, "--kv-cache-dtype bf16":
    deepseek_v2_lite, deepseek_v3, deepseek_v32_aligned,
    qwen2, qwen3, qwen3_moe, mistral, mixtral, granitemoe, deepseek, glm4_moe, glm_moe_dsa_aligned, kimi_k25);
stay_close!(wide_in_fp8_stays_close, wide, "--kv-cache-dtype fp8": deepseek_v32_aligned, glm_moe_dsa_aligned);
stay_close!(wide_gqa_in_fp8_stays_close, wide, "--kv-cache-dtype fp8", assert_close_for_gqa_in_fp8:
    qwen2, qwen3_moe, granitemoe, glm4_moe);
stay_close!(wide_in_chunks_over_quic_without_graphs_stays_close, wide,
    "--kv-cache-dtype bf16 --max-num-batched-tokens 200 --transport quic --enforce-eager":
    deepseek_v2_lite, deepseek_v32_aligned, glm4_moe, glm_moe_dsa_aligned);
stay_close!(int4_weights_stay_close, small, "--kv-cache-dtype bf16": kimi_w4a16);
stay_close!(quantised_in_4_bits_stay_close, small, "--kv-cache-dtype bf16":
    llama_awq, deepseek_v2_gptq, deepseek_v2_compressed_4_bits, llama_modelopt_nvfp4);
stay_close!(speculation_stays_close, small, "--kv-cache-dtype bf16 --num-speculative-tokens 3": deepseek_v3);
stay_close!(wide_speculation_stays_close, wide, "--kv-cache-dtype bf16 --num-speculative-tokens 2":
    deepseek_v3, glm4_moe);
stay_close!(hybrids_stay_close, small, "--kv-cache-dtype bf16": mistral_window, gpt_oss_mxfp4);
stay_close!(hybrids_with_drafts_stay_close, small, "--kv-cache-dtype bf16 --num-speculative-tokens 3 --transport quic":
    qwen3_5_moe, deepseek_v4_all_rows);
stay_close!(wide_hybrids_stay_close, wide, "--kv-cache-dtype bf16 --state-slots 16":
    mistral_window, gpt_oss, gpt_oss_mxfp4, qwen3_next, qwen3_5, deepseek_v4);
stay_close!(wide_hybrids_in_chunks_with_drafts_stay_close, wide,
    "--kv-cache-dtype bf16 --state-slots 16 --max-num-batched-tokens 200 --num-speculative-tokens 2":
    qwen3_5_moe, deepseek_v4);
stay_close!(wide_hybrids_in_fp8_stay_close, wide, "--kv-cache-dtype fp8 --state-slots 16", assert_close_for_gqa_in_fp8:
    gpt_oss, qwen3_5, deepseek_v4);

/// The same bounds that the right selection passes, so the passes above prove that the indexer is used.
#[test]
fn wide_selections_that_are_skipped_or_are_another_layers_do_not_stay_close() {
    for model in wide("glm_moe_dsa_aligned").with_wrong_selections() {
        on_the_card(&model, "--prefill 0 --kv-cache-tokens 16384 --kv-cache-dtype fp8", |mesh| {
            Errors(vec![model.longest_case().errors(mesh, "")]).assert_far();
        });
    }
}

#[test]
fn wide_hybrids_whose_selection_is_skipped_do_not_stay_close() {
    let model = wide("deepseek_v4").with_config(json!({"index_topk": 2048}));
    on_the_card(&model, "--prefill 0 --kv-cache-tokens 16384 --kv-cache-dtype bf16 --state-slots 16", |mesh| {
        Errors(vec![model.longest_case().errors(mesh, "")]).assert_far();
    });
}

/// These schemes round activations too, and have their own tolerances in `tests/reference/README.md`.
fn assert_rounded_activations_stay_within(limit: f64, name: &str, flags: &str) {
    let (model, flags) = (small(name), format!("--kv-cache-tokens 16384 --kv-cache-dtype bf16 {flags}"));
    on_the_card(&model, &flags, |mesh| model.compare(mesh).assert_median_within(limit));
}

#[test]
fn fp8_weights_stay_close() {
    assert_rounded_activations_stay_within(0.8, "deepseek_v3_fp8", "");
}

#[test]
fn wide_hybrids_with_fp8_weights_stay_close() {
    for model in ["qwen3_5_moe_fp8", "deepseek_v4_fp8"].map(wide) {
        let flags = "--kv-cache-tokens 16384 --kv-cache-dtype bf16 --state-slots 16";
        on_the_card(&model, flags, |mesh| model.compare(mesh).assert_median_within(0.8));
    }
}

#[test]
fn int8_weights_stay_close_with_a_dynamic_prefill_and_a_static_decode() {
    let flags = "--prefill-activation-scales dynamic --decode-activation-scales static";
    assert_rounded_activations_stay_within(0.4, "deepseek_v2_w8a8", flags);
}

/// Two layers of V2-Lite's real sizes, whose dummy weights are the same on every device.
fn assert_wide_weights_match_the_cpu(quantisation: Value, limit: f64) {
    let sizes = json!({"num_hidden_layers": 2, "n_routed_experts": 16, "vocab_size": 4096, "bos_token_id": 0, "eos_token_id": 1});
    let config = merged(&sizes, json!({"quantization_config": quantisation}));
    let model = Model::at(repository("tests/reference/v2-lite")).with_config(config);
    // Products take other kernels for many tokens than for a few.
    let logprobs = |mesh: &Mesh| {
        [25, 400].map(|length| {
            let prompt = Vec::from_iter((0..length).map(|i| (length + i) * 7919 % 4096));
            let request = json!({"prompt": prompt, "max_tokens": 1, "echo": true, "logprobs": 0});
            let logprobs = mesh.post("/v1/completions", &request)["choices"][0]["logprobs"]["token_logprobs"].take();
            Vec::from_iter((1..length).map(|i| logprobs[i].as_f64().unwrap()))
        })
    };
    let flags = "--load-format dummy --prefill 0 --kv-cache-dtype bf16 --kv-cache-tokens 4096";
    let expected = logprobs(&Mesh::up(&model, &format!("--device cpu {flags}")));
    on_the_card(&model, flags, |mesh| {
        let errors =
            |(found, expected): (Vec<f64>, &Vec<f64>)| zip(found, expected).map(|(a, b)| (a - b).abs()).collect();
        Errors(zip(logprobs(mesh), &expected).map(errors).collect()).assert_median_within(limit);
    });
}

mod quantised_wide_weights_match_the_cpu {
    use super::*;

    #[test]
    fn nvfp4() {
        assert_wide_weights_match_the_cpu(json!({"quant_algo": "NVFP4"}), 0.05);
    }

    #[test]
    fn mxfp4() {
        assert_wide_weights_match_the_cpu(json!({"quant_algo": "MXFP4"}), 0.05);
    }

    #[test]
    fn awq() {
        assert_wide_weights_match_the_cpu(json!({"quant_method": "awq"}), 0.05);
    }

    #[test]
    fn fp8_by_channel() {
        assert_wide_weights_match_the_cpu(json!({"quant_method": "fbgemm_fp8"}), 0.15);
    }
}

#[test]
fn quantised_activations_do_not_hide_a_nan() {
    for name in ["deepseek_v3_fp8", "deepseek_v2_w8a8"] {
        let model = quantised::with_nan_in_a_norm(name);
        let flags = "--prefill 0 --kv-cache-tokens 4096 --kv-cache-dtype bf16";
        on_the_card(&model, flags, |mesh| {
            assert_eq!(mesh.try_post("/v1/completions", model.case(5).request("")).0, 500)
        });
    }
}

/// The decode worker's counts of drafted and of accepted tokens.
fn drafts(mesh: &Mesh) -> [u64; 2] {
    let status = mesh.the("decode").rest;
    ["tokens_drafted", "drafts_accepted"].map(|counter| status[counter].as_u64().unwrap())
}

#[test]
fn as_many_drafts_are_accepted_as_in_the_reference_after_a_handoff_and_from_a_warm_prefix() {
    let model = small("deepseek_v3_mtp");
    let cases = model.json("expected.json")["cases"].take();
    on_the_card(&model, "--kv-cache-tokens 16384 --kv-cache-dtype bf16 --num-speculative-tokens 1", |mesh| {
        for round in ["cold", "warm"] {
            // Rounding takes some answers off the reference's tokens, and only the others have counts to compare.
            let mut compared = Vec::new();
            for (case, expected) in model.cases.iter().zip(cases.as_array().unwrap()) {
                let (before, reply) = (drafts(mesh), mesh.post("/v1/completions", &case.request("")));
                if reply["choices"][0]["token_ids"] == expected["tokens"] {
                    let after = drafts(mesh);
                    let counts = json!({"drafted": after[0] - before[0], "accepted": after[1] - before[1]});
                    assert_eq!(counts, expected["mtp_counts"], "{round}, {} tokens", case.prompt.len());
                    compared.push(case.prompt.len());
                }
            }
            println!("{round}: the counts match for prompts of {compared:?} tokens");
            assert!(compared.iter().any(|&len| len > 1), "no answer that needs a handoff followed the reference");
        }
        // The reference accepts 61%, and 27% if the draft layer's prompt rows are lost.
        let [drafted, accepted] = drafts(mesh);
        assert!(2 * accepted > drafted && mesh.bytes_received() > 0, "{accepted} of {drafted} were accepted");
    });
}

#[test]
fn pages_that_come_back_from_the_host_tier_give_the_same_answer() {
    let model = small("deepseek_v32_aligned");
    // The pool has room for one prompt of 600 tokens, and not for two.
    on_the_card(&model, "--prefill 0 --kv-cache-dtype fp8 --kv-cache-tokens 704 --host-cache-tokens 8192", |mesh| {
        let ask = |salt| mesh.post("/v1/completions", &model.case(600).request(salt));
        let [_, from_the_card, _, _, from_the_host] = ["ours", "ours", "other", "another", "ours"].map(ask);
        assert_eq!(from_the_host["usage"]["prompt_tokens_details"]["cached_tokens"], 576);
        assert_eq!(from_the_host["choices"], from_the_card["choices"]);
    });
}

#[test]
fn weights_that_will_not_fit_are_refused_before_any_are_looked_for() {
    let _turn = CARD.lock().unwrap_or_else(PoisonError::into_inner);
    let home = Home::new();
    let mut command = home.baton("up --device cuda --kv-cache-dtype bf16 --gpu-memory-utilization 0.1");
    let message = Process::spawn(command.arg("--model").arg(repository("tests/reference/v2-lite"))).wait().only_error();
    assert!(message.contains("29.3 GiB of weights") && message.contains("will not fit"), "{message}");
}

/// Packed weights are copied as the card holds them, over dummy ones that must be laid out alike.
#[test]
fn weights_from_a_peer_and_after_a_sleep_give_the_same_answer() {
    for name in [
        "deepseek_v3",
        "deepseek_v3_fp8",
        "deepseek_v2_w8a8",
        "deepseek_v2_compressed_4_bits",
        "gpt_oss_mxfp4",
        "deepseek_v4_fp8",
    ] {
        let model = small(name);
        on_the_card(&model, "--prefill 0 --kv-cache-dtype bf16 --kv-cache-tokens 16384", |mesh| {
            let answer = || mesh.post("/v1/completions", &model.case(63).request(""))["choices"].take();
            let (before, first) = (answer(), mesh.the("decode").id);
            for order in ["scale decode 2", &format!("drain {first}")] {
                mesh.run(order).success();
            }
            assert_eq!((&mesh.the("decode").rest["weights_from"], answer()), (&json!("peer"), before.clone()));
            for order in ["sleep", "wake"] {
                mesh.run(order).success();
            }
            assert_eq!(answer(), before, "{name}");
            assert!(!mesh.process.log().contains("cannot be used"), "{name} was read from its files again");
        });
    }
}

/// The tower in a process of its own and beside the steps, with M-RoPE in graphs, in chunks and under drafts.
#[test]
fn images_stay_close() {
    for (name, role, flags) in [
        ("qwen3_5", "encode", "--encode 1"),
        ("qwen3_5_moe", "decode", "--prefill 0 --max-num-batched-tokens 100 --num-speculative-tokens 2"),
    ] {
        let flags = format!("--kv-cache-tokens 16384 --kv-cache-dtype bf16 --state-slots 32 {flags}");
        on_the_card(&images::with_tower(name), &flags, |mesh| {
            images::compare(name, mesh).assert_close();
            assert_eq!(images::encoded_by(mesh, role), 12);
        });
    }
}

#[test]
fn embeddings_give_the_logprobs_of_their_tokens() {
    let model = small("granitemoe");
    on_the_card(&model, "--kv-cache-tokens 16384 --kv-cache-dtype bf16", |mesh| {
        images::embeds::assert_embeddings_equal_tokens(&model, mesh);
    });
}
