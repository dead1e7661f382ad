//! Parsers for flags' values.

use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::ops::RangeInclusive;
use std::time::Duration;

use baton_checkpoint::LoadFormat;
use baton_pages::CacheDtype;
use baton_protocol::{BootId, Peer, Role};
use baton_router::WithoutPrefill;
use clap::builder::{PossibleValue, PossibleValuesParser, RangedU64ValueParser, TypedValueParser};
use tracing::level_filters::LevelFilter;

const DURATION_SECONDS_MAX: f64 = 86_400.0;

pub(crate) fn count(range: RangeInclusive<u64>) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(range)
}

/// A count as vLLM takes it, where `8k` is 8,000 and `8K` is 8,192.
pub(super) fn tokens(range: RangeInclusive<usize>) -> impl Fn(&str) -> Result<usize, String> + Clone {
    move |text| {
        let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
        let units = [("", 1.0), ("k", 1e3), ("K", 1024.0), ("m", 1e6), ("M", 1_048_576.0)];
        if let Some((_, scale)) = units.iter().find(|(known, _)| *known == unit)
            && let Ok(number) = number.parse::<f64>()
            && (number.fract() == 0.0 || !unit.is_empty())
            && let count = (number * scale).round() as usize
            && range.contains(&count)
        {
            return Ok(count);
        }
        Err(format!("expected a count such as 8192 or 8K, from {} to {}", range.start(), range.end()))
    }
}

/// Python's names work too.
pub(super) fn log_level(text: &str) -> Result<LevelFilter, &'static str> {
    match text.to_ascii_lowercase().as_str() {
        "warning" => Ok(LevelFilter::WARN),
        "critical" => Ok(LevelFilter::ERROR),
        name => name.parse().map_err(|_| "expected error, warn, info, debug or trace"),
    }
}

pub(super) fn share(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|share| *share > 0.0 && *share <= 1.0).ok_or("expected a number above 0 and up to 1")
}

/// Seconds, or a number with `ms`, `s` or `m`.
pub(crate) fn duration(seconds_min: f64) -> impl Fn(&str) -> Result<Duration, String> + Clone {
    move |text| {
        let with_unit =
            |(unit, seconds): (&str, f64)| Some(text.strip_suffix(unit)?.trim().parse::<f64>().ok()? * seconds);
        let seconds = [("ms", 1e-3), ("s", 1.0), ("m", 60.0), ("", 1.0)].into_iter().find_map(with_unit);
        let seconds = seconds.filter(|seconds| (seconds_min..=DURATION_SECONDS_MAX).contains(seconds));
        let expected = || format!("expected a time such as 2, 2s, 500ms or 5m, from {seconds_min} s to a day");
        seconds.map(Duration::from_secs_f64).ok_or_else(expected)
    }
}

/// Bytes, or a number with a unit such as `GB` or `GiB`. `G` alone is as Kubernetes means it.
pub(crate) fn size(text: &str) -> Result<u64, &'static str> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = unit.to_ascii_lowercase();
    let (prefix, base) = match unit.strip_suffix('b').unwrap_or(&unit) {
        binary if binary.len() == 2 && binary.ends_with('i') => (&binary[..1], 1024f64),
        decimal => (decimal, 1000.0),
    };
    let power = ["", "k", "m", "g", "t", "p"].iter().position(|known| *known == prefix);
    let bytes = number.trim().parse::<f64>().ok().zip(power).map(|(number, power)| number * base.powi(power as i32));
    bytes.filter(|&bytes| bytes >= 1.0).map(|bytes| bytes as u64).ok_or("expected a size such as 500MB or 2TiB")
}

pub(super) fn ip_address(text: &str) -> Result<IpAddr, &'static str> {
    match text.trim_matches(['[', ']']) {
        "localhost" => Ok([127, 0, 0, 1].into()),
        address => address.parse().map_err(|_| "expected an IP address"),
    }
}

