//! Reads the `AWS_*` variables. No service is asked for credentials unless one of them says so.

use std::net::IpAddr;

use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey as Key};
use object_store::client::{HttpClient, HttpConnector};
use object_store::{BackoffConfig, ClientOptions, RetryConfig};
use reqwest::Url;

use crate::Timeouts;

const NO_CREDENTIALS: &str = "S3 needs AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or the variables of a pod's role. \
    AWS_EC2_METADATA_DISABLED=false takes the instance's role, and AWS_SKIP_SIGNATURE=true reads a public bucket";

/// The variables that Kubernetes and ECS set for a role, each list with all that it needs.
const ROLES: [&[(&str, Key)]; 3] = [
    &[("AWS_WEB_IDENTITY_TOKEN_FILE", Key::WebIdentityTokenFile), ("AWS_ROLE_ARN", Key::RoleArn)],
    &[
        ("AWS_CONTAINER_CREDENTIALS_FULL_URI", Key::ContainerCredentialsFullUri),
        ("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", Key::ContainerAuthorizationTokenFile),
    ],
    &[("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", Key::ContainerCredentialsRelativeUri)],
];
const ROLE_OPTIONS: [(&str, Key); 3] = [
    ("AWS_ROLE_SESSION_NAME", Key::RoleSessionName),
    ("AWS_ENDPOINT_URL_STS", Key::StsEndpoint),
    ("AWS_EC2_METADATA_SERVICE_ENDPOINT", Key::MetadataEndpoint),
];

pub(crate) fn client(
    bucket: &str,
    timeouts: Timeouts,
    variable: impl Fn(&str) -> Option<String>,
) -> Result<AmazonS3, String> {
    // A value that comes from a file often ends in a newline.
    let variable = |name: &str| variable(name).map(|value| value.trim().to_owned()).filter(|value| !value.is_empty());
    let region = variable("AWS_REGION").or(variable("AWS_DEFAULT_REGION")).unwrap_or("us-east-1".into());
    if !region.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c)) {
        return Err(format!("AWS_REGION is {region:?}, which is not a region's name"));
    }
    let url = bucket_url(bucket, &region, variable)?;
    let builder = credentials(variable)?;
    let uses_tls = url.scheme() == "https" || builder.get_config_value(&Key::RoleArn).is_some();
    let retry = RetryConfig { backoff: BackoffConfig::default(), max_retries: 20, retry_timeout: timeouts.retries };
    builder
        .with_bucket_name(bucket)
        .with_region(region)
        // With this style the endpoint is taken as it is, whether the bucket is in its host or in its path.
        .with_virtual_hosted_style_request(true)
        .with_endpoint(url.as_str().trim_end_matches('/'))
        // Not every server has it, and objects are removed one at a time.
        .with_disable_bulk_delete(true)
        .with_retry(retry)
        .with_http_connector(Connector { timeouts, uses_tls, is_loopback: is_loopback(&url) })
        .build()
        .map_err(|error| format!("cannot set up S3: {error}"))
}

/// Left without any, the builder would ask the cloud's metadata address.
fn credentials(variable: impl Fn(&str) -> Option<String>) -> Result<AmazonS3Builder, String> {
    let plain = |name: &str| match variable(name) {
        Some(value) if !value.bytes().all(|byte| byte.is_ascii_graphic()) => {
            Err(format!("{name} holds a space or a character outside ASCII"))
        }
        value => Ok(value),
    };
    let is = |name: &str, word: &str| variable(name).is_some_and(|value| value.eq_ignore_ascii_case(word));
    let mut builder = AmazonS3Builder::new();
    if is("AWS_SKIP_SIGNATURE", "true") {
        return Ok(builder.with_skip_signature(true).with_access_key_id("").with_secret_access_key(""));
    }
    match (plain("AWS_ACCESS_KEY_ID")?, variable("AWS_SECRET_ACCESS_KEY")) {
        (Some(id), Some(secret)) => {
            if let Some(token) = plain("AWS_SESSION_TOKEN")? {
                builder = builder.with_token(token);
            }
            return Ok(builder.with_access_key_id(id).with_secret_access_key(secret));
        }
        (None, None) => {}
        _ => return Err(NO_CREDENTIALS.into()),
    }
    let role = match ROLES.into_iter().find(|role| role.iter().all(|(name, _)| variable(name).is_some())) {
        Some(role) => role,
        None if is("AWS_EC2_METADATA_DISABLED", "false") => &[],
        None => return Err(NO_CREDENTIALS.into()),
    };
    for &(name, key) in role.iter().chain(&ROLE_OPTIONS) {
        if let Some(value) = variable(name) {
            builder = builder.with_config(key, value);
        }
    }
    Ok(builder)
}

pub(crate) fn bucket_url(bucket: &str, region: &str, variable: impl Fn(&str) -> Option<String>) -> Result<Url, String> {
    let named = ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"].into_iter().find_map(|name| Some((name, variable(name)?)));
    let amazon = format!("s3.{region}.amazonaws.com{}", if region.starts_with("cn-") { ".cn" } else { "" });
    // Amazon's certificate covers one label before the host, so a name with a dot has to go in the path.
    let is_label = bucket.chars().all(|c| matches!(c, 'a'..='z' | '0'..='9' | '-'));
    let (name, url) = match named {
        Some((name, server)) => (name, format!("{}/{bucket}", server.trim_end_matches('/'))),
        None if is_label => ("AWS_REGION", format!("https://{bucket}.{amazon}")),
        None => ("AWS_REGION", format!("https://{amazon}/{bucket}")),
    };
    let is_usable = |url: &Url| {
        matches!(url.scheme(), "http" | "https")
            && !url.authority().contains('@')
            && url.query().or(url.fragment()).is_none()
    };
    url.parse().ok().filter(is_usable).ok_or(format!("{name} must be http(s)://HOST[:PORT][/PATH]"))
}

fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default();
    host == "localhost" || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
}

/// Makes the clients for the bucket and for the service that gives credentials.
#[derive(Debug)]
struct Connector {
    timeouts: Timeouts,
    uses_tls: bool,
    /// A proxy from the environment cannot reach this host's loopback.
    is_loopback: bool,
}

impl HttpConnector for Connector {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        let mut builder = baton_http::builder(if self.uses_tls { "https://" } else { "http://" })
            // Many connections carry more than one that is shared.
            .http1_only()
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(self.timeouts.connect)
            .read_timeout(self.timeouts.silence);
        if self.is_loopback {
            builder = builder.no_proxy();
        }
        let failed = |error: reqwest::Error| object_store::Error::Generic { store: "S3", source: error.into() };
        builder.build().map(HttpClient::new).map_err(failed)
    }
}
