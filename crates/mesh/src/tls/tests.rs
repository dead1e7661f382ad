//! Each side's check alone, against a peer that is wrong in exactly one way.

use std::net::SocketAddr;
use std::time::Duration;

use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use rustls::client::ResolvesClientCert;

use super::*;
use crate::outbound::Dialler;
use crate::{Endpoint, EndpointConfig, LinkError};

const OURS: &[u8] = b"the secret of this mesh";
const THEIRS: &[u8] = b"the secret of another mesh";
const PATIENCE: Duration = Duration::from_secs(60);

fn loopback() -> SocketAddr {
    ([127, 0, 0, 1], 0).into()
}

fn key(secret: &[u8]) -> MeshKey {
    MeshKey::new(&Secret::from_bytes(secret).unwrap())
}

fn member() -> Endpoint {
    let secret = Secret::from_bytes(OURS).unwrap();
    Endpoint::bind(EndpointConfig { bind: loopback(), advertise: None, secret, peer_timeout: PATIENCE }).unwrap()
}

/// Our public key with another mesh's private key.
fn mismatched_pair() -> Arc<CertifiedKey> {
    Arc::new(CertifiedKey::new(key(OURS).pair.cert.clone(), key(THEIRS).pair.key.clone()))
}

/// Dials `server` with a member's settings after one change.
async fn dial(server: &Endpoint, change: impl FnOnce(&mut ClientConfig)) -> Result<(), LinkError> {
    let mut tls = key(OURS).client();
    change(&mut tls);
    let mut quic = quinn::Endpoint::client(loopback()).unwrap();
    quic.set_default_client_config(quinn::ClientConfig::new(Arc::new(QuicClientConfig::try_from(tls).unwrap())));
    Dialler { quic, peer_timeout: PATIENCE, on_loopback: true }.dial(server.peer().address).await.map(drop)
}

fn presenting(pair: Arc<CertifiedKey>) -> impl FnOnce(&mut ClientConfig) {
    |tls| tls.client_auth_cert_resolver = Arc::new(AlwaysResolvesClientRawPublicKeys::new(pair))
}

#[derive(Debug)]
struct NoKey;

impl ResolvesClientCert for NoKey {
    fn resolve(&self, _: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        None
    }

    fn only_raw_public_keys(&self) -> bool {
        true
    }

    fn has_certs(&self) -> bool {
        false
    }
}

#[tokio::test]
async fn a_dialler_must_prove_the_secret_and_serving_goes_on() {
    let server = member();
    let address = server.peer().address;

    let no_key = dial(&server, |tls| tls.client_auth_cert_resolver = Arc::new(NoKey)).await.unwrap_err();
    assert!(no_key.to_string().contains("no certificates"), "{no_key}");
    assert_eq!(dial(&server, presenting(key(THEIRS).pair)).await, Err(LinkError::WrongSecret(address)));
    let unproved = dial(&server, presenting(mismatched_pair())).await.unwrap_err();
    assert!(unproved.to_string().contains("BadSignature"), "{unproved}");

    assert_eq!(dial(&server, presenting(key(OURS).pair)).await, Ok(()));
}

#[tokio::test]
async fn a_listener_must_prove_the_secret_too() {
    let mut tls = key(OURS).server();
    tls.cert_resolver = Arc::new(AlwaysResolvesServerRawPublicKeys::new(mismatched_pair()));
    let config = quinn::ServerConfig::with_crypto(Arc::new(QuicServerConfig::try_from(tls).unwrap()));
    let listener = quinn::Endpoint::server(config, loopback()).unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move { listener.accept().await.unwrap().await });

    let unproved = member().dial(address).await.unwrap_err();
    assert!(unproved.to_string().contains("BadSignature"), "{unproved}");
}

#[tokio::test]
async fn another_protocol_version_is_named_as_the_cause() {
    let server = member();
    let outcome = dial(&server, |tls| tls.alpn_protocols = vec![b"baton/2".into()]).await;
    assert_eq!(outcome, Err(LinkError::WrongProtocol(server.peer().address)));
}

#[tokio::test]
async fn neighbouring_steps_of_a_rotation_link_both_ways_and_no_others_do() {
    let (old, new) = ("the-secret-that-is-retired", "the-secret-that-replaces-it");
    let steps = [&[old][..], &[old, new], &[new, old], &[new]].map(|lines| {
        let secret = Secret::from_bytes(lines.join("\n").as_bytes()).unwrap();
        Endpoint::bind(EndpointConfig { bind: loopback(), advertise: None, secret, peer_timeout: PATIENCE }).unwrap()
    });
    for (from, dialler) in steps.iter().enumerate() {
        for (to, address) in steps.iter().map(|listener| listener.peer().address).enumerate() {
            let expected = if from.abs_diff(to) <= 1 { Ok(()) } else { Err(LinkError::WrongSecret(address)) };
            assert_eq!(dialler.dial(address).await.map(drop), expected, "from step {from} to step {to}");
        }
    }
}
