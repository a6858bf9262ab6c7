"""From the keys that a journal stores to the names that readers and backends see."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Literal, TypeVar

import msgspec
from msgspec.structs import replace

from ranktrack._model import entries
from ranktrack._model.entries import Best, DefinitionEntry, NamesEntry
from ranktrack._model.sources import is_own, source_of, tag_of
from ranktrack._model.text import cut

T = TypeVar("T")

Namespace = Literal["keys", "params", "patterns"]
"""Names collide only within one. A definition's pattern and axis refer to keys, and take no name."""
Convert = Callable[[Namespace, str], str]

FINDINGS_ABOUT_METRICS = "nonfinite", "outlier"
"""The kinds of finding whose key is a metric."""


class KeyNames(msgspec.Struct):
    """What the `NamesEntry`s of a journal add up to. A key that none lists is named without its source."""

    keys: dict[str, str] = {}
    params: dict[str, str] = {}
    patterns: dict[str, str] = {}
    adopted: dict[str, str] = {}
    """As in `NamesEntry`."""

    def add(self, entry: NamesEntry) -> None:
        self.keys.update(entry.keys)
        self.params.update(entry.params)
        self.patterns.update(entry.patterns)
        self.adopted.update(entry.adopted)

    def name(self, space: Namespace, stored: str) -> str:
        listed: dict[str, str] = getattr(self, space)
        return listed.get(stored) or tag_of(stored)

    def of_metrics(self, stored: Sequence[str]) -> list[str]:
        """They are distinct even if a `NamesEntry` was lost: a key whose name is taken keeps its source."""
        names = [self.name("keys", key) for key in stored]
        if len(set(names)) == len(names):
            return names
        owners = dict(zip(names, stored, strict=True))
        owners.update((key, key) for key in stored if not source_of(key))
        return [name if owners[name] == key else key for name, key in zip(names, stored, strict=True)]

    def apply(self, entry: T) -> T:
        return with_keys(entry, self.name)

    def counts_own_steps(self, stored: str) -> bool:
        """Whether the metric's steps are not the training's, so that no step abandons them."""
        return is_own(stored) and stored not in self.adopted


def with_keys(entry: T, convert: Convert) -> T:
    """The entry, with every key in it converted. One that has no key is returned as it is."""

    def metric(key: str) -> str:
        return convert("keys", key)

    def param(name: str) -> str:
        return convert("params", name)

    def other(key: str) -> str:
        return record_key(key, convert)

    match entry:
        case entries.PointBatch():
            return entry._replace(keys=tuple(map(metric, entry.keys)))
        case (
            entries.RowsEntry()
            | entries.HistogramEntry()
            | entries.NewMedia()
            | entries.ImageEntry()
            | entries.MediaEntry()
        ):
            return replace(entry, key=other(entry.key))
        case entries.TextEntry():
            return replace(entry, name=other(entry.name))
        case entries.AnnotationEntry():
            return replace(entry, summary=rekeyed(entry.summary, other))
        case entries.BestEntry():
            return replace(entry, values=rekeyed(entry.values, metric), steps=rekeyed(entry.steps, metric))
        case entries.LastEntry():
            return replace(entry, values=rekeyed(entry.values, metric))
        case entries.ParamsEntry():
            dropped = tuple(map(param, entry.dropped))
            return replace(entry, values=rekeyed(entry.values, param), dropped=dropped)
        case entries.DefinitionEntry():
            x = entry.x and convert("patterns", entry.x)
            return replace(entry, pattern=convert("patterns", entry.pattern), x=x)
        case entries.FindingEntry() if entry.key and entry.what in FINDINGS_ABOUT_METRICS:
            key = metric(entry.key)
            return replace(entry, key=key, text=requoted(entry.text, entry.key, key))
    return entry


def record_key(key: str, convert: Convert) -> str:
    """For all but metrics. ranktrack's own series are only metrics, so here their prefixes mean nothing."""
    return key if is_own(key) else convert("keys", key)


def rekeyed(values: Mapping[str, T], convert: Callable[[str], str]) -> dict[str, T]:
    return {convert(key): value for key, value in values.items()}


def requoted(text: str, old: str, new: str) -> str:
    """A finding's text, with another name for its key."""
    return text.replace(repr(cut(old, 100)), repr(cut(new, 100)))


# MERGED from definitions: What the calls of `define_metric` add up to.


def best_of(key: str, definitions: Sequence[DefinitionEntry]) -> Best | None:
    """The latest definition that says so wins. A key such as "recall[cat]" also matches itself."""
    for definition in reversed(definitions):
        if definition.best and (key == definition.pattern or fnmatchcase(key, definition.pattern)):
            return definition.best
    return None


def best_name(key: str) -> str:
    return f"{key}.best"


def last_name(key: str) -> str:
    return f"{key}.last"
