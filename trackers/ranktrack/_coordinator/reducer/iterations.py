"""Gives the values of one iteration one step, where each rank's W&B run counts steps for itself.

W&B's step goes up with every row, so a rank that also logs an evaluation runs ahead of the others. In rows
that the script gave no step, each value therefore says its iteration: see `_model/iterations.py`. The first
rank to get through here with an iteration gives it its step, and a rank waits briefly for those below it.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple, cast

import numpy as np
from msgspec.structs import replace

from ranktrack._model.arrays import Floats, lengths_of, starts_of
from ranktrack._model.blocks import Block
from ranktrack._model.entries import HistogramEntry
from ranktrack._model.iterations import NOT_COUNTED, UNPAIRED_VISITS, anchor_of, weight_of
from ranktrack._model.messages import (
    LAP,
    POSITION_SIZE,
    STEP,
    VALUE_COLUMNS,
    VISIT,
    WEIGHT,
    Finished,
    MetricMessage,
    Moves,
    NewKeys,
    OpenRow,
    Values,
    key_id,
)
from ranktrack._model.sources import COUNTED, WANDB, tag_of

WAIT_FOR_LOWER_RANKS = 2.0
MAX_REMEMBERED = 400_000
"""Iterations, over all keys. A value that comes later than that is a point of its own."""
_HISTOGRAMS_REMEMBERED = 1000  # for each key

_Place = tuple[float, float, float]
_PLACE = [STEP, LAP, VISIT]
_PLACE_IN_POSITION = [2, 4, 1]


class _KeyValues(NamedTuple):
    """The values that one message has of one W&B key."""

    key: int
    rows: list[int]
    weights: list[float]
    places: list[_Place]
    anchors: Iterable[int] = (0,)


@dataclasses.dataclass
class _HeldMessage:
    message: MetricMessage | Finished
    series: list[_KeyValues]
    since: float | None = None


@dataclasses.dataclass
class _Sequence:
    """The iterations that one key has with one anchor, or with none."""

    ranks: set[int] = dataclasses.field(default_factory=set)
    has_begun: bool = False
    forgotten: float = NOT_COUNTED


class _KeySlots:
    """The places of one key's latest iterations, by the weight that stands for each."""

    def __init__(self) -> None:
        self.ranks: set[int] = set()
        self.places: dict[float, _Place] = {}
        self._sequences: defaultdict[int, _Sequence] = defaultdict(_Sequence)
        self._chooser: int | None = None
        self._highest = -math.inf
        self._floor = -math.inf  # up to this step, another iteration may have any step

    def note(self, rank: int, anchors: Iterable[int]) -> None:
        self.ranks.add(rank)
        for anchor in anchors:
            self._sequences[anchor].ranks.add(rank)

    def choosers(self, weights: list[float], expected: set[int]) -> Iterator[int]:
        """The ranks that may yet give a place to any of these. `expected` may log any key."""
        missing = itertools.filterfalse(self.places.__contains__, weights)
        for anchor in {anchor_of(w) for w in missing if w > self._sequences[anchor_of(w)].forgotten}:
            sequence = self._sequences[anchor]
            yield from sequence.ranks
            yield from () if sequence.has_begun else expected

    def places_of(self, series: _KeyValues, rank: int, shift: float) -> list[_Place]:
        """An iteration that has no place yet gets the rank's own, `shift` steps later."""
        found = list(map(self.places.get, series.weights))
        for index in [index for index, place in enumerate(found) if place is None]:
            found[index] = self._new_place(series.weights[index], series.places[index], rank, shift)
        return cast("list[_Place]", found)

    def forget_all_but(self, count: int) -> None:
        for weight in list(itertools.islice(self.places, max(len(self.places) - count, 0))):
            del self.places[weight]
            sequence = self._sequences[anchor_of(weight)]
            sequence.forgotten = max(sequence.forgotten, weight)

    def _new_place(self, weight: float, own: _Place, rank: int, shift: float) -> _Place:
        if weight == NOT_COUNTED:
            return own
        anchor = anchor_of(weight)
        sequence = self._sequences[anchor]
        if weight <= sequence.forgotten:
            return own[0], own[1], UNPAIRED_VISITS + rank
        if anchor and rank and rank > min(self.ranks):
            # It must not push the lowest rank's values of an axis off the steps of their rows.
            place = (
                own[0] + (shift if min(sequence.ranks) < rank else 0),
                own[1],
                float(UNPAIRED_VISITS + rank),
            )
        else:
            place = self._unused((own[0] + shift, *own[1:]) if shift else own, rank, is_shifted=bool(shift))
        sequence.has_begun = True
        self.places[weight] = place
        return place

    def _unused(self, place: _Place, rank: int, *, is_shifted: bool) -> _Place:
        """One rank's own steps never repeat, but those of two ranks may."""
        if rank != self._chooser or is_shifted:
            self._chooser = None if is_shifted else rank
            self._floor = self._highest
        if place[0] <= self._floor:
            self._floor = self._highest + 1
            place = self._floor, place[1], place[2]
        self._highest = max(self._highest, place[0])
        return place


