//! Prefill and decode workers that divide one model among their ranks in different ways.

use serde_json::json;

use crate::harness::{Mesh, Model, together};
use crate::images;

fn sizes(role: &str, [tensor, pipeline, expert]: [usize; 3]) -> String {
    format!(
        "--{role}-tensor-parallel-size {tensor} --{role}-pipeline-parallel-size {pipeline} \
         --{role}-expert-parallel-size {expert}"
    )
}

#[test]
fn any_two_layouts_pair_over_each_transport() {
    for (name, prefill, decode, flags) in [
        // Two KV heads, so each lies on two of the four ranks.
        ("llama", [4, 1, 1], [1, 2, 1], "--transport quic"),
        ("llama", [2, 1, 1], [1, 1, 1], "--transport local"),
        ("qwen3_moe", [1, 1, 1], [2, 1, 4], "--transport local"),
        ("deepseek_v32", [1, 3, 1], [2, 1, 2], "--max-num-batched-tokens 48 --num-speculative-tokens 2"),
        ("qwen3_5_moe", [2, 2, 1], [1, 1, 2], "--num-speculative-tokens 1 --overlap-steps on"),
        ("gpt_oss", [1, 2, 2], [2, 1, 1], "--transport quic --overlap-steps on"),
        ("deepseek_v4", [2, 1, 1], [1, 2, 1], ""),
    ] {
        let model = Model::small(name);
        let mesh = Mesh::up(&model, &format!("{} {} {flags}", sizes("prefill", prefill), sizes("decode", decode)));
        model.compare(&mesh).assert_exact();
        assert!(mesh.bytes_received() > 0, "{name}");
        let ranks = |[tensor, pipeline, expert]: [usize; 3]| pipeline * tensor.max(expert);
        assert_eq!(mesh.workers().len(), ranks(prefill) + ranks(decode));
        mesh.wait_until_clean();
    }
}

#[test]
fn images_reach_every_tensor_rank_and_stage() {
    let mesh =
        Mesh::up(&images::with_tower("qwen3_5"), "--prefill 0 --tensor-parallel-size 2 --pipeline-parallel-size 2");
    images::compare("qwen3_5", &mesh).assert_exact();
}

#[test]
fn a_long_prompts_chunks_follow_each_other_through_the_stages() {
    let model = Model::small("deepseek_v3");
    let mesh = Mesh::up(&model, "--prefill-pipeline-parallel-size 3 --max-num-batched-tokens 37");
    together(&model.cases, |case| case.assert_answered_by(&mesh));
    mesh.wait_until_clean();
}

#[test]
fn experts_move_between_steps_and_no_answer_changes() {
    let model = Model::small("deepseek_v3");
    let mesh = Mesh::up(&model, "--prefill 0 --expert-parallel-size 4 --enable-eplb --eplb-step-interval 4");
    mesh.post("/v1/completions", &json!({"prompt": vec![7; 600], "max_tokens": 20, "ignore_eos": true}));
    model.compare(&mesh).assert_exact();
    for rank in mesh.workers() {
        let experts = &rank.rest["experts"];
        assert!(experts["moves"].as_u64() > Some(0) && experts["bytes_sent"].as_u64() > Some(0), "{experts}");
    }
}
