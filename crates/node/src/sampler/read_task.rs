//! What a worker does with one meter: probes it if need be, and reads it.

use std::sync::Arc;

use sjoule_energy::{FRESH, Fault, FaultKind, Moment, Reading, Status};

use super::schedule::OVERDUE;
use crate::meter::{GpuFamily, Gpus, Hardware, Link, Meter, Source};
use crate::os;

#[derive(Clone, Copy)]
pub enum Kind {
    Node(&'static Source),
    /// The search for one maker's GPUs.
    Family(&'static GpuFamily),
    Gpu,
}

pub struct ReadTask {
    pub name: Arc<str>,
    pub kind: Kind,
    /// The meter, if it is open. It travels with the task, so it never gets two requests at once.
    pub meter: Option<Box<dyn Meter>>,
    pub status: Status,
}

pub enum Found {
    /// With the number of requests that it took.
    Reading(Reading, u32),
    Gpus(Gpus),
}

pub struct Answer {
    pub task: ReadTask,
    /// When the hardware was asked, and when it had answered.
    pub asked: Moment,
    pub answered: Moment,
    pub result: Result<Found, Fault>,
}

impl ReadTask {
    pub fn run(mut self, hardware: &Hardware) -> Answer {
        let mut asked = os::now();
        let result = os::catch_panic(|| self.find(hardware, &mut asked))
            .unwrap_or_else(|message| Err(Fault::failing(message)));
        if matches!((self.kind, &result), (Kind::Node(source), Err(Fault { kind: FaultKind::Unsupported, .. })) if source.link == Link::Ipmi)
        {
            hardware.bmc.close();
        }
        Answer { task: self, asked, answered: os::now(), result }
    }

    fn find(&mut self, hardware: &Hardware, asked: &mut Moment) -> Result<Found, Fault> {
        let meter = match (self.meter.take(), self.kind) {
            (Some(meter), _) => meter,
            (None, Kind::Node(source)) => source.open(hardware)?,
            (None, Kind::Family(family)) => return (family.find)(hardware).map(Found::Gpus),
            (None, Kind::Gpu) => return Err(Fault::absent("it is no longer open")),
        };
        let meter = self.meter.insert(meter);
        // A first reading is tried three times if it fails quickly. A working meter is allowed three failures too.
        let mut tries_left = if self.status == Status::Unprobed { 3 } else { 1 };
        loop {
            *asked = os::now();
            let result = meter.read();
            tries_left -= 1;
            if tries_left == 0
                || !matches!(result, Err(Fault { kind: FaultKind::Failing, .. }))
                || os::now().since(*asked) > OVERDUE
            {
                return result.map(|reading| Found::Reading(reading, meter.requests()));
            }
            std::thread::sleep(FRESH * meter.requests().max(1));
        }
    }
}
