//! Turns a conversation's messages into those that one chat template can show, with the client's text escaped.
//!
//! What the template would drop, move or refuse is written into the text of a message that it does show.

use std::collections::{HashMap, VecDeque};

use serde_json::{Value, json};

use super::escape::{Author, ControlTokens, IMAGE};
use super::probe::Abilities;
use crate::conversation::{Call, Message, Role};
use crate::parsers::{Ids, Syntax};

pub(super) struct TemplateMessages<'a> {
    control: &'a ControlTokens,
    can: Abilities,
    syntax: &'a Syntax,
    pub(super) messages: Vec<Value>,
    /// How many of the messages are the leading system text.
    pub(super) leading: usize,
    /// Tool calls in the messages.
    pub(super) calls: usize,
    /// For each id that the client gave to calls, those that the prompt shows. Clients may repeat or leave out ids.
    ids: HashMap<String, VecDeque<String>>,
    /// System text that waits for the user's message that it will begin.
    pending: Option<String>,
}

impl<'a> TemplateMessages<'a> {
    /// `instructions` go at the end of the leading system text.
    pub(super) fn new(
        control: &'a ControlTokens,
        can: Abilities,
        syntax: &'a Syntax,
        messages: &[Message],
        instructions: Option<String>,
    ) -> Self {
        let (ids, pending) = Default::default();
        let mut history = Self { control, can, syntax, messages: Vec::new(), leading: 0, calls: 0, ids, pending };
        let (leading, rest) = messages.split_at(messages.iter().take_while(|message| is_system(message)).count());
        history.add_leading(leading, instructions);
        let mut runs = rest.chunk_by(|one, next| is_system(one) && is_system(next)).peekable();
        while let Some(run) = runs.next() {
            let next = runs.peek().map(|run| run[0].role);
            for message in run {
                match message.role {
                    Role::System | Role::Developer => history.add_later_system(message, next),
                    Role::User => history.push(Role::User, message, history.text(message)),
                    Role::Assistant => history.add_assistant(message),
                    Role::Tool => history.add_result(message),
                }
            }
        }
        history.flush_pending();
        history
    }

    fn add_leading(&mut self, leading: &[Message], instructions: Option<String>) {
        for message in leading {
            let text = self.text(message);
            let is_developer = message.role == Role::Developer;
            let stands_alone = if is_developer { self.can.later_developer } else { self.can.later_system };
            match self.messages.last_mut() {
                Some(last) if !stands_alone => append(last, &text),
                _ if is_developer && self.can.developer => self.push(Role::Developer, message, text),
                _ => self.push(Role::System, message, text),
            }
        }
        match (instructions, self.messages.last_mut()) {
            (Some(instructions), Some(last)) => append(last, &instructions),
            (Some(instructions), None) => self.messages.push(json!({"role": "system", "content": instructions})),
            (None, _) => {}
        }
        if !self.can.system && !self.messages.is_empty() {
            let texts: Vec<_> = self.messages.iter().filter_map(|message| message["content"].as_str()).collect();
            self.pending = Some(texts.join("\n\n"));
            self.messages.clear();
        }
        self.leading = self.messages.len();
    }

    /// It stays in its place, so that it never changes the prompt before it.
    fn add_later_system(&mut self, message: &Message, next: Option<Role>) {
        let text = self.text(message);
        let is_input = |last: &Value| last["role"] == "user" || last["role"] == "tool";
        let follows_input = self.messages.last().is_some_and(is_input);
        let blocks_answer = !self.can.answers_system && follows_input && next != Some(Role::User);
        if message.role == Role::Developer && self.can.later_developer {
            self.push(Role::Developer, message, text);
        } else if self.can.later_system && !blocks_answer {
            self.push(Role::System, message, text);
        } else if let Some(last) = self.messages.last_mut().filter(|_| follows_input) {
            append(last, &text);
        } else if let Some(pending) = &mut self.pending {
            pending.extend(["\n\n", &text]);
        } else {
            self.pending = Some(text);
        }
    }

    fn add_assistant(&mut self, message: &Message) {
        let text = self.text(message);
        let first_number = self.calls;
        message.calls.iter().for_each(|call| drop(self.ids.remove(&call.id)));
        let ids: Vec<_> = message.calls.iter().map(|call| self.number(call)).collect();
        // Some templates show calls only in a message whose content is null.
        let is_null =
            self.can.calls_with_null && text.is_empty() && (message.content.is_none() || !self.can.calls_with_text);
        if message.calls.is_empty() {
            self.push(Role::Assistant, message, text);
        } else if is_null || self.can.calls_with_text {
            let calls = message.calls.iter().zip(ids).map(|(call, id)| self.call(call, &id)).collect();
            self.push(Role::Assistant, message, text);
            self.last()["tool_calls"] = calls;
            if is_null {
                self.last()["content"] = Value::Null;
            }
        } else {
            let calls: Vec<_> = message.calls.iter().map(|call| (self.plain(&call.name), self.object(call))).collect();
            let calls: Vec<_> = calls.iter().map(|(name, arguments)| (name.as_str(), arguments)).collect();
            self.push(Role::Assistant, message, text + &self.syntax.write(&calls, first_number));
        }
        if let Some(reasoning) = &message.reasoning {
            self.add_reasoning(self.control.escape(reasoning, Author::Model));
        }
    }

