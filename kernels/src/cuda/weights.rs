//! Putting weights on the device.

pub(super) use baton_weights::Window;
use baton_weights::{Scheme, StaticScale, Values, Weight};

use super::{
    compile::Source,
    driver::{Address, Buffer, Kernel, Kernels, Stream},
    stager::Upload,
    tensor::{VECTOR, Vector},
};
use crate::{Error, Result};

/// Vectors that one block of `fill_random` writes.
const FILL_THREADS: usize = 256;

/// Rows to be loaded: a window of a weight and, if that is an expert's gate, the same window of its up.
pub(super) struct Block<'a> {
    pub(super) weight: &'a Weight,
    pub(super) up: Option<&'a Weight>,
    pub(super) window: Window,
}

impl<'a> Block<'a> {
    pub(super) fn whole(weight: &'a Weight) -> Self {
        Self { weight, up: None, window: Window { rows: 0..weight.rows, columns: 0..weight.columns } }
    }

    pub(super) fn weights(&self) -> impl Iterator<Item = &'a Weight> + use<'a> {
        [self.weight].into_iter().chain(self.up)
    }

    pub(super) fn rows(&self) -> usize {
        self.weights().count() * self.window.rows.len()
    }

    /// How it is quantised on the device. It is not if a gate and its up disagree, since one product makes both, or if
    /// its scales would change in the middle of a step.
    pub(super) fn format(&self) -> Option<(Scheme, Option<StaticScale>)> {
        let of = |weight: &Weight| weight.quantised().map(|quantised| (quantised.scheme.packed(), quantised.input));
        let (format, columns) = (of(self.weight)?, &self.window.columns);
        let width = format.0.byte_group().unwrap_or(format.0.block(self.weight.columns).1);
        let in_one_block = columns.start / width == (columns.end - 1) / width;
        if !(columns.start.is_multiple_of(width) || in_one_block) || self.up.is_some_and(|up| of(up) != Some(format)) {
            return None;
        }
        Some(format)
    }
}

pub(super) struct Loader {
    fill_random: Kernel,
}

impl Loader {
    pub(super) fn source() -> Source {
        Source::new("weights.cu", include_str!("weights.cu"))
    }

    pub(super) fn new(kernels: &Kernels) -> Result<Self> {
        Ok(Self { fill_random: kernels.get("fill_random")? })
    }

    /// Has a window of an unquantised `weight` written at `to` in bf16 with no gaps between its rows. Dummy values are
    /// queued, and stored ones are added to `uploads`.
    pub(super) fn place(
        &self,
        stream: &Stream,
        weight: &Weight,
        window: &Window,
        to: Address,
        uploads: &mut Vec<Upload>,
    ) -> Result<()> {
        let Window { rows, columns } = window;
        let index = |row: usize| row * weight.columns + columns.start;
        match &weight.values {
            Values::Random { seed, mean, deviation } => {
                let vectors = rows.len() * columns.len() / VECTOR;
                stream.launch(
                    &self.fill_random,
                    [vectors.div_ceil(FILL_THREADS), 1, 1],
                    &[
                        &to,
                        &vectors,
                        &(columns.len() / VECTOR),
                        &index(rows.start),
                        &weight.columns,
                        seed,
                        mean,
                        deviation,
                    ],
                )
            }
            &Values::Stored { dtype, ref bytes } => {
                let range =
                    |row: usize, values: usize| dtype.bytes() * index(row)..dtype.bytes() * (index(row) + values);
                let bytes = match columns.len() == weight.columns {
                    true => bytes.slice(range(rows.start, rows.len() * columns.len())),
                    false => Vec::from_iter(rows.clone().map(|row| &bytes[range(row, columns.len())])).concat().into(),
                };
                uploads.push(Upload { to, bytes, dtype });
                Ok(())
            }
            Values::Quantised(_) => unreachable!("quantised weights have kernels of their own"),
        }
    }
}

pub(super) fn vector(stream: &Stream, weight: &Weight) -> Result<Vector> {
    check_length(weight)?;
    floats(stream, (0..weight.rows * weight.columns).map(|index| weight.value(index)))
}

pub(super) fn floats(stream: &Stream, values: impl Iterator<Item = f32>) -> Result<Vector> {
    let values: Vec<_> = values.map(f32::to_le_bytes).collect();
    let buffer = Buffer::new(&stream.context, "weights", 4 * values.len())?;
    stream.upload(buffer.address, values.as_flattened())?;
    stream.finish().map(|()| Vector { buffer, len: values.len() })
}

pub(super) fn check_length(weight: &Weight) -> Result<()> {
    let Weight { rows, columns, .. } = weight;
    let wrong = || Error::Unsupported(format!("a {rows} by {columns} weight does not have the bytes for that shape"));
    weight.is_whole().then_some(()).ok_or_else(wrong)
}
