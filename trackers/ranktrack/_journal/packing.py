"""Packs blocks of points into journal entries, and unpacks them. docs/run-folder.md specifies the bytes.

Points are nearly all of a journal, so four things keep them small and cheap:

- One line holds many blocks, and its values are raw bytes. Writing floats as text would be most of the cost.
- Keys are numbers. A line that introduces a key also has its name, and the next line repeats that, so that
  one damaged line costs no other.
- Steps and times are differences, and key numbers are ranges, which MessagePack stores in few bytes.
- Provisional points that become complete without changing get a short `CompleteEntry`, and no second copy.

`lines_of` groups blocks into lines, a `Packer` makes the entry for each, and an `Unpacker` reverses that.
"""

from __future__ import annotations

import itertools
import json
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Sequence

import msgspec
import numpy as np

from ranktrack._model.arrays import Floats
from ranktrack._model.blocks import Block, Ints, Numbering
from ranktrack._model.entries import CompleteEntry, PackEntry, PointBatch

VALUES_PER_LINE = 10_000
"""This bounds what a damaged line costs, and what an uploader must take in one piece."""

_RENUMBER_AFTER = 200
"""Keys are numbered afresh when the journal has grown by this many times the cost of their names.

That bounds how far back a reader looks for names, and what is lost if both lines with a name are damaged.
"""

# Apart from their bytes, names cost the time to encode them. These are that time's worth in bytes.
_COST_PER_NAME = 10
_COST_PER_LINE_WITH_NAMES = 100

_REMEMBERED_PACKS = 8
"""A `CompleteEntry` can refer to this many of the latest provisional lines."""


class Pack(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """The `data` of a `PackEntry`. It is stored as a MessagePack array, so the order of fields matters."""

    complete: bool
    since: int
    """How many bytes before this line the present numbering of keys began."""
    shapes: list[tuple[int, int, int, int, int, int]]
    """Each item is a count of equal shapes in a row, followed by that shape as in `PointBatch`."""
    keys: list[int]
    """The numbers of the keys, as ranges: first, count, first, count, and so on."""
    steps: list[int]
    """Each step but the first is the difference from the one before, and so is each time in `us`."""
    us: list[int]
    values: bytes


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Pack).decode


def lines_of(blocks: Iterable[Block]) -> Iterator[list[Block]]:
    """Groups blocks into as few lines as will do, each of them all complete or all provisional.

    Complete blocks go first, but never ahead of a provisional one that they might replace, since the later
    entry for a point wins.
    """
    complete: list[Block] = []
    provisional: list[Block] = []
    # The set is filled only when a complete block needs it, since that takes time with thousands of keys.
    provisional_keys: set[str] = set()
    blocks_in_set = 0
    for block in blocks:
        if not block.complete:
            provisional.append(block)
            continue
        if provisional:
            provisional_keys.update(*(earlier.keys for earlier in provisional[blocks_in_set:]))
            blocks_in_set = len(provisional)
            if not provisional_keys.isdisjoint(block.keys):
                yield from _fill_lines(complete)
                yield from _fill_lines(provisional)
                complete = []
                provisional = []
                provisional_keys = set()
                blocks_in_set = 0
        complete.append(block)
    yield from _fill_lines(complete)
    yield from _fill_lines(provisional)


