"""Measures sjoule beside Slurm's own ipmi and xcc plugins. Prints Markdown tables and draws the plot."""

import argparse
import os
import signal
import statistics
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from . import measure, measure_limits, plot
from .measure import COUNTER, NO_PLUGIN, STEP_WATTS, STOCK_IPMI, STOCK_XCC, USUAL, USUAL_RECORDING, Errors, Setup

_PLOT = Path(__file__).parents[3] / "docs/bench.svg"
_EARLY = "sjoule, after a minute"
_PARTS = {
    "usual": "the error of training loops and light steps on a node with late DCMI watts and RAPL, and the plot",
    "counter": "the error of steady steps on an XCC counter",
    "phases": "the error of phases beside that of steps, and the time of a mark",
    "sampler": "slurmd's CPU time while a step runs",
    "overhead": "the time and memory added to a step",
    "limits": "the time that the line in plugstack.conf and a GPU power limit add to commands and jobs",
    "crowds": "many steps at once",
}


def _table(caption: str, head: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = [head, ["---", *["--:"] * (len(head) - 1)], *rows]
    print(f"\n{caption}\n", *(f"| {' | '.join(map(str, line))} |" for line in lines), sep="\n", flush=True)


def _label(setup: Setup) -> list[str]:
    return ["XCC counter" if setup in (COUNTER, STOCK_XCC) else "Late watts and RAPL", setup.name]


def _error_table(subject: str, results: Mapping[str, Errors]) -> dict[str, dict[float, float]]:
    """Returns the medians."""
    sizes = {
        name: {length: [abs(error) for error in errors] for length, errors in result.items()}
        for name, result in results.items()
    }

    def cell(errors: list[float]) -> str:
        return f"{statistics.median(errors):.1%}" + (f", {max(errors):.1%}" if len(errors) > 1 else "")

    _table(
        f"Error of {subject}: the median, and the worst.",
        ["Step", "Runs", *sizes],
        (
            [f"{length:g} s", len(errors), *(cell(size[length]) for size in sizes.values())]
            for length, errors in next(iter(sizes.values())).items()
        ),
    )
    return {name: {length: statistics.median(size[length]) for length in size} for name, size in sizes.items()}


def _results(futures: Mapping[str, Future[Errors]]) -> dict[str, Errors]:
    return {name: future.result() for name, future in futures.items()}


def _phases(quick: bool) -> None:
    lengths, budget, earlier = ((1, 2), 10, 15) if quick else ((1, 2, 5, 10), 100, 60)
    errors = measure.phase_errors(USUAL_RECORDING, lengths, budget, earlier)
    _error_table("training loops and light work, on late DCMI watts and RAPL", errors)
    rounds, rows = 20 if quick else 200, []
    for setup in (USUAL, measure.USUAL_GPUS, COUNTER):
        marks, bare = measure.mark_milliseconds(setup, rounds)
        times = statistics.median(marks), statistics.quantiles(marks, n=20)[-1], statistics.median(bare)
        rows.append([*_label(setup), *(f"{milliseconds:.1f} ms" for milliseconds in times)])
    _table(f"`sjoule mark` as a whole process, in {rounds} runs.", ["Node", "Plugin", "Median", "95%", "`true`"], rows)


def _waiting_parts(parts: Sequence[str], quick: bool, picture: Path | None) -> None:
    """These mostly wait, so they run side by side."""
    lengths, budget = ((0.5, 2, 5), 10) if quick else ((0.1, 0.5, 1, 2, 5, 10, 30, 100), 100)
    earlier = 15 if quick else 600  # seconds of work before the measured steps
    usual, counter, shares = {}, {}, {}
    with ThreadPoolExecutor(max_workers=16) as pool:
        if "usual" in parts:
            usual["sjoule"] = pool.submit(measure.restless_step_errors, USUAL, lengths, budget, earlier)
            if not quick:
                usual[_EARLY] = pool.submit(measure.restless_step_errors, USUAL, lengths, budget, 60)
            usual["sjoule, first step"] = pool.submit(measure.first_step_errors, USUAL, lengths)
            for setup in (STOCK_IPMI, measure.STOCK_IPMI_TUNED):
                usual[setup.name] = pool.submit(measure.restless_step_errors, setup, lengths, budget, earlier)
        if "counter" in parts:
            for setup in (COUNTER, STOCK_XCC, measure.STOCK_XCC_TUNED):
                counter[setup.name] = pool.submit(measure.steady_step_errors, setup, lengths, budget)
        if "sampler" in parts:
            for setup in (NO_PLUGIN, USUAL, measure.USUAL_GPUS, COUNTER):
                shares[setup] = pool.submit(measure.slurmd_cpu_share, setup, budget)
    if usual:
        medians = _error_table("training loops and light steps, on late DCMI watts and RAPL", _results(usual))
        errors = usual["sjoule"].result()
        sizes = [abs(error) for length in lengths if length >= 0.5 for error in errors[length]]
        median, most = statistics.median(sizes), statistics.quantiles(sizes, n=20)[-1]
        print(
            f"\nsjoule's {len(sizes)} steps from 0.5 s up: the median is {median:.1%}, and 95% are within {most:.1%}."
        )
        if picture:
            title = "Median error in sacct: training loops and light steps, on simulated late DCMI watts and RAPL"
            picture.write_text(plot.svg(title, {name: medians[name] for name in medians if name != _EARLY}))
    if counter:
        _error_table(f"a steady {STEP_WATTS} W step, on an XCC counter", _results(counter))
    if shares:
        bare = shares.pop(NO_PLUGIN).result()
        _table(
            f"slurmd's CPU time while a step runs for {budget} s, beyond the {bare:.4%} with no plugin.",
            ["Node", "Plugin", "Of one core"],
            ([*_label(setup), f"{share.result() - bare:.3%}"] for setup, share in shares.items()),
        )


def _overhead(quick: bool) -> None:
    rounds = 20 if quick else 120
    results = measure.step_overhead(
        (USUAL, USUAL_RECORDING, measure.USUAL_GPUS, measure.USUAL_LIMITS, STOCK_IPMI, COUNTER, STOCK_XCC), rounds
    )
    _table(
        f"Added to a step: the median of {rounds} paired runs, with its 95% interval. A BMC read takes 10 ms.",
        ["Node", "Plugin", "Time", "Private memory"],
        (
            [*_label(setup), f"{added.milliseconds:.1f} ± {added.uncertainty:.1f} ms", f"{added.private_kib:.0f} KiB"]
            for setup, added in results.items()
        ),
    )


def _limits(quick: bool) -> None:
    def added(ours: Sequence[float], bare: Sequence[float]) -> str:
        return "{:.1f} ± {:.1f} ms".format(*measure.added_milliseconds(ours, bare))

    commands, jobs = (20, 5) if quick else (300, 60)
    seconds = measure_limits.command_seconds(["sbatch --test-only --wrap true", "srun --test-only true"], commands)
    times = measure_limits.job_seconds(jobs)
    restored = f"{1000 * statistics.median(times.to_restore):.0f} ms, at most {1000 * max(times.to_restore):.0f}"
    _table(
        f"Medians of {commands} paired commands and {jobs} paired jobs of 4 GPUs, with their 95% intervals.",
        ["", "Time"],
        [
            *([f"The line adds to `{command.split()[0]}`", added(*pair)] for command, pair in seconds.items()),
            ["The line adds to a job's start", added(times.unlimited, times.without_line)],
            ["A limit adds to that", added(times.limited, times.unlimited)],
            ["From a job's end to the restored limit", restored],
        ],
    )


def _crowds(quick: bool) -> None:
    setups, sizes, seconds = (COUNTER, STOCK_XCC, NO_PLUGIN), (1, 20) if quick else (1, 20, 200), 5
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
    listing = "\n".join(f"  {name:<10}{what}" for name, what in _PARTS.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=f"parts:\n{listing}", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="measure only these")
    parser.add_argument("--quick", action="store_true", help="fewer and shorter steps, and no plot")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="where to draw (default: docs/bench.svg)")
    options = parser.parse_args()
    parts = options.parts or list(_PARTS)
    if unknown := [part for part in parts if part not in _PARTS]:
        parser.error(f"there is no part {unknown[0]}; choose from {', '.join(_PARTS)}")
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # the clusters end with this process
    with NO_PLUGIN.cluster() as slurm:
        print(f"Slurm {slurm.release}, {os.cpu_count()} processors, simulated meters.", flush=True)
    _waiting_parts(parts, options.quick, options.plot or (None if options.quick else _PLOT))
    if "phases" in parts:
        _phases(options.quick)
    if "overhead" in parts:
        _overhead(options.quick)
    if "limits" in parts:
        _limits(options.quick)
    if "crowds" in parts:
        _crowds(options.quick)


if __name__ == "__main__":
    main()
