//! How ranks find each other. Each introduces itself to rank 0, which answers with everybody's address once all have
//! come. Each then dials the ranks below it.

use std::collections::BTreeMap;
use std::time::Duration;

use baton_mesh::{Endpoint, LinkError, Stream};
use baton_protocol::{BootId, Peer, Request};
use futures_util::FutureExt;
use serde::{Deserialize, Serialize};
use tokio::net::lookup_host;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::{Config, Error};

/// The pause between attempts to reach rank 0 doubles between these.
const RETRY_MIN: Duration = Duration::from_millis(20);
const RETRY_MAX: Duration = Duration::from_secs(1);

/// A stream to each of some other ranks.
type Streams = BTreeMap<usize, Stream>;
/// Rank 0's answer: every rank in order, or why there is no group.
type Roster = Result<Vec<Peer>, Error>;

#[derive(Serialize, Deserialize)]
struct Hello {
    rank: usize,
    size: usize,
    terms: String,
    peer: Peer,
}

/// Gives the group's id, and a stream to every other rank.
pub(crate) async fn meet(config: &Config, endpoint: &Endpoint) -> Result<(BootId, Streams), Error> {
    let hello = Hello { rank: config.rank, size: config.size, terms: config.terms.clone(), peer: endpoint.peer() };
    if config.rank == 0 {
        let (roster, mut streams) = admit(config, endpoint).await;
        for stream in streams.values_mut() {
            // A link that has failed fails the group as soon as it is read.
            stream.sender.send(&roster).await.ok();
        }
        return match roster {
            Ok(_) => Ok((endpoint.peer().boot, streams)),
            Err(error) => {
                streams.into_values().for_each(|stream| stream.sender.finish());
                Err(error)
            }
        };
    }
    let (roster, leader) = find_leader(config, endpoint, &hello).await?;
    let mut streams = Streams::from([(0, leader)]);
    for (rank, &peer) in roster.iter().enumerate().take(config.rank).skip(1) {
        let stream = async { introduce(endpoint.open(peer, &Request::Rank).await?, &hello).await };
        streams.insert(rank, stream.await.map_err(|error| Error::Lost { rank, cause: error.to_string() })?);
    }
    // Rank 0 hears at once if one of those that are still to dial has died, and then hangs up.
    let abandoned = streams[&0].sender.closed();
    let higher = tokio::select! {
        (admitted, higher) = admit(config, endpoint) => admitted.map(|_| higher)?,
        () = abandoned => return Err(Error::Lost { rank: 0, cause: "it gave up while the ranks were meeting".into() }),
    };
    streams.extend(higher);
    Ok((roster[0].boot, streams))
}

/// Waits for every rank above this one. Gives this rank's address and then theirs.
async fn admit(config: &Config, endpoint: &Endpoint) -> (Roster, Streams) {
    let (deadline, expected) = (Instant::now() + config.patience, config.rank + 1..config.size);
    let (mut peers, mut streams) = (BTreeMap::from([(config.rank, endpoint.peer())]), Streams::new());
    while streams.len() < expected.len() {
        let Ok(Some((request, mut stream))) = timeout_at(deadline, endpoint.accept()).await else {
            let ranks = expected.filter(|rank| !streams.contains_key(rank)).collect();
            return (Err(Error::Missing { ranks, patience: config.patience }), streams);
        };
        let hello = timeout(config.endpoint.peer_timeout, stream.receiver.recv::<Hello>());
        let (Request::Rank, Ok(Ok(hello))) = (request, hello.await) else { continue };
        // A rank that has died while it waited may come again.
        streams.retain(|_, stream| stream.sender.closed().now_or_never().is_none());
        if let Some(objection) = objection(config, &hello, &streams) {
            tracing::warn!("turned away {}: {objection}", hello.peer.address);
            if stream.sender.send(&Roster::Err(Error::Refused(objection))).await.is_ok() {
                stream.sender.finish();
            }
        } else {
            peers.insert(hello.rank, hello.peer);
            streams.insert(hello.rank, stream);
        }
    }
    (Ok(peers.into_values().collect()), streams)
}

fn objection(config: &Config, Hello { rank, size, terms, .. }: &Hello, admitted: &Streams) -> Option<String> {
    let Config { rank: ours, size: our_size, terms: our_terms, .. } = config;
    if size != our_size {
        Some(format!(
            "rank {rank} is one of {size} ranks, and rank {ours} one of {our_size}; give every node the same sizes"
        ))
    } else if terms != our_terms {
        Some(format!("rank {rank} has {terms}, and rank {ours} has {our_terms}"))
    } else if rank <= ours || rank >= size || admitted.contains_key(rank) {
        Some(format!("it has a rank {rank} already; give each node its own --node-rank"))
    } else {
        None
    }
}

/// Keeps trying, since rank 0 may start later, and its name may not resolve until it has.
async fn find_leader(config: &Config, endpoint: &Endpoint, hello: &Hello) -> Result<(Vec<Peer>, Stream), Error> {
    let (deadline, mut pause) = (Instant::now() + config.patience, RETRY_MIN);
    let mut cause = String::from("it has not answered");
    while let Ok(attempt) = timeout_at(deadline, ask_leader(&config.leader, endpoint, hello)).await {
        match attempt {
            Ok((Ok(roster), stream)) if roster.len() == config.size => return Ok((roster, stream)),
            Ok((roster, _)) => return Err(roster.err().unwrap_or(Error::OutOfStep(0))),
            Err(Setback::Final(error)) => return Err(Error::Refused(error.to_string())),
            Err(Setback::Passing(why)) if why == cause => {}
            Err(Setback::Passing(why)) => {
                tracing::info!("waiting for rank 0 at {}: {why}", config.leader);
                cause = why;
            }
        }
        if Instant::now() + pause >= deadline {
            break;
        }
        sleep(pause).await;
        pause = RETRY_MAX.min(2 * pause);
    }
    Err(Error::NoLeader { leader: config.leader.clone(), patience: config.patience, cause })
}

enum Setback {
    Passing(String),
    Final(LinkError),
}

impl From<LinkError> for Setback {
    fn from(error: LinkError) -> Self {
        match error {
            LinkError::WrongSecret(_) | LinkError::WrongProtocol(_) | LinkError::Undialable(_) => Self::Final(error),
            _ => Self::Passing(error.to_string()),
        }
    }
}

async fn ask_leader(leader: &str, endpoint: &Endpoint, hello: &Hello) -> Result<(Roster, Stream), Setback> {
    let found = lookup_host(leader).await.map_err(|error| Setback::Passing(error.to_string()))?;
    // A name such as `localhost` may have an address of each IP version.
    let address = found.min_by_key(|address| address.is_ipv4() != hello.peer.address.is_ipv4());
    let address = address.ok_or_else(|| Setback::Passing("its name has no address".into()))?;
    let mut stream = introduce(endpoint.open_at(address, &Request::Rank).await?, hello).await?;
    Ok((stream.receiver.recv().await?, stream))
}

async fn introduce(mut stream: Stream, hello: &Hello) -> Result<Stream, LinkError> {
    stream.sender.send(hello).await.map(|()| stream)
}
