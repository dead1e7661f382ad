mod tiers;
mod tree;

use baton_pages::{CacheDtype, Chain, Digest, Fingerprint, ModelId, PAGE_TOKENS, Token};

use crate::{PagePool, PageTable};

fn fingerprint() -> Fingerprint {
    let any = Digest::of(["any"]);
    let model = ModelId { weights: any, tokenizer: any, config: any };
    Fingerprint { model, kv_cache_dtype: CacheDtype::Bf16, layout: any, draft_layer: false }
}

/// For pages that are each one repeated token.
fn chain(pages: &[Token]) -> Chain {
    let tokens: Vec<Token> = pages.iter().flat_map(|&token| [token; PAGE_TOKENS]).chain([0]).collect();
    Chain::new(&fingerprint(), "", &tokens)
}

/// How many of the pages are cached.
fn cached(pool: &PagePool, pages: &[Token]) -> usize {
    PageTable::new(pool, chain(pages)).pages().len()
}
