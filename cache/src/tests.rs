use std::collections::{HashMap, HashSet};

use baton_pages::{CacheDtype, Digest, Fingerprint, ModelId, PAGE_TOKENS, Token};
use proptest::prelude::*;

use super::*;

fn root() -> PageKey {
    let any = Digest::of(["any"]);
    let model = ModelId { weights: any, tokenizer: any, config: any };
    PageKey::root(&Fingerprint { model, kv_cache_dtype: CacheDtype::Bf16, layout: any, draft_layer: false }, "")
}

/// Tokens for pages that are each one repeated value.
fn tokens(pages: &[Token]) -> Vec<Token> {
    pages.iter().flat_map(|&token| [token; PAGE_TOKENS]).collect()
}

fn lookup(pool: &PagePool, tokens: &[Token]) -> PageTable {
    PageTable::from_cache(pool, root(), &root().chain(tokens))
}

fn compute(pool: &PagePool, tokens: &[Token]) -> PageTable {
    let mut table = lookup(pool, tokens);
    assert!(table.grow(tokens.len()));
    table.advance(tokens);
    table
}

#[test]
fn a_partly_filled_page_is_never_shared() {
    let pool = PagePool::new(4, true);
    let tokens = &tokens(&[1, 2])[..100];
    drop(compute(&pool, tokens));
    assert_eq!(pool.usage(), Usage { total: 4, in_use: 0, cached: 1 });
    assert_eq!(lookup(&pool, tokens).valid(), 64);
}

#[test]
fn eviction_takes_the_tail_of_the_oldest_sequence_first() {
    let pool = PagePool::new(4, true);
    drop(compute(&pool, &tokens(&[1, 2])));
    drop(compute(&pool, &tokens(&[3, 4])));
    drop(pool.reserve(1));
    assert_eq!(lookup(&pool, &tokens(&[1, 2])).valid(), 64);
    assert_eq!(lookup(&pool, &tokens(&[3, 4])).valid(), 128);
}

#[test]
fn without_prefix_caching_nothing_is_kept() {
    let pool = PagePool::new(4, false);
    drop(compute(&pool, &tokens(&[1, 2])));
    assert_eq!(pool.usage(), Usage { total: 4, in_use: 0, cached: 0 });
}

proptest! {
    /// Each page records the prefix that was last written to it, as a device's memory would.
    #[test]
    fn a_table_only_ever_sees_its_own_tokens_and_every_page_comes_back(
        turns in prop::collection::vec((prop::collection::vec(0..3 as Token, 1..5), any::<prop::sample::Index>()), 1..80),
    ) {
        let pool = PagePool::new(8, true);
        let mut written: HashMap<PageId, Vec<Token>> = HashMap::new();
        let mut live: Vec<(Vec<Token>, PageTable)> = Vec::new();
        for (pages, victim) in turns {
            let tokens = tokens(&pages);
            let mut table = lookup(&pool, &tokens);
            let hits = table.pages().len();
            if table.grow(tokens.len()) {
                for (index, page) in table.pages().iter().enumerate().skip(hits) {
                    written.insert(page.id(), pages[..=index].to_vec());
                }
                table.advance(&tokens);
                live.push((pages, table));
            } else {
                drop((table, live.swap_remove(victim.index(live.len()))));
            }
            for (pages, table) in &live {
                for (index, page) in table.pages().iter().enumerate() {
                    prop_assert_eq!(&written[&page.id()], &pages[..=index]);
                }
            }
            let held: HashSet<PageId> = live.iter().flat_map(|(_, table)| table.pages()).map(Filled::id).collect();
            prop_assert_eq!(pool.usage().in_use, held.len());
        }
        drop(live);
        prop_assert_eq!(pool.reserve(8).map(|pages| pages.len()), Some(8));
    }
}
