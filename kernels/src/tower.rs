//! The operations of a vision tower. They run beside a device's steps, on threads or a stream of their own.

use crate::Result;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TowerSpec {
    pub heads: usize,
    pub head_size: usize,
    /// The most that one frame has.
    pub patches: usize,
    pub norm_eps: f32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Gelu {
    Exact,
    Tanh,
}

/// Four rows of a table, each with its weight.
pub type Taps = [(u32, f32); 4];

/// Each operation works on the first `rows` of its tensors, and gives its output the width that it needs.
pub trait TowerDevice: Send + 'static {
    type Matrix;
    type Vector;
    type Tensor: Send;

    fn tensor(&mut self, rows: usize, width: usize) -> Result<Self::Tensor>;

    /// Starts a frame: `out` = these rows of `width` values.
    fn write(&mut self, values: &[f32], width: usize, out: &mut Self::Tensor) -> Result<()>;

    /// Waits for all operations, and appends the rows of `x` in little-endian float32.
    fn read(&mut self, rows: usize, x: &Self::Tensor, into: &mut Vec<u8>) -> Result<()>;

    /// Adds to each row of `x` the weighted sum of its taps.
    fn add_positions(&mut self, taps: &[Taps], table: &Self::Matrix, x: &mut Self::Tensor) -> Result<()>;

    /// Takes the cosine and sine of each pair of a head, for each patch. With none, nothing is rotated.
    fn set_rope(&mut self, cos_sin: Vec<[f32; 2]>) -> Result<()>;

    /// `out = gelu(x Wᵀ + bias)`, with whichever of the two there are.
    fn linear(
        &mut self,
        rows: usize,
        x: &Self::Tensor,
        w: &Self::Matrix,
        bias: Option<&Self::Vector>,
        gelu: Option<Gelu>,
        out: &mut Self::Tensor,
    ) -> Result<()>;

    /// `sum += x`.
    fn add(&mut self, rows: usize, x: &Self::Tensor, sum: &mut Self::Tensor) -> Result<()>;

    /// A LayerNorm, by its weight and its bias.
    fn norm(&mut self, rows: usize, x: &Self::Tensor, by: [&Self::Vector; 2], out: &mut Self::Tensor) -> Result<()>;

    /// Rotates the queries and keys of `[queries | keys | values]` by halves, and has every row attend to all.
    fn attend(&mut self, rows: usize, qkv: &mut Self::Tensor, out: &mut Self::Tensor) -> Result<()>;

    /// Lays each `count` rows of `x` end to end.
    fn join(&mut self, rows: usize, count: usize, x: &Self::Tensor, out: &mut Self::Tensor) -> Result<()>;
}
