//! The draft layer. Verification hides bad drafts, so these look at the drafts themselves.

use std::fs;
use std::sync::{Arc, mpsc};

use baton_checkpoint::Spec;
use baton_engine::{Engine, Error, Progress, Settings};
use baton_models::Pretrained;
use baton_pages::{CacheDtype, Span, Token, pages_for};
use baton_protocol::{Drafting, MAX_TOP_LOGPROBS, Sample, Sampling, Scheduled, Step, Work};

use crate::assert_medians_match;
use crate::harness::{CHUNKS, Drafts, Fixture, device, greedy_drafts, run};
use crate::naive::Naive;

#[test]
fn float32_drafts_match_after_every_token_however_the_prompt_is_chunked() {
    let fixtures = Vec::from_iter(Fixture::all().into_iter().filter(Fixture::has_draft_layer));
    for name in ["deepseek_v32", "deepseek_v3_fp8", "glm4_moe", "glm_moe_dsa"] {
        assert!(fixtures.iter().any(|fixture| fixture.name == name), "{name}");
    }
    for fixture in fixtures {
        // Deeper drafts leave slots behind, and rejected ones rows, which later steps must not see.
        for (chunk, depth, mode) in [(CHUNKS[0], 1, Drafts::Dropped), (CHUNKS[1], 3, Drafts::Verified)] {
            fixture.assert_exact(&run(&mut fixture.load(&fixture.settings(chunk, depth)), &fixture.cases, chunk, mode));
        }
    }
}

#[test]
fn bf16_drafts_of_every_checkpoint_match_in_the_median() {
    assert_medians_match(Fixture::rounded(Fixture::has_draft_layer), CacheDtype::Bf16, 2);
}

#[test]
fn bf16_drafts_match_in_the_median_and_as_many_are_accepted_as_in_the_reference() {
    let fixture = Fixture::small("deepseek_v3_mtp");
    let settings = Settings { device: device(), kv_cache_dtype: CacheDtype::Bf16, ..fixture.settings(50, 1) };
    let records = run(&mut fixture.load(&settings), &fixture.cases, 50, Drafts::Verified);
    assert!(fixture.medians_match(&records));
    let counts = Vec::from_iter(records.iter().map(|record| Some(record.counts)));
    assert_eq!(counts, Vec::from_iter(fixture.cases.iter().map(|case| case.mtp_counts)));
}

#[test]
fn sparse_attention_takes_four_decodes_of_a_sequence_at_once_and_matches_in_the_median() {
    let fixture = Fixture::small("deepseek_v32_aligned");
    let (max_num_seqs, kv_cache_dtype) = (Some(4 * fixture.cases.len()), CacheDtype::Fp8);
    let mut engine =
        fixture.load(&Settings { device: device(), kv_cache_dtype, max_num_seqs, ..fixture.settings(200, 0) });
    let records = run(&mut engine, &fixture.cases, 200, Drafts::Foreseen);
    assert!(fixture.medians_match(&records) && records.iter().all(|record| record.counts.accepted == 17));
}

#[test]
fn second_and_third_drafts_match_a_naive_model() {
    for name in ["deepseek_v3", "deepseek_v3_mtp"] {
        let fixture = Fixture::small(name);
        let records = run(&mut fixture.load(&fixture.settings(50, 3)), &fixture.cases[..3], 50, Drafts::Verified);
        let (case, record, mut naive) = (&fixture.cases[1], &records[1], Naive::new(&fixture.checkpoint));
        let tokens = [&case.prompt[..], &case.tokens].concat();
        let guesses = Vec::from_iter(tokens.windows(2).map(|pair| naive.advance(pair[0], pair[1], 3)));
        for (new_tokens, drafts) in &record.drafts {
            for (guess, draft) in guesses[case.prompt.len() + new_tokens - 2].iter().zip(drafts) {
                assert!(guess.error(draft) <= 0.001, "{name} after {new_tokens} tokens: {}", guess.error(draft));
            }
        }
    }
}

/// An engine that may draft three, with the first `cached` tokens of a prompt in pages 0, 1 and so on.
struct Prefilled {
    engine: Engine,
    prompt: Vec<Token>,
    cached: usize,
}

impl Prefilled {
    fn new(name: &str, cached: usize, max_model_len: Option<usize>, progress: Option<&Progress>) -> Self {
        let fixture = Fixture::small(name);
        let mut engine = fixture.load(&Settings { max_model_len, ..fixture.settings(50, 3) });
        let prompt = fixture.cases.last().unwrap().prompt.clone();
        let pages = (0..pages_for(cached) as u32).collect();
        engine
            .forward(&vec![Scheduled::prefill(&prompt[..cached], prompt[cached], 0, pages)].into(), progress)
            .unwrap();
        engine.sample(&[]).unwrap();
        engine.finish().unwrap();
        Self { engine, prompt, cached }
    }

    /// Decodes the next `rows` of the prompt, and returns the drafts.
    fn decode(&mut self, rows: usize, work: Work, pages: &[u32]) -> Result<Vec<Sample>, Error> {
        let tokens = self.prompt[self.cached..][..rows].iter().map(|&token| token.into()).collect();
        let step = Step::from(vec![Scheduled {
            tokens,
            start: self.cached,
            pages: pages.to_vec(),
            state: None,
            media: Default::default(),
            work,
        }]);
        let samplings = vec![Sampling { top_logprobs: MAX_TOP_LOGPROBS, ..Sampling::GREEDY }; rows];
        Ok(self.engine.step(&step, &samplings)?.sequences.remove(0).drafts)
    }
}

