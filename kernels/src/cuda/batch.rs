//! Where a step's tables lie in device memory.

use std::ops::Range;

use bytes::Bytes;

use super::driver::Address;

#[derive(Clone)]
pub struct Batch {
    /// Padding included.
    pub(super) rows: usize,
    /// The leading rows that are decodes, padding included.
    pub(super) decodes: usize,
    /// This rank's rows, if tensor ranks divide them between the norms.
    pub(super) own_rows: Option<Range<usize>>,
    /// If no replica of several has a chunk, the rows that each is padded to.
    pub(super) padded_to: Option<usize>,
    /// A `Row` for each row.
    pub(super) row_table: Address,
    /// [`Pass::sources`](crate::Pass::sources), one for each row.
    pub(super) sources: Address,
    /// With M-RoPE, each row's time, height and width. Otherwise 0.
    pub(super) rotary: Address,
    /// Those that the step brings, each with its first row. Such a step is never recorded.
    pub(super) embeddings: Vec<(usize, Bytes)>,
    /// A `Run` for each row, if the model has state.
    pub(super) runs: Address,
    pub(super) delta: DeltaPlan,
    /// Every sequence's pages. `Row::pages` says where its own start.
    pub(super) page_table: Address,
    /// Holds the address of a flag for each row, in host memory, which a kernel sets if the row is not finite.
    pub(super) faults: Address,
    /// The sampled tokens that rows may carry.
    pub(super) drawn: Address,
    /// One for each attention spec.
    pub(super) attention: Vec<AttentionPlan>,
}

impl Batch {
    pub(super) fn without_chunks(&self) -> Option<Self> {
        if self.rows == self.decodes {
            return None;
        }
        let mut batch = Self { rows: self.decodes, delta: DeltaPlan::default(), ..self.clone() };
        batch.attention.iter_mut().for_each(|plan| (plan.passes, plan.widened) = (Vec::new(), None));
        Some(batch)
    }
}

/// The step's chunks, as delta layers take them. Each table holds first rows, and comes with its length.
#[derive(Clone, Default)]
pub(super) struct DeltaPlan {
    pub(super) chunks: (Address, usize),
    /// A *tile* is the part of a chunk that lies in one page.
    pub(super) tiles: (Address, usize),
}

/// How one attention spec divides a step. `attention/plan.rs` describes the tables.
#[derive(Clone)]
pub(super) struct AttentionPlan {
    pub(super) splits: Splits,
    pub(super) passes: Vec<KeyPass>,
    pub(super) segments: Address,
    /// Whether the chunks of sparse attention take those passes too.
    pub(super) masked: bool,
    /// If not, whether they attend to a copy of their pages.
    pub(super) widened: Option<WidenedPages>,
}

/// `attention/sparse/widen.rs` describes it.
#[derive(Clone)]
pub(super) struct WidenedPages {
    /// The chunks' part of the step's page table.
    pub(super) pages: Range<usize>,
    /// Stands in for that table, and names the pages of the copy. Only that part of it exists.
    pub(super) page_table: Address,
}

/// The pieces that the decodes' contexts are cut into.
#[derive(Clone)]
pub(super) struct Splits {
    pub(super) block_starts: Address,
    pub(super) row_starts: Address,
    pub(super) pieces: Address,
}

/// Segments whose keys fit in the room together. No two are of one sequence.
#[derive(Clone)]
pub(super) struct KeyPass {
    pub(super) segments: Range<usize>,
    /// Padding included.
    pub(super) keys: usize,
    pub(super) query_tiles: usize,
}
