"""A reference DDP trainer and its hooks. Each adapter for a framework is a module named after it."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ranktrack_integrations._checkpoints import Resume, SaveBest
    from ranktrack_integrations._hooks import Diagnose, LogMetrics, LogParams, default_hooks
    from ranktrack_integrations._launch import process_group
    from ranktrack_integrations._progress import ShowProgress
    from ranktrack_integrations._trainer import Batch, Hook, State, fit
    from ranktrack_integrations._watch import WatchModel

__all__ = [
    "Batch",
    "Diagnose",
    "Hook",
    "LogMetrics",
    "LogParams",
    "Resume",
    "SaveBest",
    "ShowProgress",
    "State",
    "WatchModel",
    "default_hooks",
    "fit",
    "process_group",
]


def __getattr__(name: str) -> Any:
    """They import torch, which under `ranktrack run` must wait until the script has set its variables."""
    if name in __all__:
        for part in ("_trainer", "_hooks", "_checkpoints", "_launch", "_progress", "_watch"):
            if name in (found := vars(importlib.import_module(f"{__name__}.{part}"))):
                return found[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*globals(), *__all__]
