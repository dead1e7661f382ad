//! Rewrites JavaScript's and Python's spelling of a pattern as Rust's. A lookaround becomes a group with a telling name.

use regex_syntax::hir::{Hir, HirKind};

use super::{Obstacle, UNREADABLE};

/// What follows `(?`, and the start of the group's name.
const LOOKAROUNDS: [(&str, &str); 4] = [("=", "ahead"), ("!", "not_ahead"), ("<=", "behind"), ("<!", "not_behind")];

pub(super) struct Lookaround {
    pub behind: bool,
    pub negated: bool,
}

impl Lookaround {
    /// The lookaround that `hir` stands for, and its body.
    pub(super) fn of(hir: &Hir) -> Option<(Self, &Hir)> {
        let HirKind::Capture(group) = hir.kind() else { return None };
        let name = group.name.as_deref()?;
        Some((Self { behind: name.contains("behind"), negated: name.starts_with("not") }, &group.sub))
    }
}

pub(super) fn to_rust(pattern: &str) -> Result<String, Obstacle> {
    let mut rewriter = Rewriter { rest: pattern, out: String::new(), has_flags: false };
    while let Some(c) = rewriter.next() {
        match c {
            '\\' => rewriter.escape(false).map(drop)?,
            '[' => rewriter.class()?,
            '(' if rewriter.eat("?") => rewriter.group()?,
            '{' => rewriter.count(),
            '.' if !rewriter.has_flags => rewriter.out.push_str(r"[^\n\r]"),
            c => rewriter.out.push(c),
        }
    }
    Ok(rewriter.out)
}

struct Rewriter<'a> {
    rest: &'a str,
    out: String,
    has_flags: bool,
}

impl<'a> Rewriter<'a> {
    fn next(&mut self) -> Option<char> {
        let c = self.rest.chars().next()?;
        self.rest = &self.rest[c.len_utf8()..];
        Some(c)
    }

    fn eat(&mut self, prefix: &str) -> bool {
        let Some(rest) = self.rest.strip_prefix(prefix) else { return false };
        self.rest = rest;
        true
    }

    /// Takes all up to `end`, and that too.
    fn until(&mut self, end: char) -> Result<&'a str, Obstacle> {
        let (before, rest) = self.rest.split_once(end).ok_or(UNREADABLE)?;
        self.rest = rest;
        Ok(before)
    }

    fn hex(&mut self, digits: usize) -> Result<u32, Obstacle> {
        let text = if self.eat("{") {
            self.until('}')?
        } else {
            let (text, rest) = self.rest.split_at_checked(digits).ok_or(UNREADABLE)?;
            self.rest = rest;
            text
        };
        u32::from_str_radix(text, 16).map_err(|_| UNREADABLE)
    }

    /// After a backslash. Says whether it stood for a single character.
    fn escape(&mut self, in_class: bool) -> Result<bool, Obstacle> {
        let letter = self.next().ok_or(UNREADABLE)?;
        let class = match letter {
            // JSON Schema follows JavaScript, where these are ASCII.
            'd' => "[0-9]".into(),
            'D' => "[^0-9]".into(),
            'w' => "[0-9A-Za-z_]".into(),
            'W' => "[^0-9A-Za-z_]".into(),
            'b' | 'B' if !in_class => format!(r"(?-u:\{letter})"),
            'p' | 'P' if self.eat("{") => format!(r"\{letter}{{{}}}", self.until('}')?),
            'p' | 'P' | 's' | 'S' | 'A' | 'z' => format!(r"\{letter}"),
            'Z' => r"\z".into(),
            '1'..='9' | 'k' => return Err("a backreference"),
            _ => {
                let code = self.code_point(letter)?;
                self.out.push_str(&format!(r"\x{{{code:x}}}"));
                return Ok(true);
            }
        };
        self.out.push_str(&class);
        Ok(false)
    }

    fn code_point(&mut self, letter: char) -> Result<u32, Obstacle> {
        Ok(match letter {
            '0' => 0,
            'b' => 8,
            't' => 9,
            'n' => 10,
            'v' => 11,
            'f' => 12,
            'r' => 13,
            'c' => u32::from(self.next().ok_or(UNREADABLE)?) % 32,
            'x' => self.hex(2)?,
            'U' => self.hex(8)?,
            'u' => match self.hex(4)? {
                high @ 0xd800..0xdc00 if self.eat(r"\u") => 0x10000 + ((high & 0x3ff) << 10) + (self.hex(4)? & 0x3ff),
                code => code,
            },
            other if other.is_ascii_alphabetic() => return Err(UNREADABLE),
            other => other.into(),
        })
    }

    /// After `[`. Rust has nested classes and operators on them, where the others have ordinary characters.
    fn class(&mut self) -> Result<(), Obstacle> {
        if self.eat("^]") {
            self.out.push_str(r"[\s\S]");
            return Ok(());
        }
        let opening = if self.eat("^") { "[^" } else { "[" };
        self.out.push_str(opening);
        let (start, mut may_start_range, mut in_range) = (self.out.len(), false, false);
        loop {
            let may_end_range = ![r"\d", r"\D", r"\w", r"\W", r"\s", r"\S", r"\p", r"\P"]
                .iter()
                .any(|class| self.rest.get(1..).is_some_and(|rest| rest.starts_with(class)));
            let is_character = match self.next().ok_or(UNREADABLE)? {
                ']' if self.out.len() > start => break,
                '-' if may_start_range && may_end_range && !self.rest.starts_with(']') => {
                    self.out.push('-');
                    (may_start_range, in_range) = (false, true);
                    continue;
                }
                '[' if self.rest.starts_with(':') && self.rest.split(']').next().is_some_and(is_posix_class) => {
                    let name = self.until(']')?;
                    self.out.push_str(&format!("[{name}]"));
                    false
                }
                '\\' => self.escape(true)?,
                c => {
                    regex_syntax::escape_into(c.encode_utf8(&mut [0; 4]), &mut self.out);
                    true
                }
            };
            (may_start_range, in_range) = (is_character && !in_range, false);
        }
        self.out.push(']');
        Ok(())
    }

    /// After `(?`.
    fn group(&mut self) -> Result<(), Obstacle> {
        if let Some((_, name)) = LOOKAROUNDS.iter().find(|(opening, _)| self.eat(opening)) {
            self.out.push_str(&format!("(?P<{name}{}>", self.out.len()));
        } else if self.eat("<") || self.eat("P<") {
            self.until('>')?;
            self.out.push_str("(?:");
        } else {
            self.has_flags |= !self.rest.starts_with(':');
            self.out.push_str("(?");
        }
        Ok(())
    }

    /// After `{`, which is an ordinary character unless a count follows.
    fn count(&mut self) {
        let end = self.rest.find(|c: char| !c.is_ascii_digit() && c != ',').unwrap_or(0);
        let is_count = end > 0 && self.rest[end..].starts_with('}');
        self.out.push_str(match (is_count, self.rest.starts_with(',')) {
            (true, true) => "{0",
            (true, false) => "{",
            (false, _) => r"\{",
        });
    }
}

/// Such as `:alpha:`.
fn is_posix_class(text: &str) -> bool {
    text.len() > 2 && text.ends_with(':') && text.trim_matches(':').chars().all(|c| c.is_ascii_lowercase())
}
