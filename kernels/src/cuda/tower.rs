//! A vision tower's operations, on a stream of their own. All memory is taken at the start, since freeing any would
//! make the steps wait.

use super::{
    blas,
    compile::{self, Source, Target},
    core::Core,
    dense::Dense,
    driver::{self, Buffer, Kernel, Kernels, Stream},
    matrix::Matrix,
    product::Product,
    setup::require,
    tensor::{Tensor, VECTOR, Vector, padded, to_bf16},
};
use crate::{Error, Gelu, Result, Taps, TowerDevice, TowerSpec};

/// As in `tower.cu`.
const THREADS: usize = 256;
const TILE: usize = 64;
const HEAD_SIZE_MAX: usize = 128;

pub struct Tower {
    spec: TowerSpec,
    stream: Stream,
    dense: Dense,
    add_positions: Kernel,
    finish_linear: Kernel,
    add: Kernel,
    join: Kernel,
    norm: Kernel,
    rotate: Kernel,
    attend: Kernel,
    taps: Buffer,
    cos_sin: Buffer,
    has_rope: bool,
}

/// A thread for each vector of each row.
fn grid(rows: usize, width: usize) -> [usize; 3] {
    [rows, width.div_ceil(VECTOR * THREADS), 1]
}

impl Tower {
    /// Its cubins. It takes NVRTC, but no GPU.
    pub fn compile(TowerSpec { heads, head_size, .. }: TowerSpec, target: Target) -> Result<Vec<Vec<u8>>> {
        require("vision head size", head_size, VECTOR, HEAD_SIZE_MAX)?;
        require("vision hidden size", heads * head_size, VECTOR, VECTOR * THREADS)?;
        let own = Source::new("tower.cu", include_str!("tower.cu"))
            .define("TOWER_HEADS", heads)
            .define("HEAD_SIZE", head_size)
            .define_float("SOFTMAX_SCALE", (head_size as f32).sqrt().recip());
        compile::compile(&[own, Dense::source()], target)
    }

    /// The most memory that it takes beside its weights and its tensors.
    pub fn scratch_bytes(spec: TowerSpec) -> usize {
        driver::footprint(Self::tables(spec).into_iter().chain([blas::WORKSPACE_BYTES]))
    }

    fn tables(spec: TowerSpec) -> [usize; 2] {
        [size_of::<Taps>(), 4 * spec.head_size].map(|bytes| bytes * spec.patches)
    }

    pub(super) fn new(core: &Core, spec: TowerSpec) -> Result<Self> {
        let context = &core.stream.context;
        context.bind()?;
        let kernels = Kernels::load(context, Self::compile(spec, core.target)?)?;
        let stream = Stream::patient(context)?;
        let [taps, cos_sin] = Self::tables(spec).map(|bytes| stream.zeroed("a vision tower's tables", bytes));
        Ok(Self {
            spec,
            dense: Dense::new(&stream, &kernels, false)?,
            stream,
            add_positions: kernels.get("add_positions")?,
            finish_linear: kernels.get("finish_linear")?,
            add: kernels.get("add_rows")?,
            join: kernels.get("join_rows")?,
            norm: kernels.get("layer_norm")?,
            rotate: kernels.get("rotate_patches")?,
            attend: kernels.get("attend_patches")?,
            taps: taps?,
            cos_sin: cos_sin?,
            has_rope: false,
        })
    }

    fn width(&self) -> usize {
        self.spec.heads * self.spec.head_size
    }

    fn upload(&self, to: &Buffer, bytes: &[u8]) -> Result<()> {
        if bytes.len() > to.bytes {
            return Err(Error::Unsupported("a frame has more patches than the tower was set up for".into()));
        }
        self.stream.upload(to.address, bytes)
    }
}

impl TowerDevice for Tower {
    type Matrix = Matrix;
    type Vector = Vector;
    type Tensor = Tensor;

    fn tensor(&mut self, rows: usize, width: usize) -> Result<Tensor> {
        let buffer = self.stream.zeroed("a vision tower's activations", 2 * rows * padded(width))?;
        Ok(Tensor::new(buffer, width))
    }

