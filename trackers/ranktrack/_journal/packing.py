"""How points are written in format 2: many blocks in one line, with numbers in place of their keys."""

from __future__ import annotations

import itertools
import json
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray

from ranktrack._model.blocks import Block, Ints, Numbering
from ranktrack._model.entries import CompleteEntry, PackEntry, PointBatch

VALUES_PER_LINE = 10_000
_RENUMBER_AFTER = 200
"""Keys are numbered afresh when the journal has grown by this many times the cost of their names. That
bounds how far back a reader looks for names, and what is lost if both lines with a name are damaged."""
_RECENT = 8


class Pack(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """The `data` of a `PackEntry`, as MessagePack. docs/run-folder.md describes the fields."""

    whole: bool
    since: int
    shapes: list[tuple[int, int, int, int, int, int]]
    keys: list[int]
    steps: list[int]
    us: list[int]
    values: bytes


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Pack).decode


class Packer:
    """Owns the numbers of the keys. Each entry that it returns must be written at the given offset."""

    def __init__(self) -> None:
        self._renumber(0)

    def _renumber(self, offset: int) -> None:
        self._numbers = Numbering()
        self._since = offset
        self._name_cost = 0
        self._named_once = self._named_twice = 0
        self._provisional: deque[tuple[Pack, bytes, int]] = deque(maxlen=_RECENT)

    def pack(self, blocks: Sequence[Block], offset: int) -> PackEntry | CompleteEntry:
        """For one of the lists that `lines_of` gives."""
        self._renumber_if_due(offset)
        shapes = ((b.round, b.lap, b.visit, len(b.keys), len(b.steps)) for b in blocks)
        pack = Pack(
            whole=False,
            since=0,
            shapes=_counted(shapes),
            keys=_ranges(np.concatenate([self._numbers.of(block.keys) for block in blocks])),
            steps=_differences(np.concatenate([block.steps for block in blocks])),
            us=_differences(np.rint(np.concatenate([block.times for block in blocks]) * 1e6)),
            # Bytes, because writing floats as text would be most of what logging costs.
            values=b"".join([np.asarray(block.values, "<f8").tobytes() for block in blocks]),
        )
        return self._entry(pack, _pack_ranks(blocks), blocks[0].whole, offset)

    def repack(self, tables: PointBatch, offset: int) -> PackEntry | CompleteEntry:
        """For points that were read from another journal."""
        self._renumber_if_due(offset)
        keys = _ranges(self._numbers.of(tables.keys))
        steps = _differences(np.array(tables.steps))
        us = _differences(np.array(tables.us))
        pack = Pack(False, 0, _counted(tables.shapes), keys, steps, us, tables.values)
        return self._entry(pack, tables.ranks, tables.whole, offset)

    def _renumber_if_due(self, offset: int) -> None:
        if offset - self._since > _RENUMBER_AFTER * self._name_cost:
            self._renumber(offset)

    def _entry(self, pack: Pack, ranks: bytes, whole: bool, offset: int) -> PackEntry | CompleteEntry:
        if not whole:
            self._provisional.append((pack, ranks, offset))
        elif same := [at for *earlier, at in self._provisional if earlier == [pack, ranks]]:
            return CompleteEntry(back=offset - same[-1])
        pack = msgspec.structs.replace(pack, whole=whole, since=offset - self._since)
        return PackEntry(names=self._new_names(), data=_encode(pack), ranks=ranks)

    def _new_names(self) -> bytes:
        """Each name is in two lines, so that one damaged line costs no other."""
        first = self._named_twice
        count = len(self._numbers)
        self._named_twice = self._named_once
        self._named_once = count
        if first == count:
            return b""
        names = list(itertools.islice(reversed(self._numbers), count - first))[::-1]
        packed = zlib.compress(json.dumps([first, names], separators=(",", ":")).encode(), 1)
        self._name_cost += len(packed) + 10 * len(names) + 100  # their bytes, and some for their time
        return packed


def lines_of(blocks: Iterable[Block]) -> Iterator[list[Block]]:
    """Groups blocks into as few lines as will do, each all whole or all provisional.

    Whole blocks go first, but never ahead of a provisional one that they might replace.
    """
    whole: list[Block] = []
    provisional: list[Block] = []
    keys = set[str]()
    known = 0
    for block in blocks:
        if block.whole and provisional:
            keys.update(*(earlier.keys for earlier in provisional[known:]))
            known = len(provisional)
            if not keys.isdisjoint(block.keys):
                yield from itertools.chain(_filled(whole), _filled(provisional))
                whole = []
                provisional = []
                keys = set()
                known = 0
        (whole if block.whole else provisional).append(block)
    yield from itertools.chain(_filled(whole), _filled(provisional))


