"""Lets what several ranks say alike about the run count once. No I/O."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from ranktrack._model.entries import (
    AnnotationEntry,
    ConfigEntry,
    DefinitionEntry,
    ParamsEntry,
    ReferenceEntry,
    WandbStateEntry,
)

_Definition = tuple[str, str | None, str | None]
_DROPPED = object()


class Statements:
    """Owns what this attempt's ranks have set, defined, annotated and referred to, and who said it."""

    def __init__(self, tags: Iterable[str]) -> None:
        self._tags = set(tags)
        self._times_by_rank: Counter[tuple[_Definition, int]] = Counter()
        self._most_times: Counter[_Definition] = Counter()
        self._definitions: list[_Definition] = []  # the latest is last
        self._values: dict[str | None, tuple[int, Any]] = {}  # by name; the notes have none
        self._params: dict[str, tuple[int, Any]] = {}
        self._references: dict[tuple[str, str], int] = {}
        self._not_of_config: set[str] = set()
        self._configs: dict[int, set[str]] = {}  # the names of each rank's W&B config
        self._earlier_config: set[str] = set()
        self._latest: dict[str, tuple[int, Any]] = {}

    def resume(self, config: Iterable[str]) -> None:
        """`config` has the params that are an earlier attempt's W&B config."""
        self._earlier_config = set(config)

    def is_new_definition(self, entry: DefinitionEntry) -> bool:
        """The nth time that a rank makes a definition counts if no other rank has made it n times."""
        definition = entry.pattern, entry.x, entry.best
        self._times_by_rank[definition, entry.rank] += 1
        if self._times_by_rank[definition, entry.rank] <= self._most_times[definition]:
            return False
        self._most_times[definition] += 1
        if self._most_times[definition] > 1:
            place = self._definitions.index(definition)
            if not any(_may_override(later, definition) for later in self._definitions[place + 1 :]):
                return False  # as when a loop repeats its definitions at every step
            del self._definitions[place]
        self._definitions.append(definition)
        return True

    def is_new_reference(self, entry: ReferenceEntry) -> bool:
        """The same rank may name a place again, since what is there may have changed."""
        return self._references.setdefault((entry.name, entry.uri), entry.rank) == entry.rank

    def params_in(self, entry: ParamsEntry) -> ParamsEntry | None:
        """All of rank 0's, and what another rank adds or changes that no lower one has set."""
        values = {
            name: value
            for name, value in entry.values.items()
            if _set(self._params, name, value, entry.rank) or entry.rank == 0
        }
        if not entry.of_config:
            self._not_of_config.update(entry.values)
        dropped = tuple(
            name
            for name in entry.dropped
            if name not in self._not_of_config and _set(self._params, name, _DROPPED, entry.rank)
        )
        return replace(entry, values=values, dropped=dropped) if values or dropped else None

    def dropped_by(self, entry: ConfigEntry) -> ParamsEntry | None:
        """What this rank's config had before and has no longer."""
        names = {leaf.param for leaf in entry.leaves}
        gone = self._configs.get(entry.rank, set()) - names
        self._configs[entry.rank] = names
        return self.params_in(ParamsEntry({}, entry.time, entry.rank, tuple(sorted(gone))))

    def take_stale_config(self) -> tuple[str, ...]:
        """The params of an earlier attempt's config that this attempt's does not have."""
        if not self._configs:
            return ()
        stale = self._earlier_config - self._params.keys()
        self._earlier_config = set()
        return tuple(sorted(stale))

    def is_new_state(self, entry: ConfigEntry | WandbStateEntry) -> bool:
        """For the kinds of which the lowest rank's latest one counts."""
        state = entry.leaves if isinstance(entry, ConfigEntry) else entry.state
        return _set(self._latest, type(entry).__name__, state, entry.rank)

    def news_in(self, entry: AnnotationEntry) -> AnnotationEntry | None:
        tags, notes = tuple(tag for tag in entry.tags if tag not in self._tags), entry.notes
        self._tags.update(tags)
        if notes is not None and not _set(self._values, None, notes, entry.rank):
            notes = None
        summary = {name: x for name, x in entry.summary.items() if _set(self._values, name, x, entry.rank)}
        is_news = tags or summary or notes is not None
        return replace(entry, tags=tags, notes=notes, summary=summary) if is_news else None


def _set(values: dict[Any, tuple[int, Any]], name: str | None, value: Any, rank: int) -> bool:
    """Returns whether that changes it. Where ranks disagree the lowest one wins, whichever comes first."""
    old = values.get(name)
    if old and old[0] < rank:
        return False
    values[name] = rank, value
    return old is None or old[1] != value


def _may_override(later: _Definition, earlier: _Definition) -> bool:
    """Two patterns can match the same key only if they agree up to the first wildcard."""
    first, second = (re.split(r"[*?\[]", definition[0])[0] for definition in (later, earlier))
    differs = any(new and old and new != old for new, old in zip(later[1:], earlier[1:], strict=True))
    return differs and (first.startswith(second) or second.startswith(first))
