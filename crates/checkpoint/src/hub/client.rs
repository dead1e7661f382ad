//! The hub's `resolve` route, which is all that is used, because every mirror has it.

use std::fmt::Display;
use std::io::Read;
use std::time::{Duration, Instant};

use reqwest::blocking::{RequestBuilder, Response};
use reqwest::header::HeaderValue;
use reqwest::{Method, Url};

use super::{HubError, agent};
use crate::environment::{Environment, Patience};

/// A renamed model behind a mirror, with files on a CDN, takes three.
const REDIRECTS_MAX: usize = 8;
/// Few, so that someone with no network hears of it soon.
const LOOKUP_ATTEMPTS: u32 = 3;

/// A file as the hub describes it.
pub(super) struct Remote {
    pub(super) name: String,
    pub(super) commit: String,
    /// Names the content: its sha256 for a large file, and its git id otherwise.
    pub(super) etag: String,
    pub(super) size: u64,
}

pub(super) enum Lookup {
    Found(Remote),
    /// `certain` if the hub said that this very file is absent. A bare 404 may only be a mirror's gap.
    Absent {
        certain: bool,
    },
}

pub(super) struct Client {
    agent: reqwest::blocking::Client,
    endpoint: Url,
    authorisation: Option<HeaderValue>,
    model: String,
    pub(super) patience: Patience,
}

impl Client {
    pub(super) fn new(model: &str, environment: &Environment) -> Result<Self, HubError> {
        Ok(Self {
            agent: agent::new(environment)?,
            endpoint: agent::endpoint(environment)?,
            authorisation: agent::authorisation(environment)?,
            model: model.to_owned(),
            patience: environment.patience,
        })
    }

    pub(super) fn endpoint(&self) -> String {
        self.endpoint.to_string().trim_end_matches('/').to_owned()
    }

    pub(super) fn look_up(&self, revision: &str, name: &str) -> Result<Lookup, HubError> {
        let ask = || self.within_rate_limit(|| self.look_up_once(revision, name, self.patience.silence));
        for attempt in 0..LOOKUP_ATTEMPTS - 1 {
            match ask() {
                Err(HubError::Unreachable { .. }) => self.pause(attempt),
                settled => return settled,
            }
        }
        ask()
    }

    pub(super) fn look_up_once(&self, revision: &str, name: &str, within: Duration) -> Result<Lookup, HubError> {
        let deadline = Instant::now() + within;
        let (mut commit, mut etag, mut size) = (None, None, None);
        let mut url = self.file_url(revision, name)?;
        for _ in 0..=REDIRECTS_MAX {
            let time_left = deadline.saturating_duration_since(Instant::now());
            let response = self.send(name, self.request(Method::HEAD, &url).timeout(time_left))?;
            let field = |name| header(&response, name).map(str::to_owned);
            if response.status() == 404 {
                return match header(&response, "x-error-code") {
                    Some("RevisionNotFound") => {
                        Err(HubError::NoRevision { model: self.model.clone(), revision: revision.to_owned() })
                    }
                    code => Ok(Lookup::Absent { certain: code == Some("EntryNotFound") }),
                };
            }
            // The earliest word counts: further on, a CDN has etags of its own.
            commit = commit.or(field("x-repo-commit"));
            etag = etag.or(field("x-linked-etag"));
            size = size.or(field("x-linked-size"));
            if response.status().is_success() {
                etag = etag.or(field("etag"));
                size = size.or(field("content-length"));
            } else if !response.status().is_redirection() {
                return Err(self.refusal(name, &response));
            } else if commit.is_none() || etag.is_none() || size.is_none() {
                url = self.redirect(name, &url, &response)?;
                continue;
            }
            let remote = describe(name, commit, etag, size).map(Lookup::Found);
            return remote
                .ok_or_else(|| self.protocol(name, "the reply has no valid commit, etag and size; is it a hub?"));
        }
        Err(self.protocol(name, "too many redirects"))
    }

    /// Asks for a file from `offset` on. Returns where the body really starts: some servers ignore ranges.
    pub(super) fn get(&self, file: &Remote, offset: u64) -> Result<(u64, impl Read), HubError> {
        let name = &file.name;
        let mut url = self.file_url(&file.commit, name)?;
        for _ in 0..=REDIRECTS_MAX {
            let request = self.request(Method::GET, &url);
            let request = if offset > 0 { request.header("range", format!("bytes={offset}-")) } else { request };
            let response = self.send(name, request)?;
            let range = header(&response, "content-range").unwrap_or_default();
            match response.status().as_u16() {
                200 => return Ok((0, response)),
                206 if range.starts_with(&format!("bytes {offset}-")) => return Ok((offset, response)),
                206 => return Err(self.protocol(name, "the reply holds another range than was asked for")),
                300..400 => url = self.redirect(name, &url, &response)?,
                _ => return Err(self.refusal(name, &response)),
            }
        }
        Err(self.protocol(name, "too many redirects"))
    }

    /// Repeats a request for as long as the hub's rate limit turns it away, up to the limit on that wait.
    pub(super) fn within_rate_limit<T>(&self, request: impl Fn() -> Result<T, HubError>) -> Result<T, HubError> {
        let (started, mut refusals) = (Instant::now(), 0);
        loop {
            match request() {
                Err(HubError::RateLimited { wait, .. }) if started.elapsed() < self.patience.rate_limit => {
                    let backoff = self.patience.pause * (1 << refusals.min(6));
                    let wait = wait.unwrap_or_default().max(backoff).min(self.patience.rate_limit);
                    tracing::warn!("{} limits the rate of requests, so this one waits {wait:?}", self.endpoint());
                    std::thread::sleep(wait);
                    refusals += 1;
                }
                settled => return settled,
            }
        }
    }

