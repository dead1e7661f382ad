//! The standard `OTEL_*` variables. Errors name a variable but never quote it, since it may hold a key.

use std::collections::BTreeMap;
use std::time::Duration;

use percent_encoding::percent_decode_str;
use ureq::http::{HeaderMap, HeaderName, HeaderValue, Uri};

/// The specification's defaults.
const TIMEOUT_MS: u32 = 10_000;
const SCHEDULE_DELAY_MS: u32 = 5000;

#[derive(Debug, thiserror::Error)]
#[error("{name} {problem}")]
pub struct SettingError {
    name: String,
    problem: &'static str,
}

pub(crate) struct Settings {
    pub url: Uri,
    pub headers: HeaderMap,
    pub timeout: Duration,
    /// How long a span waits for others to share its request.
    pub delay: Duration,
    pub resource: BTreeMap<String, String>,
    pub sampler: Sampler,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Sampler {
    pub follows_parent: bool,
    pub ratio: f64,
}

struct Variable {
    name: String,
    value: String,
}

impl Variable {
    fn error(&self, problem: &'static str) -> SettingError {
        SettingError { name: self.name.clone(), problem }
    }

    fn pairs(&self) -> Result<Vec<(String, String)>, SettingError> {
        let decoded = |text: &str| Some(percent_decode_str(text.trim()).decode_utf8().ok()?.into_owned());
        let pair = |item: &str| item.split_once('=').and_then(|(key, value)| decoded(key).zip(decoded(value)));
        let items = self.value.split(',').filter(|item| !item.trim().is_empty());
        items.map(pair).collect::<Option<_>>().ok_or_else(|| self.error("must be a list such as a=1,b=2"))
    }
}

impl Settings {
    /// There are none unless an endpoint is named.
    pub(crate) fn read(role: &str, lookup: impl Fn(&str) -> Option<String>) -> Result<Option<Self>, SettingError> {
        let variable = |suffix: &str| {
            let name = format!("OTEL_{suffix}");
            Some(Variable { value: lookup(&name)?.trim().into(), name }).filter(|found| !found.value.is_empty())
        };
        let exporter = |suffix: &str| {
            variable(&format!("EXPORTER_OTLP_TRACES_{suffix}")).or_else(|| variable(&format!("EXPORTER_OTLP_{suffix}")))
        };
        let is = |suffix, word| variable(suffix).is_some_and(|found| found.value.eq_ignore_ascii_case(word));
        let is_off = is("SDK_DISABLED", "true") || is("TRACES_EXPORTER", "none");
        let Some(endpoint) = exporter("ENDPOINT").filter(|_| !is_off) else { return Ok(None) };

        if let Some(other) = variable("TRACES_EXPORTER").filter(|found| !found.value.eq_ignore_ascii_case("otlp")) {
            return Err(other.error("must be otlp or none"));
        }
        if let Some(other) = exporter("PROTOCOL").filter(|found| found.value != "http/protobuf") {
            return Err(other.error("must be http/protobuf, which a collector takes at port 4318"));
        }
        if let Some(file) = exporter("CERTIFICATE").or_else(|| exporter("CLIENT_CERTIFICATE")) {
            return Err(file.error("is not supported: name a CA in SSL_CERT_FILE, and send a key as a header"));
        }

        let mut resource = BTreeMap::from([("service.name".into(), format!("baton-{role}"))]);
        resource.insert("service.version".into(), env!("CARGO_PKG_VERSION").into());
        resource.insert("service.instance.id".into(), format!("{:016x}", baton_protocol::random_u64()));
        resource.insert("baton.role".into(), role.into());
        resource.extend(variable("RESOURCE_ATTRIBUTES").map_or(Ok(Vec::new()), |list| list.pairs())?);
        resource.extend(variable("SERVICE_NAME").map(|name| ("service.name".into(), name.value)));
        Ok(Some(Self {
            url: url(&endpoint)?,
            headers: exporter("HEADERS").map_or(Ok(HeaderMap::new()), |list| headers(&list))?,
            timeout: milliseconds(exporter("TIMEOUT"), TIMEOUT_MS)?,
            delay: milliseconds(variable("BSP_SCHEDULE_DELAY"), SCHEDULE_DELAY_MS)?,
            resource,
            sampler: sampler(variable("TRACES_SAMPLER"), variable("TRACES_SAMPLER_ARG"))?,
        }))
    }
}

fn url(endpoint: &Variable) -> Result<Uri, SettingError> {
    let whole = match endpoint.name.contains("TRACES") {
        true => endpoint.value.clone(),
        false => format!("{}/v1/traces", endpoint.value.trim_end_matches('/')),
    };
    let url = whole.parse().ok().filter(|url: &Uri| matches!(url.scheme_str(), Some("http" | "https")));
    url.ok_or_else(|| endpoint.error("must be an http or https URL, such as http://collector:4318"))
}

fn headers(list: &Variable) -> Result<HeaderMap, SettingError> {
    let header = |(name, value)| HeaderName::try_from(name).ok().zip(HeaderValue::try_from(value).ok());
    list.pairs()?.into_iter().map(header).collect::<Option<_>>().ok_or_else(|| list.error("has a malformed header"))
}

fn milliseconds(variable: Option<Variable>, default: u32) -> Result<Duration, SettingError> {
    let parse = |found: Variable| found.value.parse().map_err(|_| found.error("must be a number of milliseconds"));
    Ok(Duration::from_millis(variable.map_or(Ok(default), parse)?.into()))
}

fn sampler(name: Option<Variable>, argument: Option<Variable>) -> Result<Sampler, SettingError> {
    let Some(name) = name else { return Ok(Sampler { follows_parent: true, ratio: 1.0 }) };
    let lower = name.value.to_ascii_lowercase();
    let root = lower.strip_prefix("parentbased_");
    let ratio = match (root.unwrap_or(&lower), argument) {
        ("always_on", _) | ("traceidratio", None) => 1.0,
        ("always_off", _) => 0.0,
        ("traceidratio", Some(argument)) => {
            let ratio = argument.value.parse().ok().filter(|ratio| (0.0..=1.0).contains(ratio));
            ratio.ok_or_else(|| argument.error("must be a number from 0 to 1"))?
        }
        _ => return Err(name.error("must be always_on, always_off or traceidratio, with or without parentbased_")),
    };
    Ok(Sampler { follows_parent: root.is_some(), ratio })
}

#[cfg(test)]
mod tests {
    use super::*;

