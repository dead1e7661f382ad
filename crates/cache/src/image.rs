//! A whole page as one run of bytes, which is how the host tier and the store keep it.
//!
//! An image is the page's rows in each buffer of the layout, and then a seal: a digest of its key and of the
//! checksums that the pool itself gave. Loading checks the seal against the pool again, so it vouches for every copy
//! that the bytes have been through. Stored pages are images, so this format never changes within a store's version.

use std::sync::Arc;

use baton_pages::{BufferDescriptor, Digest, Filled, PageId, PageKey, Pool, PoolError, Reserved, Span, Staging};

const SEAL_BYTES: usize = 32;

/// The size of one page's image.
pub fn image_bytes(pool: &dyn Pool) -> usize {
    pool.buffers().iter().map(BufferDescriptor::page_bytes).sum::<usize>() + SEAL_BYTES
}

pub(crate) fn save(pool: &dyn Pool, key: &PageKey, page: &Filled, image: &mut [u8]) -> Result<(), PoolError> {
    let (spans, (rows, sealed)) = (spans(pool, page.id()), image.split_at_mut(image.len() - SEAL_BYTES));
    pool.read(&spans, rows)?;
    sealed.copy_from_slice(seal(pool, key, &spans)?.as_bytes());
    Ok(())
}

/// Says whether `page` now holds what was saved under `key`.
pub(crate) fn load(pool: &dyn Pool, key: &PageKey, image: &[u8], page: &Reserved) -> bool {
    let Some((rows, sealed)) = image.split_last_chunk::<SEAL_BYTES>() else { return false };
    let spans = spans(pool, page.id());
    pool.write(&spans, rows).and_then(|()| seal(pool, key, &spans)).is_ok_and(|seal| seal.as_bytes() == sealed)
}

fn spans(pool: &dyn Pool, page: PageId) -> Vec<Span> {
    pool.buffers().iter().map(|buffer| buffer.span(page, buffer.rows)).collect()
}

fn seal(pool: &dyn Pool, key: &PageKey, spans: &[Span]) -> Result<Digest, PoolError> {
    let sums: Vec<u8> = pool.checksums(spans)?.into_iter().flat_map(u64::to_le_bytes).collect();
    Ok(Digest::of([key.as_bytes().as_slice(), &sums]))
}

/// The same memory with its state slots for pages, so that a snapshot has an image as a page does.
pub fn state_view(pool: Arc<dyn Pool>) -> Arc<dyn Pool> {
    Arc::new(StateView(pool))
}

struct StateView(Arc<dyn Pool>);

impl Pool for StateView {
    fn buffers(&self) -> &[BufferDescriptor] {
        self.0.state_buffers()
    }

    fn read(&self, spans: &[Span], bytes: &mut [u8]) -> Result<(), PoolError> {
        self.0.read(spans, bytes)
    }

    fn write(&self, spans: &[Span], bytes: &[u8]) -> Result<(), PoolError> {
        self.0.write(spans, bytes)
    }

    fn checksums(&self, spans: &[Span]) -> Result<Vec<u64>, PoolError> {
        self.0.checksums(spans)
    }

    fn staging(&self, bytes: usize) -> Result<Box<dyn Staging>, PoolError> {
        self.0.staging(bytes)
    }
}