    fn add_reasoning(&mut self, reasoning: String) {
        let is_harmony = self.syntax.is_harmony();
        let last = self.last();
        if is_harmony {
            last["thinking"] = reasoning.as_str().into();
            // Its template has room for only one text before a call.
            let text = last["content"].as_str().filter(|text| !text.is_empty() && last.get("tool_calls").is_some());
            if let Some(both) = text.map(|text| format!("{reasoning}\n\n{text}")) {
                (last["thinking"], last["content"]) = (both.into(), "".into());
            }
        }
        (last["reasoning_content"], last["reasoning"]) = (reasoning.as_str().into(), reasoning.into());
    }

    fn add_result(&mut self, message: &Message) {
        let text = self.text(message);
        if !self.can.results {
            return self.push(Role::User, message, as_user_text(&text));
        }
        let given = message.call_id.as_deref().unwrap_or_default();
        let id = match self.ids.get_mut(given).and_then(VecDeque::pop_front) {
            Some(id) => id,
            None if self.syntax.ids == Ids::Nine => Ids::Nine.in_history(given, "", self.calls.saturating_sub(1)),
            None => given.to_owned(),
        };
        self.push(Role::Tool, message, text);
        self.last()["tool_call_id"] = self.plain(&id).into();
    }

    /// Counts a call, and returns the id that the prompt shows for it.
    fn number(&mut self, call: &Call) -> String {
        let id = self.syntax.ids.in_history(&call.id, &call.name, self.calls);
        self.ids.entry(call.id.clone()).or_default().push_back(id.clone());
        self.calls += 1;
        id
    }

    /// Most templates take the arguments as an object, but DeepSeek's take the string that OpenAI sends.
    fn call(&self, call: &Call, id: &str) -> Value {
        let as_string = !self.can.object_arguments || (self.can.string_arguments && parsed(call).is_none());
        let arguments = if as_string { self.plain(&call.arguments).into() } else { self.object(call) };
        let function = json!({"name": self.plain(&call.name), "arguments": arguments});
        json!({"id": self.plain(id), "type": "function", "function": function})
    }

    /// Arguments that are no JSON object, as when `max_tokens` cut them, become the one member of an object.
    fn object(&self, call: &Call) -> Value {
        self.control.escape_json(&parsed(call).unwrap_or_else(|| json!({"arguments": call.arguments})))
    }

    fn push(&mut self, role: Role, message: &Message, mut text: String) {
        if role != Role::User {
            self.flush_pending();
        } else if let Some(pending) = self.pending.take() {
            text = format!("{pending}\n\n{text}");
        }
        let mut fields = json!({"role": role.name(), "content": text});
        for (name, value) in self.control.escape_fields(&message.extra) {
            if !["role", "content", "tool_calls"].contains(&name.as_str()) {
                fields[name] = value;
            }
        }
        self.messages.push(fields);
    }

    fn flush_pending(&mut self) {
        if let Some(text) = self.pending.take() {
            self.messages.push(json!({"role": "user", "content": text}));
        }
    }

    fn last(&mut self) -> &mut Value {
        self.messages.last_mut().expect("a message was just pushed")
    }

    fn text(&self, message: &Message) -> String {
        let author = if matches!(message.role, Role::User | Role::Tool) { Author::Other } else { Author::Model };
        let (content, mut text, mut start) = (message.content.as_deref().unwrap_or_default(), String::new(), 0);
        for image in &message.images {
            text += &self.control.escape(&content[start..image.offset], author);
            text += IMAGE;
            start = image.offset;
        }
        let rest = self.control.escape(&content[start..], author);
        if text.is_empty() { rest } else { text + &rest }
    }

    fn plain(&self, text: &str) -> String {
        self.control.escape(text, Author::Other)
    }
}

fn is_system(message: &Message) -> bool {
    matches!(message.role, Role::System | Role::Developer)
}

fn parsed(call: &Call) -> Option<Value> {
    if call.arguments.trim().is_empty() {
        return Some(json!({}));
    }
    serde_json::from_str(&call.arguments).ok().filter(Value::is_object)
}

fn append(message: &mut Value, more: &str) {
    if let Value::String(text) = &mut message["content"] {
        text.extend(["\n\n", more]);
    }
}

/// A call's result, for a template that has no place for it.
pub(super) fn as_user_text(result: &str) -> String {
    format!("<tool_response>\n{result}\n</tool_response>")
}
