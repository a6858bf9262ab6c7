"""python -m benchmarks.curves HEALTHY SPIKE: measures the test for spikes and divergence on real curves.

HEALTHY is gzipped JSON, `{name: [loss at each step]}`. SPIKE is a CSV of one real spike, with the columns
`step` and `loss`. Faults are put into the healthy curves at random places:

- A spike has the real one's shape. Its peak is 2 to 10 times the loss, where the real one's is 2.3 times.
  It counts if it is found by its peak, and has had an alert 50 steps later.
- A divergence takes 100 to 1,000 steps to reach 2 to 4 times the loss, linearly or exponentially, and then
  stays there. It counts if it has had an alert 100 steps after that.

Two plain rules stand beside ours. Each compares a value with the 100 before it, and counts from step 100 on.
"""

from __future__ import annotations

import argparse
import csv
import gzip
import json
import math
import random
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ranktrack._diagnosis.rules.levels import Curve
from ranktrack._model.arrays import Floats, Mask

_WINDOW = 100
_TRIALS = 100


class Event(NamedTuple):
    """When a rule found something, when it alerted, and whether it called that a divergence."""

    found: int
    alerted: float
    may_be_divergence: bool = True


Rule = Callable[[Floats], list[Event]]


def ranktrack(losses: Floats) -> list[Event]:
    curve = Curve(is_loss=True, may_be_smoothed=True)
    events: dict[object, Event] = {}
    for step, loss in enumerate(losses.tolist()):
        rise = curve.add(loss, (step, step, step))
        if rise:
            event = events.get(rise.began, Event(step, math.inf))
            alerted = min(event.alerted, step if rise.is_fault else math.inf)
            events[rise.began] = Event(event.found, alerted, rise.has_diverged)
    return list(events.values())


def five_fold(losses: Floats) -> list[Event]:
    """Alerts at 5 times the lowest that the mean of the window has been."""
    best = np.minimum.accumulate(sliding_window_view(losses[:-1], _WINDOW).mean(1))
    return _events(losses[_WINDOW:] > 5 * best)


def seven_sigma(losses: Floats) -> list[Event]:
    """Alerts at 7 standard deviations above the mean of the window."""
    windows = sliding_window_view(losses[:-1], _WINDOW)
    return _events(losses[_WINDOW:] > windows.mean(1) + 7 * windows.std(1))


def _events(is_high: Mask) -> list[Event]:
    """Makes one event of each run of high values."""
    steps = np.flatnonzero(is_high & ~np.append(False, is_high[:-1])) + _WINDOW
    return [Event(step, step) for step in steps.tolist()]


def read_shape(path: Path) -> Floats:
    """Returns each step's excess over the first loss, as a share of the peak's. It interpolates gaps."""
    rows = list(csv.DictReader(path.read_text().splitlines()))
    steps = [int(row["step"]) for row in rows]
    losses = np.interp(range(steps[0], steps[-1] + 1), steps, [float(row["loss"]) for row in rows])
    shape: Floats = (losses - losses[0]) / (losses.max() - losses[0])
    return shape


def finds_spike(rule: Rule, losses: Floats, shape: Floats, dice: random.Random) -> bool:
    start = dice.randrange(2 * _WINDOW, len(losses) - _WINDOW)
    peak = start + int(shape.argmax())
    faulty = losses[: peak + 51].copy()
    faulty[start : start + len(shape)] *= 1 + (2 * 5 ** dice.random() - 1) * shape
    return any(start <= event.found <= peak and event.alerted < math.inf for event in rule(faulty))


def finds_divergence(rule: Rule, losses: Floats, dice: random.Random) -> bool:
    length = round(100 * 10 ** dice.random())
    start = dice.randrange(2 * _WINDOW, len(losses) - length - _WINDOW)
    size = 2 * 2 ** dice.random()
    progress = np.clip((np.arange(start + length + _WINDOW) - start) / length, 0, 1)
    factors = dice.choice([size**progress, 1 + (size - 1) * progress])
    healthy = losses[: len(factors)]
    # An alert that the healthy curve raises too is luck.
    lucky = {event.found for event in rule(healthy) if event.alerted < math.inf}
    events = [event for event in rule(healthy * factors) if event.found not in lucky]
    return any(start <= event.alerted < math.inf and event.may_be_divergence for event in events)


def measure(rule: Rule, curves: list[Floats], shape: Floats, seed: int) -> tuple[int, int, int]:
    """Returns the false alarms, and the spikes and the divergences that were found."""
    dice = random.Random(seed)
    return (
        sum(event.alerted < math.inf for losses in curves for event in rule(losses)),
        sum(finds_spike(rule, dice.choice(curves), shape, dice) for _ in range(_TRIALS)),
        sum(finds_divergence(rule, dice.choice(curves), dice) for _ in range(_TRIALS)),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("healthy", type=Path)
    parser.add_argument("spike", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--half", type=int, choices=(0, 1), help="take every other curve, from this one on")
    arguments = parser.parse_args()
    curves = list(map(np.array, json.loads(gzip.decompress(arguments.healthy.read_bytes())).values()))
    if arguments.half is not None:
        curves = curves[arguments.half :: 2]
    shape = read_shape(arguments.spike)

    print(f"{len(curves)} curves of {sum(map(len, curves)):,} steps, seed {arguments.seed}\n")
    print(f"| Rule | False alarms | Spikes of {_TRIALS} | Divergences of {_TRIALS} |\n|---|---|---|---|")
    results = {
        rule: measure(rule, curves, shape, arguments.seed) for rule in (ranktrack, five_fold, seven_sigma)
    }
    for rule, figures in results.items():
        print(f"| {rule.__name__} | {' | '.join(map(str, figures))} |")
    false_alarms, *found = results[ranktrack]
    sys.exit(false_alarms > 0 or min(found) < 0.95 * _TRIALS)


if __name__ == "__main__":
    main()
