//! A reliably connected queue pair.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::{mem, ptr};

use rdma_sys::*;

use super::completions::Completions;
use super::{Address, Device, During, Owned, status};
use crate::Result;
use crate::handshake::{End, NUMBER_MAX, Terms};
use crate::pump::Request;

/// A lost packet is sent again after 4.096 µs × 2^17, about half a second, which outlasts a congested switch's pauses.
const ACK_TIMEOUT: u8 = 17;
/// A dead peer is thus noticed after about four seconds. The field allows 7, but with that Soft-RoCE never gives up.
const RETRIES: u8 = 6;
/// The usual time to live of an IP packet.
const HOP_LIMIT: u8 = 64;

#[derive(Clone, Copy)]
pub(crate) enum Role {
    Receiver { queue_depth: u32 },
    Source,
}

pub(crate) struct QueuePair {
    pair: Owned<ibv_qp>,
    pub(crate) completions: Completions,
    pub(crate) address: Address,
    first_packet: u32,
}

impl QueuePair {
    pub(crate) fn new(device: &Arc<Device>, address: Address, role: Role) -> Result<Self> {
        let (depth, peer_may) = match role {
            Role::Receiver { queue_depth } => (queue_depth, ibv_access_flags(0)),
            Role::Source => (1, ibv_access_flags::IBV_ACCESS_REMOTE_READ),
        };
        // After a failure every request completes, signalled or not.
        let completions = Completions::new(device, depth)?;
        let mut wanted = ibv_qp_init_attr {
            qp_context: ptr::null_mut(),
            send_cq: completions.queue.as_ptr(),
            recv_cq: completions.queue.as_ptr(),
            srq: ptr::null_mut(),
            cap: ibv_qp_cap {
                max_send_wr: depth,
                max_recv_wr: 1,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data: 0,
            },
            qp_type: ibv_qp_type::IBV_QPT_RC,
            sq_sig_all: 0,
        };
        // SAFETY: the order of the fields makes the completion queue, and the domain that it holds, outlive the pair.
        let pair = unsafe { Owned::new(ibv_create_qp(device.domain.as_ptr(), &mut wanted), ibv_destroy_qp) }
            .during(&device.choice, "create a queue pair")?;
        // Queue pair numbers are reused. A random start keeps a predecessor's stray packets from being accepted.
        let first_packet = RandomState::new().hash_one(()) as u32 & NUMBER_MAX;
        let mut this = Self { pair, completions, address, first_packet };

        let mask =
            ibv_qp_attr_mask::IBV_QP_PKEY_INDEX | ibv_qp_attr_mask::IBV_QP_PORT | ibv_qp_attr_mask::IBV_QP_ACCESS_FLAGS;
        this.enter(ibv_qp_state::IBV_QPS_INIT, mask, "prepare a queue pair", |set| {
            set.pkey_index = device.options.pkey_index;
            set.port_num = device.choice.port;
            set.qp_access_flags = peer_may.0;
        })?;
        Ok(this)
    }

    pub(crate) fn end(&self) -> End {
        // SAFETY: the pair is live, and its number never changes.
        let queue_pair = unsafe { (*self.pair.as_ptr()).qp_num };
        End { port: self.address.facts, queue_pair, first_packet: self.first_packet }
    }

    pub(crate) fn connect(&mut self, peer: &End, terms: Terms) -> Result<()> {
        let (device, first_packet) = (self.completions.device.clone(), self.first_packet);
        let (facts, gid_index) = (self.address.facts, self.address.choice.gid.index);
        let mask = ibv_qp_attr_mask::IBV_QP_AV
            | ibv_qp_attr_mask::IBV_QP_PATH_MTU
            | ibv_qp_attr_mask::IBV_QP_DEST_QPN
            | ibv_qp_attr_mask::IBV_QP_RQ_PSN
            | ibv_qp_attr_mask::IBV_QP_MAX_DEST_RD_ATOMIC
            | ibv_qp_attr_mask::IBV_QP_MIN_RNR_TIMER;
        self.enter(ibv_qp_state::IBV_QPS_RTR, mask, "find a path to the peer's GID", |set| {
            set.path_mtu = (terms.mtu / 128).ilog2();
            set.dest_qp_num = peer.queue_pair;
            set.rq_psn = peer.first_packet;
            set.max_dest_rd_atomic = terms.read_depth.min(facts.reads_served_max);
            set.ah_attr.port_num = device.choice.port;
            set.ah_attr.dlid = peer.port.lid;
            set.ah_attr.sl = device.options.service_level;
            if facts.routes_globally(&peer.port) {
                set.ah_attr.is_global = 1;
                set.ah_attr.grh.dgid = ibv_gid { raw: peer.port.gid.octets() };
                set.ah_attr.grh.sgid_index = gid_index;
                set.ah_attr.grh.traffic_class = device.options.traffic_class;
                set.ah_attr.grh.hop_limit = HOP_LIMIT;
            }
        })?;
        let mask = ibv_qp_attr_mask::IBV_QP_SQ_PSN
            | ibv_qp_attr_mask::IBV_QP_TIMEOUT
            | ibv_qp_attr_mask::IBV_QP_RETRY_CNT
            | ibv_qp_attr_mask::IBV_QP_RNR_RETRY
            | ibv_qp_attr_mask::IBV_QP_MAX_QP_RD_ATOMIC;
        self.enter(ibv_qp_state::IBV_QPS_RTS, mask, "start a queue pair", |set| {
            set.sq_psn = first_packet;
            set.timeout = ACK_TIMEOUT;
            set.retry_cnt = RETRIES;
            set.max_rd_atomic = terms.read_depth.min(facts.reads_sent_max);
        })
    }

