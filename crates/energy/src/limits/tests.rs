//! Runs the limiter on a model of a node, whose GPUs, disk and Slurm misbehave in any order.

use proptest::prelude::*;

use super::*;
use crate::testing::{at, seeded, watts};

const GPUS: u8 = 3;
const DEFAULT: Power = Power::from_whole(700);
const LEAST: Power = Power::from_whole(200);
const MOST: Power = Power::from_whole(800);
const ON: Policy = Policy { is_on: true, default: None, knows_gpus: true, shares_gpus: false };
const SHARING: Policy = Policy { shares_gpus: true, ..ON };

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Fault {
    #[default]
    None,
    Refuses,
    /// It takes a write, and nothing changes.
    Ignores,
    /// Its calls do not return.
    Hangs,
    /// Its writes time out, and are made when it recovers.
    WritesLate,
}

/// GPU 0 is NVIDIA's, 1 is AMD's, and 2 is Intel's.
#[derive(Debug, Default)]
struct Hardware {
    limit: Power,
    /// What the site or an administrator last set.
    own: Power,
    /// The job for which `limit` was written.
    written_for: Option<JobId>,
    fault: Fault,
    hanging: Option<(Call, Option<JobId>)>,
    late: Option<(Power, Option<JobId>)>,
    was_closed: bool,
    /// By an administrator, since the last call.
    was_changed: bool,
    writes: Vec<Power>,
}

#[derive(Debug)]
struct ModelJob {
    gpus: Vec<u8>,
    wish: Option<Power>,
    is_running: bool,
    /// The GPUs of which it was told that they may have another's limit.
    warned_of: Vec<GpuDevice>,
    /// It has no step that asks, and its steps are unknown to the sampler, until this time.
    hidden_until: Moment,
}

struct Node {
    limiter: Limiter,
    policy: Policy,
    now: Moment,
    gpus: Vec<Hardware>,
    file: StoredLimits,
    is_disk_full: bool,
    /// What is being written while the disk stalls.
    stalled: Option<Option<StoredLimits>>,
    jobs: BTreeMap<JobId, ModelJob>,
    last_prolog: Moment,
}

impl Node {
    fn new(policy: Policy) -> Self {
        let gpu = |own| Hardware { limit: own, own, ..Hardware::default() };
        let limiter = Limiter::resume(StoredLimits::default(), policy, Moment::BOOT);
        let (gpus, jobs) = ([watts(600), DEFAULT, NO_LIMIT].map(gpu).into(), BTreeMap::new());
        let (now, file) = (at(0.0), StoredLimits::default());
        Self {
            limiter,
            policy,
            now,
            gpus,
            file,
            is_disk_full: false,
            stalled: None,
            jobs,
            last_prolog: Moment::BOOT,
        }
    }

    fn limits(&self) -> Vec<Power> {
        self.gpus.iter().map(|gpu| gpu.limit).collect()
    }

    /// Does all that the limiter asks for now.
    fn work(&mut self) {
        for _ in 0..20 {
            let known = self.jobs.iter().filter(|(_, job)| job.is_running && job.hidden_until <= self.now);
            self.limiter.note_running(&known.map(|(&id, _)| id).collect(), self.now);
            let calls = self.limiter.calls(self.now);
            let save = self.limiter.begin_save(self.now);
            if calls.is_empty() && save.is_none() {
                return;
            }
            calls.into_iter().for_each(|call| self.begin_call(call));
            match (&mut self.stalled, save) {
                (Some(waiting), Some(content)) => *waiting = Some(content),
                (_, save) => save.into_iter().for_each(|content| self.save(content)),
            }
        }
        panic!("the limiter never rests");
    }

    fn save(&mut self, content: StoredLimits) {
        if !self.is_disk_full {
            self.file = content;
        }
        self.limiter.end_save(if self.is_disk_full { Err("full".into()) } else { Ok(()) }, self.now);
    }

