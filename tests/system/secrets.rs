//! The inside of the mesh is closed to strangers, and its logs keep nothing that is private.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::sync::Arc;

use baton_mesh::{Endpoint, EndpointConfig, LinkError, Secret};
use baton_protocol::{BootId, Peer, Request};
use quinn::crypto::rustls::QuicClientConfig;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{DigitallySignedStruct, Error, SignatureScheme};
use serde_json::json;

use crate::harness::{Mesh, Model, PATIENCE, Signal, signal, wait_for, wait_until};

/// The UDP ports of one of the test's own processes, which binds only to 127.0.0.1.
fn udp_ports(pid: u32) -> Vec<SocketAddr> {
    let links = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().filter_map(|fd| fs::read_link(fd.ok()?.path()).ok());
    let open: Vec<String> = links.map(|link| link.display().to_string()).collect();
    let port = |line: &str| {
        let fields: Vec<_> = line.split_whitespace().collect();
        open.contains(&format!("socket:[{}]", fields[9])).then_some(())?;
        let port = fields[1].strip_prefix("0100007F:").expect("a port is open beyond loopback");
        Some(SocketAddr::from((Ipv4Addr::LOCALHOST, u16::from_str_radix(port, 16).unwrap())))
    };
    let read = || fs::read_to_string("/proc/net/udp").unwrap().lines().skip(1).filter_map(port).collect::<Vec<_>>();
    // Linux skips a row if another socket closes while the table is being read.
    wait_for("two readings of the ports to agree", || Some(read()).filter(|ports| *ports == read()))
}

/// How a dial with this secret ends. No process has the boot id that it asks for, but only members learn that.
async fn dial_with(secret: Secret, address: SocketAddr) -> LinkError {
    let config =
        EndpointConfig { bind: (Ipv4Addr::LOCALHOST, 0).into(), advertise: None, secret, peer_timeout: PATIENCE };
    Endpoint::bind(config).unwrap().open(Peer { boot: BootId(0), address }, &Request::Status).await.unwrap_err()
}

/// Unlike a peer with the wrong secret, this one does not object to the other end's key. The refusal must be theirs.
async fn dial_without_a_secret(address: SocketAddr) -> quinn::ConnectionError {
    #[allow(deprecated, reason = "the mesh uses ring")]
    let tls = rustls::ClientConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
    let tls = tls.with_protocol_versions(&[&rustls::version::TLS13]).unwrap();
    let mut tls = tls.dangerous().with_custom_certificate_verifier(Arc::new(AnyKey)).with_no_client_auth();
    tls.alpn_protocols = vec![b"baton/1".into()];
    let config = quinn::ClientConfig::new(Arc::new(QuicClientConfig::try_from(tls).unwrap()));
    let endpoint = quinn::Endpoint::client((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
    let greeting = async { endpoint.connect_with(config, address, "baton").unwrap().await?.accept_uni().await };
    greeting.await.expect_err("a stranger was greeted")
}

#[derive(Debug)]
struct AnyKey;

impl ServerCertVerifier for AnyKey {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![SignatureScheme::ED25519]
    }

    fn requires_raw_public_keys(&self) -> bool {
        true
    }
}

/// Packets of each size that begin as each kind of QUIC packet does, and go on with nonsense.
fn send_junk(address: SocketAddr) {
    let socket = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    for start in [&[][..], &[0x40], &[0xc0, 0, 0, 0, 1, 8], &[0xff; 5]] {
        for len in [0, 1, 30, 1200, 6000] {
            let junk = start.iter().copied().chain((0..).map(|index: u32| (index * index / 7) as u8));
            socket.send_to(&junk.take(len).collect::<Vec<_>>(), address).unwrap();
        }
    }
}

#[test]
fn every_internal_port_refuses_no_secret_a_wrong_one_and_junk_and_serving_goes_on() {
    let model = Model::small("deepseek_v3");
    let mesh = Mesh::router(&model, "");
    let workers = ["prefill", "decode"].map(|role| mesh.worker(role, "--transport quic"));
    // Workers open more ports for their first pages.
    model.case(200).assert_answered_by(&mesh);

    let ours = Secret::read(&mesh.home.path().join("config/baton/secret")).unwrap();
    let wrong = Secret::from_bytes(b"the secret of another mesh").unwrap();
    let runtime = tokio::runtime::Runtime::new().unwrap();
    for ports in [mesh.process.pid(), workers[0].pid(), workers[1].pid()].map(udp_ports) {
        assert!(!ports.is_empty());
        for address in ports {
            send_junk(address);
            runtime.block_on(async {
                let refusal = dial_without_a_secret(address).await;
                assert!(matches!(refusal, quinn::ConnectionError::ConnectionClosed(_)), "{refusal}");
                assert_eq!(dial_with(wrong.clone(), address).await, LinkError::WrongSecret(address));
                assert_eq!(dial_with(ours.clone(), address).await, LinkError::Restarted(address));
            });
        }
    }
    model.compare(&mesh).assert_exact();
}

#[test]
fn no_prompt_answer_or_secret_is_logged_even_when_debugging() {
    let (key, wrong_key, salt, prompt) = ("sk-marmalade", "sk-gooseberry", "tenant-quince", "Rosalind keeps bees");
    let mut mesh = Mesh::up(&Model::small("llama"), &format!("--decode 2 --log-level debug --api-key {key}"));
    let agent: ureq::Agent = ureq::Agent::config_builder().proxy(None).http_status_as_error(false).build().into();
    let send = |key: &str, path: &str, body: String| {
        let request = agent.post(format!("{}{path}", mesh.url)).header("authorization", format!("Bearer {key}"));
        request.send(body).unwrap()
    };

    let chat = json!({"messages": [{"role": "user", "content": prompt}], "cache_salt": salt, "max_tokens": 4});
    let too_long = json!({"prompt": prompt, "max_tokens": 100_000});
    let requests = [
        (key, "/v1/chat/completions", chat.to_string(), 200),
        (wrong_key, "/v1/chat/completions", chat.to_string(), 401),
        (key, "/v1/completions", too_long.to_string(), 400),
        (key, "/v1/completions", format!("{{\"prompt\": \"{prompt}"), 400),
    ];
    for (key, path, body, status) in requests {
        assert_eq!(send(key, path, body).status(), status);
    }
    // Every token of this prompt and of its answer is 271, and it loses its workers half way.
    let ids = json!({"prompt": vec![271; 100], "logit_bias": {"271": 100}, "max_tokens": 8000, "stream": true});
    let stream = send(key, "/v1/completions", ids.to_string());
    let is_worker = |pid: &u32| !fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap().contains("\0router\0");
    mesh.process.children().into_iter().filter(is_worker).for_each(|pid| signal(pid, Signal::INT));
    wait_until("the failure to be logged", || mesh.process.log().contains("a sequence failed"));
    drop(stream);

    mesh.process.signal(Signal::INT);
    let ended = mesh.process.wait();
    let secret = fs::read_to_string(mesh.home.path().join("config/baton/secret")).unwrap();
    for private in [key, wrong_key, salt, "Rosalind", "271, 271", "271,271", secret.trim()] {
        assert!(!ended.stderr.contains(private) && !ended.stdout.contains(private), "{private} is in {ended:#?}");
    }
}
