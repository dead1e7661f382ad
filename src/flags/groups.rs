//! Flags that several commands share, and what each group configures.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use baton_checkpoint::{ActivationScales, LoadFormat, Spec};
use baton_engine::{DeviceChoice, MAX_SPECULATIVE_TOKENS, Settings};
use baton_mesh::directory::Etcd;
use baton_mesh::{Endpoint, EndpointConfig, Secret};
use baton_models::Pretrained;
use baton_pages::CacheDtype;
use baton_protocol::Role;
use baton_transfer::Transport;
use clap::Args;

use super::values::{self, count};

const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

#[derive(Args, Clone)]
#[command(next_help_heading = "Model")]
pub(crate) struct ModelFlags {
    /// A Hugging Face model id, a folder, or s3://BUCKET/PREFIX
    #[arg(long, alias = "model-path", default_value = DEFAULT_MODEL, value_name = "ID_OR_FOLDER")]
    pub model: String,
    /// A branch, tag or commit of a hub model
    #[arg(long)]
    revision: Option<String>,
    /// The longest sequence [default: the model's limit, or what the pool holds if that is less]
    #[arg(long, alias = "context-length", value_name = "N", value_parser = values::tokens(2..=1 << 24))]
    pub max_model_len: Option<usize>,
    /// Load no vision tower, and take no images
    #[arg(long)]
    language_model_only: bool,
}

impl ModelFlags {
    /// Reads the model's small files. It downloads no weights.
    pub(crate) fn open(&self) -> Result<Pretrained> {
        let Self { model, revision, max_model_len, language_model_only } = self.clone();
        let checkpoint = Pretrained::open(&Spec { model, revision, max_model_len })?;
        Ok(if language_model_only { checkpoint.without_vision() } else { checkpoint })
    }
}

#[derive(Args)]
#[command(next_help_heading = "Model")]
pub(crate) struct RouterModelFlags {
    /// A Hugging Face model id, a folder, or s3://BUCKET/PREFIX. Repeat it to serve several, which requests choose by `model`
    #[arg(long, alias = "model-path", default_value = DEFAULT_MODEL, value_name = "ID_OR_FOLDER")]
    model: Vec<String>,
    /// A branch, tag or commit of a hub model. With several models, give one for each
    #[arg(long)]
    revision: Vec<String>,
    /// The longest sequence [default: the model's limit, or what the workers hold if that is less]
    #[arg(long, alias = "context-length", value_name = "N", value_parser = values::tokens(2..=1 << 24))]
    max_model_len: Option<usize>,
    /// Load no vision tower, and take no images
    #[arg(long)]
    language_model_only: bool,
}

impl RouterModelFlags {
    pub(crate) fn each(self) -> Result<Vec<ModelFlags>> {
        let Self { model: models, revision: revisions, max_model_len, language_model_only } = self;
        ensure!(
            revisions.is_empty() || revisions.len() == models.len(),
            "give one --revision for each --model, or none"
        );
        let mut revisions = revisions.into_iter();
        Ok(models
            .into_iter()
            .map(|model| ModelFlags { model, revision: revisions.next(), max_model_len, language_model_only })
            .collect())
    }
}

