//! The file that holds the power limit of an AMD or an Intel GPU, in microwatts.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use sjoule_energy::limits::NO_LIMIT;
use sjoule_energy::{Fault, GpuDevice, Power};

use super::{Card, amd, intel};
use crate::sysfs::{self, Attribute};

pub struct LimitFile {
    path: PathBuf,
    attribute: Attribute,
    /// Only amdgpu has one.
    least: Option<PathBuf>,
}

impl LimitFile {
    /// That of the GPU whose render node this is.
    pub fn find(root: &Path, gpu: GpuDevice) -> Option<Self> {
        let is_it = |card: &Card| card.render_node() == Some(gpu);
        match amd::boards(root).into_iter().find(|dies| dies.iter().any(is_it)) {
            Some(dies) => Self::of_amd(&dies),
            None => Self::of_intel(&intel::cards(root).into_iter().find(is_it)?),
        }
    }

    /// One of a board's dies has the limit for all.
    pub fn of_amd(dies: &[Card]) -> Option<Self> {
        let die = dies.iter().find(|die| die.chip_file("power1_cap").exists())?;
        Some(Self::new(die.chip_file("power1_cap"), Some(die.chip_file("power1_cap_min"))))
    }

    /// The limit of the whole card, or under xe that of its package if the card has none. A limit that is switched off
    /// still counts, since the choice must not change while a limit is set.
    pub fn of_intel(card: &Card) -> Option<Self> {
        let mut files = ["power1_max", "power2_max"].into_iter().map(|name| card.chip_file(name));
        Some(Self::new(files.find(|file| file.exists())?, None))
    }

    fn new(path: PathBuf, least: Option<PathBuf>) -> Self {
        Self { attribute: Attribute::new(path.clone()), path, least }
    }

    /// To Intel's drivers 0 means no limit. To amdgpu it means the default, so such a value could not be put back.
    pub fn read(&mut self) -> Result<Power, Fault> {
        match self.attribute.number()? {
            0 if self.least.is_none() => Ok(NO_LIMIT),
            0 => Err(Fault::failing(format!("{} shows no limit", self.path.display()))),
            micro => Ok(Power::from_micro(micro)),
        }
    }

    pub fn least(&self) -> Option<Power> {
        self.least.as_ref().map(|file| Power::from_micro(sysfs::number(file).unwrap_or(0)))
    }

    pub fn write(&self, limit: Power) -> Result<(), Fault> {
        let line = format!("{}\n", if limit == NO_LIMIT { 0 } else { limit.0 });
        let file = File::options().write(true).truncate(true).open(&self.path);
        file.and_then(|mut file| file.write_all(line.as_bytes()))
            .map_err(|error| Fault::failing(format!("cannot write {}: {error}", self.path.display())))
    }
}
