//! How transfers fail.

use std::sync::Arc;

use baton_mesh::LinkError;
use baton_pages::PoolError;
use baton_protocol::Refusal;

use crate::Transport;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Link(#[from] LinkError),
    #[error("the source refused: {0}")]
    Refused(Refusal),
    #[error("a range is out of order, outside the fill or too large")]
    BadRange,
    #[error("the fill ended before all of its pages had arrived")]
    Incomplete,
    #[error("page {0} of the fill does not match the source's checksum")]
    Corrupt(usize),
    #[error("the peer stopped in the middle of a fill")]
    Stalled,
    #[error("the fill was cancelled")]
    Cancelled,
    /// Trying again would change nothing.
    #[error("the {transport} transport cannot be used: {reason}")]
    Unavailable { transport: Transport, reason: String },
    #[error("the {transport} transport failed: {reason}")]
    Transport { transport: Transport, reason: String },
    #[error("{0}")]
    Device(Arc<PoolError>),
}

impl From<PoolError> for Error {
    fn from(error: PoolError) -> Self {
        Self::Device(Arc::new(error))
    }
}

impl Error {
    /// What a router is told. A source that is merely full has not failed, and must not count against the sequence.
    pub fn refusal(&self) -> Refusal {
        match self {
            Self::Refused(refusal @ (Refusal::Busy | Refusal::NonFinite)) => refusal.clone(),
            error => Refusal::FillFailed(error.to_string()),
        }
    }

    /// The message, for a place that names the transport already.
    pub(crate) fn reason(&self) -> String {
        match self {
            Self::Unavailable { reason, .. } | Self::Transport { reason, .. } => reason.clone(),
            other => other.to_string(),
        }
    }
}

impl Transport {
    pub(crate) fn unavailable(self, reason: impl ToString) -> Error {
        Error::Unavailable { transport: self, reason: reason.to_string() }
    }

    pub(crate) fn failed(self, reason: impl ToString) -> Error {
        Error::Transport { transport: self, reason: reason.to_string() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_source_that_is_only_busy_is_no_failure() {
        assert_eq!(Error::Refused(Refusal::Busy).refusal(), Refusal::Busy);
    }
}
