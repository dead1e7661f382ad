//! The two ends of a link.

use std::time::Duration;
use std::{fmt, slice};

use crate::handshake::{End, PortFacts, Terms, joins_separate_rails};
use crate::pump::{Queues, Request, pump, try_each};
use crate::regions::{Piece, Region, Regions, split};
use crate::sys::{self, QueuePair, Role};
use crate::{Access, Answer, Error, Memory, Nics, Offer, Result, Run};

/// Two of the largest packets. A switch whose MTU is too small passes shorter ones.
const TRIAL_BYTES: usize = 8192;

/// A receiver's end that awaits its [`Answer`].
pub struct Pending {
    /// Each with its NIC.
    queue_pairs: Vec<(usize, QueuePair)>,
    nics: Nics,
}

/// What a receiver knows of a lane while it connects.
struct Lane {
    nic: usize,
    /// Which of each region's keys in the answer is this lane's.
    key: usize,
    /// Ours, and the source's.
    ports: [PortFacts; 2],
    terms: Terms,
    name: String,
}

/// A source's end. The peer can read for as long as it lives.
pub struct Responder {
    _queue_pairs: Vec<QueuePair>,
    _memory: Vec<Memory>,
}

/// A receiver's end.
pub struct Reader {
    /// Empty after a failure. They are dropped before the memory that they write.
    pub(crate) queue_pairs: Vec<QueuePair>,
    pub(crate) remote: Regions,
    pub(crate) local: Regions,
    queue_depth: usize,
    piece_bytes_max: u32,
    description: String,
    /// The lanes that were answered but do not work, and why.
    dead: Vec<String>,
    _memory: Vec<Memory>,
}

impl Nics {
    /// Begins a link through which this process will read.
    pub fn offer(&self) -> Result<(Pending, Offer)> {
        let (role, mut queue_pairs) = (Role::Receiver { queue_depth: self.queue_depth }, Vec::new());
        for (nic, address) in self.addresses()? {
            queue_pairs.push((nic, QueuePair::new(&self.devices[nic], address, role)?));
        }
        let offer = Offer { ends: queue_pairs.iter().map(|(_, ours)| ours.end()).collect(), keeps_to_rail: false };
        Ok((Pending { queue_pairs, nics: self.clone() }, offer))
    }

    /// Lets the maker of the offer read `memory`. An end to which there is no path gets no lane.
    pub fn accept(&self, offer: &Offer, memory: &[Memory]) -> Result<(Responder, Answer)> {
        let addresses = self.addresses()?;
        let pairs = offer.pair_with(&Vec::from_iter(addresses.iter().map(|(_, address)| address.facts)))?;
        let (mut ends, mut queue_pairs, mut nics, mut dead) = (vec![None; pairs.len()], vec![], vec![], self.faults());
        for ((theirs, port), end) in offer.ends.iter().zip(pairs).zip(&mut ends) {
            let Some((nic, address)) = port.map(|port| &addresses[port]) else { continue };
            let mut ours = QueuePair::new(&self.devices[*nic], address.clone(), Role::Source)?;
            if let Err(error) = ours.connect(theirs, Terms::between(&theirs.port, &address.facts)) {
                dead.push(format!("{} ({error})", name(&ours, theirs)));
                continue;
            }
            *end = Some(ours.end());
            queue_pairs.push(ours);
            nics.push(*nic);
        }
        if queue_pairs.is_empty() {
            return Err(Error::NoLane(dead.join("; ")));
        }
        let answer = Answer { ends, regions: self.regions(memory, Access::Export, &nics)?, pathless: dead };
        Ok((Responder { _queue_pairs: queue_pairs, _memory: memory.to_vec() }, answer))
    }
}

