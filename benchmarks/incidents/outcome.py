"""Holds what was seen of one job, before any judgement. It is one line of a results file."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Literal

import msgspec

from .plans import Plan

OUTCOME_FILE = "outcome.json"
LEDGER_FILE = "ledger.jsonl"
"""The ranks append an `Event` to this file for each thing that a finding may rightly be about."""
STEPS_FILE = "steps.jsonl"
"""The ranks of a job that leaks or restarts append each `Step` to this file."""
OTHER_TOOLS_FILE = "reports.jsonl"
"""The ranks append another tool's reports to this file, each as a `Version`."""


class Event(msgspec.Struct, frozen=True):
    """The beginning of the fault on a rank, or a planned pause. All times are by `time.time`."""

    what: Literal["fault", "pause"]
    rank: int
    began: float
    ended: float | None = None


class Step(msgspec.Struct, frozen=True, array_like=True):
    attempt: int
    rank: int
    step: int
    loss: float
    began: float
    ended: float


class Version(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One version of a finding. The fields are those of the journal's entry, but for `seen`."""

    id: str
    what: str
    ranks: tuple[int, ...]
    where: str | None = None
    text: str = ""
    resolved: bool = False
    alerts: bool = False
    found: float
    time: float
    seen: float = 0.0
    """When the campaign could first read it."""


class Outcome(msgspec.Struct, kw_only=True, omit_defaults=True):
    plan: Plan
    events: list[Event] = []
    versions: list[Version] = []
    error: str | None = None
    """Why the job did not go as planned."""
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    exit_codes: list[int] = []

    # These are known only under a real launcher.
    steps: list[Step] = []
    posts: list[tuple[float, str]] = []
    """When the webhook got which text."""
    runs: int = 0
    points: list[tuple[int, float]] = []
    """The loss, by `ranktrack export`."""
    shown: dict[str, Any] = {}
    """The answer of `ranktrack show --json`."""

    @property
    def fault_began(self) -> float | None:
        """When the last of the faulty ranks was struck, or None until then."""
        times = {event.rank: event.began for event in self.events if event.what == "fault"}
        if self.plan.fault and set(times) >= set(self.plan.fault.ranks):
            return max(times.values())
        return None


def append_line(path: Path, record: msgspec.Struct) -> None:
    """Appends with one write, so that the lines of several processes do not mix."""
    with path.open("ab", buffering=0) as file:
        file.write(msgspec.json.encode(record) + b"\n")


def _whole_lines(path: Path) -> list[bytes]:
    """Returns the lines of a file that may not exist yet, or may be in the middle of a write."""
    try:
        return path.read_bytes().split(b"\n")[:-1]
    except FileNotFoundError:
        return []


def read_ledger(folder: Path) -> list[Event]:
    return [msgspec.json.decode(line, type=Event) for line in _whole_lines(folder / LEDGER_FILE)]


def read_steps(folder: Path) -> list[Step]:
    return [msgspec.json.decode(line, type=Step) for line in _whole_lines(folder / STEPS_FILE)]


def read_results(path: Path) -> list[Outcome]:
    return [msgspec.json.decode(line, type=Outcome) for line in _whole_lines(path)]
