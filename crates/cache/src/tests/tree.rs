use std::collections::{BTreeSet, HashMap, HashSet};
use std::iter;

use baton_pages::{Filled, PageId, PageKey};
use baton_protocol::Tier;
use proptest::prelude::*;

use super::*;
use crate::{Eviction, Feed, Lease, Usage, WritePolicy};

fn pool(pages: usize) -> PagePool {
    PagePool::new(pages, Some(Eviction::Lru))
}

fn compute(pool: &PagePool, pages: &[Token]) -> PageTable {
    let mut table = PageTable::new(pool, chain(pages));
    assert!(table.grow(pages.len() * PAGE_TOKENS));
    table.advance(pages.len() * PAGE_TOKENS);
    table
}

#[test]
fn a_partly_filled_page_is_never_shared() {
    let pool = pool(4);
    let mut table = PageTable::new(&pool, chain(&[1, 2]));
    assert!(table.grow(100));
    table.advance(100);
    drop(table);
    assert_eq!(pool.usage(), Usage { total: 4, in_use: 0, cached: 1 });
    assert_eq!(cached(&pool, &[1, 2]), 1);
}

#[test]
fn lru_evicts_the_end_of_the_oldest_sequence_and_lfu_that_of_the_rarest() {
    for (eviction, expected) in [(Eviction::Lru, [1, 2]), (Eviction::Lfu, [2, 1])] {
        let pool = PagePool::new(4, Some(eviction));
        [[1, 2], [1, 2], [3, 4]].iter().for_each(|pages| drop(compute(&pool, pages)));
        drop(pool.reserve(1));
        assert_eq!([cached(&pool, &[1, 2]), cached(&pool, &[3, 4])], expected, "{eviction:?}");
    }
}

#[test]
fn a_look_that_is_not_admitted_is_no_use() {
    let pool = pool(2);
    [[1], [2]].iter().for_each(|pages| drop(compute(&pool, pages)));
    assert_eq!(cached(&pool, &[1]), 1);
    drop(pool.reserve(1));
    assert_eq!([cached(&pool, &[1]), cached(&pool, &[2])], [0, 1]);
}

#[test]
fn a_prefix_that_two_sequences_computed_is_held_once() {
    let pool = pool(4);
    let mut late = PageTable::new(&pool, chain(&[1, 2]));
    assert!(late.grow(128));
    let early = compute(&pool, &[1, 3]);
    late.advance(128);
    assert_eq!((late.pages()[0].id(), pool.usage().in_use), (early.pages()[0].id(), 3));
}

#[test]
fn a_page_that_is_exchanged_or_let_go_of_stays_claimed_until_its_last_step_has_finished() {
    let (pool, [running, queued]) = (pool(4), [Lease::default(), Lease::default()]);
    let mut table = PageTable::new(&pool, chain(&[1, 2]));
    assert!(table.grow(128));
    assert_eq!((table.lend(64, &running), table.lend(65, &queued)), (vec![0], vec![0, 1]));
    drop((compute(&pool, &[1]), running));
    table.advance(64);
    assert_eq!((table.pages()[0].id(), pool.usage().in_use), (2, 3));
    drop(table);
    assert_eq!(pool.usage().in_use, 3);
    drop(queued);
    assert_eq!(pool.usage(), Usage { total: 4, in_use: 0, cached: 1 });
}

#[test]
fn without_prefix_caching_nothing_is_kept() {
    let pool = PagePool::new(4, None);
    drop(compute(&pool, &[1, 2]));
    assert_eq!(pool.usage(), Usage { total: 4, in_use: 0, cached: 0 });
}

#[test]
fn clearing_leaves_a_running_sequence_its_pages() {
    let pool = pool(4);
    let (running, _) = (compute(&pool, &[1]), compute(&pool, &[2, 3]).valid());
    pool.clear();
    assert_eq!((pool.usage(), cached(&pool, &[1])), (Usage { total: 4, in_use: 1, cached: 0 }, 0));
    drop(running);
    pool.allocator().audit();
}

#[test]
fn each_write_policy_names_its_own_pages() {
    let due = |policy, leaving| {
        let pool = pool(6);
        pool.save_by(policy, || {});
        [&[1, 2][..], &[1, 3], &[4]].iter().for_each(|pages| drop(compute(&pool, pages)));
        iter::from_fn(|| pool.next_due(leaving)).collect::<Vec<_>>()
    };
    let keys = |all: &[&[Token]]| Vec::from_iter(all.iter().map(|pages| chain(pages).keys().to_vec()));
    assert_eq!(due(WritePolicy::Through, false), keys(&[&[1, 2], &[1, 3], &[4]]));
    assert_eq!(due(WritePolicy::SecondHit, false), keys(&[&[1]]));
    assert_eq!(due(WritePolicy::Back, false), keys(&[&[1, 2]]));
    assert_eq!(due(WritePolicy::Back, true), keys(&[&[1, 2], &[1, 3], &[4]]));
}

proptest! {
    /// Each page records the prefix that was last written to it, as a device's memory would.
    #[test]
    fn a_table_sees_only_its_own_tokens_the_tree_stays_whole_and_a_feed_mirrors_it(
        eviction in prop_oneof![Just(Eviction::Lru), Just(Eviction::Lfu)],
        turns in prop::collection::vec((prop::collection::vec(0..3 as Token, 1..5), any::<prop::sample::Index>(), 0..4), 1..80),
    ) {
        let pool = PagePool::new(8, Some(eviction));
        let mut written: HashMap<PageId, Vec<Token>> = HashMap::new();
        let mut live: Vec<(Vec<Token>, PageTable)> = Vec::new();
        let (mut feed, mut mirror) = (None, BTreeSet::new());
        for (pages, chosen, turn) in turns {
            let mut table = PageTable::new(&pool, chain(&pages));
            if turn > 0 && table.grow(pages.len() * PAGE_TOKENS) {
                live.push((pages, table));
            } else {
                drop((table, (!live.is_empty()).then(|| live.swap_remove(chosen.index(live.len())))));
            }
            // One sequence computes one more page, so that several can be on their way to the same.
            let chosen = chosen.index(live.len().max(1));
            if let Some((pages, table)) = live.get_mut(chosen).filter(|(_, table)| !table.lacking().is_empty()) {
                let next = table.held().len();
                written.insert(table.pages()[next].id(), pages[..=next].to_vec());
                table.advance((next + 1) * PAGE_TOKENS);
            }

            for (pages, table) in &live {
                for (index, page) in table.pages().iter().enumerate().take(table.held().len()) {
                    prop_assert_eq!(&written[&page.id()], &pages[..=index]);
                }
            }
            let held: HashSet<PageId> = live.iter().flat_map(|(_, table)| table.pages()).map(Filled::id).collect();
            prop_assert_eq!(pool.usage().in_use, held.len());
            if turn == 1 {
                let feed = feed.get_or_insert_with(|| Feed::new(&pool, Tier::Device, || {}));
                while let Some(events) = feed.poll() {
                    prop_assert!(events.added.into_iter().all(|page| mirror.insert(page)));
                    prop_assert!(events.removed.iter().all(|page| mirror.remove(page)));
                }
                prop_assert_eq!(&mirror, &pool.allocator().keys().map(PageKey::short).collect());
            }
            pool.allocator().audit();
        }
        drop(live);
        prop_assert_eq!(pool.reserve(8).map(|pages| pages.len()), Some(8));
    }
}
