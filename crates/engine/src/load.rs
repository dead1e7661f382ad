//! Choosing a device and bringing an engine up on it. Whatever cannot fit is refused before weights are downloaded.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::num::NonZero;
use std::sync::Arc;
use std::thread;

use baton_checkpoint::{LoadFormat, WeightFiles};
use baton_group::Group;
use baton_kernels::cpu::Cpu;
use baton_models::{LoadError, ModelConfig, Network, Pretrained};
use baton_pages::{Digest, Fingerprint, ModelId, PAGE_TOKENS, Pool, ShardedPool};
use baton_protocol::Capacity;

#[cfg(feature = "cuda")]
use crate::cuda;
use crate::forward::{ModelRunner, Runner};
use crate::group::{self, Balancer, Executor, Follower, Leader, Links};
use crate::memory::{self, Bytes, PoolSize};
use crate::weights::{Held, HoldsWeights, Recipe, Sink};
use crate::{DeviceChoice, Encoder, Engine, Error, ExpertCounters, Part, Settings, WeightSink};

/// What a process takes on a card without asking: its context, modules, graphs and cuBLAS's own kernels.
const CONTEXT_BYTES: usize = 5 << 28;

/// Gives a device its weights, from wherever they are.
pub type SupplyWeights<'a> = &'a mut dyn FnMut(&mut dyn WeightSink) -> Result<(), Error>;

impl Engine {
    /// Loads the checkpoint's own weights.
    pub fn load(checkpoint: &Pretrained, settings: &Settings) -> Result<Self, Error> {
        Self::load_from(checkpoint, settings, &mut |sink| sink.read(checkpoint.open_weights(settings.load_format)?))
    }

    /// In a group it returns once every rank has loaded, and one rank's failure is that of all.
    pub fn load_from(checkpoint: &Pretrained, settings: &Settings, supply: SupplyWeights) -> Result<Self, Error> {
        let fail_group = |error: &Error| settings.group.iter().for_each(|group| group.fail(error));
        Self::load_rank(checkpoint, settings, supply).inspect_err(fail_group)
    }

    fn load_rank(checkpoint: &Pretrained, settings: &Settings, supply: SupplyWeights) -> Result<Self, Error> {
        settings.check(checkpoint)?;
        let (asked, found) = (settings.parallelism.ranks(), settings.group.as_ref().map_or(1, Group::size));
        if asked != found && !settings.leaves_out_collectives {
            return Err(Error::BadSettings(format!("these sizes take {asked} ranks, but the group has {found}")));
        }
        #[cfg(feature = "cuda")]
        if let Some(&ordinal) = cuda::ordinals(settings.device)?.first() {
            return cuda::load(checkpoint, settings, ordinal, supply);
        }
        let plan = plan_cpu(checkpoint, settings, 1)?;
        let limits = settings.limits(plan.device, plan.max_model_len);
        let threads = settings.threads.unwrap_or_else(cores);
        let device =
            Cpu::new(threads, &settings.network(checkpoint.config(), false).device, settings.kv_cache_dtype, limits)?;
        Self::assemble(device, checkpoint, settings, plan, supply)
    }

