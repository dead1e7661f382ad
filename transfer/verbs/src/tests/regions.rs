//! Cutting memory into regions and runs into pieces, and blaming the memlock limit.

use std::io;
use std::ops::Range;

use crate::memlock::blame;
use crate::regions::{Region, Regions, cover, split};
use crate::{Error, Run};

/// Each region's key is its place in the list.
fn regions(ranges: &[Range<u64>]) -> Regions {
    Regions::new(ranges.iter().zip(0..).map(|(range, key)| Region { range: range.clone(), keys: vec![key] }).collect())
}

#[test]
fn a_run_is_cut_at_the_message_limit_and_at_either_sides_region_ends() {
    let (remote, local) = (regions(&[150..300, 100..150]), regions(&[1000..1100, 1100..2000]));
    let runs = [Run { remote: 120, local: 1000, bytes: 130 }, Run { remote: 0, local: 0, bytes: 0 }];
    let pieces = split(&runs, &remote, &local, 50).unwrap();
    let pieces: Vec<_> =
        pieces.iter().map(|p| (p.remote, p.local, p.bytes, p.remote_keys[0], p.local_keys[0])).collect();
    assert_eq!(pieces, [(120, 1000, 30, 1, 0), (150, 1030, 50, 0, 0), (200, 1080, 20, 0, 0), (220, 1100, 30, 0, 1)]);
}

#[test]
fn a_run_passes_only_if_each_of_its_bytes_is_registered() {
    let ranges = [4..12, 6..8, 10..14, 14..16, 20..24];
    let (holed, whole) = (regions(&ranges), regions(&[0..50, 50..100]));
    for (start, bytes) in (0..26).flat_map(|start| (1..26).map(move |bytes| (start, bytes))) {
        let inside = (start..start + bytes).all(|byte| ranges.iter().any(|range| range.contains(&byte)));
        let from = split(&[Run { remote: start, local: 0, bytes }], &holed, &whole, 3);
        let to = split(&[Run { remote: 0, local: start, bytes }], &whole, &holed, 3);
        assert_eq!(matches!(from, Err(Error::Outside { side: "source", .. })), !inside, "{bytes} at {start}");
        assert_eq!(matches!(to, Err(Error::Outside { side: "receiver", .. })), !inside, "{bytes} at {start}");
    }
    let top = regions(&[0..8, u64::MAX - 8..u64::MAX]);
    assert!(split(&[Run { remote: u64::MAX - 4, local: 0, bytes: u64::MAX }], &top, &whole, 3).is_err());
}

#[test]
fn overlapping_ranges_are_registered_once_and_long_ones_in_parts() {
    let ranges = [30..35, 0..10, 5..8, 8..22, 25..25, 35..36];
    assert_eq!(cover(&ranges, u64::MAX), [0..22, 30..36]);
    assert_eq!(cover(&ranges, 10), [0..10, 10..20, 20..22, 30..36]);
}

#[test]
fn the_memlock_limit_is_blamed_only_if_it_is_too_low() {
    let message = |kind: io::ErrorKind, limit| {
        blame(Error::Verb { device: "nic".into(), action: "register", cause: kind.into() }, limit, 1000).to_string()
    };
    let low = message(io::ErrorKind::OutOfMemory, Some(64));
    assert!(low.contains("needs 1000 bytes") && low.contains("limit is 64 bytes"), "{low}");
    assert!(message(io::ErrorKind::PermissionDenied, Some(0)).contains("limit is 0 bytes"));
    assert!(message(io::ErrorKind::OutOfMemory, Some(1000)).starts_with("nic cannot register"));
    assert!(message(io::ErrorKind::OutOfMemory, None).starts_with("nic cannot register"));
    assert!(message(io::ErrorKind::InvalidInput, Some(64)).starts_with("nic cannot register"));
}
