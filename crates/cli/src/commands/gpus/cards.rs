//! What sysfs shows of an AMD or an Intel GPU.

use std::path::Path;
use std::time::{Duration, Instant};

use sjoule_energy::limits::NO_LIMIT;
use sjoule_energy::{Fault, Power};
use sjoule_node::gpu::amd::Sensor;
use sjoule_node::gpu::{Card, Description, LimitFile, Vendor, intel};
use sjoule_node::sysfs;

/// Intel's drivers give no watts, so the power is the rise of the counter in this time.
const POWER_SPAN: Duration = Duration::from_millis(200);

/// Only what identifies the GPU. This sends nothing to the GPU itself.
pub fn identity(card: &Card, vendor: Vendor, index: u32) -> Description {
    let text = |file| sysfs::text(card.device.join(file)).filter(|text| !text.is_empty());
    let model = card.model().map_or(String::new(), |model| format!(" {model:04x}"));
    Description {
        index,
        vendor,
        meter: card.name.clone(),
        minor: card.render_node().map(|node| node.0.into()),
        // This is the form that ROCR_VISIBLE_DEVICES takes.
        uuid: text("unique_id").map(|id| format!("GPU-{id}")),
        name: text("product_name").or_else(|| Some(format!("{} GPU{model}", vendor.name()))),
        pci_address: Some(card.key.clone()).filter(|key| *key != card.name),
        ..Description::default()
    }
}

pub fn describe(card: &Card, gpu: &mut Description) -> Result<(), Fault> {
    match gpu.vendor {
        Vendor::Amd => describe_amd(card, gpu),
        _ => describe_intel(card, gpu),
    }
}

fn describe_amd(card: &Card, gpu: &mut Description) -> Result<(), Fault> {
    let mut sensor = Sensor::new(card.clone());
    let power = match sensor.watts() {
        Err(fault) if fault.is_absence() => Some(Power::ZERO),
        power => power?,
    };
    gpu.memory_bytes = sysfs::number(card.device.join("mem_info_vram_total"));
    gpu.memory_used_bytes = sysfs::number(card.device.join("mem_info_vram_used"));
    // The other files would wake a GPU that sleeps.
    let Some(power) = power else {
        gpu.power_watts = Some(0.0);
        return Ok(());
    };
    // The second die of an MI250 has no figures of its own.
    gpu.power_watts = (power > Power::ZERO).then(|| power.as_f64());
    gpu.energy_joules = sensor.counter().map(|energy| energy.whole());
    gpu.power_limit_watts = watts_in(LimitFile::of_amd(std::slice::from_ref(card)));
    let megahertz = |file| (sysfs::number(card.chip_file(file))? / 1_000_000).try_into().ok();
    (gpu.clock_mhz, gpu.memory_clock_mhz) = (megahertz("freq1_input"), megahertz("freq2_input"));
    gpu.max_clock_mhz = highest_level(&card.device.join("pp_dpm_sclk"));
    gpu.max_memory_clock_mhz = highest_level(&card.device.join("pp_dpm_mclk"));
    // The memory controller has this file only with ECC.
    let errors = sysfs::text(card.device.join("ras/umc_err_count"));
    gpu.ecc_enabled = errors.as_ref().map(|_| true);
    gpu.ecc_uncorrected_errors =
        errors.and_then(|text| text.lines().find_map(|line| line.strip_prefix("ue:")?.trim().parse().ok()));
    Ok(())
}

/// From lines such as `2: 1700Mhz *`.
fn highest_level(file: &Path) -> Option<u32> {
    let levels = sysfs::text(file)?.to_lowercase();
    levels.lines().filter_map(|line| line.split_once(':')?.1.split_once("mhz")?.0.trim().parse().ok()).max()
}

fn describe_intel(card: &Card, gpu: &mut Description) -> Result<(), Fault> {
    let nodes = sysfs::names(&card.device.join("drm"));
    let i915 = card
        .device
        .join("drm")
        .join(nodes.iter().find(|node| node.starts_with("card")).map_or("", |node| node));
    let xe = card.device.join("tile0/gt0/freq0");
    let megahertz = |of_i915, of_xe| {
        sysfs::number(i915.join(of_i915)).or_else(|| sysfs::number(xe.join(of_xe)))?.try_into().ok()
    };
    gpu.clock_mhz = megahertz("gt_act_freq_mhz", "act_freq");
    gpu.max_clock_mhz = megahertz("gt_RP0_freq_mhz", "rp0_freq");
    gpu.memory_bytes = sysfs::number(i915.join("lmem_total_bytes"));
    gpu.power_limit_watts = watts_in(LimitFile::of_intel(card));
    let Some(mut counter) = intel::Counter::of(card) else { return Ok(()) };
    let (before, began) = (counter.read()?, Instant::now());
    std::thread::sleep(POWER_SPAN);
    let after = counter.read()?;
    gpu.energy_joules = Some(after.whole());
    gpu.power_watts = (after > before).then(|| (after - before).per(began.elapsed()).as_f64());
    Ok(())
}

fn watts_in(file: Option<LimitFile>) -> Option<f64> {
    file?.read().ok().filter(|&limit| limit != NO_LIMIT).map(Power::as_f64)
}
