use std::sync::Arc;

use baton_pages::{HostPool, Layout, PageId, Pool, Region, Span};
use baton_protocol::Tier;
use baton_store::{Config, Store};
use proptest::prelude::*;

use super::*;
use crate::{Eviction, PendingPages, Tiers, image, image_bytes};

/// A worker whose pages have a latent, and index keys with their scales. Each byte is made from the page's key.
struct Rig {
    pool: PagePool,
    memory: Arc<dyn Pool>,
    tiers: Tiers,
}

impl Rig {
    fn new(pages: usize, host_pages: usize, store: Option<&Config>) -> Self {
        let regions = [vec![8], vec![12, 4]].map(|row_bytes| Region::of_tokens(0, row_bytes)).into();
        let memory: Arc<dyn Pool> = Arc::new(HostPool::new(&Layout::without_state(regions), pages).unwrap());
        let store = store.map(|store| Store::open(store, &fingerprint(), image_bytes(&*memory)).unwrap());
        let pool = PagePool::new(pages, Some(Eviction::Lru));
        let tiers = Tiers::new(pool.clone(), Arc::clone(&memory), store).with_host(host_pages, Eviction::Lru).unwrap();
        Self { pool, memory, tiers }
    }

    fn spans(&self, page: PageId) -> Vec<Span> {
        self.memory.buffers().iter().map(|buffer| buffer.span(page, PAGE_TOKENS)).collect()
    }

    /// Serves a request and saves its pages. Says how many the pool had, and how many it had after the host tier's.
    fn serve(&self, pages: &[Token]) -> (usize, usize) {
        let mut table = PageTable::new(&self.pool, chain(pages));
        let had = table.held().len();
        let mut pending = PendingPages::new(&table, self.pool.reserve(pages.len() - had).unwrap());
        self.tiers.load_from_host(&mut pending);
        let (blank, restored) = (pending.finish(&mut table), table.held().len());
        table.push_blank(blank);
        for (index, (key, page)) in table.keys().iter().zip(table.pages()).enumerate() {
            let (content, mut found) = (key.as_bytes().repeat(48), vec![0; 48 * 32]);
            if index >= restored {
                self.memory.write(&self.spans(page.id()), &content).unwrap();
            }
            self.memory.read(&self.spans(page.id()), &mut found).unwrap();
            assert!(found == content, "page {index} of {pages:?} holds something else");
        }
        table.advance(pages.len() * PAGE_TOKENS);
        self.tiers.save_to_host(table.keys());
        self.tiers.save_to_store(table.keys(), || {});
        (had, restored)
    }

    fn errors(&self, tier: Tier) -> u64 {
        self.tiers.statuses().iter().find(|status| status.tier == tier).unwrap().errors
    }
}

#[test]
fn what_the_pool_has_evicted_comes_back_whole_from_the_host_tier() {
    let rig = Rig::new(3, 8, None);
    assert_eq!([&[1, 2, 3][..], &[4, 5], &[1, 2, 3]].map(|pages| rig.serve(pages)), [(0, 0), (0, 0), (1, 3)]);
}

#[test]
fn a_host_tier_that_is_too_small_keeps_the_start_of_a_chain() {
    let rig = Rig::new(4, 2, None);
    rig.serve(&[1, 2, 3, 4]);
    rig.pool.clear();
    assert_eq!(rig.serve(&[1, 2, 3, 4]), (0, 2));
}

#[test]
fn a_damaged_host_page_is_a_counted_miss_and_is_saved_again() {
    let rig = Rig::new(3, 3, None);
    rig.serve(&[1, 2, 3]);
    rig.tiers.damage_host_slot(1);
    for expected in [(0, 1), (0, 3)] {
        rig.pool.clear();
        assert_eq!((rig.serve(&[1, 2, 3]), rig.errors(Tier::Host)), (expected, 1));
    }
}

