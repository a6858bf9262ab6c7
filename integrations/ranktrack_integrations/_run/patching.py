"""Puts our functions in the place of a library's."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Any

import wrapt

from ranktrack_integrations._run.reports import reporting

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
        wrapped.__module__, wrapped.__qualname__ = owner.__name__, name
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
