//! Fetches a request's remote images, from the hosts that the operator has listed and from no other.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use baton_protocol::MEDIA_BYTES_MAX;
use bytes::Bytes;
use reqwest::Url;
use reqwest::redirect::Policy;
use serde_json::Value;
use tokio::time::{Instant, timeout_at};

use super::{IMAGES_MAX, source_of};
use crate::api::error::ApiError;
use crate::api::fields::Fields;
use crate::api::generate::Incoming;
use crate::budget::Account;

/// For all of a request's images together.
const TIMEOUT: Duration = Duration::from_secs(30);

/// By its URL, each file or why there is none.
pub(in crate::api) type Fetched = HashMap<String, Result<Bytes, String>>;

/// Comes before the request is read, so that no thread waits for a host. `stored` is as for [`Incoming::read`].
pub(in crate::api) async fn fetch(incoming: &Arc<Incoming>, body: &Bytes, stored: &[Bytes]) -> Result<(), ApiError> {
    if incoming.service.model.vision.is_none() || incoming.service.config.allowed_media_domains.is_empty() {
        return Ok(());
    }
    let earlier = stored.to_vec();
    let list = move |incoming: &Incoming, request: &Fields| {
        let (mut urls, hosts) = (BTreeSet::new(), &incoming.service.config.allowed_media_domains);
        for value in ["messages", "input"].into_iter().filter_map(|name| request.get(name)) {
            find(value, hosts, &mut urls);
        }
        for json in earlier {
            find(&serde_json::from_slice(&json).unwrap_or_default(), hosts, &mut urls);
        }
        Ok(urls)
    };
    let urls = incoming.read(body.clone(), stored.to_vec(), list).await?;
    let (deadline, mut room, mut fetched) = (Instant::now() + TIMEOUT, MEDIA_BYTES_MAX, Fetched::new());
    for url in urls {
        let late = |_| Err(format!("the request's images did not arrive within {} s", TIMEOUT.as_secs()));
        let file = timeout_at(deadline, download(&url, room, &incoming.account)).await.unwrap_or_else(late);
        room -= file.as_ref().map_or(0, Bytes::len);
        fetched.insert(url, file);
    }
    drop(incoming.fetched.set(fetched));
    Ok(())
}

fn find(value: &Value, hosts: &[String], urls: &mut BTreeSet<String>) {
    match (source_of(value), value) {
        (Some(source), _) if urls.len() < IMAGES_MAX && is_allowed(source, hosts) => _ = urls.insert(source.to_owned()),
        (None, Value::Array(items)) => items.iter().for_each(|item| find(item, hosts, urls)),
        (None, Value::Object(fields)) => fields.values().for_each(|field| find(field, hosts, urls)),
        _ => {}
    }
}

fn is_allowed(source: &str, hosts: &[String]) -> bool {
    let is_remote = source.get(..4).is_some_and(|scheme| scheme.eq_ignore_ascii_case("http"));
    let url = is_remote.then(|| Url::parse(source).ok()).flatten();
    let Some(url) = url.filter(|url| matches!(url.scheme(), "http" | "https")) else { return false };
    let (Some(host), Some(port)) = (url.host_str(), url.port_or_known_default()) else { return false };
    hosts
        .iter()
        .any(|listed| listed.eq_ignore_ascii_case(host) || listed.eq_ignore_ascii_case(&format!("{host}:{port}")))
}

/// Redirects are not followed, since they could lead to any host.
async fn download(url: &str, bytes_max: usize, account: &Account) -> Result<Bytes, String> {
    let failed = |error: reqwest::Error| format!("it could not be fetched: {}", error.without_url());
    let builder = baton_http::builder(url).redirect(Policy::none());
    // That reads the system's certificates.
    let client = tokio::task::spawn_blocking(|| builder.build()).await.map_err(|error| error.to_string())?;
    let mut response = client.map_err(failed)?.get(url).send().await.map_err(failed)?;
    if !response.status().is_success() {
        return Err(format!("its host answered {}", response.status()));
    }
    let (mut file, mut charge) = (Vec::new(), account.empty());
    while let Some(chunk) = response.chunk().await.map_err(failed)? {
        if file.len() + chunk.len() > bytes_max {
            return Err(format!("with it the images pass their limit of {MEDIA_BYTES_MAX} bytes"));
        }
        // A growing list has up to as much room again.
        charge.grow(2 * chunk.len()).await.map_err(|refusal| refusal.to_string())?;
        file.extend_from_slice(&chunk);
    }
    Ok(charge.attach(file))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_listed_host_itself_is_allowed() {
        let hosts = ["Pictures.invalid".to_owned(), "other.invalid:8080".to_owned()];
        for url in ["https://pictures.invalid/a.png", "HTTP://pictures.invalid:81/", "http://other.invalid:8080/a"] {
            assert!(is_allowed(url, &hosts), "{url}");
        }
        for url in [
            "http://pictures.invalid@third.invalid/",
            "http://pictures.invalid.third.invalid/",
            "http://third.invalid/pictures.invalid",
            "http://other.invalid/a",
            "file://pictures.invalid/a.png",
        ] {
            assert!(!is_allowed(url, &hosts), "{url}");
        }
    }
}
