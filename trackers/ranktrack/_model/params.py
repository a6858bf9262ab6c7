"""Flattens any configuration object to dotted names and JSON values that read alike on every launch."""

from __future__ import annotations

import argparse
import dataclasses
import enum
import functools
import inspect
import math
import os
import re
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from typing import Any

from ranktrack._model.cells import integer_text
from ranktrack._model.records import TrackerError
from ranktrack._model.secrets import LABELS, MAX_VALUE_LENGTH, Masker
from ranktrack._model.text import MAX_KEY_LENGTH, cut, encodable

MAX_DEPTH = 32
MAX_VALUES = 100_000
MAX_LIST_LENGTH = 10_000
BACKEND_VALUE_LENGTH = 1000
LONG_PARAMS_ARTIFACT = "long-params.json"
_NAME_LENGTH = MAX_KEY_LENGTH - 8  # room for the number that tells equal names apart
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_Leaf = tuple[tuple[str, ...], Any]


def flatten(params: object, masker: Masker) -> dict[str, Any]:
    if fields(params, is_root=True) is None:
        raise TrackerError(
            f"params must be a mapping or an object with attributes, such as a dataclass or a Namespace, "
            f"not {type(params).__name__}: pass something like {{'name': value}}"
        )
    tree = _Converter().convert(params, ())
    leaves = list(_leaves((), tree)) if tree else []
    meanings = _meanings(leaves)
    # Secrets are learnt first, since one may stand in another value before it stands under its own name.
    for meaning, (_, value) in zip(meanings, leaves, strict=True):
        masker.value(meaning, value)
    masked_part = functools.cache(lambda part: masker.text(part, _NAME_LENGTH))
    flat: dict[str, Any] = {}
    for meaning, (path, value) in zip(meanings, leaves, strict=True):
        name = unique = cut(".".join(map(masked_part, path)) or "(empty)", _NAME_LENGTH)
        count = 1
        while unique in flat:  # {"a.b": 1, "a": {"b": 2}} has two values
            count += 1
            unique = f"{name}#{count}"
        flat[unique] = masker.value(meaning, value)
    return flat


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
        self._characters = 0

    def convert(self, value: Any, parents: tuple[int, ...]) -> Any:
        if id(value) in parents:
            return "<contains itself>"
        if len(parents) > MAX_DEPTH:
            return f"<cut: nested over {MAX_DEPTH} deep>"
        inside = (*parents, id(value))
        found = fields(value, is_root=not parents)
        if found is not None:
            names, get = found
            return _Fields((_name(name), item) for name, item in self._each(names, get, inside))
        if isinstance(value, set | frozenset):
            value = sorted(value, key=_describe)
        if isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray | range):
            return self._list(value, inside)
        if hasattr(value, "tolist") and hasattr(value, "shape") and not isinstance(value, type):
            if math.prod(value.shape) > MAX_LIST_LENGTH:
                return f"{type(value).__name__}(shape={tuple(value.shape)}, dtype={value.dtype})"
            return self.convert(value.tolist(), inside)
        scalar = _scalar(value)
        self._characters += len(scalar) if isinstance(scalar, str) else 0
        return scalar

    def _list(self, values: Sequence[Any], parents: tuple[int, ...]) -> list[Any]:
        items = []
        start = self._characters
        for _, item in self._each(range(min(len(values), MAX_LIST_LENGTH)), values.__getitem__, parents):
            items.append(item)
            if self._characters - start > MAX_VALUE_LENGTH and not _has_fields(item):
                break
        return items + [f"<cut from {len(values)} items>"] * (len(items) < len(values))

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


def _name(key: object) -> str:
    return str(_scalar(key))


def _scalar(value: object) -> object:
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int):
        return int(value) if value.bit_length() < 64 else integer_text(value)
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    return encodable(_describe(value))


def _describe(value: Any) -> str:
    if isinstance(value, str | os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, functools.partial):
        keywords = (f"{name}={_argument(item)}" for name, item in value.keywords.items())
        return f"partial({', '.join([_describe(value.func), *map(_argument, value.args), *keywords])})"
    if callable(value) and hasattr(value, "__qualname__"):
        module = getattr(value, "__module__", None)
        # A script is `__main__` under one launcher and `__mp_main__` under another.
        unnamed = module in (None, "builtins", "__main__", "__mp_main__")
        return str(value.__qualname__) if unnamed else f"{module}.{value.__qualname__}"
    return _ADDRESS.sub("", str(value)).replace("__mp_main__.", "__main__.")


def _argument(value: object) -> str:
    return repr(value) if isinstance(value, str) else _describe(value)


def _has_fields(value: object) -> bool:
    return isinstance(value, _Fields) or (isinstance(value, list) and any(map(_has_fields, value)))


