"""Runs one job until its verdict is known, and records what could be read about it, and when."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ranktrack._journal import layout

from . import scoring
from .job import Job
from .outcome import OTHER_TOOLS_FILE, Outcome, Version, read_ledger
from .plans import Plan

_POLL_SECONDS = 0.25
_LIMIT_SECONDS = {"stall": 30, "nonfinite": 15, "straggler": 70, "outlier": 70, "mismatch": 20}
"""How long after a fault's beginning its finding is waited for. It is well beyond the targets."""
_OUTLIER_STEPS = 40
"""An outlier shows only in logged steps, so its finding is also waited for during this many of them."""
_ONE_STEP_SECONDS = 20
_SILENT_SECONDS = 90
"""The same for a silent fault: one that shows in a single step, and any other."""
_UNANSWERABLE_SECONDS = {"stall": 20, "nonfinite": 12, "straggler": 45, "outlier": 45, "mismatch": 10}
"""How long a fault without an answer is watched. It is the time in which its kind is usually found."""
_PATIENCE_SECONDS = 180
"""A job is broken if by this time it has neither ended nor reached its fault."""


def watch(plan: Plan, folder: Path, is_cancelled: Callable[[], bool]) -> Outcome:
    """Runs the plan's job in `folder`. When it returns, none of the job's processes is left."""
    outcome = Outcome(plan=plan)
    reader = _FindingReader(folder)
    job = Job(plan, folder)
    started = time.monotonic()
    try:
        job.start()
        while not is_cancelled():
            time.sleep(_POLL_SECONDS)
            job.poll()
            outcome.exit_codes = list(job.exit_codes.values())
            outcome.seconds = round(time.monotonic() - started, 1)
            outcome.events = read_ledger(folder)
            outcome.versions += reader.read_new()
            outcome.error = _what_broke(job, outcome)
            if outcome.error or job.has_ended or _has_verdict(outcome):
                break
    finally:
        outcome.cpu_seconds = round(job.kill(), 2)
    return outcome


def _what_broke(job: Job, outcome: Outcome) -> str | None:
    fault = outcome.plan.fault
    has_struck = outcome.fault_began is not None
    crashed = [rank for rank, code in job.exit_codes.items() if code]
    if crashed and not (has_struck and fault.is_fatal):
        rank = crashed[0]
        return f"rank {rank} ended with {job.exit_codes[rank]}:\n{job.last_output(rank)}"
    pause = outcome.plan.pause
    if not has_struck and outcome.seconds > _PATIENCE_SECONDS + (pause.seconds if pause else 0):
        return f"the job has neither ended nor reached a fault after {outcome.seconds} s"
    if fault and job.has_ended and not has_struck:
        return "the job ended before its fault"
    if fault and fault.is_fatal and not crashed and _has_verdict(outcome):
        return "no rank died of a fault that should be fatal"
    return None


def _has_verdict(outcome: Outcome) -> bool:
    plan = outcome.plan
    if outcome.fault_began is None:
        return False
    elapsed = time.time() - outcome.fault_began
    if plan.family == "unanswerable":
        return elapsed > _UNANSWERABLE_SECONDS[plan.fault.kind]
    found_after = scoring.seconds_until_right(outcome)
    if found_after is None and plan.family == "silent":
        if plan.fault.leeway == 0:
            return elapsed > _ONE_STEP_SECONDS
        # A slow divergence is also given twice the steps in which its loss doubles.
        return elapsed > max(_SILENT_SECONDS, 2 * (plan.fault.leeway or 0) * plan.step_seconds)
    if found_after is None:
        steps = _OUTLIER_STEPS * plan.log_every if plan.fault.kind == "outlier" else 0
        return elapsed > max(_LIMIT_SECONDS[plan.fault.kind], steps * plan.step_seconds)
    return elapsed > found_after + plan.linger_seconds


class _FindingReader:
    """Collects every version of every finding, so that one that was soon corrected counts too.

    It reads the files afresh, since a pending run's journal is moved when the script names its run.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._sizes: dict[Path, int] = {}
        self._known: set[Version] = set()

    def read_new(self) -> list[Version]:
        new = []
        for line in self._changed_lines():
            try:
                version = msgspec.json.decode(line, type=Version)
            except msgspec.DecodeError:  # The line is still being written, or is no finding after all.
                continue
            if version not in self._known:
                self._known.add(version)
                new.append(replace(version, seen=time.time()))
        return new

    def _changed_lines(self) -> list[bytes]:
        paths = [self._folder / OTHER_TOOLS_FILE]
        with contextlib.suppress(FileNotFoundError):
            for run in (self._folder / "runs").iterdir():
                paths += [run / layout.JOURNAL, run / layout.STALLS]
        lines = []
        for path in paths:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                size = path.stat().st_size
                if size != self._sizes.get(path):
                    self._sizes[path] = size
                    lines += [line for line in path.read_bytes().splitlines() if b'"found":' in line]
        return lines
