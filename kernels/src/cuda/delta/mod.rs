//! Gated delta layers. One kernel does all of a decode. Chunks take four, the middle two on tensor cores.

use super::{
    batch::Batch,
    compile::{Source, Target},
    core::Core,
    driver::{Address, Argument, Buffer, Kernel, Kernels, PANEL},
    setup::Setup,
    tensor::{Tensor, VECTOR, Vector},
};
use crate::{CacheLayer, DeltaSpec, DeltaWeights, Error, Limits, Result};

/// The longest convolution that fits where a matrix takes most of the shared memory.
const SMALL_CARD_TAPS: usize = 4;
/// The tokens of a tile.
const TILE: usize = baton_pages::PAGE_TOKENS;
/// The threads of a block that takes a vector each, and the rows that it takes.
const THREADS: usize = 128;
const CONVOLVED_ROWS: usize = 32;
/// The most rows that a block of the decode kernel takes: one for each lane of a warp.
const MAX_DECODE_ROWS: usize = 32;
/// The most of a head's values that one block scans.
const SLICE: usize = 64;
/// What two stages of the scan take at the largest sizes.
const TWO_STAGE_BYTES: usize = 128 << 10;

/// It mirrors the kernels' `Weights`.
#[repr(C)]
struct Weights {
    convolution: Address,
    decay: Address,
    norm: Address,
}

impl Argument for Weights {}

/// It mirrors the kernels' `Prepared`.
#[repr(C)]
struct Prepared([Address; 4]);

impl Argument for Prepared {}

pub(super) struct DeltaKernels {
    spec: DeltaSpec,
    decode: Kernel,
    /// How many of its blocks for each head the card runs at once.
    decode_blocks: usize,
    convolve: Kernel,
    prepare: Kernel,
    scan: Kernel,
    finish: Kernel,
    prepared: [Buffer; 4],
}

impl DeltaKernels {
    pub(super) fn sources(setup: &Setup, index: usize, target: Target) -> Result<Vec<Source>> {
        let spec = setup.spec.delta[index];
        if [spec.key_size, spec.value_size].iter().any(|size| ![16, 32, 64, 128].contains(size)) {
            return Err(Error::Unsupported(format!(
                "this model's delta heads are {} by {}, and on a GPU each must be 16, 32, 64 or 128: use --device cpu",
                spec.key_size, spec.value_size
            )));
        }
        // A decode keeps its convolution's inputs in shared memory, beside the next matrix.
        if spec.taps > SMALL_CARD_TAPS && spec.key_size * spec.value_size * size_of::<f32>() > target.shared_bytes / 2 {
            return Err(Error::Unsupported(format!(
                "this model's delta layers convolve {} tokens, and this GPU has room for {SMALL_CARD_TAPS}: use --device cpu",
                spec.taps
            )));
        }
        let parts = setup.state_parts(CacheLayer::Delta(index))?;
        let define = |source: Source| {
            source
                .header("delta.cuh", include_str!("delta.cuh"))
                .define("VALUE_HEADS", spec.heads)
                .define("KEY_HEADS", spec.key_heads)
                .define("KEY_SIZE", spec.key_size)
                .define("VALUE_SIZE", spec.value_size)
                .define("TAPS", spec.taps)
                .define("BY_KEY_HEAD", spec.by_key_head)
                .define("UPDATE_ROWS", parts[1].0)
                .define("BACKLOG_ROWS", setup.spec.backlog_rows())
                .define("UPDATES_OFFSET", parts[1].1)
                .define("POSITIONS_OFFSET", parts[2].1)
                .define("INPUT_ROWS", parts[3].0)
                .define("INPUTS_OFFSET", parts[3].1)
                .define_float("NORM_EPS", spec.norm_eps)
        };
        let warpgroup_tiles = target.hopper && spec.key_size.min(spec.value_size) >= PANEL;
        let stages = match target.shared_bytes {
            _ if warpgroup_tiles => 3,
            TWO_STAGE_BYTES.. => 2,
            _ => 1,
        };
        let scan = Source::new("delta_scan.cu", include_str!("scan.cu"))
            .header("scan.cuh", include_str!("scan.cuh"))
            .header("tile.cuh", include_str!("tile.cuh"))
            .header("tile_hopper.cuh", include_str!("tile_hopper.cuh"))
            .define("WARPGROUP_TILES", u8::from(warpgroup_tiles))
            .define("SLICE", spec.value_size.min(SLICE))
            .define("RING_STAGES", stages);
        let chunks = Source::new("delta_chunks.cu", include_str!("chunks.cu")).define("CONVOLVED_ROWS", CONVOLVED_ROWS);
        let decode = Source::new("delta_decode.cu", include_str!("decode.cu"))
            .header("matrix.cuh", include_str!("matrix.cuh"))
            .define("MAX_DECODE_ROWS", MAX_DECODE_ROWS);
        Ok([decode, chunks, scan].map(define).into())
    }

