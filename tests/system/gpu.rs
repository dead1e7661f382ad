//! The mesh on one Hopper GPU. `tests/gpu` runs these, and `$WIDE_MODELS` names the folder of wide checkpoints.

use std::env;
use std::sync::{Mutex, PoisonError};

use serde_json::json;

use crate::harness::{Home, Mesh, Model, Process, repository, together};

/// A mesh may take most of the card's memory, so tests take turns.
static CARD: Mutex<()> = Mutex::new(());

fn on_the_card(model: &Model, flags: &str, test: impl FnOnce(&Mesh)) {
    let _turn = CARD.lock().unwrap_or_else(PoisonError::into_inner);
    let home = Home::new();
    let mut command = home.baton(&format!("up --device cuda --threads 4 {flags}"));
    // Shared, so that each kernel is compiled once and not once a test.
    command.env("XDG_CACHE_HOME", repository("target/tests/cache"));
    let mesh = Mesh::up_by(command.arg("--model").arg(&model.folder), home);
    assert!(mesh.workers().iter().all(|worker| worker.device.starts_with("cuda")));
    test(&mesh);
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
        mod $claim {
            use super::*;
            $(
                #[test]
                fn $name() {
                    let model = $size(stringify!($name));
                    let flags = concat!("--kv-cache-tokens 16384 ", $flags);
                    on_the_card(&model, flags, |mesh| model.compare(mesh).assert_close());
                }
            )+
        }
    };
}

// Not deepseek_v32: any rounding changes what its random indexer selects.
stay_close!(small_in_bf16_stays_close, small, "--kv-cache-dtype bf16":
    llama, llama3, deepseek_v2_lite, deepseek_v2_grouped, deepseek_v3, moonlight, glm4_moe_lite, deepseek_v32_aligned);
stay_close!(small_in_fp8_stays_close, small, "--kv-cache-dtype fp8": deepseek_v32_aligned);
stay_close!(wide_in_bf16_stays_close, wide, "--kv-cache-dtype bf16":
    deepseek_v2_lite, deepseek_v3, deepseek_v32_aligned);
stay_close!(wide_in_fp8_stays_close, wide, "--kv-cache-dtype fp8": deepseek_v32_aligned);
stay_close!(wide_in_chunks_over_quic_without_graphs_stays_close, wide,
    "--kv-cache-dtype bf16 --max-num-batched-tokens 200 --transport quic --enforce-eager":
    deepseek_v2_lite, deepseek_v32_aligned);

#[test]
fn v2_lite_serves_64_streams_through_both_roles_on_one_card() {
    const STREAMS: u64 = 64;
    const PROMPT: u64 = 512;
    const ANSWER: u64 = 128;
    let model = Model::at(repository("tests/reference/v2-lite"));
    on_the_card(&model, "--load-format dummy --kv-cache-dtype bf16", |mesh| {
        together(0..STREAMS, |stream| {
            let prompt: Vec<_> = (0..PROMPT).map(|i| 1000 * stream + i).collect();
            let request = json!({"prompt": prompt, "max_tokens": ANSWER, "ignore_eos": true, "logprobs": 0});
            let logprob = |event: serde_json::Value| event["choices"][0]["logprobs"]["token_logprobs"][0].as_f64();
            let logprobs: Vec<_> = mesh.stream("/v1/completions", &request).filter_map(logprob).collect();
            assert_eq!(logprobs.len() as u64, ANSWER);
            assert!(logprobs.iter().all(|logprob| (-100.0..=0.0).contains(logprob)), "{logprobs:?}");
        });
        mesh.wait_until_clean();
        // 27 layers, each with a latent of 512 and a rope key of 64 bf16 values.
        assert_eq!(mesh.bytes_received(), STREAMS * (PROMPT - 1) * 27 * (512 + 64) * 2);
        assert_eq!(mesh.the("decode").tokens_generated, STREAMS * ANSWER);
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