impl Pending {
    /// Completes the link with those lanes that pass a read within `timeout`. Later reads can land only in `memory`.
    pub fn connect(self, answer: &Answer, memory: &[Memory], timeout: Duration) -> Result<Reader> {
        answer.check(self.queue_pairs.len())?;
        // It is dropped after the queue pairs that write to it.
        let scratch = self.nics.scratch(TRIAL_BYTES)?;
        let (mut queue_pairs, mut lanes, mut dead) = (Vec::new(), Vec::new(), answer.pathless.clone());
        dead.extend(self.nics.faults());
        let answered = self.queue_pairs.into_iter().zip(&answer.ends).filter_map(|(ours, end)| Some((ours, (*end)?)));
        for (key, ((nic, mut ours), theirs)) in answered.enumerate() {
            let (terms, name) = (Terms::between(&ours.address.facts, &theirs.port), name(&ours, &theirs));
            match ours.connect(&theirs, terms) {
                Ok(()) => {
                    lanes.push(Lane { nic, key, ports: [ours.address.facts, theirs.port], terms, name });
                    queue_pairs.push(ours);
                }
                Err(error) => dead.push(format!("{name} ({error})")),
            }
        }
        let regions = |lanes: &[Lane], memory: &[Memory]| {
            let local = self.nics.regions(memory, Access::Land, &Vec::from_iter(lanes.iter().map(|lane| lane.nic)))?;
            let keyed = |region: &Region| Region {
                range: region.range.clone(),
                keys: lanes.iter().map(|lane| region.keys[lane.key]).collect(),
            };
            Ok::<_, Error>((Vec::from_iter(answer.regions.iter().map(keyed)), local))
        };

        let (remote, local) = regions(&lanes, slice::from_ref(&scratch))?;
        let outcomes = try_each(&mut queue_pairs, trial(&remote[0], &local[0]), timeout)?;
        let passed = lanes.iter().zip(&outcomes).filter(|(_, outcome)| outcome.is_ok());
        let (working, mut live) = (Vec::from_iter(passed.map(|(lane, _)| lane.ports)), Vec::new());
        for ((ours, lane), outcome) in queue_pairs.into_iter().zip(lanes).zip(outcomes) {
            match outcome {
                Ok(()) => live.push((ours, lane)),
                Err(_) if joins_separate_rails(&lane.ports, &working) => {}
                Err(error) => dead.push(format!("{} ({error})", lane.name)),
            }
        }
        let (queue_pairs, lanes): (Vec<_>, Vec<_>) = live.into_iter().unzip();
        let Some(piece_bytes_max) = lanes.iter().map(|lane| lane.terms.piece_bytes_max).min() else {
            return Err(Error::NoLane(dead.join("; ")));
        };
        let (remote, local) = regions(&lanes, memory)?;
        let descriptions = Vec::from_iter(lanes.iter().map(|lane| format!("{}, MTU {}", lane.name, lane.terms.mtu)));
        Ok(Reader {
            queue_pairs,
            remote: Regions::new(remote),
            local: Regions::new(local),
            queue_depth: self.nics.queue_depth as usize,
            piece_bytes_max,
            description: descriptions.join("; "),
            dead,
            _memory: memory.to_vec(),
        })
    }
}

fn name(ours: &QueuePair, theirs: &End) -> String {
    format!("{} to {}", ours.address.choice, theirs.port.gid.to_canonical())
}

/// A read of whatever the source has at the start of a region.
fn trial<'a>(from: &'a Region, into: &'a Region) -> Piece<'a> {
    let bytes = (from.range.end - from.range.start).min(into.range.end - into.range.start) as u32;
    Piece { remote: from.range.start, local: into.range.start, bytes, remote_keys: &from.keys, local_keys: &into.keys }
}

impl Reader {
    /// Copies the runs from the source, in no particular order. None is begun unless all lie in registered memory.
    ///
    /// Whatever the result, nothing lands after the call has returned. To that end any failure closes the link.
    pub fn read(&mut self, runs: &[Run], timeout: Duration) -> Result<()> {
        if !self.is_open() {
            return Err(Error::Closed);
        }
        // Any other way out, a panic included, destroys them. Moving them to the error state would not be enough: on
        // some kernels, data in flight still lands after that.
        let mut queue_pairs = std::mem::take(&mut self.queue_pairs);
        let pieces = split(runs, &self.remote, &self.local, self.piece_bytes_max)?;
        pump(&mut queue_pairs, pieces, self.queue_depth, timeout)?;
        self.queue_pairs = queue_pairs;
        Ok(())
    }

    /// So many runs of at most a packet each are read one on each lane.
    pub fn lanes(&self) -> usize {
        self.queue_pairs.len()
    }

    /// Each lane that does not work, and why.
    pub fn dead_lanes(&self) -> &[String] {
        &self.dead
    }

    /// False once a read has failed.
    pub fn is_open(&self) -> bool {
        !self.queue_pairs.is_empty()
    }
}

impl fmt::Display for Reader {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.description)
    }
}

impl Queues for Vec<QueuePair> {
    fn lanes(&self) -> usize {
        self.len()
    }

    fn post(&mut self, lane: usize, requests: &[Request]) -> Result<usize> {
        self[lane].post_reads(lane, requests)
    }

    fn completed(&mut self, lane: usize) -> Result<Option<u64>> {
        self[lane].completions.latest()
    }

    fn wait(&mut self, limit: Duration) -> Result<()> {
        sys::wait(self.iter_mut().map(|queue_pair| &mut queue_pair.completions).collect(), limit)
    }
}
