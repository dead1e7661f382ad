//! What speculation needs to know beside a step, and what it gives back.

use baton_pages::{PageId, Token};
use baton_protocol::Sample;

/// The most tokens that are drafted ahead. Each is less likely to be accepted than the last.
pub const MAX_SPECULATIVE_TOKENS: usize = 3;

/// The draft layer's slot for a position is made from the token after it, which a step alone does not always have.
#[derive(Clone, Debug, Default)]
pub struct Lookahead {
    /// The token after each chunk.
    pub following: Vec<Token>,
    /// They cover the step's decodes, in order.
    pub runs: Vec<Run>,
}

/// Consecutive decodes of one sequence. A row is accepted if it is the first, or if the row before was accepted and
/// sampled its token.
#[derive(Clone, Debug)]
pub struct Run {
    pub rows: usize,
    /// How many tokens to propose after the last accepted row's sample.
    pub drafts: usize,
    /// All of the sequence's pages. Drafting stops where they or the context end.
    pub pages: Vec<PageId>,
    pub temperature: f32,
    pub seed: u64,
    pub choice: u32,
}

#[derive(Clone, Debug, Default)]
pub struct Outcome {
    /// One for each decode, accepted or not.
    pub samples: Vec<Sample>,
    /// Each run's proposals, with as many alternatives as its last accepted row asked for. Empty without a draft layer.
    pub drafts: Vec<Vec<Sample>>,
}
