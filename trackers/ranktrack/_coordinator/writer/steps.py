"""A run's steps over all of its attempts: where they go on after a resume, and what a rewind abandons.

The ranks count the automatic steps of metrics themselves, and `RunSteps` only tells them where to begin.
Rank 0 counts those of tables, histograms and media, in `RecordCounters`. A rewind abandons steps of earlier
attempts. A purge, which `purges.py` dates, abandons one source's steps of this attempt.
"""

from __future__ import annotations

import itertools
import math
import time
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from ranktrack._coordinator.writer.keys import RunKeys
from ranktrack._coordinator.writer.purges import Purges
from ranktrack._coordinator.writer.summary_values import SummaryValues
from ranktrack._journal.read import scanning, series
from ranktrack._journal.read.replay import Replay
from ranktrack._journal.write.writer import JournalWriter
from ranktrack._model.blocks import Block
from ranktrack._model.entries import HistogramEntry, ImageEntry, MediaEntry, RewindEntry, RowsEntry
from ranktrack._model.messages import NextSteps


class RunSteps:
    """Owns the replay of earlier attempts, the run's last step, and the answers that the ranks wait for.

    Only the coordinator's thread calls it.
    """

    def __init__(
        self, journal: JournalWriter, keys: RunKeys, summary_values: SummaryValues, last_step: int | None
    ) -> None:
        """`last_step` is from the run's summary, as the last attempt left it."""
        self.counters = RecordCounters()
        self.purges = Purges()
        self._journal = journal
        self._keys = keys
        self._summary_values = summary_values
        self._history: Replay | None = None
        """It is None in a run's first attempt."""
        self._stored_last_step = last_step
        self._earlier_last_step = last_step
        """The highest step that survives of earlier attempts."""
        self._own_last_step: int | None = None
        self._next_system_step = 0
        self._next_steps = NextSteps({})
        self._sources_rewound_to: dict[str, int] = {}
        self._answers: list[NextSteps] = []
        self._has_answered = False

    @property
    def last_step(self) -> int | None:
        """The highest step of the training, in any attempt."""
        steps = [step for step in (self._earlier_last_step, self._own_last_step) if step is not None]
        return max(steps, default=None)

    def resume(self, history: Replay) -> dict[str, int]:
        """Goes on from earlier attempts, and returns each key's next step. `history` has the stored keys."""
        self._history = history
        self.counters = RecordCounters(history.contents.row_counts)
        rewound_keys = self._continue_from(history, math.inf)
        self._summary_values.resume(history, rewound_keys)
        next_steps = self._next_steps.steps
        system_steps = [step for key, step in next_steps.items() if key.startswith("system/")]
        self._next_system_step = next_steps.get("system/nodes") or max(system_steps, default=0)
        return next_steps

    def advance(self, block: Block) -> bool:
        """Returns whether the block takes the training to a new highest step, and notes that step."""
        step = int(block.steps[-1])
        if self._own_last_step is not None and step <= self._own_last_step:
            return False
        # System metrics and phases have steps of their own, so they do not advance the training.
        if all(map(self._keys.names.counts_own_steps, block.keys)):
            return False
        self._own_last_step = step
        return True

    def system_block(self, values: Mapping[str, float], at: float) -> Block:
        """Returns a point for each `system/NAME`, at the next system step."""
        keys = tuple(f"system/{name}" for name in values)
        steps = np.array([self._next_system_step], float)
        row = np.array([list(values.values())], float)
        self._next_system_step += 1
        is_complete = True
        return Block(0, 0, 0, keys, steps, np.array([at]), row, is_complete)

    def answer_once(self) -> None:
        """Answers the first rank that asks for the next steps. That answer goes to all ranks."""
        if not self._has_answered:
            self._answer()

    def take_answers(self) -> list[NextSteps]:
        """Returns the answers to send: the first, and one for each rewind that changed anything."""
        answers = self._answers
        self._answers = []
        return answers

    def rewind(self, entry: RewindEntry) -> None:
        """Abandons the steps after the entry's, of all keys or of one source's.

        Every rank may send the same rewind, so one that goes back no further than an earlier one is ignored.
        """
        if entry.source is None:
            self._rewind_all(entry)
        else:
            self._rewind_source(entry, entry.source)

    def write_purges(self, now: float) -> None:
        """Journals the purges that have waited long enough for the other ranks."""
        for purge in self.purges.take(now):
            self._journal.add(replace(purge, keys=self._keys.keys_of(purge.source or "")))

    def _rewind_all(self, entry: RewindEntry) -> None:
        history = self._history
        if history is None or entry.step >= self._next_steps.rewound_to:
            return
        self._journal.add(entry)
        self._next_steps = replace(self._next_steps, rewound_to=entry.step)
        try:
            self._rewind_history(history, entry)
        finally:  # The ranks hold their values until they have an answer, even after an error.
            self._answer()

    def _rewind_source(self, entry: RewindEntry, source: str) -> None:
        """Unlike `_rewind_all`, it need not answer after an error, since no rank waits for it."""
        self.purges.add(entry, self._keys.stored_id(source), time.monotonic())
        if entry.before is not None:
            self._summary_values.purge(self._keys.keys_of(source))
        history = self._history
        if history is None or entry.step >= self._sources_rewound_to.get(source, math.inf):
            return
        self._sources_rewound_to[source] = entry.step
        keys = self._keys.keys_of(source)
        if keys:
            entry = replace(entry, keys=keys, before=None)
            self._journal.add(entry)
            self._rewind_history(history, entry)
            self._answer()

    def _rewind_history(self, history: Replay, entry: RewindEntry) -> None:
        history.rewind(entry)
        rewound_keys = self._continue_from(history, self._next_steps.rewound_to)
        self._summary_values.rewind(history, rewound_keys)

    def _continue_from(self, history: Replay, rewound_to: float) -> list[str]:
        """Sets all next steps from what survives. Returns the keys that have abandoned points."""
        metrics = history.metrics
        last_steps = {key: step for key, (step, _) in metrics.last().items()}
        self._next_steps = NextSteps({key: step + 1 for key, step in last_steps.items()}, rewound_to)
        self.counters.continue_from(history)
        if metrics.is_rewound:
            self._earlier_last_step, rewound_keys = series.after_rewinds(history)
            return rewound_keys
        # The summary's last step alone would not do, since it is stale after a kill.
        steps = [step for key, step in last_steps.items() if not metrics.counts_own_steps(key)]
        if self._stored_last_step is not None:
            steps.append(self._stored_last_step)
        self._earlier_last_step = max(steps, default=None)
        return []

    def _answer(self) -> None:
        self._answers.append(replace(self._next_steps, steps=self._keys.for_ranks(self._next_steps.steps)))
        self._has_answered = True


