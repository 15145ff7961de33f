//! In slurmstepd, the plugin measures one step.

use super::profile::Profile;
use super::{Figures, Host, identity};
use crate::energy::{Attribution, Energy, FRESH, Statement};
use crate::meter::Hardware;
use crate::os;
use crate::state::StateDir;
use crate::step::StepSession;

pub struct Slurmstepd {
    hardware: Hardware,
    folder: StateDir,
    meter: Option<StepSession>,
    /// Whether Slurm has asked for the step's energy yet.
    asked: bool,
    /// The highest charge that was reported.
    reported: Energy,
    profile: Profile,
}

impl Slurmstepd {
    pub fn new(hardware: Hardware, folder: StateDir) -> Self {
        Self {
            hardware,
            folder,
            meter: None,
            asked: false,
            reported: Energy::ZERO,
            profile: Profile::default(),
        }
    }

    pub fn has_begun(&self) -> bool {
        self.meter.is_some()
    }

    pub fn begin(&mut self) -> &mut StepSession {
        self.meter.get_or_insert_with(|| {
            // Without a title, the step counts as a job of its own. No job's number is as high.
            let pid = std::process::id();
            let (name, job) = identity::step_name(&os::command_line().join(" "))
                .unwrap_or((format!("pid {pid}"), u32::MAX - pid));
            StepSession::begin(name, Some(job), self.hardware.clone(), self.folder.clone())
        })
    }

    pub fn figures(&mut self) -> Figures {
        // Slurm confines the step's devices between its start and the first get.
        if !std::mem::replace(&mut self.asked, true)
            && self.hardware.settings.attribution == Attribution::Share
        {
            let gpus = identity::confined_gpus(&self.hardware.root.join("dev"));
            self.begin().confine(gpus);
        }
        let reported = self.reported;
        let meter = self.begin();
        let began = meter.began();
        let (charge, &Statement { at, power, .. }) = meter.charge();
        // A fall within the error of a reading is noise. A larger one is a counter correcting an estimate.
        let noise = power.unwrap_or_default() * (4 * FRESH);
        self.reported = if reported - charge <= noise { charge.max(reported) } else { charge };
        let mean_power = (at.since(began) >= FRESH).then(|| self.reported.per(os::now().since(began)));
        Figures {
            energy: self.reported,
            power,
            mean_power: mean_power.or(power),
            read_at: Some(at),
            began: Some(began),
        }
    }

    /// Slurm's profile timer may tick before the step begins.
    pub fn add_profile_row(&mut self, host: &impl Host) {
        if let Some(meter) = self.meter.as_mut().filter(|_| host.is_profiling_energy()) {
            let began = meter.began();
            let (energy, statement) = meter.charge();
            self.profile.add_row(host, energy, statement, statement.at.since(began));
        }
    }
}
