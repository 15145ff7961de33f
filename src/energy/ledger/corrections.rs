//! Keeps the settled time right when a long gap ends, and when other meters take over.

use super::Ledger;
use crate::energy::meters::channel::Channel;
use crate::energy::node::{self, basis::Basis};
use crate::energy::{Energy, Moment};

/// A counter that has failed, and for which another meter stands in.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Outage {
    pub meter: String,
    /// Its last reading.
    pub since: Moment,
    /// Where its total would stand at `Ledger::settled`, by what the accounts were charged.
    pub total: Energy,
    /// Whether the GPUs were added to it.
    pub gpus_added: bool,
}

impl Ledger {
    /// The channel of the node's own counter, where that gives the total.
    pub(super) fn counter(&self) -> Option<&Channel> {
        let own = node::channels(&self.meters, &self.node.basis.meter).next();
        own.filter(|channel| channel.counter.is_some() && !self.node.basis.modelled)
    }

    /// Corrects the accounts if a reading has changed what is known of the settled time.
    pub(super) fn correct(&mut self) {
        let total = self.node.measured_total(&self.meters, self.settled);
        let change = total - std::mem::replace(&mut self.booked, total);
        let ended_gap = self.counter().and_then(|counter| counter.history.around(self.settled).1);
        let revoked =
            ended_gap.map(|end| (std::mem::take(&mut self.revocable), end)).filter(|(_, end)| !end.estimated);
        let revoked = revoked.map_or(Energy::ZERO, |(estimate, _)| estimate);
        if change == Energy::ZERO && revoked == Energy::ZERO {
            return;
        }
        let gaps = node::channels(&self.meters, self.node.basis.immediate()).filter_map(|channel| {
            let (start, end) = channel.history.around(self.settled);
            Some(end.and(start)?.at)
        });
        let (since, change) = (gaps.min().unwrap_or(self.settled), change.times(self.rules.calibration));
        self.accounts.correct(change, revoked, since, self.is_shared());
        self.withheld += change;
    }

    /// Takes the meters' totals at `settled` as they now stand, with no correction.
    pub(super) fn rebase(&mut self) {
        self.booked = self.node.measured_total(&self.meters, self.settled);
    }

    pub(super) fn change_basis(&mut self, new: Basis, now: Moment) {
        let old = self.node.basis.clone();
        // The new basis takes over the open time if it only has more meters, or if the old one knew no power.
        // So does the model when it first has a level: it knows that time better than late watts do.
        let is_model_ready =
            new.modelled && Basis { modelled: false, ..new.clone() } == old && self.counter().is_none();
        if is_model_ready {
            let level = self.node.model.level.unwrap_or_default();
            self.open.iter_mut().for_each(|interval| interval.level = level);
        } else if !new.extends(&old) && self.node.power(&self.meters, now).is_some() {
            self.settle_all(now);
        }
        let failed = self
            .node
            .meter(&self.meters)
            .filter(|meter| meter.health.fault.is_some() && self.counter().is_some());
        if let Some(meter) = failed.filter(|_| new.meter != old.meter && self.outage.is_none()) {
            let since = self.counter().and_then(Channel::read_at).unwrap_or(now);
            let total = self.node.meter_total(&self.meters, meter, self.settled);
            self.outage =
                Some(Outage { meter: meter.name.clone(), since, total, gpus_added: old.gpus_added });
        }
        if (&new.meter, &new.fast, &new.covered) != (&old.meter, &old.fast, &old.covered) {
            self.node.model.restart();
        }
        self.node.basis = new;
        self.rebase();
        if let Some(outage) =
            self.outage.take_if(|outage| self.node.basis.meter.as_ref() == Some(&outage.meter))
        {
            self.fail_back(&outage);
        }
    }

    /// If the counter kept running, its figure replaces what the stand-in gave.
    fn fail_back(&mut self, outage: &Outage) {
        let revoked = std::mem::take(&mut self.revocable);
        let Some(counter) = self.counter() else { return };
        if counter.estimated_time(outage.since, self.settled).is_zero() {
            let change = (counter.total_at(self.settled) - outage.total).times(self.rules.calibration);
            self.accounts.correct(change, revoked, outage.since, self.is_shared());
            self.withheld += change;
        }
    }
}
