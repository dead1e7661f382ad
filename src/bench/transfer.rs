//! `baton bench transfer`. This process receives, and starts a second one as the source.

use std::io::{self, BufRead, BufReader, Write};
use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use baton_cache::PagePool;
use baton_engine::DeviceChoice;
use baton_mesh::{Endpoint, EndpointConfig, Secret};
use baton_pages::{
    CacheDtype, Digest, Filled, Fingerprint, HostPool, Layout, ModelId, PAGE_TOKENS, PageId, Pool, Region, Reserved,
    Span,
};
use baton_protocol::{Fill, Peer, Request, random_u64};
use baton_transfer::{Supply, Transfer, Tuning};
use clap::Args;
use serde::de::DeserializeOwned;
use tokio::runtime::Runtime;
use tokio::sync::mpsc;

use crate::flags::{TransferFlags, bind_address, count};

/// DeepSeek-V2-Lite's cache in bf16. A block is one layer of one page.
const LAYERS: usize = 27;
const ROW_BYTES: usize = 1152;
const BLOCK_BYTES: usize = PAGE_TOKENS * ROW_BYTES;
/// Generous, because the benchmark keeps every core busy.
const PEER_TIMEOUT: Duration = Duration::from_secs(20);
/// The unit of CPU time in `/proc`.
const TICKS_PER_S: f64 = 100.0;

#[derive(Args)]
pub(crate) struct Flags {
    /// Where both pools are: cpu, cuda or cuda:N
    #[arg(long, default_value = "cpu")]
    device: DeviceChoice,
    /// Pages to move in a round. Each is 27 blocks of 73,728 bytes
    #[arg(long, default_value_t = 512, value_name = "N", value_parser = count(1..=1 << 14))]
    pages: usize,
    /// Rounds to time, after one that warms up
    #[arg(long, default_value_t = 5, value_name = "N", value_parser = count(1..=1000))]
    rounds: usize,
    /// Cores that each end copies or encrypts on [default: all, up to 8]
    #[arg(long, value_name = "N", value_parser = count(1..=64))]
    lanes: Option<usize>,
    /// Start the source through this command, such as "ip netns exec NAME" or "ssh HOST"
    #[arg(long, value_name = "COMMAND")]
    source_via: Option<String>,
    /// The source's address
    #[arg(long, default_value = "127.0.0.1", value_name = "ADDR[:PORT]", value_parser = bind_address)]
    source_bind: SocketAddr,
    /// This process's address
    #[arg(long, default_value = "127.0.0.1", value_name = "ADDR[:PORT]", value_parser = bind_address)]
    receiver_bind: SocketAddr,
    /// Print the figures as JSON
    #[arg(long)]
    json: bool,
    /// Be the source, for the process that has our standard input and output.
    #[arg(long, hide = true)]
    as_source: bool,
    #[command(flatten)]
    transfer: TransferFlags,
}

pub(super) fn run(flags: &Flags) -> Result<()> {
    if flags.as_source {
        return be_source(flags);
    }
    let secret = format!("{:016x}{:016x}", random_u64(), random_u64());
    let end = End::new(flags, flags.receiver_bind, &secret)?;
    let mut source = Source::start(flags)?;
    let peer: Peer = source.ask(&secret)?;

    let gigabytes = (flags.pages * LAYERS * BLOCK_BYTES) as f64 / 1e9;
    let (mut rates, mut cpu_s) = (Vec::new(), 0.0);
    for round in 0..=flags.rounds {
        let pages = end.scattered(2);
        pages.iter().try_for_each(|page| end.pool.write(&end.spans(page.id()), &vec![0; LAYERS * BLOCK_BYTES]))?;
        let (before, started) = (source.ask::<f64>("")? + cpu_seconds()?, Instant::now());
        let received =
            end.runtime.block_on(end.transfer.pull(peer, end.fill(), pages)).map_err(|failed| failed.error)?;
        let (seconds, after) = (started.elapsed().as_secs_f64(), source.ask::<f64>("")? + cpu_seconds()?);
        end.check(&received.pages)?;
        if round > 0 {
            rates.push(gigabytes / seconds);
            cpu_s += after - before;
        }
    }
    rates.sort_by(f64::total_cmp);
    let (gb_per_s, cpu_s_per_gb) = (rates[rates.len() / 2], cpu_s / gigabytes / flags.rounds as f64);
    let link = end.transfer.links().pop().context("the source has gone")?;
    let blocks = flags.pages * LAYERS;
    let report = match flags.json {
        true => serde_json::json!({
            "transport": link.transport, "reason": link.reason, "blocks": blocks, "block_bytes": BLOCK_BYTES,
            "gb_per_s": gb_per_s, "cpu_s_per_gb": cpu_s_per_gb,
        })
        .to_string(),
        false => format!(
            "{} ({})\n{blocks} blocks of {BLOCK_BYTES} bytes: {gb_per_s:.2} GB/s, {cpu_s_per_gb:.2} CPU seconds a GB",
            link.transport, link.reason
        ),
    };
    Ok(writeln!(io::stdout(), "{report}")?)
}

