"""Measures sjoule beside Slurm's own xcc plugin. Prints Markdown tables and draws the plot."""

import argparse
import os
import signal
import statistics
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from . import measure, plot
from .measure import NO_PLUGIN, SJOULE, SJOULE_RAPL, STEP_WATTS, STOCK, STOCK_TUNED

_PLOT = Path(__file__).parents[2] / "docs/bench.svg"


def _table(caption: str, head: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = [head, ["---", *["--:"] * (len(head) - 1)], *rows]
    print(f"\n{caption}\n", *(f"| {' | '.join(map(str, line))} |" for line in lines), sep="\n", flush=True)


def _accuracy(quick: bool, picture: Path | None) -> None:
    setups = SJOULE, STOCK, STOCK_TUNED
    lengths = (0.1, 1, 5) if quick else (0.1, 0.3, 1, 2, 5, 10, 30, 100)
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda setup: measure.step_errors(setup, lengths, 10 if quick else 100), setups))
    sizes = [{length: [abs(error) for error in errors] for length, errors in result.items()} for result in results]
    _table(
        f"Error of a {STEP_WATTS} W step in `sacct`: the median, and the worst.",
        ["Step", "Runs", *(setup.name for setup in setups), "sjoule's worst, as time"],
        (
            [
                f"{length:g} s",
                len(sizes[0][length]),
                *(f"{statistics.median(size[length]):.2%}, {max(size[length]):.2%}" for size in sizes),
                f"{1000 * length * max(sizes[0][length]):.0f} ms",
            ]
            for length in lengths
        ),
    )
    if picture:
        medians = [{length: statistics.median(errors) for length, errors in size.items()} for size in sizes]
        title = "Median error of a step's energy in sacct, on a simulated Lenovo XCC counter"
        picture.write_text(plot.svg(title, {setup.name: line for setup, line in zip(setups, medians, strict=True)}))


def _overhead(quick: bool) -> None:
    rounds = 20 if quick else 150
    results = measure.step_overhead((SJOULE, SJOULE_RAPL, STOCK), rounds)
    _table(
        f"Added to a step: the median of {rounds} paired runs, with its 95% interval. A BMC read takes 10 ms.",
        ["Plugin", "Time", "Private memory"],
        (
            [setup.name, f"{added.milliseconds:.1f} ± {added.uncertainty:.1f} ms", f"{added.private_kib:.0f} KiB"]
            for setup, added in results.items()
        ),
    )


def _crowds(quick: bool) -> None:
    setups, sizes, seconds = (SJOULE, STOCK, NO_PLUGIN), (1, 20) if quick else (1, 20, 200), 5
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        clusters = list(pool.map(lambda setup: stack.enter_context(setup.cluster()), setups))
        results = [measure.crowds(slurm, sizes, seconds) for slurm in clusters]
    rows: list[list[object]] = []
    for size in sizes:
        for setup, result in zip(setups, results, strict=True):
            crowd = result[size]
            reads = crowd.right, crowd.requests, f"{crowd.requests / crowd.seconds:.1f}", crowd.peak_rate
            rows.append(
                [setup.name, size, *(("",) * 4 if setup is NO_PLUGIN else reads), f"{crowd.slurmd_cpu_ms:.0f} ms"]
            )
    _table(
        f"Steps that start together, run for {seconds} s and end together.",
        ["Plugin", "Steps", "Right", "BMC requests", "A second", "In the busiest second", "slurmd's CPU time"],
        rows,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="fewer and shorter steps, and no plot")
    parser.add_argument("--only", choices=("accuracy", "overhead", "crowds"), help="run one experiment")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="where to draw (default: docs/bench.svg)")
    options = parser.parse_args()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # the clusters end with this process
    with NO_PLUGIN.cluster() as slurm:
        print(f"Slurm {slurm.release}, {os.cpu_count()} processors, simulated meters.", flush=True)
    if options.only in (None, "accuracy"):
        _accuracy(options.quick, options.plot or (None if options.quick else _PLOT))
    if options.only in (None, "overhead"):
        _overhead(options.quick)
    if options.only in (None, "crowds"):
        _crowds(options.quick)


if __name__ == "__main__":
    main()
