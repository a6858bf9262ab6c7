"""The launcher's way to the taps, which intercept what a script logs to W&B or to a `SummaryWriter`.

A tap imports its library, so its module is loaded only once the script has imported that library. The other
functions here pass an event on to the taps that are installed by then.
"""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType

from ranktrack_integrations._run.patching import after_import

_installed: dict[str, Callable[[], None]] = {}
"""The `flush` function of each installed tap, in the order in which the script imported the libraries."""


def install() -> None:
    """Arranges for each tap to be installed when the script imports its library."""
    after_import("wandb", _install_wandb)
    after_import("torch.utils.tensorboard.writer", _install_tensorboard)
    after_import("tensorboardX.writer", _install_tensorboard)


def note_group() -> None:
    """Lets a process that has just become a rank take over the W&B run of its parent."""
    if "wandb" in _installed:
        from ranktrack_integrations._run.wandb import tap

        tap.take_over_parents_run()


def flush() -> None:
    """Has the taps log what they hold back, since the script has ended."""
    for flush_tap in list(_installed.values()):
        flush_tap()


def _install_wandb(_: ModuleType) -> None:
    from ranktrack_integrations._run.wandb import tap

    tap.install()
    _installed["wandb"] = tap.flush


def _install_tensorboard(writer_module: ModuleType) -> None:
    from ranktrack_integrations._run import tensorboard, writer_log

    _installed["tensorboard"] = writer_log.flush_all
    tensorboard.install(writer_module)
