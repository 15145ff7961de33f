//! Reads every meter in the background. A meter that hangs holds up only its own thread.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::sleep;
use std::time::{Duration, Instant};

use sjoule_energy::{Fault, FaultKind, Reading};
use sjoule_node::config::Settings;
use sjoule_node::ipmi::{self, Bmc, Request, Transport};
use sjoule_node::meter::{self, GpuFamily, Hardware, Link, Meter, Source};
use sjoule_node::os;

use super::curve::Attempt;

/// The time between two readings of a meter in the kernel, or of a GPU.
const PERIOD: Duration = Duration::from_millis(100);
/// The pause before each request to the BMC. It keeps us well under 20 a second, so that slurmd can read too.
const BMC_PAUSE: Duration = Duration::from_millis(70);
/// How long to wait for the threads to close their meters.
const CLOSING: Duration = Duration::from_secs(1);

/// Each meter's name, and its attempts.
pub type Attempts = Vec<(String, Vec<Attempt>)>;

enum Message {
    /// A meter, or a family of GPUs, is being opened.
    Opening(String),
    /// The meter is absent, or it is a family whose GPUs are now listed by their own names.
    Dropped(String),
    Read(String, Attempt),
    /// Finding a BMC's sensors takes many requests, so each answer counts as progress.
    BmcAnswered,
}

/// What each reading thread has.
#[derive(Clone)]
struct Reader {
    hardware: Hardware,
    began: Instant,
    sender: mpsc::Sender<Message>,
    stopping: Arc<AtomicBool>,
}

pub struct Recorder {
    began: Instant,
    receiver: mpsc::Receiver<Message>,
    stopping: Arc<AtomicBool>,
    attempts: BTreeMap<String, Vec<Attempt>>,
}

impl Recorder {
    /// Returns when each meter has been tried, or nothing has happened for `EnergyIPMITimeout`.
    pub fn start(settings: &Settings) -> Self {
        let (sender, receiver) = mpsc::channel();
        let mut hardware = Hardware::new(settings.clone());
        hardware.bmc = Arc::new(Bmc::over(Paced { bmc: hardware.bmc, sender: sender.clone() }));
        let reader = Reader { hardware, began: Instant::now(), sender, stopping: Arc::default() };
        let mut recorder = Self {
            began: reader.began,
            receiver,
            stopping: reader.stopping.clone(),
            attempts: BTreeMap::new(),
        };
        for sources in meter::source_groups(settings) {
            recorder.attempts.extend(sources.iter().map(|source| (source.name.into(), Vec::new())));
            reader.spawn(move |reader| reader.read_sources(&sources));
        }
        for family in meter::gpu_families(settings) {
            recorder.attempts.insert(family.name.into(), Vec::new());
            reader.spawn(|reader| reader.read_family(family));
        }
        drop(reader);

        let timeout = settings.timeout + CLOSING;
        let mut deadline = Instant::now() + timeout;
        while let waiting @ 1.. = recorder.untried().count() {
            let Some(bmc_answered) = recorder.receive(deadline) else { break };
            let bmc_is_opening = bmc_answered && recorder.untried().any(uses_ipmi);
            if bmc_is_opening || recorder.untried().count() != waiting {
                deadline = Instant::now() + timeout;
            }
        }
        recorder
    }

    fn untried(&self) -> impl Iterator<Item = &str> {
        self.attempts.iter().filter(|(_, attempts)| attempts.is_empty()).map(|(name, _)| name.as_str())
    }

    /// The seconds since the recording began.
    pub fn now(&self) -> f64 {
        self.began.elapsed().as_secs_f64()
    }

    /// The meters that have given a reading.
    pub fn working(&self) -> Vec<&str> {
        let works = |attempts: &[Attempt]| attempts.iter().any(|attempt| attempt.outcome.is_ok());
        self.attempts.iter().filter(|(_, attempts)| works(attempts)).map(|(name, _)| name.as_str()).collect()
    }

    /// The attempts of each meter that is not absent: the node's in the order of `auto`, then the GPUs.
    pub fn stop(mut self) -> Attempts {
        self.stopping.store(true, Ordering::Relaxed);
        let deadline = Instant::now() + CLOSING;
        while self.receive(deadline).is_some() {}
        let mut meters: Vec<_> = self.attempts.into_iter().collect();
        let rank =
            |name: &str| meter::SOURCES.iter().position(|source| source.name == name).unwrap_or(usize::MAX);
        meters.sort_by_key(|(name, _)| (rank(name), name.len()));
        meters
    }

