//! Reads the `AWS_*` variables. They are the only source of credentials: no file is read and no service is asked.

use std::net::IpAddr;

use ureq::http::Uri;

use super::sign::Signer;

pub(super) struct Settings {
    pub signer: Signer,
    pub scheme: &'static str,
    /// With its port, if that is not the scheme's own.
    pub host: String,
    /// The bucket's path on the host, with no slash at its end.
    pub path: String,
    pub loopback: bool,
}

impl Settings {
    pub(super) fn read(bucket: &str, variable: impl Fn(&str) -> Option<String>) -> Result<Self, String> {
        // A value that comes from a file often ends in a newline.
        let variable =
            |name: &str| variable(name).map(|value| value.trim().to_owned()).filter(|value| !value.is_empty());
        let plain = |name: &str| match variable(name) {
            Some(value) if !value.bytes().all(|byte| byte.is_ascii_graphic()) => {
                Err(format!("{name} holds a space or a character outside ASCII"))
            }
            value => Ok(value),
        };
        let (Some(key_id), Some(secret)) = (plain("AWS_ACCESS_KEY_ID")?, variable("AWS_SECRET_ACCESS_KEY")) else {
            return Err("an S3 store needs AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY; profiles and instance roles \
                        are not read, but `aws configure export-credentials --format env` prints their keys"
                .into());
        };
        let region = variable("AWS_REGION").or(variable("AWS_DEFAULT_REGION")).unwrap_or("us-east-1".into());
        if !region.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c)) {
            return Err(format!("AWS_REGION is {region:?}, which is not a region's name"));
        }

        let named = ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"].iter().find_map(|name| Some((name, variable(name)?)));
        let (scheme, host, path) = match named {
            Some((name, url)) => server(&url, bucket).ok_or(format!("{name} must be http(s)://HOST[:PORT][/PATH]"))?,
            None => amazon(&region, bucket),
        };
        let signer = Signer { key_id, secret, session_token: plain("AWS_SESSION_TOKEN")?, region };
        Ok(Self { signer, scheme, loopback: is_loopback(&host), host, path })
    }
}

fn server(url: &str, bucket: &str) -> Option<(&'static str, String, String)> {
    let url: Uri = url.parse().ok().filter(|url: &Uri| url.query().is_none())?;
    let (scheme, port) = [("http", ":80"), ("https", ":443")].into_iter().find(|(s, _)| url.scheme_str() == Some(s))?;
    let host = url.authority().map(|host| host.as_str()).filter(|host| !host.contains('@'))?;
    let path = format!("{}/{bucket}", url.path().trim_end_matches('/'));
    Some((scheme, host.strip_suffix(port).unwrap_or(host).into(), path))
}

fn amazon(region: &str, bucket: &str) -> (&'static str, String, String) {
    let host = format!("s3.{region}.amazonaws.com{}", if region.starts_with("cn-") { ".cn" } else { "" });
    // Amazon's certificate covers one label before the host, so a name with a dot has to go in the path.
    if bucket.chars().all(|c| matches!(c, 'a'..='z' | '0'..='9' | '-')) {
        ("https", format!("{bucket}.{host}"), String::new())
    } else {
        ("https", host, format!("/{bucket}"))
    }
}

fn is_loopback(host: &str) -> bool {
    host.parse::<Uri>().ok().as_ref().and_then(Uri::host).is_some_and(|name| {
        name == "localhost" || name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEYS: [(&str, &str); 2] = [("AWS_ACCESS_KEY_ID", "id"), ("AWS_SECRET_ACCESS_KEY", "hunter2\n")];

    fn read(bucket: &str, variables: &[(&str, &str)]) -> Result<Settings, String> {
        let all = || variables.iter().chain(&KEYS);
        Settings::read(bucket, |name| all().find(|(known, _)| *known == name).map(|(_, value)| value.to_string()))
    }

    #[test]
    fn the_variables_name_the_bucket_as_they_do_for_other_clients() {
        let url = |bucket, variables: &[_]| {
            let Settings { scheme, host, path, loopback, .. } = read(bucket, variables).unwrap();
            format!("{scheme}://{host}{path}{}", if loopback { " here" } else { "" })
        };
        assert_eq!(url("kv", &[]), "https://kv.s3.us-east-1.amazonaws.com");
        assert_eq!(url("k.v", &[("AWS_DEFAULT_REGION", "eu-west-1")]), "https://s3.eu-west-1.amazonaws.com/k.v");
        assert_eq!(url("kv", &[("AWS_ENDPOINT_URL", "https://s3.test:443/base/")]), "https://s3.test/base/kv");
        let both = [("AWS_ENDPOINT_URL", "https://s3.test"), ("AWS_ENDPOINT_URL_S3", "http://[::1]:9000")];
        assert_eq!(url("kv", &both), "http://[::1]:9000/kv here");
        assert_eq!(read("kv", &[]).unwrap().signer.secret, "hunter2");
    }

    #[test]
    fn a_bad_variable_is_named_and_no_secret_is_repeated() {
        for (name, value) in [
            ("AWS_ACCESS_KEY_ID", ""),
            ("AWS_SECRET_ACCESS_KEY", " "),
            ("AWS_SESSION_TOKEN", "hunter2\nhunter2"),
            ("AWS_REGION", "other.test/"),
            ("AWS_ENDPOINT_URL", "127.0.0.1:9000"),
            ("AWS_ENDPOINT_URL_S3", "http://id:hunter2@127.0.0.1"),
        ] {
            let error = read("kv", &[(name, value)]).err().unwrap();
            assert!(error.contains(name) && !error.contains("hunter2"), "{error}");
        }
    }
}
