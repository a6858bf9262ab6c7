"""Judges the outcomes of the six families. It does no I/O, so stored outcomes can be judged again."""

from __future__ import annotations

import itertools
import math
import re
import statistics
from collections import defaultdict

from ..outcome import Outcome, Step, Version
from ..scoring import still_open

CAUSE = "cause"
"""The versions with this id are those of the cause."""
CAUSE_SECONDS = 15
WARNING_SECONDS = 30
RESTART_SECONDS = 45
LOSS_SECONDS = 5
"""What `show` says that one fault has lost may be this far from the job's own record."""
TRAINING_SHARE = 0.02
"""Its time of training may be off by this share of the run."""

_REASONS = {
    "error": "exception",
    "exit": "exception",
    "segfault": "native_crash",
    "abort": "native_crash",
    "bus_error": "native_crash",
    "memory": "host_memory",
    "disk": "disk_full",
    "sigterm": "signal",
    "terminate_job": "signal",
    "cuda_error": "cuda_error",
    "gpu_memory": "gpu_memory",
    "sleep": "collective_timeout",
    "gpu": "collective_timeout",
    # These two leave no trace but with the parent, so it is right to say that nothing is known.
    "sigkill": "signal lost",
    "bare_exit": "exception lost",
    # The libraries raise an error for these, or crash.
    "size": "exception native_crash",
    "shared_memory": "host_memory disk_full native_crash",
}
_WAYS_WITHOUT_A_LINE = ("sigkill", "bare_exit", "memory", "terminate_job", "gpu")
_RESOURCE_WORDS = {"memory": "memory", "disk": "disk", "shared_memory": "shared|shm", "gpu_memory": "GPU"}


def misses(outcome: Outcome) -> list[str]:
    family = outcome.plan.family
    if family == "armed" and any(outcome.exit_codes):
        return ["ENDED"]
    if outcome.error:
        return ["JOB BROKE"]
    if family == "armed":
        return []
    judge = {"death": _death, "leak": _leak, "cache": _cache, "restart": _restart, "marathon": _marathon}
    checks = {"INNOCENT RANK": not accusations(outcome), **judge[family](outcome)}
    return [label for label, has_passed in checks.items() if not has_passed]


def seconds(outcome: Outcome) -> float | None:
    """Returns the time that the job's figure is about, if it has one."""
    measures = {"death": seconds_until_right, "leak": _seconds_of_warning, "restart": _seconds_until_training}
    measure = measures.get(outcome.plan.family)
    return measure(outcome) if measure and not outcome.error else None


def accusations(outcome: Outcome) -> list[Version]:
    """Returns the causes and findings that name an innocent rank, however soon they were replaced."""
    plan = outcome.plan
    if plan.fault.way == "terminate_job":
        return []
    guilty = {rank for fault in plan.faults for rank in fault.ranks}
    return [version for version in outcome.versions if not guilty.issuperset(version.ranks)]


# Deaths


def died(outcome: Outcome) -> float:
    plan = outcome.plan
    if plan.family == "leak":
        return max(step.ended for step in outcome.steps)
    return outcome.fault_began + (plan.timeout_seconds if plan.fault.kind == "stall" else 0)


def seconds_until_right(outcome: Outcome) -> float | None:
    """Returns how long after the death the right rank and reason came, never to be taken back."""
    right = list(itertools.takewhile(lambda cause: _is_right(cause, outcome), reversed(_causes(outcome))))
    return max(0, right[-1].seen - died(outcome)) if right else None


def _causes(outcome: Outcome) -> list[Version]:
    return [version for version in outcome.versions if version.id == CAUSE]


def _is_right(cause: Version, outcome: Outcome) -> bool:
    fault = outcome.plan.fault
    reasons = _REASONS[fault.way].split()
    if outcome.plan.scenario == "worker_killed":
        reasons.append("exception")  # The loader raises one, and nobody knows who sent the signal.
    has_rank = bool(set(cause.ranks) & set(fault.ranks)) or fault.way == "terminate_job"
    return has_rank and cause.what in reasons


def _death(outcome: Outcome) -> dict[str, bool]:
    fault = outcome.plan.fault
    after = seconds_until_right(outcome)
    if after is None:
        return {"WRONG CAUSE": False}
    has_line = bool(re.search(rf" in (\w+\.)*{fault.place}\b", _causes(outcome)[-1].where or ""))
    return {"LATE": after <= CAUSE_SECONDS, "NOT THE PLACE": has_line or fault.way in _WAYS_WITHOUT_A_LINE}


# Leaks and caches