#[derive(Args)]
#[command(next_help_heading = "Engine")]
pub(crate) struct EngineFlags {
    /// auto, cpu, cuda or cuda:N. auto fails if there is a GPU that it cannot use
    #[arg(long, default_value = "auto")]
    device: DeviceChoice,
    /// CPU threads for each worker [default: its share of the cores]
    #[arg(long, value_name = "N", value_parser = count(1..=1024))]
    threads: Option<usize>,
    /// dummy makes random weights from config.json alone
    #[arg(long, default_value = "auto", value_name = "FORMAT", value_parser = values::load_format())]
    load_format: LoadFormat,
    /// auto takes weights from other workers where that is quicker. files never does
    #[arg(long, default_value = "auto", value_name = "SOURCE", value_parser = ["auto", "files"])]
    pub weights_from: String,
    /// auto is bf16. float32 is for exact comparisons on the CPU
    #[arg(long, default_value = "auto", value_name = "TYPE", value_parser = values::cache_dtype())]
    kv_cache_dtype: CacheDtype,
    /// The size of each worker's KV pool [default: what a GPU has left; on the CPU at most 1 GiB]
    #[arg(long, alias = "max-total-tokens", value_name = "N", value_parser = values::tokens(1..=1 << 30))]
    kv_cache_tokens: Option<usize>,
    /// For a hybrid model, the states of running sequences and the snapshots that a worker holds [default: 4 for each
    /// of --max-num-seqs, in at most half of the pool's memory]
    #[arg(long, alias = "max-mamba-cache-size", value_name = "N", value_parser = count(2..=1 << 20))]
    state_slots: Option<usize>,
    /// The share of a GPU's memory to use. `baton up` divides it among the workers on each card
    #[arg(long, aliases = ["mem-fraction-static", "mem-fraction"], default_value_t = 0.9, value_name = "F", value_parser = values::share)]
    gpu_memory_utilization: f64,
    /// Sequences that a worker runs at once [default: 256 on a GPU, 64 on the CPU]
    #[arg(long, alias = "max-running-requests", value_name = "N", value_parser = count(1..=2048))]
    max_num_seqs: Option<usize>,
    /// Tokens in one step [default: 8192 on a GPU, 512 on the CPU]
    #[arg(long, alias = "chunked-prefill-size", value_name = "N", value_parser = values::tokens(1..=1 << 15))]
    max_num_batched_tokens: Option<usize>,
    /// Launch each kernel by itself, without CUDA graphs
    #[arg(long, alias = "disable-cuda-graph")]
    enforce_eager: bool,
    /// Queue each step behind the one that runs [default: on for a GPU or a pipeline]
    #[arg(long, value_name = "on|off", value_parser = values::switch(), hide_possible_values = true)]
    overlap_steps: Option<bool>,
    /// Give a request the same tokens and logprobs in any batch, on a GPU too. It costs speed
    #[arg(long)]
    enable_deterministic_inference: bool,
    /// Tokens that the checkpoint's MTP layer drafts ahead. Both roles need it on, or both off
    #[arg(long, alias = "speculative-num-steps", default_value_t = 0, value_name = "N")]
    #[arg(value_parser = count(0..=MAX_SPECULATIVE_TOKENS as u64))]
    num_speculative_tokens: usize,
    /// auto, static or dynamic: how a W8A8 checkpoint's activations are scaled. auto does as the checkpoint says
    #[arg(long, default_value = "auto", value_name = "KIND")]
    activation_scales: ActivationScales,
    /// The same, for workers that start as prefill workers
    #[arg(long, value_name = "KIND")]
    prefill_activation_scales: Option<ActivationScales>,
    /// The same, for those that start as decode workers
    #[arg(long, value_name = "KIND")]
    decode_activation_scales: Option<ActivationScales>,
}

impl EngineFlags {
    pub(crate) fn settings(&self, model: &ModelFlags) -> Settings {
        Settings {
            device: self.device,
            threads: self.threads,
            load_format: self.load_format,
            kv_cache_dtype: self.kv_cache_dtype,
            kv_cache_tokens: self.kv_cache_tokens,
            state_slots: self.state_slots,
            gpu_memory_utilization: self.gpu_memory_utilization,
            max_model_len: model.max_model_len,
            max_num_seqs: self.max_num_seqs,
            max_num_batched_tokens: self.max_num_batched_tokens,
            cuda_graphs: !self.enforce_eager,
            overlap_steps: self.overlap_steps,
            batch_invariant: self.enable_deterministic_inference,
            num_speculative_tokens: self.num_speculative_tokens,
            activation_scales: self.activation_scales,
            ..Settings::default()
        }
    }

    pub(crate) fn settings_as(&self, role: Role, model: &ModelFlags) -> Settings {
        let scales = match role {
            Role::Prefill => self.prefill_activation_scales,
            Role::Decode => self.decode_activation_scales,
            Role::Encode => return self.settings(model).for_encoding(),
        };
        Settings { activation_scales: scales.unwrap_or(self.activation_scales), ..self.settings(model) }
    }
}

#[derive(Args)]
#[command(next_help_heading = "Mesh")]
pub(crate) struct MeshFlags {
    /// Keep the directory of workers in this etcd, rather than in the router
    #[arg(long, value_name = "URL[,URL]", value_delimiter = ',')]
    pub etcd: Vec<String>,
    /// Keeps meshes apart in one etcd
    #[arg(long, default_value = "/baton", value_name = "PREFIX")]
    pub etcd_prefix: String,
    /// The authorities that vouch for etcd, in PEM [default: the system's]
    #[arg(long, value_name = "PATH")]
    etcd_ca_file: Option<PathBuf>,
    /// A client certificate for etcd, in PEM
    #[arg(long, value_name = "PATH")]
    etcd_cert_file: Option<PathBuf>,
    /// The key of that certificate
    #[arg(long, value_name = "PATH")]
    etcd_key_file: Option<PathBuf>,
    /// An etcd user
    #[arg(long, value_name = "NAME")]
    etcd_user: Option<String>,
    /// A file with that user's password
    #[arg(long, value_name = "PATH")]
    etcd_password_file: Option<PathBuf>,
    /// Where to listen for peers, over UDP. Without a port, the system picks one
    #[arg(long, default_value = "127.0.0.1", value_name = "ADDR[:PORT]", value_parser = values::bind_address)]
    pub mesh_bind: SocketAddr,
    /// The address that peers should dial [default: that of --mesh-bind]
    #[arg(long, value_name = "ADDR", value_parser = values::ip_address)]
    pub advertise_address: Option<IpAddr>,
    /// The secret that peers prove to each other. Required beyond loopback [default: one in the user's config folder]
    #[arg(long, value_name = "PATH")]
    pub secret_file: Option<PathBuf>,
    /// A peer that is silent for this long is taken for dead
    #[arg(long, default_value = "2s", value_name = "TIME", value_parser = values::duration(0.1))]
    pub peer_timeout: Duration,
    /// After SIGTERM, how long the work in hand may take to finish
    #[arg(long, default_value = "120s", value_name = "TIME", value_parser = values::duration(0.0))]
    pub drain_timeout: Duration,
}

