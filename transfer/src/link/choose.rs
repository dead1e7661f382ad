//! Choosing the fastest transport that passes a test read.

use std::sync::Arc;

use baton_mesh::{Endpoint, LinkError, Stream};
use baton_pages::{BufferDescriptor, Span};
use baton_protocol::{LinkStatus, Peer, Request};
use tokio::sync::watch;
use tokio::time::timeout;

use super::Link;
use crate::gate::{Gate, blocking};
use crate::node::{Node, PROOF_BYTES, spare};
use crate::piece::{Piece, Reader};
use crate::wire::{Ask, Offer, Target};
use crate::{Error, Transport, local, quic, rdma};

/// Opens a stream to a peer's transfer engine.
pub(crate) async fn ask(endpoint: &Endpoint, peer: Peer, ask: &Ask) -> Result<Stream, LinkError> {
    let mut stream = endpoint.open(peer, &Request::Link).await?;
    stream.sender.send(ask).await?;
    Ok(stream)
}

/// The source's offer, and a stream that ends when the source does.
pub(super) async fn offer(node: &Node, source: Peer) -> Result<(Offer, Stream), Error> {
    let mut lifeline = ask(&node.endpoint, source, &node.cargo.ask(Ask::Offer)).await?;
    let offer = timeout(node.tuning.stall_timeout, lifeline.receiver.recv()).await.map_err(|_| Error::Stalled)??;
    Ok((offer, lifeline))
}

/// `failed` is what the last link used and how that went wrong. It is passed over if there is a choice.
pub(super) async fn choose(
    node: &Arc<Node>,
    source: Peer,
    failed: Option<(Transport, Error)>,
) -> Result<(Link, Stream), Error> {
    let (offer, lifeline) = offer(node, source).await?;
    let named = node.config.transport.or(offer.named);
    let (mut reasons, mut provisional) = (Vec::new(), false);
    let Proven { reader, buffers, detail, partial } = 'found: {
        for transport in [Transport::Local, Transport::Rdma].into_iter().filter(|_| named.is_none()) {
            let attempt = match &failed {
                Some((last, error)) if *last == transport => Err(transport.failed(error.reason())),
                _ => prove(node, source, &offer, transport).await,
            };
            match attempt {
                Ok(proven) => break 'found proven,
                Err(error @ Error::Link(_)) => return Err(error),
                Err(error) => {
                    provisional |= !matches!(error, Error::Unavailable { .. });
                    reasons.push(format!("not {transport}: {}", error.reason()));
                }
            }
        }
        prove(node, source, &offer, named.unwrap_or(Transport::Quic)).await?
    };
    let why = match (node.config.transport, offer.named) {
        (Some(_), _) => "named by --transport",
        (None, Some(_)) => "named by the source's --transport",
        (None, None) => "the fastest that passed a test read",
    };
    reasons.insert(0, format!("{why}, {detail}"));
    let (transport, reason) = (reader.transport().to_string(), reasons.join("; "));
    let status = LinkStatus { peer: source.address, transport, reason, degraded: provisional || partial };
    let link = Link { reader, buffers, status, failure: watch::Sender::new(None) };
    Ok((link, lifeline))
}

pub(super) struct Proven {
    reader: Reader,
    buffers: Option<Vec<BufferDescriptor>>,
    /// How it works, in words.
    pub(super) detail: String,
    /// Whether some of its paths did not work.
    partial: bool,
}

pub(super) async fn prove(
    node: &Arc<Node>,
    source: Peer,
    offer: &Offer,
    transport: Transport,
) -> Result<Proven, Error> {
    if let Some(named) = offer.named.filter(|&named| named != transport) {
        return Err(transport.unavailable(format!("the source runs with --transport {named}")));
    }
    let proving = async {
        if transport == Transport::Quic {
            let reader = quic::Reader::connect(node, source, offer).await?;
            let (detail, partial) = (reader.to_string(), reader.is_partial());
            return Ok(Proven { reader: Reader::Quic(reader), buffers: None, detail, partial });
        }
        let unshared = || transport.unavailable("a pool cannot be read in place");
        let (ours, theirs) = node.pool.extent().zip(offer.pool.as_ref()).ok_or_else(unshared)?;
        let buffers = theirs.descriptors(&node.all_buffers()).ok_or(Error::BadRange)?;
        let (detail, partial, reader) = if transport == Transport::Local {
            let reader = local::Reader::connect(node, source, theirs).await?;
            (reader.to_string(), false, Reader::Local(reader))
        } else {
            let reader = rdma::Reader::connect(node, source).await?;
            (reader.to_string(), reader.is_partial(), Reader::Rdma(reader.into()))
        };
        let [proof, _] = spare(Span { address: 0, len: theirs.bytes });
        test_read(node, &reader, proof, spare(ours)[1], offer.proof).await?;
        Ok(Proven { reader, buffers: Some(buffers), detail, partial })
    };
    timeout(node.tuning.stall_timeout, proving)
        .await
        .unwrap_or_else(|_| Err(transport.failed("setting it up took too long")))
}

/// Reads from pool to pool, just as a fill will.
async fn test_read(node: &Arc<Node>, reader: &Reader, from: Span, into: Span, expected: u64) -> Result<(), Error> {
    let _landing = node.landing.lock().await;
    let pool = Arc::clone(&node.pool);
    blocking(move || Ok(pool.write(&[into], &[0; PROOF_BYTES])?)).await?;
    let (gate, target, pool) = (Gate::default(), Target::Proof, Arc::clone(&node.pool));
    reader.read(Piece { node: Arc::clone(node), gate, target, from: vec![from], into: vec![into] }).await?;
    let found = blocking(move || Ok(pool.checksums(&[into])?)).await?;
    if found == [expected] { Ok(()) } else { Err(reader.transport().failed("a test read gave the wrong bytes")) }
}