    fn begin_call(&mut self, call: Call) {
        let (number, gpu) = (call.gpu.0, &self.gpus[usize::from(call.gpu.0)]);
        assert!(gpu.hanging.is_none(), "a GPU got two calls at once");
        let mut job = None;
        if let Some(Write { from, to }) =
            call.write.filter(|write| write.from == gpu.limit && write.to != gpu.own)
        {
            let saved = self.file.saved.get(&call.gpu).expect("it was written before anything was saved");
            assert_eq!((saved.before, saved.last, saved.next), (gpu.own, from, Some(to)));
            let next_file = self.stalled.iter().flatten().next().unwrap_or(&self.file);
            assert_eq!(next_file.saved.get(&call.gpu), Some(saved), "a write that is under way lacks it");
            assert!(self.policy.is_on && to < gpu.own && (to >= LEAST || number == 2));
            let Demand::Limit(id, _) = self.limiter.demand(call.gpu, self.now) else { panic!("for no job") };
            job = Some(id);
            let is_bystander = |(&other, job): (&JobId, &ModelJob)| {
                other != id
                    && job.is_running
                    && job.gpus.contains(&number)
                    && !job.warned_of.contains(&call.gpu)
            };
            assert!(!self.jobs.iter().any(is_bystander), "it was limited under another job");
        }
        self.finish_call(call, job);
    }

    fn finish_call(&mut self, call: Call, job: Option<JobId>) {
        let (number, gpu) = (call.gpu.0, &mut self.gpus[usize::from(call.gpu.0)]);
        let seen = Seen {
            limit: gpu.limit,
            least: (number != 2).then_some(LEAST),
            can_be_lost: number == 0,
            may_be_lost: number == 0 && gpu.was_closed && gpu.limit == DEFAULT,
        };
        let answer = match (call.write.filter(|write| write.from == gpu.limit), gpu.fault) {
            (_, Fault::Hangs) => return gpu.hanging = Some((call, job)),
            _ if gpu.late.is_some() => Err("stuck".into()),
            (None, _) => Ok(Answer { seen, read_back: None }),
            (Some(_), Fault::Refuses) => Err("refused".into()),
            (Some(_), Fault::Ignores) => Ok(Answer { seen, read_back: Some(gpu.limit) }),
            (Some(write), Fault::WritesLate) => {
                gpu.late = Some((write.to, job));
                Err("timeout".into())
            }
            (Some(write), Fault::None) => {
                gpu.write(write.to, job);
                Ok(Answer { seen, read_back: Some(gpu.limit) })
            }
        };
        gpu.was_closed &= answer.is_err();
        gpu.was_changed &= answer.is_err();
        self.limiter.answer(call.gpu, answer, self.now);
    }

    fn set_fault(&mut self, number: u8, fault: Fault) {
        let gpu = &mut self.gpus[usize::from(number)];
        gpu.fault = fault;
        if let Some((limit, job)) = gpu.late.take_if(|_| fault == Fault::None) {
            gpu.write(limit, job);
        }
        if let Some((call, job)) = gpu.hanging.take() {
            self.finish_call(call, job);
        }
        self.work();
    }

    /// Lets time pass, and works only when the limiter has asked to be woken, or a step reconnects.
    fn wait(&mut self, seconds: f64) {
        let end = self.now + Duration::from_secs_f64(seconds);
        loop {
            let reconnects = self.jobs.values().map(|job| job.hidden_until).filter(|&at| at > self.now);
            match reconnects.chain(self.limiter.next_change(self.now)).min().filter(|&next| next <= end) {
                Some(next) => self.now = next,
                None => return self.now = end,
            }
            self.work();
        }
    }

    fn prolog(&mut self, id: JobId, gpus: &[u8], wish: Option<u64>, is_lost: bool) {
        let (devices, wish) = (Vec::from_iter(gpus.iter().copied().map(GpuDevice)), wish.map(watts));
        let (gpus, warned_of) = (gpus.into(), Vec::new());
        self.last_prolog = self.now;
        self.jobs.insert(id, ModelJob { gpus, wish, is_running: false, warned_of, hidden_until: self.now });
        let [gpus, runs_under, may_limit] = [(); 3].map(|()| devices.clone());
        if !is_lost {
            self.limiter.begin_job(
                id,
                Grant { gpus, runs_under, may_limit, wish, ..Grant::default() },
                self.now,
            );
        }
        self.work();
    }

