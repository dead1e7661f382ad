//! The ranks that share one model's experts.
