//! How fills are cut into ranges, and ranges merged into runs.

use baton_cache::PagePool;
use baton_pages::{Layout, Memory, PAGE_TOKENS, PageId, Region, Reserved, Span, pages_for};
use proptest::prelude::*;

use super::rig::{fill, nsa};
use crate::runs::{runs, total_len};
use crate::{Error, Manifest, Range};

fn bytes(spans: &[Span]) -> Vec<u64> {
    spans.iter().flat_map(|span| span.address..span.address + span.len as u64).collect()
}

proptest! {
    #[test]
    fn parts_cover_every_valid_row_once_and_keep_to_their_limit(
        regions in prop::collection::vec(prop::collection::vec((1..8usize).prop_map(|words| 4 * words), 1..4), 1..6),
        tokens in 1..600usize,
        bytes_max in 1..40_000usize,
    ) {
        let region = |(layer, row_bytes)| Region::of_tokens(layer, row_bytes);
        let layout = Layout::without_state(regions.into_iter().enumerate().map(region).collect());
        let mut manifest = Manifest::new(&fill(tokens, 0), &layout.descriptors(0, 10, Memory::Host), &[]);
        let (ids, mut covered): (Vec<PageId>, _) = ((0..10).rev().collect(), 0);
        for part in manifest.cut(&manifest.whole()[0], bytes_max).iter().rev() {
            prop_assert!(matches!(manifest.checksums(), Err(Error::Incomplete)));
            let spans = manifest.spans(part, &ids).unwrap();
            prop_assert!(spans.len() == 1 || total_len(&spans) <= bytes_max);
            covered += total_len(&spans);
            manifest.record(part, &vec![0; spans.len()]);
            prop_assert!(matches!(manifest.spans(part, &ids), Err(Error::BadRange)));
        }
        prop_assert_eq!(covered, tokens * layout.bytes_per_token());
        prop_assert_eq!(manifest.checksums().unwrap().len(), pages_for(tokens));
    }

    #[test]
    fn runs_pair_the_same_bytes_as_their_spans_and_none_could_be_longer(
        pieces in prop::collection::vec((1..9usize, 0..2u64, 0..2u64), 0..20),
    ) {
        let (mut from, mut into, mut ends) = (Vec::new(), Vec::new(), (0, 1000));
        for (len, gap_there, gap_here) in pieces {
            from.push(Span { address: ends.0 + gap_there, len });
            into.push(Span { address: ends.1 + gap_here, len });
            ends = (ends.0 + gap_there + len as u64, ends.1 + gap_here + len as u64);
        }
        let runs = runs(&from, &into);
        let (there, here): (Vec<_>, Vec<_>) =
            runs.iter().map(|run| (Span { address: run.offset, ..run.into }, run.into)).unzip();
        prop_assert_eq!((bytes(&there), bytes(&here)), (bytes(&from), bytes(&into)));
        let touch = |pair: &[Span]| pair[0].address + pair[0].len as u64 == pair[1].address;
        prop_assert!(!there.windows(2).zip(here.windows(2)).any(|(there, here)| touch(there) && touch(here)));
    }
}

#[test]
fn freshly_reserved_pages_make_one_run_in_each_region() {
    let reserve = |pages| PagePool::new(pages, None).reserve(20).unwrap().iter().map(Reserved::id).collect::<Vec<_>>();
    let (theirs, ours) = (nsa().descriptors(0, 30, Memory::Host), nsa().descriptors(1 << 30, 40, Memory::Host));
    let manifest = Manifest::new(&fill(20 * PAGE_TOKENS, 0), &ours, &[]);
    let runs_of = |range: &Range| {
        runs(&manifest.spans_in(&theirs, range, &reserve(30)).unwrap(), &manifest.spans(range, &reserve(40)).unwrap())
    };
    assert_eq!(manifest.plan(0..20).iter().flat_map(runs_of).count(), nsa().regions.len());
}
