"""Tells the user what could not be carried over, and keeps our errors from ending the training."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator

from ranktrack._model.sources import without_sources

_reported: set[str] = set()


def report(text: str, topic: str | None = None) -> None:
    """Once for each topic. It goes to stderr, and so into the run's log."""
    if (topic := topic or text) not in _reported:
        _reported.add(topic)
        line = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in without_sources(text))
        with contextlib.suppress(Exception):
            sys.stderr.write(f"ranktrack: {line}\n")


@contextlib.contextmanager
def reporting(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        report(f"{what} is not carried over: {str(error) or type(error).__name__}", what)
