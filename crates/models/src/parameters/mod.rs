//! The list of a network's parameters. Layers declare each once, and loading and the memory plan both read the list.

mod experts;

use std::ops::{Index, Range};

use baton_checkpoint::{Checkpoint, Weights};
use baton_kernels::{Device, MoeSpec};
use baton_weights::{Dtype, Values, Weight, Window};

pub(crate) use self::experts::{ExpertNames, ExpertsParameter};

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error(transparent)]
    Checkpoint(#[from] baton_checkpoint::Error),
    #[error(transparent)]
    Device(#[from] baton_kernels::Error),
}

#[derive(Default)]
pub struct Parameters {
    pub(crate) matrices: Vec<MatrixParameter>,
    pub(crate) vectors: Vec<VectorParameter>,
    pub(crate) experts: Vec<ExpertsParameter>,
}

/// Places in those lists, and in [`Loaded`].
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct MatrixId(pub usize);
#[derive(Clone, Copy)]
pub(crate) struct VectorId(pub usize);
#[derive(Clone, Copy)]
pub(crate) struct ExpertsId(pub usize);

/// A matrix of the checkpoint, by its full name without the suffix.
#[derive(Clone)]
pub(crate) struct Module {
    pub name: String,
    pub suffix: &'static str,
    pub rows: usize,
    pub columns: usize,
    /// The part that this rank holds.
    pub own: Window,
    /// For a convolution, the sides that its columns are stored as.
    pub kernel: Option<Vec<usize>>,
}

#[derive(Clone)]
pub(crate) struct MatrixParameter {
    /// `None` for the embedding table and the head.
    pub layer: Option<usize>,
    /// They are stacked, so that projections of one input take one product.
    pub parts: Vec<Module>,
    /// Whether it is read other than by [`Device::linear`], which a GPU can do only with floats.
    pub in_floats: bool,
}

#[derive(Clone)]
pub(crate) struct VectorParameter {
    /// They are laid end to end, and each value `w` becomes `(w + offset) * scale`.
    pub parts: Vec<VectorPart>,
    pub offset: f32,
    pub scale: f32,
}

#[derive(Clone)]
pub(crate) struct VectorPart {
    pub name: String,
    pub shape: Vec<usize>,
    /// The values that this rank holds.
    pub own: Range<usize>,
}

/// The parameters on a device.
pub struct Loaded<D: Device> {
    matrices: Vec<D::Matrix>,
    vectors: Vec<D::Vector>,
    experts: Vec<D::Experts>,
}

impl Module {
    pub(crate) fn with_rows(mut self, rows: Range<usize>) -> Self {
        self.own.rows = rows;
        self
    }

    pub(crate) fn with_columns(mut self, columns: Range<usize>) -> Self {
        self.own.columns = columns;
        self
    }

    fn read(&self, weights: &Weights) -> Result<Weight, baton_checkpoint::Error> {
        let (name, rows, columns) = (format!("{}{}", self.name, self.suffix), self.rows, self.columns);
        match &self.kernel {
            Some(sides) => Ok(Weight { rows, columns, ..weights.flat(&name, &[&[rows], &sides[..]].concat())? }),
            None => weights.matrix_window(&name, [rows, columns], &self.own),
        }
    }

    fn values(&self) -> usize {
        self.own.values()
    }

    fn gpu_bytes(&self, checkpoint: &Checkpoint) -> usize {
        match checkpoint.matrix_size(&self.name, self.rows, self.columns).scheme {
            Some(scheme) if scheme.can_slice(self.columns, &self.own) => {
                scheme.packed_bytes(self.own.rows.len(), self.own.columns.len())
            }
            _ => 2 * self.values(),
        }
    }
}

impl MatrixParameter {
    fn gpu_bytes(&self, checkpoint: &Checkpoint) -> usize {
        self.parts.iter().map(|part| if self.in_floats { 2 * part.values() } else { part.gpu_bytes(checkpoint) }).sum()
    }
}

impl VectorParameter {
    fn read(&self, weights: &Weights) -> Result<Weight, baton_checkpoint::Error> {
        let mut bytes = Vec::new();
        for VectorPart { name, shape, own } in &self.parts {
            let part = weights.flat(name, shape)?;
            bytes.extend(own.clone().flat_map(|index| ((part.value(index) + self.offset) * self.scale).to_le_bytes()));
        }
        Ok(Weight {
            rows: 1,
            columns: bytes.len() / 4,
            values: Values::Stored { dtype: Dtype::F32, bytes: bytes.into() },
        })
    }
}

impl Parameters {
    /// The vectors go first. They are small, so a checkpoint that lacks a layer is found out at once.
    pub fn load<D: Device>(&self, device: &mut D, weights: &Weights) -> Result<Loaded<D>, LoadError> {
        let mut loaded = Loaded { matrices: Vec::new(), vectors: Vec::new(), experts: Vec::new() };
        for vector in &self.vectors {
            loaded.vectors.push(device.load_vector(&vector.read(weights)?)?);
        }
        for matrix in &self.matrices {
            let parts = matrix.parts.iter().map(|part| part.read(weights)).collect::<Result<Vec<_>, _>>()?;
            loaded.matrices.push(if matrix.in_floats {
                device.load_floats(&parts[0])?
            } else {
                device.load_matrix(&parts)?
            });
        }
        for experts in &self.experts {
            loaded.experts.push(device.load_experts(&experts.read(weights)?)?);
        }
        Ok(loaded)
    }

    /// Asks for what [`Self::load`] would, in the same order, and keeps nothing.
    pub fn visit(&self, weights: &Weights) -> Result<(), baton_checkpoint::Error> {
        self.vectors.iter().try_for_each(|vector| vector.read(weights).map(drop))?;
        self.matrices.iter().flat_map(|matrix| &matrix.parts).try_for_each(|part| part.read(weights).map(drop))?;
        self.experts.iter().try_for_each(|experts| experts.read(weights).map(drop))
    }

    /// What the matrices take on a GPU. Vectors are too small to count.
    pub fn gpu_bytes(&self, checkpoint: &Checkpoint) -> usize {
        let experts =
            self.experts.iter().map(|experts| experts.gpu_bytes(checkpoint)).map(|(routed, rest)| routed + rest);
        self.matrices.iter().map(|matrix| matrix.gpu_bytes(checkpoint)).chain(experts).sum()
    }

    /// The bytes of the routed experts that a step of `rows` is expected not to touch, if each row picks at random.
    pub fn untouched_bytes(&self, checkpoint: &Checkpoint, rows: usize) -> f64 {
        let untouched = |experts: &ExpertsParameter| {
            let passed_over = 1.0 - experts.spec.active as f64 / experts.spec.experts as f64;
            experts.gpu_bytes(checkpoint).0 as f64 * passed_over.powi(rows as i32)
        };
        self.experts.iter().map(untouched).sum()
    }

    /// The weights that this rank multiplies by in the first `layers`, for one token of each of its group's `replicas`.
    pub fn multiplied(&self, layers: usize, replicas: usize) -> usize {
        let matrices = self.matrices.iter().filter(|matrix| matrix.layer.is_some_and(|layer| layer < layers));
        let experts = self.experts.iter().filter(|experts| experts.layer < layers);
        let experts = experts.map(|ExpertsParameter { spec: moe, held, .. }| {
            let expert = 3 * moe.width * moe.hidden;
            expert * moe.active * replicas * held.len() / moe.experts + expert * moe.shared + moe.hidden * moe.experts
        });
        matrices.flat_map(|matrix| &matrix.parts).map(Module::values).chain(experts).sum()
    }

    /// Each layer of experts, and how many routed ones this rank has room for.
    pub fn held_experts(&self) -> impl Iterator<Item = (MoeSpec, usize)> {
        self.experts.iter().map(|experts| (experts.spec, experts.held.len() + experts.spares))
    }
}

type Parts<'a, D> = (&'a [<D as Device>::Matrix], &'a [<D as Device>::Vector], &'a [<D as Device>::Experts]);

