//! Trained weights through MLA: SmolLM2 as `tests/reference/llama_to_mla.py` rewrites it. `tests/run` converts it.

use std::env;

use serde_json::json;

use crate::harness::{Errors, Mesh, Model, repository, together};

fn smollm2_as_mla() -> Model {
    Model::at(env::var_os("CONVERTED_MODEL").map_or_else(|| repository("target/tests/smollm2-mla"), Into::into))
}

#[test]
fn float32_is_exact() {
    let model = smollm2_as_mla();
    assert_eq!(model.json("config.json")["model_type"], "deepseek_v3");
    let mesh = Mesh::up(&model, "--threads 2");
    Errors(together(&model.cases, |case| case.errors(&mesh, ""))).assert_exact();
    assert!(mesh.bytes_received() > 0);

    for (case, fields) in model.cases.iter().zip(model.json("expected.json")["cases"].as_array().unwrap()) {
        let request = json!({"messages": fields["messages"], "temperature": 0, "max_tokens": case.tokens.len()});
        let reply = mesh.post("/v1/chat/completions", &request);
        assert_eq!(reply["choices"][0]["message"]["content"], fields["text"]);
        assert_eq!(reply["usage"]["prompt_tokens"], case.prompt.len());
    }
}

#[test]
fn bf16_pages_stay_close() {
    let model = smollm2_as_mla();
    let mesh = Mesh::up(&model, "--threads 2 --kv-cache-dtype bf16");
    Errors(together(&model.cases, |case| case.errors(&mesh, ""))).assert_close();
}
