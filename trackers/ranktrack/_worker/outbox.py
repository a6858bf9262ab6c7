"""What a rank has logged and rank 0 has not yet taken."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Mapping

from ranktrack._model.tables import VALUES, Event, Table
from ranktrack._worker.buffer import Chunk
from ranktrack._worker.steps import Stamper

MAX_BYTES = 128 << 20
_ITEM_BYTES = 256  # what an item costs beside its data
_DROPPABLE = ("console", "system")


class Outbox:
    """One thread puts and another takes, without a lock. Past `MAX_BYTES`, values are dropped and counted."""

    def __init__(self, warn: Callable[[str, str], None]) -> None:
        self.put_bytes = self.taken_bytes = 0
        self.confirmed_bytes = 0
        """Set by whoever takes, once rank 0 has it."""
        self.dropped = 0
        self._items: deque[tuple[int, Table | Event]] = deque()
        self._stamper: Stamper | None = None
        self._held: list[tuple[list[Chunk], int] | Event] = []
        self._held_bytes = self._values_until = 0
        self._warn = warn

    @property
    def is_started(self) -> bool:
        return self._stamper is not None

    @property
    def has_values(self) -> bool:
        return self._held_bytes > 0 or self._values_until > self.confirmed_bytes

    def start(self, next_steps: Mapping[str, int]) -> None:
        """Values are held until it is known which steps a resumed run goes on from."""
        self._stamper = Stamper(next_steps)
        held, self._held, self._held_bytes = self._held, [], 0
        for item in held:
            if isinstance(item, tuple):
                self.put_values(*item)
            else:
                self.put_mark(item)

    def abandon_values(self) -> None:
        self._held.clear()
        self.start({})

    def put_mark(self, event: Event) -> None:
        """An event that says something about the values before it, and so must not overtake them."""
        if self._stamper:
            self.put_events([event])
        elif not self._held or self._held[-1] != event:
            self._held.append(event)

    def put_values(self, chunks: list[Chunk], epoch: int) -> None:
        if self._stamper is None:
            self._hold(chunks, epoch)
            return
        for table in self._stamper.tables(chunks, epoch):
            if self.put_bytes - self.taken_bytes < MAX_BYTES:
                self._put(table, len(table.data) + 6 * sum(map(len, table.header.keys)))
                self._values_until = self.put_bytes
            else:
                width = len(table.header.keys)
                self._drop(len(table.data) // 8 // (VALUES + width) * width)

    def put_events(self, events: Iterable[Event]) -> None:
        for event in events:
            if event["kind"] not in _DROPPABLE or self.put_bytes - self.taken_bytes < MAX_BYTES:
                self._put(event, 6 * len(event.get("text", "")))  # at worst every character is escaped

    def take(self, limit: int) -> tuple[list[Table], list[Event]]:
        """About `limit` bytes, and at least one row. A flush ends a batch: it is about what came before."""
        tables: list[Table] = []
        events: list[Event] = []
        while self._items and limit > 0:
            size, item = self._items.popleft()
            if isinstance(item, Table):
                row = 8 * (VALUES + len(item.header.keys))
                fits = max(limit // row, 1) * row
                if fits < len(item.data):
                    data = memoryview(item.data)
                    self._items.appendleft((size - fits, Table(item.header, data[fits:])))
                    size, item = fits, Table(item.header, data[:fits])
                tables.append(item)
            else:
                events.append(item)
            limit -= size
            self.taken_bytes += size
            if isinstance(item, dict) and item["kind"] == "flush":
                break
        return tables, events

    def _put(self, item: Table | Event, size: int) -> None:
        self._items.append((size + _ITEM_BYTES, item))
        self.put_bytes += size + _ITEM_BYTES

    def _hold(self, chunks: list[Chunk], epoch: int) -> None:
        if self._held_bytes < MAX_BYTES and chunks:
            self._held.append((chunks, epoch))
            self._held_bytes += sum(c.rows.nbytes + 40 * len(c.order) + _ITEM_BYTES for c in chunks)
        elif chunks:
            self._drop(sum(chunk.rows[:, VALUES:].size for chunk in chunks))

    def _drop(self, count: int) -> None:
        self.dropped += count
        self._warn(f"over {MAX_BYTES >> 20} MiB of values wait for rank 0; newer ones are dropped", "outbox")
