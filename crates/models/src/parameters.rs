//! The list of a network's parameters. Layers declare each once, and loading and the memory plan both read the list.

use std::ops::{Index, Range};

use baton_checkpoint::{Checkpoint, Weights};
use baton_kernels::{Device, Mlp, MoeSpec, MoeWeights};
use baton_weights::{Dtype, Values, Weight};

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

/// A matrix of the checkpoint, by its full name without `.weight`.
#[derive(Clone)]
pub(crate) struct Module {
    pub name: String,
    pub rows: usize,
    pub columns: usize,
}

pub(crate) struct MatrixParameter {
    /// `None` for the embedding table and the head.
    pub layer: Option<usize>,
    /// They are stacked, so that projections of one input take one product.
    pub parts: Vec<Module>,
    /// Whether it is read other than by [`Device::linear`], which a GPU can do only with floats.
    pub in_floats: bool,
}

pub(crate) struct VectorParameter {
    /// Names and lengths. They are laid end to end, and multiplied by `scale`.
    pub parts: Vec<(String, usize)>,
    pub scale: f32,
}

pub(crate) struct ExpertsParameter {
    pub layer: usize,
    pub spec: MoeSpec,
    pub router: Module,
    pub bias: Option<String>,
    /// The routed experts that this rank holds.
    pub held: Range<usize>,
    /// What their names start with.
    pub block: String,
    pub names: ExpertNames,
    /// Gate, up and down.
    pub shared: Option<[Module; 3]>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ExpertNames {
    /// Gate, up and down, each under `experts.N`.
    Separate([&'static str; 3]),
    /// Two tensors for all experts: each one's gate above its up, and each one's down.
    Stacked([&'static str; 2]),
}

/// How transformers holds experts in memory, and sometimes saves them.
const FUSED: [&str; 2] = ["experts.gate_up_proj", "experts.down_proj"];

/// The parameters on a device.
pub struct Loaded<D: Device> {
    matrices: Vec<D::Matrix>,
    vectors: Vec<D::Vector>,
    experts: Vec<D::Experts>,
}

impl Module {
    fn read(&self, weights: &Weights) -> Result<Weight, baton_checkpoint::Error> {
        weights.matrix(&format!("{}.weight", self.name), self.rows, self.columns)
    }

    fn values(&self) -> usize {
        self.rows * self.columns
    }

    fn gpu_bytes(&self, checkpoint: &Checkpoint) -> usize {
        checkpoint.matrix_size(&self.name, self.rows, self.columns).bytes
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
        for (name, len) in &self.parts {
            let part = weights.vector(name, *len)?;
            bytes.extend((0..*len).flat_map(|index| (self.scale * part.value(index)).to_le_bytes()));
        }
        Ok(Weight {
            rows: 1,
            columns: bytes.len() / 4,
            values: Values::Stored { dtype: Dtype::F32, bytes: bytes.into() },
        })
    }
}

impl ExpertsParameter {
    fn modules(&self, expert: usize, [gate, up, down]: [&str; 3]) -> [Module; 3] {
        let MoeSpec { hidden, width, .. } = self.spec;
        let module =
            |name, rows, columns| Module { name: format!("{}.experts.{expert}.{name}", self.block), rows, columns };
        [module(gate, width, hidden), module(up, width, hidden), module(down, hidden, width)]
    }

    fn read_expert(
        &self,
        weights: &Weights,
        names: ExpertNames,
        expert: usize,
    ) -> Result<Mlp, baton_checkpoint::Error> {
        let MoeSpec { hidden, experts, width, .. } = self.spec;
        let [gate_up, down] = match names {
            ExpertNames::Separate(names) => return read_mlp(&self.modules(expert, names), weights),
            ExpertNames::Stacked(names) => names.map(|name| format!("{}.{name}", self.block)),
        };
        Ok(Mlp {
            gate: weights.stacked_matrix(&gate_up, [experts, 2 * width, hidden], expert, 0..width)?,
            up: weights.stacked_matrix(&gate_up, [experts, 2 * width, hidden], expert, width..2 * width)?,
            down: weights.stacked_matrix(&down, [experts, hidden, width], expert, 0..hidden)?,
        })
    }

    fn read(&self, weights: &Weights) -> Result<MoeWeights, baton_checkpoint::Error> {
        let is_fused = weights.has(&format!("{}.{}", self.block, FUSED[0]));
        let names = if is_fused { ExpertNames::Stacked(FUSED) } else { self.names };
        Ok(MoeWeights {
            spec: self.spec,
            router: self.router.read(weights)?,
            bias: self.bias.as_ref().map(|name| weights.vector(name, self.spec.experts)).transpose()?,
            first_routed: self.held.start,
            routed: self
                .held
                .clone()
                .map(|expert| self.read_expert(weights, names, expert))
                .collect::<Result<_, _>>()?,
            shared: self.shared.as_ref().map(|shared| read_mlp(shared, weights)).transpose()?,
        })
    }

    /// Those of the routed experts, and those of the rest. A layer's routed experts are all quantised alike.
    fn gpu_bytes(&self, checkpoint: &Checkpoint) -> (usize, usize) {
        let bytes = |modules: &[Module; 3]| modules.iter().map(|module| module.gpu_bytes(checkpoint)).sum::<usize>();
        let expert = match self.names {
            ExpertNames::Separate(names) => bytes(&self.modules(0, names)),
            ExpertNames::Stacked(_) => 2 * 3 * self.spec.width * self.spec.hidden,
        };
        (self.held.len() * expert, 2 * self.router.values() + self.shared.as_ref().map_or(0, bytes))
    }
}

fn read_mlp([gate, up, down]: &[Module; 3], weights: &Weights) -> Result<Mlp, baton_checkpoint::Error> {
    Ok(Mlp { gate: gate.read(weights)?, up: up.read(weights)?, down: down.read(weights)? })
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

    /// The weights that one token is multiplied by in the first `layers`.
    pub fn multiplied(&self, layers: usize) -> usize {
        let matrices = self.matrices.iter().filter(|matrix| matrix.layer.is_some_and(|layer| layer < layers));
        let experts = self.experts.iter().filter(|experts| experts.layer < layers).map(|experts| experts.spec);
        let experts = experts.map(|moe| moe.hidden * (3 * (moe.active + moe.shared) * moe.width + moe.experts));
        matrices.flat_map(|matrix| &matrix.parts).map(Module::values).chain(experts).sum()
    }

    /// Each layer of experts, and how many routed ones this rank holds of it.
    pub fn held_experts(&self) -> impl Iterator<Item = (MoeSpec, usize)> {
        self.experts.iter().map(|experts| (experts.spec, experts.held.len()))
    }
}

type Parts<'a, D> = (&'a [<D as Device>::Matrix], &'a [<D as Device>::Vector], &'a [<D as Device>::Experts]);

impl<D: Device> Loaded<D> {
    /// Everything that the device holds of the weights.
    pub fn parts(&self) -> Parts<'_, D> {
        let Self { matrices, vectors, experts } = self;
        (matrices, vectors, experts)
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
