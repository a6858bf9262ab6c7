"""Flattens any configuration object to dotted names and JSON values, with its secrets masked.

`flatten` works in three passes. `_Converter` turns the object into a tree of built-in values, for which
`fields` finds the named values of each kind of object. `_leaves` lists the tree's values with their paths.
Then each value is masked under its dotted name.

A value that JSON cannot hold becomes a text that is the same on every launch and every rank, so that params
can be compared. A value that cannot be resolved does not affect the others.
"""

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
from ranktrack._model.secrets import LABEL_KEYS, MAX_NAME_LENGTH, MAX_VALUE_LENGTH, VALUE_KEYS, Masker
from ranktrack._model.text import MAX_KEY_LENGTH, cut, encodable

# What lies beyond these three limits is cut, so that no object can stall the training or fill the journal.
MAX_DEPTH = 32
MAX_VALUES = 100_000
MAX_LIST_LENGTH = 10_000

BACKEND_VALUE_LENGTH = 1000
"""Backends get this many characters of a value, since no vendor takes much more."""
LONG_PARAMS_ARTIFACT = "long-params.json"
"""This artifact gives backends the longer values in full."""

_NAME_LENGTH = MAX_KEY_LENGTH - 8  # This leaves room for the number that tells equal names apart.
_MAX_INDEX_DIGITS = 8  # A name with more digits is no index into a list.
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_CONFIG_CLASS = re.compile(
    r"(?i:config|configuration|cfg|conf|args|arguments|options|opts|settings|params|parameters)\d*$"
)

_Leaf = tuple[tuple[str, ...], Any]
"""The path to a single value, and that value."""
Fields = tuple[Sequence[Any], Callable[[Any], Any]]
"""An object's names, and a function that gets each one's value. That may fail, as an interpolation can."""


def flatten(params: object, masker: Masker) -> dict[str, Any]:
    """Return `params` as in {"optimizer.lr": 0.1}. The masker learns the secrets among them."""
    if fields(params, is_root=True) is None:
        raise TrackerError(
            f"params must be a mapping or an object with attributes, such as a dataclass or a Namespace, "
            f"not {type(params).__name__}: pass something like {{'name': value}}"
        )
    tree = _Converter().convert(params, ())
    leaves = list(_leaves((), tree)) if tree else []
    judged_names = _judged_names(leaves)
    # Secrets are learnt first, since one may stand in another value before it stands under its own name.
    for judged_name, (_, value) in zip(judged_names, leaves, strict=True):
        masker.value(judged_name, value)
    masked_part = functools.cache(lambda part: masker.text(part, _NAME_LENGTH))
    flat: dict[str, Any] = {}
    for judged_name, (path, value) in zip(judged_names, leaves, strict=True):
        name = cut(".".join(map(masked_part, path)) or "(empty)", _NAME_LENGTH)
        unique = name
        count = 1
        while unique in flat:  # {"a.b": 1, "a": {"b": 2}} has two values of one name.
            count += 1
            unique = f"{name}#{count}"
        flat[unique] = masker.value(judged_name, value)
    return flat


def is_long(value: object) -> bool:
    """Return whether backends get only the start of `value`."""
    return len(str(value)) > BACKEND_VALUE_LENGTH


def shortened(params: Mapping[str, Any]) -> dict[str, Any]:
    """Return the params as backends get them, with long values cut."""
    note = f", whole in {LONG_PARAMS_ARTIFACT}"
    return {k: cut(str(v), BACKEND_VALUE_LENGTH, note) if is_long(v) else v for k, v in params.items()}


class _Fields(list[tuple[str, Any]]):
    """A converted mapping, as pairs. It is not a dict, since the keys 1 and "1" both read "1"."""


class _Converter:
    """Turns one object into a tree of `_Fields`, lists and JSON values, all within the limits."""

    def __init__(self) -> None:
        self._values_left = MAX_VALUES
        self._characters = 0

    def convert(self, value: Any, parents: tuple[int, ...]) -> Any:
        """Convert `value`. `parents` has the ids of the objects that it lies in."""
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
        if isinstance(scalar, str):
            self._characters += len(scalar)
        return scalar

    def _list(self, values: Sequence[Any], parents: tuple[int, ...]) -> list[Any]:
        items = []
        start = self._characters
        for _, item in self._each(range(min(len(values), MAX_LIST_LENGTH)), values.__getitem__, parents):
            items.append(item)
            if self._characters - start > MAX_VALUE_LENGTH and not _has_fields(item):
                break
        if len(items) < len(values):
            items.append(f"<cut from {len(values)} items>")
        return items

    def _each(
        self, names: Sequence[Any], get: Callable[[Any], Any], parents: tuple[int, ...]
    ) -> Iterator[tuple[Any, Any]]:
        """Yield each name with its converted value, until `MAX_VALUES` is reached."""
        for name in names:
            if self._values_left <= 0:
                yield "...", f"<cut: over {MAX_VALUES} values>"
                return
            self._values_left -= 1
            try:
                item = self.convert(get(name), parents)
            except Exception as error:  # An interpolation that fails costs only its own value.
                item = f"<unresolved: {type(error).__name__}>"
            yield name, item


