use super::*;
use crate::{HostPool, Region, mix};

const PAGES: usize = 3;

/// Layer 0 has rows of two heads' keys and then their values, 8 bytes each. Layer 1 has a latent, which both ranks hold.
fn two_ranks() -> (Arc<ShardedPool>, [Arc<HostPool>; 2]) {
    let layout = |heads: usize| {
        Layout::without_state(vec![Region::of_tokens(0, vec![16 * heads]), Region::of_tokens(1, vec![12])])
    };
    let pools = [0, 1].map(|_| Arc::new(HostPool::new(&layout(1), PAGES).unwrap()));
    let shard = |rank: usize| {
        let heads = Slice { region: [0; 2], offset: [8 * rank, 0], pitch: [16, 8], len: 8, count: 128 };
        let latent = Slice { region: [1; 2], offset: [0; 2], pitch: [12; 2], len: 12, count: 64 };
        (pools[rank].clone() as Arc<dyn Pool>, Shard { layout: layout(1), slices: vec![heads, latent] })
    };
    (Arc::new(ShardedPool::new(&layout(2), PAGES, 0, vec![shard(0), shard(1)])), pools)
}

#[test]
fn each_rank_gets_its_heads_and_all_get_the_latent() {
    let (whole, ranks) = two_ranks();
    let spans = Vec::from_iter(whole.buffers().iter().map(|buffer| buffer.span(2, 1)));
    let bytes = Vec::from_iter(0..44);
    whole.write(&spans, &bytes).unwrap();
    for (rank, pool) in ranks.iter().enumerate() {
        let (own, mut found) = (Vec::from_iter(pool.buffers().iter().map(|buffer| buffer.span(2, 1))), [0; 28]);
        pool.read(&own, &mut found).unwrap();
        assert_eq!(found[..], [&bytes[8 * rank..][..8], &bytes[16 + 8 * rank..][..8], &bytes[32..]].concat());
    }
}

#[test]
fn any_span_reads_and_sums_as_in_a_pool_of_whole_pages() {
    let (whole, _) = two_ranks();
    let extent = whole.extent().unwrap();
    let bytes = Vec::from_iter((0..extent.len).map(|index| mix(1, index as u64) as u8));
    whole.write(&[extent], &bytes).unwrap();
    // They start and end inside heads, and cross pages, regions and the end of the last.
    let starts = (0..extent.len - 700).step_by(148);
    let spans = Vec::from_iter(starts.flat_map(|at| [4, 20, 700].map(|len| Span { address: at as u64, len })));
    let expected = Vec::from_iter(spans.iter().map(|span| &bytes[span.address as usize..][..span.len]));
    let mut found = vec![0; total_len(&spans)];
    whole.read(&spans, &mut found).unwrap();
    assert!(found == expected.concat());
    assert_eq!(whole.checksums(&spans).unwrap(), Vec::from_iter(expected.into_iter().map(checksum)));

    for (span, len) in [(Span { address: extent.len as u64 - 4, len: 8 }, 8), (Span { address: 0, len: 8 }, 4)] {
        assert!(matches!(whole.read(&[span], &mut vec![0; len]), Err(PoolError::BadSpan)));
    }
}
