//! One tensor of a checkpoint.

use std::ops::Range;

use baton_weights::{Dtype, Values};
use bytes::Bytes;
use safetensors::tensor::TensorInfo;

use super::Stored;
use super::read_ahead::Extent;
use crate::Error;

/// A tensor whose type and shape are yet to be checked.
pub(super) struct Tensor<'a> {
    pub(super) stored: &'a Stored,
    pub(super) shard: usize,
    pub(super) name: &'a str,
    pub(super) info: &'a TensorInfo,
}

impl Tensor<'_> {
    pub(super) fn shape(&self) -> &[usize] {
        &self.info.shape
    }

    pub(super) fn dtype(&self) -> safetensors::Dtype {
        self.info.dtype
    }

    /// The shape to expect of scales. Writers add and drop sides of 1, as in `[]`, `[1]` and `[1, 1]`.
    pub(super) fn loose_shape(&self, shape: &[usize]) -> Vec<usize> {
        let long_sides = |shape: &[usize]| shape.iter().copied().filter(|&side| side != 1).collect::<Vec<_>>();
        if long_sides(self.shape()) == long_sides(shape) { self.shape() } else { shape }.to_vec()
    }

    pub(super) fn is_float(&self) -> bool {
        self.float_type().is_some()
    }

    fn float_type(&self) -> Option<Dtype> {
        match self.info.dtype {
            safetensors::Dtype::BF16 => Some(Dtype::Bf16),
            safetensors::Dtype::F16 => Some(Dtype::F16),
            safetensors::Dtype::F32 => Some(Dtype::F32),
            _ => None,
        }
    }

    /// Where it lies, if it is floats of this shape.
    pub(super) fn float_extent(&self, shape: &[usize]) -> Result<(Dtype, Extent), Error> {
        let dtype = self.float_type().ok_or_else(|| self.wrong_type("BF16, F16 or F32"))?;
        self.check_shape(shape).map(|()| (dtype, self.extent()))
    }

    pub(super) fn floats(&self, shape: &[usize]) -> Result<(Dtype, Bytes), Error> {
        let (dtype, extent) = self.float_extent(shape)?;
        Ok((dtype, self.stored.read(extent)?))
    }

    pub(super) fn values(&self, shape: &[usize]) -> Result<Values, Error> {
        let (dtype, bytes) = self.floats(shape)?;
        Ok(Values::Stored { dtype, bytes })
    }

    pub(super) fn bytes(&self, dtype: safetensors::Dtype, shape: &[usize]) -> Result<Bytes, Error> {
        self.check(dtype, shape)?;
        self.stored.read(self.extent())
    }

    /// Some rows of a matrix.
    pub(super) fn rows(
        &self,
        dtype: safetensors::Dtype,
        shape: [usize; 2],
        own: &Range<usize>,
    ) -> Result<Bytes, Error> {
        self.check(dtype, &shape)?;
        self.stored.read(self.rows_extent(shape[0], own))
    }

    /// Where the part lies that has this `index` along its first side.
    pub(super) fn part(&self, dtype: safetensors::Dtype, shape: &[usize], index: usize) -> Result<Extent, Error> {
        self.check(dtype, shape).map(|()| self.rows_extent(shape[0], &(index..index + 1)))
    }

    /// Where `own` lie, if it has this many rows.
    pub(super) fn rows_extent(&self, rows: usize, own: &Range<usize>) -> Extent {
        let Extent { shard, range } = self.extent();
        let [start, end] = [own.start, own.end].map(|row| range.start + row * (range.len() / rows));
        Extent { shard, range: start..end }
    }

    fn check(&self, dtype: safetensors::Dtype, shape: &[usize]) -> Result<(), Error> {
        if self.info.dtype != dtype {
            return Err(self.wrong_type(&dtype.to_string()));
        }
        self.check_shape(shape)
    }

    pub(super) fn extent(&self) -> Extent {
        Extent { shard: self.shard, range: self.stored.shards[self.shard].range_of(self.info) }
    }

    fn check_shape(&self, shape: &[usize]) -> Result<(), Error> {
        if self.shape() == shape {
            return Ok(());
        }
        let (path, name) = (self.stored.shards[self.shard].path.clone(), self.name.to_owned());
        Err(Error::Shape { path, name, found: self.shape().to_vec(), expected: shape.to_vec() })
    }

    fn wrong_type(&self, expected: &str) -> Error {
        self.error(&format!("is {}, but config.json calls for {expected}", self.info.dtype))
    }

    pub(super) fn error(&self, problem: &str) -> Error {
        Error::invalid(&self.stored.shards[self.shard].path, format!("tensor {} {problem}", self.name))
    }
}
