//! What layers declare as a network is put together: their parameters, their cache, and the tensors that they need.

use std::ops::Range;

use baton_kernels::DeviceSpec;

use crate::parameters::{MatrixId, MatrixParameter, Module, Parameters, VectorId, VectorParameter};

/// Which of the ranks that share the routed experts this is.
#[derive(Clone, Copy, Debug)]
pub struct Sharding {
    pub rank: usize,
    pub ranks: usize,
}

impl Default for Sharding {
    fn default() -> Self {
        Self { rank: 0, ranks: 1 }
    }
}

impl Sharding {
    /// The routed experts that it holds. No two ranks' shares differ by more than one, and the last rank has the most.
    pub(crate) fn experts(self, experts: usize) -> Range<usize> {
        experts * self.rank / self.ranks..experts * (self.rank + 1) / self.ranks
    }
}

/// Every tensor of a step, or the width of each. They are made once, and used by each layer in turn.
#[derive(Clone, Copy, Default)]
pub struct Activations<T> {
    pub(crate) residual: T,
    /// A block's normalised input, and then its output.
    pub(crate) x: T,
    /// A block's first projection.
    pub(crate) projected: T,
    /// What a block's last projection reads. Before that, the query latent.
    pub(crate) inner: T,
    /// Also what a grouped output projection gives.
    pub(crate) queries: T,
    /// An indexer's inputs, or the gate of a shared MLP.
    pub(crate) index: T,
    pub(crate) index_queries: T,
    /// What the last pass that reached a head leaves for the draft layer, already through that layer's norm.
    pub(crate) states: T,
}

impl Activations<usize> {
    /// Calls `tensor` with each width. What a model has no use for is one column wide.
    pub fn allocate<T, E>(&self, mut tensor: impl FnMut(usize) -> Result<T, E>) -> Result<Activations<T>, E> {
        let mut tensor = |width: usize| tensor(width.max(1));
        Ok(Activations {
            residual: tensor(self.residual)?,
            x: tensor(self.x)?,
            projected: tensor(self.projected)?,
            inner: tensor(self.inner)?,
            queries: tensor(self.queries)?,
            index: tensor(self.index)?,
            index_queries: tensor(self.index_queries)?,
            states: tensor(self.states)?,
        })
    }
}

pub(crate) fn widen(width: &mut usize, needed: usize) {
    *width = needed.max(*width);
}

#[derive(Default)]
pub(crate) struct Builder {
    pub hidden: usize,
    pub norm_eps: f32,
    pub norm_offset: f32,
    pub sharding: Sharding,
    /// The layer that is being declared, and what its tensors' names start with.
    pub layer: Option<usize>,
    pub prefix: String,
    pub parameters: Parameters,
    pub device: DeviceSpec,
    pub widths: Activations<usize>,
}

impl Builder {
    pub(crate) fn name(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    pub(crate) fn module(&self, name: &str, rows: usize, columns: usize) -> Module {
        Module { name: self.name(name), suffix: ".weight", rows, columns, kernel: None }
    }

    /// Projections of one input, each a name and its rows, stacked into one matrix.
    pub(crate) fn matrix(&mut self, parts: &[(&str, usize)], columns: usize) -> MatrixId {
        widen(&mut self.device.widest_input, columns);
        let parts = parts.iter().map(|&(name, rows)| self.module(name, rows, columns)).collect();
        self.push_matrix(parts, false)
    }

    /// A matrix that is read by rows or by columns, and so is not kept quantised on a GPU.
    pub(crate) fn table(&mut self, name: &str, rows: usize, columns: usize) -> MatrixId {
        self.push_matrix(vec![self.module(name, rows, columns)], true)
    }

    /// Likewise, for a tensor whose name does not end in `.weight`.
    pub(crate) fn bare_table(&mut self, name: &str, rows: usize, columns: usize) -> MatrixId {
        self.push_matrix(vec![Module { suffix: "", ..self.module(name, rows, columns) }], true)
    }

    /// A convolution whose stride is its size, as a matrix.
    pub(crate) fn convolution(&mut self, name: &str, rows: usize, kernel: Vec<usize>) -> MatrixId {
        let module = self.module(name, rows, kernel.iter().product());
        self.push_matrix(vec![Module { kernel: Some(kernel), ..module }], true)
    }

    fn push_matrix(&mut self, parts: Vec<Module>, in_floats: bool) -> MatrixId {
        self.parameters.matrices.push(MatrixParameter { layer: self.layer, parts, in_floats });
        MatrixId(self.parameters.matrices.len() - 1)
    }

    pub(crate) fn vector(&mut self, name: &str, len: usize) -> VectorId {
        self.joined_vector(&[(name, &[len])])
    }

    /// Tensors, each a name and its shape, laid end to end.
    pub(crate) fn joined_vector(&mut self, parts: &[(&str, &[usize])]) -> VectorId {
        let parts = parts.iter().map(|&(name, shape)| (self.name(name), shape.to_vec())).collect();
        self.parameters.vectors.push(VectorParameter { parts, offset: 0.0, scale: 1.0 });
        VectorId(self.parameters.vectors.len() - 1)
    }

    /// The weight of an RMSNorm over whole rows.
    pub(crate) fn norm(&mut self, name: &str, len: usize) -> VectorId {
        widen(&mut self.device.widest_norm, len);
        self.head_norm(name, len)
    }

    /// The weight of one over each head.
    pub(crate) fn head_norm(&mut self, name: &str, len: usize) -> VectorId {
        let norm = self.vector(&format!("{name}.weight"), len);
        self.parameters.vectors[norm.0].offset = self.norm_offset;
        norm
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_expert_has_one_rank_and_the_last_rank_has_the_most() {
        for (experts, ranks) in (1..=20usize).flat_map(|experts| (1..=experts).map(move |ranks| (experts, ranks))) {
            let shares = Vec::from_iter((0..ranks).map(|rank| Sharding { rank, ranks }.experts(experts)));
            assert!(shares.iter().cloned().flatten().eq(0..experts));
            assert!(shares.iter().all(|share| (1..=shares[ranks - 1].len()).contains(&share.len())));
        }
    }
}