def _leaves(path: tuple[str, ...], value: Any) -> Iterator[_Leaf]:
    if not _has_fields(value):
        yield path, value
    elif not value:
        yield path, "{}"
    else:
        for name, item in value if isinstance(value, _Fields) else enumerate(value):
            yield from _leaves((*path, str(name)), item)


def _meanings(leaves: Sequence[_Leaf]) -> list[str]:
    """The name by which each value is judged. In {"name": "HF_TOKEN", "value": ...} a neighbour has it."""
    texts = {path: value for path, value in leaves if isinstance(value, str)}
    meanings = []
    for path, _ in leaves:
        parent = path[:-1]
        last = path[-1]
        if last in ("value", "Value"):
            last = next(filter(None, (texts.get((*parent, key)) for key in LABELS)), last)
        elif last.isdecimal() and len(last) < 9:  # in a list that also holds mappings
            before = texts.get((*parent, str(int(last) - 1)), "")
            last = before if before.startswith("--") else last
        meanings.append(".".join(part[-200:] for part in (*parent, last)))
    return meanings


# MERGED from fields: Finds the named values in any kind of configuration object, without importing its
# library.


Fields = tuple[Sequence[Any], Callable[[Any], Any]]
"""The names, and how to get each one's value. Getting one may fail, as an interpolation can."""

_CONFIG_CLASS = re.compile(
    r"(?i:config|configuration|cfg|conf|args|arguments|options|opts|settings|params|parameters)\d*$"
)


def is_mapping(value: Any) -> bool:
    """ml_collections' and W&B's configs are no `Mapping`. Data frames and `ModuleDict` only look like one."""
    kind = type(value)
    if isinstance(value, Mapping):
        return True
    if callable(value) or hasattr(kind, "shape") or not hasattr(kind, "__getitem__"):
        return False
    return callable(getattr(value, "keys", None))


def fields(value: Any, *, is_root: bool = False) -> Fields | None:
    """None for what is a single value.

    An ordinary object is opened only if it is the root or is named like a config: a model or a data
    loader among the params would lead to all that the program holds.
    """
    kind = type(value)
    if is_mapping(value):
        return list(value.keys()), value.__getitem__
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return fields(value._asdict())
    if any(base.__name__ == "BaseModel" and "pydantic" in base.__module__ for base in kind.__mro__):
        stored = dict(iter(value))  # with the extra ones
        names = [*stored, *getattr(kind, "model_computed_fields", ())]
        return names, lambda name: stored[name] if name in stored else getattr(value, name)
    if isinstance(value, type):
        # The class of a dataclass or of a library's model is a mistake: it lacks the required fields.
        is_config = is_root and type(value) is type and not dataclasses.is_dataclass(value)
        return fields(_class_attributes(value) or None) if is_config else None
    declared = _declared(value)
    if declared is not None:
        return _attributes(value, declared)
    if callable(value) or isinstance(value, Sized | enum.Enum | types.ModuleType):
        return None
    is_standard = kind.__module__.partition(".")[0] in sys.stdlib_module_names
    if (is_root and not is_standard) or _CONFIG_CLASS.search(kind.__name__):
        found = _attributes(value, [])
        return found if found[0] else None
    return None


def _declared(value: Any) -> list[str] | None:
    kind = type(value)
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    if hasattr(kind, "__attrs_attrs__"):
        return [field.name for field in kind.__attrs_attrs__]
    if hasattr(kind, "__struct_fields__"):  # msgspec
        return list(kind.__struct_fields__)
    return list(vars(value)) if isinstance(value, argparse.Namespace | types.SimpleNamespace) else None


def _attributes(value: Any, declared: list[str]) -> Fields:
    """What is declared, and the public attributes that were set beside it."""
    kind = type(value)
    slots = [name for name, _ in inspect.getmembers(kind, inspect.ismemberdescriptor) if hasattr(value, name)]
    own = dict.fromkeys([*declared, *filter(_is_public, [*getattr(value, "__dict__", ()), *slots])])
    try:
        # A class with `to_dict`, as in Transformers, knows which of its other attributes are settings.
        exports = hasattr(kind, "to_dict") and not isinstance(value, Sized)
        rest = dict(value.to_dict()) if exports else _class_attributes(kind)
    except Exception:  # its own attributes are still worth having
        rest = _class_attributes(kind)

    def get(name: Any) -> Any:
        item = getattr(value, name) if name in own else rest[name]
        return "<the environment>" if item is os.environ else item

    return list(own | rest), get


def _class_attributes(kind: type) -> dict[str, Any]:
    """As in `class Config: lr = 0.1`, where an inner class is a section."""
    found = {}
    for base in reversed(kind.__mro__):
        for name, value in vars(base).items():
            if _is_public(name) and not hasattr(type(value), "__get__"):  # no method or property
                is_inner = isinstance(value, type) and value.__qualname__ == f"{base.__qualname__}.{name}"
                found[name] = (is_inner and _class_attributes(value)) or value
    return found


def _is_public(name: object) -> bool:
    return not str(name).startswith("_")
