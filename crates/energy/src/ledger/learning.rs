//! Feeds the estimator, and puts what it finds to use: the model, its corrections, and the verdicts on the meter.

use std::time::Duration;

use super::Ledger;
use super::settling::Interval;
use crate::estimator::Estimator;
use crate::estimator::load_history::LoadHistory;
use crate::estimator::unread_gpus::Gpus;
use crate::meters::MeterState;
use crate::meters::channel::Channel;
use crate::model::Parts;
use crate::node::verdicts::Verdict;
use crate::node::{self, Node};
use crate::{FRESH, Moment, Status};

/// The estimator waits this long for a GPU's reading before it learns without it. While slurmd is down, no step reads
/// the GPUs.
const LONGEST_SILENCE: Duration = Duration::from_secs(3);

impl Ledger {
    /// Gives the estimator the last reading of the node's meter, if it has not had it.
    pub(super) fn show_reading_to_estimator(&mut self) {
        let Some(meter) =
            self.node.meter(&self.meters).filter(|meter| meter.health.status() == Status::Present)
        else {
            return;
        };
        let Some(at) = meter.counted().filter_map(Channel::read_at).min() else { return };
        let covers_gpus = !self.node.basis.gpus_added && self.node.learned.follows_gpus != Some(false);
        let has_window = meter.is_counter() || meter.window.is_some();
        if self.estimator.is_none() {
            let learned = &self.node.learned;
            let response = learned.responses.get(&meter.name).copied().unwrap_or_default();
            let fast = node::channels(&self.meters, &self.node.basis.fast);
            let start = fast.filter_map(|channel| Some(channel.history.readings().next()?.at)).max();
            let history = start.map(|start| LoadHistory::new(start.max(self.settled)));
            self.estimator = history.map(|history| {
                Box::new(Estimator::new(history, at, learned.fit, response, covers_gpus, has_window))
            });
        }
        let Some(estimator) = &mut self.estimator else { return };
        if estimator.covers_gpus != covers_gpus {
            estimator.restart(at, covers_gpus, has_window);
        }
        let Some(before) = estimator.note_reading(at) else { return };
        if let Some(counter) = meter.counted().find_map(|channel| channel.counter.as_ref()) {
            // Nothing tells when a counter took the value with which it was found.
            let has_moved = meter.counted().all(|channel| channel.history.readings().nth(1).is_some());
            let is_measured =
                has_moved && meter.counted().all(|channel| channel.estimated_time(before, at).is_zero());
            estimator.read_counter(at, meter.total_at(at), is_measured.then(|| counter.timing_error()));
        } else if let Some(power) = meter.power(at) {
            estimator.read_watts(at, power, meter.window);
        }
    }

    /// Brings the estimator's history of the load up to the last cut that is not after `until`.
    pub(super) fn extend_load_history(&mut self, until: Moment) {
        let Some(history) = self.estimator.as_mut().map(|estimator| &mut estimator.history) else { return };
        history.keep_settled(self.settled);
        for &Interval { to, model, .. } in self.open.iter().take_while(|interval| interval.to <= until) {
            let (from, model) = (history.end(), model.or(self.node.model).unwrap_or_default());
            if to > from {
                let load = self.node.load(&self.meters, from, to);
                history.push(to, load, self.node.charge(&self.meters, model, load, from, to));
            }
        }
    }

    /// Learns from the observations up to the cut at `now`.
    pub(super) fn learn(&mut self, now: Moment) {
        let state = |channel: &Channel| match channel.released {
            _ if channel.is_lost(now) => Gpus::Silent,
            true if self.steps().len() == 0 => Gpus::Released,
            false if channel.read_at() < Some(now - LONGEST_SILENCE) => Gpus::Silent,
            // Under a step, released GPUs are about to be read again.
            _ => Gpus::Read,
        };
        let fast = self.meters.iter().filter(|meter| self.node.basis.fast.contains(&meter.name));
        let gpus = fast.clone().filter(|meter| meter.is_gpu()).flat_map(MeterState::counted).map(state).max();
        let awaited = fast.flat_map(|meter| {
            meter.counted().filter(|channel| !meter.is_gpu() || state(channel) == Gpus::Read)
        });
        // The energy just before an open edge may yet be moved to after it, so stop short of it.
        let known = |channel: &Channel| match channel.history.open_edge {
            Some(edge) => Some(edge.at - 2 * FRESH),
            None => Some(channel.read_at()? + FRESH),
        };
        self.extend_load_history(awaited.filter_map(known).min().unwrap_or(now));
        let Some(estimator) = &mut self.estimator else { return };
        // Only the node's meter can show what an unread GPU does.
        let gpus = gpus.filter(|_| self.node.basis.meter.is_some()).unwrap_or(Gpus::Read);
        estimator.note_unread_gpus(gpus, now);
        // `least` is taken before the verdicts: a new verdict applies from the next cut, when the basis has changed
        // with it.
        let (mut least, mut has_compared) = (self.node.least(&self.meters), false);
        // A silent GPU may draw far less than its last power.
        if gpus == Gpus::Silent {
            least.gpus = 0.0;
        }
        let Node { basis, learned, model } = &mut self.node;
        let meter = self.meters.iter_mut().find(|meter| basis.meter.as_ref() == Some(&meter.name));
        if let Some(meter) = meter {
            while let Some(comparison) = estimator.learn() {
                (learned.fit, has_compared) = (estimator.lasting_fit(), true);
                match self.verdicts.judge(
                    &comparison,
                    &estimator.response,
                    estimator.covers_gpus,
                    least,
                    learned,
                ) {
                    Some(Verdict::Event(kind)) => self.events.push(meter.event(None, kind)),
                    Some(Verdict::Frozen) => meter.frozen_at = meter.power(now),
                    None => {}
                }
                learned.responses.insert(meter.name.clone(), estimator.response);
            }
        }
        // During a quick counter's gap the model stays as it was, until the counter replaces the estimate.
        if basis.modelled || has_compared {
            *model = estimator.model(least).or(*model);
        }
        self.revise(least);
        if has_compared {
            self.review(now);
        }
    }

    /// Corrects the settled time, as far as the model gave its energy.
    fn revise(&mut self, least: Parts) {
        let Some(estimator) = &mut self.estimator else { return };
        if !self.node.basis.modelled {
            estimator.revision.skip_to(self.settled);
        }
        let corrections = estimator.revise(self.settled, least);
        let revised = estimator.revision.revised.max(estimator.history.start());
        corrections.into_iter().for_each(|correction| self.correct_model(correction));
        self.past_shares.retain(|(to, _)| *to > revised);
    }
}
