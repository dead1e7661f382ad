//! Replicas of several ranks, alone and in groups. Sizes are tensor, pipeline and expert.

use baton_engine::{Engine, Settings};

use crate::group::{CHUNK, on_replicas, rounded, run_group, sized};
use crate::harness::{CHUNKS, Fixture};
use crate::score;

/// With drafts where the model has a layer for them. The cases are dealt to the replicas in turn.
fn assert_exact(fixture: &Fixture, sizes: [usize; 3], chunk: usize) {
    println!("{} on {sizes:?}", fixture.name);
    let settings = sized(fixture.settings(chunk, if fixture.has_draft_layer() { 2 } else { 0 }), sizes);
    let owners = Vec::from_iter((0..fixture.cases.len()).map(|case| case % settings.parallelism.replicas()));
    fixture.assert_exact(&run_group(fixture, &settings, &owners));
}

/// Whole prompts have enough rows to be divided between the norms.
#[test]
fn every_checkpoint_matches_on_two_tensor_ranks() {
    Fixture::all().iter().for_each(|fixture| assert_exact(fixture, [2, 1, 1], CHUNKS[0]));
}

#[test]
fn every_checkpoint_matches_in_two_stages() {
    Fixture::all().iter().for_each(|fixture| assert_exact(fixture, [1, 2, 1], CHUNK));
}

/// GQA with two KV heads, MLA, NSA and two hybrids, some of them quantised.
const KINDS: [&str; 7] =
    ["qwen3_moe", "deepseek_v3_fp8", "kimi_w4a16", "deepseek_v32", "qwen3_5_moe_fp8", "gpt_oss_mxfp4", "deepseek_v4"];

#[test]
fn four_tensor_ranks_and_three_stages_match() {
    for fixture in KINDS.into_iter().chain(["llama", "qwen3_next"]).map(Fixture::small) {
        assert_exact(&fixture, [4, 1, 1], CHUNK);
        assert_exact(&fixture, [1, 3, 1], CHUNK);
    }
    assert_exact(&Fixture::small("llama_awq"), [4, 2, 1], CHUNK);
    // No size of this model divides by 3.
    assert_exact(&Fixture::small("deepseek_v3_mtp"), [3, 1, 1], CHUNKS[0]);
}

#[test]
fn mixes_with_expert_groups_match() {
    // Whole experts in one replica; sliced ones; two replicas; and those in stages. Each model takes three.
    let mixes = [[2, 1, 2], [4, 1, 2], [2, 1, 4], [1, 3, 2], [2, 2, 4]];
    for (index, fixture) in KINDS.map(Fixture::small).iter().enumerate() {
        for turn in 0..3 {
            assert_exact(fixture, mixes[(index + 2 * turn) % mixes.len()], CHUNKS[turn % 2]);
        }
    }
}

#[test]
fn each_kind_of_parallelism_matches_in_the_median() {
    let fixture = Fixture::small("deepseek_v3_mtp");
    for sizes in [[2, 1, 1], [1, 2, 1], [2, 1, 2]] {
        assert!(fixture.medians_match(&run_group(&fixture, &sized(rounded(&fixture, 1), sizes), &[0; 7])));
    }
}

#[test]
fn scores_come_from_the_last_stage() {
    let fixture = Fixture::small("llama3");
    let settings = sized(fixture.settings(CHUNK, 0), [2, 2, 1]);
    fixture.assert_exact(&on_replicas(&fixture.checkpoint, &settings, |_, engine| score(&fixture, engine))[0]);
}

#[test]
fn sizes_that_leave_a_rank_nothing_are_refused_by_name() {
    for (name, sizes, cause) in [
        ("llama", [1, 1, 2], "needs a model with experts"),
        ("llama", [16, 1, 1], "too many ranks for this model's 8 heads"),
        ("llama", [1, 4, 1], "--pipeline-parallel-size 4 must be at most 3"),
        ("deepseek_v3", [1, 1, 17], "16 routed experts"),
        ("deepseek_v3", [2, 1, 3], "one must divide the other"),
        ("deepseek_v3", [1, 1, 16], "the group has 1"),
    ] {
        let refusal = Engine::load(&Fixture::small(name).checkpoint, &sized(Settings::default(), sizes)).err().unwrap();
        assert!(refusal.to_string().contains(cause), "{refusal}");
    }
}
