//! Compares the engine alone with what transformers computed, with the expected tokens fed.
//!
//! By default this runs the small checkpoints on the CPU. `REFERENCE_DEVICE=cuda` runs the comparisons that have
//! `median` in their names on a GPU, and `REFERENCE_MODELS` names another folder of checkpoints for them, such as the
//! wide ones.

mod experts;
mod harness;
mod naive;
mod overlap;
mod speculation;

use baton_engine::Settings;
use baton_pages::CacheDtype;

use harness::{CHUNKS, Drafts, Fixture, device, run};

fn assert_medians_match(mut fixtures: Vec<Fixture>, kv_cache_dtype: CacheDtype, depth: usize) {
    fixtures.retain(|fixture| {
        let records = CHUNKS.into_iter().flat_map(|chunk| {
            let settings = Settings { device: device(), kv_cache_dtype, ..fixture.settings(chunk, depth) };
            run(&mut fixture.load(&settings), &fixture.cases, chunk, Drafts::Verified)
        });
        !fixture.medians_match(&Vec::from_iter(records))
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
fn bf16_pages_match_in_the_median() {
    assert_medians_match(Fixture::rounded(|_| true), CacheDtype::Bf16, 0);
}

#[test]
fn fp8_pages_match_in_the_median() {
    assert_medians_match(Fixture::rounded(|fixture| fixture.name == "deepseek_v32_aligned"), CacheDtype::Fp8, 0);
}
