"""Judges an outcome against its plan. It does no I/O, so stored outcomes can be judged again."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable

from msgspec.structs import replace

from .outcome import Outcome, Version
from .plans import DATA_PLACES, KINDS_WITH_A_PLACE, Plan

TARGET_SECONDS = {"stall": 15, "straggler": 45}

_REPORTING_SECONDS = 4.0
"""A finding about a pause may be written this long after the pause, since evidence takes time to arrive."""
_ON_A_GPU = re.compile("on its GPU|on their GPUs")
_OPTIMIZER_STEP = re.compile(r"optimizer step (\d+)")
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
    if plan.family not in ("faulty", "silent"):
        return labels
    seconds = seconds_until_right(outcome)
    if seconds is None:
        lacking = "NOT THE PLACE" if plan.fault.leeway is None else "NOT THE STEP"
        labels.append(lacking if has_right_ranks(outcome) else "NOT FOUND")
    elif not is_right(outcome):
        labels.append("NOT KEPT")
    elif seconds > TARGET_SECONDS.get(plan.fault.kind, seconds):
        labels.append("LATE")
    return labels


def is_right(outcome: Outcome) -> bool:
    """Returns whether the ranks and the place or step were named.

    A hang lasts, so its finding must last too.
    """
    if seconds_until_right(outcome) is None:
        return False
    if outcome.plan.fault.kind != "stall":
        return True
    return _gives_the_answer(still_open(outcome.versions), outcome.plan)


def has_right_ranks(outcome: Outcome) -> bool:
    return any(_names_the_ranks(findings, outcome.plan) for _, findings in _history(outcome))


def seconds_until_right(outcome: Outcome) -> float | None:
    """Returns the time from the fault's beginning until the ranks and the place could be read."""
    for seconds, findings in _history(outcome):
        if _gives_the_answer(findings, outcome.plan):
            return seconds
    return None


def has_a_rank_to_name(plan: Plan) -> bool:
    """Returns whether a finding must name a rank. Otherwise it only must not name an innocent one."""
    fault = plan.fault
    if plan.family == "silent" and fault.kind == "mismatch":
        return plan.ranks > 2  # Of two replicas, neither is outvoted.
    if plan.family == "silent" and fault.kind in ("nonfinite", "spike") and fault.place:
        return plan.stage_ranks > 1  # A pipeline's only loss also shows the faults of its earlier stages.
    return bool(fault.guilty)


def accusations(outcome: Outcome) -> list[Version]:
    """Returns the versions of findings that name an innocent rank, however soon they were replaced."""
    guilty = outcome.plan.fault.guilty if outcome.plan.fault else ()
    return [
        version
        for version in outcome.versions
        if any(rank not in guilty and not _was_pausing(rank, version, outcome) for rank in version.ranks)
    ]


def is_false_alarm(outcome: Outcome) -> bool:
    """Returns whether a healthy job raised an alert, or was left with a suspect.

    A job with a silent fault is healthy until that strikes.
    """
    if outcome.plan.family == "silent":
        struck = min((event.began for event in outcome.events if event.what == "fault"), default=math.inf)
        return any(version.alerts and version.time < struck for version in outcome.versions)
    if outcome.plan.fault:
        return False
    has_alert = any(version.alerts for version in outcome.versions)
    return has_alert or any(finding.ranks for finding in still_open(outcome.versions))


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


def still_open(versions: Iterable[Version]) -> list[Version]:
    """Returns the latest version of each finding, unless that resolves it."""
    latest = {version.id: version for version in sorted(versions, key=lambda version: version.time)}
    return [version for version in latest.values() if not version.resolved]


def _standing(versions: Iterable[Version]) -> list[Version]:
    """Returns the open findings, and those about one optimizer step, which may be over when found."""
    return still_open(
        replace(each, resolved=False) if _is_about_one_step(each) else each for each in versions
    )


def _is_about_one_step(version: Version) -> bool:
    return version.what == "spike" or (
        version.what in ("nonfinite", "mismatch") and "optimizer step" in version.text
    )


def _history(outcome: Outcome) -> list[tuple[float, list[Version]]]:
    """Returns the standing findings at each reading since the fault began, with the seconds since then."""
    began = outcome.fault_began
    if began is None:
        return []
    readings = sorted({version.seen for version in outcome.versions if version.seen >= began})
    return [
        (reading - began, _standing(version for version in outcome.versions if version.seen <= reading))
        for reading in readings
    ]


def _about_the_fault(findings: list[Version], plan: Plan) -> list[Version]:
    of_its_kind = [finding for finding in findings if finding.what == plan.fault.kind]
    return [finding for finding in of_its_kind if finding.ranks or not has_a_rank_to_name(plan)]


def _names_the_ranks(findings: list[Version], plan: Plan) -> bool:
    """Two faulty ranks may be named by one finding or by two."""
    about = _about_the_fault(findings, plan)
    named = {rank for finding in about for rank in finding.ranks}
    return bool(about) and named in (set(), set(plan.fault.guilty))


def _gives_the_answer(findings: list[Version], plan: Plan) -> bool:
    if not _names_the_ranks(findings, plan):
        return False
    about = _about_the_fault(findings, plan)
    if plan.fault.leeway is not None:  # Logged values may give a further finding, with no optimizer step.
        return any(_names_the_step(finding, plan) for finding in about)
    return all(_names_the_place(finding, plan) for finding in about)


def _names_the_step(finding: Version, plan: Plan) -> bool:
    """The first optimizer step in the text counts. Those count from 1, and the workload's from 0."""
    step = _OPTIMIZER_STEP.search(finding.text)
    return bool(step) and abs(int(step[1]) - 1 - plan.fault.step) <= plan.fault.leeway


def _names_the_place(finding: Version, plan: Plan) -> bool:
    fault = plan.fault
    if fault.kind not in KINDS_WITH_A_PLACE or plan.tool == "lm-resiliency":  # That tool names no lines.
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