/// Reads the secret and prints its address. It then answers each line with its CPU time, until its input ends.
fn be_source(flags: &Flags) -> Result<()> {
    let mut lines = io::stdin().lines();
    let end = End::new(flags, flags.source_bind, &lines.next().context("no secret was given")??)?;
    let pages: Arc<[Filled]> = end.scattered(1).into_iter().map(Reserved::commit).collect();
    for (index, page) in pages.iter().enumerate() {
        end.pool.write(&end.spans(page.id()), end.contents(index))?;
    }
    let (endpoint, transfer) = (end.endpoint.clone(), end.transfer.clone());
    end.runtime.spawn(async move {
        while let Some((request, stream)) = endpoint.accept().await {
            let (transfer, pages) = (transfer.clone(), Arc::clone(&pages));
            tokio::spawn(async move {
                let Request::Fill(fill) = request else { return transfer.serve_link(stream).await };
                let (supply, supplies) = mpsc::channel(2);
                supply.try_send(Supply::Pages(pages.iter().map(Filled::pin).collect())).ok();
                supply.try_send(Supply::Done { cached_tokens: 0 }).ok();
                if let Err(error) = transfer.serve(stream, &fill, supplies).await {
                    tracing::warn!("a fill could not be served: {error}");
                }
            });
        }
    });
    writeln!(io::stdout(), "{}", serde_json::to_string(&end.endpoint.peer())?)?;
    lines.try_for_each(|_| Ok(writeln!(io::stdout(), "{}", cpu_seconds()?)?))
}

/// The other process. It ends when its input does, so it cannot outlive this one.
struct Source(Child);

impl Source {
    fn start(flags: &Flags) -> Result<Self> {
        let via = flags.source_via.iter().flat_map(|via| via.split_whitespace()).map(Into::into);
        let mut words: Vec<_> = via.chain([env::current_exe()?.into_os_string()]).collect();
        // A remote shell would split the value of --source-via, which the source has no use for.
        let is_via =
            |word: &str| Some(word.strip_prefix("--source-via=").unwrap_or(word)) == flags.source_via.as_deref();
        words.extend(env::args().skip(1).filter(|word| word != "--source-via" && !is_via(word)).map(Into::into));
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).arg("--as-source").stdin(Stdio::piped()).stdout(Stdio::piped());
        Ok(Self(command.spawn().with_context(|| format!("cannot run {}", words[0].display()))?))
    }

    fn ask<T: DeserializeOwned>(&mut self, line: &str) -> Result<T> {
        let (input, output) = self.0.stdin.as_mut().zip(self.0.stdout.as_mut()).context("the source has no pipes")?;
        let mut answer = String::new();
        match writeln!(input, "{line}").and_then(|()| BufReader::new(output).read_line(&mut answer)) {
            Ok(1..) => serde_json::from_str(&answer).with_context(|| format!("the source printed {answer:?}")),
            _ => bail!("the source process ended early"),
        }
    }
}

impl Drop for Source {
    /// Waiting closes its input first.
    fn drop(&mut self) {
        self.0.wait().ok();
    }
}

/// What both processes have.
struct End {
    transfer: Transfer,
    endpoint: Endpoint,
    pool: Arc<dyn Pool>,
    claims: PagePool,
    /// Each page of the fill is a window on this.
    noise: Vec<u8>,
    runtime: Runtime,
}

