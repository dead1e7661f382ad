//! An open port.

use std::ffi::CStr;
use std::{mem, slice};

use rdma_sys::*;

use super::{During, Owned, status};
use crate::handshake::PortFacts;
use crate::{Choice, Error, Options, Result};

/// `IBV_QPF_GRH_REQUIRED`, which the bindings lack.
const GRH_REQUIRED: u8 = 1;

pub(crate) struct Device {
    pub(super) domain: Owned<ibv_pd>,
    pub(super) context: Owned<ibv_context>,
    /// As it was when it was opened.
    pub(crate) choice: Choice,
    pub(super) options: Options,
    reads_sent_max: u8,
    reads_served_max: u8,
    pub(crate) region_bytes_max: u64,
    pub(crate) queue_depth_max: u32,
}

/// How a port can be reached at one moment.
#[derive(Clone)]
pub(crate) struct Address {
    pub(crate) choice: Choice,
    pub(crate) facts: PortFacts,
}

impl Device {
    pub(crate) fn open(choice: Choice, options: &Options) -> Result<Self> {
        let context = with_devices(|devices| {
            let found = devices.iter().find(|(name, _)| *name == choice.device);
            let (_, device) = found.ok_or_else(|| Error::Unreachable(choice.device.clone()))?;
            // SAFETY: the device is in a live list, and the context is new.
            unsafe { Owned::new(ibv_open_device(*device), ibv_close_device) }.during(&choice, "be opened")
        })?;
        // SAFETY: it is plain data, for which zeros are valid.
        let mut limits: ibv_device_attr = unsafe { mem::zeroed() };
        // SAFETY: the context is open, and the call fills in `limits`.
        status(unsafe { ibv_query_device(context.as_ptr(), &mut limits) }).during(&choice, "report its limits")?;
        let (entries, index) = (query_port(&context, &choice)?.pkey_tbl_len, options.pkey_index);
        if index >= entries.max(1) {
            return Err(Error::NoPartition { device: choice.device, entries, index });
        }
        // SAFETY: the context is open, and the order of the fields makes it outlive the new domain.
        let domain = unsafe { Owned::new(ibv_alloc_pd(context.as_ptr()), ibv_dealloc_pd) }
            .during(&choice, "create a protection domain")?;

        let depth = |reads: i32| reads.clamp(0, u8::MAX.into()) as u8;
        Ok(Self {
            domain,
            context,
            choice,
            options: options.clone(),
            reads_sent_max: depth(limits.max_qp_init_rd_atom),
            reads_served_max: depth(limits.max_qp_rd_atom),
            region_bytes_max: limits.max_mr_size,
            queue_depth_max: limits.max_qp_wr.min(limits.max_cqe).max(1) as u32,
        })
    }

    /// Read anew for each link: a subnet manager may give out other LIDs, and an interface may get another address.
    pub(crate) fn address(&self) -> Result<Address> {
        let choice = self.choice.again(self.options.gid_index)?;
        let port = query_port(&self.context, &choice)?;
        let facts = PortFacts {
            fabric: choice.gid.fabric,
            gid: choice.gid.address,
            lid: port.lid,
            needs_global_route: port.flags & GRH_REQUIRED != 0,
            rail: choice.rail,
            mtu: 128 << port.active_mtu,
            message_bytes_max: port.max_msg_sz,
            reads_sent_max: self.reads_sent_max,
            reads_served_max: self.reads_served_max,
        };
        Ok(Address { choice, facts })
    }
}

fn query_port(context: &Owned<ibv_context>, choice: &Choice) -> Result<ibv_port_attr> {
    // SAFETY: it is plain data, for which zeros are valid.
    let mut port: ibv_port_attr = unsafe { mem::zeroed() };
    // SAFETY: the context is open. The exported function fills in an older structure, which is a prefix of this one.
    status(unsafe { ibv_query_port(context.as_ptr(), choice.port, (&raw mut port).cast()) })
        .during(choice, "describe its port")?;
    Ok(port)
}

/// The devices that libibverbs has a driver and a device file for.
pub(crate) fn device_names() -> Vec<String> {
    with_devices(|devices| devices.iter().map(|(name, _)| name.clone()).collect())
}

fn with_devices<T>(visit: impl FnOnce(&[(String, *mut ibv_device)]) -> T) -> T {
    let mut count = 0;
    // SAFETY: the call only writes the count.
    let list = unsafe { ibv_get_device_list(&mut count) };
    if list.is_null() {
        return visit(&[]);
    }
    // SAFETY: the list holds `count` devices, each with a name, until it is freed.
    let devices: Vec<_> = unsafe {
        let name = |device| CStr::from_ptr(ibv_get_device_name(device)).to_string_lossy().into_owned();
        slice::from_raw_parts(list, count as usize).iter().map(|&device| (name(device), device)).collect()
    };
    let result = visit(&devices);
    // SAFETY: a device that was opened meanwhile outlives the list.
    unsafe { ibv_free_device_list(list) };
    result
}
