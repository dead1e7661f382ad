//! Both ends of a fill. A real [`Manifest`] at each says where the bytes go, and whether they may be committed.

use std::collections::VecDeque;

use baton_pages::{Filled, PageId, Pool, PoolError, Reserved};
use baton_protocol::{Fill, Output, Peer, Request};
use baton_scheduler::{Failed, Pull, Received, Supply};
use baton_transfer::{Error, Manifest};

use super::device::{BUFFERS, STATE_BUFFERS};
use super::env::{Bug, Env, Tick};
use super::network::{Message, Socket};

pub(super) struct Receiver {
    socket: Socket,
    manifest: Manifest,
    pages: Vec<Reserved>,
    scores: Vec<Output>,
}

impl Receiver {
    pub(super) fn new(env: &mut Env, here: Peer, Pull { source, fill, pages }: Pull) -> Self {
        let manifest = Manifest::new(&fill, &BUFFERS, &STATE_BUFFERS);
        Self { socket: Socket::open(env, here, source, Request::Fill(fill)), manifest, pages, scores: Vec::new() }
    }

    /// The outcome, once there is one.
    pub(super) fn tick(&mut self, env: &mut Env, device: &dyn Pool) -> Option<Result<Received, Failed>> {
        let outcome = self.receive(env, device).transpose()?;
        let what = match &outcome {
            Ok(_) => "fill committed",
            Err(Error::Corrupt(_)) => "corrupt fill refused",
            Err(Error::Incomplete) => "short fill refused",
            Err(_) => "fill failed",
        };
        env.note(what, format_args!("{outcome:?}"));
        if outcome.is_ok() && device.is_sharded() {
            env.note("fill into a replica", self.pages.len());
        }
        let (pages, scores) = (std::mem::take(&mut self.pages), std::mem::take(&mut self.scores));
        Some(match outcome {
            Ok(cached_tokens) => {
                Ok(Received { pages: pages.into_iter().map(Reserved::commit).collect(), cached_tokens, scores })
            }
            Err(error) => Err(Failed { pages, refusal: error.refusal() }),
        })
    }

    fn receive(&mut self, env: &mut Env, device: &dyn Pool) -> Result<Option<usize>, Error> {
        loop {
            match self.socket.recv(env) {
                Ok(None) => return Ok(None),
                Ok(Some(Message::Range(range, bytes))) => {
                    let ids: Vec<PageId> = self.pages.iter().map(Reserved::id).collect();
                    let spans = self.manifest.spans(&range, &ids)?;
                    device.write(&spans, &bytes)?;
                    self.manifest.record(&range, &device.checksums(&spans)?);
                }
                Ok(Some(Message::Scores(scores))) => {
                    env.note("prompt scored by a source", scores.len());
                    self.scores = scores;
                }
                Ok(Some(Message::Seal { checksums, cached_tokens })) => {
                    return self.manifest.verify(&checksums).map(|()| Some(cached_tokens));
                }
                Ok(Some(Message::Refused(refusal))) => return Err(Error::Refused(refusal)),
                Ok(Some(other)) => panic!("a source sent {other:?}"),
                Err(_) if env.planted == Some(Bug::ShortCommit) => return Ok(Some(0)),
                Err(error) => return Err(error.into()),
            }
        }
    }
}

/// What happens to one page of a fill on its way.
#[derive(Clone, Copy, PartialEq)]
enum Damage {
    Flipped,
    Dropped,
    /// The stream ends cleanly before it.
    Truncated,
}

pub(super) struct Source {
    manifest: Manifest,
    /// Every page supplied so far.
    ids: Vec<PageId>,
    /// The claims on those from `sent` on.
    claims: VecDeque<Filled>,
    sent: usize,
    scores: Vec<Output>,
    last: Option<Supply>,
    /// A page takes this long, on average.
    pace: Tick,
    damage: Option<(usize, Damage)>,
}

impl Source {
    pub(super) fn new(env: &mut Env, fill: &Fill) -> Self {
        let damage = (env.tick < env.fills_damaged_until && env.dice.one_in(2))
            .then(|| (env.dice.below(2), env.dice.pick(&[Damage::Flipped, Damage::Dropped, Damage::Truncated])));
        let (manifest, pace) = (Manifest::new(fill, &BUFFERS, &STATE_BUFFERS), env.dice.pick(&[1, 1, 6]));
        Self {
            manifest,
            ids: Vec::new(),
            claims: VecDeque::new(),
            sent: 0,
            scores: Vec::new(),
            last: None,
            pace,
            damage,
        }
    }

    pub(super) fn supply(&mut self, env: &Env, supply: Supply) {
        let pages = match supply {
            Supply::Pages(pages) => pages,
            Supply::Scores(scores) => return self.scores = scores,
            last => return self.last = Some(last),
        };
        self.ids.extend(pages.iter().map(Filled::id));
        if env.planted != Some(Bug::EarlyFree) {
            self.claims.extend(pages);
        }
    }

    /// Sends what it can, and says whether there is more to come.
    pub(super) fn tick(&mut self, env: &mut Env, socket: &Socket, device: &dyn Pool) -> bool {
        while self.sent < self.ids.len() {
            let damage = self.damage.filter(|&(page, _)| page == self.sent).map(|(_, damage)| damage);
            if damage == Some(Damage::Truncated) {
                return false;
            } else if !env.dice.one_in(self.pace) {
                return true;
            }
            if let Err(error) = self.send_page(env, socket, device, damage) {
                env.note("pages of a lost rank", error);
                return false;
            }
        }
        if !self.scores.is_empty() {
            socket.send(env, Message::Scores(std::mem::take(&mut self.scores)));
        }
        let last = match self.last.take() {
            Some(Supply::Done { cached_tokens }) => {
                Message::Seal { checksums: self.manifest.checksums().expect("a source left pages out"), cached_tokens }
            }
            Some(Supply::Refused(refusal)) => Message::Refused(refusal),
            _ => return true,
        };
        socket.send(env, last);
        false
    }

    fn send_page(
        &mut self,
        env: &mut Env,
        socket: &Socket,
        device: &dyn Pool,
        damage: Option<Damage>,
    ) -> Result<(), PoolError> {
        for range in self.manifest.plan(self.sent..self.sent + 1) {
            let spans = self.manifest.spans(&range, &self.ids).expect("a source has its own ranges wrong");
            self.manifest.record(&range, &device.checksums(&spans)?);
            let mut bytes = vec![0; spans.iter().map(|span| span.len).sum()];
            device.read(&spans, &mut bytes)?;
            if damage == Some(Damage::Flipped) {
                let byte = env.dice.below(bytes.len());
                bytes[byte] ^= 1;
            }
            if damage != Some(Damage::Dropped) {
                socket.send(env, Message::Range(range, bytes));
            }
        }
        self.claims.pop_front();
        self.sent += 1;
        Ok(())
    }
}
