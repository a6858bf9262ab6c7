"""Judges an outcome against its plan. It does no I/O, so stored outcomes can be judged again."""

from __future__ import annotations

import re
from collections.abc import Iterable

from .outcome import Outcome, Version
from .plans import DATA_PLACES, Plan

TARGET_SECONDS = {"stall": 15, "straggler": 45}

_REPORTING_SECONDS = 4.0
"""A finding about a pause may be written this long after the pause, since evidence takes time to arrive."""
_ON_A_GPU = re.compile("on its GPU|on their GPUs")
_WAYS_WITHOUT_A_PLACE = ("sigstop", "gc")
"""A stopped process can give no stack, and a collection is not the fault of the line that it interrupts."""


def misses(outcome: Outcome) -> list[str]:
    """Returns a label for each way in which the job fell short."""
    plan = outcome.plan
    labels = []
    if outcome.error:
        labels.append("JOB BROKE")
    if accusations(outcome):
        labels.append("INNOCENT RANK")
    if is_false_alarm(outcome):
        labels.append("FALSE ALARM")
    if plan.family != "faulty":
        return labels
    seconds = seconds_until_right(outcome)
    if seconds is None:
        labels.append("NOT THE PLACE" if has_right_ranks(outcome) else "NOT FOUND")
    elif not is_right(outcome):
        labels.append("NOT KEPT")
    elif seconds > TARGET_SECONDS.get(plan.fault.kind, seconds):
        labels.append("LATE")
    return labels


def is_right(outcome: Outcome) -> bool:
    """Returns whether the ranks and the place were named. A hang lasts, so its finding must last too."""
    if seconds_until_right(outcome) is None:
        return False
    if outcome.plan.fault.kind != "stall":
        return True
    return _gives_the_answer(_open(outcome.versions), outcome.plan)


def has_right_ranks(outcome: Outcome) -> bool:
    return any(_names_the_ranks(findings, outcome.plan) for _, findings in _history(outcome))


def seconds_until_right(outcome: Outcome) -> float | None:
    """Returns the time from the fault's beginning until the ranks and the place could be read."""
    for seconds, findings in _history(outcome):
        if _gives_the_answer(findings, outcome.plan):
            return seconds
    return None


def accusations(outcome: Outcome) -> list[Version]:
    """Returns the versions of findings that name an innocent rank, however soon they were replaced."""
    guilty = outcome.plan.fault.ranks if outcome.plan.fault else ()
    return [
        version
        for version in outcome.versions
        if any(rank not in guilty and not _was_pausing(rank, version, outcome) for rank in version.ranks)
    ]


def is_false_alarm(outcome: Outcome) -> bool:
    """Returns whether a healthy job raised an alert, or was left with a suspect."""
    if outcome.plan.fault:
        return False
    has_alert = any(version.alerts for version in outcome.versions)
    return has_alert or any(finding.ranks for finding in _open(outcome.versions))


def _was_pausing(rank: int, version: Version, outcome: Outcome) -> bool:
    """Returns whether the version is about a stall that a planned pause of this rank really caused."""
    if version.what != "stall":
        return False
    for event in outcome.events:
        if event.what == "pause" and event.rank == rank:
            deadline = event.ended + _REPORTING_SECONDS
            if event.began <= version.found <= deadline and (version.resolved or version.time <= deadline):
                return True
    return False


def _open(versions: Iterable[Version]) -> list[Version]:
    """Returns the latest version of each finding, unless that resolves it."""
    latest = {version.id: version for version in sorted(versions, key=lambda version: version.time)}
    return [version for version in latest.values() if not version.resolved]


def _history(outcome: Outcome) -> list[tuple[float, list[Version]]]:
    """Returns the open findings at each reading since the fault began, with the seconds since then."""
    began = outcome.fault_began
    if began is None:
        return []
    readings = sorted({version.seen for version in outcome.versions if version.seen >= began})
    return [
        (reading - began, _open(version for version in outcome.versions if version.seen <= reading))
        for reading in readings
    ]


def _about_the_fault(findings: list[Version], plan: Plan) -> list[Version]:
    return [finding for finding in findings if finding.what == plan.fault.kind and finding.ranks]


def _names_the_ranks(findings: list[Version], plan: Plan) -> bool:
    """Two faulty ranks may be named by one finding or by two."""
    named = {rank for finding in _about_the_fault(findings, plan) for rank in finding.ranks}
    return named == set(plan.fault.ranks)


def _gives_the_answer(findings: list[Version], plan: Plan) -> bool:
    if not _names_the_ranks(findings, plan):
        return False
    return all(_names_the_place(finding, plan) for finding in _about_the_fault(findings, plan))


def _names_the_place(finding: Version, plan: Plan) -> bool:
    fault = plan.fault
    if fault.kind not in ("stall", "straggler") or plan.tool == "lm-resiliency":  # That tool names no lines.
        return True
    if fault.kind == "stall" and bool(_ON_A_GPU.search(finding.text)) != (fault.way == "gpu"):
        return False
    if fault.place is None or fault.way in _WAYS_WITHOUT_A_PLACE:
        return True
    # A phase may have a function's name, but no " in " before it.
    function = re.compile(rf" in (\w+\.)*{fault.place}\b")
    if function.search(finding.where or ""):
        return True
    is_in_worker = plan.workers > 0 and fault.place in DATA_PLACES
    return is_in_worker and bool(function.search(finding.text))
