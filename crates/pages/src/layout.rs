//! Where a page's bytes lie in a pool.
//!
//! ```text
//! pool    | region 0                   | region 1                   | ...
//! region  | page 0 | page 1 | ...      |
//! page    | 64 rows of buffer a | 64 rows of buffer b |
//! ```
//!
//! Most regions have one buffer. An index region has two, its keys and their scales, so that the valid rows of a
//! partly filled page are still one run of bytes in each.

use crate::{Digest, PAGE_TOKENS, PageId};

/// Regions start on this boundary, which suits every vector load and copy engine.
const REGION_ALIGNMENT: usize = 256;

/// The shape of a page, whatever the pool's size and place.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    pub regions: Vec<Region>,
}

/// One array of pages.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Region {
    pub layer: usize,
    /// The bytes a token takes in each of the region's buffers. Each is a multiple of 4.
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
    pub fn bytes_per_token(&self) -> usize {
        self.regions.iter().flat_map(|region| &region.row_bytes).sum()
    }

    /// The size of a pool of `pages` pages.
    pub fn pool_bytes(&self, pages: usize) -> usize {
        self.regions.iter().map(|region| region.bytes(pages)).sum()
    }

    /// Describes a pool of `pages` pages, at least one, that starts at `base`.
    pub fn descriptors(&self, mut base: u64, pages: usize, memory: Memory) -> Vec<BufferDescriptor> {
        let mut buffers = Vec::new();
        for region in &self.regions {
            let (layer, page_stride, mut start) = (region.layer, region.page_stride(), base);
            for &row_bytes in &region.row_bytes {
                let len = (pages - 1) * page_stride + PAGE_TOKENS * row_bytes;
                buffers.push(BufferDescriptor { layer, base: start, len, page_stride, row_bytes, memory });
                start += (PAGE_TOKENS * row_bytes) as u64;
            }
            base += region.bytes(pages) as u64;
        }
        buffers
    }

    pub fn digest(&self) -> Digest {
        let numbers = |region: &Region| -> Vec<u8> {
            [PAGE_TOKENS, region.layer]
                .iter()
                .chain(&region.row_bytes)
                .flat_map(|&n| (n as u64).to_le_bytes())
                .collect()
        };
        Digest::of(self.regions.iter().map(numbers))
    }
}

impl Region {
    fn page_stride(&self) -> usize {
        PAGE_TOKENS * self.row_bytes.iter().sum::<usize>()
    }

    fn bytes(&self, pages: usize) -> usize {
        (pages * self.page_stride()).next_multiple_of(REGION_ALIGNMENT)
    }
}

impl BufferDescriptor {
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
        let regions = vec![Region { layer: 0, row_bytes: vec![656] }, Region { layer: 0, row_bytes: vec![128, 4] }];
        let layout = Layout { regions };
        let [latent, keys, scales] = layout.descriptors(4096, 3, Memory::Host)[..] else { panic!("three buffers") };
        assert_eq!(layout.bytes_per_token(), 656 + 132);
        assert_eq!(keys.base, latent.base + 3 * 64 * 656);
        assert_eq!(keys.span(2, 5), Span { address: keys.base + 2 * 8448, len: 5 * 128 });
        assert_eq!(scales.span(2, 5), Span { address: keys.base + 2 * 8448 + 8192, len: 5 * 4 });
        assert_eq!(scales.base + scales.len as u64, 4096 + layout.pool_bytes(3) as u64);
    }
}
