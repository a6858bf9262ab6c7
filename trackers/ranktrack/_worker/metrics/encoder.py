"""Turns a rank's calls into messages for the coordinator.

The coordinator needs three things, and gets them in this order:

- `NewKeys` gives a key's name, once. All later messages use its 8-byte id.
- `Values` carries values with their step, lap and visit. Calls of one layout become a table, whose keys
  share each row's step, time and weight. Other values have a row each.
- `Moves` gives the rank's old and new position in each key. The coordinator counts the ranks at each
  position, and so knows when all have passed a point.
"""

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

_MAX_TABLES = 16  # Each table costs NumPy calls on both sides, so further or rarer layouts get none.
_MAX_SHORTCUT_LAYOUTS = 4  # Up to this many layouts, it pays to try `_encode_together` on each.
_POINT_SIZE = 3  # A position begins with the round, the visit and the step, which name a point.
_FLUSHED = 3  # This item of a position is 1 if the rank has flushed there. The lap comes last.


class Encoder:
    """Owns the steps of one rank in one run, and remembers what the coordinator has been told of them.

    Only the worker's thread calls it. Its methods are generators, which do nothing until they are consumed.
    """

    def __init__(self, keys: Keys) -> None:
        self.last_step: int | None = None
        """The step of one of the keys in the latest calls."""
        self._keys = keys
        self._next_steps: Mapping[str, int] = {}
        self._counters = StepCounters()
        self._stamper = Stamper(
            first_step=lambda key: self._next_steps.get(keys.by_number[key][0], 0),
            keeps_repeats=lambda key: is_of_writer(keys.by_number[key][0]),
        )
        # The last axis of these arrays is the key's number.
        self._ids = np.empty(0, "<i8")  # An id is 0 until the key has been announced.
        self._positions = np.empty((POSITION_SIZE, 0))
        self._gap = np.empty((2, _POINT_SIZE, 0))  # It has the first and the last point that was dropped.

    @property
    def is_dropping(self) -> bool:
        """Whether values have been dropped, and the coordinator has yet to be told."""
        return self._gap.size > 0

    @property
    def last_steps(self) -> Floats:
        """Each key's latest step, by the key's number."""
        return self._stamper.last_steps

    def encode(self, calls: Calls, round: int) -> Iterator[MetricMessage]:
        """Give the calls' values their points, and yield the messages that carry them."""
        yield from self._end_gap()
        for part, call_visits in _split_by_layout(calls, self._counters.follow(calls)):
            messages = self._encode_together(part, call_visits, round)
            yield from messages or self._encode_each(part, call_visits, round)

    def drop(self, calls: Calls, round: int) -> Iterator[NewKeys]:
        """Count the calls' steps without sending their values. A later `Dropped` reports the whole gap."""
        stamps = self._stamp(calls, self._counters.follow(calls), round)
        yield from self._announce(stamps.keys)
        self._gap = widened(self._gap, len(self._ids), np.nan)
        firsts, lasts = self._gap
        is_new = np.isnan(firsts[0, stamps.keys])
        firsts[:, stamps.keys[is_new]] = _points(stamps, stamps.first[is_new], round)
        lasts[:, stamps.keys] = _points(stamps, stamps.last, round)

    def continue_from(self, next_steps: Mapping[str, int]) -> None:
        """Set where the automatic steps of new keys begin, in a run that has earlier attempts."""
        self._next_steps = next_steps

    def start_round(self, round: int) -> Iterator[MetricMessage]:
        self._counters.start_round()
        yield from self._end_gap()
        yield NewRound(round)

    def let_points_complete(self, *, ends_points: bool) -> Iterator[MetricMessage]:
        """Say that the points in progress need not wait for this rank.

        With `ends_points`, the rank's later values at the same steps start new points.
        """
        if ends_points:
            self._stamper.end_points()
        keys = np.flatnonzero(self._positions[_FLUSHED] == 0)
        positions = self._positions[:, keys]
        positions[_FLUSHED] = 1
        yield from self._end_gap()
        yield from self._move(keys, positions)

    def leave(self) -> Iterator[MetricMessage]:
        """Give up all positions, so that no point waits for this rank any more."""
        keys = np.flatnonzero(self._ids)
        yield from self._end_gap()
        yield from self._move(keys, np.full((POSITION_SIZE, len(keys)), -np.inf))

    def _encode_together(self, calls: Calls, call_visits: Floats, round: int) -> list[MetricMessage] | None:
        """Take the usual case with no work for each value: every call has the same keys, at rising steps.

        Returns None for any other calls.
        """
        if not ((calls.layout == calls.layout[0]).all() and calls.weight.all()):
            return None
        keys = calls.key[: len(calls.key) // len(calls.step)]
        stamped = self._stamper.stamp_together(keys, calls.step, call_visits, round)
        if stamped is None:
            return None
        steps, lap, visit = stamped
        self.last_step = int(steps[-1])
        rows = np.empty((len(steps), len(VALUE_COLUMNS)))
        rows.T[:] = np.broadcast_arrays(steps, calls.time, calls.weight, lap, visit)
        announcements = list(self._announce(keys))
        values = Values(
            reduce=REDUCTIONS[calls.reduction[0]],
            round=round,
            is_table=True,
            key_ids=self._ids[keys].tobytes(),
            rows=rows.tobytes(),
            values=calls.value.tobytes(),
        )
        positions = np.array([[round], [visit], [steps[-1]], [0], [lap]]).repeat(len(keys), axis=1)
        return [*announcements, values, *self._move(keys, positions)]

    def _encode_each(self, calls: Calls, call_visits: Floats, round: int) -> Iterator[MetricMessage]:
        """Take any calls, with a stamp for each value."""
        stamps = self._stamp(calls, call_visits, round)
        yield from self._announce(stamps.keys)
        yield from self._values(calls, stamps, round)
        laps, visits, steps = stamps.reached
        self.last_step = int(steps[0])
        rounds = np.full(len(steps), round)
        not_flushed = np.zeros(len(steps))
        yield from self._move(stamps.keys, np.array([rounds, visits, steps, not_flushed, laps]))

    def _stamp(self, calls: Calls, call_visits: Floats, round: int) -> Stamps:
        return self._stamper.stamp(calls.key, calls.step[calls.call], call_visits, round)

    def _announce(self, keys: Indexes) -> Iterator[NewKeys]:
        """Name those of `keys` that the coordinator has not been told of."""
        self._ids = widened(self._ids, keys.max() + 1, 0)
        self._positions = widened(self._positions, len(self._ids), -np.inf)
        new = keys[self._ids[keys] == 0]
        if len(new):
            named = tuple(map(self._keys.by_number.__getitem__, new.tolist()))
            self._ids[new] = np.frombuffer(b"".join(key_id(*key) for key in named), "<i8")
            yield NewKeys(named)

    def _values(self, calls: Calls, stamps: Stamps, round: int) -> Iterator[Values]:
        """Yield a table for each of the commonest layouts, and then the other values for each reduction."""

        def message(reduction: int, keys: Indexes, rows: Indexes, values: Floats) -> Values:
            """`rows` has, for each row of the message, the index of a value with that row's stamp."""
            call = calls.call[rows]
            columns = (
                stamps.step[rows],
                calls.time[call],
                calls.weight[call],
                stamps.lap[rows],
                stamps.visit[rows],
            )
            return Values(
                reduce=REDUCTIONS[reduction],
                round=round,
                is_table=values.ndim == 2,
                key_ids=self._ids[keys].tobytes(),
                rows=np.array(columns).T.tobytes(),
                values=values.tobytes(),
            )

        # A call can be a row of a table only if all its values have the same stamp.
        starts = starts_of(calls.call)
        widths = lengths_of(starts, len(calls.call))
        differs = changes([stamps.step, stamps.lap, stamps.visit])
        differs[starts] = False
        has_one_stamp: Mask = ~np.logical_or.reduceat(differs, starts)
        is_unsent = calls.weight > 0

        first_calls, layouts = groups([calls.layout])
        sizes = np.bincount(layouts, widths * (is_unsent & has_one_stamp))
        too_small = 0.0  # The largest layout gets a table whatever its share.
        for layout in np.argsort(-sizes, kind="stable")[:_MAX_TABLES].tolist():
            if sizes[layout] <= too_small:
                break
            too_small = sizes.sum() / (2 * _MAX_TABLES)
            call = first_calls[layout]
            chosen = is_unsent & has_one_stamp & (layouts == layout)
            indexes = starts[chosen, None] + np.arange(widths[call])
            yield message(calls.reduction[call], calls.key[indexes[0]], starts[chosen], calls.value[indexes])
            is_unsent &= ~chosen

        for reduction in np.flatnonzero(np.bincount(calls.reduction[is_unsent])).tolist():
            indexes = np.flatnonzero((is_unsent & (calls.reduction == reduction))[calls.call])
            yield message(reduction, calls.key[indexes], indexes, calls.value[indexes])

    def _move(self, keys: Indexes, positions: Floats) -> Iterator[Moves]:
        """Report new positions. Neighbouring keys that make the same move share one row of the message."""
        if len(keys):
            moves = np.concatenate([self._positions.take(keys, axis=1), positions])
            self._positions[:, keys] = positions
            starts = starts_of(*moves)
            counts = lengths_of(starts, len(keys))
            yield Moves(self._ids[keys].tobytes(), np.vstack([counts, moves[:, starts]]).T.tobytes())

    def _end_gap(self) -> Iterator[Dropped]:
        """Report the values that have been dropped since the last message, if there are any."""
        if self.is_dropping:
            gap = self._gap
            self._gap = gap[..., :0]
            keys = np.flatnonzero(~np.isnan(gap[0, 0]))
            yield Dropped(self._ids[keys].tobytes(), gap[..., keys].tobytes())


def _points(stamps: Stamps, values: Indexes, round: int) -> Floats:
    """Return the round, the visit and the step of the values with these indexes."""
    return np.array([np.full(len(values), round), stamps.visit[values], stamps.step[values]])


def _split_by_layout(calls: Calls, call_visits: Floats) -> list[tuple[Calls, Floats]]:
    """Make one part for each layout, so that each part can take the shortcut.

    The calls stay together if there are many layouts, or if two share a key, whose order would then be lost.
    """
    unsplit = [(calls, call_visits)]
    if (calls.layout == calls.layout[0]).all():
        return unsplit
    first_calls, layouts = groups([calls.layout])
    if len(first_calls) > _MAX_SHORTCUT_LAYOUTS:
        return unsplit
    is_first = np.zeros(len(layouts), bool)
    is_first[first_calls] = True
    if np.bincount(calls.key[is_first[calls.call]]).max() > 1:
        return unsplit

    parts = []
    for layout in range(len(first_calls)):
        own_calls = layouts == layout
        own_values = own_calls[calls.call]
        count = int(own_calls.sum())
        keys = calls.key[own_values]
        part = Calls(
            step=calls.step[own_calls],
            time=calls.time[own_calls],
            weight=calls.weight[own_calls],
            layout=calls.layout[own_calls],
            reduction=calls.reduction[own_calls],
            call=np.arange(count).repeat(len(keys) // count),
            key=keys,
            value=calls.value[own_values],
        )
        is_shared = call_visits.shape[1] == 1
        parts.append((part, call_visits if is_shared else call_visits.compress(own_values, axis=1)))
    return parts