    /// Starts a step as the plugin does, and returns what it prints.
    fn step(&mut self, id: JobId) -> Vec<Notice> {
        let (began, job) = (self.now, self.jobs.get_mut(&id).unwrap());
        let wish = job.wish;
        job.hidden_until = began;
        self.limiter.begin_step(id, began);
        let notices = loop {
            self.work();
            match self.limiter.tell_step(id, wish, self.now) {
                Some(notices) => break notices,
                None => self.wait(self.limiter.next_change(self.now).unwrap().since(self.now).as_secs_f64()),
            }
        };
        assert!(
            self.now <= began + LONGEST_WAIT && (self.now == began || self.limiter.any_wish(id).is_some())
        );
        let job = self.jobs.get_mut(&id).unwrap();
        job.is_running = true;
        for notice in &notices {
            if let Notice::LeftOver(gpu, _) | Notice::MayBeUnder(gpu, _) = notice {
                job.warned_of.push(*gpu);
            }
        }
        self.work();
        notices
    }

    fn start(&mut self, id: JobId, gpus: &[u8], wish: Option<u64>) -> Vec<Notice> {
        self.prolog(id, gpus, wish, false);
        self.step(id)
    }

    fn end(&mut self, id: JobId, has_epilog: bool) {
        self.jobs.remove(&id);
        if has_epilog {
            self.limiter.end_job(id);
        }
        self.work();
    }

    /// A call that hangs outlives its sampler. The steps are known at once, or when they have reconnected.
    fn restart(&mut self, policy: Policy, has_ledger: bool) {
        // A write of the file that was under way lands in half of the cases.
        let pending = self.stalled.as_mut().and_then(Option::take);
        self.file = pending.filter(|_| has_ledger && !self.is_disk_full).unwrap_or(self.file.clone());
        for gpu in &mut self.gpus {
            let write = gpu.hanging.take().and_then(|(call, job)| Some((call.write?, job)));
            let write = write.filter(|(write, _)| write.from == gpu.limit);
            gpu.late = gpu.late.or(write.map(|(write, job)| (write.to, job)));
            gpu.was_closed = true;
        }
        let delay = Duration::from_secs(if has_ledger { 0 } else { 1 });
        self.jobs.values_mut().for_each(|job| job.hidden_until = self.now + delay);
        (self.limiter, self.policy) = (Limiter::resume(self.file.clone(), policy, self.now), policy);
        self.work();
    }

    /// After some quiet seconds, a GPU that works has the limit of its only job, or its own if it has no job.
    fn check_settled(&self) {
        let is_anyone_starting = self.now < self.last_prolog + TIME_TO_START;
        for (number, gpu) in (0..).zip(&self.gpus).filter(|(_, gpu)| gpu.fault == Fault::None) {
            let device = GpuDevice(number);
            let jobs = Vec::from_iter(
                self.jobs.iter().filter(|(_, job)| job.is_running && job.gpus.contains(&number)),
            );
            let all_known = self.jobs.keys().all(|id| self.limiter.stored.grants.contains_key(id));
            match jobs[..] {
                _ if is_anyone_starting && self.policy.is_on => {}
                [(&id, _)] if self.policy.is_on => {
                    let can_be_set = !self.is_disk_full && self.stalled.is_none() && all_known;
                    if let Some(wish) = self.limiter.wish(id, device).filter(|_| can_be_set) {
                        let wanted = wish.clamp(LEAST, MOST).min(gpu.own);
                        assert!(
                            gpu.limit == wanted || gpu.was_changed,
                            "job {id} lacks its limit on {gpu:?}"
                        );
                    }
                }
                _ => assert_eq!(gpu.limit, gpu.own, "{gpu:?} is not restored"),
            }
        }
    }

    /// No job runs under another job's limit without being told.
    fn check(&self) {
        for (&id, job) in self.jobs.iter().filter(|(_, job)| job.is_running) {
            for (number, gpu) in job.gpus.iter().map(|&number| (number, &self.gpus[usize::from(number)])) {
                let wishes = [self.limiter.any_wish(id), job.wish, self.policy.default];
                let is_own_wish =
                    wishes.into_iter().flatten().any(|wish| wish.clamp(LEAST, MOST) == gpu.limit);
                let is_anothers = gpu.written_for.is_some_and(|owner| owner != id) && !is_own_wish;
                assert!(!is_anothers || job.warned_of.contains(&GpuDevice(number)), "job {id} on {gpu:?}");
            }
        }
    }
}