impl MeshFlags {
    /// The etcd that holds the directory, if one was named.
    pub(crate) fn cluster(&self) -> Option<Etcd> {
        (!self.etcd.is_empty()).then(|| Etcd {
            urls: self.etcd.clone(),
            prefix: self.etcd_prefix.clone(),
            ca_file: self.etcd_ca_file.clone(),
            cert_file: self.etcd_cert_file.clone(),
            key_file: self.etcd_key_file.clone(),
            user: self.etcd_user.clone(),
            password_file: self.etcd_password_file.clone(),
        })
    }

    pub(crate) fn secret(&self) -> Result<Secret> {
        Ok(match &self.secret_file {
            Some(path) => Secret::read(path)?,
            None if self.mesh_bind.ip().is_loopback() => Secret::of_user()?,
            None => bail!(
                "--mesh-bind {} reaches beyond this host, so it needs --secret-file: a file with the same random \
                 text on every host, such as the output of `openssl rand -hex 32`",
                self.mesh_bind.ip()
            ),
        })
    }

    pub(crate) fn bind(&self) -> Result<Endpoint> {
        Ok(Endpoint::bind(self.endpoint()?)?)
    }

    pub(super) fn endpoint(&self) -> Result<EndpointConfig> {
        let secret = self.secret()?;
        let Self { mesh_bind: bind, advertise_address: advertise, peer_timeout, .. } = *self;
        Ok(EndpointConfig { bind, advertise, secret, peer_timeout })
    }
}

#[derive(Args)]
#[command(next_help_heading = "Transfer")]
pub(crate) struct TransferFlags {
    /// How KV pages travel. auto takes the fastest that both ends prove; a named one never falls back
    #[arg(long, default_value = "auto", value_parser = ["auto", "quic", "rdma", "local"])]
    transport: String,
    /// The RDMA devices to use, of which a GPU prefers the nearest [default: all]
    #[arg(long, alias = "disaggregation-ib-device", value_name = "NAME[,NAME]")]
    rdma_device: Option<String>,
    /// The RDMA GID to use [default: a routable one]
    #[arg(long, value_name = "N")]
    rdma_gid_index: Option<u8>,
    /// The traffic class of RDMA packets, which on RoCE is four times the DSCP [default: NCCL_IB_TC, or 0]
    #[arg(long, value_name = "N")]
    rdma_traffic_class: Option<u8>,
    /// Their InfiniBand service level [default: NCCL_IB_SL, or 0]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(..=SERVICE_LEVEL_MAX as i64))]
    rdma_service_level: Option<u8>,
    /// Their InfiniBand partition, by its index in the port's table [default: NCCL_IB_PKEY, or 0]
    #[arg(long, value_name = "N")]
    rdma_pkey_index: Option<u16>,
    /// Whether NICs read and write a GPU's memory directly. auto lets those that share a PCIe switch with it
    #[arg(long, default_value = "auto", value_parser = ["auto", "on", "off"])]
    rdma_gpu_direct: String,
}

impl TransferFlags {
    pub(crate) fn config(&self) -> baton_transfer::Config {
        let named = |transport: &Transport| transport.to_string() == self.transport;
        baton_transfer::Config {
            transport: [Transport::Quic, Transport::Rdma, Transport::Local].into_iter().find(named),
            rdma_device: self.rdma_device.clone(),
            rdma_gid_index: self.rdma_gid_index,
            rdma_traffic_class: or_nccls(self.rdma_traffic_class, "NCCL_IB_TC"),
            rdma_service_level: or_nccls(self.rdma_service_level, "NCCL_IB_SL").min(SERVICE_LEVEL_MAX),
            rdma_pkey_index: or_nccls(self.rdma_pkey_index, "NCCL_IB_PKEY"),
            rdma_gpu_direct: (self.rdma_gpu_direct != "auto").then_some(self.rdma_gpu_direct == "on"),
        }
    }
}

/// It has four bits.
const SERVICE_LEVEL_MAX: u8 = 15;

/// Clusters give NCCL what their fabric needs in variables, and pages cross the same fabric.
fn or_nccls<T: std::str::FromStr + Default>(flag: Option<T>, variable: &str) -> T {
    flag.or_else(|| std::env::var(variable).ok()?.parse().ok()).unwrap_or_default()
}
