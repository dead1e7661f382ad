//! Finding cards, and sharing their memory between weights, scratch and pages.

use std::cmp::Reverse;

use baton_kernels::Limits;
use baton_kernels::cuda::{self, Cuda, Gpu};
use baton_models::{Network, Pretrained};

use crate::load::DevicePlan;
use crate::{Budget, DeviceChoice, Engine, Error, Placement, Settings, SupplyWeights};

/// A card with less than one part in this many free is full. A worker leaves a tenth by default.
const FULL_PARTS: usize = 8;

/// The cards that `choice` allows. None means the CPU.
pub(crate) fn ordinals(choice: DeviceChoice) -> Result<Vec<usize>, Error> {
    if choice == DeviceChoice::Cpu {
        return Ok(Vec::new());
    }
    match (choice, cuda::gpu_count()) {
        (DeviceChoice::Auto, count) | (DeviceChoice::AnyCuda, count @ 1..) => Ok((0..count).collect()),
        (DeviceChoice::Cuda(ordinal), count) if ordinal < count => Ok(vec![ordinal]),
        (_, 0) => Err(Error::NoDevice(format!("--device {choice}: no NVIDIA driver or GPU was found"))),
        (_, count) => Err(Error::NoDevice(format!("--device {choice}: the last GPU here is cuda:{}", count - 1))),
    }
}

/// What fits the card now.
pub(crate) fn plan_on(checkpoint: &Pretrained, settings: &Settings, ordinal: usize) -> Result<DevicePlan, Error> {
    let gpu = cuda::keep_open(ordinal)?;
    let budget = gpu.free_bytes.min((gpu.total_bytes as f64 * settings.gpu_memory_utilization) as usize);
    plan(checkpoint, settings, ordinal, budget)
}

/// What is free on the card, less what graphs and the driver may yet take.
pub(crate) fn room_for_a_pool(ordinal: usize) -> Result<usize, Error> {
    Ok(cuda::keep_open(ordinal)?.free_bytes.saturating_sub(1 << 30))
}

pub(crate) fn load(
    checkpoint: &Pretrained,
    settings: &Settings,
    ordinal: usize,
    supply: SupplyWeights,
) -> Result<Engine, Error> {
    let plan = plan_on(checkpoint, settings, ordinal)?;
    let limits = settings.limits(plan.device, plan.max_model_len);
    let spec = settings.network(checkpoint.config(), false).device;
    let device = Cuda::new(ordinal, &spec, settings.kv_cache_dtype, limits, settings.cuda_graphs)?;
    Engine::assemble(device, checkpoint, settings, plan, supply)
}

pub(crate) fn scratch_bytes(network: &Network, settings: &Settings, limits: Limits) -> usize {
    let (spec, dtype) = (&network.device, settings.kv_cache_dtype);
    let tower = network.tower.as_ref().map_or(0, |tower| cuda::Tower::scratch_bytes(tower.spec));
    Cuda::scratch_bytes(spec, dtype, limits) + tower
}

pub(crate) fn place(
    checkpoint: &Pretrained,
    settings: &Settings,
    ordinals: &[usize],
    workers: usize,
    threads: usize,
) -> Result<Vec<Placement>, Error> {
    let surveyed = ordinals.iter().map(|&ordinal| Ok((ordinal, cuda::survey(ordinal)?)));
    let (usable, unusable): (Vec<Result<_, Error>>, _) = surveyed.partition(Result::is_ok);
    // An old card that only drives a display does not keep the others from serving.
    let cards = if usable.is_empty() { unusable } else { usable };
    share(checkpoint, settings, cards.into_iter().collect::<Result<_, _>>()?, workers, threads)
}

/// Each worker's card. It does not depend on the model, so the roles of one host agree on it.
fn deal(mut cards: Vec<(usize, Gpu)>, workers: usize) -> Result<Vec<(usize, Gpu)>, Error> {
    let is_open = |gpu: &Gpu| gpu.seats != Some(0) && gpu.free_bytes >= gpu.total_bytes / FULL_PARTS;
    if cards.iter().any(|(_, gpu)| is_open(gpu)) {
        cards.retain(|(_, gpu)| is_open(gpu));
    }
    // Workers that are added later then find the cards that the first left free.
    cards.sort_by_key(|(_, gpu)| Reverse(gpu.free_bytes >> 30));
    let round = |round| cards.iter().filter(move |(_, gpu)| gpu.seats.is_none_or(|seats| round < seats));
    let dealt = Vec::from_iter((0..workers).flat_map(round).take(workers).cloned());
    if dealt.len() < workers {
        return Err(Error::WillNotFit(format!(
            "{workers} processes need a GPU, but the cards here are in exclusive mode and admit {} more: start fewer, \
             or let them share with `nvidia-smi --compute-mode=DEFAULT`",
            dealt.len()
        )));
    }
    Ok(dealt)
}

