//! What a family calls its tensors, outside its attention and its experts.

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Names {
    /// What the embedding's, the layers' and the last norm's names start with.
    pub body: &'static str,
    pub embedding: &'static str,
    pub head: &'static str,
    /// Those before a layer's attention and its feed-forward block.
    pub norms: [&'static str; 2],
    pub draft: DraftNames,
}

/// Where a checkpoint keeps its MTP layer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum DraftNames {
    /// As one more layer.
    NextLayer,
    /// Under `mtp`, with the layer itself under `mtp.layers.0`.
    Qwen,
    /// Under `mtp.0`.
    DeepSeekV4,
}

impl Names {
    pub(crate) const USUAL: Self = Self {
        body: "model.",
        embedding: "embed_tokens",
        head: "lm_head",
        norms: ["input_layernorm", "post_attention_layernorm"],
        draft: DraftNames::NextLayer,
    };

    pub(crate) fn embedding(&self) -> String {
        format!("{}{}", self.body, self.embedding)
    }

    pub(crate) fn layer(&self, index: usize) -> String {
        format!("{}layers.{index}.", self.body)
    }
}