    fn write(&mut self, values: &[f32], width: usize, out: &mut Tensor) -> Result<()> {
        // Each frame may run on another thread.
        self.stream.context.bind()?;
        require("patch", width, VECTOR, usize::MAX)?;
        out.output(width)?;
        self.upload(&out.buffer, &to_bf16(values.iter().copied()))
    }

    fn read(&mut self, rows: usize, x: &Tensor, into: &mut Vec<u8>) -> Result<()> {
        let mut bytes = vec![0; 2 * rows * x.width];
        self.stream.download(x.buffer.address, &mut bytes)?;
        into.extend(bytes.as_chunks().0.iter().flat_map(|&[low, high]| [0, 0, low, high]));
        Ok(())
    }

    fn add_positions(&mut self, taps: &[Taps], table: &Matrix, x: &mut Tensor) -> Result<()> {
        let words = taps.iter().flatten().flat_map(|&(row, weight)| [row, weight.to_bits()]);
        self.upload(&self.taps, &Vec::from_iter(words.flat_map(u32::to_le_bytes)))?;
        let (x, table) = (x.input(self.width())?, table.plain()?.view());
        self.stream.launch(&self.add_positions, grid(taps.len(), self.width()), &[&x, &table, &self.taps.address])
    }

    fn set_rope(&mut self, cos_sin: Vec<[f32; 2]>) -> Result<()> {
        self.has_rope = !cos_sin.is_empty();
        if !self.has_rope {
            return Ok(());
        }
        self.upload(&self.cos_sin, &Vec::from_iter(cos_sin.into_iter().flatten().flat_map(f32::to_le_bytes)))
    }

    fn linear(
        &mut self,
        rows: usize,
        x: &Tensor,
        w: &Matrix,
        bias: Option<&Vector>,
        gelu: Option<Gelu>,
        out: &mut Tensor,
    ) -> Result<()> {
        let w = w.plain().map_err(|_| Error::Unsupported("on a GPU this vision tower cannot be quantised".into()))?;
        require("vision width", w.rows, VECTOR, usize::MAX)?;
        let (out, bias) = (out.output(w.rows)?, bias.map_or(Ok(0), |bias| bias.sized(w.rows))?);
        self.dense.multiply(&self.stream, &Product::new(rows, x.input(w.columns)?, w, out))?;
        let gelu: usize = match gelu {
            None => 0,
            Some(Gelu::Exact) => 1,
            Some(Gelu::Tanh) => 2,
        };
        self.stream.launch(&self.finish_linear, grid(rows, w.rows), &[&out, &bias, &gelu, &w.rows])
    }

    fn add(&mut self, rows: usize, x: &Tensor, sum: &mut Tensor) -> Result<()> {
        let width = self.width();
        self.stream.launch(&self.add, grid(rows, width), &[&x.input(width)?, &sum.input(width)?])
    }

    fn norm(&mut self, rows: usize, x: &Tensor, [weight, bias]: [&Vector; 2], out: &mut Tensor) -> Result<()> {
        let width = self.width();
        let (x, weight, bias, out) = (x.input(width)?, weight.sized(width)?, bias.sized(width)?, out.output(width)?);
        self.stream.launch(&self.norm, [rows, 1, 1], &[&x, &weight, &bias, &out, &self.spec.norm_eps])
    }

    fn attend(&mut self, rows: usize, qkv: &mut Tensor, out: &mut Tensor) -> Result<()> {
        let width = self.width();
        let (qkv, out) = (qkv.input(3 * width)?, out.output(width)?);
        if self.has_rope {
            self.stream.launch(&self.rotate, [rows, width.div_ceil(THREADS), 1], &[&qkv, &self.cos_sin.address])?;
        }
        self.stream.launch(&self.attend, [rows.div_ceil(TILE), self.spec.heads, 1], &[&qkv, &out, &rows])
    }

    fn join(&mut self, rows: usize, count: usize, x: &Tensor, out: &mut Tensor) -> Result<()> {
        let width = self.width();
        self.stream.launch(&self.join, grid(rows, width), &[&x.input(width)?, &out.output(count * width)?, &count])
    }
}
