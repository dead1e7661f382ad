//! The Helm chart and `--release`, against a real API server and controller manager.

mod chart;
mod cluster;
mod groups;
mod node;
mod release;
mod serving;

use serde_json::Value;

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

#[track_caller]
fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is not text"))
}
