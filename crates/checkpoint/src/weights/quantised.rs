//! Gathers a quantised matrix from its tensors, or describes a dummy one.

use std::ops::Range;
use std::str::FromStr;
use std::{fmt, iter};

use baton_weights::{Codes, Quantised, Scheme, StaticScale, Values, Weight};
use safetensors::Dtype;

use super::read_ahead::Extent;
use super::tensor::Tensor;
use super::{Stored, random, seed};
use crate::Error;
use crate::config::quantisation::{Form, Input, Packing};

/// Dummy activations are about 1 in size, so this scale clips next to none of them.
const DUMMY_INPUT_SCALE: f32 = 1.0 / 16.0;

/// What the names of a quantised matrix's tensors end in. One that is missing here is still read, but not ahead.
const CODES: [&str; 2] = ["weight", "weight_packed"];
const TRANSPOSED_CODES: &str = "qweight";
const BESIDE_CODES: [&str; 12] = [
    "weight_scale",
    "weight_scale_inv",
    "weight_scale_2",
    "weight_global_scale",
    "weight_zero_point",
    "weight_g_idx",
    "input_scale",
    "input_zero_point",
    "scale",
    "scales",
    "qzeros",
    "g_idx",
];

const FP8_NAN: u8 = 0x7f;
/// The e4m3 code of 448. Those above it are NaN or negative.
const NVFP4_SCALE_MAX: u8 = 0x7e;
/// 2^63, which is the most that a GPU's kernels take.
pub(super) const MXFP4_SCALE_MAX: u8 = 127 + 63;

/// How a matrix is held.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MatrixSize {
    /// `None` for floats, which a GPU holds in bf16.
    pub scheme: Option<Scheme>,
    /// On a GPU, with its scales and padding.
    pub bytes: usize,
}

impl MatrixSize {
    pub(crate) fn new(scheme: Option<Scheme>, rows: usize, columns: usize) -> Self {
        Self { scheme, bytes: scheme.map_or(2 * rows * columns, |scheme| scheme.packed_bytes(rows, columns)) }
    }
}

/// Where the scale of an int8 matrix's input comes from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ActivationScales {
    /// From the checkpoint for the matrices that have one, and from each token for the rest.
    #[default]
    Auto,
    /// As `Auto`, but a checkpoint without any is refused.
    Static,
    /// Always from each token.
    Dynamic,
}

impl FromStr for ActivationScales {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut all = [Self::Auto, Self::Static, Self::Dynamic].into_iter();
        all.find(|scales| scales.to_string().eq_ignore_ascii_case(text)).ok_or("expected auto, static or dynamic")
    }
}

impl fmt::Display for ActivationScales {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Auto => "auto",
            Self::Static => "static",
            Self::Dynamic => "dynamic",
        })
    }
}

/// What the names of a checkpoint's tensors say of a module's matrix, or `None` if it is not among them.
pub(crate) fn in_floats(module: &str, has: impl Fn(&str) -> bool) -> Option<bool> {
    let has = |part: &str| has(&format!("{module}.{part}"));
    if ["weight_scale", "weight_scale_inv", "scale", "qweight"].into_iter().any(has) {
        return Some(false);
    }
    has("weight").then_some(true)
}

/// The tensors of one quantised matrix.
pub(super) struct Parts<'a> {
    pub(super) stored: &'a Stored,
    pub(super) module: &'a str,
    pub(super) form: Form,
    pub(super) rows: usize,
    pub(super) columns: usize,
    /// The rows whose codes are read. The scales are read whole.
    pub(super) own: Range<usize>,
}

