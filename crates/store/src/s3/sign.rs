//! AWS Signature Version 4, as S3 takes it in the `Authorization` header.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use ring::{digest, hmac};
use time::UtcDateTime;

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
const RESERVED_IN_PATH: &AsciiSet = &RESERVED.remove(b'/');

/// Not `Debug`, so that it cannot reach a log.
pub(super) struct Signer {
    pub key_id: String,
    pub secret: String,
    pub session_token: Option<String>,
    pub region: String,
}

/// The path and the query are as `encode_path` and `encode_query` give them.
pub(super) struct Unsigned<'a> {
    pub method: &'a str,
    pub host: &'a str,
    pub path: &'a str,
    pub query: &'a str,
    pub body: &'a [u8],
}

pub(super) fn encode_path(path: &str) -> String {
    utf8_percent_encode(path, RESERVED_IN_PATH).to_string()
}

pub(super) fn encode_query(pairs: &[(&str, &str)]) -> String {
    let mut pairs = pairs.to_vec();
    pairs.sort_unstable();
    let pairs = pairs.iter().map(|(name, value)| format!("{name}={}", utf8_percent_encode(value, RESERVED)));
    pairs.collect::<Vec<_>>().join("&")
}

impl Signer {
    /// The headers to send.
    pub(super) fn sign(&self, request: &Unsigned, now: UtcDateTime) -> Vec<(&'static str, String)> {
        let Unsigned { method, host, path, query, body } = *request;
        let day = format!("{:04}{:02}{:02}", now.year(), u8::from(now.month()), now.day());
        let moment = format!("{day}T{:02}{:02}{:02}Z", now.hour(), now.minute(), now.second());
        let body = sha256(body);

        // In the order of their names.
        let mut headers =
            vec![("host", host.into()), ("x-amz-content-sha256", body.clone()), ("x-amz-date", moment.clone())];
        headers.extend(self.session_token.clone().map(|token| ("x-amz-security-token", token)));
        let names = headers.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(";");
        let lines: String = headers.iter().map(|(name, value)| format!("{name}:{value}\n")).collect();
        let canonical = sha256([method, path, query, &lines, &names, &body].join("\n").as_bytes());

        let scope = [&day, &self.region, "s3", "aws4_request"];
        let key = scope.iter().fold(format!("AWS4{}", self.secret).into_bytes(), |key, part| mac(&key, part));
        let scope = scope.join("/");
        let signature = hex(&mac(&key, &["AWS4-HMAC-SHA256", &moment, &scope, &canonical].join("\n")));
        let proof = format!("Credential={}/{scope}, SignedHeaders={names}, Signature={signature}", self.key_id);
        headers.push(("authorization", format!("AWS4-HMAC-SHA256 {proof}")));
        headers
    }
}

fn mac(key: &[u8], text: &str) -> Vec<u8> {
    hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), text.as_bytes()).as_ref().into()
}

fn sha256(bytes: &[u8]) -> String {
    hex(digest::digest(&digest::SHA256, bytes).as_ref())
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The listing among the worked examples of S3's API reference, whose keys are made up.
    #[test]
    fn the_signature_is_the_one_that_amazon_publishes() {
        let signer = Signer {
            key_id: "EXAMPLE".into(),
            secret: "wJalrXUtnFEMI/K7MDENG/bPxRfiCYEXAMPLEKEY".into(),
            session_token: None,
            region: "us-east-1".into(),
        };
        let query = &encode_query(&[("prefix", "J"), ("max-keys", "2")]);
        let request = Unsigned { method: "GET", host: "examplebucket.s3.amazonaws.com", path: "/", query, body: &[] };
        let headers = signer.sign(&request, UtcDateTime::from_unix_timestamp(1_369_353_600).unwrap());
        let (_, proof) = headers.last().unwrap();
        assert!(proof.ends_with("=34b48302e7b5fa45bde8084f4b7868a86f0a534bc59db6670ed5711ef69dc6f7"), "{proof}");
    }
}
