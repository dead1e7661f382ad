//! Spans, and W3C's `traceparent`, which carries a trace from one process to the next.

use baton_protocol::{now_us, random_u64};

use crate::export::SINK;
use crate::otlp::{self, Attribute, STATUS_ERROR, Status, Value};
use crate::settings::Sampler;

/// With OTLP's numbers.
#[derive(Clone, Copy)]
pub enum Kind {
    Internal = 1,
    Server = 2,
    Client = 3,
}

/// Ends when it is dropped. The default records nothing, and neither do its children.
#[derive(Default)]
pub struct Span(Option<(Context, Box<otlp::Span>)>);

#[derive(Clone, Copy, Debug, PartialEq)]
struct Context {
    trace: u128,
    /// 0 before a trace's first span.
    span: u64,
    sampled: bool,
}

impl Span {
    /// A request's first span here. It continues the caller's trace if there is one, and the sampler decides on it.
    pub fn entry(name: &str, traceparent: Option<&str>) -> Self {
        let Some(sink) = SINK.get() else { return Self::default() };
        let fresh = || Context { trace: u128::from(new_id()) << 64 | u128::from(new_id()), span: 0, sampled: false };
        let parent = traceparent.and_then(Context::parse).unwrap_or_else(fresh);
        Self::under(Some(parent).filter(|parent| parent.is_kept_by(sink.sampler)), name, Kind::Server)
    }

    /// Work that another process of the mesh asked for. The router has decided whether it is sampled.
    pub fn continuing(name: &str, traceparent: Option<&str>) -> Self {
        Self::under(SINK.get().and(traceparent).and_then(Context::parse), name, Kind::Server)
    }

    pub fn child(&self, name: &str, kind: Kind) -> Self {
        Self::under(self.0.as_ref().map(|(context, _)| *context), name, kind)
    }

    fn under(parent: Option<Context>, name: &str, kind: Kind) -> Self {
        Self(parent.map(|parent| {
            let context = Context { span: new_id(), sampled: true, ..parent };
            let span = otlp::Span {
                trace_id: context.trace.to_be_bytes().into(),
                span_id: context.span.to_be_bytes().into(),
                parent_span_id: if parent.span == 0 { Vec::new() } else { parent.span.to_be_bytes().into() },
                name: name.into(),
                kind: kind as i32,
                start_ns: now_us() * 1000,
                ..otlp::Span::default()
            };
            (context, span.into())
        }))
    }

    /// Ends this span at a time that has passed, and gives the span that followed it under the same parent.
    pub fn split(mut self, at_us: u64, name: &str) -> Self {
        let Some((context, span)) = &mut self.0 else { return self };
        span.end_ns = at_us * 1000;
        let parent = span.parent_span_id[..].try_into().map_or(0, u64::from_be_bytes);
        let mut next = Self::under(Some(Context { span: parent, ..*context }), name, Kind::Internal);
        next.0.iter_mut().for_each(|(_, next)| next.start_ns = at_us * 1000);
        next
    }

    /// Users' text never goes here.
    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        if let Some((_, span)) = &mut self.0 {
            span.attributes.retain(|attribute| attribute.key != key);
            span.attributes.push(Attribute::new(key, value));
        }
    }

    /// `kind` is a short name from a fixed set.
    pub fn fail(&mut self, kind: &str) {
        self.set("error.type", kind);
        self.0.iter_mut().for_each(|(_, span)| span.status = Some(Status { code: STATUS_ERROR }));
    }

    pub fn traceparent(&self) -> Option<String> {
        self.0.as_ref().map(|(Context { trace, span, .. }, _)| format!("00-{trace:032x}-{span:016x}-01"))
    }
}

impl Drop for Span {
    fn drop(&mut self) {
        if let (Some((_, mut span)), Some(sink)) = (self.0.take(), SINK.get()) {
            span.end_ns = span.start_ns.max(if span.end_ns == 0 { now_us() * 1000 } else { span.end_ns });
            sink.offer(span);
        }
    }
}

fn new_id() -> u64 {
    random_u64().max(1)
}

impl Context {
    /// A malformed header starts a new trace, as the standard asks. Later versions may add fields.
    fn parse(header: &str) -> Option<Self> {
        let mut fields = header.trim().split('-');
        let mut hex = |digits: usize| {
            let is_hex = |field: &&str| field.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
            u128::from_str_radix(fields.next().filter(is_hex).filter(|field| field.len() == digits)?, 16).ok()
        };
        let (version, trace, span, flags) = (hex(2)?, hex(32)?, hex(16)?, hex(2)?);
        let is_valid = version != 0xff && trace != 0 && span != 0 && (version > 0 || fields.next().is_none());
        is_valid.then_some(Self { trace, span: span as u64, sampled: flags & 1 == 1 })
    }

    /// A ratio goes by the id's last 56 bits, which are the ones that the standard makes random.
    fn is_kept_by(&self, Sampler { follows_parent, ratio }: Sampler) -> bool {
        const RANDOM: u128 = 1 << 56;
        if follows_parent && self.span != 0 {
            self.sampled
        } else {
            self.trace % RANDOM < (ratio * RANDOM as f64) as u128
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HEADER: &str = "00-0000000000000000008000000000000a-000000000000000b-01";

    #[test]
    fn only_a_well_formed_traceparent_is_continued() {
        let context = Some(Context { trace: (1 << 55) + 10, span: 11, sampled: true });
        assert_eq!(Context::parse(HEADER), context);
        assert_eq!(Context::parse(&format!("01{}-more", &HEADER[2..])), context);
        for (good, bad) in [("00-", "ff-"), ("0b-", "00-"), ("0a-", "0A-"), ("0a-", "a-"), ("-01", "-01-"), ("-01", "")]
        {
            assert_eq!(Context::parse(&HEADER.replacen(good, bad, 1)), None, "{bad}");
        }
    }

    #[test]
    fn the_caller_decides_unless_the_sampler_ignores_parents() {
        let context = Context::parse(HEADER).unwrap();
        let kept = |context: Context, follows_parent, ratio| context.is_kept_by(Sampler { follows_parent, ratio });
        assert!(kept(context, true, 0.0) && !kept(Context { sampled: false, ..context }, true, 1.0));
        assert!(kept(context, false, 0.51) && !kept(context, false, 0.49));
        assert!(kept(Context { span: 0, sampled: false, ..context }, true, 1.0));
    }
}
