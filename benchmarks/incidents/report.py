"""Turns outcomes into text: a line for each job, the details of each miss, and Markdown tables."""

from __future__ import annotations

import statistics
import textwrap
from collections.abc import Callable, Sequence
from typing import NamedTuple

import msgspec

from . import scoring
from .outcome import Outcome
from .silent import SIZES
from .unanswerable import REASONS

FIRST_FRESH_SEED = 1000
"""The rules may be tuned on the seeds below this one, so their figures are reported apart."""
_RIGHT_SHARE = 0.98
_RIGHT_SILENT_SHARE = 0.95
_TRAINING_FAMILIES = ("silent", "benign")
"""These are reported together, whatever their backends."""


class Figure(NamedTuple):
    name: str
    target: str
    measured: str
    is_met: bool


def line(outcome: Outcome) -> str:
    plan = outcome.plan
    what = plan.scenario.replace("_", " ")
    if plan.fault:
        what += f" ({plan.fault.way}, {plan.fault.place or 'anywhere'}) on {list(plan.fault.ranks)}"
    verdict = ", ".join(scoring.misses(outcome)) or "ok"
    seconds = scoring.seconds_until_right(outcome)
    if seconds is not None:
        verdict += f", {seconds:.1f} s"
    return f"{plan.name:<11} {plan.ranks} x {plan.layout:<8} {plan.tool:<13} {what:<62} {verdict}"


def details(outcome: Outcome) -> str:
    """Returns the plan, and the versions of the findings that said something new."""
    lines = [f"plan: {msgspec.json.encode(outcome.plan).decode()}"]
    if outcome.error:
        lines.append(outcome.error)
    said = set()
    for version in outcome.versions:
        state = "resolved" if version.resolved else "alerting" if version.alerts else "open"
        summary = f"{state} {version.what}: ranks {list(version.ranks)}, where {version.where}"
        if (version.id, summary) not in said:
            said.add((version.id, summary))
            when = f"at {version.seen - outcome.fault_began:+.1f} s, " if outcome.fault_began else ""
            lines += [when + summary, textwrap.indent(version.text, "    ")]
    return line(outcome) + "\n" + textwrap.indent("\n".join(lines), "    ")


def report(outcomes: Sequence[Outcome]) -> tuple[str, bool]:
    """Returns the misses and the tables, and whether every target is met."""
    parts = [details(outcome) for outcome in outcomes if scoring.misses(outcome)]
    is_met = True
    for title, group in _grouped(outcomes, _title).items():
        figures = _training_figures(group) if group[0].plan.family in _TRAINING_FAMILIES else _figures(group)
        is_met = is_met and all(figure.is_met for figure in figures)
        rows = [(*figure[:3], "met" if figure.is_met else "MISSED") for figure in figures]
        parts += [f"## {title}", *_scenario_tables(group), _table(("Figure", "Target", "Measured", ""), rows)]
        seconds = statistics.mean(outcome.seconds for outcome in group)
        cpu_seconds = statistics.mean(outcome.cpu_seconds for outcome in group)
        parts.append(f"A job took {seconds:.0f} s and {cpu_seconds:.1f} CPU seconds on average.")
    return "\n\n".join(parts), is_met


def _title(outcome: Outcome) -> str:
    plan = outcome.plan
    tool = "lm-resiliency" if plan.tool == "lm-resiliency" else "ranktrack"
    seeds = "fresh seeds" if plan.seed >= FIRST_FRESH_SEED else "seeds for tuning"
    if plan.family in _TRAINING_FAMILIES:
        return f"{tool} inside unedited scripts, {seeds}"
    return f"{tool} on {plan.backend}, {seeds}"


def _figures(outcomes: Sequence[Outcome]) -> list[Figure]:
    faulty = _of_family(outcomes, "faulty")
    figures = [
        _mostly_right("The right rank and place", faulty, _RIGHT_SHARE),
        _never("An innocent rank named", faulty, scoring.accusations),
        _never(
            "The same, where there is no answer", _of_family(outcomes, "unanswerable"), scoring.accusations
        ),
        _never("The same, in a healthy job", _of_family(outcomes, "healthy"), scoring.accusations),
        _never(
            "Healthy jobs with an alert or a lasting suspect",
            _of_family(outcomes, "healthy"),
            scoring.is_false_alarm,
        ),
    ]
    for kind, target in scoring.TARGET_SECONDS.items():
        times = _times([outcome for outcome in faulty if outcome.plan.fault.kind == kind])
        if times:
            in_time = sum(seconds <= target for seconds in times)
            measured = f"{_spread(times)}; {in_time} of {len(times)} in time"
            figures.append(
                Figure(f"Time to a {kind}'s finding", f"{target} s", measured, max(times) <= target)
            )
    return [*figures, _never("Jobs that broke", outcomes, lambda outcome: outcome.error)]


