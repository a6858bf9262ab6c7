"""What the journal holds. A rank sends the `Logged` kinds to rank 0 as they are.

The tag is the entry's "kind" in the journal, so tags and field names belong to the run folder's format.
Times are seconds since the Unix epoch.
"""

from __future__ import annotations

from typing import Any, Literal

import msgspec

from ranktrack._model.records import Status

Stream = Literal["stdout", "stderr"]


class Tagged(msgspec.Struct, tag_field="kind", frozen=True, gc=False):
    """The base of entries and messages. They hold no cycles, so the garbage collector may skip them."""


class ParamsEntry(Tagged, tag="params", frozen=True):
    values: dict[str, Any]
    time: float


class ProvenanceEntry(Tagged, tag="provenance", frozen=True):
    values: dict[str, str]
    time: float


class ConsoleEntry(Tagged, tag="console", frozen=True):
    stream: Stream
    text: str
    """Whole lines."""
    time: float


class TextEntry(Tagged, tag="text", frozen=True):
    name: str
    text: str
    time: float


class ArtifactEntry(Tagged, tag="artifact", frozen=True):
    name: str
    path: str
    """Relative to the run folder. On its way to the journal it may still be absolute, in a staging folder."""
    time: float


class ImageEntry(Tagged, tag="image", frozen=True):
    key: str
    step: int | None
    """None only on its way to the journal, which then gives it the key's next step."""
    path: str
    """As for an artifact."""
    time: float


class Cause(Tagged, tag="cause", frozen=True):
    """Why a rank ended, or, if `handled`, a signal that it may yet survive."""

    status: Status
    text: str
    time: float
    rank: int = 0
    handled: bool = False


Logged = ParamsEntry | ProvenanceEntry | ConsoleEntry | TextEntry | ArtifactEntry | ImageEntry | Cause
