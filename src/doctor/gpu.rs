//! The driver, the cards, and the libraries that compile and multiply on them.

// Without the feature, only tests make cards.
#![cfg_attr(not(feature = "cuda"), allow(dead_code))]

use std::fs;

use baton_engine::Bytes;

use super::{Finding, Verdict};

const NVIDIA_VENDOR: &str = "0x10de";
/// How the PCI classes of display and 3D controllers begin.
const GPU_CLASS: &str = "0x03";

struct Card {
    name: String,
    free_bytes: usize,
    total_bytes: usize,
}

pub(super) fn check() -> Vec<Finding> {
    judge(cards(), is_card_on_bus())
}

/// Opening a card checks the driver's version, the card's generation, NVRTC and cuBLASLt.
#[cfg(feature = "cuda")]
fn cards() -> Option<Result<Vec<Card>, String>> {
    use baton_kernels::cuda::{Gpu, gpus};
    let card = |Gpu { name, free_bytes, total_bytes, .. }| Card { name, free_bytes, total_bytes };
    Some(gpus().map(|gpus| gpus.into_iter().map(card).collect()).map_err(|error| error.to_string()))
}

#[cfg(not(feature = "cuda"))]
fn cards() -> Option<Result<Vec<Card>, String>> {
    None
}

fn is_card_on_bus() -> bool {
    fs::read_dir("/sys/bus/pci/devices").into_iter().flatten().flatten().any(|device| {
        let begins = |file, with| fs::read_to_string(device.path().join(file)).is_ok_and(|text| text.starts_with(with));
        begins("vendor", NVIDIA_VENDOR) && begins("class", GPU_CLASS)
    })
}

/// `cards` is `None` in a build without CUDA.
fn judge(cards: Option<Result<Vec<Card>, String>>, is_card_on_bus: bool) -> Vec<Finding> {
    let (verdict, text) = match &cards {
        Some(Ok(cards)) if !cards.is_empty() => {
            let libraries = Verdict::Ok.on("CUDA", "the driver is new enough, and NVRTC and cuBLASLt load");
            return [libraries].into_iter().chain(cards.iter().enumerate().map(judge_card)).collect();
        }
        Some(Err(reason)) => (Verdict::Failure, reason.as_str()),
        _ if !is_card_on_bus => (Verdict::Ok, "none, so models run on the CPU"),
        Some(Ok(_)) => (
            Verdict::Warning,
            "there is an NVIDIA card, but CUDA lists none, so models run on the CPU; check that nvidia-smi works \
             here, and CUDA_VISIBLE_DEVICES",
        ),
        None => (Verdict::Warning, "there is an NVIDIA card, but this build cannot use it; build with --features cuda"),
    };
    vec![verdict.on("GPU", text)]
}

fn judge_card((ordinal, Card { name, free_bytes, total_bytes }): (usize, &Card)) -> Finding {
    let card = format!("cuda:{ordinal} is {name}, with {} of {} free", Bytes(*free_bytes), Bytes(*total_bytes));
    if *free_bytes < total_bytes / 2 {
        return Verdict::Warning.on("GPU", format!("{card}; nvidia-smi lists what holds the rest"));
    }
    Verdict::Ok.on("GPU", card)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn having_no_card_is_fine_but_an_unusable_one_is_not() {
        judge(Some(Ok(vec![])), false)[0].assert(Verdict::Ok, "on the CPU");
        judge(None, false)[0].assert(Verdict::Ok, "on the CPU");
        judge(Some(Ok(vec![])), true)[0].assert(Verdict::Warning, "nvidia-smi");
        judge(None, true)[0].assert(Verdict::Warning, "--features cuda");
        judge(Some(Err("libnvrtc was not found".into())), false)[0].assert(Verdict::Failure, "libnvrtc");
    }

    #[test]
    fn a_card_that_is_mostly_taken_gets_a_warning() {
        let card = |free_gib: usize| Card { name: "H100".into(), free_bytes: free_gib << 30, total_bytes: 80 << 30 };
        let findings = judge(Some(Ok(vec![card(79), card(39)])), true);
        findings[1].assert(Verdict::Ok, "cuda:0 is H100");
        findings[2].assert(Verdict::Warning, "cuda:1 is H100, with 39");
    }
}
