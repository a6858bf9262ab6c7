"""What an uploader tells the process that started it."""

from __future__ import annotations

from ranktrack._delivery.positions import Position
from ranktrack._model.entries import Tagged


class Opened(Tagged, tag="opened", frozen=True):
    url: str


class Notice(Tagged, tag="notice", frozen=True):
    """Something that the user should know, and that does not hold delivery up."""

    text: str


class Trouble(Tagged, tag="trouble", frozen=True):
    """Why delivery is held up."""

    text: str
    is_shortage: bool = False
    """Whether the cause is that the training process lacks threads, descriptors or memory."""


class Read(Tagged, tag="read", frozen=True):
    """The backend has been handed the journal up to `offset`."""

    offset: int


class Confirmed(Tagged, tag="confirmed", frozen=True):
    position: Position
    is_in_folder: bool
    """Whether the destination is inside the run folder, and so shares its fate."""


class Done(Tagged, tag="done", frozen=True):
    delivered: bool


News = Opened | Notice | Trouble
"""The reports that are for the user."""
Report = News | Read | Confirmed | Done
