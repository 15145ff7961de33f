//! The socket for the processes of jobs. This process is the step of a job, and so is a part of it.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use sjoule_energy::{JobSummary, Measured};

use super::*;
use crate::state::job_messages::{JobAnswer, JobRequest};

impl Rig {
    /// Tries again if a busy machine has made the client give up.
    fn ask(&self, request: JobRequest) -> JobAnswer {
        let mut answer = None;
        wait_until("the sampler answered", || {
            (answer = self.folder.ask_as_job(&request).ok(), answer.is_some()).1
        });
        answer.unwrap()
    }

    fn mark(&self, name: &str) -> JobAnswer {
        self.ask(JobRequest::Mark(name.into()))
    }

    fn names(&self) -> Vec<String> {
        let job: JobSummary = self.ask(JobRequest::Job).value().unwrap();
        job.usage.phases.list.into_iter().skip(2).map(|phase| phase.name).collect()
    }

    fn connect(&self) -> UnixStream {
        UnixStream::connect(self.file(dir::MARKS_SOCKET)).unwrap()
    }
}

fn answer_on(mut stream: &UnixStream) -> String {
    let mut answer = String::new();
    let _ = stream.read_to_string(&mut answer);
    answer
}

const OK: JobAnswer = JobAnswer::Ok(Vec::new());

#[test]
fn only_a_job_can_mark_and_its_phases_survive_a_restart() {
    let rig = Rig::new(Settings::default());
    let sampler = rig.start();
    assert_eq!(rig.mark("early"), JobAnswer::Error("this process is not part of a job on this node".into()));
    let _step = rig.step(1);
    rig.wait_for_steps(1);
    assert_eq!(rig.mark("first-part"), OK);
    assert!(
        matches!(rig.mark(&"a".repeat(5000)), JobAnswer::Warning(why) if why.contains("longer than 64 bytes"))
    );
    drop(sampler);
    let _sampler = rig.start();
    assert_eq!(rig.mark("two\nlines"), OK);
    assert_eq!(rig.names(), ["first-part", "two\\nlines"]);
    wait_until("the marks were published", || {
        rig.published().is_some_and(|summary| summary.jobs[0].has_marks)
    });
    assert!(!String::from_utf8_lossy(&fs::read(rig.file(dir::SUMMARY)).unwrap()).contains("first-part"));
}

#[test]
fn a_command_is_measured_once_and_starts_no_phase() {
    let rig = Rig::new(Settings { sources: Some(vec![FAKE]), ..Settings::default() });
    let (_sampler, mut step) = (rig.start(), rig.step(1));
    rig.wait_for_steps(1);
    let (began, before) = (os::now(), step.charge().energy);
    assert_eq!(rig.ask(JobRequest::Begin), OK);
    let begun = os::now();
    wait_until("time passed", || step.charge().energy.whole() > before.whole() + 300);
    let least = os::now().since(begun);
    let measured: Measured = rig.ask(JobRequest::End).value().unwrap();
    assert!((least..=os::now().since(began)).contains(&measured.time), "{measured:?}");
    assert!(measured.energy.whole() > 0 && measured.energy == measured.energy.rounded(), "{measured:?}");
    assert!(matches!(rig.ask(JobRequest::End), JobAnswer::Error(_)) && rig.names().is_empty());
}

#[test]
fn broken_huge_and_silent_clients_get_a_reason_and_keep_no_job_from_marking() {
    let rig = Rig::new(Settings::default());
    let (_sampler, _step) = (rig.start(), rig.step(1));
    rig.wait_for_steps(1);
    let silent = Vec::from_iter((0..200).map(|_| rig.connect()));
    assert_eq!(rig.mark("load"), OK);
    for (message, reason) in
        [(b"\0\xff\n".to_vec(), "unsupported"), (vec![b'm'; 8 << 20], "longer than 1024")]
    {
        wait_until("the reason came", || {
            let stream = rig.connect();
            let _ = (&stream).write_all(&message);
            answer_on(&stream).contains(reason)
        });
    }
    let answers = Vec::from_iter(silent.iter().map(answer_on));
    assert!(answers.iter().all(|answer| answer.starts_with("error: ")), "{answers:?}");
    assert_eq!(
        (&*answers[199], rig.names()),
        ("error: no whole line came within 2 s\n", vec!["load".to_owned()])
    );
}

#[test]
fn a_flood_of_marks_gets_ten_readings_a_second_and_moves_no_cut() {
    let rig = Rig::new(Settings::default());
    let (sampler, _step) = (rig.start(), rig.step(1));
    rig.wait_for_steps(1);
    // Until a counter's power is known, it is read for that too.
    wait_until("the power was known", || sampler.read(|ledger| ledger.power(os::now()).is_some()));
    let (began, before) = (os::now(), rig.xcc.millijoules.load(Relaxed));
    let mut cuts = std::collections::BTreeSet::new();
    while os::now().since(began) < Duration::from_secs(3) {
        assert_eq!([rig.mark("a"), rig.mark("b")], [OK; 2]);
        sampler.read(|ledger| {
            cuts.extend(ledger.open.iter().map(|interval| interval.to).filter(|&to| to > began))
        });
        // A mark within 50 ms of a reading needs no other, so marks that are spread out cause the most.
        std::thread::sleep(Duration::from_millis(55));
    }
    let (readings, seconds) =
        (rig.xcc.millijoules.load(Relaxed) - before, os::now().since(began).as_secs() + 1);
    assert!(
        readings <= 11 * seconds + 1 && cuts.len() as u64 <= seconds + 1,
        "{readings} readings, {cuts:?}"
    );
}
