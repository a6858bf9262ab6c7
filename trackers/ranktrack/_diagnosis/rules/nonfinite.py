"""Finds each key's first NaN or infinity, and the ranks that had it first. Such a value is called *bad*.

A bad value spreads to all ranks with the next gradient reduction, and to most keys. So the rule looks for the
earliest one, which may arrive last. An `_Onset` follows one key from its first bad value until it is finite
again. `NonfiniteRule` decides which keys get an onset, and in which order they are reported.
"""

from __future__ import annotations

import dataclasses
import re
import zlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ranktrack._diagnosis.rules.base import JobState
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
    ValueRule,
    is_loss,
    is_placeholder,
    logging_order,
    no_samples,
    samples_of,
)
from ranktrack._diagnosis.rules.wording import paragraph, quoted, ranks_on_hosts, some_ranks
from ranktrack._model.aggregations import Reduce
from ranktrack._model.arrays import Floats, Indexes, Mask, groups, lowest, precedes, widened
from ranktrack._model.entries import TextEntry
from ranktrack._model.records import Finding
from ranktrack._model.text import words_of

_BURST_SECONDS = 10.0
MAX_AT_ONCE = 20
"""Of the keys that go bad within one burst, only the earliest so many get a finding. The rest never do."""
_MOST_RANKS_TIMES_KEYS = 1 << 16
"""A large job gets fewer findings in a burst, since an onset keeps samples of every rank."""
_EXTRA_FOR_LOSSES = 2
"""This many losses get a finding even when the burst is full."""
MAX_KEYS = 200
"""A run gets findings about at most this many keys."""

_STEPS_AROUND = 10
"""The text that is stored with a finding has every rank's values for so many steps before and after."""
_FINITE_VALUES_TO_RESOLVE = 10
_SECONDS_TO_RESOLVE = 10.0
"""An onset is resolved after so many finite values on each rank that had it, and so many seconds."""
_WAIT_FOR_RANKS = 1.9
_WAIT_PER_RANK = 1 / 4000
"""A finding waits so many seconds for ranks that have not been heard. Large jobs send less often."""
_LONGEST_GATHERING = 120.0
"""After this many seconds a finding is final, even if some rank has still not been heard."""
_LASTING_BAD_VALUES = 3
"""A key that has recovered before is reported again only after so many bad values on one rank."""
_MOST_SAMPLES = 1 << 18
_MOST_SHOWN = 1 << 16
"""These bound the samples that an onset keeps, and those that go into its text."""


class _FirstBad(NamedTuple):
    """Where a key had its first bad value, and when."""

    order: tuple[float, ...]
    """This has the sample's round, lap, step and visit."""
    time: float


