//! The fill protocol: moves KV pages between pools by buffer descriptors.
