//! All that is known of a node's energy: each meter's totals and health, and what each step owes.

mod active;
mod book;
mod report;
mod steps;

use std::collections::BTreeMap;

use borsh::{BorshDeserialize, BorshSerialize};
use log::Level;

use self::book::MeterState;
use self::steps::Step;
pub use self::steps::{Statement, StepId, StepInfo};
use super::account::{Account, Source};
use super::sharing::Sharing;
use super::tally::Increment;
use super::{Coverage, Energy, Fault, Health, Moment, Power, RECENT, Reading};

#[derive(Clone, Copy, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum GpuPolicy {
    Auto,
    Included,
    Separate,
    Ignore,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum Attribution {
    #[default]
    Node,
    Share,
}

/// In [`Rules::order`], lets the GPUs count by themselves while no meter leads. It is then the total's source.
pub const GPUS_ALONE: &str = "gpus";

/// The settings that bear on the figures. They are stored, so that a step can carry on without slurmd.
#[derive(Clone, Debug, PartialEq, BorshSerialize, BorshDeserialize)]
pub struct Rules {
    /// The meters that may give the node's total, best first.
    pub order: Vec<String>,
    pub gpus: GpuPolicy,
    pub attribution: Attribution,
    pub idle: Option<Power>,
    pub limit: Power,
    /// Whether a step is charged for the time since a reading that is no longer fresh.
    pub extrapolate: bool,
}

/// A line for the log. The ledger only collects them: its lock is never held while logging.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Notice {
    pub level: Level,
    pub text: String,
    /// Set on what can happen at every reading. Of one topic, only the first in a while is worth a line.
    pub topic: Option<String>,
}

#[derive(Clone, Debug, PartialEq, BorshSerialize, BorshDeserialize)]
pub struct Ledger {
    rules: Rules,
    books: Vec<MeterState>,
    /// The meter that gives the node's total.
    active: Option<String>,
    /// The failing meter for which `lead` stands in.
    failed_over_from: Option<String>,
    /// When a meter first led.
    first_led: Option<Moment>,
    node: Account,
    /// The part of a stand-in's correction that the node's total does not show yet, to avoid a jump.
    withheld: Energy,
    /// The node's total as last shown.
    shown: Energy,
    estimated: Energy,
    steps: BTreeMap<StepId, Step>,
    sharing: Sharing,
    #[borsh(skip)]
    notices: Vec<Notice>,
}

impl Ledger {
    pub fn new(rules: Rules) -> Self {
        Self {
            rules,
            books: Vec::new(),
            active: None,
            failed_over_from: None,
            first_led: None,
            node: Account::default(),
            withheld: Energy::ZERO,
            shown: Energy::ZERO,
            estimated: Energy::ZERO,
            steps: BTreeMap::new(),
            sharing: Sharing::default(),
            notices: Vec::new(),
        }
    }

    /// Carries on from a ledger that an earlier slurmd of this boot left, under today's `rules`.
    pub fn resume(mut self, rules: Rules, now: Moment) -> Self {
        self.books.iter_mut().for_each(MeterState::after_restart);
        self.sharing.after_restart();
        self.change_attribution(rules.attribution, now);
        self.rules = rules;
        self.choose_lead(now, None);
        self
    }

    /// Starts afresh after a reboot, keeping only the learned idle power.
    pub fn after_reboot(&self, rules: Rules) -> Self {
        Self { sharing: self.sharing.after_reboot(), ..Self::new(rules) }
    }

    /// Takes in what `meter` answered to a request made at `asked`. False if nothing in it could be used.
    pub fn record(&mut self, meter: &str, reading: &Reading, asked: Moment, now: Moment) -> bool {
        self.shown = self.total(now);
        let index = self.book_index(meter);
        self.follow_moved_gpu(index, reading);
        let stretches = match self.books[index].record(reading, asked, self.rules.limit, &mut self.notices) {
            Ok(stretches) => stretches,
            Err(fault) => {
                self.fail(meter, fault, now);
                return false;
            }
        };
        self.credit(index, &stretches);
        self.give_up_lost_channels(index, now);
        self.choose_lead(now, Some((meter, &stretches)));
        if self.active() == Some(meter) {
            self.revise_blind_starts(asked);
        }
        self.shown = self.total(now);
        true
    }

    /// Notes that `meter` gave no reading.
    pub fn fail(&mut self, meter: &str, fault: Fault, now: Moment) {
        let index = self.book_index(meter);
        self.books[index].fail(fault, now, &mut self.notices);
        self.give_up_lost_channels(index, now);
        self.choose_lead(now, None);
        self.shown = self.total(now);
    }

