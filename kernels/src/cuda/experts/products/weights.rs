//! Loading a layer's experts in groups, and finding their bytes again.

use std::{ops::Range, sync::Arc};

use baton_weights::Scheme;

use super::{ExpertGroup, ExpertWeights, GroupedProducts, QuantisedProducts, Weights};
use crate::{
    Error, Mlp, MoeWeights, Result,
    cuda::{
        compile::compile,
        core::Core,
        driver::{Address, Buffer, Kernels},
        experts::{
            bands::{BAND_ROWS, Projection},
            sources,
            thin::ThinExperts,
        },
        quantised::{Packed, STEP_COLUMNS},
        weights::{Block, Window, check_length, floats},
    },
};

impl ExpertWeights {
    /// The scheme for which the first product rounds its inputs, if all its groups have one and the same.
    pub(in crate::cuda::experts) fn input_rounding(&self) -> Option<Scheme> {
        let mut schemes = self.gate_up.iter().map(|group| match &group.weights {
            Weights::Packed(packed, _) if packed.kernels.rounds_inputs() => Some(packed.kernels.scheme),
            _ => None,
        });
        schemes.next().flatten().filter(|&first| schemes.all(|other| other == Some(first)))
    }

    /// Every byte of the expert that has this list.
    pub(in crate::cuda::experts) fn regions(&self, list: usize) -> Vec<(Address, usize)> {
        let mut regions = Vec::new();
        for group in self.gate_up.iter().chain(&self.down).filter(|group| group.experts.contains(&list)) {
            let mut arrays = match &group.weights {
                Weights::Plain(buffer) => vec![(buffer.address, buffer.bytes)],
                Weights::Packed(packed, _) => packed.arrays().into(),
            };
            arrays.extend(group.biases.as_ref().map(|biases| (biases.buffer.address, biases.buffer.bytes)));
            for (address, bytes) in arrays {
                let each = bytes / group.experts.len();
                regions.push((address + ((list - group.experts.start) * each) as u64, each));
            }
        }
        regions
    }

    /// Spare slots are left out, since what they hold changes.
    pub(in crate::cuda::experts) fn buffers(&self) -> impl Iterator<Item = &Buffer> {
        self.gate_up.iter().chain(&self.down).filter(|group| !group.is_spare).flat_map(
            |ExpertGroup { weights, biases, .. }| {
                let weights = match weights {
                    Weights::Plain(buffer) => buffer,
                    Weights::Packed(packed, _) => &packed.buffer,
                };
                [weights].into_iter().chain(biases.as_ref().map(|biases| &biases.buffer))
            },
        )
    }
}

impl Projection {
    /// Its weights for the `inner` values of an MLP.
    fn block(self, mlp: &Mlp, inner: Range<usize>) -> Block<'_> {
        let hidden = 0..mlp.down.rows;
        match self {
            Self::GateUp => {
                Block { weight: &mlp.gate, up: Some(&mlp.up), window: Window { rows: inner, columns: hidden } }
            }
            Self::Down => Block { weight: &mlp.down, up: None, window: Window { rows: hidden, columns: inner } },
        }
    }
}

impl GroupedProducts {
    fn quantised_products(&mut self, core: &Core, scheme: Scheme) -> Result<Arc<QuantisedProducts>> {
        if let Some((_, products)) = self.quantised.iter().find(|(known, _)| *known == scheme) {
            return Ok(products.clone());
        }
        let cubins = compile(&sources::quantised(&self.moe, core.target, scheme), core.target)?;
        let kernels = Kernels::load(&core.stream.context, cubins)?;
        let thin = sources::has_thin(scheme, core.target).then(|| ThinExperts::new(&kernels, STEP_COLUMNS));
        let products = Arc::new(QuantisedProducts {
            kernels: [
                [kernels.get("quiet_gate_up")?, kernels.get("quiet_down")?],
                [kernels.get("busy_gate_up")?, kernels.get("busy_down")?],
            ],
            thin: thin.transpose()?,
        });
        self.quantised.push((scheme, products.clone()));
        Ok(products)
    }

    pub(in crate::cuda::experts) fn load(
        &mut self,
        core: &mut Core,
        layer: &MoeWeights,
        spare_lists: Range<usize>,
    ) -> Result<ExpertWeights> {
        let mut load = |projection| {
            let mut groups = self.load_groups(core, layer, projection)?;
            if spare_lists.is_empty() {
                return Ok(groups);
            }
            if groups.len() > 1 {
                return Err(Error::Unsupported("--enable-eplb needs a layer's experts to have one format".into()));
            }
            // Loading some of our own experts again makes slots of the right form.
            let routed = layer.routed[..spare_lists.len()].to_vec();
            let spares = MoeWeights { routed, first_routed: spare_lists.start, ..layer.clone() };
            let spares = self.load_groups(core, &spares, projection)?;
            groups.extend(spares.into_iter().map(|group| ExpertGroup { is_spare: true, ..group }));
            Ok(groups)
        };
        Ok(ExpertWeights { gate_up: load(Projection::GateUp)?, down: load(Projection::Down)? })
    }

    fn load_groups(&mut self, core: &mut Core, layer: &MoeWeights, projection: Projection) -> Result<Vec<ExpertGroup>> {
        let (moe, first) = (self.moe, layer.first_routed);
        let routed = (first..).zip(&layer.routed).map(|(expert, mlp)| (expert, mlp, 0));
        let parts = |mlp| (0..moe.shared).map(move |part| (moe.experts + part, mlp, part * moe.width));
        let blocks: Vec<_> = (routed.chain(layer.shared.iter().flat_map(parts)))
            .map(|(expert, mlp, start)| (expert, projection.block(mlp, start..start + moe.width)))
            .collect();
        blocks.iter().flat_map(|(_, block)| block.weights()).try_for_each(check_length)?;
        // The experts of a group may have different static scales.
        let kind = |block: &Block| block.format().map(|(scheme, input)| (scheme, input.is_some()));
        let load = |run: &[(usize, Block)]| {
            let blocks = Vec::from_iter(run.iter().map(|(_, block)| block));
            let weights = match blocks[0].format() {
                None => Weights::Plain(self.arranger.load(core, projection, &blocks)?),
                Some((scheme, _)) => {
                    let kernels = core.quantised_kernels(scheme)?;
                    let packed = Packed::load(core, kernels, &blocks, BAND_ROWS)?;
                    Weights::Packed(packed, self.quantised_products(core, scheme)?)
                }
            };
            let (experts, each) = (run[0].0..run[0].0 + run.len(), 2 * moe.width);
            let biases = layer.extras.biases.as_ref().filter(|_| projection == Projection::GateUp).map(|[all, _]| {
                // Shared experts have none.
                let bias = |index| if index < moe.experts * each { all.value(index) } else { 0.0 };
                floats(&core.stream, (experts.start * each..experts.end * each).map(bias))
            });
            Ok(ExpertGroup { projection, experts, is_spare: false, weights, biases: biases.transpose()? })
        };
        blocks.chunk_by(|a, b| a.0 + 1 == b.0 && kind(&a.1) == kind(&b.1)).map(load).collect()
    }
}
