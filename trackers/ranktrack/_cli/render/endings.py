"""Describes how a run's attempts ended and what that cost, for `why` and `show`."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from rich.text import Text

from ranktrack._cli.render import terminal
from ranktrack._cli.runs import RunDetails
from ranktrack._diagnosis.rules.wording import ranks_on_hosts
from ranktrack._journal.read.attempts import RunAttempt
from ranktrack._model.code import differing_files
from ranktrack._model.explanation import suspects_on_hosts

_MOST_EVIDENCE_LINES = 9
_LINES_OF_ONE_QUOTE = 3
"""These keep `why` on one screen."""
_MOST_CHANGES = 6
_VERSIONS = "python", "torch", "cuda", "nccl"
_PART_NAMES = {
    "startup": "start-up",
    "abandoned": "abandoned steps",
    "stalls": "stalls",
    "restarts": "restarting",
}


def explanation_lines(run: RunDetails, width: int, *, headline_only: bool = False) -> list[Text]:
    """Says why the last attempt has failed or was killed, if it was, and which finding led up to that."""
    if not (run.ending and run.ending.cause):
        return []
    headline, *evidence, conclusion = run.ending.explanation
    lines = terminal.wrapped(headline, width, "bold red")[:_LINES_OF_ONE_QUOTE]
    if headline_only:
        return lines
    quotes = [line for quote in evidence for line in terminal.wrapped(quote, width)[:_LINES_OF_ONE_QUOTE]]
    lines += quotes[:_MOST_EVIDENCE_LINES]
    lines += terminal.wrapped(conclusion, width)[:_LINES_OF_ONE_QUOTE]
    suspect = run.suspect
    if suspect and suspect.ranks and not run.ending.cause.suspects:
        facts = ranks_on_hosts(suspect.ranks, run.ending.hosts), suspect.key, suspect.where
        before = f"Found before that: {suspect.what}, on {', '.join(filter(None, facts))}."
        lines += terminal.wrapped(before, width, "bold")[:_LINES_OF_ONE_QUOTE]
    return lines


class Changes(NamedTuple):
    """What differs between a failed attempt and the last good one before it."""

    since: int
    """The good attempt's number."""
    commit: tuple[str | None, str | None] | None
    files: list[str]
    versions: dict[str, tuple[str, str]]
    params: dict[str, list[Any]]
    """This and `versions` have the old value and the new one."""


def changes(run: RunDetails) -> Changes | None:
    """Compares a resumed attempt that has failed with the last that did not fail of itself, or the first."""
    if len(run.attempts) < 2 or run.attempts[-1].status != "failed":
        return None
    *earlier, last = run.attempts
    candidates = (each for each in reversed(earlier) if not each.cause or each.cause.restart_helps)
    good = next(candidates, run.attempts[0])
    contents = run.replay.contents
    old = run.replay.code(good.index)
    new = run.replay.code(last.index)
    both_have_code = bool(contents.facts[good.index].code and contents.facts[last.index].code)
    files = [file.path for file in differing_files(old, new)] if both_have_code else []

    commits = good.provenance.get("git_commit"), last.provenance.get("git_commit")
    old_versions = old.packages | {name: good.provenance.get(name, "") for name in _VERSIONS}
    new_versions = new.packages | {name: last.provenance.get(name, "") for name in _VERSIONS}
    versions = {name: (version, new_versions.get(name, "")) for name, version in old_versions.items()}
    old_params: dict[str, Any] = {}
    for facts in reversed(contents.facts[good.index + 1 :]):
        old_params |= facts.replaced_params
    params = {name: [value, contents.params.get(name)] for name, value in old_params.items()}
    return Changes(
        since=good.number,
        commit=commits if all(commits) and commits[0] != commits[1] else None,
        files=files,
        versions={name: pair for name, pair in versions.items() if all(pair) and pair[0] != pair[1]},
        params={name: pair for name, pair in params.items() if repr(pair[0]) != repr(pair[1])},
    )


def change_lines(run: RunDetails, width: int) -> list[Text]:
    found = changes(run)
    if not found:
        return []
    parts = [f"commit {' -> '.join(str(commit)[:10] for commit in found.commit)}"] if found.commit else []
    parts += found.files
    for name, (old, new) in [*found.versions.items(), *found.params.items()]:
        parts.append(f"{name} {terminal.cell(old)} -> {terminal.cell(new)}")
    if not parts:
        return terminal.wrapped(
            f"No kept code, version or param has changed since attempt {found.since}.", width
        )
    more = f", and {len(parts) - _MOST_CHANGES:,} more" if len(parts) > _MOST_CHANGES else ""
    text = f"Changed since attempt {found.since}: {', '.join(parts[:_MOST_CHANGES])}{more}."
    return terminal.wrapped(text, width, "bold")[:_LINES_OF_ONE_QUOTE]


