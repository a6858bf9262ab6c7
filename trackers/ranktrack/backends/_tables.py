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

from ranktrack._model.backend import Incompatible, KindRefused
from ranktrack._model.records import Rows, TrackerError
from ranktrack.backends._text import for_csv

LONGEST_WAIT = 30.0
"""Seconds for which rows are held back."""
PART_ROWS = 10_000
PART_CHARACTERS = 8_000_000
"""W&B cuts a table's file at that many rows."""


class RowSpan(NamedTuple):
    """Which rows are stored."""

    first: int
    last: int
    time: int
    """Of the newest, in milliseconds. A journal that lost its end gives the same offsets to later rows."""

    @property
    def name(self) -> str:
        return f"rows-{self.first:09}-{self.last:09}-{self.time}"


@dataclass(frozen=True)
class TablePart:
    key: str
    rows: list[Mapping[str, Any]]
    span: RowSpan

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for row in self.rows for column in row))

    def cells(self, columns: list[str], convert: Callable[[Any], Any]) -> list[list[Any]]:
        return [[convert(row.get(column)) for column in columns] for row in self.rows]

    def csv(self) -> bytes:
        text = io.StringIO()
        columns = self.columns
        csv.writer(text).writerows([map(for_csv, columns), *self.cells(columns, for_csv)])
        return text.getvalue().encode()


class TableStore(Protocol):
    def spans(self, key: str) -> Iterable[RowSpan]:
        """What earlier uploaders have stored of this table. Asked once, before its first part."""

    def put(self, part: TablePart) -> None: ...


def spans_in(names: Iterable[str]) -> list[RowSpan]:
    """From the names of a table's files."""
    found = (re.search(r"rows-(\d+)-(\d+)-(\d+)\.\w+$", name) for name in names)
    return [RowSpan(*map(int, match.groups())) for match in found if match]


class _BufferedTable:
    def __init__(self, stored: Iterable[RowSpan]) -> None:
        self.stored = list(stored)
        self.rows: list[Mapping[str, Any]] = []
        self.first = self.time = self.characters = 0
        self.taken: RowSpan | None = None
        """The latest unbroken series of rows that this uploader has taken."""

    def spans_from(self, offset: int, when: int) -> list[RowSpan]:
        """Those that may hold rows of a record. Records come in order, so the ones before it are dropped."""
        self.stored = [span for span in self.stored if span.last >= offset]
        return [s for s in (*self.stored, self.taken) if s and s.last >= offset and when <= s.time]

    def append(self, offset: int, row: Mapping[str, Any], when: int) -> None:
        self.rows.append(row)
        self.characters += len(str(row))
        self.time = max(self.time, when)
        first = self.taken.first if self.taken and self.taken.last == offset - 1 else offset
        self.taken = RowSpan(first, offset, self.time)


class TableBuffer:
    """Owns the rows that wait. The follower's thread and the file thread may call it."""

    def __init__(self, store: TableStore, warn: Callable[[str], None]) -> None:
        self._store = store
        self._warn = warn
        self._tables: dict[str, _BufferedTable] = {}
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
                self._tables[record.key] = _BufferedTable(self._store.spans(record.key))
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

    def _put(self, key: str, table: _BufferedTable) -> None:
        if table.rows:
            end = table.first + len(table.rows)
            self._store.put(TablePart(key, table.rows, RowSpan(table.first, end - 1, table.time)))
            table.rows = []
            table.first = end
            table.characters = 0
