//! `baton bench kernels`.

use anyhow::Result;
use clap::Args;

#[derive(Args)]
pub(crate) struct Flags {
    /// Print the figures as JSON
    #[arg(long)]
    json: bool,
}

#[cfg(not(feature = "cuda"))]
pub(super) fn run(_: &Flags) -> Result<()> {
    anyhow::bail!("`baton bench kernels` times CUDA kernels, and this binary was built without the `cuda` feature")
}

#[cfg(feature = "cuda")]
pub(super) fn run(flags: &Flags) -> Result<()> {
    use std::io::{self, Write};

    use baton_kernels::cuda;

    anyhow::ensure!(
        cuda::gpu_count() > 0,
        "`baton bench kernels` times CUDA kernels, and no NVIDIA driver or GPU was found"
    );
    let report = cuda::bench::run(0)?;
    Ok(writeln!(io::stdout(), "{}", if flags.json { format::json(&report) } else { format::table(&report) })?)
}

#[cfg(feature = "cuda")]
mod format {
    use baton_engine::Bytes;
    use baton_kernels::cuda::bench::{Report, Timing, Work};
    use serde_json::json;

    pub(super) fn json(report: &Report) -> String {
        let timing = |timing: &Timing| {
            json!({
                "attention": timing.attention,
                "heads": timing.heads,
                "kv_cache_dtype": timing.dtype.to_string(),
                "batch": timing.work.sequences,
                "queries": timing.work.queries,
                "context": timing.work.context,
                "stage": timing.stage,
                "us": timing.seconds * 1e6,
                "floor_us": timing.floor_seconds * 1e6,
                "share_of_floor": timing.share_of_floor(),
            })
        };
        let report = json!({
            "gpu": report.gpu,
            "copy_gb_per_s": report.ceilings.bytes_per_second / 1e9,
            "bf16_tflops": report.ceilings.flops / 1e12,
            "indexer_scratch_bytes": report.indexer_scratch_bytes,
            "max_rows": report.max_rows,
            "max_context": report.max_context,
            "timings": Vec::from_iter(report.timings.iter().map(timing)),
        });
        report.to_string()
    }

    fn title(timing: &Timing) -> String {
        let Timing { attention, heads, dtype, work: Work { sequences, queries, context }, .. } = timing;
        let work =
            if *queries == 1 { format!("decode, batch {sequences}") } else { format!("prefill, {queries} queries") };
        format!("{attention} {work}, context {context}, {heads} heads, {dtype} pages")
    }

    pub(super) fn table(report: &Report) -> String {
        let Report { gpu, ceilings, indexer_scratch_bytes, max_rows, max_context, timings } = report;
        let (copy, product) = (ceilings.bytes_per_second / 1e9, ceilings.flops / 1e12);
        let mut lines = vec![
            format!("{gpu}: a copy moves {copy:.0} GB/s, and a bf16 product reaches {product:.0} TFLOP/s"),
            format!(
                "indexer scratch: {} for steps of {max_rows} rows and contexts of {max_context} tokens",
                Bytes(*indexer_scratch_bytes)
            ),
        ];
        for case in timings.chunk_by(|a, b| title(a) == title(b)) {
            lines.push(format!("\n{}", title(&case[0])));
            lines.extend(case.iter().map(|timing @ Timing { stage, seconds, floor_seconds, .. }| {
                let (us, floor, share) = (seconds * 1e6, floor_seconds * 1e6, 100.0 * timing.share_of_floor());
                format!("  {stage:<17}{us:>8.1} µs   floor {floor:>7.1} µs {share:>4.0}%")
            }));
        }
        lines.join("\n")
    }
}
