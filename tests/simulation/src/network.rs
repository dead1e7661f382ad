//! Streams between hosts. Each delivers in order after a random delay, and fails after a peer timeout of silence.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;

use baton_mesh::LinkError;
use baton_pages::Digest;
use baton_protocol::{BootId, CacheEvents, Command, Load, Output, Peer, Progress, Refusal, Request};
use baton_transfer::Range;

use super::env::{Env, Tick};

pub(super) const PEER_TIMEOUT: Tick = 30;

#[derive(Debug)]
pub(super) enum Message {
    Request(Box<Request>),
    Command(Command),
    Progress(Progress),
    /// With the weights that the worker has.
    Load(Load, Digest),
    Cache(CacheEvents),
    Range(Range, Vec<u8>),
    Scores(Vec<Output>),
    Seal {
        checksums: Vec<u64>,
        cached_tokens: usize,
    },
    Refused(Refusal),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Health {
    Up,
    Frozen,
    /// Gone without a word.
    Dead,
    /// Gone, and its peers were told.
    Exited,
}

/// One address, and the latest process to have it.
pub(super) struct Host {
    pub(super) health: Health,
    /// Streams that it has not accepted yet.
    pub(super) arrivals: Vec<Socket>,
    boot: BootId,
}

pub(super) struct Network {
    /// By port.
    pub(super) hosts: Vec<Host>,
    /// Pairs of hosts that cannot hear each other, and until when.
    pub(super) cuts: Vec<([usize; 2], Tick)>,
    delay_max: Tick,
    boots: u64,
}

pub(super) fn host_of(peer: Peer) -> usize {
    peer.address.port().into()
}

impl Network {
    pub(super) fn new(delay_max: Tick) -> Self {
        Self { hosts: Vec::new(), cuts: Vec::new(), delay_max, boots: 0 }
    }

    /// Gives `host`, or the next new one, to a new process.
    pub(super) fn boot(&mut self, host: usize) -> Peer {
        self.boots += 1;
        let boot = BootId(self.boots);
        self.hosts
            .splice(host..self.hosts.len().min(host + 1), [Host { health: Health::Up, arrivals: Vec::new(), boot }]);
        Peer { boot, address: ([127, 0, 0, 1], host as u16).into() }
    }

    pub(super) fn runs(&self, peer: Peer) -> bool {
        let host = &self.hosts[host_of(peer)];
        host.boot == peer.boot && matches!(host.health, Health::Up | Health::Frozen)
    }
}

/// Messages on their way, each with the tick at which it is due.
type Pipe = Rc<RefCell<VecDeque<(Tick, Message)>>>;

/// One end of a stream. Dropping it ends the stream, after what was sent.
pub(super) struct Socket {
    here: usize,
    there: usize,
    peer: Peer,
    inbox: Pipe,
    outbox: Pipe,
    heard: Tick,
}

impl Socket {
    pub(super) fn open(env: &mut Env, from: Peer, to: Peer, request: Request) -> Self {
        let (here, there, heard) = (host_of(from), host_of(to), env.tick);
        let near = Self { here, there, peer: to, inbox: Pipe::default(), outbox: Pipe::default(), heard };
        if env.network.runs(to) {
            let (inbox, outbox) = (near.outbox.clone(), near.inbox.clone());
            env.network.hosts[there].arrivals.push(Self { here: there, there: here, peer: from, inbox, outbox, heard });
        }
        near.send(env, Message::Request(request.into()));
        near
    }

    pub(super) fn send(&self, env: &mut Env, message: Message) {
        let due = env.tick + env.dice.below(env.network.delay_max + 1);
        self.outbox.borrow_mut().push_back((due, message));
    }

    pub(super) fn recv(&mut self, env: &mut Env) -> Result<Option<Message>, LinkError> {
        if env.tick - self.heard > PEER_TIMEOUT {
            return Err(LinkError::Silent(self.peer.address));
        }
        let Network { hosts, cuts, .. } = &env.network;
        let is_cut = |(pair, _): &([usize; 2], Tick)| pair.contains(&self.here) && pair.contains(&self.there);
        match &hosts[self.there] {
            Host { health: Health::Frozen | Health::Dead, .. } => return Ok(None),
            _ if !cuts.is_empty() && cuts.iter().any(is_cut) => return Ok(None),
            Host { boot, .. } if boot.0 != self.peer.boot.0 => return Err(LinkError::Restarted(self.peer.address)),
            _ => self.heard = env.tick,
        }
        let mut inbox = self.inbox.borrow_mut();
        match inbox.front() {
            Some(&(due, _)) if due <= env.tick => Ok(inbox.pop_front().map(|(_, message)| message)),
            None if Rc::strong_count(&self.inbox) == 1 && env.dice.one_in(2) => Err(LinkError::Ended),
            _ => Ok(None),
        }
    }
}
