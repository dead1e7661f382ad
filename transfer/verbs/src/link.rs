//! The two ends of a link.

use std::fmt;
use std::time::Duration;

use crate::handshake::Terms;
use crate::pump::{Queues, Request, pump};
use crate::regions::{Regions, split};
use crate::sys::{self, QueuePair, Role};
use crate::{Access, Answer, Error, Memory, Nics, Offer, Result, Run};

/// A receiver's end that awaits its [`Answer`].
pub struct Pending {
    queue_pairs: Vec<QueuePair>,
    nics: Nics,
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
    _memory: Vec<Memory>,
}

impl Nics {
    /// Begins a link through which this process will read.
    pub fn offer(&self) -> Result<(Pending, Offer)> {
        let create = |device| QueuePair::new(device, Role::Receiver { queue_depth: self.queue_depth });
        let queue_pairs: Vec<_> = self.devices.iter().map(create).collect::<Result<_>>()?;
        let offer = Offer { ends: queue_pairs.iter().map(QueuePair::end).collect() };
        Ok((Pending { queue_pairs, nics: self.clone() }, offer))
    }

    /// Lets the maker of the offer read `memory`.
    pub fn accept(&self, offer: &Offer, memory: &[Memory]) -> Result<(Responder, Answer)> {
        let ports: Vec<_> = self.devices.iter().map(|device| device.facts).collect();
        let pairs = offer.pair_with(&ports)?;
        let lanes: Vec<usize> = pairs.iter().flatten().copied().collect();
        let mut answer = Answer { ends: Vec::new(), regions: self.regions(memory, Access::Export, &lanes)? };
        let mut queue_pairs = Vec::new();
        for (theirs, nic) in offer.ends.iter().zip(pairs) {
            let ours = nic.map(|nic| {
                let mut ours = QueuePair::new(&self.devices[nic], Role::Source)?;
                ours.connect(theirs, Terms::between(&theirs.port, &ports[nic]))?;
                Ok(ours)
            });
            let ours = ours.transpose()?;
            answer.ends.push(ours.as_ref().map(QueuePair::end));
            queue_pairs.extend(ours);
        }
        Ok((Responder { _queue_pairs: queue_pairs, _memory: memory.to_vec() }, answer))
    }
}

impl Pending {
    /// Completes the link. Reads can land in `memory` and nowhere else.
    pub fn connect(self, answer: &Answer, memory: &[Memory]) -> Result<Reader> {
        answer.check(self.queue_pairs.len())?;
        let (mut queue_pairs, mut lanes, mut descriptions) = (Vec::new(), Vec::new(), Vec::new());
        let mut piece_bytes_max = u32::MAX;
        for (nic, (mut ours, theirs)) in self.queue_pairs.into_iter().zip(&answer.ends).enumerate() {
            let Some(theirs) = theirs else { continue };
            let device = &self.nics.devices[nic];
            let terms = Terms::between(&device.facts, &theirs.port);
            ours.connect(theirs, terms)?;
            piece_bytes_max = piece_bytes_max.min(terms.piece_bytes_max);
            descriptions.push(format!("{} to {}, MTU {}", device.choice, theirs.port.gid.to_canonical(), terms.mtu));
            queue_pairs.push(ours);
            lanes.push(nic);
        }
        Ok(Reader {
            queue_pairs,
            remote: Regions::new(answer.regions.clone()),
            local: Regions::new(self.nics.regions(memory, Access::Land, &lanes)?),
            queue_depth: self.nics.queue_depth as usize,
            piece_bytes_max,
            description: descriptions.join("; "),
            _memory: memory.to_vec(),
        })
    }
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
