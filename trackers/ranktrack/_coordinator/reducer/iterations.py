"""Gives the values of one iteration one step, where each rank's W&B run counts steps for itself.

W&B's step goes up with every row. A rank that also logs an evaluation thus runs ahead of the others, and
equal steps would no longer mean the same iteration. So in rows that the script gave no step, each value says
its iteration in place of its weight, as `_model/iterations.py` explains. Such a value is called *counted*.

Each iteration of a key gets a *slot*, which is a step with its lap and visit. The first rank to get through
here with an iteration gives it its own slot, and the other ranks' values are moved there. A rank waits
briefly for the ranks below it, so that the run usually has the lowest rank's steps.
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
from ranktrack._runtime import timeouts

MAX_REMEMBERED = 400_000
"""The slots of this many iterations are kept, over all keys. A later value is a point of its own."""
_SHARE_KEPT_IN_TRIM = 0.75
"""A trim leaves this share of the longest key's slots, so that trims are rare."""
_HISTOGRAMS_REMEMBERED = 1000
"""The slots of this many histograms are kept for each key."""

_Slot = tuple[float, float, float]
"""A step, a lap and a visit. There is one for each value, and plain tuples are the cheapest to make."""
_SLOT_IN_ROW = [STEP, LAP, VISIT]
"""Where a slot's fields are in a row of `Values`."""
_SLOT_IN_POSITION = [2, 4, 1]
"""Where they are in a position of `Moves`."""


class _KeyValues(NamedTuple):
    """The values that one message has of one W&B key."""

    key: int
    rows: list[int]
    """Their indexes among the message's rows."""
    weights: list[float]
    """Each stands for an iteration."""
    slots: list[_Slot]
    """Where the rank itself has put them."""
    anchors: Iterable[int] = (0,)


@dataclasses.dataclass
class _HeldMessage:
    message: MetricMessage | Finished
    keys: list[_KeyValues]
    since: float | None = None
    """It is set by the first `release`, since `holds` is not told the time."""


class _PairedRank:
    """One rank's messages that wait, and how its values have been moved."""

    def __init__(self) -> None:
        self.queue: deque[_HeldMessage] = deque()
        self.moved: dict[int, tuple[_Slot, _Slot]] = {}
        """For each key whose latest value was moved, the rank's own slot and the one that it got."""
        self.positions: dict[int, Floats] = {}
        """Where the reducer takes this rank to be with a key, if the rank itself has said otherwise."""
        self.latest: dict[int, tuple[float, float]] = {}
        """The rank's own lap and step of each key's latest value."""
        self.shifts: dict[int, float] = {}
        """By how many steps each key's latest value was moved."""
        self.shift = 0.0
        """By how many steps its latest value of any key was moved."""


