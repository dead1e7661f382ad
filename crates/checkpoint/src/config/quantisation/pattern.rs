//! The ways in which quantisers name modules, such as `model.layers.0.mlp.up_proj`.

use std::collections::HashSet;

use fancy_regex::Regex;

use crate::Error;
use crate::fields::Fields;

/// What a multimodal model puts before the names of its text model. Lists are written both with it and without.
const WRAPPER: &str = "language_model.";

#[derive(Clone, Debug)]
pub(super) enum Pattern {
    /// Modules with one of these runs of whole components in their name. A list may have thousands.
    Names(HashSet<String>),
    /// The pieces of a name, between which a `*` stood for any text.
    Glob(Vec<String>),
    Regex(Regex),
    All,
}

/// A module's name, in the forms that patterns look at.
pub(super) struct Module<'a> {
    /// With and without the wrapper.
    spellings: Vec<&'a str>,
    /// Every run of whole components.
    runs: Vec<&'a str>,
}

impl<'a> Module<'a> {
    pub(super) fn new(name: &'a str) -> Self {
        let ends = Vec::from_iter(name.match_indices('.').map(|(at, _)| at).chain([name.len()]));
        let (mut runs, mut start) = (Vec::new(), 0);
        for (index, first_end) in ends.iter().enumerate() {
            runs.extend(ends[index..].iter().map(|&end| &name[start..end]));
            start = first_end + 1;
        }
        Self { spellings: [name].into_iter().chain(name.strip_prefix(WRAPPER)).collect(), runs }
    }
}

impl Pattern {
    pub(super) fn names<'a>(names: impl IntoIterator<Item = &'a str>) -> Self {
        Self::Names(names.into_iter().map(str::to_owned).collect())
    }

    /// As in Python's `re.match`, it holds from the start of a name.
    pub(super) fn regex(settings: Fields, key: &str, entry: &str, expression: &str) -> Result<Self, Error> {
        Regex::new(&format!("^(?:{expression})"))
            .map(Self::Regex)
            .map_err(|cause| settings.error(format!("{key} has {entry}, which is not a regular expression: {cause}")))
    }

    /// The entries of a list of modules.
    pub(super) fn list(settings: Fields, key: &str) -> Result<Vec<Self>, Error> {
        Self::of(settings, key, settings.texts(key)?.unwrap_or_default())
    }

    pub(super) fn of(settings: Fields, key: &str, entries: Vec<&str>) -> Result<Vec<Self>, Error> {
        let (mut names, mut patterns) = (Vec::new(), Vec::new());
        for entry in entries {
            match entry.strip_prefix("re:") {
                Some(expression) => patterns.push(Self::regex(settings, key, entry, expression)?),
                None if entry == "Linear" => patterns.push(Self::All),
                None if entry.contains('*') => patterns.push(Self::Glob(entry.split('*').map(str::to_owned).collect())),
                None => names.push(entry),
            }
        }
        patterns.insert(0, Self::names(names));
        Ok(patterns)
    }

    pub(super) fn matches(&self, module: &Module) -> bool {
        match self {
            Self::Names(names) => module.runs.iter().any(|&run| names.contains(run)),
            Self::Glob(pieces) => module.spellings.iter().any(|name| glob_matches(pieces, name)),
            Self::Regex(regex) => module.spellings.iter().any(|name| regex.is_match(name).unwrap_or(false)),
            Self::All => true,
        }
    }
}

/// Whether the pieces spell `name`, or a module that holds it.
fn glob_matches(pieces: &[String], name: &str) -> bool {
    let [first, middle @ .., last] = pieces else { return false };
    let Some(mut rest) = name.strip_prefix(first.as_str()) else { return false };
    for piece in middle {
        let Some((_, after)) = rest.split_once(piece.as_str()) else { return false };
        rest = after;
    }
    rest.ends_with(last.as_str()) || rest.contains(&format!("{last}."))
}