    pub(crate) fn assemble<D: HoldsWeights>(
        mut device: D,
        checkpoint: &Pretrained,
        settings: &Settings,
        DevicePlan { device: choice, mut size, mut max_model_len }: DevicePlan,
        supply: SupplyWeights,
    ) -> Result<Self, Error> {
        let limits = settings.limits(choice, max_model_len);
        let (model, group) = (checkpoint.config(), settings.group.clone().filter(|group| group.size() > 1));
        let (rank, layout) = (settings.rank(), settings.whole(model).layout(settings.kv_cache_dtype)?);
        let own_layout = settings.network(model, false).device.layout(settings.kv_cache_dtype)?;
        let links = group.clone().map(|group| Links { group, counters: ExpertCounters::default() });
        let (tokenizer, config) = (checkpoint.tokenizer_digest(), checkpoint.config_digest());
        let fingerprint_with = |weights| Fingerprint {
            model: ModelId { weights, tokenizer, config },
            kv_cache_dtype: settings.kv_cache_dtype,
            layout: layout.digest(),
            draft_layer: settings.draft_layer(),
        };
        // All but the weights themselves is compared before the time that they take.
        if let Some(links @ Links { group, .. }) = &links {
            group::check_ranks(group, settings, fingerprint_with(Digest::of(["any"])), choice, limits)?;
            let _watch = group.watch();
            device.join(Arc::new(links.clone()))?;
        }
        let mut sink = Sink { device: &mut device, recipe: Recipe { checkpoint, settings }, held: None };
        supply(&mut sink)?;
        let Held { mut network, untied_head, mut loaded, files: weight_files, resident } =
            sink.held.ok_or_else(|| Error::Weights("no weights were given".into()))?;
        if untied_head {
            tracing::info!("config.json ties the head to the embeddings, but the files have another, which is used");
            // The plan was made from the config, so a pool that was to fill a GPU gives up the head's room.
            if choice != DeviceChoice::Cpu && settings.kv_cache_tokens.is_none() {
                let head_pages =
                    (2 * rank.vocabulary(model.vocab).len() * model.hidden).div_ceil(own_layout.page_bytes());
                size.pages = size.pages.saturating_sub(head_pages).max(1);
                max_model_len = memory::max_model_len(settings, max_model_len, size.pages)?;
            }
        }
        let fingerprint = fingerprint_with(resident.outline().weights);
        let encoder = network.tower.take().map(|it| Encoder::new(it, &mut device, &mut loaded, weight_files.clone()));
        let encoder = encoder.transpose()?.map(Arc::new);
        let activations = network.widths.allocate(|width| device.tensor(width))?;
        if let Some(group) = &group {
            // What NCCL takes depends on the links, so the plan could only guess it.
            #[cfg(feature = "cuda")]
            if let (DeviceChoice::Cuda(ordinal), None) = (choice, settings.kv_cache_tokens) {
                let slot_bytes = own_layout.state_bytes + network.device.backlog_bytes();
                let room = cuda::room_for_a_pool(ordinal)?.saturating_sub(size.state_slots * slot_bytes);
                size.pages = size.pages.min(room / own_layout.page_bytes()).max(1);
                max_model_len = memory::max_model_len(settings, max_model_len, size.pages)?;
            }
            (size, max_model_len) = group::common_size(group, settings, size, max_model_len)?;
        }
        let PoolSize { pages, state_slots } = size;
        let pool = device.allocate_pool(pages, if own_layout.state_bytes > 0 { state_slots } else { 0 })?;
        // A rank that served now would wait in its first step for the slowest to load.
        group.iter().try_for_each(|group| group::check_ranks(group, settings, fingerprint, choice, limits))?;

        let (tokens, bytes) = (pages * PAGE_TOKENS, Bytes(own_layout.pool_bytes(pages)));
        tracing::info!("loaded on {choice}, with a {} KV pool of {tokens} tokens ({bytes})", settings.kv_cache_dtype);
        let (max_num_seqs, max_num_batched_tokens) =
            (size.seats(settings.max_num_seqs(choice)), settings.max_num_batched_tokens(choice));
        if state_slots > 0 {
            tracing::info!(
                "{state_slots} state slots of {} hold snapshots and up to {max_num_seqs} running sequences",
                Bytes(layout.state_bytes)
            );
        }
        if max_model_len < checkpoint.max_model_len() && !settings.tower_only {
            let limit = checkpoint.max_model_len();
            tracing::info!("sequences are limited to the {max_model_len} tokens that the pool holds, not {limit}");
        }
        let balancing = settings.balancing.zip(links.clone()).filter(|_| network.device.spare_experts > 0);
        let balancer = balancing.map(|(balancing, links)| Balancer::new(links, &network, balancing.interval));
        let runner = Box::new(Runner { network, weights: loaded, activations, balancer, device });
        let (part, pool) = take_part(runner, pool, model, settings, size, &weight_files)?;
        Ok(Self {
            part,
            encoder,
            can_step: !settings.tower_only,
            pool,
            capacity: Capacity {
                pages,
                state_slots,
                unsaved_snapshots: memory::pages_worth_a_saved_snapshot(&layout),
                snapshot_interval: memory::snapshot_interval(&layout, max_num_batched_tokens),
                vocab: model.vocab,
                max_model_len,
                max_num_seqs,
                max_num_batched_tokens,
                num_speculative_tokens: settings.num_speculative_tokens,
                max_in_flight: settings.max_in_flight(choice),
                chunk_alignment: settings.chunk_alignment(choice),
            },
            fingerprint,
            weight_files,
            resident,
            device: choice,
            group,
            rank,
            expert_counters: links.filter(|_| rank.sizes.experts > 1).map(|links| links.counters),
            in_flight: VecDeque::new(),
            passes: 0,
            drawn: Vec::new(),
        })
    }
}

