"""Takes a nested mapping apart without naming its keys, which costs more than all the rest of a call.

A shape lists, depth first, the keys of each mapping as a tuple. Before each nested mapping, and for each
None, it has the count of the numbers that came before. Errors from here are not for users: `checks` words
those.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from ranktrack._worker import device
from ranktrack._worker.checks import MAX_DEPTH, NUMBERS, number

Shape = tuple[Any, ...]

_tensor: Any = None  # `torch.Tensor`, once one may have been logged


def take_apart(values: Any, shape: list[Any], numbers: list[Any], depth: int) -> bool:
    """Add to `shape` and `numbers`. Returns whether there are GPU tensors among those."""
    global _tensor
    shape.append(tuple(values))
    on_gpu = False
    for value in values.values():
        if type(value) is float:
            numbers.append(value)
        elif type(value) is _tensor and not device.is_on_device(value):
            numbers.append(value.item())
        elif type(value) in NUMBERS:
            numbers.append(value)
        elif value is None:
            shape.append(len(numbers))
        elif type(value) is dict or (type(value) is not _tensor and isinstance(value, Mapping)):
            if depth >= MAX_DEPTH:
                raise ValueError
            shape.append(len(numbers))
            on_gpu |= take_apart(value, shape, numbers, depth + 1)
        else:
            _tensor = _tensor or getattr(sys.modules.get("torch"), "Tensor", None)
            numbers.append(number(value, ""))
            on_gpu |= type(numbers[-1]) is not float
    return on_gpu


def names(shape: Shape) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The flattened keys of the numbers, and those of the Nones."""
    given: list[str] = []
    absent: list[str] = []
    _name([None, *reversed(shape)], "", given, absent)
    if len({*given, *absent}) < len(given) + len(absent):
        raise ValueError
    return tuple(given), tuple(absent)


def _name(rest: list[Any], prefix: str, given: list[str], absent: list[str]) -> None:
    """`rest` is what is left of the shape, last first, on top of a None."""
    for key in rest.pop():
        if type(key) is not str and not isinstance(key, str | int):
            raise TypeError
        name = f"{prefix}{key}"
        if rest[-1] != len(given):
            given.append(name)
            continue
        rest.pop()
        if type(rest[-1]) is tuple:
            _name(rest, name + "/", given, absent)
        else:
            absent.append(name)
