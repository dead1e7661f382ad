use super::*;

fn scaled(scaling: Value) -> Value {
    with(llama(), json!({"head_dim": 16, "max_position_embeddings": 131072, "rope_scaling": scaling}))
}

fn longrope(short: [f64; 8], long: [f64; 8]) -> Value {
    json!({"type": "longrope", "short_factor": short, "long_factor": long, "original_max_position_embeddings": 4096})
}

const FACTORS: [f64; 8] = [1.0, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, 8.0];

/// The expected values are `inv_freq` and `attention_scaling` of transformers 5.27.1's `LlamaRotaryEmbedding`.
#[test]
fn frequencies_equal_those_of_transformers_bit_for_bit() {
    let check = |scaling: Value, frequencies: [f32; 8], amplitude: f32| {
        let rope = gqa(open(scaled(scaling.clone())).config()).rope;
        assert_eq!((rope.frequencies, rope.amplitude), (frequencies.to_vec(), amplitude), "{scaling}");
    };
    let yarn = |changes| with(json!({"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096}), changes);
    check(Value::Null, [1.0, 0.31622776, 0.1, 0.03162278, 0.01, 0.0031622779, 0.001, 0.0003162278], 1.0);
    check(
        json!({"type": "linear", "factor": 3}),
        [0.33333334, 0.10540926, 0.033333335, 0.010540926, 0.0033333332, 0.0010540927, 0.00033333336, 0.000105409265],
        1.0,
    );
    check(
        yarn(json!({})),
        [1.0, 0.31622776, 0.1, 0.023914725, 0.0051249997, 0.0008498622, 2.5e-5, 7.9056945e-6],
        1.3688879,
    );
    check(
        yarn(json!({"factor": 32, "truncate": false, "attention_factor": 1.25})),
        [1.0, 0.31622776, 0.1, 0.027735936, 0.0055527543, 0.00073827687, 3.125e-5, 9.882118e-6],
        1.25,
    );
    check(
        yarn(json!({"mscale": 1, "mscale_all_dim": 0.5, "beta_fast": 1})),
        [1.0, 0.31622776, 0.1, 0.03162278, 0.01, 0.0031622779, 2.5e-5, 7.9056945e-6],
        1.155722,
    );
    check(
        json!({"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4,
            "original_max_position_embeddings": 8192}),
        [1.0, 0.31622776, 0.1, 0.03162278, 0.01, 0.0031622779, 0.00021360758, 3.9528473e-5],
        1.0,
    );
    check(
        longrope(FACTORS, FACTORS),
        [1.0, 0.31622776, 0.06666667, 0.01581139, 0.0033333334, 0.00079056947, 0.00016666666, 3.9528473e-5],
        1.1902381,
    );
}

#[test]
fn published_models_get_their_softmax_scales() {
    let yarn = |factor, beta_fast, mscale| {
        json!({"rope_scaling": {"type": "yarn", "factor": factor, "beta_fast": beta_fast, "beta_slow": 1,
            "mscale": mscale, "mscale_all_dim": mscale, "original_max_position_embeddings": 4096}})
    };
    let models = [
        (with(json!({"model_type": "deepseek_v2", "num_experts_per_tok": 6}), yarn(40, 32, 0.707)), "0.114721"),
        (v3(), "0.072169"),
        (json!({"model_type": "glm4_moe_lite"}), "0.062500"),
        (with(v3(), yarn(40, 32, 1.0)), "0.135234"),
        (with(json!({"model_type": "kimi_k2"}), yarn(64, 1, 1.0)), "0.144680"),
    ];
    for (config, scale) in models {
        let attention = mla(open(config).config());
        assert_eq!(format!("{:.6}", attention.softmax_scale), scale);
        assert_eq!((attention.rope.amplitude, attention.rope.interleaved), (1.0, true));
    }
}

#[test]
fn longrope_takes_its_long_factors_only_when_asked_to_go_past_the_original_length() {
    let at = |short, long, len| {
        let checkpoint = open_at(&scaled(longrope(short, long)), len).unwrap();
        (checkpoint.max_model_len(), gqa(checkpoint.config()).rope.frequencies[7])
    };
    assert_eq!(at([1.0; 8], FACTORS, None), (4096, 0.0003162278));
    assert_eq!(at([1.0; 8], FACTORS, Some(4096)), (4096, 0.0003162278));
    assert_eq!(at([1.0; 8], FACTORS, Some(4097)), (4097, 3.9528473e-5));
    assert_eq!(at(FACTORS, FACTORS, None), (131072, 3.9528473e-5));
}

#[test]
fn rope_that_cannot_be_honoured_is_refused_by_name() {
    let cases = [
        (json!({"type": "dynamic", "factor": 2}), "rope type dynamic is not supported"),
        (json!({"factor": 2}), "no rope_type"),
        (json!({"type": "linear"}), "linear needs factor"),
        (json!({"type": "yarn", "factor": 0}), "factor is 0"),
        (json!({"type": "yarn", "beta_fast": 1, "beta_slow": 2}), "beta_fast 1"),
        (json!({"type": "longrope", "short_factor": [1], "long_factor": [1]}), "a list of 8 positive numbers"),
        (json!({"type": "linear", "factor": 1e-37}), "overflow"),
        (json!({"rope_theta": 1}), "rope_theta is 1"),
        (json!({"partial_rotary_factor": 0.5}), "partial_rotary_factor 0.5"),
        (json!({"full_attention": {"rope_type": "yarn"}}), "differ between layer types"),
    ];
    for (scaling, words) in cases {
        assert_refused(open_at(&scaled(scaling), None), words);
    }
    assert_refused(open_at(&with(llama(), json!({"partial_rotary_factor": 0.25})), None), "partial_rotary_factor");
}

#[test]
fn yarn_allows_its_stretched_length_to_be_asked_for() {
    let yarn = json!({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768});
    let config = json!({"model_type": "qwen3", "max_position_embeddings": 40960, "rope_scaling": yarn});
    assert_eq!([None, Some(131_072)].map(|len| open_at(&config, len).unwrap().max_model_len()), [40960, 131_072]);
    assert_refused(open_at(&config, Some(131_073)), "2 to 131072");
}