#[test]
fn a_stored_image_loads_only_under_its_own_key() {
    let folder = tempfile::tempdir().unwrap();
    let config = Config { location: folder.path().join("pages").to_str().unwrap().parse().unwrap(), max_bytes: None };
    Rig::new(2, 1, Some(&config)).serve(&[1, 2]);

    let rig = Rig::new(2, 1, Some(&config));
    let table = PageTable::new(&rig.pool, chain(&[1, 2]));
    let images = rig.tiers.store().unwrap().get(table.keys());
    let mut pending = PendingPages::new(&table, rig.pool.reserve(2).unwrap());
    assert_eq!([1, 0, 1].map(|page| rig.tiers.load(Tier::Storage, &images[page], &mut pending)), [false, true, true]);
    assert_eq!((pending.have(), rig.errors(Tier::Storage)), (2, 1));
}

/// Stored pages outlive releases, so neither this key nor this seal may ever change.
#[test]
fn keys_and_images_are_those_of_format_1() {
    let (rig, key) = (Rig::new(1, 1, None), chain(&[7]).keys()[0]);
    rig.serve(&[7]);
    let mut saved = vec![0; image_bytes(&*rig.memory)];
    image::save(&*rig.memory, &key, &rig.pool.pin(&[key])[0], &mut saved).unwrap();
    let (rows, seal) = saved.split_at(48 * 32);
    assert_eq!(rows, key.as_bytes().repeat(48));
    assert_eq!(key.to_string(), "4e10b1c5940e4eefbf165305a3d517daaf0e2312948a87e9069c3d91b44ee99c");
    assert_eq!(
        seal.iter().map(|byte| format!("{byte:02x}")).collect::<String>(),
        "8484633f55c0f7b12c3d5c5d55fa4da05f35cf0e97cb8ae48f03ebb29b581d65"
    );
}

proptest! {
    #[test]
    fn whatever_the_traffic_a_hit_holds_its_own_bytes_and_both_trees_stay_whole(
        host_pages in 1..12usize,
        requests in prop::collection::vec(prop::collection::vec(0..3 as Token, 1..5), 1..40),
    ) {
        let rig = Rig::new(4, host_pages, None);
        for pages in requests {
            rig.serve(&pages);
            for pool in [&rig.pool, rig.tiers.host().unwrap()] {
                pool.allocator().audit();
                prop_assert_eq!(pool.usage().in_use, 0);
            }
            prop_assert_eq!(cached(rig.tiers.host().unwrap(), &pages), pages.len().min(host_pages));
        }
    }
}

#[test]
fn a_peer_is_lent_the_host_tiers_pages_in_spare_pages_that_are_free_again_afterwards() {
    let rig = Rig::new(64, 128, None);
    let (wanted, other): (Vec<Token>, Vec<Token>) = ((0..4).collect(), (100..162).collect());
    rig.serve(&wanted);
    rig.serve(&other);
    assert_eq!(cached(&rig.pool, &wanted), 2);
    let chain = chain(&wanted);
    let lent = rig.tiers.lend(chain.keys()).unwrap();
    for (key, page) in chain.keys().iter().zip(&lent) {
        let mut found = vec![0; 48 * 32];
        rig.memory.read(&rig.spans(page.id()), &mut found).unwrap();
        assert!(found == key.as_bytes().repeat(48));
    }
    assert_eq!((lent.len(), rig.pool.usage().in_use), (4, 4));
    drop(lent);
    assert_eq!((rig.pool.usage().in_use, rig.pool.has(&chain.keys()[3])), (0, false));

    // Its own sequences keep a 32nd of the pool to grow into.
    let running = rig.pool.reserve(60).unwrap();
    assert!(rig.tiers.lend(chain.keys()).is_none() && rig.tiers.lend(&chain.keys()[..2]).is_some());
    drop(running);

    rig.tiers.damage_host_slot(3);
    assert!(rig.tiers.lend(chain.keys()).is_none() && rig.tiers.lend(&chain.keys()[..3]).is_some());
    assert_eq!((rig.errors(Tier::Host), rig.pool.usage().in_use), (1, 0));
}
