"""What the rules about logged values work on.

A `ValueBatch` wraps the ranks' messages as they arrived, without copying them. A rule asks it for the
*samples* of the few keys that it cares about. Samples are an array with a column for each logged value, and
the rows that are named below. The functions at the end tell from a key's name what to expect of its values.
"""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ranktrack._diagnosis.rules.base import FindingUpdate, JobState
from ranktrack._model import messages
from ranktrack._model.aggregations import Reduce
from ranktrack._model.arrays import Floats, Indexes, Mask
from ranktrack._model.entries import TextEntry
from ranktrack._model.records import Finding
from ranktrack._model.text import words_of

FIELDS = range(9)
KEY, ROUND, LAP, STEP, VISIT, RANK, TIME, WEIGHT, VALUE = FIELDS
"""These are the rows of an array of samples."""
ORDER = slice(ROUND, VISIT + 1)
"""These rows put a key's values into the order in which they were logged."""

MAX_HISTORY_BYTES = 32 << 20
_MOST_BATCHES = 16
_MOST_LAYOUTS = 64
"""The history keeps at most so many bytes, so many batches of each layout, and so many layouts."""
_SENT_FIELDS = np.array([STEP, TIME, WEIGHT, LAP, VISIT])
"""Each row of a message has these fields, in the order of `messages.VALUE_COLUMNS`."""
_ROW_BYTES = 8 * len(_SENT_FIELDS)
_VALUE_BYTES = 24
"""Outside a table, each value takes this much beside its row: itself, its key's id and its key's number."""
_MESSAGE_BYTES = 300
"""Python takes about this much for a message, beside its arrays."""
_PIECE_BYTES = 128 << 10
"""Values are scanned in pieces of this size. Larger temporaries cost more in page faults than they save."""
_GOLDEN_RATIO = 0.6180339887
"""The fractions of its multiples are spread evenly, whatever the stride of the steps."""

_MAYBE_LOSS = re.compile("loss|nll|ppl|perplexity|objective|crossentropy|xent|ce|mse|mae|bpb|bpc")
_LOSS = re.compile(rf"\w*loss(es)?|rmse|{_MAYBE_LOSS.pattern}")
_ABOUT_A_LOSS = re.compile(
    r"(\w*time|timer|timing|duration|sec|second|ms|\w*mem|memory|sum|count|num|stage|scale|mask|weight)s?"
)
"""A key with one of these words, such as `loss_time`, is no loss."""
_GRADIENT_NORM = re.compile(r"grad(ient)?s?[\W_]*(\w{1,6}_)?norm|\bgnorm")
_PER_RANK = re.compile(
    r"(\w*time|timer|timing|duration|elapsed|latency|wait|eta|sec|second|ms|us|speed|throughput|per|[fstw]ps"
    r"|mfu|\w*flop|perf|system|sys|cpu|gpu|cuda|\w*mem|memory|v?ram|rss|alloc|allocated|reserved|byte|[kmg]i?b"
    r"|util|utilization|power|temp|temperature|disk|io|net|queue|rank|index|idx|id|seed|stage|shard|count|num"
    r"|sum|size|len|length|seen|token)s?"
)


class ValueRule:
    """Finds one kind of trouble in the logged values. Each run has its own, and one thread calls it."""

    def __init__(self, names: Sequence[str], reductions: Sequence[Reduce]) -> None:
        """Both sequences are indexed by the keys' numbers, and grow as keys are added."""
        self._names = names
        self._reductions = reductions

    def check(
        self, batches: Sequence[ValueBatch], job: JobState
    ) -> Iterable[Finding | FindingUpdate | TextEntry]:
        """Takes the values since the last check. It gives new or changed findings, and texts to store.

        A finding replaces the earlier one with its kind and key. Its `key` must come from `self._names`, and
        its `time` says when its first value was logged.
        """
        raise NotImplementedError


