//! Finds, downloads and reads model checkpoints.
