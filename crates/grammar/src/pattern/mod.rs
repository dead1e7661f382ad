//! Turns a schema's `pattern` into plain regular expressions, which are all that llguidance takes.
//!
//! Clients write patterns for JavaScript or Python, and zod's and pydantic's own have lookarounds. Those add no power
//! to a regular expression, so a pattern with one is made into an automaton, and that into a pattern without.

mod automaton;
mod dialect;
mod print;
#[cfg(test)]
mod tests;

use regex_syntax::hir::{Hir, HirKind, Look};

use self::automaton::Dfa;
use self::dialect::Lookaround;
use crate::limits::{PATTERN_BYTES_MAX, ignores_case};

/// Why a pattern cannot be enforced. It completes "it has".
pub(crate) type Obstacle = &'static str;

const TOO_COMPLEX: Obstacle = "too many states once its lookarounds are resolved";
const UNREADABLE: Obstacle = "syntax that is not understood";

/// The steps of work that are left for a schema's patterns.
pub(crate) struct Fuel(usize);

impl Default for Fuel {
    /// About 50 ms.
    fn default() -> Self {
        Self(20_000_000)
    }
}

impl Fuel {
    fn burn(&mut self, steps: usize) -> Result<(), Obstacle> {
        self.0 = self.0.saturating_sub(steps);
        if self.0 == 0 { Err(TOO_COMPLEX) } else { Ok(()) }
    }
}

/// Patterns that a string matches all of exactly if it matches `pattern`. Each may fail on its own.
pub(crate) fn conjuncts(pattern: &str, fuel: &mut Fuel) -> Vec<Result<String, Obstacle>> {
    match parse(pattern) {
        Ok((text, None)) => vec![Ok(text)],
        Ok((_, Some(hir))) => split(hir).iter().map(|part| plain(part, fuel)).collect(),
        Err(obstacle) => vec![Err(obstacle)],
    }
}

/// One pattern for the strings that match all of some plain ones.
pub(crate) fn intersection(patterns: &[String], fuel: &mut Fuel) -> Result<String, Obstacle> {
    if let [only] = patterns {
        return Ok(only.clone());
    }
    let lookaheads: String = patterns.iter().map(|pattern| format!(r"(?=[\s\S]*(?:{pattern}))")).collect();
    match parse(&format!("^{lookaheads}"))? {
        (text, None) => Ok(text),
        (_, Some(hir)) => plain(&hir, fuel),
    }
}

/// The pattern in Rust's syntax, and its tree if llguidance cannot take it as it is.
fn parse(pattern: &str) -> Result<(String, Option<Hir>), Obstacle> {
    if pattern.len() > PATTERN_BYTES_MAX {
        return Err("more than 8 KiB");
    }
    let text = dialect::to_rust(pattern)?;
    if ignores_case(&text) {
        // Folding the case of a class can take long, so that is left to the compiler, which has a deadline.
        regex_syntax::ast::parse::Parser::new().parse(&text).map_err(|_| UNREADABLE)?;
        if text.contains("(?P<") || text.contains("(?-u:") {
            return Err("a lookaround together with the flag `i`");
        }
        return Ok((text, None));
    }
    let hir = regex_syntax::parse(&text).map_err(|_| UNREADABLE)?;
    let needs_work = !is_plain(&hir, true, true);
    Ok((text, needs_work.then_some(hir)))
}

/// Whether its only assertions are `^` at the very start and `$` at the very end.
fn is_plain(hir: &Hir, at_start: bool, at_end: bool) -> bool {
    match hir.kind() {
        HirKind::Empty | HirKind::Literal(_) | HirKind::Class(_) => true,
        HirKind::Look(look) => (*look == Look::Start && at_start) || (*look == Look::End && at_end),
        HirKind::Repetition(repetition) => is_plain(&repetition.sub, false, false),
        HirKind::Capture(group) => Lookaround::of(hir).is_none() && is_plain(&group.sub, at_start, at_end),
        HirKind::Alternation(branches) => branches.iter().all(|branch| is_plain(branch, at_start, at_end)),
        HirKind::Concat(items) => {
            let last = items.len() - 1;
            items.iter().enumerate().all(|(at, item)| is_plain(item, at_start && at == 0, at_end && at == last))
        }
    }
}

/// Sets apart each lookahead that is a fixed distance from the start. That saves multiplying their states together.
fn split(hir: Hir) -> Vec<Hir> {
    let items = match hir.kind() {
        HirKind::Concat(items) if *items[0].kind() == HirKind::Look(Look::Start) => items,
        _ => return vec![hir],
    };
    let (mut parts, mut rest, mut is_fixed) = (Vec::new(), Vec::new(), true);
    for item in items {
        let after_rest = |last: &Hir| Hir::concat([rest.as_slice(), std::slice::from_ref(last)].concat());
        match Lookaround::of(item) {
            Some((Lookaround { behind: false, negated: false }, body)) if is_fixed => parts.push(after_rest(body)),
            Some((Lookaround { behind: false, negated: true }, _)) if is_fixed => parts.push(after_rest(item)),
            _ => {
                let properties = item.properties();
                is_fixed &= properties.minimum_len() == properties.maximum_len() && is_plain(item, true, true);
                rest.push(item.clone());
            }
        }
    }
    parts.insert(0, Hir::concat(rest));
    parts
}

fn plain(hir: &Hir, fuel: &mut Fuel) -> Result<String, Obstacle> {
    let text = if is_plain(hir, true, true) { hir.to_string() } else { print::pattern(&Dfa::new(hir, fuel)?, fuel)? };
    // Parsing it again shows that it does not nest too deeply.
    if text.len() > PATTERN_BYTES_MAX || regex_syntax::ast::parse::Parser::new().parse(&text).is_err() {
        return Err(TOO_COMPLEX);
    }
    Ok(text)
}
