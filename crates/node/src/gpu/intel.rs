//! Intel's discrete GPUs, through the files of the i915 and xe drivers.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use sjoule_energy::{Energy, Fault, GpuDevice};

use super::process_list::Pids;
use super::{Card, ProcessList, pci};
use crate::sysfs::{self, Attribute};

/// Intel's GPUs, with those that the driver has not brought up yet. A tile's folder has another name, such as `i915_gt0`.
pub fn cards(root: &Path) -> Vec<Card> {
    Card::list(root, pci::INTEL, &["i915", "xe"], "intelgpu")
}

/// A card's energy counter. The driver hides its wraps, if it is read every few minutes under load.
pub struct Counter {
    card: Card,
    file: Attribute,
}

impl Counter {
    /// xe may have a counter for the card and one for the package within it. i915 has one, with no label.
    pub fn of(card: &Card) -> Option<Self> {
        let inputs = [1, 2].map(|number| {
            let label = sysfs::text(card.chip_file(&format!("energy{number}_label")));
            (label, card.chip_file(&format!("energy{number}_input")))
        });
        let labelled =
            |wanted| inputs.iter().find(|(label, file)| label.as_deref() == wanted && file.exists());
        let (_, file) = [Some("card"), Some("pkg"), None].into_iter().find_map(labelled)?;
        Some(Self { card: card.clone(), file: Attribute::new(file.clone()) })
    }

    pub fn read(&mut self) -> Result<Energy, Fault> {
        let micro = self.file.number().or_else(|fault| {
            *self = self.card.find_chip_again().then(|| Self::of(&self.card)).flatten().ok_or(fault)?;
            self.file.number()
        });
        micro.map(Energy::from_micro)
    }
}

/// A process uses the GPUs that have worked for it since the last scan. It also opens GPUs that it does not use.
pub fn processes(root: &Path) -> ProcessList {
    let (root, mut before) = (root.to_owned(), BTreeMap::new());
    ProcessList::new(move || {
        let work: BTreeMap<_, _> =
            candidates(&root).into_iter().flat_map(|pid| work_of(&root, pid)).collect();
        let mut found = Pids::new();
        for (&(pid, gpu), &done) in &work {
            // A kernel that does not count a client's work shows only that the GPU is open.
            if done.is_none_or(|done| done > 0 && before.get(&(pid, gpu)) != Some(&Some(done))) {
                found.entry(gpu).or_default().insert(pid);
            }
        }
        before = work;
        found
    })
}

/// The processes that may have a GPU open: the clients that debugfs lists or, without debugfs, all.
fn candidates(root: &Path) -> BTreeSet<u32> {
    /// Each line starts with the command's name, in a column of this width, and goes on with the process id.
    const NAME_WIDTH: usize = 20;
    let devices = root.join("sys/kernel/debug/dri");
    let minors =
        sysfs::names(&devices).into_iter().filter(|name| name.parse::<u8>().is_ok_and(|minor| minor >= 128));
    let lists: Vec<_> =
        minors.filter_map(|minor| std::fs::read(devices.join(minor).join("clients")).ok()).collect();
    if lists.is_empty() {
        return sysfs::names(&root.join("proc")).iter().filter_map(|name| name.parse().ok()).collect();
    }
    let lines = lists.iter().flat_map(|list| list.split(|&byte| byte == b'\n'));
    let pid = |line: &[u8]| {
        String::from_utf8_lossy(line.get(NAME_WIDTH..)?).split_whitespace().next()?.parse().ok()
    };
    lines.filter_map(pid).collect()
}

/// How much each GPU that a process has open has worked for it, in the driver's own unit.
fn work_of(root: &Path, pid: u32) -> BTreeMap<(u32, GpuDevice), Option<u64>> {
    let (process, mut work) = (root.join(format!("proc/{pid}")), BTreeMap::new());
    for descriptor in process.join("fd").read_dir().into_iter().flatten().flatten() {
        let Some(gpu) = descriptor.path().read_link().ok().and_then(render_node) else { continue };
        let info = sysfs::text(process.join("fdinfo").join(descriptor.file_name())).unwrap_or_default();
        let total: &mut Option<u64> = work.entry((pid, GpuDevice(gpu))).or_default();
        *total = info.lines().filter_map(engine_work).chain(*total).reduce(u64::saturating_add);
    }
    work
}

fn render_node(file: PathBuf) -> Option<u8> {
    file.to_str()?.strip_prefix("/dev/dri/renderD")?.parse().ok()
}

/// i915 writes `drm-engine-compute: 1200 ns`, and xe writes `drm-cycles-ccs: 1200`.
fn engine_work(line: &str) -> Option<u64> {
    let (key, value) = line.split_once(':')?;
    let counts_work =
        key.starts_with("drm-cycles-") || (key.starts_with("drm-engine-") && value.ends_with("ns"));
    value.split_whitespace().next().filter(|_| counts_work)?.parse().ok()
}
