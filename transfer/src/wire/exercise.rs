//! Puts arbitrary bytes through the parsers, and whatever they accept through the checks behind them. The property
//! tests and the fuzz target share it.

use baton_mesh::decode;
use baton_pages::{BufferDescriptor, CacheDtype, Digest, Fingerprint, Layout, Memory, ModelId, PageId, Region, Span};
use baton_protocol::Fill;

use super::{Ask, Declined, Door, Frame, Offer, Receipt, Target};
use crate::manifest::RANGE_BYTES_MAX;
use crate::receiver::Agenda;
use crate::runs::{runs, total_len};
use crate::{Error, Manifest};

const POOL_PAGES: usize = 8;
const IDS: [PageId; 3] = [5, 1, 2];

/// `bytes` are messages, each after one byte of length. Panics if any of them could make a transfer go out of bounds.
#[cfg_attr(not(feature = "fuzz"), allow(unreachable_pub))]
pub fn exercise(mut bytes: &[u8]) {
    let regions = |layer| [vec![656], vec![128, 4]].map(|row_bytes| Region::of_tokens(layer, row_bytes));
    let layout = Layout::without_state((0..2).flat_map(regions).collect());
    let ours = layout.descriptors(1 << 40, POOL_PAGES, Memory::Host);
    let (mut theirs, mut their_bytes) =
        (layout.descriptors(0, POOL_PAGES, Memory::Host), layout.pool_bytes(POOL_PAGES));
    let mut agenda =
        Agenda::new(Manifest::new(&fill(), &ours, &[]), IDS.to_vec()).expect("there is an id for each page");
    let mut written = Vec::new();
    while let Some(&len) = bytes.split_off_first() {
        let Some(message) = bytes.split_off(..usize::from(len).min(bytes.len())) else { return };
        drop((decode::<Receipt>(message), decode::<Result<Door, Declined>>(message)));
        if let Ok(Offer { pool: Some(extent), .. }) = decode(message)
            && let Some(buffers) = extent.descriptors(&ours)
        {
            (theirs, their_bytes) = (buffers, extent.bytes);
        }
        if let Ok(Ask::Read(Target::Range(_, range)) | Ask::Stage(Target::Range(_, range))) = decode(message)
            && agenda.manifest.is_announced(&range)
        {
            agenda.manifest.spans_in(&ours, &range, &IDS).iter().flatten().for_each(|span| assert_in_fill(span, &ours));
        }
        match decode(message) {
            Ok(Frame::Ready(ready)) => {
                // The receiver would stop here. Going on lets one input try more.
                agenda.add(ready, RANGE_BYTES_MAX / 16).ok();
                read_all(&mut agenda, (&theirs, their_bytes), &ours, &mut written).ok();
            }
            Ok(Frame::Seal { checksums, .. }) if agenda.manifest.verify(&checksums).is_ok() => {
                assert_eq!(total_len(&written), fill().tokens.len() * layout.bytes_per_token(), "sealed too soon");
            }
            _ => {}
        }
    }
}

fn read_all(
    agenda: &mut Agenda,
    (theirs, their_bytes): (&[BufferDescriptor], usize),
    ours: &[BufferDescriptor],
    written: &mut Vec<Span>,
) -> Result<(), Error> {
    while let Some((range, from, into)) = agenda.next(Some(theirs))? {
        for run in runs(&from, &into) {
            assert!(run.offset as usize + run.into.len <= their_bytes, "a read is outside the source's pool");
        }
        for span in &into {
            assert_in_fill(span, ours);
            assert!(!written.contains(span), "a span is written twice");
        }
        agenda.manifest.record(&range, &vec![0; into.len()]);
        written.extend(into);
    }
    Ok(())
}

fn assert_in_fill(span: &Span, pool: &[BufferDescriptor]) {
    let valid =
        |buffer: &BufferDescriptor| IDS.iter().zip([64, 64, 5]).any(|(&id, rows)| buffer.span(id, rows) == *span);
    assert!(pool.iter().any(valid), "a span is not the valid rows of one of the fill's pages");
}

fn fill() -> Fill {
    let any = Digest::of(["any"]);
    let model = ModelId { weights: any, tokenizer: any, config: any };
    let fingerprint = Fingerprint { model, kv_cache_dtype: CacheDtype::Fp8, layout: any, draft_layer: false };
    Fill::new(fingerprint, (0..2 * 64 + 5).collect())
}