def _fill_lines(blocks: Iterable[Block]) -> Iterator[list[Block]]:
    """Groups blocks, in order, into lines of up to `VALUES_PER_LINE`. It splits a block between steps."""
    line: list[Block] = []
    size = 0
    for block in blocks:
        parts: Iterable[Block] = (block,)
        if block.values.size > VALUES_PER_LINE:
            parts = block.in_parts(max(1, VALUES_PER_LINE // len(block.keys)))
        for part in parts:
            if line and size + part.values.size > VALUES_PER_LINE:
                yield line
                line = []
                size = 0
            line.append(part)
            size += part.values.size
    if line:
        yield line


class Packer:
    """Makes the entries for points, and owns the numbers of the keys.

    Entries refer to earlier ones by distance, so each must be written at the `offset` that it was made for.
    """

    def __init__(self) -> None:
        self._renumber(0)

    def _renumber(self, offset: int) -> None:
        self._numbers = Numbering()
        self._since = offset
        self._name_cost = 0
        self._named_once = 0
        """How many keys have had their name in at least one line."""
        self._named_twice = 0
        self._provisional: deque[tuple[Pack, bytes, int]] = deque(maxlen=_REMEMBERED_PACKS)
        """The latest provisional packs, each with its packed ranks and its offset."""

    def pack(self, blocks: Sequence[Block], offset: int) -> PackEntry | CompleteEntry:
        """Makes the entry for one of the lists that `lines_of` gives."""
        self._renumber_if_due(offset)
        shapes = ((b.round, b.lap, b.visit, len(b.keys), len(b.steps)) for b in blocks)
        pack = Pack(
            complete=False,
            since=0,
            shapes=_counted(shapes),
            keys=_ranges(np.concatenate([self._numbers.of(block.keys) for block in blocks])),
            steps=_differences(np.concatenate([block.steps for block in blocks])),
            us=_differences(np.rint(np.concatenate([block.times for block in blocks]) * 1e6)),
            values=b"".join([np.asarray(block.values, "<f8").tobytes() for block in blocks]),
        )
        return self._entry(pack, _pack_ranks(blocks), blocks[0].complete, offset)

    def repack(self, batch: PointBatch, offset: int) -> PackEntry | CompleteEntry:
        """Makes the entry for points that were read from another journal."""
        self._renumber_if_due(offset)
        pack = Pack(
            complete=False,
            since=0,
            shapes=_counted(batch.shapes),
            keys=_ranges(self._numbers.of(batch.keys)),
            steps=_differences(np.array(batch.steps)),
            us=_differences(np.array(batch.us)),
            values=batch.values,
        )
        return self._entry(pack, batch.ranks, batch.complete, offset)

    def _renumber_if_due(self, offset: int) -> None:
        if offset - self._since > _RENUMBER_AFTER * self._name_cost:
            self._renumber(offset)

    def _entry(self, pack: Pack, ranks: bytes, complete: bool, offset: int) -> PackEntry | CompleteEntry:
        """Finishes `pack`, whose `complete` and `since` are blank so that equal points compare equal."""
        if complete:
            for earlier_pack, earlier_ranks, earlier_offset in reversed(self._provisional):
                if earlier_pack == pack and earlier_ranks == ranks:
                    return CompleteEntry(back=offset - earlier_offset)
        else:
            self._provisional.append((pack, ranks, offset))
        pack = msgspec.structs.replace(pack, complete=complete, since=offset - self._since)
        return PackEntry(names=self._new_names(), data=_encode(pack), ranks=ranks)

    def _new_names(self) -> bytes:
        """Returns the `names` for the next line: those that have not yet been in two lines."""
        first = self._named_twice
        count = len(self._numbers)
        self._named_twice = self._named_once
        self._named_once = count
        if first == count:
            return b""
        names = list(itertools.islice(reversed(self._numbers), count - first))[::-1]
        packed = zlib.compress(json.dumps([first, names], separators=(",", ":")).encode(), level=1)
        self._name_cost += len(packed) + _COST_PER_NAME * len(names) + _COST_PER_LINE_WITH_NAMES
        return packed


class UnknownKey(ValueError):
    """A pack uses a key number whose name is in a line that was not read."""


class Unpacker:
    """Unpacks points, and owns the names of the keys, as far as its reader has seen them."""

    def __init__(self) -> None:
        self.since = -1
        """The journal offset at which the present numbering began."""
        self._names: list[str] = []
        """Each number's name, or "" if that is not known."""
        self._last_ranges: list[int] = []
        self._last_keys: tuple[str, ...] = ()
        """The previous line's keys, which are usually the next line's too."""

    def learn(self, entry: PackEntry) -> None:
        """Takes in the names that an entry introduces."""
        first, names = json.loads(zlib.decompress(entry.names))
        self._names += [""] * (first - len(self._names))
        self._names[first : first + len(names)] = names

    def unpack(self, entry: PackEntry, offset: int) -> PointBatch:
        """Returns the points of the entry whose line begins at `offset`. May raise `UnknownKey`."""
        pack = _decode(entry.data)
        if offset - pack.since != self.since:
            self.since = offset - pack.since
            self._names = []
            self._last_ranges = []
        if entry.names:
            self.learn(entry)
        if pack.keys != self._last_ranges:
            self._last_keys = self._keys_of(pack.keys)
            self._last_ranges = pack.keys
        shapes = []
        for shape in pack.shapes:
            repeats = shape[0]
            shapes += [shape[1:]] * repeats
        steps = list(itertools.accumulate(pack.steps))
        us = list(itertools.accumulate(pack.us))
        return PointBatch(pack.complete, shapes, self._last_keys, steps, us, pack.values, entry.ranks)

    def _keys_of(self, ranges: list[int]) -> tuple[str, ...]:
        counts = ranges[1::2]
        keys: list[str] = []
        for first, count in zip(ranges[0::2], counts, strict=True):
            keys += self._names[first : first + count]
        if len(keys) != sum(counts) or not all(keys):
            raise UnknownKey
        return tuple(keys)


def _pack_ranks(blocks: Sequence[Block]) -> bytes:
    """Packs which ranks had each point's lowest and highest value.

    The two ranks, plus one, are the halves of the smallest integer that will do. So 0 means unknown.
    """
    if all(block.ranks is None for block in blocks):
        return b""
    parts = [np.full((2, b.values.size), -1) if b.ranks is None else b.ranks.reshape(2, -1) for b in blocks]
    ranks = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)
    bits = (int(ranks.max()) + 1).bit_length()
    size = next(size for size in (1, 2, 4, 8) if bits <= 4 * size)
    half_bits = 4 * size
    low, high = (ranks + 1).astype(f"u{size}")
    packed: bytes = (low + high * (1 << half_bits)).astype(f"<u{size}", copy=False).tobytes()
    return packed


def unpack_ranks(batch: PointBatch) -> Ints:
    """Returns two rows: the rank with each point's lowest value, and that with its highest; -1 if unknown."""
    count = len(batch.values) // 8
    size = len(batch.ranks) // count
    if not size:
        return np.full((2, count), -1)
    half_bits = 4 * size
    codes = np.frombuffer(batch.ranks, f"<u{size}").astype(np.int64)
    high, low = np.divmod(codes, 1 << half_bits)
    ranks: Ints = np.array([low, high]) - 1
    return ranks


def _counted(shapes: Iterable[tuple[int, int, int, int, int]]) -> list[tuple[int, int, int, int, int, int]]:
    """Replaces equal shapes in a row by one, with their count in front."""
    return [(len(list(alike)), *shape) for shape, alike in itertools.groupby(shapes)]


def _differences(numbers: Floats) -> list[int]:
    """Returns the first number, and then each one's difference from the one before."""
    integers = numbers.astype(np.int64)
    integers[1:] -= integers[:-1].copy()
    found: list[int] = integers.tolist()
    return found


def _ranges(numbers: Ints) -> list[int]:
    """Returns the first number and the length of each stretch that counts up by one, as one flat list."""
    jumps = (numbers[1:] - numbers[:-1] != 1).nonzero()[0] + 1
    bounds = np.concatenate([[0], jumps, [len(numbers)]])
    ranges = np.empty(2 * len(bounds) - 2, np.int64)
    ranges[0::2] = numbers[bounds[:-1]]
    ranges[1::2] = bounds[1:] - bounds[:-1]
    found: list[int] = ranges.tolist()
    return found
