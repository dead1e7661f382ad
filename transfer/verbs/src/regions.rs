//! Registered memory, and the cutting of runs into reads that each stay within one region on either side.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// Bytes that are contiguous on both sides.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    pub remote: u64,
    pub local: u64,
    pub bytes: u64,
}

/// Addresses that were registered as one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Region {
    pub(crate) range: Range<u64>,
    /// One for each lane.
    pub(crate) keys: Vec<u32>,
}

/// One side's regions, with both their starts and their ends in order.
pub(crate) struct Regions(Vec<Region>);

/// What one READ moves.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Piece<'a> {
    pub(crate) remote: u64,
    pub(crate) local: u64,
    pub(crate) bytes: u32,
    pub(crate) remote_keys: &'a [u32],
    pub(crate) local_keys: &'a [u32],
}

impl Regions {
    pub(crate) fn new(mut regions: Vec<Region>) -> Self {
        regions.sort_by_key(|region| region.range.start);
        regions.dedup_by(|later, earlier| later.range.end <= earlier.range.end);
        Self(regions)
    }

    /// Of the regions that hold the address, the one that reaches furthest.
    fn holding(&self, address: u64) -> Option<&Region> {
        let begun = self.0.partition_point(|region| region.range.start <= address);
        self.0[..begun].last().filter(|region| address < region.range.end)
    }
}

/// Fails unless every byte of every run is registered on both sides.
pub(crate) fn split<'a>(
    runs: &[Run],
    remote: &'a Regions,
    local: &'a Regions,
    piece_bytes_max: u32,
) -> Result<Vec<Piece<'a>>> {
    let mut pieces = Vec::with_capacity(runs.len());
    for run in runs {
        let outside = |side, address| Error::Outside { side, address, bytes: run.bytes };
        let mut rest = *run;
        while rest.bytes > 0 {
            let from = remote.holding(rest.remote).ok_or_else(|| outside("source", run.remote))?;
            let to = local.holding(rest.local).ok_or_else(|| outside("receiver", run.local))?;
            let room = (from.range.end - rest.remote).min(to.range.end - rest.local);
            let bytes = rest.bytes.min(room).min(piece_bytes_max.into());
            pieces.push(Piece {
                remote: rest.remote,
                local: rest.local,
                bytes: bytes as u32,
                remote_keys: &from.keys,
                local_keys: &to.keys,
            });
            rest = Run { remote: rest.remote + bytes, local: rest.local + bytes, bytes: rest.bytes - bytes };
        }
    }
    Ok(pieces)
}

/// The fewest ranges of at most `bytes_max` that cover exactly the given ones, so that nothing is locked twice.
pub(crate) fn cover(ranges: &[Range<u64>], bytes_max: u64) -> Vec<Range<u64>> {
    let mut merged: Vec<_> = ranges.iter().filter(|range| !range.is_empty()).cloned().collect();
    merged.sort_by_key(|range| range.start);
    merged.dedup_by(|later, earlier| {
        let touches = later.start <= earlier.end;
        if touches {
            earlier.end = earlier.end.max(later.end);
        }
        touches
    });
    let cut = |range: Range<u64>| {
        let end = range.end;
        range.step_by(bytes_max as usize).map(move |start| start..end.min(start.saturating_add(bytes_max)))
    };
    merged.into_iter().flat_map(cut).collect()
}
