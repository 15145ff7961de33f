//! Only root may take a trace, so for other users these tests check only that.

use std::fs::{self, File};
use std::io::Read;
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixDatagram, UnixListener};
use std::process::Stdio;

use nix::fcntl::{self, FcntlArg, OFlag};
use nix::sys::signal::Signal;
use nix::sys::socket::{self, AddressFamily, Backlog, MsgFlags, SockFlag, SockType, UnixAddr};
use nix::unistd::{self, geteuid};

use crate::slurm::{Get, Set, Slurm};
use crate::support::{Node, wait_until};
use crate::{Ran, Running, ran, read_after, sjoule, sjoule_unprivileged};

/// Starts a trace into `file`, and returns when it has begun.
fn start(node: &Node, file: &str) -> Running {
    let out = File::create(node.path(file)).unwrap();
    let tracing = Running(sjoule(node, "trace").stdout(out).stderr(Stdio::null()).spawn().unwrap());
    await_rows(node, file, ",start,", 1);
    tracing
}

fn await_rows(node: &Node, file: &str, text: &str, count: usize) {
    wait_until(text, || fs::read_to_string(node.path(file)).unwrap().matches(text).count() >= count);
}

fn interrupt(mut tracing: Running) -> Option<i32> {
    tracing.signal(Signal::SIGINT);
    tracing.0.wait().unwrap().code()
}

#[test]
fn it_needs_root_and_a_slurmd() {
    let node = Node::new();
    Ran::of(&mut sjoule_unprivileged(&node, "trace")).ended(1, "only root may take a trace");
    if geteuid().is_root() {
        ran(&node, "trace").ended(1, "no slurmd with the sjoule plugin runs");
    }
}

#[test]
fn a_replay_gives_a_step_what_slurm_got_and_the_trace_outlives_slurmd() {
    if !geteuid().is_root() {
        return;
    }
    let slurm = Slurm::new(&["EnergyCalibration=1.5"]);
    let node = &slurm.node;
    node.add_bmc(400);
    let gpu = node.add_gpu(250);
    let slurmd = slurm.slurmd_at(600);
    let tracing = start(node, "t.csv");
    // The replay lacks the readings from before the trace, so none of them may serve the step's start.
    await_rows(node, "t.csv", ",node_joules,xcc,", 2);
    let mut step = slurm.slurmstepd(&slurmd);
    step.set(Set::StepPtr);
    wait_until("the step has run for some seconds", || {
        let trace = fs::read_to_string(node.path("t.csv")).unwrap();
        trace.split_once(",begin,").is_some_and(|(_, since)| since.matches(",gpu_joules,gpu0,").count() >= 5)
    });
    // Ask only once. A step answers a quick second call by itself, so the trace would not show it.
    let charged = step.energy(Get::JoulesTask).joules;
    step.stop();
    await_rows(node, "t.csv", ",end,", 1);
    slurmd.stop();
    let _slurmd = slurm.slurmd_at(600);
    await_rows(node, "t.csv", ",start,", 2);
    assert_eq!(interrupt(tracing), Some(0));

    let trace = fs::read_to_string(node.path("t.csv")).unwrap();
    assert!(trace.matches("seconds,kind").count() == 1 && !trace.contains(&gpu.uuid()), "{trace}");
    let replayed = ran(node, "replay --json t.csv");
    replayed.ended(0, "the trace has 1 gap");
    let joules = replayed.json()["steps"][0]["joules"].as_u64().unwrap();
    assert!(
        charged > 600 && joules.abs_diff(charged) <= charged / 100,
        "{joules} J for {charged} J:\n{trace}"
    );
}

#[test]
fn it_ends_with_its_time_or_its_reader_and_only_four_run_at_once() {
    if !geteuid().is_root() {
        return;
    }
    let slurm = Slurm::new(&[]);
    let node = &slurm.node;
    node.add_bmc(400);
    let _slurmd = slurm.slurmd_at(400);
    ran(node, "trace --seconds 0.1").ended(0, ",setting,EnergySource,auto,");
    let full = File::options().write(true).open("/dev/full").unwrap();
    let on_full_disk = Ran::of(sjoule(node, "trace").stdout(full));
    on_full_disk.ended(1, "cannot write to stdout: No space left");

    let mut piped = Running(sjoule(node, "trace").stdout(Stdio::piped()).spawn().unwrap());
    read_after(piped.0.stdout.take().unwrap(), ",start,");
    assert_eq!(piped.0.wait().unwrap().code(), Some(0));

    let _four = ["1.csv", "2.csv", "3.csv", "4.csv"].map(|file| start(node, file));
    ran(node, "trace").ended(1, "slurmd already serves 4 traces");
}

#[test]
fn an_interruption_ends_it_even_while_its_reader_has_stopped() {
    if !geteuid().is_root() {
        return;
    }
    let slurm = Slurm::new(&[]);
    slurm.node.add_bmc(400);
    let _slurmd = slurm.slurmd_at(400);
    let (_reader, writer) = unistd::pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK).unwrap();
    while unistd::write(&writer, &[b'x'; 4096]).is_ok() {}
    fcntl::fcntl(&writer, FcntlArg::F_SETFL(OFlag::empty())).unwrap();
    let tracing = Running(sjoule(&slurm.node, "trace").stdout(writer).stderr(Stdio::null()).spawn().unwrap());
    wait_until("it holds its signals", || {
        let status = fs::read_to_string(format!("/proc/{}/status", tracing.0.id())).unwrap();
        status.contains("SigBlk:\t0000000000004002")
    });
    assert_eq!(interrupt(tracing), Some(1));
}

#[test]
fn a_slurmd_of_an_earlier_release_is_named_as_the_cause() {
    if !geteuid().is_root() {
        return;
    }
    // The first has only its own socket, and the second answers with a message of another kind.
    for name in ["steps.sock", "steps2.sock"] {
        let node = Node::new();
        fs::create_dir_all(node.path("state/n1")).unwrap();
        let _refresh = UnixDatagram::bind(node.path("state/n1/refresh.sock")).unwrap();
        let listener =
            socket::socket(AddressFamily::Unix, SockType::SeqPacket, SockFlag::SOCK_CLOEXEC, None).unwrap();
        socket::bind(listener.as_raw_fd(), &UnixAddr::new(&node.path("state/n1").join(name)).unwrap())
            .unwrap();
        socket::listen(&listener, Backlog::MAXCONN).unwrap();
        let listener = UnixListener::from(listener);
        std::thread::scope(|scope| {
            let tracing = scope.spawn(|| ran(&node, "trace"));
            let (mut connection, _) = listener.accept().unwrap();
            if connection.read(&mut [0; 256]).unwrap() > 0 {
                socket::send(connection.as_raw_fd(), b"sjouleU\x02", MsgFlags::empty()).unwrap();
            }
            tracing.join().unwrap().ended(1, "the running slurmd has an earlier sjoule");
        });
    }
}