    /// Takes in one message, and says whether it was [`Message::BmcAnswered`].
    fn receive(&mut self, deadline: Instant) -> Option<bool> {
        match self.receiver.recv_timeout(deadline.checked_duration_since(Instant::now())?).ok()? {
            Message::Opening(name) => drop(self.attempts.insert(name, Vec::new())),
            Message::Dropped(name) => drop(self.attempts.remove(&name)),
            Message::Read(name, attempt) => self.attempts.entry(name).or_default().push(attempt),
            Message::BmcAnswered => return Some(true),
        }
        Some(false)
    }
}

fn uses_ipmi(name: &str) -> bool {
    meter::source(name).is_some_and(|source| source.link == Link::Ipmi)
}

impl Reader {
    /// If the thread cannot start, its meters show as not answering.
    fn spawn(&self, work: impl FnOnce(&Self) + Send + 'static) {
        let reader = self.clone();
        let _ = os::spawn("compare", move || work(&reader));
    }

    fn send(&self, message: Message) {
        let _ = self.sender.send(message);
    }

    fn send_attempt(&self, name: &str, outcome: Result<Reading, Fault>) {
        self.send(Message::Read(name.into(), Attempt { at: self.began.elapsed().as_secs_f64(), outcome }));
    }

    fn cannot_open(&self, name: &str, fault: Fault) {
        self.send(match fault {
            fault if fault.is_absence() => Message::Dropped(name.into()),
            fault => Message::Read(name.into(), Attempt { at: 0.0, outcome: Err(fault) }),
        });
    }

    fn read_sources(&self, sources: &[&Source]) {
        let (mut meters, mut no_bmc) = (Vec::new(), None);
        for source in sources {
            // A BMC can accept a meter's opening and refuse its first reading.
            let open = || source.open(&self.hardware).and_then(|mut meter| Ok((meter.read()?, meter)));
            match no_bmc.clone().map_or_else(open, Err) {
                Ok((reading, meter)) => {
                    self.send_attempt(source.name, Ok(reading));
                    meters.push((source.name.to_owned(), meter));
                }
                Err(_) if no_bmc.is_some() => self.send(Message::Dropped(source.name.into())),
                Err(fault) => {
                    no_bmc = Some(fault.clone()).filter(|fault| source.finds_no_bmc(fault));
                    self.cannot_open(source.name, fault);
                }
            }
        }
        let is_remote = sources.iter().any(|source| source.link == Link::Network);
        self.read_in_turn(meters, if is_remote { meter::NETWORK_PERIOD } else { PERIOD });
    }

    fn read_family(&self, family: &GpuFamily) {
        let gpus = match (family.find)(&self.hardware) {
            Ok(gpus) => gpus,
            Err(fault) => return self.cannot_open(family.name, fault),
        };
        for gpu in gpus {
            self.send(Message::Opening(gpu.0.clone()));
            self.spawn(|reader| reader.read_in_turn(vec![gpu], PERIOD));
        }
        self.send(Message::Dropped(family.name.into()));
    }

    /// Reads each meter every `period`, or as often as one thread can.
    fn read_in_turn(&self, meters: Vec<(String, Box<dyn Meter>)>, period: Duration) {
        let mut queue: Vec<_> = meters.into_iter().map(|meter| (Instant::now() + period, meter)).collect();
        while !self.stopping.load(Ordering::Relaxed) {
            let Some((due, (name, meter))) = queue.iter_mut().min_by_key(|(due, _)| *due) else { return };
            let asked = Instant::now();
            if *due > asked {
                sleep((*due - asked).min(PERIOD));
                continue;
            }
            let outcome = meter.read();
            let took = asked.elapsed();
            *due = asked
                + match &outcome {
                    // Asking again with a login that was refused could lock the account.
                    Err(fault) if fault.kind == FaultKind::Denied => Duration::from_secs(86_400),
                    // A meter that is slow to fail must not starve the others on its BMC.
                    Err(_) => period.max(2 * took),
                    Ok(_) => period,
                };
            self.send_attempt(name, outcome);
        }
    }
}

/// The node's BMC, with a pause before each request.
struct Paced {
    bmc: Arc<Bmc>,
    sender: mpsc::Sender<Message>,
}

impl Transport for Paced {
    fn exchange(&mut self, request: &Request) -> Result<(u8, Vec<u8>), ipmi::Error> {
        sleep(BMC_PAUSE);
        let reply = match self.bmc.ask(request) {
            Err(ipmi::Error::Code(code)) => (code, Vec::new()),
            answer => (0, answer?),
        };
        let _ = self.sender.send(Message::BmcAnswered);
        Ok(reply)
    }
}
