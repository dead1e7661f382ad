//! The OpenAI-compatible API, tokenizing and placement.
