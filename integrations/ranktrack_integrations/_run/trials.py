"""The runs that a script starts by `wandb.init`, and the rule for which of them an error fails.

A run that the script has finished keeps the status that `finish` gave it, unless the error that ends the
process was already on its way when `finish` was called, as in a `finally` block. The error was then raised
during that run, and fails it even if other runs have followed, as they do in a Hydra multirun.

This module observes which error was on its way during which run. `ending` acts on that.
"""

from __future__ import annotations

import dataclasses
import sys
import uuid
from typing import Any, Literal

Labels = dict[str, Any]
"""The arguments of `start_run_config`: those of `Tracker.start_run`, the params, and an id from outside."""

FinishStatus = Literal["finished", "failed"]

# An exception gets a mark instead of being kept, since its traceback holds on to every local variable, such
# as a model on a GPU. The mark is a plain string, so the exception can still be pickled.
_MARK = "_ranktrack_trial"
_trials_by_mark: dict[str, Trial] = {}


@dataclasses.dataclass
class Trial:
    """What the launcher remembers of one run that the script has started."""

    labels: Labels
    status: FinishStatus | None = None
    """The status that the script's `finish` gave the run. It is None while the script is using the run."""
    run_id: str | None = None
    """The run's id, which is noted when the run ends."""

    def labels_to_continue(self) -> Labels:
        """Returns the labels that start another attempt of this run."""
        return labels_to_continue(self.labels, self.run_id)


def labels_to_continue(labels: Labels, run_id: str | None) -> Labels:
    """Returns the labels that start another attempt of the run that `labels` have started."""
    return labels | {
        "run_id": None if labels.get("attach") else run_id,
        "outer_id": None,
        "fork": None,
        "params": None,
    }


def note_start() -> None:
    """Marks the error that this thread is handling as older than the run that is starting."""
    error = sys.exc_info()[1]
    if error is not None:
        vars(error).setdefault(_MARK, None)


def note_finish(trial: Trial) -> None:
    """Marks the error that this thread is handling as raised during `trial`, unless it is older."""
    error = sys.exc_info()[1]
    if error is not None and _MARK not in vars(error):
        mark = uuid.uuid4().hex
        vars(error)[_MARK] = mark
        _trials_by_mark[mark] = trial


def trial_that_raised(error: BaseException | None) -> Trial | None:
    """Returns the finished run during which `error` was raised, if that was observed.

    The errors that led to `error` count too, since a program may print an error and then call `sys.exit(1)`.
    """
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        trial = _trials_by_mark.get(vars(error).get(_MARK, ""))
        if trial:
            return trial
        error = error.__cause__ or error.__context__
    return None
