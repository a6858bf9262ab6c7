"""Buffers a table's rows, and stores them in parts.

No vendor can append to a table. So a `TableBuffer` gathers rows into parts, and gives each part once to the
vendor's `TableStore`, which makes a write cost the same at any size of table. A part's name says which rows
it has, so that rows which are delivered again can be left out.
"""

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
"""The seconds for which rows are held back, so that a table does not become a file for each row."""
PART_ROWS = 10_000
"""The most rows in one part. W&B cuts a table's file at that many."""
PART_CHARACTERS = 8_000_000
"""The size at which a part with long cells is stored, which bounds the memory that it takes."""


class RowSpan(NamedTuple):
    """An unbroken series of a table's rows, by the offsets of the first and the last."""

    first: int
    last: int
    time: int
    """The time of the newest row, in milliseconds.

    It matters because a journal that lost its end gives the same offsets to later rows.
    """

    @property
    def name(self) -> str:
        """The name of the file that holds these rows, without a suffix. `spans_in` reads it back."""
        return f"rows-{self.first:09}-{self.last:09}-{self.time}"


@dataclass(frozen=True)
class TablePart:
    """Consecutive rows of one table, which are stored as one file."""

    key: str
    rows: list[Mapping[str, Any]]
    span: RowSpan

    @property
    def columns(self) -> list[str]:
        """The columns that any row has, in the order in which they first appear."""
        return list(dict.fromkeys(column for row in self.rows for column in row))

    def cells(self, columns: list[str], convert: Callable[[Any], Any]) -> list[list[Any]]:
        """Returns the rows as lists of converted cells. A missing cell is converted from None."""
        return [[convert(row.get(column)) for column in columns] for row in self.rows]

    def csv(self) -> bytes:
        text = io.StringIO()
        columns = self.columns
        csv.writer(text).writerows([map(for_csv, columns), *self.cells(columns, for_csv)])
        return text.getvalue().encode()


class TableStore(Protocol):
    """The place where one vendor keeps the parts of tables."""

    def spans(self, key: str) -> Iterable[RowSpan]:
        """Returns what earlier uploaders have stored of this table. It is asked before the first part."""

    def put(self, part: TablePart) -> None:
        """Stores one part. After a failure, the same part may come again."""


class TableBuffer:
    """Owns the rows that wait to be stored. The uploader's thread and its file thread may call it."""

    def __init__(self, store: TableStore, warn: Callable[[str], None]) -> None:
        self._store = store
        self._warn = warn
        self._tables: dict[str, _BufferedTable] = {}
        self._waiting_since = math.inf
        """When the oldest waiting row came. It is infinite while no row waits."""
        self._lock = threading.Lock()

    @property
    def is_empty(self) -> bool:
        return self._waiting_since == math.inf

    @property
    def is_due(self) -> bool:
        """Whether rows have waited long enough for `flush` to be called."""
        return time.monotonic() - self._waiting_since >= LONGEST_WAIT

    def add(self, record: Rows) -> None:
        """Takes the rows that are not repeats. A part that is full, or that a gap ends, is stored at once."""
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
                self._waiting_since = min(self._waiting_since, time.monotonic())

    def flush(self) -> None:
        """Stores all waiting rows. After one failure the other tables are tried; a second means an outage."""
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
            self._waiting_since = math.inf

    @contextlib.contextmanager
    def kept_if_refused(self) -> Iterator[None]:
        """Wraps `flush`, and turns a refusal into a warning. The rows wait for the next flush.

        If the error were raised, it would hold up all other records, or be taken for a refusal of the
        console.
        """
        try:
            yield
        except BrokenPipeError:
            raise
        except (KindRefused, TrackerError, ConnectionError) as error:
            self._warn(f"a table's rows could not be stored, and are kept: {error}")
            with self._lock:
                self._waiting_since = time.monotonic()

    def require_stored(self) -> None:
        """Raises if rows still wait. A backend calls it at the end of `close`.

        The saved cursor then stays before the rows, and `finish` does not wait for them.
        """
        if not self.is_empty:
            raise Incompatible("it has not taken a table's last rows, which `ranktrack sync` offers again")

    def _put(self, key: str, table: _BufferedTable) -> None:
        if table.rows:
            end = table.first + len(table.rows)
            self._store.put(TablePart(key, table.rows, RowSpan(table.first, end - 1, table.time)))
            table.rows = []
            table.first = end
            table.characters = 0


class _BufferedTable:
    """The rows of one table that wait, and the spans by which a repeated row is recognised."""

    def __init__(self, stored: Iterable[RowSpan]) -> None:
        self.stored = list(stored)
        """The rows that earlier uploaders have stored."""
        self.rows: list[Mapping[str, Any]] = []
        self.first = 0
        """The offset of the first of `rows`."""
        self.time = 0
        """The time of the newest row, in milliseconds."""
        self.characters = 0
        self.taken: RowSpan | None = None
        """The latest unbroken series of rows that this uploader has taken."""

    def spans_from(self, offset: int, when: int) -> list[RowSpan]:
        """Returns the spans that may already hold rows of the record with this offset and time.

        Records come in order, so the spans before `offset` are forgotten.
        """
        self.stored = [span for span in self.stored if span.last >= offset]
        return [s for s in (*self.stored, self.taken) if s and s.last >= offset and when <= s.time]

    def append(self, offset: int, row: Mapping[str, Any], when: int) -> None:
        self.rows.append(row)
        self.characters += len(str(row))
        self.time = max(self.time, when)
        first = self.taken.first if self.taken and self.taken.last == offset - 1 else offset
        self.taken = RowSpan(first, offset, self.time)


def spans_in(names: Iterable[str]) -> list[RowSpan]:
    """Returns the spans that the names of a table's files stand for."""
    found = (re.search(r"rows-(\d+)-(\d+)-(\d+)\.\w+$", name) for name in names)
    return [RowSpan(*map(int, match.groups())) for match in found if match]
