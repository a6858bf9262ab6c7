"""Divides a run's wall time into training and the ways of losing it, and charges each loss to its cause.

Each attempt makes *claims* on stretches of time. A moment counts once, for the first of `PARTS` that claims
it, so the parts add up to the whole however the clocks of different hosts disagree.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ranktrack._journal.rank_curves import curve_files
from ranktrack._journal.read import series
from ranktrack._journal.read.attempts import RunAttempt
from ranktrack._journal.read.replay import Replay
from ranktrack._journal.read.segments import ATTEMPT, STEP, US
from ranktrack._model.arrays import Floats

PARTS = "paused", "stalls", "restarts", "startup", "abandoned", "training"
LOSSES = PARTS[1:-1]
_MOST_POINTS = 100_000
"""Of a longer series only the first point of each page is read, and the last one."""


class Claim(NamedTuple):
    part: str
    began: float
    ended: float
    attempt: int | None = None
    """The number of the attempt whose ending is charged with this time."""


class WallTime(NamedTuple):
    """Where a run's time went, in seconds."""

    seconds: dict[str, float]
    """The time in each of `PARTS`."""
    lost: dict[int, dict[str, float]]
    """For each attempt that failed or was killed, by its number, the time that this cost in each loss."""
    has_steps: bool = True
    """If no step was seen at all, start-up cannot be told from training."""

    @property
    def share(self) -> float | None:
        """The share of training in the time that was not paused."""
        total = sum(self.seconds.values()) - self.seconds["paused"]
        return self.seconds["training"] / total if total > 0 and self.has_steps else None


class _Progress(NamedTuple):
    """When one attempt trained, and how far it had come at which time."""

    began: float
    ended: float
    steps: Floats
    """These begin with the estimated step at `began`. They are empty if the logged steps do not ascend."""
    times: Floats
    is_observed: bool
    """Whether `began` and `ended` are those of the optimizer's steps, and no estimates."""


def wall_time(replay: Replay, attempts: Sequence[RunAttempt], start: float, end: float) -> WallTime:
    """Divides the time from `start` to `end`. A fork counts none of its parent's."""
    points = _points_by_attempt(replay)
    stepping = _optimizer_times(replay.folder, attempts)
    progress = [_progress(each, points.get(each.index), stepping.get(each.number)) for each in attempts]
    claims = list(_claims(attempts, progress, start, end))
    claims += _repeated_work(replay, attempts, progress)
    return divide(claims, start, end)._replace(has_steps=any(progress))


def divide(claims: Iterable[Claim], start: float, end: float) -> WallTime:
    """Gives each moment to the claim with the first part, or else to training."""
    claims = sorted([*claims, Claim("training", start, end)], key=lambda claim: PARTS.index(claim.part))
    edges = np.unique(np.clip([claim[1:3] for claim in claims], start, end))
    unclaimed = np.diff(edges)
    seconds = dict.fromkeys(PARTS, 0.0)
    lost: dict[int, dict[str, float]] = defaultdict(lambda: dict.fromkeys(LOSSES, 0.0))
    for claim in claims:
        stretch = slice(*edges.searchsorted(np.clip(claim[1:3], start, end)))
        taken = float(unclaimed[stretch].sum())
        unclaimed[stretch] = 0
        seconds[claim.part] += taken
        if claim.attempt is not None:
            lost[claim.attempt][claim.part] += taken
    return WallTime(seconds, dict(sorted(lost.items())))


def _claims(
    attempts: Sequence[RunAttempt], progress: Sequence[_Progress | None], start: float, end: float
) -> Iterator[Claim]:
    """Yields the claims for start-up, stalls, and the time between attempts."""
    charged = None
    for attempt, own, following in itertools.zip_longest(attempts, progress, attempts[1:]):
        until = attempt.ended if following else end
        began = attempt.started if attempt.number > 1 else start
        yield Claim("startup", began, own.began if own else until, charged)
        charged = _charged(attempt)
        for stall in (entry for entry in attempt.findings if entry.what == "stall"):
            if stall.resolved:
                yield Claim("stalls", stall.began, stall.time)
            else:
                yield Claim("stalls", stall.began, until, charged)
        if following and charged:
            yield Claim("restarts", own.ended if own else until, following.started, charged)
        elif following:
            yield Claim("paused", until, following.started)


def _charged(attempt: RunAttempt) -> int | None:
    """Returns the attempt's number, unless it has finished or a person has stopped it with Ctrl-C."""
    return attempt.number if attempt.cause and not attempt.was_interrupted else None