impl<D: Device> Loaded<D> {
    /// Everything that the device holds of the weights.
    pub fn parts(&self) -> Parts<'_, D> {
        let Self { matrices, vectors, experts } = self;
        (matrices, vectors, experts)
    }

    /// Layer by layer.
    pub fn experts_mut(&mut self) -> &mut [D::Experts] {
        &mut self.experts
    }

    /// Takes away the last matrices and vectors, as many as `tail` has.
    pub(crate) fn split_off(&mut self, tail: &Parameters) -> Self {
        Self {
            matrices: self.matrices.split_off(self.matrices.len() - tail.matrices.len()),
            vectors: self.vectors.split_off(self.vectors.len() - tail.vectors.len()),
            experts: Vec::new(),
        }
    }
}

impl<D: Device> Index<MatrixId> for Loaded<D> {
    type Output = D::Matrix;

    fn index(&self, id: MatrixId) -> &D::Matrix {
        &self.matrices[id.0]
    }
}

impl<D: Device> Index<VectorId> for Loaded<D> {
    type Output = D::Vector;

    fn index(&self, id: VectorId) -> &D::Vector {
        &self.vectors[id.0]
    }
}

impl<D: Device> Index<ExpertsId> for Loaded<D> {
    type Output = D::Experts;

    fn index(&self, id: ExpertsId) -> &D::Experts {
        &self.experts[id.0]
    }
}