class ValueBatch(NamedTuple):
    """Some messages with values, and their senders.

    Either all messages are *dense*, with a value in each row for each of the same `keys`. Or none is, and
    `keys` has an item for each value.
    """

    keys: Indexes
    ranks: list[int]
    sent: list[messages.Values]
    is_finite: bool
    """This is true if all values are known to be finite, which spares a scan."""

    @classmethod
    def joined(cls, batches: Sequence[ValueBatch]) -> ValueBatch:
        """Joins batches that have the same layout."""
        keys = batches[0].keys if batches[0].layout else np.concatenate([batch.keys for batch in batches])
        ranks: list[int] = []
        sent: list[messages.Values] = []
        for batch in batches:
            ranks += batch.ranks
            sent += batch.sent
        return cls(keys, ranks, sent, all(batch.is_finite for batch in batches))

    @property
    def layout(self) -> bytes:
        """Returns what identifies the keys of a dense batch. It is empty for any other batch."""
        return self.sent[0].key_ids if self.sent[0].is_table else b""

    @property
    def nbytes(self) -> int:
        """Estimates the memory that it keeps alive. About 64 dense messages stand for all the thousands."""
        if not self.layout:
            return len(self.keys) * (_ROW_BYTES + _VALUE_BYTES) + len(self.sent) * _MESSAGE_BYTES
        some = self.sent[:: 1 + len(self.sent) // 64]
        sizes = (len(each.values) + len(each.rows) + len(each.key_ids) + _MESSAGE_BYTES for each in some)
        return sum(sizes) * len(self.sent) // len(some)

    def nonfinite_keys(self) -> Indexes:
        """Returns the keys that have a NaN or an infinity. A key may be named more than once."""
        found = []
        start = 0
        for values in self._value_pieces():
            is_finite = np.isfinite(values)
            if not is_finite.all():
                if self.layout:
                    found.append(self.keys[~is_finite.all(0)])
                else:
                    found.append(self.keys[start : start + len(values)][~is_finite.all(1)])
            start += len(values)
        return np.concatenate(found) if found else self.keys[:0]

    def first_nonfinite(self, is_wanted: Mask) -> Floats:
        """Returns samples that include the earliest NaN or infinity of each wanted key."""
        if not self.layout:
            samples = self.samples(is_wanted)
            return samples[:, ~np.isfinite(samples[VALUE])]
        rows = self._sent_rows().blank_samples()
        order = logging_order(rows)
        is_bad = np.concatenate([~np.isfinite(values) for values in self._value_pieces()])[order]
        columns = np.flatnonzero(is_wanted[self.keys] & is_bad.any(0))
        samples = rows[:, order[is_bad[:, columns].argmax(0)]]
        samples[KEY] = self.keys[columns]
        return samples

    def samples(self, is_wanted: Mask, most_steps: int | None = None) -> Floats:
        """Returns the samples of the wanted keys, each rank's in order. `is_wanted` is by the keys' numbers.

        With `most_steps`, dense messages are thinned to about so many rows, at the same steps on all ranks.
        """
        wanted = is_wanted[self.keys].nonzero()[0]
        if not len(wanted):
            return no_samples()
        if not self.layout:
            samples = self._sent_rows().blank_samples(wanted)
            samples[KEY] = self.keys[wanted]
            samples[VALUE] = np.concatenate(list(self._value_pieces()))[wanted, 0]
            return samples

        values = np.concatenate([values.take(wanted, 1) for values in self._value_pieces()])
        sent = self._sent_rows()
        kept_rows = None
        if most_steps and len(values) > most_steps * len(self.sent):
            # The share that is kept is a power of two, so that batches of different sizes share steps.
            halvings = ((len(values) - 1) // (most_steps * len(self.sent))).bit_length()
            spread = sent.fields[:, messages.STEP] * _GOLDEN_RATIO
            kept_rows = (spread - np.floor(spread) < 0.5**halvings).nonzero()[0]
            values = values[kept_rows]
        samples = sent.blank_samples(kept_rows)[:, None]
        if len(wanted) > 1:
            samples = samples.repeat(len(wanted), 1)
        samples[KEY] = self.keys[wanted, None]
        samples[VALUE] = values.T
        return samples.reshape(len(FIELDS), -1)

    def _value_pieces(self) -> Iterator[Floats]:
        """Gives the values of a few messages at a time, with a row for each row that was sent."""
        width = len(self.keys) if self.layout else 1
        count = max(1, _PIECE_BYTES // len(self.sent[-1].values))
        for start in range(0, len(self.sent), count):
            packed = b"".join([message.values for message in self.sent[start : start + count]])
            yield np.frombuffer(packed).reshape(-1, width)

    def _sent_rows(self) -> _SentRows:
        packed = [message.rows for message in self.sent]
        counts = np.fromiter(map(len, packed), np.intp) // _ROW_BYTES
        return _SentRows(
            fields=np.frombuffer(b"".join(packed)).reshape(-1, len(_SENT_FIELDS)),
            ranks=np.fromiter(self.ranks, np.intp).repeat(counts),
            rounds=np.fromiter([message.round for message in self.sent], np.intp).repeat(counts),
        )


class _SentRows(NamedTuple):
    """All rows of some messages, without their values."""

    fields: Floats
    ranks: Indexes
    rounds: Indexes

    def blank_samples(self, rows: Indexes | None = None) -> Floats:
        """Returns a sample for each of these rows, or for all, with no key and no value yet."""
        if rows is None:
            rows = np.arange(len(self.ranks))
        samples = np.empty((len(FIELDS), len(rows)))
        samples[_SENT_FIELDS] = self.fields.take(rows, 0).T
        samples[RANK] = self.ranks[rows]
        samples[ROUND] = self.rounds[rows]
        return samples


class BatchHistory:
    """Keeps the latest batches of each layout, so that a key which is seldom logged has a past too."""

    def __init__(self) -> None:
        self._nbytes = 0
        self._layouts: dict[bytes, deque[tuple[ValueBatch, int]]] = {}
        """Each batch is kept with its size. The least recently used layout comes first."""

    def __iter__(self) -> Iterator[ValueBatch]:
        return (batch for batches in self._layouts.values() for batch, _ in batches)

    def add(self, batch: ValueBatch) -> None:
        size = batch.nbytes
        batches = self._layouts.pop(batch.layout, deque())
        batches.append((batch, size))
        self._layouts[batch.layout] = batches
        self._nbytes += size
        if len(batches) > _MOST_BATCHES:
            self._forget_oldest(batch.layout)
        while len(self._layouts) > _MOST_LAYOUTS:
            self._forget_oldest(next(iter(self._layouts)))
        while self._nbytes > MAX_HISTORY_BYTES:
            self._forget_oldest(max(self._layouts, key=self._size_of_oldest))

    def _size_of_oldest(self, layout: bytes) -> int:
        _, size = self._layouts[layout][0]
        return size

    def _forget_oldest(self, layout: bytes) -> None:
        _, size = self._layouts[layout].popleft()
        self._nbytes -= size
        if not self._layouts[layout]:
            del self._layouts[layout]


def no_samples() -> Floats:
    return np.empty((len(FIELDS), 0))


def samples_of(batches: Iterable[ValueBatch], key: int, key_count: int) -> Floats:
    """Returns all samples of one key."""
    is_wanted = np.zeros(key_count, bool)
    is_wanted[key] = True
    return np.concatenate([no_samples(), *(batch.samples(is_wanted) for batch in batches)], axis=1)


def logging_order(samples: Floats) -> Indexes:
    """Returns the indexes that sort samples by `ORDER`."""
    return np.lexsort(samples[ORDER][::-1])


def is_placeholder(values: Floats | float) -> Mask:
    """Returns whether each value is 0 or -1, which pipeline stages log for a loss that they do not have."""
    found: Mask = np.equal(values, 0) | np.equal(values, -1)
    return found


def is_loss(key: str) -> bool:
    """Returns whether a key's name says that it is a loss, which should be alike on all ranks."""
    if not _MAYBE_LOSS.search(key.lower()):  # This quick test matters with many thousands of keys.
        return False
    words = words_of(key)
    return any(map(_LOSS.fullmatch, words)) and not any(map(_ABOUT_A_LOSS.fullmatch, words))


def is_gradient_norm(key: str) -> bool:
    return bool(_GRADIENT_NORM.search(key.lower()))


def may_be_alike(key: str) -> bool:
    """Returns False for timings, resources and counts, which differ between healthy ranks."""
    return not any(map(_PER_RANK.fullmatch, words_of(key)))
