//! The GPUs of this node. All are asked at the same time, so one that is stuck hides no other.

use std::path::Path;
use std::thread;
use std::time::Duration;

use serde::Serialize;
use sjoule_energy::Fault;
use sjoule_node::gpu::amd::{self, kfd};
use sjoule_node::gpu::nvml::{self, Nvml};
use sjoule_node::gpu::{Card, Description, ProcessList, Vendor, intel};
use sjoule_node::os;

use super::cards;

/// NVIDIA's driver numbers its devices from 0 to 254, so a larger count is a wrong one.
const MOST_GPUS: u32 = 255;

/// The names of the fields are those of `sjoule gpus --json`.
#[derive(Debug, Default, Serialize)]
pub struct Inventory {
    pub driver_version: Option<String>,
    pub cuda_version: Option<String>,
    pub gpus: Vec<Description>,
}

impl Inventory {
    /// The GPUs of all makers. `root` holds `dev` and `sys`. Each answer may take `timeout`.
    pub fn take(root: &Path, timeout: Duration) -> Result<Self, Fault> {
        let mut inventory = Self::of_nvidia(root, timeout)?.unwrap_or_default();
        inventory.add_cards(Vendor::Amd, amd::cards(root), kfd::processes(root), timeout);
        inventory.add_cards(Vendor::Intel, intel::cards(root), intel::processes(root), timeout);
        Ok(inventory)
    }

    /// Asks the driver, then every GPU, then every pair of healthy GPUs.
    /// Gives `None`, and does not load NVML, if there are no NVIDIA device files.
    pub fn of_nvidia(root: &Path, timeout: Duration) -> Result<Option<Self>, Fault> {
        if !nvml::has_device_files(&root.join("dev")) {
            return Ok(None);
        }
        let nvml = Nvml::default();
        let driver = nvml.driver(timeout)?;
        if driver.gpus > MOST_GPUS {
            let cause = format!("the NVIDIA driver claims {} GPUs, which is impossible", driver.gpus);
            return Err(Fault::failing(cause).with_remedy("reload it"));
        }
        let mut gpus: Vec<_> = (0..driver.gpus)
            .map(|index| Description { index, meter: nvml::meter_name(index), ..Description::default() })
            .collect();
        // Identify each GPU first, so that one that hangs in the next call can still be named.
        ask_healthy(&mut gpus, |gpu| nvml.identify(gpu.index, timeout).map(|identity| *gpu = identity));
        ask_healthy(&mut gpus, |gpu| nvml.describe(gpu.index, timeout).map(|described| *gpu = described));
        // If the call for a pair fails, neither GPU counts as failing, because it could be the other one.
        let healthy: Vec<_> = gpus.iter().filter(|gpu| gpu.error.is_none()).map(|gpu| gpu.index).collect();
        ask_healthy(&mut gpus, |gpu| {
            gpu.peers = nvml.peers(gpu.index, &healthy, timeout).ok();
            Ok(())
        });
        Ok(Some(Self { driver_version: driver.version, cuda_version: driver.cuda_version, gpus }))
    }

    /// Adds those of `cards` that their driver has initialised.
    fn add_cards(&mut self, vendor: Vendor, mut cards: Vec<Card>, processes: ProcessList, timeout: Duration) {
        cards.retain(|card| card.chip.is_some());
        let first = self.gpus.len();
        self.gpus.extend(
            cards.iter().zip(first as u32..).map(|(card, index)| cards::identity(card, vendor, index)),
        );
        let nodes: Vec<_> = cards.iter().map(Card::render_node).collect();
        let pids = os::within(timeout, move || {
            nodes.into_iter().map(|node| node.map(|node| processes.on(Some(node)))).collect::<Vec<_>>()
        });
        self.gpus[first..].iter_mut().zip(pids.unwrap_or_default()).for_each(|(gpu, pids)| gpu.pids = pids);
        ask_healthy(&mut self.gpus[first..], |gpu| {
            let (card, mut described) = (cards[gpu.index as usize - first].clone(), gpu.clone());
            let answer =
                os::within(timeout, move || cards::describe(&card, &mut described).map(|()| described));
            let stuck = || {
                Fault::failing(format!("the GPU gave no answer in {timeout:?}"))
                    .with_remedy("look in `dmesg`")
            };
            *gpu = answer.ok_or_else(stuck)??;
            Ok(())
        });
    }
}

/// Runs `ask` on all healthy GPUs at once. A GPU on which it fails is no longer healthy.
fn ask_healthy(gpus: &mut [Description], ask: impl Fn(&mut Description) -> Result<(), Fault> + Sync) {
    thread::scope(|scope| {
        for gpu in gpus.iter_mut().filter(|gpu| gpu.error.is_none()) {
            scope.spawn(|| ask(gpu).unwrap_or_else(|fault| gpu.error = Some(fault.to_string())));
        }
    });
}
