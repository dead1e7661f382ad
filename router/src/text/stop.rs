//! Cuts a text at its first stop string, however the text is split.

use std::ops::Range;
use std::sync::Arc;

pub(crate) struct StopFilter {
    stops: Arc<[String]>,
    include_stop: bool,
    /// The end of the text so far, which may turn out to begin a stop string.
    held: String,
    /// The parts of `held` that are never shown, in order.
    hidden: Vec<Range<usize>>,
}

impl StopFilter {
    pub(crate) fn new(stops: Arc<[String]>, include_stop: bool) -> Self {
        Self { stops, include_stop, held: String::new(), hidden: Vec::new() }
    }

    /// Returns the text that is now safe to show, and any stop string that ended it. Unless `armed`, one that ends
    /// in this piece is passed over.
    pub(crate) fn push(&mut self, piece: &str, armed: bool) -> (String, Option<String>) {
        let seen = self.held.len();
        self.held.push_str(piece);
        let text = &self.held;
        let find = |stop: &String| {
            let from = text.ceil_char_boundary((seen + 1).saturating_sub(stop.len()));
            let start = from + text[from..].find(stop)?;
            Some((start + stop.len(), start))
        };
        // The first to end wins, as it would if the text came a character at a time.
        if armed && let Some((end, start)) = self.stops.iter().filter_map(find).min() {
            let stop = text[start..end].to_owned();
            let shown = self.release(start) + if self.include_stop { &stop } else { "" };
            self.flush();
            return (shown, Some(stop));
        }
        let begins_stop = |&start: &usize| self.stops.iter().any(|stop| stop.starts_with(&text[start..]));
        let safe = text.char_indices().map(|(start, _)| start).find(begins_stop).unwrap_or(text.len());
        (self.release(safe), None)
    }

    /// The text of a special token that is not shown. It counts only if a stop string has all of it.
    pub(crate) fn push_hidden(&mut self, text: &str, armed: bool) -> (String, Option<String>) {
        if !self.stops.iter().any(|stop| stop.contains(text)) {
            return (String::new(), None);
        }
        self.hidden.push(self.held.len()..self.held.len() + text.len());
        self.push(text, armed)
    }

    pub(crate) fn flush(&mut self) -> String {
        self.release(self.held.len())
    }

    fn release(&mut self, bytes: usize) -> String {
        let mut text: String = self.held.drain(..bytes).collect();
        for range in self.hidden.iter_mut().rev() {
            text.drain(range.start.min(bytes)..range.end.min(bytes));
            *range = range.start.saturating_sub(bytes)..range.end.saturating_sub(bytes);
        }
        self.hidden.retain(|range| range.end > 0);
        text
    }
}
