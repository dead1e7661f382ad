//! Steps that reach the edges of tiles, pages, splits and passes.

use baton_geometry::mix;
use baton_kernels::{Chunk, Decode, Sampling, Step};
use baton_pages::{PageId, pages_for};

/// A prime, so that stepping through the pool by any stride shuffles it.
pub(crate) const PAGES: usize = 401;
/// Tokens are drawn from this many.
pub(crate) const TOKENS: usize = 509;

/// Sequences decode at the given positions, and chunks are `(start, length)`. No two share a page.
pub(crate) fn step(seed: u64, decodes: &[usize], chunks: &[(usize, usize)]) -> Step {
    let mut pool = (0..PAGES).map(|page| (page * (37 + seed as usize) % PAGES) as PageId);
    let mut pages = |end| (0..pages_for(end)).map(|_| pool.next().unwrap()).collect();
    let mut tokens = (0..).map(|index| (mix(seed, index) % TOKENS as u64) as u32);
    let decode = |&position: &usize| Decode {
        token: tokens.next().unwrap(),
        position,
        pages: pages(position + 1),
        sampling: Sampling::GREEDY,
    };
    let decodes = decodes.iter().map(decode).collect();
    let chunk = |&(start, len)| Chunk { tokens: tokens.by_ref().take(len).collect(), start, pages: pages(start + len) };
    Step { decodes, chunks: chunks.iter().map(chunk).collect() }
}

pub(crate) fn all() -> Vec<Step> {
    let many: Vec<_> = (0..37).map(|index| index * 11).collect();
    vec![
        step(1, &[70], &[]),
        step(2, &[0, 31, 32, 63, 64], &[]),
        // The same graph again, with other lengths and less padding.
        step(3, &[8999, 1, 700, 0, 129, 5, 2000], &[]),
        step(4, &many, &[]),
        step(5, &[], &[(0, 1)]),
        step(6, &[3, 500], &[(0, 300), (61, 131), (200, 7), (127, 257)]),
        // One chunk straddles two passes, and one needs three.
        step(7, &[90], &[(4080, 40), (0, 65), (8300, 3)]),
    ]
}

/// Each sequence's first new position, the position after its last, and its pages.
pub(crate) fn sequences(step: &Step) -> impl Iterator<Item = (usize, usize, &[PageId])> {
    let decodes = step.decodes.iter().map(|decode| (decode.position, decode.position + 1, &decode.pages[..]));
    decodes.chain(step.chunks.iter().map(|chunk| (chunk.start, chunk.start + chunk.tokens.len(), &chunk.pages[..])))
}
