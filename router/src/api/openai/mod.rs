//! OpenAI's chat and text completions, with vLLM's and SGLang's extensions.

mod reply;

use serde_json::Value;

use self::reply::{Reply, Route};
use super::chat::Chat;
use super::error::ApiError;
use super::fields::Fields;
use super::generate::{Incoming, Received};
use super::history::History;
use super::options::{Options, Reports, TOP_LOGPROBS_MAX};
use super::prompts::{Generation, PromptReader};
use super::tools::{self, ToolChoice, Tools};
use super::{Answer, embeds, structure, unsupported};
use crate::parsers::Tool;

/// OpenAI's default for a completion. A chat's answer may fill the context.
const COMPLETION_TOKENS: usize = 16;

pub(super) async fn complete_chat(Received(incoming, body): Received) -> Answer {
    incoming.generate(body, Vec::new(), read_chat_completion).await
}

pub(super) async fn complete_text(Received(incoming, body): Received) -> Answer {
    incoming.generate(body, Vec::new(), read_text_completion).await
}

fn read_text_completion(incoming: &Incoming, request: &Fields) -> Result<(Generation, Reply), ApiError> {
    unsupported::refuse_these(request, &["tools", "input_embeds"])?;
    let logprobs = match request.get("logprobs") {
        // A chat's spelling, which vLLM takes as a number.
        Some(Value::Bool(wanted)) => wanted.then_some(1),
        _ => request.integer("logprobs", 0..=TOP_LOGPROBS_MAX)?,
    };
    let reports = Reports {
        logprobs,
        prompt_logprobs: request.integer("prompt_logprobs", 0..=TOP_LOGPROBS_MAX)?,
        echo: request.flag("echo")?.unwrap_or(false),
    };
    let options = Options::read(incoming, request, request, reports)?;
    let grammar = structure::grammar(request)?;
    let add_special_tokens = request.flag("add_special_tokens")?.unwrap_or(true);
    // As in vLLM, embeddings come first. OpenAI's clients insist on a `prompt`, so theirs is then empty.
    let (mut prompts, prompt) = match embeds::given(request, "prompt_embeds") {
        Some(given) => (
            embeds::read(incoming, &options, "prompt_embeds", given, COMPLETION_TOKENS)?,
            embeds::given(request, "prompt"),
        ),
        None => (Vec::new(), Some(request.get("prompt").ok_or_else(|| request.missing("prompt"))?)),
    };
    if let Some(prompt) = prompt {
        let reader = PromptReader::new(&incoming.service, "prompt");
        prompts.extend(reader.raw(&options, prompt, add_special_tokens, COMPLETION_TOKENS)?);
        options.check_prompt_count("prompt", prompts.len())?;
    }
    let generation = Generation::new(options, prompts, grammar);
    let reply = Reply::new(Route::Completion, incoming, request, &generation)?;
    Ok((generation, reply))
}

fn read_chat_completion(incoming: &Incoming, request: &Fields) -> Result<(Generation, Reply), ApiError> {
    unsupported::refuse_these(request, &["echo", "input_ids", "prompt_embeds", "input_embeds"])?;
    let logprobs = match (request.flag("logprobs")?, request.integer("top_logprobs", 0..=TOP_LOGPROBS_MAX)?) {
        (Some(true), top) => Some(top.unwrap_or(0)),
        (_, None | Some(0)) => None,
        _ => return Err(ApiError::field("top_logprobs", "needs `logprobs` to be true")),
    };
    let prompt_logprobs = request.integer("prompt_logprobs", 0..=TOP_LOGPROBS_MAX)?;
    let options = Options::read(incoming, request, request, Reports { logprobs, prompt_logprobs, echo: false })?;
    let chat = Chat { form: structure::read(request)?, ..read_chat(incoming, request)? };
    let generation = chat.into_generation(incoming, options)?;
    let reply = Reply::new(Route::Chat, incoming, request, &generation)?;
    Ok((generation, reply))
}

/// All that decides a chat's prompt.
pub(super) fn read_chat(incoming: &Incoming, request: &Fields) -> Result<Chat, ApiError> {
    let offered = tools::listed(request)?.iter().map(tool).collect::<Result<_, _>>()?;
    let name_of = |choice: &Value| Some(choice.get("function").unwrap_or(choice)["name"].as_str()?.to_owned());
    let parallel = request.flag("parallel_tool_calls")?.unwrap_or(true);
    let tools = Tools::new(offered, ToolChoice::read(request, name_of)?, parallel)?;
    let mut history = History::new(&incoming.service.model, false);
    history.read_all(request)?;
    Chat::new(request, "messages", history.finish("messages")?, tools)
}

/// The template gets the function with whatever fields the client gave it, as in transformers.
fn tool(tool: &Fields) -> Result<Tool, ApiError> {
    if let Some(kind) = tool.text("type")?.filter(|&kind| kind != "function") {
        return Err(tools::unsupported(tool, kind));
    }
    let function = tool.object("function")?.ok_or_else(|| tool.missing("function"))?;
    function.object("parameters")?;
    function.flag("strict")?;
    Ok(Tool { name: tools::name(&function)?.to_owned(), function: function.copy().into() })
}
