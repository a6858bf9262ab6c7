"""Notices keys that turn NaN or infinite, and decides which of them to report, and when."""

from __future__ import annotations

import dataclasses
import re
import zlib
from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple

import numpy as np

from ranktrack._diagnosis.rules.batches import (
    KEY,
    ORDER,
    RANK,
    ROUND,
    STEP,
    TIME,
    VALUE,
    VISIT,
    BatchHistory,
    ValueBatch,
    is_placeholder,
    is_quality,
    samples_of,
)
from ranktrack._diagnosis.rules.wording import Hosts, quoted, ranks_on_hosts, some_ranks
from ranktrack._model.arrays import Floats, Indexes, Mask, groups, lowest, precedes, widened
from ranktrack._model.entries import TextEntry
from ranktrack._model.records import Finding

MAX_AT_ONCE = 20
MAX_KEYS = 200
_MAX_RANKS_TIMES_KEYS = 1 << 16
_MORE_FOR_LOSSES = 2
_BURST = 10.0


class NonfiniteRule:
    """Of keys that turn within `_BURST` seconds, the earliest `MAX_AT_ONCE` get a finding, the rest none."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._history = BatchHistory()
        self._onsets: dict[int, Onset] = {}  # by key, until they are resolved
        self._earlier: dict[int, int] = {}  # for keys that were resolved, the step of their first onset
        self._is_ignored: Mask = np.empty(0, bool)
        self._passed_over: set[int] = set()  # keys that turned when there was no room for them

    def take(
        self,
        batches: Sequence[ValueBatch],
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

    def _open(
        self, spoiled: list[ValueBatch], is_bad: Mask, known: list[ValueBatch], size: int, now: float
    ) -> None:
        self._is_ignored = widened(self._is_ignored, len(is_bad), False)
        is_new = is_bad & ~self._is_ignored[: len(is_bad)]
        is_new[list(self._onsets)] = False
        if not is_new.any():
            return
        firsts = np.concatenate([batch.first_nonfinite(is_new) for batch in spoiled], axis=1)
        firsts = firsts[:, np.lexsort(firsts[ORDER][::-1])]
        firsts = firsts[:, groups([firsts[KEY]])[0]]
        turns = {int(first[KEY]): Turn(tuple(first[ORDER]), first[TIME]) for first in firsts.T.tolist()}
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
        keys = list(self._passed_over)
        self._passed_over = set()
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


# MERGED from onset: One key's turn to NaN or infinity: who had it first, the values around it, and whether
# it has passed.


STEPS_AROUND = 10
CLEAN_VALUES = 10
CLEAN_SECONDS = 10.0
"""It has passed when each rank that had it has logged so many finite values, and so long has gone by."""
_WAIT, _WAIT_PER_RANK = 1.9, 1 / 4000  # for ranks that have not been heard; in a larger world they send less
_GATHER_AT_MOST = 120.0
_LASTING = 3  # bad values on one rank
_MAX_SAMPLES = 1 << 18
_MAX_SHOWN = 1 << 16


class Turn(NamedTuple):
    """Where a key had its first bad value, and when."""

    place: tuple[float, ...]
    time: float


class _Facts(NamedTuple):
    """What one key's samples show. A value is bad if it is NaN or infinite."""

    turn: Turn
    """Its time is the earliest of all ranks at that place, so that one fast clock does not shift it."""
    is_nan: bool
    lasts: bool
    time: float
    """Of the latest sample."""
    logging: set[int]
    """The ranks that log the key. Of those, `first` had a bad value at `turn`, and `later` only after it."""
    first: set[int]
    later: set[int]
    later_step: int
    near: set[int]
    """The ranks that logged just before `turn`, those that have got to it, and those that are well past."""
    heard: set[int]
    well_past: set[int]
    has_witness: bool
    """Whether a rank was still fine at `turn` or after it; and whether with more than a placeholder."""
    has_true_witness: bool


