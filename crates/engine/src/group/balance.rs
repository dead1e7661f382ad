//! Measuring each layer's load on its experts, and copying the hot ones to idle ranks.

use baton_kernels::{Device, Error, ExpertMap, Result, Team};
use baton_models::Network;

use super::Links;

pub(crate) struct Balancer {
    links: Links,
    stage: Team,
    /// Each layer's map, and how uneven its last interval was.
    layers: Vec<(ExpertMap, Option<f64>)>,
    interval: usize,
    steps: usize,
}

impl Balancer {
    pub(crate) fn new(links: Links, network: &Network, interval: usize) -> Self {
        let (rank, spares) = (network.device.rank, network.device.spare_experts);
        let layer =
            |(moe, _): (baton_kernels::MoeSpec, _)| (ExpertMap::new(moe.experts, rank.sizes.experts, spares), None);
        let layers = network.parameters.held_experts().map(layer).collect();
        Self { links, stage: rank.stage_team(), layers, interval, steps: 0 }
    }

    /// Every rank of a stage calls it before each step. Layers take turns, so that no step waits for many copies.
    pub(crate) fn before_step<D: Device>(&mut self, device: &mut D, experts: &mut [D::Experts]) -> Result<()> {
        let (turn, count) = (self.steps % self.interval, self.layers.len());
        self.steps += 1;
        for (layer, experts) in experts.iter_mut().enumerate() {
            if turn == layer * self.interval / count && self.steps > self.interval {
                self.balance(device, layer, experts)?;
            }
        }
        Ok(())
    }

    fn balance<D: Device>(&mut self, device: &mut D, layer: usize, experts: &mut D::Experts) -> Result<()> {
        let own = Vec::from_iter(device.take_expert_loads(experts)?.into_iter().flat_map(u32::to_le_bytes));
        let mut loads = vec![0; own.len() / 4];
        for theirs in self.stage.all_gather(&self.links, &own)? {
            if theirs.len() != own.len() {
                return Err(Error::Group("the ranks are balancing different layers".into()));
            }
            loads
                .iter_mut()
                .zip(theirs.as_chunks().0)
                .for_each(|(sum, &load)| *sum += u64::from(u32::from_le_bytes(load)));
        }
        let (map, imbalance) = &mut self.layers[layer];
        *imbalance = Some(map.imbalance(&loads));
        let mut moves = 0;
        if let Some(better) = map.rebalanced(&loads) {
            device.move_experts(experts, &better)?;
            moves = better.moves_from(map).len() as u64;
            *map = better;
        }
        let measured = Vec::from_iter(self.layers.iter().filter_map(|(_, imbalance)| *imbalance));
        let imbalance = Some(measured.iter().sum::<f64>() / measured.len() as f64);
        self.links.counters.change(|status| (status.moves, status.imbalance) = (status.moves + moves, imbalance));
        Ok(())
    }
}
