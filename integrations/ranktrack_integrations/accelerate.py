"""Tracks a loop that uses Accelerate."""

from __future__ import annotations

from typing import Any

from ranktrack import Tracker
from ranktrack_integrations._optional import needs
from ranktrack_integrations._scalars import scalars

with needs("accelerate"):
    from accelerate.tracking import GeneralTracker  # type: ignore[import-untyped]

__all__ = ["RanktrackTracker"]


class RanktrackTracker(GeneralTracker):  # type: ignore[misc]
    """For `Accelerator(log_with=...)`, on every rank.

    `accelerator.log` does nothing off rank 0. For a value over all ranks, call `tracker.log_metrics`.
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
        """`kwargs` are those of `Tracker.log_metrics`. Strings are logged as text."""
        texts = {key: value for key, value in values.items() if isinstance(value, str)}
        for name, text in texts.items():
            self.tracker.log_text(name, text)
        numbers = scalars({key: value for key, value in values.items() if key not in texts})
        self.tracker.log_metrics(numbers, step, **kwargs)

    def finish(self) -> None:
        self.tracker.finish()
