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
    Error, Peers, Result, Team,
    cuda::driver::{Address, Context, Stream},
};

/// How often a wait that NCCL cannot interrupt looks up.
const POLL: Duration = Duration::from_millis(20);
/// Queueing a collective takes microseconds, so a call that lasts this long is waiting for a rank that has gone.
const QUEUEING_TIME_MAX: Duration = Duration::from_secs(1);

/// An `ncclResult_t`, as a number because a newer library may have more of them.
type Status = c_int;

/// Sums are of bf16. Everything else is moved as bytes.
const BF16: ncclDataType_t = ncclDataType_t::ncclBfloat16;
const BYTES: ncclDataType_t = ncclDataType_t::ncclUint8;
const IN_PROGRESS: Status = 7;

type Reduce =
    unsafe extern "C" fn(Address, Address, usize, ncclDataType_t, ncclRedOp_t, ncclComm_t, CUstream) -> Status;
type Pass = unsafe extern "C" fn(Address, usize, ncclDataType_t, c_int, ncclComm_t, CUstream) -> Status;

struct Api {
    unique_id: unsafe extern "C" fn(*mut ncclUniqueId) -> Status,
    init_rank: unsafe extern "C" fn(*mut ncclComm_t, c_int, ncclUniqueId, c_int) -> Status,
    all_gather: unsafe extern "C" fn(Address, Address, usize, ncclDataType_t, ncclComm_t, CUstream) -> Status,
    broadcast: unsafe extern "C" fn(Address, Address, usize, ncclDataType_t, c_int, ncclComm_t, CUstream) -> Status,
    all_reduce: Reduce,
    reduce_scatter: Reduce,
    send: Pass,
    receive: Pass,
    group_start: unsafe extern "C" fn() -> Status,
    group_end: unsafe extern "C" fn() -> Status,
    async_error: unsafe extern "C" fn(ncclComm_t, *mut Status) -> Status,
    abort: unsafe extern "C" fn(ncclComm_t) -> Status,
    describe: unsafe extern "C" fn(Status) -> *const c_char,
    _library: Library,
}

/// Bytes that go to one member, or come from it.
#[derive(Clone, Copy)]
pub(in crate::cuda) struct Parcel {
    pub place: usize,
    pub address: Address,
    pub bytes: usize,
}

