//! The decode role: admission, preemption and tokens.