impl Hardware {
    fn write(&mut self, limit: Power, job: Option<JobId>) {
        self.writes.push(limit);
        (self.limit, self.written_for) =
            (if limit == NO_LIMIT { limit } else { limit.clamp(LEAST, MOST) }, job);
    }
}

#[derive(Clone, Debug)]
enum Event {
    Prolog {
        gpus: u8,
        wish: Option<u64>,
        is_lost: bool,
    },
    Step(usize),
    StepsEnd(usize),
    End {
        job: usize,
        has_epilog: bool,
    },
    Trial(usize, Option<u64>),
    Restart {
        is_on: bool,
        has_ledger: bool,
    },
    Reboot,
    Fault(u8, Fault),
    DiskFull(bool),
    DiskStalls(bool),
    /// An administrator sets a limit.
    Change(u8),
    RestoreAll,
    Wait(f64),
}

fn events() -> impl Strategy<Value = Event> {
    let wish = || prop::option::weighted(0.7, prop::sample::select(vec![100, 250, 400, 650, 900]));
    let faults =
        vec![Fault::None, Fault::None, Fault::Refuses, Fault::Ignores, Fault::Hangs, Fault::WritesLate];
    let (job, often, seldom) = (|| 0..4_usize, || prop::bool::weighted(0.8), || prop::bool::weighted(0.15));
    prop_oneof![
        6 => (1..8_u8, wish(), seldom()).prop_map(|(gpus, wish, is_lost)| Event::Prolog { gpus, wish, is_lost }),
        6 => job().prop_map(Event::Step),
        1 => job().prop_map(Event::StepsEnd),
        5 => (job(), often()).prop_map(|(job, has_epilog)| Event::End { job, has_epilog }),
        2 => (job(), wish()).prop_map(|(job, limit)| Event::Trial(job, limit)),
        3 => (often(), often()).prop_map(|(is_on, has_ledger)| Event::Restart { is_on, has_ledger }),
        1 => prop::sample::select(vec![Event::Reboot, Event::RestoreAll]),
        4 => (0..GPUS, prop::sample::select(faults)).prop_map(|(gpu, fault)| Event::Fault(gpu, fault)),
        2 => prop::bool::weighted(0.4).prop_map(Event::DiskFull),
        1 => prop::bool::weighted(0.4).prop_map(Event::DiskStalls),
        1 => (0..GPUS).prop_map(Event::Change),
        4 => prop::sample::select(vec![0.5, 2.0, 6.0, 61.0]).prop_map(Event::Wait),
    ]
}

