//! A pool's memory as arrays: one for each region, one of state slots, and one of its spare bytes.

use std::ops::Range;

use crate::{Layout, PoolError, SPARE_BYTES, Span};

#[derive(Clone, Copy)]
struct Area {
    start: u64,
    stride: usize,
    count: usize,
}

pub(super) struct Areas(Vec<Area>);

impl Areas {
    pub(super) fn new(layout: &Layout, pages: usize, state_slots: usize, mut start: u64) -> Self {
        let mut areas = Vec::new();
        for region in &layout.regions {
            areas.push(Area { start, stride: region.page_stride(), count: pages });
            start += region.bytes(pages) as u64;
        }
        areas.push(Area { start, stride: layout.state_bytes, count: state_slots });
        areas.push(Area { start: start + (state_slots * layout.state_bytes) as u64, stride: SPARE_BYTES, count: 1 });
        Self(areas)
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn extent(&self) -> Span {
        let (first, spare) = (self.0[0], self.0[self.len() - 1]);
        Span { address: first.start, len: (spare.start - first.start) as usize + SPARE_BYTES }
    }

    pub(super) fn address(&self, area: usize, page: usize) -> u64 {
        self.0[area].start + (page * self.0[area].stride) as u64
    }

    /// Cuts a span where pages end. Each piece is an area, a page of it, and bytes of that page.
    pub(super) fn cut(
        &self,
        Span { mut address, mut len }: Span,
    ) -> Result<Vec<(usize, usize, Range<usize>)>, PoolError> {
        let mut pieces = Vec::new();
        while len > 0 {
            let area = self.0.partition_point(|area| area.start <= address).checked_sub(1).ok_or(PoolError::BadSpan)?;
            let Area { start, stride, count } = self.0[area];
            let offset = (address - start) as usize;
            if offset >= stride * count {
                return Err(PoolError::BadSpan);
            }
            let bytes = offset % stride..stride.min((offset % stride).saturating_add(len));
            (address, len) = (address + bytes.len() as u64, len - bytes.len());
            pieces.push((area, offset / stride, bytes));
        }
        Ok(pieces)
    }
}
