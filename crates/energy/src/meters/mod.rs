//! Each meter's channels and health, and the choice of the meter that gives the node's total.

pub mod channel;
pub mod counter;
pub mod event;
pub mod health;
pub mod history;
pub mod outliers;
pub mod utilisation;

use std::time::Duration;

use self::channel::{Channel, Context};
use self::counter::{CounterEvent, CounterTracker, Rejection};
use self::outliers::is_still;
use self::utilisation::{Idleness, Utilisation};
use super::{
    Coverage, Energy, Event, EventKind, Fault, FaultKind, Fraction, Health, Moment, Power, RECENT, Reading,
    Sample, Status, Value,
};

/// Limits the ledger's size if a device reports a new channel with each reading.
pub const MOST_CHANNELS: usize = 64;
/// A channel that was left unread for long still gets this time to answer before it counts as lost.
const TIME_TO_RETURN: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct MeterState {
    pub name: String,
    /// Known once the meter has given a reading.
    pub coverage: Option<Coverage>,
    pub health: Health,
    pub channels: Vec<Channel>,
    /// `Reading::window` of the last reading.
    pub window: Option<Duration>,
    /// Only for a GPU.
    pub utilisation: Utilisation,
    /// `Reading::limit` of the last reading.
    pub limit: Option<Power>,
    /// The watts at which the meter was stuck while the load changed. Readings near them count as failures.
    pub frozen_at: Option<Power>,
}

/// The meter that gives the node's total: the first usable one in `order`. If there is none, `current` stays, provided
/// that `order` lists it.
pub(crate) fn choose_active<'a>(
    order: &'a [String],
    meters: &[MeterState],
    current: Option<&str>,
    now: Moment,
) -> Option<&'a str> {
    let is_usable = |name: &&String| {
        find(meters, name).is_some_and(|meter| meter.can_be_active(current == Some(name), now))
    };
    order
        .iter()
        .find(is_usable)
        .or_else(|| order.iter().find(|name| current == Some(name)))
        .map(String::as_str)
}

pub fn find<'a>(meters: &'a [MeterState], name: &str) -> Option<&'a MeterState> {
    meters.iter().find(|meter| meter.name == name)
}

impl MeterState {
    /// Takes in a reading. Fails if no counted channel gave a value.
    pub fn record(
        &mut self,
        reading: &Reading,
        at: Moment,
        context: Context<'_>,
        events: &mut Vec<Event>,
    ) -> Result<(), Fault> {
        self.check_frozen(reading)?;
        let (mut good, mut faults, first_event) = (Vec::new(), Vec::new(), events.len());
        for sample in &reading.samples {
            let Some(channel) = self.channel(sample) else { continue };
            let context = Context { expected: context.expected.filter(|_| sample.counted), ..context };
            let mut kinds = Vec::new();
            let record = |value| channel.record(value, at, context, &mut kinds).map_err(Fault::failing);
            match sample.value.clone().and_then(record) {
                Ok(()) => good.push(sample),
                Err(fault) => faults.push((sample, fault)),
            }
            events.extend(kinds.into_iter().map(|kind| self.event(Some(&sample.key), kind)));
        }
        if !good.iter().any(|sample| sample.counted) {
            let fault = faults.into_iter().find(|(sample, _)| sample.counted).map(|(_, fault)| fault);
            return Err(fault.unwrap_or_else(|| Fault::failing("it gave no figure")));
        }
        for channel in
            self.channels.iter_mut().filter(|channel| good.iter().all(|sample| sample.key != channel.key))
        {
            note_missing(channel, at, true);
        }
        // Only a good reading shows that the failure before it was a single dropped reading. An outage or a counter's
        // reset has its own event.
        let explained = events[first_event..].iter().any(|event| {
            matches!(event.kind, EventKind::Counter(CounterEvent::Restarted | CounterEvent::Retreated))
        });
        let change = match (self.health.status(), self.health.fault.take()) {
            (Status::Failing, _) => Some(EventKind::Recovered),
            (Status::Present, Some(fault)) if !explained && !self.is_gpu() => {
                Some(EventKind::DroppedReading(fault))
            }
            _ => None,
        };
        events.extend(
            faults
                .into_iter()
                .map(|(sample, fault)| self.event(Some(&sample.key), EventKind::ChannelSkipped(fault))),
        );
        events.extend(
            reading
                .warning
                .clone()
                .map(EventKind::Warning)
                .into_iter()
                .chain(change)
                .map(|kind| self.event(None, kind)),
        );
        (self.coverage, self.window, self.limit) = (Some(reading.coverage), reading.window, reading.limit);
        if self.is_gpu() {
            self.utilisation.note(reading.busy, self.power(at), at);
        }
        self.health.succeed(at);
        Ok(())
    }

    fn check_frozen(&mut self, reading: &Reading) -> Result<(), Fault> {
        let Some(frozen) = self.frozen_at else { return Ok(()) };
        let watts = reading.samples.iter().filter(|sample| sample.counted).map(|sample| match sample.value {
            Ok(Value::Watts(power, _)) => power,
            _ => Power::ZERO,
        });
        if is_still(frozen, watts.sum()) {
            let remedy = "restart the BMC, or leave this meter out of EnergySource";
            return Err(Fault::failing(Rejection::Frozen(frozen)).with_remedy(remedy));
        }
        self.frozen_at = None;
        Ok(())
    }

