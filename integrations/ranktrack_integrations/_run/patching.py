"""Puts our functions in the place of a library's."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

from ranktrack_integrations._run.reports import reporting


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` gets the original, and then the arguments. Unlike wrapt's, the result can be pickled."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    if inspect.ismodule(owner):
        wrapped.__module__, wrapped.__qualname__ = owner.__name__, name
    setattr(owner, name, wrapped)


def after_import(name: str, patch: Callable[[ModuleType], object]) -> None:
    def hook(module: ModuleType) -> None:
        with reporting(f"what the script does with {name}"):
            patch(module)

    wrapt.register_post_import_hook(hook, name)