impl Api {
    fn get() -> Result<&'static Self> {
        static API: OnceLock<Result<Api, libloading::Error>> = OnceLock::new();
        API.get_or_init(Self::load).as_ref().map_err(|error| {
            let cause = std::error::Error::source(error).unwrap_or(error);
            Error::Unsupported(format!(
                "a group of GPUs needs NCCL: install libnccl.so.2 and add it to LD_LIBRARY_PATH ({cause})"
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
                broadcast: *library.get("ncclBroadcast")?,
                all_reduce: *library.get("ncclAllReduce")?,
                send: *library.get("ncclSend")?,
                receive: *library.get("ncclRecv")?,
                group_start: *library.get("ncclGroupStart")?,
                group_end: *library.get("ncclGroupEnd")?,
                async_error: *library.get("ncclCommGetAsyncError")?,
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

/// This rank's end of the links between a team's cards. Every member gives a collective the same count.
pub(in crate::cuda) struct Communicator {
    api: &'static Api,
    context: Arc<Context>,
    raw: ncclComm_t,
    /// Held while a collective is queued.
    queueing: Mutex<()>,
    /// Held while NCCL is asked for its errors.
    polling: Mutex<()>,
    aborting: AtomicBool,
    aborted: Once,
}

// SAFETY: one thread at a time queues work, and NCCL lets any other abort.
unsafe impl Send for Communicator {}
// SAFETY: as above.
unsafe impl Sync for Communicator {}

impl Communicator {
    /// Returns once every rank has made this call, or the group has failed.
    pub(super) fn connect(context: &Arc<Context>, peers: &dyn Peers, team: &Team) -> Result<Self> {
        let (api, mut id) = (Api::get()?, ncclUniqueId { internal: [0; _] });
        let (rank, size, context) = (team.place as c_int, team.ranks.len() as c_int, context.clone());
        if rank == 0 {
            // SAFETY: it writes one id.
            api.check(unsafe { (api.unique_id)(&mut id) }, "making an id")?;
        }
        let bytes = team.broadcast(peers, &id.internal.map(|byte| byte as u8))?;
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
        let (queueing, polling, aborting) = Default::default();
        Ok(Self { api, context, raw, queueing, polling, aborting, aborted: Once::new() })
    }

    /// Queues the copying of each member's `bytes` at `own` to every member's `all`, in their order.
    pub(in crate::cuda) fn all_gather(&self, stream: &Stream, own: Address, all: Address, bytes: usize) -> Result<()> {
        // SAFETY: the communicator is live, and the caller owns both ranges.
        self.queue("gathering rows", || unsafe { (self.api.all_gather)(own, all, bytes, BYTES, self.raw, stream.raw) })
    }

    /// Queues the reverse, in which `own` gets the sum of the `count` values that the members hold for it.
    pub(in crate::cuda) fn reduce_scatter(
        &self,
        stream: &Stream,
        all: Address,
        own: Address,
        count: usize,
    ) -> Result<()> {
        self.reduce(self.api.reduce_scatter, stream, [all, own], count)
    }

    pub(super) fn all_reduce(&self, stream: &Stream, values: Address, count: usize) -> Result<()> {
        self.reduce(self.api.all_reduce, stream, [values; 2], count)
    }

    fn reduce(&self, call: Reduce, stream: &Stream, [from, to]: [Address; 2], count: usize) -> Result<()> {
        // SAFETY: as in `all_gather`.
        self.queue("summing rows", || unsafe {
            call(from, to, count, BF16, ncclRedOp_t::ncclSum, self.raw, stream.raw)
        })
    }

    /// Queues the copying of the first member's bytes over the others'.
    pub(super) fn broadcast(&self, stream: &Stream, at: Address, bytes: usize) -> Result<()> {
        // SAFETY: as in `all_gather`.
        self.queue("sharing tokens", || unsafe { (self.api.broadcast)(at, at, bytes, BYTES, 0, self.raw, stream.raw) })
    }

    /// Queues parcels that all travel at once. Those between two members are matched in order, and empty ones skipped.
    pub(in crate::cuda) fn exchange(&self, stream: &Stream, sent: &[Parcel], received: &[Parcel]) -> Result<()> {
        let calls = sent.iter().map(|parcel| (self.api.send, parcel));
        let calls = calls.chain(received.iter().map(|parcel| (self.api.receive, parcel)));
        // SAFETY: as in `all_gather`. The group is ended on this thread whatever its calls return.
        self.queue("exchanging rows", || unsafe {
            let mut statuses = vec![(self.api.group_start)()];
            for (call, &Parcel { place, address, bytes }) in calls.filter(|(_, parcel)| parcel.bytes > 0) {
                statuses.push(call(address, bytes, BYTES, place as c_int, self.raw, stream.raw));
            }
            statuses.push((self.api.group_end)());
            statuses.into_iter().find(|&status| status != 0).unwrap_or(0)
        })
    }

    /// A link that breaks fails no call. Its collectives just never end, and only this tells.
    pub(super) fn check_links(&self) -> Result<()> {
        let (_polling, mut status) = (self.polling.lock(), 0);
        if self.aborting.load(SeqCst) {
            return Ok(());
        }
        // SAFETY: an abort waits for the lock, so the communicator is live.
        self.api.check(unsafe { (self.api.async_error)(self.raw, &mut status) }, "looking at its links")?;
        self.api.check(if status == IN_PROGRESS { 0 } else { status }, "using a link")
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
            drop(self.polling.lock());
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
