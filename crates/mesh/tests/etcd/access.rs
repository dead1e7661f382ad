//! An etcd that asks for certificates, and one that asks for a password.

use std::path::PathBuf;
use std::time::Duration;

use baton_mesh::directory;
use etcd_client::{Certificate, Client, ConnectOptions, Identity, Permission, TlsOptions};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tempfile::TempDir;
use tokio::time::sleep;

use crate::common::{soon, until_listed};
use crate::{Etcd, PREFIX, cluster, free_address, join_at, until_serving};

fn write(folder: &TempDir, name: &str, text: &str) -> PathBuf {
    let path = folder.path().join(name);
    std::fs::write(&path, text).unwrap();
    path
}

fn authority(name: &str) -> CertifiedIssuer<'static, KeyPair> {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.distinguished_name.push(DnType::CommonName, name);
    CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap()
}

/// A certificate for `host` and its key, in PEM.
fn issue(authority: &CertifiedIssuer<KeyPair>, host: &str) -> (String, String) {
    let key = KeyPair::generate().unwrap();
    (CertificateParams::new([host.into()]).unwrap().signed_by(&key, authority).unwrap().pem(), key.serialize_pem())
}

async fn refusal(cluster: directory::Etcd) -> String {
    cluster.watch().await.unwrap_err().to_string()
}

#[tokio::test]
async fn with_tls_each_end_needs_a_certificate_that_the_other_trusts() {
    let (folder, address, ours) = (TempDir::new().unwrap(), free_address(), authority("ours"));
    let (server, client) = (issue(&ours, &address.ip().to_string()), issue(&ours, "baton"));
    let ca_file = write(&folder, "ca", &ours.pem());
    let flags = [
        format!("--cert-file={}", write(&folder, "server-cert", &server.0).display()),
        format!("--key-file={}", write(&folder, "server-key", &server.1).display()),
        format!("--trusted-ca-file={}", ca_file.display()),
        "--client-cert-auth".into(),
    ];
    let _etcd = Etcd::spawn(address, "https", &flags);
    let tls = TlsOptions::new().ca_certificate(Certificate::from_pem(ours.pem()));
    let options = ConnectOptions::new().with_tls(tls.identity(Identity::from_pem(&client.0, &client.1)));
    until_serving(async || Client::connect([address.to_string()], Some(options.clone())).await.unwrap()).await;

    let anonymous = directory::Etcd { ca_file: Some(ca_file), ..cluster(&[address]) };
    let (cert_file, key_file) = (Some(write(&folder, "cert", &client.0)), Some(write(&folder, "key", &client.1)));
    let trusted = directory::Etcd { cert_file, key_file, ..anonymous.clone() };
    let mut members = trusted.watch().await.unwrap();
    let a = join_at("a", trusted.clone()).await;
    until_listed(&mut members, &["a"]).await;
    a.leave().await;
    until_listed(&mut members, &[]).await;

    let wrong_key = directory::Etcd { key_file: Some(folder.path().join("server-key")), ..trusted.clone() };
    assert!(refusal(wrong_key).await.contains("cannot set up TLS"));
    let wary = directory::Etcd { ca_file: Some(write(&folder, "other", &authority("other").pem())), ..trusted };
    let (anonymous, wary) = tokio::join!(refusal(anonymous), refusal(wary));
    assert!(anonymous.contains("--etcd and its options"), "{anonymous}");
    assert!(wary.contains("UnknownIssuer"), "{wary}");
}

#[tokio::test]
async fn a_user_is_let_in_by_its_password_for_its_prefix_and_outlives_its_tokens() {
    let folder = TempDir::new().unwrap();
    let signing_key = write(&folder, "signing-key", "signs the tokens");
    let tokens = format!("--auth-token=jwt,priv-key={},sign-method=HS256,ttl=3s", signing_key.display());
    let etcd = Etcd::spawn(free_address(), "http", &[tokens, "--bcrypt-cost=4".into()]);
    until_serving(async || etcd.client().await).await;
    let mut admin = etcd.client().await;
    for name in ["root", "baton"] {
        admin.user_add(name, "sesame", None).await.unwrap();
        admin.role_add(name).await.unwrap();
        admin.user_grant_role(name, name).await.unwrap();
    }
    admin.role_grant_permission("baton", Permission::read_write(PREFIX).with_prefix()).await.unwrap();
    admin.auth_enable().await.unwrap();

    let (user, password_file) = (Some("baton".into()), Some(write(&folder, "password", "sesame\n")));
    let known = directory::Etcd { user, password_file, ..cluster(&[etcd.address]) };
    let mut members = known.watch().await.unwrap();
    let a = join_at("a", known.clone()).await;

    // A token that is younger than theirs runs out.
    let options = ConnectOptions::new().with_user("baton", "sesame").with_auto_token_refresh(false);
    let mut younger = Client::connect([etcd.address.to_string()], Some(options)).await.unwrap();
    soon(async {
        while younger.get(PREFIX, None).await.is_ok() {
            sleep(Duration::from_millis(200)).await;
        }
    })
    .await;
    let _b = join_at("b", known.clone()).await;
    until_listed(&mut members, &["a", "b"]).await;
    a.leave().await;
    until_listed(&mut members, &["b"]).await;

    let guess = directory::Etcd { password_file: Some(write(&folder, "guess", "hunter2")), ..known.clone() };
    for denied in [guess, cluster(&[etcd.address]), directory::Etcd { prefix: "/other".into(), ..known }] {
        let message = refusal(denied).await;
        assert!(message.starts_with("etcd refused") && !message.contains("hunter2"), "{message}");
    }
}
