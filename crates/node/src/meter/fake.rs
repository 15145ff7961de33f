//! A node that needs no hardware: it draws 600 W for half of each minute, and 700 W for the other.

use std::time::Duration;

use sjoule_energy::{Fault, Moment, Power, Reading, Value};

use super::{Hardware, Meter, Opened};

const LOW: Power = Power::from_whole(600);
const EXTRA: Power = Power::from_whole(100);
const HALF_MINUTE: Duration = Duration::from_secs(30);

struct Fake;

pub fn open(_: &Hardware) -> Opened {
    Ok(Box::new(Fake))
}

impl Meter for Fake {
    fn read(&mut self) -> Result<Reading, Fault> {
        // A function of the clock alone, so that every process sees the same counter.
        let uptime = crate::os::now().since(Moment::BOOT);
        let minutes = (uptime.as_secs() / 60) as u32;
        let high = HALF_MINUTE * minutes + (uptime - 2 * HALF_MINUTE * minutes).saturating_sub(HALF_MINUTE);
        Ok(Reading::whole_node(Value::counter(LOW * uptime + EXTRA * high)))
    }
}
