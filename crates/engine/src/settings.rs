use std::fmt;
use std::str::FromStr;

use baton_checkpoint::{ActivationScales, LoadFormat};
use baton_group::{Group, RANKS_MAX};
use baton_kernels::{DeviceSpec, Limits, MAX_IN_FLIGHT, Parallelism, Rank};
use baton_models::{ModelConfig, Network, Options, Pretrained};
use baton_pages::{CacheDtype, PAGE_TOKENS};

use crate::{Error, MAX_SPECULATIVE_TOKENS};

/// How to run a model. What is `None` is chosen to suit the device.
#[derive(Clone, Debug)]
pub struct Settings {
    pub device: DeviceChoice,
    pub threads: Option<usize>,
    pub load_format: LoadFormat,
    pub activation_scales: ActivationScales,
    pub kv_cache_dtype: CacheDtype,
    pub kv_cache_tokens: Option<usize>,
    /// For the state of running sequences and for snapshots, if the model has state.
    pub state_slots: Option<usize>,
    /// The share of the card's memory that this engine may take, for everything.
    pub gpu_memory_utilization: f64,
    /// A length that must fit. Without one, the checkpoint's limit is lowered to what the pool holds.
    pub max_model_len: Option<usize>,
    pub max_num_seqs: Option<usize>,
    pub max_num_batched_tokens: Option<usize>,
    pub cuda_graphs: bool,
    /// Whether a step is queued behind the one that runs.
    pub overlap_steps: Option<bool>,
    /// Whether a sequence's results on a GPU must not depend on its batch. On a CPU they never do.
    pub batch_invariant: bool,
    /// How many tokens the checkpoint's NextN layer may draft ahead. With 0 it is not loaded.
    pub num_speculative_tokens: usize,
    pub parallelism: Parallelism,
    pub balancing: Option<Balancing>,
    /// This rank's end of a group of those sizes, if it has more than one rank. Planning needs none.
    pub group: Option<Group>,
    /// For timing: runs the first tensor rank without the others, which gives meaningless results.
    pub leaves_out_collectives: bool,
    /// Whether to load the vision tower and nothing else. See [`Settings::for_encoding`].
    pub tower_only: bool,
}

/// How the load on spread experts is evened out.
#[derive(Clone, Copy, Debug)]
pub struct Balancing {
    /// The copies that each layer may have, on all ranks together. Without it, each rank has two.
    pub redundant_experts: Option<usize>,
    /// The steps from one look at a layer's load to the next.
    pub interval: usize,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            device: DeviceChoice::Auto,
            threads: None,
            load_format: LoadFormat::Auto,
            activation_scales: ActivationScales::Auto,
            kv_cache_dtype: CacheDtype::Bf16,
            kv_cache_tokens: None,
            state_slots: None,
            gpu_memory_utilization: 0.9,
            max_model_len: None,
            max_num_seqs: None,
            max_num_batched_tokens: None,
            cuda_graphs: true,
            overlap_steps: None,
            batch_invariant: false,
            num_speculative_tokens: 0,
            parallelism: Parallelism::default(),
            balancing: None,
            group: None,
            leaves_out_collectives: false,
            tower_only: false,
        }
    }
}

impl Settings {
    /// For a worker that only encodes images. It runs no step, so all that steps need is as small as it can be.
    pub fn for_encoding(self) -> Self {
        Self {
            tower_only: true,
            kv_cache_tokens: Some(PAGE_TOKENS),
            state_slots: Some(2),
            max_model_len: None,
            max_num_seqs: Some(1),
            max_num_batched_tokens: Some(PAGE_TOKENS),
            num_speculative_tokens: 0,
            balancing: None,
            ..self
        }
    }

    /// Refuses what the checkpoint's config does not allow.
    pub fn check(&self, checkpoint: &Pretrained) -> Result<(), Error> {
        checkpoint.check_activation_scales(self.activation_scales)?;
        if self.tower_only && checkpoint.config().vision.is_none() {
            return Err(Error::BadSettings("the encode role needs a vision tower, and this model has none".into()));
        }
        let Parallelism { tensor, experts, .. } = self.parallelism;
        if self.tower_only && self.parallelism.ranks() > 1 {
            return Err(Error::BadSettings(format!("an encode worker has one rank: leave out {}", self.parallelism)));
        }
        if self.parallelism.ranks() > RANKS_MAX {
            return Err(Error::BadSettings(format!("{} takes more than {RANKS_MAX} ranks", self.parallelism)));
        }
        checkpoint.config().check_parallelism(self.parallelism).map_err(Error::BadSettings)?;
        if self.batch_invariant && tensor.max(experts) > 1 {
            let problem = "--enable-deterministic-inference cannot go with tensor or expert parallelism: the order of their sums varies";
            return Err(Error::BadSettings(problem.into()));
        }
        let homed = checkpoint.config().routed_experts().unwrap_or(0) / experts;
        if let Some(asked) =
            self.balancing.and_then(|it| it.redundant_experts).filter(|&asked| experts > 1 && asked > homed * experts)
        {
            return Err(Error::BadSettings(format!(
                "--num-redundant-experts {asked} must be at most {}",
                homed * experts
            )));
        }
        let problem = match self.num_speculative_tokens {
            0 => return Ok(()),
            count if count > MAX_SPECULATIVE_TOKENS => format!("is more than the limit of {MAX_SPECULATIVE_TOKENS}"),
            _ if checkpoint.config().draft.is_some() => return Ok(()),
            _ => "needs an MTP layer, and this model has none: its num_nextn_predict_layers is 0 or missing".into(),
        };
        Err(Error::BadSettings(format!("--num-speculative-tokens {} {problem}", self.num_speculative_tokens)))
    }

