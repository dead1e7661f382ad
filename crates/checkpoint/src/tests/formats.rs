//! How each quantiser's settings and tensors are read. The reference checkpoints hold what their own libraries wrote.

use baton_weights::Scheme;

use super::quantised::{compressed, config, floats, fp8, scheme_of, values, weights};
use super::*;

const FP8: Scheme = Scheme::Fp8 { power_of_two_scales: false };
const UP: &str = "model.layers.0.mlp.up_proj";

fn open_with(config: &Value, files: &[(&str, Value)]) -> (Home, Checkpoint) {
    let home = Home::new();
    home.write("model/config.json", config.to_string());
    for (name, content) in files {
        home.write(&format!("model/{name}"), content.to_string());
    }
    let checkpoint = home.open(home.path("model"), None).unwrap();
    (home, checkpoint)
}

fn words(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

#[test]
fn each_quantiser_gives_its_scheme() {
    let int4 = |group, zero_points| Scheme::Int4 { group, zero_points };
    let tensors = |format, weights| compressed(format, weights, Value::Null);
    let float = |bits: usize, strategy: &str, more| {
        with(json!({"type": "float", "num_bits": bits, "strategy": strategy}), more)
    };
    let cases = [
        (json!({"quant_method": "fp8", "activation_scheme": "static"}), Scheme::Fp8Rows),
        (json!({"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}), Scheme::Fp8Rows),
        (json!({"quant_algo": "FP8"}), Scheme::Fp8Rows),
        (json!({"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"}), FP8),
        (json!({"quant_method": "awq", "version": "GEMM", "group_size": 64}), int4(64, true)),
        (json!({"quant_method": "gptq", "bits": 4, "sym": false}), int4(128, true)),
        (json!({"quant_method": "gptq", "group_size": -1, "desc_act": true}), int4(256, false)),
        (json!({"quant_method": "gptq", "dynamic": {"-:.*gate": {}, "+:.*up": {"group_size": 32}}}), int4(32, false)),
        (tensors("pack-quantized", json!({"num_bits": 4, "strategy": "channel", "symmetric": false})), int4(256, true)),
        (tensors("float-quantized", float(8, "block", json!({"block_structure": [128, 128]}))), FP8),
        (tensors("naive-quantized", float(8, "tensor", json!({}))), Scheme::Fp8Rows),
        (tensors("nvfp4-pack-quantized", float(4, "tensor_group", json!({"group_size": 16}))), Scheme::Nvfp4),
        (tensors("mxfp4-pack-quantized", float(4, "group", json!({"group_size": 32}))), Scheme::Mxfp4),
    ];
    for (settings, scheme) in cases {
        assert_eq!(scheme_of(&open(config(settings.clone())), UP), Some(scheme), "{settings}");
    }
}

#[test]
fn a_matrix_takes_its_codes_and_scales_and_little_more() {
    let bits = |settings| 8.0 * open(config(settings)).matrix_size(UP, 2048, 4096).bytes as f64 / f64::from(1 << 23);
    let cases = [
        (Value::Null, 16.0),
        (json!({"quant_algo": "FP8"}), 8.0),
        (json!({"quant_algo": "NVFP4"}), 4.5),
        (json!({"quant_algo": "MXFP4"}), 4.25),
        (json!({"quant_method": "gptq"}), 4.125),
        (json!({"quant_method": "awq"}), 4.25),
        (json!({"quant_method": "awq", "group_size": 32}), 4.625),
    ];
    for (settings, expected) in cases {
        assert!((expected..expected + 0.01).contains(&bits(settings.clone())), "{settings}");
    }
}

#[test]
fn hf_quant_config_quantises_all_that_its_wildcards_leave() {
    let excluded = ["model.layers.0*", "model.layers.1.*", "*.shared_experts.*", "model.layers.*.self_attn"];
    let file = json!({"quantization": {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": excluded}});
    let (_home, checkpoint) = open_with(&v3(), &[("hf_quant_config.json", file)]);
    for wrapper in ["", "language_model."] {
        let scheme = |name: &str| scheme_of(&checkpoint, &format!("{wrapper}model.layers.{name}"));
        assert_eq!(["10.mlp.up_proj", "2.mlp.experts.0.up_proj"].map(scheme), [Some(Scheme::Nvfp4); 2]);
        let plain =
            ["0.mlp.up_proj", "1.mlp.up_proj", "2.mlp.shared_experts.up_proj", "2.self_attn.o_proj", "2.mlp.gate"];
        assert_eq!(plain.map(scheme), [None; 5]);
    }

    let cache_only = json!({"quantization": {"quant_algo": null, "kv_cache_quant_algo": "FP8"}});
    assert_eq!(scheme_of(&open_with(&v3(), &[("hf_quant_config.json", cache_only)]).1, UP), None);
}

#[test]
fn mixed_precision_names_its_layers_and_leaves_the_rest_as_they_were() {
    let layers =
        json!({"layers.0.mlp.experts": {"quant_algo": "NVFP4"}, "layers.0.mlp.up_proj": {"quant_algo": "FP8"}});
    let mixed = json!({"quant_algo": "MIXED_PRECISION", "quantized_layers": layers});
    for (settings, rest) in [(mixed.clone(), None), (with(fp8(), mixed), Some(FP8))] {
        let checkpoint = open(config(settings));
        let scheme = |name| scheme_of(&checkpoint, &format!("model.layers.0.mlp.{name}"));
        let schemes = ["experts.3.down_proj", "up_proj", "down_proj"].map(scheme);
        assert_eq!(schemes, [Some(Scheme::Nvfp4), Some(Scheme::Fp8Rows), rest]);
    }
}

#[test]
fn the_settings_may_be_in_text_config() {
    let checkpoint = open(with(v3(), json!({"text_config": config(fp8())})));
    assert_eq!(scheme_of(&checkpoint, &format!("language_model.{UP}")), Some(FP8));
}

#[test]
fn the_shard_index_outranks_the_config_in_sizing_a_matrix() {
    let map = json!({"a.weight": "1", "lm_head.weight": "1", "lm_head.weight_scale_inv": "1"});
    let (_home, checkpoint) =
        open_with(&config(fp8()), &[("model.safetensors.index.json", json!({"weight_map": map}))]);
    assert_eq!(["a", "lm_head", "b"].map(|name| scheme_of(&checkpoint, name)), [None, Some(FP8), Some(FP8)]);
}

#[test]
fn gptq_zero_points_are_stored_less_one_and_its_groups_must_be_runs() {
    // Row r has the zero point r, so the first has borrowed from the second.
    let (codes, zeros) = (words(&[0x9999_9999; 32]), words(&[0x7654_3210 - 0x1111_1111; 2]));
    let scales = floats(&[1.0; 16]);
    let read = |symmetric: bool, group_of: fn(u32) -> u32| {
        let groups = words(&Vec::from_iter((0..32).map(group_of)));
        let tensors: [(_, _, &[usize], &[u8]); 4] = [
            ("a.qweight", "I32", &[4, 8], &codes),
            ("a.qzeros", "I32", &[2, 1], &zeros),
            ("a.scales", "F32", &[2, 8], &scales),
            ("a.g_idx", "I32", &[32], &groups),
        ];
        weights(json!({"quant_method": "gptq", "group_size": 16, "sym": symmetric}), &tensors).matrix("a.weight", 8, 32)
    };
    let firsts = Vec::from_iter(values(&read(false, |column| column / 16).unwrap()).into_iter().step_by(32));
    assert_eq!(firsts, [9.0, 8.0, 7.0, 6.0, 5.0, 4.0, 3.0, 2.0]);
    assert_refused(read(false, |column| column % 2), "a.g_idx scatters each group's columns (act-order)");
    assert_refused(read(true, |column| column / 16), "a.qzeros has zero points other than 8");
}

#[test]
fn nvfp4_has_two_scales_and_refuses_one_that_is_nan() {
    let (codes, second) = ([0x10, 0x32, 0x54, 0x76, 0x98, 0xba, 0xdc, 0xfe], floats(&[3.0]));
    let read = |scale: u8| {
        let tensors: [(_, _, &[usize], &[u8]); 3] = [
            ("a.weight", "U8", &[1, 8], &codes),
            ("a.weight_scale", "F8_E4M3", &[1, 1], &[scale]),
            ("a.weight_scale_2", "F32", &[], &second),
        ];
        weights(json!({"quant_algo": "NVFP4"}), &tensors).matrix("a.weight", 1, 16)
    };
    assert_eq!(values(&read(0x40).unwrap())[..10], [0.0, 3.0, 6.0, 9.0, 12.0, 18.0, 24.0, 36.0, 0.0, -3.0]);
    assert_refused(read(0x7f), "a.weight_scale holds a scale that is NaN");
}

#[test]
fn one_fp8_scale_serves_every_row_and_a_code_that_is_nan_is_refused() {
    let scale = floats(&[3.0]);
    let read = |code: u8| {
        let tensors: [(_, _, &[usize], &[u8]); 2] =
            [("a.weight", "F8_E4M3", &[2, 1], &[0x38, code]), ("a.weight_scale_inv", "F32", &[], &scale)];
        weights(json!({"quant_method": "fp8"}), &tensors).matrix("a.weight", 2, 1)
    };
    assert_eq!(values(&read(0xfe).unwrap()), [3.0, -1344.0]);
    assert_refused(read(0xff), "a.weight holds a NaN");
}

#[test]
fn settings_that_read_the_same_files_otherwise_change_the_digest() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/reference/models/deepseek_v2_gptq");
    let digest = |format: &str, sym: bool| {
        let settings = json!({"quant_method": "gptq", "checkpoint_format": format, "sym": sym});
        let config = json!({"quantization_config": settings});
        let content = fs::read(source.join("model.safetensors")).unwrap();
        open(config).weights_in(vec![content.into()]).unwrap().digest().unwrap()
    };
    let [first, second, symmetric] = [digest("gptq", false), digest("gptq_v2", false), digest("gptq", true)];
    assert!(first != second && first != symmetric && second != symmetric);
    assert_eq!(symmetric, digest("gptq_v2", true), "no zero point is read");
}
