//! Reads a call that is one JSON object, with its name and its arguments in either order.
//!
//! Once the name is known, the arguments are passed on as they come, exactly as the model wrote them.

use std::mem::take;

use serde_json::Value;

use super::Tool;
use super::call::{Event, Nesting};

#[derive(Default)]
pub(super) struct ObjectReader {
    /// No tag has announced it, so it is a call only if it begins like one and names one of the tools.
    unannounced: bool,
    nesting: Nesting,
    /// All that was read, until the name is known.
    raw: String,
    /// The key whose value is being read.
    key: Option<String>,
    /// The key or the value so far, but for arguments.
    field: String,
    has_name: bool,
    /// Arguments that have not been passed on.
    arguments: String,
    in_arguments: bool,
    has_arguments: bool,
    closed: bool,
}

impl ObjectReader {
    pub(super) fn new(unannounced: bool) -> Self {
        Self { unannounced, ..Self::default() }
    }

    pub(super) fn letter(&mut self, letter: char, tools: &[Tool]) -> Event {
        let mut event = Event::default();
        if self.closed {
            return event;
        }
        if !self.has_name {
            self.raw.push(letter);
        }
        let before = self.nesting;
        self.nesting.read(letter);
        let is_between_fields = before.depth == 1 && !before.quoted;
        let may_be_call = match letter {
            _ if before.depth == 0 => letter == '{' || letter.is_whitespace(),
            _ if self.in_arguments => {
                self.arguments.push(letter);
                self.in_arguments = self.nesting.depth > 1;
                true
            }
            '{' if is_between_fields && self.is_at_arguments() => {
                self.arguments.push(letter);
                (self.in_arguments, self.has_arguments) = (true, true);
                true
            }
            ':' if is_between_fields => {
                self.key = serde_json::from_str(&take(&mut self.field)).ok();
                let key = self.key.as_deref();
                key.is_some() && (!self.unannounced || matches!(key, Some("name" | "type")))
            }
            ',' | '}' if is_between_fields => {
                (self.key, self.closed) = (None, letter == '}');
                self.field.clear();
                !self.closed
            }
            _ => {
                self.field.push(letter);
                let string_ended = before.quoted && !self.nesting.quoted && before.depth == 1;
                !string_ended || self.end_string(tools, &mut event)
            }
        };
        if self.has_name {
            let complete = if self.closed && !self.has_arguments { "{}" } else { "" };
            event.arguments = take(&mut self.arguments) + complete;
        } else if !may_be_call {
            event.not_a_call = Some(take(&mut self.raw));
        }
        event
    }

    /// The call's closing tag has come, whether or not the object is complete.
    pub(super) fn close(&mut self, tag: &str) -> Event {
        if !self.has_name {
            return Event { not_a_call: Some(take(&mut self.raw) + tag), ..Event::default() };
        }
        let arguments = if self.closed || self.has_arguments { "" } else { "{}" };
        Event { arguments: arguments.into(), ended: true, ..Event::default() }
    }

    /// If the answer ends here without a name: what was read, and whether that is the start of a call.
    pub(super) fn nameless(&self, tools: &[Tool]) -> Option<(&str, bool)> {
        if self.has_name {
            return None;
        }
        let squeezed: String = self.raw.split_whitespace().collect();
        let leads_to = |tool: &Tool| format!("{{\"name\":\"{}", tool.name).starts_with(&squeezed);
        Some((&self.raw, !self.unannounced || tools.iter().any(leads_to)))
    }

    pub(super) fn is_closed(&self) -> bool {
        self.closed
    }

    pub(super) fn is_quoted(&self) -> bool {
        self.nesting.quoted
    }

    pub(super) fn is_whole(&self) -> bool {
        !self.has_name || self.closed || (self.has_arguments && !self.in_arguments)
    }

    fn is_at_arguments(&self) -> bool {
        !self.has_arguments && matches!(self.key.as_deref(), Some("arguments" | "parameters"))
    }

    /// Returns whether this may still be a call.
    fn end_string(&mut self, tools: &[Tool], event: &mut Event) -> bool {
        let Ok(Value::String(text)) = serde_json::from_str(&self.field) else { return false };
        match self.key.as_deref() {
            Some("name") if !self.has_name => {
                self.has_name = !text.is_empty() && (!self.unannounced || tools.iter().any(|tool| tool.name == text));
                event.name = self.has_name.then_some(text);
                self.has_name
            }
            Some("type") => !self.unannounced || text == "function",
            _ => {
                if self.is_at_arguments() && !text.is_empty() {
                    (self.arguments, self.has_arguments) = (text, true);
                }
                true
            }
        }
    }
}
