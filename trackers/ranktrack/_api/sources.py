"""What a tap logs through, so that its values stay apart from those of any other source."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ranktrack._api.protocol import Tracker


class WandbSource:
    """One W&B run's way into a tracker. Any thread may call it."""

    def __init__(self, tracker: Tracker, *, syncs_tensorboard: bool, is_beside_own_tracker: bool) -> None:
        self.tracker = tracker
        self._prefix = "wandb/" if is_beside_own_tracker else ""

    def key(self, name: str) -> str:
        """The key to give the tracker for what W&B calls `name`. It may be a pattern or a summary's key."""
        return self._prefix + name

    def log_row(self, numbers: Mapping[str, Any], step: int, *, is_counted: bool) -> None:
        """A finished row, by W&B's names. `is_counted` says that the script gave it no step."""
        self.tracker.log_metrics({self.key(name): value for name, value in numbers.items()}, step)

    def set_config(self, config: Mapping[str, Any]) -> None:
        """The whole config as it is now."""
        self.tracker.log_params(config, any_rank=True)


class WriterSource:
    """One `SummaryWriter`'s way into a tracker. Any thread may call it."""

    def __init__(self, tracker: Tracker, folder: str, *, is_beside_own_tracker: bool) -> None:
        """`folder` is the writer's, as an absolute path."""
        self.tracker = tracker
        self._prefix = "tensorboard/" if is_beside_own_tracker else ""

    def key(self, tag: str) -> str:
        """The key to give the tracker for this writer's `tag`."""
        return self._prefix + tag

    def rewind(self, step: int) -> None:
        """What this writer's earlier attempts logged beyond `step` is abandoned."""
        self.tracker.rewind(step)
