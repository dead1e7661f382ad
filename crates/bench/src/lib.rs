//! What `baton bench serve` and `baton bench routing` do. Each takes its options as a struct that clap can fill.

pub mod routing;
pub mod serve;
mod trace;

use std::ops::RangeInclusive;

use clap::builder::RangedU64ValueParser;

fn count(range: RangeInclusive<u64>) -> RangedU64ValueParser<usize> {
    range.into()
}
