"""A reference DDP trainer and its hooks. Each adapter for a framework is a module named after it."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ranktrack_integrations._trainer.checkpoints import Resume, SaveBest
    from ranktrack_integrations._trainer.hooks import (
        Diagnose,
        LogMetrics,
        LogParams,
        ShowProgress,
        default_hooks,
    )
    from ranktrack_integrations._trainer.launch import process_group
    from ranktrack_integrations._trainer.loop import Batch, Hook, State, fit
    from ranktrack_integrations._trainer.watch import WatchModel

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
        for part in ("loop", "hooks", "checkpoints", "launch", "watch"):
            if name in (found := vars(importlib.import_module(f"{__name__}._trainer.{part}"))):
                return found[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*globals(), *__all__]
