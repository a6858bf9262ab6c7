"""Gathers a table's rows into parts. Each part is stored once, so a write costs the same at any size."""

from __future__ import annotations

import contextlib
import csv
import io
import math
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from ranktrack._model.records import Rows, TrackerError
from ranktrack._model.refusals import Incompatible, KindRefused
from ranktrack.backends._text import for_csv

LONGEST_WAIT = 30.0
"""Seconds for which rows are held back."""
PART_ROWS, PART_CHARACTERS = 10_000, 8_000_000
"""W&B cuts a table's file at that many rows."""


class Span(NamedTuple):
    """Which rows are stored."""

    first: int
    last: int
    time: int
    """Of the newest, in milliseconds. A journal that lost its end gives the same offsets to later rows."""

    @property
    def name(self) -> str:
        return f"rows-{self.first:09}-{self.last:09}-{self.time}"


@dataclass(frozen=True)
class Part:
    key: str
    rows: list[Mapping[str, Any]]
    span: Span

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for row in self.rows for column in row))

    def cells(self, columns: list[str], convert: Callable[[Any], Any]) -> list[list[Any]]:
        return [[convert(row.get(column)) for column in columns] for row in self.rows]

    def csv(self) -> bytes:
        text, columns = io.StringIO(), self.columns
        csv.writer(text).writerows([map(for_csv, columns), *self.cells(columns, for_csv)])
        return text.getvalue().encode()


class Store(Protocol):
    def spans(self, key: str) -> Iterable[Span]:
        """What earlier uploaders have stored of this table. Asked once, before its first part."""

    def put(self, part: Part) -> None: ...


def spans_in(names: Iterable[str]) -> list[Span]:
    """From the names of a table's files."""
    found = (re.search(r"rows-(\d+)-(\d+)-(\d+)\.\w+$", name) for name in names)
    return [Span(*map(int, match.groups())) for match in found if match]


class _Table:
    def __init__(self, stored: Iterable[Span]) -> None:
        self.stored = list(stored)
        self.rows: list[Mapping[str, Any]] = []
        self.first = self.time = self.characters = 0
        self.taken: Span | None = None
        """The latest unbroken series of rows that this uploader has taken."""

    def spans_from(self, offset: int, when: int) -> list[Span]:
        """Those that may hold rows of a record. Records come in order, so the ones before it are dropped."""
        self.stored = [span for span in self.stored if span.last >= offset]
        return [s for s in (*self.stored, self.taken) if s and s.last >= offset and when <= s.time]

    def append(self, offset: int, row: Mapping[str, Any], when: int) -> None:
        self.rows.append(row)
        self.characters += len(str(row))
        self.time = max(self.time, when)
        first = self.taken.first if self.taken and self.taken.last == offset - 1 else offset
        self.taken = Span(first, offset, self.time)


class Tables:
    """Owns the rows that wait. The follower's thread and the file thread may call it."""

    def __init__(self, store: Store, warn: Callable[[str], None]) -> None:
        self._store, self._warn = store, warn
        self._tables: dict[str, _Table] = {}
        self._since = math.inf
        self._lock = threading.Lock()

    @property
    def is_empty(self) -> bool:
        return self._since == math.inf

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self._since >= LONGEST_WAIT

    def add(self, record: Rows) -> None:
        when = math.ceil(record.time * 1000)
        with self._lock:
            if record.key not in self._tables:
                self._tables[record.key] = _Table(self._store.spans(record.key))
            table = self._tables[record.key]
            known = table.spans_from(record.offset, when)
            for offset, row in enumerate(record.rows, record.offset):
                if any(span.first <= offset <= span.last for span in known):
                    continue
                is_full = len(table.rows) >= PART_ROWS or table.characters >= PART_CHARACTERS
                if is_full or offset != table.first + len(table.rows):
                    self._put(record.key, table)
                    table.first = offset
                table.append(offset, row, when)
                self._since = min(self._since, time.monotonic())

    def flush(self) -> None:
        with self._lock:
            failures = []
            for key, table in self._tables.items():
                try:
                    self._put(key, table)
                except Exception as error:  # The store may take the other tables.
                    failures.append(error)
                    if len(failures) > 1:
                        break
            if failures:
                raise failures[0]
            self._since = math.inf

    @contextlib.contextmanager
    def kept_if_refused(self) -> Iterator[None]:
        """Around `flush`, whose failure would hold up all other records, or be taken for the console's."""
        try:
            yield
        except BrokenPipeError:
            raise
        except (KindRefused, TrackerError, ConnectionError) as error:
            self._warn(f"a table's rows could not be stored, and are kept: {error}")
            with self._lock:
                self._since = time.monotonic()

    def require_stored(self) -> None:
        """At the end of `close`. The saved position then stays before the rows, and `finish` goes on."""
        if not self.is_empty:
            raise Incompatible("it has not taken a table's last rows, which `ranktrack sync` offers again")

    def _put(self, key: str, table: _Table) -> None:
        if table.rows:
            end = table.first + len(table.rows)
            self._store.put(Part(key, table.rows, Span(table.first, end - 1, table.time)))
            table.rows, table.first, table.characters = [], end, 0