    const ENDPOINT: &str = "EXPORTER_OTLP_ENDPOINT=http://127.0.0.1:4318/";

    fn read(variables: &[&str]) -> Result<Option<Settings>, SettingError> {
        let lookup = |name: &str| {
            let prefix = format!("{}=", name.strip_prefix("OTEL_")?);
            variables.iter().rev().find_map(|variable| variable.strip_prefix(&prefix)).map(String::from)
        };
        Settings::read("router", lookup)
    }

    #[test]
    fn tracing_is_off_without_an_endpoint_or_when_disabled() {
        let grpc = "EXPORTER_OTLP_PROTOCOL=grpc";
        for variables in [[grpc, "EXPORTER_OTLP_ENDPOINT="], [ENDPOINT, "SDK_DISABLED=TRUE"]] {
            assert!(read(&variables).unwrap().is_none());
        }
        assert!(read(&[ENDPOINT, "TRACES_EXPORTER=none"]).unwrap().is_none());
    }

    #[test]
    fn the_more_specific_variable_wins() {
        let general = [ENDPOINT, "RESOURCE_ATTRIBUTES=service.name=a, team=b%2Cc", "EXPORTER_OTLP_HEADERS=key=a%20b="];
        let settings = read(&general).unwrap().unwrap();
        assert_eq!(settings.url, "http://127.0.0.1:4318/v1/traces");
        assert_eq!([&settings.resource["service.name"], &settings.resource["team"]], ["a", "b,c"]);
        assert_eq!(settings.headers["key"], "a b=");

        let specific = ["EXPORTER_OTLP_TRACES_ENDPOINT=http://127.0.0.1/in", "SERVICE_NAME=d"];
        let settings = read(&[&general[..], &specific].concat()).unwrap().unwrap();
        assert_eq!(settings.url, "http://127.0.0.1/in");
        assert_eq!(settings.resource["service.name"], "d");
    }

    #[test]
    fn a_setting_that_cannot_be_honoured_is_named_and_not_quoted() {
        for bad in [
            "EXPORTER_OTLP_PROTOCOL=grpc",
            "EXPORTER_OTLP_ENDPOINT=localhost:4317",
            "EXPORTER_OTLP_HEADERS=hunter2",
            "EXPORTER_OTLP_TIMEOUT=5s",
            "EXPORTER_OTLP_CERTIFICATE=ca.pem",
            "TRACES_EXPORTER=zipkin",
            "TRACES_SAMPLER=xray",
            "TRACES_SAMPLER_ARG=2",
        ] {
            let error = read(&[ENDPOINT, "TRACES_SAMPLER=traceidratio", bad]).err().unwrap().to_string();
            let (name, value) = bad.split_once('=').unwrap();
            assert!(error.starts_with(&format!("OTEL_{name} ")) && !error.contains(value), "{error}");
        }
    }
}
