"""Neither the users of a node nor a state folder that cannot be written get in the way of its jobs."""

import time

from .bmc import Kind
from .jobs import Bounds, Job
from .node import Node
from .slurm import Cluster, cluster, wait_for

_AS_NOBODY = "cd /run/sjoule/n1 && exec setpriv --reuid=65534 --regid=65534 --clear-groups"

# Each prints one line once it is at work.
_FLOOD = """
    use Socket; $| = 1;
    socket(my $socket, AF_UNIX, SOCK_DGRAM, 0) or die $!;
    sub ask { send($socket, "x" x rand 100, MSG_DONTWAIT, pack_sockaddr_un("refresh.sock")) }
    defined ask or die $!;
    print "flooding\\n";
    ask while 1;
"""
_SQUAT = """
    use Socket; use Fcntl ":flock"; $| = 1;
    my (@held, @names);
    for my $name (".", glob "* */*") {
        for my $type ((SOCK_DGRAM, SOCK_SEQPACKET) x 20) {
            socket(my $socket, AF_UNIX, $type, 0) or die $!;
            if (connect($socket, pack_sockaddr_un($name))) { push @held, $socket; push @names, $name }
        }
        if (open(my $file, "<", $name)) { flock($file, LOCK_EX | LOCK_NB); push @held, $file; push @names, $name }
    }
    print "@names\\n";
    sleep;
"""


def _start_as_nobody(slurm: Cluster, program: str) -> str:
    """Returns its first line. It runs until the cluster ends."""
    wait_for("the sampler", slurm.sandbox.path("/run/sjoule/n1/summary2").exists)
    output = slurm.sandbox.spawn(f"{_AS_NOBODY} nice perl -e '{program}'").stdout
    assert output
    return output.readline().strip()


def test_a_user_who_floods_the_socket_gets_one_reading_a_second() -> None:
    with cluster(node := Node()) as slurm:
        job = Job(slurm)
        assert _start_as_nobody(slurm, _FLOOD) == "flooding"
        began = time.monotonic()
        wait_for("three readings", lambda: sum(at > began for at in node.bmc.requests) >= 3, 20)
        time.sleep(2)
        readings = sum(at > began for at in node.bmc.requests)
        # One more for the fence post, and one for a background reading.
        assert readings <= time.monotonic() - began + 2, f"{readings} readings in {time.monotonic() - began:.1f} s"
        job.run(1).check()


def test_a_user_who_holds_everything_open_and_stays_silent_stops_nothing() -> None:
    with cluster(node := Node()) as slurm:
        job = Job(slurm)
        spanning = job.start()
        held = set(_start_as_nobody(slurm, _SQUAT).split())
        assert {"summary2", "refresh.sock"} <= held, held
        assert not {"ledger2", "lock", "steps.sock", "steps2.sock"} & held, held
        slurm.stop_slurmd(node)
        slurm.start_slurmd(node)
        job.run(1).check()
        spanning.check()


def _steps_are_right_with_one_error(prepare: str, cause: str) -> None:
    with cluster(node := Node()) as slurm:
        slurm.stop_slurmd(node)
        slurm.run(f"mkdir -p /run/sjoule && {prepare}", node.name)
        slurm.start_slurmd(node)
        job = Job(slurm)
        for _ in range(3):
            step = job.run(0.5)
            # No sampler serves these steps. Until its first reading, each is estimated at its later power.
            launch = step.launched, node.marks[step.label][0]
            excess = node.power.peak(step.launched, step.returned) * (launch[1] - launch[0]) - node.power.between(
                *launch
            )
            (low, high), charged = step.bounds(), step.charge()
            assert Bounds(low, high + excess).admit(charged), f"{charged} J is outside {low} to {high} + {excess}"
        errors = wait_for("the error", lambda: slurm.errors(node))
        assert len(errors) == 1, errors
        assert "/run/sjoule" in errors[0], errors
        assert cause in errors[0], errors


def test_a_full_state_folder_gives_one_error_and_steps_are_still_right() -> None:
    fill = "mount -nt tmpfs -o size=4k,mode=755 full /run/sjoule && head -c 4096 /dev/zero >/run/sjoule/filler"
    _steps_are_right_with_one_error(fill, "No space left")


def test_a_read_only_state_folder_gives_one_error_and_steps_are_still_right() -> None:
    _steps_are_right_with_one_error("mount -nt tmpfs -o ro,mode=755 read-only /run/sjoule", "Read-only file system")


def test_a_folder_that_a_user_made_first_is_not_trusted_and_steps_are_still_right() -> None:
    squat = "chmod 1777 /run/sjoule && rm -r /run/sjoule/n1 && install -d -o 65534 /run/sjoule/n1"
    _steps_are_right_with_one_error(squat, "belongs to user 65534")


def test_on_a_disk_a_step_writes_nothing_while_slurmd_runs_and_is_right_across_its_restart() -> None:
    """A write to a disk can stall, and would then hold up slurmstepd."""
    with cluster(node := Node()) as slurm:
        slurm.stop_slurmd(node)
        slurm.run("mkdir /var/lib/sjoule && rm -r /run/sjoule && ln -s /var/lib/sjoule /run/sjoule")
        slurm.start_slurmd(node)
        job = Job(slurm)
        spanning = job.start()
        job.run(0.5).check()
        slurm.stop_slurmd(node)
        slurm.start_slurmd(node)
        time.sleep(2)
        assert slurm.run("ls /var/lib/sjoule/n1/steps") == ""
        spanning.check()


def test_steps_that_slurmd_has_left_in_an_old_state_folder_share_readings_and_follow_the_watts() -> None:
    with cluster(node := Node(kind=Kind.DCMI)) as slurm:
        job = Job(slurm)
        first, *others = (job.start(watts=0) for _ in range(6))
        # The period keeps the new slurmd's requests out of the count.
        slurm.sandbox.write("/etc/slurm/acct_gather.conf", "EnergyStateDir=/run/moved\nEnergyIPMIFrequency=3600\n")
        slurm.reconfigure()
        for made in ("/run/moved/n1/summary2", "/run/sjoule/n1/direct2"):
            wait_for(made, slurm.sandbox.path(made).exists)

        def draw_more(watts: float) -> None:
            """For 16 requests. A few of them open the meter, or confirm the change."""
            began = node.power.add(watts)
            wait_for("the steps' readings", lambda: sum(at > began for at in node.bmc.requests) >= 16)
            assert time.monotonic() - began >= 5, "the steps do not share their readings"

        draw_more(750)
        # If one of these has been reading for all, the first step must take over.
        for step in others:
            step.finish()
        draw_more(1500)
        for step in (first, *others):
            step.check(resolution=1)
        assert not slurm.errors(node)
