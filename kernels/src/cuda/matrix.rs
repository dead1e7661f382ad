//! Matrices, whose stacked parts may each be bf16 or quantised.

use baton_geometry::{Scheme, StaticScale, Weight};

use super::{
    batch::Batch,
    core::Core,
    driver::Buffer,
    product::Product,
    quantised::{Packed, STRIP_ROWS},
    tensor::{Plain, Rows, Tensor, VECTOR},
    weights::{self, Window},
};
use crate::{Error, Result};

/// Weights, `[out, in]`.
pub struct Matrix {
    pub(super) rows: usize,
    pub(super) columns: usize,
    /// From the top down. Each takes one product.
    parts: Vec<Part>,
}

enum Part {
    Plain(Plain),
    Packed(Packed),
}

/// Rows to be loaded: a window of a weight and, if that is an expert's gate, the same window of its up.
pub(super) struct Block<'a> {
    pub(super) weight: &'a Weight,
    pub(super) up: Option<&'a Weight>,
    pub(super) window: Window,
}

impl Matrix {
    /// For the operations that read weights as rows of bf16.
    pub(super) fn plain(&self) -> Result<&Plain> {
        match &self.parts[..] {
            [Part::Plain(plain)] => Ok(plain),
            _ => Err(Error::Unsupported("on a GPU the embedding table and the head cannot be quantised".into())),
        }
    }
}

impl<'a> Block<'a> {
    fn whole(weight: &'a Weight) -> Self {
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

impl Core {
    pub(super) fn load_matrix(&mut self, weights: &[Weight]) -> Result<Matrix> {
        let (rows, columns) = stacked_shape(weights)?;
        let blocks: Vec<_> = weights.iter().map(Block::whole).collect();
        let joins = |above: &Block, below: &Block| {
            above.format() == below.format() && (above.format().is_none() || above.rows().is_multiple_of(STRIP_ROWS))
        };
        let (mut parts, mut above) = (Vec::new(), 0usize);
        for run in blocks.chunk_by(joins) {
            if !above.is_multiple_of(VECTOR) {
                return Err(Error::Unsupported(format!(
                    "on a GPU a matrix that is stacked on a quantised one, or under it, must start at a multiple of \
                     {VECTOR} rows, and this starts at {above}"
                )));
            }
            parts.push(self.load_part(&Vec::from_iter(run))?);
            above += run.iter().map(Block::rows).sum::<usize>();
        }
        Ok(Matrix { rows, columns, parts })
    }

    /// Loads a weight in bf16, even if it is quantised.
    pub(super) fn load_plain_matrix(&mut self, weight: &Weight) -> Result<Matrix> {
        let (rows, columns) = stacked_shape(std::slice::from_ref(weight))?;
        Ok(Matrix { rows, columns, parts: vec![Part::Plain(self.load_plain(&[&Block::whole(weight)])?)] })
    }

    /// Stacks blocks of one width and scheme.
    fn load_part(&mut self, blocks: &[&Block]) -> Result<Part> {
        let Some((scheme, _)) = blocks[0].format() else { return self.load_plain(blocks).map(Part::Plain) };
        let suite = self.suite(scheme)?;
        Packed::load(self, suite, blocks, 1).map(Part::Packed)
    }

    fn load_plain(&mut self, blocks: &[&Block]) -> Result<Plain> {
        let (rows, columns) = (blocks.iter().map(|block| block.rows()).sum(), blocks[0].window.columns.len());
        let plain = Plain { buffer: Buffer::new(&self.stream.context, "weights", 2 * rows * columns)?, rows, columns };
        let mut to = plain.view();
        for block in blocks {
            self.place_plain(block, to)?;
            to = to.at(block.rows(), 0);
        }
        self.stream.finish().map(|()| plain)
    }

    /// Queues a block to be written in bf16, with its up under its gate. `to` is as wide as the block.
    pub(super) fn place_plain(&mut self, block: &Block, mut to: Rows) -> Result<()> {
        let window = &block.window;
        for weight in block.weights() {
            match weight.quantised() {
                Some(quantised) => {
                    self.suite(quantised.scheme)?.dequantise(&self.stream, weight, window, to.address)?
                }
                None => self.loader.place(&self.stream, weight, window, to.address)?,
            }
            to = to.at(window.rows.len(), 0);
        }
        Ok(())
    }

    pub(super) fn linear(&mut self, batch: &Batch, x: &Tensor, matrix: &Matrix, out: &mut Tensor) -> Result<()> {
        let (x, mut out) = (x.input(matrix.columns)?, out.output(matrix.rows)?);
        for part in &matrix.parts {
            let outputs = match part {
                Part::Plain(plain) => self.multiply(&Product::new(batch.rows, x, plain, out)).map(|()| plain.rows),
                Part::Packed(packed) => packed.multiply(&self.stream, batch.rows, x, out).map(|()| packed.rows),
            };
            out = out.at(0, outputs?);
        }
        Ok(())
    }
}

fn stacked_shape(weights: &[Weight]) -> Result<(usize, usize)> {
    let columns = weights.first().map_or(0, |part| part.columns);
    if columns == 0 || !columns.is_multiple_of(VECTOR) || weights.iter().any(|part| part.columns != columns) {
        let widths: Vec<_> = weights.iter().map(|part| part.columns).collect();
        return Err(Error::Unsupported(format!(
            "on a GPU a matrix must have one width, a multiple of {VECTOR}, and this has {widths:?}"
        )));
    }
    weights.iter().try_for_each(weights::check_length)?;
    Ok((weights.iter().map(|part| part.rows).sum(), columns))
}
