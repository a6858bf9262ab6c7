"""MERGED: write a docstring."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator

from ranktrack._model.sources import without_sources
from ranktrack._model.text import printable

MAX_ALIKE = 20
MAX_FORMS = 1000

_PARTICULARS = re.compile(r"'[^']*'|\"[^\"]*\"|\S*[\d/_]\S*")

_unbuffered = False


class _Output(threading.local):
    is_uncaptured = False
    """Whether what this thread writes now is for the terminal only, through however many wrappers."""


output = _Output()


def say(message: str) -> None:
    """Print to stderr, past console capture. A closed or full stream is not the training's problem."""
    line = f"ranktrack: {printable(message)}\n"
    before = output.is_uncaptured
    with contextlib.suppress(Exception):
        try:
            output.is_uncaptured = True
            if _unbuffered:
                os.write(2, line.encode())
            else:
                sys.stderr.write(line)
                sys.stderr.flush()
        finally:
            output.is_uncaptured = before


def avoid_stream_locks() -> None:
    """From now on `say` bypasses `sys.stderr`, in which the main thread may have been stopped."""
    global _unbuffered
    _unbuffered = True


class Warnings:
    """Says each thing once, from any thread. `copy_to` lets the run's log have it too."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._said: dict[bool, dict[str, set[str]]] = {False: {}, True: {}}
        """The topics of each form. Messages that name no topic have their own room, and crowd none out."""
        self._copy: Callable[[str], None] = lambda line: None

    def copy_to(self, copy: Callable[[str], None]) -> None:
        self._copy = copy

    def __call__(self, message: str, topic: str | None = None) -> None:
        """Of the messages with the same `topic`, only the first is said.

        So are only the first few that differ in nothing but names and numbers.
        """
        message = without_sources(message)
        forms = self._said[topic is not None]
        topic = topic or message
        form = _PARTICULARS.sub("", topic[:200])
        if form not in forms and len(forms) >= MAX_FORMS:
            return
        alike = forms.setdefault(form, set())
        if topic not in alike and len(alike) < MAX_ALIKE:
            alike.add(topic)
            message += " (more warnings like this one are not shown)" * (len(alike) == MAX_ALIKE)
            say(message)
            with contextlib.suppress(Exception):
                self._copy(f"ranktrack: {message}")

    @contextlib.contextmanager
    def on_error(self, doing: str) -> Iterator[None]:
        """Turns an error of ours into a warning, so that the work after the block still gets done."""
        try:
            yield
        except Exception as error:
            if is_shortage(error):
                self.of_shortage(error)
            else:
                self(
                    f"internal error while {doing}: {error!r}. Training goes on, but the run may lack data",
                    "internal error",
                )

    def of_shortage(self, error: BaseException) -> None:
        self(
            f"this process is short of threads, file descriptors or memory ({error!r}): raise its limits. "
            "Training goes on, but the run may be stored late or in part",
            "shortage",
        )


def is_shortage(error: BaseException) -> bool:
    """Whether the process has run out of something that may be there again later."""
    shortages = errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN
    return isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno in shortages)