impl End {
    fn new(flags: &Flags, bind: SocketAddr, secret: &str) -> Result<Self> {
        let runtime = Runtime::new()?;
        let handle = runtime.handle().clone();
        let _inside = handle.enter();
        let layout =
            Layout::without_state((0..LAYERS).map(|layer| Region::of_tokens(layer, vec![ROW_BYTES])).collect());
        let pool = pool(flags.device, &layout, flags.pages)?;
        let secret = Secret::from_bytes(secret.as_bytes())?;
        let endpoint = Endpoint::bind(EndpointConfig { bind, advertise: None, secret, peer_timeout: PEER_TIMEOUT })?;
        let mut tuning = Tuning::default();
        tuning.lanes = flags.lanes.and_then(NonZeroUsize::new).unwrap_or(tuning.lanes);
        let transfer = Transfer::tuned(flags.transfer.config(), tuning, endpoint.clone(), Arc::clone(&pool))?;
        let digests =
            (0..(LAYERS * BLOCK_BYTES + flags.pages).div_ceil(32)).map(|index| Digest::of([index.to_le_bytes()]));
        let noise = digests.flat_map(|digest| *digest.as_bytes()).collect();
        Ok(Self { transfer, endpoint, pool, claims: PagePool::new(flags.pages, None), noise, runtime })
    }

    /// Every page of the pool, in an order that `seed` picks.
    fn scattered(&self, seed: PageId) -> Vec<Reserved> {
        let mut pages = self.claims.reserve(self.claims.usage().total).expect("the last round has let go of its pages");
        pages.sort_by_cached_key(|page| Digest::of([seed, page.id()].map(PageId::to_le_bytes)));
        pages
    }

    fn spans(&self, page: PageId) -> Vec<Span> {
        self.pool.buffers().iter().map(|buffer| buffer.span(page, PAGE_TOKENS)).collect()
    }

    fn contents(&self, index: usize) -> &[u8] {
        &self.noise[index..index + LAYERS * BLOCK_BYTES]
    }

    /// Compares every byte, without trusting the engine's checksums.
    fn check(&self, pages: &[Filled]) -> Result<()> {
        let mut bytes = vec![0; LAYERS * BLOCK_BYTES];
        for (index, page) in pages.iter().enumerate() {
            self.pool.read(&self.spans(page.id()), &mut bytes)?;
            ensure!(bytes == self.contents(index), "page {index} arrived with the wrong bytes");
        }
        Ok(())
    }

    fn fill(&self) -> Fill {
        let name = Digest::of(["bench"]);
        let model = ModelId { weights: name, tokenizer: name, config: name };
        let fingerprint = Fingerprint { model, kv_cache_dtype: CacheDtype::Bf16, layout: name, draft_layer: false };
        let tokens = (0..).take(self.claims.usage().total * PAGE_TOKENS).collect();
        Fill::new(fingerprint, tokens)
    }
}

fn pool(device: DeviceChoice, layout: &Layout, pages: usize) -> Result<Arc<dyn Pool>> {
    match device {
        DeviceChoice::Cpu => Ok(Arc::new(HostPool::new(layout, pages)?)),
        DeviceChoice::Auto => bail!("--device must say where the pools are: cpu, cuda or cuda:N"),
        #[cfg(feature = "cuda")]
        DeviceChoice::AnyCuda => pool(DeviceChoice::Cuda(0), layout, pages),
        #[cfg(feature = "cuda")]
        DeviceChoice::Cuda(ordinal) => Ok(baton_kernels::cuda::bare_pool(ordinal, layout, pages)?),
        #[cfg(not(feature = "cuda"))]
        _ => bail!("--device cuda needs a baton that was built with the feature `cuda`"),
    }
}

/// User and system time of every thread.
fn cpu_seconds() -> Result<f64> {
    let stat = fs::read_to_string("/proc/self/stat")?;
    let after_name = stat.rsplit(')').next().unwrap_or_default();
    let ticks = after_name.split_whitespace().skip(11).take(2).map(str::parse::<f64>).sum::<Result<f64, _>>()?;
    Ok(ticks / TICKS_PER_S)
}
