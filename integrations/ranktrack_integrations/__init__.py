"""A reference DDP trainer and its hooks. Each adapter for a framework is a module named after it."""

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
