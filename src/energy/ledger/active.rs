//! Which meters add to the node's total: one node meter, and the GPUs that it does not cover.

use super::book::MeterState;
use super::{GPUS_ALONE, GpuPolicy, Ledger};
use crate::energy::tally::Increment;
use crate::energy::{Coverage, Energy, Moment, RECENT, Status};

impl Ledger {
    /// Whether `meter` can give the node's total: it works, or it failed lately and its power is known.
    pub fn can_lead(&self, meter: &str, now: Moment) -> bool {
        self.book(meter).is_some_and(|book| match book.health.status() {
            Status::Present => book.counted().any(|tally| tally.booked().is_some()),
            Status::Failing => {
                self.active() == Some(meter)
                    && book.power().is_some()
                    && book.health.last_good.is_some_and(|good| now.since(good) < RECENT)
            }
            Status::Unprobed | Status::Absent => false,
        })
    }

    /// Whether the GPUs' own meters add to the node's total.
    pub fn gpus_added(&self) -> bool {
        self.lead_book().map_or_else(
            || self.rules.order.iter().any(|name| name == GPUS_ALONE),
            |active| self.adds_gpus(active),
        )
    }

    /// What gives the node's total: the leading meter, or else the GPUs alone.
    pub fn source(&self) -> Option<&str> {
        self.active().or_else(|| self.leaders().next().map(|_| GPUS_ALONE))
    }

    pub(super) fn leaders(&self) -> impl Iterator<Item = &MeterState> {
        self.books.iter().filter(|book| {
            book.counts_since.is_some() && self.active().is_none_or(|active| active == book.name)
        })
    }

    /// Whether the GPUs are added to the figure of the node meter `lead`.
    pub(super) fn adds_gpus(&self, active: &MeterState) -> bool {
        match self.rules.gpus {
            GpuPolicy::Auto => active.coverage == Some(Coverage::Processors),
            GpuPolicy::Separate => true,
            GpuPolicy::Included | GpuPolicy::Ignore => false,
        }
    }

    /// Gives the lead to the best meter that can have it. `latest` is the reading that was just booked.
    pub(super) fn choose_lead(&mut self, now: Moment, latest: Option<(&str, &[Increment])>) {
        let order = &self.rules.order;
        let best = order.iter().find(|meter| self.can_lead(meter, now));
        // With none better, a failing meter keeps the lead, and its last power stays the estimate.
        let best = best.or(self.active.as_ref().filter(|active| order.contains(active)));
        if best != self.active.as_ref() {
            self.change_lead(best.cloned(), now, latest);
        }
        let adds_gpus = self.gpus_added();
        for index in 0..self.books.len() {
            let book = &mut self.books[index];
            let awake = book.counted().any(|tally| tally.booked().is_some());
            if self.active.as_ref() == Some(&book.name) || (adds_gpus && book.is_gpu() && awake) {
                book.counts_since.get_or_insert(now);
            } else {
                self.stop_counting(index, now);
            }
        }
    }

    fn change_lead(&mut self, new: Option<String>, now: Moment, latest: Option<(&str, &[Increment])>) {
        // All that counts is booked up to now, so that the old meter and the new one meet exactly.
        (0..self.books.len()).for_each(|index| self.book_up_to(index, now));
        let old = std::mem::replace(&mut self.active, new);
        let old_failed = old.as_deref().is_some_and(|old| self.health(old).fault.is_some());
        if self.first_led.is_none() {
            self.first_led = Some(now);
            self.steps.values_mut().for_each(|step| step.account.start_blind(now, Energy::UNLIMITED));
        }
        let rank =
            |meter: &Option<String>| self.rules.order.iter().position(|name| Some(name) == meter.as_ref());
        let is_below = |meter| rank(meter).is_some_and(|better| rank(&self.active) > Some(better));
        if self.failed_over_from.is_none() {
            self.failed_over_from = old.clone().filter(|_| old_failed && is_below(&old));
        } else if !is_below(&self.failed_over_from) {
            let returned = latest.filter(|&(meter, _)| self.failed_over_from.as_deref() == Some(meter));
            self.fail_back(returned.map_or(&[], |(_, stretches)| stretches), now);
        }
    }

    /// Ends a stand-in. `stretches` is what the returning meter gained since it was displaced.
    pub(super) fn fail_back(&mut self, stretches: &[Increment], now: Moment) {
        self.failed_over_from = None;
        let seen = stretches.iter().map(|stretch| stretch.seen).min();
        let carried = |stretch: &Increment| stretch.energy + stretch.mean * now.since(stretch.to);
        let measured = stretches.iter().all(|stretch| !stretch.estimated);
        let counted = seen.filter(|_| measured).map(|seen| (seen, stretches.iter().map(carried).sum()));
        self.withheld += self.node.fail_back(counted);
        for step in self.steps.values_mut() {
            step.account.fail_back(counted);
        }
    }

    pub(super) fn stop_counting(&mut self, index: usize, now: Moment) {
        self.book_up_to(index, now);
        self.books[index].counts_since = None;
    }

    fn book_up_to(&mut self, index: usize, now: Moment) {
        if self.books[index].counts_since.is_some() {
            let channels = self.books[index].channels.iter_mut().filter(|channel| channel.counted);
            let stretches: Vec<_> = channels.filter_map(|channel| channel.tally.bridge(now)).collect();
            self.credit(index, &stretches);
        }
    }
}
