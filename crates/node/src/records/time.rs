//! Times and days as the records have them.

use jiff::Timestamp;
use jiff::civil::Date;
use jiff::tz::Offset;

/// 9999-01-01, the latest time in a record. It has a date in every zone, and days can still be added to it.
pub const LATEST: Timestamp = Timestamp::constant(253_370_764_800, 0);

/// The time that is `millis` after the Unix epoch, or the nearest that a record can have.
pub fn from_unix_millis(millis: i64) -> Timestamp {
    Timestamp::from_millisecond(millis.clamp(0, LATEST.as_millisecond())).unwrap_or_default()
}

/// The day in UTC. A line goes into the folder of the day on which it starts.
pub fn day_of(time: Timestamp) -> Date {
    Offset::UTC.to_datetime(time).date()
}

/// A time in JSON: Unix seconds, with up to three decimals. Use it with `#[serde(with)]`.
pub mod unix_seconds {
    use jiff::Timestamp;
    use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

    use super::{LATEST, from_unix_millis};

    pub fn of(time: Timestamp) -> f64 {
        time.as_millisecond() as f64 / 1000.0
    }

    pub fn serialize<S: Serializer>(time: &Timestamp, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_f64(of(*time))
    }

    pub fn serialize_option<S: Serializer>(
        time: &Option<Timestamp>,
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        time.map(of).serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Timestamp, D::Error> {
        let millis = (f64::deserialize(deserializer)? * 1000.0).round();
        if !(0.0..=LATEST.as_millisecond() as f64).contains(&millis) {
            return Err(de::Error::custom("a time is out of range"));
        }
        Ok(from_unix_millis(millis as i64))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use sjoule_energy::testing::seeded;

    use super::*;

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_time_keeps_its_milliseconds(millis in 0..=LATEST.as_millisecond()) {
            let time = from_unix_millis(millis);
            let written = unix_seconds::serialize(&time, serde_json::value::Serializer)?.to_string();
            prop_assert_eq!(unix_seconds::deserialize(&mut serde_json::Deserializer::from_str(&written))?, time);
        }
    }
}
