//! One meter's pages of the ledger: its channels and its health.

use borsh::{BorshDeserialize, BorshSerialize};
use log::Level;

use super::Notice;
use crate::energy::counter::CounterEvent;
use crate::energy::tally::{Increment, Integrator};
use crate::energy::{Coverage, Fault, Health, Moment, Part, Power, Reading, Sample, Status};

/// Bounds the ledger against a device that makes up a new channel for each reading.
const MOST_CHANNELS: usize = 64;

#[derive(Clone, Debug, PartialEq, BorshSerialize, BorshDeserialize)]
pub struct MeterState {
    pub name: String,
    pub coverage: Option<Coverage>,
    pub health: Health,
    /// Since when this meter adds to the node's total, if it does.
    pub counts_since: Option<Moment>,
    pub channels: Vec<Channel>,
}

#[derive(Clone, Debug, PartialEq, BorshSerialize, BorshDeserialize)]
pub struct Channel {
    pub key: String,
    pub part: Part,
    pub counted: bool,
    pub tally: Integrator,
    /// When it was first found without a good sample, if it has had none since.
    pub missing_since: Option<Moment>,
}

impl MeterState {
    pub fn new(name: &str) -> Self {
        Self {
            name: name.into(),
            coverage: None,
            health: Health::default(),
            counts_since: None,
            channels: Vec::new(),
        }
    }

    /// What the counted channels gained, or why none of them gave a figure.
    pub fn record(
        &mut self,
        reading: &Reading,
        at: Moment,
        limit: Power,
        notices: &mut Vec<Notice>,
    ) -> Result<Vec<Increment>, Fault> {
        let (mut stretches, mut troubles, mut usable, mut restarted) = (Vec::new(), Vec::new(), false, false);
        for sample in &reading.samples {
            let Some(channel) = self.channel(sample) else { continue };
            let value = sample.value.clone();
            match value.and_then(|value| channel.tally.record(value, at, limit).map_err(Fault::failing)) {
                Ok((stretch, motion)) => {
                    channel.missing_since = None;
                    usable |= sample.counted;
                    restarted |= motion == CounterEvent::Restarted;
                    stretches.extend(stretch.filter(|_| sample.counted));
                    notices.extend(
                        remark(motion).map(|(level, text)| self.recurring(level, &sample.key, text, text)),
                    );
                }
                Err(reason) => troubles.push((sample, reason)),
            }
        }
        self.channels
            .iter_mut()
            .filter(|channel| channel.tally.seen() < at)
            .for_each(|channel| channel.miss(at));
        if !usable {
            let reason = troubles.into_iter().find(|(sample, _)| sample.counted).map(|(_, reason)| reason);
            return Err(reason.unwrap_or_else(|| Fault::failing("it gave no figure")));
        }
        for (Sample { key, .. }, reason) in troubles {
            notices.push(self.recurring(
                Level::Warn,
                key,
                "skipped",
                &format!("{reason}; bridging with recent power"),
            ));
        }
        notices.extend(reading.warning.iter().map(|text| self.recurring(Level::Warn, "node", text, text)));
        match (self.health.status(), &self.health.fault) {
            (Status::Failing, _) => notices.push(self.notice(Level::Info, "the meter works again")),
            // Only now is it known that the failure was neither an outage nor a reset, which get their own lines.
            (Status::Present, Some(fault)) if !restarted => {
                notices.push(self.recurring(
                    Level::Warn,
                    "node",
                    "dropped",
                    &format!("dropped a reading: {fault}"),
                ));
            }
            _ => {}
        }
        self.coverage = Some(reading.coverage);
        self.health.succeed(at);
        Ok(stretches)
    }

    pub fn fail(&mut self, fault: Fault, now: Moment, notices: &mut Vec<Notice>) {
        let (reason, before) = (fault.to_string(), self.health.status());
        self.health.fail(fault);
        self.channels.iter_mut().for_each(|channel| channel.miss(now));
        let power = self.power().filter(|_| self.counts_since.is_some());
        notices.push(match (self.health.status(), power) {
            (status, _) if status == before => self.notice(Level::Trace, &reason),
            (Status::Failing, Some(power)) => {
                self.notice(Level::Error, &format!("{reason}; estimating from {power} until it answers"))
            }
            (Status::Failing, None) => self.notice(Level::Error, &reason),
            _ => self.notice(Level::Debug, &format!("absent: {reason}")),
        });
    }

    /// Nothing was sampled while no slurmd ran, and what was absent may be there now.
    pub fn after_restart(&mut self) {
        self.channels.iter_mut().for_each(|channel| channel.tally.interrupt());
        if self.health.last_good.is_none() {
            self.health = Health::default();
        }
    }

    pub fn rest(&mut self) {
        for channel in &mut self.channels {
            channel.tally.rest();
            channel.missing_since = None;
        }
        if self.health.status() == Status::Failing {
            self.health = Health::default();
        }
    }

    pub fn counted(&self) -> impl Iterator<Item = &Integrator> {
        self.channels.iter().filter(|channel| channel.counted).map(|channel| &channel.tally)
    }

    /// The sum of the channels whose power is known, if any is.
    pub fn power(&self) -> Option<Power> {
        self.counted().filter_map(Integrator::power).reduce(|sum, power| sum + power)
    }

    pub fn is_counter(&self) -> bool {
        self.counted().any(Integrator::is_counter)
    }

    pub fn is_gpu(&self) -> bool {
        matches!(self.coverage, Some(Coverage::Gpu(_)))
    }

    fn channel(&mut self, sample: &Sample) -> Option<&mut Channel> {
        let known = self.channels.iter().position(|channel| channel.key == sample.key);
        if known.is_none() && self.channels.len() < MOST_CHANNELS {
            let (key, part) = (sample.key.clone(), sample.part.clone());
            self.channels.push(Channel {
                key,
                part,
                counted: false,
                tally: Integrator::default(),
                missing_since: None,
            });
        }
        let channel = self.channels.iter_mut().find(|channel| channel.key == sample.key)?;
        channel.counted = sample.counted;
        if channel.part != sample.part {
            channel.part = sample.part.clone();
        }
        Some(channel)
    }

    fn notice(&self, level: Level, text: &str) -> Notice {
        Notice { level, text: format!("{}: {text}", self.name), topic: None }
    }

    fn recurring(&self, level: Level, key: &str, topic: &str, text: &str) -> Notice {
        let subject = if key == "node" { self.name.clone() } else { format!("{} ({key})", self.name) };
        Notice { level, text: format!("{subject}: {text}"), topic: Some(format!("{subject} {topic}")) }
    }
}

impl Channel {
    fn miss(&mut self, at: Moment) {
        self.tally.interrupt();
        self.missing_since.get_or_insert(at);
    }
}

fn remark(motion: CounterEvent) -> Option<(Level, &'static str)> {
    Some(match motion {
        CounterEvent::Advanced | CounterEvent::Unchanged => return None,
        CounterEvent::Wrapped => (Level::Info, "the counter wrapped, which loses nothing"),
        CounterEvent::Lapped => {
            (Level::Warn, "the counter went unread for longer than it takes to wrap; its laps are estimated")
        }
        CounterEvent::Retreated(_) => {
            (Level::Warn, "the counter went back, so the reading before was too high; that is taken back")
        }
        CounterEvent::Restarted => {
            (Level::Warn, "the counter restarted, as after a reset of its device; the gap is estimated")
        }
        CounterEvent::Resumed => {
            (Level::Warn, "the counter moves again after standing still; that time is estimated")
        }
    })
}