impl Node {
    fn apply(&mut self, event: Event, serial: u32) {
        let nth = |node: &Self, nth: usize| node.jobs.keys().cycle().nth(nth).copied();
        match event {
            Event::Prolog { gpus, wish, is_lost } => {
                let is_free = |gpu: &u8| self.jobs.values().all(|job| !job.gpus.contains(gpu));
                let gpus =
                    (0..GPUS).filter(|gpu| gpus >> gpu & 1 == 1 && (self.policy.shares_gpus || is_free(gpu)));
                self.prolog(serial, &Vec::from_iter(gpus), wish, is_lost);
            }
            Event::Step(job) => nth(self, job).into_iter().for_each(|id| _ = self.step(id)),
            Event::StepsEnd(job) => {
                _ = nth(self, job).map(|id| self.jobs.entry(id).and_modify(|job| job.is_running = false))
            }
            Event::End { job, has_epilog } => {
                nth(self, job).into_iter().for_each(|id| self.end(id, has_epilog))
            }
            Event::Trial(job, limit) => match (nth(self, job).filter(|id| self.jobs[id].is_running), limit) {
                (Some(id), Some(limit)) => _ = self.limiter.begin_trial(id, watts(limit), self.now),
                (id, _) => id.into_iter().for_each(|id| self.limiter.end_trial(id)),
            },
            Event::Restart { is_on, has_ledger } => self.restart(Policy { is_on, ..self.policy }, has_ledger),
            // The GPUs' faults and the full disk outlast it, and the epilogs of the jobs that it has ended come late.
            Event::Reboot => {
                for gpu in &mut self.gpus {
                    let own = watts(600 + u64::from(serial));
                    *gpu = Hardware { limit: own, own, fault: gpu.fault, ..Hardware::default() };
                }
                let ended = std::mem::take(&mut self.jobs);
                (self.file, self.stalled) = Default::default();
                self.restart(self.policy, false);
                ended.into_keys().for_each(|id| self.end(id, true));
            }
            Event::Fault(gpu, fault) => self.set_fault(gpu, fault),
            Event::DiskFull(is_full) => self.is_disk_full = is_full,
            Event::DiskStalls(true) => self.stalled = self.stalled.take().or(Some(None)),
            Event::DiskStalls(false) => {
                self.stalled.take().flatten().into_iter().for_each(|content| self.save(content))
            }
            Event::Change(number) => {
                // Intel's driver adjusts what it is given. So a change cannot be told from ours while any copy of
                // the file, which a restart may find, announces a write.
                let mut copies =
                    [&self.file, &self.limiter.stored].into_iter().chain(self.stalled.iter().flatten());
                let is_unclear = number == 2
                    && copies
                        .any(|copy| copy.saved.get(&GpuDevice(2)).is_some_and(|saved| saved.next.is_some()));
                let gpu = &mut self.gpus[usize::from(number)];
                if gpu.late.is_none() && gpu.hanging.is_none() && !is_unclear {
                    gpu.own = watts(500 + u64::from(serial));
                    (gpu.limit, gpu.written_for, gpu.was_changed) = (gpu.own, None, true);
                }
            }
            Event::RestoreAll => _ = self.limiter.restore_all(),
            Event::Wait(seconds) => {
                self.wait(seconds);
                if seconds > 5.0 {
                    self.check_settled();
                }
            }
        }
        self.work();
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: seeded().cases * 8, ..seeded() })]

    #[test]
    fn every_limit_is_saved_first_and_put_back_and_no_job_gets_anothers_untold(
        events in prop::collection::vec(events(), 1..60),
        shares_gpus: bool,
        default in prop::option::weighted(0.3, Just(watts(300))),
    ) {
        let mut node = Node::new(Policy { default, shares_gpus, ..ON });
        for (serial, event) in (1..).zip(events) {
            node.apply(event, serial);
            node.check();
        }
        // The disk stays as it is, and no epilog comes.
        Vec::from_iter(node.jobs.keys().copied()).into_iter().for_each(|id| node.end(id, false));
        node.wait(TIME_TO_START.as_secs_f64());
        (0..GPUS).for_each(|gpu| node.set_fault(gpu, Fault::None));
        node.wait(5.0);
        prop_assert_eq!(node.limits(), Vec::from_iter(node.gpus.iter().map(|gpu| gpu.own)));
        prop_assert!(node.limiter.stored.saved.is_empty() && (0..GPUS).all(|gpu| !node.limiter.needs(GpuDevice(gpu))));
    }
}

#[test]
fn a_limit_holds_from_the_prolog_and_is_put_back_at_once_when_the_last_step_ends() {
    let mut node = Node::new(ON);
    node.prolog(1, &[0, 2], Some(250), false);
    assert_eq!(node.limits(), [watts(250), DEFAULT, watts(250)]);
    assert_eq!(node.step(1), []);
    node.wait(100.0);
    node.end(1, false);
    assert_eq!(
        node.gpus.iter().map(|gpu| &gpu.writes[..]).collect::<Vec<_>>(),
        [&[watts(250), watts(600)][..], &[], &[watts(250), NO_LIMIT]]
    );
    node.limiter.end_job(1);
    node.work();
    assert!(node.file.grants.is_empty() && node.file.saved.is_empty());
    assert_eq!(node.limiter.next_change(node.now), None);
}

