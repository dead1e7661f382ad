//! Pages as objects in an S3 bucket. No ACL is sent, so they are private unless the bucket's policy says otherwise.

mod settings;
mod sign;

use std::io::{self, ErrorKind, Read};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use roxmltree::{Document, Node};
use time::{Date, UtcDateTime};
use ureq::http::header::IF_NONE_MATCH;
use ureq::http::{Method, Request, Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use crate::access::{PATIENCE, THREADS};
use crate::uses::Uses;
use crate::{Backend, Entry};
use settings::Settings;
use sign::{Unsigned, encode_path, encode_query};

const CONNECT_PATIENCE: Duration = Duration::from_secs(2);
/// For this long an object that has been seen is taken to be there, or each use of a prefix would cost a call a page.
const TRUST: Duration = Duration::from_secs(30);
/// A part of a listing has 1,000 objects, and takes about a tenth of this.
const XML_BYTES_MAX: usize = 4 << 20;

pub(crate) struct Bucket {
    agent: Agent,
    settings: Settings,
    /// What the name of each of our objects begins with.
    prefix: String,
    /// An object's time cannot be set, so uses are known only to the worker that made them.
    uses: Uses,
    /// When the server last showed that it has each object.
    seen: Uses,
}

impl Bucket {
    pub(crate) fn new(bucket: &str, prefix: &str, variable: impl Fn(&str) -> Option<String>) -> Result<Self, String> {
        let settings = Settings::read(bucket, variable)?;
        #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds with only a C compiler")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
        let mut config = Agent::config_builder()
            .tls_config(tls.unversioned_rustls_crypto_provider(provider).build())
            .http_status_as_error(false)
            .max_redirects(0)
            .max_idle_connections(THREADS)
            .max_idle_connections_per_host(THREADS)
            .timeout_connect(Some(CONNECT_PATIENCE))
            .timeout_global(Some(PATIENCE));
        if settings.loopback {
            config = config.proxy(None);
        }
        let prefix = format!("{prefix}/baton-pages/").trim_start_matches('/').into();
        Ok(Self { agent: config.build().into(), settings, prefix, uses: Uses::default(), seen: Uses::default() })
    }

    /// Tries twice, since S3 fails a few requests by design and closes idle connections. A write replaces nothing,
    /// unless the server knows no such condition.
    fn send(&self, method: Method, key: &str, query: &[(&str, &str)], body: &[u8]) -> io::Result<Response<Body>> {
        let Settings { signer, scheme, host, path, .. } = &self.settings;
        let (path, query) = (&format!("{path}/{}", encode_path(key)), &encode_query(query));
        let url = format!("{scheme}://{host}{path}{}{query}", if query.is_empty() { "" } else { "?" });
        let headers = signer.sign(&Unsigned { method: method.as_str(), host, path, query, body }, UtcDateTime::now());
        let writing = method == Method::PUT;
        let attempt = |if_absent: bool| {
            let request = Request::builder().method(&method).uri(&url);
            let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, value));
            let request = if if_absent { request.header(IF_NONE_MATCH, "*") } else { request };
            if writing { self.agent.run(request.body(body)?) } else { self.agent.run(request.body(())?) }
        };
        let outcome = match attempt(writing) {
            Ok(response) if response.status() == StatusCode::NOT_IMPLEMENTED => attempt(false),
            Ok(response) if response.status().is_server_error() => attempt(writing),
            Err(ureq::Error::Io(_)) => attempt(writing),
            outcome => outcome,
        };
        outcome.map_err(|error| io::Error::other(format!("{host}: {error}")))
    }

    /// The answer, unless there is no such object to read, or another writer came first.
    fn object(&self, method: Method, name: &str, body: &[u8]) -> io::Result<Option<Body>> {
        self.seen.take(name);
        let response = self.send(method.clone(), &format!("{}{name}", self.prefix), &[], body)?;
        let is_void = match response.status() {
            StatusCode::NOT_FOUND => method != Method::PUT,
            status => method == Method::PUT && matches!(status, StatusCode::PRECONDITION_FAILED | StatusCode::CONFLICT),
        };
        if is_void {
            // Reading an answer to its end frees the connection for the next call.
            return take(response.into_body(), XML_BYTES_MAX).map(|_| None);
        }
        let body = accepted(response)?;
        if method != Method::DELETE {
            self.seen.note(name, SystemTime::now());
        }
        Ok(Some(body))
    }

    /// Adds one part of the listing to `entries`, and returns what names the next.
    fn list_part(&self, more: &[(&str, &str)], entries: &mut Vec<Entry>) -> io::Result<Option<String>> {
        let query = [&[("list-type", "2"), ("prefix", &self.prefix)], more].concat();
        let xml = text(accepted(self.send(Method::GET, "", &query, &[])?)?)?;
        let document = Document::parse(&xml).ok();
        let listing =
            document.as_ref().map(Document::root_element).filter(|root| root.has_tag_name("ListBucketResult"));
        let not_s3 = || io::Error::new(ErrorKind::InvalidInput, format!("{} is not an S3 server", self.settings.host));
        let listing = listing.ok_or_else(not_s3)?;
        entries.extend(listing.children().filter(|node| node.has_tag_name("Contents")).filter_map(|object| {
            let name = field(object, "Key")?.strip_prefix(&self.prefix)?;
            let used = self.uses.get(name).or_else(|| timestamp(field(object, "LastModified")?))?;
            Some(Entry { name: name.into(), bytes: field(object, "Size")?.parse().ok()?, used })
        }));
        let truncated = field(listing, "IsTruncated") == Some("true");
        Ok(field(listing, "NextContinuationToken").filter(|_| truncated).map(String::from))
    }
}

