//! What clients send beside text: pictures, and tensors of embeddings.
//!
//! ```text
//! file ──inspect──▶ Header ──Processor::tiling──▶ Tiling    all that a router needs, with no pixel decoded
//! file ──decode───▶ Pixels ──Processor::frames──▶ frames ──Processor::patches──▶ a vision tower's input
//! ```

mod jpeg;
mod picture;
mod processor;
mod resize;
mod torch;
mod webp;

pub use picture::{Header, PIXELS_MAX, PictureError, Pixels, check, decode, inspect};
pub use processor::{Processor, Sizing, Tiling, patch_places};
pub use resize::Filter;
pub use torch::{TensorError, read_rows};
