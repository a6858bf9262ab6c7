"""Gathers the numbers for the map of ranks against time. `_Clock` says what its times are."""

from __future__ import annotations

import bisect
import contextlib
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ranktrack._cli.render import terminal
from ranktrack._cli.report.facts import MOST_FINDINGS, suspects_of
from ranktrack._cli.runs import RunDetails
from ranktrack._journal import rank_curves, rank_history
from ranktrack._journal.rank_curves import MOST_WHOLE_RANKS, CurveFile, Values
from ranktrack._journal.read import series
from ranktrack._journal.read.attempts import RunAttempt
from ranktrack._model.arrays import Floats, Indexes
from ranktrack._model.entries import FindingEntry

_COLUMNS = 1000
_OPEN_END = 1e9
"""The last attempt counts as this long, since a step may be later than its last sign of life."""
_MOST_SUSPECTS = 16
_ODDEST = 4
"""A large job has rows for so many suspects, and for so many ranks that differed most in each quantity."""
_QUANTITY_OF_KIND = {"stall": "waiting", "straggler": "waiting", "slowdown": "seconds"}


class _Strip(NamedTuple):
    """Some columns of one quantity. The last three fields have an item for each value that is known."""

    starts: Floats
    ends: Floats
    median: Values
    ranks: Indexes
    columns: Indexes
    values: Values


class _Clock:
    """Counts the seconds since the run began, without the gaps between attempts, which may be days."""

    def __init__(self, attempts: Sequence[RunAttempt]) -> None:
        spans = [max(0.0, each.ended - each.started) for each in attempts]
        gap = sum(spans) / len(spans) / 50  # A sliver stays, to set the attempts apart.
        self._times = []
        self._seconds = []
        elapsed = 0.0
        for attempt, span in zip(attempts, [*spans[:-1], _OPEN_END], strict=True):
            self._times += [attempt.started, attempt.started + span]
            self._seconds += [elapsed, elapsed + span]
            elapsed += span + gap

    def __call__(self, times: float | Sequence[float] | Floats) -> Any:
        return np.round(np.interp(times, self._times, self._seconds), 4).tolist()


def rank_map(run: RunDetails) -> dict[str, Any] | None:
    """Returns the rows, their values and the marks, or None if there is nothing to draw."""
    strips: dict[str, list[_Strip]] = defaultdict(list)
    for quantity, strip in [*_step_strips(run), *_history_strips(run)]:
        if len(strip.values):
            strips[quantity].append(strip)
    world_size = max((attempt.world_size for attempt in run.attempts), default=0)
    if world_size == 1:  # It has nobody to wait for, and a lone value can be compared with nothing.
        strips.pop("waiting", None)
        strips = {name: each for name, each in strips.items() if len(each) > 1 or len(each[0].values) > 1}
    if not (strips and run.attempts):
        return None
    clock = _Clock(run.attempts)
    hosts = {rank: host for attempt in run.attempts for rank, host in attempt.hosts.items()}
    suspects = suspects_of(run)
    ranks = _chosen_ranks(run, strips, world_size, hosts)
    findings = [_finding(run, entry, clock) for entry in run.findings[:MOST_FINDINGS]]
    return {
        "worldSize": world_size,
        "hostCount": len(set(hosts.values())),
        "hasMoved": any(hosts[rank] != host for each in run.attempts for rank, host in each.hosts.items()),
        "duration": clock(max(run.attempts[-1].ended, *(each[-1].ends[-1] for each in strips.values()))),
        "rows": [
            {"rank": rank, "host": hosts.get(rank, ""), "isSuspect": rank in suspects} for rank in ranks
        ],
        "quantities": {quantity: _grid(each, ranks, clock) for quantity, each in strips.items()},
        "findings": findings,
        "attempts": [_attempt(attempt, clock) for attempt in run.attempts],
        "rewinds": [
            clock(span) for span in series.abandoned_spans(run.replay) if span[1] > run.attempts[0].started
        ],
    }


def _chosen_ranks(
    run: RunDetails, strips: dict[str, list[_Strip]], world_size: int, hosts: dict[int, str]
) -> list[int]:
    """Returns the ranks that get a row, grouped by host."""
    chosen = set(range(world_size))
    if world_size > MOST_WHOLE_RANKS:
        earlier = [rank for each in run.attempts[::-1] if each.cause for rank in each.cause.suspects]
        named = [rank for entry in run.findings for rank in entry.ranks]
        chosen = set(list(dict.fromkeys([*suspects_of(run), *earlier, *named]))[:_MOST_SUSPECTS])
        for of_quantity in strips.values():
            chosen.update(_oddest(of_quantity))
    first_of_host = {hosts.get(rank): rank for rank in sorted(chosen, reverse=True)}
    return sorted(chosen, key=lambda rank: (first_of_host[hosts.get(rank)], rank))


