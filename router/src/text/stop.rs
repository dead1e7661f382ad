//! Cuts a text at its first stop string, however the text is split.

use std::sync::Arc;

pub(crate) struct StopFilter {
    stops: Arc<[String]>,
    include_stop: bool,
    /// The end of the text so far, which may turn out to begin a stop string.
    held: String,
}

impl StopFilter {
    pub(crate) fn new(stops: Arc<[String]>, include_stop: bool) -> Self {
        Self { stops, include_stop, held: String::new() }
    }

    /// Returns the text that is now safe to show, and any stop string that ended it. Unless `armed`, one that ends
    /// in this piece is passed over.
    pub(crate) fn push(&mut self, piece: &str, armed: bool) -> (String, Option<String>) {
        let seen = self.held.len();
        self.held.push_str(piece);
        let mut text = std::mem::take(&mut self.held);
        let find = |stop: &String| {
            let from = text.ceil_char_boundary((seen + 1).saturating_sub(stop.len()));
            let start = from + text[from..].find(stop)?;
            Some((start + stop.len(), start))
        };
        // The first to end wins, as it would if the text came a character at a time.
        if armed && let Some((end, start)) = self.stops.iter().filter_map(find).min() {
            let stop = text[start..end].to_owned();
            text.truncate(if self.include_stop { end } else { start });
            return (text, Some(stop));
        }
        let begins_stop = |&start: &usize| self.stops.iter().any(|stop| stop.starts_with(&text[start..]));
        if let Some(start) = text.char_indices().map(|(start, _)| start).find(begins_stop) {
            self.held = text.split_off(start);
        }
        (text, None)
    }

    pub(crate) fn flush(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}