/// Deals workers out over the cards, and divides each card's free memory among those that share it.
fn share(
    checkpoint: &Pretrained,
    settings: &Settings,
    cards: Vec<(usize, Gpu)>,
    workers: usize,
    threads: usize,
) -> Result<Vec<Placement>, Error> {
    let dealt = deal(cards, workers)?;
    let place = |&(ordinal, ref gpu): &(usize, Gpu)| {
        let sharing = dealt.iter().filter(|(other, _)| *other == ordinal).count();
        let usable = (gpu.free_bytes as f64 * settings.gpu_memory_utilization) as usize;
        match plan(checkpoint, settings, ordinal, usable / sharing) {
            Ok(DevicePlan { device, .. }) => {
                let gpu_memory_utilization = (usable / sharing) as f64 / gpu.total_bytes as f64;
                Ok(Placement { device, threads, gpu_memory_utilization })
            }
            Err(error) if sharing > 1 && plan(checkpoint, settings, ordinal, usable).is_ok() => {
                Err(Error::WillNotFit(format!(
                    "{error}. {sharing} workers share that card and one alone would fit: --prefill 0 serves with one \
                     copy of the weights"
                )))
            }
            Err(error) => Err(error),
        }
    };
    dealt.iter().map(place).collect()
}

fn plan(checkpoint: &Pretrained, settings: &Settings, ordinal: usize, budget: usize) -> Result<DevicePlan, Error> {
    let (budget, device) = (Budget::new(checkpoint, settings, budget)?, DeviceChoice::Cuda(ordinal));
    let max_model_len = budget.max_model_len(checkpoint, settings, &device.to_string())?;
    Ok(DevicePlan { device, size: budget.size, max_model_len })
}

#[cfg(test)]
mod tests {
    use baton_checkpoint::Spec;

    use super::*;

    /// Places workers with V2-Lite's 29.3 GiB of weights on idle cards of the given sizes.
    fn place_v2_lite(cards_gib: &[usize], workers: usize) -> Result<Vec<Placement>, Error> {
        let model = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/reference/v2-lite").into();
        let checkpoint = Pretrained::open(&Spec { model, revision: None, max_model_len: None }).unwrap();
        let cards = cards_gib.iter().map(|&gib| card(gib, gib, None)).enumerate().collect();
        share(&checkpoint, &Settings::default(), cards, workers, 1)
    }

    fn card(free_gib: usize, total_gib: usize, seats: Option<usize>) -> Gpu {
        Gpu { name: "test".into(), free_bytes: free_gib << 30, total_bytes: total_gib << 30, seats }
    }

    /// Deals workers out over cards of 80 GiB, given by their free GiB and their seats.
    fn dealt(cards: &[(usize, Option<usize>)], workers: usize) -> Result<Vec<usize>, Error> {
        let cards = cards.iter().map(|&(free_gib, seats)| card(free_gib, 80, seats)).enumerate().collect();
        Ok(deal(cards, workers)?.into_iter().map(|(ordinal, _)| ordinal).collect())
    }

    #[test]
    fn a_full_card_is_passed_over_while_there_is_another() {
        assert_eq!(dealt(&[(0, None), (60, None), (8, None), (79, None)], 3).unwrap(), [3, 1, 3]);
        assert_eq!(dealt(&[(0, None), (8, None)], 1).unwrap(), [1]);
    }

    #[test]
    fn a_card_in_exclusive_mode_takes_one_worker_or_none() {
        let cards = [(79, Some(0)), (79, Some(1)), (79, Some(1)), (40, None)];
        assert_eq!(dealt(&cards, 5).unwrap(), [1, 2, 3, 3, 3]);
        let refusal = dealt(&cards[..3], 3).unwrap_err().to_string();
        assert!(refusal.contains("exclusive mode and admit 2 more"), "{refusal}");
    }

    #[cfg(feature = "nvrtc-tests")]
    #[test]
    fn published_hybrids_compile_for_ampere_and_hopper() {
        use baton_pages::CacheDtype::{Bf16, Fp8};

        for (name, ampere, hopper) in
            [("gpt-oss-20b", Fp8, Bf16), ("qwen3.5-35b-fp8", Fp8, Bf16), ("v4-flash", Bf16, Fp8)]
        {
            let model = format!("{}/../../tests/reference/{name}", env!("CARGO_MANIFEST_DIR"));
            let checkpoint = Pretrained::open(&Spec { model, revision: None, max_model_len: None }).unwrap();
            let (settings, target) = (Settings::default(), cuda::Target::best);
            let (spec, limits) =
                (settings.network(checkpoint.config(), false).device, settings.limits(DeviceChoice::AnyCuda, 65536));
            for (dtype, target) in [(ampere, target(80)), (hopper, target(90))] {
                let cubins =
                    Cuda::compile(&spec, dtype, limits, target).unwrap_or_else(|error| panic!("{name}: {error}"));
                assert!(cubins.iter().all(|cubin| cubin.starts_with(b"\x7fELF")), "{name}");
            }
        }
    }

    #[test]
    fn workers_on_one_card_split_its_memory() {
        let placed = place_v2_lite(&[80, 80], 3).unwrap();
        let shares: Vec<_> = placed.iter().map(|p| format!("{} {:.2}", p.device, p.gpu_memory_utilization)).collect();
        assert_eq!(shares, ["cuda:0 0.45", "cuda:1 0.90", "cuda:0 0.45"]);
    }

    #[test]
    fn colocated_serving_is_suggested_only_where_one_copy_fits() {
        let refusal = |gib| place_v2_lite(&[gib], 2).unwrap_err().to_string();
        assert!(refusal(48).contains("29.3 GiB of weights") && refusal(48).contains("--prefill 0"), "{}", refusal(48));
        assert!(refusal(24).contains("will not fit") && !refusal(24).contains("--prefill 0"), "{}", refusal(24));
    }
}
