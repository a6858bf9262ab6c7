"""Turns a rank's calls into messages: its values, and how far it has got with each key."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from ranktrack._model.arrays import Floats, Indexes, Mask, changes, groups, lengths_of, starts_of, widened
from ranktrack._model.messages import (
    POSITION_SIZE,
    VALUE_COLUMNS,
    Dropped,
    MetricMessage,
    Moves,
    NewKeys,
    NewRound,
    Values,
    key_id,
)
from ranktrack._model.sources import is_of_writer
from ranktrack._worker.metrics.calls import REDUCTIONS, Calls, Keys
from ranktrack._worker.metrics.counters import StepCounters
from ranktrack._worker.metrics.steps import Stamper, Stamps

_MAX_TABLES = 16  # the values of further or rarer layouts go one to a row, since each table costs NumPy calls
_MAX_SHORTCUTS = 4  # up to this many layouts, each is tried with `_encode_together`
_FLUSHED = 3  # in a position, after the three that name a point


class Encoder:
    """Remembers what rank 0 has been told: which keys, and the rank's position with each.

    Only the worker's thread calls it.
    """

    def __init__(self, keys: Keys) -> None:
        self.last_step: int | None = None
        """Of one of the keys in the latest calls."""
        self._keys = keys
        self._next_steps: Mapping[str, int] = {}
        self._counters = StepCounters()
        self._stamper = Stamper(
            first_step=lambda key: self._next_steps.get(keys.by_number[key][0], 0),
            is_single=lambda key: is_of_writer(keys.by_number[key][0]),
        )
        self._ids = np.empty(0, "<i8")  # 0 until the key has been announced
        self._positions = np.empty((POSITION_SIZE, 0))
        self._gap = np.empty((2, _FLUSHED, 0))  # each key's first and last position that was dropped

    @property
    def is_dropping(self) -> bool:
        return self._gap.size > 0

    def start_round(self, round: int) -> Iterator[MetricMessage]:
        self._counters.start_round()
        yield from self._end_gap()
        yield NewRound(round)

    def continue_from(self, next_steps: Mapping[str, int]) -> None:
        self._next_steps = next_steps

    def encode(self, calls: Calls, round: int) -> Iterator[MetricMessage]:
        yield from self._end_gap()
        for some, counted in _split_by_layout(calls, self._counters.follow(calls)):
            yield from self._encode_together(some, counted, round) or self._encode_each(some, counted, round)

    def drop(self, calls: Calls, round: int) -> Iterator[NewKeys]:
        """Count the calls' steps, and note for rank 0 that their points lack this rank's values."""
        stamps = self._stamp(calls, self._counters.follow(calls), round)
        yield from self._announce(stamps.keys)
        self._gap = widened(self._gap, len(self._ids), np.nan)
        is_new = np.isnan(self._gap[0, 0, stamps.keys])
        self._gap[0][:, stamps.keys[is_new]] = _points(stamps, stamps.first[is_new], round)
        self._gap[1][:, stamps.keys] = _points(stamps, stamps.last, round)

    def release_points(self, *, for_good: bool) -> Iterator[MetricMessage]:
        """The points in progress need not wait for this rank. With `for_good`, it will not add to them."""
        if for_good:
            self._stamper.end_points()
        keys = np.flatnonzero(self._positions[_FLUSHED] == 0)
        positions = self._positions[:, keys]
        positions[_FLUSHED] = 1
        yield from self._end_gap()
        yield from self._move(keys, positions)

    def leave(self) -> Iterator[MetricMessage]:
        """No point need wait for this rank any more."""
        keys = np.flatnonzero(self._ids)
        yield from self._end_gap()
        yield from self._move(keys, np.full((POSITION_SIZE, len(keys)), -np.inf))

    def _encode_together(self, calls: Calls, counted: Floats, round: int) -> list[MetricMessage] | None:
        """The usual case, with no work for each value: the same keys in every call, at ascending steps."""
        keys = calls.key[: len(calls.key) // len(calls.step)]
        is_uniform = (calls.layout == calls.layout[0]).all() and calls.weight.all()
        if not (is_uniform and (stamped := self._stamper.stamp_together(keys, calls.step, counted, round))):
            return None
        steps, lap, visit = stamped
        self.last_step = int(steps[-1])
        rows = np.empty((len(steps), len(VALUE_COLUMNS)))
        rows.T[:] = np.broadcast_arrays(steps, calls.time, calls.weight, lap, visit)
        announced = list(self._announce(keys))
        reduce = REDUCTIONS[calls.reduction[0]]
        values = Values(reduce, round, True, self._ids[keys].tobytes(), rows.tobytes(), calls.value.tobytes())
        position = np.array([[round], [visit], [steps[-1]], [0], [lap]]).repeat(len(keys), axis=1)
        return [*announced, values, *self._move(keys, position)]

    def _encode_each(self, calls: Calls, counted: Floats, round: int) -> Iterator[MetricMessage]:
        stamps = self._stamp(calls, counted, round)
        yield from self._announce(stamps.keys)
        yield from self._values(calls, stamps, round)
        (lap, visit, step), zeros = stamps.reached, np.zeros(len(stamps.keys))
        self.last_step = int(step[0])
        yield from self._move(stamps.keys, np.array([zeros + round, visit, step, zeros, lap]))

    def _stamp(self, calls: Calls, counted: Floats, round: int) -> Stamps:
        return self._stamper.stamp(calls.key, calls.step[calls.call], counted, round)

    def _announce(self, keys: Indexes) -> Iterator[NewKeys]:
        self._ids = widened(self._ids, keys.max() + 1, 0)
        self._positions = widened(self._positions, len(self._ids), -np.inf)
        new = keys[self._ids[keys] == 0]
        if len(new):
            named = tuple(map(self._keys.by_number.__getitem__, new.tolist()))
            self._ids[new] = np.frombuffer(b"".join(key_id(*key) for key in named), "<i8")
            yield NewKeys(named)

    def _end_gap(self) -> Iterator[Dropped]:
        if self.is_dropping:
            gap = self._gap
            self._gap = self._gap[..., :0]
            keys = np.flatnonzero(~np.isnan(gap[0, 0]))
            yield Dropped(self._ids[keys].tobytes(), gap[..., keys].tobytes())

    def _move(self, keys: Indexes, positions: Floats) -> Iterator[Moves]:
        if len(keys):
            moves = np.concatenate([self._positions.take(keys, axis=1), positions])
            self._positions[:, keys] = positions
            starts = starts_of(*moves)
            counts = lengths_of(starts, len(keys))
            yield Moves(self._ids[keys].tobytes(), np.vstack([counts, moves[:, starts]]).T.tobytes())

    def _values(self, calls: Calls, stamps: Stamps, round: int) -> Iterator[Values]:
        """The calls with the commonest layouts become tables, unless their keys differ in step or visit."""

        def message(reduction: int, keys: Indexes, rows: Indexes, values: Floats) -> Values:
            call = calls.call[rows]
            step = stamps.step[rows]
            lap = stamps.lap[rows]
            visit = stamps.visit[rows]
            table = step, calls.time[call], calls.weight[call], lap, visit
            ids = self._ids[keys].tobytes()
            packed = np.array(table).T.tobytes()
            return Values(REDUCTIONS[reduction], round, values.ndim == 2, ids, packed, values.tobytes())

        starts = starts_of(calls.call)  # each call's first value
        differs = changes([stamps.step, stamps.lap, stamps.visit])
        differs[starts] = False
        is_even: Mask = ~np.logical_or.reduceat(differs, starts)
        is_left = calls.weight > 0
        widths = lengths_of(starts, len(calls.call))
        first_calls, layouts = groups([calls.layout])
        sizes = np.bincount(layouts, widths * (is_left & is_even))
        for place, layout in enumerate(np.argsort(-sizes, kind="stable")[:_MAX_TABLES].tolist()):
            if sizes[layout] > (sizes.sum() / (2 * _MAX_TABLES) if place else 0):
                call = first_calls[layout]
                chosen = is_left & is_even & (layouts == layout)
                places = starts[chosen, None] + np.arange(widths[call])
                yield message(
                    calls.reduction[call], calls.key[places[0]], starts[chosen], calls.value[places]
                )
                is_left &= ~chosen
        for reduction in np.flatnonzero(np.bincount(calls.reduction[is_left])).tolist():
            places = np.flatnonzero((is_left & (calls.reduction == reduction))[calls.call])
            yield message(reduction, calls.key[places], places, calls.value[places])


def _points(stamps: Stamps, values: Indexes, round: int) -> Floats:
    return np.array([np.full(len(values), round), stamps.visit[values], stamps.step[values]])


def _split_by_layout(calls: Calls, counted: Floats) -> list[tuple[Calls, Floats]]:
    """One part for each layout, if there are few and they share no key, so that their order is no matter."""
    if (calls.layout == calls.layout[0]).all():
        return [(calls, counted)]
    firsts, numbers = groups([calls.layout])
    if len(firsts) > _MAX_SHORTCUTS:
        return [(calls, counted)]
    is_first = np.zeros(len(numbers), bool)
    is_first[firsts] = True
    if np.bincount(calls.key[is_first[calls.call]]).max() > 1:
        return [(calls, counted)]
    parts = []
    for chosen in (numbers == number for number in range(len(firsts))):
        values = chosen[calls.call]
        count = int(chosen.sum())
        step, time, weight, layout, reduction = (column[chosen] for column in calls[:5])
        keys = calls.key[values]
        call = np.arange(count).repeat(len(keys) // count)
        part = Calls(step, time, weight, layout, reduction, call, keys, calls.value[values])
        parts.append((part, counted if counted.shape[1] == 1 else counted.compress(values, axis=1)))
    return parts
