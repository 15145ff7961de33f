"""A cluster that keeps records, and the receipts that are made of them."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .node import Node
from .slurm import Cluster, cluster, wait_for

FOLDER = "/var/records"


@contextmanager
def recording(*nodes: Node, acct_gather: str = "") -> Iterator[Cluster]:
    with cluster(*nodes, acct_gather=f"EnergyRecordDir={FOLDER}\n{acct_gather}", PrologFlags="Contain") as slurm:
        slurm.run(f"mkdir -p {FOLDER}")
        yield slurm


def record_lines(slurm: Cluster) -> list[dict[str, Any]]:
    return [json.loads(line) for line in slurm.run(f"cat {FOLDER}/*/*.jsonl 2>/dev/null || true").splitlines()]


def whole_receipt(slurm: Cluster, job: str, state: str, runs: int = 1) -> dict[str, Any]:
    """The receipt, once sacct has the job's end and the nodes have recorded all of it."""

    def when_whole() -> dict[str, Any] | None:
        found = json.loads(slurm.run(f"sjoule job --json {job} 2>/dev/null || echo null"))
        is_whole = found and (found["state"], found["runs"]) == (state, runs)
        return found if is_whole and not any(node["missing_seconds"] for node in found["nodes"]) else None

    return wait_for(f"the receipt of job {job}", when_whole)
