//! Activations and scratch memory, which cost nothing until they are written.
#![allow(unsafe_code)]

use memmap2::MmapMut;

use super::grid::{Grid, GridMut};
use crate::{Error, Result};

/// Floats in a cache line.
const LINE: usize = 16;

/// Zeroed memory that the system provides page by page, as it is touched.
pub(super) fn map(what: &'static str, bytes: usize) -> Result<MmapMut> {
    MmapMut::map_anon(bytes.max(1)).map_err(|_| Error::OutOfMemory { what, bytes })
}

/// Rows start on a cache line, and never a large power of two apart, where they would compete for the same sets.
fn stride(width: usize) -> usize {
    let stride = width.next_multiple_of(LINE);
    if stride.is_multiple_of(16 * LINE) { stride + LINE } else { stride }
}

/// Rows of float32 activations, packed for the width that they were last given.
pub struct Tensor {
    memory: MmapMut,
    capacity: usize,
    width: usize,
}

impl Tensor {
    pub(super) fn new(rows: usize, capacity: usize) -> Result<Self> {
        let bytes = rows.saturating_mul(stride(capacity)).saturating_mul(4);
        Ok(Self { memory: map("activations", bytes)?, capacity, width: capacity })
    }

    pub(super) fn width(&self) -> usize {
        self.width
    }

    /// The leading `columns` of the first `rows`.
    pub(super) fn read(&self, rows: usize, columns: usize) -> Result<Grid<'_>> {
        fits(columns, self.width)?;
        // SAFETY: any four bytes are a float. The mapping starts on a page, so none is left over in front.
        let (_, values, _) = unsafe { self.memory.align_to() };
        Ok(Grid::new(values, rows, columns, stride(self.width)))
    }

    /// The last `columns` of the first `rows`.
    pub(super) fn read_last(&self, rows: usize, columns: usize) -> Result<Grid<'_>> {
        fits(columns, self.width)?;
        Ok(self.read(rows, self.width)?.slice_columns(self.width - columns..self.width))
    }

    /// As [`Tensor::read`], to change in place.
    pub(super) fn edit(&mut self, rows: usize, columns: usize) -> Result<GridMut<'_>> {
        fits(columns, self.width)?;
        // SAFETY: as in `read`, and any float is four bytes.
        let (_, values, _) = unsafe { self.memory.align_to_mut() };
        Ok(GridMut::new(values, rows, columns, stride(self.width)))
    }

    /// Gives the tensor a new width. What it held is lost.
    pub(super) fn write(&mut self, rows: usize, width: usize) -> Result<GridMut<'_>> {
        fits(width, self.capacity)?;
        self.width = width;
        self.edit(rows, width)
    }
}

fn fits(needed: usize, width: usize) -> Result<()> {
    if needed > width {
        return Err(Error::Unsupported(format!("an operation needs {needed} columns of a tensor that has {width}")));
    }
    Ok(())
}

/// One thread's working memory. It grows to fit the largest task so far, and no task's needs depend on the context.
#[derive(Default)]
pub(super) struct Scratch(Vec<f32>);

impl Scratch {
    /// A grid of each `(rows, columns)`, holding anything.
    pub(super) fn grids<const N: usize>(&mut self, shapes: [(usize, usize); N]) -> [GridMut<'_>; N] {
        let len = LINE + shapes.iter().map(|&(rows, columns)| rows * stride(columns)).sum::<usize>();
        if self.0.len() < len {
            self.0 = vec![0.0; len];
        }
        let padding = self.0.as_ptr().addr().wrapping_neg() / 4 % LINE;
        let mut rest = &mut self.0[padding..];
        shapes.map(|(rows, columns)| {
            let values = rest.split_off_mut(..rows * stride(columns)).expect("the scratch has room for every shape");
            GridMut::new(values, rows, columns, stride(columns))
        })
    }
}
