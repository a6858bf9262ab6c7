"""MERGED: write a docstring."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ranktrack._capture.console import ConsoleListener
from ranktrack._model.backend import Backend
from ranktrack._model.run_config import RunConfig


@dataclass(frozen=True, kw_only=True)
class Settings:
    """How a tracker works. What it asks of its run is in `config`."""

    config: RunConfig
    instances: Mapping[str, Backend]
    """The backends that were given as objects, by name. The others run in uploader processes."""
    mode: str
    root: Path
    console: str
    system_metrics: bool
    diagnose: bool
    finish_timeout: float
    command: Sequence[str]
    """Like `cwd`, it is from when the settings were read, since the program may change it."""
    cwd: Path
    listener: ConsoleListener | None = None
    """It has kept the output from before the tracker was made."""
    defer: bool = False
    before_finish: Callable[[], object] | None = None
