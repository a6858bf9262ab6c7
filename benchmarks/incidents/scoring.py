"""Judges findings against a plan, and reports on a campaign. No I/O."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from .plans import FAULTS, Fault, Plan

if TYPE_CHECKING:
    from ranktrack import Finding

TARGET_SECONDS = {"stall": 15, "nonfinite": 5, "straggler": 60}


def names_the_rank(finding: Finding, fault: Fault) -> bool:
    return finding.kind == fault.kind and tuple(finding.ranks) == (fault.rank,) and not finding.resolved


def names_the_function(finding: Finding, fault: Fault) -> bool:
    if fault.place is None or fault.way == "sigstop":
        return True
    # A phase may have a function's name, but no " in ".
    return (finding.where or "").partition(" in ")[2].rpartition(".")[2] == fault.place


def names_a_wrong_rank(finding: Finding, fault: Fault, began: float) -> bool:
    counts = not finding.resolved or (finding.kind == fault.kind and finding.time >= began)
    return counts and bool(set(finding.ranks) - {fault.rank})


@dataclass
class Outcome:
    plan: Plan
    findings: Sequence[Finding] = ()  # as last read
    wrong: list[Finding] = field(default_factory=list)  # from any reading: somebody may have acted on it
    right_rank: bool = False
    seconds: float | None = None  # from the fault's start until the right rank and function could be read
    error: str | None = None

    def read(self, findings: Sequence[Finding], began: float, now: float) -> None:
        """Take in one reading of a faulty job."""
        self.findings, fault = findings, self.plan.fault
        for finding in findings:
            if names_a_wrong_rank(finding, fault, began) and finding not in self.wrong:
                self.wrong.append(finding)
            if names_the_rank(finding, fault):
                self.right_rank = True
                if self.seconds is None and names_the_function(finding, fault):
                    self.seconds = now - began

    @property
    def false_alarm(self) -> bool:
        return not self.plan.fault and any(not finding.resolved for finding in self.findings)

    @property
    def misses(self) -> list[str]:
        fault, found = self.plan.fault, self.seconds is not None
        checks = {
            "JOB BROKE": self.error,
            "FALSE ALARM": self.false_alarm,
            "WRONG RANK": self.wrong,
            "NOT FOUND": fault and not self.right_rank,
            "NOT THE FUNCTION": self.right_rank and not found,
            "LATE": found and self.seconds > TARGET_SECONDS.get(fault.kind, self.seconds),
        }
        return [label for label, applies in checks.items() if applies]

    def line(self) -> str:
        plan, fault = self.plan, self.plan.fault
        layout = f"{plan.layout} {plan.stages}x{plan.replicas}" if plan.stages > 1 else plan.layout
        what = f"{fault.name} ({fault.way}) on rank {fault.rank}" if fault else "healthy"
        what += f" in {fault.place}" if fault and fault.place else ""
        notes = [", ".join(self.misses) or "ok"]
        notes += [f"{self.seconds:.1f} s"] if self.seconds is not None else []
        notes += [f"resolved {finding.kind}" for finding in self.findings if finding.resolved]
        return f"{plan.name:<6} {plan.ranks} ranks, {layout:<13} {what:<52} {', '.join(notes)}"

    def details(self) -> str:
        lines = [self.line(), f"    plan: {self.plan}", *([f"    {self.error}"] if self.error else [])]
        for each in [*(each for each in self.wrong if each not in self.findings), *self.findings]:
            state = "earlier" if each not in self.findings else "resolved" if each.resolved else "open"
            lines.append(f"    {state} {each.kind}: ranks {each.ranks}, key {each.key}, where {each.where}")
            lines += [f"        {line}" for line in each.text.splitlines()]
        return "\n".join(lines)


def _times(outcomes: Iterable[Outcome]) -> list[float]:
    return [each.seconds for each in outcomes if each.seconds is not None]


def _spread(times: list[float]) -> str:
    return f"median {statistics.median(times):.1f} s, worst {max(times):.1f} s" if times else "none found"


def _row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def report(outcomes: Sequence[Outcome]) -> tuple[str, bool]:
    """The misses and two Markdown tables, and whether every target is met."""
    faulty = [each for each in outcomes if each.plan.fault]
    healthy = [each for each in outcomes if not each.plan.fault]
    right, wrong = len(_times(faulty)), sum(bool(each.wrong) for each in faulty)
    alarms, broken = sum(each.false_alarm for each in healthy), sum(bool(each.error) for each in outcomes)
    figures = [
        (
            "The right rank and function",
            "95 of 100",
            f"{right} of {len(faulty)}",
            right >= 0.95 * len(faulty),
        ),
        ("A wrong rank named", "At most 1 of 100", f"{wrong} of {len(faulty)}", wrong * 100 <= len(faulty)),
        (
            "Healthy jobs with an unresolved finding",
            "At most 1 of 50",
            f"{alarms} of {len(healthy)}",
            alarms * 50 <= len(healthy),
        ),
    ]
    for kind, target in TARGET_SECONDS.items():
        if jobs := [each for each in faulty if each.plan.fault.kind == kind]:
            times = _times(jobs)
            in_time = bool(times) and max(times) <= target
            figures.append((f"Time to the finding: {kind}", f"{target} s", _spread(times), in_time))
    figures.append(("Jobs that broke", "None", f"{broken} of {len(outcomes)}", not broken))

    lines = [f"{each.details()}\n" for each in outcomes if each.misses]
    lines += [_row("Fault", "Jobs", "Right rank", "And function", "Wrong rank", "Time"), _row(*["---"] * 6)]
    for name, (kind, _) in FAULTS.items():
        if jobs := [each for each in faulty if each.plan.fault.name == name]:
            ranks, wrongs = sum(each.right_rank for each in jobs), sum(bool(each.wrong) for each in jobs)
            label, times = name if name == kind else f"{kind}: {name}", _times(jobs)
            lines.append(_row(label, len(jobs), ranks, len(times), wrongs, _spread(times)))
    lines += ["", _row("Figure", "Target", "Measured", ""), _row(*["---"] * 4)]
    lines += [_row(*cells, "met" if met else "MISSED") for *cells, met in figures]
    return "\n".join(lines), all(met for *_, met in figures)
