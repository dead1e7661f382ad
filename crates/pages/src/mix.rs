/// Output `counter` of the SplitMix64 stream that starts at `key`. All of Baton's random numbers come from here, so
/// any worker on any device can draw the same ones.
#[inline]
pub const fn mix(key: u64, counter: u64) -> u64 {
    let x = key.wrapping_add(counter.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}
