"""How one tracker works, once `_api/settings.py` has checked the arguments and the variables.

The launcher makes these before its script may load NumPy, so this module must not import that.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ranktrack._capture.console import ConsoleListener
from ranktrack._model.backend import Backend
from ranktrack._model.records import FindingKind
from ranktrack._model.run_config import RunConfig
from ranktrack._model.secrets import process_masker
from ranktrack._model.text import encodable

MAX_NOTES_LENGTH = 10_000
"""A run's notes are cut after this many characters."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A field without a docstring is the argument of `make_tracker` that has its name."""

    config: RunConfig
    """This is what the tracker asks of its run: the labels, the id, the params and the backends."""
    instances: Mapping[str, Backend]
    """These backends were given as objects. The others run in uploader processes."""
    mode: str
    root: Path
    """This folder holds one folder for each run."""
    console: str
    system_metrics: bool
    diagnose: bool
    finish_timeout: float
    """This is the time limit of a shutdown, in seconds."""
    command: Sequence[str]
    """The command line is kept as it was when the settings were read, since the program may change it."""
    cwd: Path
    """The working directory is kept for the same reason."""
    listener: ConsoleListener | None = None
    """The launcher's listener has kept the output from before the tracker was made."""
    abort_on: Mapping[FindingKind, float] = field(default_factory=dict)
    """A finding of one of these kinds ends the job, once it has lasted for that many seconds."""
    code: str = "local"
    defer: bool = False
    before_finish: Callable[[], object] | None = None


def masked_notes(notes: str | None) -> str | None:
    """Returns a run's notes as they are stored, whether they came with the settings or by `annotate`."""
    return notes and encodable(process_masker.text(notes, MAX_NOTES_LENGTH))
