"""A step on several nodes is charged the sum of what they measured."""

import time

from .jobs import Bounds, Job, span_bounds
from .node import Node
from .slurm import cluster


def _unlike_nodes(count: int) -> list[Node]:
    """No sum of some of them equals another, so a node that is missed or doubled shows."""
    nodes = [Node(f"n{number + 1}") for number in range(count)]
    for number, node in enumerate(nodes):
        node.power.add(500 * 2**number)
    return nodes


def test_a_node_that_dies_leaves_the_step_the_energy_of_the_others() -> None:
    *survivors, dying = nodes = _unlike_nodes(4)
    with cluster(*nodes) as slurm:
        step = Job(slurm).start()
        time.sleep(4)
        died = time.monotonic()
        slurm.cut_power(dying)  # what it measured is lost with it
        slurm.run(f"scontrol update NodeName={dying.name} State=DOWN Reason=dead")  # as after SlurmdTimeout
        charged = step.finish(check=False).charge()
        span = step.launched, time.monotonic()
        bounds = Bounds.total(span_bounds(node, span, [node.marks[step.label][0], died]) for node in survivors)
        assert bounds.admit(charged), f"sacct has {charged} J for {bounds}"


def test_four_nodes_add_up_even_when_a_slurmd_dies_midway() -> None:
    with cluster(*(nodes := _unlike_nodes(4))) as slurm:
        job = Job(slurm)
        job.run(4).check()
        step = job.start()
        time.sleep(2)
        slurm.stop_slurmd(nodes[2], "KILL")
        time.sleep(2)
        step.check()


def test_a_node_without_a_meter_adds_nothing() -> None:
    metered, bare = _unlike_nodes(3), Node("n4", None)
    with cluster(*metered, bare) as slurm:
        Job(slurm).run(4).check(*metered)
        assert not slurm.node_field(bare, "CurrentWatts").isdigit(), "unknown power is shown as a number"
        assert not slurm.errors(bare)
