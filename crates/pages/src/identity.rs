//! Content decides identity: names and paths appear nowhere in here.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Digest;

/// What a request is bound to. A sequence never moves between two model ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ModelId {
    pub weights: Digest,
    pub tokenizer: Digest,
    /// The settings that change results, however the file spells them.
    pub config: Digest,
}

/// How cached rows are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CacheDtype {
    Bf16,
    Fp8,
    Float32,
}

impl fmt::Display for CacheDtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Bf16 => "bf16",
            Self::Fp8 => "fp8",
            Self::Float32 => "float32",
        })
    }
}

/// What a page is bound to. Pages move only between workers whose fingerprints are equal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Fingerprint {
    pub model: ModelId,
    pub kv_cache_dtype: CacheDtype,
    pub layout: Digest,
    /// Whether pages hold a draft layer, whose row for one token depends on the next.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub draft_layer: bool,
}

impl Fingerprint {
    /// The names of the fields in which the two differ.
    pub fn differences(&self, other: &Self) -> Vec<&'static str> {
        let fields = [
            ("weights", self.model.weights != other.model.weights),
            ("tokenizer", self.model.tokenizer != other.model.tokenizer),
            ("config", self.model.config != other.model.config),
            ("kv_cache_dtype", self.kv_cache_dtype != other.kv_cache_dtype),
            ("layout", self.layout != other.layout),
            ("draft_layer", self.draft_layer != other.draft_layer),
        ];
        fields.into_iter().filter_map(|(name, differs)| differs.then_some(name)).collect()
    }

    pub fn digest(&self) -> Digest {
        let Self { model: ModelId { weights, tokenizer, config }, kv_cache_dtype, layout, draft_layer } = self;
        let dtype = Digest::of([kv_cache_dtype.to_string(), draft_layer.to_string()]);
        Digest::of([weights, tokenizer, config, &dtype, layout].map(Digest::as_bytes))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_field_is_named_and_changes_the_digest() {
        let (same, other) = (Digest::of(["same"]), Digest::of(["other"]));
        let model = ModelId { weights: same, tokenizer: same, config: same };
        let base = Fingerprint { model, kv_cache_dtype: CacheDtype::Bf16, layout: same, draft_layer: false };
        let changed = [
            ("weights", Fingerprint { model: ModelId { weights: other, ..model }, ..base }),
            ("tokenizer", Fingerprint { model: ModelId { tokenizer: other, ..model }, ..base }),
            ("config", Fingerprint { model: ModelId { config: other, ..model }, ..base }),
            ("kv_cache_dtype", Fingerprint { kv_cache_dtype: CacheDtype::Float32, ..base }),
            ("layout", Fingerprint { layout: other, ..base }),
            ("draft_layer", Fingerprint { draft_layer: true, ..base }),
        ];
        assert!(base.differences(&base).is_empty());
        for (field, fingerprint) in changed {
            assert_eq!(base.differences(&fingerprint), [field]);
            assert_ne!(base.digest(), fingerprint.digest(), "{field}");
        }
    }
}
