//! The specs and operands of the layers that hybrid models add to attention.

use baton_pages::PAGE_TOKENS;

use crate::Rope;

/// A gated delta layer. Each value head has a matrix `S`, of key size by value size, and each token does this to it:
///
/// ```text
/// q, k, v = silu(a short causal convolution of the inputs), and q and k are scaled to unit length
/// α = exp(-exp(A_log) softplus(a + dt_bias))        β = sigmoid(b)
/// d = β (v - α Sᵀk)        S = α S + k dᵀ        result = RMSNorm(Sᵀq / sqrt(key size)) silu(z)
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DeltaSpec {
    /// Value head `h` reads key head `h / (heads / key_heads)`.
    pub heads: usize,
    pub key_heads: usize,
    pub key_size: usize,
    pub value_size: usize,
    /// The tokens that the convolution spans.
    pub taps: usize,
    /// A row of inputs is `[q | k | v | z | b | a]`. With this, each key head has its own `[q | k | v | z]` in turn,
    /// and then each has its `[b | a]`.
    pub by_key_head: bool,
    pub norm_eps: f32,
}

impl DeltaSpec {
    /// Those of the convolution: all queries, all keys and all values.
    pub fn channels(&self) -> usize {
        2 * self.key_heads * self.key_size + self.values()
    }

    pub fn values(&self) -> usize {
        self.heads * self.value_size
    }

    pub fn input_width(&self) -> usize {
        self.channels() + self.values() + 2 * self.heads
    }

    /// The floats of one head's update: `k`, `d`, and `α` padded to 16 bytes.
    pub(crate) fn update_len(&self) -> usize {
        self.key_size + self.value_size + 4
    }
}

pub struct DeltaWeights<'a, Vector> {
    /// Each channel's taps, the oldest token's first.
    pub convolution: &'a Vector,
    /// `[A_log | dt_bias]`.
    pub decay: &'a Vector,
    pub norm: &'a Vector,
}

/// Attention over a window of recent rows and over compressed ones, in one softmax with a sink. One row is both the key
/// and the value of every head. Rope turns the **last** values of a row, a query and, backwards, a result.
#[derive(Clone, Debug, PartialEq)]
pub struct CompressedSpec {
    pub heads: usize,
    pub head_size: usize,
    pub window: usize,
    pub rope: Rope,
    pub norm_eps: f32,
    /// With none there is only the window.
    pub compressor: Option<Compressor>,
    /// With none, a query reads every compressed row.
    pub indexer: Option<RowIndexer>,
}

/// Makes a row of every `ratio` tokens: for each channel, their `u` weighted by a softmax of their `g`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Compressor {
    /// It divides a page's tokens, or is a multiple of them.
    pub ratio: usize,
    pub size: usize,
    /// Whether the group before takes part too. `u` and `g` are then twice as wide, and their first half is for that.
    pub overlaps: bool,
}

impl Compressor {
    /// That of `u`, and that of `g`.
    pub fn width(self) -> usize {
        self.size * if self.overlaps { 2 } else { 1 }
    }

    /// The tokens that make one row.
    pub(crate) fn span(self) -> usize {
        self.ratio * if self.overlaps { 2 } else { 1 }
    }

    /// A row lies in the page of its last token. A page in which none ends has one row of zeros.
    pub(crate) fn page_rows(self) -> usize {
        PAGE_TOKENS.div_ceil(self.ratio)
    }
}

/// Ranks the compressed rows, by keys that a second compressor makes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RowIndexer {
    pub heads: usize,
    pub keys: Compressor,
    pub top_k: usize,
}

impl CompressedSpec {
    /// That of the rows, and then that of the index keys.
    pub fn compressors(&self) -> impl Iterator<Item = Compressor> + use<> {
        self.compressor.into_iter().chain(self.indexer.map(|indexer| indexer.keys))
    }

    pub fn input_width(&self) -> usize {
        let compressed: usize = self.compressors().map(|compressor| 2 * compressor.width()).sum();
        self.head_size + compressed + self.indexer.map_or(0, |indexer| indexer.heads)
    }

    pub(crate) fn rotated(&self) -> usize {
        2 * self.rope.frequencies.len()
    }
}

pub struct CompressedOperands<'a, Tensor, Vector> {
    /// Its **last** columns are the window row, each compressor's `[u | g]`, and a weight for each index head.
    pub projected: &'a Tensor,
    /// Neither is normalised or rotated yet, and both may be overwritten.
    pub queries: &'a mut Tensor,
    pub index_queries: &'a mut Tensor,
    pub window_norm: &'a Vector,
    pub sinks: &'a Vector,
    /// For each compressor, its norm and then what is added to `g` at each place in a group.
    pub compressors: &'a [&'a Vector],
}

/// A residual of several streams. A block reads a weighted sum of them. Its result is added to each with a weight, as
/// they are mixed by a matrix whose rows and columns each add up to 1. All those weights depend on the streams.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StreamsSpec {
    pub count: usize,
    pub width: usize,
    pub norm_eps: f32,
    /// Keeps weights and divisors above zero.
    pub eps: f32,
    /// How often the mixing matrix is normalised.
    pub iterations: usize,
}

impl StreamsSpec {
    /// The logits of a block: for reading, for adding, and for mixing. The head has only the first.
    pub fn logits(self) -> usize {
        self.count * (2 + self.count)
    }
}

pub struct StreamWeights<'a, Matrix, Vector> {
    /// Makes the logits from the normalised streams.
    pub logits: &'a Matrix,
    /// A bias for each logit, and then a scale for each kind of them.
    pub constants: &'a Vector,
    pub norm: &'a Vector,
}
