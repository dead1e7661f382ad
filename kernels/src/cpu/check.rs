//! Specs for which the operations would make no sense.

use baton_pages::CacheDtype;

use crate::{AttentionKind, AttentionSpec, DeviceSpec, Error, Indexer, Result};

pub(super) fn check(spec: &DeviceSpec, dtype: CacheDtype) -> Result<()> {
    for attention in &spec.attention {
        check_attention(attention, dtype).map_err(Error::Unsupported)?;
    }
    for moe in &spec.experts {
        if moe.experts == 0 || moe.groups_kept < moe.groups && !moe.experts.is_multiple_of(moe.groups) {
            return Err(Error::Unsupported(format!("{} experts do not form {} equal groups", moe.experts, moe.groups)));
        }
    }
    Ok(())
}

fn check_attention(spec: &AttentionSpec, dtype: CacheDtype) -> Result<(), String> {
    let (heads, rotated) = (spec.heads, 2 * spec.rope.frequencies.len());
    let (sizes, rope, indexer) = match spec.kind {
        AttentionKind::Gqa(gqa) if !heads.is_multiple_of(gqa.kv_heads) => {
            return Err(format!("{heads} heads cannot share {} KV heads equally", gqa.kv_heads));
        }
        AttentionKind::Gqa(gqa) => ([gqa.kv_heads, gqa.head_size], gqa.head_size, None),
        AttentionKind::Mla(mla) => ([mla.latent, mla.value], mla.rope, mla.indexer),
    };
    if heads == 0 || rope == 0 || sizes.contains(&0) {
        return Err("the number of heads and their sizes must not be zero".into());
    }
    let room = indexer.map_or(rope, |indexer| rope.min(indexer.head_size));
    if rotated > room {
        return Err(format!("rope turns {rotated} values, and a head has only {room} for it"));
    }
    let Some(Indexer { heads, head_size, top_k, .. }) = indexer else { return Ok(()) };
    if [heads, head_size, top_k].contains(&0) {
        return Err("the indexer's heads, head size and top-k must not be zero".into());
    }
    if dtype != CacheDtype::Float32 && !head_size.is_power_of_two() {
        return Err(format!(
            "FP8 index keys need a head size that is a power of two, not {head_size}; use --kv-cache-dtype float32"
        ));
    }
    Ok(())
}
