//! The link from this host to one worker.

use anyhow::{Context, Result};
use baton_transfer::{Config, Probe, Transport};

use super::{Finding, Verdict};
use crate::client::{ClientFlags, SecretFlags};
use crate::flags::MeshFlags;

/// The largest UDP payload within an MTU of 1,500.
const ORDINARY_PACKET_BYTES: u16 = 1472;

pub(super) async fn check(worker: &str, client: ClientFlags, mesh: MeshFlags, config: Config) -> Vec<Finding> {
    let required = config.transport;
    match probe(worker, client, mesh, config).await {
        Ok(probe) => judge(worker, &probe, required),
        Err(error) => vec![Verdict::Failure.on("link", format!("{error:#}"))],
    }
}

async fn probe(worker: &str, client: ClientFlags, mesh: MeshFlags, config: Config) -> Result<Probe> {
    let peer = client.client()?.find(worker)?;
    let endpoint = SecretFlags { secret_file: mesh.secret_file }.dial(peer)?;
    let probe = baton_transfer::probe(config, endpoint.clone(), peer).await;
    endpoint.close().await;
    probe.with_context(|| format!("cannot reach {worker} over UDP"))
}

fn judge(worker: &str, Probe { path, transports }: &Probe, required: Option<Transport>) -> Vec<Finding> {
    let link = format!(
        "{worker} has the same secret, a round trip of {:.1?} and packets of {} bytes",
        path.round_trip, path.packet_bytes
    );
    let link = match path.packet_bytes > ORDINARY_PACKET_BYTES {
        true => Verdict::Ok.on("link", link),
        false => Verdict::Warning.on("link", format!("{link}; QUIC is faster with an MTU of 9000 all along the way")),
    };
    let none_works = transports.iter().all(|(_, outcome)| outcome.is_err());
    let judge_one = |(transport, outcome): &(Transport, Result<String, String>)| match outcome {
        Ok(how) => Verdict::Ok.on("pages", format!("{transport} passed a test read: {how}")),
        // Most links lack one transport or another, and `auto` takes the next.
        Err(why) if !none_works && required != Some(*transport) => {
            Verdict::Ok.on("pages", format!("{transport} is not used: {why}"))
        }
        Err(why) => Verdict::Failure.on("pages", format!("{transport} does not work: {why}")),
    };
    [link].into_iter().chain(transports.iter().map(judge_one)).collect()
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use baton_mesh::Path;

    use super::*;

    fn probe(packet_bytes: u16, quic: Result<String, String>) -> Probe {
        let path = Path { round_trip: Duration::from_micros(250), packet_bytes };
        Probe { path, transports: vec![(Transport::Rdma, Err("no device".into())), (Transport::Quic, quic)] }
    }

    #[test]
    fn small_packets_get_a_warning() {
        judge("w", &probe(6500, Ok("fine".into())), None)[0].assert(Verdict::Ok, "250.0µs and packets of 6500 bytes");
        judge("w", &probe(1452, Ok("fine".into())), None)[0].assert(Verdict::Warning, "MTU of 9000");
    }

    #[test]
    fn a_transport_fails_only_if_it_was_named_or_no_other_works() {
        let works = probe(6500, Ok("4 lanes".into()));
        judge("w", &works, None)[1].assert(Verdict::Ok, "rdma is not used: no device");
        judge("w", &works, None)[2].assert(Verdict::Ok, "quic passed a test read: 4 lanes");
        judge("w", &works, Some(Transport::Rdma))[1].assert(Verdict::Failure, "no device");
        judge("w", &probe(6500, Err("refused".into())), None)[2].assert(Verdict::Failure, "refused");
    }
}
