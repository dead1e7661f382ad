//! Putting weights on the device.

use std::ops::Range;

use baton_geometry::{Dtype, Values, Weight};
use half::{bf16, f16};

use super::{
    compile::Source,
    driver::{Address, Buffer, Kernel, Kernels, Stream},
    tensor::{Matrix, VECTOR, Vector},
};
use crate::{Error, Result};

/// Weights that need converting pass through host memory this many at a time.
const CONVERTED_VALUES: usize = 1 << 22;
/// Vectors that one block of `fill_random` writes.
const FILL_THREADS: usize = 256;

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

    pub(super) fn matrix(&self, stream: &Stream, parts: &[Weight]) -> Result<Matrix> {
        let columns = parts.first().map_or(0, |part| part.columns);
        if columns == 0 || !columns.is_multiple_of(VECTOR) || parts.iter().any(|part| part.columns != columns) {
            let widths: Vec<_> = parts.iter().map(|part| part.columns).collect();
            return Err(Error::Unsupported(format!(
                "on a GPU a matrix must have one width, a multiple of {VECTOR}, and this has {widths:?}"
            )));
        }
        let rows = parts.iter().map(|part| part.rows).sum();
        let matrix = Matrix { buffer: Buffer::new(&stream.context, "weights", 2 * rows * columns)?, rows, columns };
        let mut row = 0;
        for part in parts {
            self.place(stream, part, 0..part.rows, 0..columns, matrix.view().at(row, 0).address)?;
            row += part.rows;
        }
        stream.finish().map(|()| matrix)
    }

    /// Queues a window of `weight` to be written at `to`, in bf16 with no gaps between its rows.
    pub(super) fn place(
        &self,
        stream: &Stream,
        weight: &Weight,
        rows: Range<usize>,
        columns: Range<usize>,
        mut to: Address,
    ) -> Result<()> {
        check_length(weight)?;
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
            Values::Stored { dtype: Dtype::Bf16, bytes } if columns.len() == weight.columns => {
                stream.upload(to, &bytes[2 * index(rows.start)..2 * index(rows.end)])
            }
            Values::Stored { .. } => {
                let batch = CONVERTED_VALUES.div_ceil(columns.len());
                for first in rows.clone().step_by(batch) {
                    let indices =
                        (first..rows.end.min(first + batch)).flat_map(|row| index(row)..index(row) + columns.len());
                    let converted: Vec<_> = indices.map(|at| bf16::from_f32(value(weight, at)).to_le_bytes()).collect();
                    stream.upload(to, converted.as_flattened())?;
                    to += 2 * converted.len() as u64;
                }
                Ok(())
            }
        }
    }
}

pub(super) fn vector(stream: &Stream, weight: &Weight) -> Result<Vector> {
    check_length(weight)?;
    floats(stream, (0..weight.rows * weight.columns).map(|index| value(weight, index)))
}

pub(super) fn floats(stream: &Stream, values: impl Iterator<Item = f32>) -> Result<Vector> {
    let values: Vec<_> = values.map(f32::to_le_bytes).collect();
    let buffer = Buffer::new(&stream.context, "weights", 4 * values.len())?;
    stream.upload(buffer.address, values.as_flattened())?;
    stream.finish().map(|()| Vector { buffer, len: values.len() })
}

fn check_length(Weight { rows, columns, values }: &Weight) -> Result<()> {
    match values {
        Values::Stored { dtype, bytes } if bytes.len() != rows * columns * dtype.bytes() => {
            Err(Error::Unsupported(format!("a {rows} by {columns} weight of {dtype:?} has {} bytes", bytes.len())))
        }
        _ => Ok(()),
    }
}

fn value(weight: &Weight, index: usize) -> f32 {
    match weight.values {
        Values::Stored { dtype: Dtype::Bf16, ref bytes } => bf16::from_le_bytes(bytes.as_chunks().0[index]).to_f32(),
        Values::Stored { dtype: Dtype::F16, ref bytes } => f16::from_le_bytes(bytes.as_chunks().0[index]).to_f32(),
        Values::Stored { dtype: Dtype::F32, ref bytes } => f32::from_le_bytes(bytes.as_chunks().0[index]),
        Values::Random { seed, mean, deviation } => {
            bf16::from_f32(Values::random(seed, mean, deviation, index as u64)).to_f32()
        }
    }
}
