"""The test for an outlier, as pure functions of the ranks' gaps.

An outlier is 1.5 times above or below the ranks' median, and well beyond the others' scatter, at nearly all
of 24 logged steps. In a running mean one bad batch lingers, so there it must be so for twice as long, and
must also vary several times as much from step to step as the others do.

A rank's *gap* is the share of the median by which its value differs. Above the median it is the logarithm of
the ratio instead, which tames heavy tails. Arrays of gaps have a row for each step and a column for each
rank, and may hold NaNs. The constants were chosen on simulated series, such as those of the tests.
"""

from __future__ import annotations

import math

import numpy as np

from ranktrack._model.arrays import Floats, Indexes, Mask

WINDOW = 24
"""So many logged steps are judged together."""
EXCEPTIONS = 2
"""Noise may hide a gap at so many steps of a window."""
FAR = math.log(1.5)
"""Healthy ranks with different data can have a smaller gap than this for a long time."""
_TIMES_SCATTER = 3
_TIMES_SMOOTH_SCATTER = 9
"""A gap must be so many times the usual rank's. It takes more in a running mean, whose steps are alike."""
_SMOOTH = 1.4
"""A running mean moves over so many times further in half a window than in a step."""
_NOISIER = 0.9
"""In a running mean, an outlier's typical change is larger than this share of the usual rank's changes."""

_NO_NOISE = 1e-12
"""A smaller change is a rounding error."""
_SAMPLED_RANKS = 127
"""So many ranks show what is usual as well as all do."""


def outliers(rows: Floats, medians: Floats, *, is_loss: bool) -> Indexes:
    """Returns the columns that are apart at the last of these steps. `medians` has an item for each."""
    is_above = _holds(rows[-WINDOW:] > FAR / 2)
    columns: Indexes = (is_above | _holds(rows[-WINDOW:] < -FAR / 2)).nonzero()[0]
    if not len(columns):
        return columns
    is_above = is_above[columns]
    gaps = rows[:, columns] * np.where(is_above, 1, -1)

    # The usual rank shows how far healthy ones scatter. In a tie, only the time before it can show that.
    count = rows.shape[1]
    is_tie = 2 * is_above.sum() >= count
    usual = rows[:, np.linspace(0, count - 1, min(count, _SAMPLED_RANKS)).astype(np.intp)]
    before = usual[: max(0, (gaps[:-WINDOW, 0] < FAR / 2).nonzero()[0].max(initial=0) - WINDOW // 2)]
    healthy = before if is_tie else usual
    if len(healthy) < WINDOW:
        return columns[:0]
    is_smooth = _is_smooth(healthy)
    steps = 2 * WINDOW if is_smooth else WINDOW
    scatter = np.fmax(_usual_size(healthy), _usual_size(healthy[-steps:]))
    least = np.maximum(FAR, scatter * (_TIMES_SMOOTH_SCATTER if is_smooth else _TIMES_SCATTER))
    level = median(gaps[-steps:].T)
    is_apart = (level > least) & _holds(gaps[-steps:] > least / 2) & (len(rows) >= steps)
    if is_smooth:
        # A value that is really ten times as high has ten times the noise. The echo of a bad batch has not.
        noise = median(_changes(rows[-steps:, columns], medians))
        usual_changes = np.sort(_changes(usual[-steps:], medians))
        large_change = _upper_median(usual_changes[:, int(_NOISIER * usual_changes.shape[1])])
        is_apart &= noise > large_change * np.maximum(1, np.exp(level) / 5)

    # Ranks with other jobs differ from the start. Then only a few, with a higher loss, are outliers.
    was_near = (abs(gaps[:-steps]) < FAR / 2).sum(0) >= WINDOW
    are_few = not is_tie and is_apart.sum() <= max(1, count // 4)
    found: Indexes = columns[is_apart & (was_near | (is_loss and are_few) & is_above)]
    return found


def _holds(conditions: Mask) -> Mask:
    """Returns whether each column is true at nearly every step."""
    holds: Mask = conditions.sum(0) >= len(conditions) - EXCEPTIONS
    return holds


def _is_smooth(rows: Floats) -> bool:
    """Returns whether these are the gaps of a running mean, whose changes add up, unlike a raw value's."""
    rows = rows[4:]  # A running mean's first values are all but raw.
    lag = WINDOW // 2
    in_one_step = mean(abs(np.diff(rows, axis=0)))
    ratio = _upper_median(mean(abs(rows[lag:] - rows[:-lag])) / in_one_step)
    return _upper_median(in_one_step) > _NO_NOISE and ratio > _SMOOTH


def _changes(rows: Floats, medians: Floats) -> Floats:
    """Returns a row for each column, with the sizes of its values' changes, apart from their trend."""
    values = (1 + shares(rows)) * medians[-len(rows) :, None]
    sizes: Floats = abs(np.diff(values, 3, axis=0)).T
    return sizes


def _usual_size(rows: Floats) -> float:
    return _upper_median(mean(abs(rows)))


def _upper_median(values: Floats) -> float:
    return -float(median(-values))


def gaps_of(values: Floats, medians: Floats) -> Floats:
    """Returns the gaps of these values. They are NaN at a step whose median is not positive."""
    ratios = values / np.where(medians > 0, medians, np.nan)[:, None]
    gaps: Floats = np.log(np.maximum(ratios, 1)) + np.minimum(ratios, 1) - 1
    return gaps


def shares(gaps: Floats) -> Floats:
    """Returns the shares of the median by which values with these gaps differ from it."""
    found: Floats = np.expm1(np.maximum(gaps, 0)) + np.minimum(gaps, 0)
    return found


def mean(values: Floats) -> Floats:
    """Returns the mean of each column, without its NaNs."""
    means: Floats = values.sum(0) / len(values)
    if np.isnan(means).any():
        is_there = ~np.isnan(values)
        means = np.where(is_there, values, 0).sum(0) / is_there.sum(0)
    return means


def median(values: Floats) -> Floats:
    """Returns the median along the last axis, without NaNs. Of two middle values, it is the lower.

    `np.nanmedian` is slow, warns, and first imports `numpy.ma`.
    """
    ordered = np.sort(values).reshape(-1, values.shape[-1])  # Sorting puts the NaNs last.
    counts = (~np.isnan(ordered)).sum(1)
    medians: Floats = ordered[np.arange(len(ordered)), (counts - 1) // 2]
    return medians.reshape(values.shape[:-1])
