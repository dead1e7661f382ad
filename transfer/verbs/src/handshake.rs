//! The two messages that set up a link, and what both ends conclude from them.

use std::net::Ipv6Addr;

use serde::{Deserialize, Serialize};

use crate::regions::Region;
use crate::{Error, Fabric, Result};

/// More NICs than any host has. It bounds the queue pairs that one offer can ask for.
pub(crate) const LANES_MAX: usize = 16;
/// Long runs are cut to this, so that they spread over the lanes. A READ is at full speed well below it.
const PIECE_BYTES_MAX: u32 = 1 << 20;
const MTUS: [u32; 5] = [256, 512, 1024, 2048, 4096];
/// Queue pair and packet numbers have 24 bits.
pub(crate) const NUMBER_MAX: u32 = (1 << 24) - 1;

/// The receiver's half of each lane that it could use.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Offer {
    pub(crate) ends: Vec<End>,
    /// Asks for the source's ports on the rails of these, however far they are from its GPU.
    #[serde(default)]
    pub keeps_to_rail: bool,
}

/// The source's half of each lane, and the memory that may be read through them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Answer {
    /// In the offer's order, with a gap for an end that no port of the source can reach.
    pub(crate) ends: Vec<Option<End>>,
    pub(crate) regions: Vec<Region>,
    /// The gaps where a lane was tried, each with its failure.
    #[serde(default)]
    pub(crate) pathless: Vec<String>,
}

/// One queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct End {
    pub(crate) port: PortFacts,
    pub(crate) queue_pair: u32,
    pub(crate) first_packet: u32,
}

/// How to reach a port, and what it can do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct PortFacts {
    pub(crate) fabric: Fabric,
    pub(crate) gid: Ipv6Addr,
    /// InfiniBand's address within a subnet.
    pub(crate) lid: u16,
    /// Whether the LID alone is not enough, as for a virtual function, which shares it with others.
    #[serde(default)]
    pub(crate) needs_global_route: bool,
    #[serde(default)]
    pub(crate) rail: u8,
    pub(crate) mtu: u32,
    pub(crate) message_bytes_max: u32,
    /// How many READs one queue pair can have on the wire as their sender, and as their target.
    pub(crate) reads_sent_max: u8,
    pub(crate) reads_served_max: u8,
}

/// What a lane's two ports can both do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Terms {
    pub(crate) mtu: u32,
    pub(crate) read_depth: u8,
    pub(crate) piece_bytes_max: u32,
}

impl Terms {
    pub(crate) fn between(receiver: &PortFacts, source: &PortFacts) -> Self {
        Self {
            mtu: receiver.mtu.min(source.mtu),
            read_depth: receiver.reads_sent_max.min(source.reads_served_max),
            piece_bytes_max: receiver.message_bytes_max.min(source.message_bytes_max).min(PIECE_BYTES_MAX),
        }
    }
}

impl PortFacts {
    fn can_reach(&self, other: &Self) -> bool {
        self.fabric == other.fabric && self.gid.to_ipv4_mapped().is_some() == other.gid.to_ipv4_mapped().is_some()
    }

    /// Whether packets between the two carry a global route header.
    pub(crate) fn routes_globally(&self, other: &Self) -> bool {
        let is_local = self.fabric == Fabric::InfiniBand && self.shares_subnet(other);
        !is_local || self.needs_global_route || other.needs_global_route
    }

    /// Exact for InfiniBand. For IP it assumes the usual /24 or /64.
    fn shares_subnet(&self, other: &Self) -> bool {
        let host_bits = if self.gid.to_ipv4_mapped().is_some() { 8 } else { 64 };
        self.gid.to_bits() >> host_bits == other.gid.to_bits() >> host_bits
    }
}

/// Whether a lane failed only because rails that share a prefix are not joined, as separate InfiniBand fabrics are not.
/// It is taken to be so if the lane changes rail, and all that work on its subnet keep to theirs.
pub(crate) fn joins_separate_rails([ours, theirs]: &[PortFacts; 2], working: &[[PortFacts; 2]]) -> bool {
    let beside = Vec::from_iter(working.iter().filter(|[port, _]| port.shares_subnet(ours)));
    ours.rail != theirs.rail && !beside.is_empty() && beside.iter().all(|[near, far]| near.rail == far.rail)
}

impl End {
    fn check(&self) -> Result<()> {
        let port = &self.port;
        require(MTUS.contains(&port.mtu), "its MTU is not a power of two from 256 to 4096")?;
        require(port.message_bytes_max >= port.mtu, "its longest message is shorter than a packet")?;
        require(port.reads_sent_max > 0 && port.reads_served_max > 0, "its device does not support READs")?;
        require(self.queue_pair.max(self.first_packet) <= NUMBER_MAX, "a queue pair or packet number is over 24 bits")
    }
}

impl Offer {
    /// For each offered end, the one of `ours` that should face it.
    ///
    /// Networks with a rail for each NIC often do not route between rails, so a lane leaves its subnet only if all must.
    /// Among equals the port on its own rail comes first, and then the least used.
    pub(crate) fn pair_with(&self, ours: &[PortFacts]) -> Result<Vec<Option<usize>>> {
        require((1..=LANES_MAX).contains(&self.ends.len()), "it offers no lanes, or too many")?;
        self.ends.iter().try_for_each(End::check)?;
        let mut uses = vec![0; ours.len()];
        let is_local = |port: &PortFacts, end: &End| port.can_reach(&end.port) && port.shares_subnet(&end.port);
        let any_is_local = self.ends.iter().any(|end| ours.iter().any(|port| is_local(port, end)));
        let suits = |port, end| if any_is_local { is_local(port, end) } else { port.can_reach(&end.port) };
        let mut pairs = vec![None; self.ends.len()];
        // Separate InfiniBand fabrics tend to have the same subnet prefix.
        for may_change_rail in [false, true] {
            for (end, pair) in self.ends.iter().zip(&mut pairs).filter(|(_, pair)| pair.is_none()) {
                let is_on_rail = |nic: usize| ours[nic].rail == end.port.rail && uses[nic] == 0;
                let suitable = (0..ours.len()).filter(|&nic| suits(&ours[nic], end));
                *pair = suitable.filter(|&nic| may_change_rail || is_on_rail(nic)).min_by_key(|&nic| uses[nic]);
                if let Some(nic) = *pair {
                    uses[nic] += 1;
                }
            }
        }
        if pairs.iter().all(Option::is_none) {
            let theirs = describe(self.ends.iter().map(|end| &end.port));
            return Err(Error::NoCommonFabric { ours: describe(ours.iter()), theirs });
        }
        Ok(pairs)
    }
}

impl Answer {
    pub(crate) fn check(&self, ends_offered: usize) -> Result<()> {
        let lanes = self.ends.iter().flatten().count();
        require(self.ends.len() == ends_offered && lanes > 0, "its lanes are not those that were offered")?;
        self.ends.iter().flatten().try_for_each(End::check)?;
        require(!self.regions.is_empty(), "it has no memory to read")?;
        let is_sound = |region: &Region| !region.range.is_empty() && region.keys.len() == lanes;
        require(self.regions.iter().all(is_sound), "a region is empty, or lacks a key for each lane")
    }
}

fn require(holds: bool, otherwise: &'static str) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::Malformed(otherwise)) }
}

fn describe<'a>(ports: impl Iterator<Item = &'a PortFacts>) -> String {
    ports.map(|port| format!("{} at {}", port.fabric, port.gid.to_canonical())).collect::<Vec<_>>().join(", ")
}
