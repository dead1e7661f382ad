//! Every kernel compiles, for Ampere and for Hopper, with no GPU at hand.

mod shapes;

use baton_kernels::{
    DeviceSpec, Limits, Parallelism, TowerSpec,
    cuda::{Cuda, Target, Tower},
};
use baton_pages::CacheDtype;
use baton_weights::Scheme;

const LIMITS: Limits = Limits { rows: 8192, sequences: 256, context: 163_840, batch_invariant: false };

#[test]
fn every_shape_compiles_for_ampere_and_hopper() {
    for (name, shape, dtype) in shapes::all() {
        for target in [Target::best(80), Target::best(90)] {
            let cubins =
                Cuda::compile(&shape.spec(), dtype, LIMITS, target).unwrap_or_else(|error| panic!("{name}: {error}"));
            assert!(cubins.iter().all(|cubin| cubin.starts_with(b"\x7fELF")), "{name}");
        }
    }
}

#[test]
fn every_scheme_compiles_for_ampere_and_hopper() {
    let [shape, _] = shapes::quantised();
    let int4 = [(16, true), (32, false), (128, true)].map(|(group, zero_points)| Scheme::Int4 { group, zero_points });
    let others =
        [Scheme::Fp8 { power_of_two_scales: true }, Scheme::Fp8Rows, Scheme::Nvfp4, Scheme::Mxfp4, Scheme::Int8];
    for scheme in int4.into_iter().chain(others) {
        for target in [Target::portable(80), Target::best(90)] {
            let cubins = Cuda::compile_quantised(&shape.spec(), scheme, target)
                .unwrap_or_else(|error| panic!("{scheme:?}: {error}"));
            assert!(cubins.iter().all(|cubin| cubin.starts_with(b"\x7fELF")), "{scheme:?}");
        }
    }
}

#[test]
fn a_rank_among_others_compiles_for_ampere_and_hopper() {
    for (name, tensor, experts, capability) in [("v3", 2, 8, 90), ("v2_lite", 2, 2, 80)] {
        let (shape, dtype) = shapes::named(name);
        let rank = Parallelism { tensor, pipeline: 2, experts }.rank(1);
        let spec = DeviceSpec { rank, spare_experts: 2, ..shape.spec() };
        let cubins = Cuda::compile(&spec, dtype, LIMITS, Target::best(capability));
        assert!(cubins.unwrap_or_else(|error| panic!("{name}: {error}")).iter().all(|it| it.starts_with(b"\x7fELF")));
    }
}

/// These run Ampere's kernels, so a sample is enough.
#[test]
fn other_cards_compile_too() {
    let samples = [
        (86, "smollm", Scheme::Int4 { group: 128, zero_points: true }),
        (89, "glm4_fp8", Scheme::Fp8Rows),
        (100, "tiny_v32", Scheme::Mxfp4),
        (120, "tiny_mla", Scheme::Nvfp4),
    ];
    for (capability, name, scheme) in samples {
        let ((shape, dtype), target) = (shapes::named(name), Target::best(capability));
        let spec = shape.spec();
        for cubins in [Cuda::compile(&spec, dtype, LIMITS, target), Cuda::compile_quantised(&spec, scheme, target)] {
            let cubins = cubins.unwrap_or_else(|error| panic!("sm_{capability}: {error}"));
            assert!(cubins.iter().all(|cubin| cubin.starts_with(b"\x7fELF")), "sm_{capability}");
        }
    }
}

#[test]
fn vision_towers_compile_for_ampere_and_hopper() {
    for (heads, head_size, capability) in [(16, 72, 90), (12, 64, 80), (2, 24, 90)] {
        let spec = TowerSpec { heads, head_size, patches: 1024, norm_eps: 1e-6 };
        let cubins = Tower::compile(spec, Target::best(capability)).unwrap_or_else(|error| panic!("{spec:?}: {error}"));
        assert!(cubins.iter().all(|cubin| cubin.starts_with(b"\x7fELF")), "{spec:?}");
    }
}

#[test]
fn what_cannot_run_is_refused_with_its_cause() {
    let refusal = |shape: &shapes::Shape, dtype| {
        Cuda::compile(&shape.spec(), dtype, LIMITS, Target::best(90)).unwrap_err().to_string()
    };
    let (fine, odd) = (shapes::named("llama").0, shapes::gqa(8, 2, 72));
    assert!(refusal(&fine, CacheDtype::Float32).contains("use --kv-cache-dtype bf16"));
    assert!(refusal(&odd, CacheDtype::Bf16).contains("head size is 72"));
}

#[test]
fn scratch_hardly_grows_with_the_context() {
    let shape = shapes::mla(128, [512, 128, 64, 128]);
    let scratch = |context| Cuda::scratch_bytes(&shape.spec(), CacheDtype::Bf16, Limits { context, ..LIMITS });
    assert!(scratch(163_840) - scratch(4096) <= 4 << 20);
}
