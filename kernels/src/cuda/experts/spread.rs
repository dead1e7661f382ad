//! Experts that are spread over cards. A rank routes its own rows, and sends each with its choices as a *packet*.
//!
//! | Step | The packets go | The results |
//! |---|---|---|
//! | Of a lone replica | nowhere, since every tensor rank has all rows | are summed with the block's other terms |
//! | With a chunk | only to the ranks that run their experts, unpadded | come back the same way, one for each packet |
//! | Of decodes | to every rank | are summed by a reduce-scatter |
//!
//! An all-to-all needs its counts on the host, which a graph cannot wait for. Padded to the worst case instead, it
//! would send what a gather does. NCCL runs on a stream of its own, beside the shared MLP.

use std::ops::Range;

use baton_weights::{FP8_BLOCK, Scheme};

use super::{Experts, MoeKernel, rounds::Rounds};
use crate::{
    Error, MoeSpec, Result,
    cuda::{
        batch::Batch,
        core::Core,
        driver::{Address, Argument, Buffer, Fence, Kernel, Kernels, Stream},
        group::{Communicator, Parcel},
        setup::Setup,
        tables::PADDING,
        tensor::Rows,
    },
    ranks::share,
};

const THREADS: usize = 128;
const CHOICE_BYTES: usize = 8;

/// These two mirror the kernels' own.
#[derive(Clone, Copy)]
#[repr(C)]
struct Packets {
    address: Address,
    pitch: u32,
    format: u32,
}

#[repr(C)]
struct Itinerary {
    choices: Address,
    numbers: Address,
    counts: Address,
}

impl Argument for Packets {}
impl Argument for Itinerary {}

impl Packets {
    /// `rounding` is the scheme that the products round their inputs for.
    fn new(buffer: &Buffer, moe: &MoeSpec, rounding: Option<Scheme>) -> Self {
        let format = match rounding {
            Some(Scheme::Fp8 { power_of_two_scales: true }) => 2,
            Some(scheme) if scheme.is_fp8() => 1,
            _ => 0,
        };
        Self { address: buffer.address, pitch: packet_bytes(moe, format > 0) as u32, format }
    }

    fn at(self, index: usize) -> Self {
        Self { address: self.address + index as u64 * u64::from(self.pitch), ..self }
    }
}

/// The size of a row with its choices, in FP8 or in bf16.
fn packet_bytes(moe: &MoeSpec, is_fp8: bool) -> usize {
    let blocks = moe.hidden.div_ceil(FP8_BLOCK);
    let values = if is_fp8 { blocks * FP8_BLOCK + (4 * blocks).next_multiple_of(16) } else { 2 * moe.hidden };
    (CHOICE_BYTES * moe.active).next_multiple_of(16) + values
}

pub(in crate::cuda) struct Spread {
    place: Kernel,
    pack: Kernel,
    unpack: Kernel,
    sum_returned: Kernel,
    side: Stream,
    fence: Fence,
    /// `Row`s that are all live, for rows from elsewhere.
    live: Buffer,
    choices: Buffer,
    numbers: Buffer,
    /// The expert of each pair that has come.
    experts: Buffer,
    /// For each rank, its packets for each.
    counts: Buffer,
    sent: Buffer,
    returned: Buffer,
    received: Buffer,
    results: Buffer,
    /// The rows that were dispatched last.
    x: Rows,
}

impl Spread {
    pub(in crate::cuda) fn scratch(Setup { spec, limits, .. }: &Setup, moe: &MoeSpec) -> Vec<usize> {
        let (sizes, pairs) = (spec.rank.sizes, limits.rows * moe.active);
        if sizes.experts == 1 {
            return Vec::new();
        }
        let (mut sent, mut received) = (0, 0);
        if sizes.replicas() > 1 {
            sent = limits.rows.div_ceil(sizes.tensor) * moe.active.min(sizes.experts);
            received = limits.rows.max(sizes.experts * limits.sequences.div_ceil(sizes.tensor));
        }
        let (packet, row) = (packet_bytes(moe, false).max(packet_bytes(moe, true)), 2 * moe.hidden);
        let tables = [size_of_val(&PADDING) * limits.rows, CHOICE_BYTES * pairs, 4 * pairs, 4 * pairs];
        let rows = [sent * packet, sent * row, received * packet, received * row];
        [&tables[..], &[4 * sizes.experts.pow(2)], &rows].concat()
    }

    pub(super) fn new(core: &Core, moe: &MoeSpec, kernels: &Kernels) -> Result<Option<Self>> {
        let buffers =
            Self::scratch(&core.setup, moe).into_iter().map(|bytes| core.stream.zeroed("the ranks' rows", bytes));
        let Ok([live, choices, numbers, experts, counts, sent, returned, received, results]) =
            <[Buffer; 9]>::try_from(buffers.collect::<Result<Vec<_>>>()?)
        else {
            return Ok(None);
        };
        Ok(Some(Self {
            place: kernels.get("place_rows")?,
            pack: kernels.get("pack_rows")?,
            unpack: kernels.get("unpack_rows")?,
            sum_returned: kernels.get("sum_returned")?,
            side: Stream::urgent(&core.stream.context)?,
            fence: Fence::new(&core.stream.context)?,
            live,
            choices,
            numbers,
            experts,
            counts,
            sent,
            returned,
            received,
            results,
            x: Rows::new(0, moe.hidden),
        }))
    }

