"""The ranks' values as they arrived, and how the rules get at those of a few keys."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ranktrack._model import messages
from ranktrack._model.arrays import Floats, Indexes, Mask
from ranktrack._model.text import words_of

KEY, ROUND, LAP, STEP, VISIT, RANK, TIME, WEIGHT, VALUE = FIELDS = range(9)
"""The rows of an array of samples, which has a column for each logged value."""
ORDER = slice(ROUND, VISIT + 1)
"""These put a key's values in the order in which they were logged."""

MAX_HISTORY_BYTES = 32 << 20
_MAX_BATCHES = 16
_MAX_LAYOUTS = 64
_MESSAGE_BYTES = 300  # beside its arrays
_AT_ONCE = 128 << 10  # bytes: larger temporaries cost more in page faults than they save
_SENT = np.array([STEP, TIME, WEIGHT, LAP, VISIT])  # as in `messages.VALUE_COLUMNS`
_ROW_BYTES = 8 * len(_SENT)


class ValueBatch(NamedTuple):
    """Messages and their ranks: either tables that all have these keys, or values with a key each."""

    keys: Indexes
    ranks: list[int]
    sent: list[messages.Values]
    is_finite: bool
    """True if all values are known to be finite."""

    @classmethod
    def joined(cls, batches: Sequence[ValueBatch]) -> ValueBatch:
        """For batches of one layout."""
        keys = batches[0].keys if batches[0].layout else np.concatenate([batch.keys for batch in batches])
        ranks = list[int]()
        sent = list[messages.Values]()
        for batch in batches:
            ranks += batch.ranks
            sent += batch.sent
        return cls(keys, ranks, sent, all(batch.is_finite for batch in batches))

    @property
    def layout(self) -> bytes:
        """Stands for the keys of a table; empty if these are no tables."""
        return self.sent[0].key_ids if self.sent[0].is_table else b""

    @property
    def nbytes(self) -> int:
        """Roughly, for tables: a few messages stand for all, since there may be many thousands."""
        if not self.layout:
            return len(self.keys) * (_ROW_BYTES + 24) + len(self.sent) * _MESSAGE_BYTES
        some = self.sent[:: 1 + len(self.sent) // 64]
        sizes = (len(m.values) + len(m.rows) + len(m.key_ids) + _MESSAGE_BYTES for m in some)
        return sum(sizes) * len(self.sent) // len(some)

    def nonfinite_keys(self) -> Indexes:
        """A key may be named more than once."""
        found = [self.keys[:0]]
        start = 0
        for values in self._values():
            is_finite = np.isfinite(values)
            if not is_finite.all():
                keys = self.keys if self.layout else self.keys[start : start + len(values)]
                found.append(keys[~is_finite.all(0 if self.layout else 1)])
            start += len(values)
        return np.concatenate(found) if found[1:] else found[0]

    def first_nonfinite(self, is_wanted: Mask) -> Floats:
        """Samples that include the earliest NaN or infinity of each wanted key."""
        if not self.layout:
            found = self.samples(is_wanted)
            return found[:, ~np.isfinite(found[VALUE])]
        rows = self._rows()
        order = np.lexsort(rows[ORDER][::-1])
        is_bad = np.concatenate([~np.isfinite(values) for values in self._values()])[order]
        columns = np.flatnonzero(is_wanted[self.keys] & is_bad.any(0))
        found = rows[:, order[is_bad[:, columns].argmax(0)]]
        found[KEY] = self.keys[columns]
        return found

    def samples(self, is_wanted: Mask, most_steps: int | None = None) -> Floats:
        """Each rank's are in order. `is_wanted` has a place for each key's number.

        With `most_steps`, tables are thinned to about so many rows a message, at the same steps on all ranks.
        """
        places = is_wanted[self.keys].nonzero()[0]
        if not len(places):
            return np.empty((len(FIELDS), 0))
        if not self.layout:
            found = self._rows(places)
            found[KEY], found[VALUE] = self.keys[places], np.concatenate(list(self._values()))[places, 0]
            return found
        values = np.concatenate([values.take(places, 1) for values in self._values()])
        chosen = None
        if most_steps and (halvings := ((len(values) - 1) // (most_steps * len(self.sent))).bit_length()):
            # Multiples of the golden ratio spread evenly, whatever the stride of the steps.
            chosen = (self._sent_rows()[:, messages.STEP] * 0.6180339887 % 1 < 0.5**halvings).nonzero()[0]
            values = values[chosen]
        found = np.empty((len(FIELDS), len(places), len(values)))
        found[:] = self._rows(chosen)[:, None]
        found[KEY], found[VALUE] = self.keys[places, None], values.T
        return found.reshape(len(FIELDS), -1)

    def _values(self) -> Iterator[Floats]:
        """A piece at a time, with a row for each row that was sent."""
        width = len(self.keys) if self.layout else 1
        count = max(1, _AT_ONCE // len(self.sent[-1].values))
        for start in range(0, len(self.sent), count):
            packed = b"".join([message.values for message in self.sent[start : start + count]])
            yield np.frombuffer(packed).reshape(-1, width)

    def _sent_rows(self) -> Floats:
        return np.frombuffer(b"".join([message.rows for message in self.sent])).reshape(-1, len(_SENT))

    def _rows(self, chosen: Indexes | None = None) -> Floats:
        """A sample for each row that was sent, with no key and no value yet."""
        ends = np.array([len(message.rows) for message in self.sent]).cumsum() // _ROW_BYTES
        chosen = np.arange(ends[-1]) if chosen is None else chosen
        senders = np.array([self.ranks, [message.round for message in self.sent]])
        found = np.empty((len(FIELDS), len(chosen)))
        found[_SENT] = self._sent_rows().take(chosen, 0).T
        found[RANK], found[ROUND] = senders.take(ends.searchsorted(chosen, "right"), 1)
        return found


def samples_of(batches: Iterable[ValueBatch], key: int, key_count: int) -> Floats:
    is_wanted = np.zeros(key_count, bool)
    is_wanted[key] = True
    return np.concatenate([np.empty((len(FIELDS), 0)), *(b.samples(is_wanted) for b in batches)], axis=1)


def is_placeholder(values: Floats | float) -> Mask:
    """What pipeline stages log for a loss that they do not have."""
    found: Mask = np.equal(values, 0) | np.equal(values, -1)
    return found


class BatchHistory:
    """The latest batches of each layout, so that a key that is seldom logged has a past too."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._layouts: dict[bytes, deque[tuple[ValueBatch, int]]] = {}  # the least recently used first

    def __iter__(self) -> Iterator[ValueBatch]:
        return (batch for batches in self._layouts.values() for batch, _ in batches)

    def add(self, batch: ValueBatch) -> None:
        batches = self._layouts[batch.layout] = self._layouts.pop(batch.layout, deque())
        batches.append((batch, size := batch.nbytes))
        self.nbytes += size
        if len(batches) > _MAX_BATCHES:
            self._forget_oldest(batch.layout)
        while len(self._layouts) > _MAX_LAYOUTS:
            self._forget_oldest(next(iter(self._layouts)))
        while self.nbytes > MAX_HISTORY_BYTES:
            self._forget_oldest(max(self._layouts, key=lambda layout: self._layouts[layout][0][1]))

    def _forget_oldest(self, layout: bytes) -> None:
        self.nbytes -= self._layouts[layout].popleft()[1]
        if not self._layouts[layout]:
            del self._layouts[layout]


# MERGED from key_names: What a key's name says about whether its values should be alike on all ranks.


def _any_of(words: str) -> re.Pattern[str]:
    return re.compile(f"(?:{'|'.join(words.split())})s?")


_QUALITY_WORDS = "loss losses nll ppl perplexity entropy mse rmse mae bpb bpc acc accuracy"
_QUALITY = _any_of(rf"\w*loss {_QUALITY_WORDS}")
_MAYBE_QUALITY = re.compile(_QUALITY_WORDS.replace(" ", "|"))  # quick, for runs with many thousands of keys
_PER_RANK = _any_of(
    r"\w*time timer timing duration elapsed latency wait eta sec second ms us speed throughput per fps sps "
    r"tps wps mfu \w*flop perf system sys cpu gpu cuda \w*mem memory ram vram rss alloc allocated reserved "
    r"byte [kmg]i?b util utilization power temp temperature disk io net queue rank index idx id seed stage "
    r"shard count num sum size len length seen"
)
_NOT_QUALITY = _any_of(r"\w*time timer timing duration sec second ms \w*mem memory sum count num stage")


def is_quality(key: str) -> bool:
    """Whether it measures the model, as a loss does, and so should be alike from the first step on."""
    return bool(_MAYBE_QUALITY.search(key.lower())) and _has(_QUALITY, key) and not _has(_NOT_QUALITY, key)


def may_be_alike(key: str) -> bool:
    """False for timings, resources and counts."""
    return is_quality(key) or not _has(_PER_RANK, key)


def _has(words: re.Pattern[str], key: str) -> bool:
    return any(map(words.fullmatch, words_of(key)))
