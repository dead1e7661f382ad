//! Where a page's bytes lie in a pool.
//!
//! ```text
//! pool    | region 0                   | region 1                   | ... | state slot 0 | state slot 1 | ...
//! region  | page 0 | page 1 | ...      |
//! page    | 64 rows of buffer a | 64 rows of buffer b |
//! ```
//!
//! Most regions have one buffer. An index region has two, its keys and their scales, so that the valid rows of a
//! partly filled page are still one run of bytes in each. A region of compressed rows has fewer than 64 a page.
//!
//! A *state slot* holds all that a sequence keeps beside its pages, or a snapshot of that. Its buffers are only a way
//! to cut it into pieces, so that it is summed, sent and stored by the code that does so for a page.

use crate::{Digest, PAGE_TOKENS, PageId};

/// Regions start on this boundary, which suits every vector load and copy engine.
const REGION_ALIGNMENT: usize = 256;
/// The most of a state slot that one buffer describes.
const STATE_BUFFER_BYTES: usize = 256 << 10;
/// The format of a snapshot's content, which docs/hybrid.md lays out. It is part of every key of a model with state.
const SNAPSHOT_FORMAT: usize = 1;

/// The shape of a page and of a state slot, whatever the pool's size and place.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    pub regions: Vec<Region>,
    /// A multiple of 256. It is 0 for a model that keeps nothing but pages.
    pub state_bytes: usize,
}

/// One array of pages.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Region {
    pub layer: usize,
    /// A page's rows.
    pub rows: usize,
    /// The bytes a row takes in each of the region's buffers. Each is a multiple of 4.
    pub row_bytes: Vec<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Memory {
    Host,
    Device,
}

/// One buffer of one pool: all that a transport needs to know of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BufferDescriptor {
    pub layer: usize,
    /// The address of page 0's first row.
    pub base: u64,
    /// Bytes from `base` to the end of the last page's last row.
    pub len: usize,
    pub page_stride: usize,
    /// A page's rows.
    pub rows: usize,
    pub row_bytes: usize,
    pub memory: Memory,
}

/// A run of bytes in a pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub address: u64,
    pub len: usize,
}

impl Layout {
    pub fn without_state(regions: Vec<Region>) -> Self {
        Self { regions, state_bytes: 0 }
    }

    pub fn page_bytes(&self) -> usize {
        self.regions.iter().map(Region::page_stride).sum()
    }

    pub fn bytes_per_token(&self) -> usize {
        self.page_bytes() / PAGE_TOKENS
    }

    /// The size of `pages` pages. State slots follow them.
    pub fn pool_bytes(&self, pages: usize) -> usize {
        self.regions.iter().map(|region| region.bytes(pages)).sum()
    }

    /// Describes a pool of `pages` pages, at least one, that starts at `base`.
    pub fn descriptors(&self, mut base: u64, pages: usize, memory: Memory) -> Vec<BufferDescriptor> {
        let mut buffers = Vec::new();
        for region in &self.regions {
            let (&Region { layer, rows, .. }, page_stride, mut start) = (region, region.page_stride(), base);
            for &row_bytes in &region.row_bytes {
                let len = (pages - 1) * page_stride + rows * row_bytes;
                buffers.push(BufferDescriptor { layer, base: start, len, page_stride, rows, row_bytes, memory });
                start += (rows * row_bytes) as u64;
            }
            base += region.bytes(pages) as u64;
        }
        buffers
    }

    /// Describes `slots` state slots that start at `base`.
    pub fn state_descriptors(&self, base: u64, slots: usize, memory: Memory) -> Vec<BufferDescriptor> {
        let describe = |offset: usize| {
            let (row_bytes, page_stride) = (STATE_BUFFER_BYTES.min(self.state_bytes - offset), self.state_bytes);
            let len = (slots - 1) * page_stride + row_bytes;
            BufferDescriptor { layer: 0, base: base + offset as u64, len, page_stride, rows: 1, row_bytes, memory }
        };
        let bytes = if slots == 0 { 0 } else { self.state_bytes };
        (0..bytes).step_by(STATE_BUFFER_BYTES).map(describe).collect()
    }

    pub fn digest(&self) -> Digest {
        let mut parts = Vec::new();
        for region in &self.regions {
            parts.push([&[region.rows, region.layer], &region.row_bytes[..]].concat());
        }
        // No region has zero rows.
        if self.state_bytes > 0 {
            parts.push(vec![0, SNAPSHOT_FORMAT, self.state_bytes]);
        }
        Digest::of(parts.iter().map(|part| Vec::from_iter(part.iter().flat_map(|&n| (n as u64).to_le_bytes()))))
    }
}

impl Region {
    /// With a row for each token.
    pub fn of_tokens(layer: usize, row_bytes: Vec<usize>) -> Self {
        Self { layer, rows: PAGE_TOKENS, row_bytes }
    }

    pub fn page_stride(&self) -> usize {
        self.rows * self.row_bytes.iter().sum::<usize>()
    }

    pub(crate) fn bytes(&self, pages: usize) -> usize {
        (pages * self.page_stride()).next_multiple_of(REGION_ALIGNMENT)
    }
}

impl BufferDescriptor {
    pub fn page_bytes(&self) -> usize {
        self.rows * self.row_bytes
    }

    /// The rows of `page` that its first `tokens` have completed.
    pub fn valid_span(&self, page: PageId, tokens: usize) -> Span {
        self.span(page, tokens * self.rows / PAGE_TOKENS)
    }

    /// The first `rows` rows of `page`.
    pub fn span(&self, page: PageId, rows: usize) -> Span {
        Span { address: self.base + (page as usize * self.page_stride) as u64, len: rows * self.row_bytes }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scales_follow_the_keys_of_their_own_page() {
        let regions = vec![Region::of_tokens(0, vec![656]), Region::of_tokens(0, vec![128, 4])];
        let layout = Layout::without_state(regions);
        let [latent, keys, scales] = layout.descriptors(4096, 3, Memory::Host)[..] else { panic!("three buffers") };
        assert_eq!(layout.bytes_per_token(), 656 + 132);
        assert_eq!(keys.base, latent.base + 3 * 64 * 656);
        assert_eq!(keys.span(2, 5), Span { address: keys.base + 2 * 8448, len: 5 * 128 });
        assert_eq!(scales.span(2, 5), Span { address: keys.base + 2 * 8448 + 8192, len: 5 * 4 });
        assert_eq!(scales.base + scales.len as u64, 4096 + layout.pool_bytes(3) as u64);
    }
}
