//! Tensors of weights, in floats or quantised: what checkpoints give and devices load.

mod quantised;
mod slice;
mod weight;

pub use quantised::{Codes, E2M1, FP8_BLOCK, Quantised, SMALLEST_GROUP, Scheme, StaticScale, e4m3};
pub use slice::Window;
pub use weight::{Dtype, Values, Weight};
