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
    is_exclusive: bool,
}

struct Cuda {
    /// By ordinal, or why that one cannot be used.
    cards: Vec<Result<Card, String>>,
    nccl_version: Option<String>,
}

pub(super) fn check() -> Vec<Finding> {
    judge(cuda(), is_card_on_bus())
}

/// A survey checks the card's generation, and the driver against NVRTC and cuBLASLt.
#[cfg(feature = "cuda")]
fn cuda() -> Option<Cuda> {
    use baton_kernels::cuda::{Gpu, gpu_count, nccl_version, survey};
    let card = |ordinal| {
        let Gpu { name, free_bytes, total_bytes, seats } = survey(ordinal).map_err(|error| error.to_string())?;
        Ok(Card { name, free_bytes, total_bytes, is_exclusive: seats.is_some() })
    };
    Some(Cuda { cards: (0..gpu_count()).map(card).collect(), nccl_version: nccl_version() })
}

#[cfg(not(feature = "cuda"))]
fn cuda() -> Option<Cuda> {
    None
}

fn is_card_on_bus() -> bool {
    fs::read_dir("/sys/bus/pci/devices").into_iter().flatten().flatten().any(|device| {
        let begins = |file, with| fs::read_to_string(device.path().join(file)).is_ok_and(|text| text.starts_with(with));
        begins("vendor", NVIDIA_VENDOR) && begins("class", GPU_CLASS)
    })
}

/// `cuda` is `None` in a build without it.
fn judge(cuda: Option<Cuda>, is_card_on_bus: bool) -> Vec<Finding> {
    let (verdict, text) = match &cuda {
        Some(cuda @ Cuda { cards, .. }) if cards.iter().any(Result::is_ok) => {
            let libraries = Verdict::Ok.on("CUDA", "NVRTC and cuBLASLt load, and the driver is new enough for them");
            return [libraries, judge_nccl(cuda)].into_iter().chain(cards.iter().enumerate().map(judge_card)).collect();
        }
        Some(Cuda { cards, .. }) if let Some(Err(reason)) = cards.first() => (Verdict::Failure, reason.as_str()),
        _ if !is_card_on_bus => (Verdict::Ok, "none, so models run on the CPU"),
        Some(_) => (
            Verdict::Warning,
            "there is an NVIDIA card, but CUDA lists none, so models run on the CPU; check that nvidia-smi works \
             here, and CUDA_VISIBLE_DEVICES",
        ),
        None => (Verdict::Warning, "there is an NVIDIA card, but this build cannot use it; build with --features cuda"),
    };
    vec![verdict.on("GPU", text)]
}

fn judge_nccl(Cuda { cards, nccl_version }: &Cuda) -> Finding {
    let Some(version) = nccl_version else {
        let verdict = if cards.len() > 1 { Verdict::Warning } else { Verdict::Ok };
        return verdict.on("NCCL", "not found, so a worker can use only one GPU; add libnccl.so.2 to LD_LIBRARY_PATH");
    };
    Verdict::Ok.on("NCCL", format!("version {version}"))
}

fn judge_card((ordinal, card): (usize, &Result<Card, String>)) -> Finding {
    let Card { name, free_bytes, total_bytes, is_exclusive } = match card {
        Ok(card) => card,
        Err(reason) => return Verdict::Warning.on("GPU", format!("cuda:{ordinal} is passed over: {reason}")),
    };
    let mut card = format!("cuda:{ordinal} is {name}, with {} of {} free", Bytes(*free_bytes), Bytes(*total_bytes));
    if *is_exclusive {
        card += ", in exclusive mode";
    }
    if *free_bytes < total_bytes / 2 {
        return Verdict::Warning.on("GPU", format!("{card}; nvidia-smi lists what holds the rest"));
    }
    Verdict::Ok.on("GPU", card)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn card(free_gib: usize) -> Result<Card, String> {
        Ok(Card { name: "H100".into(), free_bytes: free_gib << 30, total_bytes: 80 << 30, is_exclusive: false })
    }

    fn without_nccl(cards: Vec<Result<Card, String>>) -> Option<Cuda> {
        Some(Cuda { cards, nccl_version: None })
    }

    #[test]
    fn having_no_card_is_fine_but_an_unusable_one_is_not() {
        judge(without_nccl(vec![]), false)[0].assert(Verdict::Ok, "on the CPU");
        judge(None, false)[0].assert(Verdict::Ok, "on the CPU");
        judge(without_nccl(vec![]), true)[0].assert(Verdict::Warning, "nvidia-smi");
        judge(None, true)[0].assert(Verdict::Warning, "--features cuda");
        judge(without_nccl(vec![Err("libnvrtc was not found".into())]), false)[0].assert(Verdict::Failure, "libnvrtc");
    }

    #[test]
    fn a_card_that_is_mostly_taken_or_too_old_gets_a_warning() {
        let findings = judge(without_nccl(vec![card(79), card(39), Err("it is sm_75".into())]), true);
        findings[2].assert(Verdict::Ok, "cuda:0 is H100");
        findings[3].assert(Verdict::Warning, "cuda:1 is H100, with 39");
        findings[4].assert(Verdict::Warning, "cuda:2 is passed over: it is sm_75");
    }

    #[test]
    fn nccl_is_missed_where_there_are_several_cards() {
        judge(without_nccl(vec![card(79)]), true)[1].assert(Verdict::Ok, "not found");
        judge(without_nccl(vec![card(79), card(79)]), true)[1].assert(Verdict::Warning, "libnccl.so.2");
        let cuda = Cuda { cards: vec![card(79), card(79)], nccl_version: Some("2.30.7".into()) };
        judge(Some(cuda), true)[1].assert(Verdict::Ok, "2.30.7");
    }
}
