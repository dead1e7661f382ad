//! From the words of a command line to flags: other servers' spellings first, then `--config`, then the environment.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;

use clap::builder::BoolishValueParser;
use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Command, CommandFactory, Error};

use super::foreign::{self, SHORT_NAMES, Treatment};
use super::{Cli, config};

/// The commands that stand in for `vllm serve`.
const SERVERS: [&str; 5] = ["up", "router", "prefill", "decode", "encode"];

pub(crate) struct Parsed {
    pub matches: ArgMatches,
    /// Other servers' flags that were given, and change nothing here.
    pub ignored: Vec<String>,
}

/// The parser, with every flag also read from its variable.
pub(crate) fn command() -> Command {
    fn with_variables(command: Command) -> Command {
        let with_variable = |arg: Arg| match arg.get_long().map(variable) {
            None => arg,
            Some(name) if is_switch(&arg) => arg.env(name).hide_env(true).value_parser(BoolishValueParser::new()),
            Some(name) => arg.env(name).hide_env(true),
        };
        command
            .mut_args(with_variable)
            .mut_subcommands(with_variables)
            .after_help("Every flag can also be set in the environment: --max-model-len is BATON_MAX_MODEL_LEN.")
    }
    with_variables(Cli::command())
}

/// The environment variable that stands for a flag.
pub(crate) fn variable(flag: &str) -> String {
    format!("BATON_{}", flag.to_uppercase().replace('-', "_"))
}

pub(crate) fn parse(words: impl IntoIterator<Item = OsString>) -> Result<Parsed, Error> {
    let mut words: Vec<OsString> = words.into_iter().collect();
    for word in words.iter_mut().take_while(|word| *word != "--") {
        *word = with_dashes(word);
    }
    let (mut all, mut ignored) = (Cli::command(), Vec::new());
    all.build();
    // Only the log's flags can come before the command, and none of their values is a command's name.
    let position = (1..words.len()).find(|&index| all.find_subcommand(&words[index]).is_some());
    let own = position.and_then(|index| all.find_subcommand(&words[index]));
    let (Some(position), Some(own)) = (position, own.filter(|own| SERVERS.contains(&own.get_name()))) else {
        return Ok(Parsed { matches: with_environment(command(), &words)?, ignored });
    };

    let given = words.split_off(position + 1);
    let given = translate(own, given, &mut ignored)?;
    let typed = Cli::command().try_get_matches_from([&words[..], &given].concat());
    // A mistake among the typed flags is reported below.
    if let Ok(typed) = &typed {
        words.extend(translate(own, from_config(own, innermost(typed))?, &mut ignored)?);
    }
    words.extend(given);

    let mut parser = command();
    // Whoever moves from `vllm serve` with a key in the environment must not end up serving without one.
    if words[position] == "serve" && env::var_os(variable("api-key")).is_none() {
        parser = parser.mut_subcommand("up", |up| up.mut_arg("api_key", |key| key.env("VLLM_API_KEY")));
    }
    let matches = with_environment(parser, &words)?;
    if own.get_name() == "up" {
        check_model_position(innermost(&matches))?;
    }
    Ok(Parsed { matches, ignored })
}

/// `--max_model_len=1_000` becomes `--max-model-len=1_000`.
fn with_dashes(word: &OsString) -> OsString {
    match word.to_str().filter(|word| word.starts_with("--")) {
        Some(word) => {
            let (name, value) = word.split_at(word.find('=').unwrap_or(word.len()));
            (name.replace('_', "-") + value).into()
        }
        None => word.clone(),
    }
}

/// Drops other servers' flags that change nothing here, and refuses the rest of them with advice.
fn translate(own: &Command, words: Vec<OsString>, ignored: &mut Vec<String>) -> Result<Vec<OsString>, Error> {
    let (mut words, mut kept) = (words.into_iter().peekable(), Vec::new());
    while let Some(word) = words.next() {
        if word == "--" {
            kept.push(word);
            kept.extend(words);
            break;
        }
        let text = word.to_str().unwrap_or_default();
        let (flag, attached) = text.split_once('=').map_or((text, None), |(flag, value)| (flag, Some(value)));
        let long = SHORT_NAMES.iter().find(|(short, _)| *short == flag).map(|(_, long)| *long);
        let Some(name) = long.or(flag.strip_prefix("--")) else {
            kept.push(word);
            continue;
        };
        let next = words.peek().and_then(|next| next.to_str()).filter(|next| !next.starts_with("--"));
        let value = attached.or(next).map(String::from);
        let own_arg = find(own, name);
        // These are vLLM's ways to ask for the default.
        let is_default = own_arg.is_some_and(|arg| arg.get_id() == "max_model_len")
            && matches!(value.as_deref(), Some("auto" | "-1"));
        let treatment = match own_arg {
            Some(_) if is_default => Some(Treatment::IgnoreValue),
            Some(_) => None,
            None => treatment_of(own, name),
        };
        let takes_value = match treatment {
            None => {
                kept.push(attached.map_or(format!("--{name}"), |value| format!("--{name}={value}")).into());
                continue;
            }
            Some(Treatment::IgnoreSwitch) => false,
            Some(Treatment::IgnoreValue) => true,
            Some(Treatment::IgnoreOnly(harmless, advice)) => match &value {
                Some(value) if harmless.contains(&value.as_str()) => true,
                Some(value) => return Err(refusal(format!("--{name} {value} is not supported: {advice}"))),
                None => return Err(refusal(format!("--{name} needs a value"))),
            },
            Some(Treatment::Refuse(advice)) => return Err(refusal(format!("--{name} is not supported: {advice}"))),
        };
        if takes_value && attached.is_none() && value.is_some() {
            words.next();
            // Lists are of sizes. Any other word may be the model.
            while words.next_if(|next| next.to_str().is_some_and(|next| next.parse::<u32>().is_ok())).is_some() {}
        }
        ignored.push(flag.to_owned());
    }
    Ok(kept)
}

