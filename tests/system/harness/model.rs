//! A checkpoint, and the comparison with what transformers computed from it.

use std::fs;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{Client, merged, repository, together};

/// The tolerances of `tests/reference/README.md`: for every step in float32, and for each prompt's median otherwise.
const EXACT: f64 = 0.001;
const ROUNDED: f64 = 0.15;
/// For the median with GQA pages in FP8, where whole keys are rounded. MLA keeps its rope keys in bf16.
const GQA_IN_FP8: f64 = 0.3;
/// The 90th percentile of all steps may be this many times the limit on the medians.
const TAIL_FACTOR: f64 = 2.0;

pub(crate) struct Model {
    pub folder: PathBuf,
    /// Those of its `expected.json`, if it has one.
    pub cases: Vec<Case>,
    copy: Option<TempDir>,
}

/// A prompt and its greedy continuation.
#[derive(Clone, Deserialize)]
pub(crate) struct Case {
    pub prompt: Vec<u32>,
    pub tokens: Vec<u32>,
    pub text: Option<String>,
    steps: Vec<Step>,
}

#[derive(Clone, Deserialize)]
struct Step {
    top_ids: Vec<u32>,
    top_logprobs: Vec<f64>,
}

/// For each run of a prompt, every step's error: the largest among its expected logprobs.
#[must_use]
pub(crate) struct Errors(pub Vec<Vec<f64>>);

impl Model {
    /// One of `tests/reference/models`.
    pub(crate) fn small(name: &str) -> Self {
        Self::at(repository("tests/reference/models").join(name))
    }

    pub(crate) fn at(folder: impl AsRef<Path>) -> Self {
        let folder = folder.as_ref();
        let folder = folder.canonicalize().unwrap_or_else(|error| panic!("{}: {error}", folder.display()));
        let mut model = Self { folder, cases: Vec::new(), copy: None };
        if model.folder.join("expected.json").exists() {
            model.cases = serde_json::from_value(model.json("expected.json")["cases"].take()).unwrap();
        }
        model
    }

    /// A temporary copy, for the test to change.
    pub(crate) fn copy(&self) -> Self {
        let copy = TempDir::new().unwrap();
        for file in fs::read_dir(&self.folder).unwrap().map(Result::unwrap) {
            fs::write(copy.path().join(file.file_name()), fs::read(file.path()).unwrap()).unwrap();
        }
        Self { folder: copy.path().into(), cases: self.cases.clone(), copy: Some(copy) }
    }

    /// A temporary copy with these fields set in its `config.json`.
    pub(crate) fn with_config(&self, fields: Value) -> Self {
        let copy = self.copy();
        fs::write(copy.folder.join("config.json"), merged(&self.json("config.json"), fields).to_string()).unwrap();
        copy
    }

    /// A temporary copy with only the config and the tokenizer.
    pub(crate) fn without_weights(&self) -> Self {
        let copy = self.copy();
        fs::remove_file(copy.folder.join("model.safetensors")).unwrap();
        copy
    }

    /// Two copies of `glm_moe_dsa_aligned` that attend to other keys: to all, and in every layer to the first one's.
    pub(crate) fn with_wrong_selections(&self) -> [Self; 2] {
        [json!({"index_topk": 2048}), json!({"indexer_types": ["full", "shared", "shared", "shared"]})]
            .map(|fields| self.with_config(fields))
    }

    pub(crate) fn json(&self, file: &str) -> Value {
        serde_json::from_slice(&fs::read(self.folder.join(file)).unwrap()).unwrap()
    }

    /// The small checkpoints have prompts of 1, 5, 63, 64, 65, 200 and 600 tokens.
    pub(crate) fn case(&self, prompt_len: usize) -> &Case {
        self.cases.iter().find(|case| case.prompt.len() == prompt_len).unwrap()
    }

    pub(crate) fn longest_case(&self) -> &Case {
        self.cases.iter().max_by_key(|case| case.prompt.len()).unwrap()
    }

    /// Sends each prompt alone, and then all at once with a cold cache and with a warm one. Pages must have crossed if
    /// there is a prefill worker, and must all come back.
    pub(crate) fn compare(&self, client: &Client) -> Errors {
        let mut runs: Vec<_> = self.cases.iter().map(|case| case.errors(client, "alone")).collect();
        for _ in ["cold", "warm"] {
            runs.extend(together(&self.cases, |case| case.errors(client, "together")));
        }
        let colocated = client.workers().iter().all(|worker| worker.role != "prefill");
        assert!(colocated || client.bytes_received() > 0, "no page went from prefill to decode");
        client.wait_until_clean();
        Errors(runs)
    }
}

impl Case {
    /// A next turn, whose prompt has the first `tokens` of this one's answer.
    pub(crate) fn after(&self, tokens: usize) -> Self {
        let (said, rest) = self.tokens.split_at(tokens);
        Self {
            prompt: [&self.prompt, said].concat(),
            tokens: rest.into(),
            text: None,
            steps: self.steps[tokens..].into(),
        }
    }

    /// The `/v1/completions` request that should give `tokens`. Requests with different salts share no pages.
    pub(crate) fn request(&self, salt: &str) -> Value {
        json!({
            "prompt": self.prompt, "max_tokens": self.tokens.len(), "cache_salt": salt, "temperature": 0,
            "ignore_eos": true, "logprobs": 20, "return_token_ids": true, "return_tokens_as_token_ids": true,
        })
    }

