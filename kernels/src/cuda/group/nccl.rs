//! NCCL behind an owning type.
//!
//! The types are cudarc's, but its loader is not used: it never tries `libnccl.so.2`, which is the only name that NCCL's
//! runtime packages install.

#![allow(unsafe_code)]

use std::{
    ffi::{CStr, c_char, c_int},
    ptr,
    sync::{
        Arc, Mutex, Once, OnceLock,
        atomic::{AtomicBool, Ordering::SeqCst},
        mpsc,
    },
    thread,
    time::{Duration, Instant},
};

use cudarc::{
    driver::sys::CUstream,
    nccl::sys::{ncclComm_t, ncclDataType_t, ncclRedOp_t, ncclUniqueId},
};
use libloading::Library;

use crate::{
    Error, Peers, Result,
    cuda::driver::{Address, Context, Stream},
};

/// How often a wait that NCCL cannot interrupt looks up.
const POLL: Duration = Duration::from_millis(20);
/// Queueing a collective takes microseconds, so a call that lasts this long is waiting for a rank that has gone.
const QUEUEING_TIME_MAX: Duration = Duration::from_secs(1);

/// An `ncclResult_t`, as a number because a newer library may have more of them.
type Status = c_int;

struct Api {
    unique_id: unsafe extern "C" fn(*mut ncclUniqueId) -> Status,
    init_rank: unsafe extern "C" fn(*mut ncclComm_t, c_int, ncclUniqueId, c_int) -> Status,
    all_gather: unsafe extern "C" fn(Address, Address, usize, ncclDataType_t, ncclComm_t, CUstream) -> Status,
    reduce_scatter:
        unsafe extern "C" fn(Address, Address, usize, ncclDataType_t, ncclRedOp_t, ncclComm_t, CUstream) -> Status,
    abort: unsafe extern "C" fn(ncclComm_t) -> Status,
    describe: unsafe extern "C" fn(Status) -> *const c_char,
    _library: Library,
}

impl Api {
    fn get() -> Result<&'static Self> {
        static API: OnceLock<Result<Api, libloading::Error>> = OnceLock::new();
        API.get_or_init(Self::load).as_ref().map_err(|error| {
            let cause = std::error::Error::source(error).unwrap_or(error);
            Error::Unsupported(format!(
                "expert parallelism on GPUs needs NCCL: install libnccl.so.2 and add it to LD_LIBRARY_PATH ({cause})"
            ))
        })
    }

    fn load() -> Result<Self, libloading::Error> {
        // SAFETY: NCCL's initialisers ask nothing of us. Each type is that of `nccl.h`, with device pointers as numbers,
        // and the functions stay beside their library.
        unsafe {
            let library = Library::new("libnccl.so.2").or_else(|first| Library::new("libnccl.so").or(Err(first)))?;
            Ok(Self {
                unique_id: *library.get("ncclGetUniqueId")?,
                init_rank: *library.get("ncclCommInitRank")?,
                all_gather: *library.get("ncclAllGather")?,
                reduce_scatter: *library.get("ncclReduceScatter")?,
                abort: *library.get("ncclCommAbort")?,
                describe: *library.get("ncclGetErrorString")?,
                _library: library,
            })
        }
    }

    fn check(&self, status: Status, doing: &str) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: any status has a static description.
        let cause = unsafe { CStr::from_ptr((self.describe)(status)) }.to_string_lossy();
        Err(Error::Driver(format!("NCCL failed while {doing}: {cause} (NCCL_DEBUG=WARN says more)")))
    }
}

/// This rank's end of the links between the group's cards. Collectives are of bf16, and every rank gives one count.
pub(super) struct Communicator {
    api: &'static Api,
    context: Arc<Context>,
    raw: ncclComm_t,
    /// Held while a collective is queued.
    queueing: Mutex<()>,
    aborting: AtomicBool,
    aborted: Once,
}

// SAFETY: one thread at a time queues work, and NCCL lets any other abort.
unsafe impl Send for Communicator {}
// SAFETY: as above.
unsafe impl Sync for Communicator {}

