"""The test for an outlier, as pure functions of the ranks' gaps.

An outlier is 1.5 times above or below the ranks' median, and well beyond the others' scatter, throughout a
window of 24 logged steps. One bad batch lingers in a running mean, so there a gap does not count if it came
in a jump or is fading, and counts early if it widens at every step.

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
_TIMES_SMOOTH_SCATTER = 6
"""A gap must be so many times the usual rank's. It takes more in a running mean, whose steps are alike."""
_WIDENING = 4
"""A gap that widens must do so by so many times the usual rank's change in a step."""
_SMOOTH = 1.6
_SMOOTH_AT_FIRST = 1.3
"""A running mean moves so many times further in half a window than in a step. Few steps leave more doubt."""
_TIMES_JUMP = 2.5
"""A gap must still be far without its largest jump, taken so many times."""
_FADING = 0.5
"""A gap is fading if it usually shrinks by this share of the size of its changes."""
_NOISIER = 2.5
_ECHO_MARGIN = 4
"""A loss that is really higher is noisier too. If a rank's is not, it needs so many times the margins."""
_NO_NOISE = 1e-12
"""A smaller change is a rounding error."""
_SAMPLED_RANKS = 127
"""So many ranks show what is usual as well as all do."""


def outliers(rows: Floats, medians: Floats, mean_gaps: Floats, jumps: Floats) -> Indexes:
    """Returns the columns that are apart in the window with which these gaps end.

    `medians` has an item for each row. The other two have each column's mean in the window, and its largest
    jump on its way there.
    """
    window = rows[-WINDOW:]
    sides = np.sign(mean_gaps)
    gaps = window * sides
    is_candidate = _holds(gaps > FAR / 2) | _holds(gaps[1:] > gaps[:-1])
    columns: Indexes = is_candidate.nonzero()[0]
    if not len(columns):
        return columns
    sides = sides[columns]
    gaps = gaps[:, columns]
    moves = np.diff(gaps, axis=0)
    level = median(gaps.T)
    drift = median(moves.T)

    # The usual rank shows how far healthy ones scatter and move. In a tie, only the past can show that.
    count = rows.shape[1]
    is_tie = count == 2 or 2 * (level > FAR).sum() >= count
    sample = rows[:, np.linspace(0, count - 1, min(count, _SAMPLED_RANKS)).astype(np.intp)]
    end = len(rows) - WINDOW
    if is_tie:
        end = (abs(rows[:end, columns[level.argmax()]]) < FAR / 2).nonzero()[0].max(initial=0)
    past = sample[: max(0, end - WINDOW // 2)]
    usual = past if is_tie else sample
    scatter = np.fmax(_usual_size(past), _usual_size(usual[-WINDOW:]))
    jitter = max(_usual_size(np.diff(usual[-WINDOW:], axis=0)), _NO_NOISE)

    least = np.maximum(FAR, _TIMES_SCATTER * scatter)
    is_apart = (level > least) & _holds(gaps > least / 2)
    is_apart &= (sides > 0) | (jitter > _NO_NOISE)  # A flag that is 0 on one rank is no loss.
    if is_apart.any() and _is_smooth(usual):
        is_noisier = _noise(window[:, columns], medians) > _NOISIER * _upper_median(_noise(sample, medians))
        margin = np.where(is_noisier, 1, _ECHO_MARGIN)
        # A few running means can stay close to each other by chance, and so understate the scatter.
        is_apart &= level > _TIMES_SMOOTH_SCATTER * margin * scatter * (1 + 1 / max(1, count - 2))
        is_apart &= abs(shares(level * sides)) - _TIMES_JUMP * margin * jumps[columns] > FAR
        is_apart &= -drift * margin <= _FADING * median(abs(moves).T) + _NO_NOISE

    # A mean over many steps moves slowly. Its scatter over its jitter tells how many, and so where it heads.
    heading = gaps[-1] + drift * (scatter / jitter) ** 2
    is_gradual = abs(shares(gaps[-1] * sides)) > _TIMES_JUMP * _ECHO_MARGIN * jumps[columns]
    is_apart |= _holds(moves > 0) & is_gradual & (drift > _WIDENING * jitter) & (heading > FAR)

    # Ranks with other jobs differ from the start. Then only a few, with a higher loss, are outliers.
    was_near = (abs(rows[: len(past), columns]) < FAR / 2).sum(0) >= WINDOW
    are_few = not is_tie and is_apart.sum() <= max(1, count // 4)
    found: Indexes = columns[is_apart & (was_near | (are_few & (sides > 0)))]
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
    least = _SMOOTH if len(rows) > 2 * WINDOW else _SMOOTH_AT_FIRST
    return _upper_median(in_one_step) > _NO_NOISE and ratio > least


def _noise(rows: Floats, medians: Floats) -> Floats:
    """Returns how much each column's values vary from step to step in the window, apart from their trend."""
    values = (1 + shares(rows[-WINDOW:])) * medians[-WINDOW:, None]
    return median(abs(np.diff(values, 2, axis=0)).T)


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
