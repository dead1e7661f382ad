//! Finds out what a chat template can show, by rendering small chats with it once, at the start.
//!
//! Templates differ in which messages they drop, move or refuse, and their source does not tell reliably.

use serde_json::{Map, Value, json};

use super::Template;

#[derive(Clone, Copy, Debug)]
pub(super) struct Abilities {
    /// A system message at the start.
    pub(super) system: bool,
    /// One further on, in its place.
    pub(super) later_system: bool,
    /// The model's turn can begin straight after one.
    pub(super) answers_system: bool,
    /// A developer message at the start, as something other than a system message.
    pub(super) developer: bool,
    pub(super) later_developer: bool,
    /// A message of the role `tool`.
    pub(super) results: bool,
    pub(super) object_arguments: bool,
    /// Arguments in a string, which it prints as they are.
    pub(super) string_arguments: bool,
    /// Calls in a message whose content is a string.
    pub(super) calls_with_text: bool,
    /// Calls in a message whose content is null, without printing `None`.
    pub(super) calls_with_null: bool,
}

const SYSTEM: &str = "7101";
const QUESTION: &str = "7102";
const ANSWER: &str = "7103";
const LATER: &str = "7104";
const FOLLOW_UP: &str = "7105";
const CALLED: &str = "f7106";
const RESULT: &str = "7107";
const ARGUMENTS: &str = r#"{"a":  "b"}"#;

impl Abilities {
    /// Messages go to the template as they are.
    pub(super) const ALL: Self = Self {
        system: true,
        later_system: true,
        answers_system: true,
        developer: true,
        later_developer: true,
        results: true,
        object_arguments: true,
        string_arguments: false,
        calls_with_text: true,
        calls_with_null: false,
    };

    pub(super) fn needs_parts(template: &Template) -> bool {
        let shows_it =
            |content: Value| shows(&render(template, &[json!({"role": "user", "content": content})]), &[QUESTION]);
        !shows_it(QUESTION.into()) && shows_it(json!([{"type": "text", "text": QUESTION}]))
    }

    pub(super) fn of(template: &Template) -> Self {
        let (system, question) = (message("system", SYSTEM), message("user", QUESTION));
        let takes_system = shows(&render(template, &[system.clone(), question.clone()]), &[SYSTEM]);
        let opening = if takes_system { vec![system, question] } else { vec![question] };
        let after = |rest: &[Value]| render(template, &[&opening, rest].concat());
        let knows_developer = template.knows_role("developer");
        if !shows(&after(&[]), &[QUESTION]) {
            // It needs something that these chats lack, such as a variable of its own.
            let (results, calls_with_text) = (template.knows_role("tool"), template.mentions("tool_calls"));
            return Self {
                developer: knows_developer,
                later_developer: knows_developer,
                results,
                calls_with_text,
                ..Self::ALL
            };
        }

        let keeps = |role| {
            let text = after(&[message("assistant", ANSWER), message(role, LATER), message("user", FOLLOW_UP)]);
            shows(&text, &[QUESTION, ANSWER, LATER, FOLLOW_UP])
        };
        let result = json!({"role": "tool", "tool_call_id": "abcdefghi", "content": RESULT});
        let with_call = |content: Value, arguments: &Value| {
            let function = json!({"name": CALLED, "arguments": arguments});
            let call = json!({"id": "abcdefghi", "type": "function", "function": function});
            let called = json!({"role": "assistant", "content": content, "tool_calls": [call]});
            after(&[called.clone(), result.clone()]).or_else(|| after(&[called]))
        };
        let either = |arguments: &Value| [with_call(ANSWER.into(), arguments), with_call(Value::Null, arguments)];
        // Kimi's templates print a call's id in place of its name.
        let shows_call = |text: &Option<String>| shows(text, &[CALLED]) || shows(text, &["abcdefghi", "\"b\""]);
        let (as_object, as_string) = (either(&json!({"a": "b"})), either(&ARGUMENTS.into()));
        let object_arguments = as_object.iter().any(shows_call);
        let [with_text, with_null] = if object_arguments { &as_object } else { &as_string };
        let nones = |text: &Option<String>| text.as_ref().map_or(0, |text| text.matches("None").count());
        let shows_result = shows(with_text, &[RESULT]) || shows(with_null, &[RESULT]);
        Self {
            system: takes_system,
            later_system: keeps("system"),
            answers_system: after(&[message("system", LATER)]).is_some_and(|text| !text.ends_with(LATER)),
            developer: knows_developer,
            later_developer: knows_developer && keeps("developer"),
            // Many templates print any role, though their models have never seen this one.
            results: template.knows_role("tool") || (shows_result && template.reads("tools")),
            object_arguments,
            string_arguments: as_string.iter().any(|text| shows(text, &[ARGUMENTS])),
            calls_with_text: shows_call(with_text),
            calls_with_null: shows_call(with_null) && nones(with_null) <= nones(&after(&[])),
        }
    }
}

fn message(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

fn render(template: &Template, messages: &[Value]) -> Option<String> {
    let parameters = json!({"type": "object", "properties": {"a": {"type": "string", "description": "A."}}});
    let tool = json!({"type": "function", "function": {"name": "f", "description": "F.", "parameters": parameters}});
    let mut variables = Map::new();
    variables.insert("messages".into(), messages.into());
    variables.insert("tools".into(), json!([tool]));
    variables.insert("add_generation_prompt".into(), true.into());
    template.render(variables).ok()
}

/// Whether the text was rendered, and has all the `words` in this order.
fn shows(text: &Option<String>, words: &[&str]) -> bool {
    let Some(text) = text else { return false };
    words.iter().try_fold(text.as_str(), |rest, word| Some(rest.split_once(word)?.1)).is_some()
}
