//! Sets up HTTP: the endpoint, the token, TLS, the proxy and timeouts.

use std::sync::Arc;

use ureq::http::{HeaderValue, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Proxy, ProxyProtocol};

use super::HubError;
use crate::environment::Environment;

pub(super) fn new(environment: &Environment) -> Result<Agent, HubError> {
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds with only a C compiler")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).unversioned_rustls_crypto_provider(provider);
    let patience = environment.patience;
    let config = Agent::config_builder()
        .tls_config(tls.build())
        .proxy(environment.proxy.as_ref().map(|url| proxy(url, &environment.no_proxy)).transpose()?)
        .user_agent(concat!("baton/", env!("CARGO_PKG_VERSION")))
        // Sizes and ranges must be those of the file itself.
        .accept_encoding("identity")
        .http_status_as_error(false)
        // The hub describes a file in the redirect to it, so the client follows them itself.
        .max_redirects(0)
        .timeout_resolve(Some(patience.connect))
        .timeout_connect(Some(patience.connect))
        .timeout_per_write(Some(patience.silence))
        .timeout_per_read(Some(patience.silence));
    Ok(config.build().new_agent())
}

fn proxy(url: &str, exceptions: &str) -> Result<Proxy, HubError> {
    let unusable = || HubError::Setting { name: "the proxy setting", problem: "it must be an http or https URL" };
    let parsed = Proxy::new(url).map_err(|_| unusable())?;
    if !matches!(parsed.protocol(), ProxyProtocol::Http | ProxyProtocol::Https) {
        return Err(unusable());
    }
    // Only the builder takes exceptions, and only `new` takes a URL.
    let mut builder = Proxy::builder(parsed.protocol()).host(parsed.host()).port(parsed.port());
    if let Some(username) = parsed.username() {
        builder = builder.username(username).password(parsed.password().unwrap_or_default());
    }
    for exception in exceptions.split(',').map(str::trim).filter(|exception| !exception.is_empty()) {
        // To curl and Python, a domain stands for its subdomains too.
        builder = builder.no_proxy(exception).no_proxy(&format!(".{exception}"));
    }
    builder.build().map_err(|_| unusable())
}

pub(super) fn endpoint(environment: &Environment) -> Result<Uri, HubError> {
    let usable = |uri: &Uri| {
        matches!(uri.scheme_str(), Some("http" | "https"))
            && uri.query().is_none()
            && uri.authority().is_some_and(|authority| !authority.as_str().contains('@'))
    };
    environment.endpoint.parse().ok().filter(usable).ok_or(HubError::Setting {
        name: "HF_ENDPOINT",
        problem: "it must be an http or https URL, with no query and no password",
    })
}

pub(super) fn authorisation(environment: &Environment) -> Result<Option<HeaderValue>, HubError> {
    let token = environment.token.clone().or_else(|| std::fs::read_to_string(&environment.token_file).ok());
    let Some(token) = token.as_deref().map(str::trim).filter(|token| !token.is_empty()) else { return Ok(None) };
    let header = HeaderValue::from_str(&format!("Bearer {token}")).ok().filter(|header| header.to_str().is_ok());
    let mut header = header
        .ok_or(HubError::Setting { name: "HF_TOKEN or the token file", problem: "a token is one line of ASCII" })?;
    header.set_sensitive(true);
    Ok(Some(header))
}
