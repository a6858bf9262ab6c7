"""Turns outcomes into text: a line for each job, the details of each miss, and Markdown tables."""

from __future__ import annotations

import statistics
import textwrap
from collections.abc import Callable, Sequence
from typing import NamedTuple, get_args

import msgspec

from . import scoring
from .endings import scoring as endings
from .outcome import Outcome
from .plans import Ending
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


def misses(outcome: Outcome) -> list[str]:
    return (endings if outcome.plan.is_about_endings else scoring).misses(outcome)


def line(outcome: Outcome) -> str:
    plan = outcome.plan
    what = plan.scenario.replace("_", " ")
    if plan.fault:
        what += f" ({plan.fault.way}, {plan.fault.place or 'anywhere'}) on {list(plan.fault.ranks)}"
    if plan.launcher:
        what += f" by {plan.launcher}" + (f", 2 nodes {plan.second_node}" if plan.second_node else "")
    verdict = ", ".join(misses(outcome)) or "ok"
    seconds = endings.seconds(outcome) if plan.is_about_endings else scoring.seconds_until_right(outcome)
    if seconds is not None:
        verdict += f", {seconds:.1f} s"
    return f"{plan.name:<11} {plan.ranks} x {plan.layout:<8} {plan.tool:<13} {what:<62} {verdict}"


def details(outcome: Outcome) -> str:
    """Returns the plan, and the versions of the findings that said something new."""
    lines = [
        f'again: make incidents ARGS="--seeds {outcome.plan.name} --keep NEW_FOLDER"',
        f"plan: {msgspec.json.encode(outcome.plan).decode()}",
    ]
    if outcome.error:
        lines.append(outcome.error)
    said = set()
    for version in outcome.versions:
        state = "resolved" if version.resolved else "alerting" if version.alerts else "open"
        summary = f"{state} {version.what}: ranks {list(version.ranks)}, where {version.where}"
        if (version.id, summary) not in said:
            said.add((version.id, summary))
            when = f"at {version.seen - outcome.fault_began:+.1f} s, " if outcome.fault_began else ""
            lines += [when + summary, textwrap.indent(version.text[-1000:], "    ")]
    return line(outcome) + "\n" + textwrap.indent("\n".join(lines), "    ")


def report(outcomes: Sequence[Outcome]) -> tuple[str, bool]:
    """Returns the misses and the tables, and whether every target is met."""
    parts = [details(outcome) for outcome in outcomes if misses(outcome)]
    is_met = True
    for title, group in _grouped(outcomes, _title).items():
        if group[0].plan.is_about_endings:
            figures = _ending_figures(group)
        elif group[0].plan.family in _TRAINING_FAMILIES:
            figures = _training_figures(group)
        else:
            figures = _figures(group)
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
    if plan.is_about_endings:
        return f"Deaths, warnings and restarts, {seeds}"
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


def _ending_figures(outcomes: Sequence[Outcome]) -> list[Figure]:
    """A job that broke counts against each figure of its family."""
    rows = (
        # The family, the figure, the share of jobs that must pass, and the misses that count.
        ("death", "Deaths: the right rank and reason within 15 s", 0.97, {"WRONG CAUSE", "LATE"}),
        ("death", "Deaths: the right cause, and any line", 0, {"WRONG CAUSE", "NOT THE PLACE"}),
        ("death", "Deaths: no innocent rank", 1, {"INNOCENT RANK"}),
        ("leak", "Leaks: warned of, 30 s before", 0.95, {"NOT WARNED"}),
        ("leak", "Leaks: the right cause afterwards", 0, {"WRONG CAUSE"}),
        ("leak", "Leaks: no innocent rank", 1, {"INNOCENT RANK"}),
        ("cache", "Caches and rotated checkpoints: no alarm", 1, {"FALSE ALARM", "INNOCENT RANK"}),
        ("restart", "Hangs: the same run trains again within 45 s", 1, None),
        ("armed", "Healthy jobs with `abort_on`: not ended", 1, None),
        ("marathon", "Five faults: one run, exact points, the right lost time", 1, None),
    )
    figures = []
    for family, name, share, labels in rows:
        jobs = _of_family(outcomes, family)
        found = [set(misses(job)) for job in jobs]
        passed = sum(not (each & {*labels, "JOB BROKE"} if labels else each) for each in found)
        if jobs:
            target = f"{share * 100:.0f} of 100" if share else "None is set"
            figures.append(Figure(name, target, f"{passed} of {len(jobs)}", passed >= share * len(jobs)))
    return figures


def _ending_times(outcomes: Sequence[Outcome]) -> str:
    if outcomes[0].plan.family == "marathon":
        times = [pair for outcome in outcomes if not outcome.error for pair in endings.times(outcome)]
        pairs = ", ".join(f"{shown:.1f} ({own:.1f})" for own, shown in times)
        return f"training, then each loss, by `show` (and by the job): {pairs} s"
    seconds = [each for each in map(endings.seconds, outcomes) if each is not None]
    return f"{min(seconds):.1f} to {max(seconds):.1f} s" if seconds else ""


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
    for family in get_args(Ending):
        columns_of[family] = {"With a miss": lambda jobs: _count(jobs, misses), "Time": _ending_times}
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
