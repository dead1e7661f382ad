//! What layers declare as a network is put together: their parameters, their cache, and the tensors that they need.

use std::ops::Range;

use baton_kernels::{DeviceSpec, Rank};
use baton_weights::Window;

use crate::parameters::{MatrixId, MatrixParameter, Module, Parameters, VectorId, VectorParameter, VectorPart};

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
    /// Also what a grouped output projection gives, and a shared MLP that runs apart.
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

/// The values of some heads, each of `size`, in a row where they start at `offset`.
pub(crate) fn of_heads(heads: &Range<usize>, size: usize, offset: usize) -> Range<usize> {
    offset + heads.start * size..offset + heads.end * size
}

#[derive(Default)]
pub(crate) struct Builder {
    pub hidden: usize,
    pub norm_eps: f32,
    pub norm_offset: f32,
    /// The layer that is being declared, and what its tensors' names start with.
    pub layer: Option<usize>,
    pub prefix: String,
    pub parameters: Parameters,
    pub device: DeviceSpec,
    pub widths: Activations<usize>,
}

impl Builder {
    pub(crate) fn rank(&self) -> Rank {
        self.device.rank
    }

    pub(crate) fn name(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    pub(crate) fn module(&self, name: &str, rows: usize, columns: usize) -> Module {
        Module {
            name: self.name(name),
            suffix: ".weight",
            rows,
            columns,
            own: Window::whole(rows, columns),
            kernel: None,
        }
    }

    /// Projections of one input, each a name and its rows, stacked into one matrix.
    pub(crate) fn matrix(&mut self, parts: &[(&str, usize)], columns: usize) -> MatrixId {
        self.own_rows(&Vec::from_iter(parts.iter().map(|&(name, rows)| (name, rows, 0..rows))), columns)
    }

    /// Likewise, with only this rank's rows of each.
    pub(crate) fn own_rows(&mut self, parts: &[(&str, usize, Range<usize>)], columns: usize) -> MatrixId {
        widen(&mut self.device.widest_input, columns);
        let mut modules: Vec<Module> = Vec::new();
        for (name, rows, own) in parts.iter().cloned() {
            let module = self.module(name, rows, columns).with_rows(own);
            match modules.last_mut() {
                Some(last) if last.name == module.name && last.own.rows.end == module.own.rows.start => {
                    last.own.rows.end = module.own.rows.end;
                }
                _ => modules.push(module),
            }
        }
        self.push_matrix(modules, false)
    }

    /// A block's last projection, with only this rank's columns. Its result is one term of the tensor ranks' sum.
    pub(crate) fn own_columns(&mut self, name: &str, columns: usize, own: Range<usize>) -> MatrixId {
        widen(&mut self.device.widest_input, own.len());
        self.push_matrix(vec![self.module(name, self.hidden, columns).with_columns(own)], false)
    }

    /// This rank's part of a [`Builder::table`].
    pub(crate) fn own_table(&mut self, module: Module) -> MatrixId {
        self.push_matrix(vec![module], true)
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
        self.own_values(&Vec::from_iter(parts.iter().map(|&(name, shape)| (name, shape, 0..shape.iter().product()))))
    }

    /// Likewise, with only this rank's values of each.
    pub(crate) fn own_values(&mut self, parts: &[(&str, &[usize], Range<usize>)]) -> VectorId {
        let part = |(name, shape, own): &(&str, &[usize], Range<usize>)| VectorPart {
            name: self.name(name),
            shape: shape.to_vec(),
            own: own.clone(),
        };
        let parts = parts.iter().map(part).collect();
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