class IterationPairing:
    """Stands before the reducer, and owns the messages that wait and the slots of the latest iterations.

    From a rank's first counted value on, all its messages pass through here, so that they stay in order.
    Without W&B's tap nothing does.
    """

    def __init__(self) -> None:
        self._keys: dict[int, _KeySlots] = {}
        """W&B's keys, by their ids."""
        self._ranks: dict[int, _PairedRank] = {}
        self._histograms: defaultdict[str, _KeySlots] = defaultdict(_KeySlots)
        self._histogram_counts: Counter[tuple[str, int]] = Counter()
        """How many counted histograms each key has had on each rank."""
        self._ranks_with_run: set[int] = set()
        self._finished: set[int] = set()

    def expect(self, rank: int) -> None:
        """Notes that the rank has a W&B run, and so may log any key."""
        self._ranks_with_run.add(rank)

    def is_lowest(self, rank: int) -> bool:
        """Returns whether no lower rank has a W&B run, so that this one's steps are the run's."""
        return rank == 0 or rank <= min(self._ranks_with_run, default=rank)

    def holds(self, rank: int, message: MetricMessage | Finished) -> bool:
        """Takes the message if it has to pass through here, and returns whether. `release` gives it back."""
        if isinstance(message, NewKeys):
            for key, reduce in message.keys:
                if key.startswith(WANDB):
                    id = int.from_bytes(key_id(key, reduce), "little", signed=True)
                    self._keys.setdefault(id, _KeySlots())
            return False
        is_paired = rank in self._ranks
        keys = self._by_key(message, is_paired) if self._keys and isinstance(message, Values) else []
        if not (is_paired or keys):
            if isinstance(message, Finished):
                self._finished.add(rank)
            return False
        for values in keys:
            self._keys[values.key].note(rank, values.anchors)
        self._ranks.setdefault(rank, _PairedRank()).queue.append(_HeldMessage(message, keys))
        return True

    def release(self, now: float, *, final: bool) -> Iterator[tuple[int, MetricMessage | Finished]]:
        """Yields the messages that need wait no longer, with their ranks. The lowest rank's come first."""
        for rank in sorted(rank for rank, state in self._ranks.items() if state.queue):
            state = self._ranks[rank]
            for held in itertools.takewhile(lambda each: each.since is None, reversed(state.queue)):
                held.since = now
            while state.queue and (final or not self._must_wait(rank, state.queue[0], now)):
                held = state.queue.popleft()
                message = held.message
                if isinstance(message, Values) and held.keys:
                    message = self._moved_values(rank, message, held.keys)
                elif isinstance(message, Moves) and (state.moved or state.positions):
                    message = _moved_positions(message, state)
                elif isinstance(message, Finished):
                    self._finished.add(rank)
                yield rank, message
        self._trim()

    def paired(self, entry: HistogramEntry) -> HistogramEntry:
        """Returns a counted histogram at its iteration's step. It does not wait for the lower ranks."""
        if not entry.key.startswith(COUNTED):
            return entry
        key = self._histograms[entry.key]
        key.ranks.add(entry.rank)
        self._histogram_counts[entry.key, entry.rank] += 1
        weight = weight_of(self._histogram_counts[entry.key, entry.rank])
        state = self._ranks.get(entry.rank)
        shift = state.shift if state and min(key.ranks) < entry.rank else 0
        values = _KeyValues(key=0, rows=[], weights=[weight], slots=[(entry.step or 0, 0, 0)])
        step, _, _ = key.slots_for(values, entry.rank, shift)[0]
        if len(key.slots) > _HISTOGRAMS_REMEMBERED:
            key.forget_all_but(_HISTOGRAMS_REMEMBERED // 2)
        return replace(entry, key=WANDB + tag_of(entry.key), step=int(step))

    def _by_key(self, message: Values, is_paired: bool) -> list[_KeyValues]:
        """Returns the message's values of each W&B key.

        It returns none if the message has no counted value, and its rank has never had one.
        """
        keys = np.frombuffer(message.key_ids, "<i8")
        if message.is_table and int(keys[0]) not in self._keys:
            return []
        rows = _rows_of(message)
        if not is_paired and (rows[:, WEIGHT] == NOT_COUNTED).all():
            return []
        weights = rows[:, WEIGHT].tolist()
        slots = list(map(tuple, rows[:, _SLOT_IN_ROW].tolist()))
        if message.is_table:
            all_rows = list(range(len(rows)))
            anchors = set(map(anchor_of, weights))
            return [_KeyValues(key, all_rows, weights, slots, anchors) for key in keys.tolist()]
        rows_of_key = defaultdict(list)
        for row, key in enumerate(keys.tolist()):
            if key in self._keys:
                rows_of_key[key].append(row)
        found = []
        for key, own_rows in rows_of_key.items():
            own_weights = [weights[row] for row in own_rows]
            own_slots = [slots[row] for row in own_rows]
            found.append(_KeyValues(key, own_rows, own_weights, own_slots, set(map(anchor_of, own_weights))))
        return found

    def _must_wait(self, rank: int, held: _HeldMessage, now: float) -> bool:
        """Returns whether a lower rank may yet give a slot to one of the message's iterations."""
        assert held.since is not None
        if rank == 0 or now - held.since >= timeouts.COORDINATOR_LOWER_RANKS:
            return False
        for values in held.keys:
            others = self._keys[values.key].possible_choosers(values.weights, self._ranks_with_run)
            if any(other < rank and other not in self._finished for other in others):
                return True
        return False

    def _moved_values(self, rank: int, message: Values, keys: list[_KeyValues]) -> Values:
        """Returns the message with each value at its iteration's slot, and with a plain weight of 1."""
        slots_by_key = [self._slots(rank, values) for values in keys]
        rows = _rows_of(message).copy()
        if not message.is_table:
            for values, slots in zip(keys, slots_by_key, strict=True):
                rows[np.ix_(values.rows, _SLOT_IN_ROW)] = slots
                rows[values.rows, WEIGHT] = 1
            return replace(message, rows=rows.tobytes())

        rows[:, _SLOT_IN_ROW] = slots_by_key[0]
        rows[:, WEIGHT] = 1
        do_keys_agree = slots_by_key.count(slots_by_key[0]) == len(slots_by_key)
        if do_keys_agree and (np.diff(rows[:, STEP]) > 0).all():
            return replace(message, rows=rows.tobytes())
        # The keys no longer share ascending steps, so each value gets a row of its own.
        key_ids = message.key_ids * len(rows)
        rows = rows.repeat(len(keys), axis=0)
        rows[:, _SLOT_IN_ROW] = np.array(slots_by_key).transpose(1, 0, 2).reshape(-1, len(_SLOT_IN_ROW))
        return replace(message, is_table=False, key_ids=key_ids, rows=rows.tobytes())

    def _slots(self, rank: int, values: _KeyValues) -> list[_Slot]:
        """Returns the slots for one key's values, and notes how far they have moved the rank.

        A rank that could not wait goes on at the distance that it last had from the lowest rank's steps.
        """
        state = self._ranks[rank]
        shift = state.shifts.get(values.key, 0) if rank else 0
        slots = self._keys[values.key].slots_for(values, rank, shift)
        own = values.slots[-1]
        own_step, own_lap, _ = own
        if (own_lap, own_step) < state.latest.get(values.key, (0, -math.inf)):
            return slots
        state.latest[values.key] = (own_lap, own_step)
        _, reached = state.moved.pop(values.key, (own, own))
        for index in reversed(range(len(slots))):
            step, _, visit = slots[index]
            if visit < UNPAIRED_VISITS:  # An unpaired value does not show how far the rank is.
                reached = slots[index]
                state.shift = step - values.slots[index][0]
                state.shifts[values.key] = state.shift
                break
        if reached != own:
            state.moved[values.key] = (own, reached)
        return slots

    def _trim(self) -> None:
        if self._ranks and sum(len(key.slots) for key in self._keys.values()) > MAX_REMEMBERED:
            longest = max(len(key.slots) for key in self._keys.values())
            for key in self._keys.values():
                key.forget_all_but(max(int(longest * _SHARE_KEPT_IN_TRIM), 1))


@dataclasses.dataclass
class _IterationSequence:
    """The iterations that one key has with one anchor, or with none."""

    ranks: set[int] = dataclasses.field(default_factory=set)
    has_begun: bool = False
    forgotten_up_to: float = NOT_COUNTED
    """The weight of the latest iteration whose slot is forgotten."""


class _KeySlots:
    """The slots of one key's latest iterations."""

    def __init__(self) -> None:
        self.ranks: set[int] = set()
        self.slots: dict[float, _Slot] = {}
        """They are keyed by the weight that stands for the iteration, oldest first."""
        self._sequences: defaultdict[int, _IterationSequence] = defaultdict(_IterationSequence)
        self._last_chooser: int | None = None
        """The rank whose own step the latest slot has."""
        self._highest_step = -math.inf
        self._taken_up_to = -math.inf
        """Any step up to this one may belong to an iteration that another rank has placed."""

    def note(self, rank: int, anchors: Iterable[int]) -> None:
        """Notes that the rank logs this key with these anchors."""
        self.ranks.add(rank)
        for anchor in anchors:
            self._sequences[anchor].ranks.add(rank)

    def possible_choosers(self, weights: list[float], ranks_with_run: set[int]) -> Iterator[int]:
        """Yields the ranks that may yet give a slot to any of these iterations."""
        anchors = set()
        for weight in itertools.filterfalse(self.slots.__contains__, weights):
            anchor = anchor_of(weight)
            if weight > self._sequences[anchor].forgotten_up_to:
                anchors.add(anchor)
        for anchor in anchors:
            sequence = self._sequences[anchor]
            yield from sequence.ranks
            if not sequence.has_begun:
                yield from ranks_with_run

    def slots_for(self, values: _KeyValues, rank: int, shift: float) -> list[_Slot]:
        """Returns each value's slot. An iteration that has none gets the rank's own, `shift` steps later."""
        found = list(map(self.slots.get, values.weights))
        for index in [index for index, slot in enumerate(found) if slot is None]:
            found[index] = self._new_slot(values.weights[index], values.slots[index], rank, shift)
        return cast("list[_Slot]", found)

    def forget_all_but(self, count: int) -> None:
        for weight in list(itertools.islice(self.slots, max(len(self.slots) - count, 0))):
            del self.slots[weight]
            sequence = self._sequences[anchor_of(weight)]
            sequence.forgotten_up_to = max(sequence.forgotten_up_to, weight)

    def _new_slot(self, weight: float, own: _Slot, rank: int, shift: float) -> _Slot:
        if weight == NOT_COUNTED:
            return own
        step, lap, visit = own
        anchor = anchor_of(weight)
        sequence = self._sequences[anchor]
        if weight <= sequence.forgotten_up_to:
            return step, lap, UNPAIRED_VISITS + rank
        if anchor and rank and rank > min(self.ranks):
            # An axis value of a higher rank must not push the lowest rank's off the steps of their rows.
            if min(sequence.ranks) < rank:
                step += shift
            slot = (step, lap, float(UNPAIRED_VISITS + rank))
        else:
            slot = (self._free_step(step + shift, chooser=None if shift else rank), lap, visit)
        sequence.has_begun = True
        self.slots[weight] = slot
        return slot

    def _free_step(self, wanted: float, chooser: int | None) -> float:
        """Returns `wanted`, or a later step if that one may be taken. `chooser` is None for a shifted step.

        One rank's own steps never repeat, but those of two ranks may.
        """
        if chooser is None or chooser != self._last_chooser:
            self._last_chooser = chooser
            self._taken_up_to = self._highest_step
        if wanted <= self._taken_up_to:
            self._taken_up_to = self._highest_step + 1
            wanted = self._taken_up_to
        self._highest_step = max(self._highest_step, wanted)
        return wanted


def provisional_block(row: OpenRow) -> Block:
    """Returns the provisional points of a W&B row that is not finished.

    W&B's steps never go back, so the finished row will be at the first lap and visit too, and replace them.
    """
    steps = np.array([row.step], float)
    values = np.array([list(row.values.values())])
    is_complete = False
    return Block(0, 0, 0, tuple(row.values), steps, np.array([row.time]), values, is_complete)


def _rows_of(message: Values) -> Floats:
    return np.frombuffer(message.rows).reshape(-1, len(VALUE_COLUMNS))


def _moved_positions(message: Moves, state: _PairedRank) -> Moves:
    """Returns the moves as the reducer must see them: a rank is wherever its latest value has been put."""
    packed = np.frombuffer(message.moves).reshape(-1, 1 + 2 * POSITION_SIZE)
    moves = packed[:, 1:].repeat(packed[:, 0].astype(np.intp), axis=0)
    for key, move in zip(np.frombuffer(message.key_ids, "<i8").tolist(), moves, strict=True):
        if key in state.positions:
            move[:POSITION_SIZE] = state.positions.pop(key)
        if key in state.moved:
            own, slot = state.moved[key]
            new = move[POSITION_SIZE:]
            if tuple(new[_SLOT_IN_POSITION].tolist()) == own:
                new[_SLOT_IN_POSITION] = slot
                state.positions[key] = new.copy()
    starts = starts_of(*moves.T)
    return Moves(message.key_ids, np.column_stack([lengths_of(starts, len(moves)), moves[starts]]).tobytes())
