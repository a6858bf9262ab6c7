"""What a supervisor and an uploader say to each other.

The supervisor gives an `UploadTask`, and later commands, which end up in an `UploaderControl`. The uploader
answers with reports, which its `Reporter` words. Between processes, each report is one line of JSON.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ranktrack._delivery.cursors import CONSOLE, HISTOGRAM, Cursor, kind_of, name_of
from ranktrack._journal import attached
from ranktrack._journal.read import summary
from ranktrack._model.backend import Incompatible, KindRefused
from ranktrack._model.entries import Tagged
from ranktrack._model.records import Artifact, Image, Point, Record, Reference, Text, TrackerError
from ranktrack._model.secrets import process_masker
from ranktrack._model.text import cut, encodable
from ranktrack._runtime import timeouts
from ranktrack._runtime.threads import Wakeup
from ranktrack._runtime.warnings import is_shortage

_LONGEST_REPORT = 2000
"""The characters of a report that are kept. An error may quote a server's whole page."""
_MOST_DOUBLINGS = 9
"""A backoff has reached its longest wait by then, and further powers of two would only overflow."""
_PLURALS = {
    CONSOLE: "console output",
    HISTOGRAM: "histograms",
    "MetricDefinition": "definitions",
    "Params": "params",
    "Provenance": "provenance",
    "Media": "media",
    "Rows": "rows",
}
"""What messages call the kinds whose name does not just take an "s"."""


@dataclass(frozen=True)
class UploadTask:
    """Tells an uploader which run to deliver to which backend."""

    folder: Path
    """The folder of the process that asks: the run's own, or an attached part of it."""
    backend: str
    options: Mapping[str, Any]
    attempt: int | None
    """The offset at which the live attempt to follow begins. None delivers what is there now, for `sync`."""
    timeout: float
    """The seconds for which to go on without progress once the process that asked is gone."""
    cursor: Cursor | None = None
    """What an earlier uploader of this attempt had confirmed, in case that could not be saved."""

    @property
    def is_sync(self) -> bool:
        return self.attempt is None

    @property
    def run(self) -> Path:
        return attached.run_of(self.folder)

    @property
    def is_attached(self) -> bool:
        return self.run != self.folder

    @property
    def training_attempt(self) -> int | None:
        """It is `attempt` if that is an offset in the training's journal."""
        return None if self.is_attached else self.attempt

    def run_is_live(self) -> bool:
        """Returns whether the run folder shows that the training is writing the run."""
        return summary.writer_is_alive(summary.load(self.run), self.run)


class UploaderControl:
    """The commands that an uploader has been given. Any thread may give one, and each stays in force.

    They grow in urgency: `finish`, then `wrap_up`, then `stop`. A `sync` is finishing from its start.
    """

    def __init__(self, *, is_sync: bool) -> None:
        self.is_sync = is_sync
        self.is_finishing = is_sync
        self.is_wrapping_up = False
        self.is_stopping = False
        self.is_orphaned = False
        self._wakeup = Wakeup()

    @property
    def is_out_of_time(self) -> bool:
        """Whether the uploader may wait for nothing more."""
        return self.is_wrapping_up or self.is_stopping

    def finish(self) -> None:
        """Says that the run has ended, so the uploader reads the journal at once and retries sooner."""
        self.is_finishing = True
        self._wakeup.wake()

    def wrap_up(self) -> None:
        """Says that time is nearly up, so the uploader closes the run without what it would wait for."""
        self.is_wrapping_up = True
        self.finish()

    def stop(self) -> None:
        """Has the uploader save its cursor and leave, with the backend's run still open."""
        self.is_stopping = True
        self.finish()

    def orphan(self) -> None:
        """Says that the supervisor's process has died. A `sync` stops, and any other uploader finishes."""
        self.is_orphaned = True
        if self.is_sync:
            self.stop()
        else:
            self.finish()

    def sleep(self, seconds: float) -> None:
        """Sleeps until the time is up or a command comes. Only the uploader's thread may call it."""
        self._wakeup.sleep(seconds)


def wrap_up_time(seconds_left: float) -> float:
    """Returns how much of the time that is left is kept for closing the run: a third, up to a limit."""
    return min(seconds_left / 3, timeouts.UPLOADER_WRAP_UP)


