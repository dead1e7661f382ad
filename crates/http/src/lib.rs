//! The one HTTP client, as every part of Baton sets it up.

use reqwest::ClientBuilder;

/// Makes ring the process's TLS provider. reqwest panics without one, also where another crate builds the client.
pub fn use_ring() {
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds with only a C compiler")]
    let provider = rustls::crypto::ring::default_provider();
    // The only error is that an earlier call has done it.
    drop(provider.install_default());
}

/// A client for the server at `url`. With `https` it trusts the system's authorities, or those in `SSL_CERT_FILE`.
pub fn builder(url: &str) -> ClientBuilder {
    use_ring();
    let builder = ClientBuilder::new().user_agent(concat!("baton/", env!("CARGO_PKG_VERSION")));
    // Plain HTTP must work on a host that has no certificates.
    if url.starts_with("http://") { builder.tls_certs_only([]) } else { builder }
}