impl Communicator {
    /// Returns once every rank has made this call, or the group has failed.
    pub(super) fn connect(context: &Arc<Context>, peers: &dyn Peers) -> Result<Self> {
        let (api, mut id) = (Api::get()?, ncclUniqueId { internal: [0; _] });
        let (rank, size, context) = (peers.rank() as c_int, peers.size() as c_int, context.clone());
        if rank == 0 {
            // SAFETY: it writes one id.
            api.check(unsafe { (api.unique_id)(&mut id) }, "making an id")?;
        }
        let bytes = peers.broadcast(&id.internal.map(|byte| byte as u8))?;
        id.internal.iter_mut().zip(bytes).for_each(|(ours, byte)| *ours = byte as c_char);

        // Until it returns there is nothing to abort, so if a rank dies meanwhile this thread is left behind.
        let (done, outcome) = mpsc::sync_channel(1);
        thread::spawn(move || done.send(Self::init(api, context, id, rank, size)));
        loop {
            match outcome.recv_timeout(POLL) {
                Ok(outcome) => return outcome,
                Err(_) => peers.check()?,
            }
        }
    }

    fn init(api: &'static Api, context: Arc<Context>, id: ncclUniqueId, rank: c_int, size: c_int) -> Result<Self> {
        context.bind()?;
        let mut raw = ptr::null_mut();
        // SAFETY: the card's context is bound, and the id is rank 0's.
        api.check(unsafe { (api.init_rank)(&mut raw, size, id, rank) }, "connecting the ranks")?;
        Ok(Self { api, context, raw, queueing: Mutex::new(()), aborting: false.into(), aborted: Once::new() })
    }

    /// Queues the copying of each rank's `count` values at `own` to every rank's `all`, in rank order.
    pub(super) fn all_gather(&self, stream: &Stream, own: Address, all: Address, count: usize) -> Result<()> {
        // SAFETY: the communicator is live, and the caller owns both ranges.
        self.queue("gathering rows", || unsafe {
            (self.api.all_gather)(own, all, count, ncclDataType_t::ncclBfloat16, self.raw, stream.raw)
        })
    }

    /// Queues the reverse, in which `own` gets the sum of what the ranks hold for it.
    pub(super) fn reduce_scatter(&self, stream: &Stream, all: Address, own: Address, count: usize) -> Result<()> {
        let (bf16, sum) = (ncclDataType_t::ncclBfloat16, ncclRedOp_t::ncclSum);
        // SAFETY: as in `all_gather`.
        self.queue("summing rows", || unsafe {
            (self.api.reduce_scatter)(all, own, count, bf16, sum, self.raw, stream.raw)
        })
    }

    fn queue(&self, doing: &str, call: impl FnOnce() -> Status) -> Result<()> {
        let _queueing = self.queueing.lock();
        if self.aborting.load(SeqCst) {
            return Err(Error::Driver(format!("NCCL was aborted before {doing}")));
        }
        self.api.check(call(), doing)
    }

    /// Makes running collectives end at once, with garbage. It returns when the graphs that hold any have been dropped.
    pub(super) fn abort(&self) {
        self.aborted.call_once(|| {
            self.aborting.store(true, SeqCst);
            let start = Instant::now();
            while self.queueing.try_lock().is_err() && start.elapsed() < QUEUEING_TIME_MAX {
                thread::sleep(POLL);
            }
            // SAFETY: this runs once, and no later call reaches NCCL. One that is still inside is stuck, and an abort is
            // NCCL's way to end it.
            let abort = || self.api.check(unsafe { (self.api.abort)(self.raw) }, "closing");
            if let Err(error) = self.context.bind().and_then(|()| abort()) {
                tracing::debug!(%error);
            }
        });
    }
}

impl Drop for Communicator {
    /// An orderly close would wait for the other ranks, which may be gone.
    fn drop(&mut self) {
        self.abort();
    }
}
