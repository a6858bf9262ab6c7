"""Puts our functions in the place of a library's."""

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

_HERE = str(Path(__file__).parent)


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` gets the original, and then the arguments. Unlike wrapt's, the result can be pickled."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        try:
            return wrapper(original, *args, **kwargs)
        except BaseException as error:
            error.__traceback__ = without_launcher(error.__traceback__)
            raise

    if inspect.ismodule(owner):
        wrapped.__module__ = owner.__name__
        wrapped.__qualname__ = name
    setattr(owner, name, wrapped)


def without_launcher(trace: TracebackType | None) -> TracebackType | None:
    """Leaves out the launcher's leading frames, which the script would not see under `python`."""
    while trace and trace.tb_frame.f_code.co_filename.startswith(_HERE):
        trace = trace.tb_next
    return trace


def after_import(name: str, patch: Callable[[ModuleType], object]) -> None:
    def hook(module: ModuleType) -> None:
        with reporting(f"what the script does with {name}"):
            patch(module)

    wrapt.register_post_import_hook(hook, name)


# MERGED from reports: Tells the user what could not be carried over, and keeps our errors from ending the
# training.


_reported: set[str] = set()


def report(text: str, topic: str | None = None) -> None:
    """Once for each topic. It goes to stderr, and so into the run's log."""
    topic = topic or text
    if topic not in _reported:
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
