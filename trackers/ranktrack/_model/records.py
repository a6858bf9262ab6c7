"""What a backend receives, and the protocol that it implements."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol, runtime_checkable

Status = Literal["running", "finished", "failed", "killed"]


class TrackerError(Exception):
    """Bad input, or a request that cannot be met. The message names the cause and the cure."""


@dataclass(frozen=True, kw_only=True, slots=True)
class RunInfo:
    """The run that a backend is asked to open, or to continue if it has this `id` already."""

    id: str
    name: str | None
    """None if the user chose none, so that the vendor's own setting can apply. Likewise `project`."""
    project: str | None
    tags: tuple[str, ...]
    time: float
    """When the run first started. All times are seconds since the Unix epoch."""
    dir: Path
    """The run folder. A backend may keep files in a sub-folder named after itself."""
    options: Mapping[str, Any] = field(repr=False)
    """The user's `options` for this backend. They may hold secrets."""
    warn: Callable[[str], None] = field(repr=False)
    """Tells the user something, once per distinct text."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Params:
    """Flat, masked hyperparameters: JSON scalars or lists. A key may come again with a new value."""

    values: Mapping[str, Any]
    time: float


@dataclass(frozen=True, kw_only=True, slots=True)
class Provenance:
    """Where the run came from: command, hosts, commit, versions. A key may come again."""

    values: Mapping[str, str]
    time: float


@dataclass(frozen=True, kw_only=True, slots=True)
class Point:
    """A metric value, reduced over all ranks. Steps may repeat and go back; values may be NaN or inf."""

    key: str
    step: int
    value: float
    time: float


@dataclass(frozen=True, kw_only=True, slots=True)
class Console:
    """Whole lines of output, each ending in a newline."""

    text: str
    stream: Literal["stdout", "stderr"]
    offset: int
    """UTF-8 bytes of console text before this record, by which a repeat can be recognised."""
    time: float


@dataclass(frozen=True, kw_only=True, slots=True)
class Artifact:
    """A file or folder. `name` is a relative POSIX path; `path` lasts until the record is confirmed."""

    name: str
    path: Path
    time: float


@dataclass(frozen=True, kw_only=True, slots=True)
class Image:
    """A picture; `path` is a PNG file."""

    key: str
    step: int
    path: Path
    time: float


@dataclass(frozen=True, kw_only=True, slots=True)
class Text:
    """A named piece of text. The same name again supersedes it."""

    name: str
    text: str
    time: float


Record = Params | Provenance | Point | Console | Artifact | Image | Text


@runtime_checkable
class Backend(Protocol):
    """A destination for runs. It never sees a rank or a tensor, and is called from one thread.

    A method that raises is called again later, so it may block and need not retry. Two members
    are optional: `destination(info) -> str`, which names the server or folder before `open` so
    that each gets its own saved position, and `url`, where the run can be seen after `open`.
    """

    def open(self, info: RunInfo) -> None:
        """Create the run, or continue it."""

    def write(self, records: Sequence[Record]) -> None:
        """Take records in order, and ignore kinds that are unknown.

        `TrackerError`, `ValueError` or `TypeError` means that one of them will never be accepted:
        they come again in smaller batches until it is found and skipped. A later `sync` or resume
        offers it again. `BrokenPipeError` means that all since the last confirmation is lost: it
        comes again, after another `open`.
        """

    def flush(self) -> bool | None:
        """Return once all that was written is safe, or return False if only `close` can tell."""

    def close(self, status: Status) -> None:
        """Deliver the rest and end the run. "running" lets go of a run that has more to come."""