/// Makes a rank's runner a leader's or a follower's. A leader's pool then stands for those of its whole replica.
fn take_part(
    runner: Box<dyn ModelRunner>,
    pool: Arc<dyn Pool>,
    model: &ModelConfig,
    settings: &Settings,
    size: PoolSize,
    files: &WeightFiles,
) -> Result<(Part, Arc<dyn Pool>), Error> {
    let Some(group) = settings.group.as_ref().filter(|group| group.size() > 1) else {
        return Ok((Part::Leads(runner), pool));
    };
    let (rank, whole, dtype) = (settings.rank(), settings.whole(model), settings.kv_cache_dtype);
    let executor = Executor::new(runner, group.clone(), rank, !pool.state_buffers().is_empty(), files.clone());
    if !rank.is_leader() {
        return Ok((Part::Follows(Follower::new(executor, Arc::clone(&pool)).into()), pool));
    }
    let shard_of = |index| settings.network_of(rank.sizes.rank(index), model, false).device.shard(&whole, dtype);
    let (mut shards, mut links) = (vec![(Arc::clone(&pool), shard_of(rank.index)?)], Vec::new());
    for follower in rank.followers() {
        let (theirs, link) = group::reach_pool(group, follower, &*pool);
        shards.push((theirs, shard_of(follower)?));
        links.push(link);
    }
    let whole_pages: Arc<dyn Pool> = match shards.len() {
        1 => pool,
        _ => Arc::new(Arc::new(ShardedPool::new(&whole.layout(dtype)?, size.pages, size.state_slots, shards))),
    };
    Ok((Part::Leads(Box::new(Leader::new(executor, links, model.hidden))), whole_pages))
}

impl From<LoadError> for Error {
    fn from(error: LoadError) -> Self {
        match error {
            // Many conversions drop the layer and keep the config.
            LoadError::Checkpoint(ref missing @ baton_checkpoint::Error::NoTensor { ref name, .. })
                if name.ends_with(".enorm.weight") || name.starts_with("mtp.") =>
            {
                Self::BadSettings(format!("--num-speculative-tokens needs the weights of an MTP layer: {missing}"))
            }
            LoadError::Checkpoint(ref missing @ baton_checkpoint::Error::NoTensor { ref name, .. })
                if name.starts_with("model.vis") =>
            {
                Self::BadSettings(format!("{missing}; --language-model-only serves it without its vision tower"))
            }
            LoadError::Checkpoint(error) => error.into(),
            LoadError::Device(error) => error.into(),
        }
    }
}

/// A pool size that is known to fit.
#[derive(Debug)]
pub(crate) struct DevicePlan {
    pub device: DeviceChoice,
    pub size: PoolSize,
    pub max_model_len: usize,
}

/// One worker's share of this host.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Placement {
    pub device: DeviceChoice,
    pub threads: usize,
    pub gpu_memory_utilization: f64,
}