#[test]
fn a_wish_is_kept_within_the_gpus_range_and_the_job_hears_of_that_once() {
    let mut node = Node::new(ON);
    assert_eq!(node.start(1, &[0], Some(650)), [Notice::Most(GpuDevice(0), watts(600))]);
    assert_eq!(node.start(2, &[1, 2], Some(100)), [1, 2].map(|gpu| Notice::Least(GpuDevice(gpu), LEAST)));
    node.wait(10.0);
    assert_eq!([node.step(1), node.step(2)], [[], []]);
    assert_eq!(node.gpus.iter().map(|gpu| gpu.writes.len()).collect::<Vec<_>>(), [0, 1, 1]);
}

#[test]
fn the_default_is_for_jobs_that_name_no_limit_and_only_where_limits_are_on() {
    let mut node = Node::new(Policy { default: Some(watts(650)), ..ON });
    assert_eq!(
        [node.start(1, &[0, 2], None), node.start(2, &[1], Some(700)), node.start(3, &[], None)],
        [[], [], []]
    );
    assert_eq!(node.limits(), [watts(600), DEFAULT, watts(650)]);
    node.restart(Policy { is_on: false, ..node.policy }, true);
    assert_eq!(node.limits()[2], NO_LIMIT);
    node.end(2, true);
    assert_eq!((node.start(4, &[1], Some(250)), node.limits()[1]), (vec![Notice::Off], DEFAULT));
}

#[test]
fn a_restart_under_a_running_job_writes_nothing_and_one_after_its_end_restores() {
    for policy in [ON, SHARING] {
        let mut node = Node::new(policy);
        node.start(1, &[0], Some(250));
        for has_ledger in [true, false] {
            node.restart(policy, has_ledger);
            node.wait(10.0);
        }
        assert_eq!(node.gpus[0].writes, [watts(250)]);
        node.jobs.clear();
        node.restart(policy, false);
        node.wait(3.0);
        assert_eq!(node.limits()[0], watts(600));
    }
}

#[test]
fn a_wish_lapses_if_no_step_comes_and_holds_again_when_one_does() {
    let mut node = Node::new(ON);
    node.prolog(1, &[1], Some(250), false);
    node.wait(60.0);
    assert_eq!(node.limits()[1], DEFAULT);
    assert_eq!((node.step(1), node.limits()[1]), (vec![], watts(250)));
}

#[test]
fn a_gpu_is_left_alone_while_two_jobs_have_it_or_one_has_only_a_part() {
    let mut node = Node::new(SHARING);
    node.start(1, &[0], Some(250));
    assert_eq!(
        (node.start(2, &[0], Some(400)), node.limits()[0]),
        (vec![Notice::Shared(GpuDevice(0))], watts(600))
    );
    node.end(1, true);
    assert_eq!(node.limits()[0], watts(400));

    let slice = Grant { runs_under: vec![GpuDevice(1)], wish: Some(watts(250)), ..Grant::default() };
    node.limiter.begin_job(3, slice, node.now);
    node.work();
    assert_eq!(node.limiter.outcome(3, node.now).unwrap().notices, [Notice::PartOnly(GpuDevice(1))]);
    assert_eq!(node.gpus[1].writes, []);
}

#[test]
fn a_job_whose_prolog_was_missed_blocks_a_shared_gpus_limit_unless_the_kernel_shows_its_own() {
    let mut node = Node::new(SHARING);
    node.prolog(1, &[], None, true);
    node.step(1);
    assert_eq!(node.start(2, &[0], Some(250)), [Notice::MayBeShared(GpuDevice(0), 1)]);
    assert_eq!(node.limiter.take_changes(), [Change::NoProlog(1)]);
    node.limiter.confine(1, vec![GpuDevice(1)], node.now);
    node.work();
    assert_eq!((node.limits()[0], node.step(1)), (watts(250), vec![]));
}

#[test]
fn an_epilog_that_overtakes_its_jobs_last_step_disturbs_no_other_job() {
    let mut node = Node::new(SHARING);
    node.start(1, &[1], Some(250));
    node.prolog(2, &[0], Some(250), false);
    node.limiter.end_job(1);
    node.work();
    assert_eq!((node.limits()[1], &node.gpus[0].writes[..]), (DEFAULT, &[watts(250)][..]));
}

