"""Flattens any configuration object to dotted names and JSON values that read alike on every launch."""

from __future__ import annotations

import argparse
import dataclasses
import enum
import functools
import math
import os
import re
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ranktrack._model.records import TrackerError
from ranktrack._model.secrets import Masker
from ranktrack._model.text import MAX_KEY_LENGTH, cut, encodable

MAX_DEPTH = 32
MAX_VALUES = 100_000
MAX_VALUE_LENGTH = 1_000_000
MAX_LIST_LENGTH = 10_000
BACKEND_VALUE_LENGTH = 1000
LONG_PARAMS_ARTIFACT = "long-params.json"
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def flatten(params: object, masker: Masker) -> dict[str, Any]:
    if _fields(params) is None:
        raise TrackerError(
            f"params must be a mapping, dataclass, Namespace, OmegaConf or pydantic object, "
            f"not {type(params).__name__}: pass something like {{'name': value}}"
        )
    flat: dict[str, Any] = {}
    tree = _Converter().convert(params, ())
    for name, value in _leaves("", tree) if tree else ():
        name = unique = cut(name or "(empty)", MAX_KEY_LENGTH - 8)
        count = 1
        while unique in flat:  # {"a.b": 1, "a": {"b": 2}} has two values
            count += 1
            unique = f"{name}#{count}"
        flat[unique] = masker.value(name, value)
    # Again, for a secret that stood in another value before it stood under its own name.
    flat = {name: masker.value("", value) for name, value in flat.items()}
    return {name: cut(v, MAX_VALUE_LENGTH) if isinstance(v, str) else v for name, v in flat.items()}


def is_long(value: object) -> bool:
    return len(str(value)) > BACKEND_VALUE_LENGTH


def shortened(params: Mapping[str, Any]) -> dict[str, Any]:
    """The params as backends get them: no vendor takes much longer values."""
    note = f", whole in {LONG_PARAMS_ARTIFACT}"
    return {k: cut(str(v), BACKEND_VALUE_LENGTH, note) if is_long(v) else v for k, v in params.items()}


class _Fields(list[tuple[str, Any]]):
    """A converted mapping. Not a dict, since the keys 1 and "1" both read "1"."""


class _Converter:
    def __init__(self) -> None:
        self._room = MAX_VALUES

    def convert(self, value: Any, parents: tuple[int, ...]) -> Any:
        if id(value) in parents:
            return "<contains itself>"
        if len(parents) > MAX_DEPTH:
            return f"<cut: nested over {MAX_DEPTH} deep>"
        inside = (*parents, id(value))
        if (fields := _fields(value)) is not None:
            names, get = fields
            return _Fields((_name(name), item) for name, item in self._each(names, get, inside))
        if isinstance(value, set | frozenset):
            value = sorted(value, key=_describe)
        if isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray | range):
            kept = range(min(len(value), MAX_LIST_LENGTH))
            items = [item for _, item in self._each(kept, value.__getitem__, inside)]
            return items + [f"<cut from {len(value)} items>"] * (len(value) > MAX_LIST_LENGTH)
        if hasattr(value, "tolist") and hasattr(value, "shape") and not isinstance(value, type):
            if math.prod(value.shape) > MAX_LIST_LENGTH:
                return f"{type(value).__name__}(shape={tuple(value.shape)}, dtype={value.dtype})"
            return self.convert(value.tolist(), inside)
        return _scalar(value)

    def _each(
        self, names: Sequence[Any], get: Callable[[Any], Any], parents: tuple[int, ...]
    ) -> Iterator[tuple[Any, Any]]:
        for name in names:
            if self._room <= 0:
                yield "...", f"<cut: over {MAX_VALUES} values>"
                return
            self._room -= 1
            try:
                item = self.convert(get(name), parents)
            except Exception as error:  # an interpolation or property that fails costs only its own value
                item = f"<unresolved: {type(error).__name__}>"
            yield name, item


def _fields(value: Any) -> tuple[Sequence[Any], Callable[[Any], Any]] | None:
    """The names in a mapping-like object, and how to get each one's value."""
    if isinstance(value, Mapping):
        return list(value), value.__getitem__
    if isinstance(value, type):
        return None
    if dataclasses.is_dataclass(value):
        return [field.name for field in dataclasses.fields(value)], functools.partial(getattr, value)
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return _fields(vars(value))
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return _fields(value._asdict())
    if any(kind.__name__ == "BaseModel" and "pydantic" in kind.__module__ for kind in type(value).__mro__):
        return _fields(dict(iter(value)))
    return None


def _name(key: object) -> str:
    return str(_scalar(key))


def _scalar(value: object) -> object:
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int):
        return int(value) if value.bit_length() < 64 else str(value)
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    return encodable(_describe(value))


def _describe(value: Any) -> str:
    if isinstance(value, str | os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, functools.partial):
        return f"partial({_describe(value.func)})"
    if callable(value) and hasattr(value, "__qualname__"):
        module = getattr(value, "__module__", None)
        # A script is `__main__` under one launcher and `__mp_main__` under another.
        unnamed = module in (None, "builtins", "__main__", "__mp_main__")
        return str(value.__qualname__) if unnamed else f"{module}.{value.__qualname__}"
    return _ADDRESS.sub("", str(value)).replace("__mp_main__.", "__main__.")


def _has_fields(value: object) -> bool:
    return isinstance(value, _Fields) or (isinstance(value, list) and any(map(_has_fields, value)))


def _leaves(prefix: str, value: Any) -> Iterator[tuple[str, Any]]:
    if not _has_fields(value):
        yield prefix[:-1], value
    elif not value:
        yield prefix[:-1], "{}"
    else:
        for name, item in value if isinstance(value, _Fields) else enumerate(value):
            yield from _leaves(f"{prefix}{name}.", item)
