"""The incident campaign: does ranktrack name the faulty rank, and leave healthy jobs alone?"""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import signal
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from ranktrack import TrackerError, read_run
from tests.support.isolation import isolate

from . import plans
from .job import Job, running
from .plans import FAULTS, Plan
from .scoring import Outcome, report

LIMIT_SECONDS = {"stall": 30, "nonfinite": 15, "straggler": 75, "outlier": 75, "mismatch": 20}
HEALTHY_LIMIT_SECONDS = 400
LINGER_SECONDS = 2  # after the right finding, to catch a wrong one
POLL_SECONDS = 0.25

interrupted = threading.Event()


def pause(job: Job) -> None:
    job.check()
    if interrupted.wait(POLL_SECONDS):
        raise InterruptedError


def watch_faulty(job: Job, outcome: Outcome) -> None:
    began, limit = job.wait_for_fault(), LIMIT_SECONDS[outcome.plan.fault.kind]
    while time.time() - began < (limit if outcome.seconds is None else outcome.seconds + LINGER_SECONDS):
        pause(job)
        with contextlib.suppress(TrackerError):  # a fault may begin before there is a run
            outcome.read(read_run(job.run_folder).findings, began, time.time())


def watch_healthy(job: Job, outcome: Outcome) -> None:
    deadline = time.monotonic() + HEALTHY_LIMIT_SECONDS
    while not job.finished:
        pause(job)
        if time.monotonic() > deadline:
            raise TimeoutError(f"still running after {HEALTHY_LIMIT_SECONDS} s")
    outcome.findings = read_run(job.run_folder).findings


def examine(plan: Plan, root: Path) -> Outcome:
    outcome = Outcome(plan)
    try:
        with running(plan, root / plan.name) as job:
            (watch_faulty if plan.fault else watch_healthy)(job, outcome)
    except (ChildProcessError, TimeoutError) as error:
        outcome.error = str(error)
    return outcome


def named_plans(names: str) -> list[Plan]:
    if not re.fullmatch(r"[fh]?\d+(,[fh]?\d+)*", names):
        raise argparse.ArgumentTypeError("give jobs as they are printed, with commas: f3,f17,h4")
    draw = {"h": plans.healthy}
    return list(dict.fromkeys(draw.get(n[0], plans.faulty)(int(n.lstrip("fh"))) for n in names.split(",")))


def labels(plan: Plan) -> tuple[str, ...]:
    return (plan.fault.name, plan.fault.kind) if plan.fault else ("healthy",)


def main() -> None:
    kinds = sorted({"healthy", *FAULTS, *LIMIT_SECONDS})
    parser = argparse.ArgumentParser(prog="python -m benchmarks.incidents", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--faulty", type=int, default=100, help="how many jobs with a fault")
    parser.add_argument("--healthy", type=int, default=50, help="how many without")
    parser.add_argument("--parallel", type=int, default=8, help="how many jobs run at a time")
    parser.add_argument("--only", choices=kinds, metavar="KIND", help=f"of those jobs: {', '.join(kinds)}")
    parser.add_argument("--seeds", type=named_plans, metavar="LIST", help="these jobs instead: f3,f17,h4")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep each job's run and output here")
    arguments = parser.parse_args()
    faulty = [plans.faulty(arguments.seed + index) for index in range(arguments.faulty)]
    healthy = [plans.healthy(arguments.seed + index) for index in range(arguments.healthy)]
    # Mixed, so that the jobs that load the cores do not all run at once.
    mixed = sorted(
        faulty + healthy, key=lambda p: (p.seed - arguments.seed) / len(faulty if p.fault else healthy)
    )
    chosen = [plan for plan in arguments.seeds or mixed if arguments.only in (None, *labels(plan))]
    if not chosen or arguments.parallel < 1:
        parser.error("that runs no job: check --faulty, --healthy, --only and --parallel")
    if arguments.keep and (taken := [plan.name for plan in chosen if (arguments.keep / plan.name).exists()]):
        parser.error(f"{arguments.keep} already has a job {taken[0]}: give --keep a new folder")

    isolate(os.environ)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(arguments.parallel) as pool:
        try:
            jobs = [pool.submit(examine, plan, arguments.keep or Path(scratch)) for plan in chosen]
            for done, job in enumerate(as_completed(jobs), 1):
                print(f"{done:3}/{len(jobs)} {job.result().line()}", flush=True)
        except KeyboardInterrupt:
            sys.exit("interrupted")
        finally:
            interrupted.set()
            pool.shutdown(cancel_futures=True)
    text, met = report([job.result() for job in jobs])
    print(f"\n{text}\n\n{len(jobs)} jobs in {time.monotonic() - start:.0f} s, on {os.cpu_count()} cores")
    sys.exit(not met)


if __name__ == "__main__":
    main()
