//! From a chat on any API to its jobs: renders the conversation, and says what to look for in the answers.

use std::sync::Arc;

use serde_json::Value;

use super::error::ApiError;
use super::fields::{Fields, expected};
use super::generate::Incoming;
use super::images::Images;
use super::options::Options;
use super::parse;
use super::prompts::{Generation, PromptReader, refused, unusable};
use super::tools::Tools;
use crate::conversation::{Conversation, Ending, Message};
use crate::parsers::{self, Answer, Calls, Expected, Reasoning, Unenforceable};
use crate::text::Rendered;

const EFFORTS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];
/// On their way through a template, messages and tools are copied about this often.
const COPIES: usize = 3;
/// A message or a call as an object, apart from its text.
const MESSAGE_BYTES: usize = 600;

/// What a dialect has read from a request.
pub(super) struct Chat {
    /// The field that holds the messages.
    pub(super) field: &'static str,
    pub(super) conversation: Conversation,
    pub(super) tools: Tools,
    /// The form of the content, and the field that asks for it.
    pub(super) form: Option<(String, Answer)>,
}

impl Chat {
    /// Reads the options of templates, which every API takes in vLLM's spelling, and the switches of reasoning.
    pub(super) fn new(
        request: &Fields,
        field: &'static str,
        messages: Vec<Message>,
        tools: Tools,
    ) -> Result<Self, ApiError> {
        let ending = match (request.flag("continue_final_message")?, request.flag("add_generation_prompt")?) {
            (Some(true), Some(true)) => {
                let problem = "cannot be used together with `add_generation_prompt`";
                return Err(ApiError::field("continue_final_message", problem));
            }
            (Some(true), _) => Ending::Continued,
            (_, Some(false)) => Ending::Closed,
            _ => Ending::NewTurn,
        };
        let reasoning_effort = effort(request)?;
        let variables = request.object("chat_template_kwargs")?;
        let conversation = Conversation {
            messages,
            tools: tools.offered.clone(),
            ending,
            thinking: thinking(request)?.or(reasoning_effort.map(|effort| effort != "none")),
            reasoning_effort,
            template_variables: variables.as_ref().map(Fields::copy).unwrap_or_default(),
            add_special_tokens: request.flag("add_special_tokens")?.unwrap_or(false),
        };
        Ok(Self { field, conversation, tools, form: None })
    }

    pub(super) fn render(&self, incoming: &Incoming) -> Result<(Rendered, Images), ApiError> {
        let _copies = incoming.account.try_charge(COPIES * self.bytes())?;
        let mut rendered = incoming.service.model.render(&self.conversation).map_err(|it| unusable(self.field, it))?;
        let images = Images::place(incoming, self.field, &self.conversation, &mut rendered.tokens)?;
        Ok((rendered, images))
    }

    pub(super) fn into_generation(self, incoming: &Incoming, mut options: Options) -> Result<Generation, ApiError> {
        let reader = PromptReader::new(&incoming.service, self.field);
        let (rendered, images) = self.render(incoming).map_err(|error| reader.overflow(error))?;
        let reader = reader.with_media(images.media.clone());
        let Self { field, tools, form, .. } = self;
        let model = &incoming.service.model;
        let (form_field, form) = form.unzip();
        let enforcing = match form_field {
            Some(field) if tools.calls == Calls::Allowed => Some(field),
            _ if tools.are_enforced() => Some("tools".to_owned()),
            _ => None,
        };
        if !model.parsers.reads_calls && !tools.callable.is_empty() && tools.calls == Calls::Allowed {
            let problem = "cannot be left to the model, because its chat template has a form of call that Baton does \
                           not know; force a call, or start Baton with --tool-call-parser and a --chat-template to match";
            return Err(ApiError::field("tool_choice", problem).code("unsupported_parameter"));
        }
        let expected = Expected {
            reasoning: rendered.reasoning,
            syntax: model.parsers.syntax,
            tools: tools.callable,
            parallel_calls: tools.parallel,
            forced: tools.calls == Calls::Required,
            earlier_calls: rendered.calls,
            constrained: enforcing.is_some(),
        };
        let is_plain = expected.reasoning == Reasoning::Never && expected.tools.is_empty();
        let mut grammar = None;
        if let Some(field) = enforcing {
            let written = match form {
                Some(form) if is_plain => form.alone(),
                form => parsers::grammar(&model.parsers, &expected, form, tools.calls).map_err(|error| {
                    refused(if matches!(error, Unenforceable::Grammar(_)) { &field } else { "tools" }, error)
                })?,
            };
            grammar = Some((field, written));
        }
        if !is_plain {
            options.text.kept_tokens = model.parsers.tokens_for(&expected);
            options.text.expected = Some(Arc::new(expected));
        }
        options.check_reported_tokens(field, rendered.tokens.len())?;
        let prompt = reader.prompt(&options, rendered.tokens, None, rendered.shared_tokens, usize::MAX)?;
        Ok(Generation { images, ..Generation::new(options, vec![prompt], grammar) })
    }

    /// The memory of one copy as JSON values. Its text and its images' data are paid for with the body's.
    fn bytes(&self) -> usize {
        let Conversation { messages, tools, template_variables, .. } = &self.conversation;
        let mut bytes = parse::size_of_fields(template_variables);
        bytes += tools.iter().map(|tool| parse::size_of(&tool.function)).sum::<usize>();
        for message in messages {
            bytes += MESSAGE_BYTES + parse::size_of_fields(&message.extra);
            bytes += MESSAGE_BYTES * message.images.len();
            for call in &message.calls {
                bytes += MESSAGE_BYTES + parse::measure(call.arguments.as_bytes()).parsed;
            }
        }
        bytes
    }
}

/// OpenAI's `reasoning_effort` or `reasoning.effort`, or Anthropic's `output_config.effort`.
fn effort(request: &Fields) -> Result<Option<&'static str>, ApiError> {
    let read = |fields: &Fields, name| {
        let what = format_args!("one of {}", EFFORTS.join(", "));
        fields.read(name, what, |value| EFFORTS.into_iter().find(|effort| value == effort))
    };
    let mut effort = read(request, "reasoning_effort")?;
    for name in ["reasoning", "output_config"] {
        if let Some(holder) = request.object(name)? {
            effort = effort.or(read(&holder, "effort")?);
        }
    }
    Ok(effort)
}

/// Qwen's `enable_thinking`, OpenRouter's `reasoning.enabled`, or the `thinking` of Anthropic, DeepSeek and GLM.
fn thinking(request: &Fields) -> Result<Option<bool>, ApiError> {
    let stated = match request.get("thinking") {
        None => None,
        Some(Value::Bool(on)) => Some(*on),
        Some(config) => match config["type"].as_str() {
            Some("enabled" | "adaptive" | "between_tools") => Some(true),
            Some("disabled") => Some(false),
            _ => return Err(expected("thinking", "an object whose `type` is enabled, adaptive or disabled", config)),
        },
    };
    let enabled = match request.object("reasoning")? {
        Some(reasoning) => reasoning.flag("enabled")?,
        None => None,
    };
    Ok(request.flag("enable_thinking")?.or(stated).or(enabled))
}
