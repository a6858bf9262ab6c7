"""W&B's rules for a run's summary: what the script reads back, and what the tracker has to be told.

The tracker derives each metric's last and best value from its points. Everything else in W&B's summary is
stored as an annotation: assigned values, texts, and statistics such as `KEY.mean`.
"""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Container, Iterator
from typing import Any

from ranktrack._model.earlier import EarlierRun

KeyPath = tuple[str, ...]
"""A key and the keys of the dictionaries around it. `{"a.b": 1}` and `{"a": {"b": 1}}` differ on W&B."""

STATISTICS = ("min", "max", "mean", "first", "last")
OWN_KEYS = frozenset(("_step", "_runtime", "_timestamp", "_wandb"))
"""The keys that W&B itself adds to each row. They are no metrics of the run."""
_LARGEST_EXACT_INTEGER = 2**53
"""Above this, a float no longer holds every integer."""


@dataclasses.dataclass(slots=True)
class _SummaryValue:
    """One key's latest value, and the statistics of its numbers."""

    last: Any = None
    has_value: bool = False
    first: float = 0
    min: float = 0
    max: float = 0
    total: float = 0
    count: int = 0
    shown_as: frozenset[str] = frozenset()
    """The statistics that `define_metric(summary=...)` has chosen."""

    @property
    def mean(self) -> float:
        return self.total / self.count if self.count else 0

    def add(self, value: Any) -> None:
        self.last = value
        self.has_value = True
        if type(value) is float or type(value) is int:
            if not self.count:
                self.first = value
                self.min = value
                self.max = value
            elif value < self.min:
                self.min = value
            elif value > self.max:
                self.max = value
            elif value != value:  # Only NaN differs from itself.
                self.min = math.nan
                self.max = math.nan
            self.total += value
            self.count += 1

    def combined_with(self, past: _SummaryValue | None) -> _SummaryValue:
        """Returns the statistics of this attempt and the earlier ones together."""
        if not (past and past.count and self.count):
            return self
        return dataclasses.replace(
            self,
            first=past.first,
            min=min(self.min, past.min),
            max=max(self.max, past.max),
            total=self.total + past.total,
            count=self.count + past.count,
        )

    def statistics(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in STATISTICS if name in self.shown_as}

    def shown(self) -> Any:
        """Returns what the script reads for this key, or None if the key is not shown."""
        if not self.has_value or "none" in self.shown_as:
            return None
        return self.statistics() or self.last