/// Spreads `workers` over this host's GPUs or cores, or says why they cannot fit. It needs no weights.
pub fn place_workers(checkpoint: &Pretrained, settings: &Settings, workers: usize) -> Result<Vec<Placement>, Error> {
    settings.check(checkpoint)?;
    let threads = settings.threads.unwrap_or((cores() / workers).max(1));
    #[cfg(feature = "cuda")]
    if let ordinals @ [_, ..] = &cuda::ordinals(settings.device)?[..] {
        return cuda::place(checkpoint, settings, ordinals, workers, threads);
    }
    let DevicePlan { device, .. } = plan_cpu(checkpoint, settings, workers)?;
    // On the CPU this is a worker's share of the host's memory, from which its default pool follows.
    let gpu_memory_utilization = settings.gpu_memory_utilization / workers as f64;
    Ok(vec![Placement { device, threads, gpu_memory_utilization }; workers])
}

/// The pages that an engine would have if it were loaded on a GPU now, or why it would not fit. `None` on a CPU.
pub fn planned_pages(checkpoint: &Pretrained, settings: &Settings) -> Result<Option<usize>, Error> {
    #[cfg(feature = "cuda")]
    if let Some(&ordinal) = cuda::ordinals(settings.device)?.first() {
        return Ok(Some(cuda::plan_on(checkpoint, settings, ordinal)?.size.pages));
    }
    plan_cpu(checkpoint, settings, 1).map(|_| None)
}

/// What a token takes in a whole page, on all ranks together and without their copies.
pub fn token_bytes(checkpoint: &Pretrained, settings: &Settings) -> Result<usize, Error> {
    Ok(settings.whole(checkpoint.config()).layout(settings.kv_cache_dtype)?.bytes_per_token())
}

/// What a worker takes on a card beside its weights and its pool. It needs no GPU, but a build without the `cuda`
/// feature cannot count the kernels' scratch memory.
pub(crate) fn gpu_working_bytes(network: &Network, settings: &Settings, max_model_len: usize) -> usize {
    let limits = settings.limits(DeviceChoice::AnyCuda, max_model_len);
    let mut bytes = CONTEXT_BYTES;
    let Ok(_) = network.widths.allocate(|width| {
        bytes += 2 * width * limits.rows;
        Ok::<_, Infallible>(())
    });
    bytes +=
        network.tower.iter().flat_map(|tower| tower.tensors()).map(|(rows, width)| 2 * rows * width).sum::<usize>();
    #[cfg(feature = "cuda")]
    let bytes = bytes + cuda::scratch_bytes(network, settings, limits);
    bytes
}

fn plan_cpu(checkpoint: &Pretrained, settings: &Settings, workers: usize) -> Result<DevicePlan, Error> {
    if !matches!(settings.device, DeviceChoice::Auto | DeviceChoice::Cpu) {
        return Err(Error::NoDevice("this binary was built without the `cuda` feature: use --device cpu".into()));
    }
    let network = settings.network(checkpoint.config(), false);
    let layout = network.device.layout(settings.kv_cache_dtype)?;
    let size =
        PoolSize::new(settings, DeviceChoice::Cpu, &layout, memory::cpu_pool_bytes(settings.gpu_memory_utilization));
    // Weights that stay mapped from their files need no memory of their own. Slices of their columns are copies.
    let weights = match settings.load_format {
        LoadFormat::Auto if !checkpoint.copies_weights() && settings.parallelism.tensor == 1 => 0,
        LoadFormat::Auto | LoadFormat::Dummy => network.parameters.gpu_bytes(checkpoint),
    };
    let pool = size.bytes(&layout);
    if let Some(free) = memory::host_bytes_available().filter(|&free| workers * weights + pool > free) {
        let needs = match weights {
            0 => format!("a KV pool of {}", Bytes(pool)),
            _ => format!("{workers} x {} of weights and a KV pool of {}", Bytes(weights), Bytes(pool)),
        };
        return Err(Error::WillNotFit(format!("{needs} will not fit the {} of free memory", Bytes(free))));
    }
    let max_model_len = memory::max_model_len(settings, checkpoint.max_model_len(), size.pages)?;
    Ok(DevicePlan { device: DeviceChoice::Cpu, size, max_model_len })
}

fn cores() -> usize {
    thread::available_parallelism().map_or(1, NonZero::get)
}
