"""Checks the values, steps and weights that a user passes, and turns them into plain numbers.

The errors here are the ones that users see. An argument named `what` or `keys` is the phrase by which an
error names the value. The hot path passes an empty one, and repeats a failed call with the real one.
"""

from __future__ import annotations

import math
import numbers
import reprlib
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from ranktrack._model.records import TrackerError
from ranktrack._worker import device

MAX_DEPTH = 32
"""Deeper nesting is an error, which also stops a mapping that contains itself."""
MAX_STEP = 2**53
"""Steps travel as float64, which holds whole numbers exactly below this."""
NUMBERS = frozenset((float, int, bool, *(np.dtype(code).type for code in "?bBhHiIlLqQefd")))
"""The types that can be packed as they are: Python's real numbers, and NumPy's."""


def flatten(values: object, prefix: str = "", depth: int = 0) -> dict[Any, Any]:
    """Join the keys of nested mappings with "/". It checks neither the keys nor the values."""
    if not isinstance(values, Mapping):
        raise TrackerError(f"metrics must be a mapping such as {{'loss': 0.5}}, not {type(values).__name__}")
    if depth > MAX_DEPTH:
        raise TrackerError(f"the metric {prefix[:60]!r}... is nested over {MAX_DEPTH} deep: flatten it")
    flat: dict[Any, Any] = {}
    for key, value in values.items():
        name = f"{prefix}{key}" if isinstance(key, str | int) else key
        is_nested = type(value) not in NUMBERS and isinstance(value, Mapping)
        leaves = flatten(value, f"{name}/", depth + 1).items() if is_nested else [(name, value)]
        for leaf, found in leaves:
            if leaf in flat:
                raise TrackerError(f"the metric {leaf!r} is given twice in one call: rename one of them")
            flat[leaf] = found
    return flat


def number(value: Any, what: str) -> Any:
    """Return `value` as a float. A GPU tensor is returned as it is, since reading it would wait."""
    torch = sys.modules.get("torch")
    try:
        if type(value) in NUMBERS:
            return float(value)
        if torch and isinstance(value, torch.Tensor):
            if value.numel() != 1:
                raise TrackerError(
                    f"{what} is a tensor of shape {tuple(value.shape)}: reduce it first, as with .mean()"
                )
            if is_dtensor(value):
                value = local_part(value, what)
            if device.is_on_device(value) and not value.is_complex():
                return value
        if not isinstance(value, numbers.Real) and hasattr(value, "item"):
            value = value.item()
        if isinstance(value, numbers.Number):
            return float(value)  # type: ignore[arg-type]  # A complex number raises.
    except (TypeError, ValueError, OverflowError, RuntimeError):
        pass
    cure = "use log_text or log_params for text" if isinstance(value, str) else "pass one real number"
    raise TrackerError(f"{what} is the {type(value).__name__} {reprlib.repr(value)}: {cure}")


def is_dtensor(value: object) -> bool:
    """Recognise a DTensor without importing its module, which takes a second."""
    return type(value).__name__ == "DTensor"


def local_part(value: Any, what: str) -> Any:
    """Return this rank's part of a DTensor. Gathering it would be a collective, which others may miss."""
    if any(placement.is_partial() and placement.reduce_op != "avg" for placement in value.placements):
        raise TrackerError(f"{what} is a partial DTensor: call .full_tensor() on it first, on every rank")
    return value.to_local()


def is_valid_weight(weight: float) -> bool:
    return 0 <= weight < math.inf


def checked_weight(weight: object, keys: str) -> Any:
    """Return a weight as `number` does. The buffer checks a GPU tensor once its value has arrived."""
    checked = number(weight, f"the weight of {keys}")
    if isinstance(checked, float) and not is_valid_weight(checked):
        raise TrackerError(f"the weight of {keys} is {checked}: it must be finite and not negative")
    return checked


def checked_step(step: object, keys: str) -> int:
    """Return a step as an integer. If it is a GPU tensor, this waits for the GPU."""
    checked = float(number(step, f"the step of {keys}"))
    if not (checked.is_integer() and abs(checked) < MAX_STEP):
        raise TrackerError(f"the step of {keys} is {step!r}: it must be a whole number below 2**53")
    return int(checked)


def optional_step(step: object, key: str) -> int | None:
    return None if step is None else checked_step(step, repr(key))
