//! RAPL: the energy counters of Intel's and AMD's processors, through the kernel's powercap class.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use sjoule_energy::{Counter, Coverage, Energy, Fault, FaultKind, Part, Power, Reading, Sample, Value, Wrap};

use super::{Hardware, Meter, Opened};
use crate::sysfs::{self, Attribute};

/// No socket draws this much. A zone's range is small, so with the whole node's limit every reset would look
/// like a wrap.
const ZONE_CEILING: Power = Power::from_whole(2500);

struct Rapl {
    zones: Vec<Zone>,
    warning: Option<String>,
}

struct Zone {
    /// Such as `package-0-die-1` or `package-0/dram`. Folder numbers say nothing about a zone.
    key: String,
    part: Part,
    /// Where the counter wraps. Without it, the ledger takes a wrap for a restart, and estimates that gap.
    range: Option<Energy>,
    counter: Attribute,
}

pub fn open(hardware: &Hardware) -> Opened {
    let class = hardware.root.join("sys/class/powercap");
    let mut folders = BTreeMap::new();
    find_zones(&class, 0, &mut folders);
    let names: BTreeMap<_, _> =
        folders.iter().filter_map(|(id, folder)| Some((&**id, sysfs::text(folder.join("name"))?))).collect();

    let mut rapl = Rapl { zones: Vec::new(), warning: None };
    for (&id, name) in &names {
        let parent = id.rsplit_once(':').and_then(|(parent, _)| names.get(parent));
        // Cores and the uncore lie within their package, and what psys covers depends on the board.
        let (key, part) = match parent {
            None if name.starts_with("package-") => (name.clone(), Part::Cpu),
            _ if name == "dram" => (format!("{}/dram", parent.map_or(id, |package| package)), Part::Memory),
            _ => continue,
        };
        // The same zone may show under a second control type, such as intel-rapl-mmio.
        if rapl.zones.iter().all(|zone| zone.key != key) {
            rapl.add(key, part, &folders[id])?;
        }
    }
    let mut packages = rapl.zones.iter_mut().filter(|zone| zone.part == Part::Cpu).peekable();
    if packages.peek().is_none() {
        let remedy = "on a processor that has RAPL, load the driver with `modprobe intel_rapl_msr`";
        return Err(Fault::absent(format!("no package zone in {}", class.display())).with_remedy(remedy));
    }
    if packages.all(|zone| zone.counter.number() == Ok(0)) {
        return Err(Fault::unsupported(
            "every package reads 0, so it measures nothing, as in a virtual machine",
        ));
    }
    if rapl.zones.iter().any(|zone| zone.range.is_none()) {
        let unknown =
            "max_energy_range_uj cannot be read, so the reading in which a counter wraps is estimated";
        rapl.warning = Some(rapl.warning.map_or(unknown.into(), |other| format!("{other}; {unknown}")));
    }
    Ok(Box::new(rapl))
}

/// Finds each zone once by its id, such as `intel-rapl:0:1`. They show both flat and nested.
fn find_zones(folder: &Path, depth: u8, found: &mut BTreeMap<String, PathBuf>) {
    for name in sysfs::names(folder).into_iter().filter(|name| name.starts_with("intel-rapl")) {
        let path = folder.join(&name);
        if depth < 2 {
            find_zones(&path, depth + 1, found);
        }
        // The tilde sorts other control types after the MSR interface, which is the one to prefer.
        found.entry(name.replace("rapl-", "rapl~")).or_insert(path);
    }
}

impl Rapl {
    fn add(&mut self, key: String, part: Part, folder: &Path) -> Result<(), Fault> {
        let stated = sysfs::number(folder.join("max_energy_range_uj")).filter(|&micro| micro > 0);
        let range = stated.map(Energy::from_micro);
        let mut zone = match Attribute::open(folder.join("energy_uj")) {
            Ok(counter) => Zone { key, part, range, counter },
            // Without one of the packages, the total would look right but be too low.
            Err(fault) if part == Part::Cpu && fault.is_absence() => {
                return Err(fault.with_kind(FaultKind::Failing));
            }
            Err(fault) if part == Part::Cpu => return Err(fault),
            Err(fault) => {
                self.warning = Some(format!("{key} is left out: {fault}"));
                return Ok(());
            }
        };
        match self.zones.iter_mut().position(|other| other.is_mirrored_by(&mut zone)) {
            Some(index) => {
                self.warning =
                    Some(format!("{} mirrors {}, and is counted once", zone.key, self.zones[index].key))
            }
            None if zone.part == Part::Memory && zone.counter.number() == Ok(0) => {
                self.warning = Some(format!("{} reads 0, and is left out", zone.key));
            }
            None => self.zones.push(zone),
        }
        Ok(())
    }
}

impl Zone {
    fn package(&self) -> Option<&str> {
        self.key.split(['-', '/']).nth(1)
    }

    /// On some processors each die shows its whole package's counter.
    fn is_mirrored_by(&mut self, other: &mut Self) -> bool {
        self.part == other.part
            && self.key.contains("-die-")
            && self.package() == other.package()
            && (0..2).any(|_| match (self.counter.number(), other.counter.number(), self.counter.number()) {
                (Ok(before), Ok(between), Ok(after)) => (before..=after).contains(&between),
                _ => false,
            })
    }

    fn sample(&mut self) -> Sample {
        let value = self.counter.number().map(Energy::from_micro).map(|energy| {
            Value::Counter(Counter {
                energy,
                wrap: self.range.map(|range| Wrap { range, ceiling: Some(ZONE_CEILING) }),
            })
        });
        Sample::counted(&self.key, self.part.clone(), value)
    }
}

impl Meter for Rapl {
    fn read(&mut self) -> Result<Reading, Fault> {
        let reading = Reading::new(Coverage::Processors, self.zones.iter_mut().map(Zone::sample).collect());
        Ok(Reading { warning: self.warning.clone(), ..reading })
    }
}
