//! `baton status`.

use std::io::{self, Write};

use anyhow::Result;
use baton_engine::Bytes;
use baton_protocol::{BytesReceived, LinkStatus, SnapshotStatus, Status};
use baton_router::{MeshStatus, Mismatch, WorkerStatus};
use clap::Args;
use serde_json::Value;

use super::{ClientFlags, printable};

const HEADINGS: [&str; 15] = [
    "WORKER",
    "GROUP/RANK",
    "STATE",
    "HOST",
    "MODEL",
    "VERSION",
    "DEVICE",
    "RUNNING",
    "WAITING",
    "PAGES",
    "CACHED",
    "BYTES/TOKEN",
    "PREFILLED",
    "GENERATED",
    "KV RECEIVED",
];

type Row = [String; HEADINGS.len()];

#[derive(Args)]
pub(crate) struct StatusFlags {
    /// Print every field, as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    client: ClientFlags,
}

pub(crate) fn status(StatusFlags { json, client }: StatusFlags) -> Result<()> {
    let client = client.client()?;
    let text = if json { format!("{:#}\n", client.status::<Value>()?) } else { report(&client.status()?) };
    Ok(io::stdout().write_all(text.as_bytes())?)
}

fn report(MeshStatus { workers, queued, .. }: &MeshStatus) -> String {
    if workers.is_empty() {
        return "The router has no workers.\n".into();
    }
    let rows: Vec<_> = [HEADINGS.map(String::from)].into_iter().chain(workers.iter().map(row)).collect();
    // A column that no worker has a value for is left out, and so are a model and a version that all share.
    let is_shown = |&column: &usize| {
        let is_telling = |row: &Row| match HEADINGS[column] {
            "MODEL" | "VERSION" => row[column] != rows[1][column],
            _ => !row[column].is_empty(),
        };
        rows[1..].iter().any(is_telling)
    };
    let shown: Vec<_> = (0..HEADINGS.len()).filter(is_shown).collect();
    let width = |&column: &usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
    let widths: Vec<usize> = shown.iter().map(width).collect();
    let mut text = String::new();
    for row in &rows {
        let cells: Vec<_> =
            shown.iter().zip(&widths).map(|(&column, &width)| format!("{:width$}", row[column])).collect();
        text.extend([cells.join("  ").trim_end(), "\n"]);
    }
    let first = version(&workers[0]);
    if !first.is_empty() && workers.iter().all(|worker| version(worker) == first) {
        text += &format!("Every worker runs Baton {first}\n");
    }
    if let Some(queued @ 1..) = queued {
        text += &format!("Sequences in the router's queue: {queued}\n");
    }
    for worker in workers {
        if let Some(SnapshotStatus { slots_total, slots_in_use, cached, bytes_per_slot, .. }) = worker.status.snapshots
        {
            let size = Bytes(bytes_per_slot);
            text += &format!(
                "{} has {slots_total} state slots of {size}: {slots_in_use} in use, {cached} cached snapshots\n",
                worker.id
            );
        }
        for LinkStatus { peer, transport, reason, .. } in &worker.status.links {
            let source = workers.iter().find(|other| other.address == *peer).map_or(peer.to_string(), |w| w.id.clone());
            text += &format!("{} gets pages from {source} by {transport}: {reason}\n", worker.id);
        }
        for source in workers.iter().filter(|other| worker.status.unreachable.iter().any(|it| it.boot == other.boot)) {
            text += &format!("{} cannot reach {}, and is not paired with it\n", worker.id, source.id);
        }
        for Mismatch { with, fields } in &worker.mismatch {
            text += &format!("{} does not pair with {with}: they differ in {}\n", worker.id, fields.join(", "));
        }
    }
    printable(&text)
}

/// Empty if the worker does not say.
fn version(WorkerStatus { status, .. }: &WorkerStatus) -> String {
    match (&status.version, &status.commit) {
        (Some(version), Some(commit)) => format!("{version} ({commit})"),
        (version, _) => version.clone().unwrap_or_default(),
    }
}

fn row(worker @ WorkerStatus { id, state, status, model, .. }: &WorkerStatus) -> Row {
    let Status { device, load, bytes_received: BytesReceived { quic, rdma, local }, .. } = status;
    let used = [("quic", quic), ("rdma", rdma), ("local", local)].into_iter().filter(|(_, bytes)| **bytes > 0);
    let received: Vec<_> =
        used.map(|(transport, &bytes)| format!("{} by {transport}", Bytes(bytes as usize))).collect();
    [
        id.clone(),
        status.group.map(|seat| format!("{:06x}/{}", seat.group.0 >> 40, seat.rank)).unwrap_or_default(),
        state.to_string(),
        status.host.clone().unwrap_or_default(),
        model.clone().unwrap_or_default(),
        version(worker),
        device.clone(),
        load.running.to_string(),
        load.waiting.to_string(),
        format!("{}/{}", load.pages_in_use, status.pages_total),
        status.pages_cached.to_string(),
        status.bytes_per_token.to_string(),
        status.tokens_prefilled.to_string(),
        status.tokens_generated.to_string(),
        if received.is_empty() { "-".into() } else { received.join(", ") },
    ]
}
