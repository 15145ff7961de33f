//! A meter's reading, as it is put together from the rows of one round.

use anyhow::ensure;
use sjoule_energy::meters::MOST_CHANNELS;
use sjoule_energy::{Ledger, Moment, Power, Reading, Sample, Value};

pub struct PendingReading {
    pub meter: String,
    pub reading: Reading,
    pub asked: Moment,
    pub now: Moment,
    /// Each channel's lowest and highest power before the trace, by its key.
    pub ranges: Vec<(String, [Power; 2])>,
}

impl PendingReading {
    /// Whether `part` is of a channel that this reading has already, and so belongs to the next.
    pub fn has_channel_of(&self, part: &Reading) -> anyhow::Result<bool> {
        let is_counter =
            |sample: &Sample| sample.value.as_ref().ok().map(|value| matches!(value, Value::Counter(_)));
        let Some(new) = part.samples.first() else { return Ok(false) };
        let Some(old) = self.reading.samples.iter().find(|old| old.key == new.key) else { return Ok(false) };
        ensure!(
            is_counter(old).zip(is_counter(new)).is_none_or(|(old, new)| old == new),
            "{} gives both joules and watts; keep only its joules",
            self.meter
        );
        Ok(true)
    }

    /// `part` has one channel, or only a warning.
    pub fn add(&mut self, part: Reading) -> anyhow::Result<()> {
        let reading = &mut self.reading;
        ensure!(
            reading.samples.len() + part.samples.len() <= MOST_CHANNELS,
            "{} has more than {MOST_CHANNELS} channels",
            self.meter
        );
        if part.samples.iter().any(|sample| sample.counted) {
            reading.coverage = part.coverage;
        }
        reading.samples.extend(part.samples);
        reading.window = reading.window.or(part.window);
        reading.busy = reading.busy.or(part.busy);
        reading.warning = part.warning.or(reading.warning.take());
        Ok(())
    }

    pub fn record(self, ledger: &mut Ledger) {
        ledger.record(&self.meter, &self.reading, self.asked, self.now);
        let meters = ledger.meters.iter_mut().filter(|meter| meter.name == self.meter);
        for channel in meters.flat_map(|meter| &mut meter.channels) {
            if let Some(&(_, [lowest, highest])) = self.ranges.iter().find(|(key, _)| *key == channel.key) {
                (channel.lowest, channel.highest) = (Some(lowest), highest);
            }
        }
    }
}