def _training_figures(outcomes: Sequence[Outcome]) -> list[Figure]:
    silent = _of_family(outcomes, "silent")
    benign = _of_family(outcomes, "benign")
    return [
        _mostly_right("The right kind, and any rank, step and line", silent, _RIGHT_SILENT_SHARE),
        _never("An innocent rank named", silent, scoring.accusations),
        _never("The same, in a healthy job", benign, scoring.accusations),
        _never("An alert before the fault", silent, scoring.is_false_alarm),
        _never("Healthy jobs with an alert or a lasting suspect", benign, scoring.is_false_alarm),
        _never("Jobs that broke", outcomes, lambda outcome: outcome.error),
    ]


def _mostly_right(name: str, outcomes: Sequence[Outcome], share: float) -> Figure:
    right = _count(outcomes, scoring.is_right)
    return Figure(
        name, f"{share * 100:.0f} of 100", f"{right} of {len(outcomes)}", right >= share * len(outcomes)
    )


def _never(name: str, outcomes: Sequence[Outcome], is_bad: Callable[[Outcome], object]) -> Figure:
    count = _count(outcomes, is_bad)
    return Figure(name, "None", f"{count} of {len(outcomes)}", count == 0)


def _scenario_tables(outcomes: Sequence[Outcome]) -> list[str]:
    """Returns a table for each family, with a row for each scenario."""
    innocent = {"Innocent rank": lambda jobs: _count(jobs, scoring.accusations)}
    alarms = {"Alert or lasting suspect": lambda jobs: _count(jobs, scoring.is_false_alarm)}
    columns_of = {
        "faulty": {
            "Right rank": lambda jobs: _count(jobs, scoring.has_right_ranks),
            "And place": lambda jobs: _count(jobs, scoring.is_right),
            **innocent,
            "Time": lambda jobs: _spread(_times(jobs)),
        },
        "unanswerable": {**innocent, "Why": lambda jobs: REASONS.get(jobs[0].plan.scenario, "")},
        "healthy": {**innocent, **alarms},
        "silent": {
            "With a rank to name": lambda jobs: sum(scoring.has_a_rank_to_name(job.plan) for job in jobs),
            "Right kind and rank": lambda jobs: _count(jobs, scoring.has_right_ranks),
            "And step or line": lambda jobs: _count(jobs, scoring.is_right),
            **innocent,
            "Time": lambda jobs: _spread(_times(jobs)),
            "The fault": lambda jobs: SIZES.get(jobs[0].plan.scenario, ""),
        },
        "benign": {**innocent, **alarms},
    }
    tables = []
    for family, columns in columns_of.items():
        scenarios = _grouped(_of_family(outcomes, family), lambda outcome: outcome.plan.scenario)
        rows = [
            (scenario.replace("_", " "), len(jobs), *(cell(jobs) for cell in columns.values()))
            for scenario, jobs in scenarios.items()
        ]
        if rows:
            tables.append(_table((family.capitalize(), "Jobs", *columns), rows))
    return tables


def _grouped(outcomes: Sequence[Outcome], key: Callable[[Outcome], str]) -> dict[str, list[Outcome]]:
    groups: dict[str, list[Outcome]] = {}
    for outcome in sorted(outcomes, key=key):
        groups.setdefault(key(outcome), []).append(outcome)
    return groups


def _of_family(outcomes: Sequence[Outcome], family: str) -> list[Outcome]:
    return [outcome for outcome in outcomes if outcome.plan.family == family]


def _count(outcomes: Sequence[Outcome], applies: Callable[[Outcome], object]) -> int:
    return sum(bool(applies(outcome)) for outcome in outcomes)


def _times(outcomes: Sequence[Outcome]) -> list[float]:
    return [scoring.seconds_until_right(outcome) for outcome in outcomes if scoring.is_right(outcome)]


def _spread(times: list[float]) -> str:
    return f"median {statistics.median(times):.1f} s, worst {max(times):.1f} s" if times else ""


def _table(head: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in [head, ["---"] * len(head), *rows])
