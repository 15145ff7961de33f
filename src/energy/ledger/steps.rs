//! What each running step owes: the node's energy since its start, or its job's share of that.

use borsh::{BorshDeserialize, BorshSerialize};

use super::{Attribution, Ledger};
use crate::energy::account::Account;
use crate::energy::sharing::Totals;
use crate::energy::{Component, Coverage, Energy, FRESH, Fraction, GpuDevice, JobId, JobUse, Moment, Power};

/// A step is the process that runs it, and its start tells it from a later one with the same id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, BorshSerialize, BorshDeserialize)]
pub struct StepId {
    pub pid: u32,
    pub began: Moment,
}

/// What a step says of itself. It is enough to open its account anew if the ledger is lost.
#[derive(Clone, Debug, PartialEq, BorshSerialize, BorshDeserialize)]
pub struct StepInfo {
    pub id: StepId,
    pub name: String,
    /// `None` for a command outside Slurm, which is charged the whole node and takes no job's share.
    pub job: Option<JobId>,
    /// The GPUs to which Slurm confines it; empty if it may use all, or none.
    pub gpus: Vec<GpuDevice>,
    /// The last charge that it was told, and for when.
    pub known: (Energy, Moment),
}

impl StepInfo {
    pub fn new(id: StepId, name: String, job: Option<JobId>) -> Self {
        Self { id, name, job, gpus: Vec::new(), known: (Energy::ZERO, id.began) }
    }
}

/// A step's charge at one moment.
#[derive(Clone, Debug, Default, PartialEq, BorshSerialize, BorshDeserialize)]
pub struct Statement {
    pub at: Moment,
    pub energy: Energy,
    pub power: Option<Power>,
    /// The node's breakdown, as running totals.
    pub components: Vec<Component>,
}

#[derive(Clone, Debug, PartialEq, BorshSerialize, BorshDeserialize)]
pub struct Step {
    pub name: String,
    pub job: Option<JobId>,
    /// The whole node's energy while the step ran.
    pub account: Account,
    /// What the step owes for the part `settled_for` of its account.
    settled: Energy,
    settled_for: Energy,
}

impl Ledger {
    /// Opens an account for the step, unless it has one. True if it had none.
    pub fn open_account(&mut self, info: &StepInfo) -> bool {
        let (settled, began) = info.known;
        if let Some(job) = info.job.filter(|_| self.is_shared()) {
            self.sharing.join(job, began, &info.gpus);
        }
        if self.steps.contains_key(&info.id) {
            return false;
        }
        // Readings may have been booked between the step's start and its claim.
        let mut account = Account::new(began);
        for (_, tally) in self.counting() {
            account.energy +=
                tally.power().unwrap_or_default() * tally.booked().unwrap_or(began).since(began);
        }
        if let Some(booked) =
            self.lead_book().and_then(|active| active.counted().filter_map(|tally| tally.booked()).max())
        {
            account.start_blind(booked, Energy::UNLIMITED);
            account.revise_start(booked, self.energy_at(&account, booked));
        }
        let step =
            Step { name: info.name.clone(), job: info.job, account, settled, settled_for: Energy::ZERO };
        self.steps.insert(info.id, step);
        true
    }

    pub fn close_account(&mut self, id: StepId, now: Moment) {
        let job = self.steps.remove(&id).and_then(|step| step.job).filter(|_| self.is_shared());
        if let Some(job) = job.filter(|&job| self.steps.values().all(|step| step.job != Some(job))) {
            self.sharing.leave(job, now);
        }
    }

    pub fn steps(&self) -> impl ExactSizeIterator<Item = (StepId, Option<JobId>)> {
        self.steps.iter().map(|(&id, step)| (id, step.job))
    }

    /// Whether two or more jobs share the node. Never with `EnergyAttribution=node`.
    pub fn has_several_jobs(&self) -> bool {
        self.sharing.jobs.values().filter(|job| job.ended.is_none()).nth(1).is_some()
    }

    pub fn is_shared(&self) -> bool {
        self.rules.attribution == Attribution::Share
    }

