"""Defines what a W&B script gets back when it continues a run, including its nested config.

The journal stores a config as flat params, which do not tell its shape: a name may have dots, and a section
may be empty. So `leaves_of` notes where each param lies when the config is logged, and `config_of` puts the
config together again. `_journal/read/earlier.py` fills an `EarlierRun` from a run folder.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec

from ranktrack._model.entries import ConfigLeaf
from ranktrack._model.params import MAX_DEPTH
from ranktrack._model.secrets import Masker

_Path = tuple[str | int, ...]


class EarlierRun(msgspec.Struct, frozen=True, kw_only=True):
    """What a continued run holds already, under W&B's names for the keys.

    What a rewind abandons, or a fork leaves behind, does not count.
    """

    run_id: str
    name: str | None
    tags: list[str]
    notes: str | None
    next_step: int
    config: dict[str, Any]
    """The config is nested, as the script had it."""
    last: dict[str, Any]
    """Each metric's last value."""
    lowest: dict[str, float]
    highest: dict[str, float]
    annotated: dict[str, Any]
    """The summary values that the script has set."""
    artifacts: list[str]
    kept: dict[str, Any] = {}
    """The state that the tap last stored in a `WandbStateEntry`."""


def leaves_of(config: Mapping[str, Any], params: Mapping[str, Any], masker: Masker) -> list[ConfigLeaf]:
    """Returns where in `config` each of `params` lies, which are that config flattened.

    A param that came from an object, and not from a plain value, gets a section for each dot in its name.
    """
    found: dict[str, ConfigLeaf] = {}
    counts = Counter[str]()
    leaves = _leaves((), config) if config else ()
    for path, value in leaves:
        # The names must come out as flattening makes them: masked, and numbered if they collide.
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
    return [found.get(param) or _leaf_by_dots(param) for param in params]


def guessed_leaves(params: Mapping[str, Any]) -> list[ConfigLeaf]:
    """Guesses the shape from the dots in the names, for a run whose format stored no `ConfigEntry`."""
    return [_leaf_by_dots(param) for param in params]


def config_of(leaves: Sequence[ConfigLeaf], params: Mapping[str, Any]) -> dict[str, Any]:
    """Puts a nested config together from its flat params."""
    tree: dict[Any, Any] = {}
    for param, (*sections, last), kind in leaves:
        if param not in params:
            continue
        section = tree
        for part in sections:
            if not isinstance(section.get(part), dict):
                section[part] = {}
            section = section[part]
        value = params[param]
        if kind == "section" and value == "{}":
            value = {}
        elif kind == "float" and value in ("nan", "inf", "-inf"):
            value = float(value)
        section[last] = value
    return {name: _with_lists(value) for name, value in tree.items()}


def _leaf_by_dots(param: str) -> ConfigLeaf:
    return ConfigLeaf(param, tuple(param.split(".")), "value")


def _leaves(path: _Path, value: Any) -> Iterator[tuple[_Path, Any]]:
    """Yields each leaf with its path. Like flattening, it takes a list apart only if that has a mapping."""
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
    """Turns each section whose names are all numbers back into a list."""
    if not isinstance(value, dict):
        return value
    items = {name: _with_lists(item) for name, item in value.items()}
    is_list = items and all(isinstance(name, int) for name in items)
    return list(items.values()) if is_list else items