class NonfiniteRule(ValueRule):
    """Owns the onsets that are not resolved, and the recent batches from which a new one gets its past."""

    def __init__(self, names: Sequence[str], reductions: Sequence[Reduce]) -> None:
        super().__init__(names, reductions)
        self._history = BatchHistory()
        self._onsets: dict[int, _Onset] = {}
        self._resolved_at_step: dict[int, int] = {}
        """For each key that has recovered, this has the step of its first onset."""
        self._passed_over: set[int] = set()
        """These keys went bad when there was no room. They may yet get an onset before the next report."""
        self._is_ignored: Mask = np.empty(0, bool)

    def check(self, batches: Sequence[ValueBatch], job: JobState) -> list[Finding | TextEntry]:
        bad_batches = []
        bad_keys = []
        for batch in batches:
            if not batch.is_finite:
                keys = batch.nonfinite_keys()
                if len(keys):
                    bad_batches.append(batch)
                    bad_keys.append(keys)

        if bad_batches or self._onsets:
            is_bad = np.zeros(len(self._names), bool)
            for keys in bad_keys:
                is_bad[keys] = True
            for key, onset in self._onsets.items():
                if is_bad[key] and not (onset.is_gathering or job.is_final):
                    onset.note_still_bad(job.now)
                else:
                    onset.add(samples_of(batches, key, len(is_bad)), job.now)
            first_bads = self._first_bads_of_new_keys(bad_batches, is_bad)
            if first_bads:
                self._open_onsets(first_bads, [*self._history, *batches], job)
        for batch in batches:
            self._history.add(batch)
        return self._report(job) if self._onsets else []

    def _first_bads_of_new_keys(self, bad_batches: list[ValueBatch], is_bad: Mask) -> dict[int, _FirstBad]:
        """Returns the first bad value of each key that has no onset and is not ignored."""
        self._is_ignored = widened(self._is_ignored, len(is_bad), False)
        is_new = is_bad & ~self._is_ignored[: len(is_bad)]
        is_new[list(self._onsets)] = False
        for key in is_new.nonzero()[0].tolist():
            if "best" in words_of(self._names[key]):  # A best value begins as infinity, and copies another.
                self._is_ignored[key] = True
                is_new[key] = False
        if not is_new.any():
            return {}
        samples = np.concatenate([batch.first_nonfinite(is_new) for batch in bad_batches], axis=1)
        samples = samples[:, logging_order(samples)]
        first_of_each_key, _ = groups([samples[KEY]])
        return {
            int(sample[KEY]): _FirstBad(tuple(sample[ORDER]), sample[TIME])
            for sample in samples[:, first_of_each_key].T.tolist()
        }

    def _open_onsets(
        self, first_bads: dict[int, _FirstBad], batches: list[ValueBatch], job: JobState
    ) -> None:
        """Gives onsets to the earliest keys, as far as there is room.

        Until it is reported, a key gives way to one that went bad earlier on a rank that was heard later.
        """
        unreported = {key: onset.first_bad for key, onset in self._onsets.items() if onset.needs_report}
        began = _beginnings(first_bads | unreported)
        in_burst = sum(job.now - onset.opened_at < _BURST_SECONDS for onset in self._onsets.values())
        room_in_burst = min(MAX_AT_ONCE, max(2, _MOST_RANKS_TIMES_KEYS // job.world_size)) - in_burst
        room_in_run = MAX_KEYS - len(self._onsets.keys() | self._resolved_at_step)
        room = min(room_in_burst, room_in_run) + len(unreported)

        for key in sorted(began, key=lambda key: (began[key], not is_loss(self._names[key]), key)):
            extra = _EXTRA_FOR_LOSSES if is_loss(self._names[key]) else 0
            if room + extra > 0 or key in self._resolved_at_step:
                room -= 1
                self._passed_over.discard(key)
                if key not in self._onsets:
                    samples = samples_of(batches, key, len(self._names))
                    self._onsets[key] = _Onset(
                        self._names[key], samples, self._resolved_at_step.get(key), job
                    )
            else:
                self._onsets.pop(key, None)
                self._passed_over.add(key)

    def _report(self, job: JobState) -> list[Finding | TextEntry]:
        """Reports the onsets in the order in which they began, since only a burst's first is printed."""
        found: list[Finding | TextEntry] = []
        is_held_up = False
        began = _beginnings({key: onset.first_bad for key, onset in self._onsets.items()})
        # At one step, the key that the fewest ranks had is the nearest to the cause.
        for key in sorted(began, key=lambda key: (began[key], self._onsets[key].first_rank_count)):
            onset = self._onsets[key]
            if onset.needs_report:
                if not (job.is_final or onset.is_overdue(job.now)):
                    is_held_up = is_held_up or not onset.has_heard_all(job)
                    if is_held_up:
                        continue
                onset.further_keys += self._ignore_passed_over()
            found += onset.report(job, began[key])
            if onset.is_resolved:
                self._resolved_at_step.setdefault(key, onset.step)
                del self._onsets[key]
        if not any(onset.needs_report for onset in self._onsets.values()):
            self._ignore_passed_over()
        return found

    def _ignore_passed_over(self) -> int:
        """Gives up for good on the keys that found no room, and returns how many they are."""
        keys = list(self._passed_over)
        self._passed_over.clear()
        self._is_ignored[keys] = True
        return len(keys)


def _beginnings(first_bads: Mapping[int, _FirstBad]) -> dict[int, float]:
    """Returns the time at which each key went bad. Keys that did so at one step began together.

    Steps cannot put keys in order, since one may count epochs and another batches.
    """
    earliest: dict[tuple[float, ...], float] = {}
    for order, time in first_bads.values():
        earliest[order] = min(time, earliest.get(order, time))
    return {key: earliest[first_bad.order] for key, first_bad in first_bads.items()}


class _OnsetFacts(NamedTuple):
    """What one key's samples show."""

    first_bad: _FirstBad
    """Its time is the earliest of all ranks at that step, so that one fast clock does not shift it."""
    is_nan: bool
    is_lasting: bool
    latest_time: float
    logging: set[int]
    """These ranks log the key. The other sets are parts of this one."""
    bad_first: set[int]
    bad_later: set[int]
    just_before: set[int]
    """These ranks logged the step before the first bad value."""
    arrived: set[int]
    """These ranks have logged the step of the first bad value, or a later one."""
    well_past: set[int]
    """These ranks have logged all the steps that go into the text."""
    spread_by_step: int
    """By this step, all of `bad_later` had a bad value."""
    fine_at_first: set[int]
    """These ranks had a finite value at the step of the first bad one, and more than a placeholder."""
    had_finite_before: bool
    """Some rank of `bad_first` had logged a finite value before."""


class _Onset:
    """Follows one key from its first bad value until it has recovered.

    It gathers every rank's samples until all ranks are well past that value, and after that only counts
    finite values. A rank is named only if the others could have had one at that step too, and did not.
    """

    def __init__(self, key: str, samples: Floats, earlier_step: int | None, job: JobState) -> None:
        """`samples` hold a bad value. `earlier_step` is that of the key's first onset, if it has had one."""
        self.opened_at = job.now
        self.is_gathering = True
        self.is_resolved = False
        self.further_keys = 0
        """So many keys went bad with this one, and get no finding of their own."""
        self._key = key
        self._world_size = job.world_size
        self._earlier_step = earlier_step
        self._samples = no_samples()
        self._is_shown: Mask = np.empty(0, bool)
        """This says which of the samples go into the text."""
        self._shown_in_last_text = 0
        self._finite_in_a_row: Floats = np.full(job.world_size, np.inf)
        """This counts each rank's values since its last bad one. It is infinite if the rank has had none."""
        self._last_bad_at = job.now
        self._finding: Finding | None = None
        self.add(samples, job.now)

    @property
    def needs_report(self) -> bool:
        """Returns whether a first finding is due. A key that goes bad a second time must stay so."""
        return self._finding is None and (self._earlier_step is None or self._facts.is_lasting)

    @property
    def first_bad(self) -> _FirstBad:
        return self._facts.first_bad

    @property
    def step(self) -> int:
        return int(self.first_bad.order[STEP - ORDER.start])

    @property
    def first_rank_count(self) -> int:
        """Returns how many ranks may have had the first bad value."""
        return len(self._facts.bad_first) if self._facts.fine_at_first else self._world_size

    def has_heard_all(self, job: JobState) -> bool:
        return len(job.finished | self._facts.arrived) >= self._world_size

    def is_overdue(self, now: float) -> bool:
        return now - self.opened_at >= _WAIT_FOR_RANKS + _WAIT_PER_RANK * self._world_size

    def add(self, samples: Floats, now: float) -> None:
        if not samples.size:
            return
        self._count_finite(samples[:, logging_order(samples)], now)
        if self.is_gathering:
            self._examine(np.concatenate([self._samples, samples], axis=1))

    def note_still_bad(self, now: float) -> None:
        """Stands in for `add`, and is cheaper, for samples that are known to hold a bad value."""
        self._finite_in_a_row[self._finite_in_a_row < np.inf] = 0
        self._last_bad_at = now

    def report(self, job: JobState, began: float) -> list[Finding | TextEntry]:
        """Returns the finding and its text, as far as they have changed."""
        fewest_finite = self._finite_in_a_row.min()
        has_waited = job.is_final or job.now - self._last_bad_at >= _SECONDS_TO_RESOLVE
        self.is_resolved = bool(fewest_finite >= _FINITE_VALUES_TO_RESOLVE and has_waited)
        ends_bad = job.is_final and fewest_finite == 0
        if not (self._finding or self.needs_report or ends_bad):
            return []

        found: list[Finding | TextEntry] = []
        finding = self._finding
        if self.is_gathering:
            is_done = self._is_done_gathering(job)
            latest = self._describe(job, began)
            is_news = not finding or (latest.step, latest.ranks) != (finding.step, finding.ranks)
            if is_news or is_done:
                finding = latest
                shown = int(self._is_shown.sum())
                if is_news or shown != self._shown_in_last_text:
                    self._shown_in_last_text = shown
                    found.append(TextEntry(self._text_name, self._csv(), self._facts.latest_time))
            if is_done:
                self.is_gathering = False
                self._samples = no_samples()
        assert finding
        finding = dataclasses.replace(finding, resolved=self.is_resolved)
        if finding != self._finding:
            self._finding = finding
            found.append(finding)
        return found

    def _is_done_gathering(self, job: JobState) -> bool:
        if job.is_final or self.is_resolved or job.now - self.opened_at > _LONGEST_GATHERING:
            return True
        return self._facts.logging <= job.finished | self._facts.well_past and self.has_heard_all(job)

    def _count_finite(self, samples: Floats, now: float) -> None:
        """Updates each rank's count of finite values in a row, from samples that are in order."""
        ranks = samples[RANK].astype(np.intp)
        is_bad = ~np.isfinite(samples[VALUE])
        self._finite_in_a_row = widened(self._finite_in_a_row, ranks.max() + 1, np.inf)
        last_bad = np.full(len(self._finite_in_a_row), -1)
        np.maximum.at(last_bad, ranks[is_bad], is_bad.nonzero()[0])
        is_after_last_bad = np.arange(len(ranks)) > last_bad[ranks]
        self._finite_in_a_row[last_bad >= 0] = 0
        self._finite_in_a_row += np.bincount(ranks[is_after_last_bad], minlength=len(last_bad))
        if is_bad.any():
            self._last_bad_at = now

    def _examine(self, samples: Floats) -> None:
        """Works out the facts from all samples so far, and keeps those samples that may still matter."""
        ranks = samples[RANK].astype(np.intp)
        is_bad = ~np.isfinite(samples[VALUE])
        first = lowest(samples[ORDER][:, is_bad])
        # The lap is left out, since a rank that skipped an epoch has another lap at the same position.
        position = [ROUND, STEP, VISIT]
        is_at_first = (samples[position] == first[np.subtract(position, ORDER.start)]).all(0)
        is_first_bad = is_at_first & is_bad
        has_arrived = is_at_first | precedes(first, samples[ORDER])

        # The distinct steps are numbered in the order in which they were logged.
        _, numbers = groups(samples[ORDER])
        first_number = numbers[is_first_bad].min()
        first_of_rank = np.full(ranks.max() + 1, len(numbers))
        np.minimum.at(first_of_rank, ranks[is_bad], numbers[is_bad])
        is_ranks_first = numbers == first_of_rank[ranks]
        is_fine = is_at_first & (numbers < first_of_rank[ranks]) & ~is_placeholder(samples[VALUE])
        is_later = is_bad & ~is_at_first & is_ranks_first

        self._facts = _OnsetFacts(
            first_bad=_FirstBad(tuple(first[:, 0].tolist()), float(samples[TIME][is_at_first].min())),
            is_nan=bool(np.isnan(samples[VALUE][is_first_bad]).any()),
            is_lasting=np.bincount(ranks[is_bad]).max() >= _LASTING_BAD_VALUES,
            latest_time=float(samples[TIME].max()),
            logging=_distinct(ranks),
            bad_first=_distinct(ranks[is_first_bad]),
            bad_later=_distinct(ranks[is_later]) - _distinct(ranks[is_first_bad]),
            just_before=_distinct(ranks[numbers == first_number - 1]),
            arrived=_distinct(ranks[has_arrived]),
            well_past=_distinct(ranks[numbers >= first_number + _STEPS_AROUND]),
            spread_by_step=int(samples[STEP][is_later][numbers[is_later].argmax()]) if is_later.any() else 0,
            fine_at_first=_distinct(ranks[is_fine]),
            had_finite_before=bool((first_of_rank[ranks[numbers < first_number]] == first_number).any()),
        )

        around = min(_STEPS_AROUND, max(1, _MOST_SHOWN // (2 * len(self._facts.logging))))
        self._samples = samples
        self._is_shown = is_at_first | (abs(numbers - first_number) <= around)
        if len(numbers) > _MOST_SAMPLES:
            is_kept = self._is_shown | is_ranks_first
            latest_from_end, _ = groups([ranks[::-1]])
            is_kept[::-1][latest_from_end] = True  # Each rank's latest sample shows how far it has come.
            self._samples = samples[:, is_kept]
            self._is_shown = self._is_shown[is_kept]

    def _singles_out_ranks(self, job: JobState) -> bool:
        """Returns whether the evidence shows that the other ranks did not have the first bad value.

        It does not if most ranks had it, since the rest may do other work. Nor does it if half of them never
        had another value, as a pipeline's first stages, which have no loss.
        """
        facts = self._facts
        others = facts.logging - facts.bad_first
        may_be_placeholder = not (facts.had_finite_before or facts.bad_later)
        if len(others) < len(facts.bad_first) or (len(others) == len(facts.bad_first) and may_be_placeholder):
            return False
        if facts.fine_at_first:
            return True
        # The others may have ended just before that step, as when the first rank raises an error.
        have_stopped = others <= job.finished and others.isdisjoint(facts.arrived)
        return have_stopped and not others.isdisjoint(facts.just_before)

    def _describe(self, job: JobState, began: float) -> Finding:
        facts = self._facts
        headline = f"{quoted(self._key)} is {'NaN' if facts.is_nan else 'infinite'} at step {self.step}"
        suspects = tuple(sorted(facts.bad_first))
        evidence = []
        if self._world_size == 1:
            advice = "Look at that batch, the learning rate and the loss scale."
        elif self._singles_out_ranks(job):
            headline += f", first on {ranks_on_hosts(suspects, job.hosts)}"
            if facts.bad_later:
                evidence.append(f"It reached {some_ranks(facts.bad_later)} by step {facts.spread_by_step}.")
            else:
                evidence.append("No other rank has reported it.")
            advice = "Look at that batch, and at that GPU if it happens there again."
        else:
            suspects = ()
            if len(facts.bad_first) >= self._world_size:
                headline += " on all ranks at once"
            else:
                headline += f" on {some_ranks(facts.bad_first)}"
                if facts.fine_at_first:
                    evidence.append(f"It was finite on {some_ranks(facts.fine_at_first)}.")
                else:
                    evidence.append("No other rank has logged a value of its own at that step.")
            advice = "This key singles out no rank: look at the learning rate, the loss scale and the data."
        if self._earlier_step is not None:
            evidence.append(f"It had happened at step {self._earlier_step} too, and passed.")
        if self.further_keys:
            evidence.append(
                f"{self.further_keys:,} more keys turned with it, and get no finding of their own."
            )
        pointer = f"The values around it are in the text {self._text_name}."
        text = paragraph(headline, " ".join(evidence), pointer, advice)
        return Finding(kind="nonfinite", ranks=suspects, step=self.step, key=self._key, text=text, time=began)

    @property
    def _text_name(self) -> str:
        """Returns a name that backends can use for a file. A checksum keeps apart keys that had to change."""
        plain = re.sub(r"[^A-Za-z0-9_-]", "_", self._key)[:60]
        mark = "" if plain == self._key else f"-{zlib.crc32(self._key.encode(errors='replace')):08x}"
        return f"nonfinite/{plain}{mark}.csv"

    def _csv(self) -> str:
        shown = self._samples[:, self._is_shown]
        shown = shown[:, np.lexsort([shown[RANK], *shown[ORDER][::-1]])]
        if shown.shape[1] > 2 * _MOST_SHOWN:  # There are many values at each step.
            first_bad = int(np.isfinite(shown[VALUE]).argmin())
            shown = shown[:, max(0, first_bad - _MOST_SHOWN) : first_bad + _MOST_SHOWN]
        rows = shown[[STEP, RANK, VALUE]].T.tolist()
        return "step,rank,value\n" + "".join(f"{step:.0f},{rank:.0f},{value}\n" for step, rank, value in rows)


def _distinct(ranks: Indexes) -> set[int]:
    return set(np.bincount(ranks).nonzero()[0].tolist())