    /// Moves to the next state. Attributes in the mask that `fill` leaves alone are zero.
    fn enter(
        &mut self,
        state: ibv_qp_state::Type,
        mask: ibv_qp_attr_mask,
        action: &'static str,
        fill: impl FnOnce(&mut ibv_qp_attr),
    ) -> Result<()> {
        // SAFETY: it is plain data, for which zeros are valid.
        let mut attributes = ibv_qp_attr { qp_state: state, ..unsafe { mem::zeroed() } };
        fill(&mut attributes);
        let mask = mask | ibv_qp_attr_mask::IBV_QP_STATE;
        // SAFETY: the pair is live, and the call only reads the attributes.
        status(unsafe { ibv_modify_qp(self.pair.as_ptr(), &mut attributes, mask.0 as i32) })
            .during(&self.completions.device.choice, action)
    }

    /// As the kernel holds it.
    #[cfg(all(test, feature = "rdma-tests"))]
    pub(crate) fn traffic_class(&self) -> u8 {
        // SAFETY: both are plain data, which the call fills in for a live pair.
        unsafe {
            let (mut found, mut initial): (ibv_qp_attr, ibv_qp_init_attr) = mem::zeroed();
            status(ibv_query_qp(self.pair.as_ptr(), &mut found, ibv_qp_attr_mask::IBV_QP_AV.0 as i32, &mut initial))
                .unwrap();
            found.ah_attr.grh.traffic_class
        }
    }

    /// Returns how many of the requests the queue accepted.
    pub(crate) fn post_reads(&mut self, lane: usize, requests: &[Request]) -> Result<usize> {
        self.post(ibv_wr_opcode::IBV_WR_RDMA_READ, lane, requests)
    }

    /// The opcode is an argument so that a test can show that a write is refused.
    pub(crate) fn post(&mut self, opcode: ibv_wr_opcode::Type, lane: usize, requests: &[Request]) -> Result<usize> {
        let target = |Request { piece, .. }: &Request| ibv_sge {
            addr: piece.local,
            length: piece.bytes,
            lkey: piece.local_keys[lane],
        };
        let mut targets: Vec<_> = requests.iter().map(target).collect();
        let work = |(request, target): (&Request, &mut ibv_sge)| ibv_send_wr {
            wr_id: request.number,
            sg_list: target,
            num_sge: 1,
            opcode,
            send_flags: if request.is_signalled { ibv_send_flags::IBV_SEND_SIGNALED.0 } else { 0 },
            wr: wr_t { rdma: rdma_t { remote_addr: request.piece.remote, rkey: request.piece.remote_keys[lane] } },
            // SAFETY: it is plain data, for which zeros are valid.
            ..unsafe { mem::zeroed() }
        };
        let mut chain: Vec<_> = requests.iter().zip(&mut targets).map(work).collect();
        let mut head = ptr::null_mut();
        for work in chain.iter_mut().rev() {
            work.next = mem::replace(&mut head, work);
        }
        let mut refused = ptr::null_mut();
        // SAFETY: the chain and its targets outlive the call, which copies them. The NIC holds each target to its key,
        // and whoever registered that memory allowed reads to land in it.
        match unsafe { ibv_post_send(self.pair.as_ptr(), head, &mut refused) } {
            // The queue is full, and took those before the one that it names.
            libc::ENOMEM if !refused.is_null() => Ok(chain.iter().take_while(|work| !ptr::eq(*work, refused)).count()),
            code => status(code).map(|()| requests.len()).during(&self.completions.device.choice, "post a read"),
        }
    }
}
