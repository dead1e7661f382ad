//! Brings a conversation into the plain form that templates are written for, and renders it.
//!
//! Many templates know nothing of tools, calls or results. Those parts are then written into the messages' text.

use baton_protocol::random_u64;
use serde_json::{Map, Value, json};

use super::{Model, Template, TextError};
use crate::conversation::{Call, Conversation, Ending, Message, Role};
use crate::markup::Syntax;

pub(crate) struct Rendered {
    pub(crate) text: String,
    /// The text of the last message if the answer continues it, or else empty.
    pub(crate) begun: String,
    /// Tool calls in the messages.
    pub(crate) calls: usize,
}

impl Model {
    pub(crate) fn render(&self, conversation: &Conversation) -> Result<Rendered, TextError> {
        let tools = &conversation.tools;
        let template = self.template(!tools.is_empty())?;
        let mut history = History { template, syntax: self.markup.syntax, calls: 0 };
        let mut messages: Vec<_> = conversation.messages.iter().map(|message| history.message(message)).collect();

        let continues = conversation.ending == Ending::Continued;
        let mut variables = variables(conversation);
        if !tools.is_empty() && template.reads("tools") {
            let declared = tools.iter().map(|tool| json!({"type": "function", "function": tool.function}));
            variables.insert("tools".into(), declared.collect());
        } else if !tools.is_empty() {
            instruct(&mut messages, history.syntax.instructions(tools));
        }
        let (mut begun, mark) = (String::new(), format!("{:016x}{:016x}", random_u64(), random_u64()));
        if let Some(last) = messages.last_mut().filter(|_| continues) {
            begun = last["content"].as_str().unwrap_or_default().to_owned();
            last["content"] = format!("{begun}{mark} ").into();
        }
        let render = |messages: &[Value]| {
            let mut variables = variables.clone();
            variables.insert("messages".into(), messages.into());
            template.render(variables)
        };
        // Most templates take a call's arguments as an object, but DeepSeek's take the string that OpenAI sends.
        let mut text = match render(&with_parsed_arguments(messages.clone())) {
            Err(error) if history.calls > 0 => render(&messages).or(Err(error)),
            rendered => rendered,
        }?;
        if continues {
            reopen(&mut text, &begun, &mark)?;
        }
        Ok(Rendered { text, begun, calls: history.calls })
    }
}

fn variables(conversation: &Conversation) -> Map<String, Value> {
    let mut variables = Map::new();
    variables.insert("add_generation_prompt".into(), (conversation.ending == Ending::NewTurn).into());
    if let Some(thinks) = conversation.thinking {
        variables.insert("thinking".into(), thinks.into());
        variables.insert("enable_thinking".into(), thinks.into());
    }
    if let Some(effort) = conversation.reasoning_effort {
        variables.insert("reasoning_effort".into(), effort.into());
    }
    variables.extend(conversation.template_variables.clone());
    variables
}

fn instruct(messages: &mut Vec<Value>, instructions: String) {
    let first = &mut messages[0];
    match first["content"].as_str().filter(|_| first["role"] == "system") {
        Some(text) => first["content"] = format!("{text}\n\n{instructions}").into(),
        None => messages.insert(0, json!({"role": "system", "content": instructions})),
    }
}

/// Cuts off whatever the template has closed the last message with. That message was `begun`, `mark` and a space.
fn reopen(text: &mut String, begun: &str, mark: &str) -> Result<(), TextError> {
    let (open, rest) = text.rsplit_once(mark).ok_or(TextError::CannotContinue)?;
    // A template that has trimmed the space would have trimmed the message's own.
    let spaces = &begun[begun.trim_end().len()..];
    let open = open.strip_suffix(spaces).filter(|_| !rest.starts_with(' ')).unwrap_or(open);
    text.truncate(open.len());
    Ok(())
}

struct History<'a> {
    template: &'a Template,
    syntax: &'a Syntax,
    calls: usize,
}

impl History<'_> {
    fn message(&mut self, message: &Message) -> Value {
        let mut content = message.content.clone().unwrap_or_default();
        let role = match message.role {
            Role::Developer if !self.template.knows_role("developer") => Role::System,
            Role::Tool if !self.template.knows_role("tool") => {
                content = format!("<tool_response>\n{content}\n</tool_response>");
                Role::User
            }
            role => role,
        };
        let mut plain = message.extra.clone();
        if let Some(reasoning) = &message.reasoning {
            plain.insert("reasoning_content".into(), reasoning.as_str().into());
            plain.insert("reasoning".into(), reasoning.as_str().into());
        }
        if let Some(id) = &message.call_id {
            plain.insert("tool_call_id".into(), id.as_str().into());
        }
        let calls: Vec<_> = message.calls.iter().map(call).collect();
        let number = self.calls;
        self.calls += calls.len();
        // Templates ask whether the field is there, not whether it is empty.
        if !calls.is_empty() && self.template.mentions("tool_calls") {
            plain.insert("tool_calls".into(), calls.into());
        } else if !calls.is_empty() {
            let functions: Vec<_> = calls.into_iter().map(|call| parsed(call)["function"].take()).collect();
            let calls: Vec<_> =
                functions.iter().map(|f| (f["name"].as_str().unwrap_or_default(), &f["arguments"])).collect();
            content += &self.syntax.write(&calls, number);
        }
        plain.insert("role".into(), role.name().into());
        plain.insert("content".into(), content.into());
        plain.into()
    }
}

/// A call as OpenAI writes it, with its arguments as JSON in a string.
fn call(Call { id, name, arguments }: &Call) -> Value {
    json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
}

fn parsed(mut call: Value) -> Value {
    let arguments = &mut call["function"]["arguments"];
    if let Some(Ok(parsed)) = arguments.as_str().map(serde_json::from_str) {
        *arguments = parsed;
    }
    call
}

fn with_parsed_arguments(mut messages: Vec<Value>) -> Vec<Value> {
    let calls = messages.iter_mut().filter_map(|message| message.get_mut("tool_calls")?.as_array_mut());
    calls.flatten().for_each(|call| *call = parsed(call.take()));
    messages
}
