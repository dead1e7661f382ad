//! Sets up HTTP: the endpoint, the token, TLS, the proxy and timeouts.

use reqwest::blocking::{Client, ClientBuilder};
use reqwest::header::HeaderValue;
use reqwest::redirect::Policy;
use reqwest::{NoProxy, Proxy, Url};

use super::HubError;
use crate::environment::Environment;

pub(super) fn new(environment: &Environment) -> Result<Client, HubError> {
    // A mirror on plain HTTP may send us on to a CDN, so there are always authorities to trust.
    let mut builder = ClientBuilder::from(baton_http::builder("https://"))
        .no_proxy()
        // Many connections carry more than one that is shared.
        .http1_only()
        // The hub describes a file in the redirect to it, so the client follows them itself.
        .redirect(Policy::none())
        .connect_timeout(environment.patience.connect)
        // This limits the wait for the headers, and then for each read of the body.
        .timeout(environment.patience.silence);
    if let Some(url) = &environment.proxy {
        builder = builder.proxy(proxy(url)?.no_proxy(NoProxy::from_string(&environment.no_proxy)));
    }
    let untrusted = |error| HubError::Untrusted { endpoint: environment.endpoint.clone(), cause: innermost(&error) };
    builder.build().map_err(untrusted)
}

fn proxy(url: &str) -> Result<Proxy, HubError> {
    let is_http = url.split_once("://").is_none_or(|(scheme, _)| matches!(scheme, "http" | "https"));
    let proxy = Proxy::all(url).ok().filter(|_| is_http);
    proxy.ok_or(HubError::Setting { name: "the proxy setting", problem: "it must be an http or https URL" })
}

/// Such as "Connection refused". The layers around it quote the URL, which may be a signed one.
pub(super) fn innermost(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error).to_string()
}

pub(super) fn endpoint(environment: &Environment) -> Result<Url, HubError> {
    let usable =
        |url: &Url| matches!(url.scheme(), "http" | "https") && url.query().is_none() && !url.authority().contains('@');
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
