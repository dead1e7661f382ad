//! What two ends agree on, and which messages they refuse.

use crate::handshake::{End, LANES_MAX, PortFacts, Terms, joins_separate_rails};
use crate::regions::Region;
use crate::{Answer, Error, Fabric, Offer};

fn port(gid: &str) -> PortFacts {
    PortFacts {
        fabric: Fabric::RoceV2,
        gid: gid.parse().unwrap(),
        lid: 0,
        needs_global_route: false,
        rail: 0,
        mtu: 4096,
        message_bytes_max: 1 << 30,
        reads_sent_max: 16,
        reads_served_max: 16,
    }
}

fn end(port: PortFacts) -> End {
    End { port, queue_pair: 17, first_packet: 5 }
}

fn offer(ends: Vec<End>) -> Offer {
    Offer { ends, keeps_to_rail: false }
}

fn pairs(theirs: &[&str], ours: &[&str]) -> crate::Result<Vec<Option<usize>>> {
    let offer = offer(theirs.iter().map(|gid| end(port(gid))).collect());
    offer.pair_with(&ours.iter().map(|gid| port(gid)).collect::<Vec<_>>())
}

#[test]
fn a_lane_does_what_both_its_ports_can() {
    let large = PortFacts { reads_sent_max: 128, reads_served_max: 8, ..port("::1") };
    let small = PortFacts { mtu: 1024, message_bytes_max: 65_536, ..port("::2") };
    assert_eq!(Terms::between(&large, &small), Terms { mtu: 1024, read_depth: 16, piece_bytes_max: 65_536 });
    assert_eq!(Terms::between(&small, &large), Terms { mtu: 1024, read_depth: 8, piece_bytes_max: 65_536 });
    assert_eq!(Terms::between(&large, &large).piece_bytes_max, 1 << 20);
}

#[test]
fn lanes_keep_to_their_rail_and_otherwise_share_the_nics() {
    let rails = pairs(&["::ffff:10.0.1.7", "::ffff:10.0.2.7"], &["::ffff:10.0.2.8", "::ffff:10.0.1.8"]);
    assert_eq!(rails.unwrap(), [Some(1), Some(0)]);
    let flat = pairs(&["2001:db8::1", "2001:db8::2", "2001:db8::3"], &["2001:db8::4", "2001:db8::5"]);
    assert_eq!(flat.unwrap(), [Some(0), Some(1), Some(0)]);
}

#[test]
fn a_lane_leaves_its_subnet_only_if_all_must() {
    let (theirs, on_second_rail) = (["::ffff:10.0.1.7", "::ffff:10.0.2.7"], ["::ffff:10.0.2.8"]);
    assert_eq!(pairs(&theirs, &on_second_rail).unwrap(), [None, Some(0)]);
    assert_eq!(pairs(&theirs[..1], &on_second_rail).unwrap(), [Some(0)]);
}

fn on_rail(rail: u8) -> PortFacts {
    PortFacts { fabric: Fabric::InfiniBand, rail, ..port("fe80::1") }
}

#[test]
fn rails_with_one_prefix_are_told_apart_by_their_place() {
    let rails_faced = |theirs: &[u8], ours: &[u8]| {
        let offer = offer(theirs.iter().map(|&rail| end(on_rail(rail))).collect());
        let pairs = offer.pair_with(&Vec::from_iter(ours.iter().copied().map(on_rail))).unwrap();
        Vec::from_iter(pairs.into_iter().map(|nic| ours[nic.unwrap()]))
    };
    assert_eq!(rails_faced(&[2], &[0, 1, 2, 3]), [2]);
    assert_eq!(rails_faced(&[0, 1], &[1, 2]), [2, 1]);
    // A port that is down must not move the later ones off their rails.
    assert_eq!(rails_faced(&[0, 1, 2, 3], &[0, 2, 3]), [0, 0, 2, 3]);
}

#[test]
fn a_failed_lane_is_no_fault_only_between_rails_that_nothing_joins() {
    let lane = |ours, theirs| [on_rail(ours), on_rail(theirs)];
    assert!(joins_separate_rails(&lane(0, 1), &[lane(1, 1)]));
    assert!(!joins_separate_rails(&lane(0, 0), &[lane(1, 1)]));
    assert!(!joins_separate_rails(&lane(0, 1), &[lane(1, 1), lane(2, 1)]));
    assert!(!joins_separate_rails(&lane(0, 1), &[]));
    let with_its_own_prefix = lane(0, 1).map(|port| PortFacts { gid: "fec0::1".parse().unwrap(), ..port });
    assert!(!joins_separate_rails(&with_its_own_prefix, &[lane(2, 2)]));
}

#[test]
fn infiniband_leaves_out_the_global_header_only_where_both_ports_can() {
    let at = |gid| PortFacts { fabric: Fabric::InfiniBand, ..port(gid) };
    let (plain, virtual_function) = (at("fe80::1"), PortFacts { needs_global_route: true, ..at("fe80::2") });
    assert!(!plain.routes_globally(&at("fe80::2")));
    assert!(plain.routes_globally(&virtual_function) && virtual_function.routes_globally(&plain));
    assert!(plain.routes_globally(&at("fec0::2")) && port("fe80::1").routes_globally(&port("fe80::2")));
}

#[test]
fn ports_on_unlike_networks_are_never_paired() {
    assert_eq!(pairs(&["2001:db8::1", "::ffff:10.0.1.7"], &["::ffff:10.9.9.9"]).unwrap(), [None, Some(0)]);
    let offer = offer(vec![end(PortFacts { fabric: Fabric::InfiniBand, ..port("fe80::1") })]);
    let refusal = offer.pair_with(&[port("fe80::2")]).unwrap_err().to_string();
    assert!(refusal.contains("RoCE v2 at fe80::2") && refusal.contains("InfiniBand at fe80::1"), "{refusal}");
}

#[test]
fn a_malformed_offer_or_answer_is_refused() {
    let good = end(port("::1"));
    let bad = [
        end(PortFacts { mtu: 1500, ..good.port }),
        end(PortFacts { message_bytes_max: 0, ..good.port }),
        end(PortFacts { reads_served_max: 0, ..good.port }),
        End { queue_pair: 1 << 24, ..good },
    ];
    for ends in bad.map(|end| vec![good, end]).into_iter().chain([vec![], vec![good; LANES_MAX + 1]]) {
        assert!(matches!(offer(ends).pair_with(&[good.port]), Err(Error::Malformed(_))));
    }

    let passes = |ends: &[Option<End>], range, keys: &[u32]| {
        Answer { ends: ends.to_vec(), regions: vec![Region { range, keys: keys.to_vec() }], pathless: vec![] }
            .check(2)
            .is_ok()
    };
    assert!(passes(&[None, Some(good)], 0..8, &[1]));
    assert!(!passes(&[Some(good)], 0..8, &[1]));
    assert!(!passes(&[None, None], 0..8, &[]));
    assert!(!passes(&[None, Some(bad[0])], 0..8, &[1]));
    assert!(!passes(&[Some(good), Some(good)], 0..8, &[1]));
    assert!(!passes(&[None, Some(good)], 8..8, &[1]));
}
