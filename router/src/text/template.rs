//! Renders a conversation with the checkpoint's chat template, as transformers does.

use std::collections::HashSet;
use std::io;
use std::path::Path;
use std::sync::Arc;

use minijinja::machinery::{Instruction, get_compiled_template};
use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, Error, ErrorKind};
use serde_json::{Map, Value, json};

use super::escape::{ControlTokens, IMAGE};
use super::probe::Abilities;
use super::{TextError, deepseek, python, read, read_object, token_name, unusable};
use crate::StartError;

/// Instructions that one rendering may run: a fraction of a second, and ample for thousands of messages.
const FUEL: u64 = 10_000_000;
/// A template may repeat a client's text for each message. This is twice what a million tokens of context allow.
pub(super) const OUTPUT_BYTES_MAX: usize = 16 << 20;
/// With no file extension, nothing is escaped.
const NAME: &str = "chat_template";

pub(crate) struct Template {
    environment: Environment<'static>,
    /// `bos_token` and its like, and the variables that transformers always defines.
    variables: Map<String, Value>,
    pub(crate) source: String,
    /// The variables that it takes from outside.
    reads: HashSet<String>,
    abilities: Abilities,
    /// It shows text only as a list of parts, as some models that take images do.
    needs_parts: bool,
}

/// Some checkpoints have a second template, for chats with tools.
#[derive(Default)]
pub(super) struct Templates {
    pub(super) default: Option<Template>,
    pub(super) tool_use: Option<Template>,
}

impl Templates {
    /// `given` is the user's own: a file, or a template itself.
    pub(super) fn load(
        given: Option<&str>,
        folder: &Path,
        settings: &Map<String, Value>,
        model_type: &str,
    ) -> Result<Self, StartError> {
        let compile = |source: &str, path: &Path| {
            Template::new(source, settings, Map::new()).map_err(|error| unusable(path, error))
        };
        let only = |template| Ok(Self { default: Some(template), tool_use: None });
        if let Some(source) = given.filter(|given| given.contains("{{") || given.contains("{%")) {
            return only(compile(source, Path::new("--chat-template"))?);
        }
        if let Some(path) = given.map(Path::new) {
            let source =
                read(path)?.ok_or_else(|| unusable(path, "--chat-template names a file that does not exist"))?;
            return only(compile(&source, path)?);
        }

        // As in transformers, files win over the settings.
        let in_file = |name: &str| {
            let path = folder.join(name);
            read(&path)?.map(|source| compile(&source, &path)).transpose()
        };
        let tool_use = in_file("additional_chat_templates/tool_use.jinja")?;
        for name in ["chat_template.jinja", "additional_chat_templates/default.jinja"] {
            if let Some(default) = in_file(name)? {
                return Ok(Self { default: Some(default), tool_use });
            }
        }
        if let Some(template) = deepseek::from_encoder(folder)? {
            return only(template);
        }
        // Checkpoints that take images keep theirs in a file of its own.
        let processor = folder.join("chat_template.json");
        for (holder, path) in [(settings, folder.join("tokenizer_config.json")), (&read_object(&processor)?, processor)]
        {
            let listed = |name| {
                let source = holder.get("chat_template").and_then(|setting| named_source(setting, name));
                source.map(|source| compile(source, &path)).transpose()
            };
            if let Some(default) = listed("default")? {
                return Ok(Self { default: Some(default), tool_use: tool_use.or(listed("tool_use")?) });
            }
        }
        Ok(Self { default: deepseek::without_encoder(folder, model_type)?, tool_use })
    }

    pub(super) fn all(&self) -> Vec<&Template> {
        self.default.iter().chain(&self.tool_use).collect()
    }

    /// Has whatever the templates parse out of a client's text escaped too.
    pub(super) fn escape_with(&mut self, control: &Arc<ControlTokens>) {
        for template in self.default.iter_mut().chain(&mut self.tool_use) {
            python::install_from_json(&mut template.environment, control.clone());
        }
    }
}

