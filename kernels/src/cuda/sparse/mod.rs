//! Sparse attention: an indexer picks the tokens that each query attends to.

use baton_geometry::Indexer;

use super::{
    Batch, Core,
    compile::{Source, Target},
    driver::Kernels,
    setup::Setup,
    tensor::{Matrix, Tensor, Vector},
};
use crate::{Error, Result, SparseQueries};

pub(super) struct Sparse;

fn refuse<T>() -> Result<T> {
    Err(Error::Unsupported("sparse attention does not run on a GPU: use --device cpu".into()))
}

impl Sparse {
    pub(super) fn sources(_: &Setup, _: Indexer, _: Target) -> Result<Vec<Source>> {
        refuse()
    }

    /// The size of each buffer that `new` allocates.
    pub(super) fn scratch(_: &Setup, _: Indexer) -> Vec<usize> {
        Vec::new()
    }

    pub(super) fn new(_: &Core, _: Indexer, _: &Kernels) -> Result<Self> {
        refuse()
    }

    pub(super) fn store_index_key(
        &self,
        _: &mut Core,
        _: &Batch,
        _: usize,
        _: &Tensor,
        _: &Vector,
        _: &Vector,
    ) -> Result<()> {
        refuse()
    }

    pub(super) fn attend(
        &self,
        _: &mut Core,
        _: &Batch,
        _: usize,
        _: SparseQueries<'_, Tensor>,
        _: &Matrix,
        _: &mut Tensor,
    ) -> Result<()> {
        refuse()
    }
}