    fn itinerary(&self, core: &Core, way: Way) -> Itinerary {
        let rank = core.setup.spec.rank;
        let own_counts = self.counts.address + (4 * rank.expert_rank() * rank.sizes.experts) as u64;
        let counts = if way == Way::AllToAll { own_counts } else { 0 };
        Itinerary { choices: self.choices.address, numbers: self.numbers.address, counts }
    }
}

/// The rows of the table above.
#[derive(Clone, Copy, PartialEq)]
enum Way {
    Nowhere,
    AllToAll,
    /// Each rank gives this many packets.
    Gather(usize),
}

/// How a step's packets travel, and the rows that this rank makes them of.
fn way_of(core: &Core, batch: &Batch) -> (Way, Range<usize>) {
    let rank = core.setup.spec.rank;
    match batch.padded_to.map(|rows| rows.div_ceil(rank.sizes.tensor)) {
        _ if rank.sizes.replicas() == 1 => (Way::Nowhere, 0..batch.rows),
        Some(each) => (Way::Gather(each), share(batch.rows, each, rank.tensor_rank())),
        None => (Way::AllToAll, rank.rows(batch.rows)),
    }
}

fn communicator(core: &Core) -> Result<&Communicator> {
    core.ranks.experts.as_deref().ok_or_else(|| Error::Unsupported("replicas that share experts must be joined".into()))
}

impl MoeKernel {
    fn spread(&self) -> Result<&Spread> {
        self.spread.as_ref().ok_or_else(|| Error::Unsupported("this device holds every expert".into()))
    }

    pub(in crate::cuda) fn dispatch(
        &mut self,
        core: &mut Core,
        batch: &Batch,
        experts: &Experts,
        x: Rows,
    ) -> Result<()> {
        self.spread.iter_mut().for_each(|spread| spread.x = x);
        let ((way, own), spread, placement) = (way_of(core, batch), self.spread()?, experts.placement()?);
        let (table, x) = (batch.row_table + (size_of_val(&PADDING) * own.start) as u64, x.at(own.start, 0));
        self.route(core, &self.routed_rows(core, (table, batch.drawn), own.len(), experts, false), experts, x)?;

        let (stream, itinerary, ranks) =
            (&core.stream, spread.itinerary(core, way), core.setup.spec.rank.sizes.experts);
        let padded = if let Way::Gather(each) = way { each } else { own.len() };
        if way == Way::AllToAll {
            stream.zero(itinerary.counts, 4 * ranks)?;
        }
        let [chosen, shares, map, loads] =
            [&self.products.routing.choices, &self.shares, &placement.table, &placement.loads].map(|it| it.address);
        stream.launch(
            &spread.place,
            [padded.div_ceil(THREADS), 1, 1],
            &[&table, &own.start, &own.len(), &padded, &chosen, &shares, &map, &loads, &itinerary],
        )?;
        if way == Way::Nowhere {
            return Ok(());
        }
        let packets = Packets::new(&spread.sent, &self.moe, experts.weights.input_rounding());
        stream.launch(&spread.pack, [padded, 1, 1], &[&x, &itinerary, &packets])?;
        spread.fence.order(stream, &spread.side)?;
        if way == Way::AllToAll {
            return communicator(core)?.all_gather(&spread.side, itinerary.counts, spread.counts.address, 4 * ranks);
        }
        let bytes = padded * packets.pitch as usize;
        core.ranks.expert_bytes += (ranks - 1) * (bytes + 2 * padded * self.moe.hidden);
        communicator(core)?.all_gather(&spread.side, packets.address, spread.received.address, bytes)
    }

    pub(in crate::cuda) fn multiply_dispatched(&self, core: &mut Core, batch: &Batch, experts: &Experts) -> Result<()> {
        let (spread, hidden) = (self.spread()?, self.moe.hidden);
        let received = Packets::new(&spread.received, &self.moe, experts.weights.input_rounding());
        let results = Rows::new(spread.results.address, hidden);
        match way_of(core, batch).0 {
            Way::Nowhere => {
                let choices = Packets {
                    address: spread.choices.address,
                    pitch: (CHOICE_BYTES * self.moe.active) as u32,
                    format: 0,
                };
                self.enlist(core, choices, batch.rows, Rows::new(0, hidden))?;
                self.multiply(core, experts, batch.rows, spread.x)
            }
            Way::Gather(each) => {
                spread.fence.order(&spread.side, &core.stream)?;
                let (rows, block) = (each * core.setup.spec.rank.sizes.experts, core.setup.limits.rows);
                // In blocks, so that the products' scratch need not grow with the group.
                for first in (0..rows).step_by(block) {
                    self.run_packets(core, experts, received.at(first), block.min(rows - first), results.at(first, 0))?;
                }
                spread.fence.order(&core.stream, &spread.side)?;
                communicator(core)?.reduce_scatter(
                    &spread.side,
                    results.address,
                    spread.returned.address,
                    each * hidden,
                )
            }
            Way::AllToAll => self.all_to_all(core, experts, received, results),
        }
    }

