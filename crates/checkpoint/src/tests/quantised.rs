use baton_weights::{Codes, Scheme, StaticScale};

use super::*;
use crate::ActivationScales;

const FP8: Scheme = Scheme::Fp8 { power_of_two_scales: false };

pub(super) fn fp8() -> Value {
    json!({"activation_scheme": "dynamic", "fmt": "e4m3", "quant_method": "fp8", "weight_block_size": [128, 128]})
}

pub(super) fn compressed(format: &str, weights: Value, input_activations: Value) -> Value {
    let group = json!({"targets": ["Linear"], "weights": weights, "input_activations": input_activations});
    json!({"quant_method": "compressed-tensors", "format": format, "config_groups": {"group_0": group}})
}

fn w4a16(changes: Value) -> Value {
    let weights = json!({"num_bits": 4, "strategy": "group", "group_size": 32, "actorder": null, "observer": "minmax"});
    compressed("pack-quantized", with(weights, changes), Value::Null)
}

fn w8a8(input_activations: Value) -> Value {
    compressed("int-quantized", json!({"num_bits": 8, "strategy": "channel"}), input_activations)
}

pub(super) fn config(quantisation: Value) -> Value {
    with(v3(), json!({"quantization_config": quantisation}))
}

/// The weights of a checkpoint with these tensors.
pub(super) fn weights(quantisation: Value, tensors: &[(&str, &str, &[usize], &[u8])]) -> Weights {
    let home = Home::new();
    home.write("model/config.json", config(quantisation).to_string());
    home.write("model/model.safetensors", safetensors(tensors));
    home.open(home.path("model"), None).unwrap().weights(LoadFormat::Auto).unwrap()
}

pub(super) fn scheme_of(checkpoint: &Checkpoint, module: &str) -> Option<Scheme> {
    checkpoint.matrix_size(module, 256, 256).scheme
}

pub(super) fn values(weight: &Weight) -> Vec<f32> {
    (0..weight.rows * weight.columns).map(|index| weight.value(index)).collect()
}