def _name(key: object) -> str:
    return str(_scalar(key))


def _scalar(value: object) -> object:
    """Convert a single value to one that strict JSON can hold."""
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
    """Describe any object without its address, so that the text is the same in every process."""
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
    """Yield the single values under `path`. A list counts as one, unless there is a mapping in it."""
    if not _has_fields(value):
        yield path, value
    elif not value:
        yield path, "{}"
    else:
        children = value if isinstance(value, _Fields) else enumerate(value)
        for name, item in children:
            yield from _leaves((*path, str(name)), item)


def _judged_names(leaves: Sequence[_Leaf]) -> list[str]:
    """Return, for each leaf, the dotted name by which it is judged to be a secret.

    That is its own path, unless a neighbour names it, as in {"name": "HF_TOKEN", "value": ...} or in
    ["--api-key", ...].
    """
    texts = {path: value for path, value in leaves if isinstance(value, str)}
    judged_names = []
    for path, _ in leaves:
        parent = path[:-1]
        last = path[-1]
        if last in VALUE_KEYS:
            last = next(filter(None, (texts.get((*parent, key)) for key in LABEL_KEYS)), last)
        elif last.isdecimal() and len(last) <= _MAX_INDEX_DIGITS:  # Its list also holds mappings.
            before = texts.get((*parent, str(int(last) - 1)), "")
            last = before if before.startswith("--") else last
        judged_names.append(".".join(part[-MAX_NAME_LENGTH:] for part in (*parent, last)))
    return judged_names


# Finding the named values of an object, without importing its library


def is_mapping(value: Any) -> bool:
    """Return whether `value` is a mapping of settings.

    The configs of ml_collections and W&B are, though they are no `Mapping`. Data frames and `ModuleDict` only
    look like one.
    """
    kind = type(value)
    if isinstance(value, Mapping):
        return True
    if callable(value) or hasattr(kind, "shape") or not hasattr(kind, "__getitem__"):
        return False
    return callable(getattr(value, "keys", None))


def fields(value: Any, *, is_root: bool = False) -> Fields | None:
    """Return the named values of `value`, or None if it is a single value.

    - A mapping, an OmegaConf or ml_collections config, a Namespace or a named tuple gives every entry.
    - A dataclass, or an attrs, msgspec or pydantic object, gives its fields and any extra attributes.
    - Any other object gives its attributes and those of its class, but only if it is the root or is named
      like a config. A model or a data loader among the params would lead to all that the program holds.

    Properties are not read, nor are undeclared attributes that begin with an underscore.
    """
    kind = type(value)
    if is_mapping(value):
        return list(value.keys()), value.__getitem__
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return fields(value._asdict())
    if any(base.__name__ == "BaseModel" and "pydantic" in base.__module__ for base in kind.__mro__):
        stored = dict(iter(value))  # This includes the extra fields.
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
    """Return the names of the fields that the object's class declares, or None if it is no such class."""
    kind = type(value)
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    if hasattr(kind, "__attrs_attrs__"):
        return [field.name for field in kind.__attrs_attrs__]
    if hasattr(kind, "__struct_fields__"):  # msgspec
        return list(kind.__struct_fields__)
    return list(vars(value)) if isinstance(value, argparse.Namespace | types.SimpleNamespace) else None


def _attributes(value: Any, declared: list[str]) -> Fields:
    """Return the declared fields, the public attributes beside them, and what the class adds."""
    kind = type(value)
    slots = [name for name, _ in inspect.getmembers(kind, inspect.ismemberdescriptor) if hasattr(value, name)]
    own = dict.fromkeys([*declared, *filter(_is_public, [*getattr(value, "__dict__", ()), *slots])])
    try:
        # A class with `to_dict`, as in Transformers, knows which of its other attributes are settings.
        exports = hasattr(kind, "to_dict") and not isinstance(value, Sized)
        rest = dict(value.to_dict()) if exports else _class_attributes(kind)
    except Exception:  # The object's own attributes are still worth having.
        rest = _class_attributes(kind)

    def get(name: Any) -> Any:
        item = getattr(value, name) if name in own else rest[name]
        return "<the environment>" if item is os.environ else item

    return list(own | rest), get


def _class_attributes(kind: type) -> dict[str, Any]:
    """Return the settings of a class such as `class Config: lr = 0.1`. An inner class is a section."""
    found = {}
    for base in reversed(kind.__mro__):
        for name, value in vars(base).items():
            if _is_public(name) and not hasattr(type(value), "__get__"):  # It is no method or property.
                is_inner = isinstance(value, type) and value.__qualname__ == f"{base.__qualname__}.{name}"
                section = _class_attributes(value) if is_inner else None
                found[name] = section or value
    return found


def _is_public(name: object) -> bool:
    return not str(name).startswith("_")
