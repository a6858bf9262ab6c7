"""How a run's wall time divides into training, stalls, restarts and abandoned steps. It has no I/O."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise

from ranktrack._model.entries import FindingEntry

Span = tuple[float, float]
"""A beginning and an end, in seconds since the Unix epoch."""


def divided(
    whole: Span, attempts: Sequence[Span], findings: Iterable[FindingEntry], abandoned: Iterable[Span]
) -> dict[str, float]:
    """Each moment of `whole` counts once: as a restart, or else a stall, an abandoned step, or training."""
    spans = {
        "restarts": [(ended, began) for (_, ended), (began, _) in pairwise(attempts)],
        "stalls": [_span(entry, attempts, whole[1]) for entry in findings if entry.what == "stall"],
        "abandoned": abandoned,
        "training": [whole],
    }
    changes = [
        (min(max(time, whole[0]), whole[1]), part, change)
        for part, of_part in spans.items()
        for began, ended in of_part
        if began < ended  # the clocks of two hosts may disagree
        for time, change in ((began, 1), (ended, -1))
    ]
    seconds = dict.fromkeys(("training", "stalls", "restarts", "abandoned"), 0.0)
    before, under_way = whole[0], Counter[str]()
    for time, part, change in sorted(changes):
        if time > before:
            seconds[next(name for name in spans if under_way[name])] += time - before
        before = time
        under_way[part] += change
    return seconds


def _span(stall: FindingEntry, attempts: Sequence[Span], end: float) -> Span:
    """One that was never resolved lasts until the next attempt begins."""
    if stall.resolved:
        return stall.began, stall.time
    return stall.began, min((began for began, _ in attempts if began > stall.found), default=end)
