//! Writes docs/flags.md from the parser, and holds the file to it.

use std::fmt::Write;

use clap::{Arg, Command, CommandFactory};

use super::Cli;

const HEAD: &str = "# Commands and flags

<!-- Generated from the code. After changing a flag, run: UPDATE_DOCS=1 cargo test --bin baton flags_page -->

Every flag can also be set in the environment: `--max-model-len` is `BATON_MAX_MODEL_LEN`. A time is in seconds, or has the unit
`ms`, `s` or `m`. In a length, `8k` is 8,000 and `8K` is 8,192. A flag is listed once, under all the commands that take it.

| Command | Does |
|---|---|
";

/// The commands that do something, such as `cache clear`, by their whole names.
fn leaves(command: &Command, prefix: &str) -> Vec<(String, Command)> {
    let mut all = Vec::new();
    for sub in command.get_subcommands().filter(|sub| !sub.is_hide_set()) {
        let name = format!("{prefix}{}", sub.get_name());
        if sub.has_subcommands() {
            all.extend(leaves(sub, &format!("{name} ")));
        } else {
            all.push((name, sub.clone()));
        }
    }
    all
}

fn value(arg: &Arg) -> String {
    let choices: Vec<_> =
        arg.get_possible_values().iter().filter(|it| !it.is_hide_set()).map(|it| it.get_name().to_owned()).collect();
    match arg.get_value_names() {
        _ if !choices.is_empty() && choices != ["true", "false"] => choices.join("|"),
        Some(names) => names[0].to_string(),
        None => arg.get_id().as_str().to_uppercase(),
    }
}

fn row(arg: &Arg, long: &str) -> String {
    let (mut flag, mut default) = (format!("`--{long}`"), String::new());
    if arg.get_action().takes_values() {
        flag = format!("`--{long} {}`", value(arg));
        if let Some(value) = arg.get_default_values().first() {
            default = format!("`{}`", value.display());
        }
    }
    for alias in arg.get_all_aliases().unwrap_or_default() {
        write!(flag, ", `--{alias}`").unwrap();
    }
    let mut help = arg.get_help().map(ToString::to_string).unwrap_or_default();
    if let Some((meaning, described)) = help.clone().split_once(" [default: ") {
        (help, default) = (meaning.into(), described.trim_end_matches(']').into());
    }
    table_row(&[flag, default, help])
}

fn table_row(cells: &[String]) -> String {
    let cells: Vec<_> = cells.iter().map(|cell| cell.replace('|', "\\|")).collect();
    format!("| {} |\n", cells.join(" | "))
}

fn rows(command: &Command) -> Vec<String> {
    let shown = command.get_arguments().filter(|arg| !arg.is_hide_set());
    shown.filter_map(|arg| Some(row(arg, arg.get_long()?))).collect()
}

fn page() -> String {
    let (root, mut page) = (Cli::command(), HEAD.to_owned());
    let commands = leaves(&root, "");
    for (name, command) in &commands {
        let operands: String = command.get_positionals().map(|arg| format!(" {}", value(arg))).collect();
        page += &table_row(&[format!("`baton {name}{operands}`"), command.get_about().unwrap().to_string()]);
    }

    let mut sections = vec![("Every command".to_owned(), rows(&root))];
    let flags: Vec<_> = commands.iter().map(|(name, command)| (name.as_str(), rows(command))).collect();
    for row in flags.iter().flat_map(|(_, rows)| rows) {
        let takers: Vec<_> = flags.iter().filter(|(_, rows)| rows.contains(row)).map(|(name, _)| *name).collect();
        let title = format!("baton {}", takers.join(", "));
        match sections.iter_mut().find(|section| section.0 == title) {
            Some((_, rows)) if rows.contains(row) => {}
            Some((_, rows)) => rows.push(row.clone()),
            None => sections.push((title, vec![row.clone()])),
        }
    }
    for (title, rows) in sections {
        write!(page, "\n## {title}\n\n| Flag | Default | Meaning |\n|---|---|---|\n{}", rows.concat()).unwrap();
    }
    page
}

#[test]
fn the_flags_page_is_what_the_parser_says() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/flags.md");
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(path, page()).unwrap();
    }
    let is_current = std::fs::read_to_string(path).unwrap() == page();
    assert!(is_current, "docs/flags.md is out of date: run `UPDATE_DOCS=1 cargo test --bin baton flags_page`");
}
