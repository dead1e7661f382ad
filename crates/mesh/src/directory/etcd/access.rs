//! From what the operator gave to what a client needs: each server's URL, its TLS and the password.

use std::path::Path;

use axum::http::uri::Authority;
use etcd_client::{Certificate, ConnectOptions, Identity, TlsOptions};

use crate::directory::{DirectoryError, Etcd};

const CLIENT_PORT: u16 = 2379;

pub(super) fn servers(cluster: &Etcd) -> Result<Vec<(String, ConnectOptions)>, DirectoryError> {
    let (options, tls) = (options(cluster)?, tls(cluster)?);
    let with_options = |url: String| {
        let is_secure = url.starts_with("https:");
        (url, if is_secure { options.clone().with_tls(tls.clone()) } else { options.clone() })
    };
    let needs_tls = cluster.ca_file.is_some() || cluster.cert_file.is_some();
    Ok(server_urls(&cluster.urls, needs_tls)?.into_iter().map(with_options).collect())
}

fn options(cluster: &Etcd) -> Result<ConnectOptions, DirectoryError> {
    let options = ConnectOptions::new().with_require_leader(true);
    match (&cluster.user, &cluster.password_file) {
        (None, None) => Ok(options),
        (Some(user), Some(path)) => {
            let password = read("--etcd-password-file", path)?;
            Ok(options.with_user(user, password.trim_end_matches(['\r', '\n'])).with_auto_token_refresh(true))
        }
        _ => Err(DirectoryError::Unpaired("--etcd-user", "--etcd-password-file")),
    }
}

fn tls(cluster: &Etcd) -> Result<TlsOptions, DirectoryError> {
    let tls = match &cluster.ca_file {
        Some(path) => {
            let authorities = read_pem("--etcd-ca-file", path, "CERTIFICATE")?;
            TlsOptions::new().ca_certificate(Certificate::from_pem(authorities))
        }
        None => TlsOptions::new().with_native_roots(),
    };
    match (&cluster.cert_file, &cluster.key_file) {
        (None, None) => Ok(tls),
        (Some(cert), Some(key)) => {
            let cert = read_pem("--etcd-cert-file", cert, "CERTIFICATE")?;
            Ok(tls.identity(Identity::from_pem(cert, read_pem("--etcd-key-file", key, "PRIVATE KEY")?)))
        }
        _ => Err(DirectoryError::Unpaired("--etcd-cert-file", "--etcd-key-file")),
    }
}

fn read(flag: &'static str, path: &Path) -> Result<String, DirectoryError> {
    let unreadable = |error: std::io::Error| DirectoryError::File { flag, path: path.into(), cause: error.to_string() };
    std::fs::read_to_string(path).map_err(unreadable)
}

/// TLS takes a file with nothing of the kind in it for an empty list, and then blames the server.
fn read_pem(flag: &'static str, path: &Path, kind: &str) -> Result<String, DirectoryError> {
    let text = read(flag, path)?;
    if text.contains(&format!("{kind}-----")) {
        return Ok(text);
    }
    Err(DirectoryError::File { flag, path: path.into(), cause: format!("it holds no {} in PEM", kind.to_lowercase()) })
}

fn server_urls(urls: &[String], needs_tls: bool) -> Result<Vec<String>, DirectoryError> {
    let named: Vec<_> = urls.iter().map(|url| url.trim()).filter(|url| !url.is_empty()).collect();
    if named.is_empty() {
        return Err(DirectoryError::Url { url: urls.join(","), problem: "names no server" });
    }
    named.into_iter().map(|url| server_url(url, needs_tls)).collect()
}

fn server_url(url: &str, needs_tls: bool) -> Result<String, DirectoryError> {
    const MALFORMED: &str = "is not of the form HOST:PORT, http://HOST:PORT or https://HOST:PORT";
    let refuse = |url: &str, problem| DirectoryError::Url { url: url.into(), problem };

    if let Some((_, host)) = url.rsplit_once('@') {
        return Err(refuse(host, "comes with a user name or password; use --etcd-user and --etcd-password-file"));
    }
    let (scheme, rest) = url.split_once("://").unwrap_or((if needs_tls { "https" } else { "http" }, url));
    let (scheme, rest) = (scheme.to_ascii_lowercase(), rest.trim_end_matches('/'));
    if needs_tls && scheme == "http" {
        return Err(refuse(url, "would not use the certificates that were given; use https://"));
    }
    let parsed = rest.parse::<Authority>().ok().filter(|_| ["http", "https"].contains(&scheme.as_str()));
    match parsed.filter(|server| !server.host().is_empty()) {
        Some(server) if server.port().is_some() => Ok(format!("{scheme}://{server}")),
        Some(server) if server.host() == rest => Ok(format!("{scheme}://{server}:{CLIENT_PORT}")),
        _ => Err(refuse(url, MALFORMED)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ordinary_spellings_of_a_server_are_accepted() {
        for url in ["etcd:2379", "http://etcd:2379", "HTTP://etcd:2379/", " etcd "] {
            assert_eq!(server_urls(&[url.into(), String::new()], false).unwrap(), ["http://etcd:2379"]);
        }
        assert_eq!(server_url("[::1]:4001", false).unwrap(), "http://[::1]:4001");
        for (url, needs_tls) in [("etcd", true), ("https://etcd", false)] {
            assert_eq!(server_url(url, needs_tls).unwrap(), "https://etcd:2379");
        }
    }

    #[test]
    fn a_url_that_cannot_work_is_refused_with_the_reason() {
        let refusal = |url: &str| server_urls(&[url.into()], true).unwrap_err().to_string();
        assert!(refusal("http://etcd:2379").contains("use https://"));
        assert!(refusal("").contains("no server"));
        assert!(!refusal("http://root:hunter2@etcd:2379").contains("hunter2"));
        for url in ["unix://etcd", "etcd:port", "etcd:99999", "https://", ":2379", "et cd:1", "etcd:2379/v3"] {
            assert!(refusal(url).contains("HOST:PORT"), "{url}");
        }
    }

    #[test]
    fn a_credential_that_cannot_work_is_named_by_its_flag() {
        let (missing, not_pem) =
            (Some("missing".into()), Some(concat!(env!("CARGO_MANIFEST_DIR"), "/Cargo.toml").into()));
        let cases = [
            (Etcd { ca_file: missing.clone(), ..Etcd::default() }, "--etcd-ca-file missing: No such file"),
            (Etcd { ca_file: not_pem, ..Etcd::default() }, "holds no certificate"),
            (Etcd { key_file: missing, ..Etcd::default() }, "--etcd-cert-file and --etcd-key-file"),
            (Etcd { user: Some("baton".into()), ..Etcd::default() }, "--etcd-user and --etcd-password-file"),
        ];
        for (cluster, expected) in cases {
            let message = servers(&cluster).map(drop).unwrap_err().to_string();
            assert!(message.contains(expected), "{message}");
        }
    }
}