    pub(super) fn scratch(spec: &DeltaSpec, limits: Limits) -> [usize; 4] {
        [2 * spec.channels(), 2 * TILE * spec.heads, 2 * TILE * spec.heads, 4 * spec.heads].map(|row| row * limits.rows)
    }

    pub(super) fn new(core: &Core, spec: DeltaSpec, kernels: &Kernels) -> Result<Self> {
        let [mixed, solved, scores, decays] =
            Self::scratch(&spec, core.setup.limits).map(|bytes| core.stream.zeroed("delta layers", bytes));
        let decode = kernels.get("delta_decode")?;
        Ok(Self {
            spec,
            decode_blocks: (decode.resident_blocks(&core.stream.context)? / spec.heads).max(1),
            decode,
            convolve: kernels.get("convolve_chunks")?,
            prepare: kernels.get("prepare_tiles")?,
            scan: kernels.get("scan_tiles")?,
            finish: kernels.get("finish_chunks")?,
            prepared: [mixed?, solved?, scores?, decays?],
        })
    }

    pub(super) fn run(
        &self,
        core: &Core,
        batch: &Batch,
        layer: usize,
        inputs: &Tensor,
        weights: DeltaWeights<Vector>,
        out: &mut Tensor,
    ) -> Result<()> {
        let (spec, stream, table) = (self.spec, &core.stream, &batch.row_table);
        let (inputs, out, states) =
            (inputs.input(spec.input_width())?, out.output(spec.values())?, core.states(batch, layer)?);
        let weights = Weights {
            convolution: weights.convolution.sized(spec.channels() * spec.taps)?,
            decay: weights.decay.sized(2 * spec.heads)?,
            norm: weights.norm.sized(spec.value_size)?,
        };
        let backlogs = core.backlogs(batch, layer)?;
        let runs = batch.decodes.min(self.decode_blocks).max(batch.decodes.div_ceil(MAX_DECODE_ROWS));
        stream.launch(
            &self.decode,
            [spec.heads, runs, 1],
            &[table, &states, &backlogs, &inputs, &weights, &out, &batch.decodes, &batch.faults],
        )?;

        let prepared = Prepared(self.prepared.each_ref().map(|buffer| buffer.address));
        let ((chunks, chunk_count), (tiles, tile_count)) = (batch.delta.chunks, batch.delta.tiles);
        let (rows, blocks) = (batch.rows - batch.decodes, |width: usize| width.div_ceil(VECTOR * THREADS));
        let grid = [tile_count * (TILE / CONVOLVED_ROWS), blocks(spec.channels()), 1];
        stream.launch(&self.convolve, grid, &[table, &states, &inputs, &weights, &prepared, &tiles])?;
        stream.launch(
            &self.prepare,
            [tile_count, spec.heads, 1],
            &[table, &states, &inputs, &weights, &prepared, &tiles],
        )?;
        let grid = [spec.value_size.div_ceil(SLICE), spec.heads, chunk_count];
        stream.launch(&self.scan, grid, &[table, &states, &backlogs, &prepared, &chunks, &out])?;
        let grid = [rows, blocks(spec.values()), 1];
        stream.launch(&self.finish, grid, &[table, &states, &inputs, &weights, &out, &batch.decodes, &batch.faults])
    }
}
