//! In slurmstepd, the plugin measures one step.

use std::io;

use sjoule_energy::{FRESH, Power, Statement, StepFigure};
use sjoule_node::jobs::devices;
use sjoule_node::meter::Hardware;
use sjoule_node::os;
use sjoule_node::slurm::identity;
use sjoule_node::state::StateDir;
use sjoule_node::step::{StepSession, SuspensionFlag};

use super::profile::Profile;
use super::{Figures, Host};

pub struct Slurmstepd {
    hardware: Hardware,
    dir: StateDir,
    is_suspended: Option<SuspensionFlag>,
    session: Option<StepSession>,
    /// Whether Slurm has asked for the step's energy yet.
    asked: bool,
    profile: Profile,
}

impl Slurmstepd {
    pub fn new(hardware: Hardware, dir: StateDir, is_suspended: Option<SuspensionFlag>) -> Self {
        Self { hardware, dir, is_suspended, session: None, asked: false, profile: Profile::default() }
    }

    pub fn has_begun(&self) -> bool {
        self.session.is_some()
    }

    pub fn begin(&mut self) -> &mut StepSession {
        self.session.get_or_insert_with(|| {
            // Without a title, the step counts as a job of its own. No job's number is as high.
            let pid = std::process::id();
            let (name, job) = identity::step_name(&os::command_line().join(" "))
                .unwrap_or((format!("pid {pid}"), u32::MAX - pid));
            StepSession::begin(name, Some(job), self.hardware.clone(), self.dir.clone(), self.is_suspended)
        })
    }

    /// The extern step has no stderr, so the job's next step is told.
    pub fn ask_about_limit(&mut self, wish: Option<Power>) -> io::Result<Vec<String>> {
        let step = identity::step_name(&os::command_line().join(" "));
        let is_extern = step.is_some_and(|(name, _)| name.contains(".extern"));
        let has_limits = self.hardware.settings.gpu_limits;
        if is_extern { Ok(Vec::new()) } else { self.begin().ask_about_limit(wish, has_limits) }
    }

    pub fn figures(&mut self) -> Figures {
        // Slurm confines the step's devices between its start and the first get.
        let is_first = !std::mem::replace(&mut self.asked, true);
        if let Some(gpus) = is_first.then(|| devices::held_gpus(&self.hardware.root)).flatten() {
            self.begin().confine(gpus);
        }
        let session = self.begin();
        let began = session.began();
        let &StepFigure { energy, statement: Statement { at, power, .. } } = session.charge();
        let mean_power = (at.since(began) >= FRESH).then(|| energy.per(os::now().since(began)));
        Figures { energy, power, mean_power: mean_power.or(power), read_at: Some(at), began: Some(began) }
    }

    /// Slurm's profile timer may tick before the step begins.
    pub fn add_profile_row(&mut self, host: &impl Host) {
        if let Some(session) = self.session.as_mut().filter(|_| host.is_profiling_energy()) {
            let began = session.began();
            let StepFigure { energy, statement } = session.charge();
            self.profile.add_row(host, *energy, statement, statement.at.since(began));
        }
    }
}