def backoff(first: float, failures: int, *, is_finishing: bool) -> float:
    """Returns the seconds to wait after that many failures. They double, from `first` up to a limit."""
    longest = timeouts.UPLOADER_LONGEST_BACKOFF_AT_END if is_finishing else timeouts.UPLOADER_LONGEST_BACKOFF
    return min(first * 2.0 ** min(failures - 1, _MOST_DOUBLINGS), longest)


class Opened(Tagged, tag="opened", frozen=True):
    """The backend has opened the run, which can be seen at `url`."""

    url: str


class Remark(Tagged, tag="remark", frozen=True):
    """Something that the user should know, and that does not hold delivery up."""

    text: str
    topic: str | None = None
    """Only the first remark on a topic is shown."""


class Waiting(Tagged, tag="waiting", frozen=True):
    """Delivery pauses because of the service's limits. It is no failure."""

    text: str


class Trouble(Tagged, tag="trouble", frozen=True):
    """Why delivery is held up."""

    text: str
    is_shortage: bool = False
    """Whether the cause is that the training process lacks threads, descriptors or memory."""
    is_final: bool = False
    """Whether the uploader has stopped trying."""


class Handed(Tagged, tag="handed", frozen=True):
    """The backend has been handed this many bytes of the run's journals."""

    offset: int


class Confirmed(Tagged, tag="confirmed", frozen=True):
    """The backend has confirmed everything that this cursor says."""

    cursor: Cursor
    is_in_folder: bool
    """Whether the destination is inside the run folder, and so shares its fate."""


class GaveWay(Tagged, tag="gave way", frozen=True):
    """An attached process's uploader is about to stop, so that another can go on, as the training's."""


class Done(Tagged, tag="done", frozen=True):
    """The uploader has ended. `delivered` says whether the backend has the whole run."""

    delivered: bool


UserReport = Opened | Remark | Waiting | Trouble
"""The reports that are for the user."""
UploaderReport = UserReport | Handed | Confirmed | GaveWay | Done


class Reporter:
    """Words an uploader's reports, with secrets masked, and sends them. Any thread may call it."""

    def __init__(
        self, send: Callable[[UploaderReport], None], options: Mapping[str, Any], *, in_trainer: bool
    ) -> None:
        """Learns the secrets in the environment and the backend's `options`, which an error may quote."""
        self.send = send
        self._in_trainer = in_trainer
        self._last_remark = ""
        process_masker.learn({**os.environ, "options": options})

    def remark(self, text: str, topic: str | None = None) -> None:
        if text != self._last_remark:  # A refused key would be reported at every step.
            self._last_remark = text
            self.send(Remark(self.masked(text), topic and self.masked(topic)))

    def waiting(self, why: str, seconds: float) -> None:
        self.send(Waiting(self.masked(f"waiting {math.ceil(seconds)} s: {why.rstrip('. ')}")))

    def trouble(self, why: Exception | str, *, is_final: bool = False) -> None:
        if isinstance(why, str):
            self.send(Trouble(self.masked(why), is_final=is_final))
        else:
            self.send(Trouble(self.masked(explain(why)), self._in_trainer and is_shortage(why), is_final))

    def masked(self, text: str) -> str:
        """Returns the text without secrets, and short and plain enough for one line of JSON."""
        return encodable(cut(process_masker.text(text), _LONGEST_REPORT))


def explain(error: Exception) -> str:
    """Returns an error as part of a sentence. Its type is named unless its text was written for users."""
    text = str(error)
    if not (text and isinstance(error, TrackerError | OSError | Incompatible | KindRefused)):
        text = f"{type(error).__name__}: {text}"
    return text.rstrip(". ")


def plural(kind: str) -> str:
    """Returns what messages call the records of a kind."""
    return _PLURALS.get(kind, f"{kind.lower()}s")


def describe(record: Record) -> str:
    """Returns what messages call a record. It leaves out the step, so that one bad key is one warning."""
    kind = kind_of(record)
    if isinstance(record, Artifact | Text | Reference):
        return f"the {kind.lower()} {record.name!r}"
    if isinstance(record, Point | Image):
        return f"a {kind.lower()} of {record.key!r}"
    name = name_of(record)
    return f"{plural(kind)} of {name!r}" if name else f"a {kind.lower()} record"