def earlier_attempts(run: RunDetails, width: int, most: int) -> list[Text]:
    """Returns a title and a line for each of the attempts just before the last, or nothing."""
    earlier = run.attempts[:-1]
    if not any(attempt.cause for attempt in earlier):
        return []
    title = Text("EARLIER ATTEMPTS", "bold")
    if len(earlier) > most:
        title.append(f"  the last {most} of {len(earlier):,}; --json has all", "dim")
    return [title, *(terminal.line(_one_line(each), limit=width) for each in earlier[-most:])]


def _one_line(attempt: RunAttempt) -> str:
    return f"  {attempt.number}: {cause_line(attempt)}"


def cause_line(attempt: RunAttempt) -> str:
    """Says in one line how an attempt has ended."""
    cause = attempt.cause
    if not cause:
        return attempt.status
    facts = cause.reason, suspects_on_hosts(cause, attempt.hosts), cause.where
    return f"{', '.join(filter(None, facts))}: {cause.line}"


def as_json(run: RunDetails) -> dict[str, Any]:
    attempts = [
        {
            "number": attempt.number,
            "status": attempt.status,
            "started": attempt.started,
            "ended": None if attempt.status == "running" else attempt.ended,
            "provenance": attempt.provenance,
            "cause": _cause_as_json(attempt),
        }
        for attempt in run.attempts
    ]
    return {"cause": attempts[-1]["cause"] if attempts else None, "attempts": attempts}


def _cause_as_json(attempt: RunAttempt) -> dict[str, Any] | None:
    cause = attempt.cause
    if not cause:
        return None
    return {
        "rank": cause.rank,
        "host": None if cause.rank is None else attempt.hosts.get(cause.rank),
        "ranks": cause.suspects,
        "status": cause.cause.status,
        "reason": cause.reason,
        "where": cause.where,
        "restart_helps": cause.restart_helps,
        "text": cause.cause.text,
        "text_rank": cause.cause.rank,
        "time": cause.cause.time,
        "explanation": "\n".join(attempt.explanation),
    }


def wall_time_lines(run: RunDetails, width: int) -> list[Text]:
    """Says what share of the time was training, and what the endings of each reason cost."""
    wall_time = run.wall_time()
    if wall_time.share is None:
        return []
    seconds = wall_time.seconds
    total = terminal.span(run.overview.duration - seconds["paused"])
    paused = f", without pauses of {terminal.span(seconds['paused'])}" if seconds["paused"] >= 1 else ""
    lines = [Text.assemble(("TIME", "bold"), f"  {wall_time.share:.1%} of {total} was training{paused}")]

    lost: dict[str, Counter[str]] = defaultdict(Counter)
    counts: Counter[str] = Counter()
    other = Counter({part: seconds[part] for part in _PART_NAMES})
    for number, parts in wall_time.lost.items():
        reason = _reason(run, number)
        counts[reason] += 1
        lost[reason].update(parts)
        other.subtract(parts)
    for reason, parts_of_reason in sorted(lost.items(), key=lambda pair: -pair[1].total()):
        times = f"{counts[reason]:,} times" if counts[reason] > 1 else "once"
        lines += terminal.wrapped(_loss(f"{reason}, {times}", parts_of_reason), width, indent=2)
    if other.total() >= 1:
        lines += terminal.wrapped(_loss("with no failure", other), width, indent=2)
    return lines


def _loss(what: str, parts: Mapping[str, float]) -> str:
    """Returns a line such as "lost, once: 3m07s (start-up 50s, restarting 2m17s)"."""
    each = [f"{name} {terminal.span(parts[part])}" for part, name in _PART_NAMES.items() if parts[part] >= 1]
    return f"{what}: {terminal.span(sum(parts.values()))}" + (f" ({', '.join(each)})" if each else "")


def _reason(run: RunDetails, number: int) -> str:
    cause = run.attempts[number - 1].cause
    assert cause
    return cause.reason


def wall_time_as_json(run: RunDetails) -> dict[str, Any]:
    wall_time = run.wall_time()
    seconds = wall_time.seconds
    lost = [
        {"attempt": number, "reason": _reason(run, number), "seconds": parts}
        for number, parts in wall_time.lost.items()
    ]
    return {
        "goodput": {"share": wall_time.share, "seconds": seconds, "lost": lost},
        "wall_time": {
            "training": seconds["training"] + seconds["startup"],
            "stalls": seconds["stalls"],
            "restarts": seconds["restarts"] + seconds["paused"],
            "abandoned": seconds["abandoned"],
        },
    }
