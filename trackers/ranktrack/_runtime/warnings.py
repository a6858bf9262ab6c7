"""Tells the user of problems on stderr, without ever raising or flooding the terminal.

`say` prints one line. `Warnings` prints each line only once, and turns ranktrack's own errors into such
lines. Neither takes a lock, so any thread or signal handler may use them.
"""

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
"""Of the warnings that differ only in names and numbers, this many are shown."""
MAX_FORMS = 1000
"""This many kinds of warning are remembered, so that memory stays bounded. Further kinds are not shown."""

_FORM_LENGTH = 200  # Only this many characters decide whether two warnings are alike.
_NAMES_AND_NUMBERS = re.compile(r"'[^']*'|\"[^\"]*\"|\S*[\d/_]\S*")
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN)


class _Output(threading.local):
    is_uncaptured = False
    """Whether what this thread writes now is for the terminal only, so that console capture must skip it."""


output = _Output()
_avoids_stream_locks = False


def say(message: str) -> None:
    """Prints a line to stderr, past console capture. A closed or full stream raises nothing."""
    line = f"ranktrack: {printable(message)}\n"
    was_uncaptured = output.is_uncaptured
    with contextlib.suppress(Exception):
        try:
            output.is_uncaptured = True
            if _avoids_stream_locks:
                os.write(2, line.encode())
            else:
                sys.stderr.write(line)
                sys.stderr.flush()
        finally:
            output.is_uncaptured = was_uncaptured


def avoid_stream_locks() -> None:
    """Makes `say` bypass `sys.stderr` from now on, since a signal may have stopped the main thread in it."""
    global _avoids_stream_locks
    _avoids_stream_locks = True


class Warnings:
    """A function that prints each warning once. Each tracker has its own, and any thread may call it."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Forgets what was said, and stops copying."""
        # Both map a form, which is a topic without its names and numbers, to the topics that were said.
        # They are kept apart so that a flood of warnings without a topic cannot silence those that have one.
        self._said_with_topic: dict[str, set[str]] = {}
        self._said_without_topic: dict[str, set[str]] = {}
        self._copy: Callable[[str], None] | None = None

    def copy_to(self, copy: Callable[[str], None]) -> None:
        """Passes each line that is printed to `copy` too, as for the run's log."""
        self._copy = copy

    def __call__(self, message: str, topic: str | None = None) -> None:
        """Prints `message`, unless one with the same `topic` was printed. The default topic is the message.

        Of the topics that differ in nothing but names and numbers, only the first few are printed.
        """
        message = without_sources(message)
        said = self._said_without_topic if topic is None else self._said_with_topic
        topic = topic or message
        form = _NAMES_AND_NUMBERS.sub("", topic[:_FORM_LENGTH])
        if form not in said and len(said) >= MAX_FORMS:
            return
        alike = said.setdefault(form, set())
        if topic in alike or len(alike) >= MAX_ALIKE:
            return
        alike.add(topic)
        if len(alike) == MAX_ALIKE:
            message += " (more warnings like this one are not shown)"
        say(message)
        if self._copy:
            with contextlib.suppress(Exception):
                self._copy(f"ranktrack: {message}")

    @contextlib.contextmanager
    def on_error(self, doing: str) -> Iterator[None]:
        """Turns an error in the block into a warning, so that the work after the block still gets done."""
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
        """Warns that the process has run out of threads, file descriptors or memory."""
        self(
            f"this process is short of threads, file descriptors or memory ({error!r}): raise its limits. "
            "Training goes on, but the run may be stored late or in part",
            "shortage",
        )


def is_shortage(error: BaseException) -> bool:
    """Returns whether the process has run out of something that may be there again later."""
    return isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno in _SHORTAGES)