def _seconds_of_warning(outcome: Outcome) -> float | None:
    """Returns how long before the death `why` and the webhook had both warned, if that stood in time."""
    words = re.compile(_RESOURCE_WORDS[outcome.plan.fault.way], re.IGNORECASE)
    fault = outcome.plan.fault
    # A disk is named by its path, and where all ranks grow, none stands out.
    may_name_none = fault.way == "disk" or len(fault.ranks) == outcome.plan.ranks
    death = died(outcome)
    warnings = [
        version
        for version in still_open(each for each in outcome.versions if each.seen <= death - WARNING_SECONDS)
        if version.what == "resource" and words.search(version.text)
    ]
    named = {rank for warning in warnings for rank in warning.ranks}
    posted = [time for time, text in outcome.posts if words.search(text)]
    if not warnings or not posted or not (named == set(fault.ranks) or (may_name_none and not named)):
        return None
    seen = min(version.seen for version in outcome.versions if version.id == warnings[0].id)
    return death - max(seen, posted[0])


def _leak(outcome: Outcome) -> dict[str, bool]:
    return {
        "NOT WARNED": (_seconds_of_warning(outcome) or 0) >= WARNING_SECONDS,
        "WRONG CAUSE": seconds_until_right(outcome) is not None,
    }


def _cache(outcome: Outcome) -> dict[str, bool]:
    alerts = [text for _, text in outcome.posts if "The run has finished" not in text]
    return {"FALSE ALARM": not alerts and all(version.what != "resource" for version in outcome.versions)}


# Restarts


def _seconds_until_training(outcome: Outcome) -> float | None:
    ends = [step.ended for step in outcome.steps if step.attempt > 0]
    return min(ends) - outcome.fault_began if ends else None


def _restart(outcome: Outcome) -> dict[str, bool]:
    after = _seconds_until_training(outcome) or math.inf
    return {"LATE": after <= RESTART_SECONDS, "NOT ONE RUN": outcome.runs == 1}


def _marathon(outcome: Outcome) -> dict[str, bool]:
    goodput = outcome.shown.get("goodput") or {"seconds": {}}
    duration = outcome.shown.get("duration", 0)
    training, *losses = times(outcome)
    reasons = ["aborted" if each.kind == "stall" else _REASONS[each.way] for each in outcome.plan.faults]
    causes = [attempt["cause"] or {} for attempt in outcome.shown.get("attempts", ())]
    return {
        "NOT ONE RUN": outcome.runs == 1,
        "WRONG POINTS": _has_exact_points(outcome),
        "WRONG CAUSE": len(causes) == len(reasons) + 1
        and all(
            cause.get("rank") in fault.ranks and cause.get("reason") in right.split()
            for cause, fault, right in zip(causes, outcome.plan.faults, reasons, strict=False)
        ),
        "TIME DOES NOT ADD UP": abs(sum(goodput["seconds"].values()) - duration) < 1,
        "WRONG TRAINING TIME": abs(training[0] - training[1]) <= TRAINING_SHARE * duration,
        "WRONG LOST TIME": len(losses) == len(reasons)
        and all(abs(own - shown) <= LOSS_SECONDS for own, shown in losses),
    }


def _has_exact_points(outcome: Outcome) -> bool:
    """Each step must have one point: the mean of the ranks' losses in the last attempt that made it."""
    losses: dict[int, dict[int, float]] = defaultdict(dict)
    for step in outcome.steps:
        losses[step.step][step.rank] = step.loss
    return [step for step, _ in outcome.points] == list(range(outcome.plan.steps)) and all(
        math.isclose(value, statistics.fmean(losses[step].values()), rel_tol=1e-12)
        for step, value in outcome.points
    )


def times(outcome: Outcome) -> list[tuple[float, float]]:
    """Returns the seconds of training and then those that each fault lost, by the job's record and by `show`.

    A fault loses the time from the last step that its checkpoint has until the next attempt's first step.
    """
    attempts: dict[int, list[Step]] = defaultdict(list)
    for step in outcome.steps:
        if step.rank == 0:
            attempts[step.attempt].append(step)
    goodput = outcome.shown.get("goodput") or {"seconds": {}, "lost": []}
    shown = {each["attempt"] - 1: sum(each["seconds"].values()) for each in goodput["lost"]}
    losses = []
    for steps, following in itertools.pairwise(attempts.values()):
        kept = [step.ended for step in steps if step.step < following[0].step]
        losses.append(
            (following[0].began - max(kept, default=steps[0].began), shown.get(steps[0].attempt, 0))
        )
    span = outcome.steps[-1].ended - outcome.steps[0].began
    return [(span - sum(own for own, _ in losses), goodput["seconds"].get("training", 0)), *losses]
