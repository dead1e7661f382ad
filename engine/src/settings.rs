use std::fmt;
use std::str::FromStr;

use baton_checkpoint::LoadFormat;
use baton_kernels::Limits;
use baton_pages::CacheDtype;

/// How to run a model. What is `None` is chosen to suit the device.
#[derive(Clone, Debug)]
pub struct Settings {
    pub device: DeviceChoice,
    pub threads: Option<usize>,
    pub load_format: LoadFormat,
    pub kv_cache_dtype: CacheDtype,
    pub kv_cache_tokens: Option<usize>,
    /// The share of the card's memory that this engine may take, for everything.
    pub gpu_memory_utilization: f64,
    /// A length that must fit. Without one, the checkpoint's limit is lowered to what the pool holds.
    pub max_model_len: Option<usize>,
    pub max_num_seqs: Option<usize>,
    pub max_num_batched_tokens: Option<usize>,
    pub cuda_graphs: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            device: DeviceChoice::Auto,
            threads: None,
            load_format: LoadFormat::Auto,
            kv_cache_dtype: CacheDtype::Bf16,
            kv_cache_tokens: None,
            gpu_memory_utilization: 0.9,
            max_model_len: None,
            max_num_seqs: None,
            max_num_batched_tokens: None,
            cuda_graphs: true,
        }
    }
}

impl Settings {
    /// The defaults keep a full step near a second on a CPU, and make it large enough to fill a GPU.
    pub(crate) fn max_num_batched_tokens(&self, device: DeviceChoice) -> usize {
        self.max_num_batched_tokens.unwrap_or(if device == DeviceChoice::Cpu { 512 } else { 8192 })
    }

    pub(crate) fn limits(&self, device: DeviceChoice, context: usize) -> Limits {
        let sequences = self.max_num_seqs.unwrap_or(if device == DeviceChoice::Cpu { 64 } else { 256 });
        Limits { rows: self.max_num_batched_tokens(device).max(sequences), sequences, context }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceChoice {
    /// A GPU if there is one, even one that turns out to be unusable: a silent fall back to the CPU would hide that.
    Auto,
    Cpu,
    /// The first card, or every card when several workers are placed.
    AnyCuda,
    Cuda(usize),
}

impl FromStr for DeviceChoice {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.to_ascii_lowercase();
        match (text.as_str(), text.strip_prefix("cuda:").map(str::parse)) {
            ("auto", _) => Ok(Self::Auto),
            ("cpu", _) => Ok(Self::Cpu),
            ("cuda", _) => Ok(Self::AnyCuda),
            (_, Some(Ok(ordinal))) => Ok(Self::Cuda(ordinal)),
            _ => Err("expected auto, cpu, cuda or cuda:N"),
        }
    }
}

impl fmt::Display for DeviceChoice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.write_str("auto"),
            Self::Cpu => f.write_str("cpu"),
            Self::AnyCuda => f.write_str("cuda"),
            Self::Cuda(ordinal) => write!(f, "cuda:{ordinal}"),
        }
    }
}
