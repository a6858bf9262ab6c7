"""What the calls of `define_metric` add up to."""

from __future__ import annotations

from collections.abc import Sequence
from fnmatch import fnmatchcase

from ranktrack._model.entries import Best, DefinitionEntry


def best_of(key: str, definitions: Sequence[DefinitionEntry]) -> Best | None:
    """The latest definition that says so wins. A key such as "recall[cat]" also matches itself."""
    for definition in reversed(definitions):
        if definition.best and (key == definition.pattern or fnmatchcase(key, definition.pattern)):
            return definition.best
    return None


def best_name(key: str) -> str:
    return f"{key}.best"
