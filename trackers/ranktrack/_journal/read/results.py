"""The last and best values of one part of a run, in a form that adds up with those of other parts."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from ranktrack._journal.read import segments
from ranktrack._journal.read.replay import Replay
from ranktrack._model import cells
from ranktrack._model.best import guess_best
from ranktrack._model.entries import Best
from ranktrack._model.names import best_name, best_of


class BestValue(msgspec.Struct, frozen=True, array_like=True):
    side: Best
    value: float
    is_guessed: bool
    """Whether the side follows from the key's name, and not from `define_metric`."""


class Results(msgspec.Struct, frozen=True):
    """What one journal gives to its run's summary, under its own keys. The synopsis stores it."""

    keys: list[str]
    last: dict[str, tuple[int, float]]
    """Each metric's last step and value."""
    best: dict[str, BestValue]
    annotated: str
    """The summary values that were set, as JSON, which takes any text and any integer."""


def keys_of(replay: Replay) -> list[str]:
    """Returns the keys of all metrics and other records, which share one namespace."""
    return list(dict.fromkeys([*replay.metrics.keys, *replay.contents.record_keys()]))


def best_side(replay: Replay, key: str) -> Best | None:
    """Returns which of a metric's values is best: by `define_metric`, or else by its name."""
    guess = None if replay.metrics.counts_own_steps(key) else guess_best(key)
    return best_of(key, replay.contents.definitions) or guess


def results_of(replay: Replay) -> Results:
    last = replay.metrics.last()
    sides = {key: side for key in last if (side := best_side(replay, key))}
    totals = segments.totals(replay.pages(list(sides))) if sides else ()
    best = {}
    for (key, side), total in zip(sides.items(), totals, strict=True):
        is_guessed = not best_of(key, replay.contents.definitions)
        if not (math.isnan(total[side]) or (is_guessed and best_name(key) in last)):
            best[key] = BestValue(side, float(total[side]), is_guessed)
    return Results(keys_of(replay), dict(last), best, json.dumps(replay.contents.annotated))


def summary_of(
    parts: Iterable[tuple[Results, Mapping[str, str]]], *, with_guesses: bool = False
) -> dict[str, Any]:
    """Returns the summary of some parts, each of which comes with the names that its keys have in the run.

    Among the processes of one role, the last value is the one at the highest step.
    """
    last: dict[str, tuple[int, float]] = {}
    best: dict[str, float] = {}
    annotated = {}
    for results, names in parts:
        for key, (step, value) in results.last.items():
            name = names.get(key, key)
            if name not in last or step >= last[name][0]:
                last[name] = step, value
        for key, found in results.best.items():
            if with_guesses or not found.is_guessed:
                name = best_name(names.get(key, key))
                choose = min if found.side == "min" else max
                best[name] = choose(found.value, best.get(name, found.value))
        for key, cell in cells.restored(json.loads(results.annotated)).items():
            annotated[names.get(key, key)] = cell
    return {name: value for name, (_, value) in last.items()} | best | annotated
