//! The experts' kernels, specialised for one spec.

use baton_weights::Scheme;

use super::{
    bands::{BAND_ROWS, PANEL_BYTES},
    router,
};
use crate::{
    Activation, Gate, MoeSpec,
    cuda::{
        compile::{Source, Target},
        quantised::{QuantisedKernels, is_native_fp8},
    },
};

/// Each expert's counters have a cache line to themselves, so that appends to different lists do not queue.
pub(super) const COUNTER_BYTES: usize = 128;

fn shaped(moe: &MoeSpec, source: Source) -> Source {
    source
        .header("tiles.cuh", include_str!("tiles.cuh"))
        .define("HIDDEN", moe.hidden)
        .define("WIDTH", moe.width)
        .define("ROUTED", moe.experts)
        .define("ACTIVE", moe.active)
        .define("SHARED", moe.shared)
        .define("BIASED", moe.biased)
        .define("CLAMPED", moe.activation != Activation::Silu)
        .define("GELU", matches!(moe.activation, Activation::ClampedGelu(_)))
        .define_float("LIMIT", moe.activation.limit().min(f32::MAX))
        .define("BAND_ROWS", BAND_ROWS)
        .define("COUNTER_BYTES", COUNTER_BYTES)
}

fn routing(moe: &MoeSpec, source: Source) -> Source {
    source
        .header("router.cuh", include_str!("router.cuh"))
        .define("SIGMOID", moe.gate == Gate::BiasedSigmoid)
        .define("SOFTPLUS", moe.gate == Gate::SqrtSoftplus)
        .define("LOGIT_BIAS", moe.gate == Gate::BiasedSoftmax)
        .define("SHARED_GATE", moe.shared_gate)
        .define("GROUPS", moe.groups.max(1))
        .define("GROUPS_KEPT", moe.groups_kept.max(1))
        .define("NORMALISE", moe.normalise)
        .define_float("ROUTED_SCALE", moe.scale)
}

/// Routing, and the products with bf16 weights.
pub(in crate::cuda) fn floats(moe: &MoeSpec, target: Target) -> Vec<Source> {
    let mut routers = vec![Source::new("route.cu", include_str!("route.cu"))];
    if router::fuses_norm(moe, target) {
        routers.push(Source::new("norm_route.cu", include_str!("norm_route.cu")).define("BLOCKS", router::CLUSTER));
    }
    let mut banded = vec![Source::new("bands.cu", include_str!("bands.cu"))];
    if target.hopper {
        let products = Source::new("products_hopper.cu", include_str!("products_hopper.cu"));
        banded.push(products.header("ring.cuh", include_str!("ring.cuh")));
        banded.extend([transposed(target, true), transposed(target, false), thin()]);
    } else {
        banded.push(Source::new("products.cu", include_str!("products.cu")));
    }
    let banded = (banded.into_iter())
        .map(|source| source.header("bands.cuh", include_str!("bands.cuh")).define("PANEL_BYTES", PANEL_BYTES));
    banded.chain(routers.into_iter().map(|source| routing(moe, source))).map(|source| shaped(moe, source)).collect()
}

fn transposed(target: Target, quiet: bool) -> Source {
    Source::new("products_transposed.cu", include_str!("products_transposed.cu"))
        .header("wgmma_columns.cuh", include_str!("wgmma_columns.cuh"))
        .define("SHARED_LIMIT", target.shared_bytes)
        .define("QUIET", quiet)
}

fn thin() -> Source {
    Source::new("products_thin.cu", include_str!("products_thin.cu"))
}

/// Whether a scheme has thin products. Those of experts know only blocks of scales.
pub(super) fn has_thin(scheme: Scheme, target: Target) -> bool {
    is_native_fp8(scheme, target) && scheme != Scheme::Fp8Rows
}

/// What sends rows to other ranks' experts.
pub(in crate::cuda) fn spread(moe: &MoeSpec) -> Source {
    shaped(moe, Source::new("spread.cu", include_str!("spread.cu")).define("SHARES", crate::SHARES))
}

/// The products with weights of one scheme.
pub(in crate::cuda) fn quantised(moe: &MoeSpec, target: Target, scheme: Scheme) -> Vec<Source> {
    let mut sources = vec![Source::new("products_quantised.cu", include_str!("products_quantised.cu"))];
    sources.extend(has_thin(scheme, target).then(thin));
    sources.into_iter().map(|source| QuantisedKernels::specialise(shaped(moe, source), target, scheme)).collect()
}