def _oddest(strips: Sequence[_Strip]) -> list[int]:
    """Ranks by the sum of squared distances from the median, which finds a spike and a lasting gap alike."""
    ranks = np.concatenate([strip.ranks for strip in strips])
    with np.errstate(invalid="ignore"):
        distances = np.concatenate([each.values.astype(float) - each.median[each.columns] for each in strips])
    sums = np.bincount(ranks, np.where(np.isnan(distances), 0, distances**2))
    return [rank for rank in np.argsort(-sums)[:_ODDEST].tolist() if sums[rank] > 0]


def _grid(strips: Sequence[_Strip], ranks: Sequence[int], clock: _Clock) -> dict[str, Any]:
    blocks = []
    for strip in strips:
        block = np.full((len(ranks), len(strip.ends)), np.nan, np.float32)
        for row, rank in enumerate(ranks):
            is_own = strip.ranks == rank
            block[row, strip.columns[is_own]] = strip.values[is_own]
        blocks.append(block)
    return {
        "starts": clock(np.concatenate([strip.starts for strip in strips])),
        "ends": clock(np.concatenate([strip.ends for strip in strips])),
        "median": _numbers(np.concatenate([strip.median for strip in strips])),
        "rows": list(map(_numbers, np.hstack(blocks))),
    }


def _numbers(values: Values) -> list[float | str | None]:
    return [
        None if math.isnan(each) else terminal.json_number(float(f"{each:.6g}")) for each in values.tolist()
    ]


def _step_strips(run: RunDetails) -> Iterator[tuple[str, _Strip]]:
    """Yields the loss and the step time of each attempt's busiest optimizer. Attempts share the columns."""
    sizes: dict[CurveFile, int] = {}
    for file in rank_curves.curve_files(run.folder):
        with contextlib.suppress(OSError):
            sizes[file] = file.path(run.folder).stat().st_size
    busiest = {file.began: file for file in sorted(sizes, key=lambda file: (sizes[file], -file.optimizer))}
    total = sum(sizes[file] for file in busiest.values()) or 1
    for file in sorted(busiest.values()):
        curves = file.read(run.folder, 1 + _COLUMNS * sizes[file] // total)
        known = np.flatnonzero(~np.isnan(curves.times))
        if not len(known):
            continue
        times = np.maximum.accumulate(curves.times[known])
        usual = np.median(np.diff(times)) if len(times) > 1 else 1.0
        # A point's time is the end of its first step, which for a single step is the end of the column.
        has_single_steps = curves.steps[-1] == len(curves.steps)
        edges = (
            np.append(times[0] - usual, times) if has_single_steps else np.append(times, times[-1] + usual)
        )
        for index, quantity in enumerate(rank_curves.QUANTITIES):
            values = curves.values[index][:, known]
            ranks, columns = np.nonzero(~np.isnan(values))
            median = curves.median[index, known]
            yield quantity, _Strip(edges[:-1], edges[1:], median, ranks, columns, values[ranks, columns])


def _history_strips(run: RunDetails) -> Iterator[tuple[str, _Strip]]:
    """Yields the waiting and the memory. A run from before those were kept still has its last states."""
    samples = rank_history.read_history(run.folder)
    if run.ranks and not samples:
        samples = [rank_history.sample_of(run.ranks.states, run.ranks.time)]
    if len(samples) > _COLUMNS:
        samples = rank_history.thinned(samples, _COLUMNS)
    if not (samples and run.attempts):
        return
    ends = np.array([sample.time for sample in samples])
    starts = np.maximum(np.append(0, ends[:-1]), [_attempt_at(run, end).started for end in ends])
    for index, quantity in enumerate(rank_history.QUANTITIES):
        readings = [sample.readings[index] for sample in samples]
        ranks = [np.frombuffer(reading.ranks, "<u4").astype(np.intp) for reading in readings]
        columns = np.arange(len(ranks)).repeat(list(map(len, ranks)))
        values = np.frombuffer(b"".join(reading.values for reading in readings), "<f4")
        median = np.array([reading.median for reading in readings], np.float32)
        yield quantity, _Strip(starts, ends, median, np.concatenate(ranks), columns, values)


def _attempt_at(run: RunDetails, time: float) -> RunAttempt:
    return run.attempts[max(0, bisect.bisect(run.attempts, time, key=lambda each: each.started) - 1)]


def _finding(run: RunDetails, entry: FindingEntry, clock: _Clock) -> dict[str, Any]:
    quantity = _QUANTITY_OF_KIND.get(entry.what, "loss")
    if entry.what == "resource":
        quantity = "gpu_memory" if "GPU" in entry.text else "host_memory"
    ended = entry.began if entry.what in ("spike", "nonfinite") else entry.found
    if entry.what in _QUANTITY_OF_KIND:  # These last until they are resolved.
        ended = entry.time if entry.resolved else _attempt_at(run, entry.found).ended
    return {
        "kind": entry.what,
        "ranks": entry.ranks[:1000],
        "quantity": quantity,
        "began": clock(entry.began),
        "ended": clock(ended),
    }


def _attempt(attempt: RunAttempt, clock: _Clock) -> dict[str, Any]:
    cause = attempt.cause
    return {
        "number": attempt.number,
        "started": clock(attempt.started),
        "cause": cause and {"time": clock(cause.cause.time), "reason": cause.reason, "ranks": cause.suspects},
    }
