//! What config.json says of the files themselves. What it says of the model is for the `models` crate to read.

pub(crate) mod quantisation;
