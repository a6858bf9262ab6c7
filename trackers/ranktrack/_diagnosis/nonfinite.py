"""Notices keys that turn NaN or infinite, and decides which of them to report, and when."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set

import numpy as np

from ranktrack._diagnosis.batches import KEY, PLACE, TIME, Batch, History, samples_of
from ranktrack._diagnosis.key_names import is_quality
from ranktrack._diagnosis.onset import Onset, Turn
from ranktrack._diagnosis.wording import Hosts
from ranktrack._model.arrays import Mask, groups, widened
from ranktrack._model.entries import TextEntry
from ranktrack._model.records import Finding

MAX_AT_ONCE, MAX_KEYS = 20, 200
_MAX_RANKS_TIMES_KEYS = 1 << 16
_MORE_FOR_LOSSES = 2
_BURST = 10.0


class NonfiniteWatch:
    """Of keys that turn within `_BURST` seconds, the earliest `MAX_AT_ONCE` get a finding, the rest none."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names, self._history = names, History()
        self._onsets: dict[int, Onset] = {}  # by key, until they are resolved
        self._earlier: dict[int, int] = {}  # for keys that were resolved, the step of their first onset
        self._is_ignored: Mask = np.empty(0, bool)
        self._passed_over: set[int] = set()  # keys that turned when there was no room for them

    def take(
        self,
        batches: Sequence[Batch],
        size: int,
        finished: Set[int],
        hosts: Hosts,
        now: float,
        *,
        final: bool,
    ) -> list[Finding | TextEntry]:
        spoiled = [(b, keys) for b in batches if not b.is_finite and len(keys := b.nonfinite_keys())]
        if spoiled or self._onsets:
            is_bad = np.zeros(len(self._names), bool)
            for _, keys in spoiled:
                is_bad[keys] = True
            for key, onset in self._onsets.items():
                if is_bad[key] and not (onset.is_gathering or final):
                    onset.relapse(now)
                else:
                    onset.add(samples_of(batches, key, len(is_bad)), now)
            self._open([batch for batch, _ in spoiled], is_bad, [*self._history, *batches], size, now)
        for batch in batches:
            self._history.add(batch)
        return self._report(finished, hosts, now, final) if self._onsets else []

    def _open(self, spoiled: list[Batch], is_bad: Mask, known: list[Batch], size: int, now: float) -> None:
        self._is_ignored = widened(self._is_ignored, len(is_bad), False)
        is_new = is_bad & ~self._is_ignored[: len(is_bad)]
        is_new[list(self._onsets)] = False
        if not is_new.any():
            return
        firsts = np.concatenate([batch.first_nonfinite(is_new) for batch in spoiled], axis=1)
        firsts = firsts[:, np.lexsort(firsts[PLACE][::-1])]
        firsts = firsts[:, groups([firsts[KEY]])[0]]
        turns = {int(first[KEY]): Turn(tuple(first[PLACE]), first[TIME]) for first in firsts.T.tolist()}
        # Until it is reported, a key gives way to one that turned earlier on a rank that was heard later.
        waiting = {key: onset.turn for key, onset in self._onsets.items() if onset.is_awaited}
        began = _beginnings(turns | waiting)
        recent = sum(now - onset.seen < _BURST for onset in self._onsets.values()) - len(waiting)
        in_burst = min(MAX_AT_ONCE, max(2, _MAX_RANKS_TIMES_KEYS // size)) - recent
        room = min(in_burst, MAX_KEYS - len(self._onsets.keys() | self._earlier) + len(waiting))
        for key in sorted(began, key=lambda k: (began[k], not is_quality(self._names[k]), k)):
            if room + _MORE_FOR_LOSSES * is_quality(self._names[key]) > 0 or key in self._earlier:
                room -= 1
                self._passed_over.discard(key)
                if key not in self._onsets:
                    past = samples_of(known, key, len(is_bad))
                    self._onsets[key] = Onset(self._names[key], size, past, now, self._earlier.get(key))
            else:
                self._onsets.pop(key, None)
                self._passed_over.add(key)

    def _report(self, finished: Set[int], hosts: Hosts, now: float, final: bool) -> list[Finding | TextEntry]:
        found: list[Finding | TextEntry] = []
        is_held = False  # an earlier one is not ready, and the first of a burst is the one that people see
        began = _beginnings({key: onset.turn for key, onset in self._onsets.items()})
        # At one step, the key that the fewest ranks had is the nearest to the cause.
        for key in sorted(began, key=lambda k: (began[k], self._onsets[k].ranks_at_first)):
            onset = self._onsets[key]
            if onset.is_awaited:
                is_overdue = final or onset.is_overdue(now)
                if not is_overdue and (is_held := is_held or not onset.has_heard_all(finished)):
                    continue
            further_keys = self._ignore_passed_over() if onset.is_awaited else 0
            found += onset.report(finished, hosts, now, began[key], further_keys, final=final)
            if onset.is_resolved:
                self._earlier.setdefault(key, onset.step)
                del self._onsets[key]
        if not any(onset.is_awaited for onset in self._onsets.values()):
            self._ignore_passed_over()
        return found

    def _ignore_passed_over(self) -> int:
        """For good. Returns how many keys that is."""
        keys, self._passed_over = list(self._passed_over), set()
        self._is_ignored[keys] = True
        return len(keys)


def _beginnings(turns: Mapping[int, Turn]) -> dict[int, float]:
    """When each key began. Keys that turned at one step began together, whichever was logged first.

    Steps cannot put keys in order, since one may count epochs and another batches.
    """
    earliest: dict[tuple[float, ...], float] = {}
    for place, time in turns.values():
        earliest[place] = min(time, earliest.get(place, time))
    return {key: earliest[turn.place] for key, turn in turns.items()}
