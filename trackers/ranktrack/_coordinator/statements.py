"""Lets what several ranks say alike about the run count once. No I/O."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from ranktrack._model.entries import AnnotationEntry, DefinitionEntry, ReferenceEntry


class Statements:
    """Owns what this attempt's ranks have defined, annotated and referred to, and who said it."""

    def __init__(self, tags: Iterable[str]) -> None:
        self._tags = set(tags)
        self._definers: dict[tuple[str, str | None, str | None], int] = {}
        self._latest: dict[str, tuple[str, str | None, str | None]] = {}
        self._values: dict[str | None, tuple[int, Any]] = {}  # by name; the notes have none
        self._references: dict[tuple[str, str], int] = {}

    def is_new_definition(self, entry: DefinitionEntry) -> bool:
        """Only the rank that was the first to make a definition can go back to it."""
        definition = entry.pattern, entry.x, entry.best
        is_first = self._definers.setdefault(definition, entry.rank) == entry.rank
        if is_new := is_first and self._latest.get(entry.pattern) != definition:
            self._latest[entry.pattern] = definition
        return is_new

    def is_new_reference(self, entry: ReferenceEntry) -> bool:
        """The same rank may name a place again, since what is there may have changed."""
        return self._references.setdefault((entry.name, entry.uri), entry.rank) == entry.rank

    def news_in(self, entry: AnnotationEntry) -> AnnotationEntry | None:
        """Where ranks disagree the lowest one wins, whichever comes first."""
        tags = tuple(tag for tag in entry.tags if tag not in self._tags)
        self._tags.update(tags)
        notes = entry.notes if entry.notes is not None and self._set(None, entry.notes, entry.rank) else None
        summary = {name: value for name, value in entry.summary.items() if self._set(name, value, entry.rank)}
        is_news = tags or summary or notes is not None
        return replace(entry, tags=tags, notes=notes, summary=summary) if is_news else None

    def _set(self, name: str | None, value: Any, rank: int) -> bool:
        """Returns whether that changes it."""
        old = self._values.get(name)
        if old and old[0] < rank:
            return False
        self._values[name] = rank, value
        return old is None or old[1] != value
