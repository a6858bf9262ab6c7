"""How our own backends say why they cannot take something. `Backend` says what other errors mean."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from ranktrack._model.records import Record, RunInfo, Status


class Throttled(Exception):
    """The service asks for a pause. Nothing of this call was stored, and it is made again after `seconds`."""

    def __init__(self, message: str, seconds: float) -> None:
        super().__init__(message)
        self.seconds = seconds


class KindRefused(Exception):
    """Records of this call's kind cannot be stored for now, as with a quota. Other kinds still can.

    From `flush` or `close` it means that the console text since the last confirmation is not stored,
    and that the rest of the call has been done.
    """


class Incompatible(Exception):
    """No retry can help, as with an SDK of the wrong version. The message names the cure."""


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
