//! One layer's experts, in each of the ways that checkpoints hold them.

use std::ops::Range;

use baton_checkpoint::{Checkpoint, Error, Weights};
use baton_kernels::{Mlp, MoeExtras, MoeSpec, MoeWeights};
use baton_weights::{Values, Weight, Window};

use super::Module;

pub(crate) struct ExpertsParameter {
    pub layer: usize,
    /// With the width of this rank's slice of each expert.
    pub spec: MoeSpec,
    /// That slice, and a whole expert's width.
    pub slice: Range<usize>,
    pub width: usize,
    pub router: Module,
    pub bias: Option<String>,
    /// The table that gives each token its experts, and the size of the vocabulary.
    pub by_token: Option<(String, usize)>,
    /// The routed experts that this rank holds.
    pub held: Range<usize>,
    /// Its slots for copies of others.
    pub spares: usize,
    /// What their names start with.
    pub block: String,
    pub names: ExpertNames,
    /// Gate, up and down.
    pub shared: Option<[Module; 3]>,
    pub shared_gate: Option<Module>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ExpertNames {
    /// Gate, up and down, each under `experts.N`.
    Separate([&'static str; 3]),
    /// Two tensors for all experts: each one's gate above its up, and each one's down.
    Stacked([&'static str; 2]),
    /// gpt-oss's two, in which the rows of gate and up alternate. Each has a third beside it, of biases.
    Alternating,
}

/// How transformers holds experts in memory, and sometimes saves them.
const FUSED: [&str; 2] = ["experts.gate_up_proj", "experts.down_proj"];

impl ExpertsParameter {
    /// The gate, up and down of these names.
    fn modules(&self, [gate, up, down]: [String; 3]) -> [Module; 3] {
        let (hidden, width, own) = (self.spec.hidden, self.width, || self.slice.clone());
        let module = |name, rows, columns| Module {
            kernel: None,
            name,
            suffix: ".weight",
            rows,
            columns,
            own: Window::whole(rows, columns),
        };
        [
            module(gate, width, hidden).with_rows(own()),
            module(up, width, hidden).with_rows(own()),
            module(down, hidden, width).with_columns(own()),
        ]
    }

    fn separate(&self, expert: usize, names: [&str; 3]) -> [Module; 3] {
        self.modules(names.map(|name| format!("{}.experts.{expert}.{name}", self.block)))
    }

    fn in_block(&self, names: [&str; 2]) -> [String; 2] {
        names.map(|name| format!("{}.{name}", self.block))
    }

    fn read_expert(&self, weights: &Weights, names: ExpertNames, expert: usize) -> Result<Mlp, Error> {
        let (MoeSpec { hidden, experts, .. }, width, own) = (self.spec, self.width, self.slice.clone());
        let (rows, columns) =
            (Window { rows: own.clone(), columns: 0..hidden }, Window { rows: 0..hidden, columns: own.clone() });
        let (gate_up_shape, down_shape) = ([experts, 2 * width, hidden], [experts, hidden, width]);
        match names {
            ExpertNames::Separate(names) => read_mlp(&self.separate(expert, names), weights),
            ExpertNames::Stacked(names) => {
                let [gate_up, down] = self.in_block(names);
                Ok(Mlp {
                    gate: weights.stacked_matrix(&gate_up, gate_up_shape, expert, own.clone())?,
                    up: weights.stacked_matrix(&gate_up, gate_up_shape, expert, width + own.start..width + own.end)?,
                    down: weights.stacked_matrix(&down, down_shape, expert, 0..hidden)?.slice(&columns),
                })
            }
            ExpertNames::Alternating => {
                let [gate_up, down] = self.in_block(FUSED);
                let [gate, up] = weights.alternating_matrices(&gate_up, gate_up_shape, expert)?;
                let [down] = weights.alternating_matrices(&down, down_shape, expert)?;
                Ok(Mlp { gate: gate.slice(&rows), up: up.slice(&rows), down: down.slice(&columns) })
            }
        }
    }

    fn read_extras(&self, weights: &Weights) -> Result<MoeExtras, Error> {
        let (MoeSpec { hidden, experts, active, biased, .. }, width) = (self.spec, self.width);
        let mut extras = MoeExtras::default();
        if biased {
            let [gate_up, down] = self.in_block(FUSED).map(|name| name + "_bias");
            let gate_up =
                Weight { rows: experts, columns: 2 * width, ..weights.flat(&gate_up, &[experts, 2 * width])? };
            let own = Window { rows: 0..experts, columns: 2 * self.slice.start..2 * self.slice.end };
            let mut down = weights.flat(&down, &[experts, hidden])?;
            // The slices' results are added up, so only the first has these.
            if self.slice.start > 0 {
                down.values = Values::Random { seed: 0, mean: 0.0, deviation: 0.0 };
            }
            extras.biases = Some([gate_up.slice(&own), down]);
        }
        if let Some(gate) = &self.shared_gate {
            extras.shared_gate = Some(gate.read(weights)?);
        }
        if let Some((name, vocab)) = &self.by_token {
            extras.by_token = Some(weights.choices(name, [*vocab, active], experts)?);
        }
        Ok(extras)
    }

    pub(super) fn read(&self, weights: &Weights) -> Result<MoeWeights, Error> {
        let names = match self.names {
            ExpertNames::Separate(_) | ExpertNames::Stacked(_) if weights.has(&self.in_block(FUSED)[0]) => {
                ExpertNames::Stacked(FUSED)
            }
            names => names,
        };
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
            extras: self.read_extras(weights)?,
        })
    }

    /// Those of the routed experts, and those of the rest. A layer's routed experts are all quantised alike.
    pub(super) fn gpu_bytes(&self, checkpoint: &Checkpoint) -> (usize, usize) {
        let MoeSpec { hidden, width, .. } = self.spec;
        let bytes = |modules: &[Module; 3]| modules.iter().map(|module| module.gpu_bytes(checkpoint)).sum::<usize>();
        let expert = match self.names {
            ExpertNames::Separate(names) => bytes(&self.separate(0, names)),
            ExpertNames::Stacked(_) => 2 * 3 * width * hidden,
            ExpertNames::Alternating => {
                let [gate_up, down] = self.in_block(FUSED);
                let [gate, _, down] = self.modules([gate_up.clone(), gate_up, down]);
                Module { rows: 2 * gate.rows, ..gate }.with_rows(0..2 * width).gpu_bytes(checkpoint)
                    + down.gpu_bytes(checkpoint)
            }
        };
        ((self.held.len() + self.spares) * expert, 2 * self.router.values() + self.shared.as_ref().map_or(0, bytes))
    }
}

fn read_mlp([gate, up, down]: &[Module; 3], weights: &Weights) -> Result<Mlp, Error> {
    Ok(Mlp { gate: gate.read(weights)?, up: up.read(weights)?, down: down.read(weights)? })
}
