"""What an uploader tells the process that started it."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ranktrack._delivery.cursors import Cursor
from ranktrack._model.backend import Incompatible, KindRefused
from ranktrack._model.entries import Tagged
from ranktrack._model.records import TrackerError
from ranktrack._model.secrets import process_masker
from ranktrack._model.text import cut, encodable
from ranktrack._runtime.warnings import is_shortage


class Opened(Tagged, tag="opened", frozen=True):
    url: str


class Remark(Tagged, tag="remark", frozen=True):
    """Something that the user should know, and that does not hold delivery up."""

    text: str
    topic: str | None = None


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
    """The backend has been handed the journal up to `offset`."""

    offset: int


class Confirmed(Tagged, tag="confirmed", frozen=True):
    position: Cursor
    is_in_folder: bool
    """Whether the destination is inside the run folder, and so shares its fate."""


class Done(Tagged, tag="done", frozen=True):
    delivered: bool


UserReport = Opened | Remark | Waiting | Trouble
"""The reports that are for the user."""
UploaderReport = UserReport | Handed | Confirmed | Done


class Reporter:
    """Words an uploader's reports, with secrets masked. Any thread may call it."""

    def __init__(
        self, send: Callable[[UploaderReport], None], options: Mapping[str, Any], *, in_trainer: bool
    ) -> None:
        self.send = send
        self._in_trainer = in_trainer
        self._last_remark = ""
        process_masker.learn({**os.environ, "options": options})

    def remark(self, text: str, topic: str | None = None) -> None:
        if text != self._last_remark:  # a refused key comes with every step
            self._last_remark = text
            self.send(Remark(self.masked(text), topic and self.masked(topic)))

    def waiting(self, why: str, seconds: float) -> None:
        self.send(Waiting(self.masked(f"waiting {math.ceil(seconds)} s: {why.rstrip('. ')}")))

    def trouble(self, why: Exception | str, *, is_final: bool = False) -> None:
        if isinstance(why, str):
            self.send(Trouble(self.masked(why), is_final=is_final))
        else:
            self.send(
                Trouble(self.masked(self.explain(why)), self._in_trainer and is_shortage(why), is_final)
            )

    @staticmethod
    def explain(error: Exception) -> str:
        speaks = isinstance(error, TrackerError | OSError | Incompatible | KindRefused) and str(error)
        return (speaks or f"{type(error).__name__}: {error}").rstrip(". ")

    def masked(self, text: str) -> str:
        return encodable(cut(process_masker.text(text), 2000))


@dataclass(frozen=True)
class UploadTask:
    folder: Path
    backend: str
    options: Mapping[str, Any]
    attempt: int | None
    """Where the live attempt to follow begins. None delivers what is there now, for `sync`."""
    patience: float
    """How long to go on without progress once the process that asked is gone."""
    position: Cursor | None = None
    """What an earlier uploader of this attempt had confirmed, in case it could not be saved."""


def wrap_up_time(seconds: float) -> float:
    """How much of the time that is left is kept for closing the run."""
    return min(seconds / 3, 10.0)
