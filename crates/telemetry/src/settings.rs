//! The standard `OTEL_*` variables. The SDK passes over a value that it cannot use, so those that matter are checked here.
//!
//! Errors name a variable but never quote it, since it may hold a key.

use std::collections::BTreeMap;
use std::time::Duration;

use opentelemetry_otlp::{OTEL_EXPORTER_OTLP_TIMEOUT_DEFAULT, Protocol};
use opentelemetry_sdk::trace::Sampler;
use percent_encoding::percent_decode_str;

/// Stands for the timeout 0, by which the specification means none.
const NO_TIMEOUT: Duration = Duration::from_secs(24 * 3600);

#[derive(Debug, thiserror::Error)]
#[error("{name} {problem}")]
pub(crate) struct SettingError {
    name: String,
    problem: &'static str,
}

pub(crate) struct Settings {
    pub protocol: Protocol,
    pub url: String,
    pub timeout: Duration,
    pub resource: BTreeMap<String, String>,
    pub sampler: Sampler,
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
        let protocol = match exporter("PROTOCOL") {
            Some(found) if found.value == "grpc" => Protocol::Grpc,
            Some(found) if found.value != "http/protobuf" => return Err(found.error("must be http/protobuf or grpc")),
            _ => Protocol::HttpBinary,
        };
        if let Some(headers) = exporter("HEADERS") {
            headers.pairs()?;
        }
        if let Some(file) = exporter("CERTIFICATE").or_else(|| exporter("CLIENT_CERTIFICATE")) {
            return Err(file.error("is not supported: name a CA in SSL_CERT_FILE, and send a key as a header"));
        }

        let mut resource = BTreeMap::from([("service.name".into(), format!("baton-{role}"))]);
        resource.insert("service.version".into(), baton_protocol::VERSION.into());
        resource.insert("service.instance.id".into(), format!("{:016x}", baton_protocol::random_u64()));
        resource.insert("baton.role".into(), role.into());
        resource.extend(variable("RESOURCE_ATTRIBUTES").map_or(Ok(Vec::new()), |list| list.pairs())?);
        resource.extend(variable("SERVICE_NAME").map(|name| ("service.name".into(), name.value)));
        let sampler = sampler(variable("TRACES_SAMPLER"), variable("TRACES_SAMPLER_ARG"))?;
        Ok(Some(Self {
            protocol,
            url: url(&endpoint, protocol)?,
            timeout: timeout(exporter("TIMEOUT"))?,
            resource,
            // The router decides for the whole mesh.
            sampler: if role == "router" { sampler } else { Sampler::ParentBased(Box::new(Sampler::AlwaysOff)) },
        }))
    }
}

fn url(endpoint: &Variable, protocol: Protocol) -> Result<String, SettingError> {
    let url = reqwest::Url::parse(&endpoint.value).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    let url = url.ok_or_else(|| endpoint.error("must be an http or https URL, such as http://collector:4318"))?;
    if protocol == Protocol::Grpc || endpoint.name.contains("TRACES") {
        return Ok(url.into());
    }
    Ok(format!("{}/v1/traces", url.as_str().trim_end_matches('/')))
}

fn timeout(variable: Option<Variable>) -> Result<Duration, SettingError> {
    let Some(variable) = variable else { return Ok(OTEL_EXPORTER_OTLP_TIMEOUT_DEFAULT) };
    match variable.value.parse::<u32>() {
        Ok(0) => Ok(NO_TIMEOUT),
        Ok(ms) => Ok(Duration::from_millis(ms.into())),
        Err(_) => Err(variable.error("must be a number of milliseconds")),
    }
}

fn sampler(name: Option<Variable>, argument: Option<Variable>) -> Result<Sampler, SettingError> {
    let Some(name) = name else { return Ok(Sampler::ParentBased(Box::new(Sampler::AlwaysOn))) };
    let lower = name.value.to_ascii_lowercase();
    let root = lower.strip_prefix("parentbased_");
    let sampler = match (root.unwrap_or(&lower), argument) {
        ("always_on", _) | ("traceidratio", None) => Sampler::AlwaysOn,
        ("always_off", _) => Sampler::AlwaysOff,
        ("traceidratio", Some(argument)) => {
            let ratio = argument.value.parse().ok().filter(|ratio| (0.0..=1.0).contains(ratio));
            Sampler::TraceIdRatioBased(ratio.ok_or_else(|| argument.error("must be a number from 0 to 1"))?)
        }
        _ => return Err(name.error("must be always_on, always_off or traceidratio, with or without parentbased_")),
    };
    Ok(if root.is_some() { Sampler::ParentBased(Box::new(sampler)) } else { sampler })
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
        let general = [ENDPOINT, "RESOURCE_ATTRIBUTES=service.name=a, team=b%2Cc"];
        let settings = read(&general).unwrap().unwrap();
        assert_eq!(settings.url, "http://127.0.0.1:4318/v1/traces");
        assert_eq!([&settings.resource["service.name"], &settings.resource["team"]], ["a", "b,c"]);

        let specific = ["EXPORTER_OTLP_TRACES_ENDPOINT=http://127.0.0.1/in", "SERVICE_NAME=d"];
        let settings = read(&[&general[..], &specific].concat()).unwrap().unwrap();
        assert_eq!(settings.url, "http://127.0.0.1/in");
        assert_eq!(settings.resource["service.name"], "d");
    }

    #[test]
    fn a_setting_that_cannot_be_honoured_is_named_and_not_quoted() {
        for bad in [
            "EXPORTER_OTLP_PROTOCOL=http/json",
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
