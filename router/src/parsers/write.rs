//! Writes calls, ids and descriptions of tools into a prompt, for chat templates that do not.

use baton_protocol::random_u64;
use serde_json::{Value, json};

use super::syntax::{Arguments, Ids, Syntax, Tags};
use crate::text::spaced_json;

/// How a call begins whose arguments come before its name.
pub(super) const ARGUMENTS_FIRST: &str = "{\"arguments\": ";

impl Syntax {
    /// Writes a message's calls, each a name and its arguments. The first has this `number` in the conversation.
    pub(crate) fn write(&self, calls: &[(&str, &Value)], number: usize) -> String {
        let mut written = Vec::new();
        for (&(name, arguments), number) in calls.iter().zip(number..) {
            let number = if self.ids == Ids::Numbered { format!(":{number}") } else { String::new() };
            let head = [self.name.0, name, &number, self.name.1].concat();
            let body = match &self.arguments {
                Arguments::Tagged(tags) => head + &tags.write(arguments),
                Arguments::JsonMemberFirst => [ARGUMENTS_FIRST, &spaced_json(arguments), &head].concat(),
                Arguments::Json | Arguments::JsonMember => head + &spaced_json(arguments),
            };
            written.push([&body, self.tail, self.call.1].concat());
        }
        let (open, close) = self.frame();
        [self.lead, &open, &written.join(&[self.separator, self.call.0].concat()), &close].concat()
    }

    /// Tells a model of its tools, each of which is a client's `function` object.
    pub(crate) fn instructions(&self, functions: &[Value]) -> String {
        let declarations: Vec<_> = functions.iter().map(spaced_json).collect();
        let example =
            self.write(&[("FUNCTION_NAME", &json!({"TEXT_PARAMETER": "some text", "LIST_PARAMETER": [1, 2]}))], 0);
        format!(
            "## Tools\n\nThese functions can help you answer. Each comes with the JSON schema of its parameters.\n\
             <functions>\n{}\n</functions>\n\nTo use one or more, end your reply with calls in exactly this form. \
             Their results will follow.\n{}\n",
            declarations.join("\n"),
            example.trim_start(),
        )
    }
}

impl Ids {
    /// The id of a call that the model has just made, which has this `number` in the conversation.
    pub(super) fn fresh(self, name: &str, number: usize) -> String {
        match self {
            Self::Any => format!("call_{:016x}", random_u64()),
            Self::Numbered => format!("functions.{name}:{number}"),
            Self::Nine => format!("{:09x}", random_u64() >> 28),
        }
    }

    /// The id that the prompt shows for an earlier call, to which another server may have given `id`.
    pub(crate) fn in_history(self, id: &str, name: &str, number: usize) -> String {
        match self {
            Self::Any => id.to_owned(),
            Self::Numbered => self.fresh(name, number),
            Self::Nine if id.len() == 9 && id.bytes().all(|byte| byte.is_ascii_alphanumeric()) => id.to_owned(),
            Self::Nine => format!("call{:05}", number % 100_000),
        }
    }
}

impl Tags {
    fn write(&self, arguments: &Value) -> String {
        let argument = |(key, value): (&String, &Value)| match value {
            Value::String(text) => [self.key.0, key, self.key.1, self.text, text, self.end].concat(),
            value => [self.key.0, key, self.key.1, self.json, &spaced_json(value), self.end].concat(),
        };
        arguments.as_object().into_iter().flatten().map(argument).collect()
    }
}
