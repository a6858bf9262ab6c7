"""The incident campaign: does ranktrack name the faulty rank, and leave healthy jobs alone?"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import os
import re
import shutil
import signal
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil
from msgspec.structs import replace

from tests.support import gpu

from . import benign, faulty, healthy, report, silent, unanswerable
from .endings import draws
from .outcome import Outcome, append_line, read_results
from .plans import DATA_PLACES, Plan
from .server import Server

_DRAW = {"f": faulty.draw, "h": healthy.draw, "u": unanswerable.draw, "s": silent.draw, "b": benign.draw}
_JOB_NAMES = re.compile(r"(?:(gloo|nccl)-)?([fhusbdlcrma])?(\d+)(?:-(\d+))?")
_NCCL_EVERY = 9
"""With `--training`, one seed in so many runs on NCCL. Scenarios come round at other intervals."""
_RANKS_PER_CORE = 26
"""So many ranks keep a core about two thirds busy, and so seldom make each other wait."""
_START_SECONDS = 1.0
"""Jobs start at least this far apart, since a start takes much of a job's CPU time."""


def main() -> None:
    parser = _parser()
    arguments = parser.parse_args()
    if arguments.report:
        _exit_with_report([outcome for path in arguments.report for outcome in read_results(path)])

    plans = _choose(parser, arguments)
    stored = read_results(arguments.results) if arguments.results else []
    outcomes = [outcome for outcome in stored if outcome.plan in plans]
    finished = [outcome.plan for outcome in outcomes]
    waiting = [plan for plan in plans if plan not in finished]
    _check(parser, arguments, waiting)

    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    started = time.monotonic()
    psutil.cpu_percent()
    with contextlib.suppress(KeyboardInterrupt), tempfile.TemporaryDirectory() as scratch:
        root = arguments.keep or arguments.keep_misses or Path(scratch)
        with contextlib.closing(_run(waiting, root, arguments.ranks)) as ending:
            for outcome in ending:
                outcomes.append(outcome)
                if arguments.results:
                    append_line(arguments.results, outcome)
                if not (arguments.keep or (arguments.keep_misses and report.misses(outcome))):
                    shutil.rmtree(root / outcome.plan.name, ignore_errors=True)
                print(f"{len(outcomes):3}/{len(plans)} {report.line(outcome)}", flush=True)
    seconds = time.monotonic() - started
    busy = psutil.cpu_percent()
    print(f"\nThat took {seconds:.0f} s, on {os.cpu_count()} cores that were {busy:.0f}% busy.\n")
    _exit_with_report(outcomes, is_whole=len(outcomes) >= len(plans))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.incidents", description=__doc__)
    jobs = parser.add_argument_group("which jobs")
    jobs.add_argument("--backend", choices=("gloo", "nccl"), help="only this one, in place of both")
    jobs.add_argument(
        "--seed", type=int, default=0, help=f"the first; from {report.FIRST_FRESH_SEED} on, fresh"
    )
    jobs.add_argument(
        "--faulty", type=int, default=100, help="how many have a fault; a tenth more have no answer"
    )
    jobs.add_argument("--healthy", type=int, default=100, help="how many have none")
    jobs.add_argument(
        "--training",
        action="store_true",
        help="instead, 100 unedited scripts with a silent fault, and 50 without",
    )
    jobs.add_argument(
        "--endings",
        action="store_true",
        help="instead, as root: deaths (d), leaks (l), caches (c), restarts after a hang (r), "
        "healthy jobs armed with abort_on (a), and a marathon with five faults (m)",
    )
    jobs.add_argument("--seeds", metavar="LIST", help="these instead: f3,h10-19,u2,s5,b7,nccl-f17,d0-99")
    jobs.add_argument(
        "--only", metavar="WORD,...", help="of those, the ones of this family, kind, scenario, layout or tool"
    )
    running = parser.add_argument_group("how they run")
    running.add_argument(
        "--ranks", type=int, default=_RANKS_PER_CORE * (os.cpu_count() or 1), help="how many run at a time"
    )
    running.add_argument(
        "--lm-resiliency",
        action="store_true",
        help="give that tool, from PYTHONPATH, the DDP jobs whose faults it claims to find",
    )
    storing = parser.add_argument_group("what is kept")
    storing.add_argument(
        "--results", type=Path, metavar="FILE", help="append each outcome, and skip the jobs that it has"
    )
    storing.add_argument("--report", type=Path, nargs="+", metavar="FILE", help="only print these results")
    keeping = storing.add_mutually_exclusive_group()
    keeping.add_argument("--keep", type=Path, metavar="DIR", help="keep each job's run and output here")
    keeping.add_argument("--keep-misses", type=Path, metavar="DIR", help="the same, only if it fell short")
    return parser