    fn all_to_all(&self, core: &mut Core, experts: &Experts, received: Packets, results: Rows) -> Result<()> {
        let (spread, rank, room) = (self.spread()?, core.setup.spec.rank, core.setup.limits.rows);
        let (own, ranks, mut counts) = (rank.expert_rank(), rank.sizes.experts, vec![0; spread.counts.bytes]);
        spread.side.download(spread.counts.address, &mut counts)?;
        // An aborted gather leaves counts that would reach outside the buffers.
        core.ranks.check()?;
        let rounds =
            Rounds::new(&Vec::from_iter(counts.as_chunks().0.iter().copied().map(u32::from_le_bytes)), ranks, room);
        let (packet, row) = (received.pitch as usize, 2 * self.moe.hidden);
        let parcels = |runs: &[(usize, usize)], base: Address, size: usize| {
            let parcel = |(place, &(first, rows)): (usize, &(usize, usize))| Parcel {
                place,
                address: base + (first * size) as u64,
                bytes: rows * size,
            };
            Vec::from_iter(runs.iter().enumerate().map(parcel))
        };
        for round in rounds.all() {
            let ours =
                Vec::from_iter((0..ranks).map(|to| rounds.run(round, own, to)).map(|run| (run.sent_at, run.rows)));
            let theirs =
                Vec::from_iter((0..ranks).map(|from| rounds.run(round, from, own)).map(|run| (run.lands_at, run.rows)));
            let [rows_out, rows_in] = [&ours, &theirs].map(|runs| runs.iter().map(|&(_, rows)| rows).sum::<usize>());
            core.ranks.expert_bytes += (rows_out - ours[own].1) * packet + (rows_in - theirs[own].1) * row;

            let (sent, landing) =
                (parcels(&ours, spread.sent.address, packet), parcels(&theirs, received.address, packet));
            communicator(core)?.exchange(&spread.side, &sent, &landing)?;
            spread.fence.order(&spread.side, &core.stream)?;
            self.run_packets(core, experts, received, rows_in, results)?;
            spread.fence.order(&core.stream, &spread.side)?;
            let (sent, landing) =
                (parcels(&theirs, results.address, row), parcels(&ours, spread.returned.address, row));
            communicator(core)?.exchange(&spread.side, &sent, &landing)?;
        }
        Ok(())
    }

    pub(in crate::cuda) fn combine_dispatched(
        &self,
        core: &Core,
        batch: &Batch,
        experts: &Experts,
        x: Rows,
    ) -> Result<()> {
        let ((way, own), spread, stream) = (way_of(core, batch), self.spread()?, &core.stream);
        if way == Way::Nowhere {
            return self.add_up(core, (spread.live.address, spread.experts.address), batch.rows, experts, x);
        }
        if core.setup.spec.rank.sizes.tensor > 1 {
            // The other tensor ranks have the other rows' sums.
            stream.zero(x.address, 2 * batch.rows * x.stride)?;
        }
        spread.fence.order(&spread.side, stream)?;
        let (returned, x) = (Rows::new(spread.returned.address, self.moe.hidden), x.at(own.start, 0));
        match way {
            Way::AllToAll => {
                stream.launch(&spread.sum_returned, [own.len(), 1, 1], &[&spread.itinerary(core, way), &returned, &x])
            }
            _ if own.is_empty() => Ok(()),
            _ => stream.queue_copy(x.address, returned.address, 2 * own.len() * x.stride),
        }
    }

    /// Leaves in `results` the sum of each packet's experts that run here.
    fn run_packets(&self, core: &Core, experts: &Experts, packets: Packets, rows: usize, results: Rows) -> Result<()> {
        let spread = self.spread()?;
        if rows == 0 {
            return Ok(());
        }
        self.enlist(core, packets, rows, results)?;
        self.multiply(core, experts, rows, results)?;
        self.add_up(core, (spread.live.address, spread.experts.address), rows, experts, results)
    }

    fn enlist(&self, core: &Core, packets: Packets, rows: usize, out: Rows) -> Result<()> {
        let (spread, routing, rank) = (self.spread()?, &self.products.routing, core.setup.spec.rank.expert_rank());
        let [counters, lists, own_lists, experts, shares] =
            [&routing.counts, &routing.lists, &routing.choices, &spread.experts, &self.shares].map(|it| it.address);
        core.stream.launch(
            &spread.unpack,
            [rows, 1, 1],
            &[&packets, &rank, &out, &counters, &lists, &core.setup.limits.rows, &own_lists, &experts, &shares],
        )
    }
}
