//! Merging neighbouring spans, so that a copy engine or a network card gets few long runs.

use baton_pages::{Run, Span};

pub(crate) fn total_len(spans: &[Span]) -> usize {
    spans.iter().map(|span| span.len).sum()
}

/// The same bytes in the same order, in as few spans as can hold them.
pub(crate) fn merged(spans: &[Span]) -> Vec<Span> {
    let touch = |a: &Span, b: &Span| a.address + a.len as u64 == b.address;
    spans.chunk_by(touch).map(|run| Span { address: run[0].address, len: total_len(run) }).collect()
}

/// Pairs the bytes of `from` with those of `into`. A run ends only where one side or the other jumps.
pub(crate) fn runs(from: &[Span], into: &[Span]) -> Vec<Run> {
    let (mut cursor, mut runs) = (Cursor::new(into), Vec::new());
    for Span { address: mut offset, len } in merged(from) {
        for into in cursor.advance(len) {
            runs.push(Run { offset, into });
            offset += into.len as u64;
        }
    }
    runs
}

/// A place in a list of spans.
pub(crate) struct Cursor {
    /// What is left, last first.
    ahead: Vec<Span>,
}

impl Cursor {
    pub(crate) fn new(spans: &[Span]) -> Self {
        Self { ahead: merged(spans).into_iter().rev().collect() }
    }

    /// Where the next `len` bytes lie, or as many as there are.
    pub(crate) fn advance(&mut self, mut len: usize) -> Vec<Span> {
        let mut passed = Vec::new();
        while len > 0
            && let Some(span) = self.ahead.pop()
        {
            let taken = span.len.min(len);
            passed.push(Span { address: span.address, len: taken });
            if taken < span.len {
                self.ahead.push(Span { address: span.address + taken as u64, len: span.len - taken });
            }
            len -= taken;
        }
        passed
    }
}
