"""How quickly a live run steps, and when it last did."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ranktrack._cli import terminal
from ranktrack._journal import recent
from ranktrack._journal.replay import Replay
from ranktrack._model.entries import StartEntry, Tables

_SECONDS = 30.0
_BYTES = 4 << 20


class StepRate(NamedTuple):
    step: int
    time: float
    """When that step was logged."""
    rate: float | None
    """Steps a second, once there are two."""

    def text(self, now: float) -> str:
        facts = [f"step {self.step}"]
        if self.rate:
            number = terminal.number(float(f"{max(self.rate, 1 / self.rate):.3g}"))
            facts.append(f"{number} steps/s" if self.rate >= 1 else f"{number} s/step")
        return ", ".join([*facts, f"last step {terminal.span(now - self.time)} ago"])


def of(replay: Replay) -> StepRate | None:
    """Over the last half minute of the last attempt, or its last two steps. None if it has no step yet.

    Each key may count its own steps, so the one that has come furthest is taken.
    """
    times: dict[str, dict[int, float]] = {}
    newest = 0.0
    for key, step, time in _steps(replay):
        newest = max(newest, time)
        of_key = times.setdefault(key, {})
        if newest - time > _SECONDS and len(of_key) > 1:
            break
        of_key.setdefault(step, time)
    if not times:
        return None
    leader = max(times.values(), key=lambda of_key: (max(of_key), len(of_key)))
    (step, time), *earlier = sorted(leader.items(), key=lambda pair: pair[::-1], reverse=True)
    first, began = min((pair for pair in earlier if pair[1] < time), default=(step, time))
    return StepRate(step, time, (step - first) / (time - began) if first < step else None)


def _steps(replay: Replay) -> Iterator[tuple[str, int, float]]:
    """The latest first. Of the keys that were logged together, one stands for all."""
    for entry, _ in recent.backwards(replay, _BYTES, with_points=True):
        if isinstance(entry, StartEntry):
            return
        if isinstance(entry, Tables):
            column, row = len(entry.keys), len(entry.steps)
            for *_, width, height in reversed(entry.shapes):
                column, row = column - width, row - height
                own = (
                    k for k in entry.keys[column : column + width] if not replay.metrics.counts_own_steps(k)
                )
                if key := next(own, None):
                    for index in reversed(range(row, row + height)):
                        yield key, entry.steps[index], entry.us[index] / 1e6