fn treatment_of(own: &Command, name: &str) -> Option<Treatment> {
    // vLLM sets one field of a JSON flag as `--compilation-config.level`.
    let name = name.split('.').next().unwrap_or(name);
    if let Some(treatment) = foreign::treatment(name) {
        return Some(treatment);
    }
    // Each of its switches also has a `--no-` form, which asks for what Baton does without the switch.
    let positive = name.strip_prefix("no-")?;
    let is_known = find(own, positive).is_some_and(is_switch) || foreign::treatment(positive).is_some();
    is_known.then_some(Treatment::IgnoreSwitch)
}

/// The words for what the file sets and the command line does not.
fn from_config(own: &Command, typed: &ArgMatches) -> Result<Vec<OsString>, Error> {
    let path = typed.get_one::<PathBuf>("config").cloned().or(env::var_os(variable("config")).map(PathBuf::from));
    // A supervisor has read the file already, and passes on what concerns each child.
    let Some(path) = path.filter(|_| !typed.get_flag("supervised")) else { return Ok(Vec::new()) };
    let entries = config::read(&path);
    let entries = entries.map_err(|error| refusal(format!("cannot use --config {}: {error}", path.display())))?;
    let mut words = Vec::new();
    for (name, entry_words) in entries {
        let id = find(own, &name).or(find(own, &format!("no-{name}"))).map(|arg| arg.get_id().as_str());
        match id {
            Some("model") if own.get_name() == "up" && is_typed(typed, "model_operand") => {}
            Some(id) if is_typed(typed, id) => {}
            None if treatment_of(own, &name).is_none() => {
                let (path, command) = (path.display(), own.get_name());
                return Err(refusal(format!("{path} sets `{name}`, which is no flag of `baton {command}`")));
            }
            _ => words.extend(entry_words.into_iter().map(OsString::from)),
        }
    }
    Ok(words)
}

/// Parses, and has an error name the variable if that is where a flag came from.
fn with_environment(parser: Command, words: &[OsString]) -> Result<ArgMatches, Error> {
    let mut error = match parser.try_get_matches_from(words) {
        Ok(matches) => return Ok(matches),
        Err(error) => error,
    };
    let Ok(typed) = Cli::command().ignore_errors(true).try_get_matches_from(words) else { return Err(error) };
    let is_typed_wrongly = Cli::command().try_get_matches_from(words).is_err_and(|alone| alone.kind() == error.kind());
    for kind in [ContextKind::InvalidArg, ContextKind::PriorArg] {
        // Such as `--port <PORT>`.
        let Some(ContextValue::String(usage)) = error.get(kind) else { continue };
        let flag = usage.trim_start_matches('-').split(' ').next().unwrap_or_default();
        let name = variable(flag);
        if !is_typed_wrongly && env::var_os(&name).is_some() && !is_typed(innermost(&typed), &flag.replace('-', "_")) {
            error.insert(kind, ContextValue::String(format!("${name}")));
        }
    }
    Err(error)
}

/// In `baton serve --api-key KEY MODEL`, the model's name would become a second key.
fn check_model_position(up: &ArgMatches) -> Result<(), Error> {
    if is_typed(up, "model_operand") && is_typed(up, "model") {
        return Err(refusal("give the model once, either first or with --model".into()));
    }
    if is_typed(up, "model_operand") || is_typed(up, "model") {
        return Ok(());
    }
    for id in ["api_key", "served_model_name"] {
        if up.get_raw_occurrences(id).into_iter().flatten().any(|values| values.len() > 1) {
            let flag = id.replace('_', "-");
            return Err(refusal(format!("--{flag} takes every word after it; put the model before it, or repeat it")));
        }
    }
    Ok(())
}

fn find<'a>(command: &'a Command, name: &str) -> Option<&'a Arg> {
    let has_name =
        |arg: &&Arg| arg.get_long() == Some(name) || arg.get_all_aliases().is_some_and(|all| all.contains(&name));
    command.get_arguments().find(has_name)
}

fn is_switch(arg: &Arg) -> bool {
    matches!(arg.get_action(), ArgAction::SetTrue)
}

fn is_typed(matches: &ArgMatches, id: &str) -> bool {
    matches.ids().any(|known| known == id) && matches.value_source(id) == Some(ValueSource::CommandLine)
}

fn innermost(matches: &ArgMatches) -> &ArgMatches {
    matches.subcommand().map_or(matches, |(_, inner)| innermost(inner))
}

fn refusal(message: String) -> Error {
    Error::raw(ErrorKind::InvalidValue, message + "\n")
}