class _PairedRank:
    def __init__(self) -> None:
        self.queue: deque[_HeldMessage] = deque()
        self.moved: dict[int, tuple[_Place, _Place]] = {}
        """For each key whose latest value was moved: from which place, and to which."""
        self.positions: dict[int, Floats] = {}
        """Where the reducer takes this rank to be with a key, if the rank itself has said otherwise."""
        self.latest: dict[int, tuple[float, float]] = {}
        """The rank's own lap and step of each key's latest value."""
        self.shift = 0.0
        """By how many steps its latest value was moved."""
        self.shifts: dict[int, float] = {}
        """The same for each key."""


class IterationPairing:
    """Stands before the reducer. From a rank's first counted value on, its messages pass through in order.

    It owns those that wait, and the steps of the latest iterations. No I/O, and no clock of its own.
    """

    def __init__(self) -> None:
        self._keys: dict[int, _KeySlots] = {}
        self._ranks: dict[int, _PairedRank] = {}
        self._histograms: defaultdict[str, _KeySlots] = defaultdict(_KeySlots)
        self._histogram_counts = Counter[tuple[str, int]]()  # by key and rank
        self._expected: set[int] = set()
        self._finished: set[int] = set()

    def expect(self, rank: int) -> None:
        """The rank has a W&B run, so it may log any key."""
        self._expected.add(rank)

    def is_lowest(self, rank: int) -> bool:
        """Whether no lower rank has a W&B run, so that this one's steps are the run's."""
        return rank == 0 or rank <= min(self._expected, default=rank)

    def holds(self, rank: int, message: MetricMessage | Finished) -> bool:
        """Whether it takes the message, which then comes back from `release`."""
        if isinstance(message, NewKeys):
            for key in message.keys:
                if key[0].startswith(WANDB):
                    self._keys.setdefault(int.from_bytes(key_id(*key), "little", signed=True), _KeySlots())
            return False
        is_held = rank in self._ranks
        series = self._series(message, is_held) if self._keys and isinstance(message, Values) else []
        if not (is_held or series):
            if isinstance(message, Finished):
                self._finished.add(rank)
            return False
        for each in series:
            self._keys[each.key].note(rank, each.anchors)
        self._ranks.setdefault(rank, _PairedRank()).queue.append(_HeldMessage(message, series))
        return True

    def paired(self, entry: HistogramEntry) -> HistogramEntry:
        """A counted histogram at its iteration's step. It does not wait for the lower ranks."""
        if not entry.key.startswith(COUNTED):
            return entry
        key = self._histograms[entry.key]
        key.ranks.add(entry.rank)
        self._histogram_counts[entry.key, entry.rank] += 1
        weight = weight_of(self._histogram_counts[entry.key, entry.rank])
        state = self._ranks.get(entry.rank)
        shift = state.shift if state and min(key.ranks) < entry.rank else 0
        ((step, _, _),) = key.places_of(
            _KeyValues(0, [], [weight], [(entry.step or 0, 0, 0)]), entry.rank, shift
        )
        if len(key.places) > _HISTOGRAMS_REMEMBERED:
            key.forget_all_but(_HISTOGRAMS_REMEMBERED // 2)
        return replace(entry, key=WANDB + tag_of(entry.key), step=int(step))

    def release(self, now: float, *, final: bool) -> Iterator[tuple[int, MetricMessage | Finished]]:
        """The messages that need wait no longer, with their ranks."""
        for rank in sorted(rank for rank, state in self._ranks.items() if state.queue):
            state = self._ranks[rank]
            for waiting in itertools.takewhile(lambda each: each.since is None, reversed(state.queue)):
                waiting.since = now
            while state.queue and (final or not self._must_wait(rank, state.queue[0], now)):
                waiting = state.queue.popleft()
                message = waiting.message
                if isinstance(message, Values) and waiting.series:
                    message = self._moved_values(rank, message, waiting.series)
                elif isinstance(message, Moves) and (state.moved or state.positions):
                    message = _moved_positions(message, state)
                elif isinstance(message, Finished):
                    self._finished.add(rank)
                yield rank, message
        self._trim()

    def _series(self, message: Values, is_held: bool) -> list[_KeyValues]:
        """Empty if it has none of W&B's keys, and also if it has no counted value and need not be held."""
        keys = np.frombuffer(message.key_ids, "<i8")
        if message.is_table and int(keys[0]) not in self._keys:
            return []
        rows = _rows_of(message)
        if not is_held and (rows[:, WEIGHT] == NOT_COUNTED).all():
            return []
        weights = rows[:, WEIGHT].tolist()
        places = list(map(tuple, rows[:, _PLACE].tolist()))
        if message.is_table:
            all_rows = list(range(len(rows)))
            anchors = set(map(anchor_of, weights))
            return [_KeyValues(key, all_rows, weights, places, anchors) for key in keys.tolist()]
        rows_of_key = defaultdict(list)
        for row, key in enumerate(keys.tolist()):
            if key in self._keys:
                rows_of_key[key].append(row)
        return [
            _KeyValues(
                key,
                some,
                [weights[row] for row in some],
                [places[row] for row in some],
                {anchor_of(weights[row]) for row in some},
            )
            for key, some in rows_of_key.items()
        ]

    def _must_wait(self, rank: int, waiting: _HeldMessage, now: float) -> bool:
        assert waiting.since is not None
        if not rank or now - waiting.since >= WAIT_FOR_LOWER_RANKS:
            return False
        for series in waiting.series:
            others = self._keys[series.key].choosers(series.weights, self._expected)
            if any(other < rank and other not in self._finished for other in others):
                return True
        return False

    def _moved_values(self, rank: int, message: Values, all_series: list[_KeyValues]) -> Values:
        columns = [self._places(rank, series) for series in all_series]
        rows = _rows_of(message).copy()
        if not message.is_table:
            for series, places in zip(all_series, columns, strict=True):
                rows[np.ix_(series.rows, _PLACE)] = places
                rows[series.rows, WEIGHT] = 1
            return replace(message, rows=rows.tobytes())
        rows[:, _PLACE] = columns[0]
        rows[:, WEIGHT] = 1
        if columns.count(columns[0]) == len(columns) and (np.diff(rows[:, STEP]) > 0).all():
            return replace(message, rows=rows.tobytes())
        # These values are no longer a table, so each gets a row of its own.
        rows = rows.repeat(len(columns), axis=0)
        rows[:, _PLACE] = np.array(columns).transpose(1, 0, 2).reshape(-1, len(_PLACE))
        key_ids = message.key_ids * len(columns[0])
        return replace(message, is_table=False, key_ids=key_ids, rows=rows.tobytes())

    def _places(self, rank: int, series: _KeyValues) -> list[_Place]:
        """A rank that cannot wait goes on at the distance that it last had from the lowest rank's steps."""
        state = self._ranks[rank]
        places = self._keys[series.key].places_of(
            series, rank, state.shifts.get(series.key, 0) if rank else 0
        )
        own = series.places[-1]
        if (own[1], own[0]) < state.latest.get(series.key, (0, -math.inf)):
            return places
        state.latest[series.key] = own[1], own[0]
        # A value that stands apart says nothing about how far the rank has got.
        _, reached = state.moved.pop(series.key, (own, own))
        for index in reversed(range(len(places))):
            if places[index][2] < UNPAIRED_VISITS:
                reached = places[index]
                state.shift = state.shifts[series.key] = reached[0] - series.places[index][0]
                break
        if reached != own:
            state.moved[series.key] = own, reached
        return places

    def _trim(self) -> None:
        if self._ranks and sum(len(key.places) for key in self._keys.values()) > MAX_REMEMBERED:
            longest = max(len(key.places) for key in self._keys.values())
            for key in self._keys.values():
                key.forget_all_but(max(longest * 3 // 4, 1))


def provisional_block(row: OpenRow) -> Block:
    """W&B's steps never go back, so the finished row will be at the first lap and visit."""
    steps = np.array([row.step], float)
    values = np.array([list(row.values.values())])
    return Block(0, 0, 0, tuple(row.values), steps, np.array([row.time]), values, whole=False)


def _rows_of(message: Values) -> Floats:
    return np.frombuffer(message.rows).reshape(-1, len(VALUE_COLUMNS))


def _moved_positions(message: Moves, state: _PairedRank) -> Moves:
    """A rank is where its latest value has gone."""
    runs = np.frombuffer(message.moves).reshape(-1, 1 + 2 * POSITION_SIZE)
    moves = runs[:, 1:].repeat(runs[:, 0].astype(np.intp), axis=0)
    for key, move in zip(np.frombuffer(message.key_ids, "<i8").tolist(), moves, strict=True):
        if key in state.positions:
            move[:POSITION_SIZE] = state.positions.pop(key)
        if key in state.moved:
            own, place = state.moved[key]
            new = move[POSITION_SIZE:]
            if tuple(new[_PLACE_IN_POSITION].tolist()) == own:
                new[_PLACE_IN_POSITION] = place
                state.positions[key] = new.copy()
    starts = starts_of(*moves.T)
    return Moves(message.key_ids, np.column_stack([lengths_of(starts, len(moves)), moves[starts]]).tobytes())
