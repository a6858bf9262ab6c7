"""The evidence from inside the training loop: what each rank saw in each optimizer step.

It needs no call by the script. It is no metric, and backends do not get it. `_worker/training/` gathers it,
and `_diagnosis/rules/training/` judges it.
"""

from __future__ import annotations

from ranktrack._model.entries import Tagged

# These are the fields of a row of `OptimizerSteps`.
OPTIMIZER = 0
"""A rank numbers its optimizers from 0, in the order of their first steps. It reports 16 in each run."""
STEP = 1
"""Each optimizer's steps count from 1, across a tracker's runs. One that a scaler skips counts too."""
TIME = 2
"""The step ended at this Unix time."""
SECONDS = 3
"""So many seconds have passed since that optimizer's previous step. It is NaN at the first."""
LOGGED_STEP = 4
"""This is the step at which the rank had last logged by then. It is NaN if the rank has logged nothing."""
BACKWARDS = 5
"""The rank has made so many backward passes since the previous step of any optimizer.

Passes inside another do not count, and of those that a step's closure makes, only the first.
"""
HAS_LOSS = 6
LOSS = 7
"""This is the sum of the scalars that those passes began from, without a scaler's factor.

It counts only if `HAS_LOSS` is 1. The first stages of a pipeline have none.
"""
HAS_GRADIENT = 8
GRADIENT = 9
"""This is the norm of the rank's own gradient of one early parameter, before it is reduced.

It is summed over the passes, is free of a scaler's factor, and counts only if `HAS_GRADIENT` is 1. The
parameter stays the same, but ranks whose graphs differ may have chosen different ones.
"""
IS_SCALED = 10
"""It is 1 if a loss scaler guards the step, so that a gradient may overflow as a matter of routine."""
IS_STAGE = 11
OUTPUT = 12
INCOMING = 13
"""`IS_STAGE` is 1 if passes began from tensors with given gradients, as in a pipeline's early stages.

The other two then have the size of those tensors, and of the gradients that the next stage has sent.
"""
COLLECTIVES = 14
"""The rank had queued so many collectives in the default group by the end of the step, or else it is NaN."""
LEARNING_RATE = 15
"""This is that of the optimizer's first group, or NaN if it is no plain number."""
FIELDS = range(LEARNING_RATE + 1)


class OptimizerSteps(Tagged, frozen=True):
    """A rank's latest optimizer steps, in order, as rows of float64 with the `FIELDS`."""

    rows: bytes