    /// Notes a failed attempt. `estimate` is the power at which the node is estimated while the meter fails.
    pub fn fail(&mut self, fault: Fault, now: Moment, estimate: Option<Power>) -> Event {
        let (before, is_gpu) = (self.health.status(), self.is_gpu());
        let known_absent = before == Status::Absent
            && self.health.fault.as_ref().is_some_and(|known| known.kind == FaultKind::Unsupported);
        // A meter that the BMC is known to lack stays absent when the BMC stops answering.
        if !(known_absent && fault.kind == FaultKind::Unreachable) {
            self.health.fail(fault.clone());
        }
        // A GPU may be switched off, but the node is clearly running. So the estimate of any other meter has no time
        // limit.
        self.channels.iter_mut().for_each(|channel| note_missing(channel, now, is_gpu));
        self.event(
            None,
            match self.health.status() {
                status if status == before => EventKind::AttemptFailed(fault),
                Status::Failing => EventKind::Failing(fault, estimate),
                _ => EventKind::Absent(fault),
            },
        )
    }

    /// Marks a gap in each channel of watts, which nobody sampled while slurmd was down. Also forgets that a device was
    /// absent, because it may be there now.
    pub(crate) fn after_restart(&mut self, now: Moment) {
        for channel in
            self.channels.iter_mut().filter(|channel| channel.counter.is_none() && !channel.released)
        {
            channel.missing_since.get_or_insert(now);
        }
        let is_unsupported =
            self.health.fault.as_ref().is_some_and(|fault| fault.kind == FaultKind::Unsupported);
        if self.health.last_good.is_none() && !is_unsupported {
            self.health = Health::default();
        }
    }

    pub fn deactivate(&mut self) {
        self.channels.iter_mut().for_each(Channel::deactivate);
        if self.health.status() == Status::Failing {
            self.health = Health::default();
        }
    }

    /// Whether the meter may give the node's total. The active meter still may for a short time after it fails, if its
    /// power is known.
    pub fn can_be_active(&self, is_active: bool, now: Moment) -> bool {
        match self.health.status() {
            Status::Present => self.is_in_use() && (is_active || !self.awaits_confirmation()),
            Status::Failing => is_active && self.power(now).is_some() && self.is_current(now),
            Status::Unprobed | Status::Absent => false,
        }
    }

    /// Whether the meter's last power is recent enough to show.
    pub(crate) fn is_current(&self, now: Moment) -> bool {
        self.health.status() != Status::Failing
            || self.health.last_good.is_some_and(|good| now.since(good) < RECENT)
    }

    pub(crate) fn is_in_use(&self) -> bool {
        self.counted().next().is_some()
    }

    /// The channels that add to the meter's total, and have been read.
    pub fn counted(&self) -> impl Iterator<Item = &Channel> + Clone {
        self.channels.iter().filter(|channel| channel.counted && channel.read_at().is_some())
    }

    pub fn total_at(&self, moment: Moment) -> Energy {
        self.counted().map(|channel| channel.total_at(moment)).sum()
    }

    /// The sum of the channels whose power is known, if any is.
    pub fn power(&self, now: Moment) -> Option<Power> {
        self.counted().filter_map(|channel| channel.power_at(now)).reduce(|sum, power| sum + power)
    }

    pub fn is_counter(&self) -> bool {
        self.counted().any(|channel| channel.counter.is_some())
    }

    /// Whether the meter is a counter that moves several times a second.
    pub(crate) fn is_quick_counter(&self) -> bool {
        self.is_counter()
            && !self.counted().any(|channel| channel.counter.as_ref().is_some_and(CounterTracker::is_coarse))
    }

    pub fn awaits_confirmation(&self) -> bool {
        self.channels.iter().any(Channel::awaits_confirmation)
    }

    pub fn has_breakdown(&self) -> bool {
        self.coverage == Some(Coverage::Processors)
            || self.channels.iter().any(|channel| channel.part.name().is_some())
    }

    pub fn is_gpu(&self) -> bool {
        matches!(self.coverage, Some(Coverage::Gpu(_)))
    }

    /// How idle a GPU is. The work that its last reading showed is over if it has been released since.
    pub fn idleness(&self, now: Moment) -> Idleness {
        let idleness = self.utilisation.idleness(self.power(now));
        Idleness { part: if self.is_released() { Fraction::ONE } else { idleness.part }, ..idleness }
    }

    /// A GPU's power limit. It is unknown once the GPU has been released, since its job's limit is put back then.
    pub fn current_limit(&self) -> Option<Power> {
        self.limit.filter(|_| !self.is_released())
    }

    fn is_released(&self) -> bool {
        self.counted().any(|channel| channel.released)
    }

    pub fn event(&self, channel: Option<&str>, kind: EventKind) -> Event {
        Event { meter: self.name.clone(), channel: channel.map(String::from), kind }
    }

    fn channel(&mut self, sample: &Sample) -> Option<&mut Channel> {
        if self.channels.len() < MOST_CHANNELS
            && self.channels.iter().all(|channel| channel.key != sample.key)
        {
            self.channels.push(Channel { key: sample.key.clone(), ..Channel::default() });
        }
        let channel = self.channels.iter_mut().find(|channel| channel.key == sample.key)?;
        channel.counted = sample.counted;
        channel.part.clone_from(&sample.part);
        Some(channel)
    }
}

/// Notes that a channel gave no value. If it `may_be_off`, as a GPU or a RAPL zone may, it is estimated only for a
/// while.
fn note_missing(channel: &mut Channel, now: Moment, may_be_off: bool) {
    channel.missing_since.get_or_insert(now);
    if let Some(read_at) = channel.read_at().filter(|_| may_be_off) {
        channel.lost_at.get_or_insert((read_at + RECENT).max(now + TIME_TO_RETURN));
    }
}
