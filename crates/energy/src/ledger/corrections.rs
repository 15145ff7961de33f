//! Keeps the settled time right: when a long gap ends, when the estimator finds a wrong charge, and when other
//! meters take over.

use std::collections::BTreeMap;

use super::Ledger;
use crate::accounts::Correction;
use crate::meters::channel::{Booked, Channel};
use crate::meters::counter::STANDSTILL;
use crate::node::basis::Basis;
use crate::{Coverage, Energy, Fraction, JobId, Moment};

/// How a channel counts toward the node's total.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    /// Its energy is added to the total.
    Added,
    /// It belongs to the node's meter, and gives the total.
    Own,
    /// It is the node's counter, but coarse. The model gives the total, and the counter corrects it.
    Coarse,
    /// It is a counter of the node that has failed. If it returns, its figure replaces what stood in for it.
    Replaced,
    None,
}

/// What the accounts were charged for the node, before calibration.
#[derive(Clone, Copy, Default)]
pub(super) struct Charged {
    pub energy: Energy,
    pub gpus: Energy,
    /// This one is after calibration, as the accounts have it.
    pub estimated: Energy,
}

impl Ledger {
    /// Calls `update` with each counted channel, its role, and what is booked for it, and stores the result.
    fn update_booked(&mut self, mut update: impl FnMut(&Self, &Channel, Role) -> Option<Booked>) {
        for meter in 0..self.meters.len() {
            for index in 0..self.meters[meter].channels.len() {
                let (state, basis) = (&self.meters[meter], &self.node.basis);
                let channel = &state.channels[index];
                let is_counter = channel.counter.is_some() && state.coverage == Some(Coverage::WholeNode);
                let role = match basis.meter.as_ref() == Some(&state.name) {
                    _ if !channel.counted || channel.read_at().is_none() => Role::None,
                    true if !basis.modelled => Role::Own,
                    true if is_counter => Role::Coarse,
                    false if is_counter => Role::Replaced,
                    false if basis.added.contains(&state.name) => Role::Added,
                    _ => Role::None,
                };
                self.meters[meter].channels[index].booked = update(self, channel, role);
            }
        }
    }

    fn total_at(&self, channel: &Channel, role: Role, at: Moment) -> Energy {
        if role == Role::Added {
            channel.total_at(at)
        } else {
            self.node.own_total(&self.meters, channel, at)
        }
    }

    /// Notes that the accounts were charged for the time from `from` to `settled`.
    pub(super) fn book_channels(&mut self, from: Moment, charged: Charged) {
        self.update_booked(|ledger, channel, role| {
            let mut booked = channel.booked?;
            booked.total += match role {
                Role::Coarse | Role::Replaced if booked.without_gpus => charged.energy - charged.gpus,
                Role::Coarse | Role::Replaced => charged.energy,
                _ => ledger.total_at(channel, role, ledger.settled) - ledger.total_at(channel, role, from),
            };
            if role != Role::Replaced {
                booked.since = channel.history.around(ledger.settled).0.map_or(from, |last| last.at);
            }
            let is_gap = role == Role::Replaced || channel.read_at() < Some(ledger.settled);
            if is_gap && role != Role::Added && channel.counter.is_some() {
                booked.estimated += charged.estimated;
            }
            Some(booked)
        });
    }