#[test]
fn drafting_stops_where_the_pages_or_the_context_end() {
    let drafts = |cached, max_model_len, asked, pages: &[u32]| {
        Prefilled::new("deepseek_v3", cached, max_model_len, None).decode(1, greedy_drafts(asked), pages).unwrap().len()
    };
    assert_eq!([61, 62, 63].map(|cached| drafts(cached, None, 3, &[0])), [3, 2, 1]);
    assert_eq!([0, 2, 3].map(|asked| drafts(63, None, asked, &[0, 1])), [0, 2, 3]);
    assert_eq!([11, 12, 13, 15].map(|context| drafts(10, Some(context), 3, &[0])), [0, 0, 1, 3]);
}

#[test]
fn a_draft_is_drawn_with_the_noise_of_its_position() {
    let (mut prefilled, mut unlikeliest) = (Prefilled::new("deepseek_v3", 10, None, None), 0);
    for seed in 0..10 {
        let work = Work::Decode(Drafting { count: 3, temperature: 0.5, seed, choice: 2 });
        for (draft, position) in prefilled.decode(1, work, &[0]).unwrap().iter().zip(12..) {
            let verifier = Sampling { key: Sampling::key(seed, 2, position), ..Sampling::GREEDY };
            let score = |token, logprob: f32| logprob / 0.5 + verifier.noise(token);
            assert!(draft.top.iter().all(|top| score(top.0, top.1) <= score(draft.token, draft.logprob)));
            unlikeliest += usize::from(draft.token != draft.top[0].0);
        }
    }
    assert!(unlikeliest > 0, "the temperature had no effect");
}

#[test]
fn rows_that_were_valid_are_not_written_again_in_any_buffer() {
    let mut prefilled = Prefilled::new("deepseek_v32", 62, None, None);
    let pool = prefilled.engine.pool();
    let spans: Vec<Span> = pool.buffers().iter().map(|buffer| buffer.span(0, 62)).collect();
    // Not what the engine would write, so that even the same values written again would show.
    let marked = vec![0; spans.iter().map(|span| span.len).sum()];
    pool.write(&spans, &marked).unwrap();
    prefilled.decode(4, greedy_drafts(3), &[0, 1]).unwrap();
    let mut found = vec![1; marked.len()];
    pool.read(&spans, &mut found).unwrap();
    assert!(found == marked);
}

#[test]
fn the_draft_layer_is_one_more_layer_of_the_pages_and_is_not_reported_early() {
    let (report, reports) = mpsc::channel();
    let progress: Progress = Arc::new(move |layers| report.send(layers).unwrap());
    let with = Prefilled::new("deepseek_v32", 10, None, Some(&progress)).engine;
    let fixture = Fixture::small("deepseek_v32");
    let without = fixture.load(&fixture.settings(50, 0));
    let layers = |engine: &Engine| Vec::from_iter(engine.pool().buffers().iter().map(|buffer| buffer.layer));
    assert_eq!(layers(&with), [layers(&without), vec![3, 3]].concat());
    assert_eq!(Vec::from_iter(reports.try_iter()), [1, 2]);
    let (with, without) = (with.fingerprint(), without.fingerprint());
    assert!(with.draft_layer && !without.draft_layer && with.model == without.model && with.layout != without.layout);
}

#[test]
fn too_many_drafts_and_a_page_for_them_outside_the_pool_are_refused() {
    let mut prefilled = Prefilled::new("deepseek_v3", 10, None, None);
    let mut refusal = |count, pages| prefilled.decode(2, greedy_drafts(count), pages).unwrap_err().to_string();
    assert!(refusal(4, &[0]).contains("too many drafts"));
    assert!(refusal(1, &[0, 9999]).contains("page 9999 is outside"));
}

#[test]
fn speculation_without_a_draft_layer_or_too_deep_is_refused_by_name() {
    let (fixture, folder) = (Fixture::small("moonlight"), tempfile::tempdir().unwrap());
    let refusal = |checkpoint, depth| Engine::load(checkpoint, &fixture.settings(50, depth)).err().unwrap().to_string();
    assert!(refusal(&fixture.checkpoint, 1).contains("num_nextn_predict_layers is 0"));
    assert!(refusal(&fixture.checkpoint, 4).contains("limit of 3"));

    // A conversion that dropped the layer's weights, and kept the config.
    let original = |file| fixture.checkpoint.folder().join(file);
    let mut config: serde_json::Value = serde_json::from_slice(&fs::read(original("config.json")).unwrap()).unwrap();
    config["num_nextn_predict_layers"] = 1.into();
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    fs::copy(original("model.safetensors"), folder.path().join("model.safetensors")).unwrap();
    let spec = Spec { model: folder.path().display().to_string(), revision: None, max_model_len: None };
    assert!(refusal(&Pretrained::open(&spec).unwrap(), 1).contains("needs the weights of an MTP layer"));
}
