"""Finds the named values in any kind of configuration object, without importing its library."""

from __future__ import annotations

import argparse
import dataclasses
import enum
import inspect
import os
import re
import sys
import types
from collections.abc import Callable, Mapping, Sequence, Sized
from typing import Any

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
    if (declared := _declared(value)) is not None:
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
