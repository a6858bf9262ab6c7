"""A reference DDP trainer with its hooks, and the adapters for training frameworks.

    accelerate, ddpw, deepspeed, dmlcloud,   one adapter each, named after its framework
    lightning, ppe, transformers
    mnist                                    the command that trains on MNIST with the reference trainer
    _adapters/                               what the adapters share
    _trainer/                                the reference trainer, whose names are exported here
    _run/                                    the launcher behind `ranktrack run`

Use an adapter on every rank, with no `if rank == 0`. A value that the framework has already reduced is equal
on all ranks, so it arrives unchanged, sums included. One that is not a single number is skipped, with a
warning. No adapter calls `all_reduce`, except for `sync` in `ppe`, so your own call covers all since your
last.

Rank 0 copies checkpoints on the training thread, so one that several nodes write needs a shared file system.
`checkpoints="reference"` records only where they are, although the framework may delete them later, and
`checkpoints=False` leaves them out.

All but the launcher use only ranktrack's public API, and its table of launchers.
"""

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
    """Imports the trainer's names on first use.

    They import torch, which under `ranktrack run` must wait until the script has set its variables.
    """
    if name in __all__:
        for part in ("loop", "hooks", "checkpoints", "launch", "watch"):
            module = importlib.import_module(f"{__name__}._trainer.{part}")
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*globals(), *__all__]
