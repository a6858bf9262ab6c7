"""Puts the launcher's functions in the place of a library's, without letting their errors end the training.

`wrap` and `after_import` install a hook. `report` and `reporting` tell the user what a hook could not carry
over into the run.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Any

import wrapt

from ranktrack._model.sources import without_sources

_LAUNCHER_FOLDER = str(Path(__file__).parent)


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replaces `owner.name` by a function that calls `wrapper` with the original and then the arguments.

    Unlike wrapt's wrappers, the new function can be pickled, as the original could.
    """
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        try:
            return wrapper(original, *args, **kwargs)
        except BaseException as error:
            error.__traceback__ = without_launcher(error.__traceback__)
            raise

    if inspect.ismodule(owner):  # Pickle finds a function by these two names.
        wrapped.__module__ = owner.__name__
        wrapped.__qualname__ = name
    setattr(owner, name, wrapped)


def without_launcher(trace: TracebackType | None) -> TracebackType | None:
    """Returns the traceback without the launcher's leading frames, which `python` would not show."""
    while trace and trace.tb_frame.f_code.co_filename.startswith(_LAUNCHER_FOLDER):
        trace = trace.tb_next
    return trace


def after_import(name: str, patch: Callable[[ModuleType], object]) -> None:
    """Calls `patch` with the module `name` once that has been imported, or at once if it already has."""

    def hook(module: ModuleType) -> None:
        with reporting(f"what the script does with {name}"):
            patch(module)

    wrapt.register_post_import_hook(hook, name)


_reported: set[str] = set()


def report(text: str, topic: str | None = None) -> None:
    """Tells the user `text`, once for each topic.

    It writes to the script's stderr, so the line also gets into the run's console. The tracker's `Warnings`
    cannot do that here: they bypass the capture and need a tracker, which a child may not have.
    """
    topic = topic or text
    if topic in _reported:
        return
    _reported.add(topic)
    line = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in without_sources(text))
    with contextlib.suppress(Exception):  # The script may have closed its stderr.
        sys.stderr.write(f"ranktrack: {line}\n")


@contextlib.contextmanager
def reporting(what: str) -> Iterator[None]:
    """Turns an error in the block into a report that `what` is not carried over."""
    try:
        yield
    except Exception as error:
        report(f"{what} is not carried over: {str(error) or type(error).__name__}", what)
