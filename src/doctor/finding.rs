//! One line of the report.

use std::fmt;

use crate::client::printable;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Ok,
    /// Baton will run, but less well than it could.
    Warning,
    /// Baton will not run with these flags.
    Failure,
}

#[derive(Debug)]
pub(super) struct Finding {
    pub verdict: Verdict,
    subject: &'static str,
    /// What was found and, unless all is well, how to mend it.
    text: String,
}

impl Verdict {
    pub(super) fn on(self, subject: &'static str, text: impl fmt::Display) -> Finding {
        Finding { verdict: self, subject, text: text.to_string() }
    }

    /// For something that Baton can do without, unless a flag asks for it.
    pub(super) fn for_missing(is_required: bool) -> Self {
        if is_required { Self::Failure } else { Self::Warning }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let verdict = match self.verdict {
            Verdict::Ok => "ok",
            Verdict::Warning => "warning",
            Verdict::Failure => "FAILED",
        };
        write!(f, "{verdict:8} {:8} {}", self.subject, printable(&self.text))
    }
}

#[cfg(test)]
impl Finding {
    #[track_caller]
    pub(super) fn assert(&self, verdict: Verdict, words: &str) {
        assert!(self.verdict == verdict && self.text.contains(words), "{self}");
    }
}
