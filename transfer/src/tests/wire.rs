//! Whatever a peer sends, nothing panics and nothing is read or written out of bounds.

use baton_mesh::decode;
use proptest::prelude::*;
use serde::Serialize;

use crate::Range;
use crate::wire::exercise::exercise;
use crate::wire::{Ask, Extent, Frame, Offer, Ready, Target};

fn encoded(message: &impl Serialize) -> Vec<u8> {
    let mut bytes = Vec::new();
    ciborium::into_writer(message, &mut bytes).unwrap();
    bytes
}

/// Mostly small, so that many are accepted.
fn number() -> impl Strategy<Value = usize> + Clone {
    prop_oneof![12 => 0..7usize, 1 => usize::MAX - 2..=usize::MAX, 1 => any::<usize>()]
}

fn range() -> impl Strategy<Value = Range> {
    let ends = (prop_oneof![Just(0), number()], number()).prop_map(|(start, end)| start..end);
    (ends.clone(), ends).prop_map(|(pages, buffers)| Range { pages, buffers })
}

fn frame() -> impl Strategy<Value = Frame> {
    let ready = |(range, mut ids, fit): (Range, Vec<usize>, bool)| {
        if fit {
            ids.resize(range.pages.len().min(8), 1);
        }
        Frame::Ready(Ready { ticket: 1, range, ids: ids.into_iter().map(|id| id as u32).collect() })
    };
    let seal = |checksums| Frame::Seal { checksums, cached_tokens: 0 };
    prop_oneof![
        8 => (range(), prop::collection::vec(number(), 0..5), prop::bool::weighted(0.9)).prop_map(ready),
        1 => prop::collection::vec(any::<u64>(), 0..5).prop_map(seal),
    ]
}

fn message() -> impl Strategy<Value = Vec<u8>> {
    let size = number().prop_map(|number| number.wrapping_mul(200_000));
    let offer = |(bytes, buffers)| Offer {
        named: None,
        lanes: Vec::new(),
        proof: 0,
        pool: Some(Extent { bytes, on_gpu: false, buffers }),
    };
    prop_oneof![
        6 => frame().prop_map(|frame| encoded(&frame)),
        2 => range().prop_map(|range| encoded(&Ask::Read(Target::Range(1, range)))),
        1 => (size.clone(), prop::collection::vec((size.clone(), size), 0..8))
            .prop_map(move |pool| encoded(&offer(pool))),
        1 => prop::collection::vec(any::<u8>(), 0..40),
    ]
}

proptest! {
    #[test]
    fn no_run_of_messages_gets_past_the_checks_even_when_damaged(
        messages in prop::collection::vec(message(), 1..12),
        damage in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 0..3),
    ) {
        let mut bytes: Vec<u8> =
            messages.iter().flat_map(|message| [&[message.len() as u8], &message[..]].concat()).collect();
        exercise(&bytes);
        damage.iter().for_each(|(place, byte)| *place.get_mut(&mut bytes) = *byte);
        exercise(&bytes);
    }

    #[test]
    fn a_frame_is_read_back_whole_or_not_at_all(frame in frame(), cut in any::<prop::sample::Index>()) {
        let bytes = encoded(&frame);
        prop_assert!(decode::<Frame>(&bytes[..cut.index(bytes.len())]).is_err());
        prop_assert_eq!(decode::<Frame>(&bytes).unwrap(), frame);
    }
}

#[test]
fn a_length_that_no_memory_could_hold_is_an_error() {
    let mut bytes = encoded(&Frame::Seal { checksums: Vec::new(), cached_tokens: 0 });
    let empty_array = bytes.iter().position(|&byte| byte == 0x80).unwrap();
    bytes.splice(empty_array..=empty_array, [0x9b, 0x0f, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff]);
    assert!(decode::<Frame>(&bytes).is_err());
}
