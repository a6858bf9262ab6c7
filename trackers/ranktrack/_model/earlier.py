"""What a continued run holds already, for a W&B script that reads it back."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec

from ranktrack._model.entries import ConfigLeaf
from ranktrack._model.params import MAX_DEPTH
from ranktrack._model.secrets import Masker


class EarlierRun(msgspec.Struct, frozen=True, kw_only=True):
    """Keys have W&B's names. What a rewind abandons, or a fork leaves behind, does not count."""

    run_id: str
    name: str | None
    tags: list[str]
    notes: str | None
    next_step: int
    config: dict[str, Any]
    """Nested, as the script had it."""
    last: dict[str, Any]
    """Each metric's last value."""
    lowest: dict[str, float]
    highest: dict[str, float]
    annotated: dict[str, Any]
    """The summary values that the script has set."""
    artifacts: list[str]
    kept: dict[str, Any] = {}
    """What the tap last gave to `WandbSource.keep`."""


# MERGED from config_shape: A W&B config's shape, which its flat params do not tell: a name may have dots,
# and a section be empty.


_Path = tuple[str | int, ...]


def leaves_of(config: Mapping[str, Any], params: Mapping[str, Any], masker: Masker) -> list[ConfigLeaf]:
    """`params` is the flattened config. One that no plain value accounts for has a section for each dot."""
    found: dict[str, ConfigLeaf] = {}
    counts = Counter[str]()
    for path, value in _leaves((), config) if config else ():
        path = tuple(masker.text(part) if isinstance(part, str) else part for part in path)
        name = ".".join(map(str, path))
        counts[name] += 1
        param = name if counts[name] == 1 else f"{name}#{counts[name]}"
        if isinstance(value, Mapping):
            found[param] = ConfigLeaf(param, path, "section")
        elif isinstance(value, float) and not math.isfinite(value):
            found[param] = ConfigLeaf(param, path, "float")
        else:
            found[param] = ConfigLeaf(param, path, "value")
    return [found.get(param) or _by_dots(param) for param in params]


def guessed_leaves(params: Mapping[str, Any]) -> list[ConfigLeaf]:
    """For a run from before shapes were stored."""
    return [_by_dots(param) for param in params]


def config_of(leaves: Sequence[ConfigLeaf], params: Mapping[str, Any]) -> dict[str, Any]:
    tree: dict[Any, Any] = {}
    for param, (*sections, last), kind in leaves:
        if param not in params:
            continue
        section = tree
        for part in sections:
            if not isinstance(section.get(part), dict):
                section[part] = {}
            section = section[part]
        section[last] = params[param]
        if kind == "section" and params[param] == "{}":
            section[last] = {}
        elif kind == "float" and params[param] in ("nan", "inf", "-inf"):
            section[last] = float(params[param])
    return {name: _with_lists(value) for name, value in tree.items()}


def _by_dots(param: str) -> ConfigLeaf:
    return ConfigLeaf(param, tuple(param.split(".")), "value")


def _leaves(path: _Path, value: Any) -> Iterator[tuple[_Path, Any]]:
    """As `params.flatten` does, it takes a list apart only if there is a mapping in it."""
    if isinstance(value, Mapping) and value and len(path) <= MAX_DEPTH:
        for name, item in value.items():
            yield from _leaves((*path, str(name)), item)
    elif isinstance(value, list | tuple) and _has_mapping(value, len(path)):
        for index, item in enumerate(value):
            yield from _leaves((*path, index), item)
    else:
        yield path, value


def _has_mapping(value: Any, depth: int) -> bool:
    if isinstance(value, list | tuple) and depth <= MAX_DEPTH:
        return any(_has_mapping(item, depth + 1) for item in value)
    return isinstance(value, Mapping)


def _with_lists(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    items = {name: _with_lists(item) for name, item in value.items()}
    is_list = items and all(isinstance(name, int) for name in items)
    return list(items.values()) if is_list else items
