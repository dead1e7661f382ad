//! Quantised checkpoints through the whole mesh. Their float32 comparisons are in `reference`.

use std::fs;

use safetensors::SafeTensors;
use serde_json::{Value, json};

use crate::harness::{Home, Mesh, Model, Process};

/// The tolerance of `tests/reference/README.md` for activations in int8.
const INT8_MEDIAN: f64 = 0.4;

fn logprobs(mesh: &Mesh, model: &Model) -> Value {
    mesh.post("/v1/completions", &model.case(200).request(""))["choices"][0]["logprobs"]["token_logprobs"].take()
}

#[test]
fn fp8_and_int4_weights_stay_close_with_bf16_pages() {
    for model in ["deepseek_v3_fp8", "kimi_w4a16"].map(Model::small) {
        model.compare(&Mesh::up(&model, "--kv-cache-dtype bf16")).assert_close();
    }
}

#[test]
fn each_role_picks_its_activation_scales_and_every_pair_stays_close() {
    let model = Model::small("deepseek_v2_w8a8");
    let choices = [
        "--activation-scales static",
        "--activation-scales dynamic",
        "--prefill-activation-scales dynamic --decode-activation-scales static",
    ];
    let [fixed, dynamic, mixed] = choices.map(|flags| {
        let mesh = Mesh::up(&model, &format!("--kv-cache-dtype bf16 {flags}"));
        model.compare(&mesh).assert_median_within(INT8_MEDIAN);
        logprobs(&mesh, &model)
    });
    assert!(fixed != dynamic && mixed != fixed && mixed != dynamic, "{fixed}\n{dynamic}\n{mixed}");
}

#[test]
fn dummy_weights_follow_the_scheme_and_are_the_same_in_every_process() {
    for model in ["deepseek_v3_fp8", "kimi_w4a16", "deepseek_v2_w8a8"].map(Model::small) {
        let answer = |model: &Model, prefill: usize| {
            let logprobs = logprobs(&Mesh::up(model, &format!("--load-format dummy --prefill {prefill}")), model);
            serde_json::from_value::<Vec<f64>>(logprobs).unwrap()
        };
        let (split, plain) = (answer(&model, 1), model.with_config(json!({"quantization_config": null})));
        assert_eq!(split, answer(&model, 0));
        assert_ne!(split, answer(&plain, 0));
    }
}

#[test]
fn another_scheme_or_static_scales_that_are_not_there_stop_the_start() {
    let fp8 = Model::small("deepseek_v3_fp8");
    let other = fp8.with_config(json!({"quantization_config": {"quant_method": "bitsandbytes"}}));
    for (model, flags, words) in
        [(&other, "", "quant_method bitsandbytes"), (&fp8, "--activation-scales static", "static input scales")]
    {
        let home = Home::new();
        let error =
            Process::spawn(home.baton(&format!("up {flags}")).arg("--model").arg(&model.folder)).wait().only_error();
        assert!(error.contains(words), "{error}");
    }
}

/// A copy with a NaN that only the first layer's quantised projections see.
pub(crate) fn with_nan_in_a_norm(name: &str) -> Model {
    let model = Model::small(name).copy();
    let path = model.folder.join("model.safetensors");
    let mut bytes = fs::read(&path).unwrap();
    let norm = SafeTensors::deserialize(&bytes).unwrap().tensor("model.layers.0.input_layernorm.weight").unwrap();
    let at = norm.data().as_ptr().addr() - bytes.as_ptr().addr();
    bytes[at..at + 2].copy_from_slice(&[0xc0, 0x7f]);
    fs::write(path, bytes).unwrap();
    model
}

#[test]
fn rounding_to_a_static_scale_does_not_hide_a_nan() {
    let model = with_nan_in_a_norm("deepseek_v2_w8a8");
    let mesh = Mesh::up(&model, "--prefill 0 --kv-cache-dtype bf16");
    assert_eq!(mesh.try_post("/v1/completions", model.case(5).request("")).0, 500);
}