#[test]
fn a_prolog_that_names_no_gpu_is_believed_except_just_after_a_reconfigure() {
    let mut node = Node::new(ON);
    node.start(1, &[], None);
    node.restart(ON, true);
    node.start(2, &[], None);
    node.wait(10.0);
    node.start(3, &[], None);
    node.restart(ON, true);
    assert_eq!([1, 2, 3].map(|id| node.limiter.gpus_of(id).is_some()), [true, false, true]);
}

#[test]
fn a_job_whose_shard_slurm_did_not_name_after_a_reconfigure_gets_no_others_limit_untold() {
    let told = vec![Notice::MayBeUnder(GpuDevice(0), watts(250))];
    for (fault, outcome) in [(Fault::None, (vec![], watts(600))), (Fault::Refuses, (told, watts(250)))] {
        let mut node = Node::new(SHARING);
        node.start(1, &[0], Some(250));
        node.restart(SHARING, true);
        node.set_fault(0, fault);
        assert_eq!((node.start(2, &[], None), node.limits()[0]), outcome);
    }
}

#[test]
fn a_gpu_that_refuses_every_job_is_logged_once() {
    let mut node = Node::new(ON);
    node.set_fault(1, Fault::Refuses);
    for id in 1..4 {
        node.start(id, &[1], Some(250));
        node.wait(20.0);
        node.end(id, true);
    }
    assert_eq!(node.limiter.take_changes().len(), 1);
}

#[test]
fn a_limit_that_the_driver_has_lost_is_set_again_and_an_administrators_is_left() {
    let mut node = Node::new(ON);
    node.start(1, &[0], Some(250));
    (node.gpus[0].limit, node.gpus[0].was_closed) = (DEFAULT, true);
    node.wait(1.0);
    assert_eq!(node.limits()[0], watts(250));
    node.gpus[0].limit = watts(600);
    node.wait(10.0);
    assert_eq!((node.step(1), node.limits()[0]), (vec![Notice::Overruled(GpuDevice(0))], watts(600)));
}

#[test]
fn a_job_is_told_why_its_limit_is_not_set_and_the_next_why_one_still_is() {
    let failed = |cause: &str| [Notice::Failed(GpuDevice(1), cause.into())];
    let mut node = Node::new(ON);
    node.is_disk_full = true;
    assert_eq!(node.start(1, &[1], Some(250)), failed("cannot save its present limit: full"));
    node.is_disk_full = false;
    node.set_fault(1, Fault::Ignores);
    node.wait(1.0);
    assert_eq!(node.step(1), failed("it was given 250 W, and shows 700 W"));
    node.set_fault(1, Fault::None);
    node.wait(5.0);
    node.set_fault(1, Fault::Hangs);
    node.end(1, true);
    assert_eq!(node.start(2, &[1], None), [Notice::LeftOver(GpuDevice(1), watts(250))]);
    node.end(2, true);
    assert_eq!(node.start(3, &[1], Some(400))[..1], failed("it has not answered in time"));
}

#[test]
fn a_job_has_one_trial_at_a_time_and_one_a_second_and_then_its_own_limit_again() {
    let mut node = Node::new(ON);
    node.start(1, &[0], Some(250));
    let trial = |node: &mut Node, id| node.limiter.begin_trial(id, watts(900), node.now);
    assert_eq!([trial(&mut node, 1), trial(&mut node, 1)], [Ok(None), Err(Notice::OtherTrial)]);
    node.work();
    let range = Range { gpu: GpuDevice(0), limit: watts(600), least: Some(LEAST), most: watts(600) };
    assert_eq!(node.limiter.outcome(1, node.now).unwrap().holding, [range]);
    node.limiter.end_trial(1);
    node.work();
    assert_eq!((node.limits()[0], trial(&mut node, 1)), (watts(250), Ok(Some(at(1.0)))));
    assert_eq!(trial(&mut node, 2), Err(Notice::NoProlog));

    node.start(2, &[2], None);
    assert_eq!(node.limiter.begin_trial(2, NO_LIMIT, node.now), Ok(None));
    node.work();
    assert_eq!(
        (node.limiter.outcome(2, node.now).unwrap().holding[0].most, node.gpus[2].writes.len()),
        (NO_LIMIT, 0)
    );
}