def _filled(blocks: Iterable[Block]) -> Iterator[list[Block]]:
    line = list[Block]()
    size = 0
    for block in blocks:
        for part in _split(block) if block.values.size > VALUES_PER_LINE else (block,):
            if line and size + part.values.size > VALUES_PER_LINE:
                yield line
                line = []
                size = 0
            line.append(part)
            size += part.values.size
    if line:
        yield line


def _split(block: Block) -> Iterator[Block]:
    rows = max(1, VALUES_PER_LINE // len(block.keys))
    for start in range(0, len(block.steps), rows):
        part = slice(start, start + rows)
        ranks = None if block.ranks is None else block.ranks[:, part]
        yield block._replace(
            steps=block.steps[part], times=block.times[part], values=block.values[part], ranks=ranks
        )


def _pack_ranks(blocks: Sequence[Block]) -> bytes:
    """For each point, its two ranks plus one, as the halves of the smallest integer that will do."""
    if all(block.ranks is None for block in blocks):
        return b""
    parts = [np.full((2, b.values.size), -1) if b.ranks is None else b.ranks.reshape(2, -1) for b in blocks]
    ranks = np.concatenate(parts, axis=1) if parts[1:] else parts[0]
    bits = (int(ranks.max()) + 1).bit_length()
    size = next(size for size in (1, 2, 4, 8) if bits <= 4 * size)
    low, high = (ranks + 1).astype(f"u{size}")
    packed: bytes = (low + high * (1 << 4 * size)).astype(f"<u{size}", copy=False).tobytes()
    return packed


def unpack_ranks(tables: PointBatch) -> Ints:
    """The lowest rank of each of `tables.values`, and the highest, as two rows; -1 if unknown."""
    count = len(tables.values) // 8
    size = len(tables.ranks) // count
    if not size:
        return np.full((2, count), -1)
    codes = np.frombuffer(tables.ranks, f"<u{size}").astype(np.int64)
    ranks: Ints = np.array(np.divmod(codes, 1 << 4 * size)[::-1]) - 1
    return ranks


def _counted(shapes: Iterable[tuple[int, int, int, int, int]]) -> list[tuple[int, int, int, int, int, int]]:
    return [(len(list(alike)), *shape) for shape, alike in itertools.groupby(shapes)]


def _differences(numbers: NDArray[np.float64]) -> list[int]:
    whole = numbers.astype(np.int64)
    whole[1:] -= whole[:-1].copy()
    found: list[int] = whole.tolist()
    return found


def _ranges(numbers: NDArray[np.int64]) -> list[int]:
    """The first number and the length of each stretch that counts up by one, in turn."""
    bounds = np.concatenate([[0], (numbers[1:] - numbers[:-1] != 1).nonzero()[0] + 1, [len(numbers)]])
    ranges = np.empty(2 * len(bounds) - 2, np.int64)
    ranges[0::2], ranges[1::2] = numbers[bounds[:-1]], bounds[1:] - bounds[:-1]
    found: list[int] = ranges.tolist()
    return found


class UnknownKey(ValueError):
    """A pack uses a number whose name is in a line that was not read."""


class Unpacker:
    """Owns the names of the keys, as far as a reader has seen them."""

    def __init__(self) -> None:
        self.since = -1
        """The journal offset at which the present numbering began."""
        self._names: list[str] = []
        self._ranges: list[int] = []
        self._keys: tuple[str, ...] = ()
        """The names for `_ranges`, which are the previous line's and most often the next one's."""

    def learn(self, entry: PackEntry) -> None:
        first, names = json.loads(zlib.decompress(entry.names))
        self._names += [""] * (first - len(self._names))
        self._names[first : first + len(names)] = names

    def unpack(self, entry: PackEntry, offset: int) -> PointBatch:
        pack = _decode(entry.data)
        if offset - pack.since != self.since:
            self.since = offset - pack.since
            self._names = []
            self._ranges = []
        if entry.names:
            self.learn(entry)
        if pack.keys != self._ranges:
            keys: list[str] = []
            for first, count in zip(pack.keys[::2], pack.keys[1::2], strict=True):
                keys += self._names[first : first + count]
            if len(keys) != sum(pack.keys[1::2]) or not all(keys):
                raise UnknownKey
            self._ranges, self._keys = pack.keys, tuple(keys)
        shapes = []
        for shape in pack.shapes:
            shapes += [shape[1:]] * shape[0]
        steps = list(itertools.accumulate(pack.steps))
        us = list(itertools.accumulate(pack.us))
        return PointBatch(pack.whole, shapes, self._keys, steps, us, pack.values, entry.ranks)
