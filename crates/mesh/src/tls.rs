//! Mutual TLS 1.3 from one shared secret.
//!
//! Every member derives an Ed25519 key from its secret, presents it as a raw public key (RFC 7250), and accepts only the
//! keys of the secrets that it lists. With no certificates, nothing depends on clocks or host names.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{AlwaysResolvesClientRawPublicKeys, Resumption};
use rustls::crypto::{CryptoProvider, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime};
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::CertifiedKey;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, DistinguishedName, Error, PeerIncompatible, ServerConfig,
    SignatureScheme,
};

use crate::Secret;

/// Names the protocol. The number rises only with a change that an older peer cannot skip over.
pub(crate) const ALPN: &str = "baton/1";

/// What precedes the 32-byte seed in an Ed25519 private key's PKCS #8 form (RFC 8410, section 7).
const PKCS8_PREFIX: [u8; 16] =
    [0x30, 0x2e, 0x02, 0x01, 0x00, 0x30, 0x05, 0x06, 0x03, 0x2b, 0x65, 0x70, 0x04, 0x22, 0x04, 0x20];

/// The key that this process proves, and those of which a peer must prove one.
#[derive(Clone, Debug)]
pub(crate) struct MeshKey {
    provider: Arc<CryptoProvider>,
    pair: Arc<CertifiedKey>,
    accepted: Vec<CertificateDer<'static>>,
}

impl MeshKey {
    pub(crate) fn new(secret: &Secret) -> Self {
        #[allow(deprecated, reason = "ring has no post-quantum key exchange, but it builds with a C compiler alone")]
        let mut provider = rustls::crypto::ring::default_provider();
        // The cheapest cipher on any CPU with AES instructions, and the one that QUIC requires of everybody.
        provider.cipher_suites = vec![rustls::crypto::ring::cipher_suite::TLS13_AES_128_GCM_SHA256];

        let pair = Arc::new(key_pair(&provider, secret));
        let accepted = secret.accepted().flat_map(|secret| key_pair(&provider, &secret).cert).collect();
        Self { provider: Arc::new(provider), pair, accepted }
    }

    pub(crate) fn client(&self) -> ClientConfig {
        let mut config = ClientConfig::builder_with_provider(self.provider.clone())
            .with_protocol_versions(&[&rustls::version::TLS13])
            .expect("ring has TLS 1.3")
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(self.clone()))
            .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(self.pair.clone())));
        config.alpn_protocols = vec![ALPN.into()];
        config.resumption = Resumption::disabled();
        config
    }

    pub(crate) fn server(&self) -> ServerConfig {
        let mut config = ServerConfig::builder_with_provider(self.provider.clone())
            .with_protocol_versions(&[&rustls::version::TLS13])
            .expect("ring has TLS 1.3")
            .with_client_cert_verifier(Arc::new(self.clone()))
            .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(self.pair.clone())));
        config.alpn_protocols = vec![ALPN.into()];
        config.send_tls13_tickets = 0;
        config
    }

    fn check_key(&self, presented: &CertificateDer<'_>) -> Result<(), Error> {
        let known = self.accepted.iter().any(|key| key == presented);
        if known { Ok(()) } else { Err(CertificateError::ApplicationVerificationFailure.into()) }
    }

    /// The public key is no secret. It is this signature over the handshake that proves membership.
    fn check_signature(
        &self,
        message: &[u8],
        key: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.check_key(key)?;
        let algorithms = &self.provider.signature_verification_algorithms;
        verify_tls13_signature_with_raw_key(message, &key.as_ref().into(), signed, algorithms)
    }
}

fn key_pair(provider: &CryptoProvider, secret: &Secret) -> CertifiedKey {
    let pkcs8 = PrivatePkcs8KeyDer::from([&PKCS8_PREFIX[..], &secret.derive("tls key")].concat());
    let private = provider.key_provider.load_private_key(pkcs8.into()).expect("any 32 bytes are an Ed25519 seed");
    let public = private.public_key().expect("an Ed25519 key has a public half").to_vec();
    CertifiedKey::new(vec![public.into()], private)
}

/// The methods that rustls's two verifier traits have in common.
macro_rules! signature_checks {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(PeerIncompatible::Tls12NotOffered.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            key: &CertificateDer<'_>,
            signed: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            self.check_signature(message, key, signed)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for MeshKey {
    signature_checks!();

    fn verify_server_cert(
        &self,
        key: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.check_key(key).map(|()| ServerCertVerified::assertion())
    }
}

impl ClientCertVerifier for MeshKey {
    signature_checks!();

    fn verify_client_cert(
        &self,
        key: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.check_key(key).map(|()| ClientCertVerified::assertion())
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }
}

#[cfg(test)]
mod tests;
