//! `baton plan`, on the configs of real models.

use serde_json::Value;

use crate::harness::{Ended, Home, Process, repository};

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
fn a_model_that_does_not_fit_is_given_the_smallest_group_that_does() {
    let alone = figures("kimi-k2-thinking", "--gpu-memory 141");
    assert_eq!((&alone["fits"], &alone["kv_tokens"]), (&false.into(), &0.into()));
    let size = alone["smallest_group"]["expert_parallel_size"].as_u64().unwrap();
    let text = plan("kimi-k2-thinking", "--gpu-memory 141 --expert-parallel-size 4").success();
    assert!(text.contains("will not fit") && text.contains(&format!("--expert-parallel-size {size},")), "{text}");
    let text = plan("kimi-k2-thinking", &format!("--gpu-memory 141 --expert-parallel-size {size}")).success();
    assert!(text.contains("It fits"), "{text}");
    assert!(plan("kimi-k2-thinking", "--gpu-memory 16").success().contains("No group fits"));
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
