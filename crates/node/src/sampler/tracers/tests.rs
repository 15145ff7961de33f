use std::os::fd::AsRawFd;
use std::sync::Arc;

use nix::sys::epoll::EpollCreateFlags;
use nix::sys::socket::{self, Shutdown};
use sjoule_energy::{Fault, Pause, Response, StepId, StepInfo};

use super::*;

struct Rig {
    shared: Arc<Shared>,
    epoll: Epoll,
    tracers: Tracers,
    token: u64,
}

impl Rig {
    fn new() -> Self {
        let shared = Shared::new(&Settings::default()).unwrap();
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).unwrap();
        Self { shared, epoll, tracers: Tracers::default(), token: 0 }
    }

    fn connect(&mut self) -> OwnedFd {
        let (reader, socket) = protocol::socket_pair().unwrap();
        self.token += 1;
        self.epoll.add(&socket, EpollEvent::new(EpollFlags::EPOLLIN, self.token)).unwrap();
        self.tracers.add(self.token, socket, os::now(), &self.epoll);
        self.send();
        reader
    }

    fn send(&mut self) {
        self.tracers.send(&self.shared, &Settings::default(), &self.epoll);
    }

    fn fail(&mut self, cause: &str) {
        let now = os::now();
        self.shared.trace.note(now, now, || Item::Failure("xcc".into(), Fault::failing(cause)));
        self.send();
    }

    /// All that `reader` gets if it reads until nothing more comes.
    fn read(&mut self, reader: &OwnedFd) -> String {
        let mut rows = String::new();
        loop {
            self.send();
            let Ok(Some(message)) = protocol::receive(reader) else { return rows };
            rows += &envelope::value::<TraceReply>(&message).unwrap().rows;
        }
    }
}

/// The kind, name and value of each row.
fn cells(rows: &str) -> Vec<Vec<&str>> {
    rows.lines().map(|row| row.split(',').skip(1).take(3).collect()).collect()
}

fn hang_up(reader: &OwnedFd) {
    socket::shutdown(reader.as_raw_fd(), Shutdown::Write).unwrap();
}

#[test]
fn nothing_is_collected_while_nobody_traces() {
    let mut rig = Rig::new();
    let note = |rig: &Rig| rig.shared.trace.note(os::now(), os::now(), || panic!("an entry was made"));
    note(&rig);
    let reader = rig.connect();
    rig.fail("busy");
    hang_up(&reader);
    assert!(rig.read(&reader).contains(",failure,xcc,busy,"));
    assert!(rig.tracers.open.is_empty());
    note(&rig);
}

#[test]
fn a_stopped_reader_loses_counted_rows_and_holds_up_no_other() {
    const ROWS: usize = 3000;
    for ends_meanwhile in [false, true] {
        let mut rig = Rig::new();
        let (stopped, eager) = (rig.connect(), rig.connect());
        let (cause, mut eager_rows) = ("x".repeat(900), String::new());
        for _ in 0..ROWS {
            rig.fail(&cause);
            eager_rows += &rig.read(&eager);
        }
        assert_eq!(eager_rows.matches(",failure,").count(), ROWS);
        assert!(rig.tracers.open[&1].waiting.iter().map(String::len).sum::<usize>() <= MOST_WAITING);

        if ends_meanwhile {
            hang_up(&stopped);
        }
        let rows = rig.read(&stopped);
        let rows = cells(&rows);
        let gap = rows.iter().position(|row| row[0] == "dropped").unwrap();
        let kept = rows.iter().filter(|row| row[0] == "failure").count();
        assert_eq!(kept + rows[gap][2].parse::<usize>().unwrap(), ROWS);
        assert_eq!(rows[gap + 1][0], "start");
        rig.fail("later");
        assert_eq!(rig.read(&stopped).contains("later"), !ends_meanwhile);
    }
}

#[test]
fn a_fifth_trace_is_refused_until_one_has_ended() {
    let mut rig = Rig::new();
    let readers: Vec<_> = (0..MOST_TRACES).map(|_| rig.connect()).collect();
    let is_refused = |reader| {
        envelope::value::<TraceReply>(&protocol::receive(&reader).unwrap().unwrap()).unwrap().is_refused
    };
    assert!(is_refused(rig.connect()));
    hang_up(&readers[0]);
    rig.send();
    assert!(!is_refused(rig.connect()));
}

#[test]
fn each_change_of_a_step_gets_one_row() {
    let mut rig = Rig::new();
    let step = |pid, name: &str, job| StepInfo::new(StepId { pid, began: os::now() }, name.into(), job);
    let tell = |rig: &Rig, info: &StepInfo| {
        rig.shared.trace.open_account(&mut rig.shared.ledger.lock(), info, os::now());
    };
    let mut early = step(1, "7.batch", Some(7));
    early.pause = Some(Pause { from: os::now(), to: None });
    tell(&rig, &early);
    let reader = rig.connect();
    early.pause = early.pause.map(|pause| Pause { to: Some(os::now()), ..pause });
    let command = step(42, "sjoule run", None);
    [&early, &early, &command, &command].into_iter().for_each(|info| tell(&rig, info));
    rig.shared.trace.close_account(&mut rig.shared.ledger.lock(), early.id, os::now());

    let rows = rig.read(&reader);
    let rows = cells(&rows);
    let steps: Vec<_> = rows.iter().skip(1 + trace::SETTINGS.len()).map(|row| row[..2].join(" ")).collect();
    assert_eq!(
        steps,
        ["running 7.batch", "suspend 7.batch", "cut ", "resume 7.batch", "begin run-42", "end 7.batch"]
    );
}

#[test]
fn a_trace_opens_with_what_was_learned_of_the_active_meter() {
    let mut rig = Rig::new();
    {
        let node = &mut rig.shared.ledger.lock().node;
        let response = |noise| Response { noise: Some(noise), ..Response::default() };
        node.basis.meter = Some("dcmi".into());
        node.learned.responses = [("dcmi".into(), response(0.01)), ("sdr".into(), response(0.02))].into();
        node.learned.follows_gpus = Some(true);
    }
    let reader = rig.connect();
    let rows = rig.read(&reader);
    let learned: Vec<_> = rows.lines().filter_map(|row| Some(row.split_once(",learned,")?.1)).collect();
    assert_eq!(learned, ["noise_ratio,0.010000,,dcmi,", "follows_gpus,yes,,,"]);
}
