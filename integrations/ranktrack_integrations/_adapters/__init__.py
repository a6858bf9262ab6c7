"""What the adapters share: importing a framework that may be missing, and picking numbers from its reports.

`checkpoints` logs the files that a framework saves.

Every adapter is used on every rank, with no `if rank == 0`. A value that the framework has already reduced is
equal on all ranks, so the tracker's mean leaves it unchanged.
"""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from numbers import Real
from typing import Any


@contextmanager
def needs(module: str, requirement: str | None = None) -> Iterator[None]:
    """Adds the install command to the error that a missing `module` raises in this block."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != module:
            raise  # The module is installed, but something that it imports is not.
        message = f"{module} is not installed. Run: pip install {requirement or module}"
        raise ModuleNotFoundError(message, name=module) from None


def scalars(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns the numbers in `values`, with nested keys joined by "/".

    Frameworks let users report anything, so another value is skipped with a warning and is no error.
    """
    found: dict[str, Any] = {}
    for key, value in values.items():
        name = f"{prefix}{key}"
        if isinstance(value, Mapping):
            found.update(scalars(value, f"{name}/"))
        elif isinstance(value, Real) or _holds_one_number(value):
            found[name] = value
        elif value is not None:
            warnings.warn(f"ranktrack skips {name!r}: it is not a single number.", stacklevel=1)
    return found


def _holds_one_number(value: Any) -> bool:
    """Whether `value` is a tensor or an array of one real number. It does not wait for a GPU."""
    is_real = re.match(r"(torch\.)?(b?float|u?int|bool)", str(getattr(value, "dtype", "")))
    return bool(is_real) and all(size == 1 for size in getattr(value, "shape", [0]))
