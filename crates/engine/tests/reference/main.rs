//! Compares the engine alone with what transformers computed, with the expected tokens fed.
//!
//! By default this runs the small checkpoints on the CPU. `REFERENCE_DEVICE=cuda` runs the comparisons that have
//! `median` in their names on a GPU, and `REFERENCE_MODELS` names another folder of checkpoints for them, such as the
//! wide ones. `REFERENCE_SHARD=1/4` gives those with `every_checkpoint` in their names the second of every four.

mod balancing;
mod experts;
mod group;
mod harness;
mod layouts;
mod naive;
mod overlap;
mod speculation;
mod state;

use baton_engine::{Engine, Settings};
use baton_pages::{CacheDtype, PageId, pages_for};
use baton_protocol::{MAX_TOP_LOGPROBS, Scheduled, Work};

use harness::{CHUNKS, Drafts, Fixture, Record, device, run};

fn assert_medians_match(mut fixtures: Vec<Fixture>, kv_cache_dtype: CacheDtype, depth: usize) {
    fixtures.retain(|fixture| {
        let records = CHUNKS.into_iter().flat_map(|chunk| {
            let settings = Settings { device: device(), kv_cache_dtype, ..fixture.settings(chunk, depth) };
            run(&mut fixture.load(&settings), &fixture.cases, chunk, Drafts::Verified)
        });
        !fixture.matches_with(kv_cache_dtype, &Vec::from_iter(records))
    });
    assert_eq!(Vec::from_iter(fixtures.iter().map(|fixture| &fixture.name)), [""; 0], "these do not match");
}

#[test]
fn float32_matches_at_every_step_however_the_prompt_is_chunked() {
    for (fixture, chunk) in Fixture::all().iter().flat_map(|fixture| CHUNKS.map(|chunk| (fixture, chunk))) {
        let mut engine = fixture.load(&fixture.settings(chunk, 0));
        fixture.assert_exact(&run(&mut engine, &fixture.cases, chunk, Drafts::Dropped));
    }
}

#[test]
fn bf16_pages_of_every_checkpoint_match_in_the_median() {
    assert_medians_match(Fixture::rounded(|_| true), CacheDtype::Bf16, 0);
}

#[test]
fn fp8_pages_match_in_the_median() {
    let names = [
        "deepseek_v32_aligned",
        "glm_moe_dsa_aligned",
        "qwen2",
        "glm4_moe",
        "gpt_oss",
        "qwen3_5",
        "deepseek_v4_all_rows",
    ];
    assert_medians_match(Fixture::rounded(|fixture| names.contains(&&*fixture.name)), CacheDtype::Fp8, 0);
}

/// Each case's prompt and expected tokens, scored in chunks.
fn score(fixture: &Fixture, engine: &mut Engine) -> Vec<Record> {
    let record = |case: &harness::Case| {
        let (tokens, mut scores) = ([&case.prompt[..], &case.tokens].concat(), Vec::new());
        for start in (0..tokens.len() - 1).step_by(CHUNKS[1]) {
            let end = (start + CHUNKS[1]).min(tokens.len() - 1);
            let chunk = Scheduled::prefill(&tokens[start..end], 0, start, (0..pages_for(end) as PageId).collect());
            let work = Work::Score { next: tokens[end], top_logprobs: MAX_TOP_LOGPROBS };
            scores
                .append(&mut engine.step(&vec![Scheduled { work, ..chunk }].into(), &[]).unwrap().sequences[0].samples);
        }
        assert!(scores.iter().map(|score| score.token).eq(tokens[1..].iter().copied()));
        let errors = case.steps.iter().zip(&scores[case.prompt.len() - 1..]).map(|(step, score)| step.error(score));
        Record { errors: errors.collect(), ..Record::default() }
    };
    fixture.cases.iter().map(record).collect()
}

#[test]
fn scored_chunks_match_in_float32_and_in_the_median() {
    for (name, drafts) in [("llama3", 0), ("deepseek_v3_mtp", 1)] {
        let fixture = Fixture::small(name);
        let exact = fixture.settings(CHUNKS[1], drafts);
        fixture.assert_exact(&score(&fixture, &mut fixture.load(&exact)));
        let rounded = Settings { device: device(), kv_cache_dtype: CacheDtype::Bf16, ..exact };
        assert!(fixture.medians_match(&score(&fixture, &mut fixture.load(&rounded))));
    }
}