    pub(super) fn pause(&self, earlier_retries: u32) {
        std::thread::sleep(self.patience.pause * (1 << earlier_retries));
    }

    /// A failure that may pass.
    pub(super) fn unreachable(&self, name: &str, cause: impl Display) -> HubError {
        let what = format!("{name} of {}", self.model);
        HubError::Unreachable { what, endpoint: self.endpoint(), cause: cause.to_string() }
    }

    pub(super) fn protocol(&self, name: &str, problem: impl Display) -> HubError {
        let what = format!("{name} of {}", self.model);
        HubError::Protocol { what, endpoint: self.endpoint(), problem: problem.to_string() }
    }

    fn file_url(&self, revision: &str, name: &str) -> Result<Url, HubError> {
        let path: Vec<String> = name.split('/').map(escape).collect();
        let url = format!("{}/{}/resolve/{}/{}", self.endpoint(), self.model, escape(revision), path.join("/"));
        url.parse().map_err(|cause| self.protocol(name, cause))
    }

    fn request(&self, method: Method, url: &Url) -> RequestBuilder {
        // Sizes and ranges must be those of the file itself.
        let request = self.agent.request(method, url.clone()).header("accept-encoding", "identity");
        match &self.authorisation {
            Some(token) if url.origin() == self.endpoint.origin() => request.header("authorization", token),
            _ => request,
        }
    }

    fn send(&self, name: &str, request: RequestBuilder) -> Result<Response, HubError> {
        request.send().map_err(|error| {
            let error = error.without_url();
            let cause = agent::innermost(&error);
            if is_about_certificate(&error) {
                return HubError::Untrusted { endpoint: self.endpoint(), cause };
            }
            self.unreachable(name, cause)
        })
    }

    fn redirect(&self, name: &str, from: &Url, response: &Response) -> Result<Url, HubError> {
        let target = header(response, "location").and_then(|location| follow(from, location));
        target.ok_or_else(|| self.protocol(name, "a redirect is malformed, or leads from https to plain http"))
    }

    fn refusal(&self, name: &str, response: &Response) -> HubError {
        let (model, endpoint, status) = (self.model.clone(), self.endpoint(), response.status());
        match status.as_u16() {
            401 => HubError::Unauthorised { model, endpoint, token_sent: self.authorisation.is_some() },
            403 => HubError::Forbidden { model, endpoint },
            429 => HubError::RateLimited { endpoint, wait: wait_asked_for(response) },
            408 | 500.. => self.unreachable(name, format!("it answers {status}")),
            _ => self.protocol(name, format!("it answers {status}")),
        }
    }
}

pub(super) fn is_commit(text: &str) -> bool {
    text.len() == 40 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// The commit and the etag become file names, so they must be plain.
fn describe(name: &str, commit: Option<String>, etag: Option<String>, size: Option<String>) -> Option<Remote> {
    let etag = etag?.trim_start_matches("W/").trim_matches('"').to_owned();
    let plain = !etag.is_empty() && etag.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
    let commit = commit.filter(|commit| is_commit(commit))?;
    plain.then_some(Remote { name: name.to_owned(), commit, etag, size: size?.parse().ok()? })
}

fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// The hub says `RateLimit: "resolvers";r=0;t=SECONDS`, and other servers `Retry-After: SECONDS`.
fn wait_asked_for(response: &Response) -> Option<Duration> {
    let limit = header(response, "ratelimit").unwrap_or_default();
    let reset = limit.split([';', ',']).find_map(|part| part.trim().strip_prefix("t="));
    reset.or(header(response, "retry-after"))?.parse().ok().map(Duration::from_secs)
}

/// Where a `Location` header leads, unless that is out of TLS.
fn follow(from: &Url, location: &str) -> Option<Url> {
    from.join(location).ok().filter(|to| to.scheme() == "https" || to.scheme() == from.scheme())
}

fn escape(segment: &str) -> String {
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-._~".contains(&byte);
    segment.bytes().map(|byte| if plain(byte) { char::from(byte).into() } else { format!("%{byte:02X}") }).collect()
}

fn is_about_certificate(error: &(dyn std::error::Error + 'static)) -> bool {
    // An I/O error's `source` skips the error that it wraps.
    let inner = match error.downcast_ref::<std::io::Error>() {
        Some(error) => error.get_ref().map(|inner| inner as _),
        None => error.source(),
    };
    matches!(error.downcast_ref(), Some(rustls::Error::InvalidCertificate(_)))
        || inner.is_some_and(is_about_certificate)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn redirects_may_be_relative_but_never_leave_tls() {
        let from = Url::parse("https://hub.test/a/b").unwrap();
        let to = |location| follow(&from, location).map(|url| url.to_string());
        assert_eq!(to("/c?d=1").unwrap(), "https://hub.test/c?d=1");
        assert_eq!(to("c").unwrap(), "https://hub.test/a/c");
        assert_eq!(to("//cdn.test/c").unwrap(), "https://cdn.test/c");
        assert_eq!(to("http://hub.test/c"), None);
    }
}