    /// Notes that `meter` is not needed for now, so that its last reading cannot pass for a recent one.
    pub fn rest(&mut self, meter: &str, now: Moment) {
        if let Some(index) = self.books.iter().position(|book| book.name == meter) {
            self.stop_counting(index, now);
            self.books[index].rest();
        }
        if self.failed_over_from.as_deref() == Some(meter) {
            self.fail_back(&[], now);
        }
    }

    /// Drops a meter that this node no longer has.
    pub fn forget(&mut self, meter: &str, now: Moment) {
        self.rest(meter, now);
        self.books.retain(|book| book.name != meter);
    }

    pub fn take_notices(&mut self) -> Vec<Notice> {
        std::mem::take(&mut self.notices)
    }

    pub fn rules(&self) -> &Rules {
        &self.rules
    }

    pub fn active(&self) -> Option<&str> {
        self.active.as_deref()
    }

    pub fn meter_names(&self) -> impl Iterator<Item = &str> {
        self.books.iter().map(|book| book.name.as_str())
    }

    pub fn health(&self, meter: &str) -> &Health {
        self.book(meter).map_or(&Health::UNPROBED, |book| &book.health)
    }

    pub fn coverage(&self, meter: &str) -> Option<Coverage> {
        self.book(meter)?.coverage
    }

    /// Whether `meter` adds to the node's total.
    pub fn counts(&self, meter: &str) -> bool {
        self.book(meter).is_some_and(|book| book.counts_since.is_some())
    }

    pub fn is_counter(&self, meter: &str) -> bool {
        self.book(meter).is_some_and(MeterState::is_counter)
    }

    pub fn has_breakdown(&self, meter: &str) -> bool {
        self.book(meter).is_some_and(|book| book.channels.iter().any(|channel| channel.part.name().is_some()))
    }

    pub fn has_power(&self, meter: &str) -> bool {
        self.book(meter).is_some_and(|book| book.power().is_some())
    }

    fn book(&self, meter: &str) -> Option<&MeterState> {
        self.books.iter().find(|book| book.name == meter)
    }

    fn lead_book(&self) -> Option<&MeterState> {
        self.book(self.active()?)
    }

    fn book_index(&mut self, meter: &str) -> usize {
        self.books.iter().position(|book| book.name == meter).unwrap_or_else(|| {
            self.books.push(MeterState::new(meter));
            self.books.len() - 1
        })
    }

    /// A GPU is known by its UUID: if the driver has renumbered it, its totals move with it.
    fn follow_moved_gpu(&mut self, to: usize, reading: &Reading) {
        let (Coverage::Gpu(_), Some(sample)) = (reading.coverage, reading.samples.first()) else { return };
        let place = |book: &MeterState| book.channels.iter().position(|channel| channel.key == sample.key);
        let others = self.books.iter().enumerate().filter(|&(index, book)| index != to && book.is_gpu());
        let Some((from, place)) = others.filter_map(|(index, book)| Some((index, place(book)?))).next()
        else {
            return;
        };
        let channel = self.books[from].channels.remove(place);
        self.books[to].channels.push(channel);
        self.books[to].counts_since = self.books[to].counts_since.or(self.books[from].counts_since);
    }

    /// Credits what a meter gained to the node and to every step, if that meter counts.
    fn credit(&mut self, index: usize, stretches: &[Increment]) {
        let book = &self.books[index];
        let Some(since) = book.counts_since else { return };
        let active = self.active() == Some(&book.name);
        let failed_over_from = self.failed_over_from.as_deref().and_then(|name| self.book(name));
        let standing_in = failed_over_from.is_some_and(|first| active || !self.adds_gpus(first));
        let source = Source { since, active, standing_in };
        for stretch in stretches {
            let energy = self.node.credit(stretch, source).max(Energy::ZERO);
            if stretch.estimated {
                self.estimated += energy;
            }
            let slew = energy.scaled(1, 10);
            self.withheld -= self.withheld.clamp(Energy::ZERO - slew, slew);
            for step in self.steps.values_mut() {
                step.account.credit(stretch, source);
            }
        }
    }

    /// A GPU or a zone that stays silent may be switched off, so it is estimated only for a while.
    /// A node's own meter is estimated for as long as it takes: the node is plainly running.
    fn give_up_lost_channels(&mut self, index: usize, now: Moment) {
        let book = &mut self.books[index];
        if !book.is_gpu() && book.health.fault.is_some() {
            return;
        }
        let mut stretches = Vec::new();
        for channel in &mut book.channels {
            if channel.missing_since.is_some_and(|since| now.since(since) >= RECENT)
                && channel.tally.power().is_some()
            {
                stretches.extend(channel.tally.bridge(now).filter(|_| channel.counted));
                channel.tally.forget_power();
            }
        }
        self.credit(index, &stretches);
    }
}

#[cfg(test)]
mod simulation;
#[cfg(test)]
mod tests;
