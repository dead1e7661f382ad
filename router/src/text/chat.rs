//! Turns a conversation into a prompt's tokens.

use baton_pages::Token;
use baton_protocol::random_u64;
use serde_json::{Map, Value, json};

use super::escape::{self, Author};
use super::history::TemplateMessages;
use super::probe::Abilities;
use super::{Model, Template, TextError, kimi, long, repair, tokenizer};
use crate::conversation::{Conversation, Ending};
use crate::parsers::Reasoning;

pub(crate) struct Rendered {
    pub(crate) tokens: Vec<Token>,
    /// How many of them depend on nothing but the leading system text and the tools.
    pub(crate) shared_tokens: usize,
    pub(crate) reasoning: Reasoning,
    /// Tool calls in the messages.
    pub(crate) calls: usize,
}

type Variables = Map<String, Value>;

impl Model {
    pub(crate) fn render(&self, conversation: &Conversation) -> Result<Rendered, TextError> {
        let template = self.template(!conversation.tools.is_empty())?;
        let can = template.abilities();
        let has_calls = conversation.messages.iter().any(|message| !message.calls.is_empty());
        match self.render_with(template, can, conversation) {
            // The probe's chats may never have reached the part of the template that prints arguments.
            Err(refusal @ TextError::Template(_)) if has_calls && can.object_arguments => {
                self.render_with(template, Abilities { object_arguments: false, ..can }, conversation).or(Err(refusal))
            }
            rendered => rendered,
        }
    }

    fn render_with(
        &self,
        template: &Template,
        can: Abilities,
        conversation: &Conversation,
    ) -> Result<Rendered, TextError> {
        let mut common = self.switches(conversation);
        let instructions = self.declare_tools(conversation, template, &mut common);
        let TemplateMessages { mut messages, leading, calls, .. } =
            TemplateMessages::new(&self.control, can, self.parsers.syntax, &conversation.messages, instructions);

        let mut variables = self.control.escape_fields(&conversation.template_variables);
        for (name, value) in &common {
            variables.entry(name).or_insert_with(|| value.clone());
        }
        let (mut begun, mark) = (String::new(), format!("{:016x}{:016x}", random_u64(), random_u64()));
        // Before the mark goes in, as the message that is continued may be one of these.
        let opening = opening(template, common, &messages[..leading]);
        let continues = conversation.ending == Ending::Continued;
        if let Some(last) = messages.last_mut().filter(|_| continues) {
            begun = last["content"].as_str().unwrap_or_default().to_owned();
            last["content"] = format!("{begun}{mark} ").into();
        }
        let mut text = render_or_repair(template, &variables, &messages)?;
        if continues {
            reopen(&mut text, &begun, &mark)?;
        }

        self.check_length(text.len() - text.matches(escape::MARK).count() * escape::MARK.len_utf8())?;
        let shared_bytes = text.bytes().zip(opening.bytes()).take_while(|(ours, theirs)| ours == theirs).count();
        let tokenizer = self.tokenizer()?;
        let encode = |part: &str| tokenizer::encode_escaped(tokenizer, &self.control, part);
        let (mut tokens, shared_tokens) = long::encode_in_parts(&text, shared_bytes, encode)?;
        if conversation.add_special_tokens {
            long::add_special_tokens(tokenizer, &mut tokens)?;
        }
        Ok(Rendered { tokens, shared_tokens, reasoning: self.parsers.reasoning_after(&text, &begun), calls })
    }

    /// The variables that hold no text of the client's.
    fn switches(&self, conversation: &Conversation) -> Variables {
        let mut variables = Map::new();
        variables.insert("add_generation_prompt".into(), (conversation.ending == Ending::NewTurn).into());
        if let Some(thinks) = conversation.thinking {
            variables.insert("thinking".into(), thinks.into());
            variables.insert("enable_thinking".into(), thinks.into());
        }
        if let Some(effort) = conversation.reasoning_effort {
            // gpt-oss knows three levels, and its template prints whatever it is given.
            let effort = match effort {
                "none" | "minimal" if self.parsers.syntax.is_harmony() => "low",
                "xhigh" | "max" if self.parsers.syntax.is_harmony() => "high",
                effort => effort,
            };
            variables.insert("reasoning_effort".into(), effort.into());
        }
        for (name, value) in &conversation.template_variables {
            if value.is_boolean() || (name == "reasoning_effort" && value.is_string()) {
                variables.insert(name.clone(), self.control.escape_json(value));
            }
        }
        variables
    }

    /// Gives the tools to the template. If it has no place for them, returns text that describes them.
    fn declare_tools(&self, conversation: &Conversation, template: &Template, into: &mut Variables) -> Option<String> {
        let tools = &conversation.tools;
        if tools.is_empty() {
            return None;
        }
        let functions = tools.iter().map(|tool| self.control.escape_json(&tool.function));
        if !template.reads("tools") {
            return Some(self.parsers.syntax.instructions(&functions.collect::<Vec<_>>()));
        }
        let mut declared: Value = functions.map(|function| json!({"type": "function", "function": function})).collect();
        if template.mentions(kimi::DECLARATION) {
            declared.sort_all_objects();
        }
        into.insert("tools".into(), declared);
        if template.reads(kimi::TYPESCRIPT)
            && let Some(typescript) = kimi::typescript(tools)
        {
            into.insert(kimi::TYPESCRIPT.into(), self.control.escape(&typescript, Author::Other).into());
        }
        None
    }
}

fn render(template: &Template, mut variables: Variables, messages: Vec<Value>) -> Result<String, TextError> {
    variables.insert("messages".into(), messages.into());
    template.render(variables)
}

fn render_or_repair(template: &Template, variables: &Variables, messages: &[Value]) -> Result<String, TextError> {
    let refusal = match render(template, variables.clone(), messages.to_vec()) {
        Ok(text) => return Ok(text),
        Err(refusal) => refusal,
    };
    let whole = repair::whole_turns(messages);
    for repaired in [whole.clone(), repair::one_call_at_a_time(&whole)] {
        if repaired != messages
            && let Ok(text) = render(template, variables.clone(), repaired)
        {
            return Ok(text);
        }
    }
    Err(refusal)
}

/// The prompt of another user with the same system text and tools. No escaped text begins as that user's does.
fn opening(template: &Template, variables: Variables, leading: &[Value]) -> String {
    let stranger = json!({"role": "user", "content": format!("{0}{0}", escape::QUOTE)});
    render(template, variables, [leading, &[stranger]].concat()).unwrap_or_default()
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