class Onset:
    """Gathers every rank's samples until all are well past the first bad one, and then only counts.

    A rank is named only if the others could have had it at that step too, and did not.
    """

    def __init__(self, key: str, size: int, samples: Floats, now: float, earlier: int | None) -> None:
        """`samples` hold a bad value. `earlier` is the step of the key's first onset, if that has passed."""
        self.seen = now
        self.is_gathering = True
        self.is_resolved = False
        self._key = key
        self._size = size
        self._earlier = earlier
        self._samples = samples[:, :0]
        self._clean: Floats = np.full(size, np.inf)  # each rank's finite values since its last bad one
        self._shown: Mask = np.empty(0, bool)  # which samples go into the text
        self._bad_at = now
        self._finding: Finding | None = None
        self._further_keys = self._saved = 0  # `_saved` counts the samples in the last text
        self.add(samples, now)

    @property
    def is_awaited(self) -> bool:
        """Whether it has yet to be reported. One that comes again, as overflows do, counts if it lasts."""
        return self._finding is None and (self._earlier is None or self._facts.lasts)

    @property
    def turn(self) -> Turn:
        return self._facts.turn

    @property
    def step(self) -> int:
        return int(self.turn.place[STEP - ORDER.start])

    @property
    def ranks_at_first(self) -> int:
        """How many may have had it at `turn`."""
        return len(self._facts.first) if self._facts.has_witness else self._size

    def add(self, samples: Floats, now: float) -> None:
        if not samples.size:
            return
        self._count(samples[:, np.lexsort(samples[ORDER][::-1])], now)
        if self.is_gathering:
            self._examine(np.concatenate([self._samples, samples], axis=1))

    def relapse(self, now: float) -> None:
        """In place of `add`, and cheaper, for samples that are known to hold a bad value."""
        self._clean[self._clean < np.inf], self._bad_at = 0, now

    def has_heard_all(self, finished: Set[int]) -> bool:
        return len(finished | self._facts.heard) >= self._size

    def is_overdue(self, now: float) -> bool:
        return now - self.seen >= _WAIT + _WAIT_PER_RANK * self._size

    def report(
        self, finished: Set[int], hosts: Hosts, now: float, began: float, further_keys: int, *, final: bool
    ) -> list[Finding | TextEntry]:
        """What has changed. `further_keys` turned with this one, and get no finding of their own."""
        is_clean = self._clean.min() >= CLEAN_VALUES
        self.is_resolved = bool(is_clean and (final or now - self._bad_at >= CLEAN_SECONDS))
        if not (self._finding or self.is_awaited or (final and not self._clean.min())):
            return []
        self._further_keys += further_keys
        found: list[Finding | TextEntry] = []
        finding = self._finding
        if self.is_gathering:
            is_complete = self._facts.logging <= finished | self._facts.well_past
            is_old = now - self.seen > _GATHER_AT_MOST
            ends = final or is_old or self.is_resolved or (is_complete and self.has_heard_all(finished))
            finding = self._describe(finished, hosts, began)
            before = self._finding
            is_news = not before or (finding.step, finding.ranks) != (before.step, before.ranks)
            if is_news or (ends and self._saved != self._shown.sum()):
                self._saved = int(self._shown.sum())
                found.append(TextEntry(self._text_name, self._csv(), self._facts.time))
            elif not ends:
                finding = before
            if ends:
                self.is_gathering, self._samples = False, self._samples[:, :0].copy()
        assert finding
        finding = dataclasses.replace(finding, resolved=self.is_resolved)
        if finding != self._finding:
            self._finding = finding
            found.append(finding)
        return found

    def _count(self, samples: Floats, now: float) -> None:
        ranks = samples[RANK].astype(np.intp)
        is_bad = ~np.isfinite(samples[VALUE])
        self._clean = widened(self._clean, ranks.max() + 1, np.inf)
        last_bad = np.full(len(self._clean), -1)
        np.maximum.at(last_bad, ranks[is_bad], is_bad.nonzero()[0])
        self._clean[last_bad >= 0] = 0
        self._clean += np.bincount(ranks[np.arange(len(ranks)) > last_bad[ranks]], minlength=len(last_bad))
        if is_bad.any():
            self._bad_at = now

    def _examine(self, samples: Floats) -> None:
        ranks = samples[RANK].astype(np.intp)
        is_bad = ~np.isfinite(samples[VALUE])
        first = lowest(samples[ORDER][:, is_bad])
        # Laps only order values: a rank that skipped an epoch has another lap at the same point.
        same = [ROUND, STEP, VISIT]
        is_at = (samples[same] == first[np.subtract(same, ORDER.start)]).all(0)
        is_first = is_at & is_bad
        is_reached = is_at | precedes(first, samples[ORDER])
        numbers = groups(samples[ORDER])[1]
        here = numbers[is_first].min()
        turned = np.full(ranks.max() + 1, len(numbers))  # where each rank had its own first bad value
        np.minimum.at(turned, ranks[is_bad], numbers[is_bad])
        is_witness = is_reached & (numbers < turned[ranks])
        is_later = is_bad & ~is_at & (numbers == turned[ranks])
        self._facts = _Facts(
            turn=Turn(tuple(first[:, 0].tolist()), float(samples[TIME][is_at].min())),
            is_nan=bool(np.isnan(samples[VALUE][is_first]).any()),
            lasts=np.bincount(ranks[is_bad]).max() >= _LASTING,
            time=float(samples[TIME].max()),
            logging=_set(ranks),
            first=_set(ranks[is_first]),
            later=_set(ranks[is_later]) - _set(ranks[is_first]),
            later_step=int(samples[STEP][is_later][numbers[is_later].argmax()]) if is_later.any() else 0,
            near=_set(ranks[numbers == here - 1]),
            heard=_set(ranks[is_reached]),
            well_past=_set(ranks[numbers >= here + STEPS_AROUND]),
            has_witness=bool(is_witness.any()),
            has_true_witness=bool((~is_placeholder(samples[VALUE][is_witness])).any()),
        )
        around = min(STEPS_AROUND, max(1, _MAX_SHOWN // (2 * len(self._facts.logging))))
        self._samples, self._shown = samples, is_at | (abs(numbers - here) <= around)
        if len(numbers) > _MAX_SAMPLES:
            is_kept = self._shown | (numbers == turned[ranks])
            is_kept[::-1][groups([ranks[::-1]])[0]] = True  # each rank's latest
            self._samples, self._shown = samples[:, is_kept], self._shown[is_kept]

    def _describe(self, finished: Set[int], hosts: Hosts, began: float) -> Finding:
        facts = self._facts
        first = facts.first
        others = facts.logging - facts.first
        unheard = others - facts.heard - finished
        # The others ended just before that step, as when the first rank raises an error on seeing it.
        have_stopped = not unheard and others.isdisjoint(facts.heard) and not others.isdisjoint(facts.near)
        # A placeholder shows nothing about a rank that has not been heard.
        is_named = facts.has_true_witness or (facts.has_witness and not unheard) or have_stopped
        what = f"{quoted(self._key)} is {'NaN' if facts.is_nan else 'infinite'} at step {self.step}"
        advice = "Look at that batch, and at that GPU if it happens there again."
        if self._size == 1:
            is_named = True
            head = what
            evidence = ""
            advice = "Look at that batch, the learning rate and the loss scale."
        elif is_named:
            head = f"{what}, first on {ranks_on_hosts(first, hosts)}"
            evidence = "No other rank has reported it."
            if facts.later:
                evidence = f"It reached {some_ranks(facts.later)} by step {facts.later_step}."
        else:
            head = f"{what} on {'all ranks at once' if len(first) >= self._size else some_ranks(first)}"
            evidence = "" if len(first) >= self._size else "No other rank has logged it at that step."
            advice = "Nothing singles out a rank: look at the learning rate, the loss scale and shared data."
        if self._earlier is not None:
            evidence += f" It had happened at step {self._earlier} too, and passed."
        if self._further_keys:
            evidence += f" {self._further_keys:,} more keys turned with it, and get no finding of their own."
        lines = [evidence.strip(), f"The values around it are in the text {self._text_name}.", advice]
        return Finding(
            kind="nonfinite",
            ranks=tuple(sorted(first)) if is_named else (),
            step=self.step,
            key=self._key,
            text="\n  ".join([head, *filter(None, lines)]),
            time=began,
        )

    @property
    def _text_name(self) -> str:
        """Backends make a file of it. A checksum keeps apart the keys that had to be changed for that."""
        plain = re.sub(r"[^A-Za-z0-9_-]", "_", self._key)[:60]
        mark = "" if plain == self._key else f"-{zlib.crc32(self._key.encode(errors='replace')):08x}"
        return f"nonfinite/{plain}{mark}.csv"

    def _csv(self) -> str:
        shown = self._samples[:, self._shown]
        shown = shown[:, np.lexsort([shown[RANK], *shown[ORDER][::-1]])]
        if shown.shape[1] > 2 * _MAX_SHOWN:  # many values at each step: those around the first bad one
            middle = int(np.isfinite(shown[VALUE]).argmin())
            shown = shown[:, max(0, middle - _MAX_SHOWN) : middle + _MAX_SHOWN]
        rows = shown[[STEP, RANK, VALUE]].T.tolist()
        return "step,rank,value\n" + "".join(f"{step:.0f},{rank:.0f},{value}\n" for step, rank, value in rows)


def _set(ranks: Indexes) -> set[int]:
    return set(np.bincount(ranks).nonzero()[0].tolist())
