"""Reduced points on their way from the reducer to the journal."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ranktrack._model.arrays import Floats

Ranks = NDArray[np.int32]


class Block(NamedTuple):
    """The points of some keys at some steps, which ascend."""

    round: int
    """How many `all_reduce` calls came before."""
    lap: int
    """How often the keys had gone back to an earlier step in this round. It only orders points."""
    visit: int
    """Tells apart the points that a key has at one step in one round."""
    keys: tuple[str, ...]
    steps: Floats
    times: Floats
    """When each step's first value was logged."""
    values: Floats
    """A row for each step, and a column for each key."""
    whole: bool
    """If not, some rank may still add to these points."""
    ranks: Ranks | None = None
    """Two arrays like `values`: which rank logged the lowest value, and which the highest; -1 if unknown."""
