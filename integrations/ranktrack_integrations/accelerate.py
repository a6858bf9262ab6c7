"""Tracks a loop that uses Accelerate. Importing this module makes `log_with="ranktrack"` work.

With that name, which `"all"` does not include:

- `init_trackers` starts the run, and may be called on the main process alone. `end_training` finishes it.
- `init_kwargs={"ranktrack": ...}` holds `make_tracker`'s arguments, and only the main process reads it. To
  turn off tracking, the console, system metrics or diagnosis on all ranks, use the RANKTRACK_ variables.
- `accelerator.log` stores the mean over the ranks that call it, and stores strings as texts. For uneven
  batches, add `log_kwargs={"ranktrack": {"weight": len(y)}}`.
- `accelerator.get_tracker("ranktrack", unwrap=True)` is this rank's `Tracker`, on every rank.

No checkpoint is logged by itself. After `save_state`, call `wait_for_everyone` and then `log_artifact`.

Accelerate makes and calls trackers only on the main process, so four methods of `Accelerator` are wrapped to
give every other process a tracker that follows that run.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from ranktrack import Tracker, make_tracker
from ranktrack_integrations._adapters import needs, scalars
from ranktrack_integrations._run.patching import wrap

with needs("accelerate"):
    from accelerate import Accelerator, PartialState  # type: ignore[import-untyped]
    from accelerate.tracking import LOGGER_TYPE_TO_CLASS, GeneralTracker  # type: ignore[import-untyped]

__all__ = ["RanktrackTracker"]


class RanktrackTracker(GeneralTracker):  # type: ignore[misc]
    """Hands a tracker of yours to Accelerate: `Accelerator(log_with=RanktrackTracker(tracker))`, on every
    rank.

    Accelerate calls such an object only on rank 0. For a value over all ranks, call `tracker.log_metrics`.
    The project comes from `make_tracker`, and not from `init_trackers`.
    """

    name = "ranktrack"
    requires_logging_directory = False
    main_process_only = False

    def __init__(self, tracker: Tracker) -> None:
        self.tracker = tracker
        super().__init__()

    def store_init_configuration(self, values: dict[str, Any]) -> None:
        self.tracker.log_params(values)

    def log(self, values: dict[str, Any], step: int | None = None, **kwargs: Any) -> None:
        """Logs the numbers as metrics and the strings as texts.

        `kwargs` are those of `Tracker.log_metrics`.
        """
        texts = {key: value for key, value in values.items() if isinstance(value, str)}
        for name, text in texts.items():
            self.tracker.log_text(name, text)
        numbers = scalars({key: value for key, value in values.items() if key not in texts})
        self.tracker.log_metrics(numbers, step, **kwargs)

    def finish(self) -> None:
        self.tracker.finish()


class _MainProcessTracker(RanktrackTracker):
    """The tracker that `init_trackers` makes for `log_with="ranktrack"`, on the main process only."""

    def __init__(self, project_name: str, /, **settings: Any) -> None:
        # Deferred trackers pair up without knowing the project, which the other ranks are never told.
        defer = PartialState().num_processes > 1
        super().__init__(make_tracker(**{"project": project_name, **settings, "defer": defer}))
        if defer:
            self.tracker.start_run()


@functools.cache
def _follower() -> RanktrackTracker:
    """Returns the tracker of a process other than the main one. It is the same one until `end_training`."""
    return RanktrackTracker(make_tracker(defer=True))


def _follows(accelerator: Any) -> bool:
    """Whether this process needs a tracker that follows the main process's run."""
    return "ranktrack" in getattr(accelerator, "log_with", ()) and not accelerator.is_main_process


def _init(init: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    init(self, *args, **kwargs)
    if _follows(self):  # Many scripts call none of the other methods on this rank.
        _follower()


def _log(
    log: Callable[..., None], self: Any, values: Any, step: int | None = None, log_kwargs: Any = None
) -> None:
    if _follows(self):
        _follower().log(values, step, **(log_kwargs or {}).get("ranktrack", {}))
    log(self, values, step, log_kwargs or {})


def _get_tracker(get_tracker: Callable[..., Any], self: Any, name: str, unwrap: bool = False) -> Any:
    if name == "ranktrack" and _follows(self):
        return _follower().tracker if unwrap else _follower()
    return get_tracker(self, name, unwrap)


def _end_training(end_training: Callable[..., None], self: Any) -> None:
    if _follows(self):
        _follower().finish()
        _follower.cache_clear()
    end_training(self)


LOGGER_TYPE_TO_CLASS["ranktrack"] = _MainProcessTracker
# Accelerate has no hook for the other processes.
wrap(Accelerator, "__init__", _init)
wrap(Accelerator, "log", _log)
wrap(Accelerator, "get_tracker", _get_tracker)
wrap(Accelerator, "end_training", _end_training)