pub(super) fn floats(values: &[f32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

#[test]
fn fp8_covers_the_projections_that_deepseek_quantises() {
    let checkpoint = open(config(with(fp8(), json!({"modules_to_not_convert": ["model.layers.1", "o_proj"]}))));
    let scheme = |name: &str| scheme_of(&checkpoint, &format!("model.layers.{name}"));
    let quantised = ["10.mlp.gate_proj", "3.mlp.experts.7.up_proj", "0.self_attn.kv_b_proj", "0.self_attn.indexer.wk"];
    assert_eq!(quantised.map(scheme), [Some(FP8); 4]);
    let plain = ["3.mlp.gate", "0.self_attn.indexer.weights_proj", "61.eh_proj", "61.shared_head.head"];
    assert_eq!(plain.map(scheme), [None; 4]);
    assert_eq!(["1.mlp.up_proj", "2.self_attn.o_proj"].map(scheme), [None; 2]);
    assert_eq!(["lm_head", "model.embed_tokens"].map(|name| scheme_of(&checkpoint, name)), [None; 2]);

    let v32 = open(config(with(fp8(), json!({"scale_fmt": "ue8m0"}))));
    assert_eq!(scheme_of(&v32, "model.layers.0.mlp.up_proj"), Some(Scheme::Fp8 { power_of_two_scales: true }));
}

#[test]
fn ignore_wins_and_then_the_most_specific_target() {
    let mut settings = with(w4a16(json!({})), json!({"ignore": ["re:.*self_attn", "re:mlp", "re:(?!.*[0-8]).*9"]}));
    let int8 = w8a8(json!({"dynamic": true}))["config_groups"]["group_0"].clone();
    settings["config_groups"]["group_1"] =
        with(int8, json!({"format": "int-quantized", "targets": ["re:.*down_proj$"]}));
    let checkpoint = open(config(settings));
    let names = ["0.self_attn.down_proj", "9.mlp.up_proj", "19.mlp.up_proj", "0.mlp.down_proj", "0.mlp.gate"];
    let schemes = names.map(|name| scheme_of(&checkpoint, &format!("model.layers.{name}")));
    assert_eq!(schemes, [None, None, Some(Scheme::Int4 { group: 32, zero_points: false }), Some(Scheme::Int8), None]);
}

#[test]
fn every_other_scheme_is_refused_by_name() {
    let int4 = |changes| with(w4a16(json!({})), changes);
    let cases = [
        (json!({"quant_method": "bitsandbytes"}), "quant_method bitsandbytes"),
        (json!({"quant_method": "quark"}), "quant_method quark"),
        (json!({"quant_method": "awq", "version": "gemv"}), "awq with version gemv"),
        (json!({"quant_method": "gptq", "bits": 8}), "gptq with bits 8"),
        (json!({"quant_method": "gptq", "desc_act": true}), "desc_act (act-order)"),
        (json!({"quant_method": "gptq", "checkpoint_format": "marlin"}), "checkpoint_format marlin"),
        (json!({"quant_method": "gptq", "dynamic": {"+:.*down": {"bits": 3}}}), "gptq with bits 3"),
        (json!({"quant_method": "modelopt"}), "modelopt without a quant_algo"),
        (json!({"quant_algo": "NVFP4_AWQ"}), "quant_algo NVFP4_AWQ"),
        (json!({"quant_algo": "NVFP4", "group_size": 32}), "NVFP4 with group_size 32"),
        (json!({"load_in_4bit": true}), "without a quant_method"),
        (with(fp8(), json!({"weight_block_size": [1, 32]})), "weight_block_size [1, 32]"),
        (with(fp8(), json!({"fmt": "e5m2"})), "fmt e5m2"),
        (with(fp8(), json!({"activation_scheme": "none"})), "activation_scheme none"),
        (with(fp8(), json!({"scale_fmt": "ue4m3"})), "scale_fmt ue4m3"),
        (int4(json!({"format": "marlin-24"})), "format marlin-24"),
        (int4(json!({"config_groups": {}})), "no config_groups"),
        (int4(json!({"ignore": ["re:("]})), "ignore has re:(,"),
        (int4(json!({"sparsity_config": {"format": "sparse-24-bitmask"}})), "sparse-24-bitmask"),
        (int4(json!({"transform_config": {"config_groups": {}}})), "transform_config"),
        (w4a16(json!({"group_size": 24})), "group_size is 24, but must be -1 or a multiple of 16"),
        (w4a16(json!({"num_bits": 8})), "num_bits 8"),
        (w4a16(json!({"type": "float"})), "type float"),
        (w4a16(json!({"strategy": "tensor"})), "strategy tensor"),
        (w4a16(json!({"actorder": true})), "actorder group"),
        (w4a16(json!({"actorder": "group"})), "actorder group"),
        (w8a8(Value::Null), "without input_activations"),
        (w8a8(json!({"dynamic": true, "strategy": "tensor"})), "dynamic input_activations with strategy tensor"),
        (w8a8(json!({"dynamic": true, "symmetric": false})), "symmetric false"),
    ];
    for (quantisation, words) in cases {
        assert_refused(open_at(&config(quantisation), None), words);
    }
}

#[test]
fn fp8_codes_are_multiplied_by_the_scale_of_their_block() {
    let (ones, scales) = ([0x38; 129 * 130], floats(&[1.0, 2.0, 3.0, 4.0]));
    let tensors: [(_, _, &[usize], &[u8]); 2] =
        [("a.weight", "F8_E4M3", &[129, 130], &ones), ("a.weight_scale_inv", "F32", &[2, 2], &scales)];
    let a = weights(fp8(), &tensors).matrix("a.weight", 129, 130).unwrap();
    let corners = [(127, 127), (127, 128), (128, 127), (128, 129)].map(|(row, column)| a.value(row * 130 + column));
    assert_eq!(corners, [1.0, 2.0, 3.0, 4.0]);
}

#[test]
fn int4_codes_start_in_the_lowest_bits_and_are_stored_plus_8() {
    let (words, scale) = ([0x7654_3210u32, 0xfedc_ba98].map(u32::to_le_bytes).concat().repeat(2), floats(&[0.5]));
    let tensors: [(_, _, &[usize], &[u8]); 2] =
        [("a.weight_packed", "I32", &[1, 4], &words), ("a.weight_scale", "F32", &[1, 1], &scale)];
    let weights = weights(w4a16(json!({})), &tensors);
    assert_eq!(
        values(&weights.matrix("a.weight", 1, 32).unwrap())[..16],
        Vec::from_iter((-8i8..8).map(|code| f32::from(code) / 2.0))
    );
    assert_refused(weights.matrix("a.weight", 1, 40), "a has 40 columns, and 4-bit rows must be a multiple of 32");
}

#[test]
fn a_role_may_pass_over_static_scales_without_changing_the_digest() {
    let (scale, input_scale) = (floats(&[2.0]), floats(&[0.25]));
    let tensors: [(_, _, &[usize], &[u8]); 4] = [
        ("a.weight", "I8", &[1, 2], &[0x80, 3]),
        ("a.weight_scale", "F32", &[1], &scale),
        ("a.input_scale", "F32", &[], &input_scale),
        ("a.input_zero_point", "I8", &[1], &[0xfb]),
    ];
    let settings = w8a8(json!({"strategy": "tensor", "symmetric": false}));
    let load = |scales| {
        let weights = weights(settings.clone(), &tensors).with_activation_scales(scales);
        let a = weights.matrix("a.weight", 1, 2).unwrap();
        assert_eq!(values(&a), [-256.0, 6.0]);
        (a.quantised().unwrap().input, weights.digest().unwrap())
    };
    let (auto, dynamic) = (load(ActivationScales::Auto), load(ActivationScales::Dynamic));
    assert_eq!(auto, (Some(StaticScale { scale: 0.25, zero_point: -5 }), dynamic.1));
    assert_eq!((dynamic.0, load(ActivationScales::Static)), (None, auto));

    let check = |config| open(config).check_activation_scales(ActivationScales::Static);
    check(config(settings)).unwrap();
    for without in [v3(), config(fp8()), config(w8a8(json!({"dynamic": true})))] {
        assert_refused(check(without), "--activation-scales static needs a checkpoint with static input scales");
    }
}

#[test]
fn a_missing_or_misshapen_part_of_a_matrix_is_named() {
    let (zero, one) = (floats(&[0.0]), floats(&[1.0]));
    let codes: (_, _, &[usize], &[u8]) = ("a.weight", "I8", &[1, 2], &[0; 2]);
    let scale: (_, _, &[usize], &[u8]) = ("a.weight_scale", "F32", &[1, 1], &one);
    let cases: [(&[_], _); 6] = [
        (&[("a.weight", "F8_E4M3", &[1, 2][..], &[0; 2][..])], "a.weight is F8_E4M3, but config.json calls for I8"),
        (&[codes], "no tensor a.weight_scale"),
        (&[codes, ("a.weight_scale", "BF16", &[1, 2], &one)], "has shape [1, 2], but config.json calls for [1, 1]"),
        (&[codes, ("a.weight_scale", "I32", &[1, 1], &one)], "a.weight_scale is I32"),
        (&[codes, scale], "no tensor a.input_scale"),
        (&[codes, scale, ("a.input_scale", "F32", &[1], &zero)], "a.input_scale is 0, but a scale must be"),
    ];
    for (tensors, words) in cases {
        assert_refused(weights(w8a8(json!({"dynamic": false})), tensors).matrix("a.weight", 1, 2), words);
    }
}

#[test]
fn a_matrix_that_the_quantiser_skipped_is_read_as_floats() {
    let weights = weights(fp8(), &[("a.weight", "F32", &[1, 1], &floats(&[1.5]))]);
    assert_eq!(values(&weights.matrix("a.weight", 1, 1).unwrap()), [1.5]);
}

#[test]
fn dummy_weights_follow_the_scheme_and_keep_their_size() {
    let ue8m0 = with(fp8(), json!({"scale_fmt": "ue8m0"}));
    let mut digests = vec![open(v3()).weights(LoadFormat::Dummy).unwrap().digest().unwrap()];
    let older = [fp8(), ue8m0, w4a16(json!({})), w8a8(json!({"dynamic": false}))];
    let model_opt = ["FP8", "NVFP4", "MXFP4"].map(|algorithm| json!({"quant_algo": algorithm}));
    for quantisation in older.into_iter().chain(model_opt).chain([json!({"quant_method": "awq"})]) {
        let checkpoint = open(config(quantisation));
        let weights = checkpoint.weights(LoadFormat::Dummy).unwrap();
        let a = weights.matrix("a.weight", 200, 256).unwrap();
        let quantised = a.quantised().unwrap();
        assert!(a.is_whole() && matches!(quantised.codes, Codes::Random { .. }));
        assert_eq!(Some(quantised.scheme), scheme_of(&checkpoint, "a"));
        assert_eq!(quantised.input.is_some(), quantised.scheme == Scheme::Int8);
        let gain = values(&a).iter().map(|value| value * value).sum::<f32>() / 200.0;
        assert!((0.5..2.0).contains(&gain), "{:?}: {gain}", quantised.scheme);
        assert!(!digests.contains(&weights.digest().unwrap()));
        digests.push(weights.digest().unwrap());
    }
}
