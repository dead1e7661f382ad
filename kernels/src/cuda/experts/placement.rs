//! One layer's [`ExpertMap`] on the card, the load that it counts, and copies of experts between cards.

use super::Experts;
use crate::{
    DeviceSpec, Error, ExpertMap, MoeSpec, Result, SHARES,
    cuda::{
        core::Core,
        driver::{Buffer, Stream},
        group::Parcel,
    },
};

pub(in crate::cuda) struct Placement {
    map: ExpertMap,
    experts: usize,
    spares: usize,
    /// A `Choice::place` for each cell.
    pub(super) table: Buffer,
    /// The rows of each.
    pub(super) loads: Buffer,
}

impl Placement {
    pub(super) fn new(stream: &Stream, spec: &DeviceSpec, moe: &MoeSpec) -> Result<Self> {
        let [table, loads] = [(); 2].map(|()| stream.zeroed("the experts' places", 4 * moe.experts * SHARES));
        let (experts, spares) = (moe.experts, spec.spare_experts);
        let map = ExpertMap::new(experts, spec.rank.sizes.experts, spares);
        let placement = Self { map, experts, spares, table: table?, loads: loads? };
        placement.upload(stream).map(|()| placement)
    }

    /// An expert at home has the list of its own number. Spare slots take the lists of some that run elsewhere.
    pub(super) fn first_spare_list(&self, rank: usize) -> usize {
        let end = self.map.homed(rank).end;
        if end + self.spares <= self.experts { end } else { 0 }
    }

    fn upload(&self, stream: &Stream) -> Result<()> {
        let place = |cell: usize| {
            let (rank, expert) = (self.map.rank_of(cell), cell / SHARES);
            let list = self.map.spare_of(rank, expert).map_or(expert, |spare| self.first_spare_list(rank) + spare);
            ((rank << 20 | list << 10 | expert) as u32).to_le_bytes()
        };
        stream.upload(self.table.address, &Vec::from_iter((0..self.experts * SHARES).flat_map(place)))?;
        stream.finish()
    }

    pub(in crate::cuda) fn take_loads(&self, stream: &Stream) -> Result<Vec<u32>> {
        let mut bytes = vec![0; self.loads.bytes];
        stream.download(self.loads.address, &mut bytes)?;
        stream.zero(self.loads.address, self.loads.bytes)?;
        Ok(bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect())
    }
}

fn not_spread() -> Error {
    Error::Unsupported("these experts are not spread over ranks".into())
}

impl Experts {
    pub(in crate::cuda) fn placement(&self) -> Result<&Placement> {
        self.placement.as_ref().ok_or_else(not_spread)
    }

    pub(in crate::cuda) fn move_to(&mut self, core: &Core, map: &ExpertMap) -> Result<()> {
        let (placement, own) = (self.placement.as_mut().ok_or_else(not_spread)?, core.setup.spec.rank.expert_rank());
        let (mut sent, mut received) = (Vec::new(), Vec::new());
        for copy in map.moves_from(&placement.map) {
            let (parcels, place, list) = match own {
                _ if own == copy.from => (&mut sent, copy.to, copy.expert),
                _ if own == copy.to => (&mut received, copy.from, placement.first_spare_list(own) + copy.spare),
                _ => continue,
            };
            parcels.extend(self.weights.regions(list).into_iter().map(|(address, bytes)| Parcel {
                place,
                address,
                bytes,
            }));
        }
        core.ranks.experts.as_ref().ok_or_else(not_spread)?.exchange(&core.stream, &sent, &received)?;
        placement.map = map.clone();
        placement.upload(&core.stream)
    }
}
