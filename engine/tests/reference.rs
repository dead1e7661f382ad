//! Compares the engine alone with what transformers computed, with the expected tokens fed.
//!
//! By default this runs the small checkpoints on the CPU. `REFERENCE_DEVICE=cuda` runs the rounded comparisons on a
//! GPU, and `REFERENCE_MODELS` names another folder of checkpoints for them, such as the wide ones.

use std::path::{Path, PathBuf};
use std::{env, fs};

use baton_checkpoint::{Checkpoint, Spec};
use baton_engine::{DeviceChoice, Engine, Settings};
use baton_kernels::{Chunk, Decode, MAX_TOP_LOGPROBS, Sample, Sampling, Step};
use baton_pages::{CacheDtype, PageId, Token, pages_for};
use serde::Deserialize;

const MODELS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/reference/models");
/// Pages for each case, enough for the longest wide prompt.
const CASE_PAGES: usize = 18;

#[derive(Deserialize)]
struct Expected {
    cases: Vec<Case>,
}

#[derive(Deserialize)]
struct Case {
    prompt: Vec<Token>,
    tokens: Vec<Token>,
    steps: Vec<ExpectedStep>,
}

#[derive(Deserialize)]
struct ExpectedStep {
    top_ids: Vec<Token>,
    top_logprobs: Vec<f32>,
}

impl ExpectedStep {
    fn error(&self, sample: &Sample) -> f32 {
        let gap = |(id, expected): (&Token, &f32)| {
            let found = sample.top.iter().find(|(token, logprob)| token == id && !logprob.is_nan());
            found.map_or(f32::INFINITY, |(_, logprob)| (logprob - expected).abs())
        };
        self.top_ids.iter().zip(&self.top_logprobs).map(gap).fold(0.0, f32::max)
    }
}

fn checkpoints(folder: &Path) -> Vec<PathBuf> {
    let mut found: Vec<PathBuf> = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    found.sort();
    assert!(!found.is_empty());
    found
}

/// Runs all of a checkpoint's cases in shared steps, so short prompts decode beside the chunks of long ones.
/// Returns each case's step errors, sorted.
fn errors(folder: &Path, device: DeviceChoice, kv_cache_dtype: CacheDtype, chunk: usize) -> Vec<Vec<f32>> {
    let Expected { cases } = serde_json::from_slice(&fs::read(folder.join("expected.json")).unwrap()).unwrap();
    let spec = Spec { model: folder.display().to_string(), revision: None, max_model_len: None };
    let settings = Settings {
        device,
        kv_cache_dtype,
        kv_cache_tokens: Some(cases.len() * CASE_PAGES * 64),
        max_num_batched_tokens: Some(cases.len() * chunk),
        ..Settings::default()
    };
    let mut engine = Engine::load(&Checkpoint::open(&spec).unwrap(), &settings).unwrap();

    let mut cached = vec![0; cases.len()];
    let mut errors = vec![Vec::new(); cases.len()];
    loop {
        let (mut step, mut sampled) = (Step::default(), Vec::new());
        for (index, case) in cases.iter().enumerate() {
            let (tokens, start) = ([&case.prompt[..], &case.tokens].concat(), cached[index]);
            let pages = |end| (0..pages_for(end)).map(|page| ((CASE_PAGES - 1 - page) * cases.len() + index) as PageId);
            if start + 1 < case.prompt.len() {
                let end = (start + chunk).min(case.prompt.len() - 1);
                step.chunks.push(Chunk { tokens: tokens[start..end].to_vec(), start, pages: pages(end).collect() });
                cached[index] = end;
            } else if start + 1 < tokens.len() {
                let sampling = Sampling { top_logprobs: MAX_TOP_LOGPROBS, ..Sampling::GREEDY };
                let pages = pages(start + 1).collect();
                step.decodes.push(Decode { token: tokens[start], position: start, pages, sampling });
                sampled.push(index);
                cached[index] += 1;
            }
        }
        if step.rows() == 0 {
            errors.iter_mut().for_each(|case: &mut Vec<f32>| case.sort_by(f32::total_cmp));
            return errors;
        }
        let samples = engine.step(&step).unwrap();
        assert_eq!(samples.len(), sampled.len());
        for (index, sample) in sampled.into_iter().zip(samples) {
            let error = cases[index].steps[errors[index].len()].error(&sample);
            errors[index].push(error);
        }
    }
}

/// Checks the worst prompt's median error, whole and in chunks that end inside pages.
fn assert_medians_match(dtype: CacheDtype, wanted: impl Fn(&str) -> bool) {
    let device = env::var("REFERENCE_DEVICE").map_or(DeviceChoice::Cpu, |name| name.parse().unwrap());
    let mut folders = checkpoints(Path::new(&env::var("REFERENCE_MODELS").unwrap_or(MODELS.into())));
    folders.retain(|folder| wanted(folder.file_name().unwrap().to_str().unwrap()));
    assert!(!folders.is_empty());
    folders.retain(|folder| {
        let runs = [1100, 50].into_iter().flat_map(|chunk| errors(folder, device, dtype, chunk));
        let median = runs.map(|case| case[case.len() / 2]).fold(0.0, f32::max);
        println!("{} {dtype}: median {median:.4}", folder.display());
        median > 0.15
    });
    assert!(folders.is_empty(), "these do not match: {folders:?}");
}

#[test]
fn float32_matches_at_every_step_however_the_prompt_is_chunked() {
    for folder in checkpoints(Path::new(MODELS)) {
        for chunk in [1100, 50] {
            let cases = errors(&folder, DeviceChoice::Cpu, CacheDtype::Float32, chunk);
            let worst = cases.into_iter().flatten().fold(0.0, f32::max);
            assert!(worst <= 0.001, "{} in chunks of {chunk}: {worst}", folder.display());
        }
    }
}

#[test]
fn bf16_pages_match_in_the_median() {
    // Any rounding changes what that checkpoint's random indexer selects.
    assert_medians_match(CacheDtype::Bf16, |name| name != "deepseek_v32");
}

#[test]
fn fp8_pages_match_in_the_median() {
    assert_medians_match(CacheDtype::Fp8, |name| name == "deepseek_v32_aligned");
}
