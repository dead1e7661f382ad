//! The prefill role: admits, orders and chunks fills.