class WandbSummary:
    """Owns the tree of a run's latest values. It does no I/O, and its `RunStream` does the locking."""

    def __init__(self) -> None:
        self._tree: dict[str, Any] = {}
        self._annotated: set[KeyPath] = set()
        """The values that are not simply the last point of a metric."""
        self._hidden_past: dict[KeyPath, _SummaryValue] = {}
        """The statistics of earlier attempts that the script does not know of."""

    def add(self, path: KeyPath, value: Any) -> None:
        """Takes a value of a committed row. Only a media file or a histogram comes as a dictionary."""
        if isinstance(value, dict):
            for inner, item in leaves(value, path):
                self._leaf(inner).add(item)
        else:
            self._leaf(path).add(value)
            if isinstance(value, str | list) and not is_media(value):
                self._annotated.add(path)

    def set(self, path: KeyPath, value: Any) -> None:
        """Takes `run.summary[key] = value`, which ends the key's statistics.

        A dictionary is one value here.
        """
        self.remove(path)
        self._leaf(path).add(value)
        self._annotated.add(path)

    def remove(self, path: KeyPath) -> None:
        section = self._find(path[:-1])
        if isinstance(section, dict):
            section.pop(path[-1], None)

    def show_as(self, name: str, kinds: frozenset[str]) -> None:
        """Chooses the statistics that are shown for a key.

        W&B reads a dot in a definition's name as nesting.
        """
        self._leaf(tuple(name.split("."))).shown_as = kinds

    def as_shown(self) -> dict[str, Any]:
        """Returns the summary as the script reads it."""
        return _shown(self._tree)

    def annotations(self, given: Container[str]) -> dict[str, Any]:
        """Returns what the run's summary needs beyond each metric's last value and one best value.

        `given` has the names that were annotated before. An annotation hides what the points say, so those
        are kept up to date.
        """
        found = {}
        for path, leaf in _walk(self._tree):
            name = ".".join(path)
            if path in self._annotated or name in given:
                for inner, value in leaves(leaf.last, path, into_media=False):
                    if value is not None and not is_media(value):
                        found[".".join(inner)] = value
            wanted = leaf.shown_as.intersection(STATISTICS) - {"last"}
            is_best = wanted in ({"min"}, {"max"}) and f"{name}.{min(wanted)}" not in given
            if leaf.count and not is_best:
                combined = leaf.combined_with(self._hidden_past.get(path))
                found.update({f"{name}.{kind}": getattr(combined, kind) for kind in sorted(wanted)})
        return found

    def shapes(self) -> list[dict[str, Any]]:
        """Returns what a resume needs and the points cannot tell: the keys' nesting and statistics."""
        shapes = []
        for path, leaf in _walk(self._tree):
            for inner, value in leaves(leaf.last, path, into_media=False):
                if (len(inner) > 1 or leaf.shown_as) and not (is_media(value) or self._is_in_media(path)):
                    shape: dict[str, Any] = {"path": list(inner), "shown_as": sorted(leaf.shown_as)}
                    if leaf.shown_as & {"mean", "first"}:
                        combined = leaf.combined_with(self._hidden_past.get(path))
                        shape.update(first=combined.first, total=combined.total, count=combined.count)
                    shapes.append(shape)
        return shapes

    def resume(self, earlier: EarlierRun) -> None:
        """Rebuilds the summary of an earlier run, for a script that has asked to resume it."""
        shape_of = {".".join(shape["path"]): shape for shape in earlier.kept.get("shapes", ())}
        derived = {f"{name}.{kind}" for name, shape in shape_of.items() for kind in shape["shown_as"]}
        for name, value in (earlier.last | earlier.annotated).items():
            if value is None or (name in derived and name not in earlier.last):
                continue
            shape = shape_of.get(name, {})
            path = tuple(shape.get("path", [name]))
            self.add(path, value)
            if name in earlier.annotated:
                self._annotated.add(path)
            leaf = self._find(path)
            if isinstance(leaf, _SummaryValue) and name in earlier.lowest:
                leaf.min = earlier.lowest[name]
                leaf.max = earlier.highest[name]
                leaf.shown_as = frozenset(shape.get("shown_as", ()))
                for field in {"first", "total", "count"} & shape.keys():
                    setattr(leaf, field, shape[field])
        if earlier.next_step:
            self.add(("_step",), earlier.next_step - 1)
            self.add(("_runtime",), 0)
            self.add(("_timestamp",), time.time())

    def inherit(self, earlier: EarlierRun) -> None:
        """Keeps an earlier run's statistics out of sight, for a script that does not know of that run."""
        past = WandbSummary()
        past.resume(earlier)
        self._hidden_past = dict(_walk(past._tree))
        self._annotated |= past._annotated  # A value that is logged now must replace the one that was set.

    def _is_in_media(self, path: KeyPath) -> bool:
        """Whether the key is a field of the description of a media file."""
        return any("_type" in self._find(path[:length]) for length in range(1, len(path)))

    def _find(self, path: KeyPath) -> Any:
        node: Any = self._tree
        for key in path:
            node = node.get(key) if isinstance(node, dict) else None
        return node

    def _leaf(self, path: KeyPath) -> _SummaryValue:
        """Returns the value at `path`, and makes it if it is missing.

        A value replaces a section of the same name, and a section replaces a value.
        """
        section = self._tree
        for key in path[:-1]:
            if not isinstance(section.get(key), dict):
                section[key] = {}
            section = section[key]
        leaf = section.get(path[-1])
        if not isinstance(leaf, _SummaryValue):
            leaf = _SummaryValue()
            section[path[-1]] = leaf
        return leaf


def is_media(value: Any) -> bool:
    """Whether this is how W&B describes a file, a table or a histogram, or a list of them."""
    if isinstance(value, list):
        return any(map(is_media, value))
    return isinstance(value, dict) and "_type" in value


def leaves(value: Any, path: KeyPath = (), *, into_media: bool = True) -> Iterator[tuple[KeyPath, Any]]:
    """Yields the path and the value of everything in nested dictionaries that is no dictionary itself."""
    if isinstance(value, dict) and (into_media or not is_media(value)):
        for key, item in value.items():
            yield from leaves(item, (*path, str(key)), into_media=into_media)
    else:
        yield path, value


def _walk(section: dict[str, Any], path: KeyPath = ()) -> Iterator[tuple[KeyPath, _SummaryValue]]:
    """Yields the path and the value of each of the script's keys in a summary's tree."""
    for key, node in section.items():
        if isinstance(node, dict):
            yield from _walk(node, (*path, key))
        elif (path or (key,))[0] not in OWN_KEYS:
            yield (*path, key), node


def _shown(section: dict[str, Any]) -> dict[str, Any]:
    shown = {}
    for key, node in section.items():
        value = (_shown(node) or None) if isinstance(node, dict) else node.shown()
        if value is not None:
            shown[key] = _as_go_writes(value)
    return shown


def _as_go_writes(value: Any) -> Any:
    """Turns whole floats into integers, as wandb-core does.

    Scripts depend on that when they pass a value that they have read to `range`.
    """
    if isinstance(value, dict):
        return {key: _as_go_writes(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_as_go_writes, value))
    if isinstance(value, float) and value.is_integer() and abs(value) < _LARGEST_EXACT_INTEGER:
        return int(value)
    return value