/// An address with or without a port.
pub(crate) fn bind_address(text: &str) -> Result<SocketAddr, &'static str> {
    let with_port = || {
        let (ip, port) = text.rsplit_once(':')?;
        Some((ip_address(ip).ok()?, port.parse().ok()?))
    };
    let address = ip_address(text).ok().map(|ip| (ip, 0)).or_else(with_port);
    address.map(SocketAddr::from).ok_or("expected an IP address, with or without a port")
}

/// A host and a port. A name is looked up once, and IPv4 is preferred because mesh binds default to it.
pub(super) fn resolved_address(text: &str) -> Result<SocketAddr, String> {
    let addresses = text.to_socket_addrs().map_err(|error| format!("expected HOST:PORT ({error})"))?;
    addresses.min_by_key(SocketAddr::is_ipv6).ok_or_else(|| "the name has no address".into())
}

/// `BOOT@ADDRESS`.
pub(super) fn peer(text: &str) -> Result<Peer, &'static str> {
    let parse =
        |(boot, address): (&str, &str)| Some(Peer { boot: BootId(boot.parse().ok()?), address: address.parse().ok()? });
    text.split_once('@').and_then(parse).ok_or("expected BOOT@ADDRESS")
}

pub(super) fn switch() -> impl TypedValueParser<Value = bool> {
    PossibleValuesParser::new(["on", "off"]).map(|name| name == "on")
}

pub(crate) fn role() -> impl TypedValueParser<Value = Role> {
    PossibleValuesParser::new(["prefill", "decode"])
        .map(|name| if name == "prefill" { Role::Prefill } else { Role::Decode })
}

pub(super) fn load_format() -> impl TypedValueParser<Value = LoadFormat> {
    PossibleValuesParser::new([PossibleValue::new("auto").alias("safetensors"), "dummy".into()])
        .map(|name| if name == "dummy" { LoadFormat::Dummy } else { LoadFormat::Auto })
}

pub(super) fn cache_dtype() -> impl TypedValueParser<Value = CacheDtype> {
    let names = [("bf16", "bfloat16"), ("fp8", "fp8_e4m3"), ("float32", "fp32")];
    let names = names.map(|(name, alias)| PossibleValue::new(name).alias(alias));
    PossibleValuesParser::new(["auto".into()].into_iter().chain(names)).map(|name| match name.as_str() {
        "fp8" | "fp8_e4m3" => CacheDtype::Fp8,
        "float32" | "fp32" => CacheDtype::Float32,
        _ => CacheDtype::Bf16,
    })
}

pub(super) fn without_prefill() -> impl TypedValueParser<Value = WithoutPrefill> {
    PossibleValuesParser::new(["local", "wait"])
        .map(|name| if name == "wait" { WithoutPrefill::Wait } else { WithoutPrefill::Local })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_take_a_unit_or_none_and_stay_in_range() {
        let millis = |text| duration(0.1)(text).ok().map(|time| time.as_millis());
        assert_eq!(
            ["2", "2s", "2 s", "1.5", "500ms", "5m"].map(millis),
            [2000, 2000, 2000, 1500, 500, 300_000].map(Some)
        );
        assert_eq!(["0", "-1", "nan", "inf", "1e300", "soon", ""].map(millis), [None; 7]);
    }

    #[test]
    fn sizes_take_decimal_and_binary_units() {
        let expected = [7, 7, 2000, 1 << 30, 1 << 30, 1_500_000_000_000];
        assert_eq!(["7", "7B", "2 kb", "1Gi", "1GiB", "1.5T"].map(size), expected.map(Ok));
        assert!(["", "0", "-1G", "G", "1 parsec", "inf", "1é", "1iB"].map(size).iter().all(Result::is_err));
    }

    #[test]
    fn a_bind_address_may_leave_out_its_port() {
        let parsed = ["10.1.2.3", "0.0.0.0:7", "::1", "[::1]", "[::1]:7", "localhost:7"].map(bind_address);
        let expected = ["10.1.2.3:0", "0.0.0.0:7", "[::1]:0", "[::1]:0", "[::1]:7", "127.0.0.1:7"];
        assert_eq!(parsed.map(|address| address.unwrap().to_string()), expected);
        assert!(bind_address("10.1.2.3:70000").is_err());
    }
}
