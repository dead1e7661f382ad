//! Launching the products that `thin.cuh` describes.

use super::driver::{Argument, Kernel, Stream};
use crate::Result;

/// The rows of a product. Weights are read again for each product, which pays up to `MAX_ROWS`.
pub(super) const TOKENS: usize = 2;
pub(super) const MAX_ROWS: usize = 4;
/// A warp takes at most one turn for each of its lanes.
const MAX_TURNS: usize = 32;
const MAX_WARPS: usize = 16;
pub(super) const MAX_CHUNKS: usize = MAX_WARPS * MAX_TURNS;
const CHUNK_BYTES: usize = 2048;
const ALIGNMENT_BYTES: usize = 1024;
/// What a processor has on its way. The rest of its shared memory lets the next kernel start filling its own rings.
const CHUNKS_IN_FLIGHT: usize = 64;
/// Its registers hold this many of the smaller blocks.
const MAX_RESIDENT: usize = 4;

/// Each block has so many `chunks`.
pub(super) fn launch(
    stream: &Stream,
    kernel: &Kernel,
    grid: [usize; 3],
    chunks: usize,
    arguments: &dyn Argument,
) -> Result<()> {
    let resident = grid.iter().product::<usize>().div_ceil(stream.context.processors).clamp(1, MAX_RESIDENT);
    let warps = if resident <= 2 || 2 * chunks > MAX_CHUNKS { MAX_WARPS } else { MAX_WARPS / 2 };
    let stages = (CHUNKS_IN_FLIGHT / resident).min(chunks).div_ceil(warps);
    let kernel = kernel.with_block(32 * warps, warps * stages * CHUNK_BYTES + ALIGNMENT_BYTES);
    stream.launch(&kernel, grid, &[arguments, &stages])
}
