//! A model's forward pass, written once for every device.