impl Backend for Bucket {
    fn has(&self, name: &str) -> io::Result<bool> {
        Ok(self.object(Method::HEAD, name, &[])?.is_some())
    }

    fn read(&self, name: &str, limit: usize) -> io::Result<Option<Vec<u8>>> {
        self.object(Method::GET, name, &[])?.map(|body| take(body, limit)).transpose()
    }

    fn write(&self, name: &str, bytes: &[u8]) -> io::Result<()> {
        self.object(Method::PUT, name, bytes).map(drop)
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        self.uses.take(name);
        self.object(Method::DELETE, name, &[]).map(drop)
    }

    fn list(&self) -> io::Result<Vec<Entry>> {
        let mut entries = Vec::new();
        let mut next = self.list_part(&[], &mut entries)?;
        while let Some(token) = next {
            next = self.list_part(&[("continuation-token", &token)], &mut entries)?;
            if next.as_ref() == Some(&token) {
                return Err(io::Error::other("the server's listing does not advance"));
            }
        }
        Ok(entries)
    }

    fn prepare(&self) -> io::Result<()> {
        self.list_part(&[("max-keys", "1")], &mut Vec::new()).map(drop)
    }

    fn touch(&self, name: &str, used: SystemTime) {
        self.uses.note(name, used);
    }

    fn had_lately(&self, name: &str) -> io::Result<bool> {
        let is_trusted = self.seen.get(name).is_some_and(|seen| seen.elapsed().is_ok_and(|age| age < TRUST));
        Ok(is_trusted || self.has(name)?)
    }
}

/// Only a refusal's code is repeated: the rest can quote the request, with its session token.
fn accepted(response: Response<Body>) -> io::Result<Body> {
    let (head, body) = response.into_parts();
    let (kind, advice) = match head.status.as_u16() {
        200..=299 => return Ok(body),
        401 | 403 => (ErrorKind::PermissionDenied, "; check the AWS_* keys and what they may do"),
        404 => (ErrorKind::NotFound, "; the bucket has to exist"),
        408 | 429 | 500.. => (ErrorKind::Other, ""),
        _ => (ErrorKind::InvalidInput, "; check AWS_REGION, AWS_ENDPOINT_URL and AWS_SESSION_TOKEN"),
    };
    let xml = text(body).unwrap_or_default();
    let document = Document::parse(&xml).ok();
    let code = document.as_ref().and_then(|document| field(document.root_element(), "Code"));
    let code = code.filter(|code| code.len() <= 64 && code.chars().all(|c| c.is_ascii_alphanumeric()));
    let code = code.or(head.status.canonical_reason()).unwrap_or_default();
    Err(io::Error::new(kind, format!("S3 answered {} {code}{advice}", head.status.as_u16())))
}

/// A broken connection says nothing about the object, so no error here has the kind that means damage.
fn take(body: Body, limit: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(body.content_length().map_or(0, |length| limit.min(length as usize)));
    body.into_reader().take(limit as u64).read_to_end(&mut bytes).map_err(io::Error::other)?;
    Ok(bytes)
}

fn text(body: Body) -> io::Result<String> {
    Ok(String::from_utf8_lossy(&take(body, XML_BYTES_MAX)?).into_owned())
}

fn field<'a>(parent: Node<'a, '_>, name: &str) -> Option<&'a str> {
    parent.children().find(|node| node.has_tag_name(name))?.text()
}

/// Reads `2026-01-31T23:59:59.000Z`, to the second.
fn timestamp(text: &str) -> Option<SystemTime> {
    let two_digits = |at: usize| text.get(at..at + 2)?.parse::<u8>().ok();
    let date = Date::from_calendar_date(text.get(..4)?.parse().ok()?, two_digits(5)?.try_into().ok()?, two_digits(8)?);
    Some(date.ok()?.with_hms(two_digits(11)?, two_digits(14)?, two_digits(17)?).ok()?.as_utc().into())
}
