//! The steps of a replay. Each keeps its figure as slurmstepd does.

use std::collections::BTreeMap;

use anyhow::ensure;
use sjoule_energy::meters::MeterState;
use sjoule_energy::{Energy, Ledger, Moment, Pause, StepFigure, StepId, StepInfo};
use sjoule_node::trace::StepEvent;

const MOST_RUNNING: usize = 2048;

pub struct Step {
    pub name: String,
    /// `None` if it began before the trace.
    pub began: Option<Moment>,
    /// `None` if the trace has no end for it.
    pub ended: Option<Moment>,
    pub energy: Energy,
}

#[derive(Default)]
pub struct Steps {
    /// In the order of their starts.
    pub all: Vec<Step>,
    /// By name, and then by place in `all`.
    running: BTreeMap<(String, usize), Running>,
    /// The first step that was named in a row without having begun, and how many such rows there are.
    pub without_begin: Option<(String, u64)>,
    /// The first name that two steps had at once.
    pub duplicate_name: Option<String>,
    /// The first step whose figure was taken while a reading that it needs waited to be confirmed.
    pub unconfirmed: Option<String>,
}

struct Running {
    info: StepInfo,
    figure: StepFigure,
    was_asked: bool,
    /// Whether a reading waited to be confirmed when it was last asked.
    lacks_reading: bool,
    /// Whether the trace has had a gap, and has not said since that this step still runs.
    is_unseen: bool,
}

impl Steps {
    pub fn any_runs(&self) -> bool {
        !self.running.is_empty()
    }

    pub fn take(
        &mut self,
        ledger: &mut Ledger,
        name: String,
        event: StepEvent,
        at: Moment,
        now: Moment,
    ) -> anyhow::Result<()> {
        // Of two steps with one name, the first has most likely lost its end.
        let latest = self.running.range_mut((name.clone(), 0)..=(name.clone(), usize::MAX)).next_back();
        match (event, latest.map(|(&(_, index), step)| (index, step))) {
            (StepEvent::Running(_), Some((_, step))) => {
                // Slurm may have asked again in the gap.
                (step.is_unseen, step.was_asked) = (false, false);
                step.set_suspended(ledger, false, at);
            }
            (StepEvent::Running(energy), None) => self.begin(ledger, name, Some(energy), at)?,
            (StepEvent::Begin, other) => {
                if other.is_some() {
                    self.duplicate_name.get_or_insert_with(|| name.clone());
                }
                self.begin(ledger, name, None, at)?;
            }
            (_, None) => self.without_begin.get_or_insert((name, 0)).1 += 1,
            (StepEvent::Suspend, Some((_, step))) => step.set_suspended(ledger, true, at),
            (StepEvent::Resume, Some((_, step))) => step.set_suspended(ledger, false, at),
            (StepEvent::Ask, Some((_, step))) => step.ask(ledger, at),
            (StepEvent::End, Some((index, step))) => {
                // Slurm keeps the last figure that it asked for.
                if !step.was_asked {
                    step.ask(ledger, at);
                }
                if step.lacks_reading {
                    self.unconfirmed.get_or_insert_with(|| name.clone());
                }
                ledger.close_account(step.info.id, now);
                (self.all[index].energy, self.all[index].ended) = (step.figure.energy, Some(at));
                self.running.remove(&(name, index));
            }
        }
        Ok(())
    }

    /// `earlier` is the charge of a step that ran before `at`.
    fn begin(
        &mut self,
        ledger: &mut Ledger,
        name: String,
        earlier: Option<Energy>,
        at: Moment,
    ) -> anyhow::Result<()> {
        ensure!(self.running.len() < MOST_RUNNING, "more than {MOST_RUNNING} steps run at once");
        let index = self.all.len();
        let job = name.split(|letter: char| !letter.is_ascii_digit()).next().and_then(|job| job.parse().ok());
        let mut info = StepInfo::new(StepId { pid: index as u32, began: at }, name.clone(), job);
        info.known.0 = earlier.unwrap_or_default();
        ledger.open_account(&info, at);
        let began = earlier.is_none().then_some(at);
        self.all.push(Step { name: name.clone(), began, ended: None, energy: Energy::ZERO });
        let step = Running {
            info,
            figure: StepFigure::new(at),
            was_asked: false,
            lacks_reading: false,
            is_unseen: false,
        };
        self.running.insert((name, index), step);
        Ok(())
    }

    /// Call this at a gap in the trace, and at its end.
    pub fn mark_all_unseen(&mut self) {
        self.running.values_mut().for_each(|step| step.is_unseen = true);
    }

    /// Closes the steps that the trace has not named since its gap. They are charged up to `last_seen`.
    pub fn close_unseen(&mut self, ledger: &mut Ledger, last_seen: Moment) {
        self.running.retain(|&(_, index), step| {
            if step.is_unseen {
                step.ask(ledger, last_seen);
                ledger.close_account(step.info.id, last_seen);
                self.all[index].energy = step.figure.energy;
            }
            !step.is_unseen
        });
    }
}

impl Running {
    fn ask(&mut self, ledger: &mut Ledger, at: Moment) {
        ledger.open_account(&self.info, at);
        let statement = ledger.statement(self.info.id, at);
        self.figure = std::mem::take(&mut self.figure).at(at, statement, ledger.rules.extrapolate);
        self.was_asked = true;
        self.lacks_reading = ledger
            .node
            .basis
            .immediate()
            .any(|name| ledger.meter(name).is_some_and(MeterState::awaits_confirmation));
    }

    fn set_suspended(&mut self, ledger: &mut Ledger, suspended: bool, at: Moment) {
        self.info.pause = match (self.info.pause.filter(|pause| pause.to.is_none()), suspended) {
            (None, true) => Some(Pause { from: at, to: None }),
            (Some(pause), false) => Some(Pause { to: Some(at.max(pause.from)), ..pause }),
            _ => return,
        };
        ledger.open_account(&self.info, at);
    }
}
