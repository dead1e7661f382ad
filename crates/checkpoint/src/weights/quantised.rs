//! Gathers a quantised matrix from its tensors, or describes a dummy one.

use std::fmt;
use std::str::FromStr;

use baton_geometry::{Codes, Quantised, Scheme, StaticScale, Weight};
use safetensors::Dtype;

use super::{Stored, random, seed};
use crate::Error;
use crate::config::quantisation::{Form, Input};

/// Dummy activations are about 1 in size, so this scale clips next to none of them.
const DUMMY_INPUT_SCALE: f32 = 1.0 / 16.0;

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

impl Stored {
    pub(super) fn quantised(&self, module: &str, form: Form, rows: usize, columns: usize) -> Result<Quantised, Error> {
        let Form { scheme, input } = form;
        let (codes, dtype, width, scales) = match scheme {
            Scheme::Fp8 { .. } => ("weight", Dtype::F8_E4M3, columns, "weight_scale_inv"),
            Scheme::Int4 => ("weight_packed", Dtype::I32, columns / 8, "weight_scale"),
            Scheme::Int8 => ("weight", Dtype::I8, columns, "weight_scale"),
        };
        let codes = self.tensor(&format!("{module}.{codes}"))?.bytes(dtype, &[rows, width])?;
        let (rows, columns) = scheme.blocks(rows, columns);
        let scales = self.tensor(&format!("{module}.{scales}"))?;
        let shape: &[usize] = if scales.shape().len() == 1 && columns == 1 { &[rows] } else { &[rows, columns] };
        let scales = Weight { rows, columns, values: scales.values(shape)? };
        let input = match input {
            Input::Dynamic => None,
            Input::Static { symmetric } => Some(self.static_scale(module, symmetric)?),
        };
        Ok(Quantised { scheme, codes: Codes::Stored(codes), scales, input })
    }

    fn static_scale(&self, module: &str, symmetric: bool) -> Result<StaticScale, Error> {
        let tensor = self.tensor(&format!("{module}.input_scale"))?;
        let scale = Weight { rows: 1, columns: 1, values: tensor.values(tensor.scalar_shape())? }.value(0);
        if !(scale.is_normal() && scale > 0.0) {
            return Err(tensor.error(&format!("is {scale}, but a scale must be a positive number")));
        }
        if symmetric {
            return Ok(StaticScale { scale, zero_point: 0 });
        }
        let tensor = self.tensor(&format!("{module}.input_zero_point"))?;
        Ok(StaticScale { scale, zero_point: tensor.bytes(Dtype::I8, tensor.scalar_shape())?[0].cast_signed() })
    }
}

/// A dummy matrix whose values have about this deviation. Its scales vary, so that a misplaced one shows.
pub(super) fn dummy(
    module: &str,
    Form { scheme, input }: Form,
    rows: usize,
    columns: usize,
    deviation: f32,
) -> Quantised {
    let (name, scale) = (format!("{module}.weight_scale"), deviation / scheme.random_magnitude());
    let values = match scheme {
        Scheme::Fp8 { power_of_two_scales: true } => random(&name, scale.log2().round().exp2(), 0.0),
        // Int4 codes average -0.5. With scales of one sign, every token would drift towards the same experts.
        Scheme::Int4 => random(&name, 0.0, scale),
        _ => random(&name, scale, scale / 8.0),
    };
    let (rows, columns) = scheme.blocks(rows, columns);
    Quantised {
        scheme,
        codes: Codes::Random { seed: seed(module) },
        scales: Weight { rows, columns, values },
        input: (input != Input::Dynamic).then_some(StaticScale { scale: DUMMY_INPUT_SCALE, zero_point: 0 }),
    }
}
