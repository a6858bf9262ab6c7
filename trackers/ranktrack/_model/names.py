"""Turns the keys that a journal stores into the names that readers and backends see.

A *stored key* begins with the id of its source, as in "<1>/loss", so that two sources never share a series.
Its *name* is usually the rest, "loss". The coordinator chooses another name where two would collide, and
journals its choices as `NamesEntry`s, which `KeyNames` adds up. `with_keys` knows where in each kind of
entry the keys are. The end of the file names the summary values that are derived from a key.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Literal, TypeVar

import msgspec
from msgspec.structs import replace

from ranktrack._model import entries
from ranktrack._model.entries import Best, DefinitionEntry, NamesEntry
from ranktrack._model.sources import is_own, source_of, tag_of
from ranktrack._model.text import cut, matches_pattern

T = TypeVar("T")

Namespace = Literal["keys", "params", "patterns"]
"""Names collide only within one namespace. "patterns" is for the patterns and axes of definitions."""
Convert = Callable[[Namespace, str], str]

FINDINGS_ABOUT_METRICS = "nonfinite", "outlier", "spike", "divergence"
"""The kinds of finding whose `key` is a metric."""

_QUOTED_KEY_LENGTH = 100
"""A finding's text quotes at most this many characters of its key."""


class KeyNames(msgspec.Struct):
    """The sum of a journal's `NamesEntry`s, whose fields it has. The index saves it."""

    keys: dict[str, str] = {}
    params: dict[str, str] = {}
    patterns: dict[str, str] = {}
    adopted: dict[str, str] = {}

    def add(self, entry: NamesEntry) -> None:
        self.keys.update(entry.keys)
        self.params.update(entry.params)
        self.patterns.update(entry.patterns)
        self.adopted.update(entry.adopted)

    def name(self, space: Namespace, stored: str) -> str:
        """Returns a stored key's name. A key that no entry lists is named without its source's id."""
        listed: dict[str, str] = getattr(self, space)
        return listed.get(stored) or tag_of(stored)

    def of_metrics(self, stored: Sequence[str]) -> list[str]:
        """Returns a distinct name for each metric.

        Two names can be equal if a `NamesEntry` was lost. Then one key gets the name, preferably a key of the
        tracker's, and the others keep their source's id.
        """
        names = [self.name("keys", key) for key in stored]
        if len(set(names)) == len(names):
            return names
        owners = dict(zip(names, stored, strict=True))
        owners.update((key, key) for key in stored if not source_of(key))
        return [name if owners[name] == key else key for name, key in zip(names, stored, strict=True)]

    def apply(self, entry: T) -> T:
        """Returns the entry with names in place of its stored keys."""
        return with_keys(entry, self.name)

    def counts_own_steps(self, stored: str) -> bool:
        """Returns whether this is a system metric or a phase.

        Their steps are not the training's, so no rewind abandons them.
        """
        return is_own(stored) and stored not in self.adopted


def with_keys(entry: T, convert: Convert) -> T:
    """Returns the entry with every key in it converted. An entry that has no key is returned as it is."""

    def metric(key: str) -> str:
        return convert("keys", key)

    def param(name: str) -> str:
        return convert("params", name)

    def record(key: str) -> str:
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
            return replace(entry, key=record(entry.key))
        case entries.TextEntry():
            return replace(entry, name=record(entry.name))
        case entries.AnnotationEntry():
            return replace(entry, summary=rekeyed(entry.summary, record))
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
    """Converts the key of a record that is no metric.

    Only metrics have the prefixes "system/" and "time/" reserved, so a record keeps such a key unchanged.
    """
    return key if is_own(key) else convert("keys", key)


def rekeyed(values: Mapping[str, T], convert: Callable[[str], str]) -> dict[str, T]:
    return {convert(key): value for key, value in values.items()}


def requoted(text: str, old: str, new: str) -> str:
    """Returns a finding's text with another name for the key that it quotes."""
    return text.replace(repr(cut(old, _QUOTED_KEY_LENGTH)), repr(cut(new, _QUOTED_KEY_LENGTH)))


def best_of(key: str, definitions: Sequence[DefinitionEntry]) -> Best | None:
    """Returns whether the key's best value is its "min" or its "max", by the latest definition that says."""
    for definition in reversed(definitions):
        if definition.best and matches_pattern(key, definition.pattern):
            return definition.best
    return None


def best_name(key: str) -> str:
    """Returns the name of the summary value that holds the key's best value."""
    return f"{key}.best"


def last_name(key: str) -> str:
    """Returns the name under which backends get the last surviving value of a key that was rewound."""
    return f"{key}.last"