def _repeated_work(
    replay: Replay, attempts: Sequence[RunAttempt], progress: Sequence[_Progress | None]
) -> Iterator[Claim]:
    """Yields the time that earlier attempts had spent beyond the step from which a later one went on."""
    stored = replay.contents.attempts
    kept: list[_Progress] = []
    for before, own, following in zip(attempts, progress, progress[1:], strict=False):
        if own and len(own.steps):
            kept.append(own)
        # A rewind applies to all earlier attempts, so one that the next attempt shares is a later one's.
        rewound_to = stored[before.index].kept_to
        step: float | None = None if rewound_to == stored[before.index + 1].kept_to else rewound_to
        if step is None and kept and following and len(following.steps):
            has_gone_back = following.steps[1] <= kept[-1].steps[-2]
            if has_gone_back or (following.is_observed and _charged(before)):
                step = following.steps[0]
        # Of the claims on one moment the first wins, so work that is already abandoned is not charged again.
        while kept and step is not None:
            earlier = kept[-1]
            left_at = float(np.interp(step, earlier.steps, earlier.times))
            yield Claim("abandoned", left_at, earlier.ended, _charged(before))
            if earlier.steps[0] < step:
                break
            kept.pop()
    # A source's own rewind may also go back within an attempt.
    if any(attempt.cuts_of_keys for attempt in stored):
        yield from (Claim("abandoned", *span) for span in series.abandoned_spans(replay))


def _progress(
    attempt: RunAttempt, points: tuple[Floats, Floats, float] | None, stepping: tuple[float, float] | None
) -> _Progress | None:
    """Returns None for an attempt without a step.

    If no optimizer was seen, training is taken to reach one interval of logging beyond the first and the last
    point, so that a script which logs rarely is not charged for that.
    """
    nothing = np.empty(0)
    if points is None or len(points[0]) < 2:
        began, ended = stepping or (attempt.started, attempt.ended)
        return _Progress(began, ended, nothing, nothing, bool(stepping)) if points or stepping else None
    steps, times, stride = points
    seconds = float(np.median(np.diff(times))) / stride
    interval = float(np.median(np.diff(steps))) / stride
    began, ended = stepping or (times[0] - seconds, times[-1] + seconds)
    began = float(np.clip(began, attempt.started, max(attempt.started, times[0])))
    ended = float(max(ended if stepping else min(ended, attempt.ended), times[-1]))
    if seconds <= 0 or interval <= 0 or (np.diff(steps) < 0).any():
        return _Progress(began, ended, nothing, nothing, bool(stepping))
    first = steps[0] - interval * min(1, (times[0] - began) / seconds)
    last = steps[-1] + interval * min(1, (ended - times[-1]) / seconds)
    return _Progress(began, ended, np.r_[first, steps, last], np.r_[began, times, ended], bool(stepping))


def _points_by_attempt(replay: Replay) -> dict[int, tuple[Floats, Floats, float]]:
    """Returns, by each attempt's index, the steps and times of the key that has the most points.

    The third item is how many points lie from one of those that were read to the next.
    """
    keys = series.training_keys(replay)
    pages = replay.pages(keys, with_abandoned=True)
    if not len(pages):
        return {}
    counts = np.bincount(pages["key"], pages["count"])
    pages = pages[pages["key"] == counts.argmax()]
    if counts.max() <= _MOST_POINTS:
        batches = replay.batches([keys[counts.argmax()]], series.BATCH)
        rows = np.concatenate([points.rows[points.row_indexes][:, [ATTEMPT, STEP, US]] for points in batches])
    else:
        rows = np.column_stack([pages["first"][:, [ATTEMPT, STEP]], pages["first_us"]])
    found = {}
    for attempt in np.unique(rows[:, 0]).tolist():
        own = rows[rows[:, 0] == attempt]
        own_pages = pages[pages["first"][:, ATTEMPT] == attempt]
        count = own_pages["count"].sum()
        if count > len(own):
            own = np.vstack([own, [attempt, own_pages[-1]["last"][STEP], own_pages[-1]["last_us"]]])
        stride = max(1, count - 1) / max(1, len(own) - 1)
        found[attempt - 1] = own[:, 1].astype(float), own[:, 2] / 1e6, stride
    return found


def _optimizer_times(folder: Path, attempts: Sequence[RunAttempt]) -> dict[int, tuple[float, float]]:
    """Returns, by each attempt's number, when its first optimizer step began and when its last one ended."""
    found: dict[int, tuple[float, float]] = {}
    for file in curve_files(folder):
        with contextlib.suppress(OSError, ValueError):
            path = file.path(folder)
            size = file.row_type.itemsize
            first, second = np.fromfile(path, file.row_type, 2)["time"].tolist()
            (last,) = np.fromfile(path, file.row_type, 1, offset=(path.stat().st_size // size - 1) * size)[
                "time"
            ]
            number = sum(attempt.started <= second for attempt in attempts)
            began, ended = found.get(number, (math.inf, -math.inf))
            # A node's crash can leave zeros at the end. The first step is taken to be as long as the next.
            found[number] = min(began, first - (second - first)), max(ended, second, float(last))
    return found
