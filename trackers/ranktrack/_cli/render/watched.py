"""Says what diagnosis has watched in a run's last attempt, and what it could not, for `ranktrack why`."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from typing import Literal, NamedTuple

from rich.text import Text

from ranktrack._cli.render import terminal
from ranktrack._cli.runs import RunDetails
from ranktrack._diagnosis.rules.wording import duration
from ranktrack._journal.diagnosis_files import RankSnapshot

PACE_KINDS = frozenset({"stall", "straggler", "slowdown"})
_VALUE_KINDS = frozenset({"nonfinite", "spike", "divergence", "outlier"})
_NO_STEP = "no step of a torch optimizer was seen"
_TITLES = {"healthy": "WATCHED, WITH NO FINDING", "unwatched": "NOT WATCHED"}


class Subject(NamedTuple):
    """One thing that diagnosis watches."""

    name: str
    state: Literal["healthy", "troubled", "unwatched"]
    text: str
    """It says how much was seen, or why nothing was."""


def subjects(run: RunDetails) -> list[Subject]:
    """Returns none if the run was not diagnosed. Any finding makes a subject troubled, even if resolved."""
    if not run.ranks:
        return []
    kinds = {entry.what for entry in run.last_attempts_findings}
    if run.ranks.watched and run.ranks.watched.had_nonfinite_loss:
        kinds.add("nonfinite")
    found = []
    for name, seen, why_not, troubles in _observations(run, run.ranks):
        if seen:
            found.append(Subject(name, "troubled" if kinds & troubles else "healthy", seen))
        else:
            found.append(Subject(name, "unwatched", why_not))
    return found


def lines(run: RunDetails, width: int) -> list[Text]:
    """Lists what is healthy, and what was not watched. The findings speak for the rest."""
    every = subjects(run)
    found = []
    for state, title in _TITLES.items():
        texts = [f"{subject.name}: {subject.text}" for subject in every if subject.state == state]
        if texts:
            found += [Text(title, "bold"), *terminal.wrapped("\n".join(texts), width, indent=2)]
    return found


def _observations(run: RunDetails, snapshot: RankSnapshot) -> Iterator[tuple[str, str, str, frozenset[str]]]:
    """Gives each subject's name, what was seen or else "", the reason for that, and its kinds of finding."""
    watched = snapshot.watched
    size = snapshot.world_size
    loss = _extent(watched.loss_ranks, size, watched.loss_steps) if watched else ""
    yield (
        "loss",
        loss,
        "no backward pass was seen to begin from a scalar" if watched else _NO_STEP,
        _VALUE_KINDS,
    )
    gradient = _extent(watched.gradient_ranks, size, watched.gradient_steps) if watched else ""
    yield "gradient", gradient, "no parameter's own gradient was seen" if watched else _NO_STEP, _VALUE_KINDS

    if size > 1:
        seen = []
        if snapshot.equal_replicas_step:
            seen.append(f"DDP's last seen equal at optimizer step {snapshot.equal_replicas_step:,}")
        elif any(entry.key == "replicas" for entry in run.last_attempts_findings):
            seen.append("DDP's were never seen equal")
        if snapshot.equal_check_same:
            seen.append(f"check_same's equal in {_count(snapshot.equal_check_same, 'comparison')}")
        equal = "; ".join(seen)
        yield "replicas", equal, "no DDP module or check_same was seen to agree", frozenset({"mismatch"})

    paces = [state.heartbeat.step_seconds for state in snapshot.states if state.heartbeat]
    if watched and watched.steps > 1:
        paces = [watched.latest_of(rank).seconds for rank in range(size)]
    known = list(filter(None, paces))
    pace = f"the last step took {duration(statistics.median(known))}" if known else ""
    yield "pace", pace, "too few steps were seen", PACE_KINDS

    usages = [state.usage for state in snapshot.states if state.usage]
    if usages:
        gpus = ", and the GPUs' memory and errors" if any(usage.gpu for usage in usages) else ""
        yield "resources", f"memory and disks{gpus}", "", frozenset({"resource"})

    keys = len(run.keys) - len(run.own_keys)
    yield "logged values", _count(keys, "key") if keys else "", "no metric was logged", _VALUE_KINDS


def _extent(ranks: int, world_size: int, steps: int) -> str:
    """Returns a phrase such as "on 2 of 8 ranks, over 4,000 optimizer steps", or "" if no rank had any."""
    if not ranks:
        return ""
    some = f"{ranks:,} of " if ranks < world_size else ""
    return f"on {some}{_count(world_size, 'rank')}, over {_count(steps, 'optimizer step')}"


def _count(count: int, noun: str) -> str:
    return f"{count:,} {terminal.plural(noun, count)}"
