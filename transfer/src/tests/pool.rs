//! A pool that knows who claims its pages, and can pass for a GPU's.

use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use baton_pages::{
    BufferDescriptor, HostPool, Layout, Mapping, Memory, PAGE_TOKENS, PageId, PageOwner, Pool, PoolError, Reserved,
    Span,
};

use crate::local::host;

/// What a page holds from the moment of its release. No test's rows have this byte.
pub(super) const RELEASED: u8 = 0xee;
/// Added to a GPU's addresses, so that whatever tries to reach them directly fails.
const OUT_OF_REACH: u64 = 1 << 55;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Call {
    Read,
    Write,
    Checksums,
}

type Hook = Arc<dyn Fn(&TestPool, Call, &[Span]) + Send + Sync>;

pub(super) struct TestPool {
    pub(super) host: HostPool,
    buffers: Vec<BufferDescriptor>,
    shift: u64,
    claims: Vec<AtomicUsize>,
    /// Calls that touched a page that nobody claimed.
    trespasses: AtomicUsize,
    pub(super) bytes_summed: AtomicUsize,
    pub(super) pci_address: OnceLock<String>,
    hook: Mutex<Option<Hook>>,
    this: Weak<Self>,
}

impl TestPool {
    pub(super) fn new(layout: &Layout, pages: usize, memory: Memory) -> Arc<Self> {
        let host = HostPool::new(layout, pages).unwrap();
        let extent = host.extent().unwrap();
        host.write(&[extent], &vec![RELEASED; extent.len]).unwrap();
        let shift = if memory == Memory::Device { OUT_OF_REACH } else { 0 };
        Arc::new_cyclic(|this| Self {
            buffers: layout.descriptors(extent.address + shift, pages, memory),
            claims: (0..pages).map(|_| AtomicUsize::new(0)).collect(),
            trespasses: AtomicUsize::new(0),
            bytes_summed: AtomicUsize::new(0),
            pci_address: OnceLock::new(),
            hook: Mutex::new(None),
            this: this.clone(),
            host,
            shift,
        })
    }

    /// Runs `hook` at the start of each call that touches pages, with addresses in [`Self::host`].
    pub(super) fn intercept(&self, hook: impl Fn(&Self, Call, &[Span]) + Send + Sync + 'static) {
        *self.hook.lock().unwrap() = Some(Arc::new(hook));
    }

    pub(super) fn reserve(self: &Arc<Self>, ids: &[PageId]) -> Vec<Reserved> {
        ids.iter().for_each(|&id| assert_eq!(self.claims[id as usize].fetch_add(1, Ordering::SeqCst), 0));
        ids.iter().map(|&id| Reserved::new(id, self.clone())).collect()
    }

    pub(super) fn in_use(&self) -> usize {
        self.claims.iter().filter(|claims| claims.load(Ordering::SeqCst) > 0).count()
    }

    /// The first `rows` rows of every buffer of a page.
    pub(super) fn spans(&self, page: PageId, rows: usize) -> Vec<Span> {
        self.host.buffers().iter().map(|buffer| buffer.span(page, rows)).collect()
    }

    pub(super) fn bytes(&self, spans: &[Span]) -> Vec<u8> {
        let mut bytes = vec![0; crate::runs::total_len(spans)];
        self.host.read(spans, &mut bytes).unwrap();
        bytes
    }

    /// No page is claimed, none was touched without a claim, and none has been written since its release.
    #[track_caller]
    pub(super) fn assert_clean(&self) {
        assert_eq!((self.in_use(), self.trespasses.load(Ordering::SeqCst)), (0, 0));
        let pages = Span { len: self.extent().unwrap().len - baton_pages::SPARE_BYTES, ..self.host.extent().unwrap() };
        assert!(self.bytes(&[pages]) == vec![RELEASED; pages.len], "a page was written after its release");
    }

    fn call<T>(
        &self,
        call: Call,
        spans: &[Span],
        work: impl FnOnce(&[Span]) -> Result<T, PoolError>,
    ) -> Result<T, PoolError> {
        let spans: Vec<_> = spans.iter().map(|span| Span { address: span.address - self.shift, ..*span }).collect();
        let page_at = |address: u64| {
            let buffer = self
                .host
                .buffers()
                .iter()
                .find(|buffer| (buffer.base..buffer.base + buffer.len as u64).contains(&address))?;
            Some((address - buffer.base) as usize / buffer.page_stride)
        };
        let pages: Vec<_> = spans.iter().filter_map(|span| page_at(span.address)).collect();
        let hook = self.hook.lock().unwrap().clone();
        hook.filter(|_| !pages.is_empty()).inspect(|hook| hook(self, call, &spans));
        let outcome = work(&spans);
        let unclaimed = pages.iter().filter(|&&page| self.claims[page].load(Ordering::SeqCst) == 0);
        self.trespasses.fetch_add(unclaimed.count(), Ordering::SeqCst);
        outcome
    }
}

impl PageOwner for TestPool {
    fn retain(&self, page: PageId) {
        self.claims[page as usize].fetch_add(1, Ordering::SeqCst);
    }

    fn release(&self, page: PageId) {
        if self.claims[page as usize].load(Ordering::SeqCst) == 1 {
            let spans = self.spans(page, PAGE_TOKENS);
            self.host.write(&spans, &vec![RELEASED; crate::runs::total_len(&spans)]).unwrap();
        }
        self.claims[page as usize].fetch_sub(1, Ordering::SeqCst);
    }
}

impl Pool for TestPool {
    fn buffers(&self) -> &[BufferDescriptor] {
        &self.buffers
    }

    fn read(&self, spans: &[Span], bytes: &mut [u8]) -> Result<(), PoolError> {
        self.call(Call::Read, spans, |spans| self.host.read(spans, bytes))
    }

    fn write(&self, spans: &[Span], bytes: &[u8]) -> Result<(), PoolError> {
        self.call(Call::Write, spans, |spans| self.host.write(spans, bytes))
    }

    fn checksums(&self, spans: &[Span]) -> Result<Vec<u64>, PoolError> {
        let sums = self.call(Call::Checksums, spans, |spans| self.host.checksums(spans));
        self.bytes_summed.fetch_add(crate::runs::total_len(spans), Ordering::SeqCst);
        sums
    }

    fn extent(&self) -> Option<Span> {
        self.host.extent().map(|extent| Span { address: extent.address + self.shift, ..extent })
    }

    fn pci_address(&self) -> Option<String> {
        self.pci_address.get().cloned()
    }

    fn export(&self) -> Result<OwnedFd, PoolError> {
        self.host.export()
    }

    fn import(&self, handle: OwnedFd, bytes: usize) -> Result<Box<dyn Mapping>, PoolError> {
        match self.this.upgrade().filter(|_| self.shift != 0) {
            Some(this) => host::map(handle, bytes, this).map_err(|error| PoolError::Device(error.to_string())),
            None => self.host.import(handle, bytes),
        }
    }
}
