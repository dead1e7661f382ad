//! Tensors that only some families' experts have.

use std::{array, iter};

use baton_pages::mix;
use baton_weights::{Codes, Quantised, Scheme, Values, Weight};
use bytes::Bytes;
use safetensors::Dtype;

use super::quantised::{self, MXFP4_SCALE_MAX, floats};
use super::read_ahead::lock;
use super::{Stored, Weights, random, seed};
use crate::Error;
use crate::config::quantisation::{Form, Packing};

/// The values that share a scale in MXFP4.
const GROUP: usize = 32;

impl Weights {
    /// Matrix `index` of gpt-oss's `[matrices, rows, columns]`, as the `N` whose rows take turns in it. In floats it is
    /// stored transposed, and in MXFP4 it is not.
    pub fn alternating_matrices<const N: usize>(
        &self,
        name: &str,
        shape: [usize; 3],
        index: usize,
    ) -> Result<[Weight; N], Error> {
        let [_, all_rows, columns] = shape;
        let is_blank = self.stored.is_none() && lock(&self.formats).0.contains_key(name);
        let blank = is_blank.then(|| Form::new(Scheme::Mxfp4, Packing::Blocks));
        let form = blank.or_else(|| self.quantisation.form(name, columns, self.has(name).then_some(true)));
        if let Some(form) = form {
            self.quantisation.check_columns(name, form, columns)?;
        }
        let (rows, deviation) = (all_rows / N, (columns as f32).sqrt().recip());
        let dummy = |part: usize| match form {
            Some(form) => Values::Quantised(
                quantised::dummy(&format!("{name}.{index}.{part}"), form, rows, columns, deviation).into(),
            ),
            None => random(&format!("{name}.{index}.{part}"), 0.0, deviation),
        };
        let values = match &self.stored {
            Some(stored) if form.is_some() => {
                lock(&self.formats).0.insert(name.to_owned(), (Scheme::Mxfp4, None));
                stored.alternating_blocks(name, shape, index)?
            }
            _ => self.alternating_floats(name, shape, index)?,
        };
        Ok(values.unwrap_or_else(|| array::from_fn(dummy)).map(|values| Weight { rows, columns, values }))
    }

    /// `None` where dummy values are called for.
    fn alternating_floats<const N: usize>(
        &self,
        name: &str,
        [matrices, rows, columns]: [usize; 3],
        index: usize,
    ) -> Result<Option<[Values; N]>, Error> {
        let own = index * rows * columns..(index + 1) * rows * columns;
        let Some(Values::Stored { dtype, bytes }) = self.floats(name, &[matrices, columns, rows], own)? else {
            return Ok(None);
        };
        let size = dtype.bytes();
        Ok(Some(array::from_fn(|part| {
            let mut out = Vec::with_capacity(bytes.len() / N);
            for row in (part..rows).step_by(N) {
                bytes.chunks(rows * size).for_each(|column| out.extend_from_slice(&column[row * size..][..size]));
            }
            Values::Stored { dtype, bytes: out.into() }
        })))
    }

    /// A table of whole numbers below `limit`. A dummy one has no number twice in a row.
    pub fn choices(&self, name: &str, shape @ [rows, columns]: [usize; 2], limit: usize) -> Result<Vec<u32>, Error> {
        let tensor = self.stored.as_ref().map(|stored| stored.tensor(name)).transpose()?;
        let tensor = match tensor {
            Some(tensor) if !tensor.stored.note(|| Ok(vec![tensor.extent()]))? => tensor,
            _ => {
                let first = |row: usize| mix(seed(name), row as u64) as usize % limit;
                let row = |first: usize| {
                    (0..columns).map(move |column| ((first + column * (limit / columns)) % limit) as u32)
                };
                return Ok((0..rows).map(first).flat_map(row).collect());
            }
        };
        let numbers: Vec<i64> = match tensor.dtype() {
            Dtype::I32 => tensor
                .bytes(Dtype::I32, &shape)?
                .as_chunks()
                .0
                .iter()
                .map(|&bytes| i32::from_le_bytes(bytes).into())
                .collect(),
            _ => {
                tensor.bytes(Dtype::I64, &shape)?.as_chunks().0.iter().map(|&bytes| i64::from_le_bytes(bytes)).collect()
            }
        };
        match numbers.iter().find(|&&number| !(0..limit as i64).contains(&number)) {
            Some(number) => Err(tensor.error(&format!("holds {number}, and must be from 0 to {}", limit - 1))),
            None => Ok(numbers.into_iter().map(|number| number as u32).collect()),
        }
    }
}

impl Stored {
    /// `None` while a load is only planned.
    fn alternating_blocks<const N: usize>(
        &self,
        name: &str,
        [matrices, rows, columns]: [usize; 3],
        index: usize,
    ) -> Result<Option<[Values; N]>, Error> {
        let (groups, scales) = (columns / GROUP, self.tensor(&format!("{name}_scales"))?);
        let codes =
            self.tensor(&format!("{name}_blocks"))?.part(Dtype::U8, &[matrices, rows, groups, GROUP / 2], index)?;
        let exponents = scales.part(Dtype::U8, &[matrices, rows, groups], index)?;
        if self.note(|| Ok(vec![codes.clone(), exponents.clone()]))? {
            return Ok(None);
        }
        let (codes, exponents) = (self.read(codes)?, self.read(exponents)?);
        if exponents.iter().copied().fold(0, u8::max) > MXFP4_SCALE_MAX {
            return Err(scales.error("holds a scale that is NaN or above 2^63"));
        }
        Ok(Some(array::from_fn(|part| {
            let own_rows = |bytes: &Bytes| match N {
                1 => Codes::Stored(bytes.clone()),
                _ => Codes::Stored(
                    Vec::from_iter(bytes.chunks(bytes.len() / rows).skip(part).step_by(N)).concat().into(),
                ),
            };
            let (codes, group_bytes, scales) =
                (own_rows(&codes), Some(own_rows(&exponents)), floats(rows / N, 1, iter::repeat_n(1.0, rows / N)));
            Values::Quantised(Quantised { scheme: Scheme::Mxfp4, codes, scales, group_bytes, input: None }.into())
        })))
    }
}
