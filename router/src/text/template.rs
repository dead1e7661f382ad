//! Renders a conversation with the checkpoint's chat template, as transformers does.

use std::path::Path;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, Error};
use serde_json::{Map, Value};

use super::{TextError, python, read, token_name, unusable};
use crate::StartError;

/// Instructions that one rendering may run: a fraction of a second, and ample for thousands of messages.
const FUEL: u64 = 10_000_000;
/// With no file extension, nothing is escaped.
const NAME: &str = "chat_template";

pub(crate) struct Template {
    environment: Environment<'static>,
    /// `bos_token` and its like, and the variables that transformers always defines.
    variables: Map<String, Value>,
    knows_developer: bool,
}

impl Template {
    pub(super) fn load(
        folder: &Path,
        settings: &Map<String, Value>,
        model_type: &str,
    ) -> Result<Option<Self>, StartError> {
        let file = folder.join("chat_template.jinja");
        let (source, path) = if let Some(source) = read(&file)? {
            (source, file)
        } else if let Some(source) = settings.get("chat_template").and_then(default_source) {
            (source.to_owned(), folder.join("tokenizer_config.json"))
        } else if model_type == "deepseek_v32" {
            (include_str!("deepseek_v32.jinja").to_owned(), file)
        } else {
            return Ok(None);
        };
        Self::new(&source, settings).map(Some).map_err(|error| unusable(&path, error))
    }

    fn new(source: &str, settings: &Map<String, Value>) -> Result<Self, Error> {
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_fuel(Some(FUEL));
        // Debug output would quote the messages.
        environment.set_debug(false);
        python::install(&mut environment);
        environment.add_template_owned(NAME, without_generation_tags(&source.replace("\r\n", "\n")))?;

        let tokens = settings.iter().filter(|(name, _)| name.ends_with("_token"));
        let tokens = tokens.filter_map(|(name, token)| Some((name.clone(), token_name(token)?.into())));
        let variables = tokens.chain(["tools", "documents"].map(|name| (name.into(), Value::Null))).collect();
        let knows_developer = source.contains("'developer'") || source.contains("\"developer\"");
        Ok(Self { environment, variables, knows_developer })
    }

    /// Whether `developer` is a role of its own here, and not OpenAI's newer name for `system`.
    pub(crate) fn knows_developer(&self) -> bool {
        self.knows_developer
    }

    /// `variables` has `messages`, `add_generation_prompt` and whatever else the client passed.
    pub(crate) fn render(&self, variables: Map<String, Value>) -> Result<String, TextError> {
        let mut context = self.variables.clone();
        context.extend(variables);
        let rendered = self.environment.get_template(NAME).and_then(|template| template.render(Serde(&context)));
        rendered.map_err(|error| TextError::Template(error.to_string()))
    }
}

/// The setting is one template, or a list of named ones.
fn default_source(setting: &Value) -> Option<&str> {
    match setting {
        Value::Array(named) => named.iter().find(|entry| entry["name"] == "default")?["template"].as_str(),
        single => single.as_str(),
    }
}

/// `{% generation %}` marks the assistant's words for training. A block that always runs trims whitespace alike.
fn without_generation_tags(source: &str) -> String {
    let rewrite = |text: &str| {
        let tag = text.split_once("%}").map(|(tag, _)| tag.trim_matches(['-', '+']).trim());
        match tag {
            Some("generation") => text.replacen("generation", "if true", 1),
            Some("endgeneration") => text.replacen("endgeneration", "endif", 1),
            _ => text.to_owned(),
        }
    };
    source.split_inclusive("{%").map(rewrite).collect()
}
