//! The hub's `resolve` route, which is all that is used, because every mirror has it.

use std::fmt::Display;
use std::io::Read;
use std::time::{Duration, Instant};

use ureq::http::{HeaderValue, Request, Response, Uri};
use ureq::{Agent, Body};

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
    agent: Agent,
    endpoint: Uri,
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
        for attempt in 0..LOOKUP_ATTEMPTS - 1 {
            match self.look_up_once(revision, name, self.patience.silence) {
                Err(HubError::Unreachable { .. }) => self.pause(attempt),
                settled => return settled,
            }
        }
        self.look_up_once(revision, name, self.patience.silence)
    }

    pub(super) fn look_up_once(&self, revision: &str, name: &str, within: Duration) -> Result<Lookup, HubError> {
        let deadline = Instant::now() + within;
        let (mut commit, mut etag, mut size) = (None, None, None);
        let mut uri = self.file_uri(revision, name)?;
        for _ in 0..=REDIRECTS_MAX {
            let response = self.send(name, Request::head(&uri), Some(deadline))?;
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
                uri = self.redirect(name, &uri, &response)?;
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
        let mut uri = self.file_uri(&file.commit, name)?;
        for _ in 0..=REDIRECTS_MAX {
            let request = Request::get(&uri);
            let request = if offset > 0 { request.header("range", format!("bytes={offset}-")) } else { request };
            let response = self.send(name, request, None)?;
            let range = header(&response, "content-range").unwrap_or_default();
            match response.status().as_u16() {
                200 => return Ok((0, response.into_body().into_reader())),
                206 if range.starts_with(&format!("bytes {offset}-")) => {
                    return Ok((offset, response.into_body().into_reader()));
                }
                206 => return Err(self.protocol(name, "the reply holds another range than was asked for")),
                300..400 => uri = self.redirect(name, &uri, &response)?,
                _ => return Err(self.refusal(name, &response)),
            }
        }
        Err(self.protocol(name, "too many redirects"))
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

    fn file_uri(&self, revision: &str, name: &str) -> Result<Uri, HubError> {
        let path: Vec<String> = name.split('/').map(escape).collect();
        let url = format!("{}/{}/resolve/{}/{}", self.endpoint(), self.model, escape(revision), path.join("/"));
        url.parse().map_err(|cause| self.protocol(name, cause))
    }

    fn send(
        &self,
        name: &str,
        mut request: ureq::http::request::Builder,
        deadline: Option<Instant>,
    ) -> Result<Response<Body>, HubError> {
        let to_hub = request.uri_ref().is_some_and(|uri| origin(uri) == origin(&self.endpoint));
        if let Some(authorisation) = self.authorisation.as_ref().filter(|_| to_hub) {
            request = request.header("authorization", authorisation);
        }
        let request = request.body(()).map_err(|cause| self.protocol(name, cause))?;
        let time_left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let request = self.agent.configure_request(request).timeout_global(time_left).build();
        self.agent.run(request).map_err(|error| match error {
            ureq::Error::Io(cause) if is_about_certificate(&cause) => self.untrusted(cause),
            ureq::Error::Rustls(cause) => self.untrusted(cause),
            ureq::Error::Io(cause) => self.unreachable(name, cause),
            cause => self.unreachable(name, cause),
        })
    }

    fn untrusted(&self, cause: impl Display) -> HubError {
        HubError::Untrusted { endpoint: self.endpoint(), cause: cause.to_string() }
    }

    fn redirect(&self, name: &str, from: &Uri, response: &Response<Body>) -> Result<Uri, HubError> {
        let target = header(response, "location").and_then(|location| follow(from, location));
        target.ok_or_else(|| self.protocol(name, "a redirect is malformed, or leads from https to plain http"))
    }

    fn refusal(&self, name: &str, response: &Response<Body>) -> HubError {
        let (model, endpoint, status) = (self.model.clone(), self.endpoint(), response.status());
        match status.as_u16() {
            401 => HubError::Unauthorised { model, endpoint, token_sent: self.authorisation.is_some() },
            403 => HubError::Forbidden { model, endpoint },
            408 | 429 | 500.. => self.unreachable(name, format!("it answers {status}")),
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

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

fn origin(uri: &Uri) -> (Option<&str>, Option<&ureq::http::uri::Authority>) {
    (uri.scheme_str(), uri.authority())
}

/// Where a `Location` header leads, unless that is out of TLS.
fn follow(from: &Uri, location: &str) -> Option<Uri> {
    let (scheme, host) = (from.scheme_str()?, from.authority()?);
    let url = match location {
        _ if location.starts_with("https://") || location.starts_with("http://") => location.to_owned(),
        _ if location.starts_with("//") => format!("{scheme}:{location}"),
        _ if location.starts_with('/') => format!("{scheme}://{host}{location}"),
        _ => format!("{scheme}://{host}{}/{location}", from.path().rsplit_once('/')?.0),
    };
    url.parse().ok().filter(|to: &Uri| scheme == "http" || to.scheme_str() == Some("https"))
}

fn escape(segment: &str) -> String {
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-._~".contains(&byte);
    segment.bytes().map(|byte| if plain(byte) { char::from(byte).into() } else { format!("%{byte:02X}") }).collect()
}

fn is_about_certificate(error: &std::io::Error) -> bool {
    matches!(error.get_ref().and_then(|inner| inner.downcast_ref()), Some(rustls::Error::InvalidCertificate(_)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn redirects_may_be_relative_but_never_leave_tls() {
        let from = Uri::from_static("https://hub.test/a/b");
        let to = |location| follow(&from, location).map(|uri| uri.to_string());
        assert_eq!(to("/c?d=1").unwrap(), "https://hub.test/c?d=1");
        assert_eq!(to("c").unwrap(), "https://hub.test/a/c");
        assert_eq!(to("//cdn.test/c").unwrap(), "https://cdn.test/c");
        assert_eq!(to("http://hub.test/c"), None);
    }
}
