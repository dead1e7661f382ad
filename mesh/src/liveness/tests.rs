//! Both ends of a link with their real settings, in memory and on a clock that jumps to the next deadline.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use quinn_proto::{Connection, DatagramEvent, Endpoint};

use super::quiet_max;
use crate::Secret;
use crate::quic::{Traffic, link_configs};

const TIMEOUT: Duration = Duration::from_secs(2);
const DIALLER: usize = 0;
const ACCEPTOR: usize = 1;

struct End {
    endpoint: Endpoint,
    link: Option<Connection>,
    /// It neither runs nor gets packets.
    frozen: bool,
}

struct Pair {
    ends: [End; 2],
    now: Instant,
    /// The moments at which a timer has woken an end.
    alarms: u64,
}

fn address(end: usize) -> SocketAddr {
    ([127, 0, 0, 1], 1 + end as u16).into()
}

impl Pair {
    /// The handshake and the search for a packet size are over, and a packet has just crossed each way.
    fn settled() -> Self {
        let secret = Secret::from_bytes(b"the secret of this mesh").unwrap();
        let (client, server) = link_configs(&secret, TIMEOUT, 1452, Traffic::Control).unwrap();
        let end =
            |server| End { endpoint: Endpoint::new(Arc::default(), server, true, None), link: None, frozen: false };
        let mut pair = Self { ends: [end(None), end(Some(server.into()))], now: Instant::now(), alarms: 0 };
        let dialler = &mut pair.ends[DIALLER];
        dialler.link = Some(dialler.endpoint.connect(pair.now, client, address(ACCEPTOR), "baton").unwrap().1);
        pair.run(TIMEOUT);
        pair.link(DIALLER).ping();
        pair.exchange();
        pair.alarms = 0;
        pair
    }

    fn link(&mut self, end: usize) -> &mut Connection {
        self.ends[end].link.as_mut().unwrap()
    }

    fn run(&mut self, time: Duration) {
        let end = self.now + time;
        while self.now < end {
            self.exchange();
            let awake = self.ends.iter_mut().filter(|end| !end.frozen).filter_map(|end| end.link.as_mut());
            let mut awake: Vec<_> = awake.collect();
            self.now = awake.iter_mut().filter_map(|link| link.poll_timeout()).fold(end, Instant::min).max(self.now);
            self.alarms += u64::from(self.now < end);
            awake.into_iter().for_each(|link| link.handle_timeout(self.now));
        }
        self.exchange();
    }

    fn exchange(&mut self) {
        while self.send(DIALLER, ACCEPTOR) | self.send(ACCEPTOR, DIALLER) {}
    }

    /// Says whether there was a packet to send.
    fn send(&mut self, from: usize, to: usize) -> bool {
        let (now, [sender, receiver]) = (self.now, self.ends.get_disjoint_mut([from, to]).unwrap());
        let (mut packet, reply) = (Vec::new(), &mut Vec::new());
        let link = sender.link.as_mut().filter(|_| !sender.frozen);
        let Some(sent) = link.and_then(|link| link.poll_transmit(now, 1, &mut packet)) else { return false };
        if !receiver.frozen {
            match receiver.endpoint.handle(now, address(from), None, None, packet[..sent.size].into(), reply) {
                Some(DatagramEvent::NewConnection(incoming)) => {
                    receiver.link = Some(receiver.endpoint.accept(incoming, now, reply, None).unwrap().1);
                }
                Some(DatagramEvent::ConnectionEvent(_, event)) => receiver.link.as_mut().unwrap().handle_event(event),
                _ => panic!("a packet was for no link"),
            }
        }
        true
    }
}

#[test]
fn a_keep_alive_costs_one_alarm_one_ping_and_its_answer() {
    let mut pair = Pair::settled();
    let before = [DIALLER, ACCEPTOR].map(|end| pair.link(end).stats());
    pair.run(10 * TIMEOUT);
    let sent = [DIALLER, ACCEPTOR].map(|end| {
        let after = pair.link(end).stats();
        (after.udp_tx.datagrams - before[end].udp_tx.datagrams, after.frame_tx.ping - before[end].frame_tx.ping)
    });
    assert_eq!((pair.alarms, sent), (52, [(52, 52), (52, 0)]));
}

#[test]
fn either_end_gives_up_on_a_frozen_peer_just_within_the_timeout() {
    for (survivor, frozen) in [(DIALLER, ACCEPTOR), (ACCEPTOR, DIALLER)] {
        let mut pair = Pair::settled();
        pair.ends[frozen].frozen = true;
        pair.run(TIMEOUT * 98 / 100);
        assert!(!pair.link(survivor).is_closed());
        pair.run(TIMEOUT * 2 / 100);
        assert!(pair.link(survivor).is_closed());
    }
}

#[test]
fn a_link_outlasts_a_stall_of_either_end_whenever_it_begins() {
    let quiet = quiet_max(TIMEOUT);
    for (stalled, tenths) in [DIALLER, ACCEPTOR].into_iter().flat_map(|end| (0..10).map(move |tenths| (end, tenths))) {
        let mut pair = Pair::settled();
        pair.run(quiet * tenths / 10);
        pair.ends[stalled].frozen = true;
        pair.run(TIMEOUT - 2 * quiet);
        pair.ends[stalled].frozen = false;
        pair.run(2 * TIMEOUT);
        assert!(!pair.link(DIALLER).is_closed() && !pair.link(ACCEPTOR).is_closed(), "{stalled}, {tenths}");
    }
}
