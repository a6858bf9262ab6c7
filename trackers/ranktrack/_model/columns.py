"""What a name in a search means: a field of the run, a param or a summary value."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, Literal, NamedTuple

from ranktrack._model.conditions import number
from ranktrack._model.records import TrackerError

FIELDS = (
    *("id", "name", "project", "group", "tags", "parent", "status"),
    *("started", "duration", "world_size", "last_step", "dir"),
)
_ALIASES = {"tag": "tags", "step": "last_step", "ranks": "world_size"}
Source = Literal["fields", "params", "summary"]
_LOGGED: tuple[Source, ...] = ("params", "summary")
Row = Mapping[Source, Mapping[str, Any]]


class Column(NamedTuple):
    source: Source
    key: str

    @property
    def full_name(self) -> str:
        return self.key if self.source == "fields" else f"{self.source}.{self.key}"

    def of(self, row: Row) -> Any:
        """None if the run lacks it."""
        return row[self.source].get(self.key)


class Columns:
    """The names that any of the rows has. `note` is told how a name with two meanings was read."""

    def __init__(self, rows: Sequence[Row], note: Callable[[str], None]) -> None:
        self._rows, self._note = rows, note
        self._keys = {source: set[str]().union(*(row[source] for row in rows)) for source in _LOGGED}

    def all(self) -> dict[str, Column]:
        fields = [Column("fields", key) for key in FIELDS]
        return {column.full_name: column for column in (*fields, *self._logged())}

    def find(self, name: str, *, for_text: bool = False) -> Column:
        """A field comes before a param, and a param before a summary value."""
        if not (found := self._meanings(name)):
            raise TrackerError(self._unknown(name))
        first, *others = found
        if first.source == "params" and others and not for_text and not self._has_numbers(first):
            first, others = others[0], [first]  # as with the param loss="mse" and the metric loss
        if others:
            meant = "the run's own" if first.source == "fields" else first.full_name
            self._note(f"{name!r} is read as {meant}. For the other, write {others[0].full_name}")
        return first

    def split(self, texts: Iterable[str]) -> Iterator[str]:
        """Commas part names, unless a key has them."""
        for text in texts:
            is_one = self._meanings(text) or self._meanings(text.removeprefix("-"))
            yield from [text] if is_one else filter(None, map(str.strip, text.split(",")))

    def chosen(self, texts: Iterable[str]) -> dict[str, Column]:
        """By their headings: a name as it was given, and a shell pattern's matches as briefly as is clear."""
        found: dict[str, Column] = {}
        for name in self.split(texts):
            matches = {} if self._meanings(name) else self._matching(name)
            found |= matches or {name: self.find(name)}
        return found

    def _logged(self) -> list[Column]:
        return [Column(source, key) for source in _LOGGED for key in sorted(self._keys[source])]

    def _meanings(self, name: str) -> list[Column]:
        prefix, _, rest = name.partition(".")
        if named := [Column(s, rest) for s in _LOGGED if s == prefix and rest in self._keys[s]]:
            return named
        found = [Column(source, name) for source in _LOGGED if name in self._keys[source]]
        field = name if name in FIELDS else _ALIASES.get(name)
        return [Column("fields", field), *found] if field else found

    def _matching(self, pattern: str) -> dict[str, Column]:
        return {
            column.key if self._meanings(column.key) == [column] else column.full_name: column
            for column in self._logged()
            if fnmatchcase(column.key, pattern) or fnmatchcase(column.full_name, pattern)
        }

    def _has_numbers(self, column: Column) -> bool:
        return any(number(column.of(row)) is not None for row in self._rows)

    def _unknown(self, name: str) -> str:
        problem = f"no run has a param, summary value or field {name!r}"
        if (key := name.removeprefix("summary.").removesuffix(".best")) in self._keys["summary"]:
            return (
                f"{problem}: a run has it if it called define_metric({key!r}, best='min') or 'max'. "
                f"For the last value, write {key}"
            )
        logged = sorted(set[str]().union(*self._keys.values()))
        known, word = {key.lower(): key for key in (*FIELDS, *_ALIASES, *logged)}, name.lower()
        ends = [key for key in known if _last_part(key) == _last_part(word)]
        close = dict.fromkeys([*difflib.get_close_matches(word, known), *ends])
        if close:
            return f"{problem}. Did you mean {' or '.join(repr(known[key]) for key in list(close)[:4])}?"
        some = [key for key in logged if not key.startswith("system/")]
        return f"{problem}. There are {', '.join([*FIELDS, *some[:20]])}{', ...' * (len(some) > 20)}"


def _last_part(name: str) -> str:
    return name.replace("/", ".").rpartition(".")[2]
