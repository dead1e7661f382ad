//! The certificate of an HTTPS port.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::sync::watch;
use tokio::task::spawn_blocking;

/// Certificates are renewed in place, by cert-manager or certbot.
const REREAD_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
#[error("cannot use {flag} {}: {cause}", path.display())]
pub struct TlsError {
    flag: &'static str,
    path: PathBuf,
    cause: String,
}

/// A certificate chain and its key, from PEM files that may be one and the same.
#[derive(Clone)]
pub struct Tls {
    cert_file: PathBuf,
    key_file: PathBuf,
    pub(super) current: watch::Sender<Arc<ServerConfig>>,
}

impl Tls {
    pub fn read(cert_file: &Path, key_file: &Path) -> Result<Self, TlsError> {
        let current = watch::Sender::new(server_config(cert_file, key_file)?);
        Ok(Self { cert_file: cert_file.into(), key_file: key_file.into(), current })
    }

    /// While the files cannot be used, as between the writes of the two, the certificate from before stays.
    pub(super) async fn follow_files(self) {
        let mut has_warned = false;
        loop {
            tokio::time::sleep(REREAD_INTERVAL).await;
            let tls = self.clone();
            let Ok(config) = spawn_blocking(move || server_config(&tls.cert_file, &tls.key_file)).await else { return };
            match config {
                Ok(mut config) => {
                    has_warned = false;
                    // Clients go on resuming their sessions.
                    Arc::make_mut(&mut config).session_storage = self.current.borrow().session_storage.clone();
                    self.current.send_replace(config);
                }
                Err(_) if has_warned => {}
                Err(error) => {
                    has_warned = true;
                    tracing::warn!("{error}; the certificate from before stays in use");
                }
            }
        }
    }
}

fn server_config(cert_file: &Path, key_file: &Path) -> Result<Arc<ServerConfig>, TlsError> {
    let unusable =
        |flag, path: &Path, cause: &dyn Display| TlsError { flag, path: path.into(), cause: cause.to_string() };
    let bad_cert = |cause: &dyn Display| unusable("--ssl-certfile", cert_file, cause);
    let bad_key = |cause: &dyn Display| unusable("--ssl-keyfile", key_file, cause);

    let chain = CertificateDer::pem_file_iter(cert_file).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let chain = chain.map_err(|error| bad_cert(&error))?;
    if chain.is_empty() {
        return Err(bad_cert(&"it has no certificate in PEM"));
    }
    let key = PrivateKeyDer::from_pem_file(key_file)
        .map_err(|error| bad_key(&format_args!("it must hold a private key in PEM, with no password ({error})")))?;
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds with only a C compiler")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let mut config = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key))
        .map_err(|error| bad_key(&format_args!("it does not go with the certificate ({error})")))?;
    config.alpn_protocols = vec![b"http/1.1".to_vec()];
    Ok(Arc::new(config))
}
