"""Imports of packages that ranktrack does not require."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs(module: str, requirement: str | None = None) -> Iterator[None]:
    """Add the install command to the error that a missing `module` raises in this block."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != module:
            raise  # it is installed, but something that it imports is not
        message = f"{module} is not installed. Run: pip install {requirement or module}"
        raise ModuleNotFoundError(message, name=module) from None