class RecordCounters:
    """Counts the automatic steps of tables, histograms and media, and numbers their rows and files.

    Each kind of entry has keys of its own, so the entry's class is a part of every dictionary's key.
    """

    def __init__(self, row_counts: Mapping[str, int] | None = None) -> None:
        self.row_counts = Counter(row_counts)
        """How many rows each table has, with the abandoned ones."""
        self._first_steps: dict[tuple[type, str], int] = {}
        """Where each key begins in this attempt."""
        self._next_steps: dict[tuple[type, str, int], int] = {}
        """Each key's next step on each rank."""
        self._earlier_file_counts: Counter[tuple[type, str, int]] = Counter()
        self._file_counts: dict[tuple[type, str, int], int] = {}
        """How many files each key has at each step."""

    def continue_from(self, history: Replay) -> None:
        """Has the keys that this attempt has not logged yet go on from what survives of earlier ones."""
        extents = scanning.extents(history, exact=True)
        self._first_steps = {}
        for key, step in extents.table_steps.items():
            self._first_steps[RowsEntry, key] = step + 1
        for key, step in extents.histogram_steps.items():
            self._first_steps[HistogramEntry, key] = step + 1
        self._earlier_file_counts = Counter()
        contents = history.contents
        files: list[Sequence[ImageEntry | MediaEntry]] = [*contents.images.values(), *contents.media.values()]
        for entry in itertools.chain.from_iterable(files):
            name = (type(entry), entry.key)
            self._first_steps[name] = max(entry.step + 1, self._first_steps.get(name, entry.step))
            self._earlier_file_counts[type(entry), entry.key, entry.step] += 1

    def step(self, kind: type, key: str, rank: int, given: int | None, *, has_more: bool = False) -> int:
        """Returns a record's step: the given one, or the next. With `has_more`, the next record shares it.

        As with metrics, each rank has its own count, so that ranks that call alike share their steps.
        """
        if given is None:
            given = self._next_steps.get((kind, key, rank), self._first_steps.get((kind, key), 0))
        self._next_steps[kind, key, rank] = given if has_more else given + 1
        return given

    def next_index(self, kind: type[ImageEntry | MediaEntry], key: str, step: int) -> int:
        """Returns a new file's index among those that its key has at this step."""
        index = self._file_counts.get((kind, key, step), self._earlier_file_counts[kind, key, step])
        self._file_counts[kind, key, step] = index + 1
        return index
