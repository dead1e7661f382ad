//! Prompt logprobs, and choices that share a prompt, over real workers.

use serde_json::{Value, json};

use crate::harness::{Errors, Mesh, Model, merged};

const COMPLETIONS: &str = "/v1/completions";

/// A case's steps are transformers' logprobs after its prompt, so scoring the prompt and its answer must give them.
#[test]
fn prompt_logprobs_are_those_of_transformers_with_a_cold_and_a_warm_cache() {
    for (flags, scorer, other) in [("", "prefill", "decode"), ("--prefill 0", "decode", "prefill")] {
        let model = Model::small("deepseek_v32");
        let mesh = Mesh::up(&model, &format!("--max-num-batched-tokens 256 {flags}"));
        assert_scores(&model, &mesh);
        let computed =
            |role| mesh.workers().iter().filter(|it| it.role == role).map(|it| it.tokens_prefilled).sum::<u64>();
        // Each prompt was scored twice. A decode worker computes only the tails of the plain ones.
        let lengths = model.cases.iter().map(|case| (case.prompt.len() + case.tokens.len() - 1) as u64);
        assert!(computed(scorer) >= 2 * lengths.sum::<u64>() && computed(other) <= 2 * 64 * model.cases.len() as u64);
    }
}

fn assert_scores(model: &Model, mesh: &Mesh) {
    let expected = model.json("expected.json");
    let mut errors = Vec::new();
    for (case, fields) in model.cases.iter().zip(expected["cases"].as_array().unwrap()) {
        let tokens = [&case.prompt[..], &case.tokens].concat();
        let plain = merged(&case.request(&tokens.len().to_string()), json!({"prompt": tokens, "max_tokens": 1}));
        let scoring = merged(&plain, json!({"echo": true, "max_tokens": 0, "prompt_logprobs": 0}));
        for _ in ["cold", "warm"] {
            let choice = mesh.post(COMPLETIONS, &scoring)["choices"][0].take();
            let tops = choice["logprobs"]["top_logprobs"].as_array().unwrap();
            assert_eq!(tops.len(), tokens.len());
            for (position, step) in (case.prompt.len()..).zip(fields["steps"].as_array().unwrap()) {
                let error = |got: &Value, rank: usize| {
                    (got.as_f64().unwrap() - step["top_logprobs"][rank].as_f64().unwrap()).abs()
                };
                let ids = step["top_ids"].as_array().unwrap().iter().enumerate();
                errors.extend(ids.map(|(rank, id)| error(&tops[position][format!("token_id:{id}")], rank)));
                errors.push(error(&choice["logprobs"]["token_logprobs"][position], 0));
                errors.push(error(&choice["prompt_logprobs"][position][tokens[position].to_string()]["logprob"], 0));
            }
            let cached = &mesh.post(COMPLETIONS, &plain)["usage"]["prompt_tokens_details"]["cached_tokens"];
            assert_eq!(*cached, (tokens.len() - 1) / 64 * 64);
        }
    }
    Errors(vec![errors]).assert_exact();
    mesh.wait_until_clean();
}

#[test]
fn choices_share_one_prefill_and_its_pages() {
    let model = Model::small("deepseek_v3");
    let (mesh, case) = (Mesh::up(&model, ""), model.case(600));
    let reply = mesh.post(COMPLETIONS, &merged(&case.request(""), json!({"n": 8})));
    for choice in reply["choices"].as_array().unwrap() {
        case.assert_answer([json!({"choices": [choice]})]);
    }
    assert_eq!(reply["usage"]["completion_tokens"], 8 * case.tokens.len());

    // Nine pages are full. Each further choice computes only what lies on the tenth, which it goes on to write to.
    let (prefill, decode) = (mesh.the("prefill"), mesh.the("decode"));
    println!("prefilled: {} and {}", prefill.tokens_prefilled, decode.tokens_prefilled);
    assert!(prefill.tokens_prefilled + decode.tokens_prefilled <= 600 + 7 * (600 - 9 * 64));
    assert!(mesh.bytes_received() <= 10 * 64 * decode.bytes_per_token);
    mesh.wait_until_clean();
}
