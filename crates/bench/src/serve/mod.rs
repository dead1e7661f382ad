//! `baton bench serve`: load for any OpenAI endpoint, and what its clients would have seen.
//!
//! `workload` says what to ask and when, `drive` keeps to that, `target` speaks HTTP and `answer` times each stream.
//! `report` makes figures of the answers, which `table` and `plot` show.

mod answer;
mod drive;
mod plot;
mod report;
mod table;
mod target;
mod workload;

use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Args;

use report::{Goal, Report};
use target::{Target, TargetFlags};
use workload::{Workload, WorkloadFlags};

#[derive(Args)]
pub struct Options {
    /// Count the requests that meet all of these: ttft:MS, tpot:MS, e2el:MS, and itl:MS for the longest gap
    #[arg(long, value_name = "NAME:MS", num_args = 1.., value_delimiter = ',')]
    goodput: Vec<Goal>,
    /// Print the figures as JSON
    #[arg(long)]
    json: bool,
    /// Draw the run in this SVG file
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
    #[command(flatten)]
    target: TargetFlags,
    #[command(flatten)]
    workload: WorkloadFlags,
}

/// Prints the figures. A request fails when it has waited `timeout` for a token. `listen` is called as the first is
/// about to go, and the run ends early if what it returns resolves.
pub async fn run<Interrupt: Future<Output = ()>>(
    Options { goodput, json, plot, target, workload }: Options,
    timeout: Duration,
    listen: impl FnOnce() -> Result<Interrupt>,
) -> Result<()> {
    let workload = Workload::new(workload)?;
    let target = Target::new(target, timeout).await?;
    // Made first, so that a wrong path does not cost a whole run.
    let create = |path: PathBuf| File::create(&path).with_context(|| format!("cannot write {}", path.display()));
    let plot = plot.map(create).transpose()?;

    let (model, load) = (target.model.clone(), workload.to_string());
    let run = drive::run(target, workload, listen()?).await?;
    let report = Report::new(model, load, &run, &goodput);
    writeln!(io::stdout(), "{}", if json { serde_json::to_string(&report)? } else { table::write(&report) })?;
    if let Some(mut file) = plot {
        file.write_all(plot::draw(&report, &run).as_bytes()).context("cannot write the plot")?;
    }
    ensure!(report.failed == 0, "{} of {} requests failed", report.failed, run.answers.len() + run.background.len());
    ensure!(!run.interrupted, "the run was interrupted");
    Ok(())
}

/// A server's words, without the characters that would command a terminal or start another line.
fn printable(text: &str) -> String {
    text.chars().map(|c| if c.is_whitespace() { ' ' } else { c }).filter(|c| !c.is_control()).collect()
}