    /// Compares what was charged for each channel in the settled time with what its readings now show, and corrects
    /// the accounts by the difference.
    pub fn reconcile(&mut self) {
        let (mut corrections, mut added) = (Vec::new(), Energy::ZERO);
        self.update_booked(|ledger, channel, role| {
            let (settled, without_gpus) = (ledger.settled, ledger.node.basis.gpus_added);
            match role {
                Role::None => return None,
                Role::Replaced => return channel.booked,
                _ if channel.booked.is_some() && channel.read_at() < Some(settled) => return channel.booked,
                _ => {}
            }
            let total = ledger.total_at(channel, role, settled);
            if let Some(Booked { since, estimated, total: booked, .. }) = channel.booked {
                let next = channel.history.around(since).1;
                // Between two ticks, the model knows better than a coarse counter when its energy was used. So the
                // difference is dated to the boot, before any step, and is unallocated.
                let is_tick =
                    role == Role::Coarse && next.is_none_or(|next| next.at.since(since) <= STANDSTILL);
                // A restarted counter only estimates its gap, as the accounts did, so nothing is corrected.
                let has_restarted = next.is_some_and(|next| next.estimated)
                    && channel.counter.is_some()
                    && role != Role::Added;
                added += if role == Role::Added { total - booked } else { Energy::ZERO };
                let since = if is_tick { Moment::BOOT } else { since };
                corrections.extend((!has_restarted).then_some(Correction {
                    since,
                    until: settled,
                    energy: total - booked,
                    estimated,
                }));
            }
            let since = channel.history.around(settled).0.map_or(settled, |last| last.at);
            Some(Booked { total, since, estimated: Energy::ZERO, without_gpus })
        });
        // If a failed counter returns, its figure includes these corrections of the meters that stand in for it.
        self.book_instead(added, |role, booked| role == Role::Replaced && !booked.without_gpus);
        for correction in corrections
            .into_iter()
            .filter(|found| *found != Correction::new(found.since, found.until, Energy::ZERO))
        {
            let parts = self.accounts.parts_since(
                correction.since,
                self.is_shared(),
                correction.energy < Energy::ZERO,
            );
            self.apply(correction, &parts);
        }
    }

    /// Takes in what the estimator found. The jobs of a shared node divide it as they divided that time.
    pub(super) fn correct_model(&mut self, correction: Correction) {
        let mut parts = self.accounts.parts_since(correction.since, self.is_shared(), false);
        if let Some((_, past)) = self.past_shares.iter().find(|(to, _)| *to > correction.since) {
            parts.iter_mut().for_each(|(id, part)| *part = past.get(id).copied().unwrap_or_default());
        }
        self.apply(correction, &parts);
        self.book_instead(correction.energy, |role, _| matches!(role, Role::Coarse | Role::Replaced));
    }

    /// Notes that the accounts were charged `energy` more in place of the chosen counters' own figures.
    fn book_instead(&mut self, energy: Energy, is_chosen: impl Fn(Role, Booked) -> bool) {
        if energy != Energy::ZERO {
            self.update_booked(|_, channel, role| {
                let mut booked = channel.booked?;
                booked.total += if is_chosen(role, booked) { energy } else { Energy::ZERO };
                Some(booked)
            });
        }
    }

    fn apply(&mut self, correction: Correction, parts: &BTreeMap<JobId, Fraction>) {
        let energy = correction.energy.times(self.rules.calibration);
        self.accounts.correct(Correction { energy, ..correction }, parts, self.is_shared());
        self.withheld += energy;
    }

    pub(super) fn change_basis(&mut self, new: Basis, now: Moment) {
        let old = self.node.basis.clone();
        // The new basis takes over the open time if it only has more meters, or if the old one knew no power.
        // So does the model when it is first there: it knows that time better than late watts do.
        let is_counted = self.node.meter(&self.meters).is_some_and(|meter| meter.is_counter());
        let is_model_ready = new.modelled && Basis { modelled: false, ..new.clone() } == old && !is_counted;
        if !is_model_ready && !new.extends(&old) && self.node.power(&self.meters, now).is_some() {
            self.settle_all(now);
        }
        if new.fast != old.fast {
            (self.estimator, self.node.learned.fit.rest) = (None, None);
        }
        if new.meter.is_some() && new.meter != old.meter {
            (self.estimator, self.verdicts) = Default::default();
        }
        // A meter that is dropped without having failed will not correct the time of its successor.
        let is_dropped = |name: &String| old.meter.as_ref() == Some(name) && new.meter != old.meter;
        for meter in
            self.meters.iter_mut().filter(|meter| is_dropped(&meter.name) && meter.health.fault.is_none())
        {
            meter.channels.iter_mut().for_each(|channel| channel.booked = None);
        }
        self.node.basis = new;
        self.reconcile();
    }
}
