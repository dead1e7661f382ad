//! A source's side of its links.

use baton_mesh::Stream;
use tokio::time::timeout;

use crate::node::Cargo;
use crate::ports::Nodes;
use crate::wire::Ask;
use crate::{Error, Transport, Tuning, local, lock, quic, rdma};

/// Serves one `Request::Link` until it is done or the peer loses interest.
pub(crate) async fn answer(nodes: Nodes, stream: Stream) {
    tokio::select! {
        () = stream.sender.closed() => {}
        // The peer sees the stream end, and it is the one to report a fill or a link that fails.
        outcome = dispatch(&nodes, stream) => if let Err(error) = outcome {
            tracing::debug!("a link's request ended: {error}");
        }
    }
}

async fn dispatch(nodes: &Nodes, mut stream: Stream) -> Result<(), Error> {
    let ask = timeout(Tuning::default().stall_timeout, stream.receiver.recv()).await.map_err(|_| Error::Stalled)??;
    let (cargo, ask) = match ask {
        Ask::Weights(ask) => (Cargo::Weights, *ask),
        ask => (Cargo::Pages, ask),
    };
    let node = &lock(nodes)[cargo as usize].upgrade().ok_or(Error::Cancelled)?;
    let allow = |transport| match node.config.allows(transport) {
        true => Ok(()),
        false => Err(Transport::unavailable(transport, "--transport names another")),
    };
    match ask {
        Ask::Offer => {
            stream.sender.send(&node.offer()).await?;
            std::future::pending().await
        }
        Ask::Local => {
            allow(Transport::Local)?;
            local::admit(node, stream).await
        }
        Ask::StageLocal(target) => {
            allow(Transport::Local)?;
            local::stage(node, &target, stream).await
        }
        Ask::Read(target) => {
            allow(Transport::Quic)?;
            quic::send(node, &target, stream).await
        }
        Ask::Rdma => {
            allow(Transport::Rdma)?;
            rdma::accept(node, stream).await
        }
        Ask::Stage(target) => {
            allow(Transport::Rdma)?;
            rdma::stage(node, &target, stream).await
        }
        Ask::Weights(_) => Err(Error::BadRange),
    }
}
