//! Both ends of a link with their real settings, in memory and on a clock that jumps to the next deadline.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use quinn_proto::{Connection, DatagramEvent, Dir, Endpoint};

use super::{BEAT, Pulse, quiet_max};
use crate::quic::{Traffic, link_configs};
use crate::{EndpointConfig, Secret};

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
    pulse: Pulse,
    start: Instant,
    now: Instant,
    /// The moments at which a timer has woken an end.
    alarms: u64,
}

fn secret() -> Secret {
    Secret::from_bytes(b"the secret of this mesh").unwrap()
}

fn address(end: usize) -> SocketAddr {
    ([127, 0, 0, 1], 1 + end as u16).into()
}

impl Pair {
    /// The handshake, the search for a packet size and the first change of keys are over, and a beat has just been answered.
    fn settled() -> Self {
        let (client, server) = link_configs(&secret(), TIMEOUT, 1452, Traffic::Control).unwrap();
        let end =
            |server| End { endpoint: Endpoint::new(Arc::default(), server, true, None), link: None, frozen: false };
        let (pulse, now) = (Pulse::new(address(ACCEPTOR).ip(), TIMEOUT), Instant::now());
        let mut pair = Self { ends: [end(None), end(Some(server.into()))], pulse, start: now, now, alarms: 0 };
        let dialler = &mut pair.ends[DIALLER];
        dialler.link = Some(dialler.endpoint.connect(pair.now, client, address(ACCEPTOR), "baton").unwrap().1);
        pair.run(TIMEOUT);
        // Left alone, quinn first changes keys after a random number of packets, and that sets a timer.
        pair.link(DIALLER).force_key_update();
        pair.run(TIMEOUT);
        pair.run(pair.until_beat());
        pair.alarms = 0;
        pair
    }

    fn link(&mut self, end: usize) -> &mut Connection {
        self.ends[end].link.as_mut().unwrap()
    }

    fn until_beat(&self) -> Duration {
        self.pulse.until_due((self.now - self.start).as_micros() as u64)
    }

    fn run(&mut self, time: Duration) {
        let end = self.now + time;
        self.exchange();
        while self.now < end {
            let beat = self.now + self.until_beat();
            let awake = self.ends.iter_mut().filter(|end| !end.frozen).filter_map(|end| end.link.as_mut());
            let mut awake: Vec<_> = awake.collect();
            let alarm = awake.iter_mut().filter_map(|link| link.poll_timeout()).fold(beat, Instant::min);
            self.now = alarm.clamp(self.now, end);
            self.alarms += u64::from(alarm <= end);
            awake.into_iter().for_each(|link| link.handle_timeout(self.now));
            if let End { link: Some(link), frozen: false, .. } = &mut self.ends[ACCEPTOR]
                && self.now == beat
                && self.pulse.beats(&link.stats())
            {
                link.datagrams().send(BEAT, true).unwrap();
            }
            self.exchange();
        }
    }

    /// Freezes one end, and checks when the other gives up.
    fn assert_gives_up_just_within_the_timeout(mut self, survivor: usize) {
        self.ends[1 - survivor].frozen = true;
        self.run(TIMEOUT * 98 / 100);
        assert!(!self.link(survivor).is_closed());
        self.run(TIMEOUT * 2 / 100);
        assert!(self.link(survivor).is_closed());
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
fn an_idle_link_has_one_alarm_and_one_packet_each_way_for_a_beat_and_no_pings() {
    let mut pair = Pair::settled();
    let before = [DIALLER, ACCEPTOR].map(|end| pair.link(end).stats());
    pair.run(10 * TIMEOUT);
    let sent = [DIALLER, ACCEPTOR].map(|end| {
        let after = pair.link(end).stats();
        (after.udp_tx.datagrams - before[end].udp_tx.datagrams, after.frame_tx.ping - before[end].frame_tx.ping)
    });
    assert_eq!((pair.alarms, sent), (52, [(52, 0), (52, 0)]));
}

#[test]
fn either_end_gives_up_on_a_frozen_peer_just_within_the_timeout() {
    for survivor in [DIALLER, ACCEPTOR] {
        Pair::settled().assert_gives_up_just_within_the_timeout(survivor);
    }
}

#[test]
fn a_beat_does_not_hasten_the_end_of_a_link_in_use() {
    let mut pair = Pair::settled();
    pair.run(pair.until_beat() / 2);
    let stream = pair.link(DIALLER).streams().open(Dir::Bi).unwrap();
    pair.link(DIALLER).send_stream(stream).write(b"work").unwrap();
    pair.exchange();
    pair.assert_gives_up_just_within_the_timeout(ACCEPTOR);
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

#[test]
fn a_hosts_links_beat_together_whenever_they_began_and_hosts_beat_apart() {
    let due = |host: u8, now_us| {
        let wait = Pulse::new([127, 0, 0, host].into(), TIMEOUT).until_due(now_us);
        (now_us + wait.as_micros() as u64) % 380_000
    };
    assert_eq!(due(1, 5), due(1, 1_234_567));
    assert_ne!(due(1, 5), due(2, 5));
}

#[tokio::test]
async fn an_endpoint_beats_on_a_link_that_it_has_accepted() {
    let bind = ([127, 0, 0, 1], 0).into();
    let config = EndpointConfig { bind, advertise: None, secret: secret(), peer_timeout: 5 * TIMEOUT };
    let [client, server] = [config.clone(), config].map(|config| crate::Endpoint::bind(config).unwrap());
    let link = client.dial(server.peer().address).await.unwrap();
    assert_eq!(tokio::time::timeout(60 * TIMEOUT, link.read_datagram()).await, Ok(Ok(BEAT)));
}