    /// The step's charge at `asked`, or at the reading that was made for it. The time that the reading took
    /// is not the step's: its tasks may have ended.
    pub fn statement(&self, id: StepId, asked: Moment) -> Option<Statement> {
        let step = self.steps.get(&id)?;
        let read = self.read_at();
        let now = asked.max(read.unwrap_or(asked));
        let until = if self.rules.extrapolate { now } else { now.min(read.unwrap_or(id.began) + FRESH) };
        Some(Statement {
            at: now,
            energy: self.charge(step, until),
            power: self.power(now).map(|power| power * self.likely_part(step)),
            components: self.components(|tally| tally.total_at(now), now),
        })
    }

    /// Takes in what the kernel showed of the jobs at `at`.
    pub fn observe(&mut self, at: Moment, uses: &[JobUse]) {
        self.sharing.observe(at, uses);
    }

    /// Splits the node's energy at each start and end of a job up to `until`, and there too if the node
    /// was read then. Otherwise the interval runs on, rather than being split on an estimate.
    pub fn cut(&mut self, until: Moment) {
        if !self.is_shared() {
            return;
        }
        for edge in self.sharing.edges(until) {
            self.cut_at(edge);
        }
        if self.was_read_at(until) && self.sharing.last_cut() < Some(until) {
            self.cut_at(until);
        }
    }

    fn was_read_at(&self, moment: Moment) -> bool {
        self.read_at().is_some_and(|good| good + FRESH >= moment)
    }

    fn cut_at(&mut self, at: Moment) {
        let gpus = self.books.iter().flat_map(|book| {
            book.channels.iter().filter_map(move |channel| match book.coverage? {
                Coverage::Gpu(device) => Some((channel.key.clone(), device, channel.tally.total_at(at))),
                _ => None,
            })
        });
        let reliable = self.was_read_at(at) && self.steps.values().all(|step| step.job.is_some());
        let totals = Totals { at, node: self.energy_at(&self.node, at), gpus: gpus.collect(), reliable };
        self.sharing.cut(totals, self.rules.idle);

        let mut steps = std::mem::take(&mut self.steps);
        for step in steps.values_mut().filter(|step| step.account.began < at) {
            if let Some(part) = step.job.and_then(|job| self.sharing.jobs.get(&job)?.last) {
                step.settle(self.energy_at(&step.account, at), part);
            }
        }
        self.steps = steps;
    }

    /// Settles the running steps under the old attribution, so that the new one holds only from now.
    pub(super) fn change_attribution(&mut self, new: Attribution, now: Moment) {
        if new == self.rules.attribution {
            return;
        }
        let mut steps = std::mem::take(&mut self.steps);
        for step in steps.values_mut() {
            step.settle(self.energy_at(&step.account, now), self.likely_part(step));
        }
        self.sharing = self.sharing.after_reboot();
        for job in steps.values().filter_map(|step| step.job).filter(|_| new == Attribution::Share) {
            self.sharing.join(job, now, &[]);
        }
        self.steps = steps;
    }

    pub(super) fn revise_blind_starts(&mut self, at: Moment) {
        let mut steps = std::mem::take(&mut self.steps);
        for step in steps.values_mut().filter(|step| step.account.began_blind()) {
            step.account.revise_start(at, self.energy_at(&step.account, at));
        }
        self.steps = steps;
    }

    pub(super) fn charge(&self, step: &Step, at: Moment) -> Energy {
        let unsettled = self.energy_at(&step.account, at) - step.settled_for;
        (step.settled + unsettled * self.likely_part(step)).max(Energy::ZERO)
    }

    pub(super) fn likely_part(&self, step: &Step) -> Fraction {
        step.job.filter(|_| self.is_shared()).map_or(Fraction::ONE, |job| self.sharing.likely_part(job))
    }

    /// The account's energy, carried forward or back to `at` at recent power.
    fn energy_at(&self, account: &Account, at: Moment) -> Energy {
        let unbooked = self.counting().filter_map(|(since, tally)| {
            let began = account.began.max(since);
            Some(tally.power()?.between(tally.booked()?.max(began), at.max(began)))
        });
        account.energy + unbooked.sum()
    }
}

impl Step {
    fn settle(&mut self, energy_at: Energy, part: Fraction) {
        self.settled += (energy_at - self.settled_for) * part;
        self.settled_for = energy_at;
    }
}
