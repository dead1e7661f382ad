//! A trained model with experts, from the hub, gives the answers that `tests/reference/record_answers.py` recorded.

use serde_json::json;

use crate::harness::{Errors, Home, Mesh, Model, repository, together};

const MODEL: &str = "ibm-granite/granite-3.1-1b-a400m-instruct";
/// Its worst median error on this model, from `tests/reference/README.md`.
const TRANSFORMERS_IN_BF16: f64 = 0.29;

#[test]
fn granite_gives_transformers_tokens_alone_and_with_each_kind_of_parallelism() {
    let answers = Model::at(repository("tests/reference/granite"));
    for (flags, ranks) in [
        ("--threads 2", 2),
        ("--prefill-pipeline-parallel-size 3 --decode-tensor-parallel-size 2", 5),
        ("--prefill 0 --tensor-parallel-size 2 --expert-parallel-size 4", 4),
    ] {
        let home = Home::new();
        let mesh = Mesh::up_by(&mut home.baton(&format!("up --model {MODEL} --kv-cache-tokens 1024 {flags}")), home);
        assert_eq!(mesh.workers().len(), ranks);
        together(&answers.cases, |case| case.assert_answered_by(&mesh));

        let (case, messages) = (&answers.cases[0], answers.json("expected.json")["cases"][0]["messages"].take());
        let request = json!({"messages": messages, "temperature": 0, "max_tokens": case.tokens.len()});
        let reply = mesh.post("/v1/chat/completions", &request);
        assert_eq!(reply["choices"][0]["message"]["content"].as_str(), case.text.as_deref());
        assert_eq!(reply["usage"]["prompt_tokens"], case.prompt.len());
    }
}

#[test]
fn granite_with_the_default_bf16_pages_strays_no_further_than_transformers_in_bf16() {
    let (answers, home) = (Model::at(repository("tests/reference/granite")), Home::new());
    let flags = "--prefill 0 --threads 2 --kv-cache-tokens 1024 --kv-cache-dtype auto";
    let mesh = Mesh::up_by(&mut home.baton(&format!("up --model {MODEL} {flags}")), home);
    let errors = Errors(answers.cases.iter().map(|case| case.errors(&mesh, "")).collect());
    errors.assert_median_within(TRANSFORMERS_IN_BF16);
}