impl Template {
    /// It is always given the `constants`, and the special tokens that the `settings` name.
    pub(super) fn new(
        source: &str,
        settings: &Map<String, Value>,
        constants: Map<String, Value>,
    ) -> Result<Self, Error> {
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_fuel(Some(FUEL));
        // Debug output would quote the messages.
        environment.set_debug(false);
        python::install(&mut environment);
        environment.add_template_owned(NAME, without_generation_tags(&source.replace("\r\n", "\n")))?;

        let tokens = settings.iter().filter(|(name, _)| name.ends_with("_token"));
        let tokens = tokens.filter_map(|(name, token)| Some((name.clone(), token_name(token)?.into())));
        let variables = tokens.chain(["tools", "documents"].map(|name| (name.into(), Value::Null)));
        let variables = variables.chain(constants).collect();
        check_filters(&environment)?;
        let reads = environment.get_template(NAME)?.undeclared_variables(false);
        let mut template = Self {
            environment,
            variables,
            source: source.to_owned(),
            reads,
            abilities: Abilities::ALL,
            needs_parts: false,
        };
        template.needs_parts = Abilities::needs_parts(&template);
        template.abilities = Abilities::of(&template);
        Ok(template)
    }

    pub(super) fn abilities(&self) -> Abilities {
        self.abilities
    }

    pub(crate) fn reads(&self, variable: &str) -> bool {
        self.reads.contains(variable)
    }

    pub(crate) fn mentions(&self, text: &str) -> bool {
        self.source.contains(text)
    }

    pub(crate) fn knows_role(&self, role: &str) -> bool {
        self.mentions(&format!("'{role}'")) || self.mentions(&format!("\"{role}\""))
    }

    /// `variables` has `messages`, `add_generation_prompt` and whatever else the client passed.
    pub(crate) fn render(&self, variables: Map<String, Value>) -> Result<String, TextError> {
        let mut context = self.variables.clone();
        context.extend(variables);
        for message in context.get_mut("messages").and_then(Value::as_array_mut).into_iter().flatten() {
            if let Some(text) = message["content"].as_str().filter(|text| self.needs_parts || text.contains(IMAGE)) {
                message["content"] = parts(text);
            }
        }
        let (context, mut output) = (python::to_value(&context.into()), LimitedOutput::default());
        let template = self.environment.get_template(NAME);
        let rendered = template.and_then(|template| template.render_captured_to(context, &mut output).map(drop));
        match rendered {
            Ok(()) => Ok(String::from_utf8_lossy(&output.bytes).into_owned()),
            Err(_) if output.wanted > OUTPUT_BYTES_MAX => {
                Err(TextError::TooLong { bytes: output.wanted, limit: OUTPUT_BYTES_MAX })
            }
            Err(error) => Err(TextError::Template(error.to_string())),
        }
    }
}

/// A message's content as transformers has it where there are images.
fn parts(text: &str) -> Value {
    let mut parts = Vec::new();
    for (index, piece) in text.split(IMAGE).enumerate() {
        if index > 0 {
            parts.push(json!({"type": "image"}));
        }
        if !piece.is_empty() || text.is_empty() {
            parts.push(json!({"type": "text", "text": piece}));
        }
    }
    parts.into()
}

/// What a template has written, up to the limit.
#[derive(Default)]
struct LimitedOutput {
    bytes: Vec<u8>,
    wanted: usize,
}

impl io::Write for LimitedOutput {
    fn write(&mut self, more: &[u8]) -> io::Result<usize> {
        self.wanted += more.len();
        if self.wanted > OUTPUT_BYTES_MAX { Err(io::ErrorKind::FileTooLarge.into()) } else { self.bytes.write(more) }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A filter or test is looked up only when it runs, which may be days later, in a branch that few chats reach.
fn check_filters(environment: &Environment) -> Result<(), Error> {
    let template = environment.get_template(NAME)?;
    let instructions = &get_compiled_template(&template).instructions;
    for instruction in (0..).map_while(|index| instructions.get(index)) {
        let probe = match instruction {
            Instruction::ApplyFilter(name, ..) => format!("{{{{ none | {name} }}}}"),
            Instruction::PerformTest(name, ..) => format!("{{{{ none is {name} }}}}"),
            _ => continue,
        };
        if let Err(error) = environment.render_str(&probe, ())
            && let kind @ (ErrorKind::UnknownFilter | ErrorKind::UnknownTest) = error.kind()
        {
            let detail = error.detail().unwrap_or_default();
            return Err(Error::new(kind, format!("{detail}; give a --chat-template that does without it")));
        }
    }
    Ok(())
}

/// The setting is one template, or a list of named ones.
fn named_source<'a>(setting: &'a Value, name: &str) -> Option<&'a str> {
    match setting {
        Value::Array(named) => named.iter().find(|entry| entry["name"] == name)?["template"].as_str(),
        single => single.as_str().filter(|_| name == "default"),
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