    pub(crate) fn draft_layer(&self) -> bool {
        self.num_speculative_tokens > 0
    }

    /// The first, where there is no group.
    pub fn rank(&self) -> Rank {
        self.parallelism.rank(self.group.as_ref().map_or(0, Group::rank))
    }

    /// This rank or, where there is no group yet, those of each stage that may need the most memory.
    pub(crate) fn ranks_to_plan(&self) -> Vec<Rank> {
        let (sizes, each) = (self.parallelism, self.parallelism.stage_ranks());
        let is_planned = |&index: &usize| match &self.group {
            Some(group) => index == group.rank(),
            None => index % each < sizes.tensor || index % each == each - 1,
        };
        (0..sizes.ranks()).filter(is_planned).map(|index| sizes.rank(index)).collect()
    }

    /// The slots that a rank has for copies in each layer. Experts that are not spread have nothing to balance.
    pub(crate) fn spare_experts(&self, model: &ModelConfig) -> usize {
        let (ranks, routed) = (self.parallelism.experts, model.routed_experts().unwrap_or(0));
        let Some(balancing) = self.balancing.filter(|_| ranks > 1) else { return 0 };
        balancing.redundant_experts.map_or(2, |all| all.div_ceil(ranks).max(1)).min(routed / ranks)
    }

    pub(crate) fn network(&self, model: &ModelConfig, untied_head: bool) -> Network {
        self.network_of(self.rank(), model, untied_head)
    }

    pub(crate) fn network_of(&self, rank: Rank, model: &ModelConfig, untied_head: bool) -> Network {
        let spare_experts = if rank.sizes.experts > 1 { self.spare_experts(model) } else { 0 };
        let (draft_layer, tower_only) = (self.draft_layer(), self.tower_only);
        Network::new(model, Options { rank, spare_experts, draft_layer, untied_head, tower: true, tower_only })
    }

    /// The model on one rank. Its pages are those that other workers and the tiers see.
    pub(crate) fn whole(&self, model: &ModelConfig) -> DeviceSpec {
        self.network_of(Rank::default(), model, false).device
    }

    pub(crate) fn max_num_seqs(&self, device: DeviceChoice) -> usize {
        self.max_num_seqs.unwrap_or(if device == DeviceChoice::Cpu { 64 } else { 256 })
    }

    /// The defaults keep a full step near a second on a CPU, and make it large enough to fill a GPU.
    pub(crate) fn max_num_batched_tokens(&self, device: DeviceChoice) -> usize {
        self.max_num_batched_tokens.unwrap_or(if device == DeviceChoice::Cpu { 512 } else { 8192 })
    }

    /// A CPU computes on the thread that plans, so it has no gap to close. A pipeline needs a prompt's chunk in each stage,
    /// unless drafts are made between them.
    pub(crate) fn max_in_flight(&self, device: DeviceChoice) -> usize {
        let stages = self.parallelism.pipeline;
        match self.overlap_steps.unwrap_or(device != DeviceChoice::Cpu || stages > 1) {
            false => 1,
            true if self.draft_layer() => MAX_IN_FLIGHT,
            true => MAX_IN_FLIGHT + stages - 1,
        }
    }

    /// A GPU's delta layers take a prompt a page at a time, so a cut within a page would change their rounding.
    pub(crate) fn chunk_alignment(&self, device: DeviceChoice) -> usize {
        if self.batch_invariant && device != DeviceChoice::Cpu { PAGE_TOKENS } else { 1 }
    }

    pub(crate) fn limits(&self, device: DeviceChoice, context: usize) -> Limits {
        let sequences = self.max_num_seqs(device) * (self.num_speculative_tokens + 1);
        let rows = self.max_num_batched_tokens(device).max(sequences + self.chunk_alignment(device) - 1);
        Limits { rows, sequences, context, batch_invariant: self.batch_invariant }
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

impl DeviceChoice {
    /// How many of this host's GPUs it allows.
    pub fn cards(self) -> Result<usize, Error> {
        #[cfg(feature = "cuda")]
        return crate::cuda::ordinals(self).map(|ordinals| ordinals.len());
        #[cfg(not(feature = "cuda"))]
        Ok(0)
    }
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
