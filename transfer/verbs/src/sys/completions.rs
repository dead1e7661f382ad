//! A completion queue, and sleeping until one has news.

use std::ffi::{CStr, c_int};
use std::sync::Arc;
use std::time::Duration;
use std::{io, mem, ptr};

use rdma_sys::*;

use super::{Device, During, Owned, status};
use crate::{Error, Result};

/// Completions taken in one call. Few requests are signalled, so this is nearly always all of them.
const POLL_MAX: usize = 16;

pub(crate) struct Completions {
    pub(super) queue: Owned<ibv_cq>,
    channel: Owned<ibv_comp_channel>,
    pub(super) device: Arc<Device>,
    /// Whether the next completion will make the channel readable.
    is_armed: bool,
}

impl Completions {
    pub(super) fn new(device: &Arc<Device>, capacity: u32) -> Result<Self> {
        let context = device.context.as_ptr();
        // SAFETY: the context is open and outlives the new channel.
        let channel = unsafe { Owned::new(ibv_create_comp_channel(context), ibv_destroy_comp_channel) }
            .during(&device.choice, "create a completion channel")?;
        // SAFETY: likewise, and the order of the fields makes the channel outlive the new queue.
        let queue = unsafe {
            Owned::new(ibv_create_cq(context, capacity as c_int, ptr::null_mut(), channel.as_ptr(), 0), ibv_destroy_cq)
        };
        let queue = queue.during(&device.choice, "create a completion queue")?;
        Ok(Self { queue, channel, device: device.clone(), is_armed: false })
    }

    /// The id of the latest of the completions that are waiting, or the first failure among them.
    pub(crate) fn latest(&mut self) -> Result<Option<u64>> {
        // SAFETY: they are plain data, for which zeros are valid.
        let mut entries: [ibv_wc; POLL_MAX] = unsafe { mem::zeroed() };
        // SAFETY: the queue is live, and there is room for as many entries as are asked for.
        let count = unsafe { ibv_poll_cq(self.queue.as_ptr(), POLL_MAX as c_int, entries.as_mut_ptr()) };
        let failed = |cause| Error::Read { device: self.device.choice.device.clone(), cause };
        let count = usize::try_from(count).map_err(|_| failed("its completion queue is broken".to_owned()))?;
        match entries[..count].iter().find(|entry| entry.status != ibv_wc_status::IBV_WC_SUCCESS) {
            Some(entry) => Err(failed(describe(entry.status))),
            None => Ok(entries[..count].last().map(|entry| entry.wr_id)),
        }
    }

    fn arm(&mut self) -> Result<()> {
        self.is_armed = true;
        // SAFETY: the queue is live.
        status(unsafe { ibv_req_notify_cq(self.queue.as_ptr(), 0) }).during(&self.device.choice, "ask for an event")
    }

    /// Blocks unless the channel is readable.
    fn take_event(&mut self) -> Result<()> {
        self.is_armed = false;
        let (mut queue, mut context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is live, and the call only writes the two pointers.
        status(unsafe { ibv_get_cq_event(self.channel.as_ptr(), &mut queue, &mut context) })
            .during(&self.device.choice, "deliver an event")?;
        // SAFETY: the event is this queue's. Destroying the queue would wait for ever for this acknowledgement.
        unsafe { ibv_ack_cq_events(queue, 1) };
        Ok(())
    }
}

/// Sleeps until a queue may have a completion, or for `limit` at most. The caller has just found them all empty.
pub(crate) fn wait(mut queues: Vec<&mut Completions>, limit: Duration) -> Result<()> {
    if queues.iter().any(|queue| !queue.is_armed) {
        // A completion that came before the arming raises no event, so the caller must look once more.
        return queues.iter_mut().filter(|queue| !queue.is_armed).try_for_each(|queue| queue.arm());
    }
    let watch = |queue: &&mut Completions| {
        // SAFETY: the channel is live, and its descriptor never changes.
        libc::pollfd { fd: unsafe { (*queue.channel.as_ptr()).fd }, events: libc::POLLIN, revents: 0 }
    };
    let mut watched: Vec<_> = queues.iter().map(watch).collect();
    let milliseconds = limit.as_micros().div_ceil(1000).try_into().unwrap_or(c_int::MAX);
    // SAFETY: the pointer and the length are those of `watched`.
    if unsafe { libc::poll(watched.as_mut_ptr(), watched.len() as libc::nfds_t, milliseconds) } < 0 {
        let cause = io::Error::last_os_error();
        if cause.kind() != io::ErrorKind::Interrupted {
            return Err(cause).during(&queues[0].device.choice, "wait for an event");
        }
    }
    queues.iter_mut().zip(watched).filter(|(_, entry)| entry.revents != 0).try_for_each(|(queue, _)| queue.take_event())
}

fn describe(status: ibv_wc_status::Type) -> String {
    // SAFETY: any status gives a static string.
    let name = unsafe { CStr::from_ptr(ibv_wc_status_str(status)) }.to_string_lossy();
    match status {
        ibv_wc_status::IBV_WC_RETRY_EXC_ERR => format!("the peer is gone, or its GID cannot be reached ({name})"),
        ibv_wc_status::IBV_WC_REM_ACCESS_ERR | ibv_wc_status::IBV_WC_REM_INV_REQ_ERR => {
            format!("the peer's NIC refused it ({name})")
        }
        _ => name.into_owned(),
    }
}