    /// Each step's error. Where another token is picked, the rest is asked for again from the expected tokens.
    pub(crate) fn errors(&self, client: &Client, salt: &str) -> Vec<f64> {
        let mut errors = Vec::new();
        while errors.len() < self.tokens.len() {
            let (fed, rest) = self.tokens.split_at(errors.len());
            let fields = json!({"prompt": ([&self.prompt, fed].concat()), "max_tokens": rest.len()});
            let answer = steps(&client.post("/v1/completions", &merged(&self.request(salt), fields)));
            assert_eq!(answer.len(), rest.len(), "the answer has the wrong length");
            for ((token, top), expected) in answer.iter().zip(rest) {
                errors.push(self.steps[errors.len()].error(*token, top));
                if token != expected {
                    break;
                }
            }
        }
        errors
    }

    /// Each step's error in a chat's reply, up to the first that picks another token.
    pub(crate) fn chat_errors(&self, reply: &Value) -> Vec<f64> {
        let (choice, mut errors) = (&reply["choices"][0], Vec::new());
        for (index, (step, &expected)) in self.steps.iter().zip(&self.tokens).enumerate() {
            let picked = choice["token_ids"][index].as_u64().expect("the answer is too short") as u32;
            let top = choice["logprobs"]["content"][index]["top_logprobs"].as_array().unwrap().iter();
            let top: Value = top.map(|it| (it["token"].as_str().unwrap(), it["logprob"].clone())).collect();
            errors.push(step.error(picked, &top));
            if picked != expected {
                break;
            }
        }
        errors
    }

    /// Asks once, and expects float32's exactness.
    #[track_caller]
    pub(crate) fn assert_answered_by(&self, client: &Client) {
        self.assert_answer([client.post("/v1/completions", &self.request(""))]);
    }

    /// Checks the reply to [`Self::request`], whole or as a stream's events, to float32's exactness.
    #[track_caller]
    pub(crate) fn assert_answer(&self, replies: impl IntoIterator<Item = Value>) {
        let answer: Vec<_> = replies.into_iter().flat_map(|reply| steps(&reply)).collect();
        assert_eq!(answer.iter().map(|(token, _)| *token).collect::<Vec<_>>(), self.tokens);
        let errors = self.steps.iter().zip(&answer).map(|(step, (token, top))| step.error(*token, top));
        Errors(vec![errors.collect()]).assert_exact();
    }
}

impl Step {
    fn error(&self, picked: u32, top: &Value) -> f64 {
        let logprob = |token: u32| top[format!("token_id:{token}")].as_f64();
        let best = top.as_object().unwrap().values().filter_map(Value::as_f64).fold(f64::MIN, f64::max);
        assert_eq!(logprob(picked), Some(best), "greedy did not pick the likeliest token");
        let gap = |(&token, expected): (&u32, &f64)| logprob(token).map_or(f64::INFINITY, |got| (got - expected).abs());
        self.top_ids.iter().zip(&self.top_logprobs).map(gap).fold(0.0, f64::max)
    }
}

/// Each token of a reply or an event, with its alternatives.
fn steps(reply: &Value) -> Vec<(u32, Value)> {
    assert!(reply.get("error").is_none(), "{reply}");
    let choice = &reply["choices"][0];
    let tokens = choice["token_ids"].as_array().into_iter().flatten().enumerate();
    tokens.map(|(i, token)| (token.as_u64().unwrap() as u32, choice["logprobs"]["top_logprobs"][i].clone())).collect()
}

impl Errors {
    /// For float32: every step is within 0.001.
    #[track_caller]
    pub(crate) fn assert_exact(&self) {
        let worst = self.0.iter().flatten().copied().reduce(f64::max).expect("nothing was compared");
        println!("worst error: {worst:.6}");
        assert!(worst <= EXACT, "a logprob is off by {worst}");
    }

    /// For bf16 and FP8, where rounding can flip an expert: each run's median step is within 0.15.
    #[track_caller]
    pub(crate) fn assert_close(&self) {
        self.assert_median_within(ROUNDED);
    }

    #[track_caller]
    pub(crate) fn assert_close_for_gqa_in_fp8(&self) {
        self.assert_median_within(GQA_IN_FP8);
    }

    /// A median misses a fault in fewer than half of the steps, so nine in ten must be within twice the limit too.
    #[track_caller]
    pub(crate) fn assert_median_within(&self, limit: f64) {
        let (median, tail) = self.median_and_tail();
        assert!(median <= limit, "a prompt's median logprob is off by {median}");
        assert!(tail <= TAIL_FACTOR * limit, "a tenth of the logprobs are off by {tail} or more");
    }

    /// The opposite of [`Self::assert_close`], for a model with a fault put in: both of its bounds must notice.
    #[track_caller]
    pub(crate) fn assert_far(&self) {
        let (median, tail) = self.median_and_tail();
        assert!(median > ROUNDED && tail > TAIL_FACTOR * ROUNDED, "the fault would pass for rounding");
    }

    /// The largest of the runs' medians, and the 90th percentile of all steps.
    fn median_and_tail(&self) -> (f64, f64) {
        let median = self.0.iter().map(|run| median(run.clone())).reduce(f64::max).expect("nothing was compared");
        let mut steps = self.0.concat();
        steps.sort_by(f64::total_cmp);
        let tail = steps[steps.len() * 9 / 10];
        println!("worst median error: {median:.4}, 90th percentile: {tail:.4}");
        (median, tail)
    }
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}
