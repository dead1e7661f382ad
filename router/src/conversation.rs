//! A chat, whichever API it came through. Each dialect in `api` reads one, and `text` renders it to a prompt.

use serde_json::{Map, Value};

use crate::parsers::Tool;

#[derive(Clone, Debug, Default)]
pub(crate) struct Conversation {
    /// In the client's order, and never empty.
    pub(crate) messages: Vec<Message>,
    /// The functions that the prompt shows.
    pub(crate) tools: Vec<Tool>,
    pub(crate) ending: Ending,
    /// Whether the model is to reason. With `None` the template decides.
    pub(crate) thinking: Option<bool>,
    /// One of OpenAI's levels, from `none` to `max`. A template that has no use for it ignores it.
    pub(crate) reasoning_effort: Option<&'static str>,
    /// The client's `chat_template_kwargs`. They override `thinking` and `reasoning_effort`.
    pub(crate) template_variables: Map<String, Value>,
    /// Whether the tokenizer adds its special tokens to those that the template writes.
    pub(crate) add_special_tokens: bool,
}

/// What follows the last message in the prompt.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Ending {
    /// The start of an assistant's turn.
    #[default]
    NewTurn,
    /// Nothing.
    Closed,
    /// Not even its own end: the answer continues its text.
    Continued,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Role {
    System,
    Developer,
    #[default]
    User,
    Assistant,
    /// A call's result.
    Tool,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Message {
    pub(crate) role: Role,
    /// `None` only for an assistant that said nothing, which OpenAI writes as `content: null`.
    pub(crate) content: Option<String>,
    /// In the order of their places in `content`.
    pub(crate) images: Vec<Image>,
    /// An assistant's reasoning before this message.
    pub(crate) reasoning: Option<String>,
    pub(crate) calls: Vec<Call>,
    /// The call that a result answers.
    pub(crate) call_id: Option<String>,
    /// Any other fields, such as `name`. Some templates read them.
    pub(crate) extra: Map<String, Value>,
}

#[derive(Clone, Debug)]
pub(crate) struct Image {
    /// The bytes of its message's content that come before it.
    pub(crate) offset: usize,
    /// Where it lies in the request, for errors.
    pub(crate) path: String,
    /// A URL, or base64.
    pub(crate) source: String,
}

#[derive(Clone, Debug)]
pub(crate) struct Call {
    /// May be empty.
    pub(crate) id: String,
    pub(crate) name: String,
    /// As the client sent them: usually a JSON object, but `max_tokens` may have cut it off.
    pub(crate) arguments: String,
}

impl Role {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::System => "system",
            Self::Developer => "developer",
            Self::User => "user",
            Self::Assistant => "assistant",
            Self::Tool => "tool",
        }
    }
}

impl Message {
    pub(crate) fn new(role: Role, content: impl Into<String>) -> Self {
        Self { role, content: Some(content.into()), ..Self::default() }
    }
}