impl Parts<'_> {
    /// Every tensor that [`Self::gather`] may read. The codes must be among them.
    pub(super) fn extents(&self) -> Result<Vec<Extent>, Error> {
        let extents =
            |parts: &[&str]| Vec::from_iter(parts.iter().filter_map(|part| Some(self.tensor(part).ok()?.extent())));
        let codes = CODES.iter().filter_map(|part| self.tensor(part).ok());
        let mut found = Vec::from_iter(codes.map(|tensor| tensor.rows_extent(self.rows, &self.own)));
        found.extend(extents(&[TRANSPOSED_CODES]));
        if found.is_empty() {
            self.tensor(CODES[0])?;
        }
        found.extend(extents(&BESIDE_CODES));
        Ok(found)
    }

    pub(super) fn gather(&self) -> Result<Quantised, Error> {
        if let Ok(tensor) = self.tensor("pre_quant_scale") {
            return Err(tensor.error("scales a matrix's inputs, which is not supported"));
        }
        let (scheme, dtype) = match self.form.scheme {
            Scheme::Int4 { group, zero_points } => return self.int4(group, zero_points),
            Scheme::Nvfp4 | Scheme::Mxfp4 => return self.fp4(),
            scheme @ (Scheme::Fp8 { .. } | Scheme::Fp8Rows) => (scheme, Dtype::F8_E4M3),
            Scheme::Int8 => (Scheme::Int8, Dtype::I8),
        };
        let tensor = self.tensor("weight")?;
        let codes = tensor.rows(dtype, [self.rows, self.columns], &self.own)?;
        // Kernels that widen FP8 by moving its bits would take this code for a number.
        if scheme.is_fp8() && codes.iter().fold(0, |most, code| (code & FP8_NAN).max(most)) == FP8_NAN {
            return Err(tensor.error("holds a NaN"));
        }
        let codes = Codes::Stored(codes);
        let scales = self.scales(self.scales_name())?;
        let input = match self.form.input {
            Input::Dynamic => None,
            Input::Static { symmetric } => Some(self.static_scale(symmetric)?),
        };
        Ok(Quantised { scheme, codes, scales, group_bytes: None, input })
    }

    /// Despite its name, the first is multiplied by too.
    fn scales_name(&self) -> &'static str {
        ["weight_scale_inv", "scale"].into_iter().find(|name| self.tensor(name).is_ok()).unwrap_or("weight_scale")
    }

    pub(super) fn tensor(&self, part: &str) -> Result<Tensor<'_>, Error> {
        self.stored.tensor(&format!("{}.{part}", self.module))
    }

    /// A scale for each of the scheme's blocks. One for the whole matrix is repeated for each row.
    pub(super) fn scales(&self, part: &str) -> Result<Weight, Error> {
        let (tensor, (rows, columns)) = (self.tensor(part)?, self.form.scheme.blocks(self.rows, self.columns));
        if columns == 1 && self.form.scheme.block(self.columns).0 == 1 && tensor.shape().iter().all(|&side| side == 1) {
            return Ok(floats(rows, 1, iter::repeat_n(scalar(&tensor)?, rows)));
        }
        let shape = tensor.loose_shape(&[rows, columns]);
        if tensor.dtype() == Dtype::F8_E8M0 {
            let exponents = tensor.bytes(Dtype::F8_E8M0, &shape)?;
            return Ok(floats(rows, columns, exponents.iter().map(|&byte| Scheme::Mxfp4.group_scale(byte))));
        }
        Ok(Weight { rows, columns, values: tensor.values(&shape)? })
    }

    fn fp4(&self) -> Result<Quantised, Error> {
        let (scheme, rows) = (self.form.scheme, self.rows);
        let is_packed = self.form.packing == Packing::CompressedTensors;
        let codes = self.tensor(if is_packed { "weight_packed" } else { "weight" })?;
        let codes = Codes::Stored(codes.rows(
            if codes.dtype() == Dtype::I8 { Dtype::I8 } else { Dtype::U8 },
            [rows, self.columns / 2],
            &self.own,
        )?);

        let tensor = self.tensor(self.scales_name())?;
        let (dtype, most) = match scheme {
            Scheme::Nvfp4 => (Dtype::F8_E4M3, NVFP4_SCALE_MAX),
            _ if tensor.dtype() == Dtype::F8_E8M0 => (Dtype::F8_E8M0, MXFP4_SCALE_MAX),
            _ => (Dtype::U8, MXFP4_SCALE_MAX),
        };
        let bytes = tensor.bytes(dtype, &[rows, scheme.row_group_bytes(self.columns)])?;
        if bytes.iter().copied().fold(0, u8::max) > most {
            return Err(tensor.error("holds a scale that is NaN, negative or above 2^63"));
        }
        let scale = match scheme {
            Scheme::Nvfp4 if is_packed => positive_scalar(&self.tensor("weight_global_scale")?)?.recip(),
            Scheme::Nvfp4 => scalar(&self.tensor("weight_scale_2")?)?,
            _ => 1.0,
        };
        let scales = floats(rows, 1, iter::repeat_n(scale, rows));
        Ok(Quantised { scheme, codes, scales, group_bytes: Some(Codes::Stored(bytes)), input: None })
    }

    fn static_scale(&self, symmetric: bool) -> Result<StaticScale, Error> {
        let scale = positive_scalar(&self.tensor("input_scale")?)?;
        if symmetric {
            return Ok(StaticScale { scale, zero_point: 0 });
        }
        let tensor = self.tensor("input_zero_point")?;
        Ok(StaticScale { scale, zero_point: tensor.bytes(Dtype::I8, &tensor.loose_shape(&[1]))?[0].cast_signed() })
    }
}

pub(super) fn floats(rows: usize, columns: usize, values: impl Iterator<Item = f32>) -> Weight {
    let bytes = Vec::from_iter(values.map(f32::to_le_bytes)).into_flattened().into();
    Weight { rows, columns, values: Values::Stored { dtype: baton_weights::Dtype::F32, bytes } }
}

fn scalar(tensor: &Tensor) -> Result<f32, Error> {
    Ok(Weight { rows: 1, columns: 1, values: tensor.values(&tensor.loose_shape(&[1]))? }.value(0))
}

fn positive_scalar(tensor: &Tensor) -> Result<f32, Error> {
    let scale = scalar(tensor)?;
    if !(scale.is_normal() && scale > 0.0) {
        return Err(tensor.error(&format!("is {scale}, but a scale must be a positive number")));
    }
    Ok(scale)
}

/// A dummy matrix whose values have about this deviation. Its scales vary, so that a misplaced one shows.
pub(super) fn dummy(module: &str, form: Form, rows: usize, columns: usize, deviation: f32) -> Quantised {
    let Form { scheme, input, .. } = form;
    let (name, scale) = (format!("{module}.weight_scale"), deviation / scheme.random_magnitude());
    let values = match scheme {
        Scheme::Fp8 { power_of_two_scales: true } => random(&name, scale.log2().round().exp2(), 0.0),
        // Int4 codes average -0.5. With scales of one sign, every token would drift towards the same experts.
        Scheme::Int4 { zero_points: false, .. } => random(&name, 0.0, scale),
        _ => random(&name, scale, scale / 8.0),
    };
    let (rows, columns) = scheme.blocks(rows, columns);
    Quantised {
        scheme,
        codes: Codes::Random { seed: seed(module) },
        scales: Weight { rows, columns, values },
        group_bytes: scheme.byte_group().map(|_| Codes::Random { seed: seed(&format!("{module}.groups")) }),
        input: (input != Input::Dynamic).then_some(StaticScale { scale: DUMMY_INPUT_SCALE, zero_point: 0 }),
    }
}
