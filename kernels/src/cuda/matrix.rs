//! Matrices, whose stacked parts may each be bf16 or quantised.

use baton_weights::Weight;

use super::{
    batch::Batch,
    core::Core,
    driver::Buffer,
    product::Product,
    quantised::{Packed, STRIP_ROWS},
    stager::Upload,
    tensor::{Plain, Rows, Tensor, VECTOR},
    weights::{self, Block},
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

impl Matrix {
    /// For the operations that read weights as rows of bf16.
    pub(super) fn plain(&self) -> Result<&Plain> {
        match &self.parts[..] {
            [Part::Plain(plain)] => Ok(plain),
            _ => Err(Error::Unsupported("on a GPU the embedding table and the head cannot be quantised".into())),
        }
    }

    pub(super) fn buffers(&self) -> impl Iterator<Item = &Buffer> {
        self.parts.iter().map(|part| match part {
            Part::Plain(plain) => &plain.buffer,
            Part::Packed(packed) => &packed.buffer,
        })
    }

    pub(super) fn load(core: &mut Core, weights: &[Weight]) -> Result<Self> {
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
            parts.push(load_part(core, &Vec::from_iter(run))?);
            above += run.iter().map(Block::rows).sum::<usize>();
        }
        Ok(Self { rows, columns, parts })
    }

    /// Stacks weights in bf16, even if they are quantised.
    pub(super) fn load_floats(core: &mut Core, weights: &[Weight]) -> Result<Self> {
        let ((rows, columns), blocks) = (stacked_shape(weights)?, Vec::from_iter(weights.iter().map(Block::whole)));
        Ok(Self { rows, columns, parts: vec![Part::Plain(load_plain(core, &Vec::from_iter(&blocks))?)] })
    }

    pub(super) fn multiply(&self, core: &mut Core, batch: &Batch, x: &Tensor, out: &mut Tensor) -> Result<()> {
        let (x, mut out) = (x.input(self.columns)?, out.output(self.rows)?);
        for part in &self.parts {
            let outputs = match part {
                Part::Plain(plain) => core.multiply(&Product::new(batch.rows, x, plain, out)).map(|()| plain.rows),
                Part::Packed(packed) => packed.multiply(core, batch.rows, x, out).map(|()| packed.rows),
            };
            out = out.at(0, outputs?);
        }
        Ok(())
    }
}

/// Stacks blocks of one width and scheme.
fn load_part(core: &mut Core, blocks: &[&Block]) -> Result<Part> {
    let Some((scheme, _)) = blocks[0].format() else { return load_plain(core, blocks).map(Part::Plain) };
    let kernels = core.quantised_kernels(scheme)?;
    Packed::load(core, kernels, blocks, 1).map(Part::Packed)
}

fn load_plain(core: &mut Core, blocks: &[&Block]) -> Result<Plain> {
    let (rows, columns) = (blocks.iter().map(|block| block.rows()).sum(), blocks[0].window.columns.len());
    let plain = Plain { buffer: Buffer::new(&core.stream.context, "weights", 2 * rows * columns)?, rows, columns };
    let (mut to, mut uploads) = (plain.view(), Vec::new());
    for block in blocks {
        place_plain(core, block, to, &mut uploads)?;
        to = to.at(block.rows(), 0);
    }
    core.stager.upload(uploads)?;
    core.stream.finish().map(|()| plain)
}

/// Has a block written in bf16, with its up under its gate, once `uploads` are done too. `to` is as wide as the block.
pub(super) fn place_plain(core: &mut Core, block: &Block, mut to: Rows, uploads: &mut Vec<Upload>) -> Result<()> {
    let window = &block.window;
    for weight in block.weights() {
        match weight.quantised() {
            Some(quantised) => {
                core.quantised_kernels(quantised.scheme)?.dequantise(core, weight, window, to.address)?
            }
            None => core.loader.place(&core.stream, weight, window, to.address, uploads)?,
        }
        to = to.at(window.rows.len(), 0);
    }
    Ok(())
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