def _choose(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> list[Plan]:
    backends = [arguments.backend] if arguments.backend else ["gloo", "nccl"]
    if arguments.seeds:
        plans = [plan for name in arguments.seeds.split(",") for plan in _named(parser, name, backends)]
    elif arguments.endings:
        first = arguments.seed
        plans = [
            draws.DRAWS[letter](first + index)
            for letter, count in draws.COUNTS.items()
            for index in range(count)
        ]
    else:
        counts = {"f": arguments.faulty, "u": arguments.faulty // 10, "h": arguments.healthy}
        if arguments.training:
            counts = {"s": 100, "b": 50}
        # The families are mixed, so that any part of a campaign is a fair sample.
        turns = sorted(
            (index / count, letter, index) for letter, count in counts.items() for index in range(count)
        )
        plans = []
        for _, letter, index in turns:
            seed = arguments.seed + index
            if arguments.training and not arguments.backend:
                backends = ["gloo" if seed % _NCCL_EVERY else "nccl"]
            plans += [_DRAW[letter](each, seed) for each in backends]
    if arguments.only:
        plans = [plan for plan in plans if _labels(plan).intersection(arguments.only.split(","))]
    if arguments.lm_resiliency:
        plans = [replace(plan, tool="lm-resiliency") for plan in plans if _suits_lm_resiliency(plan)]
    if not plans:
        parser.error("that chooses no job: check --faulty, --healthy, --seeds and --only")
    # The jobs with a pause of minutes start first, so that they run beside the others.
    return sorted(dict.fromkeys(plans), key=lambda plan: not (plan.pause and plan.pause.is_busy))


def _named(parser: argparse.ArgumentParser, name: str, backends: Sequence[str]) -> list[Plan]:
    match = _JOB_NAMES.fullmatch(name)
    if not match:
        parser.error(f"{name!r} names no job: give names such as f3, h10-19 or nccl-u2")
    backend, letter, first, last = match.groups()
    seeds = range(int(first), int(last or first) + 1)
    if letter in draws.DRAWS:
        return [draws.DRAWS[letter](seed) for seed in seeds]
    return [
        _DRAW[letter or "f"](each, seed) for seed in seeds for each in ([backend] if backend else backends)
    ]


def _labels(plan: Plan) -> set[str]:
    labels = {plan.family, plan.scenario, plan.layout, plan.tool, plan.launcher}
    if plan.fault:
        labels.add(plan.fault.kind)
    return labels


def _suits_lm_resiliency(plan: Plan) -> bool:
    """It compares three or more replicas whose batches have one shape, and starts once the model exists.

    Its release 0.2.0 is meant for torch before 2.14, and does not see the collectives of a later FSDP2.
    """
    if plan.layout != "ddp" or plan.ranks < 3:
        return False
    if plan.has_uneven_batches or plan.has_uneven_lengths or plan.evaluator or plan.family == "unanswerable":
        return False
    fault = plan.fault
    if not fault:
        return True
    can_replay = plan.backend == "nccl"
    if fault.way in ("nudge", "skipped_update"):
        return can_replay
    if fault.kind == "straggler":  # It times the loader, and its replays of the forward pass.
        return fault.place in DATA_PLACES or (can_replay and fault.place in (None, "forward"))
    return fault.kind == "stall" and fault.way != "absent" and fault.place != "build_index"


def _check(parser: argparse.ArgumentParser, arguments: argparse.Namespace, plans: Sequence[Plan]) -> None:
    """Exits with an explanation if the jobs cannot run."""
    if any(plan.backend == "nccl" for plan in plans) and gpu.what_is_missing():
        parser.error(f"{gpu.what_is_missing()}. With --backend gloo, it is not needed")
    if arguments.lm_resiliency and not importlib.util.find_spec("lm_resiliency"):
        parser.error("run `pip install --no-deps --target DIR lm-resiliency`, and put DIR on PYTHONPATH")
    if any(plan.limit or plan.second_node or plan.launcher == "srun" for plan in plans) and os.geteuid():
        parser.error("cgroups, small disks, network namespaces and Slurm need root")
    root = arguments.keep or arguments.keep_misses
    taken = [plan.name for plan in plans if root and (root / plan.name).exists()]
    if taken:
        parser.error(f"{root} already has a job {taken[0]}: give a new folder")


def _run(plans: Sequence[Plan], root: Path, most_ranks: int) -> Iterator[Outcome]:
    """Yields the outcomes as the jobs end. It starts the next job whenever there is room for its ranks."""
    waiting = deque(plans)
    running: list[Plan] = []
    with contextlib.closing(Server()) as server:
        while waiting or running:
            room = most_ranks - sum(plan.load for plan in running)
            if waiting and (waiting[0].load <= room or not running):
                plan = waiting.popleft()
                server.start_job(plan, root / plan.name)
                running.append(plan)
            time.sleep(_START_SECONDS)
            for plan in list(running):
                outcome = server.outcome_in(root / plan.name)
                if outcome:
                    running.remove(plan)
                    yield outcome


def _exit_with_report(outcomes: Sequence[Outcome], *, is_whole: bool = True) -> None:
    text, is_met = report.report(outcomes)
    print(text)
    if not is_whole:
        sys.exit("The campaign was interrupted.")
    sys.exit(0 if is_met and outcomes else 1)


if __name__ == "__main__":
    main()
